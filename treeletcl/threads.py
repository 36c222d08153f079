"""Spreading NumPy and file work, which releases the GIL, over the cores."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

THREAD_COUNT = min(os.cpu_count() or 1, 8)


@functools.cache
def _executor(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREAD_COUNT, "treeletcl")


def in_parts(work: Callable[[slice], object], count: int, least: int) -> None:
    """Call `work` on parts of ``range(count)``, each at least `least` long. None is still running on return."""
    part_count = min(THREAD_COUNT, count // max(least, 1))
    if part_count < 2:
        work(slice(0, count))
        return
    parts = [
        slice(count * index // part_count, count * (index + 1) // part_count) for index in range(part_count)
    ]
    futures = [_executor(os.getpid()).submit(work, part) for part in parts[1:]]
    try:
        work(parts[0])
    finally:
        wait(futures)
    for future in futures:
        future.result()
