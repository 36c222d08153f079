"""Applying a brush to the tree: down through the nodes that it touches, a level at a time, and back up.

All the touched nodes of a level go through each step together, so a level takes a fixed number of calls
whatever the brush's size. Only the treelets that hold their children are opened; all others stay links.
This is one row of one node's cells, from the edit that docs/packing.md follows in full:

    before        a    b    c    .      a, b and c are stored children, and the last cell is empty
    brush         .    /    #    #      a fill, which crosses (/) or covers (#) a cell

    1. plan            V    V    W      from the masks alone: the cells to visit (V), and to write (W)
    2. open       a    b    c           read the treelets that hold the children
    3. gather     a    b    c    d      copy the children out, with new ones for cells that had none
    4. edit       a    b'   c'   d'     write d; b and c are the touched nodes of the level below
    5. prune                            drop the children that are now empty, as after a carve
    6. summarize                        merge the children's values; if the node is now solid, drop them all
    7. splice     a    b'   c'   d'     put these in the place of a, b and c, among the rest of the level

A covered subtree such as c has to be visited too: to paint it, or to count the voxels and treelets that
leave the scene. That ends at links whose entries all leave, which step 2 only counts (`Opener.drop`).
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from treeletcl.arrays.compiled import as_index, compiled, copy_row, count_bits, helper
from treeletcl.arrays.types import Array, Bools, Bytes, Int64s
from treeletcl.edit.brushes import Brush
from treeletcl.edit.opening import DROP, KEEP, Opener, choose_fates
from treeletcl.process.turns import give_way
from treeletcl.tree.runs import FlatRun, Replacements, Run, blank, splice, summarize, take

MAX_LEVEL_BYTES = 1 << 25
"""About the most memory that a rewrite may take on one level."""
_GATHERED_BYTES, _VISITED_BYTES = 32, 256
"""What a gathered child takes besides its value, and what visiting it adds."""

_PLAN_FIELDS = (
    "occupied",  # Before the edit.
    "stored",  # With a child entry before the edit: all those occupied, unless the node is solid.
    "gathered",  # With a child that is copied out.
    "written",  # Gathered, and given the brush's value throughout.
    "visited",  # Gathered, and edited on the level below.
    "kept",  # Gathered, and with a child entry after the edit, unless that turns out empty.
)
_PLAN = np.dtype([(name, np.int64) for name in _PLAN_FIELDS])
"""Masks of a touched node's cells."""

_ONLY_ROW_0: Int64s = np.empty(0, np.int64)
_ALL_BYTES: Bools = np.empty(0, bool)


class Mode(enum.Enum):
    """What happens to the voxels under a brush."""

    FILL = enum.auto()
    CARVE = enum.auto()
    PAINT = enum.auto()


_FILL, _CARVE = Mode.FILL.value, Mode.CARVE.value


class TooLarge(Exception):
    """The brush needs `ratio` times MAX_LEVEL_BYTES. Apply it in parts."""

    def __init__(self, ratio: float) -> None:
        super().__init__(ratio)
        self.ratio = ratio


class _Chosen(NamedTuple):
    """Some of the gathered children: those to write, or those to visit."""

    rows: Int64s
    """Among the gathered children."""
    parents: Int64s
    """Indices among the touched nodes."""
    cells: Int64s
    old_rows: Int64s
    """In the level as it was opened. A new child has the row of the first old one after it."""

    @classmethod
    def blank(cls, count: int) -> Self:
        rows = np.empty((4, count), np.int64)
        return cls(rows[0], rows[1], rows[2], rows[3])


