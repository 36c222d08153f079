"""Where the pages of a scene that is open for writing lie: in its file, in the spill file, or in both.

A page keeps its number and its bytes for as long as the scene is open. So a save or a compaction changes
nothing for the device, the undo history or a listing in progress. The file has numbers of its own, here
called *file pages*::

    page      0 1 2 3 | 4 5 6 7 8 9     0-3 came with the file; edits made 4-9, and the state uses 6 and 9
    file page 0 1 2 3 |     4     5     a save appends those two, and rewrites their links to match

A link holds a distance and a checksum, so a page's bytes in the file depend on where its children went.
Reading such a moved page puts its links back as they were.

Pages that aren't in the file, being unsaved or kept only for undo, lie in a temporary *spill file*.
"""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from treeletcl import system
from treeletcl.arrays.types import Array, Bytes, Int64s
from treeletcl.errors import SceneFileError
from treeletcl.process.turns import give_way
from treeletcl.tree.layout import LINK, remote_links
from treeletcl.tree.store import Store

NOWHERE = -1
MOVE = np.dtype([("page", np.int64), ("checksum", np.uint32), ("checksum_there", np.uint32)])
"""A page that was written to a file, with its checksum before and after its links were rewritten."""
_BATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class _Index:
    """Maps pages to their rows in a list. `pages` is sorted, and starts with a sentinel below all pages."""

    pages: Int64s = field(default_factory=lambda: np.array([NOWHERE]))
    rows: Int64s = field(default_factory=lambda: np.array([NOWHERE]))

    def __len__(self) -> int:
        return len(self.pages) - 1

    def find(self, pages: Int64s) -> Int64s:
        """Return each page's row in the list, or `NOWHERE`."""
        found = self.pages.searchsorted(pages, "right") - 1
        return np.where(self.pages[found] == pages, self.rows[found], NOWHERE)

    def extended(self, pages: Int64s) -> Self:
        order = pages.argsort()
        before = self.pages.searchsorted(pages[order], "right")
        return type(self)(
            np.insert(self.pages, before, pages[order]), np.insert(self.rows, before, len(self) + order)
        )


@dataclass(frozen=True)
class FilePages:
    """The scene file. Page p < `unmoved` is file page p, and `moves[i]` is file page `unmoved + i`."""

    store: Store
    unmoved: int = 0
    moves: Array = field(default_factory=lambda: np.empty(0, MOVE))
    index: _Index = field(default_factory=_Index)

    def file_pages(self, pages: Int64s) -> Int64s:
        """Return each page's file page, or `NOWHERE`."""
        rows = self.index.find(pages)
        return np.where(pages < self.unmoved, pages, np.where(rows == NOWHERE, NOWHERE, rows + self.unmoved))

    def links_to(self, pages: Int64s, checksums: Array) -> tuple[Int64s, Array]:
        """Return the file pages of pages, and their checksums there."""
        file_pages, checksums = self.file_pages(pages), checksums.copy()
        is_moved = file_pages >= self.unmoved
        checksums[is_moved] = self.moves["checksum_there"][file_pages[is_moved] - self.unmoved]
        return file_pages, checksums

    def extended(self, store: Store, first_file_page: int, moves: Sequence[Array]) -> Self:
        """Add pages that were written from a file page on. An annex or a failed save may lie before it."""
        gap = np.zeros(first_file_page - self.unmoved - len(self.moves), MOVE)
        gap["page"] = NOWHERE
        new = np.concatenate([gap, *moves], dtype=MOVE, casting="no")
        moved = np.concatenate([self.moves, new], dtype=MOVE, casting="no")
        return type(self)(store, self.unmoved, moved, self.index.extended(new["page"]))

    def read(self, pages: Int64s, out: Bytes) -> None:
        """Read pages. One that the file lacks reads as zeros; only a discarded state can ask for it."""
        file_pages = self.file_pages(pages)
        self.store.read_unchecked(np.maximum(file_pages, 0), out)
        out[file_pages == NOWHERE] = 0
        moved = (file_pages >= self.unmoved).nonzero()[0]
        if not len(moved):
            return
        index, quads, links = remote_links(out, moved)
        rows = moved[index]
        children = file_pages[rows] - links["distance"]
        is_moved = children >= self.unmoved
        moves = self.moves[children[is_moved] - self.unmoved]
        children[is_moved], links["checksum"][is_moved] = moves["page"], moves["checksum"]
        links["distance"] = pages[rows] - children
        out.view(LINK)[rows, quads] = links


