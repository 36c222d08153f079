"""The inside of closed meshes.

A cell that no triangle touches is wholly inside or wholly outside, whatever its size, so one look-up
decides it and a filled mesh costs its surface. Look-ups count where the line through a column of voxel
centres crosses the surface.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from treeletcl.arrays.groups import group_sizes, group_starts
from treeletcl.arrays.types import Array
from treeletcl.builder.bodies import Bodies
from treeletcl.builder.grid import Grid
from treeletcl.builder.scratch import OnDisk, Scratch, Stored, mapped
from treeletcl.builder.shards import Shard, load, slices_between
from treeletcl.tree import keys as keying
from treeletcl.tree import morton
from treeletcl.tree.cells import BITS
from treeletcl.tree.runs import Run, concatenate, parents, solid_cubes
from treeletcl.tree.schema import Schema

MAX_SOLID_EXTENT = 4**morton.KEY_DEPTH
_AXIS_BITS = 2 * morton.KEY_DEPTH + 1
_NODES_AT_ONCE = 1 << 12


def column_keys(coords: Array) -> Array:
    """Return keys that order voxels by x, then y, then z."""
    x, y, z = coords.T.astype(np.int64)
    keys: Array = (x << _AXIS_BITS | y) << _AXIS_BITS | z
    return keys


_CELL_KEYS = column_keys(morton.CELL_OFFSETS)


@dataclass(frozen=True, eq=False)
class Interior:
    """`borders` holds the sorted column keys at which columns enter and leave the inside, in turn.

    The inside of a body has one of `colors`. `owners` says which, from each of the sorted column keys in
    `changes` on. Where all bodies have one colour, it is the only one, and those two are None.
    """

    borders: Stored
    colors: Array
    changes: Stored | None
    owners: Stored | None

    def inside_cells(self, corner: Array, level: int) -> Array:
        """Whether each cell of the node at `corner` is inside, if nothing touches it. Cells have `level`."""
        return self._contains(column_keys(corner[None]) + (_CELL_KEYS << 2 * level), level)

    def cell_values(self, corner: Array, cells: Array, level: int, value: Array, schema: Schema) -> Array:
        """Return `value` for inside cells of the node at `corner`, each with the colour of its body."""
        positions = column_keys(corner[None]) + (_CELL_KEYS[cells] << 2 * level)
        return self._colored(value.repeat(len(cells), axis=0), positions, schema)

    def filled_parents(self, run: Run, keys: Array, schema: Schema) -> tuple[Run, Array]:
        """Return the entries' parents with their inside cells added, which have no say in their values."""
        parent_keys, masks, starts = keying.siblings(keys)
        corners = column_keys(keying.decode(parent_keys)) << 2 * run.level + 2
        # No border lies between empty cells, so the lowest of each stack of them stands for all.
        empty = ~masks
        lowest, filled = empty & ~(empty << np.uint64(16)), np.zeros(len(empty), np.uint64)
        for start in range(0, len(empty), _NODES_AT_ONCE):
            parent, cell = morton.occupied_cells(lowest[start : start + _NODES_AT_ONCE])
            parent += start
            inside = self._contains(
                corners.take(parent) + (_CELL_KEYS << 2 * run.level).take(cell), run.level
            )
            np.add.at(filled, parent, BITS.take(cell) * inside)
        for _ in range(3):
            filled |= filled << 16 & empty
        parent, cell = morton.occupied_cells(filled)
        outside = schema.merge(run.values, starts)
        positions = corners.take(parent) + (_CELL_KEYS << 2 * run.level).take(cell)
        values = self._colored(outside.take(parent, axis=0), positions, schema)
        both = concatenate([run, solid_cubes(run.level, values)])
        keys = np.append(keys, parent_keys.take(parent) << 6 | cell)
        order = keys.argsort(kind="stable")
        nodes = (both.masks[order], both.solid[order]) if run.level else (both.masks, both.solid)
        full = Run(run.level, both.values.take(order, axis=0), *nodes, both.children)
        above, keys = parents(full, keys[order], schema)
        return replace(above, values=np.where(above.solid[:, None], above.values, outside)), keys

    def _colored(self, values: Array, positions: Array, schema: Schema) -> Array:
        for color in (attribute for attribute in schema.attributes if attribute.name == "color"):
            colors = self.colors
            if self.changes is not None and self.owners is not None:
                colors = colors[
                    mapped(self.owners)[mapped(self.changes).searchsorted(positions, "right") - 1]
                ]
            color.components(values)[:] = colors
        return values

    def _contains(self, corners: Array, level: int) -> Array:
        borders = mapped(self.borders)
        inside = borders.searchsorted(corners, "right")
        if level:
            # With the far corner too, nothing sticks out of a mesh that is open at its sides.
            inside &= borders.searchsorted(corners + column_keys(np.full((1, 3), 4**level - 1)), "right")
        return (inside & 1).astype(bool)


