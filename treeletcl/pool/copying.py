"""Copying rows of bytes between scattered slots and packed arrays, on threads when that pays."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from treeletcl.pool.aligned import Bytes
from treeletcl.pool.slots import Slots

_THREADS = min(os.cpu_count() or 1, 8)
_BYTES_A_THREAD = 2 << 20

Pairs = Sequence[tuple[Bytes, Bytes]]
"""For each stream, the array of all its slots and the packed rows."""


def scatter(slots: Slots, pairs: Pairs) -> None:
    """Store packed rows in their slots."""

    def copy(part: slice) -> None:
        for whole, packed in pairs:
            whole[slots[part]] = packed[part]

    _share(copy, len(slots), pairs)


def gather(slots: Slots, pairs: Pairs) -> None:
    """Pack the rows of some slots."""

    def copy(part: slice) -> None:
        for whole, packed in pairs:
            # The default mode goes through a temporary array.
            whole.take(slots[part], axis=0, out=packed[part], mode="clip")

    _share(copy, len(slots), pairs)


def _share(copy: Callable[[slice], None], count: int, pairs: Pairs) -> None:
    threads = min(_THREADS, sum(packed.nbytes for _, packed in pairs) // _BYTES_A_THREAD)
    if threads < 2:
        return copy(slice(None))
    parts = [slice(count * i // threads, count * (i + 1) // threads) for i in range(threads)]
    others = [_workers().submit(copy, part) for part in parts[1:]]
    try:
        copy(parts[0])
    finally:
        wait(others)
    for other in others:
        other.result()


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS - 1, "treeletcl-copy")
