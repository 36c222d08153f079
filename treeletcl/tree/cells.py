"""Sets of a node's 64 cells, held as masks."""

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Bools, Bytes, Int64s, UInt64s
from treeletcl.tree.morton import CELL_OFFSETS


def to_masks(flags: Bools) -> UInt64s:
    """Return one mask for every 64 flags."""
    return np.packbits(flags, bitorder="little").view(np.uint64)


def ranks(masks: UInt64s, cells: Int64s) -> Bytes:
    """Return how many of each mask's cells come before the given one."""
    counts: Bytes = np.bitwise_count(masks & _BEFORE.take(cells))
    return counts


def count(masks: UInt64s) -> int:
    """Count the cells of all the masks."""
    return int(np.bitwise_count(masks).sum())


def touching(corners: Int64s, level: int, low: ArrayLike, high: ArrayLike) -> UInt64s:
    """Return the cells that meet a half-open box of voxels, for nodes of `level` at `corners`."""
    shift = 2 * (level - 1)
    bounds = np.array([low, high])
    bounds[1] += (1 << shift) - 1
    # The box's first layer of cells and the one after its last, by axis, end and node. With the nodes along
    # the last axis, NumPy's inner loops are long.
    layers = np.subtract(bounds.T[:, :, None], corners.T[:, None], order="C")
    layers >>= shift
    x, y, z = (below.take(own, mode="clip") for below, own in zip(_LAYERS_BELOW, layers, strict=True))
    masks: UInt64s = x[1] & y[1] & z[1] & ~(x[0] | y[0] | z[0])
    return masks


BITS = to_masks(np.eye(64, dtype=bool))
"""The mask of each cell alone."""
_BEFORE = BITS - np.uint64(1)

LAYERS = to_masks(CELL_OFFSETS.T[:, None, :] == np.arange(4)[:, None]).reshape(3, 4)
"""For each axis and each layer along it, the 16 cells that lie there."""
_LAYERS_BELOW = tuple(np.append(np.uint64(0), layers.cumsum()) for layers in LAYERS)
"""For each axis and each n from 0 to 4, the cells of the first n layers."""
