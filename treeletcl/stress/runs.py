"""Timing upload strategies in interleaved repeats, and checking every byte."""

import functools
import itertools
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike

from treeletcl.display.sizes import Size
from treeletcl.files.writing import StrPath
from treeletcl.opencl.device import device_errors, resolve_queue
from treeletcl.pool import UPLOAD_STRATEGIES
from treeletcl.pool.strategies import make_strategy
from treeletcl.pool.streams import Stream, StreamSpec
from treeletcl.pool.upload import StrategyFactory, name_of
from treeletcl.stress import workloads
from treeletcl.stress.beside import MAX_SECONDS, BusyKernel
from treeletcl.stress.cases import Case
from treeletcl.stress.checked import Rows, SeededPool
from treeletcl.stress.estimates import median_of, undisturbed_ratio
from treeletcl.stress.names import named
from treeletcl.stress.patterns import PATTERNS
from treeletcl.stress.replay import BareBus, Pass, replay
from treeletcl.stress.results import StressReport
from treeletcl.stress.trace import Trace, as_trace
from treeletcl.stress.workloads import STREAMS, Workload

Strategies = Sequence[str | StrategyFactory]
Progress = Callable[[str, int, int], None]

SLOT_BYTES = (1024, 2048, 4096, 16384)
DIRTY_COUNTS = (16, 128, 1024)
_MOST_DIRTY = 1 << 24
_LEAST_REPEATS, _MOST_REPEATS = 7, 200
_MEMORY_SHARE = 0.5
"""The share of device memory that all pools may take. If they need more, each turn makes a new pool."""
_SECONDS_A_STRATEGY = 1.0
"""By default, repeats go on until a run has taken this long for each strategy."""


