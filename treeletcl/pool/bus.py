"""The commands that move a pool's bytes, as an interface that a device and a stand-in both implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from treeletcl.pool.aligned import Bytes

Buffer: TypeAlias = Any
"""A `pyopencl.Buffer`, or the stand-in's likeness of one."""
Event: TypeAlias = Any
"""A `pyopencl.Event`, or the stand-in's likeness of one."""


@dataclass(frozen=True)
class Cost:
    """The seconds that a strategy takes for one stream: once, for each range, and for each byte."""

    fixed: float
    per_range: float
    per_byte: float

    def seconds(self, range_count: int, byte_count: int) -> float:
        return self.fixed + self.per_range * range_count + self.per_byte * byte_count

    @property
    def gap_bytes(self) -> int:
        """The largest gap whose bytes cost less than another range."""
        return int(self.per_range / self.per_byte)


class Bus(ABC):
    """An in-order queue. No command waits; the bus keeps its event and its arrays until it has ended.

    Offsets and sizes are in bytes. Whatever the bus allocates lasts until `close`.
    """

    queue: Any = None
    """The `pyopencl.CommandQueue`, for commands that the bus lacks. The stand-in has none."""
    unified: bool
    """Whether the device works in the host's memory."""
    pulls: bool
    """Whether kernels read a `host_buffer` where it lies, with no copy by the driver."""
    costs: dict[str, Cost]
    """What has been measured on this device, by strategy name."""
    command_count = 0
    device_bytes = 0

    @abstractmethod
    def check_room(self, sizes: dict[str, int]) -> None:
        """Refuse streams of these sizes if the device cannot hold them."""

    @abstractmethod
    def device_buffer(self, size: int) -> Buffer:
        """Allocate zeros in device memory."""

    @abstractmethod
    def host_buffer(self, size: int) -> Buffer:
        """Allocate zeros in host memory that kernels can read."""

    @abstractmethod
    def shared_buffer(self, memory: Bytes) -> Buffer:
        """Make a device buffer of aligned host memory."""

    @abstractmethod
    def pinned_array(self, size: int) -> Bytes:
        """Allocate an array that `write` sends at full speed. Reading it may be slow."""

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, array: Any) -> Event:
        """Send a contiguous array, as it is when the command runs. Leave it alone until then."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, array: Any) -> Event:
        """Fill a contiguous array."""

    @abstractmethod
    def map(self, buffer: Buffer, offset: int, size: int, *, invalidate: bool = False) -> tuple[Bytes, Event]:
        """Map a region, usable once the event has ended. `invalidate` discards all that it held."""

    @abstractmethod
    def unmap(self, array: Bytes) -> Event:
        """Give back an array from `map`."""

    @abstractmethod
    def unmap_all(self) -> None:
        """Give back every array from `map`."""

    @abstractmethod
    def copy_slots(
        self,
        target: Buffer,
        source: Buffer,
        slot_bytes: int,
        slots: Buffer,
        count: int,
        packed_at: int | None = None,
    ) -> Event:
        """Run a kernel that fills the `count` slots of `target` that `slots` lists as uint32.

        They come from the same slots of `source`, or from rows packed at its offset `packed_at`.
        """

    @abstractmethod
    def barrier(self, wait_for: Sequence[Event] = ()) -> Event:
        """Hold later commands until earlier ones and `wait_for` have ended."""

    @abstractmethod
    def submit(self) -> None:
        """Start the commands given so far, and forget those that have ended."""

    @abstractmethod
    def wait(self, event: Event, seconds: float | None = None) -> bool:
        """Wait for an event, for ever or for so long, and return whether it has ended."""

    @abstractmethod
    def close(self) -> None:
        """Finish all commands and free all memory."""
