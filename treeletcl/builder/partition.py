"""Cutting space into batches that fit in memory.

The cuts follow from how many records lie in each cube, and from nothing else, so a scene's file is the
same whatever the memory, the chunks and the workers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.builder.grid import Grid
from treeletcl.builder.interior import Interior
from treeletcl.builder.shards import Shard
from treeletcl.tree import keys as keying
from treeletcl.tree.morton import CELL_OFFSETS


@dataclass(eq=False)
class CellGroup:
    """Cells of one node, each of `level`, from the one at `corner` on. Only a lone voxel passes the limit."""

    level: int
    corner: Array
    record_count: int


@dataclass(eq=False)
class Cube:
    """A node with too many records for one batch, or the root. It is the cell `cell` of its parent.

    `parts` hold its records, in order. `filled` lists its cells that have none and lie inside a mesh.
    """

    level: int
    corner: Array
    cell: int
    parts: list["Cube | CellGroup"] = field(default_factory=list)
    filled: list[int] = field(default_factory=list)

    def batches(self) -> Iterator[CellGroup]:
        """Yield every batch below, in Morton order."""
        for part in self.parts:
            yield from part.batches() if isinstance(part, Cube) else [part]


def partition(shards: Sequence[Shard], grid: Grid, limit: int, interior: Interior | None) -> Cube:
    """Return the root, cut into batches of at most `limit` records."""
    root = Cube(grid.depth, np.zeros(3, np.int64), 0)
    cubes, totals = [root], [sum(len(shard.keys) for shard in shards)]
    while cubes:
        corners = np.array([cube.corner for cube in cubes])[:, None] + CELL_OFFSETS * 4 ** (
            cubes[0].level - 1
        )
        edges = keying.encode(corners.reshape(-1, 3), grid.depth)
        ranks = sum((shard.ranks(edges) for shard in shards), np.zeros(len(edges), np.int64)).reshape(-1, 64)
        counts = np.diff(ranks, append=ranks[:, :1] + np.array(totals)[:, None])
        rows = zip(cubes, corners, counts, strict=True)
        crowded = [child for row in rows for child in _divide(*row, limit, interior)]
        cubes, totals = [cube for cube, _ in crowded], [count for _, count in crowded]
    return root


def _divide(
    cube: Cube, corners: Array, counts: Array, limit: int, interior: Interior | None
) -> Iterator[tuple[Cube, int]]:
    """Give a cube its parts, and yield those that must be divided in turn, with their record counts."""
    filled = interior.inside_cells(cube.corner, cube.level - 1) if interior else False
    batch = None
    for cell in (counts | filled).nonzero()[0].tolist():
        count = counts.item(cell)
        if not count:
            cube.filled.append(cell)
            batch = None
        elif count > limit and cube.level > 1:
            child, batch = Cube(cube.level - 1, corners[cell], cell), None
            cube.parts.append(child)
            yield child, count
        elif batch and batch.record_count + count <= limit:
            batch.record_count += count
        else:
            batch = CellGroup(cube.level - 1, corners[cell], count)
            cube.parts.append(batch)
