"""A pool whose every byte is known, and is checked by a kernel."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.device import build_program, kernel_source
from treeletcl.pool import FlushReport, SlotPool
from treeletcl.pool.slots import Slots
from treeletcl.pool.upload import StrategyFactory

STREAMS = ("nodes", "attributes")
_SEED_STEP = 0x9E3779B1


class CheckedPool:
    """Each slot of each stream holds words that follow from its seed.

    A kernel stores the first ones, so the host copy is stale, and sending a clean slot makes wrong bytes too.
    """

    def __init__(
        self, queue: cl.CommandQueue, upload: str | StrategyFactory, slot_count: int, slot_bytes: int
    ) -> None:
        self.pool = SlotPool(slot_count, dict.fromkeys(STREAMS, slot_bytes), queue, upload)
        self.everything = self.pool.allocate(slot_count)
        self._random = np.random.default_rng(0)
        self._seeds = {name: np.zeros(slot_count, np.uint32) for name in STREAMS}
        self._steps = np.arange(slot_bytes // 4, dtype=np.uint32) * np.uint32(_SEED_STEP)
        program = build_program(
            queue.context, f"#define SEED_STEP {_SEED_STEP}u\n{kernel_source('stress.cl')}"
        )
        self._store, self._count = cl.Kernel(program, "store_slots"), cl.Kernel(program, "count_wrong_bytes")
        self.kernel_store(self.everything)

    def write(self, slots: Slots, streams: Sequence[str] = STREAMS) -> float:
        """Write new rows, and return the seconds that the pool took."""
        rows = {name: self._reseed(name, slots)[:, None] + self._steps for name in streams}
        start = time.perf_counter()
        self.pool.write(slots, **rows)
        seconds = time.perf_counter() - start
        for array in rows.values():
            array[:, 0] = 0  # The rows are the caller's again.
        return seconds

    def timed_flush(self) -> tuple[FlushReport, float]:
        """Return the report, and the seconds until the device has the data."""
        start = time.perf_counter()
        report = self.pool.flush()
        report.event.wait()
        return report, time.perf_counter() - start

    def kernel_store(self, slots: Slots) -> None:
        """Have a kernel put new words in clean slots."""
        for name in STREAMS:
            self._reseed(name, slots)
            self._run(self._store, name, slots)

    def wrong_bytes(self, slots: Slots) -> int:
        """Count the wrong bytes of these slots on the device, and repair them, so that each counts once."""
        total = 0
        for name in STREAMS:
            counts = np.zeros(len(slots), np.uint32)
            buffer = self._buffer(counts)
            self._run(self._count, name, slots, buffer)
            cl.enqueue_copy(self.pool.queue, counts, buffer)
            if counts.any():
                total += int(counts.sum(dtype=np.int64))
                self._run(self._store, name, slots[counts > 0])
        return total

    def _reseed(self, name: str, slots: Slots) -> Any:
        self._seeds[name][slots] = self._random.integers(0, 2**32, len(slots), np.uint32)
        return self._seeds[name][slots]

    def _run(self, kernel: cl.Kernel, name: str, slots: Slots, *more: cl.Buffer) -> None:
        lists = self._buffer(slots.astype(np.uint32)), self._buffer(self._seeds[name][slots])
        size = len(self._steps), len(slots)
        # The wait keeps the lists alive for as long as the kernel needs them.
        kernel(self.pool.queue, size, None, self.pool.buffers[name], *lists, *more).wait()

    def _buffer(self, array: Any) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.pool.queue.context, flags, hostbuf=array)
