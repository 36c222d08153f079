"""A scene's page table, which is the links inside its resident treelets.

Resident treelets form one tree. Each puts a hold on its parent's slot, so only treelets without resident
children are evicted, and every resident one can be reached. The table grows with the pool and not with the
scene, and a load or an eviction changes one link on the device. kernels/links.cl has a link's bits.
"""

from collections.abc import Callable

import numpy as np

from treeletcl.arrays.types import Array, Bools, Float64s, Int64s, UInt32s
from treeletcl.cache.cache import PageCache
from treeletcl.cache.table import NONE, Pages, Slots, Wanted
from treeletcl.errors import SceneFileError
from treeletcl.streaming.budget import Budget
from treeletcl.streaming.feedback import Counts, Feedback
from treeletcl.streaming.interface import CHANGE, CHECK, LINK, STREAM, UNLINK
from treeletcl.tree.store import Store

WANTED = np.dtype(
    [(name, np.int64) for name in ("page", "checksum", "level", "link", "parent", "parent_loaded_at")]
)
"""A treelet to load. `link` is the address of the link to it, in the slot `parent`; a root has 0 and `NONE`.

`parent_loaded_at` is that slot's `loaded_at` at the request, which tells later if the slot has been reused.
"""
UNKNOWN = -1
"""As a wanted treelet's checksum: its parent isn't read yet, so `LinkTable.check` must follow the load."""
Home = Callable[[int], tuple[Store, int]]
"""Maps a page of the cache to its store, and to the cache's number for that store's page 0."""


