"""Launching kernels on a cache's pages, and sending small lists to a page table's own kernels."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Array
from treeletcl.cache.stats import Totals
from treeletcl.opencl.device import is_cpu, largest_group

GROUP_SIZE = 128
"""Two 8 x 8 tiles of pixels."""
MAX_ITEMS = 2**32 - 1 - GROUP_SIZE
_MOST_IN_FLIGHT = 256
_SCALAR_TYPES = frozenset(np.sctypeDict.values()) | {np.record}


class Launches:
    """Enqueues kernels of one item a work-item, and keeps their arguments alive until they have ended."""

    def __init__(self, queue: cl.CommandQueue, totals: Totals) -> None:
        self._queue, self._totals, device = queue, totals, queue.device
        # Launch in steps, so that a display driver's watchdog doesn't fire and Ctrl-C acts promptly.
        self._step = 1 << 20 if is_cpu(device) else max(1 << 20, device.max_compute_units << 16)
        self._is_profiled = bool(queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        self._declared: dict[cl.Kernel, tuple[list[type | None], tuple[int]]] = {}
        self._in_flight: list[tuple[cl.Event, Sequence[Any]]] = []
        self.on_end: Callable[[], None] | None = None
        """Called by `ended`, so that a recording can read the stamps after each pass."""

    def start(self, kernel: cl.Kernel, count: int, arguments: Sequence[Any], is_pass: bool = True) -> None:
        """Enqueue `count` work-items, rounded up to whole groups. The kernel must ignore the extra ones.

        `is_pass` is whether it counts in `CacheStats.passes`.
        """
        if len(self._in_flight) > _MOST_IN_FLIGHT:
            self._queue.finish()
            self.ended()
        group = self._declare(kernel, arguments)
        kernel.set_args(*arguments)
        for first in range(0, count, self._step):
            size = min(count - first, self._step)
            size += -size % GROUP_SIZE
            event = cl.enqueue_nd_range_kernel(self._queue, kernel, (size,), group, (first,))
            self._in_flight.append((event, arguments))
        self._totals["passes"] += is_pass

    def ended(self) -> None:
        """Release the arguments and count the kernels' time. Call it only after waiting for the queue."""
        if self._is_profiled:
            nanoseconds = sum(event.profile.end - event.profile.start for event, _ in self._in_flight)
            self._totals["kernel_seconds"] += nanoseconds / 1e9
        self._in_flight.clear()
        if self.on_end:
            self.on_end()

    def _declare(self, kernel: cl.Kernel, arguments: Sequence[Any]) -> tuple[int]:
        """Tell PyOpenCL the scalars' types, which sets them ten times faster. Return the group size."""
        types = [kind if kind in _SCALAR_TYPES else None for kind in map(type, arguments)]
        if kernel not in self._declared or self._declared[kernel][0] != types:
            # Structs go as plain bytes: PyOpenCL's cache confuses two struct types of one size.
            kernel.set_scalar_arg_dtypes(
                [np.dtype(each.dtype.str) if isinstance(each, np.generic) else None for each in arguments]
            )
            self._declared[kernel] = types, (largest_group(kernel, self._queue.device, GROUP_SIZE),)
        return self._declared[kernel][1]


class Mailbox:
    """A small device buffer through which the host passes lists of any length to a kernel."""

    def __init__(self, queue: cl.CommandQueue, size: int) -> None:
        self._queue, self.buffer = queue, cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, size)
        self._writes: list[cl.Event] = []

    def send(self, rows: Array) -> Iterator[int]:
        """Write `rows` a bufferful at a time. Yield each part's length, for the caller to run a kernel."""
        # Dropping the event of an unfinished write would block.
        while self._writes and self._writes[0].command_execution_status <= 0:
            del self._writes[0]
        step = self.buffer.size // rows.strides[0] if len(rows) else 1
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            self._writes.append(cl.enqueue_copy(self._queue, self.buffer, part, is_blocking=False))
            yield len(part)
