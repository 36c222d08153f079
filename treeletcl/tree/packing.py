"""Runs to treelet bytes. The builder and the editor both write through `pack`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.compiled import as_index, as_int, compiled, copy_items, helper
from treeletcl.arrays.types import Array
from treeletcl.tree import layout
from treeletcl.tree.cutting import NONE, OUT_OF_PIECES, PIECE, STUCK, Links, cut
from treeletcl.tree.encoding import EncodingBuffers, Entries, pointer, split_columns, write_packed
from treeletcl.tree.layout import BLOCK, FILL_SHIFT, FILL_STEPS, MISSING, QUAD_BYTES, Link
from treeletcl.tree.runs import SPAN, Run, join_links, link_ranks, only_link
from treeletcl.tree.schema import Schema

OpenLink = Callable[[Run, Array], Run]
"""Returns one level's run with the flagged links read into memory, and all that lay inline with them."""


@dataclass(frozen=True)
class Packed:
    """Treelets, lowest level first, one row each; `links` lead to the run that was packed."""

    treelets: Array
    links: Array
    used_bytes: int

    @property
    def root(self) -> Link:
        """The link to a run of one node."""
        return only_link(self.links)


def pack(
    run: Run, schema: Schema, treelet_bytes: int, first_page: int = 0, open_link: OpenLink | None = None
) -> Packed:
    """Pack a run into treelets that will lie at `first_page` and after, behind every page it links to.

    Links are stored as distances, so treelets that link only to each other can move as a block.
    """
    return Packer(run, schema, treelet_bytes, open_link).write(first_page)


class Packer:
    """Cuts a run into treelets at once, and writes them when their first page is known.

    A run is cut only where no link's entries are parted, on any level below. Where the nodes between two such
    ranks don't fit one treelet, `open_link` is needed.
    """

    def __init__(self, run: Run, schema: Schema, treelet_bytes: int, open_link: OpenLink | None) -> None:
        self._treelet_bytes = treelet_bytes
        while (obstacle := self._cut(run, schema)) != NONE:
            assert open_link, "the builder leaves room for the nodes between its batches, and their links"
            for above, below in itertools.pairwise(list(run.levels())):
                if 0 <= obstacle < len(below.links):
                    above.children = open_link(below, np.arange(len(below.links)) == obstacle)
                obstacle -= len(below.links)
        # The treelets of a level lie together, so that neighbours, which rays want together, take one read.
        tops = ((self._pieces["link"] == NONE) & (self._pieces["is_inline"] == 0)).nonzero()[0]
        self._tops = tops.take(self._pieces["level"].take(tops).argsort(kind="stable"))
        self.treelet_count = len(tops)

    def _cut(self, run: Run, schema: Schema) -> int:
        """Return the index of a link that must be opened first, or NONE."""
        levels, size = list(run.levels()), self._treelet_bytes
        top_count = run.entry_count + int(run.links["entry_count"].sum())
        self._entries = entries = _flatten(levels, top_count, schema)
        self._links = links = join_links(levels)
        ranks, sizes = link_ranks(links), np.empty(entries.words.shape[1], np.int32)
        edges = Links(ranks, ranks + links["entry_count"], links["row"].copy())
        most_entries = layout.most_entries(size, schema.value_bytes)
        self._scratch = EncodingBuffers.of(entries, size, min(most_entries, len(sizes)))
        capacity = 64 + len(links) + 2 * (entries.values.size + QUAD_BYTES * len(entries.first)) // size
        count = OUT_OF_PIECES
        while count == OUT_OF_PIECES:
            pieces, capacity = np.zeros(capacity, PIECE), 2 * capacity
            top = pieces[0]
            top["level"], top["entry_count"] = run.level + 1, top_count
            top["parent"] = top["last_child"] = top["link"] = NONE
            top["is_inline"] = True  # It is no treelet.
            count, obstacle = cut(
                entries, edges, self._scratch, sizes, pieces, size - QUAD_BYTES, most_entries
            )
        assert count != STUCK or obstacle != NONE, "choose_treelet_bytes leaves room for a node and its links"
        self._pieces = pieces[:count]
        return obstacle

    def write(self, first_page: int) -> Packed:
        """Return the treelets for the pages from `first_page` on."""
        pieces, out = self._pieces, np.zeros((self.treelet_count, self._treelet_bytes), np.uint8)
        keys = layout.CHECKSUM_KEYS.view(np.int64)
        used_bytes = _write(
            self._entries,
            self._scratch,
            self._links,
            pieces,
            self._tops,
            first_page,
            out,
            out.view(np.uint32),
            keys,
        )
        own = pieces.compress(pieces["parent"] == 0)
        spans = np.zeros(len(own), SPAN)
        for name in Link._fields:
            spans[name] = own[name]
        spans["quad"] = 1
        return Packed(out, spans, used_bytes)


