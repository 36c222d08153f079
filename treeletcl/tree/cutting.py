"""Where to cut a tree into treelets.

A treelet starts with a run of one level. That run's children fill further treelets, cut anywhere, even among
one node's children. The last of those pieces lies inline, in the parent's treelet, where it fits, and so on
down. Each run ends at the node that leaves the least room unused for each node, in its own treelet and in
its last pieces'. So treelets come out full, each has one parent, and coarse levels and geometry stay apart
from most of the voxels' values, which shadow rays and distant views never load.

    level 2   [ nodes ............................... |      one treelet holds the nodes,
    level 1   [ leaves ......... ] [ leaves ...... ]  | leaves |    the last leaves
    level 0   [ voxels ] [ voxels ]   ...    [ voxels ]        | voxels ]    and their last voxels

A packed run's size depends on where it starts, so the cuts are made one after another, depth first.
"""

from typing import NamedTuple

import numpy as np

from treeletcl.arrays.compiled import compiled, helper
from treeletcl.arrays.types import Array
from treeletcl.tree.encoding import EncodingBuffers, Entries, measure
from treeletcl.tree.layout import PACKED_LEVELS, QUAD_BYTES

NONE = -1
OUT_OF_PIECES, STUCK = -1, -2
_NO_FIT = 1 << 40

PIECE = np.dtype(
    [
        (name, np.int64)
        for name in (
            # Its entries: in memory from `row` on, or else behind the link of index `link`.
            *("level", "rank", "entry_count", "row", "link"),
            # Other pieces, by index. `number` counts among its siblings, from 1.
            *("parent", "previous", "last_child", "number"),
            # Whether it holds all that it could, and whether it lies in its parent's treelet.
            *("is_whole", "is_inline"),
            # With more entries than this it is plain.
            "most_packed",
            # What a link to it holds. The packer fills these in.
            *("page", "checksum", "fill"),
        )
    ]
)
"""A run as it will be stored. Pieces are listed depth first, after one that stands for the top's parent."""


class Links(NamedTuple):
    """The links among `Entries`: each one's first rank and the rank after, and the row that follows it."""

    ranks: Array
    stops: Array
    rows: Array


@compiled
def cut(
    entries: Entries,
    links: Links,
    scratch: EncodingBuffers,
    sizes: Array,
    pieces: Array,
    room: int,
    most_entries: int,
) -> tuple[int, int]:
    """Fill `pieces`, of which the first is given, and return their number.

    No cut can pass through a link. Where that leaves no way, return STUCK and a link that is in the way.
    """
    first, width = entries.first, entries.value_bytes
    count, current, obstacle, must_end = 1, 0, NONE, False
    while True:
        piece = pieces[current]
        rank = end = link_count = 0
        if not current:
            end = piece.entry_count
        elif piece.level:
            rank, end = first[piece.row], first[piece.row + piece.entry_count]
        if piece.last_child != NONE:
            last = pieces[piece.last_child]
            rank, link_count = last.rank + last.entry_count, last.number
        if current and rank < end:
            # The node that owns the next child must fit, with one more link.
            owner = _count_up_to(first, rank) - piece.row
            size = _size(entries, sizes, piece.level, piece.row, owner) + (link_count + 1) * QUAD_BYTES
            must_end |= size > room
        if rank < end and not must_end:
            if count == len(pieces):
                return OUT_OF_PIECES, NONE
            child, link = pieces[count], _count_up_to(links.stops, rank)
            child.level, child.rank, child.link = piece.level - 1, rank, NONE
            child.parent, child.previous, child.number = current, piece.last_child, link_count + 1
            child.last_child, child.is_inline, piece.last_child = NONE, False, count
            count += 1
            if link < len(links.ranks):
                if links.ranks[link] == rank:
                    child.link = obstacle = link
                    child.entry_count = links.stops[link] - rank
                    continue
                end = min(end, links.ranks[link])
            child.row = rank - (links.stops[link - 1] - links.rows[link - 1] if link else 0)
            most = min(end - rank, most_entries)
            if child.level >= PACKED_LEVELS:
                child.most_packed, child.entry_count = 0, min(most, (room - 3) // (QUAD_BYTES + width))
            else:
                child.most_packed = measure(entries, scratch, sizes, child.level, child.row, most, room)
                # Plain voxels need no quad, so a treelet of their own may hold a few more of pure noise.
                child.entry_count = max(child.most_packed, 0 if child.level else min(most, room // width))
                for row in range(child.most_packed, child.entry_count):
                    sizes[child.row + row] = room
            child.is_whole, current = child.entry_count == end - rank, count - 1
            continue
        if not current:
            return (STUCK, obstacle) if must_end else (count, NONE)

        must_end = False
        if piece.level:
            reached = min(_count_up_to(first, rank) - 1 - piece.row, piece.entry_count)
            best, least, is_blocked = 0, 0, False
            for length in range(reached, 0, -1):
                waste, _ = _shorten(entries, sizes, pieces, current, length, room, False)
                if waste < 0 and not is_blocked:
                    obstacle, is_blocked = ~waste, True  # Opening the farthest leaves the fullest treelet.
                elif 0 <= waste < _NO_FIT and (not best or waste * best < least * length):
                    best, least = length, waste
                # The waste falls and rises once for each child treelet, so looking one back is enough.
                is_far = (
                    piece.last_child == NONE or first[piece.row + length] <= pieces[piece.last_child].rank
                )
                if best and (is_far or least <= room >> 7 or (piece.is_whole and best == piece.entry_count)):
                    break
            if best:
                count = _shorten(entries, sizes, pieces, current, best, room, True)[1] + 1
            else:
                # The parent may be able to end before this piece.
                count, must_end, pieces[piece.parent].last_child = current, True, piece.previous
        current = piece.parent


@helper
def _count_up_to(numbers: Array, limit: int) -> int:
    """Count the sorted numbers that are `limit` or less."""
    low, high = 0, len(numbers)
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if numbers[middle] <= limit else (low, middle)
    return low


@helper
def _size(entries: Entries, sizes: Array, level: int, row: int, count: int) -> int:
    """The bytes of a run without its links. Plain values are padded to a whole word."""
    if level < PACKED_LEVELS:
        return int(sizes[row + count - 1])
    return count * (QUAD_BYTES + entries.value_bytes) + 3 & -4


@helper
def _shorten(
    entries: Entries, sizes: Array, pieces: Array, index: int, count: int, room: int, is_final: bool
) -> tuple[int, int]:
    """Try a piece with only `count` entries or, with `is_final`, shorten it and its last descendants.

    Return the unused bytes of their treelets, and the last piece that remains. The first number is _NO_FIT
    where the piece doesn't fit, and ``~link`` where the cut would pass through a link.
    """
    used = waste = 0
    while True:
        piece = pieces[index]
        child, end = piece.last_child, entries.first[piece.row + count] if piece.level else 0
        while child != NONE and pieces[child].rank >= end:
            child = pieces[child].previous
        size = _size(entries, sizes, piece.level, piece.row, count)
        size += pieces[child].number * QUAD_BYTES if child != NONE else 0
        if size > room:
            return _NO_FIT, index
        is_inline = 0 < used <= room - size
        waste += room - used if used and not is_inline else 0
        used = used + size if is_inline else size
        if is_final:
            piece.entry_count, piece.last_child, piece.is_inline = count, child, is_inline
        if child == NONE:
            return waste + room - used, index
        index, count = child, end - pieces[child].rank
        if pieces[index].link != NONE:
            return waste + room - used if count == pieces[index].entry_count else ~pieces[index].link, index
