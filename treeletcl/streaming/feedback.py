"""The device's side of streaming: the buffers that rays report in, and the links that the host sets."""

import numpy as np
import pyopencl as cl

from treeletcl.device import build_program, kernel_source
from treeletcl.sources import Array
from treeletcl.streaming.budget import CHANGE_BYTES, Budget
from treeletcl.streaming.interface import FEEDBACK, REQUEST, headers
from treeletcl.tree.layout import CELL_BYTES, MAX_DEPTH
from treeletcl.tree.schema import Schema

_GROUP_SIZE = 64
_ZERO = np.zeros(1, np.uint32)


class Feedback:
    """Counts, stamps and requests of the kernels that run on the pool `cells`."""

    def __init__(self, queue: cl.CommandQueue, cells: cl.Buffer, budget: Budget) -> None:
        self.queue, self.cells, self._budget = queue, cells, budget
        self.counters, self.requests, self._changes = (
            cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size)
            for size in (budget.feedback_bytes, budget.request_bytes, budget.change_bytes)
        )
        program = build_program(queue.context, kernel_source("links.cl"), headers(Schema()))
        self._collect, self._set = cl.Kernel(program, "collect_requests"), cl.Kernel(program, "set_links")
        self._collect.set_scalar_arg_dtypes([None, None, np.uint32])
        self._set.set_scalar_arg_dtypes([None, None, np.uint32, np.uint32, np.uint32])
        self._writes: list[cl.Event] = []
        self.request_count = 0

    def clear(self) -> None:
        """Forget all counts, stamps and requests."""
        for buffer in (self.counters, self.requests):
            cl.enqueue_fill_buffer(self.queue, buffer, _ZERO, 0, buffer.size)
        self.request_count = 0

    def take_counts(self) -> tuple[int, int, int]:
        """Wait for the kernels. Return their `waiter_count`, `advanced` and `rejected`, and zero those."""
        waiter_count, advanced, rejected, self.request_count = self._read(self.counters, 1, FEEDBACK).item()
        if waiter_count or rejected:
            cl.enqueue_fill_buffer(self.queue, self.counters, _ZERO, 0, FEEDBACK.itemsize - 4)
        return waiter_count, advanced, rejected

    def take_requests(self) -> Array:
        """Return the requests that `take_counts` last saw, and make room for new ones."""
        capacity = self._budget.request_capacity
        count = self.request_count if self.request_count <= capacity else capacity + MAX_DEPTH
        if not count:
            return np.empty(0, REQUEST)
        self._launch(self._collect, count, self.requests, count)
        requests = self._read(self.requests, count, REQUEST)
        cl.enqueue_fill_buffer(self.queue, self.counters, _ZERO, 0, FEEDBACK.itemsize)
        self.request_count = 0
        if count > capacity:
            reserve = capacity * REQUEST.itemsize
            cl.enqueue_fill_buffer(self.queue, self.requests, _ZERO, reserve, self.requests.size - reserve)
            requests = requests[requests["link"] != 0]
        return requests

    def stamps(self) -> Array:
        """Return when rays last entered each slot."""
        return self._read(self.counters, self._budget.slot_count, np.dtype(np.uint32), FEEDBACK.itemsize)

    def set_links(self, changes: Array, stamp: int) -> None:
        """Apply (link, target) pairs before the pass numbered `stamp`."""
        step = self._changes.size // CHANGE_BYTES
        cell_mask = self._budget.treelet_bytes // CELL_BYTES - 1
        if len(self._writes) > 256:
            self._writes.clear()
        for first in range(0, len(changes), step):
            part = changes[first : first + step]
            # Dropping the event of an unfinished write would block.
            self._writes.append(cl.enqueue_copy(self.queue, self._changes, part, is_blocking=False))
            self._launch(self._set, len(part), self._changes, len(part), cell_mask, stamp)

    def _launch(self, kernel: cl.Kernel, count: int, *arguments: cl.Buffer | int) -> None:
        kernel(self.queue, (count + -count % _GROUP_SIZE,), None, self.cells, *arguments)

    def _read(self, buffer: cl.Buffer, count: int, dtype: np.dtype[np.generic], offset: int = 0) -> Array:
        array = np.empty(count, dtype)
        cl.enqueue_copy(self.queue, array, buffer, src_offset=offset)
        self._writes.clear()
        return array
