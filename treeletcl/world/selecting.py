"""Filters in a world: a ``tcl_filter`` for each kind of scene, with shapes in the world's tree space."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from treeletcl.arrays.types import Float64s, Int64s
from treeletcl.data.filters import Filter
from treeletcl.data.shapes import Box, HalfSpace, Sphere
from treeletcl.streaming.interface import FRACTION_BITS
from treeletcl.tree.header import Header
from treeletcl.tree.layout import MAX_DEPTH
from treeletcl.tree.selecting import Selection
from treeletcl.world.attributes import Kinds

_CLOSED, _OPEN = -1, -2
"""A negative radius marks a half-space. A closed one includes its plane, and an open one doesn't."""
_FAR = 2.0**30
_SHAPE_COUNT, _SHAPES = 6, 8
"""Positions among the words of a ``tcl_filter``."""


def filter_words(where: Filter, header: Header, kinds: Kinds) -> Int64s:
    """Return the offset of each kind's ``tcl_filter``, and then the filters. A missing attribute is 0."""
    shapes = [shape for region in where.within for shape in _shapes(region, header)]
    everywhere = replace(header, corner=(0, 0, 0), low=(0, 0, 0), high=(4**MAX_DEPTH,) * 3)
    zero = np.zeros((1, header.schema.value_bytes), np.uint8)
    alone = [(name, Filter({name: test})) for name, test in where.tests]
    refusing_zero = {name for name, test in alone if not Selection.of(test, everywhere).passes(zero)[0]}
    filters = []
    for schema in kinds:
        names, tests = {attribute.name for attribute in schema.attributes}, Filter()
        for name, test in alone:
            tests &= test if name in names else None
        selection = Selection.of(tests, replace(everywhere, schema=schema))
        words = (replace(selection, high=selection.low) if refusing_zero - names else selection).words()
        words[_SHAPE_COUNT] = len(shapes)
        filters.append(np.concatenate([words[:_SHAPES], *shapes, words[_SHAPES:]]))
    return np.concatenate([np.cumsum([len(kinds), *map(len, filters[:-1])]), *filters])


def _shapes(region: Box | Sphere | HalfSpace, header: Header) -> Iterator[Int64s]:
    corner, middle = np.multiply(header.corner, header.voxel_size), np.subtract(header.high, header.low) / 2

    def in_tree(point: Float64s) -> Float64s:
        with np.errstate(over="ignore"):
            placed: Float64s = ((point - corner) / header.voxel_size).clip(-1e100, 1e100)
        return placed

    if isinstance(region, Box):
        for axis, low, high in zip(np.eye(3), in_tree(region.low), in_tree(region.high), strict=True):
            yield _shape(axis * low, -axis, _CLOSED)
            yield _shape(axis * high, axis, _OPEN)
    elif isinstance(region, HalfSpace):
        # Of the plane's points, the one nearest to the world loses least to rounding.
        normal = np.ldexp(region.normal, -np.frexp(np.abs(region.normal).max())[1])
        along = (in_tree(region.point) - middle) @ normal / (normal @ normal)
        reach = _FAR / np.abs(normal).max()
        yield _shape(middle + np.clip(along, -reach, reach) * normal, normal, _CLOSED)
    else:
        # A distant centre would overflow. Such a ball is nearly flat in the world, so use a nearer one.
        away, radius = in_tree(region.center) - middle, min(region.radius / header.voxel_size, 1e101)
        distance = float(np.linalg.norm(away))
        excess = max(distance - _FAR, 0)
        yield _shape(
            middle + away * (_FAR / max(distance, _FAR)), np.zeros(3), np.clip(radius - excess, 0, 4 * _FAR)
        )


def _shape(point: Float64s, normal: Float64s, radius: float) -> Int64s:
    """Return a ``tcl_world_shape`` as words."""
    fixed = np.rint(point.clip(-2 * _FAR, 2 * _FAR) * 2.0**FRACTION_BITS).astype(np.int64)
    return np.append(fixed, np.array([*normal, radius], np.float32).view(np.int64))