def find_interior(
    crossings: Sequence[Shard], bodies: Bodies | None, grid: Grid, limit: int, scratch: Scratch
) -> Interior | None:
    """Find the inside from the surface's crossings: column keys, each with ``body << 1 | faces_up``.

    A position is inside if more solid bodies than cavities hold it.
    """
    if bodies is None:
        return None
    paths, count, change_count = [scratch.new_path() for _ in range(3)], 0, 0
    colors = bodies.colors
    has_colors = bool((colors != colors[0]).any())
    if crossings:
        weights = np.where(_find_cavities(crossings, bodies, grid, limit), -1, 1)
        with paths[0].open("wb") as file, paths[1].open("wb") as changes, paths[2].open("wb") as owners:
            for keys, tags in _columns(crossings, limit):
                keys, body, steps = _passages(keys, tags, grid)
                is_inside = np.cumsum(steps * weights[body]) > 0
                file.write(keys.compress(np.diff(is_inside, prepend=False)).data)
                if has_colors:
                    changes.write(keys.data)
                    owners.write(_owners(body, steps).data)
            count, change_count = file.tell() // 8, changes.tell() // 8
    _check_holes(bodies, grid)
    if not count:
        return None
    borders, *by_body = (
        OnDisk(str(path), np.dtype(np.int64), (length,))
        for path, length in zip(paths, (count, change_count, change_count), strict=True)
    )
    return Interior(borders, colors, *by_body) if has_colors else Interior(borders, colors[:1], None, None)


def _owners(body: Array, steps: Array) -> Array:
    """Return the body that a column is in after each passage: the only one, or else the last entered."""
    entered = body[np.maximum.accumulate(np.where(steps > 0, np.arange(len(steps)), 0))]
    return np.where(steps.cumsum() == 1, np.cumsum(steps * body.astype(np.int64)), entered)


