"""Where to cut a tree into treelets. docs/packing.md follows the example below step by step.

A *segment* is a stretch of one level's entries that is stored as one run. The children of a segment's nodes
are cut into child segments, anywhere, even among one node's children, and the parent segment has a link to
each. Every child segment starts a treelet, except that the last is *inline*, in its parent's treelet, if it
fits there. So a treelet holds a segment, perhaps its last child, perhaps that one's last child, and so on.

This tree has 88 leaves of 6 voxels, with random values of 4 bytes, and treelets of 1 KiB. Each bracket is a
segment, with its entry count. `|` is a link to another treelet, and `:` to an inline segment.

    level 3                                  [1] page 3
                                              :
    level 2               +------------------[6]
                          |                   :
    level 1       +-----[50] page 2         [38]
                  |       :                   |
    level 0     [252]   [48]                [228] page 1
                page 0

A packed segment's size depends on the entry that it starts with, so the cuts are made one after another,
depth first:

1. Start a segment with as many entries as fit in an empty treelet (`_fill_segment`).
2. Cut its children in the same way. Each child segment costs it a link, so stop when its nodes so far and
   their links fill the treelet.
3. Choose the node to end with (`_best_length`), and drop the rest of the segment and of its descendants.
   What was dropped begins the next segment of each level.

Step 3 keeps treelets full. Where a segment ends decides how full its own treelet is, and those of its last
child, that one's last child and so on. If ending after `n` nodes leaves `unused(n)` bytes free in all those,
it takes the `n` with the least `unused(n) / n`.

In an edit, most entries stay in the file behind links. Each such link becomes a child segment as it is, and
no segment above may end in the middle of it.
"""

from typing import NamedTuple

import numpy as np

from treeletcl.arrays.compiled import as_int, compiled, helper
from treeletcl.arrays.types import Array, Int32s, Int64s
from treeletcl.tree.encoding import EncodingBuffers, Entries, measure
from treeletcl.tree.layout import PACKED_LEVELS, QUAD_BYTES

NONE = -1
TOP = 0
"""The first segment is never stored. It stands for the parent of the run that is being cut."""
OUT_OF_SEGMENTS, STUCK = -1, -2
"""What `cut` may return in place of a count."""
_IMPOSSIBLE = -1

