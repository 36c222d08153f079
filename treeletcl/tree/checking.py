"""Checking a whole scene file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from treeletcl.errors import SceneFileError
from treeletcl.files import StrPath
from treeletcl.groups import ranges
from treeletcl.heap import keep_freed_memory
from treeletcl.sources import Array
from treeletcl.tree.header import BadHeader
from treeletcl.tree.layout import VOTES
from treeletcl.tree.packing import pointers
from treeletcl.tree.spans import Level, Spans, Tally
from treeletcl.tree.store import Store


@dataclass(frozen=True)
class VerifyReport:
    """What a sound file holds. `unused_bytes` are pages of earlier states, which `compact` reclaims."""

    voxel_count: int
    treelet_count: int
    unused_bytes: int


def verify(path: StrPath, *, progress: Callable[[str, int, int | None], None] | None = None) -> VerifyReport:
    """Check both copies of the header, every treelet's checksum and structure, and the header's totals.

    Raises `SceneFileError`, naming the first fault. Needs no device.
    """
    keep_freed_memory()
    with Store(path) as store:
        header = store.header
        for copy in store.header_copies():
            if isinstance(copy, BadHeader):
                raise SceneFileError(
                    f"{path} has one damaged copy of its header. The other is intact, so it still opens; "
                    "`treeletcl compact` rewrites both"
                )
        tally, is_seen = Tally(), np.zeros(header.page_count, bool)

        def check(spans: Spans, found: Level) -> None:
            _check_parents(store, spans.pick((spans.entry == 1).nonzero()[0]), is_seen)
            _check_pointers(store, spans, found)
            if progress:
                progress("verifying", tally.treelet_count, header.treelet_count)

        tally.add(store, Spans.of([header.root]), header.depth, check)
        for name, total in vars(tally).items():
            if total != getattr(header, name):
                raise SceneFileError(
                    f"{path} is malformed: its {name} is {total}, and its header says {getattr(header, name)}"
                )
    unused_bytes = (header.page_count - header.treelet_count) * header.treelet_bytes
    return VerifyReport(header.voxel_count, header.treelet_count, unused_bytes)


def _check_parents(store: Store, tops: Spans, is_seen: Array) -> None:
    is_first = np.zeros(len(tops.page), bool)
    is_first[np.unique(tops.page, return_index=True)[1]] = True
    tops.require(store, is_first & ~is_seen.take(tops.page), "it has two parents")
    is_seen[tops.page] = True


def _check_pointers(store: Store, spans: Spans, found: Level) -> None:
    """Check what reading leaves alone, but kernels follow."""
    links, owners, below = found.links, found.owners, found.below
    link_counts, is_inline = np.bincount(owners, minlength=len(spans.page)), below.entry > 1
    goes_on = np.bincount(owners, is_inline, len(spans.page)) > 0
    is_whole = goes_on | (spans.link + link_counts == found.headers["link_count"])
    spans.require(store, is_whole & (found.headers["stamp"] == 0), "its header has stray content")
    is_clean = (links["stamp"] == 0) & (is_inline | (links["target"] & VOTES == 0))
    spans.pick(owners).require(store, is_clean, "one of its links has stray content")
    if found.run.level:
        cells = ranges(spans.link + found.headers["node_count"] + 1, link_counts)
        is_right = found.nodes.view("<i8")[1::2] == pointers(found.run, below.size, cells)
        is_right = np.logical_and.reduceat(is_right, spans.size.cumsum() - spans.size)
        spans.require(store, is_right, "its nodes don't point at their children")
