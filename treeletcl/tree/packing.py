"""Runs to treelet bytes. The builder and the editor both write through `pack`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from treeletcl.compiled import as_index, as_int, compiled, copy_items, helper
from treeletcl.sources import Array
from treeletcl.threads import in_parts
from treeletcl.tree import layout
from treeletcl.tree.cutting import NONE, OUT_OF_PIECES, PIECE, STUCK, Links, cut
from treeletcl.tree.encoding import Entries, Scratch, pointer, split_columns, write_packed
from treeletcl.tree.layout import BLOCK, CELL_BYTES, FILL_SHIFT, FILL_STEPS, MISSING, PACKED_LEVELS, Link
from treeletcl.tree.runs import SPAN, Run, join_links, link_places
from treeletcl.tree.schema import Schema

OpenLink = Callable[[Run, Array], Run]
"""Returns one level's run with the flagged links read into memory, and all that lay inline with them."""

_THREAD_ROWS, _THREAD_TREELETS = 1 << 18, 16
"""The least work that is worth a thread."""


@dataclass(frozen=True)
class Packed:
    """Treelets, lowest level first, one row each; `links` lead to the run that was packed."""

    treelets: Array
    links: Array
    used_bytes: int

    @property
    def root(self) -> Link:
        """The link to a run of one node."""
        return Link(*self.links.item()[: len(Link._fields)])


def pack(
    run: Run, schema: Schema, treelet_bytes: int, first_page: int = 0, open_link: OpenLink | None = None
) -> Packed:
    """Pack a run into treelets that will lie at `first_page` and after, behind every page it links to.

    Links are stored as distances, so treelets that link only to each other can move as a block.
    A run is cut only where no link's entries are parted, on any level below. Where the nodes between two such
    places don't fit one treelet, `open_link` is needed. An edit gives it, and then the work is shared among
    threads; the builder's tasks have a thread each already.
    """
    share = in_parts if open_link else lambda work, count, _: work(slice(0, count))
    most_entries = layout.most_entries(treelet_bytes, schema.value_bytes)
    while True:
        levels = list(run.levels())
        entries, links = _flatten(levels, schema), join_links(levels)
        row_count = sum(level.entry_count for level in levels)
        share(partial(_split_columns, entries), row_count, _THREAD_ROWS)
        new_scratch = partial(Scratch.of, entries, treelet_bytes, min(most_entries, row_count))
        pieces, obstacle = _cut(run, entries, links, new_scratch(), treelet_bytes, most_entries)
        if len(pieces):
            break
        assert open_link, "the builder leaves room for the nodes between its batches, and their links"
        for above, below in itertools.pairwise(levels):
            if 0 <= obstacle < len(below.links):
                above.children = open_link(below, np.arange(len(below.links)) == obstacle)
            obstacle -= len(below.links)

    # The treelets of a level lie together, so that neighbours, which rays want together, take one read.
    tops = ((pieces["link"] == NONE) & (pieces["is_inline"] == 0)).nonzero()[0]
    top_levels = pieces["level"].take(tops)
    tops = tops.take(top_levels.argsort(kind="stable"))
    treelets, used = np.zeros((len(tops), treelet_bytes), np.uint8), np.empty(len(tops), np.int64)

    def write(first: int, part: slice) -> None:
        rows = slice(first + part.start, first + part.stop)
        out, page = treelets[rows], first_page + rows.start
        keys = layout.CHECKSUM_KEYS.view(np.int64)
        _write(
            entries,
            new_scratch(),
            links,
            pieces,
            tops[rows],
            page,
            out,
            out.view(np.uint32),
            keys,
            used[rows],
        )

    # A parent holds its children's checksums, so threads share one level at a time.
    first = 0
    for count in np.bincount(top_levels).tolist() if len(tops) >= 2 * _THREAD_TREELETS else [len(tops)]:
        share(partial(write, first), count, _THREAD_TREELETS)
        first += count
    own = pieces.compress(pieces["parent"] == 0)
    spans = np.zeros(len(own), SPAN)
    for name in Link._fields:
        spans[name] = own[name]
    spans["cell"] = 1
    return Packed(treelets, spans, int(used.sum()))


def _flatten(levels: list[Run], schema: Schema) -> Entries:
    values, columns = np.concatenate([run.values for run in levels]), layout.columns(schema)
    masks, solid = (
        np.concatenate([run.masks for run in levels]),
        np.concatenate([run.solid for run in levels]),
    )
    first = Run(1, values, masks, solid).first_children()
    first += levels[0].entry_count
    words = np.empty((len(columns), len(values) + BLOCK), np.uint32)
    return Entries(values.reshape(-1), schema.value_bytes, columns, words, masks.view(np.uint32), first)


