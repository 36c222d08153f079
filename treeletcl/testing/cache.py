"""The Hypothesis machine for a page cache."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import pyopencl as cl
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from treeletcl.cache.eviction import EvictionPolicy, LeastRecentlyUsed
from treeletcl.cache.table import Pages
from treeletcl.pool import LowestFirst
from treeletcl.pool.allocator import AllocatorFactory
from treeletcl.pool.streams import StreamSpec
from treeletcl.pool.upload import StrategyFactory
from treeletcl.testing.allocator import MOST_SLOTS, AllocatorMachine
from treeletcl.testing.checked_cache import PAGE_COUNT, CheckedCache
from treeletcl.testing.machine import PICKS, Machine, Pick, sizes
from treeletcl.testing.source import BATCH, CheckedSource, Expected, Function, notable_pages, source_machine

_BUDGETS = st.none() | sizes(300)
_TICKS = (300, 1 << 16, 1 << 24, 1 << 31, 1 << 31)
_PAGE_SECONDS = (0.001, 0, 1)
"""Times a page that make the reader use one read of several calls, one call, and many reads."""
_SOURCE_SLOTS = 100
"""Larger caches use the built-in source, which costs nothing to check."""


class CacheMachine(Machine[CheckedCache]):
    """Frames, exact work, pins and changes at the source, while reads are slow, fail or overtake others."""

    source: ClassVar[dict[str, Any]] = {}
    source_pages: ClassVar[Pages]
    options: ClassVar[dict[str, Any]] = {}

    @initialize(slot_count=sizes(300), page_seconds=st.sampled_from(_PAGE_SECONDS))
    def create(self, slot_count: int, page_seconds: float = 0) -> None:
        source = self.source if slot_count <= _SOURCE_SLOTS else {}
        options = self.options.copy()
        if slot_count > MOST_SLOTS:
            options["allocator"] = LowestFirst
        self.checked = CheckedCache(slot_count, **source, **options, page_seconds=page_seconds)
        pages = self.source_pages if source else notable_pages(PAGE_COUNT, 1, 3 * slot_count)
        # Use only three pages a slot, so that different steps often touch the same pages.
        self.pages, self.slot_count = Pick("spread", 3 * slot_count).of(pages), slot_count

    @rule(pick=PICKS, budget=_BUDGETS)
    def frame(self, pick: Pick, budget: int | None = None) -> None:
        self.checked.use(pick.of(self.pages))
        self.checked.update(budget)

    @rule(pick=PICKS)
    def use(self, pick: Pick) -> None:
        self.checked.use(np.tile(pick.of(self.pages), 1 + pick.seed % 2))

    @rule(count=st.none() | st.integers(1, 4), newest=st.booleans(), budget=_BUDGETS)
    def land(self, count: int | None = None, newest: bool = False, budget: int | None = None) -> None:
        self.checked.end_reads(count, newest)
        self.checked.update(budget)

    @rule(pick=PICKS, count=st.integers(0, 3))
    def fail_reads(self, pick: Pick, count: int) -> None:
        self.checked.fail_reads(pick.of(self.pages)[:count])

    @rule(pick=PICKS)
    def prefetch(self, pick: Pick) -> None:
        self.checked.prefetch(pick.of(self.pages))

    @rule(pick=PICKS, pin=st.booleans())
    def require(self, pick: Pick, pin: bool = False) -> None:
        self.checked.require(
            pick._replace(most=1 + (pick.most - 1) % (self.slot_count + 1)).of(self.pages), pin
        )

    @rule(pick=PICKS)
    def unpin(self, pick: Pick) -> None:
        self.checked.unpin(pick.of(self.pages))

    @rule(pick=PICKS, only_resident=st.booleans())
    def invalidate(self, pick: Pick, only_resident: bool = False) -> None:
        self.checked.invalidate(pick.of(self.checked.resident if only_resident else self.pages))

    @rule(ticks=st.sampled_from(_TICKS))
    def age(self, ticks: int) -> None:
        self.checked.age(ticks)

    @rule(pick=PICKS)
    def serve(self, pick: Pick) -> None:
        self.checked.serve(pick.of(self.pages)[:70])

    @rule(pick=PICKS, share=st.sampled_from([1, 3]))
    def settle(self, pick: Pick, share: int = 1) -> None:
        self.checked.settle(pick.of(self.pages), -(-self.slot_count // share))

    def tour(self) -> Iterator[None]:
        for slot_count in (1, 2, 3, 8, 33, 100, 300, 1100, 4200, 17_000, 66_000):
            self.create(slot_count, _PAGE_SECONDS[slot_count % 3])
            some = -(-slot_count // 3)
            self.require(Pick("first", slot_count))
            self.require(Pick("last", 1))  # The most candidates, or in a large pool a sample of them.
            self.require(Pick("last", some))
            if slot_count <= 1100:
                self._mishaps(some)
            yield
        self.create(8)
        for ticks in _TICKS:
            for seed in range(3):
                self.settle(Pick("random", 5, seed))
            self.age(ticks)
        self.settle(Pick("last", 7))
        yield
        self.create(4)
        for _ in range(345):  # Many evictions of the same pages.
            for page in self.pages[:6].reshape(3, 2):
                self.checked.require(page)
        yield

    def _mishaps(self, some: int) -> None:
        wanted = Pick("run", some, self.slot_count)
        self.frame(wanted)
        self.prefetch(Pick("every other", some))
        self.invalidate(Pick("every other", 3 * some))  # Some are resident, and some are being read.
        self.frame(wanted)
        self.land(1, newest=True)
        self.land(budget=max(some // 2, 1))
        self.require(Pick("first", some), pin=True)
        self.invalidate(Pick("first", 2))
        self.fail_reads(Pick("spread", 3), 2)
        self.invalidate(Pick("first", 1))
        self.settle(Pick("spread", self.slot_count))
        self.fail_reads(wanted, 0)
        self.serve(Pick("shuffled", 70))
        self.unpin(Pick("first", some))
        self.settle(Pick("last", self.slot_count), share=3)


def cache_machine(
    read: Function | None = None,
    page_count: int | None = None,
    streams: Mapping[str, StreamSpec] | None = None,
    *,
    expected: Expected = None,
    batch: int = BATCH,
    eviction: Callable[[], EvictionPolicy] = LeastRecentlyUsed,
    allocator: AllocatorFactory = LowestFirst,
    upload: str | StrategyFactory = "auto",
    queue: cl.CommandQueue | None = None,
) -> type[CacheMachine]:
    """Return a machine for a cache's source and the classes of its policy, allocator and strategy.

    `read`, `page_count` and `streams` are as for `PageCache`; without them the source is a built-in one.
    `expected` gives the truth: an array for each stream, or a plainer ``read``. Without it, the truth is what
    `read` gives for each page alone. `batch` is the most pages that one call gets.
    """
    if not callable(eviction):
        raise TypeError(
            f"eviction must be a policy's class, so that each run gets a new one, not {eviction!r}"
        )
    parts: list[Any] = [] if allocator is LowestFirst else [AllocatorMachine.having(allocator=allocator)]
    machine = CacheMachine
    if read is not None:
        parts.append(alone := source_machine(CheckedSource, read, page_count, streams, expected, batch))
        source = alone.arguments
        machine = machine.having(source=source, source_pages=alone.pages)
    options = {"eviction": eviction, "allocator": allocator, "upload": upload, "queue": queue}
    return machine.having(options=options, parts=parts)


def fuzz_cache(
    read: Function | None = None,
    page_count: int | None = None,
    streams: Mapping[str, StreamSpec] | None = None,
    *,
    examples: int = 20,
    **options: Any,
) -> None:
    """Run `cache_machine` now, with its options. A fault is raised as by `fuzz_pool`."""
    cache_machine(read, page_count, streams, **options).fuzz(examples)
