"""The voxels that an edit applies to, told one level of the tree at a time.

A brush never lists the inside of a shape. For each node that it touches it gives two masks: the cells that it
covers throughout, and those that it only crosses, where the edit goes one level down.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.tree import cells
from treeletcl.tree import keys as keying

_MOST_VOXELS = 1 << 17
"""In one brush. With more, the arrays of a pass no longer stay in the cache."""


class Brush(Protocol):
    """A set of voxels within a scene's root. It names the nodes that it touches by handles of its own."""

    @property
    def values(self) -> Array:
        """The packed value to write: one for all voxels, or several."""

    def root(self) -> Array:
        """Return the root's handle, in an array of one."""

    def masks(self, level: int, nodes: Array) -> tuple[Array, Array]:
        """Return the cells of each node that the brush covers, and those that it crosses."""

    def children(self, level: int, nodes: Array, cell: Array) -> Array:
        """Return the handle of one cell of each node."""

    def sources(self, level: int, nodes: Array, node: Array, cell: Array) -> Array:
        """Return the row in `values` for some covered cells, each given with its row in `nodes`."""

    def halves(self) -> list[Self]:
        """Return two brushes that make up this one, to apply in turn; a single voxel returns itself."""


@dataclass(frozen=True)
class VoxelBrush:
    """Single voxels in the tree's order. A handle counts among the brush's own nodes of a level."""

    depth: int
    keys: Array
    values: Array

    @classmethod
    def parts(cls, offsets: Array, values: Array, depth: int) -> list[Self]:
        """Sort voxels, given from the root's corner, into brushes. Of repeated ones the last wins."""
        keys, shared = keying.encode(offsets, depth), len(values) == 1
        keys, own = keying.last_of_each(keys, np.empty((len(keys), 0), np.uint8) if shared else values)
        whole = cls(depth, keys, values if shared else own)
        return [
            whole._part(slice(start, start + _MOST_VOXELS)) for start in range(0, len(keys), _MOST_VOXELS)
        ]

    def _part(self, rows: slice) -> Self:
        return type(self)(
            self.depth, self.keys[rows], self.values if len(self.values) == 1 else self.values[rows]
        )

    @cached_property
    def _levels(self) -> list[tuple[Array, Array]]:
        """For each level from 1 up, the nodes' masks and the handles of their first children."""
        keys, upper_keys = keying.narrow(self.keys)
        levels = []
        for level in range(self.depth):
            if upper_keys is not None and level == keying.LOWER_DEPTH:
                keys = upper_keys[keys]
            keys, masks, starts = keying.siblings(keys)
            levels.append((masks, starts))
        return levels

    def root(self) -> Array:
        return np.zeros(1, np.int64)

    def masks(self, level: int, nodes: Array) -> tuple[Array, Array]:
        masks, none = self._levels[level - 1][0].take(nodes), np.zeros(len(nodes), np.uint64)
        return (masks, none) if level == 1 else (none, masks)

    def children(self, level: int, nodes: Array, cell: Array) -> Array:
        masks, first = self._levels[level - 1]
        handles: Array = first.take(nodes) + cells.ranks(masks.take(nodes), cell)
        return handles

    def sources(self, level: int, nodes: Array, node: Array, cell: Array) -> Array:
        return self.children(level, nodes.take(node), cell)

    def halves(self) -> list[Self]:
        middle = len(self.keys) // 2
        return [self._part(slice(middle)), self._part(slice(middle, None))] if middle else [self]
