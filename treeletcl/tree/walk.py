"""Listing a scene's voxels on the host, in Morton order and bounded memory."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from treeletcl.arrays.compiled import as_index, compiled, count_bits, plain
from treeletcl.arrays.types import Array, Bools, Bytes, Int64s, UInt64s
from treeletcl.data.filters import Filter
from treeletcl.process.heap import keep_freed_memory
from treeletcl.tree import cells
from treeletcl.tree.header import Index
from treeletcl.tree.layout import FULL_MASK
from treeletcl.tree.levels import batch_starts, read_level, read_root
from treeletcl.tree.morton import CELL_OFFSETS, occupied_cells
from treeletcl.tree.runs import Run, concatenate, link_ranks, solid_cubes, take
from treeletcl.tree.selecting import Selection
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 22
"""About the most bytes of values that one level takes at a time."""
_BATCH_ENTRIES = 1 << 16


class _Entries(NamedTuple):
    """A batch of entries of one level."""

    run: Run
    corners: Int64s
    """The index of each one's lowest voxel."""
    first_child: Int64s
    """The rank of each node's first child, among the entries behind `child_links`."""
    child_links: Array


def walk(
    store: Store, low: Index, high: Index, where: Filter | None = None
) -> Iterator[tuple[Int64s, Bytes]]:
    """Yield the indices and values of the voxels from `low` up to `high`, 2**18 at most at a time."""
    selection = Selection.of(where, store.header, low, high)
    for (run, coords, _, _), _, _ in _descend(store, selection):
        if not run.level:
            kept = selection.passes(run.values) if selection.tests else slice(None)
            yield coords[kept], run.values[kept]


def walk_cubes(
    store: Store, keep_whole: Callable[[Int64s, int], Bools]
) -> Iterator[tuple[int, Int64s, Bytes]]:
    """Yield all voxels as cubes: a level, and the corners and values of some cubes of that level.

    `keep_whole` is given the corners and the level of full solid nodes, and flags those to yield as they are.
    The others are split, down to voxels if need be.
    """
    for (run, corners, _, _), wanted, _ in _descend(store, Selection.of(None, store.header)):
        if not run.level:
            yield 0, corners, run.values
        elif len(rows := (run.solid & (run.masks == FULL_MASK)).nonzero()[0]):
            rows = rows[keep_whole(corners[rows], run.level)]
            wanted[rows] = 0
            if len(rows):
                yield run.level, corners[rows], run.values[rows]


def count_voxels(
    store: Store, low: Index, high: Index, limit: int | None = None, where: Filter | None = None
) -> int:
    """Count the voxels from `low` up to `high`, stopping past `limit`. A solid node costs as one voxel."""
    selection, total = Selection.of(where, store.header, low, high), 0
    for (run, coords, _, _), wanted, covered in _descend(store, selection):
        if not run.level:
            total += int(selection.passes(run.values).sum())
        elif run.level == 1:
            # With tests, only a solid leaf's voxels can be counted without reading them.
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


