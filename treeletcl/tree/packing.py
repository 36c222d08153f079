"""Runs to treelet bytes, for the builder and for edits.

`_flatten` puts all levels into one set of arrays, `cutting` chooses the segments, and `_write` writes the
treelets from the lowest level up, since a link holds its treelet's page and checksum. `encoding` sizes and
writes the packed runs among them.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.compiled import as_index, as_int, compiled, copy_items, helper
from treeletcl.arrays.types import Array, Bools, Bytes, Int64s, UInt32s
from treeletcl.process.turns import give_way
from treeletcl.tree import layout
from treeletcl.tree.cutting import NONE, OUT_OF_SEGMENTS, SEGMENT, STUCK, TOP, Links, cut
from treeletcl.tree.encoding import EncodingBuffers, Entries, advanced, split_columns, write_packed
from treeletcl.tree.layout import BLOCK, FILL_SHIFT, FILL_STEPS, MISSING, QUAD_BYTES, Link
from treeletcl.tree.runs import RUN_LINK, Run, join_links, link_ranks, only_link
from treeletcl.tree.schema import Schema

OpenLinks = Callable[[Run, Bools], Run]
"""Returns a run with the flagged links read into memory, along with the runs inline in their treelets."""


@dataclass(frozen=True)
class Packed:
    """Treelets, lowest level first, one row each. `links` are the `RUN_LINK`s to the run that was packed."""

    treelets: Bytes
    links: Array
    used_bytes: int

    @property
    def root(self) -> Link:
        """The link to a run of one node."""
        return only_link(self.links)


def pack(run: Run, schema: Schema, treelet_bytes: int, first_page: int = 0) -> Packed:
    """Pack a run into treelets for the pages from `first_page` on, which follow every page that it links to.

    Links are stored as distances, so treelets that link only to each other can move as a block.
    """
    return Packer(run, schema, treelet_bytes).write(first_page)


class Packer:
    """Cuts a run into treelets when it is made, and writes them later, when their first page is known.

    A link can't be split, so the nodes that share it, and their ancestors, must end up in one treelet. If
    they don't fit, the packer has `open_links` read that link's entries into memory, and tries again.
    """

    def __init__(
        self, run: Run, schema: Schema, treelet_bytes: int, open_links: OpenLinks | None = None
    ) -> None:
        self._treelet_bytes = treelet_bytes
        while (obstacle := self._cut(run, schema)) != NONE:
            assert open_links, "the builder leaves room for the nodes between its batches, and their links"
            # The obstacle's index counts the links of all levels.
            for above, below in itertools.pairwise(list(run.levels())):
                if 0 <= obstacle < len(below.links):
                    above.children = open_links(below, np.arange(len(below.links)) == obstacle)
                obstacle -= len(below.links)
        give_way()
        # A head is a treelet's first segment. Sorted by level, children come before their parents, and
        # neighbours, which rays want together, take one read.
        heads = ((self._segments["link"] == NONE) & (self._segments["is_inline"] == 0)).nonzero()[0]
        self._heads = heads.take(self._segments["level"].take(heads).argsort(kind="stable"))
        self.treelet_count = len(heads)

    def _cut(self, run: Run, schema: Schema) -> int:
        """Choose the segments and return NONE, or return the index of a link that must be opened."""
        levels, size = list(run.levels()), self._treelet_bytes
        top_count = run.entry_count + int(run.links["entry_count"].sum())
        self._entries = entries = _flatten(levels, top_count, schema)
        give_way()
        self._links = links = join_links(levels)
        starts = link_ranks(links)
        extents = Links(starts, starts + links["entry_count"], links["row"].copy())
        max_entries = layout.max_entries(size, schema.value_bytes)
        self._buffers = EncodingBuffers.of(entries, size, max_entries)
        give_way()
        # Compiled code can't grow an array, so guess the number of segments, and double it if need be.
        capacity = 64 + len(links) + 2 * (entries.values.size + QUAD_BYTES * len(entries.first_child)) // size
        count = OUT_OF_SEGMENTS
        while count == OUT_OF_SEGMENTS:
            segments, capacity = np.zeros(capacity, SEGMENT), 2 * capacity
            top = segments[TOP]
            top["level"], top["entry_count"] = run.level + 1, top_count
            top["parent"] = top["last_child"] = top["link"] = NONE
            top["is_inline"] = True  # So that it starts no treelet.
            count, obstacle = cut(entries, extents, self._buffers, segments, size - QUAD_BYTES, max_entries)
        assert count != STUCK or obstacle != NONE, "choose_treelet_bytes leaves room for a node and its links"
        self._segments = segments[:count]
        return obstacle

    def write(self, first_page: int) -> Packed:
        """Return the treelets for the pages from `first_page` on."""
        segments, treelets = self._segments, np.zeros((self.treelet_count, self._treelet_bytes), np.uint8)
        used_bytes = _write(
            self._entries,
            self._buffers,
            self._links,
            segments,
            self._heads,
            first_page,
            treelets,
            treelets.view(np.uint32),
            layout.CHECKSUM_KEYS.view(np.int64),
        )
        highest = segments.compress(segments["parent"] == TOP)
        links = np.zeros(len(highest), RUN_LINK)
        for name in Link._fields:
            links[name] = highest[name]
        links["quad"] = 1
        return Packed(treelets, links, used_bytes)


def _flatten(levels: list[Run], top_count: int, schema: Schema) -> Entries:
    """Join the levels of a run, whose own level has `top_count` entries, counting those behind links."""
    values, columns = np.concatenate([run.values for run in levels]), layout.columns(schema)
    masks = np.concatenate([run.masks for run in levels])
    solid = np.concatenate([run.solid for run in levels])
    first_child = Run(1, values, masks, solid).first_children()
    first_child += top_count
    words = np.empty((len(columns), len(values) + BLOCK), np.uint32)
    split_columns(values.reshape(-1), schema.value_bytes, columns, words)
    return Entries(values.reshape(-1), schema.value_bytes, columns, words, masks.view(np.uint32), first_child)


@compiled
def _write(
    entries: Entries,
    buffers: EncodingBuffers,
    links: Array,
    segments: Array,
    heads: Int64s,
    first_page: int,
    treelets: Bytes,
    treelet_words: UInt32s,
    checksum_keys: Int64s,
) -> int:
    """Write the treelet of each head, and return the bytes used. `treelet_words` views `treelets`."""
    for segment in segments:
        if segment.link != NONE:
            old = links[segment.link]
            segment.page, segment.checksum, segment.fill = old.page, old.checksum, old.fill
    used_bytes = 0
    for row in range(len(heads)):
        head, words = segments[heads[row]], treelet_words[row]
        head.page = first_page + row
        used = _write_treelet(entries, buffers, segments, heads[row], treelets[row], words)
        total = checksum_keys[0]  # This is `layout.checksums`, for one treelet.
        for word in range(len(words)):
            total += checksum_keys[as_index(word + 1)] * as_int(words[as_index(word)])
        head.checksum, head.fill = total >> 32 & 0xFFFFFFFF, used * FILL_STEPS // treelets.shape[1]
        used_bytes += used
    return used_bytes


@helper
def _write_treelet(
    entries: Entries, buffers: EncodingBuffers, segments: Array, head: int, treelet: Bytes, words: UInt32s
) -> int:
    """Write a head and the segments inline below it, and return the bytes used. `words` views `treelet`."""
    # Count the quads first: the links follow those of all runs, and the values follow the links.
    index, run_quads, link_count, plain_count = head, 0, 0, 0
    while index == head or (index != NONE and segments[index].is_inline):
        segment = segments[index]
        is_packed = segment.entry_count <= segment.max_packed
        run_quads += 1 if is_packed else segment.entry_count if segment.level else 0
        plain_count += 0 if is_packed else segment.entry_count
        index = segment.last_child
        link_count += segments[index].sibling_count if index != NONE else 0
    value_offset, value_bytes = (1 + run_quads + link_count) * QUAD_BYTES, entries.value_bytes
    words[0] = value_offset  # These three words are a `HEADER`.
    words[1] = segments[head].level | segments[head].entry_count << 16
    words[2] = run_quads | link_count << 16
    used = value_offset + plain_count * value_bytes

    index, quad, link = head, as_int(1), 1 + run_quads
    while index == head or (index != NONE and segments[index].is_inline):
        segment = segments[index]
        row, count, is_packed = segment.row, segment.entry_count, segment.entry_count <= segment.max_packed
        next_quad = quad + (1 if is_packed else count)
        _write_links(segments, segment.last_child, segments[head].page, next_quad, words, link)
        if is_packed:
            begin = used + 3 >> 2
            end = write_packed(entries, buffers, segment.level, row, count, treelet, words, quad, link, begin)
            used += 4 * (end - begin)
        else:
            offset = value_offset + (quad - 1) * value_bytes
            copy_items(entries.values, row * value_bytes, treelet, offset, count * value_bytes)
            if segment.level:
                _write_nodes(entries, row, count, words, quad, link)
        index, quad = segment.last_child, next_quad
        link += segments[index].sibling_count if index != NONE else 0
    return used


@helper
def _write_links(
    segments: Array, last_child: int, page: int, next_quad: int, words: UInt32s, first_quad: int
) -> None:
    """Write a `LINK` to each child of a segment on `page`. An inline child's run starts at `next_quad`."""
    index = last_child
    while index != NONE:
        child = segments[index]
        at = 4 * (first_quad + child.sibling_count - 1)
        words[at] = next_quad if child.is_inline else MISSING | child.fill << FILL_SHIFT
        words[at + 1] = child.entry_count
        if not child.is_inline:
            words[at + 2], words[at + 3] = page - child.page, child.checksum
        index = child.previous_sibling


@helper
def _write_nodes(entries: Entries, row: int, count: int, words: UInt32s, quad: int, link: int) -> None:
    """Write a plain run's `NODE`s from `quad` on. Its links are there already, from quad `link` on."""
    first_child = entries.first_child
    pointer, rank = link << 16, first_child[row]
    for node in range(row, row + count):
        at = 4 * (quad + node - row)
        words[at], words[at + 1] = entries.halves[2 * node], entries.halves[2 * node + 1]
        if first_child[node + 1] > first_child[node]:  # A solid node's pointer stays 0.
            pointer, rank = advanced(words, pointer, first_child[node] - rank), first_child[node]
            words[at + 2] = pointer
