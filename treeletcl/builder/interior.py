"""The inside of closed meshes.

A cell that no triangle touches is wholly inside or wholly outside, whatever its size. So one look-up decides
it, and a filled mesh costs its surface.

Look-ups go by *columns*: the lines along z through the voxels' centres. The voxelizer lists a column's
*crossings* of the surface, each at the first voxel above it. Those give the *transitions*, where the column
enters (+) or leaves (-) a body. A voxel is inside if more solid bodies than cavities hold it. This column
runs through a solid A, a cavity B within it, and a solid C that overlaps it:

    z                       0  1  2  3  4  5  6  7  8  9 10 11 12
    transitions               +A    +B       -B    +C -A       -C
    solids less cavities    0  1  1  0  0  0  1  1  2  1  1  1  0
    borders                    1     3        6                12

Only the *borders* are kept, as keys sorted by x, y and z. Every column has an even number, so a voxel is
inside if an odd number of all the borders are at or before its key: one binary search.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from treeletcl.arrays.groups import group_sizes, group_starts
from treeletcl.arrays.types import Array, Bools, Bytes, Int64s, UInt32s
from treeletcl.builder.bodies import Bodies
from treeletcl.builder.grid import Grid
from treeletcl.builder.scratch import OnDisk, Scratch, Stored, mapped
from treeletcl.builder.shards import Shard, load, slices_between
from treeletcl.tree import keys as keying
from treeletcl.tree import morton
from treeletcl.tree.cells import BITS
from treeletcl.tree.runs import Run, concatenate, parents, solid_cubes, take
from treeletcl.tree.schema import Schema

MAX_SOLID_EXTENT = 4**morton.KEY_DEPTH
_AXIS_BITS = 2 * morton.KEY_DEPTH + 1
_NODES_AT_ONCE = 1 << 12


def column_keys(coords: Array) -> Int64s:
    """Return keys that order voxels by x, then y, then z."""
    x, y, z = coords.T.astype(np.int64)
    keys: Int64s = (x << _AXIS_BITS | y) << _AXIS_BITS | z
    return keys


_CELL_KEYS = column_keys(morton.CELL_OFFSETS)


@dataclass(frozen=True, eq=False)
class Interior:
    """`borders` holds the sorted column keys at which columns enter and leave the inside, in turn.

    From the column key `owner_keys[i]` on, the inside has the colour `colors[owners[i]]`. If all bodies have
    one colour, `colors` has only that, and the other two are None.
    """

    borders: Stored
    colors: Bytes
    owner_keys: Stored | None
    owners: Stored | None

    def inside_cells(self, corner: Int64s, level: int) -> Bools:
        """Whether each cell of the node at `corner` is inside, if nothing touches it. Cells have `level`."""
        return self._contains(column_keys(corner[None]) + (_CELL_KEYS << 2 * level), level)

    def cell_values(self, corner: Int64s, cells: Int64s, level: int, value: Bytes, schema: Schema) -> Bytes:
        """Return `value` for inside cells of the node at `corner`, each with the colour of its body."""
        voxel_keys = column_keys(corner[None]) + (_CELL_KEYS[cells] << 2 * level)
        return self._colored(value.repeat(len(cells), axis=0), voxel_keys, schema)

    def filled_parents(self, run: Run, keys: Int64s, schema: Schema) -> tuple[Run, Int64s]:
        """Do `runs.parents`, and give each parent a solid child in every empty cell that is inside.

        A parent's value is its look from afar, so it leaves those children out.
        """
        parent_keys, masks, starts = keying.siblings(keys)
        corners = column_keys(keying.decode(parent_keys)) << 2 * run.level + 2
        cell_offsets = _CELL_KEYS << 2 * run.level

        # No border lies between two empty cells, so look up only the lowest of each stack of them along z,
        # and spread the answer upwards. The cell above is 16 bits higher in a mask.
        empty = ~masks
        lowest, inside = empty & ~(empty << np.uint64(16)), np.zeros(len(empty), np.uint64)
        for start in range(0, len(empty), _NODES_AT_ONCE):
            parent, cell = morton.occupied_cells(lowest[start : start + _NODES_AT_ONCE])
            parent += start
            is_inside = self._contains(corners.take(parent) + cell_offsets.take(cell), run.level)
            np.add.at(inside, parent, BITS.take(cell) * is_inside)
        for _ in range(3):
            inside |= inside << 16 & empty

        # The new children take their parent's value, in their body's colour, and are sorted in.
        parent, cell = morton.occupied_cells(inside)
        parent_values = schema.merge(run.values, starts)
        voxel_keys = corners.take(parent) + cell_offsets.take(cell)
        values = self._colored(parent_values.take(parent, axis=0), voxel_keys, schema)
        both = concatenate([run, solid_cubes(run.level, values)])
        keys = np.append(keys, parent_keys.take(parent) << 6 | cell)
        order = keys.argsort(kind="stable")
        children = replace(take(both, order), children=both.children)
        above, keys = parents(children, keys[order], schema)
        return replace(above, values=np.where(above.solid[:, None], above.values, parent_values)), keys

    def _colored(self, values: Bytes, voxel_keys: Int64s, schema: Schema) -> Bytes:
        for color in (attribute for attribute in schema.attributes if attribute.name == "color"):
            colors = self.colors
            if self.owner_keys is not None and self.owners is not None:
                colors = colors[
                    mapped(self.owners)[mapped(self.owner_keys).searchsorted(voxel_keys, "right") - 1]
                ]
            color.components(values)[:] = colors
        return values

    def _contains(self, corners: Int64s, level: int) -> Bools:
        """Whether each untouched cell of `level` is inside, given the column key of its lowest voxel."""
        borders = mapped(self.borders)
        inside = borders.searchsorted(corners, "right")
        if level:
            # Test the opposite corner too. An upright hole has no triangles, so a cell may straddle it.
            inside &= borders.searchsorted(corners + column_keys(np.full((1, 3), 4**level - 1)), "right")
        return (inside & 1).astype(bool)


def find_interior(
    crossings: Sequence[Shard], bodies: Bodies | None, grid: Grid, max_records: int, scratch: Scratch
) -> Interior | None:
    """Find the inside from the surface's crossings: column keys, with the tags ``body << 1 | faces_up``."""
    if bodies is None:
        return None
    paths, count, owner_count = [scratch.new_path() for _ in range(3)], 0, 0
    colors = bodies.colors
    has_colors = bool((colors != colors[0]).any())
    if crossings:
        weights = np.where(_find_cavities(crossings, bodies, grid, max_records), -1, 1)
        with paths[0].open("wb") as file, paths[1].open("wb") as owner_keys, paths[2].open("wb") as owners:
            for keys, tags in _columns(crossings, max_records):
                keys, body, steps = _transitions(keys, tags, grid)
                is_inside = np.cumsum(steps * weights[body]) > 0
                file.write(keys.compress(np.diff(is_inside, prepend=False)).data)
                if has_colors:
                    owner_keys.write(keys.data)
                    owners.write(_owning_bodies(body, steps).data)
            count, owner_count = file.tell() // 8, owner_keys.tell() // 8
    _check_holes(bodies, grid)
    if not count:
        return None
    borders, *by_body = (
        OnDisk(str(path), np.dtype(np.int64), (length,))
        for path, length in zip(paths, (count, owner_count, owner_count), strict=True)
    )
    return Interior(borders, colors, *by_body) if has_colors else Interior(borders, colors[:1], None, None)


