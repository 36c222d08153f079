"""Fetching pages before they are asked for. A scene's neighbours in the file are neighbours in space."""

import numpy as np

from treeletcl.arrays.types import Bytes, Int64s

_STEPS = np.r_[-12:0, 1:13]
"""How far from a wanted page another may be fetched with it."""
_SPARE_BYTES = 32 << 20
_ALLOWANCE = 0.4
"""Each requested page earns this much credit, each extra page costs 1, and one that is used refunds it."""


class FetchAhead:
    """Chooses extra pages for each batch, and keeps the latest in a ring until they are asked for."""

    def __init__(self, page_count: int, page_bytes: int) -> None:
        self._ring = np.empty((min(_SPARE_BYTES // page_bytes, page_count), page_bytes), np.uint8)
        self._ring_pages, self._next_row = np.full(len(self._ring), -1), 0
        self._row_of = np.zeros(page_count, np.int32)
        self._was_fetched = np.zeros(page_count, bool)
        # The upper treelets lie just before the root, and fetching them with it saves a round trip a level.
        self._credit = float(min(len(_STEPS) // 2, page_count // 32))

    def take(self, pages: Int64s, out: Bytes) -> Int64s:
        """Fill the rows of the pages that are here already. Return the indices of the others."""
        rows = self._row_of[pages]
        is_here = self._ring_pages[rows] == pages
        out[is_here], self._ring_pages[rows[is_here]] = self._ring[rows[is_here]], -1
        self._credit += _ALLOWANCE * len(pages) + np.count_nonzero(is_here)
        return np.flatnonzero(~is_here)

    def choose(self, pages: Int64s) -> Int64s:
        """Return extra pages, the nearest to these first. That fills short gaps, which merges ranges."""
        self._was_fetched[pages] = True
        near = (pages[:, None] + _STEPS).ravel()
        is_new = (near >= 0) & (near < len(self._was_fetched)) & ~self._was_fetched.take(near, mode="clip")
        extra, index = np.unique(near[is_new], return_inverse=True)
        nearness = np.bincount(index, np.tile(1 / _STEPS**2, len(pages))[is_new])
        extra = extra[np.argsort(-nearness)[: min(int(self._credit), len(self._ring))]]
        self._was_fetched[extra] = True
        self._credit -= len(extra)
        return extra

    def keep(self, pages: Int64s, data: Bytes) -> None:
        """Keep extra pages, replacing the oldest."""
        rows = (self._next_row + np.arange(len(pages))) % len(self._ring)
        self._ring[rows], self._ring_pages[rows], self._row_of[pages] = data, pages, rows
        self._next_row += len(pages)
