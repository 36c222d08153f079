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
        self._streams = {
            name: UploadStream(name, size, storage.buffers[name], storage)
            for name, size in storage.slot_bytes.items()
        }
        self._pull = Pull()
        self._in_flight: deque[tuple[Event, list[Batch]]] = deque()

    def flush(self, budget: int | None, wait_for: Sequence[Event]) -> tuple[FlushReport, Slots]:
        """Return the report, and the slots sent."""
        storage, bus = self._storage, self._storage.bus
        batches = dirty = self.dirty.batches()
        spare_bytes = sys.maxsize if self._bridges else 0
        if budget is not None:
            batches = within_budget(dirty, storage.slot_bytes, budget)
            spare_bytes = min(spare_bytes, max(0, budget - self._bytes(batches)))
        # Only a kernel can read stores that are still in the queue without waiting for them.
        strategy = self._pull if not storage.shared and storage.behind else self._strategy
        if wait_for:
            bus.barrier(wait_for)
        commands_before = bus.command_count
        names, range_count, gap_bytes = {}, 0, 0
        for batch in batches:
            streams = tuple([self._streams[name] for name in batch.streams])
            upload = Upload(bus, batch.slots, streams, max(0, spare_bytes - gap_bytes), self._staging_bytes)
            ranges = strategy.upload(upload)
            names[name_of(strategy)] = True
            if ranges is None:
                range_count += count_ranges(batch.slots)
            else:
                range_count += len(ranges)
                gap_bytes += (covered(ranges) - len(batch.slots)) * upload.slot_bytes
        event = bus.barrier()
        command_count = bus.command_count - commands_before
        if batches:
            storage.uploading(event)
        storage.rest()
        self._in_flight.append((event, batches))
        for batch in batches:
            self.dirty.discard(batch)
        slots = all_slots(batches)
        report = FlushReport(
            strategy="+".join(names) or name_of(strategy),
            slot_count=len(slots),
            range_count=range_count,
            command_count=command_count,
            bytes_sent=self._bytes(batches) + gap_bytes,
            gap_bytes=gap_bytes,
            slots_left=0 if batches is dirty else len(all_slots(dirty)) - len(slots),
            event=event,
        )
        return report, slots

    def failed_batches(self) -> list[Batch]:
        """Forget the flushes that have ended, and return the slots of those that the device gave up."""
        failed = []
        while self._in_flight and (status := self._in_flight[0][0].command_execution_status) <= 0:
            batches = self._in_flight.popleft()[1]
            if status < 0:
                failed += batches
        return failed

    def _bytes(self, batches: list[Batch]) -> int:
        sizes = self._storage.slot_bytes
        return sum([len(batch.slots) * sizes[name] for batch in batches for name in batch.streams])
