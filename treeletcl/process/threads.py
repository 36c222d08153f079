"""Spreading NumPy and file work, which releases the GIL, over the cores.

One set of threads serves the whole process. A bare queue hands out the work: futures make a copy of 8 MiB
take 50% longer.
"""

import functools
import itertools
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREAD_COUNT = min(CORE_COUNT, 8)
"""For work that takes the GIL often, where more threads would only queue for the GIL."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _Task:
    """A call that a worker or its caller runs, whichever claims it first. So nested maps cannot deadlock."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._claim: dict[None, bool] = {}  # Whether a worker has it. `setdefault` is atomic.
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._ended: SimpleQueue[None] = SimpleQueue()

    def work(self) -> None:
        if self._claim.setdefault(None, True):
            try:
                self._outcome = self._call(), None
            except BaseException as error:
                self._outcome = None, error
            self._ended.put(None)

    def stop(self) -> None:
        """Cancel the call, or wait for the worker that has started it."""
        while self._claim.setdefault(None, False) and not self._outcome:
            self._ended.get()

    def result(self) -> Any:
        self.stop()
        value, error = self._outcome or (self._call(), None)
        if error:
            raise error
        return value


def in_parallel(
    work: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int = THREAD_COUNT
) -> Generator[_Result, None, None]:
    """Like ``map``, on threads that run at most `ahead` items ahead. This thread takes the first item.

    No call is still running once the iterator has ended, raised or been closed.
    """
    tasks, workers = _thread_pool(os.getpid())
    pending: deque[_Task] = deque()
    try:
        for index, item in enumerate(items):
            pending.append(_Task(functools.partial(work, item)))
            if index:
                tasks.put(pending[-1])
                if len(workers) < min(ahead, index, CORE_COUNT):
                    worker = threading.Thread(target=_work, args=[tasks], name="treeletcl", daemon=True)
                    worker.start()
                    workers.append(worker)
            if len(pending) > ahead:
                yield pending[0].result()
                pending.popleft()
        while pending:
            yield pending[0].result()
            pending.popleft()
    finally:
        interrupt = None
        while pending:
            try:
                pending[-1].stop()
                pending.pop()
            except KeyboardInterrupt as error:  # The workers are still writing to the caller's arrays.
                interrupt = error
        if interrupt:
            raise interrupt


def run_all(calls: Sequence[Callable[[], object]]) -> None:
    """Run some calls at once, and wait for them."""
    if len(calls) == 1:
        calls[0]()
    else:
        deque(in_parallel(operator.call, calls, len(calls)), maxlen=0)


def share_count(count: int, least: int) -> int:
    """Return how many threads can share `count` items, if each is to get `least`."""
    return max(min(THREAD_COUNT, count // max(least, 1)), 1)


def in_parts(work: Callable[[slice], object], count: int, least: int) -> None:
    """Call `work` on parts of ``range(count)`` at once, each at least `least` long."""
    part_count = share_count(count, least)
    edges = [count * index // part_count for index in range(part_count + 1)]
    run_all([functools.partial(work, slice(*span)) for span in itertools.pairwise(edges)])


@functools.cache
def _thread_pool(process: int) -> tuple[SimpleQueue[_Task], list[threading.Thread]]:
    """Return the task queue and the workers. Keyed by process, since threads don't survive a fork."""
    return SimpleQueue(), []


def _work(tasks: SimpleQueue[_Task]) -> None:
    while True:
        tasks.get().work()
