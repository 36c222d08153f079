"""Bringing treelets from the file into their slots."""

import threading
import time
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from treeletcl.interrupts import uninterrupted
from treeletcl.pool import SlotPool, staging
from treeletcl.pool.bus import Place, SlotCopy
from treeletcl.pool.copier import SlotCopier
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.pool.ranges import count_ranges, runs_in_order
from treeletcl.sources import Array
from treeletcl.streaming.budget import Budget
from treeletcl.threads import in_parts
from treeletcl.tree.store import Store

STREAM = "treelets"
_THREAD_BYTES = 1 << 20
_LONG_READ_BYTES = 1 << 16
_TRIAL_READS = 8
_CACHED_READ_SECONDS = 20e-6

Fill = Callable[[slice, Array], None]
"""Fills the rows of an array with a part of some treelets."""


class Loader:
    """A scene's pool, and the way into it.

    Where a device has memory of its own and its kernels can read the host's, ``upload="auto"`` goes through
    chunks of pinned memory. The pool then never needs its host copy, which would take long to pin.
    """

    def __init__(self, budget: Budget, queue: cl.CommandQueue, upload: str) -> None:
        self._stages = upload == "auto" and _can_stage(queue)
        self._copier, self._copying = SlotCopier(queue), threading.Lock()
        streams = {STREAM: budget.treelet_bytes}
        self.pool = SlotPool(budget.slot_count, streams, queue, upload, staging_bytes=0, lazy=self._stages)
        self.pool.allocate(budget.slot_count)
        self.cells = self.pool.buffers[STREAM]

    def read(self, store: Store, pages: Array, slots: Array) -> None:
        """Send sorted pages to sorted slots. They are yet to be checked."""
        fill, size = store.reader(pages), store.header.treelet_bytes
        is_shared = len(pages) * size >= 2 * _THREAD_BYTES and _is_slow(fill, pages, size)
        self._send(slots, fill, _THREAD_BYTES // size if is_shared else len(slots))

    def write(self, treelets: Array, chosen: Array, slots: Array) -> None:
        """Send the chosen rows of `treelets` to sorted slots."""
        self._send(slots, lambda part, out: np.copyto(out, treelets[chosen[part]]), len(slots))

    def close(self) -> None:
        """Wait for the queue, and free the device's memory."""
        self.pool.close()
        del self.cells, self._copier

    def _send(self, slots: Array, fill: Fill, least: int) -> None:
        """Fill slots, on threads that get `least` of them or more."""
        if self._stages:
            self._stage(slots, fill, least)
            return

        def fill_runs(part: slice) -> None:
            row = part.start
            for start, stop in runs_in_order(slots[part]).tolist():
                fill(slice(row, row + stop - start), host[STREAM][start:stop])
                row += stop - start

        with uninterrupted(), self.pool.overwrite(slots) as host:
            in_parts(fill_runs, len(slots), least)
        self.pool.flush()

    def _stage(self, slots: Array, fill: Fill, least: int) -> None:
        size, queue, trace = self.pool.slot_bytes[STREAM], self.pool.queue, self.pool.trace

        def move(chunk: staging.Chunk, part: slice) -> None:
            some = slots[part]
            treelets = np.ndarray((len(some), size), np.uint8, chunk.array)
            fill(part, treelets)
            if some.item(-1) - some.item(0) == len(some) - 1:
                cl.enqueue_copy(queue, self.cells, treelets, dst_offset=some.item(0) * size)
                return
            # The list of slots goes at the chunk's end, in the same place each time.
            listed = staging.CHUNK_BYTES // (size + 4) * size
            np.ndarray(len(some), np.uint32, chunk.array, listed)[:] = some
            with chunk.unmapped(queue) as buffer, self._copying:
                copy = SlotCopy(self.cells, Place(buffer, 0), size)
                self._copier.launch([copy], Place(buffer, listed), len(some), packed=True)

        staging.in_chunks(queue, move, len(slots), size + 4, least)
        if trace is not None:
            trace.append(slots.copy())


def _can_stage(queue: cl.CommandQueue) -> bool:
    bus = OpenCLBus(queue)
    return bus.pulls and not bus.unified


def _is_slow(read: Fill, pages: Array, size: int) -> bool:
    """Whether reads are long, or wait for a disk. With quick ones, threads would only queue for the GIL."""
    if len(pages) * size >= count_ranges(pages) * _LONG_READ_BYTES:
        return True
    trial = range(0, len(pages), max(len(pages) // _TRIAL_READS, 1))
    row, started = np.empty((1, size), np.uint8), time.perf_counter()
    for index in trial:
        read(slice(index, index + 1), row)
    return time.perf_counter() - started > len(trial) * _CACHED_READ_SECONDS
