"""A page cache beside a model of it, with background reads that end when a step says so."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array
from treeletcl.cache.cache import PageCache
from treeletcl.cache.eviction import Candidates, EvictionPolicy, LeastRecentlyUsed
from treeletcl.cache.reader import Read
from treeletcl.cache.table import NO_SLOTS, NONE, Pages, Slots
from treeletcl.errors import PoolError
from treeletcl.pool import LowestFirst
from treeletcl.pool.allocator import AllocatorFactory
from treeletcl.pool.slots import as_slots, distinct
from treeletcl.pool.streams import StreamSpec
from treeletcl.pool.upload import StrategyFactory
from treeletcl.testing.allocator import watch_allocator
from treeletcl.testing.calls import Checked, InjectedFailure, Spy, brief, recorded
from treeletcl.testing.checked_pool import Rows, difference, watch_strategy
from treeletcl.testing.source import CheckedSource, Expected, Function

PAGE_COUNT = (1 << 20) + 3
"""The page count of the built-in source."""
_STREAMS = {"a": 12, "b": 4}
_PATIENCE_FRAMES = 20
_KERNEL = """
#include "pagecache.h"

kernel void look(TCL_CACHE_PARAMS, global const uint *pages, global int2 *seen)
{
    TCL_CACHE_BEGIN(cache);
    int item = get_global_id(0), slot = tcl_page(&cache, pages[item]);
    seen[item] = (int2)(slot, slot < 0 ? 0 : *(global const uchar *)tcl_row_0(&cache, slot));
}
"""


class _SlowReads:
    """Replaces a reader's threads and queue. A call reads its bytes at once, but completes only in `end`."""

    def __init__(self, reader: Any, page_seconds: float) -> None:
        self._pending: list[tuple[Read, BaseException | float]] = []
        reader._jobs, reader._threads = self, [self] * 64
        reader._page_seconds = self._page_seconds = page_seconds

    def put(self, job: "functools.partial[None]") -> None:
        job()
        read: Read = job.args[0]
        outcome = read.outcomes.pop()
        if isinstance(outcome, Exception):  # A fault, since an injected failure is no `Exception`.
            raise outcome
        seconds = float(self._page_seconds * len(read.pages) / read.call_count)
        self._pending.append((read, seconds if isinstance(outcome, float) else outcome))

    def end(self, count: int | None = None, newest: bool = False) -> None:
        for _ in self._pending[:count]:
            read, outcome = self._pending.pop(-1 if newest else 0)
            read.outcomes.append(outcome)

    def join(self) -> None:
        pass


