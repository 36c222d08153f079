"""Spreading NumPy and file work, which releases the GIL, over the cores.

Bare queues hand out the work: futures add half again to the time of a copy of 8 MiB.
"""

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREAD_COUNT = min(CORE_COUNT, 8)
"""For work that comes back to Python often, where more threads would only queue for the GIL."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Job = tuple[Callable[[], object], list[BaseException | None], SimpleQueue[None]]
"""A call, the list for its outcome, and the queue that tells of that."""


@functools.cache
def _crew(process: int) -> tuple[SimpleQueue[_Job], list[threading.Thread]]:
    """A forked child has none of its parent's threads."""
    return SimpleQueue(), []


def run_all(calls: Sequence[Callable[[], object]]) -> None:
    """Run some calls at once, the first on this thread. None is still running on return, even by an error."""
    if len(calls) == 1:
        calls[0]()
        return
    jobs, workers = _crew(os.getpid())
    while len(workers) < min(len(calls) - 1, CORE_COUNT):
        worker = threading.Thread(target=_work, args=[jobs], name="treeletcl", daemon=True)
        worker.start()
        workers.append(worker)
    outcomes: list[BaseException | None] = []
    ended: SimpleQueue[None] = SimpleQueue()
    started, interrupt = 0, None
    try:
        for call in calls[1:]:
            job = call, outcomes, ended
            started += 1  # Python runs no signal handler between these two lines.
            jobs.put(job)
        calls[0]()
    finally:
        while len(outcomes) < started:
            try:
                ended.get()
            except (
                BaseException
            ) as error:  # Ctrl-C waits: the others are still writing to the caller's arrays.
                interrupt = error
    if failure := interrupt or next(filter(None, outcomes), None):
        raise failure


def share_count(count: int, least: int) -> int:
    """Return how many threads can share `count` items, if each is to get `least`."""
    return max(min(THREAD_COUNT, count // max(least, 1)), 1)


def in_parts(work: Callable[[slice], object], count: int, least: int) -> None:
    """Call `work` on parts of ``range(count)`` at once, each at least `least` long."""
    part_count = share_count(count, least)
    edges = [count * index // part_count for index in range(part_count + 1)]
    run_all([functools.partial(work, slice(*span)) for span in itertools.pairwise(edges)])


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Like ``map``, on threads that run only a few items ahead."""
    pending: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > THREAD_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _work(jobs: SimpleQueue[_Job]) -> None:
    while True:
        _run(*jobs.get())  # In a call of its own, so that an idle thread holds on to no arrays.


def _run(call: Callable[[], object], outcomes: list[BaseException | None], ended: SimpleQueue[None]) -> None:
    try:
        call()
    except BaseException as error:
        outcomes.append(error)
    else:
        outcomes.append(None)
    ended.put(None)
