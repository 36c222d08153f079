"""Cutting space into batches that fit in memory.

Neighbouring cells of a node share a batch, and a cell with too many records is split in the same way. With at
most 100 records a batch:

    records in each cell     30  50   40  0   250         10
                             [batch]  [batch] split node  [batch]

The cuts follow from these counts and from nothing else, so a scene's file is the same whatever the memory,
the chunks and the workers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from treeletcl.arrays.types import Int64s
from treeletcl.builder.grid import Grid
from treeletcl.builder.interior import Interior
from treeletcl.builder.shards import Shard
from treeletcl.tree import keys as keying
from treeletcl.tree.morton import CELL_OFFSETS


@dataclass(eq=False)
class BuildBatch:
    """Neighbouring cells of one node, each of `level`, from the one at `corner` on.

    It has more records than the limit only if it is a single voxel.
    """

    level: int
    corner: Int64s
    record_count: int


@dataclass(eq=False)
class SplitNode:
    """A node with too many records for one batch, or the root. It is the cell `cell` of its parent.

    `parts` hold its records, in order. `inside` lists its cells that have none and lie inside a mesh.
    """

    level: int
    corner: Int64s
    cell: int
    parts: list["SplitNode | BuildBatch"] = field(default_factory=list)
    inside: list[int] = field(default_factory=list)

    def batches(self) -> Iterator[BuildBatch]:
        """Yield every batch below, in Morton order."""
        for part in self.parts:
            yield from part.batches() if isinstance(part, SplitNode) else [part]


def partition(shards: Sequence[Shard], grid: Grid, max_records: int, interior: Interior | None) -> SplitNode:
    """Return the root, cut into batches. Each shard is searched once a level, for all its nodes."""
    root = SplitNode(grid.depth, np.zeros(3, np.int64), 0)
    nodes, totals = [root], [sum(len(shard.keys) for shard in shards)]
    while nodes:
        cell_offsets = CELL_OFFSETS * 4 ** (nodes[0].level - 1)
        corners = np.array([node.corner for node in nodes])[:, None] + cell_offsets
        first_keys = keying.encode(corners.reshape(-1, 3), grid.depth)
        before = sum(
            (shard.count_before(first_keys) for shard in shards), np.zeros(len(first_keys), np.int64)
        )
        before = before.reshape(-1, 64)
        counts = np.diff(before, append=before[:, :1] + np.array(totals)[:, None])
        rows = zip(nodes, corners, counts, strict=True)
        too_large = [child for row in rows for child in _divide(*row, max_records, interior)]
        nodes, totals = [node for node, _ in too_large], [count for _, count in too_large]
    return root


def _divide(
    node: SplitNode, corners: Int64s, counts: Int64s, max_records: int, interior: Interior | None
) -> Iterator[tuple[SplitNode, int]]:
    """Give a node its parts, and yield those that must be split in turn, with their record counts."""
    inside = interior.inside_cells(node.corner, node.level - 1) if interior else False
    batch = None
    for cell in (counts | inside).nonzero()[0].tolist():
        count = counts.item(cell)
        if not count:
            node.inside.append(cell)
            batch = None
        elif count > max_records and node.level > 1:
            child, batch = SplitNode(node.level - 1, corners[cell], cell), None
            node.parts.append(child)
            yield child, count
        elif batch and batch.record_count + count <= max_records:
            batch.record_count += count
        else:
            batch = BuildBatch(node.level - 1, corners[cell], count)
            node.parts.append(batch)