class CheckedCache(Checked):
    """A `PageCache` on the user's source or a built-in one.

    The cache is told that a page takes `page_seconds` to read, which decides how it splits its reads.
    Each page's bytes are those of the source, xor the number of times that it has been invalidated.
    """

    @recorded
    def __init__(
        self,
        slot_count: int,
        read: Function | None = None,
        page_count: int = PAGE_COUNT,
        streams: Mapping[str, StreamSpec] | None = None,
        expected: Expected = None,
        eviction: Callable[[], EvictionPolicy] = LeastRecentlyUsed,
        allocator: AllocatorFactory = LowestFirst,
        upload: str | StrategyFactory = "auto",
        queue: cl.CommandQueue | str | None = None,
        page_seconds: float = 0,
    ) -> None:
        self._source = CheckedSource(read, page_count, streams, expected) if read and streams else None
        sizes = _STREAMS
        if self._source:
            self._source.calls, sizes = self.calls, {n: s.slot_bytes for n, s in self._source.streams.items()}
        self._policy: Any = Spy(self, eviction(), "rank")
        self.cache = PageCache(
            self._read,
            page_count,
            sizes,
            queue=None if isinstance(queue, str) else queue,
            upload=watch_strategy(self, upload),
            eviction=self,
            allocator=watch_allocator(self, allocator),
            slot_count=slot_count,
        )
        self.cleanup.callback(self.cache.close)
        self._reads, self._look = (
            _SlowReads(self.cache._reader, page_seconds),
            self.cache.kernel(_KERNEL, "look"),
        )
        self._versions = np.zeros(page_count, np.uint8)
        self._bad = self._used = self._pinned = self._pinned_slots = NO_SLOTS
        self._dropped_count = 0

    @property
    def resident(self) -> Pages:
        """The resident pages, sorted."""
        return np.sort(self.cache.residents.page[self.cache.residents.occupied()])

    def rank(self, candidates: Candidates) -> ArrayLike:
        """The cache's policy, which checks the user's."""
        assert np.array_equal(self.cache.find(candidates.pages), candidates.slots), "stray candidates"
        assert not np.isin(candidates.pages, self._pinned).any(), "a pinned page is a candidate"
        ranks = np.asarray(self._policy.rank(candidates))
        assert ranks.dtype.kind != "f" or not np.isnan(ranks).any(), "the policy gave NaN, which has no order"
        return ranks

    @recorded
    def use(self, pages: ArrayLike) -> None:
        """Run a kernel that uses these pages, and requests the missing ones."""
        self._kernel(self._legal(pages))

    @recorded
    def update(self, budget_pages: int | None = None) -> None:
        used, self._used, before = self._used, NO_SLOTS, self.cache.stats.loads
        slots, budget = self.cache.find(used), budget_pages or self.cache.pool.slot_count
        with self._may_fail():
            report = self.cache.update(budget * self.cache.page_bytes)
            assert report.loaded_count == self.cache.stats.loads - before, report
        assert self.cache.stats.loads - before <= budget, "update went over its budget"
        assert ((self.cache.find(used) == slots) | (slots == NONE)).all(), (
            "update evicted what the frame used"
        )

    @recorded
    def end_reads(self, count: int | None = None, newest: bool = False) -> None:
        """Complete `count` background reads, or all, from the oldest or the `newest` on."""
        self._reads.end(count, newest)

    @recorded
    def fail_reads(self, pages: ArrayLike) -> None:
        """From now on a read fails if it has one of these pages, after overwriting its rows."""
        self._bad = self._legal(pages)

    @recorded
    def prefetch(self, pages: ArrayLike) -> None:
        self.cache.prefetch(self._legal(pages))

    @recorded
    def require(self, pages: ArrayLike, pin: bool = False) -> None:
        given, before = self._legal(pages), self.resident
        fits = len(np.union1d(given, self._pinned)) <= self.cache.pool.slot_count
        try:
            with self._may_fail():
                slots = (self.cache.pin if pin else self.cache.require)(given)
                assert (slots != NONE).all(), f"require gave slots {brief(slots)}"
                assert np.array_equal(slots, self.cache.find(given)), "require and find disagree"
                if pin:
                    self._set_pinned(np.union1d(self._pinned, given))
        except PoolError:
            if fits:
                raise
            assert np.array_equal(before, self.resident), "a refused require changed the cache"

    @recorded
    def unpin(self, pages: ArrayLike) -> None:
        self.cache.unpin(given := self._legal(pages))
        self._set_pinned(np.setdiff1d(self._pinned, given))

    @recorded
    def invalidate(self, pages: ArrayLike) -> None:
        """Change some pages at the source, and tell the cache."""
        given, before = distinct(self._legal(pages)), self.cache.stats
        self._versions[given] += 1
        self._used = np.setdiff1d(self._used, given)
        with self._may_fail() as failures:
            self.cache.invalidate(given)
        if failures:  # Pinned pages that could not be read again are missing for now.
            self._set_pinned(self._pinned)
        after = self.cache.stats
        self._dropped_count += before.resident_count - after.resident_count + after.loads - before.loads

    @recorded
    def age(self, ticks: int) -> None:
        """Move the clock on, as hours of frames would."""
        self.cache.now += ticks

    @recorded
    def serve(self, pages: ArrayLike) -> None:
        """Run a kernel and `serve`, again and again until the kernel has seen each page."""
        left = self._legal(pages)
        if len(self._pinned) == self.cache.pool.slot_count:
            return
        with self._may_fail():
            while len(left := left[self._kernel(left) == NONE]):
                loads = self.cache.stats.loads
                assert 0 < self.cache.serve() == self.cache.stats.loads - loads, "serve loaded nothing"

    @recorded
    def settle(self, pages: ArrayLike, budget_pages: int | None = None) -> None:
        """Draw the same frame until it has those of its pages that fit. One bad page must not stop that."""
        given = distinct(self._legal(pages))[: self.cache.pool.slot_count - len(self._pinned)]
        self._bad, slot_count = self._bad[:1], self.cache.pool.slot_count
        good = np.isin(given, self._bad, invert=True)
        for _ in range(_PATIENCE_FRAMES + 8 * slot_count // (budget_pages or slot_count)):
            if (self._kernel(given)[good] != NONE).all() or self.calls[-1].was_refused:
                return
            self._reads.end()
            self.update(budget_pages)
        raise AssertionError(f"pages {brief(given[good][self.cache.find(given[good]) == NONE])} never load")

    def check(self) -> None:
        cache, stats = self.cache, self.cache.stats
        slots = cache.residents.occupied()
        pages = cache.residents.page[slots]
        assert np.array_equal(cache.find(pages), slots), "a page has two slots"
        assert len(slots) == stats.resident_count, "the pool has slots that no page owns"
        assert len(slots) == stats.loads - stats.evictions - self._dropped_count, stats
        for name, truth in self._contents(pages).items():
            if wrong := difference(cache.pool.read(slots, name), truth):
                raise AssertionError(f"page {pages[wrong[0]]} holds {wrong[1]} in slot {slots[wrong[0]]}")
        found = cache.find(self._pinned)
        assert ((found == self._pinned_slots) | (self._pinned_slots == NONE)).all(), "a pinned page moved"
        self._pinned_slots = found

    def _legal(self, pages: ArrayLike) -> Pages:
        given = as_slots(pages)
        return given[given < self.cache.page_count]

    def _set_pinned(self, pages: Pages) -> None:
        self._pinned, self._pinned_slots = pages, self.cache.find(pages)

    def _kernel(self, pages: Pages) -> Slots:
        if not len(pages):
            return NO_SLOTS
        queue, slots = self.cache.queue, self.cache.find(pages)
        out = pyopencl.array.empty(queue, (len(pages), 2), np.int32)
        self._look(len(pages), pyopencl.array.to_device(queue, pages.astype(np.uint32)), out.data)
        seen, hit = out.get(), slots != NONE
        assert np.array_equal(seen[:, 0], slots), "a kernel and the host disagree on where a page is"
        first_bytes = next(iter(self._contents(pages[hit]).values()))[:, 0]
        assert np.array_equal(seen[hit, 1], first_bytes), "a kernel saw other bytes than its page's"
        self._used = distinct(np.concatenate([self._used, pages[hit]]))
        return slots

    def _contents(self, pages: Pages, is_read: bool = False) -> Rows:
        if self._source:
            rows = self._source.rows(pages) if is_read else self._source.truth(pages)
        else:
            words = ((pages[:, None] * 4 + np.arange(1, 5)) * 0x9E3779B1).astype(np.uint32).view(np.uint8)
            rows = {"a": words[:, :12], "b": words[:, 12:]}
        return {name: array ^ self._versions[pages, None] for name, array in rows.items()}

    def _read(self, pages: Pages, rows: Mapping[str, Array]) -> None:
        assert (np.diff(pages) > 0).all(), f"the cache read {brief(pages)}: not ascending"
        is_bad = np.isin(pages, self._bad).any()
        for name, array in self._contents(pages, is_read=True).items():
            rows[name][:] = ~array if is_bad else array
        if is_bad:
            raise InjectedFailure

    @contextlib.contextmanager
    def _may_fail(self) -> Iterator[list[BaseException]]:
        """Let an injected failure pass, and an allocator's refusal, which its own machine checks."""
        failures: list[BaseException] = []
        try:
            yield failures
        except (InjectedFailure, PoolError) as failure:
            if isinstance(failure, PoolError) and not self.calls[-1].was_refused:
                raise
            failures.append(failure)
        self._used = self._used[self.cache.find(self._used) != NONE]
