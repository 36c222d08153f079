"""A tree, or a part of one, in memory: runs of entries, with links where treelets stay on disk."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from treeletcl.groups import group_sizes, group_starts, ranges
from treeletcl.sources import Array
from treeletcl.tree.layout import FULL_MASK
from treeletcl.tree.morton import group_masks
from treeletcl.tree.schema import Schema

_LONG_STRETCH = 48
"""From so many rows on, a slice costs less than their indices."""
_NO_MASKS, _NO_FLAGS = np.empty(0, np.uint64), np.empty(0, bool)


class Link(NamedTuple):
    """A run that is packed in the treelet at `page`, which is `fill` / FILL_STEPS full."""

    page: int
    checksum: int
    entry_count: int
    fill: int


@dataclass(slots=True, eq=False)
class Run:
    """Consecutive entries of one level, in Morton order, with all that lies below them.

    Voxels (level 0) have only `values`. Each occupied cell of each node that isn't solid has an entry one
    level down; `children` holds exactly those, in order, cut into pieces at any places.
    """

    level: int
    values: Array
    masks: Array = field(default_factory=lambda: _NO_MASKS)
    solid: Array = field(default_factory=lambda: _NO_FLAGS)
    children: Sequence["Run | Link"] = ()
    _first_child: Array | None = field(default=None, init=False, repr=False)

    @property
    def entry_count(self) -> int:
        """How many entries the run has on its own level."""
        return len(self.values)

    @property
    def first_child(self) -> Array:
        """For each node, how many child entries come before its own; then their total."""
        if self._first_child is None:
            first = np.zeros(len(self.masks) + 1, np.int64)
            first[1:] = np.bitwise_count(self.masks) * ~self.solid
            self._first_child = np.add.accumulate(first, out=first)
        return self._first_child

    def with_children(self, children: Sequence["Run | Link"]) -> "Run":
        """Return the same entries, with their children cut into other pieces."""
        run = Run(self.level, self.values, self.masks, self.solid, children)
        run._first_child = self._first_child
        return run

    def own_voxel_count(self) -> int:
        """Count the voxels of this run's leaves and solid nodes, so that each is counted on one level."""
        if self.level == 0:
            return 0
        masks = self.masks if self.level == 1 else self.masks[self.solid]
        return int(np.bitwise_count(masks).sum()) << 6 * (self.level - 1)

    def voxel_count(self) -> int:
        """Count the voxels here and in the runs below, but not those behind links."""
        return self.own_voxel_count() + sum(c.voxel_count() for c in self.children if isinstance(c, Run))


def piece_places(pieces: Sequence[Run | Link]) -> list[int]:
    """Return how many entries come before each piece; then their total."""
    return [0, *itertools.accumulate([piece.entry_count for piece in pieces])]


def concatenate(runs: Sequence[Run]) -> Run:
    """Join neighbouring runs of one level."""
    if len(runs) == 1:
        return runs[0]
    if not runs[0].level:
        return Run(0, np.concatenate([run.values for run in runs]))
    return Run(
        runs[0].level,
        np.concatenate([run.values for run in runs]),
        np.concatenate([run.masks for run in runs]),
        np.concatenate([run.solid for run in runs]),
        [child for run in runs for child in run.children],
    )


def split(run: Run, edges: Sequence[int]) -> list[Run | None]:
    """Cut a run before each of the sorted `edges`; an empty part is None. No cut may pass through a link."""
    if not edges:
        return [run if run.entry_count else None]
    groups: list[list[Run | Link]] = [[] for _ in range(len(edges) + 1)]
    places = run.first_child.take(edges).tolist() if run.children else []
    stop = 0
    for piece in run.children:
        start, stop = stop, stop + piece.entry_count
        first, last = bisect_right(places, start), bisect_left(places, stop)
        if first >= last:
            groups[first].append(piece)
            continue
        assert isinstance(piece, Run)
        for index, part in enumerate(split(piece, [place - start for place in places[first:last]]), first):
            groups[index] += [part] if part else []
    spans = itertools.pairwise([0, *edges, run.entry_count])
    return [
        Run(run.level, run.values[a:b], run.masks[a:b], run.solid[a:b], group) if a < b else None
        for (a, b), group in zip(spans, groups, strict=True)
    ]


