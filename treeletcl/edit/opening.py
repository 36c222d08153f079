"""Taking treelets out of a scene to pack them again: those that an edit touches, and underfull neighbours."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from treeletcl.tree.cutting import entry_bytes, joined
from treeletcl.tree.layout import CELL_BYTES, FILL_STEPS
from treeletcl.tree.packing import used_bytes
from treeletcl.tree.runs import Link, Run
from treeletcl.tree.spans import Spans, Tally
from treeletcl.tree.store import Store

_REACH = 3
_WINDOWS = [(left, count - left) for count in range(1, _REACH + 1) for left in range(count + 1)]
"""How many neighbours to take in on each side, the fewest first."""
_WORTH_MERGING = 1.1
"""The free room, in treelets, that makes a merge pay. Above one, or the next edit would split again."""


@dataclass
class Opener:
    """Opens links, and counts the treelets that thereby leave the scene."""

    store: Store
    treelet_count: int = 0
    used_bytes: int = 0
    _sizes: set[tuple[int, int]] = field(default_factory=set)
    """The level and entry count of each run as it was opened."""
    _dropped: dict[int, list[Link]] = field(default_factory=dict)

    def runs(self, pieces: Sequence[Run | Link], level: int) -> list[Run]:
        """Return pieces of one level with each link replaced by its run."""
        links = [piece for piece in pieces if isinstance(piece, Link)]
        opened = []
        for link, treelet in zip(links, self.store.treelets(links), strict=True):
            opened.append(self.store.unpack(treelet, link, level))
            self.used_bytes += used_bytes(treelet, opened[-1])
            run: Run | Link | None = opened[-1]
            while isinstance(run, Run):
                self._sizes.add((run.level, run.entry_count))
                run = run.children[-1] if run.children else None
        self.treelet_count += len(links)
        runs = iter(opened)
        return [piece if isinstance(piece, Run) else next(runs) for piece in pieces]

    def drop(self, links: list[Link], level: int) -> Run:
        """Return empty entries in the place of those behind links, which leave with all below them."""
        self._dropped.setdefault(level, []).extend(links)
        count = sum(link.entry_count for link in links)
        values = self.store.header.schema.pack({}, count)
        return (
            Run(level, values, np.zeros(count, np.uint64), np.ones(count, bool)) if level else Run(0, values)
        )

    def count_dropped(self) -> int:
        """Count in the treelets that were dropped, and return their voxels."""
        tally = Tally()
        for level, links in self._dropped.items():
            tally.add(self.store, Spans.of(links), level)
        self.treelet_count += tally.treelet_count
        self.used_bytes += tally.used_bytes
        return tally.voxel_count

    def run(self, piece: Run | Link, level: int) -> Run:
        """Return one piece as a run."""
        return self.runs([piece], level)[0]

    def root(self) -> Run:
        """Return the scene's root."""
        return self.run(self.store.header.root, self.store.header.depth)

    def with_neighbours(self, run: Run) -> Run:
        """Open the links beside what is in memory, on every level, wherever that saves a treelet.

        Above the leaves, a run that kept its size stays as it lay: few treelets are to be saved there, and
        every edit that passes would pay for the links gathered.
        """
        pieces = joined(run.children)
        wanted: set[int] = set()
        for index, piece in enumerate(pieces):
            if isinstance(piece, Link) or index in wanted:
                continue
            if piece.level <= 1 or (piece.level, piece.entry_count) not in self._sizes:
                wanted.update(self._worth_merging(pieces, index))
        if wanted:
            pieces = joined([self.run(p, run.level - 1) if i in wanted else p for i, p in enumerate(pieces)])
        pieces = [self.with_neighbours(p) if isinstance(p, Run) and p.children else p for p in pieces]
        return run.with_children(pieces)

    def _worth_merging(self, pieces: list[Run | Link], index: int) -> range:
        first = max(index - _REACH, 0)
        free = [0.0, *itertools.accumulate(map(self._free_room, pieces[first : index + _REACH + 1]))]
        if free[-1] >= _WORTH_MERGING:
            for left, right in _WINDOWS:
                start, stop = max(index - left, 0), min(index + right + 1, len(pieces))
                if free[stop - first] - free[start - first] >= _WORTH_MERGING:
                    return range(start, stop)
        return range(0)

    def _free_room(self, piece: Run | Link) -> float:
        """The share of a treelet that a piece leaves empty, or is likely to."""
        if isinstance(piece, Link):
            return 1 - piece.fill / FILL_STEPS
        room = self.store.header.treelet_bytes - CELL_BYTES
        size = piece.entry_count * entry_bytes(piece) + len(piece.children) * CELL_BYTES
        free = -size % room / room
        if piece.children and isinstance(last := piece.children[-1], Run):
            inline = 1 - self._free_room(last)
            return free - inline if inline < free else free
        return free
