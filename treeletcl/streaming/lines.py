"""The table of which cells of a node a line can cross. kernels/line.h explains its use."""

import numpy as np

from treeletcl.sources import Array
from treeletcl.tree.morton import CELL_OFFSETS

SLOPE_BITS = 6
PLACE_BITS = 6


def crossing_table() -> Array:
    """Return a mask of cells for each plane (xy, xz, yz), range of slopes and range of places.

    Seen in a plane, a line with slope `a` that crosses a node at place `u` crosses its cell (i, j) at
    ``4 u - i + a (i + j - 3)``, if that lies in [0, 1). A mask has every cell for which it may.
    """
    slopes = np.linspace(0, 1, (1 << SLOPE_BITS) + 1)[:, None, None]
    places = np.linspace(0, 1, (1 << PLACE_BITS) + 1)[:, None]
    planes = []
    for i, j in CELL_OFFSETS.T[[[0, 1], [0, 2], [1, 2]]]:
        tilt = slopes * (i + j - 3) - i
        lowest = 4 * places[:-1] + np.minimum(tilt[:-1], tilt[1:])
        highest = 4 * places[1:] + np.maximum(tilt[:-1], tilt[1:])
        planes.append(np.packbits((lowest < 1) & (highest > 0), axis=-1, bitorder="little"))
    return np.ascontiguousarray(planes).view("<u8")[..., 0]
