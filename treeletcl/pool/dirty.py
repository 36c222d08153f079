"""Which slots of which streams the device has yet to get."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from treeletcl.pool.slots import NO_SLOTS, Slots, SlotSet, distinct


class DirtySlots(NamedTuple):
    """Sorted slots that are dirty in each of some streams."""

    slots: Slots
    streams: tuple[str, ...]


def all_slots(batches: list[DirtySlots]) -> Slots:
    """Return the slots of any of the batches, sorted."""
    if len(batches) == 1:
        return batches[0].slots
    return distinct(np.concatenate([NO_SLOTS, *(batch.slots for batch in batches)]))


def within_budget(batches: list[DirtySlots], slot_bytes: Mapping[str, int], budget: int) -> list[DirtySlots]:
    """Keep the lowest slots that fit in `budget` bytes, each with all of its dirty streams; one at least."""
    slots = all_slots(batches)
    sizes = np.zeros(len(slots), np.int64)
    for batch in batches:
        sizes[slots.searchsorted(batch.slots)] += sum(slot_bytes[name] for name in batch.streams)
    count = max(1, int(sizes.cumsum().searchsorted(budget, "right")))
    if count >= len(slots):
        return batches
    cut = (DirtySlots(batch.slots[batch.slots < slots[count]], batch.streams) for batch in batches)
    return [batch for batch in cut if len(batch.slots)]


class DirtySet:
    """A sorted set of slots for each stream.

    A lone batch, which is what most flushes find, stays the array that it came as and never enters the sets.
    """

    def __init__(self, slot_count: int, streams: Iterable[str]) -> None:
        self._sets = {name: SlotSet(slot_count) for name in streams}
        self._sets_used = False
        self._lone: DirtySlots | None = None

    def add(self, batch: DirtySlots) -> None:
        if not len(batch.slots) or not batch.streams:
            return
        if self._lone or self._sets_used:
            self._merge()
            for name in batch.streams:
                self._sets[name].add(batch.slots)
        else:
            self._lone = batch

    def discard(self, batch: DirtySlots) -> None:
        if batch is self._lone:
            self._lone = None
        elif self._lone or self._sets_used:
            self._merge()
            for name in batch.streams:
                self._sets[name].discard(batch.slots)
            self._sets_used = any(self._sets.values())

    def batches(self) -> list[DirtySlots]:
        """Return all that is dirty. Streams with the same dirty slots share a batch."""
        if not self._sets_used:
            return [self._lone] if self._lone else []
        self._merge()
        batches: dict[bytes, DirtySlots] = {}
        for name, members in self._sets.items():
            if len(slots := members.lowest()):
                key = slots.tobytes()
                batches[key] = DirtySlots(slots, (*batches[key].streams, name) if key in batches else (name,))
        return list(batches.values())

    def _merge(self) -> None:
        self._sets_used = True
        if self._lone:
            for name in self._lone.streams:
                self._sets[name].add(self._lone.slots)
            self._lone = None
