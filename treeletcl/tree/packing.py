"""Runs to treelet bytes, and back."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from treeletcl.groups import group_sizes
from treeletcl.sources import Array
from treeletcl.tree.cutting import Cut, OpenLink, cut
from treeletcl.tree.layout import (
    CELL_BYTES,
    FILL_SHIFT,
    FILL_STEPS,
    HEADER_CELL,
    LINK_CELL,
    MISSING,
    SOLID,
    checksums,
)
from treeletcl.tree.runs import Link, Run


@dataclass(frozen=True)
class Packed:
    """Treelets, children before parents, one row each; `links` lead to the run that was packed."""

    treelets: Array
    links: list[Link]
    used_bytes: int


class MalformedTreelet(Exception):
    """A treelet contradicts itself or the link to it."""


def pack(run: Run, treelet_bytes: int, first_page: int = 0, open_link: OpenLink | None = None) -> Packed:
    """Pack a run into treelets that will lie at `first_page` and after, behind every page it links to.

    Links are stored as distances, so treelets that link only to each other can move as a block.
    See `cut` for `open_link`.
    """
    # A generation lies together, so that neighbours of one level, which rays want together, take one read.
    generations = [[_layers(top) for top in cut(run, treelet_bytes, open_link)]]
    while below := [_layers(c) for layers in generations[-1] for c in _remote(layers) if isinstance(c, Cut)]:
        generations.append(below)
    nodes = _nodes(itertools.chain.from_iterable(generations))
    treelets = np.zeros((sum(map(len, generations)), treelet_bytes), np.uint8)
    links: list[Link] = []
    row = used_bytes = 0
    for generation in reversed(generations):
        out, children, fills = treelets.data.cast("B"), iter(links), []
        for index, layers in enumerate(generation, row):
            content = _content(layers, first_page + index, nodes, children)
            out[index * treelet_bytes : index * treelet_bytes + len(content)] = content
            fills.append(len(content) * FILL_STEPS // treelet_bytes)
            used_bytes += len(content)
        sums, counts = (
            checksums(treelets[row : row + len(generation)]),
            (top.entry_count for top, *_ in generation),
        )
        links = list(map(Link, itertools.count(first_page + row), sums.tolist(), counts, fills))
        row += len(generation)
    return Packed(treelets, links, used_bytes)


def _layers(top: Cut) -> list[Cut]:
    """The cuts that share one treelet."""
    layers = [top]
    while layers[-1].inline and isinstance(last := layers[-1].children[-1], Cut):
        layers.append(last)
    return layers


def _remote(layers: Sequence[Cut]) -> list[Cut | Link]:
    return [child for layer in layers for child in layer.children[: len(layer.children) - layer.inline]]


def pointers(run: Run, sizes: Array, cells: Array) -> Array:
    """Return each node's `first` and `link` as one number, given its run's links' sizes and cells."""
    if not len(sizes):
        return np.zeros(run.entry_count, np.int64)
    first, starts = run.first_child[:-1], sizes.cumsum() - sizes
    words: Array = ((cells << 16) - starts).repeat(group_sizes(first.searchsorted(starts), len(first)))
    words += first
    words[run.solid] = SOLID
    return words


def _nodes(treelets: Iterable[list[Cut]]) -> dict[Run, Array]:
    """Return the nodes of each run as they are stored. They are made a run at a time, not a treelet."""
    link_cells: dict[Run, list[tuple[int, int, Cut]]] = defaultdict(list)
    for layers in treelets:
        cell = 1 + sum([layer.entry_count for layer in layers if layer.run.level])
        for layer in layers:
            if layer.run.level:
                link_cells[layer.run].append((layer.start, cell, layer))
                cell += len(layer.children)
    nodes = {run: np.empty((run.entry_count, 2), np.uint64) for run in link_cells}
    for run, words in nodes.items():
        sizes: list[int] = []
        cells: list[int] = []
        for _, cell, layer in sorted(link_cells[run]):
            sizes += [child.entry_count for child in layer.children]
            cells += range(cell, cell + len(layer.children))
        words[:, 0], words[:, 1] = run.masks, pointers(run, np.array(sizes), np.array(cells))
    return nodes


