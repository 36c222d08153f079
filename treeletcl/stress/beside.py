"""A kernel that runs beside uploads, on a queue of its own."""

import numpy as np
import pyopencl as cl

from treeletcl.stress.checked import stress_program

MAX_SECONDS = 0.5
"""Windows resets a GPU that is busy for 2 s."""
_MEMORY_BYTES = 64 << 20
_LEAST_ITEMS, _MOST_ITEMS = 1 << 10, 1 << 31


class BusyKernel:
    """Occupies the whole device for about `seconds` at a time, as a frame does."""

    def __init__(self, beside: cl.CommandQueue, seconds: float) -> None:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(beside.context, beside.device, profiling)
        self._memory = cl.Buffer(beside.context, cl.mem_flags.READ_WRITE, _MEMORY_BYTES)
        cl.enqueue_fill_buffer(self._queue, self._memory, np.zeros(1, np.uint32), 0, _MEMORY_BYTES)
        self._kernel = cl.Kernel(stress_program(beside.context), "busy")
        self._kernel.set_args(self._memory, np.uint32(_MEMORY_BYTES // 16 - 1))
        self._items = _LEAST_ITEMS
        while (taken := min(self.alone() for _ in range(3))) < seconds / 4 and self._items < _MOST_ITEMS:
            self._items *= 2
        self._items = min(
            round(self._items * seconds / taken / _LEAST_ITEMS + 0.5) * _LEAST_ITEMS, _MOST_ITEMS
        )

    def start(self) -> None:
        self._event = cl.enqueue_nd_range_kernel(self._queue, self._kernel, (self._items,), None)
        self._queue.flush()

    def finish(self) -> float:
        """Wait for the kernel, and return how long it ran by the device's clock."""
        self._event.wait()
        return float(max(self._event.profile.end - self._event.profile.start, 1)) / 1e9

    def alone(self) -> float:
        self.start()
        return self.finish()
