"""Giving the cache a scene's root: at first, after each edit, and with all that fits below it."""

import numpy as np
from numpy.typing import NDArray

from treeletcl.cache.cache import PageCache
from treeletcl.cache.table import NO_SLOTS, NONE, Slots, Wanted, grown
from treeletcl.errors import SceneFileError
from treeletcl.streaming.table import WANTED, LinkTable
from treeletcl.tree.header import Header
from treeletcl.tree.layout import HEADER, checksums, remote_links
from treeletcl.tree.store import Store

_MOST_CHANGED_BYTES = 32 << 20
"""Of a larger edit, the lower treelets load when rays ask for them."""
_FEW_PAGES = 128
_MOST_SCANNED_SLOTS = 1 << 16
"""In a pool up to this size, the host finds a treelet's children sooner than the device can tell them."""

_Tree = tuple[Wanted, Slots, NDArray[np.bool_]]


class Root:
    """Keeps the resident tree that of the store's header.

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

    def forget(self) -> None:
        """Empty the cache."""
        self._cache.clear()
        self.slot, self._replaced, self.header = NONE, NONE, None

    def follow(self, store: Store, *, may_leave: bool = False) -> None:
        """Change to the store's state: keep what the two share, free the rest, and load what is new.

        With `may_leave`, what a small edit has replaced can stay until `free_replaced`. No ray reaches it.
        """
        self.free_replaced()
        cache, table, header, before = self._cache, self._table, store.header, self.header or store.header
        cache.grow(self._first + header.page_count)
        self._was_freed = grown(self._was_freed, max(header.page_count, before.page_count))
        first_new = before.page_count
        small = self._small_edit(store, first_new)
        tree, parent_rows, is_kept = small or self._upper_tree(store, first_new)

        kept = cache.residents.find(tree["page"].compress(is_kept))
        table.detach(kept)
        new = tree.compress(~is_kept)
        if self.slot in kept:
            cache.residents.holds[self.slot] -= 1
        else:
            self._replaced = self.slot
        # A larger pool is searched on the device, which a frame in progress forbids.
        has_room = len(new) <= cache.pool.free_count and cache.pool.slot_count <= _MOST_SCANNED_SLOTS
        if not (may_leave and small and has_room):
            self.free_replaced()
        table.refuse_shared(new)
        new["link"] = 0
        if len(new) and not len(cache.load(new, evicts=False)):
            cache.load(new[:1])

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

    def free_replaced(self) -> None:
        """Free the last root, and all below it that the new one doesn't share."""
        if (slot := self._replaced) != NONE:
            self._replaced = NONE
            self._cache.residents.holds[slot] -= 1
            self.free(np.array([slot]))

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

    def _small_edit(self, store: Store, first_new: int) -> _Tree | None:
        """Return what `_upper_tree` would from one read, if a few new pages are all that must load.

        A frame waits for this, and going down a level at a time takes several times as long.
        """
        header, residents, table = store.header, self._cache.residents, self._table
        count = header.root.page + 1 - first_new
        if not 0 < count <= min(_FEW_PAGES, self._cache.pool.slot_count // 2):
            return None
        # Links lead to lower pages, so from the root down to `first_new` parents come first.
        treelets = np.empty((count, header.treelet_bytes), np.uint8)
        store.read_unchecked(np.arange(first_new, first_new + count), treelets)
        owners, quads, links = remote_links(treelets, np.arange(count)[::-1])
        targets = owners + links["distance"]
        inner, is_reached = (targets < count).nonzero()[0], np.arange(count) == 0
        for _ in range(header.depth):
            is_reached[targets[inner].compress(is_reached[owners[inner]])] = True
        inner = inner.compress(is_reached[owners[inner]])
        inner = inner[targets[inner].argsort()]
        outer = ((targets >= count) & is_reached[owners]).nonzero()[0]
        pages = header.root.page - targets[outer]
        if pages.min(initial=0) < 0:
            return None
        slots = residents.find(pages + self._first)
        is_there = (slots != NONE) & (table.checksum[slots] == links["checksum"][outer])
        chosen, new_count = np.concatenate([inner, outer[is_there]]), 1 + len(inner)

        tree = np.zeros(1 + len(chosen), WANTED)
        tree["page"], tree["parent"] = self._first + header.root.page, NONE
        tree["page"][1:] -= targets[chosen]
        tree["checksum"][0], tree["checksum"][1:] = header.root.checksum, links["checksum"][chosen]
        tree["link"][1:] = quads[chosen]
        rows = count - 1 - is_reached.nonzero()[0]
        is_intact = np.array_equal(checksums(treelets)[rows], tree["checksum"][:new_count])
        if not is_intact or self._was_freed[pages[~is_there]].any():
            return None
        tree["level"][:new_count] = treelets.view(HEADER)["level"][rows, 0]
        tree["level"][new_count:] = table.level[slots[is_there]]
        parent_rows = np.concatenate([[0], (is_reached.cumsum() - 1)[owners[chosen]]])
        return tree, parent_rows, np.arange(len(tree)) >= new_count

    def _upper_tree(self, store: Store, first_new: int) -> _Tree:
        """Read the store's tree from the root down through changed treelets, as far as resident ones.

        Returns both kinds, parents first, with the link's quad in its parent as "link"; each one's parent as
        a row of that array; and which are resident.
        """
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
