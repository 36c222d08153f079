"""A scene file on a server."""

import threading

import numpy as np

from treeletcl.arrays.groups import group_starts
from treeletcl.arrays.types import Array
from treeletcl.errors import SceneFileError
from treeletcl.files.addresses import Address
from treeletcl.files.writing import StrPath
from treeletcl.remote.ahead import FetchAhead
from treeletcl.remote.objects import RemoteFile
from treeletcl.tree.header import DATA_OFFSET
from treeletcl.tree.store import Store

_RANGE_BYTES = 1 << 20
"""Longer runs are cut, since several connections are faster than one."""


class RemoteStore(Store):
    """The state that the file had when it was opened.

    Every treelet is checked against its parent's checksum, so a file that changes on the server cannot give a
    wrong voxel. One that was only saved to goes on working, since a save leaves the old pages in place.
    """

    read_bytes = 32 << 20

    def __init__(self, address: Address) -> None:
        self.path, self.remote = address, RemoteFile(address)
        self._start, self._version = self.remote.start(DATA_OFFSET)
        self.header = self.read_header()
        self._lock = threading.Lock()
        self._ahead: FetchAhead | None = None

    def close(self) -> None:
        self.remote.close()

    @property
    def closed(self) -> bool:
        return self.remote.closed

    def is_at(self, path: StrPath) -> bool:
        return False

    def size(self) -> int:
        return self._version.size

    def bytes_at(self, offset: int, count: int) -> bytes:
        end = min(offset + count, self.size())
        return (
            self._start[offset:end] if end <= max(offset, DATA_OFFSET) else self.remote.read([offset], [end])
        )

    def read_unchecked(self, pages: Array, out: Array) -> None:
        size = self.header.treelet_bytes
        with self._lock:
            ahead = self._ahead = self._ahead or FetchAhead(self.header.page_count, size)
            if not len(missing := ahead.take(pages, out)):
                return
            extra = ahead.choose(pages[missing])
        fetched = np.unique(np.concatenate([pages[missing], extra]))
        # Within a run of consecutive pages, page minus index is constant.
        runs = (fetched - np.arange(len(fetched))) << 32 | fetched // (_RANGE_BYTES // size)
        firsts = group_starts(runs)
        lasts = np.append(firsts[1:], len(fetched)) - 1
        offsets = DATA_OFFSET + fetched * size
        try:
            data = self.remote.read(offsets[firsts].tolist(), (offsets[lasts] + size).tolist())
        except SceneFileError as error:
            raise self._replaced() or error from None
        if len(data) != len(fetched) * size:
            raise self._replaced() or SceneFileError(
                f"{self.path} cannot be read: the server sent too few bytes"
            )
        rows = np.frombuffer(data, np.uint8).reshape(-1, size)
        out[missing] = rows[fetched.searchsorted(pages[missing])]
        with self._lock:
            ahead.keep(extra, rows[fetched.searchsorted(extra)])

    def damaged(self, page: int) -> SceneFileError:
        self._ahead = None  # What else came with it may be as wrong.
        return self._replaced() or super().damaged(page)

    def _replaced(self) -> SceneFileError | None:
        if self.remote.start(1)[1] == self._version:
            return None
        return SceneFileError(f"{self.path} was replaced on the server while open; open it again")
