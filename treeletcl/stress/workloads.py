"""What the stress test replays: patterns and recorded flushes, all as traces."""

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.pool.slots import Slots, as_slots, distinct
from treeletcl.stress.patterns import PATTERNS
from treeletcl.stress.trace import PoolCall, Trace

STREAMS = ("nodes", "attributes")


@dataclass(frozen=True)
class Workload:
    """A point of the grid, or a whole trace with its median `dirty_count`."""

    pattern: str
    dirty_count: int
    trace: Trace

    @property
    def fingerprint(self) -> int:
        """A hash of the calls. A pattern is identified by name, since NumPy's random numbers may change."""
        checksum = 0
        for call in self.trace.calls if self.pattern == "trace" else ():
            checksum = zlib.crc32(call.name.encode() + call.slots.tobytes(), checksum)
        return checksum


def recorded(trace: Trace) -> Workload:
    """Return a trace as a workload, in a pool that ends with the last slot that it uses."""
    if not (uploads := trace.uploads):
        raise ValueError("the trace must hold at least one flush, fill or send")
    counts = sorted(len(call.slots) for call in uploads)
    slot_count = 1 + max(int(call.slots.max()) for call in trace.calls)
    return Workload("trace", counts[len(counts) // 2], replace(trace, slot_count=slot_count))


def grid(
    streams: Mapping[str, int],
    counts: Sequence[int],
    patterns: Sequence[str],
    flushes: Sequence[ArrayLike] | None,
) -> list[Workload]:
    """Return workloads for one pool: each pattern at each dirty count, and the list of `SlotPool.trace`."""
    if unknown := [pattern for pattern in patterns if pattern not in PATTERNS]:
        raise ValueError(
            f"there is no pattern {unknown[0]!r}; choose from {', '.join(PATTERNS)}, or give a trace"
        )
    listed = [
        slots for each in (() if flushes is None else flushes) if len(slots := distinct(as_slots(each)))
    ]
    if flushes is not None and (not listed or min(slots[0] for slots in listed) < 0):
        raise ValueError("the trace must hold at least one flush, and no negative slots")
    slot_count = max([0, *(4 * count for count in counts if patterns), *(int(s[-1]) + 1 for s in listed)])

    def trace_of(some: Iterable[Slots]) -> Trace:
        pairs = (
            (PoolCall("write", slots, tuple(streams)), PoolCall("flush", np.sort(slots))) for slots in some
        )
        return Trace(slot_count, streams, tuple(itertools.chain(*pairs)))

    random, workloads = np.random.default_rng(0), []
    for pattern, count in itertools.product(dict.fromkeys(patterns), sorted(set(counts))):
        flush_count = min(max(256 // count, 1), 8)  # Short flushes are the noisiest, and cost the least.
        some = [PATTERNS[pattern](random, slot_count, count) for _ in range(flush_count)]
        workloads.append(Workload(pattern, count, trace_of(some)))
    if listed:
        workloads.append(replace(recorded(trace := trace_of(listed)), trace=trace))
    return workloads
