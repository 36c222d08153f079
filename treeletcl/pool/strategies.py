"""The ways to bring dirty slots to the device."""

from dataclasses import replace

import numpy as np

from treeletcl.pool.aligned import Bytes
from treeletcl.pool.bus import Buffer, Bus, Cost, Event, Place, SlotCopy
from treeletcl.pool.copying import gather
from treeletcl.pool.costs import cost_of
from treeletcl.pool.ranges import Ranges, merge_ranges
from treeletcl.pool.upload import StrategyFactory, Upload, UploadStrategy, UploadStream

_CHUNK_BYTES = 16 << 20
_IDLE_SECONDS = 0.002


class PerSlot:
    """A write for each slot of each stream: the baseline."""

    name = "per_slot"

    def upload(self, upload: Upload) -> Ranges:
        ranges = np.stack([upload.slots, upload.slots + 1], axis=1)
        _write_ranges(upload, ranges.tolist())
        return ranges


class MergedRanges:
    """A write for each range. Where the pool allows it, ranges bridge gaps that cost less than a write."""

    name = "ranges"

    def upload(self, upload: Upload) -> Ranges | None:
        if upload.range_count > 1:
            ranges = self.ranges(upload)
            _write_ranges(upload, ranges.tolist())
            return ranges
        first = int(upload.slots[0])
        _write_ranges(upload, [[first, first + len(upload.slots)]])
        return None

    @classmethod
    def ranges(cls, upload: Upload) -> Ranges:
        if upload.spare_bytes:
            gap_bytes = cost_of(upload.bus, cls.name, cls).gap_bytes * len(upload.streams)
            ranges = merge_ranges(upload.slots, gap_bytes // upload.slot_bytes)
            if (covered(ranges) - len(upload.slots)) * upload.slot_bytes <= upload.spare_bytes:
                return ranges
        return merge_ranges(upload.slots)


class Mapped:
    """Stores through mapped regions. A region that bridges gaps is mapped with its contents, and keeps them.

    A map would have to wait for a busy queue, so there the ranges are written instead.
    """

    name = "mapped"

    def __init__(self, gap_bytes: int | None = None) -> None:
        self._gap_bytes = gap_bytes

    def upload(self, upload: Upload) -> Ranges | None:
        bus, slots = upload.bus, upload.slots
        if not bus.wait(bus.barrier(), _IDLE_SECONDS):
            return MergedRanges().upload(upload)
        ranges = merge_ranges(slots, self._max_gap(upload))
        for stream in upload.streams:
            host, size = stream.host, stream.slot_bytes
            regions = []
            for (start, stop), (first, last) in zip(ranges.tolist(), slots.searchsorted(ranges), strict=True):
                full = last - first == stop - start
                array, event = bus.map(stream.buffer, start * size, (stop - start) * size, invalidate=full)
                regions.append((array, start, stop, None if full else slots[first:last]))
            bus.wait(event)
            for array, start, stop, some in regions:
                if some is None:
                    array[:] = host[start:stop].reshape(-1)
                else:
                    array.reshape(-1, size)[some - start] = host[some]
                bus.unmap(array)
        return None

    def _max_gap(self, upload: Upload) -> int:
        if self._gap_bytes is None and upload.bus.unified:
            return int(upload.slots[-1])
        if self._gap_bytes is None:
            # A bridged byte crosses the bus twice.
            self._gap_bytes = cost_of(upload.bus, self.name, lambda: Mapped(0)).gap_bytes // 2
        return self._gap_bytes * len(upload.streams) // upload.slot_bytes


class Staged:
    """Packs the slots into pinned memory, sends that with one write, and scatters it with a kernel.

    A large flush goes in chunks, so that packing one overlaps sending another.
    """

    name = "staged"

    def __init__(self) -> None:
        self._staging: Buffer | None = None
        self._chunks: list[tuple[Bytes, Event]] = []

    def upload(self, upload: Upload) -> None:
        bus, streams = upload.bus, upload.streams
        if self._staging is None:
            self._staging = self._allocate(upload)
        upload.storage.readable()
        entry, padding = upload.slot_bytes + 4, 16 * len(streams)
        capacity = (self._staging.size - padding) // entry
        for first in range(0, len(upload.slots), capacity):
            slots = upload.slots[first : first + capacity]
            chunk = self._free_chunk(bus, padding + len(slots) * entry)
            end = 4 * len(slots)
            chunk[:end].view(np.uint32)[:] = slots
            copies, pairs = [], []
            for stream in streams:
                start = -(-end // 16) * 16
                end = start + len(slots) * stream.slot_bytes
                copies.append(SlotCopy(stream.buffer, Place(self._staging, start), stream.slot_bytes))
                pairs.append((upload.storage.rows(stream.name), chunk[start:end].reshape(len(slots), -1)))
            gather(slots, pairs)
            self._chunks.append((chunk, bus.write(self._staging, 0, chunk[:end])))
            bus.copy_slots(copies, Place(self._staging, 0), len(slots), packed=True)
            bus.submit()

    @staticmethod
    def _allocate(upload: Upload) -> Buffer:
        """Staging is in device memory if a slot fits in the allowance, and else in the host's."""
        storage = upload.storage
        entry, padding = sum(storage.slot_bytes.values()) + 4, 16 * len(storage.slot_bytes)
        size = padding + entry * min(storage.slot_count, max(1, _CHUNK_BYTES // entry))
        if upload.staging_bytes >= padding + entry:
            return upload.bus.device_buffer(min(size, upload.staging_bytes))
        return upload.bus.host_buffer(size)

    def _free_chunk(self, bus: Bus, size: int) -> Bytes:
        """Return pinned memory that no write is reading. Waiting for some would block the flush."""
        for index, (chunk, event) in enumerate(self._chunks):
            if len(chunk) >= size and event.command_execution_status <= 0:
                return self._chunks.pop(index)[0]
        return bus.pinned_array(1 << (size - 1).bit_length())


class Pull:
    """A kernel reads the dirty slots straight from the host copy, so the host copies nothing."""

    name = "pull"

    def __init__(self) -> None:
        self._copies: dict[tuple[UploadStream, ...], list[SlotCopy]] = {}

    def upload(self, upload: Upload) -> None:
        storage, streams = upload.storage, upload.streams
        copies = self._copies.get(streams)
        if copies is None:
            copies = [SlotCopy(s.buffer, storage.places[s.name], s.slot_bytes) for s in streams]
            self._copies[streams] = copies
        upload.bus.copy_slots(copies, storage.list_slots(upload.slots), len(upload.slots), packed=False)


class ZeroCopy:
    """The device's buffers are the host copy, so a flush has nothing to send."""

    name = "zero_copy"

    def upload(self, upload: Upload) -> None:
        pass


class Auto:
    """Takes, for each flush, the strategy that was measured to be the fastest for its ranges and bytes."""

    name = "auto"

    def __init__(self) -> None:
        self._ranges = MergedRanges()
        self._rival: tuple[Pull | Staged, Cost, Cost] | None = None

    def upload(self, upload: Upload) -> Ranges | None:
        self._rival = self._rival or self._measure(upload.bus)
        kernel, kernel_cost, ranges_cost = self._rival
        byte_count = len(upload.slots) * upload.slot_bytes
        range_count, covered_bytes = upload.range_count, byte_count
        if upload.spare_bytes:
            ranges = MergedRanges.ranges(upload)
            range_count, covered_bytes = len(ranges), covered(ranges) * upload.slot_bytes
        by_ranges = ranges_cost.seconds(range_count * len(upload.streams), covered_bytes)
        use_ranges = by_ranges < kernel_cost.seconds(0, byte_count)
        # After a pull the host copy is out of reach until the queue catches up; another pull need not wait.
        if use_ranges and isinstance(kernel, Pull):
            use_ranges = upload.storage.readable(0)
        chosen = self._ranges if use_ranges else kernel
        self.name = chosen.name
        return chosen.upload(upload)

    @staticmethod
    def _measure(bus: Bus) -> tuple[Pull | Staged, Cost, Cost]:
        kernel = Pull() if bus.pulls else Staged()
        by_ranges, by_kernel = cost_of(bus, "ranges", MergedRanges), cost_of(bus, kernel.name, type(kernel))
        # Whatever a short measurement says, no kernel moves bytes faster than the driver's own copy.
        return kernel, replace(by_kernel, per_byte=max(by_kernel.per_byte, by_ranges.per_byte)), by_ranges


STRATEGIES: dict[str, StrategyFactory] = {
    strategy.name: strategy for strategy in (Auto, PerSlot, MergedRanges, Mapped, Staged, ZeroCopy, Pull)
}
UPLOAD_STRATEGIES = tuple(STRATEGIES)
"""The names that ``upload=`` takes."""


def make_strategy(upload: str | StrategyFactory | UploadStrategy) -> UploadStrategy:
    """Return the strategy that a name, a class or an instance stands for."""
    if isinstance(upload, str):
        if upload not in STRATEGIES:
            raise ValueError(f"upload is {upload!r}; choose from {', '.join(STRATEGIES)}")
        return STRATEGIES[upload]()
    strategy = upload() if callable(upload) else upload
    if not hasattr(strategy, "upload"):
        raise TypeError(f"upload must be a name, or a class with an upload method, not {upload!r}")
    return strategy


def covered(ranges: Ranges) -> int:
    """Return the number of slots in some ranges."""
    return int((ranges[:, 1] - ranges[:, 0]).sum())


def _write_ranges(upload: Upload, ranges: list[list[int]]) -> None:
    for stream in upload.streams:
        host = stream.host
        for start, stop in ranges:
            upload.bus.write(stream.buffer, start * stream.slot_bytes, host[start:stop])
