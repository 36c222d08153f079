"""Memory for frames, which is reused once no frame refers to it."""

import threading
import weakref
from typing import cast

import numpy as np
import pyopencl as cl
import pyopencl.tools

from treeletcl.arrays.types import Bytes
from treeletcl.opencl.device import device_errors, is_cpu
from treeletcl.pool.pinned import Block, PinnedMemory, pinned_memory
from treeletcl.process import turns
from treeletcl.tensors.bridge import Bridge

_MAX_PINNED = 6
"""A caller who keeps more arrays than this gets ordinary memory for the rest."""


class FrameMemory:
    """Pools of device buffers, and of pinned host arrays for fast downloads."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self._device = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
        self._is_cpu, self._pinned = is_cpu(queue.device), pinned_memory(queue)
        self.bridge = Bridge(queue)
        self._in_use: set[Block] = set()
        self._lock = threading.Lock()

    def buffer(self, size: int) -> cl.Buffer:
        """Return a device buffer of at least `size` bytes."""
        return cast(cl.Buffer, self._device.allocate(size))

    def trim(self) -> None:
        """Free the device buffers that no frame holds."""
        self._device.free_held()

    def download(self, buffer: cl.Buffer, size: int) -> Bytes:
        """Return a buffer's first `size` bytes, in an array that is the caller's to keep."""
        with self._lock, turns.Claimed(), device_errors("reading a frame"):
            array = self._host_array(size)
            cl.enqueue_copy(self.queue, array, buffer)
        return array

    def _host_array(self, size: int) -> Bytes:
        if self._is_cpu or len(self._in_use) >= _MAX_PINNED:
            return np.empty(size, np.uint8)
        block = self._pinned.take(size)
        # Made from a memoryview, this array is the `base` of all its views, so it outlives them.
        array = np.frombuffer(block.array.data, np.uint8, size)
        self._in_use.add(block)
        weakref.finalize(array, _give_back, self._pinned, self._in_use, block)
        return array


def _give_back(pinned: PinnedMemory, in_use: set[Block], block: Block) -> None:
    in_use.remove(block)
    pinned.give_back(block)
