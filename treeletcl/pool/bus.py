"""The commands that move a pool's bytes, as an interface that a device and a stand-in both implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from treeletcl.display.sizes import format_size
from treeletcl.errors import PoolError
from treeletcl.pool.aligned import Bytes
from treeletcl.pool.pinned import Block, PinnedMemory

Buffer: TypeAlias = Any
"""A `pyopencl.Buffer`, or the stand-in's likeness of one."""
Event: TypeAlias = Any
"""A `pyopencl.Event`, or the stand-in's likeness of one."""

SKIP = 2**32 - 1
"""In the list that `Bus.copy_slots` takes, an entry that copies nothing."""


class BufferOffset(NamedTuple):
    """A byte of a buffer."""

    buffer: Buffer
    offset: int


class SlotCopy(NamedTuple):
    """Where the slots of one stream come from and go to."""

    target: Buffer
    source: BufferOffset
    slot_bytes: int


@dataclass(frozen=True)
class Cost:
    """The seconds that a strategy takes: once, for each range of each stream, and for each byte."""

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
    max_buffer_bytes: int
    memory_bytes: int
    costs: dict[str, Cost]
    """What has been measured on this device, by strategy name."""
    pinned: PinnedMemory
    """Lends blocks of pinned memory, which outlast the bus."""
    command_count = 0
    device_bytes = 0

    def check_room(self, sizes: dict[str, int]) -> None:
        """Refuse streams that the device cannot hold. Drivers allocate lazily, and would fail much later."""
        for name, size in sizes.items():
            if size > self.max_buffer_bytes:
                raise PoolError(
                    f"Stream {name!r} needs {format_size(size)}, above the device's limit for one buffer "
                    f"(max_mem_alloc_size) of {format_size(self.max_buffer_bytes)} ({self.max_buffer_bytes} "
                    "bytes); use fewer slots, or split it into several streams"
                )
        if sum(sizes.values()) > self.memory_bytes:
            raise PoolError(
                f"The pool needs {format_size(sum(sizes.values()))} and the device has "
                f"{format_size(self.memory_bytes)} of memory; use fewer slots"
            )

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
    def unmap_block(self, block: Block) -> None:
        """Let kernels use a block's buffer. Its array is void from here on."""

    @abstractmethod
    def map_block(self, block: Block) -> None:
        """Give a block a new array with any contents, usable once a later `barrier` has ended."""

    def give_back(self, block: Block) -> Event:
        """Return a block to `pinned` when the commands so far have ended. The event tells of that."""
        if not block.is_mapped:
            self.map_block(block)
        event = self.barrier()
        self.pinned.give_back(block, event)
        return event

    @abstractmethod
    def copy_slots(
        self, copies: Sequence[SlotCopy], slots: BufferOffset, count: int, *, packed: bool
    ) -> Event:
        """Run a kernel that fills the `count` slots listed as uint32 at `slots`, in each target.

        They come from the same slots of the source or, if it is `packed`, from its first `count` rows.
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
