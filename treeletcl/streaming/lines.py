"""The table of which cells of a node a line can cross. kernels/line.h explains its use."""

import numpy as np

from treeletcl.arrays.types import UInt64s
from treeletcl.tree.morton import CELL_OFFSETS

SLOPE_BITS = 5
INTERCEPT_BITS = 7
"""A finer table proposes fewer cells in vain, but no longer stays in a GPU's first cache."""


def crossing_table() -> UInt64s:
    """Return a mask of cells for each part, plane (xy, xz, yz), range of slopes and range of intercepts.

    In a plane, if the line has slope s and a node has intercept k, the node's cell (i, j) has the intercept
    ``4 k - i + s (i + j - 3)``, and is crossed if that lies in [0, 1). The first part has the cells for which
    that holds anywhere in the ranges of s and k. The others test one bound each, so a beam finds the cells
    between its two edges in two look-ups.
    """
    slopes = np.linspace(0, 1, (1 << SLOPE_BITS) + 1)[:, None, None]
    intercepts = np.linspace(0, 1, (1 << INTERCEPT_BITS) + 1)[:, None]
    i, j = CELL_OFFSETS.T[[[0, 0, 1], [1, 2, 2]]][:, :, None, None]
    tilt = slopes * (i + j - 3) - i
    above = 4 * intercepts[:-1] < 1 - np.minimum(tilt[:, :-1], tilt[:, 1:])
    below = 4 * intercepts[1:] > -np.maximum(tilt[:, :-1], tilt[:, 1:])
    masks = np.packbits([above & below, above, below], axis=-1, bitorder="little")
    return np.ascontiguousarray(masks).view("<u8")[..., 0]
