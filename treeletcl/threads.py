"""Spreading NumPy and file work, which releases the GIL, over the cores.

Bare queues hand out the work: futures add half again to the time of a copy of 8 MiB.
"""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREAD_COUNT = min(CORE_COUNT, 8)
"""For work that comes back to Python often, where more threads would only queue for the GIL."""

_Job = tuple[Callable[[], object], SimpleQueue[BaseException | None]]


@functools.cache
def _crew(process: int) -> tuple[SimpleQueue[_Job], list[threading.Thread]]:
    """A forked child has none of its parent's threads."""
    return SimpleQueue(), []


def run_all(calls: Sequence[Callable[[], object]]) -> None:
    """Run some calls at once, the first on this thread. None is still running on return, even by an error."""
    jobs, workers = _crew(os.getpid())
    while len(workers) < min(len(calls), CORE_COUNT + 1) - 1:
        worker = threading.Thread(target=_work, args=[jobs], name="treeletcl", daemon=True)
        worker.start()
        workers.append(worker)
    results: SimpleQueue[BaseException | None] = SimpleQueue()
    pending = 0
    try:
        for call in calls[1:]:
            jobs.put((call, results))
            pending += 1
        calls[0]()
    finally:
        errors = [error for _ in range(pending) if (error := results.get())]
    if errors:
        raise errors[0]


def in_parts(work: Callable[[slice], object], count: int, least: int) -> None:
    """Call `work` on parts of ``range(count)`` at once, each at least `least` long."""
    part_count = max(min(THREAD_COUNT, count // max(least, 1)), 1)
    edges = [count * index // part_count for index in range(part_count + 1)]
    run_all([functools.partial(work, slice(*span)) for span in itertools.pairwise(edges)])


def _work(jobs: SimpleQueue[_Job]) -> None:
    while True:
        _run(*jobs.get())  # In a call of its own, so that an idle thread holds on to no arrays.


def _run(call: Callable[[], object], results: SimpleQueue[BaseException | None]) -> None:
    try:
        call()
    except BaseException as error:
        results.put(error)
    else:
        results.put(None)
