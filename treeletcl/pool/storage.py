"""A pool's memory: a device buffer for each stream, and the host's view of it.

The host copy lies in OpenCL buffers, which either the host or the queue may use, never both::

    ABSENT or UNMAPPED --- enqueue a map ---> MAPPING --- its event completes ---> MAPPED
              ^                                  |                                   |
              +------------- unmap --------------+-----------------------------------+

A map waits for all earlier commands, which may take long. Then `store` enqueues writes instead of waiting.
"""

import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from treeletcl.arrays.types import Bools, Bytes
from treeletcl.pool.aligned import ALIGNMENT
from treeletcl.pool.bus import Buffer, BufferOffset, Bus, Event
from treeletcl.pool.copying import gather, scatter
from treeletcl.pool.dirty import SlotBatch
from treeletcl.pool.ranges import merge_ranges, runs_in_order
from treeletcl.pool.slots import Slots

WAIT_SECONDS = 0.1
"""How long a call waits for a busy queue before it takes a path that needs no wait."""


class MapState(enum.Enum):
    """Who may use the host copy: nobody, as it isn't allocated; commands; the host soon; the host."""

    ABSENT = enum.auto()
    UNMAPPED = enum.auto()
    MAPPING = enum.auto()
    MAPPED = enum.auto()


class Storage(ABC):
    """What shared and mirrored memory have in common."""

    was_bypassed = False
    """Whether rows have ever reached the device without passing through the host copy."""

    def __init__(
        self, bus: Bus, slot_count: int, slot_bytes: dict[str, int], buffers: dict[str, Buffer]
    ) -> None:
        self.bus, self.slot_count, self.slot_bytes, self.buffers = bus, slot_count, slot_bytes, buffers
        self.state = MapState.UNMAPPED
        self._maps: list[Bytes] = []
        self._last_map: Event = None
        self._queued_store: Event | None = None

    @abstractmethod
    def acquire(self, batch: SlotBatch, seconds: float | None = None) -> bool:
        """Make these slots of `rows` writable by the host. Return False if that takes over `seconds`."""

    @abstractmethod
    def rows(self, stream: str) -> Bytes:
        """Return the host copy of a stream, a row a slot."""

    @abstractmethod
    def locate(self, stream: str) -> BufferOffset:
        """Return the buffer and offset of a stream's host copy."""

    @abstractmethod
    def release(self, upload: Event | None = None) -> None:
        """Make the device's buffers usable by kernels. Block host writes until `upload` completes."""

    def upload_rows(self, stream: str) -> Bytes:
        """Return `rows` as the source of this flush's commands. They stay unchanged until it completes."""
        return self.rows(stream)

    def set_current(self, batch: SlotBatch, is_current: bool) -> None:  # noqa: B027
        """Record whether the host copy of some slots is current, or an upload has bypassed it."""

    def current_part(self, batch: SlotBatch) -> list[SlotBatch]:
        """Return the part of a batch whose host copy is current."""
        return [batch]

    def unmap(self) -> None:
        """Hand the host copy to the queue. Arrays from `rows` become invalid."""
        if self._maps:
            self.state = MapState.UNMAPPED
        while self._maps:
            self.bus.unmap(self._maps.pop())

    def recover(self) -> None:
        """Return to a known state after a failure or an interrupt at any point."""
        if self.state is not MapState.ABSENT:
            self.state = MapState.UNMAPPED
        self._maps, self._queued_store = [], None
        self.bus.unmap_all()

    def has_queued_stores(self) -> bool:
        """Whether writes that `store` enqueued have yet to reach the host copy."""
        return self._queued_store is not None and not self.bus.wait(self._queued_store, 0)

    def store(self, batch: SlotBatch, slots: Slots, rows: Mapping[str, Bytes], *, wait: bool = False) -> None:
        """Put rows in the host copy. If it can't be mapped soon, enqueue writes from a copy of the rows."""
        if self.acquire(batch, None if wait else 0 if self.has_queued_stores() else WAIT_SECONDS):
            scatter(slots, [(self.rows(name), packed) for name, packed in rows.items()])
            return
        self.unmap()
        for name, packed in rows.items():
            self._queued_store = _move_packed(self.bus.write, self.locate(name), slots, packed.copy())

    def fetch(self, batch: SlotBatch, slots: Slots, packed: Bytes) -> None:
        """Fill packed rows with what the device holds in the batch's one stream."""
        self.bus.wait(
            _move_packed(self.bus.read, BufferOffset(self.buffers[batch.streams[0]], 0), slots, packed)
        )
        self.release()

    def move_in_place(self, command: Callable[..., Event], stream: str, slots: Slots, host: Bytes) -> None:
        """Read or write sorted slots between the device and the same slots of `host`, and wait."""
        flat = host.reshape(-1)
        for start, stop in (merge_ranges(slots) * self.slot_bytes[stream]).tolist():
            command(self.buffers[stream], start, flat[start:stop])
        if len(slots):
            self.bus.wait(self.bus.barrier())

    def _map(self, buffer: Buffer, offset: int, size: int) -> None:
        array, self._last_map = self.bus.map(buffer, offset, size)
        self._maps.append(array)
        self.state = MapState.MAPPING

    def _await_maps(self, seconds: float | None) -> bool:
        if self.state is MapState.MAPPING:
            if not self.bus.wait(self._last_map, seconds):
                return False
            self.state, self._queued_store = MapState.MAPPED, None
        return True


