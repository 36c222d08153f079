"""The device's side of streaming: the buffers that rays report in, and the kernels of ``links.cl``."""

from collections.abc import Iterator

import numpy as np
import pyopencl as cl

from treeletcl.device import build_program, is_cpu, kernel_source
from treeletcl.sources import Array
from treeletcl.streaming.budget import CHANGE_BYTES, Budget
from treeletcl.streaming.interface import FEEDBACK, REQUEST, headers
from treeletcl.tree.layout import CHECKSUM_KEYS, MAX_DEPTH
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
        source = f"#define MAX_GROUP_SIZE {_GROUP_SIZE}\n{kernel_source('links.cl')}"
        program = build_program(queue.context, source, headers(Schema()))
        self._collect, self._set, self._check, self._request = (
            cl.Kernel(program, name)
            for name in ("collect_requests", "set_links", "check_treelets", "request_children")
        )
        self._collect.set_scalar_arg_dtypes([None, None, np.uint32])
        self._set.set_scalar_arg_dtypes([None, None, np.uint32, np.uint32, np.uint32])
        keys = CHECKSUM_KEYS[: 1 + budget.treelet_bytes // 4]
        self._keys = cl.Buffer(
            queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=keys
        )
        shift, capacity = np.uint32(budget.cell_shift), np.uint32(budget.request_capacity)
        self._check.set_args(cells, self._changes, shift, self._keys, self.counters)
        self._request.set_args(cells, self._changes, shift, self.requests, capacity, self.counters)
        self._treelet_group = 1 if is_cpu(queue.device) else _GROUP_SIZE
        self._writes: list[cl.Event] = []
        self.request_count = 0

    def clear(self) -> None:
        """Forget all counts, stamps and requests."""
        for buffer in (self.counters, self.requests):
            cl.enqueue_fill_buffer(self.queue, buffer, _ZERO, 0, buffer.size)
        self.request_count = 0

    def take_counts(self) -> tuple[int, int, int | None]:
        """Wait for the kernels. Take their `waiter_count`, `advanced` and lowest rejected item, if any."""
        waiter_count, advanced, rejected, self.request_count = self._read(self.counters, 1, FEEDBACK).item()
        if waiter_count or rejected:
            cl.enqueue_fill_buffer(self.queue, self.counters, _ZERO, 0, FEEDBACK.itemsize - 4)
        return waiter_count, advanced, ~rejected & 0xFFFFFFFF if rejected else None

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

    def children(self, slots: Array) -> Array:
        """Return a request for each link out of some slots, or for as many as the list holds."""
        self.take_requests()  # Rays may have left some that they didn't wait for.
        self._for_each_treelet(self._request, slots.astype(np.uint32))
        self.take_counts()
        count, self.request_count = min(self.request_count, self._budget.request_capacity), 0
        cl.enqueue_fill_buffer(self.queue, self.counters, _ZERO, 0, FEEDBACK.itemsize)
        return self._read(self.requests, count, REQUEST) if count else np.empty(0, REQUEST)

    def first_damaged(self, slots: Array, checksums: Array) -> int | None:
        """Return the lowest of some newly filled slots that doesn't have its checksum."""
        pairs = np.empty((len(slots), 2), np.uint32)
        pairs[:, 0], pairs[:, 1] = slots, checksums
        self._for_each_treelet(self._check, pairs)
        return self.take_counts()[2]

    def set_links(self, changes: Array, stamp: int) -> None:
        """Apply (link, target) pairs before the pass numbered `stamp`."""
        for count in self._sent(changes):
            self._launch(self._set, count, self._changes, count, self._budget.cell_mask, stamp)

    def _sent(self, rows: Array) -> Iterator[int]:
        """Put one part of `rows` after another where kernels find it, and yield its length."""
        step = self._changes.size // CHANGE_BYTES
        if len(self._writes) > 256:
            self._writes.clear()
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            # Dropping the event of an unfinished write would block.
            self._writes.append(cl.enqueue_copy(self.queue, self._changes, part, is_blocking=False))
            yield len(part)

    def _for_each_treelet(self, kernel: cl.Kernel, rows: Array) -> None:
        group = self._treelet_group
        for count in self._sent(rows):
            cl.enqueue_nd_range_kernel(self.queue, kernel, (count * group,), (group,))

    def _launch(self, kernel: cl.Kernel, count: int, *arguments: cl.Buffer | int) -> None:
        kernel(self.queue, (count + -count % _GROUP_SIZE,), None, self.cells, *arguments)

    def _read(self, buffer: cl.Buffer, count: int, dtype: np.dtype[np.generic], offset: int = 0) -> Array:
        array = np.empty(count, dtype)
        cl.enqueue_copy(self.queue, array, buffer, src_offset=offset)
        self._writes.clear()
        return array
