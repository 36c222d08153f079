"""Memory for frames, which is used again once a frame lets go of it."""

import threading
import weakref
from typing import cast

import numpy as np
import pyopencl as cl
import pyopencl.tools

from treeletcl.device import device_errors, is_cpu, pinned_array
from treeletcl.sources import Array

_MOST_PINNED = 6
"""A caller who keeps more arrays than this gets ordinary memory for the rest."""


class FrameMemory:
    """Device buffers, and host arrays that a GPU can fill at the speed of the bus."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self._device = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
        self._most_pinned = 0 if is_cpu(queue.device) else _MOST_PINNED
        self._idle: list[Array] = []
        self._pinned_count, self._lock = 0, threading.Lock()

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
        while self._idle and len(self._idle[-1]) < size:
            self._idle.pop()
            self._pinned_count -= 1
        if self._idle:
            pinned = self._idle.pop()
        elif self._pinned_count < self._most_pinned:
            pinned = pinned_array(self.queue, size)
            self._pinned_count += 1
        else:
            return np.empty(size, np.uint8)
        # Every view of this array keeps it alive, because its own base is no array.
        array = np.frombuffer(pinned.data, np.uint8, size)
        weakref.finalize(array, self._idle.append, pinned)
        return array
