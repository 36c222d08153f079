"""Moving rays to the device and results back."""

from collections.abc import Callable

import numpy as np
import pyopencl as cl

from treeletcl.pool import aligned_zeros
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.sources import Array
from treeletcl.threads import in_parts

_CHUNK_BYTES = 1 << 22
_SHARE_BYTES = 1 << 20


class Transfers:
    """Device buffers that are kept from call to call, and copies to and from them.

    A driver copies ordinary memory on one thread, at a fraction of the bus's speed. Large arrays therefore go
    through pinned chunks on several threads, or not at all where the device can write to the host's memory.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._bus = queue, OpenCLBus(queue)
        self._buffers: dict[int | str, cl.Buffer] = {}
        self._writes: dict[int, cl.Event] = {}
        self._chunks: list[Array] = []

    def upload(self, index: int, array: Array) -> cl.Buffer:
        """Return a buffer with a contiguous array's bytes. The array must stay as it is until `download`."""
        buffer = self._buffer(index, array.nbytes)
        if self._bus.unified or array.nbytes < 2 * _CHUNK_BYTES:
            self._writes[index] = cl.enqueue_copy(self._queue, buffer, array, is_blocking=False)
            return buffer
        source = array.reshape(-1).view(np.uint8)

        def send(chunk: Array, span: slice) -> None:
            chunk[:] = source[span]
            cl.enqueue_copy(self._queue, buffer, chunk, dst_offset=span.start)

        self._in_chunks(send, array.nbytes)
        return buffer

    def results(self, size: int) -> cl.Buffer:
        """Return a buffer for kernels to fill, and then to `download`."""
        if not (self._bus.unified and size >= _SHARE_BYTES):
            return self._buffer("results", size)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self._queue.context, flags, hostbuf=aligned_zeros(size + -size % 64))

    def download(self, buffer: cl.Buffer, size: int) -> Array:
        """Return the first `size` bytes of a `results` buffer, as an array of their own."""
        array: Array = np.empty(size, np.uint8) if buffer.hostbuf is None else np.asarray(buffer.hostbuf)

        def receive(chunk: Array, span: slice) -> None:
            cl.enqueue_copy(self._queue, chunk, buffer, src_offset=span.start)
            array[span] = chunk

        if self._bus.unified or size < 2 * _CHUNK_BYTES:
            # Reading a shared buffer onto its own memory copies nothing, and makes that memory current.
            cl.enqueue_copy(self._queue, array, buffer)
        else:
            self._in_chunks(receive, size)
        self._writes.clear()
        return array

    def close(self) -> None:
        """Free the buffers."""
        self._bus.close()
        self._buffers, self._writes, self._chunks = {}, {}, []

    def _buffer(self, name: int | str, size: int) -> cl.Buffer:
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            self._buffers[name] = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size)
        return self._buffers[name]

    def _in_chunks(self, move: Callable[[Array, slice], None], size: int) -> None:
        def move_part(part: slice) -> None:
            try:
                chunk = self._chunks.pop()
            except IndexError:
                chunk = self._bus.pinned_array(_CHUNK_BYTES)
            for start in range(part.start, part.stop, _CHUNK_BYTES):
                stop = min(start + _CHUNK_BYTES, part.stop)
                move(chunk[: stop - start], slice(start, stop))
            self._chunks.append(chunk)

        in_parts(move_part, size, _CHUNK_BYTES)
