"""Growing batches into subtrees, and joining those into one tree in a file.

A worker merges a batch's records into voxels, adds the levels above them up to the batch's own, and packs the
result as if it began at page 0. The `Assembler` takes the batches in Morton order. It appends their treelets,
which can move since links are distances, and builds the split nodes above them from their top entries.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from treeletcl.arrays.types import Bytes, Int64s
from treeletcl.builder.interior import Interior
from treeletcl.builder.merging import merge_records
from treeletcl.builder.partition import BuildBatch, SplitNode
from treeletcl.builder.scratch import Scratch, Stored, discard
from treeletcl.builder.shards import Slice, load_as_shards, slices_between
from treeletcl.tree import keys as keying
from treeletcl.tree.layout import FULL_MASK, QUAD_BYTES, Link
from treeletcl.tree.packing import Packed, pack
from treeletcl.tree.runs import Run, concatenate, parents, solid_cubes, take
from treeletcl.tree.schema import Schema

_MIN_TREELETS = 48
"""Packing a run on its own wastes about a treelet, so a smaller run is packed with its neighbours."""


@dataclass(frozen=True)
class BatchOptions:
    """What every batch needs. Workers in other processes return their treelets through `scratch`."""

    schema: Schema
    treelet_bytes: int
    max_records: int
    interior: Interior | None
    scratch: Scratch | None


@dataclass(frozen=True, eq=False)
class Subtrees:
    """Some children of a split node, with all below them."""

    run: Run
    """Once it is packed, only its top level remains here."""
    cells: Int64s
    """Where its entries lie in the split node."""
    voxel_count: int
    entry_counts: Sequence[int] = ()
    """Of a batch, on each level from the voxels up."""
    linked: Run | None = None
    """If it is packed: the run that takes its place, with links into `treelets`, whose first is page 0."""
    treelets: Stored | None = None
    used_bytes: int = 0


def group_batches(batches: Sequence[BuildBatch], record_count: int) -> list[list[BuildBatch]]:
    """Group neighbours, up to `record_count` records at a time. How they are grouped changes no result."""
    groups: list[list[BuildBatch]] = []
    room = 0
    for batch in batches:
        if batch.record_count > room:
            groups.append([])
            room = record_count
        groups[-1].append(batch)
        room -= batch.record_count
    return groups


def grow_batches(
    options: BatchOptions, depth: int, job: tuple[Sequence[BuildBatch], Sequence[Slice]]
) -> list[Subtrees]:
    """Grow a group of batches. Their records are read together, since each has few in any one shard."""
    batches, slices = job
    if len(batches) == 1:
        return [_grow_batch(options, batches[0], slices)]
    each = slices_between(load_as_shards(slices), keying.encode(np.array([b.corner for b in batches]), depth))
    return [_grow_batch(options, *pair) for pair in zip(batches, each, strict=True)]


def _grow_batch(options: BatchOptions, batch: BuildBatch, slices: Sequence[Slice]) -> Subtrees:
    """Merge a batch's records, grow them up to its level, and pack them unless they are too few."""
    keys, values = merge_records(slices, options.schema, options.max_records)
    # A solid cube from a scene comes as one record, its lowest voxel. That voxel's ancestors come out as
    # solid nodes with one cell, so giving them full masks, up to the cube's level, restores the cube.
    lowest = [(s.level, keys.searchsorted(s.keys[start:stop])) for s, start, stop in slices if s.level]
    keys, upper_keys = keying.narrow(keys)
    cubes = [(level, keys[rows]) for level, rows in lowest]
    run, counts = Run(0, values), [len(keys)]
    while run.level < batch.level:
        grow = options.interior.filled_parents if options.interior else parents
        run, keys = grow(run, keys, options.schema)
        counts.append(len(keys))
        cubes = [(level, own >> 6) for level, own in cubes if level >= run.level]
        for _, own in cubes:
            run.masks[keys.searchsorted(own)] = FULL_MASK
        if upper_keys is not None and run.level == keying.LOWER_DEPTH:
            keys, cubes = upper_keys[keys], [(level, upper_keys[own]) for level, own in cubes]
    if _unpacked_bytes(run) < _MIN_TREELETS * options.treelet_bytes:
        return Subtrees(run, keys & 63, run.voxel_count(), counts)
    packed, linked = _pack_subtrees(run, options, 0)
    treelets = options.scratch.keep(packed.treelets) if options.scratch else packed.treelets
    top = take(run, slice(None))
    return Subtrees(top, keys & 63, run.voxel_count(), counts, linked, treelets, packed.used_bytes)


