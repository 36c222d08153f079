"""Runs to treelet bytes, and back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from typing import cast

import numpy as np

from treeletcl.sources import Array
from treeletcl.tree.cutting import Cut, cut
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


def pack(run: Run, treelet_bytes: int, first_page: int = 0) -> Packed:
    """Pack a run into treelets that will lie at `first_page` and after, behind every page it links to.

    Links are stored as distances, so treelets that link only to each other can move as a block.
    Raises `CutThroughLink` where the run needs a cut among the entries behind one of its links.
    """
    cuts = cut(run, treelet_bytes)
    writer = _Writer(np.zeros((sum(map(_treelet_count, cuts)), treelet_bytes), np.uint8), first_page)
    links = [writer.write(each) for each in cuts]
    return Packed(writer.treelets, links, writer.used_bytes)


def _treelet_count(top: Cut) -> int:
    return 1 - top.inline + sum(_treelet_count(child) for child in top.children if isinstance(child, Cut))


@dataclass
class _Writer:
    treelets: Array
    first_page: int
    written: int = 0
    used_bytes: int = 0

    def write(self, top: Cut) -> Link:
        layers = [top]
        while layers[-1].inline and isinstance(last := layers[-1].children[-1], Cut):
            layers.append(last)
        remote = [
            [
                c if isinstance(c, Link) else self.write(c)
                for c in layer.children[: len(layer.children) - layer.inline]
            ]
            for layer in layers
        ]
        treelet, page = self.treelets[self.written], self.first_page + self.written
        node_count = sum(layer.entry_count for layer in layers if layer.run.level)
        nodes = treelet.view(NODE)
        links: list[bytes] = []
        entry = 1
        for layer, children in zip(layers, remote, strict=True):
            if layer.run.level:
                span, link_cell = slice(layer.start, layer.stop), 1 + node_count + len(links)
                _write_nodes(
                    nodes[entry : entry + layer.entry_count], layer.run, span, layer.children, link_cell
                )
            entry += layer.entry_count
            links += [
                LINK_CELL.pack(MISSING | c.fill << FILL_SHIFT, c.entry_count, 0, page - c.page, c.checksum)
                for c in children
            ]
            if layer.inline:
                links.append(LINK_CELL.pack(entry, layer.children[-1].entry_count, 0, 0, 0))
        link_offset = (1 + node_count) * CELL_BYTES
        value_offset = link_offset + len(links) * CELL_BYTES
        HEADER_CELL.pack_into(
            treelet.data, 0, value_offset, top.run.level, top.entry_count, node_count, len(links), 0
        )
        used = CELL_BYTES + top.byte_count
        values = [layer.run.values[layer.start : layer.stop].tobytes() for layer in layers]
        treelet.data[link_offset:used] = b"".join(links + values)
        self.written += 1
        self.used_bytes += used
        return Link(page, checksums(treelet[None]).item(), top.entry_count, used * FILL_STEPS // len(treelet))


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
    """Whether the nodes and links of a treelet, which kernels follow, agree with the run that `unpack` made."""
    header = treelet.view(HEADER)[0]
    cell, link_cell = 1, 1 + int(header["node_count"])
    links = treelet.view(LINK)[link_cell : link_cell + header["link_count"]]
    votes = links["target"][links["distance"] > 0] & (1 << FILL_SHIFT) - 1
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
    return link_cell == 1 + header["node_count"] + header["link_count"]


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
