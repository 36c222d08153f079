"""Listing a scene's voxels on the host, in Morton order and bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.sources import Array
from treeletcl.tree.header import Index
from treeletcl.tree.morton import CELL_OFFSETS, occupied_cells
from treeletcl.tree.runs import Link, Run, concatenate, solid_cubes
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 25
"""The most treelet bytes that one level holds open at a time."""
_BATCH_NODES = 1 << 12


@dataclass(frozen=True)
class _Entries:
    """Entries of one level: their lowest voxels, and their places among `pieces`.

    Inside solid nodes no entries are stored. There the place is -1 and `inherited` has the value.
    """

    level: int
    coords: Array
    places: Array
    inherited: Array | None
    pieces: Sequence[Run | Link]


def walk(store: Store, low: Index, high: Index) -> Iterator[tuple[Array, Array]]:
    """Yield the indices and packed values of the voxels from `low` up to `high`, 2**18 at most at a time."""
    header = store.header
    root = _Entries(header.depth, np.array([header.corner]), np.zeros(1, np.int64), None, [header.root])
    bounds = (
        None if all(np.less_equal(low, header.low) & np.greater_equal(high, header.high)) else (low, high)
    )

    def visit(entries: _Entries, batch: slice) -> Iterator[tuple[Array, Array]]:
        run, rows = _fetch(store, entries, batch)
        if not entries.level:
            yield entries.coords[batch], run.values.take(rows, axis=0)
            return
        children = _children(run, rows, entries.coords[batch], bounds)
        for part in _batches(children, header.treelet_bytes):
            yield from visit(children, part)

    return visit(root, slice(None))


def _batches(entries: _Entries, treelet_bytes: int) -> Iterator[slice]:
    count = len(entries.places)
    cuts = [np.arange(0, count, _BATCH_NODES if entries.level else 64 * _BATCH_NODES), np.array([count])]
    step = _BATCH_BYTES // treelet_bytes
    if len(entries.pieces) > step:
        cuts.append(np.maximum.accumulate(entries.places).searchsorted(_places(entries.pieces)[step::step]))
    edges = np.unique(np.concatenate(cuts)).tolist()
    return map(slice, edges, edges[1:])


def _places(pieces: Sequence[Run | Link]) -> Array:
    return np.cumsum([0, *(piece.entry_count for piece in pieces)])


def _fetch(store: Store, entries: _Entries, batch: slice) -> tuple[Run, Array]:
    """Read the treelets that hold a batch; return them as one run, and each entry's row in it."""
    places = entries.places[batch]
    stored = places if entries.inherited is None else places[places >= 0]
    edges = _places(entries.pieces)
    wanted = np.diff(stored.searchsorted(edges))
    needed = wanted.nonzero()[0]
    runs = store.runs([entries.pieces[index] for index in needed.tolist()], entries.level)
    skipped = np.cumsum(np.diff(edges) * (wanted == 0))
    rows = stored - np.repeat(skipped, wanted)
    if entries.inherited is None:
        return concatenate(runs), rows
    filled = places < 0
    all_rows = filled.cumsum() + (sum(run.entry_count for run in runs) - 1)
    all_rows[~filled] = rows
    return concatenate([*runs, solid_cubes(entries.level, entries.inherited[batch][filled])]), all_rows


def _children(run: Run, rows: Array, coords: Array, bounds: tuple[Index, Index] | None) -> _Entries:
    masks, solid, size = run.masks[rows], run.solid[rows], 4 ** (run.level - 1)
    parent, cell = occupied_cells(masks)
    counts = np.bitwise_count(masks).astype(np.int64)
    places = np.arange(len(cell)) + (run.first_child[rows] - (counts.cumsum() - counts)).take(parent)
    coords = coords.take(parent, axis=0)
    coords += (CELL_OFFSETS * size).take(cell, axis=0)
    if bounds:
        inside = ((coords + size > bounds[0]) & (coords < bounds[1])).all(axis=1)
        coords, places, parent = coords[inside], places[inside], parent[inside]
    inherited = None
    if solid.any():
        places[solid.take(parent)] = -1
        inherited = run.values[rows].take(parent, axis=0)
    return _Entries(run.level - 1, coords, places, inherited, run.children)
