"""Checking an allocator against the contract that it declares."""

import bisect
import itertools
import time
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule
from numpy.typing import ArrayLike

from treeletcl.errors import PoolError
from treeletcl.pool import LowestFirst, SlotPool, merge_ranges
from treeletcl.pool.allocator import AllocatorFactory, Ledger
from treeletcl.pool.slots import NO_SLOTS, Slots, as_slots
from treeletcl.testing.calls import PATIENCE_SECONDS, Checked, Spy, brief, recorded
from treeletcl.testing.machine import PATTERNS, PICKS, SEEDS, Machine, Pick, sizes, thresholds

MOST_SLOTS = 1100
"""The largest pool of a random example, so that an allocator that scans all slots stays quick."""
_TOUR_SLOTS = (1, 2, 3, 8, 21, 64, 100, 257, 1024, 1100, 5000, 17_000, 70_000)
_WEAR_SECONDS = 1.5


class Allocations(Checked):
    """The steps that allocate and free, on a `Ledger` or a `SlotPool`."""

    pool: Ledger | SlotPool

    def _modelled(self, factory: AllocatorFactory, slot_count: int) -> AllocatorFactory:
        """Return the factory to make `pool` with."""
        self.is_held, self._is_lowest_first = np.zeros(slot_count, bool), factory is LowestFirst

        def make(count: int) -> Any:
            self._allocator = watch_allocator(self, factory)(count)
            self.has_runs = hasattr(self._allocator, "allocate_run")
            return self._allocator

        return make

    @property
    def held(self) -> Slots:
        """The allocated slots."""
        return np.flatnonzero(self.is_held)

    @property
    def guaranteed_count(self) -> int:
        """The largest request that the allocator may not refuse now."""
        longest = self._longest_run()
        return bisect.bisect(range(1, longest + 1), longest, key=self._run_needed)

    @recorded
    def allocate(self, count: int) -> Slots:
        """Ask for any `count` slots. Return none if the contract allows a refusal."""
        lowest = np.flatnonzero(~self.is_held)[:count]
        slots = self._request(count, contiguous=False)
        assert not (self._is_lowest_first and len(slots)) or np.array_equal(slots, lowest), (
            f"got {brief(slots)}, but {brief(lowest)} were the lowest free slots"
        )
        return slots

    @recorded
    def allocate_run(self, count: int) -> Slots:
        """Ask for `count` neighbouring slots, if the allocator serves such requests."""
        return self._request(count, contiguous=True) if self.has_runs else NO_SLOTS

    @recorded
    def free(self, slots: ArrayLike) -> None:
        self.release(self.only_held(slots))

    def release(self, slots: Slots) -> None:
        self.pool.free(slots)
        self.is_held[slots] = False

    def only_held(self, slots: ArrayLike) -> Slots:
        """Narrow the current step's slots to the allocated ones."""
        given = as_slots(slots)
        given = given[given < len(self.is_held)]
        self.narrow(slots=(given := given[self.is_held[given]]))
        return given

    def check(self) -> None:
        assert self.pool.free_count == len(self.is_held) - np.count_nonzero(self.is_held)

    def _request(self, count: int, contiguous: bool) -> Slots:
        free_count = self.pool.free_count
        try:
            slots = self.pool.allocate(count, contiguous=contiguous)
        except PoolError as refusal:
            if count > free_count:
                return NO_SLOTS
            if not self._is_lowest_first and not self.calls[-1].was_refused:
                raise  # The pool has found the allocator's answer wrong.
            longest, needed = self._longest_run(), self._run_needed(count)
            if longest >= needed:
                raise AssertionError(
                    f"the allocator refused a request for {count}, though a run of {longest} is free and "
                    f"it promises to need only {needed}. Does it lose slots, or fail to merge free runs? "
                    "If it aligns or rounds requests, declare that in run_needed(count)"
                ) from refusal
            return NO_SLOTS
        assert not self.is_held[slots].any(), f"{brief(slots)} were not all free"
        self.is_held[slots] = True
        return slots

    def _longest_run(self) -> int:
        runs = merge_ranges(np.flatnonzero(~self.is_held))
        return int((runs[:, 1] - runs[:, 0]).max(initial=0))

    def _run_needed(self, count: int) -> int:
        return int(getattr(self._allocator, "run_needed", int)(count))


def watch_allocator(checked: Checked, factory: AllocatorFactory) -> AllocatorFactory:
    """Return the ``allocator=`` for a pool, such that `checked` watches an allocator of the user's."""

    def make(slot_count: int) -> Any:
        return Spy(checked, factory(slot_count), "allocate", "allocate_run", "free")

    return factory if factory is LowestFirst else make


class CheckedAllocator(Allocations):
    """An allocator alone. Each step is one call of it."""

    @recorded
    def __init__(self, allocator: AllocatorFactory, slot_count: int) -> None:
        self.pool = Ledger(slot_count, self._modelled(allocator, slot_count))


