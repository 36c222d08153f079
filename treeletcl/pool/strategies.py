"""The ways to bring dirty slots to the device."""

from dataclasses import replace

import numpy as np

from treeletcl.pool.bus import Buffer, Bus, Cost, SlotCopy
from treeletcl.pool.copying import gather
from treeletcl.pool.costs import cost_of
from treeletcl.pool.packed import BLOCK_BYTES, PackedRows, capacity, packed_bytes
from treeletcl.pool.ranges import Ranges, count_ranges, merge_ranges
from treeletcl.pool.upload import StrategyFactory, Upload, UploadStrategy, UploadStream

_IDLE_SECONDS = 0.002


class PerSlot:
    """A write for each slot of each stream: the baseline."""

    name = "per_slot"

    def upload(self, upload: Upload) -> Ranges:
        ranges = np.stack([upload.slots, upload.slots + 1], axis=1)
        _write_ranges(upload, ranges.tolist())
        return ranges


class MergedRanges:
    """A write for each range. If the pool allows, a range spans clean slots where that saves time."""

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
    """Copies into mapped regions. A region that spans clean slots is mapped with its contents intact.

    A map must wait for the queue, so on a busy queue this falls back to `MergedRanges`.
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


class Direct:
    """Rows lie packed in pinned blocks, and a kernel reads them from there into their slots.

    Rows that form one range take one write a stream instead. `fill` and `send` bypass the host copy.
    """

    name = "direct"

    def upload(self, upload: Upload) -> None:
        """Pack the slots a block at a time, so that packing one overlaps sending another."""
        bus, storage = upload.bus, upload.mirror
        storage.readable()
        step = capacity([stream.slot_bytes for stream in upload.streams], self._block_bytes(upload))
        for first in range(0, len(upload.slots), step):
            slots = upload.slots[first : first + step]
            packed = PackedRows(bus.pinned, upload.streams, len(slots))
            gather(slots, [(storage.rows(name), rows) for name, rows in packed.rows().items()])
            packed.address(slots)
            self.upload_packed(upload._replace(slots=slots, range_count=count_ranges(slots)), packed)
            bus.give_back(packed.block)
            bus.submit()

    def upload_packed(self, upload: Upload, packed: PackedRows) -> None:
        if upload.range_count == 1 and packed.is_in_order(upload.slots):
            for stream, rows in zip(upload.streams, packed.rows().values(), strict=True):
                upload.bus.write(stream.buffer, upload.slots.item(0) * stream.slot_bytes, rows)
        else:
            packed.scatter(upload.bus, self._source(upload, packed))

    def _block_bytes(self, upload: Upload) -> int:
        return BLOCK_BYTES

    def _source(self, upload: Upload, packed: PackedRows) -> Buffer:
        """Return a buffer in which a kernel finds the block's bytes."""
        upload.bus.unmap_block(packed.block)
        return packed.block.buffer


class Staging(Direct):
    """As `Direct`, but one write first takes each block to device memory, if `staging_bytes` has room."""

    name = "staged"

    def __init__(self) -> None:
        self._staging: Buffer | None = None

    def _block_bytes(self, upload: Upload) -> int:
        fits = upload.staging_bytes >= packed_bytes(upload.storage.slot_bytes.values(), 1)
        return min(upload.staging_bytes, BLOCK_BYTES) if fits else BLOCK_BYTES

    def _source(self, upload: Upload, packed: PackedRows) -> Buffer:
        if self._staging is None and packed.size <= upload.staging_bytes:
            size = max(packed.size, min(BLOCK_BYTES, _pool_bytes(upload)))
            self._staging = upload.bus.device_buffer(
                min(size, upload.staging_bytes, upload.bus.max_buffer_bytes)
            )
        if self._staging is None or packed.size > self._staging.size:
            return super()._source(upload, packed)
        upload.bus.write(self._staging, 0, packed.block.array[: packed.size])
        return self._staging


class Pull(Direct):
    """A kernel reads the dirty slots straight from the host copy, so the host copies nothing."""

    name = "pull"

    def __init__(self) -> None:
        self._copies: dict[tuple[UploadStream, ...], list[SlotCopy]] = {}

    def upload(self, upload: Upload) -> None:
        storage, streams = upload.mirror, upload.streams
        copies = self._copies.get(streams)
        if copies is None:
            copies = [SlotCopy(s.buffer, storage.locate(s.name), s.slot_bytes) for s in streams]
            self._copies[streams] = copies
        upload.bus.copy_slots(copies, storage.list_slots(upload.slots), len(upload.slots), packed=False)


class ZeroCopy(Direct):
    """The device's buffers are the host copy, so a flush has nothing to send."""

    name = "zero_copy"

    def upload(self, upload: Upload) -> None:
        pass


class Auto:
    """Chooses for each flush between writing ranges and a copy kernel, by their measured costs."""

    name = "auto"

    def __init__(self) -> None:
        self._ranges, self._direct, self._staged = MergedRanges(), Direct(), Staging()
        self._costs: tuple[Pull | Staging, Cost, Cost] | None = None

    def upload(self, upload: Upload) -> Ranges | None:
        self._costs = self._costs or self._measure(upload.bus)
        kernel, kernel_cost, ranges_cost = self._costs
        byte_count = len(upload.slots) * upload.slot_bytes
        range_count, covered_bytes = upload.range_count, byte_count
        if upload.spare_bytes:
            ranges = MergedRanges.ranges(upload)
            range_count, covered_bytes = len(ranges), covered(ranges) * upload.slot_bytes
        by_ranges = ranges_cost.seconds(range_count * len(upload.streams), covered_bytes)
        use_ranges = by_ranges < kernel_cost.seconds(0, byte_count)
        # After a pull the host copy is unmapped until the queue catches up. Writes would wait; a pull won't.
        if use_ranges and isinstance(kernel, Pull):
            use_ranges = upload.mirror.readable(0)
        chosen = self._ranges if use_ranges else kernel
        self.name = chosen.name
        return chosen.upload(upload)

    def upload_packed(self, upload: Upload, packed: PackedRows) -> None:
        chosen = self._direct if upload.bus.pulls else self._staged
        self.name = chosen.name
        chosen.upload_packed(upload, packed)

    def _measure(self, bus: Bus) -> tuple[Pull | Staging, Cost, Cost]:
        kernel = Pull() if bus.pulls else self._staged
        by_ranges, by_kernel = cost_of(bus, "ranges", MergedRanges), cost_of(bus, kernel.name, type(kernel))
        # Whatever a short measurement says, no kernel moves bytes faster than the driver's own copy.
        return kernel, replace(by_kernel, per_byte=max(by_kernel.per_byte, by_ranges.per_byte)), by_ranges


STRATEGIES: dict[str, StrategyFactory] = {
    strategy.name: strategy
    for strategy in (Auto, PerSlot, MergedRanges, Mapped, Staging, ZeroCopy, Pull, Direct)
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


def _pool_bytes(upload: Upload) -> int:
    """Return the most bytes that the whole pool takes when packed."""
    return packed_bytes(upload.storage.slot_bytes.values(), upload.storage.slot_count)


def _write_ranges(upload: Upload, ranges: list[list[int]]) -> None:
    for stream in upload.streams:
        host = stream.host
        for start, stop in ranges:
            upload.bus.write(stream.buffer, start * stream.slot_bytes, host[start:stop])