def _descend(store: Store, selection: Selection) -> Iterator[tuple[_Entries, UInt64s, UInt64s]]:
    """Yield batches of entries, depth first, with two masks for each node: `wanted` and `covered`.

    The wanted cells may hold selected voxels, and are visited next, unless the caller clears them first. The
    covered ones lie wholly in the selection's shapes. Voxels' values are left for the caller to test.
    """
    keep_freed_memory()
    header, is_whole = store.header, selection.is_whole_region
    max_entries = min(_BATCH_ENTRIES, _BATCH_BYTES // max(header.schema.value_bytes, 1))

    def visit(entries: _Entries) -> Iterator[tuple[_Entries, UInt64s, UInt64s]]:
        run, corners, first_child, links = entries
        wanted, covered = run.masks.copy(), run.masks
        if run.level and not is_whole:
            covered, touched = selection.masks(corners, run.level)
            wanted &= touched
        if run.level and selection.tests:
            wanted[run.solid] *= selection.passes(run.values[run.solid])
        yield entries, wanted, covered
        if not run.level:
            return
        # Split the nodes so that both their wanted children and the treelets of those fit a batch.
        totals = np.bitwise_count(wanted).cumsum(dtype=np.int64)
        cuts = {
            *totals.searchsorted(np.arange(0, totals[-1], max_entries), "right").tolist(),
            *first_child.searchsorted(link_ranks(links).take(batch_starts(store, links))).tolist(),
        }
        for part in itertools.starmap(slice, itertools.pairwise(sorted({*cuts, len(totals)}))):
            if wanted[part].any():
                nodes = _Entries(take(run, part), corners[part], first_child[part], links)
                yield from visit(_children(store, nodes, wanted[part]))

    if (selection.low >= selection.high).any():
        return
    root = read_root(store)
    yield from visit(_Entries(root, np.array([header.corner]), np.zeros(1, np.int64), root.below.links))


def _children(store: Store, nodes: _Entries, wanted: UInt64s) -> _Entries:
    """Return the entries of the wanted cells. Those of a solid node are full cubes of its own value."""
    run, _, first_child, links = nodes
    # Read the links that overlap some node's children: more nodes start before such a link's end than end
    # by its start.
    stored, stops = run.masks * ~run.solid, links["entry_count"].cumsum()
    ends, starts = first_child + np.bitwise_count(stored), stops - links["entry_count"]
    is_needed = first_child.searchsorted(stops) > ends.searchsorted(starts, "right")
    read = read_level(store, links.compress(is_needed), run.level - 1).run
    # The row of a node's first child is its rank, less the entries of the skipped links before it.
    skipped = np.zeros(len(first_child) + 1, np.int64)
    np.add.at(skipped, first_child.searchsorted(stops), links["entry_count"] * ~is_needed)
    first_rows = first_child - skipped[:-1].cumsum()

    source, source_rows = read, first_rows
    if len(solid := run.solid.nonzero()[0]):
        # Append one cube for each solid node, which all its cells share, since none of them is stored.
        cubes = solid_cubes(read.level, run.values.take(solid, axis=0))
        source, source_rows = concatenate([take(read, slice(None)), cubes]), first_rows.copy()
        source_rows[solid] = np.arange(read.entry_count, source.entry_count)
    counts = np.bitwise_count(wanted)
    rows = np.empty(int(counts.sum()), np.int64)
    corners = np.empty((len(rows), 3), np.int64)
    masks = wanted.view(np.int64), stored.view(np.int64)
    _list_cells(*masks, plain(nodes.corners), 2 * read.level, source_rows, corners, rows)
    if source.level:
        first_child = read.first_children().take(rows + (first_rows - source_rows).repeat(counts))
    is_range = not len(solid) and rows[-1] - rows[0] == len(rows) - 1 and rows[-1] < source.entry_count
    children = take(source, slice(rows[0], rows[-1] + 1) if is_range else rows)
    return _Entries(children, corners, first_child, read.below.links)


@compiled
def _list_cells(
    wanted: Int64s,
    stored: Int64s,
    node_corners: Int64s,
    shift: int,
    first_rows: Int64s,
    corners: Int64s,
    rows: Int64s,
) -> None:
    """Give each wanted cell its corner, and its row: its node's first plus the stored cells before it."""
    count = 0
    for node in range(len(wanted)):
        left, x, y, z = wanted[node], node_corners[node, 0], node_corners[node, 1], node_corners[node, 2]
        while left:
            before = ~left & left - 1
            cell, at = count_bits(before), as_index(count)
            corners[at, 0] = x + ((cell & 3) << shift)
            corners[at, 1] = y + ((cell >> 2 & 3) << shift)
            corners[at, 2] = z + (cell >> 4 << shift)
            rows[at] = first_rows[node] + count_bits(stored[node] & before)
            left, count = left & left - 1, count + 1
