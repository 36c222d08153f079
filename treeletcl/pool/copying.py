"""Copying rows of bytes between scattered slots and packed arrays, on threads when that pays."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from treeletcl.arrays.types import Bytes
from treeletcl.pool.slots import Slots
from treeletcl.process.threads import CORE_COUNT, run_all

_MAX_THREADS = min(CORE_COUNT, 16)
_MIN_PARALLEL_BYTES = 3 << 20
# Waking a thread takes as long as copying this much. So k threads take k + n / k for n times these bytes,
# which is least at k = sqrt(n).
_WAKE_BYTES = 220_000

Pairs = Sequence[tuple[Bytes, Bytes]]
"""For each stream, the array of all its slots and the packed rows."""
_Copy = Callable[[Bytes, Slots, Bytes], object]


def scatter(slots: Slots, pairs: Pairs) -> None:
    """Store packed rows in their slots."""
    _in_parallel(_scatter, slots, pairs)


def gather(slots: Slots, pairs: Pairs) -> None:
    """Pack the rows of some slots."""
    _in_parallel(_gather, slots, pairs)


def thread_count(byte_count: int, wake_bytes: int = _WAKE_BYTES) -> int:
    """Return the fastest number of threads for a copy of this size."""
    if byte_count < _MIN_PARALLEL_BYTES:
        return 1
    return min(_MAX_THREADS, round(math.sqrt(byte_count / wake_bytes)))


def _scatter(whole: Bytes, slots: Slots, packed: Bytes) -> None:
    whole[slots] = packed


def _gather(whole: Bytes, slots: Slots, packed: Bytes) -> None:
    # The default mode goes through a temporary array.
    whole.take(slots, axis=0, out=packed, mode="clip")


def _in_parallel(copy: _Copy, slots: Slots, pairs: Pairs) -> None:
    total = sum([packed.nbytes for _, packed in pairs])
    threads = thread_count(total)
    if threads == 1:
        for whole, packed in pairs:
            copy(whole, slots, packed)
        return
    calls = []
    for whole, packed in pairs:
        step = -(-len(slots) // max(1, round(threads * packed.nbytes / total)))
        calls += [
            partial(copy, whole, slots[i : i + step], packed[i : i + step])
            for i in range(0, len(slots), step)
        ]
    run_all(calls)
