"""Reading one level of many treelets at once. All reading of entries on the host comes through here."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.errors import SceneFileError
from treeletcl.process.threads import in_parts
from treeletcl.tree import layout
from treeletcl.tree.decoding import FAULTS, decode
from treeletcl.tree.layout import BLOCK, HEADER, QUAD_BYTES
from treeletcl.tree.runs import SPAN, Run, arrays, blank, root_links, take
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 22
_THREAD_TREELETS = 32


class Level(NamedTuple):
    """The entries behind some links. Their children are all links, and `owners` has the index of the link
    that each was found behind. `used_bytes` is what the entries and those links take in their treelets."""

    run: Run
    owners: Array
    used_bytes: int


def malformed(store: Store, page: int, fault: str) -> SceneFileError:
    """Return the error for a treelet that contradicts itself or the link to it."""
    return SceneFileError(f"{store.path} is malformed at treelet {page}: {fault}")


def read_level(store: Store, links: Array, level: int, *, with_values: bool = True) -> Level:
    """Read, check and decode the runs behind links of one level. Without values, those have no bytes."""
    schema, treelet_bytes, counts = store.header.schema, store.header.treelet_bytes, links["entry_count"]
    sizes = counts.tolist()
    rows, largest = [0, *itertools.accumulate(sizes)], max(sizes, default=0)
    if largest > layout.most_entries(treelet_bytes, schema.value_bytes):
        raise malformed(store, links["page"][counts.argmax()], "its entries overrun it")
    run = blank(level, rows[-1], schema.value_bytes if with_values else 0)
    columns, results = layout.columns(schema), {}

    def work(part: slice) -> None:
        some, out = links[part], take(run, slice(rows[part.start], rows[part.stop]))
        treelets = np.empty((len(some), treelet_bytes), np.uint8)
        store.read(some["page"], some["checksum"], treelets)
        most = treelet_bytes // QUAD_BYTES * len(some) if level else 0
        if len(some) > 1:
            most = min(most, int(treelets.view(HEADER)[:, 0]["link_count"].sum()))
        below, items = np.empty(most, SPAN), np.empty(2 * (largest + BLOCK), np.uint32)
        fault, index, link_count, used_bytes = decode(
            treelets,
            treelets.view(np.uint32),
            some,
            level,
            schema.value_bytes,
            columns,
            arrays(out),
            below,
            items,
        )
        if fault:
            raise malformed(store, some["page"][index], FAULTS[fault])
        results[part.start] = below[:link_count], below["row"][:link_count] + part.start, used_bytes

    in_parts(work, len(links), _THREAD_TREELETS)
    belows, owners, used = zip(*(results[start] for start in sorted(results)), strict=True)
    if level:
        below = belows[0] if len(belows) == 1 else np.concatenate(belows)
        below["row"] = 0
        run.children = Run.linked(level - 1, run.values.shape[1], below)
    return Level(run, np.concatenate(owners), sum(used))


def read_root(store: Store) -> Run:
    """Return the root, with links to its children."""
    return read_level(store, root_links(store.header.root), store.header.depth).run


def batch_starts(store: Store, links: Array) -> Array:
    """Return where to part links so that each part takes a bounded memory to read. The first starts at 0."""
    header = store.header
    sizes = links["entry_count"] * (header.schema.value_bytes + QUAD_BYTES) + header.treelet_bytes
    starts: Array = np.diff((sizes.cumsum() - sizes) // _BATCH_BYTES, prepend=-1).nonzero()[0]
    return starts


def batches(store: Store, links: Array) -> Iterator[slice]:
    """Yield the parts that `batch_starts` gives."""
    return itertools.starmap(slice, itertools.pairwise([*batch_starts(store, links).tolist(), len(links)]))


@dataclass
class Tally:
    """Counts over treelets, as the header has them."""

    treelet_count: int = 0
    used_bytes: int = 0
    voxel_count: int = 0

    def read(self, store: Store, links: Array, level: int, *, with_values: bool = True) -> Level:
        """Read the runs behind links, and count in their treelets and bytes."""
        found = read_level(store, links, level, with_values=with_values)
        self.treelet_count += int(np.count_nonzero(links["quad"] == 1))
        self.used_bytes += found.used_bytes
        return found

    def add(
        self, store: Store, links: Array, level: int, check: Callable[[Array], None] | None = None
    ) -> None:
        """Count in the runs behind links and all below them. Only with a `check` are values decoded."""
        for part in batches(store, links):
            run = self.read(store, links[part], level, with_values=check is not None).run
            if check:
                check(links[part])
            self.voxel_count += run.own_voxel_count()
            self.add(store, run.below.links, level - 1, check)
