"""Applying a brush to the tree: down through the nodes that it touches, a level at a time, and back up.

Each level takes a fixed number of array operations, whatever the brush's size. Only treelets that hold the
children of touched nodes are opened; all others stay links.
"""

import enum
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from treeletcl.edit.brushes import Brush
from treeletcl.edit.opening import Opener
from treeletcl.sources import Array
from treeletcl.tree import cells
from treeletcl.tree.morton import occupied_cells
from treeletcl.tree.runs import (
    Link,
    Run,
    concatenate,
    piece_places,
    select,
    solid_cubes,
    split,
    stretches,
    summarize,
    take,
)

BATCH_BYTES = 1 << 25
"""The most treelet bytes that one pass opens on a level, and the most cells that it lists, in bytes."""
_VOXEL_BYTES, _NODE_BYTES = 16, 512
_FEW_PIECES = 16
"""So few are opened sooner than they are sorted out."""


class Mode(enum.Enum):
    """What happens to the voxels under a brush."""

    FILL = enum.auto()
    CARVE = enum.auto()
    PAINT = enum.auto()


class TooLarge(Exception):
    """The brush needs `ratio` times the memory that one pass may take. Apply it in parts."""

    def __init__(self, ratio: float) -> None:
        super().__init__(ratio)
        self.ratio = ratio


class _Opened(NamedTuple):
    """The entries of a level that are in memory, and where the children of the touched nodes start in it."""

    run: Run
    rows: Array
    links: list[Link]
    entries_before: Array
    """For each link that stays closed, how many entries of `run` come before it."""
    nodes_before: Array
    """For each such link, how many touched nodes have their children before it."""


