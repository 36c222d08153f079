"""Morton order of cells: six bits a level, x lowest, then y, then z. Unlike `keys`, this needs no Numba."""

import numpy as np

from treeletcl.arrays.types import Int64s, UInt64s

KEY_DEPTH = 10
"""The levels that one 64-bit key holds."""

CELL_OFFSETS = np.stack([np.arange(64) >> shift & 3 for shift in (0, 2, 4)], axis=1)
"""The (x, y, z) of each of a node's 64 cells, from 0 to 3."""


def occupied_cells(masks: UInt64s) -> tuple[Int64s, Int64s]:
    """Return, for every set bit in order, which mask it is in and which cell it stands for."""
    # Skip the zero bytes first: `nonzero` is many times slower where under a tenth of the flags are set.
    octets = np.ascontiguousarray(masks).view(np.uint8)
    used = (octets != 0).nonzero()[0]
    bits = np.unpackbits(octets.take(used), bitorder="little").view(bool).nonzero()[0]
    bits = (used << 3).take(bits >> 3) | bits & 7
    return bits >> 6, bits & 63
