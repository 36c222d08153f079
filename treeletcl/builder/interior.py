"""The inside of closed meshes.

A cell that no triangle touches is wholly inside or wholly outside, whatever its size, so one look-up
decides it and a filled mesh costs its surface. Look-ups count where the line through a column of voxel
centres crosses the surface.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.builder.grid import Grid
from treeletcl.builder.scratch import OnDisk, Scratch, Stored, mapped
from treeletcl.builder.shards import Shard, load, slices_between
from treeletcl.groups import group_sizes, group_starts
from treeletcl.sources import Array
from treeletcl.tree import keys as keying
from treeletcl.tree import morton
from treeletcl.tree.cells import BITS
from treeletcl.tree.morton import group_masks
from treeletcl.tree.runs import Run, concatenate, solid_cubes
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
    """`borders` holds the sorted column keys at which columns enter and leave the inside, in turn."""

    borders: Stored

    def inside_cells(self, corner: Array, level: int) -> Array:
        """Whether each cell of the node at `corner` is inside, if nothing touches it. Cells have `level`."""
        return self._contains(column_keys(corner[None]) + (_CELL_KEYS << 2 * level), level)

    def fill_siblings(self, run: Run, keys: Array, schema: Schema) -> tuple[Run, Array]:
        """Add the inside cells of the entries' parents. They take their parent's value, and so keep it."""
        starts = group_starts(keys >> 6)
        parent_keys = keys[starts] >> 6
        corners = column_keys(morton.decode(parent_keys)) << 2 * run.level + 2
        # No border lies between empty cells, so the lowest of each stack of them stands for all.
        empty = ~group_masks(keys, starts)
        lowest, filled = empty & ~(empty << 16), np.zeros(len(empty), np.uint64)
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
        values = schema.merge(run.values, starts).take(parent, axis=0)
        both = concatenate([run, solid_cubes(run.level, values)])
        keys = np.append(keys, parent_keys.take(parent) << 6 | cell)
        order = keys.argsort(kind="stable")
        nodes = (both.masks[order], both.solid[order]) if run.level else (both.masks, both.solid)
        return Run(run.level, both.values.take(order, axis=0), *nodes, both.children), keys[order]

    def _contains(self, corners: Array, level: int) -> Array:
        borders = mapped(self.borders)
        inside = borders.searchsorted(corners, "right")
        if level:
            # With the far corner too, nothing sticks out of a mesh that is open at its sides.
            inside &= borders.searchsorted(corners + column_keys(np.full((1, 3), 4**level - 1)), "right")
        return (inside & 1).astype(bool)


def find_interior(crossings: Sequence[Shard], grid: Grid, limit: int, scratch: Scratch) -> Interior | None:
    """Find the inside from the surface's crossings: column keys, with 1 for upward faces and 0 for others.

    Where all faces agree on which side is out, bodies that overlap are joined. Otherwise each crossing
    changes sides.
    """
    if not crossings:
        return None
    path = scratch.new_path()
    for is_oriented in (True, False):
        with path.open("wb") as file:
            for keys, upward in _columns(crossings, limit):
                borders = _borders(keys, upward, is_oriented, grid)
                if borders is None:
                    break
                file.write(borders.data)
            else:
                count = file.tell() // 8
                break
    return Interior(OnDisk(str(path), np.dtype(np.int64), (count,))) if count else None


def _columns(crossings: Sequence[Shard], limit: int) -> Iterator[tuple[Array, Array]]:
    """Yield all crossings in order, in whole columns, about `limit` at a time."""
    step = max(1, limit // len(crossings))
    samples = np.sort(np.concatenate([mapped(shard.keys)[::step].copy() for shard in crossings]))
    edges = np.unique(samples[:: limit // step] >> _AXIS_BITS) << _AXIS_BITS
    for slices in slices_between(crossings, edges):
        keys, upward = keying.sort(*load(slices))
        yield keys, upward[:, 0]


def _borders(keys: Array, upward: Array, is_oriented: bool, grid: Grid) -> Array | None:
    starts = group_starts(keys >> _AXIS_BITS)
    if (leaks := group_sizes(starts, len(keys)) & 1).any():
        column = keys[starts[leaks.argmax()]] >> _AXIS_BITS
        x, y = (np.divmod(column, 1 << _AXIS_BITS) + grid.corner[:2] + 0.5) * grid.voxel_size + grid.origin[
            :2
        ]
        raise ValueError(
            f"solid needs closed meshes, but the line along z at x = {x:.7g}, y = {y:.7g} enters the surface "
            "and never leaves; close the holes, or build without solid"
        )
    if not is_oriented:
        return keys
    windings = np.cumsum(upward.astype(np.int8) * 2 - 1)
    if windings[starts - 1].any():
        return None
    return keys.compress(np.diff(windings != 0, prepend=False))
