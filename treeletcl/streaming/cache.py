"""The treelets of one scene that are on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pyopencl as cl

from treeletcl.device import device_errors
from treeletcl.errors import SceneFileError
from treeletcl.sources import Array
from treeletcl.streaming.budget import Budget
from treeletcl.streaming.eviction import EvictionPolicy
from treeletcl.streaming.feedback import Feedback
from treeletcl.streaming.interface import SCENE, describe
from treeletcl.streaming.loading import Loader
from treeletcl.streaming.stats import Totals
from treeletcl.streaming.table import NONE, WANTED, PageTable, Placement
from treeletcl.tree.header import Header
from treeletcl.tree.layout import HEADER, checksums, remote_links
from treeletcl.tree.store import Store

_SHARE_A_PASS = 4
"""A pass replaces one in so many treelets. Less takes more passes; more evicts what rays are about to use."""


class TreeletCache:
    """A slot pool, its page table, and the loading that rays ask for.

    The device's page table is the links of the resident treelets themselves, so it grows with the pool and
    not with the scene, and a load or an eviction changes one word.
    """

    def __init__(
        self,
        store: Callable[[], Store],
        budget: Budget,
        queue: cl.CommandQueue,
        upload: str,
        policy: EvictionPolicy,
        totals: Totals,
    ) -> None:
        self.store, self.budget, self.queue, self.totals, self._policy = store, budget, queue, totals, policy
        self._loader = Loader(budget, queue, upload)
        self.pool = self._loader.pool
        with device_errors("allocating the page table"):
            self.feedback = Feedback(queue, self._loader.cells, budget)
        self.table = PageTable(budget.slot_count, budget.cell_shift, policy)
        self.scene = np.zeros((), SCENE)
        """The kernels' first argument."""
        self.scene["cell_shift"], self.scene["cell_mask"] = budget.cell_shift, budget.cell_mask
        self.scene["last_cell"] = (budget.slot_count << budget.cell_shift) - 1
        self.scene["request_capacity"] = budget.request_capacity
        self.now = 0
        self._header: Header | None = None
        self._is_sound = False

    @property
    def device_bytes(self) -> int:
        """The pool and its tables."""
        feedback = self.feedback
        return (
            self.pool.device_bytes
            + feedback.counters.size
            + feedback.requests.size
            + self.budget.change_bytes
        )

    @property
    def holds_scene(self) -> bool:
        """Whether the pool has a slot for each of the scene's treelets."""
        return self.table.slot_count >= self.store().header.treelet_count

    @contextmanager
    def working(self, fresh_pages: range = range(0), preloads: bool = False) -> Iterator[None]:
        """Surround all use. Whatever an error or an interrupt left half done, the next use starts afresh."""
        with device_errors("tracing a scene"):
            was_sound, self._is_sound = self._is_sound, False
            if not was_sound:
                self._empty()
            if self._header is not (header := self.store().header):
                if not (preloads and self._load_file()):
                    self._load_root(fresh_pages)
                describe(header, self.scene)
                self.scene["root"], self._header = self.table.root << self.table.cell_shift | 1, header
            try:
                yield
            except BaseException:
                self.queue.finish()  # A kernel doesn't keep alive the memory that it writes to.
                raise
            self._is_sound = True

    def tick(self) -> None:
        """Start a new pass, with a new stamp."""
        self.now += 1
        self.scene["stamp"], self.scene["link_stamp"] = self.now & 0xFFFFFFFF, self.now & 0x7FFF | 0x8000

    def last_used(self) -> Array:
        """Return, for each slot, the last pass that entered or loaded it."""
        age = np.uint32(self.now & 0xFFFFFFFF) - self.feedback.stamps()
        used: Array = np.maximum(self.now - age.astype(np.int64), self.table.loaded_at)
        return used

    def requests(self) -> tuple[Array, Array]:
        """Take the requests of the last pass, as `WANTED` treelets in file order, and their votes."""
        requests = self.feedback.take_requests()
        wanted, rows = self.table.wanted(requests["link"], requests, requests["level"])
        return wanted, requests["votes"][rows]

    def serve(self) -> None:
        """Load what the last pass asked for, or a part of it, and start the next pass.

        The part is the deepest, and of those the first in the file, where neighbours lie together, so the
        rays of one region finish before those of the next begin. The ray that made the deepest request either
        moves on or asks for something deeper still, so every few passes some ray advances, however small the
        pool.
        """
        wanted, table = self.requests()[0], self.table
        if len(wanted) <= table.free_count:
            self.load(wanted)
            return
        wanted = wanted.take(wanted["level"].argsort(kind="stable"))
        last_used = self.last_used()
        last_used[wanted["parent"]] = self.now  # Rays that wait there enter nothing, and leave no stamp.
        some = wanted[: max(table.free_count, table.slot_count // _SHARE_A_PASS, 1)]
        if not len(self.load(some, last_used).changes):
            self.load(wanted[:1], last_used)

    def load(
        self,
        wanted: Array,
        last_used: Array | None = None,
        before: float = np.inf,
        fetched: Array | None = None,
    ) -> Placement:
        """Upload and link the wanted treelets that fit, and start the next pass. See `PageTable.place`.

        `fetched` has their bytes, a row each, if they were read and checked already.
        """
        self.tick()
        placement = self.table.place(wanted, self.now, last_used, before)
        slots, table = placement.slots, self.table
        if len(slots) and fetched is not None:
            self._loader.write(fetched, placement.loaded, slots)
        elif len(slots):
            self._loader.read(self.store(), table.page[slots], slots)
            if (damaged := self.feedback.first_damaged(slots, table.checksum[slots])) is not None:
                raise self.store().damaged(table.page[damaged])
        self._link(placement.changes, len(slots))
        self.totals["evictions"] += placement.eviction_count
        return placement

    def preload(self) -> None:
        """Fill the free slots, from the root down."""
        loads_when_done = self.totals["loads"] + self.store().header.treelet_count
        with self.working(preloads=True):
            table = self.table
            parents = np.array([table.root] if self.totals["loads"] < loads_when_done else [])
            while len(parents) and table.free_count:
                links = self.feedback.children(parents)
                wanted = self.table.wanted(links["link"], links, links["level"])[0]
                self.load(wanted)
                parents = self.table.find(wanted.compress(wanted["level"] > 0))
                parents = parents[parents != NONE]
            self.queue.finish()

    def close(self) -> None:
        """Wait for the queue, and free the device's memory."""
        self._loader.close()
        del self.feedback

    def _empty(self) -> None:
        self.feedback.clear()
        self.table = PageTable(self.budget.slot_count, self.budget.cell_shift, self._policy)
        self._header = None

    def _link(self, changes: Array, load_count: int) -> None:
        self.feedback.set_links(changes, self.now & 0xFFFFFFFF)
        self.totals["loads"] += load_count
        self.totals["bytes_uploaded"] += load_count * self.budget.treelet_bytes

    def _load_file(self) -> bool:
        """Load the whole file in one go, if it holds nothing but its tree, and an empty pool has room."""
        header, table = self.store().header, self.table
        count = header.page_count
        if table.resident_count or not count == header.treelet_count <= table.slot_count:
            return False
        self.tick()
        slots = np.arange(count)
        self._loader.read(self.store(), slots, slots)
        changes = table.hold_file(header, self.feedback.children(slots), self.now)
        if changes is None or self.feedback.first_damaged(slots, table.checksum[:count]) is not None:
            self._empty()  # Loading from the root down will tell which treelet is at fault.
            return False
        self._link(changes, count)
        return True

    def _load_root(self, fresh_pages: range) -> None:
        """Load the header's root. An edit's treelets go up with it, and take over resident children."""
        store, table = self.store(), self.table
        header = store.header
        pages = fresh_pages[-max(table.slot_count // 2, 1) :]
        if header.root.page in pages:
            treelets = np.empty((len(pages), self.budget.treelet_bytes), np.uint8)
            store.read_unchecked(pages.start, treelets)
        else:
            pages, treelets = range(header.root.page, header.root.page + 1), store.treelets([header.root])
        wanted = np.zeros(len(pages), WANTED)
        wanted["page"], wanted["checksum"], wanted["parent"] = pages[::-1], checksums(treelets)[::-1], NONE
        wanted["level"] = treelets.view(HEADER)[::-1, 0]["level"]
        table.root = NONE
        self.load(
            wanted, self.last_used() if len(wanted) > table.free_count else None, fetched=treelets[::-1]
        )
        slots = table.find(wanted)[::-1]
        table.root = slots.item(pages.index(header.root.page))
        if table.root == NONE or table.checksum[table.root] != header.root.checksum:
            raise SceneFileError(f"{store.path} is damaged: its root fails its checksum")
        rows = (slots != NONE).nonzero()[0]
        index, cells, links = remote_links(treelets, rows)
        parents = slots[rows[index]]
        addresses, levels = parents << table.cell_shift | cells, table.level[parents] - 1
        children = table.wanted(addresses, links, levels)[0]
        self.load(children[table.find(children) != NONE])
