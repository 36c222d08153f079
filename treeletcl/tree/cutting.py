"""Where to cut a tree into treelets. docs/packing.md follows the example below step by step.

A *piece* is a stretch of one level's entries that is stored as one run. The children of a piece's nodes are
cut into child pieces, anywhere, even among one node's children, and the parent piece has a link to each.
Every child piece starts a treelet, except that the last is *inline*, in its parent's treelet, if it fits
there. So a treelet holds a piece, perhaps its last child, perhaps that one's last child, and so on.

This tree has 88 leaves of 6 voxels, with random values of 4 bytes, and treelets of 1 KiB. Each bracket is a
piece, with its entry count. `|` is a link to another treelet, and `:` to an inline piece.

    level 3                                  [1] page 3
                                              :
    level 2               +------------------[6]
                          |                   :
    level 1       +-----[50] page 2         [38]
                  |       :                   |
    level 0     [252]   [48]                [228] page 1
                page 0

A packed piece's size depends on the entry that it starts with, so the cuts are made one after another,
depth first:

1. Start a piece with as many entries as fit in an empty treelet (`_fill_piece`).
2. Cut its children in the same way. Each child piece costs it a link, so stop when its nodes so far and
   their links fill the treelet.
3. Choose the node to end with (`_best_length`), and drop the rest of the piece and of its descendants.
   What was dropped begins the next piece of each level.

Step 3 keeps treelets full. Of the treelets below a piece, only those of its last child, that one's last
child and so on can be short. With `unused(n)` the free bytes in those and in its own treelet when the piece
has `n` nodes, it takes the `n` with the least `unused(n) / n`.

In an edit, most entries stay in the file behind links. Each such link becomes a child piece as it is, and
no piece above may end in the middle of it.
"""

from typing import NamedTuple

import numpy as np

from treeletcl.arrays.compiled import as_int, compiled, helper
from treeletcl.arrays.types import Array, Int32s, Int64s
from treeletcl.tree.encoding import EncodingBuffers, Entries, measure
from treeletcl.tree.layout import PACKED_LEVELS, QUAD_BYTES

NONE = -1
TOP = 0
"""The first piece is never stored. It stands for the parent of the run that is being cut."""
OUT_OF_PIECES, STUCK = -1, -2
"""What `cut` may return in place of a count."""
_IMPOSSIBLE = -1

_PIECE_FIELDS = (
    "level",
    "rank",  # Of its first entry.
    "entry_count",
    "row",  # Of its first entry in `Entries`, if it is in memory.
    "link",  # If it is in the file already, its index in `Links`; otherwise NONE.
    "parent",  # This and the next two are indices of pieces, or NONE.
    "previous_sibling",
    "last_child",
    "sibling_count",  # Up to and including itself. A last child so gives its parent's number of links.
    "took_all",  # Whether it reached the end of its parent's children, or a link, before it was full.
    "is_inline",
    "max_packed",  # It is stored packed if it has no more entries than this, and otherwise plain.
    "page",  # This and the next two are what a link to it holds. `packing` fills them in.
    "checksum",
    "fill",
)
PIECE = np.dtype([(name, np.int64) for name in _PIECE_FIELDS])


class Links(NamedTuple):
    """The entries that stay in the file. Link i holds the ranks from `starts[i]` up to `stops[i]`, and the
    next entry in memory is at `rows[i]`. As in `Entries`, both count on from one level to the next."""

    starts: Int64s
    stops: Int64s
    rows: Int64s


@compiled
def cut(
    entries: Entries, links: Links, buffers: EncodingBuffers, pieces: Array, room: int, max_entries: int
) -> tuple[int, int]:
    """List the `PIECE`s below `pieces[TOP]`, depth first. A treelet has `room` bytes after its header.

    Return their number and NONE. If every possible cut would split a link, return STUCK and a link to open.
    """
    count, current, obstacle, child_failed = as_int(1), as_int(TOP), NONE, False
    sizes = buffers.sizes
    while True:
        piece = pieces[current]
        rank, end = _uncut_children(entries, pieces, current)
        if (
            rank < end
            and not child_failed
            and _fits_another_link(entries, sizes, pieces, current, rank, room)
        ):
            if count == len(pieces):
                return OUT_OF_PIECES, NONE
            child = pieces[count]
            child.level, child.rank, child.link, child.is_inline = piece.level - 1, rank, NONE, False
            child.parent, child.previous_sibling, child.last_child = current, piece.last_child, NONE
            child.sibling_count = _link_count(pieces, piece.last_child) + 1
            piece.last_child, count = count, count + 1
            link = _count_up_to(links.stops, rank)  # The first that doesn't lie before this rank.
            next_link_start = links.starts[link] if link < len(links.starts) else end
            if next_link_start == rank:
                child.link = obstacle = link
                child.entry_count = links.stops[link] - rank
            else:
                child.row = links.rows[link - 1] + rank - links.stops[link - 1] if link else rank
                current = piece.last_child
                _fill_piece(entries, buffers, pieces, current, min(end, next_link_start), room, max_entries)
        elif current == TOP:
            return (STUCK, obstacle) if child_failed else (count, NONE)
        else:
            child_failed = False
            if piece.level:
                length, split_link = _best_length(entries, sizes, pieces, current, rank, room)
                obstacle = obstacle if split_link == NONE else split_link
                if length:
                    count = _shorten(entries, sizes, pieces, current, length, room, True)[2] + 1
                else:
                    # Take the piece back. Its parent may be able to end before it.
                    count, child_failed = current, True
                    pieces[piece.parent].last_child = piece.previous_sibling
            current = piece.parent