def run_stress(
    strategies: Strategies = UPLOAD_STRATEGIES,
    *,
    slot_bytes: Sequence[Size] = SLOT_BYTES,
    dirty_counts: Sequence[int] = DIRTY_COUNTS,
    patterns: Sequence[str] | None = None,
    trace: Trace | StrPath | Sequence[ArrayLike] | None = None,
    streams: Mapping[str, StreamSpec] | None = None,
    kernels_store: bool | None = None,
    beside_kernel: float | None = None,
    repeats: int | None = None,
    queue: cl.CommandQueue | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> StressReport:
    """Time each strategy, a name or an `UploadStrategy` class, and check every byte on the device.

    The workloads are each pattern at each dirty count, in pools of `streams`, or of two streams of each of
    `slot_bytes`. A `Trace` or its file is replayed whole in a pool like its own, and then `patterns` are none
    by default. The list of `SlotPool.trace` is replayed whole beside the patterns.

    `kernels_store` is as for `SlotPool`; by default it is the trace's, or True. With `beside_kernel`, a
    kernel of so many seconds starts on another queue before each upload. By default there are 7 `repeats`,
    and more of quick workloads.
    """
    chosen, queue = named_strategies(strategies), resolve_queue(queue)
    if min([1 if repeats is None else repeats, *dirty_counts]) < 1:
        raise ValueError(f"repeats ({repeats}) and dirty counts ({list(dirty_counts)}) must be at least 1")
    if max(dirty_counts, default=0) > _MOST_DIRTY:
        raise ValueError(f"a dirty count may be up to {_MOST_DIRTY:,}, not {max(dirty_counts):,}")
    if beside_kernel is not None and not 0 < beside_kernel <= MAX_SECONDS:
        raise ValueError(f"the kernel beside the uploads may take up to {MAX_SECONDS} s, not {beside_kernel}")
    whole, flushes = (
        (as_trace(trace), None) if isinstance(trace, Trace | str | os.PathLike) else (None, trace)
    )
    if patterns is None:
        patterns = () if whole else tuple(PATTERNS)
    groups = [workloads.grid(each, dirty_counts, patterns, flushes) for each in layouts(slot_bytes, streams)]
    groups = [group for group in groups if group] + ([[workloads.recorded(whole)]] if whole else [])
    if not (count := sum(map(len, groups))):
        raise ValueError("there is nothing to run; give a pattern and a dirty count, or a trace")
    if kernels_store is not None:
        groups = [
            [replace(w, trace=replace(w.trace, kernels_store=kernels_store)) for w in g] for g in groups
        ]

    def advance(done: int, share: float) -> None:
        progress("stress", round(100 * (done + share)), 100 * count)

    cases: list[Case] = []
    with device_errors("running the stress test"):
        contest = _Contest(queue, chosen, beside_kernel, repeats, _SECONDS_A_STRATEGY * len(chosen) / count)
        for group in groups:
            with closing(contest):
                for workload in group:
                    cases += contest.run(workload, functools.partial(advance, len(cases) // len(chosen)))
    return StressReport(describe(queue), cases=tuple(cases))


def named_strategies(strategies: Strategies) -> dict[str, str | StrategyFactory]:
    if isinstance(strategies, str) or not isinstance(strategies, Sequence) or not strategies:
        raise TypeError(f"strategies must be a list of names or classes, not {strategies!r}")
    return named(strategies, lambda strategy: name_of(make_strategy(strategy)))


def layouts(slot_bytes: Sequence[Size], streams: Mapping[str, StreamSpec] | None) -> list[dict[str, int]]:
    """Return the streams of each pool to test."""
    given = [dict.fromkeys(STREAMS, size) for size in slot_bytes] if streams is None else [streams]
    sizes = (tuple((name, s.slot_bytes) for name, s in Stream.parse_all(each).items()) for each in given)
    return list(map(dict, dict.fromkeys(sizes)))


def describe(queue: cl.CommandQueue) -> str:
    return f"{queue.device.name.strip()}, {queue.device.platform.name}"


class _Contest:
    """In each repeat the strategies and the bare bus take turns, in a new random order.

    So a slow spell of the machine hits all alike, and ratios within a repeat cancel it. Pools last from one
    workload to the next, until `close`.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        strategies: dict[str, str | StrategyFactory],
        beside_kernel: float | None,
        repeats: int | None,
        seconds: float,
    ) -> None:
        self._queue, self._strategies, self._repeats, self._seconds = queue, strategies, repeats, seconds
        self._beside = beside_kernel
        self._kernel = BusyKernel(queue, beside_kernel) if beside_kernel else None
        self._rows, self._random = Rows(), np.random.default_rng()
        self._pools: dict[str, SeededPool] = {}

    def close(self) -> None:
        with ExitStack() as stack:
            while self._pools:
                stack.push(self._pools.popitem()[1].pool)

    def run(self, workload: Workload, progress: Callable[[float], None]) -> list[Case]:
        trace, names = workload.trace, list(self._strategies)
        passes: dict[str | None, list[Pass]] = {name: [] for name in [*names, None]}
        wrong = {name: Counter[int]() for name in names}
        device = self._queue.device
        pool_bytes = trace.slot_count * sum(trace.streams.values()) * (2 if device.host_unified_memory else 1)
        keeps_pools = len(names) * pool_bytes <= _MEMORY_SHARE * device.global_mem_size
        warm: dict[str, SeededPool] = {}

        def warm_up(name: str) -> Pass:
            if name not in self._pools:
                self._pools[name] = SeededPool(self._queue, self._strategies[name], trace, self._rows)
            warm[name] = self._pools[name]
            done = replay(warm[name], trace, None, is_thorough=True)
            wrong[name].update(done.wrong_bytes)
            return done

        def finish(name: str) -> None:
            checked = warm.pop(name)
            wrong[name][len(byte_counts)] += checked.wrong_bytes(checked.everything)
            if keeps_pools:
                checked.reset()
            else:
                self.close()

        byte_counts = _byte_counts(trace)
        with closing(BareBus(self._queue, byte_counts, self._rows)) as bus:
            for name in names if keeps_pools else ():
                warm_up(name)
            bus.replay(self._kernel)
            for _ in self._rounds(progress):
                for index in self._random.permutation(len(passes)):
                    if index == len(names):
                        passes[None].append(bus.replay(self._kernel))
                        continue
                    if (name := names[index]) not in warm:
                        warm_up(name)
                    passes[name].append(done := replay(warm[name], trace, self._kernel, is_thorough=False))
                    wrong[name].update(done.wrong_bytes)
                    if not keeps_pools:
                        finish(name)
        for name in list(warm):
            finish(name)
        return [
            _case(name, workload, passes[name], passes[None], +wrong[name], self._beside) for name in names
        ]

    def _rounds(self, progress: Callable[[float], None]) -> Iterator[None]:
        start = time.perf_counter()
        for count in itertools.count(1):
            yield
            by_time = max((time.perf_counter() - start) / self._seconds, count / _MOST_REPEATS)
            share = count / self._repeats if self._repeats else min(count / _LEAST_REPEATS, by_time)
            progress(min(share, 1))
            if share >= 1:
                return


def _byte_counts(trace: Trace) -> list[int]:
    """Return the bytes that each upload has to send."""
    is_dirty, counts = {name: np.zeros(trace.slot_count, bool) for name in trace.streams}, []
    for name, slots, streams, _ in trace.calls:
        if name == "flush":
            counts.append(sum(int(is_dirty[n][slots].sum()) * size for n, size in trace.streams.items()))
        elif name in ("fill", "send"):
            counts.append(len(slots) * sum(trace.streams[stream] for stream in streams))
        for stream in streams or trace.streams:
            is_dirty[stream][slots] = name == "write"
    return [max(count, 1) for count in counts]


def _case(
    name: str,
    workload: Workload,
    passes: list[Pass],
    bare: list[Pass],
    wrong: Counter[int],
    beside_kernel: float | None,
) -> Case:
    parts, bare_parts = (np.array([each.seconds for each in some]) for some in (passes, bare))
    seconds, reports, trace = parts.sum(axis=2), passes[-1].reports, workload.trace
    totals = seconds.sum(axis=1)
    slowdowns = [
        ours.kernel_seconds / (alone.kernel_seconds or 1) for ours, alone in zip(passes, bare, strict=True)
    ]
    return Case(
        strategy=name,
        pattern=workload.pattern,
        slot_bytes=max(trace.streams.values()),
        dirty_count=workload.dirty_count,
        streams=dict(trace.streams),
        kernels_store=trace.kernels_store,
        beside_kernel=beside_kernel,
        fingerprint=workload.fingerprint,
        total=median_of(totals),
        median=median_of(np.median(seconds, axis=1)),
        p99=median_of(np.percentile(seconds, 99, axis=1)),
        worst=median_of(seconds.max(axis=1)),
        over_bus=undisturbed_ratio(seconds, bare_parts.sum(axis=2)),
        kernel_slowdown=median_of(slowdowns) if beside_kernel else None,
        repeat_seconds=tuple(totals.tolist()),
        upload_seconds=tuple(np.median(seconds, axis=0).tolist()),
        bus_upload_seconds=tuple(np.median(bare_parts[..., 1], axis=0).tolist()),
        write_seconds=float(np.median(parts[..., 0])),
        flush_seconds=float(np.median(parts[..., 1])),
        bus_seconds=float(np.median(bare_parts[..., 1])),
        chosen=statistics.mode(report.strategy for report in reports),
        range_count=statistics.median_high(report.range_count for report in reports),
        command_count=statistics.median_high(report.command_count for report in reports),
        gap_bytes=sum(report.gap_bytes for report in reports),
        wrong_bytes=wrong.total(),
        wrong_uploads=tuple(sorted(wrong)),
    )
