"""The page cache. The package's docstring has the states that a page goes through."""

import contextlib
import functools
import operator
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array, Bools, Bytes, Int64s
from treeletcl.cache import flat
from treeletcl.cache.admission import Admission
from treeletcl.cache.backlog import Backlog
from treeletcl.cache.eviction import EvictionPolicy, checked_policy
from treeletcl.cache.kernels import CacheKernel
from treeletcl.cache.launching import Launches
from treeletcl.cache.reader import Reader, Source, call_source
from treeletcl.cache.residents import Residents
from treeletcl.cache.stats import CacheStats, Totals, UpdateReport
from treeletcl.cache.table import NO_SLOTS, NONE, Pages, PageTable, Recorder, Slots, Wanted
from treeletcl.display.sizes import DEFAULT_UPLOAD_BUDGET, Size, parse_size, parse_upload_budget
from treeletcl.errors import PoolError
from treeletcl.opencl.device import check_process, default_memory, device_errors, resolve_queue
from treeletcl.pool import LowestFirst, SlotPool, UploadStrategy
from treeletcl.pool.allocator import AllocatorFactory
from treeletcl.pool.slots import as_slots, distinct
from treeletcl.pool.streams import Stream, StreamSpec
from treeletcl.pool.upload import StrategyFactory
from treeletcl.process.interrupts import uninterrupted

MAX_PAGES = 2**32 - 1
_MAX_BYTES_IN_FLIGHT = 64 << 20
"""Bounds the pinned memory that reads in flight take."""
_FEW_PAGES, _FETCH_SECONDS = 256, 0.003
"""`fetch` starts a read of fewer pages than this at most once in this time."""
_SPARE_DIVISOR = 64
"""When `upload_finished` must evict, it frees another 1/64 of the pool."""
_SERVE_DIVISOR = 4
"""`serve` evicts at most a quarter of the pool. Less takes more passes; more evicts pages needed soon."""


