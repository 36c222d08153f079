"""Consecutive groups of an array's items: where they start, how long they are, and their indices."""

import numpy as np

from treeletcl.arrays.types import Array, Int64s


def group_starts(keys: Array) -> Int64s:
    """Return where each run of equal keys starts."""
    is_first = np.empty(len(keys), bool)
    is_first[:1] = True
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    return is_first.nonzero()[0]


def group_sizes(starts: Int64s, count: int) -> Int64s:
    """Return the length of each group, from where the groups start among `count` items."""
    sizes = np.empty(len(starts), np.int64)
    np.subtract(starts[1:], starts[:-1], out=sizes[:-1])
    sizes[-1:] = count - starts[-1:]
    return sizes


def ranges(starts: Array, sizes: Array, step: int = 1) -> Int64s:
    """Return ``start, start + step, ...`` for each start and size, one range after another."""
    numbers: Int64s = (starts - step * (sizes.cumsum() - sizes)).repeat(sizes)
    numbers += np.arange(0, step * len(numbers), step)
    return numbers