class SharedStorage(Storage):
    """The device's buffers are the host copy. Between calls they are UNMAPPED.

    Some drivers copy what is mapped, so only the streams in use are mapped, from the first slot to the last.
    """

    def __init__(
        self, bus: Bus, slot_count: int, slot_bytes: dict[str, int], memory: Mapping[str, Bytes]
    ) -> None:
        super().__init__(bus, slot_count, slot_bytes, {n: bus.shared_buffer(memory[n]) for n in slot_bytes})
        # View `memory` itself. Mapping gives the same addresses, but its arrays would dangle after `close`.
        self._rows = {
            n: np.ndarray((slot_count, size), np.uint8, memory[n]) for n, size in slot_bytes.items()
        }
        self._spans: dict[str, tuple[int, int]] = {}

    def acquire(self, batch: SlotBatch, seconds: float | None = None) -> bool:
        if self.state is MapState.UNMAPPED:
            self._spans = {}
        for name in batch.streams if len(batch.slots) else ():
            start, stop, size = batch.slots.item(0), batch.slots.item(-1) + 1, self.slot_bytes[name]
            # Maps may not overlap, so a span that is already mapped grows by a map at either end.
            low, high = self._spans.get(name, (start, start))
            if start < low:
                self._map(self.buffers[name], start * size, (low - start) * size)
            if stop > high:
                self._map(self.buffers[name], high * size, (stop - high) * size)
            self._spans[name] = min(start, low), max(stop, high)
        return self._await_maps(seconds)

    def rows(self, stream: str) -> Bytes:
        return self._rows[stream]

    def locate(self, stream: str) -> BufferOffset:
        return BufferOffset(self.buffers[stream], 0)

    def release(self, upload: Event | None = None) -> None:
        self.unmap()
        self.bus.submit()

    def fetch(self, batch: SlotBatch, slots: Slots, packed: Bytes) -> None:
        if not self.bus.unified:
            super().fetch(batch, slots, packed)
            return
        self.acquire(batch)
        gather(slots, [(self.rows(batch.streams[0]), packed)])
        self.release()