def solid_cubes(level: int, values: Array) -> Run:
    """Return entries that are filled throughout, each with its value."""
    if level == 0:
        return Run(0, values)
    return Run(level, values, np.full(len(values), FULL_MASK), np.ones(len(values), bool))


def take(run: Run, rows: Array | slice) -> Run:
    """Return some entries. They keep the children of all."""
    values = run.values[rows] if isinstance(rows, slice) else run.values.take(rows, axis=0)
    if not run.level:
        return Run(0, values)
    return Run(run.level, values, run.masks[rows], run.solid[rows], run.children)


def stretches(array: Array, starts: Array, sizes: Array) -> Array:
    """Return the rows of such ranges."""
    if sizes.sum() <= _LONG_STRETCH * len(sizes):
        return array.take(ranges(starts, sizes), axis=0)
    stops = (starts + sizes).tolist()
    return np.concatenate([array[start:stop] for start, stop in zip(starts.tolist(), stops, strict=True)])


def select(run: Run, keep: Array) -> Run:
    """Return the entries where `keep` is true. Those that go must have no children."""
    values = run.values.compress(keep, axis=0)
    if run.level == 0:
        return Run(0, values)
    return Run(run.level, values, run.masks[keep], run.solid[keep], run.children)


def summarize(children: Run, starts: Array, schema: Schema) -> tuple[Array, Array]:
    """Return the value of each group of siblings' parent, and whether that parent is solid."""
    count = children.entry_count
    if not count:
        return children.values, np.empty(0, bool)
    breaks = np.zeros(count, bool)
    for column in children.values.view(f"u{math.gcd(schema.value_bytes, 8)}").T:
        breaks[1:] |= column[1:] != column[:-1]
    breaks[starts] = False
    if children.level:
        breaks |= ~children.solid | (children.masks != FULL_MASK)
    solid = ~np.logical_or.reduceat(breaks, starts)
    if solid.all():
        return children.values.take(starts, axis=0), solid
    values = schema.merge(children.values, starts)
    # A mean of equal floats may round, and here the value stands for the voxels themselves.
    values[solid] = children.values[starts[solid]]
    return values, solid


def parents(children: Run, keys: Array, schema: Schema) -> tuple[Run, Array]:
    """Return the nodes one level up, and their keys, for entries with the given sorted, distinct keys."""
    parent_keys = keys >> 6
    starts = group_starts(parent_keys)
    masks = group_masks(keys, starts)
    values, solid = summarize(children, starts, schema)
    level = children.level + 1
    if solid.all():
        return Run(level, values, masks, solid), parent_keys[starts]
    if solid.any():
        children = select(children, np.repeat(~solid, group_sizes(starts, len(keys))))
    return Run(level, values, masks, solid, [children]), parent_keys[starts]


def grow(cubes: Mapping[int, tuple[Array, Array]], top_level: int, schema: Schema) -> tuple[Run, Array]:
    """Build the tree up to `top_level`, and return that level's run and keys.

    `cubes` gives, for a level, the sorted keys and the packed values of filled cubes of that size: voxels
    on level 0. A key counts in cubes of its own level. No two cubes may overlap.
    """
    level = min(cubes)
    keys, values = cubes[level]
    run = solid_cubes(level, values)
    while run.level < top_level:
        run, keys = parents(run, keys, schema)
        if run.level in cubes:
            more_keys, more_values = cubes[run.level]
            both, keys = concatenate([run, solid_cubes(run.level, more_values)]), np.append(keys, more_keys)
            order = np.argsort(keys, kind="stable")
            run = Run(run.level, both.values[order], both.masks[order], both.solid[order], both.children)
            keys = keys[order]
    return run, keys


def empty_root(schema: Schema) -> Run:
    """Return the root of a scene with no voxels."""
    return Run(1, np.zeros((1, schema.value_bytes), np.uint8), np.zeros(1, np.uint64), np.ones(1, bool))
