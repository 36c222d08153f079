"""Streaming that never waits: one frame's requests are read in the background, and land in a later one."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from treeletcl.sources import Array
from treeletcl.streaming.cache import TreeletCache
from treeletcl.streaming.table import NONE, WANTED

_PART_BYTES = 1 << 20
"""A frame uploads the parts that were read meanwhile, so quick frames share a burst of requests."""
_PATIENCE_SECONDS = 0.0002
"""A read that is this close to done is worth a wait: it saves a frame of coarse detail."""


@dataclass(frozen=True)
class Demand:
    """What one frame asked of the pool, in treelets. It has all it needs when `requested_count` is 0."""

    requested_count: int
    used_count: int
    slot_count: int
    holds_scene: bool
    """Whether the pool has a slot for every treelet, so that no view can be too much for it."""


class FrameStreamer:
    """Serves requests between frames, and evicts nothing that the last frame used."""

    def __init__(self, cache: TreeletCache) -> None:
        self._cache = cache
        self._reader = ThreadPoolExecutor(1, "treeletcl-reader")
        self._wanted, self._fetched = np.empty(0, WANTED), np.empty((0, 0), np.uint8)
        self._reads: deque[Future[int]] = deque()
        """The parts of `_wanted` in order. Each gives the row that it ends at."""
        self._read_count = self._served_count = 0
        self._last_used = np.zeros(cache.budget.slot_count, np.int64)
        self._frame = 0
        self._header = cache.store().header

    def begin(self, upload_bytes: int) -> None:
        """Upload what has been read, within the budget."""
        cache = self._cache
        try:
            self._collect()
        except Exception:
            self._abandon()
            # An edit may have renumbered the pages under the read. The rays will ask again.
            if self._header is cache.store().header:
                raise
        first = self._served_count
        self._served_count = end = min(self._read_count, first + upload_bytes // cache.budget.treelet_bytes)
        if end > first:
            wanted, fetched = self._wanted[first:end], self._fetched[first:end]
            if not (is_current := cache.table.is_current(wanted)).all():
                wanted, fetched = wanted[is_current], fetched[is_current]
            cache.load(wanted, self._last_used, self._frame, fetched)
        cache.tick()
        self._frame = cache.now

    def end(self, upload_bytes: int) -> Demand:
        """Take the frame's requests, and start reading the most wanted."""
        cache, table = self._cache, self._cache.table
        wanted, votes = cache.requests()
        wanted = wanted.take(np.argsort(-votes.astype(np.int64), kind="stable"))
        self._last_used = cache.last_used()
        used_count = int((self._last_used[: table.resident_count] >= self._frame).sum())
        used_count += int(self._last_used[table.root] < self._frame)
        is_resident = table.find(wanted) != NONE
        if is_resident.any():
            cache.load(wanted[is_resident])
        if self._served_count == len(self._wanted):
            count = min(upload_bytes // cache.budget.treelet_bytes, table.slot_count - used_count)
            self._start(wanted.take((~is_resident).nonzero()[0][:count]))
        return Demand(len(wanted), used_count, table.slot_count, cache.holds_scene)

    def close(self) -> None:
        """Wait for the read in flight."""
        self._reader.shutdown(cancel_futures=True)

    def _start(self, wanted: Array) -> None:
        treelet_bytes = self._cache.budget.treelet_bytes
        fetched, step = np.empty((len(wanted), treelet_bytes), np.uint8), _PART_BYTES // treelet_bytes
        self._abandon()
        parts = [slice(first, min(first + step, len(wanted))) for first in range(0, len(wanted), step)]
        self._reads, self._wanted, self._fetched, self._header = (
            deque(self._reader.submit(self._read, wanted, fetched, part) for part in parts),
            wanted,
            fetched,
            self._cache.store().header,
        )

    def _collect(self) -> None:
        if self._reads:
            wait([self._reads[-1]], _PATIENCE_SECONDS)
        while self._reads and self._reads[0].done():
            self._read_count = self._reads[0].result()
            self._reads.popleft()

    def _abandon(self) -> None:
        self._reads, self._wanted, self._read_count, self._served_count = deque(), self._wanted[:0], 0, 0

    def _read(self, wanted: Array, fetched: Array, part: slice) -> int:
        wanted[part] = wanted[part].take(wanted["page"][part].argsort())
        self._cache.store().read(wanted["page"][part], wanted["checksum"][part], fetched[part])
        return int(part.stop)
