"""Handing out slots, and keeping account of them."""

import operator
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.errors import PoolError
from treeletcl.pool.slots import Slots, SlotSet, as_slots, check_range, distinct


class Allocator(Protocol):
    """Chooses which free slots to hand out. It is made with the pool's slot count.

    The pool checks every request first, so `allocate` is asked only for as many slots as are free, and `free`
    is given only allocated slots, sorted. Neither is called for no slots.
    """

    def allocate(self, count: int, /) -> ArrayLike:
        """Return `count` free slots."""

    def free(self, slots: Slots, /) -> None:
        """Take slots back."""


AllocatorFactory = Callable[[int], Allocator]


class LowestFirst:
    """Hands out the lowest free slots, which keeps a pool dense and its ranges long."""

    def __init__(self, slot_count: int) -> None:
        self._free = SlotSet(slot_count, full=True)

    def allocate(self, count: int) -> Slots:
        slots = self._free.lowest(count)
        self._free.discard(slots)
        return slots

    def free(self, slots: Slots) -> None:
        self._free.add(slots)


class Ledger:
    """Knows which slots are allocated, and checks both caller and allocator. Errors change nothing."""

    def __init__(self, slot_count: int, allocator: AllocatorFactory = LowestFirst) -> None:
        if not callable(allocator):
            raise TypeError(f"allocator must be a class that takes the slot count, not {allocator!r}")
        self.allocated = np.zeros(slot_count, bool)
        self.free_count = slot_count
        self._allocator = allocator(slot_count)

    def allocate(self, count: int) -> Slots:
        count = operator.index(count)
        if count < 0:
            raise ValueError(f"count is {count}; it cannot be negative")
        if count > self.free_count:
            raise PoolError(
                f"The pool is exhausted: {count} slots were asked for and {self.free_count} of "
                f"{len(self.allocated)} are free; free some, or make a larger pool"
            )
        slots = as_slots(self._allocator.allocate(count) if count else ()).copy()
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

    def check(self, slots: Slots, complaint: str = "is not allocated; take slots from allocate()") -> Slots:
        """Return allocated slots sorted and without repeats, and refuse any other."""
        ordered = distinct(slots)
        check_range(ordered, len(self.allocated))
        if self.free_count and np.count_nonzero(held := self.allocated[ordered]) < len(ordered):
            raise PoolError(f"Slot {ordered[held.argmin()]} {complaint}")
        return ordered
