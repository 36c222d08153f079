"""A fake device, which behaves as badly as OpenCL allows."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treeletcl.arrays.types import Bytes
from treeletcl.errors import DeviceError
from treeletcl.pool.bus import SKIP, BufferOffset, Bus, Cost, SlotCopy
from treeletcl.pool.pinned import Block, PinnedMemory
from treeletcl.pool.slots import Slots

POISON = 0xDB
_QUEUED, _COMPLETE, _FAILED = 3, 0, -1


class RuleBroken(AssertionError):
    """Something was done that OpenCL forbids, though a real device may let it pass."""


@dataclass(eq=False)
class StrictBuffer:
    """`data` is what the device holds. A shared buffer's host `memory` is a separate copy."""

    data: Bytes
    memory: Bytes | None = None
    is_lent: bool = False
    """Whether it belongs to a pinned block that is mapped."""

    @property
    def size(self) -> int:
        return len(self.data)


@dataclass(eq=False)
class StrictEvent:
    bus: "StrictBus"
    can_fail: bool = True
    command_execution_status: int = _QUEUED

    def wait(self) -> None:
        self.bus.wait(self)


@dataclass(eq=False)
class _Map:
    buffer: StrictBuffer
    region: slice
    array: Bytes
    event: StrictEvent


class StrictBus(Bus):
    """A `Bus` in NumPy, to pass as a pool's ``queue``. It needs no OpenCL device.

    It keeps its own copy of every buffer, runs a command only when something waits for it, fills maps with
    `POISON` wherever their contents are undefined, and raises `RuleBroken` at an illegal command.
    """

    def __init__(self, *, unified: bool = False, pulls: bool = True, max_buffer_bytes: int = 1 << 30) -> None:
        self.unified, self.pulls = unified, pulls
        self.max_buffer_bytes, self.memory_bytes = max_buffer_bytes, 1 << 30
        # So that in a pool of a few small slots some gaps are bridged and either kind of upload can win.
        by_command, by_kernel = Cost(0, 64, 1), Cost(200, 0, 1)
        self.costs = {"ranges": by_command, "mapped": by_command, "staged": by_kernel, "pull": by_kernel}
        self.pinned = PinnedMemory(self._pin)
        self.forced_gates = 0
        """How many gates the host has waited for without a time limit, which on a device would hang."""
        self._queued: deque[tuple[StrictEvent, Sequence[StrictEvent], Callable[[], None]]] = deque()
        self._maps: list[_Map] = []

    def gate(self) -> StrictEvent:
        """Return an event for ``wait_for`` that holds the queue until `open`, as a `UserEvent` does."""
        return StrictEvent(self)

    def open(self, gate: StrictEvent, *, fail: bool = False) -> None:
        """End a gate. If it fails, so do the transfers and kernels that are in the queue."""
        gate.command_execution_status = _FAILED if fail else _COMPLETE
        if fail:
            for event, _, _ in self._queued:
                if event.can_fail:
                    event.command_execution_status = _FAILED

    def device_buffer(self, size: int) -> StrictBuffer:
        self.device_bytes += size
        return self._zeros(size)

    def host_buffer(self, size: int) -> StrictBuffer:
        return self._zeros(size)

    def shared_buffer(self, memory: Bytes) -> StrictBuffer:
        self.device_bytes += memory.nbytes
        return StrictBuffer(memory.copy(), memory)

    def pinned_array(self, size: int) -> Bytes:
        return np.full(size, POISON, np.uint8)

    def write(self, buffer: StrictBuffer, offset: int, array: Any) -> StrictEvent:
        source = _bytes_of(array)
        target, promised = self._unmapped(buffer, offset, len(source)), source.copy()

        def write() -> None:
            _require(
                np.array_equal(source, promised), "an array was changed before the write of it had ended"
            )
            target[:] = source

        return self._enqueue(write)

    def read(self, buffer: StrictBuffer, offset: int, array: Any) -> StrictEvent:
        target = _bytes_of(array)
        source = self._unmapped(buffer, offset, len(target))
        return self._enqueue(lambda: np.copyto(target, source))

    def map(
        self, buffer: StrictBuffer, offset: int, size: int, *, invalidate: bool = False
    ) -> tuple[Bytes, StrictEvent]:
        region = _region(buffer, offset, size)
        for other in self._maps:
            apart = other.region.stop <= region.start or region.stop <= other.region.start
            _require(other.buffer is not buffer or apart, "two maps of one buffer overlap")
        array = self.pinned_array(size) if buffer.memory is None else buffer.memory[region]

        def fill() -> None:
            array[:] = POISON if invalidate else buffer.data[region]

        self._maps.append(_Map(buffer, region, array, self._enqueue(fill, can_fail=False)))
        return array, self._maps[-1].event

    def unmap(self, array: Bytes) -> StrictEvent:
        found = [entry for entry in self._maps if entry.array is array]
        _require(bool(found), "unmap was given an array that is not mapped")
        entry = found[0]
        stored = array.copy() if entry.event.command_execution_status == _COMPLETE else array

        def drain() -> None:
            entry.buffer.data[entry.region] = stored
            if entry.buffer.memory is None:
                array[:] = POISON

        self._maps.remove(entry)
        return self._enqueue(drain, can_fail=False)

    def unmap_all(self) -> None:
        while self._maps:
            self.unmap(self._maps[-1].array)

    def unmap_block(self, block: Block) -> None:
        _require(block.buffer.is_lent, "a block is unmapped twice")
        array, stored = block.array, block.array.copy()
        block.is_mapped = block.buffer.is_lent = False

        def drain() -> None:
            _require(np.array_equal(array, stored), "a block was changed after it was unmapped")
            block.buffer.data[:], array[:] = stored, POISON

        self._enqueue(drain, can_fail=False)

    def map_block(self, block: Block) -> None:
        array = block.array = self.pinned_array(block.size)
        block.is_mapped = block.buffer.is_lent = True
        self._enqueue(lambda: array.fill(POISON), can_fail=False)

    def copy_slots(
        self, copies: Sequence[SlotCopy], slots: BufferOffset, count: int, *, packed: bool
    ) -> StrictEvent:
        listed = self._unmapped(*slots, 4 * count).view(np.uint32)
        for target, source, _ in copies:
            self._unmapped(target, 0, 1)
            self._unmapped(*source, 1)

        def kernel() -> None:
            entries = np.flatnonzero(listed != SKIP)
            to = listed[entries].astype(np.int64)
            taken = entries if packed else to
            for target, source, size in copies if len(to) else ():
                _rows(BufferOffset(target, 0), to, size)[to] = _rows(source, taken, size)[taken]

        return self._enqueue(kernel)

    def barrier(self, wait_for: Sequence[StrictEvent] = ()) -> StrictEvent:
        self._queued.append((StrictEvent(self), tuple(wait_for), lambda: None))
        return self._queued[-1][0]

    def submit(self) -> None:
        pass

    def wait(self, event: StrictEvent, seconds: float | None = None) -> bool:
        while event.command_execution_status == _QUEUED and self._queued and seconds != 0:
            first, gates, work = self._queued[0]
            for gate in gates:
                if gate.command_execution_status == _QUEUED:
                    if seconds is not None:
                        return False
                    self.forced_gates += 1
                    self.open(gate)
            self._queued.popleft()
            if first.command_execution_status == _QUEUED:
                first.command_execution_status = _COMPLETE
                work()
        if event.command_execution_status == _FAILED:
            raise DeviceError("A command that was waited for has failed")
        return event.command_execution_status == _COMPLETE

    def close(self) -> None:
        self._queued.clear()
        self._maps.clear()
        self.device_bytes = 0

    def _zeros(self, size: int) -> StrictBuffer:
        _require(0 < size <= self.max_buffer_bytes, f"a buffer cannot have {size} bytes")
        return StrictBuffer(np.zeros(size, np.uint8))

    def _pin(self, size: int) -> Block:
        return Block(StrictBuffer(self.pinned_array(size), is_lent=True), self.pinned_array(size), size)

    def _enqueue(self, work: Callable[[], None], can_fail: bool = True) -> StrictEvent:
        self.command_count += 1
        self._queued.append((StrictEvent(self, can_fail), (), work))
        return self._queued[-1][0]

    def _unmapped(self, buffer: StrictBuffer, offset: int, size: int) -> Bytes:
        is_mapped = buffer.is_lent or any(entry.buffer is buffer for entry in self._maps)
        _require(not is_mapped, "a command uses a mapped buffer")
        return buffer.data[_region(buffer, offset, size)]


def _region(buffer: StrictBuffer, offset: int, size: int) -> slice:
    _require(size > 0, "a command is empty")
    _require(0 <= offset <= buffer.size - size, f"bytes {offset} to {offset + size} are outside the buffer")
    return slice(offset, offset + size)


def _rows(at: BufferOffset, used: Slots, size: int) -> Bytes:
    """View a buffer as rows of `size` bytes, up to the last that is used."""
    data: Bytes = at.buffer.data[_region(at.buffer, at.offset, (int(used.max()) + 1) * size)]
    return data.reshape(-1, size)


def _bytes_of(array: Any) -> Bytes:
    _require(array.flags.c_contiguous, "a transfer needs a C-contiguous array")
    return np.asarray(array).reshape(-1).view(np.uint8)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise RuleBroken(complaint)
