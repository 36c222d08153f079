"""Reading the entries behind many links of one level at once. The host reads entries in no other way."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treeletcl.arrays.types import Array, Int64s
from treeletcl.errors import SceneFileError
from treeletcl.process.threads import in_parts
from treeletcl.tree import layout
from treeletcl.tree.decoding import FAULTS, decode
from treeletcl.tree.layout import BLOCK, HEADER, QUAD_BYTES
from treeletcl.tree.runs import RUN_LINK, Run, blank, root_links, take
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 22
_MIN_TREELETS_A_THREAD = 32


class Level(NamedTuple):
    """The entries behind some links."""

    run: Run
    """Its children are all links."""
    parent_links: Int64s
    """For each of those, the index of the link that it was found behind."""
    used_bytes: int
    """What the entries and their links take in their treelets."""


def malformed(store: Store, page: int, fault: str) -> SceneFileError:
    """Return the error for a treelet that contradicts itself or the link to it."""
    return SceneFileError(f"{store.path} is malformed at treelet {page}: {fault}")


def read_level(store: Store, links: Array, level: int, *, with_values: bool = True) -> Level:
    """Read, check and decode the runs behind `RUN_LINK`s of a level. Without values, each has 0 bytes."""
    schema, treelet_bytes, counts = store.header.schema, store.header.treelet_bytes, links["entry_count"]
    sizes = counts.tolist()
    rows, largest = [0, *itertools.accumulate(sizes)], max(sizes, default=0)
    if largest > layout.max_entries(treelet_bytes, schema.value_bytes):
        raise malformed(store, links["page"][counts.argmax()], "its entries overrun it")
    run = blank(level, rows[-1], schema.value_bytes if with_values else 0)
    columns, results = layout.columns(schema), {}

    def read_part(part: slice) -> None:
        own, out = links[part], take(run, slice(rows[part.start], rows[part.stop])).flat()
        treelets = np.empty((len(own), treelet_bytes), np.uint8)
        store.read(own["page"], own["checksum"], treelets)
        capacity = treelet_bytes // QUAD_BYTES * len(own) if level else 0
        if len(own) > 1:  # For one treelet, counting its links would cost more than the memory.
            capacity = min(capacity, int(treelets.view(HEADER)[:, 0]["link_count"].sum()))
        child_links, items = np.empty(capacity, RUN_LINK), np.empty(2 * (largest + BLOCK), np.uint32)
        fault, index, count, used_bytes = decode(
            treelets,
            treelets.view(np.uint32),
            own,
            level,
            schema.value_bytes,
            columns,
            out,
            child_links,
            items,
        )
        if fault:
            raise malformed(store, own["page"][index], FAULTS[fault])
        results[part.start] = child_links[:count], child_links["row"][:count] + part.start, used_bytes

    in_parts(read_part, len(links), _MIN_TREELETS_A_THREAD)
    child_links, parent_links, used_bytes = zip(*(results[start] for start in sorted(results)), strict=True)
    if level:
        joined = child_links[0] if len(child_links) == 1 else np.concatenate(child_links)
        joined["row"] = 0
        run.children = Run.linked(level - 1, run.values.shape[1], joined)
    return Level(run, np.concatenate(parent_links), sum(used_bytes))


def read_root(store: Store) -> Run:
    """Return the root, with links to its children."""
    return read_level(store, root_links(store.header.root), store.header.depth).run


def batch_starts(store: Store, links: Array) -> Int64s:
    """Split links into batches that take about _BATCH_BYTES to read, and return the index of each's first."""
    header = store.header
    sizes = links["entry_count"] * (header.schema.value_bytes + QUAD_BYTES) + header.treelet_bytes
    starts: Int64s = np.diff((sizes.cumsum() - sizes) // _BATCH_BYTES, prepend=-1).nonzero()[0]
    return starts


def batches(store: Store, links: Array) -> Iterator[slice]:
    """Yield the batches of `batch_starts` as slices."""
    return itertools.starmap(slice, itertools.pairwise([*batch_starts(store, links).tolist(), len(links)]))


@dataclass
class Tally:
    """Adds up the header's totals, over the treelets that are read through it."""

    treelet_count: int = 0
    used_bytes: int = 0
    voxel_count: int = 0

    def read(self, store: Store, links: Array, level: int, *, with_values: bool = True) -> Level:
        """Do `read_level`, and count the treelets and bytes, but no voxels."""
        found = read_level(store, links, level, with_values=with_values)
        self.treelet_count += int(np.count_nonzero(links["quad"] == 1))
        self.used_bytes += found.used_bytes
        return found

    def add_subtrees(
        self, store: Store, links: Array, level: int, check: Callable[[Array], None] | None = None
    ) -> None:
        """Count the runs behind links and all below them. With a `check` of each batch, decode values too."""
        for part in batches(store, links):
            run = self.read(store, links[part], level, with_values=check is not None).run
            if check:
                check(links[part])
            self.voxel_count += run.own_voxel_count()
            self.add_subtrees(store, run.below.links, level - 1, check)
