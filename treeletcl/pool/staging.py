"""Pinned memory that long transfers pass through, a chunk for each thread.

Pinning takes some twenty times as long as a transfer, so a context's chunks are kept and lent to all in turn.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyopencl as cl

from treeletcl.device import map_bytes, unmap_bytes
from treeletcl.pool.pinned import host_buffer
from treeletcl.threads import run_all, share_count

CHUNK_BYTES = 4 << 20
"""With smaller ones, threads queue for the driver."""


class Chunk:
    """A buffer in host memory, mapped as `array`."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._buffer = host_buffer(queue.context, CHUNK_BYTES)
        self._map(queue)

    @contextmanager
    def unmapped(self, queue: cl.CommandQueue) -> Iterator[cl.Buffer]:
        """Lend the buffer to kernels, and wait for them."""
        unmap_bytes(queue, self.array)
        yield self._buffer
        self._map(queue)

    def _map(self, queue: cl.CommandQueue) -> None:
        self.array = map_bytes(queue, self._buffer, 0, CHUNK_BYTES)[0]
        cl.enqueue_barrier(queue).wait()  # On NVIDIA's driver the map's own event doesn't wait for kernels.


@functools.lru_cache(maxsize=8)
def _idle(context: cl.Context) -> list[Chunk]:
    return []


def in_chunks(
    queue: cl.CommandQueue, move: Callable[[Chunk, slice], object], count: int, item_bytes: int, least: int
) -> None:
    """Call `move` on threads, with a chunk and a part of ``range(count)`` that fits in it.

    Each thread gets `least` items or more. `move` must wait for its commands.
    """
    thread_count = share_count(count, least)
    step, idle = min(CHUNK_BYTES // item_bytes, -(-count // thread_count)), _idle(queue.context)
    firsts = iter(range(0, count, step))

    def work() -> None:
        try:
            chunk = idle.pop()
        except IndexError:
            chunk = Chunk(queue)
        for first in firsts:
            move(chunk, slice(first, min(first + step, count)))
        idle.append(chunk)  # Not after an error, which may leave it unmapped.

    run_all([work] * thread_count)