def _flatten(levels: list[Run], top_count: int, schema: Schema) -> Entries:
    values, columns = np.concatenate([run.values for run in levels]), layout.columns(schema)
    masks, solid = (
        np.concatenate([run.masks for run in levels]),
        np.concatenate([run.solid for run in levels]),
    )
    first = Run(1, values, masks, solid).first_children()
    first += top_count
    words = np.empty((len(columns), len(values) + BLOCK), np.uint32)
    split_columns(values.reshape(-1), schema.value_bytes, columns, words)
    return Entries(values.reshape(-1), schema.value_bytes, columns, words, masks.view(np.uint32), first)


@compiled
def _write(
    entries: Entries,
    scratch: EncodingBuffers,
    links: Array,
    pieces: Array,
    tops: Array,
    first_page: int,
    treelets: Array,
    words: Array,
    keys: Array,
) -> int:
    """Write the treelet that starts with each of the pieces `tops`, and return the bytes used.

    Each piece gets what a link to it holds, before its parent is written.
    """
    for piece in pieces:
        if piece.link != NONE:
            old = links[piece.link]
            piece.page, piece.checksum, piece.fill = old.page, old.checksum, old.fill
    used_bytes = 0
    for row in range(len(tops)):
        top, out = pieces[tops[row]], words[row]
        top.page = first_page + row
        used, total = _write_treelet(entries, scratch, pieces, tops[row], treelets[row], out), keys[0]
        for word in range(len(out)):
            total += keys[as_index(word + 1)] * as_int(out[as_index(word)])
        top.checksum, top.fill = total >> 32 & 0xFFFFFFFF, used * FILL_STEPS // treelets.shape[1]
        used_bytes += used
    return used_bytes


@helper
def _write_treelet(
    entries: Entries, scratch: EncodingBuffers, pieces: Array, top: int, treelet: Array, out: Array
) -> int:
    """Write a piece and those that lie inline below it, and return the bytes used."""
    first, width = entries.first, entries.value_bytes
    index, quad_count, link_count, plain_count = top, 0, 0, 0
    while index == top or (index != NONE and pieces[index].is_inline):
        piece = pieces[index]
        is_packed = piece.entry_count <= piece.most_packed
        quad_count += 1 if is_packed else piece.entry_count if piece.level else 0
        plain_count += 0 if is_packed else piece.entry_count
        index = piece.last_child
        link_count += pieces[index].number if index != NONE else 0
    value_offset = (1 + quad_count + link_count) * QUAD_BYTES
    out[0], out[1] = value_offset, pieces[top].level | pieces[top].entry_count << 16
    out[2] = quad_count | link_count << 16
    used = value_offset + plain_count * width

    index, quad, link = top, as_int(1), 1 + quad_count
    while index == top or (index != NONE and pieces[index].is_inline):
        piece = pieces[index]
        row, count = piece.row, piece.entry_count
        next_quad = quad + (1 if count <= piece.most_packed else count)
        index = sibling = piece.last_child
        while sibling != NONE:
            child = pieces[sibling]
            at, sibling = 4 * (link + child.number - 1), child.previous
            out[at], out[at + 1] = next_quad, child.entry_count
            if not child.is_inline:
                out[at] = MISSING | child.fill << FILL_SHIFT
                out[at + 2], out[at + 3] = pieces[top].page - child.page, child.checksum
        if count <= piece.most_packed:
            begin = used + 3 >> 2
            end = write_packed(entries, scratch, piece.level, row, count, treelet, out, quad, link, begin)
            used += 4 * (end - begin)
        else:
            copy_items(entries.values, row * width, treelet, value_offset + (quad - 1) * width, count * width)
            word, rank = link << 16, first[row] if piece.level else 0
            for node in range(row, row + count if piece.level else row):
                at = 4 * (quad + node - row)
                out[at], out[at + 1] = entries.halves[2 * node], entries.halves[2 * node + 1]
                if first[node + 1] > first[node]:
                    word, rank = pointer(out, word >> 16, (word & 0xFFFF) + first[node] - rank), first[node]
                    out[at + 2] = word
        quad, link = next_quad, link + (pieces[index].number if index != NONE else 0)
    return used
