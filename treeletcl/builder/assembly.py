"""Growing batches into subtrees, and joining those into one tree in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.builder.interior import Interior
from treeletcl.builder.merging import merge_records
from treeletcl.builder.partition import CellGroup, Cube
from treeletcl.builder.scratch import Scratch, Stored, discard
from treeletcl.builder.shards import Slice, gathered, slices_between
from treeletcl.tree import keys as keying
from treeletcl.tree.layout import FULL_MASK, QUAD_BYTES, Link
from treeletcl.tree.packing import Packed, pack
from treeletcl.tree.runs import Run, concatenate, parents, solid_cubes, take
from treeletcl.tree.schema import Schema

_LEAST_TREELETS = 48
"""Packing a run on its own wastes about a treelet, so a smaller run waits for its neighbours."""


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
    """Sibling entries at `cells`. Once packed, `run` has no children, and `linked` counts from page 0.

    `entry_counts` tells how many voxels a batch had, and how many nodes on each level above.
    """

    run: Run
    cells: Array
    voxel_count: int
    entry_counts: Sequence[int] = ()
    linked: Run | None = None
    treelets: Stored | None = None
    used_bytes: int = 0


def group_batches(batches: Sequence[CellGroup], record_count: int) -> list[list[CellGroup]]:
    """Group neighbours, up to `record_count` records at a time. How they are grouped changes no result."""
    groups: list[list[CellGroup]] = []
    room = 0
    for batch in batches:
        if batch.record_count > room:
            groups.append([])
            room = record_count
        groups[-1].append(batch)
        room -= batch.record_count
    return groups


def grow_batches(
    recipe: Recipe, depth: int, job: tuple[Sequence[CellGroup], Sequence[Slice]]
) -> list[Subtrees]:
    """Grow a group of batches. Their records are read together, since each has few in any one shard."""
    batches, slices = job
    if len(batches) == 1:
        return [_grow_batch(recipe, batches[0], slices)]
    each = slices_between(gathered(slices), keying.encode(np.array([b.corner for b in batches]), depth))
    return [_grow_batch(recipe, *pair) for pair in zip(batches, each, strict=True)]


def _grow_batch(recipe: Recipe, batch: CellGroup, slices: Sequence[Slice]) -> Subtrees:
    """Merge a batch's records, grow them up to its level, and pack them if they are enough."""
    keys, values = merge_records(slices, recipe.schema, recipe.limit)
    # A solid cube comes as its lowest voxel alone. That voxel's ancestors are solid nodes with one cell, and
    # up to the cube's level they get all the others too.
    lowest = [(s.level, keys.searchsorted(s.keys[start:stop])) for s, start, stop in slices if s.level]
    keys, upper_keys = keying.narrow(keys)
    cubes = [(level, keys[rows]) for level, rows in lowest]
    run, counts = Run(0, values), [len(keys)]
    while run.level < batch.level:
        grow = recipe.interior.filled_parents if recipe.interior else parents
        run, keys = grow(run, keys, recipe.schema)
        counts.append(len(keys))
        cubes = [(level, own >> 6) for level, own in cubes if level >= run.level]
        for _, own in cubes:
            run.masks[keys.searchsorted(own)] = FULL_MASK
        if upper_keys is not None and run.level == keying.LOWER_DEPTH:
            keys, cubes = upper_keys[keys], [(level, upper_keys[own]) for level, own in cubes]
    if _byte_count(run) < _LEAST_TREELETS * recipe.treelet_bytes:
        return Subtrees(run, keys & 63, run.voxel_count(), counts)
    packed, linked = _pack_below(run, recipe, 0)
    treelets = recipe.scratch.keep(packed.treelets) if recipe.scratch else packed.treelets
    top = take(run, slice(None))
    return Subtrees(top, keys & 63, run.voxel_count(), counts, linked, treelets, packed.used_bytes)