@dataclass(frozen=True)
class PageMap:
    """Where each page lies. The spill file has those that `kept` lists, and then all from `first_new` on."""

    file: FilePages
    spill: BinaryIO
    first_new: int
    kept: _Index = field(default_factory=_Index)

    def spill_row(self, page: int) -> int:
        """Return the row of a page from `first_new` on."""
        return len(self.kept) + page - self.first_new

    def read(self, pages: Int64s, out: Bytes) -> None:
        """Fill the rows of `out` with some pages."""
        store = self.file.store
        if not len(pages) or pages.max() < self.file.unmoved:
            store.read_unchecked(pages, out)
            return
        rows = pages + self.spill_row(0)
        if pages.min() < self.first_new:
            rows = np.where(pages < self.first_new, self.kept.find(pages), rows)
        if (is_spilled := rows != NOWHERE).all():
            store._read_from(self.spill, 0, rows, out)
        elif not is_spilled.any():
            self.file.read(pages, out)
        else:
            for chosen in (is_spilled, ~is_spilled):
                part = np.empty((np.count_nonzero(chosen), out.shape[1]), np.uint8)
                self.read(pages[chosen], part)
                out[chosen] = part


class Pages:
    """All pages of an open scene. Any thread may read; one at a time may do the rest.

    The spill file is a nameless one beside the scene. The system keeps it in memory while it has room, and it
    vanishes with the process.
    """

    def __init__(self, store: Store, target: Path) -> None:
        self.path, self.target, self._page_bytes = store.path, target, store.header.treelet_bytes
        self.count = store.header.page_count
        """The first page number that no finished state has used."""
        self.page_map = PageMap(FilePages(store, self.count), self._new_spill(), self.count)
        self.moving = threading.Lock()
        """Held from before the file is replaced until `page_map` refers to the new one."""

    @property
    def spill_bytes(self) -> int:
        return self.page_map.spill_row(self.count) * self._page_bytes

    def read(self, pages: Int64s, out: Bytes) -> None:
        """Fill the rows of `out`. A read that overlaps a change of files is repeated, so it needs no lock."""
        while True:
            page_map = self.page_map
            try:
                page_map.read(pages, out)
            except SceneFileError:
                with self.moving:
                    if page_map is self.page_map:
                        raise
                continue
            if (
                page_map.spill is self.page_map.spill
                and page_map.file.store.file is self.page_map.file.store.file
            ):
                return

    def write(self, first_page: int, treelets: Bytes) -> None:
        """Put new pages in the spill file."""
        system.write_at(self.page_map.spill, self.page_map.spill_row(first_page) * self._page_bytes, treelets)

    def move_to(self, page_map: PageMap) -> None:
        """Switch to another page map, and close the files that only the old one has."""
        old, self.page_map = self.page_map, page_map
        self.discard(old)

    def discard(self, page_map: PageMap) -> None:
        """Close those files of a page map that the current one doesn't use."""
        if page_map.spill is not self.page_map.spill:
            page_map.spill.close()
        if page_map.file.store.file is not self.page_map.file.store.file:
            page_map.file.store.close()

    def collected(self, file: FilePages, roots: Int64s) -> PageMap:
        """Return a page map with a new spill file, of only what `roots` lead to and `file` lacks."""
        spill, kept = self._new_spill(), _Index()
        try:
            while len(
                pages := np.unique(roots[(file.file_pages(roots) == NOWHERE) & (kept.find(roots) == NOWHERE)])
            ):
                children = []
                for part, treelets in self._copy(pages, spill, len(kept)):
                    rows, _, links = remote_links(treelets, np.arange(len(part)))
                    children.append((part[rows] - links["distance"]).clip(0))
                kept, roots = kept.extended(pages), np.concatenate(children)
        except BaseException:
            spill.close()
            raise
        return PageMap(file, spill, self.count, kept)

    def for_new_file(self, file: FilePages, roots: Int64s) -> PageMap:
        """Return a page map that still has all that `roots` lead to once `file` replaces the old one.

        It either adds all pages that only the old file has to the spill file, or collects a new spill file,
        whichever copies less.
        """
        old = self.page_map
        lost = np.concatenate([np.arange(old.file.unmoved), old.file.moves["page"]])
        lost = lost[(lost != NOWHERE) & (lost < old.first_new)]
        lost = lost[(file.file_pages(lost) == NOWHERE) & (old.kept.find(lost) == NOWHERE)]
        if len(lost) * self._page_bytes > self.spill_bytes:
            return self.collected(file, roots)
        for _ in self._copy(lost, old.spill, old.spill_row(self.count)):
            pass
        kept = old.kept.extended(np.concatenate([np.arange(old.first_new, self.count), lost]))
        return replace(old, file=file, first_new=self.count, kept=kept)

    def _copy(self, pages: Int64s, spill: BinaryIO, first_row: int) -> Iterator[tuple[Int64s, Bytes]]:
        """Copy pages into a spill file from `first_row` on, and yield each batch of them with its bytes."""
        step = _BATCH_BYTES // self._page_bytes
        for start in range(0, len(pages), step):
            give_way()
            part = pages[start : start + step]
            self.read(part, treelets := np.empty((len(part), self._page_bytes), np.uint8))
            system.write_at(spill, (first_row + start) * self._page_bytes, treelets)
            yield part, treelets

    def _new_spill(self) -> BinaryIO:
        folder = self.target.parent if system.can_create_in(self.target.parent) else None
        return tempfile.TemporaryFile(buffering=0, dir=folder)
