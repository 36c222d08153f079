"""Streaming that never waits: one frame's requests are read in the background, and land in a later one."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from treeletcl.sources import Array
from treeletcl.streaming.cache import TreeletCache
from treeletcl.streaming.table import NONE, WANTED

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
        self._wanted = np.empty(0, WANTED)
        self._reading: Future[Array] | None = None
        self._last_used = np.zeros(cache.budget.slot_count, np.int64)
        self._frame = 0
        self._header = cache.store().header

    def begin(self, upload_bytes: int) -> None:
        """Upload what has been read, within the budget."""
        cache = self._cache
        if self._reading and wait([self._reading], _PATIENCE_SECONDS).done:
            reading, self._reading = self._reading, None
            # An edit may have renumbered the pages under the read. The rays will ask again.
            if self._header is cache.store().header or not reading.exception():
                fetched = reading.result()
                rows = cache.table.is_current(self._wanted).nonzero()[0]
                rows = rows[: upload_bytes // cache.budget.treelet_bytes]
                fetched = fetched if len(rows) == len(fetched) else fetched[rows]
                cache.load(self._wanted[rows], self._last_used, self._frame, fetched)
        cache.tick()
        self._frame = cache.now

    def end(self, upload_bytes: int) -> Demand:
        """Take the frame's requests, and start reading the most wanted."""
        cache, table = self._cache, self._cache.table
        wanted = cache.requests()
        self._last_used = cache.last_used()
        used_count = int((self._last_used[: table.resident_count] >= self._frame).sum())
        used_count += int(self._last_used[table.root] < self._frame)
        is_resident = table.find(wanted) != NONE
        cache.load(wanted[is_resident])
        count = min(upload_bytes // cache.budget.treelet_bytes, table.slot_count - used_count)
        if not self._reading and count and not is_resident.all():
            self._wanted, self._header = wanted[~is_resident][:count], cache.store().header
            self._reading = self._reader.submit(self._read, self._wanted)
        holds_scene = table.slot_count >= cache.store().header.treelet_count
        return Demand(len(wanted), used_count, table.slot_count, holds_scene)

    def close(self) -> None:
        """Wait for the read in flight."""
        self._reader.shutdown()

    def _read(self, wanted: Array) -> Array:
        treelets = np.empty((len(wanted), self._cache.budget.treelet_bytes), np.uint8)
        order = wanted["page"].argsort()
        self._cache.read(wanted[order], treelets, order)
        return treelets
