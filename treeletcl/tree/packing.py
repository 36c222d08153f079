"""Runs to treelet bytes, and back."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from treeletcl.sources import Array
from treeletcl.tree.cutting import Cut, OpenLink, cut
from treeletcl.tree.layout import (
    CELL_BYTES,
    FILL_SHIFT,
    FILL_STEPS,
    HEADER,
    HEADER_CELL,
    LINK,
    LINK_CELL,
    MISSING,
    NODE,
    SOLID,
    VOTES,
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
    treelets = np.zeros((sum(map(len, generations)), treelet_bytes), np.uint8)
    links: list[Link] = []
    row = used_bytes = 0
    for generation in reversed(generations):
        block, page, children = treelets[row : row + len(generation)], first_page + row, iter(links)
        used = [_write(block[i], page + i, layers, children) for i, layers in enumerate(generation)]
        links = [
            Link(page + i, checksum, generation[i][0].entry_count, used[i] * FILL_STEPS // treelet_bytes)
            for i, checksum in enumerate(checksums(block).tolist())
        ]
        row, used_bytes = row + len(generation), used_bytes + sum(used)
    return Packed(treelets, links, used_bytes)


def _layers(top: Cut) -> list[Cut]:
    """The cuts that share one treelet."""
    layers = [top]
    while layers[-1].inline and isinstance(last := layers[-1].children[-1], Cut):
        layers.append(last)
    return layers


def _remote(layers: Sequence[Cut]) -> list[Cut | Link]:
    return [child for layer in layers for child in layer.children[: len(layer.children) - layer.inline]]


def _write(treelet: Array, page: int, layers: list[Cut], written: Iterator[Link]) -> int:
    """Fill one treelet, and return the bytes used. `written` gives the links to the cuts below, in order."""
    node_count = sum(layer.entry_count for layer in layers if layer.run.level)
    links: list[bytes] = []
    entry = 1
    for layer in layers:
        if layer.run.level:
            nodes, span = (
                treelet.view(NODE)[entry : entry + layer.entry_count],
                slice(layer.start, layer.stop),
            )
            _write_nodes(nodes, layer.run, span, layer.children, 1 + node_count + len(links))
        entry += layer.entry_count
        for child in _remote([layer]):
            to = child if isinstance(child, Link) else next(written)
            links.append(
                LINK_CELL.pack(
                    MISSING | to.fill << FILL_SHIFT, to.entry_count, 0, page - to.page, to.checksum
                )
            )
        if layer.inline:
            links.append(LINK_CELL.pack(entry, layer.children[-1].entry_count, 0, 0, 0))
    top, link_offset = layers[0], (1 + node_count) * CELL_BYTES
    value_offset, used = link_offset + len(links) * CELL_BYTES, CELL_BYTES + top.byte_count
    HEADER_CELL.pack_into(
        treelet.data, 0, value_offset, top.run.level, top.entry_count, node_count, len(links), 0
    )
    values = [layer.run.values[layer.start : layer.stop].tobytes() for layer in layers]
    treelet.data[link_offset:used] = b"".join(links + values)
    return used


def _write_nodes(
    nodes: Array, run: Run, span: slice, children: Sequence[Cut | Run | Link], link_cell: int
) -> None:
    nodes["mask"] = run.masks[span]
    if not children:
        return
    first = run.first_child[span]
    counts = (child.entry_count for child in children[:-1])
    places = np.array(list(itertools.accumulate(counts, initial=first.item(0))))
    link = places.searchsorted(first, "right") - 1
    has_children = ~run.solid[span]
    nodes["first"] = (first - places.take(link)) * has_children
    nodes["link"] = (link + link_cell) * has_children


def used_bytes(treelet: Array, run: Run) -> int:
    """Return how much of a treelet is not padding, given the run that `unpack` made of it."""
    used: int = HEADER_CELL.unpack_from(treelet.data)[0] + run.values.size
    while run.children and isinstance(last := run.children[-1], Run):
        run = last
        used += run.values.size
    return used


def points_at_children(treelet: Array, run: Run) -> bool:
    """Whether the nodes and links of a treelet, which kernels follow, agree with what `unpack` made."""
    header = treelet.view(HEADER)[0]
    cell, link_cell = 1, 1 + int(header["node_count"])
    links = treelet.view(LINK)[link_cell : link_cell + header["link_count"]]
    votes = links["target"][links["distance"] > 0] & VOTES
    if (
        header["stamp"]
        or links["stamp"].any()
        or votes.any()
        or (links["target"][links["distance"] > 0] < MISSING).any()
    ):
        return False
    while run.level:
        expected = np.zeros(run.entry_count, NODE)
        _write_nodes(expected, run, slice(run.entry_count), run.children, link_cell)
        if expected.tobytes() != treelet.view(NODE)[cell : cell + run.entry_count].tobytes():
            return False
        cell, link_cell = cell + run.entry_count, link_cell + len(run.children)
        if not run.children or not isinstance(inline := run.children[-1], Run):
            break
        run = inline
    return link_cell == 1 + int(header["node_count"]) + int(header["link_count"])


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
    all_nodes = treelet[:link_offset].view(NODE)
    links = LINK_CELL.iter_unpack(treelet[link_offset:value_offset].tobytes())

    # Each run is the last child of the one before.
    top: list[Run | Link] = []
    siblings, entry = top, 1
    while count:
        offset = value_offset + (entry - 1) * value_bytes
        if offset + count * value_bytes > len(treelet) or (level and entry + count > len(all_nodes)):
            raise MalformedTreelet("its entries overrun it")
        values = treelet[offset : offset + count * value_bytes].reshape(count, value_bytes)
        if not level:
            siblings.append(Run(0, values))
            break
        nodes = all_nodes[entry : entry + count]
        children: list[Run | Link] = []
        siblings.append(run := Run(level, values, nodes["mask"], nodes["link"] == SOLID, children))
        siblings, entry, level, count = children, entry + count, level - 1, 0
        needed = run.first_child.item(-1)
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
