"""The order of a 64-tree: six bits a level, x lowest, then y, then z."""

import numpy as np

from treeletcl.arrays.types import Array

KEY_DEPTH = 10
"""The levels that one 64-bit key holds."""

CELL_OFFSETS = np.stack([np.arange(64) >> shift & 3 for shift in (0, 2, 4)], axis=1)
"""Where each of a node's 64 cells lies in it."""


def group_masks(keys: Array, starts: Array) -> Array:
    """Return the mask of each group of siblings, from their keys and where the groups start."""
    masks: Array = np.bitwise_or.reduceat(np.uint64(1) << (keys & 63).view(np.uint64), starts)
    return masks


def occupied_cells(masks: Array) -> tuple[Array, Array]:
    """Return, for every set bit in order, which mask it is in and which cell it stands for."""
    # Empty bytes go first, since `nonzero` is many times slower where under a tenth of the flags are set.
    octets = np.ascontiguousarray(masks).view(np.uint8)
    used = (octets != 0).nonzero()[0]
    bits = np.unpackbits(octets.take(used), bitorder="little").view(bool).nonzero()[0]
    bits = (used << 3).take(bits >> 3) | bits & 7
    return bits >> 6, bits & 63
