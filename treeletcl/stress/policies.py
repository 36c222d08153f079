"""Comparing eviction policies on a trace: by a real cache, and against Belady's optimum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Bools, Float64s, Int64s
from treeletcl.cache.cache import PageCache
from treeletcl.cache.eviction import EvictionPolicy, LeastRecentlyUsed
from treeletcl.cache.table import NO_SLOTS, NONE, Pages, Slots, Wanted
from treeletcl.files.writing import StrPath
from treeletcl.stress.names import named
from treeletcl.stress.trace import USE, Step, Trace, as_trace


@dataclass(frozen=True)
class PolicyResult:
    """The pages that one policy loads for a trace, the fewest that any could, and the recording's."""

    policy: str
    load_count: int
    optimal_load_count: int
    recorded_load_count: int


def compare_policies(
    trace: Trace | StrPath,
    policies: Sequence[EvictionPolicy | type[EvictionPolicy]] = (),
    *,
    queue: cl.CommandQueue | None = None,
) -> tuple[PolicyResult, ...]:
    """Replay a cache's or a scene's trace under the default policy and each of `policies`."""
    trace = as_trace(trace)
    if not trace.steps:
        raise ValueError("the trace is a pool's, and has no pages; record a cache or a scene")
    optimum = optimal_load_count(trace.steps, trace.slot_count)
    return tuple(
        PolicyResult(
            name,
            _load_count(trace, each() if isinstance(each, type) else each, queue),
            optimum,
            trace.load_count,
        )
        for name, each in named([LeastRecentlyUsed, *policies]).items()
    )


def optimal_load_count(steps: Sequence[Step], slot_count: int) -> int:
    """Belady's rule: evict the pages whose next use is furthest away. The first step loads for free.

    A step has its pages' ancestors, so no parent's next use comes after its child's, and the rule that
    parents outlive children costs the optimum nothing.
    """
    counts, never = [len(step.uses) for step in steps], len(steps)
    pages = np.unique(np.concatenate([step.uses["page"] for step in steps]), return_inverse=True)[1]
    needed_at = np.repeat([never if step.is_drop else at for at, step in enumerate(steps)], counts)
    order, following = pages.argsort(kind="stable"), np.full(len(pages), never)
    following[order[:-1]] = np.where(np.diff(pages[order]) == 0, needed_at[order[1:]], never)

    next_use, is_resident = np.zeros(len(pages), np.int64), np.zeros(len(pages), bool)
    resident, loads, ends = NO_SLOTS, 0, np.cumsum(counts)
    for at, (step, end) in enumerate(zip(steps, ends, strict=True)):
        part = slice(end - len(step.uses), end)
        some = pages[part]
        if step.is_drop:
            is_resident[some] = False
        else:
            missing = some[~is_resident[some]]
            loads += len(missing) if at else 0
            resident, is_resident[missing], next_use[some] = np.concatenate([resident, missing]), True, at
            if len(resident) > slot_count:
                is_resident[resident[next_use[resident].argpartition(slot_count)[slot_count:]]] = False
            next_use[some] = following[part]
        resident = resident[is_resident[resident]]
    return loads


def _load_count(trace: Trace, policy: EvictionPolicy, queue: cl.CommandQueue | None) -> int:
    page_count = 1 + max(int(step.uses["page"].max(initial=0)) for step in trace.steps)
    with PageCache(
        lambda pages, rows: None,
        page_count,
        {"nothing": 4},
        queue=queue,
        eviction=policy,
        slot_count=trace.slot_count,
        table=lambda cache: _RecordedTable(cache, trace),
    ) as cache:
        table = cache.table
        assert isinstance(table, _RecordedTable)
        loads = [table.replay(step) for step in trace.steps]
    return sum(loads[1:])


class _RecordedTable:
    """A `PageTable` with no device side. Parents, levels and boxes come from a trace."""

    device_bytes = 0

    def __init__(self, cache: PageCache, trace: Trace) -> None:
        self._cache, self._residents, self._trace = cache, cache.residents, trace
        self._parents, self._levels = np.full(trace.slot_count, NONE), np.zeros(trace.slot_count, np.int64)

    def replay(self, step: Step) -> int:
        """Bring the cache in line with a step, and return how many pages that loaded."""
        cache, residents, uses = self._cache, self._residents, step.uses
        slots = residents.find(uses["page"])
        if step.is_drop:
            self._set_parents(np.flatnonzero(np.isin(self._parents, slots[slots != NONE])), NONE)
            cache.drop(slots[slots != NONE])
            return 0
        self._set_parents(slots[slots != NONE], NONE)
        count = int(np.count_nonzero(slots == NONE))
        # Only leaves are evicted, so making room may take several loads.
        while len(missing := uses[slots == NONE]):
            cache.now = step.time - 1
            if not len(cache.load(missing, keep=slots[slots != NONE])):
                raise ValueError("the trace is damaged: some of its pages are their own ancestors")
            slots = residents.find(uses["page"])
        self._set_parents(slots, np.where(uses["parent"] == NONE, NONE, residents.find(uses["parent"])))
        self._levels[slots] = uses["level"]
        residents.touched_at[slots] = np.maximum(residents.touched_at[slots], uses["time"])
        return count

    def wanted(self, pages: Pages) -> Wanted:
        wanted = np.zeros(len(pages), USE)
        wanted["page"] = pages
        return wanted

    def take_requests(self) -> Wanted:
        return self.wanted(NO_SLOTS)

    def is_current(self, wanted: Wanted) -> Bools:
        return np.ones(len(wanted), bool)

    def needs(self, wanted: Wanted) -> Slots:
        return NO_SLOTS

    def change(self, removed: Slots, wanted: Wanted, slots: Slots) -> None:
        self._set_parents(removed, NONE)

    def levels(self, slots: Slots) -> Int64s:
        return self._levels[slots]

    def boxes(self, slots: Slots) -> Float64s | None:
        rows = self._trace.boxed_pages.searchsorted(self._residents.page[slots])
        return self._trace.boxes.take(rows, axis=0, mode="clip") if len(self._trace.boxes) else None

    def clear(self) -> None:
        self._parents[:] = NONE

    def _set_parents(self, slots: Slots, parents: Any) -> None:
        old, self._parents[slots] = self._parents[slots], parents
        new = self._parents[slots]
        np.subtract.at(self._residents.holds, old[old != NONE], 1)
        np.add.at(self._residents.holds, new[new != NONE], 1)
