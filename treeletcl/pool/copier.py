"""Launching ``kernels/copy_slots.cl``."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.opencl.device import build_program, kernel_source, largest_group
from treeletcl.pool.bus import BufferOffset, SlotCopy

_WORD_TYPES = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}
_ARGUMENT_TYPES = [None, np.uint64, np.uint32, *[None, None, np.uint64, np.uint64] * 2]
_MAX_GROUP = 256
_MAX_PARTS = 1024
_LAUNCH_BYTES = 1 << 30  # Windows resets a GPU that stays in one launch for two seconds.


class SlotCopier:
    """Runs `Bus.copy_slots`, two streams a launch, with the widest word that divides sizes and offsets."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._kernels: dict[int, tuple[Any, int]] = {}

    def launch(
        self, copies: Sequence[SlotCopy], slots: BufferOffset, count: int, packed: bool
    ) -> list[cl.Event]:
        events = []
        for index in range(0, len(copies), 2):
            pair = copies[index : index + 2]
            (target0, (source0, offset0), bytes0), (target1, (source1, offset1), bytes1) = pair[0], pair[-1]
            word = math.gcd(16, bytes0, bytes1, offset0, offset1)
            kernel, largest = self._kernels.get(word) or self._build(word)
            kernel.set_args(
                *(slots.buffer, slots.offset // 4, packed),
                *(target0, source0, offset0 // word, bytes0 // word),
                *(target1, source1, offset1 // word, bytes1 // word),
            )
            words = max(bytes0, bytes1) // word
            group = min(largest, words)
            parts, step = min(_MAX_PARTS, words // group), max(1, _LAUNCH_BYTES // (bytes0 + bytes1))
            for first in range(0, count, step):
                size = min(step, count - first) * group, parts, len(pair)
                offset = (first * group, 0, 0) if first else None
                events.append(cl.enqueue_nd_range_kernel(self._queue, kernel, size, (group, 1, 1), offset))
        return events

    def _build(self, word: int) -> tuple[Any, int]:
        source = f"typedef {_WORD_TYPES[word]} Word;\n{kernel_source('copy_slots.cl')}"
        kernel: Any = cl.Kernel(build_program(self._queue.context, source), "copy_slots")
        kernel.set_scalar_arg_dtypes(_ARGUMENT_TYPES)  # PyOpenCL then sets them ten times faster.
        self._kernels[word] = kernel, largest_group(kernel, self._queue.device, _MAX_GROUP)
        return self._kernels[word]