def _content(layers: list[Cut], page: int, nodes: dict[Run, Array], written: Iterator[Link]) -> bytes:
    """Return one treelet without its padding. `written` gives the links to the cuts below, in order."""
    cells, links, values = [], [], []
    entry = 1
    for layer in layers:
        run, rows = layer.run, slice(layer.start, layer.stop)
        values.append(run.values[rows].tobytes())
        if not run.level:
            break
        cells.append(nodes[run][rows].tobytes())
        entry += layer.entry_count
        for child in layer.children[:-1] if layer.inline else layer.children:
            to = child if isinstance(child, Link) else next(written)
            target = MISSING | to.fill << FILL_SHIFT
            links.append(LINK_CELL.pack(target, to.entry_count, 0, page - to.page, to.checksum))
        if layer.inline:
            links.append(LINK_CELL.pack(entry, layer.children[-1].entry_count, 0, 0, 0))
    top, value_offset = layers[0], (entry + len(links)) * CELL_BYTES
    header = HEADER_CELL.pack(value_offset, top.run.level, top.entry_count, entry - 1, len(links), 0)
    return b"".join([header, *cells, *links, *values])


def used_bytes(treelet: Array, run: Run) -> int:
    """Return how much of a treelet is not padding, given the run that `unpack` made of it."""
    used: int = HEADER_CELL.unpack_from(treelet.data)[0] + run.values.size
    while run.children and isinstance(last := run.children[-1], Run):
        run = last
        used += run.values.size
    return used


def unpack(treelet: Array, link: Link, level: int, value_bytes: int) -> Run:
    """Return the run of `level` that `link` leads to. Its arrays are views of the treelet's bytes."""
    value_offset, stored_level, count, node_count, link_count, _ = HEADER_CELL.unpack_from(treelet.data)
    link_offset = (1 + node_count) * CELL_BYTES
    if (stored_level, count) != (level, link.entry_count) or not count:
        raise MalformedTreelet(
            f"it holds {count} entries of level {stored_level}, not those its parent names"
        )
    if value_offset != link_offset + link_count * CELL_BYTES or value_offset > len(treelet):
        raise MalformedTreelet("its nodes and links overrun it")
    links = LINK_CELL.iter_unpack(treelet.data[link_offset:value_offset])
    if level:
        # These are the fields of NODE, whose own views take several times as long to make.
        masks = np.ndarray(node_count, "<u8", treelet, CELL_BYTES, CELL_BYTES)
        solid = np.logical_not(np.ndarray(node_count, "<u2", treelet, CELL_BYTES + 10, CELL_BYTES))
        child_counts = np.bitwise_count(masks)
        child_counts[solid] = 0

    # Each run is the last child of the one before.
    top: list[Run | Link] = []
    siblings, entry = top, 1
    while count:
        offset = value_offset + (entry - 1) * value_bytes
        if offset + count * value_bytes > len(treelet) or (level and entry + count > 1 + node_count):
            raise MalformedTreelet("its entries overrun it")
        values = np.ndarray((count, value_bytes), np.uint8, treelet, offset)
        if not level:
            siblings.append(Run(0, values))
            break
        rows = slice(entry - 1, entry - 1 + count)
        children: list[Run | Link] = []
        siblings.append(Run(level, values, masks[rows], solid[rows], children))
        siblings, entry, level, count = children, entry + count, level - 1, 0
        needed = sum(child_counts[rows].tobytes())
        while needed and (cell := next(links, None)):
            target, child_count, _, distance, checksum = cell
            needed -= child_count
            if target & MISSING and 0 < distance <= link.page and child_count:
                children.append(
                    Link(link.page - distance, checksum, child_count, target >> FILL_SHIFT & FILL_STEPS)
                )
            elif target == entry and not needed and not distance:
                count = child_count
            else:
                raise MalformedTreelet("one of its links leads nowhere")
        if needed:
            raise MalformedTreelet("its links don't match its nodes")
    return cast(Run, top[0])
