"""Giving slots to pages: evicting others, uploading finished reads, and keeping the pins."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from treeletcl.cache.backlog import Backlog
from treeletcl.cache.eviction import EvictionPolicy
from treeletcl.cache.reader import Read, Reader
from treeletcl.cache.table import NO_SLOTS, NONE, Pages, Slots, Wanted
from treeletcl.errors import PoolError
from treeletcl.process.interrupts import uninterrupted

if TYPE_CHECKING:
    from treeletcl.cache.cache import PageCache


class Admission:
    """Changes a cache's pool, residents and page table together, with Ctrl-C deferred, so they agree."""

    def __init__(self, cache: "PageCache", policy: EvictionPolicy, reader: Reader, backlog: Backlog) -> None:
        # A cycle would keep the pool of a cache that was never closed until the collector runs.
        self._cache: PageCache = weakref.proxy(cache)
        self._policy, self._reader, self._backlog = policy, reader, backlog
        self.is_pinned, self.pinned_count = np.zeros(cache.page_count, bool), 0

    def set_pinned(self, pages: Pages, is_pinned: bool) -> None:
        """Pin or unpin distinct pages. A pinned page holds its slot whenever it is resident."""
        changed, step = pages[self.is_pinned[pages] != is_pinned], 1 if is_pinned else -1
        slots = self._cache.residents.find(changed)
        with uninterrupted():
            self.is_pinned[changed] = is_pinned
            self.pinned_count += step * len(changed)
            self._cache.residents.holds[slots[slots != NONE]] += step

    def upload_finished(self, finished: list[Read], budget_bytes: int, spare: int = 0) -> int:
        """Upload finished reads, then begin a frame. Return the pages loaded, or raise a read's error.

        `frame_start` moves only afterwards, so the uploads spare what the last frame used.
        """
        cache = self._cache
        failed = [read for read in finished if read.error]
        reads = [read for read in finished if not read.error]
        try:
            if not finished:
                return 0
            with uninterrupted():
                for read in failed:
                    self._reader.end(read)
                count = self._upload(reads, budget_bytes // cache.page_bytes, spare) if reads else 0
        finally:
            cache.frame_start = cache.now = cache.now + 1
        if failed and (error := failed[0].error):
            raise error
        return count

    def _upload(self, reads: list[Read], limit: int, spare: int) -> int:
        """Upload at most `limit` pages of finished reads: those that are still wanted and get a slot."""
        cache = self._cache
        wanted, is_wanted = reads[0].wanted, reads[0].is_valid
        if len(reads) > 1:  # Naming the dtype skips NumPy's slow promotion of struct types.
            wanted = np.concatenate([read.wanted for read in reads], dtype=wanted.dtype, casting="no")
            is_wanted = np.concatenate([read.is_valid for read in reads])
        is_wanted = (
            is_wanted & cache.table.is_current(wanted) & (cache.residents.find(wanted["page"]) == NONE)
        )
        rows, slots = is_wanted.nonzero()[0], np.full(len(wanted), NONE)
        # Free slots may be few, so this frame's requests go before those of earlier frames.
        if reads[0].is_urgent.any():
            is_urgent = np.concatenate([read.is_urgent for read in reads])[rows]
            rows = np.concatenate([rows[is_urgent], rows[~is_urgent]])
        rows = rows[:limit]
        with self.admitting(wanted.take(rows), NO_SLOTS, cache.frame_start, spare) as admitted:
            slots[rows[: len(admitted)]], end = admitted, 0
            for read in reads:
                part = slice(end, end := end + len(read.wanted))
                targets = slots[part][read.order]
                sent = (targets != NONE).nonzero()[0]
                if not len(sent) and is_wanted[part].any():
                    continue  # None got a slot, so the read stays in flight until a later frame.
                self._reader.end(read)
                if len(sent) == len(targets):
                    cache.pool.send(targets, read.staged)
                else:  # Pages left without a slot are read again later.
                    cache.pool.send(targets[sent], read.staged, sent)
                    self._backlog.add(
                        read.wanted["page"][is_wanted[part] & (slots[part] == NONE)], first=True
                    )
        return len(admitted)

    @contextlib.contextmanager
    def admitting(self, wanted: Wanted, keep: Slots, used_before: float, spare: int = 0) -> Iterator[Slots]:
        """Yield slots for as many wanted pages as fit. The block uploads them; then they become resident.

        Victims are slots outside `keep` whose last use was before the time `used_before`, so 0 evicts nothing
        and infinity anything. If any victim is needed, `spare` more are evicted too. If the block raises, the
        victims stay evicted and the new pages are not resident.
        """
        cache = self._cache
        victims = slots = NO_SLOTS
        if cache.recorder:
            cache.recorder.admitting(keep, used_before)
        if (shortage := len(wanted) - cache.pool.free_count) > 0 and used_before:
            keep = np.concatenate([keep, cache.table.needs(wanted)])
            chosen = cache.residents.choose_victims(
                shortage + spare, self._policy, cache.table, keep, cache.now, used_before
            )
        else:
            chosen = NO_SLOTS
        cache.now += 1
        try:
            with uninterrupted():
                self.free(victims := chosen)
                cache.totals["evictions"] += len(victims)
                slots = self._allocate(min(len(wanted), cache.pool.free_count))
            wanted, in_page_order = wanted[: len(slots)], np.empty_like(slots)
            # With pages and slots in the same order, reads and uploads merge into the longest ranges.
            in_page_order[wanted["page"].argsort()] = slots
            yield in_page_order
            with uninterrupted():
                cache.table.change(victims, wanted, in_page_order)
                cache.residents.add(wanted["page"], in_page_order, cache.now)
                if self.pinned_count:
                    cache.residents.holds[in_page_order] += self.is_pinned[wanted["page"]]
                self.count_loads(len(slots))
                victims = slots = NO_SLOTS
                if cache.recorder:
                    cache.recorder.admitted(in_page_order)
        except BaseException:
            with uninterrupted():
                cache.table.change(victims, wanted[:0], NO_SLOTS)
                cache.pool.free(slots)
            raise

    def _allocate(self, count: int) -> Slots:
        """Allocate slots, in halves if need be: a user's allocator may give only contiguous runs."""
        try:
            return self._cache.pool.allocate(count)
        except PoolError:
            if count == 1:
                raise
        first = self._allocate(count // 2)
        try:
            return np.concatenate([first, self._allocate(count - count // 2)])
        except PoolError:
            self._cache.pool.free(first)
            raise

    def free(self, slots: Slots) -> None:
        """Give slots back to the pool. The caller tells the page table."""
        if len(slots):
            self._cache.pool.free(slots)
            self._cache.residents.remove(slots)

    def count_loads(self, count: int) -> None:
        """Add loaded pages to the statistics."""
        self._cache.totals["loads"] += count
        self._cache.totals["bytes_uploaded"] += count * self._cache.page_bytes