class AllocatorMachine(Machine[CheckedAllocator]):
    """Requests of all sizes, frees in all patterns, and the hardest request that may not be refused."""

    allocator: ClassVar[AllocatorFactory] = LowestFirst

    @initialize(slot_count=sizes(MOST_SLOTS))
    def create(self, slot_count: int) -> None:
        self.checked = CheckedAllocator(type(self).allocator, slot_count)

    @rule(count=sizes(MOST_SLOTS), run=st.booleans())
    def allocate(self, count: int, run: bool) -> None:
        self._take(count, run)

    @rule(pick=PICKS)
    def free(self, pick: Pick) -> None:
        self.checked.free(np.sort(pick.of(self.checked.held)))

    @rule(run=st.booleans(), keep=st.booleans())
    def take_most(self, run: bool, keep: bool) -> None:
        """Ask for the most that must succeed. It fails if a slot leaked, or free runs weren't merged."""
        checked = self.checked
        slots = NO_SLOTS if run else checked.allocate(checked.pool.free_count)
        if not len(slots):
            slots = self._take(checked.guaranteed_count, run)
        if not keep:
            checked.free(np.sort(slots))

    @rule(seed=SEEDS, largest=sizes(70), rounds=st.integers(1, 12))
    def churn(self, seed: int, largest: int, rounds: int) -> None:
        """Take blocks until the pool is full, and give whole blocks back in any order."""
        random, blocks = np.random.default_rng(seed), list[Slots]()
        for _ in range(rounds):
            blocks.append(self._take(int(random.integers(1, largest + 1)), random.random() < 0.7))
            while blocks and random.random() < (0.25 if len(blocks[-1]) else 0.9):
                self.checked.free(np.sort(blocks.pop(random.integers(len(blocks)))))

    def tour(self) -> Iterator[None]:
        slowest, before = 0.0, 1
        for count in _TOUR_SLOTS:
            if count > MOST_SLOTS and slowest * (count / before) ** 2 > PATIENCE_SECONDS.get() / 2:
                warnings.warn(f"The allocator is slow, so it gets at most {before} slots", stacklevel=1)
                return
            slowest, before = 0.0, count
            for leg in (self._merge, self._sweep, self._scatter, self._wear)[: 4 if count <= 5000 else 3]:
                self.create(count)
                leg(count)
                slowest = max(slowest, self.checked.slowest_seconds)
                yield

    def _take(self, count: int, run: bool) -> Slots:
        return (self.checked.allocate_run if run and self.checked.has_runs else self.checked.allocate)(count)

    def _probe(self) -> None:
        """Ask for a little too much, since a refusal must change nothing, and then for the most."""
        if (
            self.checked.has_runs
            and (count := self.checked.guaranteed_count + 1) <= self.checked.pool.free_count
        ):
            self.checked.free(self._take(count, run=True))
        self.take_most(run=True, keep=False)
        self.take_most(run=False, keep=False)

    def _merge(self, slot_count: int) -> None:
        """Free three blocks so that each joins the one before, the one after, and both."""
        for order in ((0, 1, 2), (2, 1, 0), (0, 2, 1)):
            blocks = [self._take(max(slot_count // 3, 1), run=True) for _ in order]
            for index in order:
                self.checked.free(np.sort(blocks[index]))
            self._probe()

    def _sweep(self, slot_count: int) -> None:
        """Make requests of every notable size, at the start of the pool and at an offset."""
        for run in (False, True)[: 1 + self.checked.has_runs]:
            for count in thresholds(slot_count)[0 if slot_count <= MOST_SLOTS else -8 :]:
                self.checked.free(np.sort(self._take(count, run)))
            self._probe()
            self._take(1, run)

    def _scatter(self, slot_count: int) -> None:
        """Make holes in a full pool, up to thousands of them, and take them back or close them up."""
        for seed, pattern in enumerate(
            PATTERNS[:-1] if slot_count <= MOST_SLOTS else ("last", "every other")
        ):
            self.take_most(run=False, keep=True)
            self.free(Pick(pattern, min(slot_count // 2 + 1, 4200), seed))
            self._probe()
            self.free(Pick("first", slot_count))
            self._probe()

    def _wear(self, slot_count: int) -> None:
        """Make many calls, since some faults appear only once a counter or a list has grown."""
        if slot_count == 8:
            for _ in range(1100):
                self.checked.free(self._take(1, run=False))
        if slot_count == 5000:
            end = time.process_time() + _WEAR_SECONDS
            for run in (True, False):
                for _ in itertools.takewhile(lambda _: time.process_time() < end, range(2100)):
                    self._take(1, run)
        self.churn(slot_count, max(slot_count // 16, 3), min(4 * slot_count, 120))
        self._probe()
        self.free(Pick("first", slot_count))
        self._probe()