class LinkTable:
    """The `PageTable` of a scene. It keeps each treelet's `checksum`, `level` and `link`, by slot."""

    def __init__(self, cache: PageCache, home: Home, budget: Budget) -> None:
        self._cache, self._residents, self._home = cache, cache.residents, home
        self.quad_shift, self.device_bytes = budget.quad_shift, budget.feedback_bytes + budget.change_bytes
        self.feedback = Feedback(cache.queue, cache.pool.buffers[STREAM], cache.residents.stamps, budget)
        self.checksum, self.level, self.link = (np.zeros(budget.slot_count, np.int64) for _ in range(3))
        self._boxes, self._boxed_at = (
            np.zeros((budget.slot_count, 2, 3)),
            np.zeros(budget.slot_count, np.int64),
        )

    def parents(self, slots: Slots) -> Slots:
        """Return the slot that links to each of some slots, or `NONE`."""
        links = self.link[slots]
        return np.where(links > 0, links >> self.quad_shift, NONE)

    def wanted(self, pages: Pages) -> Wanted:
        wanted = np.zeros(len(pages), WANTED)
        wanted["page"], wanted["checksum"], wanted["parent"] = pages, UNKNOWN, NONE
        return wanted

    def take_counts(self) -> Counts:
        """Wait for the kernels, and take the counts of their pass."""
        return self._checked(self.feedback.take_counts())

    def take_requests(self) -> Wanted:
        """Order requests for exact calls: lowest level first, then by page, which keeps regions together.

        So the rays of one region finish before those of the next begin. The ray that made the deepest request
        either moves on or asks for something deeper still, so every few passes some ray advances, however
        small the pool.
        """
        counts, requests = self.feedback.take_requests()
        self._checked(counts)
        wanted = self._missing(requests)
        return wanted.take(np.argsort(wanted["level"] << 32 | wanted["page"]))

    def take_frame(self) -> tuple[Counts, Wanted]:
        """Take the counts and requests of a frame, those with the most votes first."""
        counts, requests = self.feedback.take_requests(self._cache.frame_start & 0xFFFFFFFF)
        self._checked(counts)
        if len(requests) > 1:
            requests = requests.take(np.argsort(~requests["votes"]))
        return counts, self._missing(requests)

    def children(self, slots: Slots, *, linked_only: bool = False) -> Wanted:
        """Return the children of some slots, up to the list's capacity; `linked_only`, the resident ones."""
        counts, requests = self.feedback.children(slots, linked_only=linked_only)
        self._checked(counts)
        return self._targets(requests)

    def is_current(self, wanted: Wanted) -> Bools:
        current: Bools = self._residents.loaded_at[wanted["parent"]] == wanted["parent_loaded_at"]
        return current

    def needs(self, wanted: Wanted) -> Slots:
        return np.compress(wanted["parent"] != NONE, wanted["parent"])

    def change(self, removed: Slots, wanted: Wanted, slots: Slots) -> None:
        """The device checks each new treelet against its checksum, and links it only if that is right."""
        links = self.link[removed]
        self.detach(removed)
        changes = self._changes(wanted, slots, extra=len(links))
        changes["action"][: len(slots)] = np.where(wanted["checksum"] == UNKNOWN, LINK, CHECK)
        changes["link"][len(slots) :], changes["action"][len(slots) :] = links, UNLINK
        self._apply(changes)

    def check(self, wanted: Wanted, slots: Slots) -> None:
        """Wait for the device to check treelets that were loaded with an `UNKNOWN` checksum."""
        changes = np.zeros(len(slots), CHANGE)
        changes["slot"], changes["checksum"], changes["action"] = slots, wanted["checksum"], CHECK
        self._apply(changes)
        self.take_counts()

    def attach(self, wanted: Wanted, slots: Slots) -> None:
        """Link resident treelets that have no parent."""
        self._apply(self._changes(wanted, slots))

    def detach(self, slots: Slots) -> None:
        """Release some slots' holds on their parents. The caller must unlink them, or free the parents."""
        links = self.link[slots]
        np.subtract.at(self._residents.holds, links[links > 0] >> self.quad_shift, 1)
        self.link[slots] = 0

    def levels(self, slots: Slots) -> Int64s:
        return self.level[slots]

    def boxes(self, slots: Slots) -> Float64s:
        """Finding a box means reading the treelet's ancestors, so boxes are found on demand and cached."""
        loaded_at, family = (
            self._residents.loaded_at,
            [slots[self._boxed_at[slots] != self._residents.loaded_at[slots]]],
        )
        while len(family[-1]):
            parents = np.unique(self.parents(family[-1]))
            family.append(parents[parents != NONE])
        if len(members := np.unique(np.concatenate(family))):
            self._find_boxes(members)
            self._boxed_at[members] = loaded_at[members]
        return self._boxes[slots]

    def clear(self) -> None:
        self.link = np.zeros_like(self.link)
        self.feedback.clear()

    def malformed(self, page: int, fault: str) -> SceneFileError:
        """Return the error for the scene that a page belongs to."""
        return SceneFileError(f"{self._home(page)[0].path} is malformed: {fault}")

    def _find_boxes(self, members: Slots) -> None:
        """Fill in the boxes of sorted slots of one scene, which include each one's ancestors."""
        from treeletcl.tree.boxes import treelet_boxes  # Only a policy that looks needs the decoder.

        pages, parents = self._residents.page[members], self.parents(members)
        store, first = self._home(pages.item(0))
        rows = np.where(parents == NONE, NONE, members.searchsorted(parents))
        indices = treelet_boxes(store, pages - first, rows)
        self._boxes[members] = np.add(store.header.origin, indices * store.header.voxel_size)

    def _checked(self, counts: Counts) -> Counts:
        if counts.damaged is not None:
            store, first = self._home(page := self._residents.page.item(counts.damaged))
            raise store.damaged(page - first)
        return counts

    def _targets(self, requests: Array) -> Wanted:
        """Return the treelets that the links of an array of `REQUEST` lead to."""
        wanted = np.empty(len(requests), WANTED)
        if not len(requests):
            return wanted
        wanted["link"], wanted["checksum"], wanted["level"] = (
            requests[name] for name in ("link", "checksum", "level")
        )
        wanted["parent"] = parents = wanted["link"] >> self.quad_shift
        wanted["parent_loaded_at"] = self._residents.loaded_at[parents]
        self._follow_links(wanted, self._residents.page[parents], requests["distance"])
        return wanted

    def _follow_links(self, wanted: Wanted, parent_pages: Pages, distances: UInt32s) -> None:
        """Fill in the pages that links lead to. Each must be below its parent's, which rules out cycles."""
        wanted["page"] = pages = parent_pages - distances
        if pages.min() < 0 or not distances.all():
            raise self.malformed(0, "a link leads outside the file")

    def _missing(self, requests: Array) -> Wanted:
        wanted = self._targets(requests)
        self.refuse_shared(wanted)
        return wanted

    def refuse_shared(self, wanted: Wanted) -> None:
        """Raise unless the treelets behind some missing links are distinct, and none is resident."""
        pages = np.sort(wanted["page"])
        if len(pages) and ((pages[1:] == pages[:-1]).any() or self._residents.find(pages).max() != NONE):
            is_shared = (np.diff(pages, prepend=-1) == 0) | (self._residents.find(pages) != NONE)
            raise self.malformed(pages.item(is_shared.argmax()), "two links lead to one treelet")

    def _changes(self, wanted: Wanted, slots: Slots, extra: int = 0) -> Array:
        """Record treelets and their links, and return the changes that link them, then `extra` blank ones."""
        changes = np.zeros(len(slots) + extra, CHANGE)
        own = changes[: len(slots)]
        own["slot"], own["link"], own["checksum"] = slots, wanted["link"], wanted["checksum"]
        self.checksum[slots], self.level[slots], self.link[slots] = (
            wanted[name] for name in ("checksum", "level", "link")
        )
        np.add.at(self._residents.holds, self.needs(wanted), 1)
        return changes

    def _apply(self, changes: Array) -> None:
        self.feedback.change_links(changes, self._cache.now & 0xFFFFFFFF)