def _columns(crossings: Sequence[Shard], limit: int) -> Iterator[tuple[Array, Array]]:
    """Yield all crossings in order, in whole columns, about `limit` at a time."""
    step = max(1, limit // len(crossings))
    samples = np.sort(np.concatenate([mapped(shard.keys)[::step].copy() for shard in crossings]))
    edges = np.unique(samples[:: limit // step] >> _AXIS_BITS) << _AXIS_BITS
    for slices in slices_between(crossings, edges):
        keys, tags = keying.sort(*load(slices))
        yield keys, tags.view("<u4")[:, 0]


def _passages(keys: Array, tags: Array, grid: Grid) -> tuple[Array, Array, Array]:
    """Return in order where columns enter (1) or leave (-1) a body: the keys, the bodies and those steps."""
    body, order = keying.sort((tags >> 1).astype(np.int64), np.arange(len(keys)))
    columns = keys[order] >> _AXIS_BITS
    starts = np.flatnonzero(np.diff(columns, prepend=-1) | np.diff(body, prepend=-1))
    sizes = group_sizes(starts, len(keys))
    if (sizes & 1).any():
        column = np.divmod(columns[starts[(sizes & 1).argmax()]], 1 << _AXIS_BITS)
        x, y = (column + grid.corner[:2] + 0.5) * grid.voxel_size + grid.origin[:2]
        raise ValueError(
            f"solid needs closed meshes, but the line along z at x = {x:.7g}, y = {y:.7g} enters the surface "
            "and never leaves; close the holes, or build without solid"
        )
    turns = (tags[order] & 1).astype(np.int64) * 2 - 1
    # Faces that share no edge may be wound inconsistently. Where a column's turns don't cancel, use parity.
    if (is_mixed := np.add.reduceat(turns, starts) != 0).any():
        turns = np.where(is_mixed.repeat(sizes), 1 - 2 * (np.arange(len(keys)) & 1), turns)
    steps = np.empty(len(keys), np.int8)
    steps[order] = np.diff((turns.cumsum() != 0).view(np.int8), prepend=np.int8(0))
    return keys[steps != 0], tags[steps != 0] >> 1, steps[steps != 0]


def _find_cavities(crossings: Sequence[Shard], bodies: Bodies, grid: Grid, limit: int) -> Array:
    """Return which bodies are cavities: wholly within larger bodies that face the other way.

    An island in a cavity is within as many bodies that face its own way, and so is solid. So is a mirrored
    part, which faces inwards, if any of it sticks out. Where faces are jumbled, nested bodies alternate.
    """
    faces_in = bodies.volumes < 0
    if len(faces_in) == 1 or not (bodies.is_jumbled.any() or faces_in.any() != faces_in.all()):
        return np.zeros(len(faces_in), bool)
    ranks = np.unique(abs(bodies.volumes).astype(np.float32), return_inverse=True)[1] + 1
    weights = np.array([faces_in, ~faces_in, bodies.is_jumbled, ranks])
    inward, outward, jumbled, rank_sums = _least_sums(crossings, weights, grid, limit) - weights
    alike, opposite = np.where(faces_in, (inward, outward), (outward, inward))
    is_hollow = np.where(bodies.is_jumbled | (jumbled > 0), (alike + opposite) % 2 == 1, opposite > alike)
    is_cavity: Array = is_hollow & (rank_sums > ranks)  # Two bodies that coincide are not within each other.
    return is_cavity


def _least_sums(crossings: Sequence[Shard], weights: Array, grid: Grid, limit: int) -> Array:
    """Sum each row of `weights` over the bodies around a point. Return the least sum within each body."""
    least = np.full(weights.shape, np.iinfo(np.int32).max, np.int64)
    for keys, tags in _columns(crossings, limit):
        keys, body, steps = _passages(keys, tags, grid)
        # Stretch i of the columns runs from the i-th distinct key to the next.
        starts = group_starts(keys)
        stretch = np.arange(len(starts)).repeat(group_sizes(starts, len(keys)))
        owners, spans = keying.sort(body.astype(np.int64), stretch)
        owners, spans = owners[::2], spans.reshape(-1, 2)
        # reduceat also reduces the gaps between spans. Sorted by start, those gaps cost one pass in all.
        order = np.flatnonzero(spans[:, 0] < spans[:, 1])
        order = order[spans[order, 0].argsort()]
        for row, weight in zip(least, weights, strict=True) if len(order) else ():
            sums = np.add.reduceat(steps * weight[body], starts).cumsum()
            np.minimum.at(row, owners[order], np.minimum.reduceat(sums, spans[order].ravel())[::2])
    return least


def _check_holes(bodies: Bodies, grid: Grid) -> None:
    """Filling along z closes a hole with upright faces, which is right only if the hole is upright."""
    if (leans := bodies.hole_areas[:, 2] > 1).any():
        x, y, z = (bodies.holes[leans.argmax()] + grid.corner) * grid.voxel_size + grid.origin
        raise ValueError(
            f"solid needs closed meshes, but there is a hole with a corner at ({x:.7g}, {y:.7g}, {z:.7g}); "
            "close the holes, or build without solid"
        )
    if len(bodies.holes):
        message = "the meshes have edges with a face on one side only; solid closed those holes flat"
        warnings.warn(message, stacklevel=4)
