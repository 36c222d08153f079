"""Opening links for an edit: reading their entries into memory, to be changed and packed again.

An opened treelet leaves the scene. Repacking a full one that has gained a voxel would give two that are half
empty, so an edit also opens the nearest underfull neighbour on each side, and any between, to take up the
overflow::

    fill      99%    60%    99%    99%    99%    99%    50%
    fate      keep   open   open   OPEN   keep   keep   keep      OPEN holds children of a touched node
"""

from dataclasses import dataclass, field

import numpy as np

from treeletcl.arrays.compiled import compiled, helper
from treeletcl.arrays.types import Array, Bools, Int64s
from treeletcl.tree.layout import FILL_STEPS
from treeletcl.tree.levels import Tally
from treeletcl.tree.runs import Replacements, Run, root_links, rows_of, splice
from treeletcl.tree.store import Store

KEEP, OPEN, DROP = range(3)
"""The fates of a link. A dropped one leaves the scene with all below it, and is read only to be counted."""
_NEIGHBOUR = -1
"""To be opened, though no touched node needs it. So it opens no neighbours of its own."""

_NEIGHBOUR_REACH = 2
_UNDERFULL = FILL_STEPS * 2 // 3


@dataclass
class Opener:
    """Opens links. `removed` counts the treelets that so leave the scene, and the voxels of dropped ones."""

    store: Store
    removed: Tally = field(default_factory=Tally)

    def root(self) -> Run:
        """Open the scene's root."""
        header = self.store.header
        return self.removed.read(self.store, root_links(header.root), header.depth).run

    def open(self, run: Run, flags: Bools) -> Run:
        """Return a run with the flagged links read into memory. Their children stay links."""
        links = run.links.compress(flags)
        if not len(links):
            return run
        opened, parent_links, _ = self.removed.read(self.store, links, run.level)
        if run.entry_count and run.level:
            # Insert each new child link among the run's children, before those of the next node in memory.
            below, new_links = run.below, opened.below.links
            ranks = run.first_children().take(links["row"]).take(parent_links)
            new_links["row"], links_before = rows_of(below.links, ranks)
            below.links = np.insert(below.links, links_before, new_links)
            opened.children = below
        return _replace_links(run, flags, opened)

    def drop(self, run: Run, flags: Bools) -> Run:
        """Return a run with empty entries in the place of the flagged links, so that ranks stay the same."""
        links = run.links.compress(flags)
        self.removed.add_subtrees(self.store, links, run.level)
        count = int(links["entry_count"].sum())
        empty = Run(run.level, self.store.header.schema.pack({}, count), children=run.children)
        if run.level:
            empty.masks, empty.solid = np.zeros(count, np.uint64), np.ones(count, bool)
        return _replace_links(run, flags, empty)

    def open_with_inline(self, run: Run, flags: Bools | bool = False) -> Run:
        """Open the flagged links, and on every level the inline ones, whose treelets have left the scene."""
        run = self.open(run, flags | (run.links["quad"] > 1))
        if run.children:
            run.children = self.open_with_inline(run.children)
        return run


def _replace_links(run: Run, flags: Bools, entries: Run) -> Run:
    """Put `entries` in the place of the flagged links. `entries.children` are those of the whole result."""
    counts, kept = run.links["entry_count"] * flags, ~flags
    if not run.entry_count:
        entries.links = run.links.compress(kept)
        entries.links["row"] = counts.cumsum().compress(kept)
        return entries
    # Each link inserts its entries at its row. One that is kept inserts none.
    insertions = Replacements(run.links["row"].copy(), 0 * counts, counts.cumsum() - counts, counts)
    rest = Run(run.level, run.values, run.masks, run.solid, entries.children, run.links.compress(kept))
    return splice(rest, entries, insertions, kept.nonzero()[0])


@compiled
def choose_fates(
    links: Array,
    first_child: Int64s,
    child_counts: Int64s,
    is_childless: Bools,
    fates: Int64s,
    nodes_before: Int64s,
    first_rows: Int64s,
) -> tuple[int, int, int]:
    """Fill in the fate of each link of a level, given the touched nodes of the level above.

    Node i has `child_counts[i]` children from the rank `first_child[i]` on, and loses them all if
    `is_childless[i]`. `nodes_before` gets, for each link, the nodes whose children all come before it.
    `first_rows` gets the row of each node's first child once the links are opened or dropped.

    Return how many links the nodes need, the entries behind those, and how many of them are dropped.
    """
    # A link is needed if it overlaps a node's children, or a new node's go inside it.
    node = start = needed_count = entry_count = dropped_count = 0
    for index in range(len(links)):
        link = links[index]
        start += link.row - (links[index - 1].row if index else 0)  # The entries in memory since the last.
        stop = start + link.entry_count
        while node < len(first_child) and first_child[node] + child_counts[node] <= start:
            node += 1
        nodes_before[index], fates[index], leaving_count, other = node, KEEP, 0, node
        while other < len(first_child) and first_child[other] < stop:
            overlap = min(first_child[other] + child_counts[other], stop) - max(first_child[other], start)
            leaving_count, other = leaving_count + is_childless[other] * overlap, other + 1
        if other > node:
            fates[index] = DROP if leaving_count == link.entry_count else OPEN
            needed_count, entry_count = needed_count + 1, entry_count + link.entry_count
            dropped_count += fates[index] == DROP
        start = stop

    _mark_neighbours(links, fates)

    # A row is a rank less the entries behind the links that are kept.
    node = linked_count = 0
    for index in range(len(links) + 1):
        while node < (nodes_before[index] if index < len(links) else len(first_child)):
            first_rows[node], node = first_child[node] - linked_count, node + 1
        if index < len(links):
            is_inline = links[index].quad > 1  # Its treelet was opened on the level above.
            if fates[index] == _NEIGHBOUR or (fates[index] == KEEP and is_inline):
                fates[index] = OPEN
            linked_count += links[index].entry_count if fates[index] == KEEP else 0
    return needed_count, entry_count, dropped_count


@helper
def _mark_neighbours(links: Array, fates: Int64s) -> None:
    """On each side of each needed link, mark the nearest underfull treelet in reach, and any between."""
    for index in range(len(links)):
        if fates[index] <= KEEP:
            continue
        for step in range(-1, 2, 2):
            other = index + step
            while 0 <= other < len(links) and abs(other - index) <= _NEIGHBOUR_REACH and fates[other] <= KEEP:
                if links[other].fill < _UNDERFULL and links[other].quad == 1:
                    for between in range(index + step, other + step, step):
                        fates[between] = _NEIGHBOUR
                    break
                other += step
