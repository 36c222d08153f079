"""A filter in one scene's terms, as integer tests. The host applies them here, and kernels in filter.h.

Both use only integers, so they agree on every voxel.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from treeletcl.arrays.types import Bools, Bytes, Float64s, Int64s, UInt64s
from treeletcl.data.filters import Between, Except, Filter, checked_filter
from treeletcl.data.shapes import Box, HalfSpace, Sphere
from treeletcl.tree import cells, layout
from treeletcl.tree.header import Header, Index
from treeletcl.tree.schema import Attribute

_BITS = 30
"""Normals and scaled radii stay below 2**30, so that all sums fit 64 bits."""
_MAX_RADIUS = 2**28
_LAYERS = np.arange(4)[:, None]


class _Shape(NamedTuple):
    """The voxels v, counted from the root's corner, of a half-space or a sphere.

    With a `scale` of 0 they have ``dot(vector, v) <= bound``, and otherwise ``|v * scale - vector|^2 <=
    bound``.
    """

    vector: tuple[int, ...]
    bound: int
    scale: int = 0

    def masks(self, corners: Int64s, side: int) -> tuple[UInt64s, UInt64s]:
        """Return the cells, `side` voxels wide, of some nodes: those wholly inside, and those partly so.

        Both formulas sum a term for each axis. A cell is wholly inside if its largest terms pass, and partly
        if its smallest do.
        """
        largest, smallest = (terms.sum(axis=0)[0] for terms in self._terms(corners.T[:, None], 4 * side))
        inside = np.where(largest <= self.bound, layout.FULL_MASK, np.uint64(0))
        partly = inside.copy()
        # Only the nodes that the surface cuts need a test of each cell.
        cut = ((smallest <= self.bound) & (largest > self.bound)).nonzero()[0]
        largest, smallest = self._terms(corners[cut].T[:, None] + _LAYERS * side, side)
        inside[cut] = self._passing(largest)
        partly[cut] = inside[cut] if side == 1 else self._passing(smallest)
        return inside, partly

    def _terms(self, first: Int64s, side: int) -> tuple[Int64s, Int64s]:
        """Return the largest and smallest terms of cubes, from their first voxels by axis, layer and node."""
        vector, last = np.array(self.vector)[:, None, None], first + (side - 1)
        if not self.scale:
            ends = first * vector, last * vector
            return np.maximum(*ends), np.minimum(*ends)
        beyond, before = first * self.scale - vector, vector - last * self.scale
        distances = -np.minimum(beyond, before), np.maximum(beyond, before).clip(0)
        largest, smallest = (np.minimum(distance, 1 << _BITS) ** 2 for distance in distances)
        return largest, smallest

    def _passing(self, terms: Int64s) -> UInt64s:
        x, y, z = terms
        return cells.to_masks(((z[:, None] + y)[:, :, None] + x <= self.bound).reshape(64, -1).T)


@dataclass(frozen=True, eq=False)
class Selection:
    """The voxels from index `low` up to `high` that lie in all the shapes and pass all the tests.

    A test is an attribute and sorted *edges*. With a number's bits read as an unsigned integer, it passes
    from the first edge up to the second, from the third up to the fourth, and so on. That serves every type.
    """

    header: Header
    low: Int64s
    high: Int64s
    shapes: list[_Shape]
    tests: list[tuple[Attribute, UInt64s]]

    @classmethod
    def of(cls, where: Filter | None, header: Header, *box: Index) -> Self:
        """Apply a filter to a scene, or to a box of its indices. Raise if it doesn't fit the attributes."""
        where = checked_filter(where) or Filter()
        low, high = np.clip(box or (header.low, header.high), header.low, header.high)
        shapes = []
        for region in where.within:
            if isinstance(region, HalfSpace):
                shapes.append(_half_space(region, header))
                continue
            if isinstance(region, Sphere):
                region, ball = _sphere(region, header)
                shapes += [ball] if ball else []
            low, high = region.indices(header.origin, header.voxel_size).clip(low, high)
        attributes = [(attribute_named(header, name), test) for name, test in where.tests]
        return cls(header, low, high, shapes, [(a, _edges(a, test)) for a, test in attributes])

    @property
    def is_whole_region(self) -> bool:
        """Whether every voxel of the scene lies in the region."""
        header = self.header
        return not self.shapes and (*self.low, *self.high) == (*header.low, *header.high)

    def masks(self, corners: Int64s, level: int) -> tuple[UInt64s, UInt64s]:
        """Return the cells of some nodes that lie all in the shapes, and those that may meet the region."""
        touched = cells.touching(corners, level, self.low, self.high)
        covered = touched.copy()
        for shape in self.shapes:
            inside, near = shape.masks(corners - self.header.corner, 4 ** (level - 1))
            covered &= inside
            touched &= near
        return covered, touched

    def passes(self, values: Bytes) -> Bools:
        """Return whether each value passes the tests."""
        passing = np.ones(len(values), bool)
        for attribute, edges in self.tests:
            bits = attribute.components(values)[:, 0].view(f"u{attribute.dtype.itemsize}")
            passing &= edges.searchsorted(bits, "right") % 2 == 1
        return passing

    def words(self) -> Int64s:
        """Return the ``tcl_filter`` that kernels take."""
        corner, offsets = self.header.corner, layout.columns(self.header.schema)["offset"]
        words = [*self.low - corner, *self.high - 1 - corner, len(self.shapes), len(self.tests)]
        for shape in self.shapes:
            words += [*shape.vector, shape.bound, shape.scale]
        first_edge = 0
        for a, edges in self.tests:
            words += [offsets.searchsorted(a.offset), a.offset, a.dtype.itemsize, first_edge, len(edges)]
            first_edge += len(edges)
        return np.concatenate([np.array(words, np.int64), *(edges.view(np.int64) for _, edges in self.tests)])


