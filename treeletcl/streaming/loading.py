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
from treeletcl.pool.ranges import count_ranges
from treeletcl.sources import Array
from treeletcl.streaming.budget import Budget
from treeletcl.threads import in_parts
from treeletcl.tree.store import Store

STREAM = "treelets"
_THREAD_BYTES = 1 << 20
_LONG_READ_BYTES = 1 << 16
_TRIAL_READS = 8
_CACHED_READ_SECONDS = 20e-6

Fill = Callable[[slice, Array, Array], None]
"""Puts a part of some treelets into the given rows of an array."""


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
        least = _THREAD_BYTES // store.header.treelet_bytes
        if len(pages) >= 2 * least and not _are_slow(store, pages):
            least = len(pages)
        self._send(slots, lambda part, out, rows: store.gather(pages[part], out, rows), least)

    def write(self, treelets: Array, chosen: Array, slots: Array) -> None:
        """Send the chosen rows of `treelets` to sorted slots."""
        self._send(slots, lambda part, out, rows: out.__setitem__(rows, treelets[chosen[part]]), len(slots))

    def close(self) -> None:
        """Wait for the queue, and free the device's memory."""
        self.pool.close()
        del self.cells, self._copier

    def _send(self, slots: Array, fill: Fill, least: int) -> None:
        """Fill slots, on threads that get `least` of them or more."""
        pool = self.pool
        if not self._stages:
            with uninterrupted(), pool.overwrite(slots) as host:
                in_parts(lambda part: fill(part, host[STREAM], slots[part]), len(slots), least)
            pool.flush()
            return
        size, queue = pool.slot_bytes[STREAM], pool.queue

        def move(chunk: staging.Chunk, part: slice) -> None:
            some = slots[part]
            treelets = np.ndarray((len(some), size), np.uint8, chunk.array)
            fill(part, treelets, np.arange(len(some)))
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
        if pool.trace is not None:
            pool.trace.append(slots.copy())


def _can_stage(queue: cl.CommandQueue) -> bool:
    bus = OpenCLBus(queue)
    return bus.pulls and not bus.unified


def _are_slow(store: Store, pages: Array) -> bool:
    """Whether reads are long, or wait for a disk. With quick ones, threads would only queue for the GIL."""
    size = store.header.treelet_bytes
    if len(pages) * size >= count_ranges(pages) * _LONG_READ_BYTES:
        return True
    trial, started = pages[:: max(len(pages) // _TRIAL_READS, 1)], time.perf_counter()
    store.gather(trial, np.empty((1, size), np.uint8), np.zeros_like(trial))
    return time.perf_counter() - started > len(trial) * _CACHED_READ_SECONDS
