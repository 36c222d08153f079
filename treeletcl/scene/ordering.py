"""Ordering a query's points by position. kernels/ordering.h says why and how."""

import numpy as np
import pyopencl as cl

from treeletcl.opencl.device import KeptBuffers, is_cpu
from treeletcl.streaming.streamer import Streamer

_LEAST_CPU_ITEMS, _LEAST_GPU_ITEMS = 1 << 12, 1 << 19
_LEAST_CPU_SCENE_BYTES = 1 << 19
"""A smaller scene stays in a core's cache in any order."""
_MOST_CPU_PART_ITEMS = 1 << 19
"""The items' own rows are now read and written at random, so a core's part of them should fit its cache."""
_MOST_CPU_BITS, _MOST_GPU_BITS = 6, 8
_BLOCK_BINS, _GROUP_SIZE, _GRID_WORDS = 512, 128, 5
_ZERO = np.zeros(1, np.uint32)


class Ordering:
    """Computes orders on a streamer's device, and keeps the buffers for that."""

    def __init__(self, streamer: Streamer) -> None:
        self._streamer, self._buffers = streamer, KeptBuffers(streamer.queue.context)
        device = streamer.queue.device
        self._is_cpu, self._core_count = is_cpu(device), device.max_compute_units

    def of(self, source: str, name: str, points: cl.Buffer, count: int) -> cl.Buffer | None:
        """Return the numbers of `count` points in order as uint32, or None where that wouldn't pay.

        `source` and `name` are the query's. The source knows the points' type.
        """
        if count < (_LEAST_CPU_ITEMS if self._is_cpu else _LEAST_GPU_ITEMS):
            return None
        part_size, most_bits, header = count, _MOST_GPU_BITS, self._streamer.header()
        if not self._is_cpu and name != "nearest":
            return None  # A GPU ends the short searches sooner than it sorts them.
        if self._is_cpu:
            if header.treelet_count * header.treelet_bytes < _LEAST_CPU_SCENE_BYTES:
                return None
            share = -(-count // self._core_count)
            part_size, most_bits = min(max(share, _LEAST_CPU_ITEMS), _MOST_CPU_PART_ITEMS), _MOST_CPU_BITS
        bits = min(part_size.bit_length() // 3 + 1, most_bits)  # Up to 16 bins an item; surfaces fill few.
        part_count = -(-count // part_size)
        bin_count = part_count * 8**bits
        words = {"grid": _GRID_WORDS, "keys": count, "bins": bin_count, "taken": part_count, "order": count}
        buffers = {key: self._buffers.get(key, 4 * size) for key, size in words.items()}
        queue = self._streamer.queue
        for key in ("bins", "taken"):
            cl.enqueue_fill_buffer(queue, buffers[key], _ZERO, 0, 4 * words[key])
        steps = {
            "fit_grid": 1,
            "count_items": count,
            "place_bins": bin_count // _BLOCK_BINS,
            "place_items": count,
        }
        for step, size in steps.items():
            kernel = self._streamer.kernel(source, step)
            kernel.set_args(points, *map(np.uint32, (count, part_size, bits)), *buffers.values())
            group = min(size, _GROUP_SIZE)
            cl.enqueue_nd_range_kernel(queue, kernel, (size + -size % group,), (group,))
        return buffers["order"]

    def close(self) -> None:
        """Free the buffers."""
        self._buffers.clear()
