"""Copying a scene's treelets to new pages, leaving behind those that no link leads to any more."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from treeletcl.arrays.types import Array, Int64s
from treeletcl.edit.pages import MOVE, NOWHERE, FilePages
from treeletcl.errors import SceneFileError
from treeletcl.files.writing import StrPath, atomic_write
from treeletcl.process.turns import give_way
from treeletcl.system import write_at
from treeletcl.tree.header import DATA_OFFSET, Header
from treeletcl.tree.layout import LINK, checksums, remote_links
from treeletcl.tree.signature import SCENE
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 20

Progress = Callable[[int, int], None] | None
"""Takes the number of treelets copied so far, and their total."""


def copy_treelets(
    store: Store,
    file: BinaryIO,
    first_free: int,
    written: FilePages,
    moves: list[Array] | None,
    progress: Progress = None,
) -> Header:
    """Write the scene's treelets that aren't `written` in `file` yet, from its page `first_free` on.

    Return the header of the scene as it lies there, and list in `moves` what was written, in order. Each
    treelet is checked as it is read.
    """
    header, copier = store.header, _Copier(store, file, written, moves, first_free, progress)
    pages, sums = copier.ensure_written(
        np.array([header.root.page]), np.array([header.root.checksum]), header.depth
    )
    root = header.root._replace(page=pages.item(), checksum=sums.item())
    return replace(header, root=root, page_count=copier.next_page)


def write_compact(
    store: Store, file: BinaryIO, progress: Progress = None, moves: list[Array] | None = None
) -> Header:
    """Write the scene into an empty file, and return its header there."""
    header = write_annex(file, copy_treelets(store, file, 0, FilePages(store), moves, progress))
    write_at(file, 0, 2 * header.encode())
    return header


def write_annex(file: BinaryIO, header: Header, old: Header | None = None) -> Header:
    """Add a header's annex after its last page, unless `old` has the same. Return the header to store."""
    stored, pages = header.with_annex(old)
    write_at(file, header.file_bytes, np.frombuffer(pages, np.uint8))
    return stored


def save_copy(store: Store, path: StrPath) -> None:
    """Write the scene to another file, which appears whole or not at all."""
    if store.is_at(path):
        raise ValueError(f"{path} is the scene's own file; call save or compact, or name another")
    try:
        with atomic_write(path, SCENE) as file:
            write_compact(store, file)
    except OSError as error:
        raise SceneFileError(f"{path} cannot be written: {error.strerror or error}") from error


@dataclass
class _Copier:
    store: Store
    file: BinaryIO
    written: FilePages
    moves: list[Array] | None
    next_page: int
    progress: Progress
    read_count: int = 0

    def ensure_written(self, pages: Int64s, sums: Array, depth: int) -> tuple[Int64s, Array]:
        """Return the pages and checksums that treelets have in the file, copying those that it lacks."""
        file_pages, new_sums = self.written.links_to(pages, sums)
        missing, step = (file_pages == NOWHERE).nonzero()[0], _BATCH_BYTES // self.store.header.treelet_bytes
        for start in range(0, len(missing), step):
            batch = missing[start : start + step]
            file_pages[batch], new_sums[batch] = self._copy(pages[batch], sums[batch], depth)
        return file_pages, new_sums

    def _copy(self, pages: Int64s, expected: Array, depth: int) -> tuple[Int64s, Array]:
        """Copy treelets, each after all that it links to. Return their new pages and checksums."""
        header = self.store.header
        self.read_count += len(pages)
        if depth < 0 or self.read_count > header.treelet_count:
            raise SceneFileError(f"{self.store.path} is malformed: its links don't form a tree")
        treelets = np.empty((len(pages), header.treelet_bytes), np.uint8)
        self.store.read(pages, expected, treelets)
        rows, quads, links = remote_links(treelets, np.arange(len(pages)))
        if ((children := pages[rows] - links["distance"]) < 0).any():
            raise SceneFileError(f"{self.store.path} is malformed: a link leads outside the file")
        if len(links):
            children, links["checksum"] = self.ensure_written(children, links["checksum"], depth - 1)
        give_way()
        new_pages = self.next_page + np.arange(len(pages))
        links["distance"] = new_pages[rows] - children
        treelets.view(LINK)[rows, quads] = links
        write_at(self.file, DATA_OFFSET + self.next_page * header.treelet_bytes, treelets)
        self.next_page += len(pages)
        if self.progress:
            self.progress(self.next_page, header.treelet_count)
        sums = checksums(treelets) if len(links) else expected
        if self.moves is not None:
            self.moves.append(moves := np.empty(len(pages), MOVE))
            moves["page"], moves["checksum"], moves["checksum_there"] = pages, expected, sums
        return new_pages, sums
