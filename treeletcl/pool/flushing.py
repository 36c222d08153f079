"""Turning dirty slots into uploads, and taking them back if an upload fails."""

import sys
from collections import deque
from collections.abc import Sequence

from treeletcl.pool.bus import Event
from treeletcl.pool.dirty import Batch, DirtySet, all_slots, within_budget
from treeletcl.pool.ranges import count_ranges
from treeletcl.pool.slots import Slots
from treeletcl.pool.storage import Storage
from treeletcl.pool.strategies import Pull, covered
from treeletcl.pool.upload import FlushReport, Upload, UploadStrategy, UploadStream, name_of


class Flusher:
    """Runs a pool's strategy. Slots become clean only once all their commands are in the queue."""

    def __init__(self, storage: Storage, strategy: UploadStrategy, staging_bytes: int, bridges: bool) -> None:
        self.dirty = DirtySet(storage.slot_count, storage.slot_bytes)
        self._storage, self._strategy = storage, strategy
        self._staging_bytes, self._bridges = staging_bytes, bridges
        self._layouts: dict[tuple[str, ...], tuple[tuple[UploadStream, ...], int]] = {}
        self._pull = Pull()
        self._in_flight: deque[tuple[Event, list[Batch]]] = deque()

    def flush(self, budget: int | None, wait_for: Sequence[Event]) -> tuple[FlushReport, Slots]:
        """Return the report, and the slots sent."""
        storage, bus = self._storage, self._storage.bus
        batches = dirty = self.dirty.batches()
        spare_bytes = sys.maxsize if self._bridges else 0
        if budget is not None:
            batches = within_budget(dirty, storage.slot_bytes, budget)
            needed = sum(len(slots) * self._layout(names)[1] for slots, names in batches)
            spare_bytes = min(spare_bytes, max(0, budget - needed))
        # Only a kernel can read stores that are still in the queue without waiting for them.
        strategy = self._pull if storage.behind() and not storage.shared else self._strategy
        if wait_for:
            bus.barrier(wait_for)
        commands_before = bus.command_count
        chosen, range_count, slot_bytes_sent, gap_bytes = {}, 0, 0, 0
        for slots, names in batches:
            streams, slot_bytes = self._layout(names)
            runs, spare = count_ranges(slots), max(0, spare_bytes - gap_bytes)
            ranges = strategy.upload(
                Upload(bus, slots, streams, slot_bytes, runs, spare, self._staging_bytes, storage)
            )
            chosen[name_of(strategy)] = True
            slot_bytes_sent += len(slots) * slot_bytes
            if ranges is None:
                range_count += runs
            else:
                range_count += len(ranges)
                gap_bytes += (covered(ranges) - len(slots)) * slot_bytes
        event = bus.barrier()
        command_count = bus.command_count - commands_before
        storage.rest(event if batches else None)
        self._in_flight.append((event, batches))
        for batch in batches:
            self.dirty.discard(batch)
        sent = all_slots(batches)
        slots_left = 0 if batches is dirty else len(all_slots(dirty)) - len(sent)
        name, bytes_sent = "+".join(chosen) or name_of(strategy), slot_bytes_sent + gap_bytes
        return FlushReport(
            name, len(sent), range_count, command_count, bytes_sent, gap_bytes, slots_left, event
        ), sent

    def failed_batches(self) -> list[Batch]:
        """Forget the flushes that have ended, and return the slots of those that the device gave up."""
        failed = []
        while self._in_flight and (status := self._in_flight[0][0].command_execution_status) <= 0:
            batches = self._in_flight.popleft()[1]
            if status < 0:
                failed += batches
        return failed

    def _layout(self, names: tuple[str, ...]) -> tuple[tuple[UploadStream, ...], int]:
        """Return some streams as a strategy gets them, and their bytes a slot."""
        if names not in self._layouts:
            storage = self._storage
            streams = [UploadStream(n, storage.slot_bytes[n], storage.buffers[n], storage) for n in names]
            self._layouts[names] = tuple(streams), sum(stream.slot_bytes for stream in streams)
        return self._layouts[names]
