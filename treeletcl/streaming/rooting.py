"""Loading a scene's root into the cache, replacing it after an edit, and preloading what is below it."""

import numpy as np

from treeletcl.arrays.types import Bools, Int64s
from treeletcl.cache.cache import PageCache
from treeletcl.cache.table import NO_SLOTS, NONE, Slots, Wanted, grown
from treeletcl.errors import SceneFileError
from treeletcl.streaming.interface import STREAM
from treeletcl.streaming.table import WANTED, LinkTable
from treeletcl.tree.header import Header
from treeletcl.tree.layout import HEADER, remote_links
from treeletcl.tree.preview import NewTreelets
from treeletcl.tree.store import Store

_MOST_CHANGED_BYTES = 32 << 20
"""At most this much of an edit loads at once. The rest loads when rays request it."""
_MOST_SCANNED_SLOTS = 1 << 16
"""Up to this pool size, scanning all slots for a treelet's children is faster than asking the device."""

_Tree = tuple[Wanted, Slots, Bools]
"""The top of a new state: its treelets, the row of each one's parent, and which are already resident.

The root is row 0. "link" is the link's quad within the parent treelet.
"""


class Root:
    """Keeps the resident treelets in step with the scene's state.

    An edit copies the path from the root to each treelet that it changes, and shares all the rest::

           old root      new root
            /    \\       /    \\
           a      b     a      b'         a and c stay in their slots, under new parents;
                 / \\          / \\         the old root, b and d are freed;
                c   d        c   d'       the new root, b' and d' load into free slots.

    The store's page 0 is page `first` of the cache.
    """

    def __init__(self, cache: PageCache, table: LinkTable, first: int = 0) -> None:
        self._cache, self._table, self._first = cache, table, first
        self.slot = self._replaced = NONE
        self.header: Header | None = None
        """The state that the cache holds."""
        self._was_freed = np.zeros(0, bool)
        """By page: whether an edit has replaced it, so that an undo loads it again."""
        self.was_previewed = False
        """Whether the last edit was loaded by `load_preview`, which means that frames are running."""
        self._ahead: tuple[NewTreelets, Slots] | None = None
        """The treelets of a coming edit, and the slots that they are held in until `follow`."""

    def forget(self) -> None:
        """Empty the cache."""
        self._cache.clear()
        self.slot, self._replaced, self.header, self._ahead = NONE, NONE, None, None

    def follow(self, store: Store, *, defer_free: bool = False) -> None:
        """Change to the store's state: keep what the two share, free the rest, and load what is new.

        With `defer_free`, the treelets that a small edit replaced stay, unreachable, until `free_replaced`.
        """
        self.free_replaced()
        cache, table, header, before = self._cache, self._table, store.header, self.header or store.header
        cache.grow(self._first + header.page_count)
        self._was_freed = grown(self._was_freed, max(header.page_count, before.page_count))
        first_new = before.page_count
        edit = self._new_treelets(store, first_new)
        small = self._small_tree(edit) if edit else None
        self.was_previewed = is_loaded = self.end_preview(keep=edit if small else None)
        tree, parent_rows, is_kept = small or self._upper_tree(store, first_new)

        # Take the shared subtrees off the old tree, so that freeing it spares them.
        kept = cache.residents.find(tree["page"].compress(is_kept))
        table.detach(kept)
        new = tree[:0] if is_loaded else tree.compress(~is_kept)
        if self.slot in kept:
            cache.residents.holds[self.slot] -= 1
        else:
            self._replaced = self.slot
        # In a larger pool `free` uses the request list, which it can't while a frame's kernels run.
        has_room = len(new) <= cache.pool.free_count and cache.pool.slot_count <= _MOST_SCANNED_SLOTS
        if not (defer_free and small and has_room):
            self.free_replaced()
        if len(new):
            table.refuse_shared(new)
            # Load the new treelets unlinked, into free slots. Only the root may evict.
            new["link"] = 0
            if not len(
                cache.load(new, evicts=False, rows={STREAM: edit.treelets} if edit and small else None)
            ):
                cache.load(new[:1])

        # Link each treelet to its parent. Free those whose parent got no slot.
        slots = cache.residents.find(tree["page"])
        self.slot, parents = slots.item(0), slots[parent_rows]
        cache.residents.holds[self.slot] += 1
        tree["parent"], tree["link"] = parents, tree["link"] | parents << table.quad_shift
        has_parent, is_resident = parents != NONE, slots != NONE
        is_resident[0] = False
        table.attach(tree.compress(is_linked := is_resident & has_parent), slots[is_linked])
        if len(orphans := slots[is_resident & ~has_parent]):
            self.free(orphans)
        self.header = header

    def load_preview(self, store: Store, page_limit: float = np.inf) -> bool:
        """Load the treelets of an edit that is about to follow `store`, if any. Return whether it did."""
        cache, new = self._cache, store.preview.take(store.header) if store.preview else None
        if not new or self._ahead or self.header is not store.header:
            return False
        if len(new.treelets) > cache.pool.free_count or new.header.page_count > page_limit:
            return False
        cache.grow(self._first + new.header.page_count)
        wanted = self._links_of(new, np.arange(len(new.treelets)))
        wanted["link"] = 0
        self._ahead = new, (slots := cache.load(wanted, evicts=False, rows={STREAM: new.treelets}))
        cache.residents.holds[slots] += 1
        return True

    def end_preview(self, keep: NewTreelets | None = None) -> bool:
        """Free what `load_preview` has loaded, unless that is the edit to `keep`. Return whether it was."""
        if not self._ahead:
            return False
        (new, slots), self._ahead = self._ahead, None
        self._cache.residents.holds[slots] -= 1
        if new is not keep:
            self._cache.drop(slots)
        return new is keep

    def free_replaced(self) -> bool:
        """Free the last root, and all below it that the new one doesn't share. Return whether it did."""
        if (slot := self._replaced) != NONE:
            self._replaced = NONE
            self._cache.residents.holds[slot] -= 1
            self.free(np.array([slot]))
        return slot != NONE

    def load_file(self, store: Store) -> bool:
        """Load the whole file in one go, if it holds nothing but its tree, and an empty pool has room."""
        cache, table, header = self._cache, self._table, store.header
        count, root = header.page_count, header.root
        if self.header or not root.page + 1 == count == header.treelet_count <= cache.pool.free_count:
            return False
        cache.grow(count)
        slots = cache.load(table.wanted(np.arange(count)))
        try:
            tree = np.concatenate([table.children(slots), self._root_of(header)])
            tree = tree.take(tree["page"].argsort())
            if np.array_equal(tree["page"], np.arange(count)):
                table.check(tree, slots)
                table.attach(tree, slots)
                self.slot, self.header = slots.item(-1), header
                cache.residents.holds[self.slot] += 1
                return True
        except SceneFileError:
            pass  # Loading from the root down will tell which treelet is at fault.
        self.forget()
        return False

    def _root_of(self, header: Header) -> Wanted:
        root = self._table.wanted(np.array([self._first + header.root.page]))
        root["checksum"], root["level"] = header.root.checksum, header.depth
        return root

    def _new_treelets(self, store: Store, first_new: int) -> NewTreelets | None:
        """Return the treelets of a small edit: as its writer has offered them, or else from the store."""
        new = store.preview.new if store.preview else None
        if not (new and new.header is store.header and new.first_page == first_new):
            new = NewTreelets.read(store, first_new)
        return new if new and len(new.treelets) <= self._cache.pool.slot_count // 2 else None

    def _small_tree(self, new: NewTreelets) -> _Tree | None:
        """A fast `_upper_tree` for a small edit. None if older treelets must load too, as after an undo."""
        table, count = self._table, len(new.treelets)
        slots = self._cache.residents.find(new.pages + self._first)
        is_listed = (slots != NONE) & (table.checksum[slots] == new.checksums)
        is_listed[:count] = True
        if self._was_freed[new.pages[~is_listed]].any():
            return None
        tree = self._links_of(new, rows := is_listed.nonzero()[0])
        tree["level"][count:] = table.level[slots[rows[count:]]]
        return tree, new.parents[rows], rows >= count

    def _links_of(self, new: NewTreelets, rows: Int64s) -> Wanted:
        """Return some links of an edit, which start with all those to its new treelets."""
        wanted = self._table.wanted(new.pages[rows] + self._first)
        wanted["checksum"], wanted["link"] = new.checksums[rows], new.quads[rows]
        wanted["level"][: len(new.levels)] = new.levels
        return wanted

    def _upper_tree(self, store: Store, first_new: int) -> _Tree:
        """Read the new state level by level, through changed treelets, and stop at resident ones."""
        cache, size = self._cache, store.header.treelet_bytes
        room = min(max(cache.pool.slot_count // 2, 1), _MOST_CHANGED_BYTES // size)
        found: list[_Tree] = []
        layer, parent_rows, row_count = self._root_of(store.header), np.zeros(1, np.int64), 0
        while len(layer):
            slots = cache.residents.find(layer["page"])
            is_kept = (slots != NONE) & (self._table.checksum[slots] == layer["checksum"])
            own = layer["page"] - self._first
            is_new = ~is_kept & ((own >= first_new) | self._was_freed[own] | (not found))
            is_new &= is_new.cumsum() <= room
            layer, parent_rows, is_kept = (array[is_kept | is_new] for array in (layer, parent_rows, is_kept))
            found.append((layer, parent_rows, is_kept))

            new = (~is_kept).nonzero()[0]
            treelets = np.empty((len(new), size), np.uint8)
            store.read(layer["page"][new] - self._first, layer["checksum"][new], treelets)
            layer["level"][is_kept] = self._table.level[cache.residents.find(layer["page"][is_kept])]
            layer["level"][new] = treelets.view(HEADER)[:, 0]["level"]
            index, quads, links = remote_links(treelets, np.arange(len(new)))
            pages = layer["page"][new[index]] - links["distance"]
            if len(pages) and pages.min() < self._first:
                raise SceneFileError(f"{store.path} is malformed: a link leads outside the file")
            parent_rows, row_count, room = row_count + new[index], row_count + len(layer), room - len(new)
            layer = np.zeros(len(pages), WANTED)
            layer["page"], layer["checksum"], layer["link"], layer["parent"] = (
                pages,
                links["checksum"],
                quads,
                NONE,
            )
        tree, parent_rows, is_kept = map(np.concatenate, zip(*found, strict=True))
        return tree, parent_rows, is_kept

    def free(self, tops: Slots) -> None:
        """Free treelets that have no parent, and all that is still attached below them."""
        cache, table, dead = self._cache, self._table, [NO_SLOTS, tops]
        while len(parents := dead[-1][cache.residents.holds[dead[-1]] > 0]):
            if cache.pool.slot_count <= _MOST_SCANNED_SLOTS:
                is_parent = np.zeros(cache.pool.slot_count, bool)
                is_parent[parents] = True
                slots = is_parent.take(table.link >> table.quad_shift).nonzero()[0]
                dead.append(slots.compress(table.link[slots] > 0))
                continue
            children = table.children(parents, linked_only=True)
            slots = cache.residents.find(children["page"])
            dead.append(slots[(slots != NONE) & (table.link[slots] == children["link"])])
        slots = np.concatenate(dead)
        table.detach(slots)
        pages = cache.residents.page[slots] - self._first
        self._was_freed[pages[pages < len(self._was_freed)]] = True
        cache.drop(slots)


def load_below(cache: PageCache, table: LinkTable, parents: Slots) -> None:
    """Fill the free slots, from some resident roots down."""
    while len(parents) and cache.pool.free_count:
        children = table.children(parents)
        children = children.take(children["page"].argsort())
        slots = cache.residents.find(children["page"])
        missing = children[(slots == NONE) | (table.link[slots] != children["link"])]
        table.refuse_shared(missing)
        cache.load(missing, evicts=False)
        parents = cache.residents.find(children["page"][children["level"] > 0])
        parents = parents[parents != NONE]
