"""Boxes and spheres on a scene's grid, and the brush that applies any number of them in one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from treeletcl.arrays.compiled import compiled, helper
from treeletcl.arrays.types import Array
from treeletcl.data.shapes import Box, Sphere
from treeletcl.tree.header import Header, Index

_FAR = 2**61
_SOLID = np.dtype(
    [
        *((name, np.int64, 3) for name in ("low", "high", "nearest")),
        ("offset", np.float64, 3),
        ("radius", float),
    ]
)
_FIRST, _END = 3, 4
"""A node's handle is its corner, and then a half-open range that has all the solids that reach into it."""


class Solid(NamedTuple):
    """The voxels from `low` up to `high` whose centres lie within `radius` of a point.

    That point lies `offset` from the centre of the voxel `nearest`. A box has an infinite radius.
    """

    low: Index
    high: Index
    nearest: Index = (0, 0, 0)
    offset: tuple[float, float, float] = (0.0, 0.0, 0.0)
    radius: float = math.inf

    @classmethod
    def of(cls, shape: Box | Sphere, header: Header) -> Self:
        """Place a shape on a scene's grid."""
        if isinstance(shape, Box):
            low, high = shape.indices(header.origin, header.voxel_size).tolist()
            return cls(tuple(low), tuple(high))
        radius, axes = min(shape.radius / header.voxel_size, 4.0 * _FAR), list[Any]()
        for coord, origin in zip(shape.center.tolist(), header.origin, strict=True):
            if not abs(center := (coord - origin) / header.voxel_size) < _FAR:
                raise ValueError(f"the sphere's centre {shape.center} lies too far from the scene's origin")
            nearest, reach = math.floor(center), min(radius, 2.0 * _FAR)
            offset = center - nearest - 0.5
            first, last = math.ceil(offset - reach - 1e-6), math.floor(offset + reach + 1e-6)
            axes.append((nearest + first, nearest + last + 1, nearest, offset))
        low, high, voxel, offsets = zip(*axes, strict=True)
        return cls(low, high, voxel, offsets, radius)

    @property
    def is_round(self) -> bool:
        return self.radius < math.inf

    @property
    def width(self) -> int:
        """The longest side of its box."""
        return max(self.high[0] - self.low[0], self.high[1] - self.low[1], self.high[2] - self.low[2])

    def surface_nodes(self, corner: Index) -> float:
        """Return about the fewest nodes that hold it. A face along large nodes' borders takes few."""
        if self.is_round:
            return 4 * math.pi * self.radius**2 / 16
        sides = [high - low for low, high in zip(self.low, self.high, strict=True)]
        total = 0.0
        for axis, side in enumerate(sides):
            for coord in (self.low[axis] - corner[axis], self.high[axis] - corner[axis]):
                aligned_levels = ((coord & -coord).bit_length() - 1) // 2 if coord else 30
                total += math.prod(sides) / side / 16 ** (aligned_levels + 1) / 2
        return total


