"""Taking treelets out of a scene to pack them again: those that an edit touches, and underfull neighbours."""

from dataclasses import dataclass, field

import numpy as np

from treeletcl.arrays.compiled import compiled
from treeletcl.arrays.types import Array
from treeletcl.tree.layout import FILL_STEPS
from treeletcl.tree.runs import Run, link_ranks, root_links, splice
from treeletcl.tree.spans import Tally
from treeletcl.tree.store import Store

KEEP, OPEN, DROP = range(3)
"""What becomes of a link. A dropped one leaves with all below it, and is read only to be counted."""

_REACH = 2
_UNDERFULL = FILL_STEPS * 2 // 3
"""An edit takes in the nearest treelet this empty, within `_REACH` on each side, to hold what overflows."""


@dataclass
class Opener:
    """Opens links. `gone` counts the treelets that leave the scene, and the voxels of dropped ones."""

    store: Store
    gone: Tally = field(default_factory=Tally)

    def root(self) -> Run:
        """Return the scene's root."""
        header = self.store.header
        return self.gone.read(self.store, root_links(header.root), header.depth).run

    def open(self, run: Run, flags: Array) -> Run:
        """Return a run with the flagged links read into memory. Their children stay links."""
        links = run.links.compress(flags)
        if not len(links):
            return run
        found, owners, _ = self.gone.read(self.store, links, run.level)
        if run.entry_count and run.level:
            below, new = run.below, found.below.links
            # Among the children that were there, the new ones go before those of the next node.
            ranks = run.first_children().take(links["row"]).take(owners)
            before = link_ranks(below.links).searchsorted(ranks)
            new["row"] = ranks - np.append(0, below.links["entry_count"].cumsum()).take(before)
            below.links = np.insert(below.links, before, new)
            found.children = below
        return _fill_in(run, flags, found)

    def drop(self, run: Run, flags: Array) -> Run:
        """Return a run with empty entries in the place of the flagged links."""
        links = run.links.compress(flags)
        self.gone.add(self.store, links, run.level)
        count = int(links["entry_count"].sum())
        empty = Run(run.level, self.store.header.schema.pack({}, count), children=run.children)
        if run.level:
            empty.masks, empty.solid = np.zeros(count, np.uint64), np.ones(count, bool)
        return _fill_in(run, flags, empty)

    def open_inline(self, run: Run, flags: Array | bool = False) -> Run:
        """Open the flagged links and, on every level, the runs that lay inline in an opened treelet."""
        run = self.open(run, flags | (run.links["quad"] > 1))
        if run.children:
            run.children = self.open_inline(run.children)
        return run


def _fill_in(run: Run, flags: Array, entries: Run) -> Run:
    """Put entries in the place of the flagged links, with the children that they bring for the whole run."""
    counts, kept = run.links["entry_count"] * flags, ~flags
    if not run.entry_count:
        entries.links = run.links.compress(kept)
        entries.links["row"] = counts.cumsum().compress(kept)
        return entries
    changes = np.array([run.links["row"], 0 * counts, counts.cumsum() - counts, counts])
    rest = Run(run.level, run.values, run.masks, run.solid, entries.children, run.links.compress(kept))
    return splice(rest, entries, changes, kept.nonzero()[0])


@compiled
def choose_links(
    links: Array, first: Array, counts: Array, all_go: Array, fates: Array, before: Array, rows: Array
) -> tuple[int, int, int]:
    """Decide what becomes of each link, for nodes with `counts` children from the ranks `first` on.

    `before` gets how many of the nodes come before each link, and `rows` the row of each node's first child
    once the links are opened. Return how many links the nodes need, their entries, and the links dropped.
    """
    node = rank = needed = entry_count = dropped = 0
    for index in range(len(links)):
        link = links[index]
        rank += link.row - (links[index - 1].row if index else 0)
        stop = rank + link.entry_count
        while node < len(first) and first[node] + counts[node] <= rank:
            node += 1
        before[index], fates[index], going, last = node, KEEP, 0, node
        while last < len(first) and first[last] < stop:
            going += all_go[last] * (min(first[last] + counts[last], stop) - max(first[last], rank))
            last += 1
        if last > node:
            fates[index] = DROP if going == link.entry_count else OPEN
            needed, entry_count = needed + 1, entry_count + link.entry_count
            dropped += fates[index] == DROP
        rank = stop

    # Neighbours are flagged by a negative fate at first, so that they take in no neighbours of their own.
    for index in range(len(links)):
        for step in range(-1, 2 if fates[index] > 0 else -1, 2):
            other = index + step
            while 0 <= other < len(links) and abs(other - index) <= _REACH and fates[other] <= 0:
                if links[other].fill < _UNDERFULL and links[other].quad == 1:
                    for between in range(index + step, other + step, step):
                        fates[between] = -OPEN
                    break
                other += step

    node = closed = 0
    for index in range(len(links) + 1):
        while node < (before[index] if index < len(links) else len(first)):
            rows[node], node = first[node] - closed, node + 1
        if index < len(links):
            fates[index] = max(abs(fates[index]), OPEN if links[index].quad > 1 else KEEP)
            closed += links[index].entry_count if fates[index] == KEEP else 0
    return needed, entry_count, dropped
