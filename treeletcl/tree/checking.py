"""Checking a whole scene file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.errors import SceneFileError
from treeletcl.files import StrPath
from treeletcl.tree.header import BadHeader
from treeletcl.tree.packing import points_at_children, used_bytes
from treeletcl.tree.runs import Link, Run
from treeletcl.tree.store import Store

_BATCH = 64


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
    with Store(path) as store:
        header = store.header
        for copy in store.header_copies():
            if isinstance(copy, BadHeader):
                raise SceneFileError(
                    f"{path} has one damaged copy of its header. The other is intact, so it still opens; "
                    "`treeletcl compact` rewrites both"
                )
        tally = _Tally(store, progress)
        tally.add([header.root], header.depth)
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
        self._seen = np.zeros(self.store.header.page_count, bool)

    def add(self, links: Sequence[Link], level: int) -> None:
        for first in range(0, len(links), _BATCH):
            batch = links[first : first + _BATCH]
            for link, treelet in zip(batch, self.store.treelets(batch), strict=True):
                run = self.store.unpack(treelet, link, level)
                fault = "has two parents" if self._seen[link.page] else None
                if not points_at_children(treelet, run):
                    fault = "has nodes that don't point at their children"
                if fault:
                    raise SceneFileError(f"{self.store.path} is malformed: treelet {link.page} {fault}")
                self._seen[link.page] = True
                self.treelet_count += 1
                self.used_bytes += used_bytes(treelet, run)
                self.voxel_count += run.voxel_count()
                self._add_below(run)
            if self.progress:
                self.progress("verifying", self.treelet_count, self.store.header.treelet_count)

    def _add_below(self, run: Run) -> None:
        self.add([child for child in run.children if isinstance(child, Link)], run.level - 1)
        if run.children and isinstance(inline := run.children[-1], Run):
            self._add_below(inline)