@dataclass
class Rewriter:
    """One pass of a brush. `columns` flags the bytes of a value that it writes; None stands for all."""

    opener: Opener
    brush: Brush
    mode: Mode
    columns: Array | None = None
    voxel_change: int = 0

    def rewrite(self, root: Run) -> Run:
        """Return the root after the edit, with links to all that it left alone."""
        root = self._rewrite(root, np.zeros(1, np.int64), self.brush.root())
        self.voxel_change -= self.opener.count_dropped()
        return root

    def _rewrite(self, nodes: Run, first: Array, handles: Array) -> Run:
        """Return touched nodes after the edit. One that doesn't exist, before or after, has an empty mask.

        The nodes' `children` are those of all the level's entries in memory; `first` is where among them each
        node's own start.
        """
        level, masks = nodes.level, nodes.masks
        covered, crossed = self.brush.masks(level, handles)
        if len(masks) == 1 and not covered.item() and not nodes.solid.item():
            path = crossed.item()
            if path.bit_count() == 1 and path & masks.item():
                return self._pass_through(nodes, first.item(), handles, path)
        if self.mode is not Mode.FILL:
            covered, crossed = covered & masks, crossed & masks
        stored = masks * ~nodes.solid
        # A covered subtree is visited too: to paint it, or to count what goes, until whole links can go.
        deeper = crossed | covered & stored if level > 1 else crossed
        written = covered & ~deeper
        if self.mode is Mode.FILL:
            self.voxel_change += cells.count(written & ~masks) << 6 * (level - 1)
            after = masks | covered | crossed
        elif self.mode is Mode.CARVE:
            self.voxel_change -= cells.count(written) << 6 * (level - 1)
            after = masks & ~covered
        else:
            after = masks
        settled, values = self._settle(nodes, covered, crossed)
        result = Run(level, values, after.copy(), settled, nodes.children)
        remade = after * ~settled
        if len(active := (remade | stored).nonzero()[0]):
            # The voxels of a settled leaf go without being looked at.
            listed = remade | (stored if level > 1 else stored * ~settled)
            sets = np.array([listed, stored, deeper, written, remade, masks]).take(active, axis=1)
            pieces = self._rewrite_children(nodes, active, first.take(active), handles, sets, result)
            return Run(level, values, result.masks, settled, pieces)
        return result

    def _pass_through(self, node: Run, first: int, handle: Array, path: int) -> Run:
        """Rewrite a lone node where the brush lies within one stored child, the cell of the mask `path`.

        Most levels above a small brush are like this, and Python's integers take a fifth of the time.
        """
        level, pieces = node.level, list(node.children)
        places, place = piece_places(pieces), first + (node.masks.item() & path - 1).bit_count()
        index = bisect_right(places, place) - 1
        run, row = self.opener.run(pieces[index], level - 1), place - places[index]
        at = slice(row, row + 1)
        child = self._rewrite(
            take(run, at),
            run.first_child[at],
            self.brush.children(level, handle, np.array([path.bit_length() - 1])),
        )
        same_value = child.values.tobytes() == run.values[at].tobytes()
        run = Run(level - 1, run.values.copy(), run.masks.copy(), run.solid.copy(), child.children)
        run.values[at], run.masks[at], run.solid[at] = child.values, child.masks, child.solid
        masks = node.masks
        if not child.masks.item():
            run, masks = select(run, np.arange(run.entry_count) != row), masks ^ np.uint64(path)
        pieces[index : index + 1] = [run] if run.entry_count else []
        if not masks.item() or (same_value and not child.solid.item()):
            return Run(level, node.values, masks, masks == 0, pieces)

        # Siblings in other treelets are only read, unless the node turns solid and they all go.
        places, count = piece_places(pieces), masks.item().bit_count()
        span = slice(bisect_right(places, first) - 1, bisect_left(places, first + count))
        run = concatenate(self.opener.store.runs(pieces[span], level - 1))
        at = slice(first - places[span.start], first - places[span.start] + count)
        values, solid = summarize(take(run, at), np.zeros(1, np.int64), self.opener.store.header.schema)
        if solid.item():
            run, rows = concatenate(self.opener.runs(pieces[span], level - 1)), np.arange(run.entry_count)
            run = select(run, (rows < at.start) | (rows >= at.stop))
            pieces[span] = [run] if run.entry_count else []
        return Run(level, values, masks, solid, pieces)

    def _settle(self, nodes: Run, covered: Array, crossed: Array) -> tuple[Array, Array]:
        """Find the nodes that end up solid or empty, from their masks alone. Most of a shape's nodes do."""
        values = nodes.values.copy()
        if len(self.brush.values) > 1:
            return np.zeros(len(values), bool), values
        replaced = nodes.masks & ~covered == 0
        if self.mode is Mode.CARVE:
            return (crossed == 0) & (replaced | nodes.solid), values
        if self.mode is Mode.FILL:
            matches = nodes.solid & (values == self.brush.values).all(axis=1)
            settled = (crossed == 0) & (replaced | matches)
        else:
            settled = replaced if nodes.level == 1 and self.columns is None else replaced & nodes.solid
        self._write(values, settled.nonzero()[0], self.brush.values)
        return settled, values

    def _write(self, values: Array, rows: Array, new: Array) -> None:
        if self.columns is not None:
            new = np.where(self.columns, new, values.take(rows, axis=0))
        _put_rows(values, rows, new)

    def _rewrite_children(
        self, nodes: Run, active: Array, first: Array, handles: Array, sets: Array, result: Run
    ) -> list[Run | Link]:
        """Remake the children of the `active` nodes, put those nodes in `result`, and return the pieces."""
        level = nodes.level
        listed_counts, old_counts = np.bitwise_count(sets[:2]).astype(np.int64)
        schema = self.opener.store.header.schema
        # A node takes several times a voxel's work, and stands for more of it below.
        _check_size(
            int(listed_counts.sum()) * (schema.value_bytes + (_NODE_BYTES if level > 1 else _VOXEL_BYTES))
        )
        old = self._open(nodes.children, level - 1, first, first + old_counts, result.solid.take(active))

        node, cell = occupied_cells(masks := sets[0])
        stored, deeper, written, alive, present = cells.holds(sets[1:], node, cell)
        # A child that isn't stored starts as a cube of its parent's value, at the row where it would go in.
        rows = old.rows.take(node) + cells.ranks(sets[1].take(node), cell)
        inherited = solid_cubes(level - 1, nodes.values.take(active, axis=0))
        sources = np.where(stored, rows, node + old.run.entry_count)
        children = take(concatenate([old.run, inherited]), sources)

        if self.mode is not Mode.CARVE and len(at := written.nonzero()[0]):
            new = self.brush.values
            if len(new) > 1:
                parents = handles.take(active.take(node.take(at)), axis=0)
                new = new.take(self.brush.children(level, parents, cell.take(at)), axis=0)
            self._write(children.values, at, new)
        below = old.run.children
        if len(at := deeper.nonzero()[0]):
            touched = take(children, at)
            np.multiply(touched.masks, present.take(at), out=touched.masks)
            parents = handles.take(active.take(node.take(at)), axis=0)
            changed = self._rewrite(
                touched,
                old.run.first_child.take(rows.take(at)),
                self.brush.children(level, parents, cell.take(at)),
            )
            _put_rows(children.values, at, changed.values)
            children.masks[at], children.solid[at], below = changed.masks, changed.solid, changed.children
            alive &= children.masks != 0

        if not alive.all():
            np.subtract.at(masks, node, cells.BITS.take(cell) * ~alive)
            children = take(children, alive.nonzero()[0])
        counts = np.bitwise_count(masks).astype(np.int64)
        starts = counts.cumsum() - counts
        kept = counts.nonzero()[0]
        values, solid = summarize(children, starts.take(kept), schema)
        result.masks[active] = np.where(result.solid.take(active), result.masks.take(active), masks)
        result.solid[active] = True
        result.solid[at := active.take(kept)] = solid
        _put_rows(result.values, at, values)
        counts[kept] *= ~solid
        return _splice(old, old_counts, children, starts, counts, below)

    def _open(
        self, pieces: Sequence[Run | Link], level: int, first: Array, stop: Array, settled: Array
    ) -> _Opened:
        """Open the links that hold any of the entries from each `first` up to its `stop`.

        The entries of the nodes that are `settled` all go.
        """
        places = np.array(piece_places(pieces))
        before = stop.searchsorted(places[:-1], "right")
        wanted = (first.searchsorted(places[1:]) > before).tolist()
        closed = [i for i, piece in enumerate(pieces) if not wanted[i] and isinstance(piece, Link)]
        links = [piece for piece in map(pieces.__getitem__, closed) if isinstance(piece, Link)]
        _check_size((len(pieces) - len(links)) * self.opener.store.header.treelet_bytes)
        skipped = np.array(piece_places(links))
        starts = places.take(closed)
        rows = first - skipped.take(starts.searchsorted(first))
        opened = [piece for i, piece in enumerate(pieces) if wanted[i] or isinstance(piece, Run)]
        if len(opened) > _FEW_PIECES and settled.any():
            opened = self._drop(opened, level, rows, (stop - first) * settled)
        runs = self.opener.runs(opened, level) or [
            solid_cubes(level, self.opener.store.header.schema.pack({}, 0))
        ]
        return _Opened(concatenate(runs), rows, links, starts - skipped[:-1], before.take(closed))

    def _drop(self, pieces: list[Run | Link], level: int, rows: Array, counts: Array) -> list[Run | Link]:
        """Spare opening the links whose entries all go. `counts` entries go from each of `rows` on."""
        places = np.array(piece_places(pieces))
        last = (rows.searchsorted(places, "right") - 1).clip(0)
        gone = (counts.cumsum() - counts).take(last) + (places - rows.take(last)).clip(0, counts.take(last))
        all_go = (np.diff(gone) == np.diff(places)).tolist()
        result: list[Run | Link] = []
        pairs = zip(pieces, all_go, strict=True)
        for goes, group in itertools.groupby(pairs, lambda pair: pair[1] and isinstance(pair[0], Link)):
            some = [piece for piece, _ in group]
            result += [self.opener.drop(cast(list[Link], some), level)] if goes else some
        return result