def _pack_below(run: Run, recipe: Recipe, first_page: int) -> tuple[Packed, Run]:
    """Pack what lies below a run, and return what then stands for the run.

    Its own nodes wait to share a treelet with their siblings, where they fit one. Else a ray would go through
    a link for each batch, in nodes that nearly every ray enters.
    """
    size, width = recipe.treelet_bytes, recipe.schema.value_bytes
    room = size - 2 * QUAD_BYTES - run.entry_count * (QUAD_BYTES + width)
    if run.level > 1 and run.children and not len(run.children.links) and room >= size // 4:
        packed = pack(run.children, recipe.schema, size, first_page)
        if len(packed.links) * QUAD_BYTES <= room:
            return packed, replace(run, children=Run.linked(run.level - 1, width, packed.links))
    packed = pack(run, recipe.schema, size, first_page)
    return packed, Run.linked(run.level, width, packed.links)


def _byte_count(run: Run) -> int:
    """The bytes of a run before it is packed."""
    return sum(level.values.size + QUAD_BYTES * len(level.masks) for level in run.levels())


class Assembler:
    """Appends treelets to a file, children before parents, and counts what it has written."""

    def __init__(self, file: BinaryIO, recipe: Recipe) -> None:
        self._file = file
        self._recipe = recipe
        self.page_count = self.used_bytes = self.voxel_count = 0

    def write_root(self, root: Run) -> Link:
        """Pack the root behind all that it links to."""
        packed = pack(root, self._recipe.schema, self._recipe.treelet_bytes, self.page_count)
        self._append(packed.treelets, packed.used_bytes)
        return packed.root

    def join(self, cube: Cube, grown: Iterator[Subtrees]) -> Run:
        """Return a cube's node. `grown` gives the subtrees of its batches, in order."""
        tops: list[Run] = []
        cells: list[int] = []
        children: list[Run] = []
        waiting: list[Run] = []
        for part in self._parts(cube, grown):
            tops.append(take(part.run, slice(None)))
            cells += part.cells.tolist()
            self.voxel_count += part.voxel_count
            if part.linked and part.treelets is not None:
                for level in part.linked.levels():
                    level.links["page"] += self.page_count
                children += [*waiting, part.linked]
                waiting = []
                self._append(part.treelets[:], part.used_bytes)
                discard(part.treelets)
                continue
            waiting.append(part.run)
            if sum(map(_byte_count, waiting)) >= _LEAST_TREELETS * self._recipe.treelet_bytes:
                packed, linked = _pack_below(concatenate(waiting), self._recipe, self.page_count)
                self._append(packed.treelets, packed.used_bytes)
                children.append(linked)
                waiting = []
        node, _ = parents(concatenate(tops), np.array(cells), self._recipe.schema)
        if cube.level == 1:
            self.voxel_count += len(cells)
        if node.solid[0]:
            return node
        # What lies inside a mesh has no say in how it looks from afar.
        outside = np.concatenate([top.values for top in tops])[~np.isin(cells, cube.filled)]
        values = self._recipe.schema.merge(outside, np.zeros(1, np.int64))
        return replace(node, values=values, children=concatenate(children + waiting))

    def _parts(self, cube: Cube, grown: Iterator[Subtrees]) -> Iterator[Subtrees]:
        """Yield a cube's entries in order. A cell inside a mesh takes a neighbour's value, recoloured."""
        filled = np.array(cube.filled, np.int64)
        for part in cube.parts:
            if isinstance(part, CellGroup):
                found = next(grown)
            else:
                found = Subtrees(self.join(part, grown), np.array([part.cell]), 0)
            before, filled = np.split(filled, [filled.searchsorted(found.cells[0])])
            yield from self._filling(cube, before, found.run.values[:1])
            yield found
        yield from self._filling(cube, filled, found.run.values[-1:])

    def _filling(self, cube: Cube, cells: Array, value: Array) -> Iterator[Subtrees]:
        if len(cells) and (interior := self._recipe.interior):
            values = interior.cell_values(cube.corner, cells, cube.level - 1, value, self._recipe.schema)
            run = solid_cubes(cube.level - 1, values)
            yield Subtrees(run, cells, run.voxel_count())

    def _append(self, treelets: Array, used_bytes: int) -> None:
        self._file.write(treelets.data)
        self.page_count += len(treelets)
        self.used_bytes += used_bytes
