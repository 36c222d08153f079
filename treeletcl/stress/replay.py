"""One timed pass over a trace: by a strategy, or by the bare bus."""

import time
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Float64s, Int64s
from treeletcl.pool import FlushReport
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.stress.beside import BusyKernel
from treeletcl.stress.checked import Rows, SeededPool
from treeletcl.stress.trace import UPLOADS, Trace

_MOST_BUS_BYTES = 64 << 20


@dataclass
class Pass:
    """`seconds` has a row for each upload: the host's time before it, and its time until complete.

    `wrong_bytes` is by upload; the final check of the whole pool comes last.
    """

    seconds: Float64s
    kernel_seconds: float
    reports: list[FlushReport]
    wrong_bytes: dict[int, int]


def replay(checked: SeededPool, trace: Trace, kernel: BusyKernel | None, is_thorough: bool) -> Pass:
    """Make a trace's calls with new rows, and check the slots of each upload as it arrives.

    A thorough pass also finds what an upload does to other slots. It checks them before they are written
    again, and has a kernel store in each slot that was sent, so that sending it once more shows.
    """
    seconds: list[tuple[float, float]] = []
    done, writing, is_running = Pass(np.empty(0), 0, [], {}), 0.0, False

    def check(slots: Int64s) -> None:
        if count := checked.wrong_bytes(slots):
            done.wrong_bytes[len(seconds)] = done.wrong_bytes.get(len(seconds), 0) + count

    for call in trace.calls:
        if call.name == "free":
            checked.free(call.slots)
        if call.streams and is_thorough:
            check(call.slots)
        if kernel and not is_running and (call.streams or call.name == "flush"):
            checked.on_timing, is_running = kernel.start, True
        if call.name == "write":
            writing += checked.write(call.slots, call.streams)
        elif call.name in UPLOADS:
            is_flush = call.name == "flush"
            report, taken = checked.flush(call.slots, call.number) if is_flush else checked.fill(call)
            if kernel:
                done.kernel_seconds, is_running = done.kernel_seconds + kernel.finish(), False
            check(call.slots)
            if is_thorough and trace.kernels_store:
                checked.kernel_store(call.slots)
            done.reports.append(report)
            seconds.append((writing * is_flush, taken))
            writing *= not is_flush
    if kernel and is_running:
        kernel.finish()
    if len(left := checked.pool.dirty_slots):
        checked.flush(left)
        check(left)
    checked.pool.queue.finish()
    done.seconds = np.array(seconds)
    return done


class BareBus:
    """For each upload, copies as many bytes into pinned memory and sends them with one contiguous write.

    The write alone is the limit of the bus. With the copy, it slows down as the host or the bus does.
    """

    def __init__(self, queue: cl.CommandQueue, byte_counts: list[int], rows: Rows) -> None:
        self._bus, self._byte_counts, self._rows = OpenCLBus(queue), byte_counts, rows
        size = min(max(byte_counts), _MOST_BUS_BYTES)
        self._buffer, self._array = self._bus.device_buffer(size), self._bus.pinned_array(size)

    def close(self) -> None:
        self._bus.close()

    def replay(self, kernel: BusyKernel | None) -> Pass:
        """The kernel runs alone here, as the baseline of its slowdown."""
        seconds = np.empty((len(self._byte_counts), 2))
        for row, byte_count in zip(seconds, self._byte_counts, strict=True):
            pinned = self._array[:byte_count]
            source = self._rows.make("", len(pinned), self._rows.seeds(1))[0]
            start = time.perf_counter()
            pinned[:] = source
            copied = time.perf_counter()
            self._bus.write(self._buffer, 0, pinned)
            sent = self._bus.barrier()  # Wait as a flush does: a blocking write may take a shortcut.
            self._bus.submit()
            sent.wait()
            row[:] = np.array([copied - start, time.perf_counter() - copied]) * byte_count / len(pinned)
        return Pass(seconds, sum(kernel.alone() for _ in seconds) if kernel else 0, [], {})