def _check_size(byte_count: int) -> None:
    if byte_count > BATCH_BYTES:
        raise TooLarge(byte_count / BATCH_BYTES)


def _put_rows(values: Array, rows: Array, new: Array) -> None:
    """Do ``values[rows] = new``, moving each row in one piece, which is several times as fast."""
    if width := values.shape[1]:
        values.view(f"V{width}").put(rows, np.ascontiguousarray(new).view(f"V{width}"))


def _splice(
    old: _Opened, old_counts: Array, new: Run, starts: Array, counts: Array, below: Sequence[Run | Link]
) -> list[Run | Link]:
    """Put `counts` entries of `new` in the place of each touched node's children, and the links between."""
    # Stretches of the old run alternate with stretches of the new one.
    sources, lengths = np.zeros((2, 2 * len(counts) + 1), np.int64)
    sources[1::2], sources[2::2] = starts + old.run.entry_count, old.rows + old_counts
    lengths[:-1:2], lengths[-1] = old.rows, old.run.entry_count
    lengths[::2] -= sources[::2]
    lengths[1::2] = counts
    both = concatenate([old.run, new])
    run = Run(both.level, stretches(both.values, sources, lengths), children=below)
    if run.level:
        run.masks, run.solid = (stretches(array, sources, lengths) for array in (both.masks, both.solid))

    stretch = 2 * old.nodes_before
    edges = old.entries_before + (lengths.cumsum() - lengths - sources).take(stretch)
    parts = split(run, edges.tolist())
    return [piece for pair in itertools.zip_longest(parts, old.links) for piece in pair if piece is not None]
