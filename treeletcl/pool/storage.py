"""A pool's memory: a device buffer for each stream, and the host copy that callers store into."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from treeletcl.pool.aligned import ALIGNMENT, Bytes
from treeletcl.pool.bus import Buffer, Bus, Event, Place
from treeletcl.pool.copying import gather, scatter
from treeletcl.pool.ranges import merge_ranges, runs_in_order
from treeletcl.pool.slots import Slots

PATIENCE_SECONDS = 0.1


class Storage:
    """The host copy lives in buffers too, so that both the host (while they are mapped) and kernels read it.

    With `shared` memory those are the device's own buffers, mapped only while the host uses them. Otherwise
    they stay mapped except while a command uses them, and hold as many streams each as they can, because
    every flush pays for each buffer. They then also hold a list of slots for kernels, under the name None.
    """

    def __init__(
        self,
        bus: Bus,
        slot_count: int,
        slot_bytes: dict[str, int],
        shared: Mapping[str, Bytes] | None = None,
        lazy: bool = False,
    ) -> None:
        self.bus, self.slot_count, self.slot_bytes, self.shared = bus, slot_count, slot_bytes, shared
        sizes: dict[str | None, int] = {name: slot_count * size for name, size in slot_bytes.items()}
        self._host_buffers: list[Buffer] = []
        if shared:
            self.buffers = {name: bus.shared_buffer(shared[name]) for name in slot_bytes}
            self._host_buffers += self.buffers.values()
            self._homes = {name: (index, 0) for index, name in enumerate(sizes)}
        else:
            self.buffers = {name: bus.device_buffer(sizes[name]) for name in slot_bytes}
            self._homes, self._host_sizes = _pack(sizes | {None: 4 * slot_count}, bus.max_buffer_bytes)
        self._maps: list[Bytes] = []
        self._mapping: Event | None = None
        self._queued_store: Event | None = None
        self._upload: Event | None = None
        self._lent = False
        if not shared and not lazy:
            # Lets an idle queue finish the first map, without waiting for a busy one.
            self.readable(0.001)
        self.rest()

    @functools.cached_property
    def places(self) -> dict[str | None, Place]:
        """Where commands find the host copy."""
        self._allocate_host()
        return {name: Place(self._host_buffers[i], offset) for name, (i, offset) in self._homes.items()}

    def readable(self, seconds: float | None = None) -> bool:
        """Make `rows` usable, unless that takes longer than `seconds`."""
        if not self._maps:
            self._allocate_host()
            self._map()
        if self._mapping is not None:
            if not self.bus.wait(self._mapping, seconds):
                return False
            self._mapping = self._queued_store = None
        return True

    def writable(self, seconds: float | None = None) -> bool:
        """As `readable`, once no upload is reading the host copy."""
        if self._upload is not None:
            if not self.bus.wait(self._upload, seconds):
                return False
            self._upload = None
        return self.readable(seconds)

    def rows(self, stream: str) -> Bytes:
        """Return the host copy of a stream, a row a slot."""
        index, offset = self._homes[stream]
        # A map of shared memory is that very memory, but would not keep it alive after the pool has closed.
        memory = self.shared[stream] if self.shared else self._maps[index]
        return np.ndarray((self.slot_count, self.slot_bytes[stream]), np.uint8, memory, offset)

    def lend(self, stream: str) -> Bytes:
        """Return `rows` for the commands of this flush to read."""
        self.readable()
        self._lent = True
        return self.rows(stream)

    def unmap(self) -> None:
        """Leave the host copy to commands, which find it at `places`. Its arrays are void from here on."""
        while self._maps:
            self.bus.unmap(self._maps.pop())

    def list_slots(self, slots: Slots) -> Place:
        """Put slots where kernels find them, as uint32, and `unmap`."""
        if self._maps and self.writable(0):
            index, offset = self._homes[None]
            np.ndarray(len(slots), np.uint32, self._maps[index], offset)[:] = slots
            self.unmap()
        else:
            self.unmap()
            self.bus.write(*self.places[None], slots.astype(np.uint32))
        return self.places[None]

    def rest(self, upload: Event | None = None) -> None:
        """Leave the device's buffers to kernels. What was lent stays as it is until `upload` ends."""
        if self.shared:
            self.unmap()
        elif not self._maps:
            self._map(upload)
        elif upload is not None and self._lent:
            self._upload, self._lent = upload, False
        self.bus.submit()

    def recover(self) -> None:
        """Return to a known state after a failure or an interrupt at any point."""
        self._maps = []
        self._upload = self._queued_store = None
        self.bus.unmap_all()

    def behind(self) -> bool:
        """Whether some stores have yet to reach the host copy."""
        return self._queued_store is not None and not self.bus.wait(self._queued_store, 0)

    def store(self, slots: Slots, rows: Mapping[str, Bytes], *, wait: bool = False) -> None:
        """Put rows in the host copy. If the device holds on to it, copies of them wait in the queue."""
        if self.writable(None if wait else 0 if self.behind() else PATIENCE_SECONDS):
            scatter(slots, [(self.rows(name), packed) for name, packed in rows.items()])
            return
        self.unmap()
        for name, packed in rows.items():
            self._queued_store = _move_packed(self.bus.write, self.places[name], slots, packed.copy())

    def fetch(self, stream: str, slots: Slots, packed: Bytes) -> None:
        """Fill packed rows with what the device holds."""
        if self.shared and self.bus.unified:
            self.readable()
            gather(slots, [(self.rows(stream), packed)])
        else:
            self.bus.wait(_move_packed(self.bus.read, Place(self.buffers[stream], 0), slots, packed))
        self.rest()

    def move_in_place(self, command: Callable[..., Event], stream: str, slots: Slots, host: Bytes) -> None:
        """Read or write sorted slots between the device and the same slots of `host`, and wait."""
        flat = host.reshape(-1)
        for start, stop in (merge_ranges(slots) * self.slot_bytes[stream]).tolist():
            command(self.buffers[stream], start, flat[start:stop])
        if len(slots):
            self.bus.wait(self.bus.barrier())

    def _allocate_host(self) -> None:
        self._host_buffers = self._host_buffers or [self.bus.host_buffer(size) for size in self._host_sizes]

    def _map(self, upload: Event | None = None) -> None:
        # NVIDIA's driver ends a map of host memory while earlier kernels are still reading that memory.
        self._upload = None if self.shared else upload or self.bus.barrier()
        maps = []
        for buffer in self._host_buffers:
            array, self._mapping = self.bus.map(buffer, 0, buffer.size)
            maps.append(array)
        self._maps = maps


def _pack(sizes: dict[str | None, int], limit: int) -> tuple[dict[str | None, tuple[int, int]], list[int]]:
    """Lay regions out in buffers of at most `limit` bytes. Return where each lies, and the sizes."""
    homes, ends = {}, [0]
    for name, size in sizes.items():
        offset = -(-ends[-1] // ALIGNMENT) * ALIGNMENT
        if offset and offset + size > limit:
            offset = 0
            ends.append(0)
        homes[name], ends[-1] = (len(ends) - 1, offset), offset + size
    return homes, ends


def _move_packed(
    command: Callable[[Buffer, int, Bytes], Event], at: Place, slots: Slots, rows: Bytes
) -> Event:
    """Read or write packed rows, with one command for each run of neighbouring slots."""
    row = 0
    for start, stop in runs_in_order(slots).tolist():
        event = command(at.buffer, at.offset + start * rows.shape[1], rows[row : row + stop - start])
        row += stop - start
    return event
