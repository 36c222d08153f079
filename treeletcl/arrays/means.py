"""Means of groups of integers of up to 32 bits, such as colours. Most of a build's merging is this."""

import numpy as np

from treeletcl.arrays.compiled import as_index, as_int, compiled, helper, plain
from treeletcl.arrays.types import Array, Int64s

_WINDOW = 512
"""The rows whose running totals are kept at a time."""


def integer_means(values: Array, starts: Int64s) -> Array:
    """Return the mean of each group of rows of (n, components) values, rounded half up."""
    means = np.empty((len(starts), values.shape[1]), values.dtype)
    totals = np.empty((_WINDOW + 1, 3), np.int64)
    _means(plain(values), plain(starts, np.int64), totals, means)
    return means


@compiled
def _means(values: Array, starts: Int64s, totals: Int64s, means: Array) -> None:
    """Take sums as differences of prefix sums, three components at a time.

    A loop over each group's rows would mispredict its exit.
    """
    last = values.shape[1] - 1
    for x in range(0, last + 1, 3):
        y, z = as_index(min(x + 1, last)), as_index(min(x + 2, last))
        first = end = a = b = c = 0
        before = (a, b, c)
        for group in range(len(starts)):
            stop = starts[group + 1] if group + 1 < len(starts) else len(values)
            while end < stop:
                first, end = end, min(end + _WINDOW, len(values))
                for row in range(first, end):
                    own, out = values[as_index(row)], totals[as_index(row + 1 - first)]
                    a, b, c = a + as_int(own[as_index(x)]), b + as_int(own[y]), c + as_int(own[z])
                    out[0], out[1], out[2] = a, b, c
            size, now, mean = stop - starts[group], totals[as_index(stop - first)], means[group]
            mean[as_index(x)] = _rounded(now[0] - before[0], size)
            mean[y], mean[z] = _rounded(now[1] - before[1], size), _rounded(now[2] - before[2], size)
            before = (now[0], now[1], now[2])


@helper
def _rounded(total: int, size: int) -> int:
    if size >> 16:
        return (total + (size >> 1)) // size
    # Multiplying by the reciprocal is exact here: adding 0.5 keeps the quotient at least 2**-17 from any
    # integer, and the rounding error is below 2**-19.
    return as_int(np.floor((total + (size >> 1) + 0.5) * (1 / size)))
