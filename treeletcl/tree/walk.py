"""Listing a scene's voxels on the host, in Morton order and bounded memory."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.data.filters import Filter
from treeletcl.process.heap import keep_freed_memory
from treeletcl.tree import cells
from treeletcl.tree.header import Index
from treeletcl.tree.layout import FULL_MASK
from treeletcl.tree.morton import CELL_OFFSETS, occupied_cells
from treeletcl.tree.runs import Run, concatenate, link_ranks, solid_cubes, take
from treeletcl.tree.selecting import Selection
from treeletcl.tree.spans import batch_starts, read_level, read_root
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 22
"""About the most bytes of values that one level takes at a time."""
_BATCH_ENTRIES = 1 << 16


class _Entries(NamedTuple):
    """Entries of one level, their lowest voxels, and the ranks of their first children among `below`."""

    run: Run
    coords: Array
    first: Array
    below: Array


def walk(store: Store, low: Index, high: Index, where: Filter | None = None) -> Iterator[tuple[Array, Array]]:
    """Yield the indices and packed values of the voxels from `low` up to `high`, 2**18 at most at a time."""
    selection = Selection.of(where, store.header, low, high)
    for (run, coords, _, _), _, _ in _descend(store, selection):
        if not run.level:
            kept = selection.passes(run.values) if selection.tests else slice(None)
            yield coords[kept], run.values[kept]


def walk_cubes(store: Store, is_whole: Callable[[Array, int], Array]) -> Iterator[tuple[int, Array, Array]]:
    """Yield a level, and the lowest voxels and values of filled cubes on it, until all voxels are covered.

    `is_whole` is given the lowest voxels and the level of solid cubes, and flags those not to take apart.
    """
    for (run, coords, _, _), wanted, _ in _descend(store, Selection.of(None, store.header)):
        if not run.level:
            yield 0, coords, run.values
        elif len(rows := (run.solid & (run.masks == FULL_MASK)).nonzero()[0]):
            rows = rows[is_whole(coords[rows], run.level)]
            wanted[rows] = 0
            if len(rows):
                yield run.level, coords[rows], run.values[rows]


def count_voxels(
    store: Store, low: Index, high: Index, limit: int | None = None, where: Filter | None = None
) -> int:
    """Count the voxels from `low` up to `high`, stopping past `limit`. A solid node costs as one voxel."""
    selection, total = Selection.of(where, store.header, low, high), 0
    for (run, coords, _, _), wanted, covered in _descend(store, selection):
        if not run.level:
            total += int(selection.passes(run.values).sum())
        elif run.level == 1:
            counted = wanted * run.solid if selection.tests else wanted
            total += cells.count(counted)
            wanted ^= counted
        elif run.solid.any():
            counted = (wanted & covered) * run.solid
            parent, cell = occupied_cells(counted)
            side = 4 ** (run.level - 1)
            corners = coords[parent] + CELL_OFFSETS[cell].astype(np.int64) * side
            sides = np.minimum(corners + side, selection.high) - np.maximum(corners, selection.low)
            total += int(sides.astype(object if run.level > 6 else np.int64).prod(axis=1).sum())
            wanted ^= counted
        if limit is not None and total > limit:
            break
    return total


def _descend(store: Store, selection: Selection) -> Iterator[tuple[_Entries, Array, Array]]:
    """Yield batches of entries, depth first, with their cells that may count and those all in the shapes.

    It skips cells that the caller clears from the former. Voxels are left for the caller to test.
    """
    keep_freed_memory()
    header, is_whole = store.header, selection.is_whole_region
    most_entries = min(_BATCH_ENTRIES, _BATCH_BYTES // max(header.schema.value_bytes, 1))

    def visit(entries: _Entries) -> Iterator[tuple[_Entries, Array, Array]]:
        run, coords, first, below = entries
        wanted, covered = run.masks.copy(), run.masks
        if run.level and not is_whole:
            covered, touched = selection.masks(coords, run.level)
            wanted &= touched
        if run.level and selection.tests:
            wanted[run.solid] *= selection.passes(run.values[run.solid])
        yield entries, wanted, covered
        if not run.level:
            return
        totals = np.bitwise_count(wanted).cumsum(dtype=np.int64)
        cuts = {
            *totals.searchsorted(np.arange(0, totals[-1], most_entries), "right").tolist(),
            *first.searchsorted(link_ranks(below).take(batch_starts(store, below))).tolist(),
        }
        for part in itertools.starmap(slice, itertools.pairwise(sorted({*cuts, len(totals)}))):
            if wanted[part].any():
                nodes = _Entries(take(run, part), coords[part], first[part], below)
                yield from visit(_children(store, nodes, wanted[part]))

    if (selection.low >= selection.high).any():
        return
    root = read_root(store)
    yield from visit(_Entries(root, np.array([header.corner]), np.zeros(1, np.int64), root.below.links))


def _children(store: Store, nodes: _Entries, wanted: Array) -> _Entries:
    """Read the entries of the wanted cells. Those of a solid node are cubes of its own value."""
    run, first, spans = nodes.run, nodes.first, nodes.below
    stored, stops = run.masks * ~run.solid, spans["entry_count"].cumsum()
    starts = stops - spans["entry_count"]
    is_needed = first.searchsorted(stops) > (first + np.bitwise_count(stored)).searchsorted(starts, "right")
    found = read_level(store, spans.compress(is_needed), run.level - 1).run
    # Where each node's children start among those that were read.
    skipped = np.zeros(len(first) + 1, np.int64)
    np.add.at(skipped, first.searchsorted(stops), spans["entry_count"] * ~is_needed)
    bases = first - skipped[:-1].cumsum()

    parent, cell = occupied_cells(wanted)
    coords = nodes.coords.take(parent, axis=0)
    coords += (CELL_OFFSETS << 2 * (run.level - 1)).take(cell, axis=0)
    ranks, source, rows = cells.ranks(stored.take(parent), cell), found, bases
    if len(solid := run.solid.nonzero()[0]):
        source = concatenate(
            [take(source, slice(None)), solid_cubes(source.level, run.values.take(solid, axis=0))]
        )
        rows = bases.copy()
        rows[solid] = np.arange(found.entry_count, source.entry_count)
    if source.level:
        first = found.first_children().take(bases.take(parent) + ranks)
    return _Entries(take(source, rows.take(parent) + ranks), coords, first, found.below.links)
