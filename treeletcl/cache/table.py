"""What a cache needs from a page table, which is how kernels find pages and ask for missing ones."""

from typing import Protocol

import numpy as np

from treeletcl.arrays.types import Array, Bools, Float64s, Int64s

Pages = Int64s
Slots = Int64s
Wanted = Array
"""Distinct pages to load, most urgent first, as structs: "page", and any fields that the table adds."""

STAMP_BYTES = 4
NONE = -1
"""As a slot: the page is not resident."""
NO_SLOTS: Slots = np.empty(0, np.int64)


class PageTable(Protocol):
    """A user's pages have a `FlatTable`. A scene's table is the links inside its resident treelets."""

    device_bytes: int

    def wanted(self, pages: Pages) -> Wanted:
        """Wrap page numbers as `Wanted`, for loads that no kernel requested."""

    def take_requests(self) -> Wanted:
        """Wait for the kernels, and return the missing pages that they asked for."""

    def is_current(self, wanted: Wanted) -> Bools:
        """Return whether each request is still valid. In a tree it is not once its parent is evicted."""

    def needs(self, wanted: Wanted) -> Slots:
        """Return the slots that must not be evicted for these pages: in a tree, their parents."""

    def change(self, removed: Slots, wanted: Wanted, slots: Slots) -> None:
        """Tell kernels that the pages in `removed` are gone, and that the `wanted` ones are in `slots`."""

    def levels(self, slots: Slots) -> Int64s:
        """Return `Candidates.level`."""

    def boxes(self, slots: Slots) -> Float64s | None:
        """Return `Candidates.boxes`."""

    def clear(self) -> None:
        """Forget all pages and requests."""


class Recorder(Protocol):
    """Observes a cache, for `treeletcl.stress.record`."""

    def admitting(self, keep: Slots, used_before: float) -> None:
        """The cache is about to load pages. It will evict only slots outside `keep` last used before then."""

    def admitted(self, slots: Slots) -> None:
        """Those pages are now in `slots`."""

    def dropped(self, pages: Pages) -> None:
        """These pages were freed as obsolete, which any policy would do."""


def grown(array: Array, length: int) -> Array:
    """Return `array`, or a longer copy if it is under `length`. Zeros aren't copied, so take no memory."""
    if length <= len(array):
        return array
    longer, used = np.zeros(2 * length, array.dtype), array.nonzero()
    longer[used] = array[used]
    return longer
