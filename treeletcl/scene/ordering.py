"""Ordering a query's points by position, for a CPU. See kernels/ordering.h.

A point in random order waits for memory at several levels of the tree, which is most of a lookup's time.
A GPU hides those waits behind other points, so it takes them as they come.
"""

import numpy as np
import pyopencl as cl

from treeletcl.opencl.device import KeptBuffers, is_cpu
from treeletcl.streaming.streamer import Streamer

_LEAST_ITEMS = 1 << 11
_LEAST_SCENE_BYTES = 1 << 19
"""A smaller scene stays in a core's cache in any order."""
_MOST_PART_ITEMS = 1 << 19
"""Items are ordered within parts, so that their own rows, now read and written at random, stay cached."""
_MOST_BITS = 6


class Ordering:
    """Computes orders on a stream's device, and keeps the buffers for that."""

    def __init__(self, stream: Streamer) -> None:
        self._stream, self._buffers = stream, KeptBuffers(stream.queue.context)
        device = stream.queue.device
        self._is_cpu, self._core_count = is_cpu(device), device.max_compute_units

    def of(self, source: str, points: cl.Buffer, count: int) -> cl.Buffer | None:
        """Return the numbers of `count` points in order as uint32, or None where that wouldn't pay.

        `source` is the query's, which knows the points' type.
        """
        if count < _LEAST_ITEMS or not self._is_cpu:
            return None
        header = self._stream.header()
        if header.treelet_count * header.treelet_bytes < _LEAST_SCENE_BYTES:
            return None
        part_size = min(max(-(-count // self._core_count), _LEAST_ITEMS), _MOST_PART_ITEMS)
        part_count = -(-count // part_size)
        bits = min(part_size.bit_length() // 3 + 1, _MOST_BITS)  # Up to 16 bins an item; surfaces fill few.
        words = {"keys": count, "bins": part_count * 8**bits, "order": count}
        buffers = [self._buffers.get(name, 4 * size) for name, size in words.items()]
        kernel = self._stream.kernel(source, "order_items")
        kernel.set_args(points, *map(np.uint32, (count, part_size, bits)), *buffers)
        cl.enqueue_nd_range_kernel(self._stream.queue, kernel, (part_count,), (1,))
        return buffers[-1]

    def close(self) -> None:
        """Free the buffers."""
        self._buffers.clear()