@dataclass
class Rewriter:
    """Applies a brush once. `byte_flags` marks the bytes of a value that it writes."""

    opener: Opener
    brush: Brush
    mode: Mode
    byte_flags: Bools
    voxel_change: int = 0
    """After `rewrite`, the voxels that the scene has gained."""

    def rewrite(self, root: Run) -> Run:
        """Return the root after the edit, with links to all that it left alone."""
        zero = np.zeros(1, np.int64)
        root.children = self._rewrite_level(root, zero, self.brush.root(), root.below, zero)
        self.voxel_change -= self.opener.removed.voxel_count
        return root

    def _rewrite_level(
        self, nodes: Run, touched: Int64s, handles: Int64s, below: Run, first_child: Int64s
    ) -> Run:
        """Edit the `touched` rows of `nodes` in place, and return the whole level `below` after the edit.

        For each touched node, `handles` has the brush's name for it, and `first_child` the rank of its first
        child in `below`. A node that is new, or that the edit empties, has a mask of 0.
        """
        give_way()
        brush, schema, level, count = self.brush, self.opener.store.header.schema, nodes.level, len(touched)
        flat_nodes, value_bytes = nodes.flat(), schema.value_bytes
        plans, is_childless = np.empty(count, _PLAN), np.empty(count, bool)
        rows = np.empty((4, count), np.int64)
        replacements = Replacements(rows[0], rows[1], rows[2], rows[3])  # Of each node's children.

        # 1. Plan.
        covered, crossed = (masks.view(np.int64) for masks in brush.masks(level, handles))
        cell_change, gathered_count, written_count, visited_count = _plan(
            flat_nodes,
            touched,
            level,
            covered,
            crossed,
            self.mode.value,
            brush.values,
            self.byte_flags,
            plans,
            replacements.old_counts,
            is_childless,
        )
        self.voxel_change += cell_change * 64 ** (level - 1)
        _check_size(gathered_count * (value_bytes + _GATHERED_BYTES) + visited_count * _VISITED_BYTES)

        # 2. Open.
        old, before_links = self._open(below, first_child, is_childless, replacements)

        # 3. Gather.
        children = blank(level - 1, gathered_count, value_bytes)
        flat_children = children.flat()
        written, visited = _Chosen.blank(written_count), _Chosen.blank(visited_count)
        old_starts = replacements.old_starts
        _gather(
            flat_nodes, touched, plans, old.flat(), old_starts, value_bytes, flat_children, written, visited
        )

        # 4. Edit.
        if written_count:
            sources = _ONLY_ROW_0
            if len(brush.values) > 1:
                sources = brush.value_rows(level, handles, written.parents, written.cells)
            _assign(children.values, written.rows, brush.values, sources, self.byte_flags)
        if visited_count:
            child_handles = brush.children(level, handles.take(visited.parents, axis=0), visited.cells)
            ranks = old.first_children().take(visited.old_rows)
            old.children = self._rewrite_level(children, visited.rows, child_handles, old.below, ranks)

        # 5. Prune.
        give_way()
        kept_count = _prune(
            flat_nodes, touched, plans, is_childless, flat_children, value_bytes, replacements
        )

        # 6. Summarize.
        if kept_count:
            parents = replacements.new_counts.nonzero()[0]
            starts, parent_rows = replacements.new_starts.take(parents), touched.take(parents)
            values, solid = summarize(take(children, slice(kept_count)), starts, schema)
            _assign(nodes.values, parent_rows, values, np.arange(len(parents)), _ALL_BYTES)
            nodes.solid[parent_rows] = solid
            replacements.new_counts[parents[solid]] = 0

        # 7. Splice.
        return splice(old, children, replacements, before_links)

    def _open(
        self, below: Run, first_child: Int64s, is_childless: Bools, replacements: Replacements
    ) -> tuple[Run, Int64s]:
        """Return `below` with the touched nodes' children in memory, and fill in their `old_starts`.

        Also return, for each link that remains, how many of the touched nodes have their children before it.
        """
        fates, before_links = np.empty((2, len(below.links)), np.int64)
        old_starts, old_counts, _, _ = replacements
        needed_count, entry_count, dropped_count = choose_fates(
            below.links, first_child, old_counts, is_childless, fates, before_links, old_starts
        )
        if needed_count > 2:  # Even a single voxel, which can't be applied in parts, may need two.
            # Fail before reading, if the next level would. On a surface a node has about 16 children.
            value_bytes = below.values.shape[1]
            _check_size(entry_count * (16 * value_bytes + 24 if below.level else value_bytes))
        before_links = before_links.compress(fates == KEEP)
        if dropped_count:
            below, fates = self.opener.drop(below, fates == DROP), fates.compress(fates != DROP)
        return self.opener.open(below, fates != KEEP), before_links


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_LEVEL_BYTES:
        raise TooLarge(byte_count / MAX_LEVEL_BYTES)


@compiled
def _plan(
    nodes: FlatRun,
    touched: Int64s,
    level: int,
    covered_cells: Int64s,
    crossed_cells: Int64s,
    mode: int,
    brush_values: Bytes,
    byte_flags: Bools,
    plans: Array,
    stored_counts: Int64s,
    is_childless: Bools,
) -> tuple[int, int, int, int]:
    """Give the touched nodes their new masks, and fill in the last three arrays.

    A node `is_childless` if the masks alone show that it ends up solid or empty. It gets its new value here.

    Return the cells filled less those emptied, and the numbers of children to gather, to write and to visit.
    Visited cells count on the level below.
    """
    values, masks, solid = nodes
    value_bytes, cell_change, gathered_count, written_count, visited_count = len(byte_flags), 0, 0, 0, 0
    writes_all_bytes = True
    for byte in range(value_bytes):
        writes_all_bytes &= byte_flags[byte]
    for index in range(len(touched)):
        row = touched[index]
        occupied, covered, crossed = masks[row], covered_cells[index], crossed_cells[index]
        if mode != _FILL:
            covered, crossed = covered & occupied, crossed & occupied
        stored = 0 if solid[row] else occupied
        visited = crossed | covered & stored if level > 1 else crossed
        written, is_all_covered = covered & ~visited, occupied & ~covered == 0

        if mode == _FILL:
            cell_change += count_bits(written & ~occupied)
            masks[row] = occupied | covered | crossed
            has_brush_value = solid[row]
            for byte in range(value_bytes):
                has_brush_value &= values[row * value_bytes + byte] == brush_values[0, byte]
            childless = crossed == 0 and (is_all_covered or has_brush_value)
        elif mode == _CARVE:
            cell_change -= count_bits(written)
            masks[row], written = occupied & ~covered, 0
            childless = crossed == 0 and (is_all_covered or solid[row])
        else:
            childless = is_all_covered and (solid[row] or (level == 1 and writes_all_bytes))
        is_childless[index] = childless = childless and len(brush_values) == 1
        if childless and mode != _CARVE:
            for byte in range(value_bytes):
                if byte_flags[byte]:
                    values[row * value_bytes + byte] = brush_values[0, byte]

        # A stored node that leaves is gathered to be visited. A voxel just leaves.
        kept = 0 if childless else masks[row]
        gathered = kept | stored if level > 1 else kept
        plan = plans[index]
        plan.occupied, plan.stored, plan.gathered, plan.kept = occupied, stored, gathered, kept
        plan.written, plan.visited = written & gathered, visited & gathered
        stored_counts[index] = count_bits(stored)
        gathered_count += count_bits(gathered)
        written_count += count_bits(written & gathered)
        visited_count += count_bits(visited & gathered)
    return cell_change, gathered_count, written_count, visited_count


