"""Where to cut a tree into treelets.

A treelet holds one run of a level. Its children's entries fill further treelets, cut anywhere, even among
one node's children, and the last of those moves into the parent where it fits. The parent gives nodes back
until it does. So treelets come out full, each has one parent, and coarse levels and geometry stay apart from
the voxels' values, which shadow rays and distant views never load.

Each cut depends on the one before, so this takes a few scalar steps a treelet; none depends on its size.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treeletcl.tree.layout import CELL_BYTES
from treeletcl.tree.runs import Link, Run, concatenate, piece_places

OpenLink = Callable[[Link, int], Run]
"""Returns the run behind a link of the given level, which is then packed anew."""


@dataclass(slots=True)
class Cut:
    """Entries `start` to `stop` of a run. With `inline`, the last child lies in the same treelet."""

    run: Run
    start: int
    stop: int
    children: list["Cut | Link"]
    inline: bool
    byte_count: int
    entry_count: int


def cut(run: Run, treelet_bytes: int, open_link: OpenLink | None = None) -> list[Cut]:
    """Cut a run, and all below it, into treelets; return those that hold the run's own entries.

    A cut among the entries behind a link calls `open_link`. Without one it moves back to where a node's
    children begin a piece, so the nodes between two such places must fit one treelet with their links.
    """
    cutter = _Cutter(run, treelet_bytes - CELL_BYTES, open_link)
    cuts: list[Cut] = []
    while (start := cuts[-1].stop if cuts else 0) < run.entry_count:
        cuts.append(cutter.take(start, run.entry_count))
    return cuts


def entry_bytes(run: Run) -> int:
    """Return the room that each of a run's own entries takes."""
    size: int = run.values.shape[1]
    return size + (CELL_BYTES if run.level else 0)


def joined(pieces: Sequence[Run | Link]) -> list[Run | Link]:
    """Return pieces with neighbouring runs made one, and empty ones left out."""
    result: list[Run | Link] = []
    for kind, group in itertools.groupby(pieces, type):
        if kind is Link:
            result += group
        elif runs := [piece for piece in group if isinstance(piece, Run) and piece.entry_count]:
            result.append(concatenate(runs))
    return result


