"""Timing and checking upload strategies: over a grid of workloads, or for a long time."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike

from treeletcl.device import device_errors, resolve_queue
from treeletcl.pool import UPLOAD_STRATEGIES
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.pool.slots import Slots, as_slots, distinct
from treeletcl.pool.strategies import make_strategy
from treeletcl.pool.upload import StrategyFactory, name_of
from treeletcl.sizes import Size, parse_size
from treeletcl.stress.checked import STREAMS, CheckedPool
from treeletcl.stress.patterns import PATTERNS
from treeletcl.stress.results import Case, Soak, StressReport

Strategies = Sequence[str | StrategyFactory]
Progress = Callable[[str, int, int], None]

SLOT_BYTES = (1024, 2048, 4096, 16384)
DIRTY_COUNTS = (16, 128, 1024)


def run_stress(
    strategies: Strategies = UPLOAD_STRATEGIES,
    *,
    slot_bytes: Sequence[Size] = SLOT_BYTES,
    dirty_counts: Sequence[int] = DIRTY_COUNTS,
    patterns: Sequence[str] = tuple(PATTERNS),
    trace: Sequence[ArrayLike] | None = None,
    repeats: int = 7,
    queue: cl.CommandQueue | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> StressReport:
    """Time each strategy on each slot size, dirty count and pattern, and check every byte on the device.

    A strategy is a name or an `UploadStrategy` class. A `trace` from `SlotPool.trace` adds the pattern
    "trace", which replays `repeats` of its flushes. Pools have four times as many slots as are ever dirty.
    """
    named, sizes, queue = _named(strategies), _sizes(slot_bytes), resolve_queue(queue)
    if min([repeats, *dirty_counts]) < 1:
        raise ValueError(f"repeats ({repeats}) and dirty counts ({list(dirty_counts)}) must be at least 1")
    slot_count, workloads = _workloads(dirty_counts, patterns, trace, repeats)
    cases = []
    with device_errors("running the stress test"):
        for size in sizes:
            limits = _bus_seconds(queue, [count * size * len(STREAMS) for _, count in workloads])
            for name, strategy in named.items():
                checked = CheckedPool(queue, strategy, slot_count, size)
                with checked.pool:
                    for ((pattern, _), flushes), limit in zip(workloads.items(), limits, strict=True):
                        cases.append(_run_case(checked, name, pattern, flushes, limit))
                        progress("stress", len(cases), len(sizes) * len(named) * len(workloads))
    return StressReport(_describe(queue), cases=tuple(cases))


def run_soak(
    seconds: float,
    strategies: Strategies = UPLOAD_STRATEGIES,
    *,
    slot_bytes: Size = 4096,
    slot_count: int = 4096,
    queue: cl.CommandQueue | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> StressReport:
    """Share `seconds` among the strategies, and use each at random with several flushes in flight."""
    named, (size,), queue = _named(strategies), _sizes([slot_bytes]), resolve_queue(queue)
    if not seconds > 0:
        raise ValueError(f"a soak of {seconds} seconds tests nothing; give a positive time")
    soaks, share = [], seconds / len(named)
    with device_errors("running the soak"):
        for name, strategy in named.items():
            random, checked = np.random.default_rng(0), CheckedPool(queue, strategy, slot_count, size)
            flush_count = bytes_sent = wrong_bytes = 0
            start = time.perf_counter()
            with checked.pool as pool:
                while not flush_count or time.perf_counter() - start < share:
                    sent = _soak_round(checked, random)
                    flush_count, bytes_sent = flush_count + len(sent), bytes_sent + sum(sent)
                    wrong_bytes += checked.wrong_bytes(checked.everything)
                    progress(name, round(1000 * (time.perf_counter() - start) / share), 1000)
                soaks.append(Soak(name, flush_count, bytes_sent, pool.device_bytes, wrong_bytes))
    return StressReport(_describe(queue), soaks=tuple(soaks))


def _workloads(
    counts: Sequence[int], patterns: Sequence[str], trace: Sequence[ArrayLike] | None, repeats: int
) -> tuple[int, dict[tuple[str, int], list[Slots]]]:
    """Return the slots that a pool needs, and by pattern and dirty count the slots of each flush."""
    if unknown := [pattern for pattern in patterns if pattern not in PATTERNS]:
        raise ValueError(
            f"there is no pattern {unknown[0]!r}; choose from {', '.join(PATTERNS)}, or give a trace"
        )
    recorded = [
        slots for flush in (() if trace is None else trace) if len(slots := distinct(as_slots(flush)))
    ]
    if trace is not None and (not recorded or min(slots[0] for slots in recorded) < 0):
        raise ValueError("the trace must hold at least one flush, and no negative slots")
    if not recorded and not (counts and patterns):
        raise ValueError("there is nothing to run; give a pattern and a dirty count, or a trace")
    slot_count = max([4 * count for count in counts if patterns] + [int(slots[-1]) + 1 for slots in recorded])
    random = np.random.default_rng(0)
    workloads = {
        (pattern, count): [PATTERNS[pattern](random, slot_count, count) for _ in range(repeats)]
        for pattern, count in itertools.product(patterns, sorted(counts))
    }
    if recorded:
        # Evenly by size, so that the median time belongs to the flush of median size.
        recorded.sort(key=len)
        flushes = [recorded[len(recorded) * (2 * i + 1) // (2 * repeats)] for i in range(repeats)]
        workloads["trace", len(flushes[repeats // 2])] = flushes
    return slot_count, workloads


def _run_case(
    checked: CheckedPool, name: str, pattern: str, flushes: list[Slots], bus_seconds: float
) -> Case:
    writes, times, reports, wrong_bytes = [], [], [], 0
    for slots in [flushes[-1], *flushes]:  # The first only warms up.
        writes.append(checked.write(slots))
        report, seconds = checked.timed_flush()
        times.append(seconds)
        reports.append(report)
        wrong_bytes += checked.wrong_bytes(slots)
    middle = reports[1 + len(flushes) // 2]
    return Case(
        strategy=name,
        pattern=pattern,
        slot_bytes=checked.pool.slot_bytes[STREAMS[0]],
        dirty_count=len(flushes[len(flushes) // 2]),
        write_seconds=statistics.median(writes[1:]),
        flush_seconds=statistics.median(times[1:]),
        bus_seconds=bus_seconds,
        chosen=statistics.mode(report.strategy for report in reports),
        range_count=middle.range_count,
        command_count=middle.command_count,
        wrong_bytes=wrong_bytes + checked.wrong_bytes(checked.everything),
    )


def _soak_round(checked: CheckedPool, random: np.random.Generator) -> list[int]:
    """Store from a kernel, then write and flush, never waiting. Return the bytes of each flush."""
    pool, patterns = checked.pool, list(PATTERNS.values())

    def some_slots() -> Slots:
        count = int(max(1, pool.slot_count // 4) ** random.random())
        return patterns[random.integers(len(patterns))](random, pool.slot_count, count)

    checked.kernel_store(some_slots())
    sent = []
    for _ in range(8):
        slots = some_slots()
        checked.write(slots, [STREAMS, STREAMS[:1], STREAMS[1:]][random.integers(3)])
        budget = len(slots) * pool.slot_bytes[STREAMS[0]] // 2
        sent += [pool.flush(budget=budget).bytes_sent for _ in range(random.integers(3))]
    return [*sent, pool.flush().bytes_sent]


def _bus_seconds(queue: cl.CommandQueue, byte_counts: list[int]) -> list[float]:
    bus = OpenCLBus(queue)
    try:
        bus.check_room({"all": max(byte_counts)})
        buffer, array = bus.device_buffer(max(byte_counts)), bus.pinned_array(max(byte_counts))

        def seconds(size: int) -> float:
            start = time.perf_counter()
            cl.enqueue_copy(queue, buffer, array[:size])
            return time.perf_counter() - start

        best = {size: min(seconds(size) for _ in range(9)) for size in set(byte_counts)}
        return [best[size] for size in byte_counts]
    finally:
        bus.close()


def _named(strategies: Strategies) -> dict[str, str | StrategyFactory]:
    if isinstance(strategies, str) or not isinstance(strategies, Sequence) or not strategies:
        raise TypeError(f"strategies must be a list of names or classes, not {strategies!r}")
    named: dict[str, str | StrategyFactory] = {}
    for strategy in dict.fromkeys(strategies):
        name = name_of(make_strategy(strategy))
        while name in named:  # A subclass of a built-in strategy inherits its name.
            name += "'"
        named[name] = strategy
    return named


def _sizes(slot_bytes: Sequence[Size]) -> list[int]:
    sizes = list(dict.fromkeys(parse_size(size, "slot_bytes") for size in slot_bytes))
    if not sizes or any(size < 4 or size % 4 for size in sizes):
        raise ValueError(f"slot sizes are {sizes}; the checking kernel needs positive multiples of 4 bytes")
    return sizes


def _describe(queue: cl.CommandQueue) -> str:
    return f"{queue.device.name.strip()}, {queue.device.platform.name}"
