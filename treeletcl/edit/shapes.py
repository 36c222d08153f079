"""Boxes and spheres on a scene's grid, and the brush that applies any number of them in one rewrite."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from treeletcl.arrays.compiled import compiled, helper
from treeletcl.arrays.types import Array, Bytes, Int64s
from treeletcl.data.shapes import Box, Sphere
from treeletcl.tree.header import Header, Index

_FAR = 2**61
"""Beyond every voxel, and small enough that three times it fits an int64."""
_SHAPE = np.dtype(
    [
        *((name, np.int64, 3) for name in ("low", "high", "nearest")),
        ("offset", np.float64, 3),
        ("radius", float),
    ]
)
_FIRST_SHAPE, _END_SHAPE = 3, 4
"""A node's handle is (x, y, z, first, end): its corner, and a range that includes all shapes that meet it."""


class GridShape(NamedTuple):
    """The voxels from `low` up to `high` whose centres lie within `radius` of a point.

    That point lies `offset` from the centre of the voxel `nearest`, so that it is precise at any index. A box
    has an infinite radius.
    """

    low: Index
    high: Index
    nearest: Index = (0, 0, 0)
    offset: tuple[float, float, float] = (0.0, 0.0, 0.0)
    radius: float = math.inf

    @classmethod
    def of(cls, shape: Box | Sphere, header: Header) -> Self:
        """Convert a shape from world coordinates to a scene's voxels."""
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
        """Estimate from below the nodes on its surface, in a root at `corner`.

        A leaf covers 16 voxels of a surface. A face at a multiple of 4**k cuts no node below level k + 1.
        """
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
    """Shapes within the root at `corner`. They share one value or have one each, and then later ones win."""

    corner: Index
    shapes: Array
    values: Bytes

    @classmethod
    def of(cls, header: Header, shapes: Sequence[GridShape], values: Bytes) -> Self:
        """Clip shapes to the scene's root, which each must overlap."""
        own = np.array(shapes, _SHAPE)
        own["low"] = np.maximum(own["low"], header.corner)
        own["high"] = np.minimum(own["high"], np.add(header.corner, 4**header.depth))
        return cls(header.corner, own, values[:1] if (values == values[0]).all() else values)

    def root(self) -> Int64s:
        return np.array([[*self.corner, 0, len(self.shapes)]])

    def masks(self, level: int, handles: Int64s) -> tuple[Int64s, Int64s]:
        covered, crossed = np.empty((2, len(handles)), np.int64)
        _masks(self.shapes, handles, 4 ** (level - 1), len(self.values) == 1, covered, crossed)
        return covered, crossed

    def children(self, level: int, handles: Int64s, cell: Int64s) -> Int64s:
        children = np.empty_like(handles)
        _children(self.shapes, handles, cell, 4 ** (level - 1), children)
        return children

    def value_rows(self, level: int, handles: Int64s, node: Int64s, cell: Int64s) -> Int64s:
        rows = np.empty(len(node), np.int64)
        _value_rows(self.shapes, handles, node, cell, 4 ** (level - 1), rows)
        return rows

    def halves(self) -> list[Self]:
        if middle := len(self.shapes) // 2:
            return [
                replace(
                    self,
                    shapes=self.shapes[part],
                    values=self.values if len(self.values) == 1 else self.values[part],
                )
                for part in (slice(middle), slice(middle, None))
            ]
        # Split one shape on a border of the largest nodes that it spans, so that the halves share few nodes.
        first = (self.shapes["low"][0] - self.corner).tolist()
        last = (self.shapes["high"][0] - 1 - self.corner).tolist()
        bits = [(a ^ b).bit_length() - 1 for a, b in zip(first, last, strict=True)]
        axis = max(range(3), key=lambda axis: (bits[axis] // 2, axis))
        if bits[axis] < 0:
            return [self]
        lower, upper = self.shapes.copy(), self.shapes.copy()
        border = self.corner[axis] + (last[axis] >> bits[axis] << bits[axis])
        lower["high"][0, axis] = upper["low"][0, axis] = border
        return [replace(self, shapes=lower), replace(self, shapes=upper)]


@helper
def _meets(shape: Any, x: int, y: int, z: int, size: int) -> bool:
    """Whether a shape's box meets a cube."""
    low, high = shape.low, shape.high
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
def _squared_distances(shape: Any, axis: int, start: int, size: int) -> tuple[float, float]:
    """Return the least and the greatest squared distance along an axis, over `size` voxels from `start` on.

    The least is NaN if the shape's box has none of those voxels, and the greatest unless it has them all. NaN
    fails every comparison with the radius.
    """
    first, offset = start - shape.nearest[axis], shape.offset[axis]
    last = first + (size - 1)
    least, greatest = min(max(first, 0), last) - offset, max(offset - first, last - offset)
    has_any = shape.low[axis] < start + size and start < shape.high[axis]
    has_all = shape.low[axis] <= start and start + size <= shape.high[axis]
    return least * least if has_any else np.nan, greatest * greatest if has_all else np.nan


@helper
def _cells(shape: Any, x: int, y: int, z: int, size: int) -> tuple[int, int]:
    """Return the cells, `size` wide, of a node that lie wholly in a shape, and those that may meet it."""
    covered = touched = 0
    limit = shape.radius * shape.radius
    along_x = (
        _squared_distances(shape, 0, x, size),
        _squared_distances(shape, 0, x + size, size),
        _squared_distances(shape, 0, x + 2 * size, size),
        _squared_distances(shape, 0, x + 3 * size, size),
    )
    for k in range(4):
        near_z, far_z = _squared_distances(shape, 2, z + k * size, size)
        for j in range(4):
            near_y, far_y = _squared_distances(shape, 1, y + j * size, size)
            for i in range(4):
                near_x, far_x = along_x[i]
                touched |= (near_z + near_y + near_x <= limit) << i + 4 * j + 16 * k
                covered |= (far_z + far_y + far_x <= limit) << i + 4 * j + 16 * k
    return covered, touched


@compiled
def _masks(
    shapes: Array, handles: Int64s, size: int, is_shared: bool, covered: Int64s, crossed: Int64s
) -> None:
    """Unless the value `is_shared`, a covered cell that a later shape crosses counts as crossed."""
    for index in range(len(handles)):
        x, y, z, all_covered, all_touched = handles[index, 0], handles[index, 1], handles[index, 2], 0, 0
        for row in range(handles[index, _FIRST_SHAPE], handles[index, _END_SHAPE]):
            if _meets(shapes[row], x, y, z, 4 * size):
                inside, touched = _cells(shapes[row], x, y, z, size)
                all_covered = inside | (all_covered if is_shared else all_covered & ~touched)
                all_touched |= touched
        covered[index], crossed[index] = all_covered, all_touched & ~all_covered


@compiled
def _children(shapes: Array, handles: Int64s, cells: Int64s, size: int, children: Int64s) -> None:
    for index in range(len(handles)):
        first, end = handles[index, _FIRST_SHAPE], handles[index, _END_SHAPE]
        for axis in range(3):
            children[index, axis] = handles[index, axis] + (cells[index] >> 2 * axis & 3) * size
        x, y, z = children[index, 0], children[index, 1], children[index, 2]
        while first + 1 < end and not _meets(shapes[first], x, y, z, size):
            first += 1
        while first + 1 < end and not _meets(shapes[end - 1], x, y, z, size):
            end -= 1
        children[index, _FIRST_SHAPE], children[index, _END_SHAPE] = first, end


@compiled
def _value_rows(shapes: Array, handles: Int64s, node: Int64s, cells: Int64s, size: int, rows: Int64s) -> None:
    """Find the last shape that covers each cell. The cells of a node are consecutive."""
    start = 0
    while start < len(node):
        index, end = node[start], start
        while end < len(node) and node[end] == index:
            rows[end], end = handles[index, _FIRST_SHAPE], end + 1
        x, y, z = handles[index, 0], handles[index, 1], handles[index, 2]
        for row in range(handles[index, _FIRST_SHAPE] + 1, handles[index, _END_SHAPE]):
            if _meets(shapes[row], x, y, z, 4 * size):
                inside, _ = _cells(shapes[row], x, y, z, size)
                for item in range(start, end):
                    if inside >> cells[item] & 1:
                        rows[item] = row
        start = end
