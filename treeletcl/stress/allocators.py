"""Comparing allocators on a trace. This needs no device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.errors import PoolError
from treeletcl.files.writing import StrPath
from treeletcl.pool.allocator import AllocatorFactory, Ledger, LowestFirst
from treeletcl.pool.ranges import count_ranges
from treeletcl.stress.names import named
from treeletcl.stress.trace import UPLOADS, Trace, as_trace


@dataclass(frozen=True)
class AllocatorResult:
    """One allocator on a trace: means over the uploads, and the worst `SlotPool.fragmentation`.

    If it refused a request or broke a rule, `failure` says so, and the figures cover the calls before that.
    """

    allocator: str
    ranges_per_upload: float
    fragmentation: float
    worst_fragmentation: float
    failure: str | None = None


def compare_allocators(
    trace: Trace | StrPath, allocators: Sequence[AllocatorFactory] = ()
) -> tuple[AllocatorResult, ...]:
    """Replay a trace's allocations with the default allocator and each of `allocators`."""
    trace = as_trace(trace)
    return tuple(_replay(trace, name, each) for name, each in named([LowestFirst, *allocators]).items())


def _replay(trace: Trace, name: str, allocator: AllocatorFactory) -> AllocatorResult:
    ledger, failure = Ledger(trace.slot_count, allocator), None
    own_slots = np.zeros(trace.slot_count, np.int64)  # This allocator's slot for each recorded one.
    figures = []
    for index, call in enumerate(trace.calls):
        try:
            if call.name == "allocate":
                own_slots[call.slots] = ledger.allocate(len(call.slots), bool(call.number))
            elif call.name == "free":
                ledger.free(own_slots[call.slots])
            elif call.name in UPLOADS:
                figures.append((count_ranges(np.sort(own_slots[call.slots])), ledger.fragmentation))
        except PoolError as error:
            failure = f"at call {index:,} of {len(trace.calls):,}: {error}"
            break
    ranges, fragmentation = np.array(figures or [(0, 0)], float).T
    return AllocatorResult(
        name, float(ranges.mean()), float(fragmentation.mean()), float(fragmentation.max()), failure
    )
