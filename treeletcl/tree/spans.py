"""Reading one level of many treelets at once, with a fixed number of array operations.

`packing.unpack` opens one treelet with all its levels, at a fraction of this fixed cost, as edits need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from treeletcl.errors import SceneFileError
from treeletcl.sources import Array
from treeletcl.tree.layout import CELL_BYTES, HEADER, LINK, MISSING, NODE, SOLID
from treeletcl.tree.runs import Link, Run, stretches
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 21
_NO_NODES, _NO_LINKS, _NONE = np.empty(0, NODE), np.empty(0, LINK), np.empty(0, np.int64)


class Spans(NamedTuple):
    """Runs of one level, each `size` entries from `entry` on, in a treelet that has `link` links before."""

    page: Array
    checksum: Array
    size: Array
    entry: Array
    link: Array

    @classmethod
    def of(cls, links: Sequence[Link]) -> Self:
        """Return the runs behind links."""
        page, checksum, size, _ = np.array(links, np.int64).reshape(-1, len(Link._fields)).T
        return cls(page, checksum, size, np.ones_like(page), np.zeros_like(page))

    def pick(self, rows: Array | slice) -> "Spans":
        """Return some of the runs."""
        return Spans(*[column[rows] for column in self])

    def require(self, store: Store, holds: Array, fault: str) -> None:
        """Name the treelet of the first run for which a condition fails."""
        if not holds.all():
            raise SceneFileError(f"{store.path} is malformed at treelet {self.page[holds.argmin()]}: {fault}")


@dataclass(frozen=True)
class Level:
    """What spans hold. `run` joins their entries, and leaves their children to `below`.

    `headers` has a row a span. `links` and `owners`, their spans, have one for each below.
    """

    run: Run
    headers: Array
    nodes: Array
    links: Array
    owners: Array
    below: Spans


@dataclass
class Tally:
    """Counts over treelets, as the header has them."""

    treelet_count: int = 0
    used_bytes: int = 0
    voxel_count: int = 0

    def add(
        self, store: Store, spans: Spans, level: int, check: Callable[[Spans, Level], None] | None = None
    ) -> None:
        """Count in some spans and all below them. Voxels' values are read only for a `check` to see."""
        step = _BATCH_BYTES // store.header.treelet_bytes
        entry_bytes = store.header.schema.value_bytes + (CELL_BYTES if level else 0)
        for first in range(0, len(spans.page), step):
            some = spans.pick(slice(first, first + step))
            top_count = int((some.entry == 1).sum())
            self.treelet_count += top_count
            self.used_bytes += top_count * CELL_BYTES + int(some.size.sum()) * entry_bytes
            if level or check:
                found = read_level(store, some, level)
                if check:
                    check(some, found)
                self.used_bytes += len(found.links) * CELL_BYTES
                self.voxel_count += found.run.own_voxel_count()
                self.add(store, found.below, level - 1, check)


def read_level(store: Store, spans: Spans, level: int) -> Level:
    """Read and check the treelets of some spans, and take out those entries."""
    treelet_bytes, width = store.header.treelet_bytes, store.header.schema.value_bytes
    rows = np.arange(len(spans.page))
    treelets = np.empty((len(rows), treelet_bytes), np.uint8)
    store.read(spans.page, spans.checksum, treelets)
    headers = np.ndarray(len(rows), HEADER, treelets, strides=treelet_bytes)
    first_link = headers["node_count"] + np.int64(1)
    last_link = first_link + headers["link_count"]
    value_starts = last_link * CELL_BYTES + (spans.entry - 1) * width
    value_ends, stops = value_starts + spans.size * width, spans.entry + spans.size
    is_named = (headers["level"] == level) & (headers["entry_count"] == spans.size)
    spans.require(store, is_named | (spans.entry > 1), "it holds other entries than its parent names")
    fits = (headers["value_offset"] == last_link * CELL_BYTES) & (value_ends <= treelet_bytes)
    spans.require(store, fits & (stops <= first_link) if level else fits, "its entries overrun it")
    values = stretches(treelets.reshape(-1), rows * treelet_bytes + value_starts, spans.size * width)
    values = values.reshape(spans.size.sum(), width)
    if not level:
        return Level(Run(0, values), headers, _NO_NODES, _NO_LINKS, _NONE, Spans(*[_NONE] * 5))

    cells, bases = treelets.reshape(-1, CELL_BYTES), rows * (treelet_bytes // CELL_BYTES)
    nodes = np.frombuffer(stretches(cells, bases + spans.entry, spans.size), NODE)
    run = Run(level, values, nodes["mask"].copy(), nodes["link"] == SOLID)
    ends = run.first_child.take(spans.size.cumsum())
    needed = ends.copy()
    needed[1:] -= ends[:-1]

    # Of the links that are left in each treelet, the first few hold the children of these nodes.
    first_link += spans.link
    left = last_link - first_link
    links = np.frombuffer(stretches(cells, bases + first_link, left), LINK)
    owners, firsts = rows.repeat(left), (left.cumsum() - left).repeat(left)
    sizes = links["entry_count"].astype(np.int64)
    before = sizes.cumsum() - sizes
    kept = (before - before.take(firsts) < needed.take(owners)).nonzero()[0]
    links, owners, sizes = links.take(kept), owners.take(kept), sizes.take(kept)
    spans.require(store, np.bincount(owners, sizes, len(rows)) == needed, "its links don't match its nodes")
    above, is_remote = spans.pick(owners), links["distance"] > 0
    leads_on = np.where(
        is_remote,
        (links["target"] >= MISSING) & (links["distance"] <= above.page) & (sizes > 0),
        (links["target"] == stops.take(owners)) & (sizes.cumsum() == ends.take(owners)),
    )
    above.require(store, leads_on, "one of its links leads nowhere")
    below = Spans(
        above.page - links["distance"],
        np.where(is_remote, links["checksum"], above.checksum),
        sizes,
        np.where(is_remote, 1, above.entry + above.size),
        np.where(is_remote, 0, above.link + kept - firsts.take(kept) + 1),
    )
    return Level(run, headers, nodes, links, owners, below)
