"""A pool whose every byte is known, and is checked by a kernel."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Bytes, UInt32s
from treeletcl.opencl.device import build_program, kernel_source
from treeletcl.pool import FlushReport, SlotPool
from treeletcl.pool.slots import Slots
from treeletcl.pool.upload import StrategyFactory
from treeletcl.stress.trace import PoolCall, Trace

_SEED_STEP = 0x9E3779B1
_START_BYTES = 16 << 20


def stress_program(context: cl.Context) -> cl.Program:
    return build_program(context, f"#define SEED_STEP {_SEED_STEP}u\n{kernel_source('stress.cl')}")


class Rows:
    """Makes rows from random seeds. All pools share one, so memory placement favours none."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._memory: dict[str, UInt32s] = {}

    def seeds(self, count: int) -> UInt32s:
        return self._random.integers(0, 2**32, count, np.uint32)

    def make(self, stream: str, slot_bytes: int, seeds: UInt32s) -> Bytes:
        """The rows are valid until the next call for this stream."""
        steps = np.arange(-(-slot_bytes // 4), dtype=np.uint32) * np.uint32(_SEED_STEP)
        size = len(seeds) * len(steps)
        if len(self._memory.get(stream, ())) < size:
            self._memory[stream] = np.empty(size, np.uint32)
        words = np.add(seeds[:, None], steps, out=self._memory[stream][:size].reshape(len(seeds), -1))
        return np.ascontiguousarray(words.view(np.uint8)[:, :slot_bytes])


class SeededPool:
    """A pool like that of a trace, all allocated. Each slot of each stream holds words from its seed.

    If kernels may store, a kernel writes the initial contents. The host copy is then stale, so a strategy
    that sends a clean slot is caught too.
    """

    def __init__(
        self, queue: cl.CommandQueue, upload: str | StrategyFactory, like: Trace, rows: Rows
    ) -> None:
        count, self._rows = like.slot_count, rows
        self.pool = SlotPool(
            count,
            like.streams,
            queue,
            upload,
            staging_bytes=like.staging_bytes,
            kernels_store=like.kernels_store,
        )
        self.streams, self.everything = tuple(like.streams), self.pool.allocate(count)
        self._seeds = {name: np.zeros(count, np.uint32) for name in self.streams}
        self._is_known = {name: np.zeros(count, bool) for name in self.streams}
        self._is_dirty = {name: np.zeros(count, bool) for name in self.streams}
        self._needs_reset = np.ones(count, bool)
        self.on_timing: Callable[[], None] | None = None
        """Called once, just before the next timed call, when its rows have been made."""
        program = stress_program(queue.context)
        self._store, self._count = cl.Kernel(program, "store_slots"), cl.Kernel(program, "count_wrong_bytes")
        self._store.set_scalar_arg_dtypes([None, np.uint64, None])
        self._count.set_scalar_arg_dtypes([None, np.uint64, None, None])
        self._list, self._counts = (cl.Buffer(queue.context, 0, size * count) for size in (8, 4))
        cl.enqueue_fill_buffer(queue, self._counts, np.zeros(1, np.uint32), 0, 4 * count)
        self.reset()

    def reset(self) -> None:
        """Give all slots known words, and where kernels may store, a stale host copy."""
        slots = np.flatnonzero(self._needs_reset)
        if self.pool.kernels_store:
            self.kernel_store(slots)
        else:
            step = max(1, _START_BYTES // sum(self.pool.slot_bytes.values()))
            slots = slots[~np.all([known[slots] for known in self._is_known.values()], axis=0)]
            for first in range(0, len(slots), step):
                self.write(slots[first : first + step], self.streams)
                self.flush(slots[first : first + step])
        self._needs_reset[:] = False

    def write(self, slots: Slots, streams: Sequence[str]) -> float:
        """Write new rows, and return the seconds that the pool took."""
        rows = self._new_rows(slots, streams, is_dirty=True)
        start = self._start_clock()
        self.pool.write(slots, **rows)
        seconds = time.perf_counter() - start
        for array in rows.values():
            array[:, 0] ^= 255  # Catches a pool that still reads the caller's array.
        return seconds

    def flush(self, slots: Slots, budget: int | None = None, wait: bool = True) -> tuple[FlushReport, float]:
        """Flush, and update the model for those of `slots` that were sent. Also return the seconds."""
        start = self._start_clock()
        report = self.pool.flush(budget=budget)
        if wait:
            report.event.wait()
        seconds = time.perf_counter() - start
        sent = np.setdiff1d(slots, self.pool.dirty_slots) if report.slots_left else slots
        for name in self.streams:
            self._is_known[name][sent] |= self._is_dirty[name][sent]
            self._is_dirty[name][sent] = False
        return report, seconds

    def fill(self, call: PoolCall) -> tuple[FlushReport, float]:
        """Fill or send new rows, and return the seconds until the device has them."""
        pool, rows = self.pool, self._new_rows(call.slots, call.streams, is_dirty=False)

        def produce(part: slice, into: dict[str, Any]) -> None:
            for name, array in rows.items():
                into[name][:] = array[part]

        start = self._start_clock()
        if call.name == "send" and len(call.slots) <= pool.stage_capacity:
            staged = pool.stage(len(call.slots), *call.streams)
            produce(slice(None), dict(staged.rows))
            report = pool.send(call.slots, staged)
        else:
            report = pool.fill(call.slots, produce, *call.streams)
        report.event.wait()
        return report, time.perf_counter() - start

    def free(self, slots: Slots) -> None:
        """Free slots, which drops their dirty rows, and allocate them again: no others are free."""
        self.pool.free(slots)
        self.pool.allocate(len(slots))
        for is_dirty in self._is_dirty.values():
            is_dirty[slots] = False

    def kernel_store(self, slots: Slots) -> None:
        """Have a kernel put new words in those of some slots that are clean."""
        for name in self.streams:
            if len(clean := slots[~self._is_dirty[name][slots]]):
                self._seeds[name][clean], self._is_known[name][clean] = self._rows.seeds(len(clean)), True
                self._launch(self._store, name, clean)

    def wrong_bytes(self, slots: Slots) -> int:
        """Count wrong bytes on the device. Dirty slots are skipped, and no byte is counted twice."""
        total = 0
        for name in self.streams:
            if not len(known := slots[self._is_known[name][slots]]):
                continue
            counts = np.empty(len(known), np.uint32)
            self._launch(self._count, name, known, self._counts)
            cl.enqueue_copy(self.pool.queue, counts, self._counts)
            if counts.any():
                total += int(counts.sum(dtype=np.int64))
                self._is_known[name][known[counts > 0]], self._needs_reset[known] = False, True
                cl.enqueue_fill_buffer(
                    self.pool.queue, self._counts, np.zeros(1, np.uint32), 0, counts.nbytes
                )
        return total

    def _start_clock(self) -> float:
        if self.on_timing:
            self.on_timing()
            self.on_timing = None
        return time.perf_counter()

    def _new_rows(self, slots: Slots, streams: Sequence[str], is_dirty: bool) -> dict[str, Bytes]:
        rows, self._needs_reset[slots] = {}, True
        for name in streams:
            self._seeds[name][slots] = seeds = self._rows.seeds(len(slots))
            self._is_dirty[name][slots], self._is_known[name][slots] = is_dirty, not is_dirty
            rows[name] = self._rows.make(name, self.pool.slot_bytes[name], seeds)
        return rows

    def _launch(self, kernel: cl.Kernel, name: str, slots: Slots, *more: cl.Buffer) -> None:
        pool, pairs = self.pool, np.empty((len(slots), 2), np.uint32)
        pairs[:, 0], pairs[:, 1], size = slots, self._seeds[name][slots], pool.slot_bytes[name]
        cl.enqueue_copy(pool.queue, self._list, pairs)
        kernel(pool.queue, (-(-size // 4), len(slots)), None, pool.buffers[name], size, self._list, *more)