@compiled
def _gather(
    nodes: FlatRun,
    touched: Int64s,
    plans: Array,
    old: FlatRun,
    old_starts: Int64s,
    value_bytes: int,
    children: FlatRun,
    written: _Chosen,
    visited: _Chosen,
) -> None:
    """Copy the children to gather from `old` into `children`, and list those to write and to visit.

    A child that isn't stored starts solid, with its parent's value. It is full if its cell was occupied,
    which splits a solid parent, or is about to be written. Otherwise it is empty.
    """
    values, masks, solid = children
    old_values, old_masks, old_solid = old
    node_values, _, _ = nodes
    row = written_count = visited_count = 0
    for index in range(len(touched)):
        plan = plans[index]
        cells = plan.gathered
        while cells:
            bit = cells & -cells
            cells ^= bit
            is_stored, old_row = plan.stored & bit, old_starts[index] + count_bits(plan.stored & bit - 1)
            source, source_row = (old_values, old_row) if is_stored else (node_values, touched[index])
            copy_row(source, source_row, values, row, value_bytes)
            if len(masks):  # They are nodes, not voxels.
                new_mask = -1 if (plan.occupied | plan.written) & bit else 0
                masks[row] = old_masks[old_row] if is_stored else new_mask
                solid[row] = old_solid[old_row] if is_stored else True
            if plan.written & bit:
                written_count = _append(written, written_count, row, index, count_bits(bit - 1), old_row)
            elif plan.visited & bit:
                visited_count = _append(visited, visited_count, row, index, count_bits(bit - 1), old_row)
            row += 1


@helper
def _append(chosen: _Chosen, count: int, row: int, parent: int, cell: int, old_row: int) -> int:
    chosen.rows[count], chosen.parents[count] = row, parent
    chosen.cells[count], chosen.old_rows[count] = cell, old_row
    return count + 1


@compiled
def _assign(values: Bytes, rows: Int64s, new: Bytes, sources: Int64s, byte_flags: Bools) -> None:
    """Do ``values[rows] = new[sources]`` in the flagged bytes. It also takes _ONLY_ROW_0 and _ALL_BYTES."""
    for index in range(len(rows)):
        row, source = rows[index], sources[index] if len(sources) else 0
        for byte in range(values.shape[1]):
            if not len(byte_flags) or byte_flags[byte]:
                values[as_index(row), byte] = new[as_index(source), byte]


@compiled
def _prune(
    nodes: FlatRun,
    touched: Int64s,
    plans: Array,
    is_childless: Bools,
    children: FlatRun,
    value_bytes: int,
    replacements: Replacements,
) -> int:
    """Move the children that remain to the front, note each node's in `replacements`, and count them.

    A node loses the cells of children that are now empty. All nodes are marked solid, which is right for
    those left with no children; summarizing corrects the rest.
    """
    values, masks, solid = children
    _, node_masks, node_solid = nodes
    row = kept_count = 0
    for index in range(len(touched)):
        start, cells, kept = kept_count, plans[index].gathered, plans[index].kept
        if len(masks):
            while cells:
                bit = cells & -cells
                if kept & bit and masks[row]:
                    copy_row(values, row, values, kept_count, value_bytes)
                    masks[kept_count], solid[kept_count] = masks[row], solid[row]
                    kept_count += 1
                else:
                    kept &= ~bit
                cells, row = cells ^ bit, row + 1
        else:  # Every gathered voxel is kept.
            kept_count += count_bits(kept)
        if not is_childless[index]:
            node_masks[touched[index]] = kept
        node_solid[touched[index]] = True
        replacements.new_starts[index], replacements.new_counts[index] = start, kept_count - start
    return kept_count
