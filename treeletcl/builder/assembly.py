"""Growing batches into subtrees, and joining those into one tree in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from treeletcl.builder.interior import Interior
from treeletcl.builder.merging import merge_records
from treeletcl.builder.partition import Batch, Cube
from treeletcl.builder.scratch import Scratch, Stored, discard
from treeletcl.builder.shards import Slice
from treeletcl.sources import Array
from treeletcl.tree import keys as keying
from treeletcl.tree.packing import pack
from treeletcl.tree.runs import Link, Run, concatenate, parents, solid_cubes
from treeletcl.tree.schema import Schema

_LEAST_TREELETS = 48
"""Packing a run on its own wastes about a treelet, so a smaller run waits for its neighbours."""
_NODE_BYTES = 16


@dataclass(frozen=True)
class Recipe:
    """What every batch needs. With a `scratch`, treelets come back through it."""

    schema: Schema
    treelet_bytes: int
    limit: int
    interior: Interior | None
    scratch: Scratch | None


@dataclass(frozen=True, eq=False)
class Subtrees:
    """Sibling entries at `cells`. Once packed, `run` has no children, and `links` count from page 0.

    `entry_counts` tells how many voxels a batch had, and how many nodes on each level above.
    """

    run: Run
    cells: Array
    voxel_count: int
    entry_counts: Sequence[int] = ()
    links: Sequence[Link] = ()
    treelets: Stored | None = None
    used_bytes: int = 0


def grow_batch(recipe: Recipe, job: tuple[Batch, Sequence[Slice]]) -> Subtrees:
    """Merge a batch's records, grow them up to its level, and pack them if they are enough."""
    batch, slices = job
    keys, values = merge_records(slices, recipe.schema, recipe.limit)
    keys, upper_keys = keying.narrow(keys)
    run, counts = Run(0, values), [len(keys)]
    while run.level < batch.level:
        if recipe.interior:
            run, keys = recipe.interior.fill_siblings(run, keys, recipe.schema)
        run, keys = parents(run, keys, recipe.schema)
        counts.append(len(keys))
        if upper_keys is not None and run.level == keying.LOWER_DEPTH:
            keys = upper_keys[keys]
    if _byte_count(run) < _LEAST_TREELETS * recipe.treelet_bytes:
        return Subtrees(run, keys & 63, run.voxel_count(), counts)
    packed = pack(run, recipe.treelet_bytes)
    treelets = recipe.scratch.keep(packed.treelets) if recipe.scratch else packed.treelets
    top = Run(run.level, run.values, run.masks, run.solid)
    return Subtrees(top, keys & 63, run.voxel_count(), counts, packed.links, treelets, packed.used_bytes)


def _byte_count(piece: Run | Link) -> int:
    if isinstance(piece, Link):
        return 0
    return piece.values.size + _NODE_BYTES * len(piece.masks) + sum(map(_byte_count, piece.children))


class Assembler:
    """Appends treelets to a file, children before parents, and counts what it has written."""

    def __init__(self, file: BinaryIO, recipe: Recipe) -> None:
        self._file = file
        self._recipe = recipe
        self.page_count = self.used_bytes = self.voxel_count = 0

    def write(self, run: Run) -> list[Link]:
        """Pack a run behind all that it links to."""
        packed = pack(run, self._recipe.treelet_bytes, self.page_count)
        self._append(packed.treelets, packed.used_bytes)
        return packed.links

    def join(self, cube: Cube, grown: Iterator[Subtrees]) -> Run:
        """Return a cube's node. `grown` gives the subtrees of its batches, in order."""
        tops: list[Run] = []
        cells: list[int] = []
        children: list[Run | Link] = []
        waiting: list[Run] = []
        for part in self._parts(cube, grown):
            tops.append(replace(part.run, children=()))
            cells += part.cells.tolist()
            self.voxel_count += part.voxel_count
            if part.treelets is not None:
                children += [*waiting, *(c._replace(page=c.page + self.page_count) for c in part.links)]
                waiting = []
                self._append(part.treelets[:], part.used_bytes)
                discard(part.treelets)
                continue
            waiting.append(part.run)
            if sum(map(_byte_count, waiting)) >= _LEAST_TREELETS * self._recipe.treelet_bytes:
                children += self.write(concatenate(waiting))
                waiting = []
        node, _ = parents(concatenate(tops), np.array(cells), self._recipe.schema)
        if cube.level == 1:
            self.voxel_count += len(cells)
        if node.solid[0]:
            return node
        # What lies inside a mesh has no say in how it looks from afar.
        outside = np.concatenate([top.values for top in tops])[~np.isin(cells, cube.filled)]
        values = self._recipe.schema.merge(outside, np.zeros(1, np.int64))
        return replace(node, values=values, children=children + waiting)

    def _parts(self, cube: Cube, grown: Iterator[Subtrees]) -> Iterator[Subtrees]:
        """Yield a cube's entries in order. A cell inside a mesh takes a neighbouring entry's value."""
        filled = np.array(cube.filled, np.int64)
        for part in cube.parts:
            if isinstance(part, Batch):
                found = next(grown)
            else:
                found = Subtrees(self.join(part, grown), np.array([part.cell]), 0)
            before, filled = np.split(filled, [filled.searchsorted(found.cells[0])])
            yield from _filling(before, found.run.level, found.run.values[:1])
            yield found
        yield from _filling(filled, found.run.level, found.run.values[-1:])

    def _append(self, treelets: Array, used_bytes: int) -> None:
        self._file.write(treelets.data)
        self.page_count += len(treelets)
        self.used_bytes += used_bytes


def _filling(cells: Array, level: int, value: Array) -> Iterator[Subtrees]:
    if len(cells):
        run = solid_cubes(level, value.repeat(len(cells), axis=0))
        yield Subtrees(run, cells, run.voxel_count())
