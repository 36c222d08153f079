"""Copying a scene's treelets to new pages, leaving behind those that no link leads to any more."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from treeletcl.errors import SceneFileError
from treeletcl.files import SCENE, StrPath, atomic_write
from treeletcl.sources import Array
from treeletcl.system import write_at
from treeletcl.tree.header import DATA_OFFSET, Header
from treeletcl.tree.layout import LINK, checksums, remote_links
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 20

Progress = Callable[[int, int], None] | None
"""Is told how many treelets have been copied, and of how many."""


def copy_treelets(
    store: Store, file: BinaryIO, first_moved: int, first_free: int, progress: Progress = None
) -> Header:
    """Write the scene's treelets from page `first_moved` on into `file`, from its page `first_free` on.

    Return the header of the scene as it lies there. Each treelet is checked as it is read.
    """
    header, copier = store.header, _Copier(store, file, first_moved, first_free, progress)
    root = header.root
    if root.page >= first_moved:
        pages, sums = copier.copy(np.array([root.page]), np.array([root.checksum]), header.depth)
        root = root._replace(page=pages.item(), checksum=sums.item())
    return replace(header, root=root, page_count=copier.next_page)


def write_compact(store: Store, file: BinaryIO, progress: Progress = None) -> Header:
    """Write the scene into an empty file, and return its header there."""
    header = write_annex(file, copy_treelets(store, file, 0, 0, progress))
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
    first_moved: int
    next_page: int
    progress: Progress
    read_count: int = 0

    def copy(self, pages: Array, expected: Array, depth: int) -> tuple[Array, Array]:
        """Copy treelets, each after all that it links to. Return their new pages and checksums."""
        header = self.store.header
        self.read_count += len(pages)
        if depth < 0 or self.read_count > header.treelet_count:
            raise SceneFileError(f"{self.store.path} is malformed: its links don't form a tree")
        treelets = np.empty((len(pages), header.treelet_bytes), np.uint8)
        self.store.read(pages, expected, treelets)
        rows, cells, links = remote_links(treelets, np.arange(len(pages)))
        children, sums = pages[rows] - links["distance"], links["checksum"]
        moved = (children >= self.first_moved).nonzero()[0]
        step = _BATCH_BYTES // header.treelet_bytes
        for start in range(0, len(moved), step):
            batch = moved[start : start + step]
            children[batch], sums[batch] = self.copy(children[batch], sums[batch], depth - 1)
        new_pages = self.next_page + np.arange(len(pages))
        links["distance"] = new_pages[rows] - children
        treelets.view(LINK)[rows, cells] = links
        write_at(self.file, DATA_OFFSET + self.next_page * header.treelet_bytes, treelets)
        self.next_page += len(pages)
        if self.progress:
            self.progress(self.next_page, header.treelet_count)
        return new_pages, checksums(treelets) if len(links) else expected
