"""Launching ``kernels/copy_slots.cl``."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from treeletcl.device import build_program, kernel_source
from treeletcl.pool.bus import Place, SlotCopy

_WORD_TYPES = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}
_MAX_GROUP = 256
_MAX_PARTS = 1024
_LAUNCH_BYTES = 1 << 30  # Windows resets a GPU that stays in one launch for two seconds.


class _Launch(NamedTuple):
    kernel: cl.Kernel
    group: int
    parts: int
    stream_count: int
    max_slots: int


class SlotCopier:
    """Keeps its kernels' arguments from one call to the next: setting them takes longer than a small copy."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._kernels: dict[tuple[int, int], cl.Kernel] = {}
        self._arguments: object = None
        self._launches: list[_Launch] = []

    def launch(self, copies: Sequence[SlotCopy], slots: Place, count: int, packed: bool) -> list[cl.Event]:
        if (arguments := (*copies, slots, packed)) != self._arguments:
            self._arguments = None
            self._launches = [
                self._prepare(i, copies[i : i + 2], slots, packed) for i in range(0, len(copies), 2)
            ]
            self._arguments = arguments
        events = []
        for kernel, group, parts, stream_count, max_slots in self._launches:
            for first in range(0, count, max_slots):
                size = min(max_slots, count - first) * group, parts, stream_count
                offset = (first * group, 0, 0) if first else None
                events.append(cl.enqueue_nd_range_kernel(self._queue, kernel, size, (group, 1, 1), offset))
        return events

    def _prepare(self, position: int, pair: Sequence[SlotCopy], slots: Place, packed: bool) -> _Launch:
        word = math.gcd(16, *(size for copy in pair for size in (copy.slot_bytes, copy.source.offset)))
        if (position, word) not in self._kernels:
            source = f"typedef {_WORD_TYPES[word]} Word;\n{kernel_source('copy_slots.cl')}"
            self._kernels[position, word] = cl.Kernel(
                build_program(self._queue.context, source), "copy_slots"
            )
        kernel = self._kernels[position, word]
        arguments: list[Any] = [slots.buffer, np.uint64(slots.offset // 4), np.uint32(packed)]
        for target, (buffer, offset), slot_bytes in (pair[0], pair[-1]):
            arguments += [target, buffer, np.uint64(offset // word), np.uint64(slot_bytes // word)]
        for index, argument in enumerate(arguments):
            kernel.set_arg(index, argument)
        slot_bytes = max(copy.slot_bytes for copy in pair)
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._queue.device)
        group = min(_MAX_GROUP, limit, slot_bytes // word)
        parts = min(_MAX_PARTS, slot_bytes // word // group)
        return _Launch(kernel, group, parts, len(pair), max(1, _LAUNCH_BYTES // (slot_bytes * len(pair))))
