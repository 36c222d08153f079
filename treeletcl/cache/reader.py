"""Reading pages in the background, straight into the memory that the pool sends from.

Each time that a thread takes the GIL it can delay the frame by 50 microseconds or more. So reads are few
and long, and the threads run almost no Python beyond the source itself.
"""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue

import numpy as np

from treeletcl.arrays.types import Array, Bools
from treeletcl.cache.table import Pages, Wanted, grown
from treeletcl.pool import SlotPool, Staged
from treeletcl.pool.staged import refuse_replaced, refuse_returned

Source = Callable[[Pages, Mapping[str, Array]], object]
"""``read(pages, rows)`` fills ``rows[stream]``, which has a row for each of `pages`."""

_THREADS = 8
"""More than a small machine's cores, since reads may block on a disk or a server."""
_MIN_CALL_SECONDS = 0.0008
"""A read is split among threads only if each call of the source would still take this long."""
_FAST_SOURCE_THREADS = 4
"""For a source that reads from memory. More threads lose more to the GIL than they gain."""
_SLOW_SECONDS = 0.03
"""A batch that would take one thread this long becomes several reads, each uploaded when it ends."""
_RETRY_READS = 16
"""The pages of a failed read are retried as this many reads."""
_IDLE, _READING, _FAILED, _URGENT = range(4)
"""A page's state. It is `_URGENT` only within `prefer`."""

_Jobs = SimpleQueue[Callable[[], None] | None]


class Read:
    """Pages that are read into one staging block, by `call_count` parallel calls of the source.

    Row ``i`` of `staged` holds page ``wanted[order[i]]``.
    """

    staged: Staged

    def __init__(self, wanted: Wanted, call_count: int) -> None:
        self.wanted, self.call_count = wanted, call_count
        self.order = wanted["page"].argsort()  # A file is read fastest in its own order.
        self.pages: Pages = wanted["page"][self.order]
        self.is_valid = np.ones(len(wanted), bool)
        """False for a page that was invalidated after the read began."""
        self.is_urgent = np.zeros(len(wanted), bool)
        """True for a page that the latest frame requested."""
        self.is_cancelled = False
        self.outcomes: list[BaseException | float] = []
        """For each call of the source that has ended, its error or its seconds."""

    @property
    def is_done(self) -> bool:
        return len(self.outcomes) == self.call_count

    @property
    def error(self) -> BaseException | None:
        return next((outcome for outcome in self.outcomes if isinstance(outcome, BaseException)), None)