def _owning_bodies(body: UInt32s, steps: Array) -> Int64s:
    """Return the body that a column is in after each transition: the only one, or else the last entered."""
    entered = body[np.maximum.accumulate(np.where(steps > 0, np.arange(len(steps)), 0))]
    # In exactly one body, the sum of the bodies entered less those left is that body.
    return np.where(steps.cumsum() == 1, np.cumsum(steps * body.astype(np.int64)), entered)


def _columns(crossings: Sequence[Shard], max_records: int) -> Iterator[tuple[Int64s, UInt32s]]:
    """Yield all crossings in order, in whole columns, about `max_records` at a time."""
    step = max(1, max_records // len(crossings))
    samples = np.sort(np.concatenate([mapped(shard.keys)[::step].copy() for shard in crossings]))
    edges = np.unique(samples[:: max_records // step] >> _AXIS_BITS) << _AXIS_BITS
    for slices in slices_between(crossings, edges):
        keys, tags = keying.sort(*load(slices))
        yield keys, tags.view("<u4")[:, 0]


def _transitions(keys: Int64s, tags: UInt32s, grid: Grid) -> tuple[Int64s, UInt32s, Array]:
    """Return where columns enter or leave a body, in order: the keys, the bodies, and 1 or -1.

    A column is in a body while its winding number isn't zero: the body's crossings so far that face up, less
    those that face down. So a body that intersects itself is filled throughout.
    """
    body, order = keying.sort((tags >> 1).astype(np.int64), np.arange(len(keys)))
    columns = keys[order] >> _AXIS_BITS
    # Where each body's crossings of each column start.
    starts = np.flatnonzero(np.diff(columns, prepend=-1) | np.diff(body, prepend=-1))
    sizes = group_sizes(starts, len(keys))
    if (sizes & 1).any():
        column = np.divmod(columns[starts[(sizes & 1).argmax()]], 1 << _AXIS_BITS)
        x, y = (column + grid.corner[:2] + 0.5) * grid.voxel_size + grid.origin[:2]
        raise ValueError(
            f"solid needs closed meshes, but the line along z at x = {x:.7g}, y = {y:.7g} enters the surface "
            "and never leaves; close the holes, or build without solid"
        )
    directions = (tags[order] & 1).astype(np.int64) * 2 - 1
    # Faces that share no edge may be wound inconsistently. Where the directions don't cancel, use parity.
    if (is_mixed := np.add.reduceat(directions, starts) != 0).any():
        directions = np.where(is_mixed.repeat(sizes), 1 - 2 * (np.arange(len(keys)) & 1), directions)
    steps = np.empty(len(keys), np.int8)
    steps[order] = np.diff((directions.cumsum() != 0).view(np.int8), prepend=np.int8(0))
    return keys[steps != 0], tags[steps != 0] >> 1, steps[steps != 0]


def _find_cavities(crossings: Sequence[Shard], bodies: Bodies, grid: Grid, max_records: int) -> Bools:
    """Return which bodies are cavities: wholly within larger bodies that face the other way.

    An island in a cavity is within as many bodies that face its own way, and so is solid. So is a mirrored
    part, which faces inwards, if any of it sticks out. Where bodies are unoriented, nested bodies alternate.
    """
    faces_in = bodies.volumes < 0
    if len(faces_in) == 1 or not (bodies.is_unoriented.any() or faces_in.any() != faces_in.all()):
        return np.zeros(len(faces_in), bool)
    # A sum over the bodies that hold a point is, at its minimum within a body, the sum over those that hold
    # all of it. So count those that face in, that face out and that are unoriented, and add up their sizes.
    size_order = np.unique(abs(bodies.volumes).astype(np.float32), return_inverse=True)[1] + 1
    weights = np.array([faces_in, ~faces_in, bodies.is_unoriented, size_order])
    inward, outward, unoriented, size_sums = _min_sums(crossings, weights, grid, max_records) - weights
    alike, opposite = np.where(faces_in, (inward, outward), (outward, inward))
    is_hollow = np.where(
        bodies.is_unoriented | (unoriented > 0), (alike + opposite) % 2 == 1, opposite > alike
    )
    # Two bodies that coincide are not within each other.
    is_cavity: Bools = is_hollow & (size_sums > size_order)
    return is_cavity


def _min_sums(crossings: Sequence[Shard], weights: Int64s, grid: Grid, max_records: int) -> Int64s:
    """Sum each row of `weights` over the bodies that hold a point. Return the minimum within each body."""
    minima = np.full(weights.shape, np.iinfo(np.int32).max, np.int64)
    for keys, tags in _columns(crossings, max_records):
        keys, body, steps = _transitions(keys, tags, grid)
        # Interval i of the columns runs from the i-th distinct key to the next. A body's transitions pair up
        # into spans of intervals.
        starts = group_starts(keys)
        interval = np.arange(len(starts)).repeat(group_sizes(starts, len(keys)))
        owners, spans = keying.sort(body.astype(np.int64), interval)
        owners, spans = owners[::2], spans.reshape(-1, 2)
        # reduceat also reduces the gaps between spans. Sorted by start, those gaps cost one pass in all.
        order = np.flatnonzero(spans[:, 0] < spans[:, 1])
        order = order[spans[order, 0].argsort()]
        for row, weight in zip(minima, weights, strict=True) if len(order) else ():
            sums = np.add.reduceat(steps * weight[body], starts).cumsum()
            np.minimum.at(row, owners[order], np.minimum.reduceat(sums, spans[order].ravel())[::2])
    return minima


def _check_holes(bodies: Bodies, grid: Grid) -> None:
    """Filling along z closes a hole with upright faces, which is right only if the hole is upright."""
    if (is_tilted := bodies.hole_areas[:, 2] > 1).any():
        x, y, z = (bodies.holes[is_tilted.argmax()] + grid.corner) * grid.voxel_size + grid.origin
        raise ValueError(
            f"solid needs closed meshes, but there is a hole with a corner at ({x:.7g}, {y:.7g}, {z:.7g}); "
            "close the holes, or build without solid"
        )
    if len(bodies.holes):
        message = "the meshes have edges with a face on one side only; solid closed those holes flat"
        warnings.warn(message, stacklevel=4)
