"""The dirty slots of each stream: those changed on the host and not yet uploaded."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from treeletcl.pool.slots import NO_SLOTS, Slots, SlotSet, distinct


class SlotBatch(NamedTuple):
    """Sorted, distinct slots, in each of some streams."""

    slots: Slots
    streams: tuple[str, ...]


def all_slots(batches: list[SlotBatch]) -> Slots:
    """Return the slots of any of the batches, sorted."""
    if len(batches) == 1:
        return batches[0].slots
    return distinct(np.concatenate([NO_SLOTS, *(batch.slots for batch in batches)]))


def within_budget(batches: list[SlotBatch], slot_bytes: Mapping[str, int], budget: int) -> list[SlotBatch]:
    """Keep the lowest slots that fit in `budget` bytes, each with all of its dirty streams; one at least."""
    slots = all_slots(batches)
    sizes = np.zeros(len(slots), np.int64)
    for batch in batches:
        sizes[slots.searchsorted(batch.slots)] += sum(slot_bytes[name] for name in batch.streams)
    count = max(1, int(sizes.cumsum().searchsorted(budget, "right")))
    if count >= len(slots):
        return batches
    cut = (SlotBatch(batch.slots[batch.slots < slots[count]], batch.streams) for batch in batches)
    return [batch for batch in cut if len(batch.slots)]


class DirtySet:
    """A sorted set of slots for each stream.

    Most flushes follow a single write. So one batch is kept as it came, and enters the sets only if
    another follows.
    """

    def __init__(self, slot_count: int, streams: Iterable[str]) -> None:
        self._sets = {name: SlotSet(slot_count) for name in streams}
        self._sets_used = False
        self._single: SlotBatch | None = None

    def add(self, batch: SlotBatch) -> None:
        if not len(batch.slots) or not batch.streams:
            return
        if self._single or self._sets_used:
            self._merge()
            for name in batch.streams:
                self._sets[name].add(batch.slots)
        else:
            self._single = batch

    def discard(self, batch: SlotBatch) -> None:
        if batch is self._single:
            self._single = None
        elif self._single or self._sets_used:
            self._merge()
            for name in batch.streams:
                self._sets[name].discard(batch.slots)
            self._sets_used = any(self._sets.values())

    def batches(self) -> list[SlotBatch]:
        """Return all that is dirty. Streams with the same dirty slots share a batch."""
        if not self._sets_used:
            return [self._single] if self._single else []
        self._merge()
        batches: dict[bytes, SlotBatch] = {}
        for name, members in self._sets.items():
            if len(slots := members.lowest()):
                key = slots.tobytes()
                batches[key] = SlotBatch(slots, (*batches[key].streams, name) if key in batches else (name,))
        return list(batches.values())

    def _merge(self) -> None:
        self._sets_used = True
        if self._single:
            for name in self._single.streams:
                self._sets[name].add(self._single.slots)
            self._single = None
