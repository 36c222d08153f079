"""The one owner of pinned host memory.

Pinning takes some twenty times as long as a transfer, so each context keeps its blocks for reuse.
"""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from treeletcl.arrays.types import Bytes
from treeletcl.opencl.device import map_bytes
from treeletcl.pool.nvidia import create_host_buffer, is_nvidia

KEPT_BYTES = 256 << 20
"""The most bytes of idle blocks that a context keeps."""
# Sizes are a power of two for rows, and 1/32 more for their list of slots.
_MIN_BYTES = 33 << 13  # Pinning less takes no less time: about 1 ms on NVIDIA.
_LARGE_BYTES = 33 << 20


@dataclass(eq=False)
class Block:
    """A buffer in host memory. The host uses `array` while it `is_mapped`; else kernels use `buffer`."""

    buffer: Any
    array: Bytes
    size: int
    is_mapped: bool = True


class PinnedMemory:
    """Lends blocks to any thread. A block that is never given back is freed with its last reference."""

    def __init__(self, pin: Callable[[int], Block]) -> None:
        self._pin = pin
        # No lock: garbage collection may give a block back inside any call. Each change of a deque is atomic.
        self._kept: dict[int, deque[tuple[Block, Any]]] = {}

    def take(self, size: int) -> Block:
        """Return a mapped block of at least `size` bytes. This never waits for a queue."""
        size = _rounded(size)
        return self._idle(size) or self._idle(2 * size) or self._idle(4 * size) or self._pin(size)

    def give_back(self, block: Block, event: Any = None) -> None:
        """Keep a mapped block, to lend it again once `event` has ended."""
        self._kept.setdefault(block.size, deque()).append((block, event))
        excess = sum([size * len(kept) for size, kept in self._kept.copy().items()]) - KEPT_BYTES
        if excess > 0:
            for size in sorted(self._kept.copy(), reverse=True):  # Free the largest idle blocks first.
                while excess > 0 and self._idle(size):
                    excess -= size

    def _idle(self, size: int) -> Block | None:
        """Remove a block that no command uses. One whose commands failed may be unmapped, and is dropped."""
        kept = self._kept.get(size, deque())
        for _ in range(len(kept)):
            try:
                block, event = kept.pop()  # The latest may still be in the processor's cache.
            except IndexError:  # Another thread took the last one.
                break
            status = 0 if event is None else event.command_execution_status
            if status == 0:
                return block
            if status > 0:
                kept.appendleft((block, event))
        return None


def pinned_memory(queue: cl.CommandQueue) -> PinnedMemory:
    """Return the pinned memory of a queue's context."""
    return _of_context(queue.context, queue.device)


def host_buffer(context: cl.Context, size: int) -> cl.Buffer:
    """Pin host memory that kernels can read."""
    if is_nvidia(context.devices[0]):
        return create_host_buffer(context, size)
    return cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)


@functools.lru_cache(maxsize=8)
def _of_context(context: cl.Context, device: cl.Device) -> PinnedMemory:
    queue = cl.CommandQueue(context, device)  # Its own, so that pinning never waits behind a caller's work.

    def pin(size: int) -> Block:
        buffer = host_buffer(context, size)
        array, event = map_bytes(queue, buffer, 0, size, invalidate=True)
        event.wait()
        return Block(buffer, array, size)

    return PinnedMemory(pin)


def _rounded(size: int) -> int:
    """Sizes double up to 33 MiB, and then are multiples of 1 MiB."""
    if size > _LARGE_BYTES:
        return size + -size % (1 << 20)
    return _MIN_BYTES << (max(size - 1, 0) // _MIN_BYTES).bit_length()
