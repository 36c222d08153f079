"""The treelets of one scene that are on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from treeletcl.device import device_errors
from treeletcl.errors import SceneFileError
from treeletcl.interrupts import uninterrupted
from treeletcl.pool import SlotPool
from treeletcl.sources import Array
from treeletcl.streaming.budget import Budget
from treeletcl.streaming.eviction import EvictionPolicy
from treeletcl.streaming.feedback import Feedback
from treeletcl.streaming.interface import SCENE, describe
from treeletcl.streaming.table import NONE, WANTED, PageTable, Placement
from treeletcl.threads import in_parts
from treeletcl.tree.header import Header
from treeletcl.tree.layout import CELL_BYTES, HEADER, checksums, remote_links
from treeletcl.tree.store import Store

STREAM = "treelets"
_THREAD_BYTES = 1 << 20


@dataclass
class Totals:
    """Running counts, which outlive a cache."""

    loads: int = 0
    evictions: int = 0
    bytes_uploaded: int = 0
    passes: int = 0
    kernel_seconds: float = 0.0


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
        self.pool = SlotPool(
            budget.slot_count, {STREAM: budget.treelet_bytes}, queue, upload, staging_bytes=0
        )
        self.pool.allocate(budget.slot_count)
        with device_errors("allocating the page table"):
            self.feedback = Feedback(queue, self.pool.buffers[STREAM], budget)
        cells = budget.treelet_bytes // CELL_BYTES
        self.table = PageTable(budget.slot_count, cells.bit_length() - 1, policy)
        self.scene = np.zeros((), SCENE)
        """The kernels' first argument."""
        self.scene["cell_shift"], self.scene["cell_mask"] = self.table.cell_shift, cells - 1
        self.scene["last_cell"] = budget.slot_count * cells - 1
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

    @contextmanager
    def working(self, fresh_pages: range = range(0)) -> Iterator[None]:
        """Surround all use. Whatever an error or an interrupt left half done, the next use starts afresh."""
        with device_errors("tracing a scene"):
            was_sound, self._is_sound = self._is_sound, False
            if not was_sound:
                self.feedback.clear()
                self.table = PageTable(self.budget.slot_count, self.table.cell_shift, self._policy)
                self._header = None
            if self._header is not self.store().header:
                self._load_root(fresh_pages)
            try:
                yield
            except BaseException:
                self.queue.finish()  # A kernel doesn't keep alive the memory that it writes to.
                raise
            self._is_sound = True

    def tick(self) -> None:
        """Start a new pass, with a new stamp."""
        self.now += 1
        self.scene["stamp"], self.scene["link_stamp"] = self.now & 0xFFFFFFFF, self.now % 0xFFFF + 1

    def last_used(self) -> Array:
        """Return, for each slot, the last pass that entered or loaded it."""
        age = np.uint32(self.now & 0xFFFFFFFF) - self.feedback.stamps()
        used: Array = np.maximum(self.now - age.astype(np.int64), self.table.loaded_at)
        return used

    def requests(self) -> Array:
        """Take the requests of the last pass, as distinct `WANTED` treelets with the most votes first."""
        requests = self.feedback.take_requests()
        wanted = self.table.wanted(*(requests[name] for name in ("link", "distance", "checksum", "level")))
        distinct = np.unique(wanted["page"], return_index=True)[1]
        distinct = distinct[np.argsort(-requests["votes"][distinct].astype(np.int64), kind="stable")]
        return wanted.take(distinct)

    def serve(self) -> None:
        """Load what the last pass asked for, or the most wanted part of it, and start the next pass.

        The deepest request is always served. The ray that made it either moves on or asks for something
        deeper still, so every few passes some ray advances, however small the pool.
        """
        wanted = self.requests()
        if len(wanted) <= self.table.free_count:
            self.load(wanted)
            return
        deepest = int(wanted["level"].argmin())
        wanted[[0, deepest]] = wanted[[deepest, 0]]
        last_used = self.last_used()
        # Less would take more passes, and more would evict what waiting rays are about to use.
        some = wanted[: max(self.table.free_count, self.table.slot_count // 6, 1)]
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

        `fetched` has their bytes, a row each, if they were read already.
        """
        self.tick()
        placement = self.table.place(wanted, self.now, last_used, before)
        if len(slots := placement.slots):
            with uninterrupted(), self.pool.overwrite(slots) as rows:
                if fetched is None:
                    self.read(wanted.take(placement.loaded), rows[STREAM], slots)
                else:
                    rows[STREAM][slots] = fetched[placement.loaded]
            self.pool.flush()
        self.feedback.set_links(placement.changes, self.now & 0xFFFFFFFF)
        self.totals.loads += len(slots)
        self.totals.bytes_uploaded += len(slots) * self.budget.treelet_bytes
        self.totals.evictions += placement.eviction_count
        return placement

    def read(self, wanted: Array, out: Array, rows: Array) -> None:
        """Read wanted treelets, best sorted by page, into rows of `out`. Any thread may call it."""
        store, pages, expected = self.store(), wanted["page"], wanted["checksum"]
        in_parts(
            lambda part: store.read(pages[part], expected[part], out, rows[part]),
            len(wanted),
            _THREAD_BYTES // self.budget.treelet_bytes,
        )

    def preload(self) -> None:
        """Fill the free slots, from the root down."""
        parents = np.array([self.table.root])
        while len(parents) and self.table.free_count:
            with uninterrupted(), self.pool.overwrite([]) as rows:
                wanted = self._children(rows[STREAM], parents, parents)
            self.load(wanted)
            parents = self.table.find(wanted)
            parents = parents[(parents != NONE) & (wanted["level"] > 0)]

    def close(self) -> None:
        """Wait for the queue, and free the device's memory."""
        self.pool.close()
        del self.feedback

    def _children(self, treelets: Array, rows: Array, slots: Array) -> Array:
        """The distinct treelets that some rows of `treelets`, which are resident in `slots`, link to."""
        index, cell, links = remote_links(treelets, rows)
        # Links out of an inline run lead deeper than this, but here the level only guides eviction.
        levels = self.table.level[slots][index] - 1
        addresses = slots[index] << self.table.cell_shift | cell
        wanted = self.table.wanted(addresses, links["distance"], links["checksum"], levels)
        return wanted.take(np.unique(wanted["page"], return_index=True)[1])

    def _load_root(self, fresh_pages: range) -> None:
        """Follow the store's header. An edit's treelets go up at once, and take over resident children."""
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
        children = self._children(treelets, rows, slots[rows])
        self.load(children[table.find(children) != NONE])
        describe(header, self.scene)
        self.scene["root"] = table.root << table.cell_shift | 1
        self._header = header