@dataclass(frozen=True)
class ShapeBrush:
    """Solids within the root at `corner`. They share one value or have one each; then the later ones win."""

    corner: Index
    solids: Array
    values: Array

    @classmethod
    def of(cls, header: Header, solids: Sequence[Solid], values: Array) -> Self:
        """Cut solids to the scene's root, which each must reach into."""
        own = np.array(solids, _SOLID)
        own["low"] = np.maximum(own["low"], header.corner)
        own["high"] = np.minimum(own["high"], np.add(header.corner, 4**header.depth))
        return cls(header.corner, own, values[:1] if (values == values[0]).all() else values)

    def root(self) -> Array:
        return np.array([[*self.corner, 0, len(self.solids)]])

    def masks(self, level: int, nodes: Array) -> tuple[Array, Array]:
        covered, crossed = np.empty((2, len(nodes)), np.int64)
        _masks(self.solids, nodes, 4 ** (level - 1), len(self.values) == 1, covered, crossed)
        return covered, crossed

    def children(self, level: int, nodes: Array, cell: Array) -> Array:
        children = np.empty_like(nodes)
        _children(self.solids, nodes, cell, 4 ** (level - 1), children)
        return children

    def sources(self, level: int, nodes: Array, node: Array, cell: Array) -> Array:
        rows = np.empty(len(node), np.int64)
        _sources(self.solids, nodes, node, cell, 4 ** (level - 1), rows)
        return rows

    def halves(self) -> list[Self]:
        if middle := len(self.solids) // 2:
            return [
                replace(
                    self,
                    solids=self.solids[part],
                    values=self.values if len(self.values) == 1 else self.values[part],
                )
                for part in (slice(middle), slice(middle, None))
            ]
        first = (self.solids["low"][0] - self.corner).tolist()
        last = (self.solids["high"][0] - 1 - self.corner).tolist()
        bits = [(a ^ b).bit_length() - 1 for a, b in zip(first, last, strict=True)]
        axis = max(range(3), key=lambda axis: (bits[axis] // 2, axis))
        if bits[axis] < 0:
            return [self]
        lower, upper = self.solids.copy(), self.solids.copy()
        lower["high"][0, axis] = upper["low"][0, axis] = self.corner[axis] + (
            last[axis] >> bits[axis] << bits[axis]
        )
        return [replace(self, solids=lower), replace(self, solids=upper)]


@helper
def _reaches(solid: Any, x: int, y: int, z: int, size: int) -> bool:
    """Whether a solid's box meets a cube."""
    low, high = solid.low, solid.high
    meets: bool = (
        low[0] < x + size
        and x < high[0]
        and low[1] < y + size
        and y < high[1]
        and low[2] < z + size
        and z < high[2]
    )
    return meets


@helper
def _squares(solid: Any, axis: int, start: int, size: int) -> tuple[float, float]:
    """Return the least and the greatest square of an axis's distance, over `size` voxels from `start` on.

    Each is NaN where the box leaves out all those voxels, or any of them. No radius then reaches them.
    """
    first, offset = start - solid.nearest[axis], solid.offset[axis]
    last = first + (size - 1)
    least, greatest = min(max(first, 0), last) - offset, max(offset - first, last - offset)
    has_any = solid.low[axis] < start + size and start < solid.high[axis]
    has_all = solid.low[axis] <= start and start + size <= solid.high[axis]
    return least * least if has_any else np.nan, greatest * greatest if has_all else np.nan


@helper
def _cells(solid: Any, x: int, y: int, z: int, size: int) -> tuple[int, int]:
    """Return the cells of a node that lie wholly in a solid, and those that may have a voxel in it."""
    covered = touched = 0
    limit = solid.radius * solid.radius
    along_x = (
        _squares(solid, 0, x, size),
        _squares(solid, 0, x + size, size),
        _squares(solid, 0, x + 2 * size, size),
        _squares(solid, 0, x + 3 * size, size),
    )
    for k in range(4):
        near_z, far_z = _squares(solid, 2, z + k * size, size)
        for j in range(4):
            near_y, far_y = _squares(solid, 1, y + j * size, size)
            for i in range(4):
                near_x, far_x = along_x[i]
                touched |= (near_z + near_y + near_x <= limit) << i + 4 * j + 16 * k
                covered |= (far_z + far_y + far_x <= limit) << i + 4 * j + 16 * k
    return covered, touched


@compiled
def _masks(solids: Array, nodes: Array, size: int, is_shared: bool, covered: Array, crossed: Array) -> None:
    """A cell that a later solid of another value crosses no longer counts as covered."""
    for index in range(len(nodes)):
        x, y, z, all_covered, all_touched = nodes[index, 0], nodes[index, 1], nodes[index, 2], 0, 0
        for row in range(nodes[index, _FIRST], nodes[index, _END]):
            if _reaches(solids[row], x, y, z, 4 * size):
                inside, touched = _cells(solids[row], x, y, z, size)
                all_covered = inside | (all_covered if is_shared else all_covered & ~touched)
                all_touched |= touched
        covered[index], crossed[index] = all_covered, all_touched & ~all_covered


@compiled
def _children(solids: Array, nodes: Array, cells: Array, size: int, children: Array) -> None:
    for index in range(len(nodes)):
        first, end = nodes[index, _FIRST], nodes[index, _END]
        for axis in range(3):
            children[index, axis] = nodes[index, axis] + (cells[index] >> 2 * axis & 3) * size
        x, y, z = children[index, 0], children[index, 1], children[index, 2]
        while first + 1 < end and not _reaches(solids[first], x, y, z, size):
            first += 1
        while first + 1 < end and not _reaches(solids[end - 1], x, y, z, size):
            end -= 1
        children[index, _FIRST], children[index, _END] = first, end


@compiled
def _sources(solids: Array, nodes: Array, node: Array, cells: Array, size: int, rows: Array) -> None:
    """Find the last solid that covers each cell. The cells of a node come together."""
    start = 0
    while start < len(node):
        index, end = node[start], start
        while end < len(node) and node[end] == index:
            rows[end], end = nodes[index, _FIRST], end + 1
        x, y, z = nodes[index, 0], nodes[index, 1], nodes[index, 2]
        for row in range(nodes[index, _FIRST] + 1, nodes[index, _END]):
            if _reaches(solids[row], x, y, z, 4 * size):
                inside, _ = _cells(solids[row], x, y, z, size)
                for item in range(start, end):
                    if inside >> cells[item] & 1:
                        rows[item] = row
        start = end
