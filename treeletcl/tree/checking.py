"""Checking a whole scene file."""

from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.types import Array, Bools, Int64s
from treeletcl.display.progress import ProgressOption, progress_bar
from treeletcl.errors import SceneFileError
from treeletcl.files.addresses import AnyLocation
from treeletcl.process.heap import keep_freed_memory
from treeletcl.tree.header import BadHeader
from treeletcl.tree.levels import Tally, malformed
from treeletcl.tree.opening import open_store
from treeletcl.tree.runs import root_links
from treeletcl.tree.store import Store


@dataclass(frozen=True)
class VerifyReport:
    """What a sound file holds. `unused_bytes` are pages of earlier states, which `compact` reclaims."""

    voxel_count: int
    treelet_count: int
    unused_bytes: int


def verify(path: AnyLocation, *, progress: ProgressOption = None) -> VerifyReport:
    """Check both copies of the header, every treelet's checksum and structure, and the header's totals.

    Raises `SceneFileError`, naming the first fault. Needs no device.
    """
    keep_freed_memory()
    with open_store(path) as store, progress_bar(progress, "verifying") as report:
        header = store.header
        for copy in store.header_copies():
            if isinstance(copy, BadHeader):
                raise SceneFileError(
                    f"{store.path} has one damaged copy of its header. The other is intact, so it still "
                    "opens; `treeletcl compact` rewrites both"
                )
        tally, is_seen = Tally(), np.zeros(header.page_count, bool)

        def check(links: Array) -> None:
            _check_parents(store, links["page"][links["quad"] == 1], is_seen)
            report("verifying", tally.treelet_count, header.treelet_count)

        tally.add_subtrees(store, root_links(header.root), header.depth, check)
        for name, total in vars(tally).items():
            if total != getattr(header, name):
                raise SceneFileError(
                    f"{store.path} is malformed: its {name} is {total}, "
                    f"and its header says {getattr(header, name)}"
                )
    unused_bytes = (header.page_count - header.live_page_count) * header.treelet_bytes
    return VerifyReport(header.voxel_count, header.treelet_count, unused_bytes)


def _check_parents(store: Store, pages: Int64s, is_seen: Bools) -> None:
    """Raise if two links lead to one page, among these or with one that `is_seen` before."""
    is_first = np.zeros(len(pages), bool)
    is_first[np.unique(pages, return_index=True)[1]] = True
    if (is_shared := ~is_first | is_seen.take(pages)).any():
        raise malformed(store, pages[is_shared.argmax()], "it has two parents")
    is_seen[pages] = True