def attribute_named(header: Header, name: str) -> Attribute:
    """Return one of a scene's attributes, or say which it has."""
    attributes = {attribute.name: attribute for attribute in header.schema.attributes}
    if name not in attributes:
        raise ValueError(f"the scene has no attribute {name!r}; it has {list(attributes) or 'none'}")
    return attributes[name]


def _from_first_voxel(point: Float64s, header: Header) -> list[Fraction]:
    """Return a world point in voxels from the centre of the root's lowest voxel, rounded as in edits."""
    with np.errstate(over="ignore"):
        indices = ((point - header.origin) / header.voxel_size).clip(-1e300, 1e300)
    return [Fraction(i) - Fraction(1, 2) - int(c) for i, c in zip(indices, header.corner, strict=True)]


def _half_space(region: HalfSpace, header: Header) -> _Shape:
    # Scaling by a power of two keeps a normal of small whole numbers exact.
    exponent = _BITS - math.frexp(np.abs(region.normal).max())[1]
    normal = tuple(round(math.ldexp(part, exponent)) for part in region.normal)
    # Rounding tilts the plane. Pivot it about its point nearest the scene, so that it errs least there.
    point, true = _from_first_voxel(region.point, header), list(map(Fraction, region.normal))
    middle = [(a + b) // 2 - c for a, b, c in zip(header.low, header.high, header.corner, strict=True)]
    along = _dot(true, (p - m for p, m in zip(point, middle, strict=True))) / _dot(true, true)
    bound = math.floor(_dot(normal, middle) + along * _dot(normal, true))
    return _Shape(normal, max(-(2**62), min(bound, 2**62)))


def _sphere(region: Sphere, header: Header) -> tuple[Box, _Shape | None]:
    """Return a box around a sphere, and its shape. It needs none if it holds or misses the whole root."""
    center, radius = _from_first_voxel(region.center, header), min(region.radius / header.voxel_size, 1e300)
    side = 4**header.depth
    if sum(max(c, side - c) ** 2 for c in center) <= Fraction(radius) ** 2:
        return Box([-np.inf] * 3, [np.inf] * 3), None
    if sum(max(-c, c - side, 0) ** 2 for c in center) > Fraction(radius) ** 2:
        return Box(region.center, region.center), None
    if radius > _MAX_RADIUS:
        raise ValueError(
            f"a sphere that cuts the scene may have a radius of 2**28 voxels at most, not {radius:.3g}; "
            "use a HalfSpace"
        )
    scale, reach = 1 << _BITS - int(radius).bit_length(), region.radius + header.voxel_size
    ball = _Shape(tuple(round(c * scale) for c in center), math.floor(Fraction(radius * scale) ** 2), scale)
    return Box(region.center - reach, region.center + reach), ball


def _dot(a: Iterable[Fraction | int], b: Iterable[Fraction | int]) -> Fraction:
    return Fraction(sum(x * y for x, y in zip(a, b, strict=True)))


def _edges(attribute: Attribute, test: tuple[Between, ...] | Except) -> UInt64s:
    """Return the bit patterns, as unsigned numbers, at which a test starts and stops passing."""
    if math.prod(attribute.dtype.shape) != 1:
        raise ValueError(
            f"{attribute.name!r} has shape {attribute.dtype.shape}; a filter tests attributes of one number"
        )
    dtype, edges = attribute.dtype.base, list[int]()
    ranges = test.ranges if isinstance(test, Except) else test
    for first, last in sorted(span for between in ranges for span in _bit_spans(between, dtype)):
        if edges and first <= edges[-1]:
            edges[-1] = max(edges[-1], last + 1)
        else:
            edges += [first, last + 1]
    return np.array([0] * isinstance(test, Except) + [edge for edge in edges if edge < 2**64], np.uint64)


def _bit_spans(between: Between, dtype: np.dtype[Any]) -> Iterator[tuple[int, int]]:
    """Yield a range's negative numbers, and its others, each as its first and last bit pattern."""
    sign = 1 << 8 * dtype.itemsize - 1
    if dtype.kind == "f":
        with np.errstate(over="ignore"):  # The ends round to the attribute's type, as in NumPy.
            ends = np.array([between.low, between.high], dtype)
        low, high = np.abs(ends).view(f"u{dtype.itemsize}").tolist()
        if ends[0] <= 0:
            yield sign + (high if ends[1] < 0 else 0), sign + low
        if ends[1] >= 0:
            yield low if ends[0] > 0 else 0, high
        return
    least = -sign if dtype.kind == "i" else 0
    low = math.ceil(max(least, min(between.low, 2**64)))
    high = math.floor(min(least + 2 * sign - 1, max(between.high, -(2**64))))
    if low <= min(high, -1):
        yield 2 * sign + low, 2 * sign + min(high, -1)
    if max(low, 0) <= high:
        yield max(low, 0), high
