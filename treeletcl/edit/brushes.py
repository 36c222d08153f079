"""Brushes: the voxels that an edit applies to, described one level of the tree at a time.

A brush never lists the inside of a shape. For each node that it touches it gives two masks: the cells that it
covers throughout, and those that it only crosses, where the edit goes one level down.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from treeletcl.arrays.types import Array, Bytes, Int32s, Int64s, UInt64s
from treeletcl.tree import cells
from treeletcl.tree import keys as keying

_MAX_VOXELS = 1 << 17
"""In one brush. With more, the arrays of a rewrite no longer fit the CPU's cache."""


class Brush(Protocol):
    """A set of voxels within a scene's root.

    A *handle* is whatever the brush needs to know about a node, such as its corner. The rewriter gets handles
    from `root` and `children`, and only passes them back.
    """

    @property
    def values(self) -> Bytes:
        """The values to write: one row for all voxels, or several."""

    def root(self) -> Int64s:
        """Return the root's handle, in an array of one."""

    def masks(self, level: int, handles: Int64s) -> tuple[Array, Array]:
        """Return the cells of each node that the brush covers, and those that it crosses, as 64-bit masks."""

    def children(self, level: int, handles: Int64s, cell: Int64s) -> Int64s:
        """Return the handle of one cell of each node."""

    def value_rows(self, level: int, handles: Int64s, node: Int64s, cell: Int64s) -> Int64s:
        """Return the row in `values` for some covered cells, each with its node's index in `handles`."""

    def halves(self) -> list[Self]:
        """Return two brushes that make up this one, to apply in turn; a single voxel returns itself."""


@dataclass(frozen=True)
class VoxelBrush:
    """Single voxels, by their sorted Morton keys. A handle is an index among the touched nodes of a level."""

    depth: int
    keys: Array
    values: Bytes

    @classmethod
    def parts(cls, offsets: Int32s, values: Bytes, depth: int) -> list[Self]:
        """Sort voxels, given from the root's corner, into brushes. Of repeated ones the last wins."""
        keys, shared = keying.encode(offsets, depth), len(values) == 1
        keys, own = keying.last_of_each(keys, np.empty((len(keys), 0), np.uint8) if shared else values)
        whole = cls(depth, keys, values if shared else own)
        return [whole._part(slice(start, start + _MAX_VOXELS)) for start in range(0, len(keys), _MAX_VOXELS)]

    def _part(self, rows: slice) -> Self:
        return type(self)(
            self.depth, self.keys[rows], self.values if len(self.values) == 1 else self.values[rows]
        )

    @cached_property
    def _levels(self) -> list[tuple[UInt64s, Int64s]]:
        """For each level from 1 up, the nodes' masks and the handles of their first children."""
        keys, upper_keys = keying.narrow(self.keys)
        levels = []
        for level in range(self.depth):
            if upper_keys is not None and level == keying.LOWER_DEPTH:
                keys = upper_keys[keys]
            keys, masks, starts = keying.siblings(keys)
            levels.append((masks, starts))
        return levels

    def root(self) -> Int64s:
        return np.zeros(1, np.int64)

    def masks(self, level: int, handles: Int64s) -> tuple[UInt64s, UInt64s]:
        masks, none = self._levels[level - 1][0].take(handles), np.zeros(len(handles), np.uint64)
        return (masks, none) if level == 1 else (none, masks)

    def children(self, level: int, handles: Int64s, cell: Int64s) -> Int64s:
        masks, first = self._levels[level - 1]
        return first.take(handles) + cells.ranks(masks.take(handles), cell)

    def value_rows(self, level: int, handles: Int64s, node: Int64s, cell: Int64s) -> Int64s:
        return self.children(level, handles.take(node), cell)

    def halves(self) -> list[Self]:
        middle = len(self.keys) // 2
        return [self._part(slice(middle)), self._part(slice(middle, None))] if middle else [self]
