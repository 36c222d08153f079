"""The host's record of which treelet is in which slot. It works on whole arrays, and uses no OpenCL."""

from dataclasses import dataclass

import numpy as np

from treeletcl.groups import group_starts
from treeletcl.sources import Array
from treeletcl.streaming.eviction import Candidates, EvictionPolicy
from treeletcl.tree.header import Header
from treeletcl.tree.layout import MISSING

NONE = -1

WANTED = np.dtype(
    [(name, np.int64) for name in ("page", "checksum", "level", "link", "parent", "parent_loaded_at")]
)
"""A treelet to bring in, and the link to point at it: a cell of the slot `parent`, which may be NONE."""


@dataclass(frozen=True)
class Placement:
    """Where wanted treelets went. `changes` holds the (link, target) pairs that the device must apply."""

    loaded: Array
    """Which of the wanted treelets must be uploaded, by index."""
    slots: Array
    changes: Array
    eviction_count: int


class PageTable:
    """Resident treelets form trees, and only their leaves are evicted, so a link never outlives its target.

    A treelet is known by its page and checksum. One that an edit has cut off stays until it is evicted, and
    an undo links it again without a load.
    """

    def __init__(self, slot_count: int, cell_shift: int, policy: EvictionPolicy) -> None:
        self.slot_count, self.cell_shift, self.policy = slot_count, cell_shift, policy
        self.resident_count = 0
        self.root = NONE
        self.page, self.checksum, self.level, self.link, self.parent, self.loaded_at = (
            np.zeros(slot_count, np.int64) for _ in range(6)
        )
        # Only entries that `page` confirms count, so it starts as untouched zeros and is never cleared.
        self._slot_of_page = np.zeros(0, np.int32)

    @property
    def free_count(self) -> int:
        """How many slots were never used. They are the highest."""
        return self.slot_count - self.resident_count

    def wanted(self, addresses: Array, links: Array, levels: Array) -> tuple[Array, Array]:
        """Describe the distinct treelets behind links of resident ones, in file order.

        `links` has a `distance` and a `checksum` for each address. Also returns each treelet's index in it.
        """
        distances = links["distance"]
        # A link must lead backwards, or the tree could hold a cycle. The file refuses page -1.
        pages = np.where(
            distances > 0, np.maximum(self.page[addresses >> self.cell_shift] - distances, NONE), NONE
        )
        order = pages.argsort()
        order = order[group_starts(pages[order])]
        wanted = np.empty(len(order), WANTED)
        wanted["page"], wanted["checksum"], wanted["level"] = (
            pages[order],
            links["checksum"][order],
            levels[order],
        )
        wanted["link"] = addresses[order]
        wanted["parent"] = parents = wanted["link"] >> self.cell_shift
        wanted["parent_loaded_at"] = self.loaded_at[parents]
        return wanted, order

    def is_current(self, wanted: Array) -> Array:
        """Whether each wanted treelet's parent is still in its slot."""
        current: Array = self.loaded_at[wanted["parent"]] == wanted["parent_loaded_at"]
        return current

    def find(self, wanted: Array) -> Array:
        """Return the slot of each wanted treelet, or NONE."""
        needed = int(wanted["page"].max(initial=0)) + 1
        if needed > len(self._slot_of_page):
            self._slot_of_page = np.zeros(2 * needed, np.int32)
            self._slot_of_page[self.page[: self.resident_count]] = np.arange(self.resident_count)
        slots = self._slot_of_page[wanted["page"]].astype(np.int64)
        is_there = (self.page[slots] == wanted["page"]) & (self.checksum[slots] == wanted["checksum"])
        return np.where(is_there & (slots < self.resident_count), slots, NONE)

    def place(self, wanted: Array, now: int, last_used: Array | None, before: float = np.inf) -> Placement:
        """Give slots to as many of the distinct wanted treelets as fit, in their order.

        With `last_used`, each slot's stamp, treelets last used `before` that time may be evicted.
        """
        slots = self.find(wanted)
        absent = (slots == NONE).nonzero()[0]
        victims = np.empty(0, np.int64)
        if len(absent) > self.free_count and last_used is not None:
            keep = np.concatenate([wanted["parent"], slots, [self.root]])
            victims = self._victims(len(absent) - self.free_count, keep, last_used, before)
        fresh = np.arange(self.resident_count, min(self.resident_count + len(absent), self.slot_count))
        # In the order of both pages and slots, reads and uploads merge into the longest ranges.
        loaded = absent[: len(fresh) + len(victims)]
        loaded = loaded[wanted["page"][loaded].argsort(kind="stable")]
        moved = slots[(slots != NONE) & (self.link[slots] != wanted["link"])]
        slots[loaded] = new_slots = np.concatenate([victims, fresh])
        placed, slots = wanted.compress(slots != NONE), slots[slots != NONE]

        unlinked = np.concatenate([victims, moved])
        unlinked = unlinked[self.parent[unlinked] != NONE]
        has_parent = placed["parent"] != NONE
        changes = np.empty((len(unlinked) + int(has_parent.sum()), 2), np.uint32)
        changes[:, 0] = np.concatenate([self.link[unlinked], placed["link"][has_parent]])
        changes[: len(unlinked), 1] = MISSING
        changes[len(unlinked) :, 1] = slots[has_parent] << self.cell_shift | 1

        self.resident_count += len(fresh)
        self.loaded_at[new_slots] = now
        self._slot_of_page[placed["page"]] = slots
        for name in ("page", "checksum", "level", "link", "parent"):
            getattr(self, name)[slots] = placed[name]
        return Placement(loaded, new_slots, changes, len(victims))

    def hold_file(self, header: Header, requests: Array, now: int) -> Array | None:
        """Note, in an empty table, a file whose page p is in slot p. `requests` has all its links.

        Returns the changes that link it or, unless the pages form one tree under the last, None.
        """
        root, count, links = header.root.page, header.page_count, requests["link"].astype(np.int64)
        parents, slots = links >> self.cell_shift, np.arange(count, dtype=np.int32)
        pages = parents - requests["distance"]
        if root != count - 1 or not np.array_equal(np.sort(pages), slots[:root]):
            return None
        self.page[:count], self.loaded_at[:count] = slots, now
        self.link[pages], self.parent[pages] = links, parents
        self.checksum[pages], self.level[pages] = requests["checksum"], requests["level"]
        self.checksum[root], self.level[root], self.parent[root] = header.root.checksum, header.depth, NONE
        self.root, self.resident_count, self._slot_of_page = root, count, slots
        changes = np.empty((root, 2), np.uint32)
        changes[:, 0], changes[:, 1] = links, pages << self.cell_shift | 1
        return changes

    def _victims(self, count: int, keep: Array, last_used: Array, before: float) -> Array:
        resident = slice(self.resident_count)
        may_go = np.zeros(self.slot_count + 1, bool)  # NONE marks the spare last element.
        may_go[resident] = last_used[resident] < before
        may_go[self.parent[resident]] = may_go[keep] = False
        slots = may_go.nonzero()[0]
        if len(slots) <= count:
            return slots
        candidates = Candidates(slots, last_used[slots], self.loaded_at[slots], self.level[slots])
        ranks = np.asarray(self.policy.rank(candidates))
        if ranks.shape != slots.shape:
            raise ValueError(f"the eviction policy gave shape {ranks.shape} for {len(slots)} candidates")
        return np.sort(slots[ranks.argpartition(count)[:count]])
