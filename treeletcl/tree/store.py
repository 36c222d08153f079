"""Reading a scene file: its header at once, and its treelets, checked, as they are asked for."""

import bisect
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from treeletcl.errors import SceneFileError
from treeletcl.files import StrPath
from treeletcl.sources import Array
from treeletcl.tree.header import COPY_BYTES, DATA_OFFSET, BadHeader, Header, NewerHeader
from treeletcl.tree.layout import checksums
from treeletcl.tree.packing import MalformedTreelet, unpack
from treeletcl.tree.runs import Link, Run

_READ_BYTES = 1 << 21
"""Long reads go in pieces, so that each is still in the cache when its checksums are taken."""


class Store:
    """One state of a scene file. Pages never change once written, so the state outlives later saves.

    Reads may come from any thread. They use ``pread``, not a memory map, which would turn a truncated
    file into a crash.
    """

    def __init__(self, path: StrPath, mode: str = "rb") -> None:
        self.path = Path(path)
        try:
            self.file: BinaryIO = self.path.open(mode, buffering=0)  # type: ignore[assignment]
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

    def header_copies(self) -> list[Header | BadHeader]:
        """Return each stored copy of the header, or what is wrong with it."""
        stored = os.pread(self.file.fileno(), DATA_OFFSET, 0)
        copies: list[Header | BadHeader] = []
        for offset in (0, COPY_BYTES):
            try:
                copies.append(Header.decode(stored[offset : offset + COPY_BYTES]))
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
        size, needed = os.fstat(self.file.fileno()).st_size, header.file_bytes
        if size < needed:
            raise SceneFileError(f"{self.path} is truncated: it has {size:,} of its {needed:,} bytes")
        return header

    def read(self, pages: Array, expected: Array, out: Array) -> None:
        """Read `pages` into the rows of `out`, and check them against their `expected` checksums."""
        read, step = self.reader(pages), _READ_BYTES // self.header.treelet_bytes
        for first in range(0, len(pages), step):
            part = slice(first, min(first + step, len(pages)))
            read(part, out[part])
            if (wrong := checksums(out[part]) != expected[part]).any():
                raise self.damaged(pages[first + wrong.argmax()])

    def reader(self, pages: Array) -> Callable[[slice, Array], None]:
        """Return a call that fills the rows of an array with a part of `pages`, unchecked.

        Pages that follow each other in the file take one system call. The call does no arithmetic in NumPy:
        with several threads in it, each operation would queue for the GIL.
        """
        if len(pages) and (pages.min() < 0 or pages.max() >= self.header.page_count):
            raise SceneFileError(f"{self.path} is malformed: a link leads outside the file")
        breaks = ((pages[1:] - pages[:-1] != 1).nonzero()[0] + 1).tolist()

        def read(part: slice, out: Array) -> None:
            first, end = part.start, part.stop
            inner = breaks[bisect.bisect_right(breaks, first) : bisect.bisect_left(breaks, end)]
            for start, stop in itertools.pairwise([first, *inner, end]):
                self.read_unchecked(pages.item(start), out[start - first : stop - first])

        return read

    def damaged(self, page: int) -> SceneFileError:
        """Return the error for a treelet that fails its checksum."""
        return SceneFileError(f"{self.path} is damaged: treelet {page} fails its checksum")

    def read_unchecked(self, page: int, block: Array) -> None:
        """Fill the rows of `block` with the pages from `page` on."""
        try:
            count = os.preadv(
                self.file.fileno(), [block.data], DATA_OFFSET + page * self.header.treelet_bytes
            )
        except OSError as error:
            raise SceneFileError(f"{self.path} cannot be read: {error.strerror}") from error
        if count != block.size:
            gone = page + count // self.header.treelet_bytes
            raise SceneFileError(f"{self.path} was truncated while open: treelet {gone} is gone")

    def treelets(self, links: Sequence[Link]) -> Array:
        """Return the checked bytes behind links, one row each."""
        out = np.empty((len(links), self.header.treelet_bytes), np.uint8)
        table = np.array(links, np.int64).reshape(-1, len(Link._fields))
        self.read(table[:, 0], table[:, 1], out)
        return out

    def unpack(self, treelet: Array, link: Link, level: int) -> Run:
        """Return the run in one treelet of this file."""
        try:
            return unpack(treelet, link, level, self.header.schema.value_bytes)
        except MalformedTreelet as error:
            raise SceneFileError(f"{self.path} is malformed at treelet {link.page}: {error}") from error

    def runs(self, pieces: Sequence[Run | Link], level: int) -> list[Run]:
        """Return pieces of one level with each link replaced by its run."""
        treelets = iter(self.treelets([piece for piece in pieces if isinstance(piece, Link)]))
        return [p if isinstance(p, Run) else self.unpack(next(treelets), p, level) for p in pieces]