def _pack_subtrees(run: Run, options: BatchOptions, first_page: int) -> tuple[Packed, Run]:
    """Pack a run, and return the treelets and the run that takes its place.

    If the run's own nodes and their links would fit one treelet, only their children are packed, and the
    nodes stay in memory to be packed with their siblings. Otherwise the split node above, which many rays
    enter, would have a link for each batch, and rays would step through those one by one.
    """
    size, width = options.treelet_bytes, options.schema.value_bytes
    room = size - 2 * QUAD_BYTES - run.entry_count * (QUAD_BYTES + width)  # For links.
    if run.level > 1 and run.children and not len(run.children.links) and room >= size // 4:
        packed = pack(run.children, options.schema, size, first_page)
        if len(packed.links) * QUAD_BYTES <= room:
            return packed, replace(run, children=Run.linked(run.level - 1, width, packed.links))
    packed = pack(run, options.schema, size, first_page)
    return packed, Run.linked(run.level, width, packed.links)


def _unpacked_bytes(run: Run) -> int:
    """The bytes of a run before it is packed."""
    return sum(level.values.size + QUAD_BYTES * len(level.masks) for level in run.levels())


class Assembler:
    """Appends treelets to a file, children before parents, and counts what it has written."""

    def __init__(self, file: BinaryIO, options: BatchOptions) -> None:
        self._file = file
        self._options = options
        self.page_count = self.used_bytes = self.voxel_count = 0

    def write_root(self, root: Run) -> Link:
        """Pack the root, after all that it links to."""
        packed = pack(root, self._options.schema, self._options.treelet_bytes, self.page_count)
        self._append(packed.treelets, packed.used_bytes)
        return packed.root

    def join(self, node: SplitNode, grown: Iterator[Subtrees]) -> Run:
        """Return a split node as a run of one entry. `grown` gives the subtrees of its batches, in order."""
        tops: list[Run] = []  # The node's children, without theirs, from which it gets its mask and value.
        cells: list[int] = []
        children: list[Run] = []  # The same, with their children or as links.
        unpacked: list[Run] = []  # Those that follow `children`, and are too few to pack so far.
        for part in self._parts(node, grown):
            tops.append(take(part.run, slice(None)))
            cells += part.cells.tolist()
            self.voxel_count += part.voxel_count
            if part.linked and part.treelets is not None:
                for level in part.linked.levels():
                    level.links["page"] += self.page_count
                children += [*unpacked, part.linked]
                unpacked = []
                self._append(part.treelets[:], part.used_bytes)
                discard(part.treelets)
                continue
            unpacked.append(part.run)
            if sum(map(_unpacked_bytes, unpacked)) >= _MIN_TREELETS * self._options.treelet_bytes:
                packed, linked = _pack_subtrees(concatenate(unpacked), self._options, self.page_count)
                self._append(packed.treelets, packed.used_bytes)
                children.append(linked)
                unpacked = []
        parent, _ = parents(concatenate(tops), np.array(cells), self._options.schema)
        if node.level == 1:  # Voxels are counted in their leaves.
            self.voxel_count += len(cells)
        if parent.solid[0]:
            return parent
        # A node's value is its look from afar, so it leaves out the cells inside a mesh.
        outside = np.concatenate([top.values for top in tops])[~np.isin(cells, node.inside)]
        values = self._options.schema.merge(outside, np.zeros(1, np.int64))
        return replace(parent, values=values, children=concatenate(children + unpacked))

    def _parts(self, node: SplitNode, grown: Iterator[Subtrees]) -> Iterator[Subtrees]:
        """Yield a node's children in order. Inside cells take a neighbour's value, in their body's colour."""
        inside = np.array(node.inside, np.int64)
        for part in node.parts:
            if isinstance(part, BuildBatch):
                found = next(grown)
            else:
                found = Subtrees(self.join(part, grown), np.array([part.cell]), 0)
            before, inside = np.split(inside, [inside.searchsorted(found.cells[0])])
            yield from self._inside_cubes(node, before, found.run.values[:1])
            yield found
        yield from self._inside_cubes(node, inside, found.run.values[-1:])

    def _inside_cubes(self, node: SplitNode, cells: Int64s, value: Bytes) -> Iterator[Subtrees]:
        if len(cells) and (interior := self._options.interior):
            values = interior.cell_values(node.corner, cells, node.level - 1, value, self._options.schema)
            run = solid_cubes(node.level - 1, values)
            yield Subtrees(run, cells, run.voxel_count())

    def _append(self, treelets: Bytes, used_bytes: int) -> None:
        self._file.write(treelets.data)
        self.page_count += len(treelets)
        self.used_bytes += used_bytes
