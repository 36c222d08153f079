"""The bus of a real device."""

import functools
import math
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Bytes
from treeletcl.errors import PoolError
from treeletcl.opencl.device import map_bytes, unmap_bytes
from treeletcl.pool.bus import Buffer, BufferOffset, Bus, Cost, Event, SlotCopy
from treeletcl.pool.copier import SlotCopier
from treeletcl.pool.nvidia import is_nvidia
from treeletcl.pool.pinned import Block, host_buffer, pinned_memory

_MAX_KEPT_EVENTS = 1 << 18
_SPIN_SECONDS = 1e-3
_FLAGS = cl.mem_flags
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS


@functools.cache
def _costs(device: cl.Device) -> dict[str, Cost]:
    return {}


class OpenCLBus(Bus):
    """A `Bus` on a PyOpenCL queue."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue = queue
        self._context, self._device = queue.context, queue.device
        self.unified = bool(self._device.host_unified_memory)
        self.pulls = (
            is_nvidia(self._device) or self.unified or "Advanced Micro Devices" in self._device.vendor
        )
        self.max_buffer_bytes = self._device.max_mem_alloc_size
        self.memory_bytes = self._device.global_mem_size
        self.costs = _costs(self._device)
        self._buffers: list[Buffer] = []
        self._maps: dict[int, Any] = {}
        self.pinned = pinned_memory(queue)
        self._blocks: list[Block] = []
        self._copier = SlotCopier(queue)
        # Dropping the event of an unfinished copy would block, holding the GIL.
        self._events: list[Event] = []
        self._submitted: deque[list[Event]] = deque()
        self._submitted_count = 0

    @functools.cached_property
    def _side_queue(self) -> cl.CommandQueue:
        """Prepares new buffers, so that allocating never waits behind the caller's work."""
        return cl.CommandQueue(self._context, self._device)

    def device_buffer(self, size: int) -> Buffer:
        buffer = self._zeroed(cl.Buffer(self._context, _FLAGS.READ_WRITE, size))
        self.device_bytes += size
        return buffer

    def host_buffer(self, size: int) -> Buffer:
        return self._zeroed(host_buffer(self._context, size))

    def shared_buffer(self, memory: Bytes) -> Buffer:
        buffer = cl.Buffer(self._context, _FLAGS.READ_WRITE | _FLAGS.USE_HOST_PTR, hostbuf=memory)
        self._buffers.append(buffer)
        self.device_bytes += memory.nbytes
        return buffer

    def pinned_array(self, size: int) -> Bytes:
        self._blocks.append(self.pinned.take(size))
        return self._blocks[-1].array[:size]

    def write(self, buffer: Buffer, offset: int, array: Any) -> Event:
        _check_contiguous(array)
        return self._keep(cl.enqueue_copy(self.queue, buffer, array, dst_offset=offset, is_blocking=False))

    def read(self, buffer: Buffer, offset: int, array: Any) -> Event:
        _check_contiguous(array)
        return self._keep(cl.enqueue_copy(self.queue, array, buffer, src_offset=offset, is_blocking=False))

    def map(self, buffer: Buffer, offset: int, size: int, *, invalidate: bool = False) -> tuple[Bytes, Event]:
        array, event = map_bytes(self.queue, buffer, offset, size, invalidate=invalidate)
        self._maps[id(array)] = array
        return array, self._keep(event)

    def unmap(self, array: Bytes) -> Event:
        if id(array) not in self._maps:
            raise PoolError("unmap was given an array that is not mapped")
        return self._keep(unmap_bytes(self.queue, self._maps.pop(id(array))))

    def unmap_all(self) -> None:
        for array in list(self._maps.values()):
            self.unmap(array)

    def unmap_block(self, block: Block) -> None:
        block.is_mapped = False
        self._keep(unmap_bytes(self.queue, block.array))
        self._events.insert(0, block.buffer)  # Kept until the kernels end, even if the block is abandoned.

    def map_block(self, block: Block) -> None:
        block.array, event = map_bytes(self.queue, block.buffer, 0, block.size, invalidate=True)
        block.is_mapped = True
        self._keep(event)

    def copy_slots(
        self, copies: Sequence[SlotCopy], slots: BufferOffset, count: int, *, packed: bool
    ) -> Event:
        for event in self._copier.launch(copies, slots, count, packed):
            self._keep(event)
        return event

    def barrier(self, wait_for: Sequence[Event] = ()) -> Event:
        self._events.append(cl.enqueue_barrier(self.queue, wait_for=list(wait_for) or None))
        return self._events[-1]

    def submit(self) -> None:
        if not self._events:
            return
        self.queue.flush()
        while self._submitted and (
            self._submitted_count > _MAX_KEPT_EVENTS or self._submitted[0][-1].get_info(_STATUS) <= 0
        ):
            if self._submitted_count > _MAX_KEPT_EVENTS:
                self._submitted[0][-1].wait()
            self._submitted_count -= len(self._submitted.popleft())
        self._submitted.append(self._events)
        self._submitted_count += len(self._events)
        self._events = []

    def wait(self, event: Event, seconds: float | None = None) -> bool:
        if seconds is not None and event.get_info(_STATUS) > 0:
            self.queue.flush()
            start = time.perf_counter()
            while event.get_info(_STATUS) > 0:
                waited = time.perf_counter() - start
                if waited >= seconds:
                    return False
                if waited < _SPIN_SECONDS and hasattr(os, "sched_yield"):
                    os.sched_yield()  # A CPU runtime needs this core to finish the command.
                else:
                    time.sleep(waited / 16)
        event.wait()
        return True

    def close(self) -> None:
        self.unmap_all()
        # A pending kernel keeps neither its buffers nor their host memory alive.
        self.queue.finish()
        while self._blocks:
            self.pinned.give_back(self._blocks.pop())
        self._events, self._buffers, self._copier = [], [], SlotCopier(self.queue)
        self._submitted.clear()
        self.device_bytes = self._submitted_count = 0

    def _keep(self, event: Event) -> Event:
        self._events.append(event)
        self.command_count += 1
        return event

    def _zeroed(self, buffer: Buffer) -> Buffer:
        """Fill a new buffer, which also makes a lazy driver find the memory now."""
        pattern = np.zeros(math.gcd(16, buffer.size), np.uint8)
        cl.enqueue_fill_buffer(self._side_queue, buffer, pattern, 0, buffer.size).wait()
        self._buffers.append(buffer)
        return buffer


def _check_contiguous(array: Any) -> None:
    # PyOpenCL accepts Fortran order too, and sends it transposed.
    if not array.flags.c_contiguous:
        raise ValueError("a transfer needs a C-contiguous array")