class PageCache:
    """Keeps the pages that kernels use, numbered 0 to `page_count` - 1, in a `SlotPool`.

    ``read(pages, rows)`` fills ``rows[stream]``, which has a row for each of `pages`. Threads call it.
    `streams`, `queue`, `upload` and `allocator` are as for `SlotPool`. `device_memory` bounds the pool and
    its tables: by default 1 GiB, or a quarter of a smaller device. `slot_count` sizes the pool instead.
    `table` is for clients, such as scenes, that bring a `PageTable` of their own.

    Threads may share a cache; a lock serializes its calls.
    """

    def __init__(
        self,
        read: Source,
        page_count: int,
        streams: Mapping[str, StreamSpec],
        device_memory: Size | None = None,
        queue: cl.CommandQueue | None = None,
        upload: str | StrategyFactory | UploadStrategy = "auto",
        *,
        eviction: EvictionPolicy | None = None,
        allocator: AllocatorFactory = LowestFirst,
        slot_count: int | None = None,
        table: Callable[["PageCache"], PageTable] | None = None,
    ) -> None:
        if not callable(read):
            raise TypeError(f"read must be a function of (pages, rows), not {type(read).__name__}")
        self.page_count = operator.index(page_count)
        if not 1 <= self.page_count <= MAX_PAGES:
            raise ValueError(f"page_count is {page_count}; a cache has 1 to {MAX_PAGES:,} pages")
        self._read, policy, self.queue = read, checked_policy(eviction), resolve_queue(queue)
        if slot_count is None:
            slot_count = self._slots_within(device_memory, streams)
        elif device_memory is not None:
            raise ValueError("give device_memory or slot_count, not both")
        self.pool = SlotPool(slot_count, streams, self.queue, upload, allocator=allocator, staging_bytes=0)
        self.page_bytes = sum(self.pool.slot_bytes.values())
        self.totals: Totals = defaultdict(int)
        self.now = self.frame_start = 1
        """A clock that ticks for each frame, kernel pass and load; and its time when this frame began."""
        self.closed, self._fetched_at = False, 0.0
        self.recorder: Recorder | None = None
        with device_errors("allocating a page table"):
            self.residents = Residents(self.queue, self.pool.slot_count, self.page_count)
            self.launches = Launches(self.queue, self.totals)
            self.table = table(self) if table else flat.FlatTable(self.queue, self.residents, self.page_count)
        self._reader, self._backlog = Reader(read, self.pool, self.page_count), Backlog(self.pool.slot_count)
        self._admission = Admission(self, policy, self._reader, self._backlog)
        self._budget_bytes, self._lock = parse_size(DEFAULT_UPLOAD_BUDGET), threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.stats.resident_count} resident"
        return f"<PageCache of {self.page_count} pages in {self.pool.slot_count} slots, {state}>"

    @property
    def stats(self) -> CacheStats:
        """What the cache has done, and what it holds now."""
        with self._lock:
            if self.closed:
                return CacheStats(**self.totals)
            return CacheStats(
                **self.totals,
                device_bytes=self.pool.device_bytes + self.residents.stamps.size + self.table.device_bytes,
                slot_count=self.pool.slot_count,
                resident_count=self.pool.slot_count - self.pool.free_count,
            )

    def kernel(self, source: str, name: str) -> CacheKernel:
        """Build a kernel of your own that includes ``pagecache.h``. See docs/cache.md."""
        with self.using():
            return CacheKernel(self, source, name)

    def find(self, pages: ArrayLike) -> Slots:
        """Return each page's slot, or -1 where it is not resident. This does not count as a use."""
        with self.using():
            return self.residents.find(self._checked(pages))

    def require(self, pages: ArrayLike) -> Slots:
        """Load the pages that are missing, now, and return each page's slot.

        If they cannot all be resident beside the pinned ones, raise `PoolError` and change nothing.
        """
        with self.using():
            given = self._checked(pages)
            ordered, room = distinct(given), self.pool.slot_count - self._admission.pinned_count
            if (needed := len(ordered) - np.count_nonzero(self._admission.is_pinned[ordered])) > room:
                raise PoolError(
                    f"{needed} pages don't fit: the cache has {self.pool.slot_count} slots, of which "
                    f"{self._admission.pinned_count} are pinned; ask for fewer, or give it more device_memory"
                )
            slots = self.residents.find(ordered)
            kept = slots[slots != NONE]
            self.load(self.table.wanted(ordered[slots == NONE]), keep=kept)
            self.residents.touched_at[kept] = self.now
            return self.residents.find(given)

    def prefetch(self, pages: ArrayLike) -> None:
        """Start reading pages in the background, in this order, after any that kernels have requested."""
        with self.using():
            given = self._checked(pages)
            self._backlog.add(given[np.sort(np.unique(given, return_index=True)[1])], first=False)
            self._fetch_backlog()

    def pin(self, pages: ArrayLike) -> Slots:
        """`require` pages, and keep them in those slots until `unpin`. Pins are not counted."""
        with self.using():
            slots = self.require(pages)
            self._admission.set_pinned(distinct(self._checked(pages)), True)
            return slots

    def unpin(self, pages: ArrayLike) -> None:
        """Let pages be evicted again."""
        with self.using():
            self._admission.set_pinned(distinct(self._checked(pages)), False)

    def invalidate(self, pages: ArrayLike) -> None:
        """Declare that some pages have changed at the source. No later kernel sees their old contents.

        Pinned pages are read again at once, into the same slots. The others load when they are next wanted.
        """
        with self.using():
            ordered = distinct(self._checked(pages))
            self._reader.invalidate(ordered)
            if self.recorder:
                self.recorder.dropped(ordered)
            slots = self.residents.find(ordered)
            ordered, slots = ordered[slots != NONE], slots[slots != NONE]
            is_pinned = self._admission.is_pinned[ordered]
            try:
                self._fill(ordered[is_pinned], slots[is_pinned])
                self._admission.count_loads(int(is_pinned.sum()))
                slots = slots[~is_pinned]
            except BaseException:
                self._backlog.add(ordered[is_pinned], first=True)
                raise
            finally:
                self.drop(slots)

    def update(self, upload_budget: Size = DEFAULT_UPLOAD_BUDGET) -> UpdateReport:
        """End a frame: start reading what its kernels requested, and upload what has been read by now.

        It waits for the kernels, but never for a read. It uploads at most `upload_budget`, and evicts nothing
        that this frame used. If a background read has failed, this raises its error after the uploads.
        """
        with self.using():
            self._budget_bytes = parse_upload_budget(upload_budget, self.page_bytes)
            requested = self._take_requests()
            self._backlog.add(requested["page"], first=True)
            self._reader.prefer(requested["page"])
            finished = self._reader.finished(self._budget_bytes // self.page_bytes, 0)
            try:
                loaded_count = self._admission.upload_finished(finished, self._budget_bytes)
            finally:
                self._fetch_backlog()  # Last, since threads that start reading compete for the GIL.
            return UpdateReport(
                len(requested), loaded_count, len(self._backlog) + self._reader.in_flight_count
            )

    def serve(self) -> int:
        """Load what kernels have requested, or its most wanted part, now. Return how many pages that loaded.

        For exact work: run the kernel again until this returns 0. Unlike `update` it waits for the source,
        and may evict pages that the kernel has just used.
        """
        with self.using():
            wanted, pool = self._take_requests(), self.pool
            if not len(wanted):
                return 0
            if len(wanted) > pool.free_count:  # Keep the parents of requests that wait for a later pass.
                self.residents.touched_at[self.table.needs(wanted)] = self.now
            some = wanted[: max(pool.free_count, pool.slot_count // _SERVE_DIVISOR, 1)]
            # The parents of `some` may fill the pool. Then load the first alone, which protects only its own.
            if not (count := len(self.load(some)) or len(self.load(wanted[:1]))):
                raise PoolError(f"No requested page can load: all {pool.slot_count} slots are pinned")
            return count

    def close(self) -> None:
        """Wait for the queue and for the reads that have begun, and free the memory."""
        with self._lock:
            if not self.closed:
                self.closed = True
                self._reader.close()
                self.pool.close()
                self.launches.ended()
                del self.table, self.residents

    # The calls below are for clients with their own page table, within `using`.

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """Take the lock, check that the cache is open, and turn OpenCL errors into `DeviceError`."""
        check_process()
        with self._lock, device_errors("using a page cache"):
            if self.closed:
                raise PoolError("The cache is closed")
            yield

    def grow(self, page_count: int) -> None:
        """Allow page numbers below `page_count`."""
        self.page_count = max(self.page_count, page_count)
        self.residents.grow(page_count)
        self._reader.grow(page_count)

    def load(
        self,
        wanted: Wanted,
        keep: Slots = NO_SLOTS,
        evicts: bool = True,
        rows: Mapping[str, Bytes] | None = None,
    ) -> Slots:
        """Read and upload missing pages now, in order, until no slot can be had. Return their slots.

        The slots in `keep` are not evicted. Without `evicts`, only free slots are used. A caller that has
        read the pages already gives their `rows`, by stream. Short rows are padded with zeros.
        """
        with self._admission.admitting(wanted, keep, np.inf if evicts else 0) as slots:
            order = wanted["page"][: len(slots)].argsort()
            if rows is None:
                self._fill(wanted["page"][order], slots[order])
            else:
                self.pool.fill(slots[order], functools.partial(_copy_rows, rows, order))
        return slots

    def fetch(self, wanted: Wanted, budget_bytes: int, room: int) -> None:
        """Start reading the most wanted of some missing pages, so that at most `room` are in flight.

        A read costs the host about the same for few pages as for many, and costs a round trip to a server.
        So this skips a small read right after another, and any read while all threads are busy. The next
        frame requests those pages again, in a larger batch.
        """
        if self._reader.is_busy:
            return
        is_early = len(wanted) < _FEW_PAGES and time.perf_counter() < self._fetched_at + _FETCH_SECONDS
        if len(wanted) and not is_early and (count := self._fetch_count(budget_bytes, room)):
            self._fetched_at = time.perf_counter()
            with uninterrupted():
                self._reader.start(
                    wanted.take((~self._reader.is_reading(wanted["page"])).nonzero()[0][:count])
                )

    def upload_finished(self, budget_bytes: int, timeout: float) -> None:
        """Wait up to `timeout` seconds for the reads, upload the finished ones, and begin a frame.

        Choosing victims costs the same for few as for many, so this evicts extra for the next frames.
        """
        finished = self._reader.finished(budget_bytes // self.page_bytes, timeout)
        self._admission.upload_finished(finished, budget_bytes, self.pool.slot_count // _SPARE_DIVISOR)

    def drop(self, slots: Slots) -> None:
        """Free slots whose pages are obsolete. This does not count as eviction."""
        if len(slots):
            if self.recorder:
                self.recorder.dropped(self.residents.page[slots])
            with uninterrupted():
                self.table.change(slots, self.table.wanted(NO_SLOTS), NO_SLOTS)
                self._admission.free(slots)

    def clear(self) -> None:
        """Forget all pages, requests and reads."""
        if self.recorder:
            self.recorder.dropped(self.residents.page[self.residents.occupied()])
        with uninterrupted():
            self._reader.clear()
            self._admission.free(self.residents.occupied())
            self.table.clear()

    def _slots_within(self, device_memory: Size | None, streams: Mapping[str, StreamSpec]) -> int:
        device = self.queue.device
        sizes = [stream.slot_bytes for stream in Stream.parse_all(streams).values()]
        memory = (
            default_memory(device) if device_memory is None else parse_size(device_memory, "device_memory")
        )
        within = flat.slots_within(memory, self.page_count, sum(sizes))
        return max(min(within, device.max_mem_alloc_size // max(sizes)), 1)

    def _checked(self, pages: ArrayLike) -> Pages:
        array = as_slots(pages, "pages")
        if array.size and not 0 <= array.min() <= array.max() < self.page_count:
            stray = array.min() if array.min() < 0 else array.max()
            raise ValueError(f"page {stray} is out of range; the cache has pages 0 to {self.page_count - 1}")
        return array

    def _take_requests(self) -> Wanted:
        wanted = self.table.take_requests()
        self.launches.ended()
        return wanted

    def _is_needed(self, pages: Pages) -> Bools:
        return np.where(self._reader.is_reading(pages), False, self.residents.find(pages) == NONE)

    def _fetch_count(self, budget_bytes: int, room: int) -> int:
        """How many pages to start reading: up to one upload budget, with up to two budgets in flight."""
        limit = min(2 * budget_bytes, max(_MAX_BYTES_IN_FLIGHT, self.page_bytes)) // self.page_bytes
        return max(min(budget_bytes // self.page_bytes, min(limit, room) - self._reader.in_flight_count), 0)

    def _fetch_backlog(self) -> None:
        count = self._fetch_count(self._budget_bytes, 2 * self.pool.slot_count)
        with uninterrupted():
            pages = self._backlog.take(min(count, self.pool.slot_count), self._is_needed)
            self._reader.start(self.table.wanted(pages))

    def _fill(self, pages: Pages, slots: Slots) -> None:
        if len(pages):
            self.pool.fill(slots, lambda part, rows: call_source(self._read, pages[part], rows))


def _copy_rows(rows: Mapping[str, Bytes], order: Int64s, part: slice, out: Mapping[str, Array]) -> None:
    for name, array in out.items():
        width = rows[name].shape[1]
        array[:, :width], array[:, width:] = rows[name][order[part]], 0
