"""Applying a brush to the tree: down through the nodes that it touches, a level at a time, and back up.

Each level takes a fixed number of compiled loops, whatever the brush's size. Only treelets that hold the
children of touched nodes are opened; all others stay links.

1. `_plan` finds from the masks alone which cells of each node are written, and which are visited further.
2. `_list_children` copies out those nodes' children, old and new, and the brush writes to them.
3. The children to visit are rewritten in the same way.
4. `_keep_children` drops those that ended up empty, the nodes take their new values, and the children are
   spliced back among their neighbours.
"""

import enum
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.compiled import as_index, compiled, copy_row, count_bits
from treeletcl.arrays.types import Array
from treeletcl.edit.brushes import Brush
from treeletcl.edit.opening import DROP, KEEP, Opener, choose_links
from treeletcl.process.turns import give_way
from treeletcl.tree.runs import Run, arrays, blank, splice, summarize, take

BATCH_BYTES = 1 << 25
"""About the most bytes of entries that one pass holds on a level."""
_CHILD_BYTES, _VISIT_BYTES = 32, 256
"""The memory that a listed child takes besides its value, and one that is visited further."""

_PLAN = np.dtype([(name, np.int64) for name in ("before", "stored", "listed", "written", "deeper", "remade")])
"""A touched node's cells: occupied before the edit; with a stored child; whose child is copied out; written
whole; visited further; and with a child afterwards, unless that turns out empty."""

_Arrays = tuple[Array, Array, Array]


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


_FILL, _CARVE = Mode.FILL.value, Mode.CARVE.value


@dataclass
class Rewriter:
    """One pass of a brush. `columns` flags the bytes of a value that it writes."""

    opener: Opener
    brush: Brush
    mode: Mode
    columns: Array
    voxel_change: int = 0

    def rewrite(self, root: Run) -> Run:
        """Return the root after the edit, with links to all that it left alone."""
        zero = np.zeros(1, np.int64)
        root.children = self._rewrite(root, zero, zero, root.below, self.brush.root())
        self.voxel_change -= self.opener.gone.voxel_count
        return root

    def _rewrite(self, nodes: Run, touched: Array, first: Array, below: Run, handles: Array) -> Run:
        """Edit the `touched` rows of `nodes` in place, and return the level below as it then is.

        `first` is the rank of each one's first child in `below`. A node that doesn't exist, before or after,
        has an empty mask.
        """
        give_way()
        level, count, schema = nodes.level, len(touched), self.opener.store.header.schema
        width, new_values = schema.value_bytes, self.brush.values
        covered, crossed = (masks.view(np.int64) for masks in self.brush.masks(level, handles))
        plans, changes, settled = (
            np.empty(count, _PLAN),
            np.empty((4, count), np.int64),
            np.empty(count, bool),
        )
        change, listed_count, written_count, deeper_count = _plan(
            *(arrays(nodes), touched, level, covered, crossed, self.mode.value),
            *(new_values, self.columns, plans, changes[1], settled),
        )
        self.voxel_change += change << 6 * (level - 1)
        _check_size(listed_count * (width + _CHILD_BYTES) + deeper_count * _VISIT_BYTES)
        old, links_after = self._open(below, first, changes, settled)

        children = blank(level - 1, listed_count, width)
        written, deeper = np.empty((4, written_count), np.int64), np.empty((4, deeper_count), np.int64)
        _list_children(
            arrays(nodes), touched, plans, arrays(old), changes[0], width, arrays(children), written, deeper
        )
        if written_count:
            row, node, cell, _ = written
            is_shared = len(new_values) == 1
            sources = row[:0] if is_shared else self.brush.sources(level, handles, node, cell)
            _write(children.values, row, new_values, sources, self.columns)
        if deeper_count:
            row, node, cell, old_row = deeper
            handles = self.brush.children(level, handles.take(node, axis=0), cell)
            old.children = self._rewrite(
                children, row, old.first_children().take(old_row), old.below, handles
            )

        give_way()
        kept_count = _keep_children(arrays(nodes), touched, plans, settled, arrays(children), width, changes)
        if kept_count:
            parents = changes[3].nonzero()[0]
            values, solid = summarize(take(children, slice(kept_count)), changes[2].take(parents), schema)
            _write(nodes.values, rows := touched.take(parents), values, np.arange(len(rows)), _ALL)
            nodes.solid[rows] = solid
            changes[3, parents[solid]] = 0
        return splice(old, children, changes, links_after)

    def _open(self, below: Run, first: Array, changes: Array, settled: Array) -> tuple[Run, Array]:
        """Open the links that hold touched nodes' children, and put those children's rows in `changes`.

        Also return how many of the nodes come before each link that stays.
        """
        fates, before = np.empty((2, len(below.links)), np.int64)
        needed, entry_count, dropped = choose_links(
            below.links, first, changes[1], settled, fates, before, changes[0]
        )
        if needed > 2:
            # A node stands for about 16 entries of the next level, which would be refused only later.
            width = below.values.shape[1]
            _check_size(entry_count * (16 * width + 24 if below.level else width))
        links_after = before.compress(fates == KEEP)
        if dropped:
            below, fates = self.opener.drop(below, fates == DROP), fates.compress(fates != DROP)
        return self.opener.open(below, fates != KEEP), links_after


_ALL = np.empty(0, bool)


def _check_size(byte_count: int) -> None:
    if byte_count > BATCH_BYTES:
        raise TooLarge(byte_count / BATCH_BYTES)


