"""Moving rays to the device and results back."""

import numpy as np
import pyopencl as cl

from treeletcl.sources import Array


class Transfers:
    """Device buffers that are kept from call to call, by name, and copies to and from them."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._buffers: dict[str, cl.Buffer] = {}
        self._writes: dict[str, cl.Event] = {}

    def buffer(self, name: str, size: int) -> cl.Buffer:
        """Return a buffer of at least `size` bytes."""
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            self._buffers[name] = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size)
        return self._buffers[name]

    def upload(self, name: str, array: Array) -> cl.Buffer:
        """Start copying a contiguous array, which must stay as it is until the next download."""
        buffer = self.buffer(name, array.nbytes)
        self._writes[name] = cl.enqueue_copy(self._queue, buffer, array, is_blocking=False)
        return buffer

    def download(self, buffer: cl.Buffer, size: int) -> Array:
        """Return the first `size` bytes of a buffer."""
        array = np.empty(size, np.uint8)
        cl.enqueue_copy(self._queue, array, buffer)
        self._writes.clear()
        return array