class Reader:
    """The reads in flight, urgent and then oldest first. A read stays in flight, done or not, until `end`."""

    def __init__(self, source: Source, pool: SlotPool, page_count: int) -> None:
        self._source, self._pool = source, pool
        self._reads: list[Read] = []
        self.in_flight_count = 0
        self._state = np.zeros(page_count, np.uint8)
        self._page_seconds = math.inf
        """The source's time for one page in the last read. Until there is one, reads count as slow."""
        self._threads: list[threading.Thread] = []
        self._jobs: _Jobs = SimpleQueue()
        self._ended: SimpleQueue[None] = SimpleQueue()
        self._stop = weakref.finalize(self, self._jobs.put, None)

    @property
    def is_busy(self) -> bool:
        """Whether there are as many unfinished calls of the source as threads."""
        return sum(read.call_count - len(read.outcomes) for read in self._reads) >= _THREADS

    def grow(self, page_count: int) -> None:
        """Make room for higher page numbers."""
        self._state = grown(self._state, page_count)

    def is_reading(self, pages: Pages) -> Bools:
        """Return whether each page is in flight."""
        reading: Bools = self._state[pages] == _READING
        return reading

    def start(self, wanted: Wanted) -> None:
        """Start reading pages that are not in flight, in their order."""
        if not len(wanted):
            return
        has_failed, self._state[wanted["page"]] = self._state[wanted["page"]] == _FAILED, _READING
        reads = []
        if has_failed.any():
            # One bad page fails its whole read. Each retry splits those pages further, so the good ones load.
            reads, wanted = self._split(wanted[has_failed], _RETRY_READS, 1), wanted[~has_failed]
        if len(wanted):
            seconds = len(wanted) * self._page_seconds
            if seconds > _SLOW_SECONDS:
                reads += self._split(wanted, _THREADS, _THREADS)
            else:
                reads += self._split(wanted, 1, min(int(seconds / _MIN_CALL_SECONDS), _FAST_SOURCE_THREADS))
        self._reads += reads
        self.in_flight_count += sum(len(read.pages) for read in reads)
        while len(self._threads) < min(sum(read.call_count for read in self._reads), _THREADS):
            self._threads.append(
                threading.Thread(target=_work, args=[self._jobs], name="treeletcl-reader", daemon=True)
            )
            self._threads[-1].start()
        for read in reads:
            self._jobs.put(functools.partial(self._call, read, 0))

    def prefer(self, pages: Pages) -> None:
        """Mark these pages as the urgent ones, and put the reads that have any before the others."""
        pages = pages[self.is_reading(pages)]
        self._state[pages] = _URGENT
        for read in self._reads:
            read.is_urgent = self._state[read.wanted["page"]] == _URGENT
        self._state[pages] = _READING
        self._reads.sort(key=lambda read: not read.is_urgent.any())

    def finished(self, page_count: int, timeout: float) -> list[Read]:
        """Wait up to `timeout` s for all reads. Return finished ones, enough for `page_count` pages."""
        deadline = time.perf_counter() + timeout
        while not self._ended.empty():
            self._ended.get()
        with contextlib.suppress(Empty):
            while (
                not all(read.is_done for read in self._reads) and (left := deadline - time.perf_counter()) > 0
            ):
                self._ended.get(timeout=left)
        reads = []
        for read in self._reads:
            if page_count > 0 and read.is_done:
                reads.append(read)
                page_count -= len(read.pages)
        return reads

    def end(self, read: Read) -> None:
        """Take a read out of flight, so that its pages can be read again."""
        self._reads.remove(read)
        self.in_flight_count -= len(read.pages)
        self._state[read.wanted["page"][read.is_valid]] = _FAILED if read.error else _IDLE
        if read.is_done and not read.error:
            self._page_seconds = sum(s for s in read.outcomes if isinstance(s, float)) / len(read.pages)

    def invalidate(self, pages: Pages) -> None:
        """Discard these pages from the reads in flight."""
        if len(pages := pages[self.is_reading(pages)]):
            self._state[pages] = _IDLE
            for read in self._reads:
                read.is_valid &= self.is_reading(read.wanted["page"])

    def clear(self) -> None:
        """Cancel all reads. Their memory is freed when the running calls of the source return."""
        for read in self._reads.copy():
            read.is_cancelled = True
            self.end(read)

    def close(self) -> None:
        """Cancel all reads, and wait for the calls of the source that have begun."""
        self.clear()
        self._stop()
        for thread in self._threads:
            thread.join()

    def _split(self, wanted: Wanted, read_count: int, call_count: int) -> list[Read]:
        """Split pages into `read_count` reads, or more to fit staging blocks, with `call_count` calls."""
        read_count = min(max(read_count, -(-len(wanted) // self._pool.stage_capacity)), len(wanted))
        edges = [len(wanted) * index // read_count for index in range(read_count + 1)]
        calls_each = min(max(call_count // read_count, 1), len(wanted) // read_count)
        return [Read(wanted[edges[index] : edges[index + 1]], calls_each) for index in range(read_count)]

    def _call(self, read: Read, index: int) -> None:
        """Read part `index`. Part 0 first gets the staging block, which is slow, then queues the others."""
        outcome: BaseException | float = 0.0
        try:
            if read.is_cancelled:
                return
            if not index:
                try:
                    read.staged = self._pool.stage(len(read.pages))
                except BaseException:
                    read.call_count = 1
                    raise
                for other in range(1, read.call_count):
                    self._jobs.put(functools.partial(self._call, read, other))
            count, started = len(read.pages), time.perf_counter()
            share = slice(count * index // read.call_count, count * (index + 1) // read.call_count)
            call_source(
                self._source, read.pages[share], {n: rows[share] for n, rows in read.staged.rows.items()}
            )
            outcome = time.perf_counter() - started
        except BaseException as error:
            outcome = error
        finally:
            read.outcomes.append(outcome)
            self._ended.put(None)


def call_source(source: Source, pages: Pages, rows: Mapping[str, Array]) -> None:
    """Call a source. Replacing or returning rows would upload stale memory, so both are errors."""
    pages.flags.writeable = False
    result = source(pages, given := dict(rows))
    refuse_replaced(given, rows)
    refuse_returned(result, rows)


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # An idle thread must not keep the cache alive.
    jobs.put(None)  # Pass the stop signal on to the next thread.