def _split_columns(entries: Entries, rows: slice) -> None:
    split_columns(entries.values, entries.value_bytes, entries.columns, entries.words, rows.start, rows.stop)


def _cut(
    run: Run, entries: Entries, links: Array, scratch: Scratch, treelet_bytes: int, most_entries: int
) -> tuple[Array, int]:
    """Return the pieces; or none, and the link to open."""
    assert not len(run.links), "the top level is in memory"
    places, sizes = link_places(links), np.empty(entries.words.shape[1], np.int32)
    edges = Links(places, places + links["entry_count"], links["row"].copy())
    capacity = 64 + len(links) + 2 * (entries.values.size + CELL_BYTES * len(entries.first)) // treelet_bytes
    while True:
        pieces = np.zeros(capacity, PIECE)
        top = pieces[0]
        top["level"], top["entry_count"], top["parent"], top["last_child"] = (
            run.level + 1,
            run.entry_count,
            NONE,
            NONE,
        )
        count, obstacle = cut(
            entries, edges, scratch, sizes, pieces, treelet_bytes - CELL_BYTES, most_entries
        )
        if count != OUT_OF_PIECES:
            assert count != STUCK or obstacle != NONE, (
                "choose_treelet_bytes leaves room for a node and its links"
            )
            return pieces[: max(count, 0)], obstacle
        capacity *= 2


@compiled
def _write(
    entries: Entries,
    scratch: Scratch,
    links: Array,
    pieces: Array,
    tops: Array,
    first_page: int,
    treelets: Array,
    words: Array,
    keys: Array,
    used: Array,
) -> None:
    """Write the treelet that starts with each of the pieces `tops`, and note the link to it in that piece."""
    for row in range(len(tops)):
        top, out = pieces[tops[row]], words[row]
        top.page = first_page + row
        used[row] = _write_treelet(entries, scratch, links, pieces, tops[row], treelets[row], out)
        total = keys[0]
        for word in range(len(out)):
            total += keys[as_index(word + 1)] * as_int(out[as_index(word)])
        top.checksum, top.fill = total >> 32 & 0xFFFFFFFF, used[row] * FILL_STEPS // treelets.shape[1]


@helper
def _write_treelet(
    entries: Entries, scratch: Scratch, links: Array, pieces: Array, top: int, treelet: Array, out: Array
) -> int:
    """Write a piece and those that lie inline below it, and return the bytes used."""
    first, width = entries.first, entries.value_bytes
    index, cell_count, link_count, plain_count = top, 0, 0, 0
    while index == top or (index != NONE and pieces[index].is_inline):
        piece = pieces[index]
        cell_count += 1 if piece.level < PACKED_LEVELS else piece.entry_count
        plain_count += 0 if piece.level < PACKED_LEVELS else piece.entry_count
        index = piece.last_child
        link_count += pieces[index].number if index != NONE else 0
    value_offset = (1 + cell_count + link_count) * CELL_BYTES
    out[0], out[1] = value_offset, pieces[top].level | pieces[top].entry_count << 16
    out[2] = cell_count | link_count << 16
    used = value_offset + plain_count * width

    index, cell, link = top, as_int(1), 1 + cell_count
    while index == top or (index != NONE and pieces[index].is_inline):
        piece = pieces[index]
        row, count = piece.row, piece.entry_count
        next_cell = cell + (1 if piece.level < PACKED_LEVELS else count)
        index = sibling = piece.last_child
        while sibling != NONE:
            child = pieces[sibling]
            at, sibling = 4 * (link + child.number - 1), child.previous
            out[at], out[at + 1] = next_cell, child.entry_count
            if child.link != NONE:
                old = links[child.link]
                child.page, child.checksum, child.fill = old.page, old.checksum, old.fill
            if not child.is_inline:
                out[at] = MISSING | child.fill << FILL_SHIFT
                out[at + 2], out[at + 3] = pieces[top].page - child.page, child.checksum
        if piece.level < PACKED_LEVELS:
            begin = used + 3 >> 2
            end = write_packed(entries, scratch, piece.level, row, count, treelet, out, cell, link, begin)
            used += 4 * (end - begin)
        else:
            copy_items(entries.values, row * width, treelet, value_offset + (cell - 1) * width, count * width)
            word, place = link << 16, first[row]
            for node in range(row, row + count):
                at = 4 * (cell + node - row)
                out[at], out[at + 1] = entries.halves[2 * node], entries.halves[2 * node + 1]
                if first[node + 1] > first[node]:
                    word, place = pointer(out, word >> 16, (word & 0xFFFF) + first[node] - place), first[node]
                    out[at + 2] = word
        cell, link = next_cell, link + (pieces[index].number if index != NONE else 0)
    return used