class _Cutter:
    """Cuts one run. A place counts among the entries of all the run's children."""

    def __init__(self, run: Run, room: int, open_link: OpenLink | None) -> None:
        self.run = run
        self.room = room
        self.open_link = open_link
        self.entry_bytes = entry_bytes(run)
        self.byte_count = run.entry_count * self.entry_bytes
        self.bytes_before: Callable[[int], int] = self.entry_bytes.__mul__
        """The bytes of the entries before one, with everything in memory below them."""
        if not run.level:
            return
        first, own_bytes = run.first_child.data, self.entry_bytes
        places = piece_places(runs := joined(run.children))
        pieces = [p if isinstance(p, Link) else _Cutter(p, room, open_link) for p in runs]
        piece_bytes = _bytes_before_each(pieces)
        self.first, self.places, self.pieces, self.piece_bytes = first, places, pieces, piece_bytes
        self.byte_count += piece_bytes[-1]

        # Closures that leave out `self` are quick to call, and make no cycle that would keep the arrays.
        def before_place(place: int) -> int:
            index = bisect_right(places, place) - 1
            if not (inside := place - places[index]):
                return piece_bytes[index]
            piece = pieces[index]
            size = CELL_BYTES if isinstance(piece, Link) else piece.bytes_before(inside)
            return piece_bytes[index] + size

        only = pieces[0] if len(pieces) == 1 else None
        below = only.bytes_before if isinstance(only, _Cutter) else before_place
        self.bytes_before = lambda entry: entry * own_bytes + below(first[entry])

    def take(self, start: int, stop: int) -> Cut:
        """Fill one treelet from `start`, going no further than `stop`."""
        if not self.run.level:
            stop = min(stop, start + self.room // self.entry_bytes)
            return Cut(self.run, start, stop, [], False, (stop - start) * self.entry_bytes, stop - start)
        children: list[Cut | Link] = []
        place = self.first[start]
        while True:
            stop = min(stop, self._most(start, len(children)))
            if place < self.first[stop]:
                stop = min(stop, self._most(start, len(children) + 1))
            if place < self.first[stop]:
                stop = self._give_back(start, stop, place, len(children))
            end = self.first[stop]
            if place == end:
                break
            if place < end:
                spare_links = (self.room - (stop - start) * self.entry_bytes) // CELL_BYTES - len(children)
                place = self._add_children(children, place, end, spare_links)
                continue
            child = children.pop()
            place -= child.entry_count
            if isinstance(child, Link) and place < end:
                stop = self._cut_through(child, place, stop)
        assert stop > start, "choose_treelet_bytes leaves room for one node and its links"
        size = (stop - start) * self.entry_bytes + len(children) * CELL_BYTES
        if children and isinstance(last := children[-1], Cut) and size + last.byte_count <= self.room:
            return Cut(self.run, start, stop, children, True, size + last.byte_count, stop - start)
        return Cut(self.run, start, stop, children, False, size, stop - start)

    def _cut_through(self, link: Link, place: int, stop: int) -> int:
        """Open the link at `place`, or else stop earlier. Return where to stop."""
        if self.open_link is None:
            edges = set(self.places)
            return next(entry for entry in range(stop, -1, -1) if self.first[entry] in edges)
        run = self.open_link(link, self.run.level - 1)
        self.pieces[bisect_right(self.places, place) - 1] = _Cutter(run, self.room, self.open_link)
        self.piece_bytes[:] = _bytes_before_each(self.pieces)
        return stop

    def _most(self, start: int, link_count: int) -> int:
        return start + (self.room - link_count * CELL_BYTES) // self.entry_bytes

    def _add_children(self, children: list[Cut | Link], place: int, end: int, most: int) -> int:
        """Add the next treelet, or up to `most` links in a row, and return the place after them."""
        index = bisect_right(self.places, place) - 1
        piece, offset = self.pieces[index], self.places[index]
        if isinstance(piece, _Cutter):
            child = piece.take(place - offset, min(end, self.places[index + 1]) - offset)
            children.append(child)
            return offset + child.stop
        count = len(children)
        for piece in self.pieces[index : min(index + most, bisect_left(self.places, end))]:
            if not isinstance(piece, Link):
                break
            children.append(piece)
        return self.places[index + len(children) - count]

    def _give_back(self, start: int, stop: int, place: int, link_count: int) -> int:
        """Where the children from `place` on can't fill a treelet, stop early enough to hold them inline."""
        first, index = self.first, bisect_right(self.places, place) - 1
        piece, offset = self.pieces[index], self.places[index]
        if first[stop] > self.places[index + 1] or isinstance(piece, Link):
            return stop
        before, entry_bytes = piece.bytes_before, self.entry_bytes
        done = before(place - offset)
        if before(first[stop] - offset) - done >= self.room:
            return stop
        links = (link_count + self.run.level) * CELL_BYTES  # Each inline level needs one more.

        def size(entry: int) -> int:
            below = before(first[entry] - offset) - done if first[entry] > place else 0
            return (entry - start) * entry_bytes + links + below

        if size(stop) <= self.room:
            return stop
        earlier = start + bisect_right(range(start + 1, stop), self.room, key=size)
        if self.first[earlier] < place:
            # Not even the node at `place` can finish inline, so end on its boundary and leave it to the next.
            earlier = bisect_right(self.first, place, start, stop) - 1
            is_worth_it = (stop - earlier) * self.entry_bytes < self.room // 2
            return earlier if earlier > start and is_worth_it else stop
        wastes_less = self.room - size(earlier) < 2 * self.room - size(stop)
        return earlier if earlier > start and wastes_less else stop


def _bytes_before_each(pieces: Sequence[_Cutter | Link]) -> list[int]:
    return [0, *itertools.accumulate([CELL_BYTES if isinstance(p, Link) else p.byte_count for p in pieces])]
