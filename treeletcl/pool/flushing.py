"""Turning dirty slots into uploads, and tracking the uploads in flight in case one fails."""

import mmap
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treeletcl.pool.bus import Event
from treeletcl.pool.dirty import DirtySet, SlotBatch, all_slots, within_budget
from treeletcl.pool.packed import PackedRows
from treeletcl.pool.ranges import count_ranges
from treeletcl.pool.slots import Slots
from treeletcl.pool.storage import MirroredStorage, Storage
from treeletcl.pool.strategies import Pull, covered
from treeletcl.pool.upload import FlushReport, Upload, UploadStrategy, UploadStream, name_of
from treeletcl.system import PRIVATE_MEMORY

_SEND_WAIT_SECONDS = 0.001


class Flusher:
    """Runs a pool's strategy. Slots become clean only once all their commands are in the queue."""

    def __init__(self, storage: Storage, strategy: UploadStrategy, staging_bytes: int, bridges: bool) -> None:
        self.dirty = DirtySet(storage.slot_count, storage.slot_bytes)
        self.storage, self.takes_packed = storage, hasattr(strategy, "upload_packed")
        self._strategy: Any = strategy
        self._staging_bytes, self._bridges = staging_bytes, bridges
        self._layouts: dict[tuple[str, ...], tuple[tuple[UploadStream, ...], int]] = {}
        self._pull = Pull()
        # Each upload's event and slots, and whether the host copy keeps its rows.
        self._in_flight: deque[tuple[Event, list[SlotBatch], bool]] = deque()

    def stored(self, batch: SlotBatch) -> None:
        """Note that the host copy has new rows for the device."""
        self.storage.set_current(batch, is_current=True)
        self.dirty.add(batch)

    def flush(self, budget: int | None, wait_for: Sequence[Event]) -> tuple[FlushReport, Slots]:
        """Upload the dirty slots that fit in the budget. Return the report, and the slots sent."""
        batches = dirty = self.dirty.batches()
        spare_bytes = sys.maxsize
        if budget is not None:
            batches = within_budget(dirty, self.storage.slot_bytes, budget)
            spare_bytes = max(0, budget - sum(len(slots) * self.layout(names)[1] for slots, names in batches))
        if wait_for:
            self.storage.bus.barrier(wait_for)
        report = self.upload(batches, spare_bytes)
        if batches is not dirty:
            report = replace(report, slots_left=len(all_slots(dirty)) - report.slot_count)
        return report, all_slots(batches)

    def upload(self, batches: list[SlotBatch], spare_bytes: int = sys.maxsize) -> FlushReport:
        """Upload dirty slots from the host copy."""
        storage, bus, strategy = self.storage, self.storage.bus, self._strategy
        if isinstance(storage, MirroredStorage) and storage.has_queued_stores():
            # Some writes to the host copy are still queued. A kernel runs after them; the host would wait.
            strategy = self._pull
        if not self._bridges or storage.was_bypassed:
            spare_bytes = 0
        commands_before = bus.command_count
        chosen, range_count, slot_bytes_sent, gap_bytes = {}, 0, 0, 0
        for batch in batches:
            upload = self._describe(batch, max(0, spare_bytes - gap_bytes))
            ranges = strategy.upload(upload)
            chosen[name_of(strategy)] = True
            slot_bytes_sent += len(batch.slots) * upload.slot_bytes
            if ranges is None:
                range_count += upload.range_count
            else:
                range_count += len(ranges)
                gap_bytes += (covered(ranges) - len(batch.slots)) * upload.slot_bytes
        event = bus.barrier()
        command_count = bus.command_count - commands_before
        storage.release(event if batches else None)
        self._in_flight.append((event, batches, True))
        for batch in batches:
            self.dirty.discard(batch)
        name, bytes_sent = "+".join(chosen) or name_of(strategy), slot_bytes_sent + gap_bytes
        slot_count = len(all_slots(batches))
        return FlushReport(name, slot_count, range_count, command_count, bytes_sent, gap_bytes, 0, event)

    def send(self, batch: SlotBatch, packed: PackedRows) -> FlushReport:
        """Upload packed rows, superseding any dirty rows of their slots, and give their block back."""
        storage, bus = self.storage, self.storage.bus
        if not len(batch.slots):
            bus.pinned.give_back(packed.block)
            return self.upload([])
        if not self.takes_packed and storage.acquire(batch, _SEND_WAIT_SECONDS):
            storage.store(batch, packed.slots, packed.chosen_rows())
            bus.pinned.give_back(packed.block)
            self.stored(batch)
            return self.upload([batch])
        commands_before, upload = bus.command_count, self._describe(batch, 0)
        storage.set_current(batch, is_current=False)
        if self.takes_packed:
            ranges = self._strategy.upload_packed(upload, packed)
        else:
            ranges = self._strategy.upload(upload._replace(streams=self._sparse(packed)))
        event = bus.give_back(packed.block)
        bus.submit()
        self._in_flight.append((event, [batch], False))
        self.dirty.discard(batch)
        name, count = name_of(self._strategy), len(batch.slots)
        range_count = upload.range_count if ranges is None else len(ranges)
        command_count = bus.command_count - commands_before
        return FlushReport(name, count, range_count, command_count, count * upload.slot_bytes, 0, 0, event)

    def failed_batches(self) -> list[tuple[SlotBatch, bool]]:
        """Forget the uploads that have ended. Return the failed ones, and whether their rows are kept."""
        failed = []
        while self._in_flight and (status := self._in_flight[0][0].command_execution_status) <= 0:
            _, batches, is_kept = self._in_flight.popleft()
            if status < 0:
                failed += [(batch, is_kept) for batch in batches]
        return failed

    def layout(self, names: tuple[str, ...]) -> tuple[tuple[UploadStream, ...], int]:
        """Return some streams as a strategy gets them, and their bytes a slot."""
        if names not in self._layouts:
            storage = self.storage
            streams = [
                UploadStream(n, storage.slot_bytes[n], storage.buffers[n], storage.upload_rows) for n in names
            ]
            self._layouts[names] = tuple(streams), sum(stream.slot_bytes for stream in streams)
        return self._layouts[names]

    def _describe(self, batch: SlotBatch, spare_bytes: int) -> Upload:
        (streams, slot_bytes), storage, slots = self.layout(batch.streams), self.storage, batch.slots
        range_count = count_ranges(slots)
        return Upload(
            storage.bus, slots, streams, slot_bytes, range_count, spare_bytes, self._staging_bytes, storage
        )

    def _sparse(self, packed: PackedRows) -> tuple[UploadStream, ...]:
        """Return streams with a temporary `host` of just the packed rows, for when the real one is busy.

        It spans the whole pool, but the system allocates only the memory pages that are touched.
        """
        hosts = {}
        for name, rows in packed.chosen_rows().items():
            shape = self.storage.slot_count, rows.shape[1]
            hosts[name] = np.ndarray(
                shape, np.uint8, mmap.mmap(-1, shape[0] * shape[1], access=PRIVATE_MEMORY)
            )
            hosts[name][packed.slots] = rows
        return tuple(stream._replace(upload_rows=hosts.__getitem__) for stream in packed.streams)
