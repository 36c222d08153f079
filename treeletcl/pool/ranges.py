"""Merging slots into ranges."""

import numpy as np

from treeletcl.arrays.types import Bools, Int64s
from treeletcl.pool.slots import Slots

Ranges = Int64s
"""Half-open ranges of slots, as (n, 2) rows of ``(start, stop)``."""


def merge_ranges(slots: Slots, max_gap: int = 0) -> Ranges:
    """Cover sorted slots with the fewest ranges that bridge no more than `max_gap` slots at a time.

    >>> merge_ranges(np.array([1, 2, 4, 9]), max_gap=1).tolist()
    [[1, 5], [9, 10]]
    """
    return _cut(slots, slots[1:] - slots[:-1] > max_gap + 1)


def runs_in_order(slots: Slots) -> Ranges:
    """Cut slots in any order into runs of neighbours, keeping that order.

    >>> runs_in_order(np.array([7, 8, 2, 3, 3])).tolist()
    [[7, 9], [2, 4], [3, 4]]
    """
    return _cut(slots, slots[1:] - slots[:-1] != 1)


def count_ranges(slots: Slots) -> int:
    """Return ``len(merge_ranges(slots))`` without making the ranges."""
    return len(slots) - int(np.count_nonzero(slots[1:] - slots[:-1] == 1))


def _cut(slots: Slots, breaks: Bools) -> Ranges:
    if not len(slots):
        return np.empty((0, 2), np.int64)
    lasts = breaks.nonzero()[0]
    ranges = np.empty((len(lasts) + 1, 2), np.int64)
    ranges[0, 0], ranges[-1, 1] = slots[0], slots[-1] + 1
    if len(lasts):
        ranges[1:, 0], ranges[:-1, 1] = slots[lasts + 1], slots[lasts] + 1
    return ranges