_SEGMENT_FIELDS = (
    "level",
    "rank",  # Of its first entry.
    "entry_count",
    "row",  # Of its first entry in `Entries`, if it is in memory.
    "link",  # If it is in the file already, its index in `Links`; otherwise NONE.
    "parent",  # This and the next two are indices of segments, or NONE.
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
SEGMENT = np.dtype([(name, np.int64) for name in _SEGMENT_FIELDS])


class Links(NamedTuple):
    """The entries that stay in the file. Link i holds the ranks from `starts[i]` up to `stops[i]`, and the
    next entry in memory is at `rows[i]`. As in `Entries`, both count on from one level to the next."""

    starts: Int64s
    stops: Int64s
    rows: Int64s


@compiled
def cut(
    entries: Entries, links: Links, buffers: EncodingBuffers, segments: Array, room: int, max_entries: int
) -> tuple[int, int]:
    """List the `SEGMENT`s below `segments[TOP]`, depth first. A treelet has `room` bytes after its header.

    Return their number and NONE. If every possible cut would split a link, return STUCK and a link to open.
    """
    count, current, obstacle, child_failed = as_int(1), as_int(TOP), NONE, False
    sizes = buffers.sizes
    while True:
        segment = segments[current]
        rank, end = _uncut_children(entries, segments, current)
        wants_child = rank < end and not child_failed
        if wants_child and _fits_another_link(entries, sizes, segments, current, rank, room):
            # Step 2: add a child segment.
            if count == len(segments):
                return OUT_OF_SEGMENTS, NONE
            child = segments[count]
            child.level, child.rank, child.link, child.is_inline = segment.level - 1, rank, NONE, False
            child.parent, child.previous_sibling, child.last_child = current, segment.last_child, NONE
            child.sibling_count = _link_count(segments, segment.last_child) + 1
            segment.last_child, count = count, count + 1
            link = _count_up_to(links.stops, rank)  # The first that doesn't lie before this rank.
            link_start = links.starts[link] if link < len(links.starts) else end
            if link_start == rank:
                # It is in the file already, with all below it.
                child.link = obstacle = link
                child.entry_count = links.stops[link] - rank
            else:
                # Step 1 for the child, and go down into it.
                child.row = links.rows[link - 1] + rank - links.stops[link - 1] if link else rank
                current = segment.last_child
                _fill_segment(entries, buffers, segments, current, min(end, link_start), room, max_entries)
        elif current == TOP:
            return (STUCK, obstacle) if child_failed else (count, NONE)
        else:
            # Step 3, which voxels don't need, and go back up.
            child_failed = False
            if segment.level:
                length, split_link = _best_length(entries, sizes, segments, current, rank, room)
                obstacle = obstacle if split_link == NONE else split_link
                if length:
                    _, _, lowest = _shorten(entries, sizes, segments, current, length, room, True)
                    count = lowest + 1  # The segments listed after that one were dropped.
                else:
                    # Take the segment back. Its parent may be able to end before it.
                    count, child_failed = current, True
                    segments[segment.parent].last_child = segment.previous_sibling
            current = segment.parent


@helper
def _uncut_children(entries: Entries, segments: Array, index: int) -> tuple[int, int]:
    """Return the range of ranks of a segment's children that are in no child segment yet."""
    segment, start, end = segments[index], 0, 0
    if index == TOP:
        end = segment.entry_count
    elif segment.level:
        start, end = entries.first_child[segment.row], entries.first_child[segment.row + segment.entry_count]
    if segment.last_child != NONE:
        start = segments[segment.last_child].rank + segments[segment.last_child].entry_count
    return start, end


@helper
def _fits_another_link(
    entries: Entries, sizes: Int32s, segments: Array, index: int, rank: int, room: int
) -> bool:
    """Whether a segment's nodes, up to the parent of the child at `rank`, fit with one more link."""
    if index == TOP:
        return True
    segment = segments[index]
    node_count = _count_up_to(entries.first_child, rank) - segment.row
    link_count = _link_count(segments, segment.last_child) + 1
    return (
        _run_bytes(entries, sizes, segment.level, segment.row, node_count) + link_count * QUAD_BYTES <= room
    )


@helper
def _fill_segment(
    entries: Entries,
    buffers: EncodingBuffers,
    segments: Array,
    index: int,
    end: int,
    room: int,
    max_entries: int,
) -> None:
    """Give a new segment as many entries, before the rank `end`, as fit in `room` without any links."""
    segment, value_bytes = segments[index], entries.value_bytes
    available = min(end - segment.rank, max_entries)
    if segment.level >= PACKED_LEVELS:
        segment.max_packed = 0
        segment.entry_count = min(available, (room - 3) // (QUAD_BYTES + value_bytes))  # Up to 3 are padding.
    else:
        segment.entry_count = segment.max_packed = measure(
            entries, buffers, segment.level, segment.row, available, room
        )
    if segment.level == 0:
        # A plain run of voxels needs no quad, so it holds a few more of values that don't compress. Such a
        # segment counts as filling its treelet, which keeps it from going inline below packed leaves.
        segment.entry_count = max(segment.max_packed, min(available, room // value_bytes))
        for row in range(segment.row + segment.max_packed, segment.row + segment.entry_count):
            buffers.sizes[row] = room
    segment.took_all = segment.rank + segment.entry_count == end


@helper
def _best_length(
    entries: Entries, sizes: Int32s, segments: Array, index: int, uncut: int, room: int
) -> tuple[int, int]:
    """Return how many nodes a segment should keep, or 0 if none works. Its children are cut up to `uncut`.

    Also return the last link that some length would split, or NONE. Opening it allows the longest segment.
    """
    segment, first_child = segments[index], entries.first_child
    longest = min(_count_up_to(first_child, uncut) - 1 - segment.row, segment.entry_count)
    best, best_unused, split_link = 0, 0, NONE
    for length in range(longest, 0, -1):
        unused, link, _ = _shorten(entries, sizes, segments, index, length, room, False)
        if split_link == NONE:
            split_link = link
        if unused != _IMPOSSIBLE and (not best or unused * best < best_unused * length):
            best, best_unused = length, unused
        # `unused` is a sawtooth in `length`, with a tooth for each child segment. Search only one.
        is_past_last_child = (
            segment.last_child == NONE
            or first_child[segment.row + length] <= segments[segment.last_child].rank
        )
        is_nearly_full = best_unused <= room // 128
        keeps_all = segment.took_all and best == segment.entry_count  # Any shorter needs another treelet.
        if best and (is_past_last_child or is_nearly_full or keeps_all):
            break
    return best, split_link


@helper
def _shorten(
    entries: Entries, sizes: Int32s, segments: Array, index: int, length: int, room: int, commit: bool
) -> tuple[int, int, int]:
    """Work out what ending a segment after `length` entries does to it, to its last child, and so on down.

    Only with `commit` are the segments changed. Return the unused bytes of their treelets, or _IMPOSSIBLE;
    the link that the cut would split, or NONE; and the index of the lowest of those segments.
    """
    used = 0  # In the treelet that is being filled.
    unused = 0  # In the treelets above that one.
    while True:
        segment = segments[index]
        child, end = segment.last_child, entries.first_child[segment.row + length] if segment.level else 0
        while child != NONE and segments[child].rank >= end:
            child = segments[child].previous_sibling
        size = (
            _run_bytes(entries, sizes, segment.level, segment.row, length)
            + _link_count(segments, child) * QUAD_BYTES
        )
        if size > room:
            return _IMPOSSIBLE, NONE, index
        is_inline = 0 < used <= room - size
        if used and not is_inline:
            unused, used = unused + room - used, 0
        used += size
        if commit:
            segment.entry_count, segment.last_child, segment.is_inline = length, child, is_inline
        if child == NONE:
            break
        index, length = child, end - segments[child].rank
        if segments[index].link != NONE:
            if length < segments[index].entry_count:
                return _IMPOSSIBLE, segments[index].link, index
            break
    return unused + room - used, NONE, index


@helper
def _link_count(segments: Array, last_child: int) -> int:
    return 0 if last_child == NONE else as_int(segments[last_child].sibling_count)


@helper
def _run_bytes(entries: Entries, sizes: Int32s, level: int, row: int, count: int) -> int:
    """Return the bytes of a segment's first `count` entries, without links, rounded up to whole words."""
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
