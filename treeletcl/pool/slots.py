"""Arrays and sorted sets of slot numbers."""

import numpy as np
from numpy.typing import ArrayLike
from sortedcontainers import SortedSet

from treeletcl.arrays.types import Int64s
from treeletcl.errors import PoolError

Slots = Int64s
NO_SLOTS: Slots = np.empty(0, np.int64)
_BLOCK_SLOTS = 1 << 14


def as_slots(slots: ArrayLike, label: str = "slots") -> Slots:
    """Return one slot number, or a sequence of them, as a flat array."""
    if isinstance(slots, np.ndarray) and slots.dtype == np.int64 and slots.ndim == 1:
        return slots
    array = np.arange(slots.start, slots.stop, slots.step) if isinstance(slots, range) else np.asarray(slots)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{label} must be integers, not {array.dtype}")
    if array.ndim > 1:
        raise ValueError(f"{label} must be a number or a flat sequence, not of shape {array.shape}")
    return array.astype(np.int64, copy=False).reshape(-1)


def distinct(slots: Slots) -> Slots:
    """Return a sorted copy without repeats, many times faster than `np.unique`."""
    ordered = slots.copy()
    ordered.sort()
    repeats = ordered[1:] == ordered[:-1]
    return np.delete(ordered, np.flatnonzero(repeats)) if np.count_nonzero(repeats) else ordered


def check_range(ordered: Slots, slot_count: int) -> None:
    """Refuse sorted slots that a pool of `slot_count` does not have."""
    if len(ordered) and (ordered[0] < 0 or ordered[-1] >= slot_count):
        slot = ordered[0] if ordered[0] < 0 else ordered[-1]
        raise PoolError(f"Slot {slot} is out of range; the pool has slots 0 to {slot_count - 1}")


def common(first: Slots, second: Slots) -> Slots:
    """Return the slots that two arrays without repeats both hold."""
    return np.intersect1d(first, second, assume_unique=True)


class SlotSet:
    """A sorted set of slots that is changed by whole arrays, at no Python cost for each slot.

    Membership is one flag a slot. A `SortedSet` orders the blocks of flags that may have members, so that
    finding the lowest members skips the empty parts of a large pool. Arguments hold no repeats.

    >>> members = SlotSet(100)
    >>> members.add(np.array([7, 9, 50]))
    >>> members.discard(np.array([9, 10]))
    >>> members.lowest(5).tolist()
    [7, 50]
    """

    def __init__(self, slot_count: int) -> None:
        self._flags = np.zeros(slot_count, bool)
        self._block_starts = np.arange(0, slot_count + _BLOCK_SLOTS, _BLOCK_SLOTS)
        self._blocks: SortedSet[int] = SortedSet()

    def __bool__(self) -> bool:
        return bool(self._blocks) and len(self.lowest(1)) > 0

    def add(self, ordered: Slots) -> None:
        """Add sorted slots."""
        edges = ordered.searchsorted(self._block_starts)
        self._blocks.update(np.flatnonzero(edges[1:] != edges[:-1]).tolist())
        self._flags[ordered] = True

    def discard(self, slots: Slots) -> None:
        """Remove those of `slots` that are members."""
        self._flags[slots] = False

    def lowest(self, count: int | None = None) -> Slots:
        """Return the lowest `count` members in order, or all of them."""
        missing = len(self._flags) if count is None else count
        found: list[Slots] = [NO_SLOTS]
        emptied = []
        for block in self._blocks:
            if not missing:
                break
            start = block * _BLOCK_SLOTS
            members = self._flags[start : start + _BLOCK_SLOTS].nonzero()[0][:missing]
            if len(members):
                found.append(members + start)
                missing -= len(members)
            else:
                emptied.append(block)
        if emptied:
            self._blocks.difference_update(emptied)
        return np.concatenate(found)
