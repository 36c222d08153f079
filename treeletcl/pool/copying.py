"""Copying rows of bytes between scattered slots and packed arrays, on threads when that pays."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from treeletcl.pool.aligned import Bytes
from treeletcl.pool.slots import Slots

_MAX_THREADS = min(os.cpu_count() or 1, 16)
_LEAST_SHARED_BYTES = 3 << 20
# Waking one more thread takes as long as copying this much, so n times as much is done soonest by sqrt(n).
_WAKE_BYTES = 220_000

Pairs = Sequence[tuple[Bytes, Bytes]]
"""For each stream, the array of all its slots and the packed rows."""
_Copy = Callable[[Bytes, Slots, Bytes], object]
_Job = tuple[_Copy, Bytes, Slots, Bytes, SimpleQueue[BaseException | None]]

_jobs: SimpleQueue[_Job] = SimpleQueue()
_workers: list[threading.Thread] = []


def scatter(slots: Slots, pairs: Pairs) -> None:
    """Store packed rows in their slots."""
    _share(_scatter, slots, pairs)


def gather(slots: Slots, pairs: Pairs) -> None:
    """Pack the rows of some slots."""
    _share(_gather, slots, pairs)


def _scatter(whole: Bytes, slots: Slots, packed: Bytes) -> None:
    whole[slots] = packed


def _gather(whole: Bytes, slots: Slots, packed: Bytes) -> None:
    # The default mode goes through a temporary array.
    whole.take(slots, axis=0, out=packed, mode="clip")


def _share(copy: _Copy, slots: Slots, pairs: Pairs) -> None:
    """Bare queues hand out the work: futures add half again to the time of a copy of 8 MiB."""
    total = sum([packed.nbytes for _, packed in pairs])
    if total < _LEAST_SHARED_BYTES or _MAX_THREADS == 1:
        for whole, packed in pairs:
            copy(whole, slots, packed)
        return
    threads = min(_MAX_THREADS, round(math.sqrt(total / _WAKE_BYTES)))
    while len(_workers) < threads - 1:
        worker = threading.Thread(target=_work, name="treeletcl-copy", daemon=True)
        worker.start()
        _workers.append(worker)
    parts = []
    for whole, packed in pairs:
        step = -(-len(slots) // max(1, round(threads * packed.nbytes / total)))
        parts += [(whole, slots[i : i + step], packed[i : i + step]) for i in range(0, len(slots), step)]
    results: SimpleQueue[BaseException | None] = SimpleQueue()
    pending = 0
    try:
        for part in parts[1:]:
            _jobs.put((copy, *part, results))
            pending += 1
        copy(*parts[0])
    finally:
        errors = [error for _ in range(pending) if (error := results.get())]
    if errors:
        raise errors[0]


def _work() -> None:
    while True:
        _run(*_jobs.get())


def _run(
    copy: _Copy, whole: Bytes, slots: Slots, packed: Bytes, results: SimpleQueue[BaseException | None]
) -> None:
    try:
        copy(whole, slots, packed)
    except BaseException as error:
        results.put(error)
    else:
        results.put(None)
