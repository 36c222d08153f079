"""Measuring what a strategy costs on a device, once in each process."""

import threading
import time

import numpy as np
import pyopencl as cl

from treeletcl.pool.bus import Bus, Cost
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.pool.ranges import count_ranges
from treeletcl.pool.slots import Slots
from treeletcl.pool.storage import MirroredStorage
from treeletcl.pool.upload import StrategyFactory, Upload, UploadStream

_SLOT_COUNT = 1024
_SLOT_BYTES = 4096
_RANGE_COUNT = 16
_SECONDS = 0.006
_ONE_AT_A_TIME = threading.Lock()


def cost_of(bus: Bus, name: str, strategy: StrategyFactory) -> Cost:
    """Return the cost of the strategy `name` on the device of `bus`."""
    if name not in bus.costs:
        with _ONE_AT_A_TIME:
            # On a queue of its own, the measurement neither waits for the caller's work nor times it.
            scratch = OpenCLBus(cl.CommandQueue(bus.queue.context, bus.queue.device))
            try:
                bus.costs[name] = _measure(scratch, strategy)
            finally:
                scratch.close()
    return bus.costs[name]


def _measure(bus: Bus, factory: StrategyFactory) -> Cost:
    storage = MirroredStorage(bus, _SLOT_COUNT, {"scratch": _SLOT_BYTES})
    streams = (UploadStream("scratch", _SLOT_BYTES, storage.buffers["scratch"], storage.upload_rows),)
    strategy = factory()

    def seconds(slots: Slots) -> float:
        upload = Upload(bus, slots, streams, _SLOT_BYTES, count_ranges(slots), 0, 0, storage)
        storage.writable()
        start = time.perf_counter()
        strategy.upload(upload)
        event = bus.barrier()
        storage.release(event)
        bus.wait(event)
        return time.perf_counter() - start

    few = np.arange(_RANGE_COUNT)
    seconds(few)  # Builds the kernel, if there is one.
    many = np.arange(_SLOT_COUNT if seconds(few) < _SECONDS else 2 * _RANGE_COUNT)
    # Time one large range, one small range, and the small one's bytes as 16 ranges. Differences give the
    # costs. Take the best of interleaved rounds, since a GPU that is waking up is slow for a while.
    rounds: list[list[float]] = []
    while len(rounds) < 2 or np.sum(rounds) < _SECONDS:
        rounds.append([seconds(slots) for slots in (many, few, 2 * few)])
    large, together, apart = np.min(rounds, axis=0).tolist()
    # Noise can make a difference negative; nothing moves faster than a terabyte a second.
    per_byte = max((large - together) / ((len(many) - len(few)) * _SLOT_BYTES), 1e-12)
    per_range = max((apart - together) / (len(few) - 1), 0.0)
    return Cost(max(together - per_range - per_byte * len(few) * _SLOT_BYTES, 0.0), per_range, per_byte)
