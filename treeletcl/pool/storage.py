"""A pool's memory: a device buffer for each stream, and the host copy that callers store into."""

from collections.abc import Mapping

import numpy as np

from treeletcl.pool.aligned import Bytes
from treeletcl.pool.bus import Buffer, Bus, Event
from treeletcl.pool.copying import gather, scatter
from treeletcl.pool.ranges import runs_in_order
from treeletcl.pool.slots import Slots

PATIENCE_SECONDS = 0.1


class Storage:
    """The host copy lives in buffers too, so that both the host (while mapped) and kernels can read it.

    With `shared` memory those are the device's own buffers, and are mapped only while the host stores.
    Otherwise they stay mapped except while a command uses them.
    """

    def __init__(
        self,
        bus: Bus,
        slot_count: int,
        slot_bytes: Mapping[str, int],
        shared: Mapping[str, Bytes] | None = None,
    ) -> None:
        self.bus, self.slot_count, self.slot_bytes, self.shared = bus, slot_count, slot_bytes, shared
        if shared:
            self.buffers = {name: bus.shared_buffer(shared[name]) for name in slot_bytes}
            self._host_buffers = self.buffers
        else:
            self.buffers = {name: bus.device_buffer(slot_count * size) for name, size in slot_bytes.items()}
            self._host_buffers = {
                name: bus.host_buffer(slot_count * size) for name, size in slot_bytes.items()
            }
        self._maps: dict[str, Bytes] = {}
        self._rows: dict[str, Bytes] = {}
        self._mapping: Event | None = None
        self._queued_store: Event | None = None
        self._upload: Event | None = None
        self.rest()

    def readable(self, seconds: float | None = None) -> dict[str, Bytes] | None:
        """Return the host copy, a row a slot, or None if it is not to be had within `seconds`."""
        self._map()
        if self._mapping is not None:
            if not self.bus.wait(self._mapping, seconds):
                return None
            self._rows = {name: array.reshape(self.slot_count, -1) for name, array in self._maps.items()}
            self._mapping = self._queued_store = None
        return self._rows

    def writable(self, seconds: float | None = None) -> dict[str, Bytes] | None:
        """As `readable`, once no upload is reading it."""
        if self._upload is not None:
            if not self.bus.wait(self._upload, seconds):
                return None
            self._upload = None
        return self.readable(seconds)

    def host_buffers(self) -> dict[str, Buffer]:
        """Return the host copy for commands to use. Its arrays are void from here on."""
        while self._maps:
            self.bus.unmap(self._maps.popitem()[1])
        return self._host_buffers

    def rest(self) -> None:
        """Leave the device's buffers to kernels, and have a separate host copy ready for the next store."""
        if self.shared:
            self.host_buffers()
        else:
            self._map()
        self.bus.submit()

    def uploading(self, event: Event) -> None:
        """Keep the host copy as it is until `event` has ended."""
        self._upload = None if self.shared else event

    def recover(self) -> None:
        """Return to a known state after a failure or an interrupt at any point."""
        self._maps = {}
        self._upload = self._queued_store = None
        # The next map is then behind every command that still reads the host copy.
        self.bus.unmap_all()

    @property
    def behind(self) -> bool:
        """Whether some stores have yet to reach the host copy."""
        return self._queued_store is not None and not self.bus.wait(self._queued_store, 0)

    def store(self, slots: Slots, rows: Mapping[str, Bytes]) -> None:
        """Put rows in the host copy. If the device holds on to it, copies of them wait in the queue."""
        if host := self.writable(0 if self.behind else PATIENCE_SECONDS):
            scatter(slots, [(host[name], packed) for name, packed in rows.items()])
            return
        for name, packed in rows.items():
            self._queued_store = self._transfer(
                self.host_buffers()[name], slots, np.array(packed), read=False
            )

    def fetch(self, stream: str, slots: Slots, packed: Bytes) -> None:
        """Fill packed rows with what the device holds."""
        if self.shared and self.bus.unified and (host := self.readable()):
            gather(slots, [(host[stream], packed)])
        else:
            self.bus.wait(self._transfer(self.buffers[stream], slots, packed, read=True))
        self.rest()

    def _transfer(self, buffer: Buffer, slots: Slots, packed: Bytes, *, read: bool) -> Event:
        """Move packed rows to or from some slots of a buffer, with one command for each run of neighbours."""
        command = self.bus.read if read else self.bus.write
        row = 0
        for start, stop in runs_in_order(slots).tolist():
            event = command(buffer, start * packed.shape[1], packed[row : row + stop - start])
            row += stop - start
        return event

    def _map(self) -> None:
        if not self._maps:
            for name, buffer in self._host_buffers.items():
                self._maps[name], self._mapping = self.bus.map(
                    buffer, 0, self.slot_count * self.slot_bytes[name]
                )
