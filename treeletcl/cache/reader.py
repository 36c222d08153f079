"""Reading pages in the background, straight into the memory that the pool sends from."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeletcl.cache.table import Pages, Wanted, grown
from treeletcl.pool import SlotPool, Staged
from treeletcl.threads import THREAD_COUNT

Source = Callable[[Pages, Mapping[str, NDArray[Any]]], object]
"""``read(pages, rows)`` fills ``rows[stream]``, which has a row for each of `pages`."""

_THREADS = 8
"""More than a small machine has cores, since reads may wait for a disk or a server."""
_LEAST_READ_SECONDS = 250e-6
"""Starting and sending a read costs the caller about a quarter of this, so shorter ones are not split."""
_RETRY_READS = 16
_READING, _FAILED = 1, 2


@dataclass(eq=False)
class Read:
    """One call of the source. Row ``i`` of the result holds page ``wanted[order[i]]``."""

    wanted: Wanted
    order: NDArray[np.intp]
    is_fresh: NDArray[np.bool_]
    """False for a page that was invalidated after the read began."""
    result: Future[Staged]

    def discard(self) -> None:
        """Give the rows back, now or when the read ends."""
        if not self.result.cancel():
            self.result.add_done_callback(lambda done: None if done.exception() else done.result().release())


class Reader:
    """The reads in flight, oldest first. A read stays in flight, finished or not, until `end` is called."""

    def __init__(self, source: Source, pool: SlotPool, page_count: int) -> None:
        self._source, self._pool = source, pool
        self._threads = ThreadPoolExecutor(_THREADS, "treeletcl-reader")
        self._reads: list[Read] = []
        self._state = np.zeros(page_count, np.uint8)
        self._page_seconds = math.inf
        """What a page took lately. Until that is known, reads are split over all threads."""

    @property
    def page_count(self) -> int:
        """How many pages are in flight."""
        return sum(len(read.wanted) for read in self._reads)

    def grow(self, page_count: int) -> None:
        """Make room for higher page numbers."""
        self._state = grown(self._state, page_count)

    def is_reading(self, pages: Pages) -> NDArray[np.bool_]:
        """Return whether each page is in flight."""
        reading: NDArray[np.bool_] = self._state[pages] == _READING
        return reading

    def start(self, wanted: Wanted) -> None:
        """Start reading pages that are not in flight, in their order."""
        has_failed = self._state[wanted["page"]] == _FAILED
        if has_failed.any():
            # One bad page fails its whole read. Each retry splits those pages further, so the good ones load.
            self._start(wanted[has_failed], _RETRY_READS)
            wanted = wanted[~has_failed]
        if len(wanted):
            is_slow = self._page_seconds > _LEAST_READ_SECONDS
            worthwhile = len(wanted) * self._page_seconds / _LEAST_READ_SECONDS
            self._start(wanted, int(min(worthwhile, _THREADS if is_slow else THREAD_COUNT)))

    def finished(self, page_count: int, patience: float) -> list[Read]:
        """Return the oldest finished reads that cover `page_count` pages, waiting `patience` seconds."""
        if patience and self._reads:
            wait([read.result for read in self._reads], patience)
        reads = []
        for read in self._reads:
            if page_count > 0 and read.result.done():
                reads.append(read)
                page_count -= len(read.wanted)
        return reads

    def end(self, read: Read, failed: bool = False) -> None:
        """Take a read out of flight, so that its pages can be read again."""
        self._reads.remove(read)
        self._state[read.wanted["page"][read.is_fresh]] = _FAILED if failed else 0

    def invalidate(self, pages: Pages) -> None:
        """Have the reads in flight not deliver these pages."""
        if len(pages := pages[self.is_reading(pages)]):
            self._state[pages] = 0
            for read in self._reads:
                read.is_fresh &= self.is_reading(read.wanted["page"])

    def clear(self) -> None:
        """Give up all reads."""
        for read in self._reads.copy():
            self.end(read)
            read.discard()

    def close(self) -> None:
        """Give up all reads, and wait for the calls of the source that have begun."""
        self.clear()
        self._threads.shutdown()

    def _start(self, wanted: Wanted, read_count: int) -> None:
        step = min(-(-len(wanted) // max(read_count, 1)), self._pool.stage_capacity)
        for first in range(0, len(wanted), step):
            some = wanted[first : first + step]
            order = some["page"].argsort()  # A file is read fastest in its own order.
            result = self._threads.submit(self._read, some["page"][order])
            self._reads.append(Read(some, order, np.ones(len(some), bool), result))
        self._state[wanted["page"]] = _READING

    def _read(self, pages: Pages) -> Staged:
        staged = self._pool.stage(len(pages))
        try:
            started = time.perf_counter()
            self._source(pages, staged.rows)
        except BaseException:
            staged.release()
            raise
        self._page_seconds = (time.perf_counter() - started) / len(pages)
        return staged
