"""Moving rays to the device and results back."""

from collections.abc import Callable

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Array, Bytes
from treeletcl.opencl.device import KeptBuffers
from treeletcl.pool import aligned_zeros
from treeletcl.pool.pinned import pinned_memory
from treeletcl.process.threads import in_parts

_STAGE_BYTES = 1 << 22
_CHUNK_BYTES = 1 << 22  # With smaller ones, threads queue for the driver.
_SHARE_BYTES = 1 << 20


class Transfers:
    """Device buffers that are kept from call to call, and copies to and from them.

    A driver copies ordinary memory on one thread, at a fraction of the bus's speed. Large arrays therefore go
    through pinned chunks on several threads, or not at all where the device can write to the host's memory.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._is_unified = queue, bool(queue.device.host_unified_memory)
        self._buffers = KeptBuffers(queue.context)
        self._writes: dict[int, cl.Event] = {}

    def upload(self, index: int, array: Array) -> cl.Buffer:
        """Return a buffer with a contiguous array's bytes. The array must stay as it is until `download`."""
        buffer = self._buffers.get(index, array.nbytes)
        if self._is_unified or array.nbytes < _STAGE_BYTES:
            self._writes[index] = cl.enqueue_copy(self._queue, buffer, array, is_blocking=False)
            return buffer
        source = array.reshape(-1).view(np.uint8)

        def send(pinned: Bytes, part: slice) -> None:
            pinned[:] = source[part]
            cl.enqueue_copy(self._queue, buffer, pinned, dst_offset=part.start)

        self._in_chunks(send, array.nbytes)
        return buffer

    def results(self, size: int) -> cl.Buffer:
        """Return a buffer for kernels to fill, and then to `download`."""
        if not (self._is_unified and size >= _SHARE_BYTES):
            return self._buffers.get("results", size)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self._queue.context, flags, hostbuf=aligned_zeros(size + -size % 64))

    def download(self, buffer: cl.Buffer, size: int) -> Bytes:
        """Return the first `size` bytes of a `results` buffer, as an array of their own."""
        array: Bytes = np.empty(size, np.uint8) if buffer.hostbuf is None else np.asarray(buffer.hostbuf)

        def receive(pinned: Bytes, part: slice) -> None:
            cl.enqueue_copy(self._queue, pinned, buffer, src_offset=part.start)
            array[part] = pinned

        if self._is_unified or size < _STAGE_BYTES:
            # Reading a shared buffer onto its own memory copies nothing, and makes that memory current.
            cl.enqueue_copy(self._queue, array, buffer)
        else:
            self._in_chunks(receive, size)
        self._writes.clear()
        return array

    def close(self) -> None:
        """Free the buffers."""
        self._buffers.clear()
        self._writes.clear()

    def _in_chunks(self, move: Callable[[Bytes, slice], None], size: int) -> None:
        """Call ``move(pinned, part)`` on threads, for each chunk of `size` bytes. `move` must block."""
        pinned = pinned_memory(self._queue)

        def work(share: slice) -> None:
            block = pinned.take(_CHUNK_BYTES)
            for first in range(share.start, share.stop, _CHUNK_BYTES):
                stop = min(first + _CHUNK_BYTES, share.stop)
                move(block.array[: stop - first], slice(first, stop))
            pinned.give_back(block)

        in_parts(work, size, _SHARE_BYTES)
