"""Reading a scene file: its header at once, and its treelets, checked, as they are asked for."""

import functools
import os
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from treeletcl.arrays.types import Array, Bytes, Int64s
from treeletcl.errors import SceneFileError
from treeletcl.files.addresses import Location
from treeletcl.files.gather import FileEnded, read_rows
from treeletcl.files.writing import StrPath
from treeletcl.system import is_at, open_file, read_at
from treeletcl.tree.header import DATA_OFFSET, BadHeader, Header, NewerHeader
from treeletcl.tree.layout import checksums
from treeletcl.tree.preview import Preview
from treeletcl.tree.signature import COPY_BYTES


class Store:
    """One state of a scene file. Pages never change once written, so the state outlives later saves.

    Reads may come from any thread.
    """

    path: Location
    preview: Preview | None = None
    """All states of a writable scene share one."""
    read_bytes = 1 << 21
    """Long reads are split, so that each part is still in the CPU's cache when its checksums are taken."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        try:
            self.file: BinaryIO = open_file(self.path, "rb")
        except OSError as error:
            raise SceneFileError(f"{self.path} cannot be opened: {error.strerror}") from error
        try:
            self.header = self.read_header()
        except BaseException:
            self.file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file."""
        self.file.close()

    @property
    def closed(self) -> bool:
        return self.file.closed

    def is_at(self, path: StrPath) -> bool:
        """Whether a path names this very file."""
        return is_at(self.file, Path(path))

    def size(self) -> int:
        """Return the file's bytes."""
        return os.fstat(self.file.fileno()).st_size

    def bytes_at(self, offset: int, count: int) -> bytes:
        """Return some of the file, which is less than `count` only at its end."""
        data = np.empty(count, np.uint8)
        return data[: read_at(self.file, offset, data)].tobytes()

    def header_copies(self) -> list[Header | BadHeader]:
        """Return each stored copy of the header, or what is wrong with it."""
        read = functools.cache(self.bytes_at)  # The copies usually share their annex, if they have one.
        stored = read(0, DATA_OFFSET)
        copies: list[Header | BadHeader] = []
        for offset in (0, COPY_BYTES):
            try:
                copies.append(Header.decode(stored[offset : offset + COPY_BYTES], read))
            except BadHeader as error:
                copies.append(error)
        return copies

    def read_header(self) -> Header:
        """Return the latest state that the file holds."""
        copies = self.header_copies()
        intact = [copy for copy in copies if isinstance(copy, Header)]
        newer = [copy for copy in copies if isinstance(copy, NewerHeader)]
        if newer or not intact:
            raise SceneFileError(f"{self.path} {(newer or copies)[0]}")
        header = max(intact, key=lambda copy: copy.generation)
        size, needed = self.size(), header.file_bytes
        if size < needed:
            raise SceneFileError(f"{self.path} is truncated: it has {size:,} of its {needed:,} bytes")
        return header

    def read(self, pages: Int64s, expected: Array, out: Bytes) -> None:
        """Read `pages` into the rows of `out`, and check them against their `expected` checksums."""
        if len(pages) and (pages.min() < 0 or pages.max() >= self.header.page_count):
            raise SceneFileError(f"{self.path} is malformed: a link leads outside the file")
        step = self.read_bytes // self.header.treelet_bytes
        for first in range(0, len(pages), step):
            part = slice(first, first + step)
            self.read_unchecked(pages[part], out[part])
            if (wrong := checksums(out[part]) != expected[part]).any():
                raise self.damaged(pages[first + wrong.argmax()])

    def read_unchecked(self, pages: Int64s, out: Bytes) -> None:
        """Fill the rows of `out` with some pages. Sorted pages are read fastest."""
        self._read_from(self.file, DATA_OFFSET, pages, out)

    def damaged(self, page: int) -> SceneFileError:
        """Return the error for a treelet that fails its checksum."""
        return SceneFileError(f"{self.path} is damaged: treelet {page} fails its checksum")

    def _read_from(self, file: BinaryIO, offset: int, pages: Int64s, out: Bytes) -> None:
        """Read pages from a file in which page p starts at ``offset + p * treelet_bytes``."""
        try:
            read_rows(file, offset, out.shape[1], pages, out)
        except FileEnded as end:
            raise SceneFileError(f"{self.path} was truncated while open: treelet {end.row} is gone") from None
        except (OSError, ValueError) as error:  # Compacting closes the old file under any reads in flight.
            raise SceneFileError(
                f"{self.path} cannot be read: {getattr(error, 'strerror', error)}"
            ) from error
