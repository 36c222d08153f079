"""Memory for frames, which is used again once a frame lets go of it."""

import threading
import weakref
from typing import cast

import numpy as np
import pyopencl as cl
import pyopencl.tools

from treeletcl.arrays.types import Array
from treeletcl.opencl.device import device_errors, is_cpu
from treeletcl.pool.pinned import Block, PinnedMemory, pinned_memory
from treeletcl.tensors.bridge import Bridge

_MOST_PINNED = 6
"""A caller who keeps more arrays than this gets ordinary memory for the rest."""


class FrameMemory:
    """Device buffers, and host arrays that a GPU can fill at the speed of the bus."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self._device = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
        self._is_cpu, self._pinned = is_cpu(queue.device), pinned_memory(queue)
        self.bridge = Bridge(queue)
        self._lent: set[Block] = set()
        self._lock = threading.Lock()

    def buffer(self, size: int) -> cl.Buffer:
        """Return a device buffer of at least `size` bytes."""
        return cast(cl.Buffer, self._device.allocate(size))

    def trim(self) -> None:
        """Free the device buffers that no frame holds."""
        self._device.free_held()

    def download(self, buffer: cl.Buffer, size: int) -> Array:
        """Return a buffer's first `size` bytes, in an array that is the caller's to keep."""
        with self._lock, device_errors("reading a frame"):
            array = self._host_array(size)
            cl.enqueue_copy(self.queue, array, buffer)
        return array

    def _host_array(self, size: int) -> Array:
        if self._is_cpu or len(self._lent) >= _MOST_PINNED:
            return np.empty(size, np.uint8)
        block = self._pinned.take(size)
        # Every view of this array keeps it alive, because its own base is no array.
        array = np.frombuffer(block.array.data, np.uint8, size)
        self._lent.add(block)
        weakref.finalize(array, _give_back, self._pinned, self._lent, block)
        return array


def _give_back(pinned: PinnedMemory, lent: set[Block], block: Block) -> None:
    lent.remove(block)
    pinned.give_back(block)
