"""Recording what a pool, a cache or a scene does."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Float64s, Int64s
from treeletcl.cache.cache import PageCache
from treeletcl.cache.residents import last_uses
from treeletcl.cache.table import NO_SLOTS, NONE, Pages, Slots
from treeletcl.files.writing import StrPath, check_replaceable
from treeletcl.pool import SlotPool
from treeletcl.pool.slots import distinct
from treeletcl.stress.trace import TRACE, USE, PoolCall, Step, Trace

if TYPE_CHECKING:
    from treeletcl.scene import Scene


@contextmanager
def record(source: "SlotPool | PageCache | Scene", path: StrPath | None = None) -> Iterator["Recording"]:
    """Record a pool, cache or scene during a with block, and save the trace however the block ends."""
    recorded = getattr(source, "cache", source)
    if not isinstance(recorded, SlotPool | PageCache):
        raise TypeError(f"record takes a SlotPool, a PageCache or a scene, not {type(source).__name__}")
    if path is not None:
        check_replaceable(path, TRACE)
    recording = Recording(recorded)
    try:
        yield recording
    finally:
        recording.stop()
        if path is not None:
            recording.trace.save(path)
    if recorded.closed and not source.closed:
        warnings.warn("the trace ends at the edit that moved the scene to a larger pool", stacklevel=3)


class Recording:
    """Follows a pool or a cache until `stop`."""

    def __init__(self, source: SlotPool | PageCache) -> None:
        self._pool = source.pool if isinstance(source, PageCache) else source
        self._calls: list[PoolCall] = []
        self._pages: PageRecorder | None = None
        with ExitStack() as stack:
            if isinstance(source, PageCache):
                stack.enter_context(source.using())
            self._pool.observe(self._called)
            if isinstance(source, PageCache):
                self._pages = PageRecorder(source)

    @property
    def trace(self) -> Trace:
        """What has been recorded so far."""
        pool = self._pool
        trace = Trace(
            pool.slot_count, dict(pool.slot_bytes), tuple(self._calls), pool.kernels_store, pool.staging_bytes
        )
        return self._pages.added_to(trace) if self._pages else trace

    def stop(self) -> None:
        self._pool.observe(None)
        if self._pages:
            self._pages.stop()

    def _called(self, name: str, slots: Slots, streams: Sequence[str], number: int | None) -> None:
        self._calls.append(PoolCall(name, slots.copy(), tuple(streams), number))


class PageRecorder:
    """A cache's `Recorder`. It makes steps: sets of pages that had to be resident together.

    A step is the pages whose stamps changed in a pass, or the requested ones that loaded. It also has those
    that no policy could have evicted: ancestors, pins, and for a frame's loads all that the frame used. So
    every step fits in the pool, and a replay needs to know nothing of frames, pins or scenes.
    """

    def __init__(self, cache: PageCache) -> None:
        self._cache, slot_count = cache, cache.pool.slot_count
        self._steps: list[Step] = []
        self._stamps, self._touched_at = np.zeros(slot_count, np.uint32), np.zeros(slot_count, np.int64)
        self._boxed_at = np.zeros(slot_count, np.int64)
        self._boxes: list[tuple[Pages, Float64s]] = [(NO_SLOTS, np.empty((0, 2, 3)))]
        self._needed = self._protected = NO_SLOTS
        self._loads_before = cache.totals["loads"]
        self._load_count: float = 0
        self._pass_ended()
        self._steps = self._steps or [Step(cache.now, np.empty(0, USE))]
        cache.recorder, cache.launches.on_end = self, self._pass_ended

    def admitting(self, keep: Slots, used_before: float) -> None:
        self._record_uses()
        self._needed = keep
        self._protected = np.flatnonzero(self._last_used() >= used_before) if used_before else NO_SLOTS

    def admitted(self, slots: Slots) -> None:
        if len(slots):
            self._touched_at[slots] = self._cache.now
            self._add_step(np.concatenate([slots, self._needed]), self._protected)

    def dropped(self, pages: Pages) -> None:
        self._record_uses()
        uses = np.zeros(len(pages), USE)
        uses["page"], uses["parent"] = pages, NONE
        self._steps.append(Step(self._cache.now, uses, is_drop=True))

    def stop(self) -> None:
        cache = self._cache
        try:
            if not cache.closed:
                with cache.using():
                    self._pass_ended()
        finally:
            cache.recorder = cache.launches.on_end = None

    def added_to(self, trace: Trace) -> Trace:
        pages, boxes = map(np.concatenate, zip(*self._boxes, strict=True))
        pages, first = np.unique(pages, return_index=True)
        return replace(
            trace,
            steps=tuple(self._steps),
            load_count=int(self._load_count),
            boxed_pages=pages,
            boxes=boxes[first],
        )

    def _pass_ended(self) -> None:
        """Boxes are taken only here: in the middle of an edit, treelets may lack their parents."""
        self._record_uses()
        residents = self._cache.residents
        new = np.flatnonzero(residents.loaded_at > self._boxed_at)
        if len(new) and not self._cache.closed and (boxes := self._cache.table.boxes(new)) is not None:
            self._boxes.append((residents.page[new], boxes))
        self._boxed_at[new] = residents.loaded_at[new]

    def _record_uses(self) -> None:
        """Add a step for the pages that kernels have stamped, or the host has asked for, since the last."""
        residents, stamps = self._cache.residents, np.empty_like(self._stamps)
        cl.enqueue_copy(self._cache.queue, stamps, residents.stamps)
        is_used = (stamps != self._stamps) | (residents.touched_at != self._touched_at)
        self._stamps, self._touched_at = stamps, residents.touched_at.copy()
        if len(used := np.flatnonzero(is_used & (residents.loaded_at > 0))):
            self._add_step(used, NO_SLOTS)

    def _last_used(self) -> Int64s:
        return last_uses(self._stamps, self._touched_at, self._cache.now)

    def _add_step(self, used: Slots, kept: Slots) -> None:
        residents, table = self._cache.residents, self._cache.table
        self._load_count = self._cache.totals["loads"] - self._loads_before
        occupied, parents = residents.occupied(), np.full(residents.slot_count, NONE)
        if hasattr(table, "parents"):
            parents[occupied] = table.parents(occupied)
        child_counts = np.bincount(parents[parents != NONE], minlength=len(parents))
        family = [np.concatenate([used, kept, np.flatnonzero(residents.holds > child_counts)])]
        while len(family[-1]):
            above = parents[family[-1]]
            family.append(distinct(above[above != NONE]))
        slots = distinct(np.concatenate(family))
        slots = slots[residents.loaded_at[slots] > 0]
        uses = np.zeros(len(slots), USE)
        uses["page"], uses["level"] = residents.page[slots], table.levels(slots)
        uses["parent"] = np.where(np.isin(parents[slots], slots), residents.page[parents[slots]], NONE)
        uses["time"] = self._last_used()[slots] * np.isin(slots, used)
        self._steps.append(Step(self._cache.now, uses))
