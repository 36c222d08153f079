"""Handing out slots, and keeping account of them."""

import operator
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.errors import PoolError
from treeletcl.pool.free import FreeRuns, LooseSlots
from treeletcl.pool.ranges import merge_ranges
from treeletcl.pool.slots import Slots, as_slots, check_range, distinct


class Allocator(Protocol):
    """Chooses which free slots to hand out. It is made with the pool's slot count.

    The pool checks every request first, so `allocate` is asked only for as many slots as are free, and `free`
    is given only allocated slots, sorted. Neither is called for no slots.

    Two more methods are optional. ``allocate_run(count)`` serves contiguous requests: it returns the first of
    `count` neighbouring free slots. Either kind of request may be refused with a `PoolError`, but only while
    no free run has ``run_needed(count)`` slots; without that method, `count` slots.
    """

    def allocate(self, count: int, /) -> ArrayLike:
        """Return `count` free slots."""

    def free(self, slots: Slots, /) -> None:
        """Take slots back."""


AllocatorFactory = Callable[[int], Allocator]


class LowestFirst:
    """Allocates the lowest free slots, which keeps a pool dense. Contiguous requests take the best fit.

    Freed slots stay in sorted arrays until a run is asked for, and only then join the free runs. So a caller
    who never asks for runs pays no Python step for each slot or run.
    """

    def __init__(self, slot_count: int) -> None:
        self._runs, self._loose = FreeRuns(), LooseSlots()
        self._runs.add(0, slot_count)

    def allocate(self, count: int) -> Slots:
        slots = self._loose.lowest(count)
        in_runs = self._runs.lowest(count, below=slots.item(-1) if len(slots) == count else None)
        if len(in_runs):
            slots = (
                np.sort(np.concatenate([slots, in_runs]), kind="stable")[:count] if len(slots) else in_runs
            )
            self._runs.remove_below(slots.item(-1) + 1)
        self._loose.remove_below(slots.item(-1) + 1)
        return slots

    def allocate_run(self, count: int) -> int:
        for start, stop in merge_ranges(self._loose.take_all()).tolist():
            self._runs.add(start, stop)
        start = self._runs.take_best_fit(count)
        if start is None:
            raise PoolError(
                f"The pool is fragmented: {count} neighbouring slots were asked for and the longest free run "
                f"has {self._runs.longest}; free some, or allocate them without contiguous=True"
            )
        return int(start)

    def free(self, slots: Slots) -> None:
        self._loose.add(slots)

    def reset(self, free: Slots) -> None:
        """Start again with only these sorted slots free."""
        self._runs, self._loose = FreeRuns(), LooseSlots()
        if len(free):
            self._loose.add(free)


class Ledger:
    """Tracks allocated slots, and checks the caller and the allocator. Errors change nothing."""

    def __init__(self, slot_count: int, allocator: AllocatorFactory = LowestFirst) -> None:
        if not callable(allocator):
            raise TypeError(f"allocator must be a class that takes the slot count, not {allocator!r}")
        self.allocated = np.zeros(slot_count, bool)
        self.free_count = slot_count
        self._allocator = allocator(slot_count)

    @property
    def fragmentation(self) -> float:
        """1 - (the longest free run) / (all free slots), or 0 if none is free."""
        edges = np.flatnonzero(np.diff(self.allocated, prepend=True, append=True))
        return 1 - int((edges[1::2] - edges[::2]).max()) / self.free_count if self.free_count else 0.0

    def allocate(self, count: int, contiguous: bool = False) -> Slots:
        count = operator.index(count)
        if count < 0:
            raise ValueError(f"count is {count}; it cannot be negative")
        if count > self.free_count:
            raise PoolError(
                f"The pool is exhausted: {count} slots were asked for and {self.free_count} of "
                f"{len(self.allocated)} are free; free some, or make a larger pool"
            )
        slots = self._ask(count, contiguous) if count else as_slots(())
        ordered = distinct(slots)
        check_range(ordered, len(self.allocated))
        if len(slots) != count:
            raise PoolError(f"The allocator handed out {len(slots)} slots when asked for {count}")
        if len(ordered) < count or np.count_nonzero(self.allocated[ordered]):
            twice = np.bincount(slots, minlength=len(self.allocated)) + self.allocated > 1
            raise PoolError(f"The allocator handed out slot {twice.argmax()} twice")
        self.allocated[ordered] = True
        self.free_count -= count
        return slots

    def free(self, slots: Slots) -> None:
        ordered = self.check(slots, "is already free (a double free)")
        if len(ordered) < len(slots):
            raise PoolError(f"Slot {np.bincount(slots).argmax()} is given more than once (a double free)")
        if len(ordered):
            self._allocator.free(ordered.copy())
        self.allocated[ordered] = False
        self.free_count += len(ordered)

    def recover(self) -> None:
        """Rebuild the count and the default allocator from `allocated`, after an interrupt."""
        free = np.flatnonzero(~self.allocated)
        self.free_count = len(free)
        if isinstance(self._allocator, LowestFirst):
            self._allocator.reset(free)

    def _ask(self, count: int, contiguous: bool) -> Slots:
        if contiguous and hasattr(self._allocator, "allocate_run"):
            return np.arange(count) + operator.index(self._allocator.allocate_run(count))
        if contiguous and count > 1:
            raise PoolError(
                f"The allocator {type(self._allocator).__name__} serves no contiguous requests; give it a "
                "method allocate_run(count)"
            )
        return as_slots(self._allocator.allocate(count)).copy()

    def check(self, slots: Slots, complaint: str = "is not allocated; take slots from allocate()") -> Slots:
        """Return allocated slots sorted and without repeats, and refuse any other."""
        ordered = distinct(slots)
        check_range(ordered, len(self.allocated))
        if self.free_count and np.count_nonzero(held := self.allocated[ordered]) < len(ordered):
            raise PoolError(f"Slot {ordered[held.argmin()]} {complaint}")
        return ordered
