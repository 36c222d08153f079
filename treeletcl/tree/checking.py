"""Checking a whole scene file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from treeletcl.errors import SceneFileError
from treeletcl.files import StrPath
from treeletcl.heap import keep_freed_memory
from treeletcl.tree.header import BadHeader
from treeletcl.tree.layout import VOTES
from treeletcl.tree.packing import pointers
from treeletcl.tree.spans import Spans, read_level
from treeletcl.tree.store import Store

_BATCH_BYTES = 1 << 21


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
        tally = _Tally(store, progress)
        tally.add(Spans.of(header.root), header.depth)
        for name in ("treelet_count", "used_bytes", "voxel_count"):
            if getattr(tally, name) != getattr(header, name):
                raise SceneFileError(
                    f"{path} is malformed: its {name} is {getattr(tally, name)}, "
                    f"and its header says {getattr(header, name)}"
                )
    unused_bytes = (header.page_count - header.treelet_count) * header.treelet_bytes
    return VerifyReport(header.voxel_count, header.treelet_count, unused_bytes)


@dataclass
class _Tally:
    store: Store
    progress: Callable[[str, int, int | None], None] | None
    treelet_count: int = 0
    used_bytes: int = 0
    voxel_count: int = 0

    def __post_init__(self) -> None:
        self._numbers = np.zeros(self.store.header.page_count, np.uint32)
        """For each page, how many treelets had been met with it; zero until then."""

    def add(self, spans: Spans, level: int) -> None:
        step = _BATCH_BYTES // self.store.header.treelet_bytes
        for first in range(0, len(spans.page), step):
            self.add(self._check(spans.pick(slice(first, first + step)), level), level - 1)
            if self.progress:
                self.progress("verifying", self.treelet_count, self.store.header.treelet_count)

    def _check(self, spans: Spans, level: int) -> Spans:
        """Check and count what reading leaves alone but kernels follow, and return the spans below."""
        store, found = self.store, read_level(self.store, spans, level)
        run, links, owners, below = found.run, found.links, found.owners, found.below
        tops = spans.pick((spans.entry == 1).nonzero()[0])
        numbers = np.arange(self.treelet_count, self.treelet_count + len(tops.page)) + 1
        is_new = self._numbers.take(tops.page) == 0
        self._numbers[tops.page] = numbers
        tops.require(store, is_new & (self._numbers.take(tops.page) == numbers), "it has two parents")

        link_counts, is_inline = np.bincount(owners, minlength=len(spans.page)), below.entry > 1
        ends_here = np.bincount(owners, is_inline, len(spans.page)) == 0
        is_whole = ~ends_here | (spans.link + link_counts == found.headers["link_count"])
        spans.require(store, is_whole & (found.headers["stamp"] == 0), "its header has stray content")
        is_clean = (links["stamp"] == 0) & (is_inline | (links["target"] & VOTES == 0))
        spans.pick(owners).require(store, is_clean, "one of its links has stray content")
        if level:
            cells = spans.link + found.headers["node_count"] + 1 - (link_counts.cumsum() - link_counts)
            expected = pointers(
                run, below.size.cumsum() - below.size, cells.take(owners) + np.arange(len(owners))
            )
            is_right = np.logical_and.reduceat(
                found.nodes.view("<i8")[1::2] == expected, spans.size.cumsum() - spans.size
            )
            spans.require(store, is_right, "its nodes don't point at their children")
        self.treelet_count += len(tops.page)
        self.used_bytes += int(found.value_ends.sum(where=ends_here))
        self.voxel_count += run.own_voxel_count()
        return below
