"""The voxels that an edit applies to, told one level of the tree at a time.

A brush never lists the inside of a shape. For each node that it touches it gives two masks: the cells that it
covers throughout, and those that it only crosses, where the edit goes one level down.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from treeletcl.shapes import Box, Sphere
from treeletcl.sources import Array
from treeletcl.tree import cells, morton
from treeletcl.tree import keys as keying
from treeletcl.tree.header import Header

_FAR = 2**61
_PLACES = np.arange(4)
_MOST_VOXELS = 1 << 17
"""In one brush. With more, the arrays of a pass no longer stay in the cache."""


class Brush(Protocol):
    """A set of voxels within a scene's root. It names the nodes that it touches by handles of its own."""

    @property
    def values(self) -> Array:
        """The packed value to write: one for all voxels, or one for each."""

    def root(self) -> Array:
        """Return the root's handle, in an array of one."""

    def masks(self, level: int, nodes: Array) -> tuple[Array, Array]:
        """Return the cells of each node that the brush covers, and those that it crosses."""

    def children(self, level: int, nodes: Array, cell: Array) -> Array:
        """Return the handle of one cell of each node. A voxel's handle is its row in `values`."""

    def halves(self) -> list[Self]:
        """Return two brushes that make up this one, in the tree's order; a single voxel returns itself."""


@dataclass(frozen=True)
class Ball:
    """A sphere in voxels. Its centre lies `offset` from the centre of the voxel `nearest`."""

    nearest: Array
    offset: Array
    radius: float

    @classmethod
    def of(cls, sphere: Sphere, header: Header) -> Self:
        """Place a sphere on a scene's grid."""
        center = (sphere.center - header.origin) / header.voxel_size
        if np.abs(center).max() >= _FAR:
            raise ValueError(f"the sphere's centre {sphere.center} lies too far from the scene's origin")
        nearest = np.floor(center)
        radius = min(sphere.radius / header.voxel_size, 4.0 * _FAR)
        return cls(nearest.astype(np.int64), center - nearest - 0.5, radius)

    def bounds(self) -> Array:
        """Return a half-open range of voxels around the ball, as a (2, 3) array."""
        reach = min(self.radius, 2.0 * _FAR)
        edges = np.array([np.ceil(self.offset - reach - 1e-6), np.floor(self.offset + reach + 1e-6) + 1])
        bounds: Array = self.nearest + edges.astype(np.int64)
        return bounds

    def masks(self, corners: Array, size: int) -> tuple[Array, Array]:
        """Return the cells of nodes at some corners with all voxels inside, and those with any."""
        # By axis, place and node: with the nodes last, NumPy's inner loops are long.
        first = np.add(corners.T[:, None], (_PLACES * size - self.nearest[:, None])[..., None], order="C")
        offset = self.offset[:, None, None]
        if size == 1:
            inside = self._within(first - offset)
            return inside, inside
        last = first + (size - 1)
        farthest = np.maximum(offset - first, last - offset)
        return self._within(farthest), self._within(np.minimum(np.maximum(first, 0), last) - offset)

    def _within(self, distances: Array) -> Array:
        x, y, z = np.square(distances, out=distances)
        inside = (z[:, None] + y)[:, :, None] + x <= self.radius * self.radius
        return cells.to_masks(inside.reshape(64, -1).T)


def shape_bounds(shape: Box | Sphere, header: Header) -> tuple[Array, Ball | None]:
    """Return a half-open range of voxels around a shape, and its ball if it is round."""
    if isinstance(shape, Box):
        return shape.indices(header.origin, header.voxel_size), None
    ball = Ball.of(shape, header)
    return ball.bounds(), ball


@dataclass(frozen=True)
class ShapeBrush:
    """The voxels from `low` up to `high` that lie in the ball, if any. A handle is a node's corner."""

    corner: Array
    low: Array
    high: Array
    ball: Ball | None
    values: Array

    def root(self) -> Array:
        return self.corner[None]

    def masks(self, level: int, nodes: Array) -> tuple[Array, Array]:
        size = 4 ** (level - 1)
        covered = touched = cells.touching(nodes, level, self.low, self.high)
        if level > 1:
            covered = cells.touching(nodes, level, self.low + (size - 1), self.high - (size - 1))
        if self.ball:
            inside, near = self.ball.masks(nodes, size)
            covered, touched = covered & inside, touched & near
        return covered, touched & ~covered

    def children(self, level: int, nodes: Array, cell: Array) -> Array:
        corners: Array = nodes + (morton.CELL_OFFSETS << 2 * (level - 1)).take(cell, axis=0)
        return corners

    def halves(self) -> list[Self]:
        first, last = (self.low - self.corner).tolist(), (self.high - 1 - self.corner).tolist()
        bits = [(a ^ b).bit_length() - 1 for a, b in zip(first, last, strict=True)]
        axis = max(range(3), key=lambda axis: (bits[axis] // 2, axis))
        if bits[axis] < 0:
            return [self]
        middle = self.corner[axis] + (last[axis] >> bits[axis] << bits[axis])
        along = np.arange(3) == axis
        return [
            replace(self, high=np.where(along, middle, self.high)),
            replace(self, low=np.where(along, middle, self.low)),
        ]

    def surface_nodes(self) -> float:
        """Return about the fewest nodes that hold the shape. A face along large nodes' borders takes few."""
        if self.ball:
            return 4 * math.pi * self.ball.radius**2 / 16
        sides = (self.high - self.low).tolist()
        total = 0.0
        for axis, side in enumerate(sides):
            for place in (int(self.low[axis] - self.corner[axis]), int(self.high[axis] - self.corner[axis])):
                aligned_levels = ((place & -place).bit_length() - 1) // 2 if place else 30
                total += math.prod(sides) / side / 16 ** (aligned_levels + 1) / 2
        return total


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

    def halves(self) -> list[Self]:
        middle = len(self.keys) // 2
        return [self._part(slice(middle)), self._part(slice(middle, None))] if middle else [self]
