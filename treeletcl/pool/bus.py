"""The commands that move a pool's bytes, as an interface: `OpenCLBus`, or a fake for tests."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from treeletcl.arrays.types import Bytes
from treeletcl.display.sizes import format_size
from treeletcl.errors import PoolError
from treeletcl.pool.pinned import Block, PinnedMemory

Buffer: TypeAlias = Any
"""A `pyopencl.Buffer`, or the fake bus's equivalent."""
Event: TypeAlias = Any
"""A `pyopencl.Event`, or the fake bus's equivalent."""

SKIP = 2**32 - 1
"""In the list that `Bus.copy_slots` takes, an entry that copies nothing."""


class BufferOffset(NamedTuple):
    """A position in a buffer, in bytes."""

    buffer: Buffer
    offset: int


class SlotCopy(NamedTuple):
    """The source and target of one stream, for `Bus.copy_slots`."""

    target: Buffer
    source: BufferOffset
    slot_bytes: int


@dataclass(frozen=True)
class Cost:
    """A strategy's time in seconds: ``fixed + per_range * ranges * streams + per_byte * bytes``."""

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
    """An in-order queue. No call blocks; the bus keeps a command's event and arrays until it completes.

    Offsets and sizes are in bytes. Whatever the bus allocates lasts until `close`.
    """

    queue: Any = None
    """The `pyopencl.CommandQueue`, for commands that the bus lacks. A fake bus has none."""
    unified: bool
    """Whether the device works in the host's memory."""
    pulls: bool
    """Whether kernels read a `host_buffer` in place, with no copy by the driver."""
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
        """Enqueue a write. The array is read when the command runs, so don't change it until then."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, array: Any) -> Event:
        """Enqueue a read into a contiguous array."""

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
        """Let kernels use a block's buffer. Its array becomes invalid."""

    @abstractmethod
    def map_block(self, block: Block) -> None:
        """Map a block again, with undefined contents. It is usable once a later `barrier` completes."""

    def give_back(self, block: Block) -> Event:
        """Return a block to `pinned`, for reuse once the commands so far complete. Return that event."""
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
        """Flush the queue, and drop the events of completed commands."""

    @abstractmethod
    def wait(self, event: Event, seconds: float | None = None) -> bool:
        """Wait for an event, at most `seconds` if given, and return whether it has completed."""

    @abstractmethod
    def close(self) -> None:
        """Finish all commands and free all memory."""