@compiled
def _write(values: Array, rows: Array, new: Array, sources: Array, columns: Array) -> None:
    """Do ``values[rows] = new[sources]`` in the flagged columns. No sources mean row 0, and no flags all."""
    for index in range(len(rows)):
        row, source = rows[index], sources[index] if len(sources) else 0
        for byte in range(values.shape[1]):
            if not len(columns) or columns[byte]:
                values[as_index(row), byte] = new[as_index(source), byte]


@compiled
def _plan(
    nodes: _Arrays,
    touched: Array,
    level: int,
    covered_cells: Array,
    crossed_cells: Array,
    mode: int,
    new_values: Array,
    columns: Array,
    plans: Array,
    stored_counts: Array,
    settled: Array,
) -> tuple[int, int, int, int]:
    """Fill in `plans`, and give the nodes their masks. Those that end up solid or empty are `settled` here.

    Return the cells that become filled less those emptied, and the children listed, written and visited.
    """
    values, masks, solid = nodes
    width, change, listed_count, written_count, deeper_count = len(columns), 0, 0, 0, 0
    writes_all = True
    for byte in range(width):
        writes_all &= columns[byte]
    for index in range(len(touched)):
        row, plan = touched[index], plans[index]
        mask, covered, crossed = masks[row], covered_cells[index], crossed_cells[index]
        if mode != _FILL:
            covered, crossed = covered & mask, crossed & mask
        stored = 0 if solid[row] else mask
        # A covered subtree is visited too: to paint it, or to count what goes, until whole links can go.
        deeper = crossed | covered & stored if level > 1 else crossed
        written, is_replaced = covered & ~deeper, mask & ~covered == 0
        if mode == _FILL:
            change, masks[row] = change + count_bits(written & ~mask), mask | covered | crossed
            matches = solid[row]
            for byte in range(width):
                matches &= values[row * width + byte] == new_values[0, byte]
            is_settled = crossed == 0 and (is_replaced or matches)
        elif mode == _CARVE:
            change, masks[row], written = change - count_bits(written), mask & ~covered, 0
            is_settled = crossed == 0 and (is_replaced or solid[row])
        else:
            is_settled = is_replaced and (solid[row] or (level == 1 and writes_all))
        settled[index] = is_settled = is_settled and len(new_values) == 1
        for byte in range(width if is_settled and mode != _CARVE else 0):
            if columns[byte]:
                values[row * width + byte] = new_values[0, byte]
        # The voxels of a settled leaf go without being looked at.
        remade = 0 if is_settled else masks[row]
        listed = remade | stored if level > 1 else remade
        plan.before, plan.stored, plan.listed, plan.remade = mask, stored, listed, remade
        plan.written, plan.deeper, stored_counts[index] = (
            written & listed,
            deeper & listed,
            count_bits(stored),
        )
        listed_count += count_bits(listed)
        written_count += count_bits(written & listed)
        deeper_count += count_bits(deeper & listed)
    return change, listed_count, written_count, deeper_count


@compiled
def _list_children(
    nodes: _Arrays,
    touched: Array,
    plans: Array,
    old: _Arrays,
    old_rows: Array,
    width: int,
    children: _Arrays,
    written: Array,
    deeper: Array,
) -> None:
    """Copy out the listed children. One that isn't stored starts as a cube of its parent's value.

    For those written and those visited, note the row, the node, the cell, and the row that it has in `old`
    or would go in at.
    """
    row = written_count = deeper_count = 0
    for index in range(len(touched)):
        plan = plans[index]
        cells = plan.listed
        while cells:
            bit = cells & -cells
            cells, old_row = cells ^ bit, old_rows[index] + count_bits(plan.stored & bit - 1)
            source, start = (old, old_row) if plan.stored & bit else (nodes, touched[index])
            copy_row(source[0], start, children[0], row, width)
            if len(children[1]):
                is_filled = plan.before & bit or plan.written & bit
                children[1][row] = old[1][old_row] if plan.stored & bit else -1 if is_filled else 0
                children[2][row] = old[2][old_row] if plan.stored & bit else True
            if (plan.written | plan.deeper) & bit:
                out, column = (written, written_count) if plan.written & bit else (deeper, deeper_count)
                out[0, column], out[1, column], out[2, column], out[3, column] = (
                    row,
                    index,
                    count_bits(bit - 1),
                    old_row,
                )
                written_count += plan.written & bit != 0
                deeper_count += plan.deeper & bit != 0
            row += 1


@compiled
def _keep_children(
    nodes: _Arrays,
    touched: Array,
    plans: Array,
    settled: Array,
    children: _Arrays,
    width: int,
    changes: Array,
) -> int:
    """Move the children that remain to the front, put their stretches in `changes`, and return their number.

    The nodes lose the cells of the others, and are solid until they are summarized.
    """
    values, masks, solid = children
    row = kept = 0
    for index in range(len(touched)):
        plan, changes[2, index] = plans[index], kept
        cells, alive = plan.listed if len(masks) else 0, plan.remade
        while cells:
            bit = cells & -cells
            if alive & bit and masks[row]:
                copy_row(values, row, values, kept, width)
                masks[kept], solid[kept], kept = masks[row], solid[row], kept + 1
            else:
                alive &= ~bit
            cells, row = cells ^ bit, row + 1
        if not len(masks):
            kept += count_bits(alive)
        if not settled[index]:
            nodes[1][touched[index]] = alive
        nodes[2][touched[index]], changes[3, index] = True, kept - changes[2, index]
    return kept
