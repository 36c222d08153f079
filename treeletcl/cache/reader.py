"""Reading pages in the background, straight into the memory that the pool sends from.

Each time that a thread needs the GIL it can hold up the frame by 50 microseconds or more. So reads are few
and long, and the threads run next to no Python beyond the source itself.
"""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeletcl.cache.table import Pages, Wanted, grown
from treeletcl.pool import SlotPool, Staged
from treeletcl.pool.staged import refuse_returned

Source = Callable[[Pages, Mapping[str, NDArray[Any]]], object]
"""``read(pages, rows)`` fills ``rows[stream]``, which has a row for each of `pages`."""

_THREADS = 8
"""More than a small machine has cores, since reads may wait for a disk or a server."""
_LEAST_CALL_SECONDS = 0.0008
"""A read is shared among threads only if each call of the source then takes this long."""
_QUICK_THREADS = 4
"""For reads from memory. With more, waiting for the GIL costs more than they gain."""
_SLOW_SECONDS = 0.03
"""Pages that would take one thread this long are cut into several reads, each uploaded as it ends."""
_RETRY_READS = 16
_READING, _FAILED, _URGENT = 1, 2, 3

_Jobs = SimpleQueue[Callable[[], None] | None]


class Read:
    """Some pages in one loan of the pool. Row ``i`` holds page ``wanted[order[i]]``."""

    staged: Staged

    def __init__(self, wanted: Wanted, call_count: int) -> None:
        self.wanted, self.call_count = wanted, call_count
        self.order = wanted["page"].argsort()  # A file is read fastest in its own order.
        self.pages: Pages = wanted["page"][self.order]
        self.is_fresh = np.ones(len(wanted), bool)
        """False for a page that was invalidated after the read began."""
        self.is_urgent = np.zeros(len(wanted), bool)
        """True for a page that the latest frame requested."""
        self.is_given_up = False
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
        self.page_count = 0
        """How many pages are in flight."""
        self._state = np.zeros(page_count, np.uint8)
        self._page_seconds = math.inf
        """What a page took lately. Until that is known, reads count as slow."""
        self._threads: list[threading.Thread] = []
        self._jobs: _Jobs = SimpleQueue()
        self._ended: SimpleQueue[None] = SimpleQueue()
        self._stop = weakref.finalize(self, self._jobs.put, None)

    @property
    def is_busy(self) -> bool:
        """Whether every thread has a call of the source to make."""
        return sum(read.call_count - len(read.outcomes) for read in self._reads) >= _THREADS

    def grow(self, page_count: int) -> None:
        """Make room for higher page numbers."""
        self._state = grown(self._state, page_count)

    def is_reading(self, pages: Pages) -> NDArray[np.bool_]:
        """Return whether each page is in flight."""
        reading: NDArray[np.bool_] = self._state[pages] == _READING
        return reading

    def start(self, wanted: Wanted) -> None:
        """Start reading pages that are not in flight, in their order."""
        if not len(wanted):
            return
        has_failed, self._state[wanted["page"]] = self._state[wanted["page"]] == _FAILED, _READING
        reads = []
        if has_failed.any():
            # One bad page fails its whole read. Each retry splits those pages further, so the good ones load.
            reads, wanted = self._cut(wanted[has_failed], _RETRY_READS, 1), wanted[~has_failed]
        if len(wanted):
            seconds = len(wanted) * self._page_seconds
            if seconds > _SLOW_SECONDS:
                reads += self._cut(wanted, _THREADS, _THREADS)
            else:
                reads += self._cut(wanted, 1, min(int(seconds / _LEAST_CALL_SECONDS), _QUICK_THREADS))
        self._reads += reads
        self.page_count += sum(len(read.pages) for read in reads)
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

    def finished(self, page_count: int, patience: float) -> list[Read]:
        """Return the first reads that are done and cover `page_count` pages, waiting `patience` seconds."""
        deadline = time.perf_counter() + patience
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
        self.page_count -= len(read.pages)
        self._state[read.wanted["page"][read.is_fresh]] = _FAILED if read.error else 0
        if read.is_done and not read.error:
            self._page_seconds = sum(s for s in read.outcomes if isinstance(s, float)) / len(read.pages)

    def invalidate(self, pages: Pages) -> None:
        """Have the reads in flight not deliver these pages."""
        if len(pages := pages[self.is_reading(pages)]):
            self._state[pages] = 0
            for read in self._reads:
                read.is_fresh &= self.is_reading(read.wanted["page"])

    def clear(self) -> None:
        """Give up all reads. Their memory is freed once no call of the source has it."""
        for read in self._reads.copy():
            read.is_given_up = True
            self.end(read)

    def close(self) -> None:
        """Give up all reads, and wait for the calls of the source that have begun."""
        self.clear()
        self._stop()
        for thread in self._threads:
            thread.join()

    def _cut(self, wanted: Wanted, read_count: int, call_count: int) -> list[Read]:
        read_count = min(max(read_count, -(-len(wanted) // self._pool.stage_capacity)), len(wanted))
        edges = [len(wanted) * index // read_count for index in range(read_count + 1)]
        calls_each = min(max(call_count // read_count, 1), len(wanted) // read_count)
        return [Read(wanted[edges[index] : edges[index + 1]], calls_each) for index in range(read_count)]

    def _call(self, read: Read, index: int) -> None:
        """Read one share of the rows. The first call borrows them, which is slow, and starts the others."""
        outcome: BaseException | float = 0.0
        try:
            if read.is_given_up:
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


def call_source(source: Source, pages: Pages, rows: Mapping[str, NDArray[Any]]) -> None:
    """Call a source. Replacing or returning rows would upload stale memory, so both are errors."""
    pages.flags.writeable = False
    refuse_returned(source(pages, _Rows(rows)), rows)


class _Rows(dict[str, NDArray[Any]]):
    def __setitem__(self, name: str, array: NDArray[Any]) -> None:
        if array is not self.get(name):  # ``rows[name] += 1`` stores the same array.
            raise TypeError(f"read replaced rows[{name!r}]; store into it, as in rows[{name!r}][:] = ...")


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # An idle thread must not keep the cache alive.
    jobs.put(None)
