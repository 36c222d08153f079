"""The device's side of a scene's page table: the buffer that rays report in, and ``links.cl``."""

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Array, Bytes, Int64s
from treeletcl.cache.launching import Mailbox
from treeletcl.opencl.device import build_program, is_cpu, kernel_source, largest_group
from treeletcl.streaming.budget import Budget
from treeletcl.streaming.interface import FEEDBACK, REQUEST, headers
from treeletcl.tree.layout import CHECKSUM_KEYS, MAX_DEPTH
from treeletcl.tree.schema import Schema

_GROUP_SIZE = 64
_MIN_READ = 256
"""A read of the feedback takes at least this many requests: the call costs more than the bytes."""
_MAX_COLLECTORS = 8192
_ZERO = np.zeros(1, np.uint32)
_PASS_BYTES = FEEDBACK.fields["damaged"][1] if FEEDBACK.fields else 0
"""The fields before "damaged" are cleared after each pass. The others last until requests are taken."""


class Counts(NamedTuple):
    """A `FEEDBACK` on the host. `rejected` is the lowest bad item and `damaged` the lowest bad slot."""

    waiter_count: int
    advanced: int
    rejected: int | None
    damaged: int | None
    used_count: int
    request_count: int

    @classmethod
    def of(cls, data: Bytes) -> "Counts":
        waiters, advanced, rejected, damaged, used, requests = data[: FEEDBACK.itemsize].view("u4").tolist()
        # Kernels store atomic_max(~index), which keeps the lowest index and leaves 0 for none.
        rejected, damaged = (~word & 0xFFFFFFFF if word else None for word in (rejected, damaged))
        return cls(waiters, advanced, rejected, damaged, used, requests)


class Feedback:
    """The counts and requests of the kernels that run on the pool `quads`."""

    def __init__(self, queue: cl.CommandQueue, quads: cl.Buffer, stamps: cl.Buffer, budget: Budget) -> None:
        self._queue, self._budget = queue, budget
        self.buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, budget.feedback_bytes)
        self._changes = Mailbox(queue, budget.change_bytes)
        source = f"#define MAX_GROUP_SIZE {_GROUP_SIZE}\n{kernel_source('links.cl')}"
        program = build_program(queue.context, source, headers(Schema()))
        self._collect, self._change, self._list = (
            cl.Kernel(program, name) for name in ("collect_requests", "change_links", "list_children")
        )
        self._keys = cl.Buffer(
            queue.context,
            cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR,
            hostbuf=CHECKSUM_KEYS[: 1 + budget.treelet_bytes // 4],
        )
        # Only each kernel's first argument changes from call to call.
        zero, shift, capacity, slots = map(
            np.uint32, (0, budget.quad_shift, budget.request_capacity, budget.slot_count)
        )
        self._collect.set_args(zero, quads, self.buffer, capacity, stamps, slots)
        self._change.set_args(zero, quads, self.buffer, self._changes.buffer, shift, self._keys)
        self._list.set_args(zero, quads, self.buffer, self._changes.buffer, shift, capacity)
        group = 1 if is_cpu(queue.device) else _GROUP_SIZE
        self._treelet_group = min(
            largest_group(kernel, queue.device, group) for kernel in (self._change, self._list)
        )
        self._expected_count = 0
        self.clear()

    def clear(self) -> None:
        """Forget all counts and requests."""
        self._zero(0, self.buffer.size)

    def take_counts(self) -> Counts:
        """Wait for the kernels, and take the counts of their pass. The requests stay."""
        counts = Counts.of(self._read(0))
        if counts.waiter_count or counts.rejected is not None:
            self._zero(0, _PASS_BYTES)
        self._expected_count = counts.request_count
        return counts

    def take_requests(self, frame_stamp: int = 0) -> tuple[Counts, Array]:
        """Wait for the kernels, and take their counts and requests.

        With `frame_stamp`, `used_count` is the number of slots that have that stamp.
        """
        work = max(self._expected_count, self._budget.block_count // 4 if frame_stamp else 0, _MIN_READ)
        self._collect.set_arg(0, np.uint32(frame_stamp))
        size = min(work + -work % _GROUP_SIZE, _MAX_COLLECTORS)
        cl.enqueue_nd_range_kernel(self._queue, self._collect, (size,), None)
        return self._take_list()

    def children(self, slots: Int64s, *, linked_only: bool) -> tuple[Counts, Array]:
        """Return the links from some slots as requests, up to the capacity. No request may be pending."""
        self._for_each_treelet(self._list, int(linked_only), slots.astype(np.uint32))
        return self._take_list()

    def change_links(self, changes: Array, stamp: int) -> None:
        """Enqueue an array of `CHANGE`. `stamp` is the time of the next pass."""
        self._for_each_treelet(self._change, stamp, changes)

    def _take_list(self) -> tuple[Counts, Array]:
        """Read counts and requests in one transfer, or two if there are over twice as many as last time."""
        capacity = self._budget.request_capacity
        guess = min(max(2 * self._expected_count, _MIN_READ), capacity + MAX_DEPTH)
        counts = Counts.of(data := self._read(guess))
        has_overflowed = counts.request_count > capacity
        count = capacity + MAX_DEPTH if has_overflowed else counts.request_count
        requests = (data if count <= guess else self._read(count))[FEEDBACK.itemsize :].view(REQUEST)[:count]
        self._zero(0, FEEDBACK.itemsize)
        self._expected_count = count
        if has_overflowed:
            self._zero(FEEDBACK.itemsize + capacity * REQUEST.itemsize, MAX_DEPTH * REQUEST.itemsize)
            requests = requests[requests["link"] != 0]
        return counts, requests

    def _for_each_treelet(self, kernel: cl.Kernel, number: int, rows: Array) -> None:
        group = self._treelet_group
        kernel.set_arg(0, np.uint32(number))
        for count in self._changes.send(rows):
            cl.enqueue_nd_range_kernel(self._queue, kernel, (count * group,), (group,))

    def _zero(self, offset: int, size: int) -> None:
        cl.enqueue_fill_buffer(self._queue, self.buffer, _ZERO, offset, size)

    def _read(self, request_count: int) -> Bytes:
        data = np.empty(FEEDBACK.itemsize + request_count * REQUEST.itemsize, np.uint8)
        cl.enqueue_copy(self._queue, data, self.buffer)
        return data
