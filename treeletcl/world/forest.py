"""The treelets of several scenes in one cache.

Each scene has a range of the cache's page numbers. The lowest pages are a directory: treelets that hold
nothing but a link for each scene, and that stay resident. So a root is requested, loaded, stamped and evicted
like any other treelet, and a scene that no ray meets costs 16 bytes::

    pages    | directory | scene 0 | scene 1, with room for edits | (removed) | scene 2 |
                 links ------^ root          ^ root                                  ^ root
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.groups import group_starts
from treeletcl.arrays.types import Bools, Bytes, Int64s, UInt32s
from treeletcl.cache.cache import PageCache
from treeletcl.cache.table import NO_SLOTS, NONE, Pages, Slots, Wanted, grown
from treeletcl.errors import SceneFileError
from treeletcl.streaming.budget import Budget
from treeletcl.streaming.rooting import Root, load_below
from treeletcl.streaming.table import LinkTable
from treeletcl.tree.layout import HEADER, LINK, MIN_TREELET_BYTES, MISSING, QUAD_BYTES
from treeletcl.tree.store import Store
from treeletcl.world.models import Model
from treeletcl.world.placements import MAX_INSTANCES


def directory_length(scene_count: int, treelet_bytes: int) -> int:
    """Return how many treelets hold the links to so many scenes."""
    return max(-(-scene_count // (treelet_bytes // QUAD_BYTES - 1)), 1)


DIRECTORY_PAGES = directory_length(MAX_INSTANCES, MIN_TREELET_BYTES)
_SPARE_PAGES = 1 << 20
"""Page numbers are not reused, since reads of old ones may be in flight. The cache is emptied, and all scenes
renumbered, once the pages of removed scenes outnumber those in use by this many."""
_RANGE_PAGES = 1 << 10
"""In that comparison each scene counts as this many pages more than it has."""


@dataclass(eq=False)
class Tree:
    """A scene's range of pages, and the state of it that the cache holds."""

    model: Model
    first: int
    page_count: int
    store: Store
    root: Root

    def read(self, pages: Pages, rows: Bytes) -> None:
        """Fill rows with sorted pages. A smaller treelet ends in zeros, which change no checksum.

        A read may still be in flight when its scene is removed or renumbered. Its pages are then ignored.
        """
        own, size = pages[pages < self.first + self.page_count] - self.first, self.store.header.treelet_bytes
        try:
            if size == rows.shape[1]:
                self.store.read_unchecked(own, rows[: len(own)])
            elif size < rows.shape[1]:
                self.store.read_unchecked(own, small := np.empty((len(own), size), np.uint8))
                rows[: len(own), :size], rows[:, size:] = small, 0
        except SceneFileError:
            if self.model.instance_count:
                raise


class PageRanges:
    """Maps the cache's pages to scenes. Each change is one assignment, so reader threads need no lock."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget all ranges."""
        self._index: tuple[Pages, Sequence[Tree]] = np.empty(0, np.int64), ()
        self.end = DIRECTORY_PAGES

    def arrange(self, trees: Iterable[Tree]) -> None:
        """Make these the scenes that pages are read from."""
        ordered = sorted(trees, key=lambda tree: tree.first)
        self._index = np.array([tree.first for tree in ordered], np.int64), ordered

    def firsts(self, pages: Pages) -> Pages:
        """Return where the range of each of some scenes' pages starts."""
        firsts = self._index[0]
        return firsts[firsts.searchsorted(pages, "right") - 1]

    def home(self, page: int) -> tuple[Store, int]:
        """Return the store of a scene's page, and where its range starts."""
        firsts, trees = self._index
        tree = trees[int(firsts.searchsorted(page, "right")) - 1]
        return tree.store, tree.first

    def read(self, pages: Pages, out: Bytes) -> None:
        """Fill rows with sorted pages."""
        firsts, trees = self._index
        owners = firsts.searchsorted(pages, "right") - 1
        starts = group_starts(owners).tolist()
        for start, end in zip(starts, [*starts[1:], len(pages)], strict=True):
            if (owner := owners.item(start)) < 0:
                _write_directory(out[start:end])
            else:
                trees[owner].read(pages[start:end], out[start:end])


def _write_directory(rows: Bytes) -> None:
    rows[:] = 0
    rows.view(HEADER)["link_count"][:, 0] = rows.shape[1] // QUAD_BYTES - 1
    links = rows.view(LINK)[:, 1:]
    links["target"], links["entry_count"] = MISSING, 1


class ForestTable(LinkTable):
    """A link table with a directory. The directory's links hold no page: `roots` has each one's target."""

    def __init__(self, cache: PageCache, ranges: PageRanges, budget: Budget) -> None:
        super().__init__(cache, ranges.home, budget)
        self._ranges, self.links_each = ranges, budget.quad_mask
        self.roots = self.wanted(NO_SLOTS)
        self.own_bytes = self.device_bytes
        """The streamer adds its buffers of instances to `device_bytes`."""

    def parents(self, slots: Slots) -> Slots:
        parents = super().parents(slots)
        return np.where(self._residents.page[parents] < DIRECTORY_PAGES, NONE, parents)

    def is_current(self, wanted: Wanted) -> Bools:
        current, parent_pages = super().is_current(wanted), self._residents.page[wanted["parent"]]
        if len(rows := (parent_pages < DIRECTORY_PAGES).nonzero()[0]):
            current[rows] &= wanted[rows] == self._roots_at(wanted["link"][rows], parent_pages[rows])
        return current

    def _roots_at(self, links: Int64s, pages: Pages) -> Wanted:
        """Return the roots that some links, in these pages of the directory, lead to now."""
        return self.roots.take(pages * self.links_each + (links & self.links_each) - 1)

    def _follow_links(self, wanted: Wanted, parent_pages: Pages, distances: UInt32s) -> None:
        wanted["page"] = pages = parent_pages - distances
        is_astray = (pages < self._ranges.firsts(parent_pages)) | (distances == 0)
        if not is_astray.any():  # The directory's links have no distance, so none of those is here.
            return
        rows = (parent_pages < DIRECTORY_PAGES).nonzero()[0]
        is_astray[rows], wanted[rows] = False, self._roots_at(wanted["link"][rows], parent_pages[rows])
        if is_astray.any():
            raise self.malformed(parent_pages.item(is_astray.argmax()), "a link leads outside the file")

    def _find_boxes(self, members: Slots) -> None:
        firsts = self._ranges.firsts(self._residents.page[members])
        for first in np.unique(firsts):
            super()._find_boxes(members[firsts == first])


