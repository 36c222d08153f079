"""Means of groups of integers of up to 32 bits, such as colours. Most of a build's merging is this."""

import numpy as np

from treeletcl.compiled import as_index, as_int, compiled
from treeletcl.sources import Array


def integer_means(values: Array, starts: Array) -> Array:
    """Return the mean of each group of rows of (n, components) values, rounded half up."""
    means = np.empty((len(starts), values.shape[1]), values.dtype)
    _means(np.require(values, requirements="CAW"), np.require(starts, np.int64, "CW"), means)
    return means


@compiled
def _means(values: Array, starts: Array, means: Array) -> None:
    last = values.shape[1] - 1
    for group in range(len(starts)):
        start, stop = starts[group], starts[group + 1] if group + 1 < len(starts) else len(values)
        # Three components at a time, since the end of each loop over a group is a mispredicted branch.
        for x in range(0, last + 1, 3):
            y, z, size = min(x + 1, last), min(x + 2, last), stop - start
            a = b = c = size >> 1
            for row in range(start, stop):
                own = values[as_index(row)]
                a, b, c = a + as_int(own[x]), b + as_int(own[as_index(y)]), c + as_int(own[as_index(z)])
            means[group, x], means[group, y], means[group, z] = a // size, b // size, c // size