@helper
def _uncut_children(entries: Entries, pieces: Array, index: int) -> tuple[int, int]:
    """Return the range of ranks of a piece's children that are in no child piece yet."""
    piece, start, end = pieces[index], 0, 0
    if index == TOP:
        end = piece.entry_count
    elif piece.level:
        start, end = entries.first_child[piece.row], entries.first_child[piece.row + piece.entry_count]
    if piece.last_child != NONE:
        start = pieces[piece.last_child].rank + pieces[piece.last_child].entry_count
    return start, end


@helper
def _fits_another_link(
    entries: Entries, sizes: Int32s, pieces: Array, index: int, rank: int, room: int
) -> bool:
    """Whether a piece's nodes, up to the parent of the child at `rank`, fit a treelet with one more link."""
    if index == TOP:
        return True
    piece = pieces[index]
    node_count = _count_up_to(entries.first_child, rank) - piece.row
    link_count = _link_count(pieces, piece.last_child) + 1
    return _run_bytes(entries, sizes, piece.level, piece.row, node_count) + link_count * QUAD_BYTES <= room


@helper
def _fill_piece(
    entries: Entries,
    buffers: EncodingBuffers,
    pieces: Array,
    index: int,
    end: int,
    room: int,
    max_entries: int,
) -> None:
    """Give a new piece as many entries, before the rank `end`, as fit in `room` without any links."""
    piece, value_bytes = pieces[index], entries.value_bytes
    available = min(end - piece.rank, max_entries)
    if piece.level >= PACKED_LEVELS:
        piece.max_packed = 0
        piece.entry_count = min(available, (room - 3) // (QUAD_BYTES + value_bytes))  # Up to 3 are padding.
    else:
        piece.entry_count = piece.max_packed = measure(
            entries, buffers, piece.level, piece.row, available, room
        )
    if piece.level == 0:
        # A plain run of voxels needs no quad, so it holds a few more of values that don't compress. Such a
        # piece counts as filling its treelet, which keeps it from going inline below packed leaves.
        piece.entry_count = max(piece.max_packed, min(available, room // value_bytes))
        for row in range(piece.row + piece.max_packed, piece.row + piece.entry_count):
            buffers.sizes[row] = room
    piece.took_all = piece.rank + piece.entry_count == end


@helper
def _best_length(
    entries: Entries, sizes: Int32s, pieces: Array, index: int, uncut: int, room: int
) -> tuple[int, int]:
    """Return how many nodes a piece should keep, or 0 if no number works. Its children are cut up to `uncut`.

    Also return the last link that some length would split, or NONE. Opening it allows the longest piece.
    """
    piece, first_child = pieces[index], entries.first_child
    longest = min(_count_up_to(first_child, uncut) - 1 - piece.row, piece.entry_count)
    best, best_unused, split_link = 0, 0, NONE
    for length in range(longest, 0, -1):
        unused, link, _ = _shorten(entries, sizes, pieces, index, length, room, False)
        if split_link == NONE:
            split_link = link
        if unused != _IMPOSSIBLE and (not best or unused * best < best_unused * length):
            best, best_unused = length, unused
        # `unused` is a sawtooth in `length`, with a tooth for each child piece. Searching one tooth is
        # enough.
        is_past_last_child = (
            piece.last_child == NONE or first_child[piece.row + length] <= pieces[piece.last_child].rank
        )
        is_nearly_full = best_unused <= room // 128
        keeps_all = piece.took_all and best == piece.entry_count  # Any shorter would need another treelet.
        if best and (is_past_last_child or is_nearly_full or keeps_all):
            break
    return best, split_link


@helper
def _shorten(
    entries: Entries, sizes: Int32s, pieces: Array, index: int, length: int, room: int, commit: bool
) -> tuple[int, int, int]:
    """Work out what ending a piece after `length` entries does to it, to its last child, and so on down.

    Only with `commit` are the pieces changed. Return the unused bytes of their treelets, or _IMPOSSIBLE; the
    link that the cut would split, or NONE; and the index of the lowest of those pieces.
    """
    used = 0  # In the treelet that is being filled.
    unused = 0  # In the treelets above that one.
    while True:
        piece = pieces[index]
        child, end = piece.last_child, entries.first_child[piece.row + length] if piece.level else 0
        while child != NONE and pieces[child].rank >= end:
            child = pieces[child].previous_sibling
        size = (
            _run_bytes(entries, sizes, piece.level, piece.row, length)
            + _link_count(pieces, child) * QUAD_BYTES
        )
        if size > room:
            return _IMPOSSIBLE, NONE, index
        is_inline = 0 < used <= room - size
        if used and not is_inline:
            unused, used = unused + room - used, 0
        used += size
        if commit:
            piece.entry_count, piece.last_child, piece.is_inline = length, child, is_inline
        if child == NONE:
            break
        index, length = child, end - pieces[child].rank
        if pieces[index].link != NONE:
            if length < pieces[index].entry_count:
                return _IMPOSSIBLE, pieces[index].link, index
            break
    return unused + room - used, NONE, index


@helper
def _link_count(pieces: Array, last_child: int) -> int:
    return 0 if last_child == NONE else as_int(pieces[last_child].sibling_count)


@helper
def _run_bytes(entries: Entries, sizes: Int32s, level: int, row: int, count: int) -> int:
    """Return the bytes of a piece's first `count` entries, without links, rounded up to whole words."""
    if level < PACKED_LEVELS:
        return int(sizes[row + count - 1])
    return count * (QUAD_BYTES + entries.value_bytes) + 3 & -4


@helper
def _count_up_to(numbers: Int64s, limit: int) -> int:
    """Return ``numbers.searchsorted(limit, "right")``."""
    low, high = 0, len(numbers)
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if numbers[middle] <= limit else (low, middle)
    return low
