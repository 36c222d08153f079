"""What a cache needs from a page table, which is how kernels find pages and ask for missing ones."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]
Slots = NDArray[np.int64]
Wanted = NDArray[Any]
"""Distinct pages to load, the most wanted first: structs with a "page", and any fields of the table."""

STAMP_BYTES = 4
NONE = -1
"""In place of a slot."""
NO_SLOTS: Slots = np.empty(0, np.int64)


class PageTable(Protocol):
    """A user's pages have a `FlatTable`. A scene's table is the links inside its resident treelets."""

    device_bytes: int

    def wanted(self, pages: Pages) -> Wanted:
        """Describe pages that the host asks for by number."""

    def take_requests(self) -> Wanted:
        """Wait for the kernels, and return the missing pages that they asked for."""

    def is_current(self, wanted: Wanted) -> NDArray[np.bool_]:
        """Return whether each page, asked for some time ago, can still be entered in the table."""

    def needs(self, wanted: Wanted) -> Slots:
        """Return the slots that must not be evicted to make room for these pages."""

    def change(self, removed: Slots, wanted: Wanted, slots: Slots) -> None:
        """Tell kernels that the pages in `removed` are gone, and that the `wanted` ones are in `slots`."""

    def levels(self, slots: Slots) -> NDArray[np.int64]:
        """Return `Candidates.level`."""

    def boxes(self, slots: Slots) -> NDArray[np.float64] | None:
        """Return `Candidates.boxes`."""

    def clear(self) -> None:
        """Forget all pages and requests."""


def grown(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Return a mostly zero array with room for `length` elements. Its zeros take no memory until written."""
    if length <= len(array):
        return array
    longer, used = np.zeros(2 * length, array.dtype), array.nonzero()
    longer[used] = array[used]
    return longer