class Forest:
    """Keeps the cache in step with a world's models, which go by their numbers."""

    def __init__(self, cache: PageCache, table: ForestTable, ranges: PageRanges) -> None:
        self._cache, self._table, self._ranges = cache, table, ranges
        self._trees: dict[int, Tree] = {}
        self.directory = NO_SLOTS
        self._balance = 0
        """The pages of the present scenes, less those of removed ones."""

    @property
    def is_cluttered(self) -> bool:
        """Whether so many page numbers belong to removed scenes that it is time to `forget`."""
        return self._balance < -_SPARE_PAGES

    def forget(self) -> None:
        """Empty the cache."""
        self._cache.clear()
        self._ranges.clear()
        self._table.roots = self._table.wanted(NO_SLOTS)
        self._trees, self.directory, self._balance = {}, NO_SLOTS, 0

    def follow(self, models: Sequence[Model | None], numbers: Iterable[int]) -> None:
        """Update the cache for the models that were added, edited or removed."""
        cache, table, ranges = self._cache, self._table, self._ranges
        self._extend_directory(directory_length(len(models), cache.page_bytes))
        table.roots = grown(table.roots, len(models))
        edited, has_moved = [], False
        for number in numbers:
            model, tree = models[number], self._trees.get(number)
            if tree and tree.model is model and model.header.page_count <= tree.page_count:
                edited.append(number)
                continue
            has_moved = True
            if tree:
                tree.root.end_preview()
                tree.root.free(self._unlink(number))
                table.roots["page"][number] = 0
                self._balance -= 2 * (tree.page_count + _RANGE_PAGES)
                del self._trees[number]
            if model:
                self._trees[number] = self._new_tree(model)
                self._set_root(number)
        if has_moved:
            cache.grow(ranges.end)
            ranges.arrange(self._trees.values())
        for number in edited:
            self._follow_edit(number)

    def load_previews(self, numbers: Iterable[int]) -> bool:
        """As `Root.load_preview`, for some models."""
        trees = [self._trees[number] for number in numbers]
        return any([tree.root.load_preview(tree.store, tree.page_count) for tree in trees])  # noqa: C419

    def load_below(self) -> None:
        """Fill the free slots, from the roots down."""
        roots, find = self._table.roots.take(list(self._trees)), self._cache.residents.find
        self._cache.load(roots[find(roots["page"]) == NONE], evicts=False)
        slots = find(roots["page"])
        load_below(self._cache, self._table, slots[slots != NONE])

    def _extend_directory(self, length: int) -> None:
        cache = self._cache
        cache.grow(DIRECTORY_PAGES)
        while len(self.directory) < length:
            slots = cache.load(self._table.wanted(np.array([len(self.directory)])))
            assert len(slots), "the budget has a slot for each treelet of the directory"
            cache.residents.holds[slots] += 1
            self.directory = np.append(self.directory, slots)

    def _new_tree(self, model: Model) -> Tree:
        first, count = self._ranges.end, model.header.page_count
        if model.may_change:
            count += count + (1 << 16)
        self._ranges.end += count
        self._balance += count + _RANGE_PAGES
        return Tree(model, first, count, model.store, Root(self._cache, self._table, first))

    def _set_root(self, number: int) -> None:
        """Make a model's current root the target of its link in the directory."""
        tree, table = self._trees[number], self._table
        header, (page, quad) = tree.model.header, divmod(number, table.links_each)
        slot = self.directory.item(page)
        link, loaded_at = slot << table.quad_shift | quad + 1, self._cache.residents.loaded_at[slot]
        table.roots[number] = (
            tree.first + header.root.page,
            header.root.checksum,
            header.depth,
            link,
            slot,
            loaded_at,
        )
        tree.store, tree.root.header = tree.model.store, header

    def _unlink(self, number: int) -> Slots:
        """Cut a scene's root off the directory, and return its slot if it has one."""
        found = self._cache.residents.find(self._table.roots["page"][number : number + 1])
        slots: Slots = found[found != NONE]
        self._table.change(slots, self._table.wanted(NO_SLOTS), NO_SLOTS)
        return slots

    def _follow_edit(self, number: int) -> None:
        tree, holds = self._trees[number], self._cache.residents.holds
        root, slots = tree.root, self._unlink(number)
        if len(slots):
            root.slot, tree.store = slots.item(), tree.model.store
            holds[root.slot] += 1
            root.follow(tree.store)
            holds[root.slot] -= 1
        root.end_preview()
        self._set_root(number)
        if len(slots):
            self._table.attach(self._table.roots[number : number + 1], np.array([root.slot]))
