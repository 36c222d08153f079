"""Which page is in which slot, when each was last used, and which may be evicted."""

import itertools

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Int64s, UInt32s
from treeletcl.cache.eviction import Candidates, EvictionPolicy, lowest_ranked
from treeletcl.cache.table import NO_SLOTS, STAMP_BYTES, Pages, PageTable, Slots, grown

SAMPLE_SLOTS = 1 << 13
"""Eviction looks at a sample of at least this many slots, so its cost does not grow with the pool."""
_RUN_SLOTS = 64
"""The sample is runs of this many slots, evenly spaced."""
_ZERO = np.zeros(1, np.uint32)


def last_uses(stamps: UInt32s, touched_at: Int64s, now: int) -> Int64s:
    """Return when some slots were last used, by kernels or by the host."""
    ages = np.uint32(now & 0xFFFFFFFF) - stamps  # Right even after 32 bits wrap around.
    return np.maximum(now - ages.astype(np.int64), touched_at)


class Residents:
    """What each slot holds, in host arrays indexed by slot, and the device's `stamps`.

    A kernel that uses a slot stores the low 32 bits of the cache's clock in its stamp. The host reads stamps
    only to choose victims.
    """

    def __init__(self, queue: cl.CommandQueue, slot_count: int, page_count: int) -> None:
        self._queue, self.slot_count = queue, slot_count
        self.stamps = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, STAMP_BYTES * slot_count)
        cl.enqueue_fill_buffer(queue, self.stamps, _ZERO, 0, self.stamps.size)
        self.page = np.zeros(slot_count, np.int64)
        self.loaded_at = np.zeros(slot_count, np.int64)
        """The clock's time at the load, or 0 for an empty slot. So it also tells a slot's pages apart."""
        self.touched_at = np.zeros(slot_count, np.int64)
        """When the host last loaded or asked for the page."""
        self.holds = np.zeros(slot_count, np.int64)
        """Counts the reasons not to evict a page, such as a pin or resident children."""
        self._slot_plus_one = np.zeros(page_count, np.int32)
        """By page. 0 means not resident, so that the untouched part of a huge array takes no memory."""
        self._sample_numbers = itertools.count()

    def grow(self, page_count: int) -> None:
        """Make room for higher page numbers."""
        self._slot_plus_one = grown(self._slot_plus_one, page_count)

    def find(self, pages: Pages) -> Slots:
        """Return each page's slot, or `NONE`."""
        return np.subtract(self._slot_plus_one[pages], 1, dtype=np.int64)

    def occupied(self) -> Slots:
        """Return all slots that have a page."""
        return self.loaded_at.nonzero()[0]

    def add(self, pages: Pages, slots: Slots, now: int) -> None:
        """Record pages in their new slots."""
        self.page[slots], self._slot_plus_one[pages] = pages, slots + 1
        self.loaded_at[slots] = self.touched_at[slots] = now

    def remove(self, slots: Slots) -> None:
        """Record that slots are empty. `page` keeps what they held until they are filled again."""
        self._slot_plus_one[self.page[slots]] = 0
        self.loaded_at[slots] = self.holds[slots] = 0

    def choose_victims(
        self, count: int, policy: EvictionPolicy, table: PageTable, keep: Slots, now: int, used_before: float
    ) -> Slots:
        """Return up to `count` sorted slots outside `keep`, with no hold and no use since `used_before`.

        The candidates come from a sample of the pool, which is made four times as dense until it has twice
        `count` of them. The policy then chooses among those.
        """
        spacing = max(self.slot_count // max(SAMPLE_SLOTS, 4 * count), 1)
        self.holds[keep] += 1
        try:
            while True:
                slots, stamps = self._sample(spacing)
                last_used = last_uses(stamps, self.touched_at[slots], now)
                is_evictable = (
                    (last_used < used_before) & (self.holds[slots] == 0) & (self.loaded_at[slots] > 0)
                )
                if spacing == 1 or np.count_nonzero(is_evictable) >= 2 * count:
                    break
                spacing = max(spacing // 4, 1)
        finally:
            self.holds[keep] -= 1
        slots, last_used = slots[is_evictable], last_used[is_evictable]
        if len(slots) <= count:
            return slots if count else NO_SLOTS
        candidates = Candidates(
            slots,
            last_used,
            self.loaded_at[slots],
            table.levels(slots),
            self.page[slots],
            lambda: table.boxes(slots),
        )
        return np.sort(slots[lowest_ranked(policy, candidates, count)])

    def _sample(self, spacing: int) -> tuple[Slots, UInt32s]:
        """Return every `spacing`-th run of slots, from a new offset each time, and their stamps."""
        if spacing == 1:
            stamps = np.empty(self.slot_count, np.uint32)
            cl.enqueue_copy(self._queue, stamps, self.stamps)
            return np.arange(self.slot_count), stamps
        first, step = next(self._sample_numbers) % spacing * _RUN_SLOTS, spacing * _RUN_SLOTS
        starts = np.arange(self.slot_count // step) * step + first
        stamps, run_bytes = np.empty(len(starts) * _RUN_SLOTS, np.uint32), _RUN_SLOTS * STAMP_BYTES
        cl.enqueue_copy(  # type: ignore[call-overload]
            self._queue,
            stamps,
            self.stamps,
            buffer_origin=(first * STAMP_BYTES, 0),
            host_origin=(0, 0),
            region=(run_bytes, len(starts)),
            buffer_pitches=(step * STAMP_BYTES,),
            host_pitches=(run_bytes,),
        )
        return (starts[:, None] + np.arange(_RUN_SLOTS)).ravel(), stamps