class MirroredStorage(Storage):
    """The host copy is pinned memory apart from the device's buffers. Between calls it is mapped.

    Streams are packed into as few buffers as possible, since a flush pays to unmap and map each one. The
    region named None holds the list of slots for `Pull`.
    """

    def __init__(self, bus: Bus, slot_count: int, slot_bytes: dict[str, int], lazy: bool = False) -> None:
        sizes = {name: slot_count * size for name, size in slot_bytes.items()}
        super().__init__(
            bus, slot_count, slot_bytes, {n: bus.device_buffer(size) for n, size in sizes.items()}
        )
        self.state = MapState.ABSENT
        self._locations, self._host_sizes = _pack(
            [*sizes.items(), (None, 4 * slot_count)], bus.max_buffer_bytes
        )
        self._upload: Event | None = None
        self._is_read_by_upload = False
        self._bypassed: dict[str, Bools] = {name: np.zeros(slot_count, bool) for name in slot_bytes}
        if not lazy:
            self.readable(0.001)  # Lets an idle queue finish the first map, without waiting for a busy one.
            self.release()

    @functools.cached_property
    def _host_buffers(self) -> list[Buffer]:
        return [self.bus.host_buffer(size) for size in self._host_sizes]

    def readable(self, seconds: float | None = None) -> bool:
        """Map the host copy. Return False if that takes over `seconds`."""
        if self.state in (MapState.ABSENT, MapState.UNMAPPED):
            self._map_all()
        return self._await_maps(seconds)

    def writable(self, seconds: float | None = None) -> bool:
        """As `readable`, once no upload is reading the host copy."""
        if not self.readable(seconds) or (
            self._upload is not None and not self.bus.wait(self._upload, seconds)
        ):
            return False
        self._upload = None
        return True

    def acquire(self, batch: SlotBatch, seconds: float | None = None) -> bool:
        return self.writable(seconds)

    def rows(self, stream: str) -> Bytes:
        index, offset = self._locations[stream]
        return np.ndarray((self.slot_count, self.slot_bytes[stream]), np.uint8, self._maps[index], offset)

    def locate(self, stream: str | None) -> BufferOffset:
        index, offset = self._locations[stream]
        return BufferOffset(self._host_buffers[index], offset)

    def upload_rows(self, stream: str) -> Bytes:
        self.readable()
        self._is_read_by_upload = True
        return self.rows(stream)

    def set_current(self, batch: SlotBatch, is_current: bool) -> None:
        self.was_bypassed = self.was_bypassed or not is_current
        if self.was_bypassed:
            for name in batch.streams:
                self._bypassed[name][batch.slots] = not is_current

    def current_part(self, batch: SlotBatch) -> list[SlotBatch]:
        if not self.was_bypassed:
            return [batch]
        return [SlotBatch(batch.slots[~self._bypassed[name][batch.slots]], (name,)) for name in batch.streams]

    def list_slots(self, slots: Slots) -> BufferOffset:
        """Write a uint32 list of slots for the copy kernel, `unmap`, and return where the list is."""
        if self._maps and self.writable(0):
            index, offset = self._locations[None]
            np.ndarray(len(slots), np.uint32, self._maps[index], offset)[:] = slots
            self.unmap()
        else:
            self.unmap()
            self.bus.write(*self.locate(None), slots.astype(np.uint32))
        return self.locate(None)

    def release(self, upload: Event | None = None) -> None:
        if self.state is MapState.UNMAPPED:
            self._map_all(upload)
        elif upload is not None and self._is_read_by_upload:
            self._upload, self._is_read_by_upload = upload, False
        self.bus.submit()

    def recover(self) -> None:
        self._upload = None
        super().recover()

    def _map_all(self, upload: Event | None = None) -> None:
        buffers = self._host_buffers
        # NVIDIA's driver completes a map even while earlier kernels read that memory, so add a barrier.
        self._upload = upload or self.bus.barrier()
        for buffer in buffers:
            self._map(buffer, 0, buffer.size)


def _pack(
    sizes: list[tuple[str | None, int]], limit: int
) -> tuple[dict[str | None, tuple[int, int]], list[int]]:
    """Lay regions out in buffers of at most `limit` bytes. Return (buffer, offset) by name, and sizes."""
    locations, ends = {}, [0]
    for name, size in sizes:
        offset = -(-ends[-1] // ALIGNMENT) * ALIGNMENT
        if offset and offset + size > limit:
            offset = 0
            ends.append(0)
        locations[name], ends[-1] = (len(ends) - 1, offset), offset + size
    return locations, ends


def _move_packed(
    command: Callable[[Buffer, int, Bytes], Event], at: BufferOffset, slots: Slots, rows: Bytes
) -> Event:
    """Read or write packed rows, with one command for each run of neighbouring slots."""
    row = 0
    for start, stop in runs_in_order(slots).tolist():
        event = command(at.buffer, at.offset + start * rows.shape[1], rows[row : row + stop - start])
        row += stop - start
    return event
