"""Sets of a node's 64 cells, held as masks."""

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array
from treeletcl.tree.morton import CELL_OFFSETS


def to_masks(flags: Array) -> Array:
    """Return one mask for every 64 flags."""
    return np.packbits(flags, bitorder="little").view(np.uint64)


def ranks(masks: Array, cells: Array) -> Array:
    """Return how many of each mask's cells come before the given one."""
    counts: Array = np.bitwise_count(masks & _BEFORE.take(cells))
    return counts


def count(masks: Array) -> int:
    """Count the cells of all the masks."""
    return int(np.bitwise_count(masks).sum())


def touching(corners: Array, level: int, low: ArrayLike, high: ArrayLike) -> Array:
    """Return the cells with any voxel in a half-open box, for nodes of a level at some corners."""
    shift = 2 * (level - 1)
    edges = np.array([low, high])
    edges[1] += (1 << shift) - 1
    # With the nodes along the last axis, NumPy's inner loops are long.
    layers = np.subtract(edges.T[:, :, None], corners.T[:, None], order="C")
    layers >>= shift
    x, y, z = (below.take(own, mode="clip") for below, own in zip(_SLABS_BELOW, layers, strict=True))
    masks: Array = x[1] & y[1] & z[1] & ~(x[0] | y[0] | z[0])
    return masks


BITS = to_masks(np.eye(64, dtype=bool))
"""The mask of each cell alone."""
_BEFORE = BITS - np.uint64(1)

SLABS = to_masks(CELL_OFFSETS.T[:, None, :] == np.arange(4)[:, None]).reshape(3, 4)
"""For each axis and each layer along it, the 16 cells that lie there."""
_SLABS_BELOW = tuple(np.append(np.uint64(0), slabs.cumsum()) for slabs in SLABS)
