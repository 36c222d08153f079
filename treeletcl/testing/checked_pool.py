"""A slot pool beside a model of it."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array, Bools, Bytes
from treeletcl.errors import PoolError
from treeletcl.opencl.device import resolve_queue
from treeletcl.pool import LowestFirst, SlotPool, Staged
from treeletcl.pool.allocator import AllocatorFactory
from treeletcl.pool.bus import BufferOffset, Bus, Event, SlotCopy
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.pool.slots import Slots
from treeletcl.pool.strategies import make_strategy
from treeletcl.pool.upload import StrategyFactory
from treeletcl.testing.allocator import Allocations
from treeletcl.testing.calls import Checked, InjectedFailure, Spy, brief, recorded
from treeletcl.testing.strict import StrictBus

Device = Literal["strict", "real"] | cl.CommandQueue
Rows = dict[str, Bytes]

_HOLD_SECONDS = 0.003


class _Stream:
    """The model of one stream. The device must hold `rows` in the slots that are defined and not dirty."""

    def __init__(self, slot_count: int, slot_bytes: int) -> None:
        self.rows = np.zeros((slot_count, slot_bytes), np.uint8)
        self.is_defined, self.is_dirty = np.ones(slot_count, bool), np.zeros(slot_count, bool)

    @property
    def is_on_device(self) -> Bools:
        return self.is_defined & ~self.is_dirty


class CheckedPool(Allocations):
    """A `SlotPool` whose steps make up their own rows. `only` names one stream, in place of all.

    The device is compared with the model through reads that are only queued, so that uploads stay in flight.
    `unified` and `pulls` are for `StrictBus`.
    """

    pool: SlotPool

    @recorded
    def __init__(
        self,
        slot_count: int,
        streams: Mapping[str, int],
        upload: str | StrategyFactory = "auto",
        allocator: AllocatorFactory = LowestFirst,
        device: Device = "strict",
        kernels_store: bool = True,
        staging_bytes: int = 16 << 20,
        unified: bool = False,
        pulls: bool = True,
    ) -> None:
        self.bus: Bus = (
            StrictBus(unified=unified, pulls=pulls)
            if device == "strict"
            else OpenCLBus(resolve_queue(None if device == "real" else device))
        )
        self.pool = SlotPool(
            slot_count,
            streams,
            self.bus,
            watch_strategy(self, upload),
            allocator=self._modelled(allocator, slot_count),
            staging_bytes=staging_bytes,
            kernels_store=kernels_store,
        )
        self.cleanup.callback(self._close_pool)
        self._streams = {name: _Stream(slot_count, size) for name, size in streams.items()}
        self._kernels_store, self._most_bytes = kernels_store, self.pool.device_bytes + staging_bytes
        # A gate stalls the queue until this thread opens it. A user's strategy that drops a pending event
        # would wait for it with the GIL held, and deadlock.
        self._has_gates = device == "strict" or isinstance(upload, str)
        self._snapshots: list[tuple[str, Bytes, Bytes, Bools]] = []
        self._loans: list[tuple[Staged, Rows]] = []
        self._random = np.random.PCG64(0)

    def release(self, slots: Slots) -> None:
        super().release(slots)
        for stream in self._streams.values():
            stream.is_defined[slots] &= ~stream.is_dirty[slots]
            stream.is_dirty[slots] = False
        if len(slots):
            _expect_refusal(lambda: self.pool.free(np.append(self.held[:1], slots[0])))
            _expect_refusal(lambda: self.pool.mark_dirty(slots[:1]))

    @recorded
    def write(self, slots: ArrayLike, only: str | None = None, byte: int | None = None) -> None:
        """Write random rows, or rows of one `byte`."""
        given = self.only_held(slots)
        rows = self._new_rows(len(given), only, byte)
        self.pool.write(given, **rows)
        self._note(given, rows, is_dirty=True)
        for array in rows.values():
            array[:] = 0  # Catches a pool that still reads the caller's arrays.

    @recorded
    def overwrite(self, slots: ArrayLike, only: str | None = None) -> None:
        given = self.only_held(slots)
        rows = self._new_rows(len(given), only)
        with self.pool.overwrite(given, *rows) as arrays:
            _expect_refusal(self.pool.flush)
            for name, array in arrays.items():
                array[given] = rows[name]
        self._note(given, rows, is_dirty=True)

    @recorded
    def edit(self, slots: ArrayLike, only: str | None = None) -> None:
        given = self.only_held(slots)
        for name, rows in self._new_rows(len(given), only).items():
            stream = self._streams[name]
            with self.pool.edit(given, name) as array:
                _compare("edit() showed", name, given, array, stream.rows[given], stream.is_defined[given])
                array[:] = rows
            self._note(given, {name: rows}, is_dirty=True)

    @recorded
    def kernel_store(self, slots: ArrayLike, only: str | None = None) -> None:
        """Have a kernel store in those of the slots that are clean, unless ``kernels_store=False``."""
        given = self.only_held(slots)
        for name, rows in self._new_rows(len(given), only).items():
            clean = given[~self._streams[name].is_dirty[given]]
            if len(clean) and self._kernels_store:
                rows = rows[: len(clean)]
                listed, packed = self.bus.host_buffer(4 * len(clean)), self.bus.host_buffer(rows.nbytes)
                self.bus.write(listed, 0, clean.astype(np.uint32))
                self.bus.write(packed, 0, rows)
                copy = SlotCopy(self.pool.buffers[name], BufferOffset(packed, 0), rows.shape[1])
                self.bus.copy_slots([copy], BufferOffset(listed, 0), len(clean), packed=True)
                self._note(clean, {name: rows}, is_dirty=False)

    @recorded
    def hold(self) -> None:
        """Keep the queue busy, so that what follows stays in flight."""
        if self._has_gates:
            self.bus.barrier([self._gate()])

    @recorded
    def flush(self, budget: int | None = None, gated: bool = False, fail_at: int | None = None) -> None:
        """A `gated` flush waits for an event. With `fail_at`, the command with that index fails."""
        waiting, gates = self._dirty_slots(), [self._gate()] if gated and self._has_gates else None
        with contextlib.suppress(InjectedFailure), _failing(self.bus, fail_at):
            report = self.pool.flush(budget=budget, wait_for=gates)
            sent, byte_count = waiting[: report.slot_count], 0
            assert len(sent) == len(waiting) or (budget is not None and len(sent)), f"{report} left slots"
            for stream in self._streams.values():
                byte_count += int(np.count_nonzero(stream.is_dirty[sent])) * stream.rows.shape[1]
                stream.is_dirty[sent] = False
            assert report.bytes_sent - report.gap_bytes == byte_count, report
            assert report.gap_bytes >= 0, f"the ranges that the strategy returned leave out slots: {report}"
            assert report.slots_left == len(waiting) - len(sent), report
            assert budget is None or len(sent) <= 1 or report.bytes_sent <= budget, f"{report} is over budget"
        self._snapshot()

    @recorded
    def fill(self, slots: ArrayLike, only: str | None = None, fails: bool = False) -> None:
        """If it `fails`, ``produce`` raises after it has filled the last part."""
        given = self.only_held(slots)
        rows, visits = self._new_rows(len(given), only), np.zeros(len(given), np.int64)

        def produce(part: slice, arrays: dict[str, Array]) -> None:
            visits[part] += 1
            for name, array in arrays.items():
                array[:] = rows[name][part]
            if fails and part.stop == len(given):
                raise InjectedFailure

        try:
            report = self.pool.fill(given, produce, *rows)
        except InjectedFailure:
            dirty = self.pool._flusher.dirty.batches()  # Which of these slots stay dirty is unspecified.
            for name in rows:
                stream = self._streams[name]
                stream.is_defined[given] = False
                stream.is_dirty[given] &= np.isin(
                    given, [s for b in dirty if name in b.streams for s in b.slots]
                )
        else:
            assert not (fails and len(given)), "fill hid the error of produce"
            assert (visits == 1).all(), "the parts don't cover each row once"
            assert report.slot_count == len(given), report
            self._note(given, rows, is_dirty=False)
        self._snapshot()

    @recorded
    def stage(self, count: int, only: str | None = None) -> None:
        """Stage rows and fill them, as a background read does. They stay staged until `send`."""
        rows = self._new_rows(min(count, self.pool.stage_capacity), only)
        staged = self.pool.stage(min(count, self.pool.stage_capacity), *rows)
        for name, array in rows.items():
            staged.rows[name][:] = array
        self._loans.append((staged, rows))

    @recorded
    def send(self, slots: ArrayLike, loan: int = 0) -> None:
        """Send the `loan`-th oldest staged rows; with fewer slots, the last rows; with none, release."""
        given = self.only_held(slots)
        if not self._loans:
            return
        staged, rows = self._loans.pop(loan % len(self._loans))
        given = given[: staged.count]
        chosen = np.arange(staged.count - len(given), staged.count)
        if len(given):
            self.pool.send(given, staged, None if len(given) == staged.count else chosen)
        staged.release()
        self._note(given, {name: array[chosen] for name, array in rows.items()}, is_dirty=False)
        self._snapshot()

    @recorded
    def read(self, slots: ArrayLike) -> None:
        given = self.only_held(slots)
        for name, stream in self._streams.items():
            found = self.pool.read(given, name)
            _compare("read() gave", name, given, found, stream.rows[given], stream.is_on_device[given])

    @recorded
    def wait(self) -> None:
        """Finish the queue, and check all that the device held along the way."""
        self.bus.wait(self.bus.barrier())
        snapshots, self._snapshots, slots = self._snapshots, [], np.arange(self.pool.slot_count)
        for name, found, expected, matters in snapshots:
            _compare("after an upload the device held", name, slots, found, expected, matters)

    @recorded
    def finish(self) -> None:
        self.wait()

    def check(self) -> None:
        super().check()
        found, expected = self.pool.dirty_slots, self._dirty_slots()
        assert np.array_equal(found, expected), f"slots {brief(found)} are dirty, not {brief(expected)}"
        excess = self.pool.device_bytes - self._most_bytes
        assert excess <= 0, f"the strategy holds {excess} bytes of device memory beyond staging_bytes"

    def _new_rows(self, count: int, only: str | None, byte: int | None = None) -> Rows:
        rows = {}
        for name in [only] if only in self._streams else self._streams:
            size = self.pool.slot_bytes[name]
            words = np.asarray(self._random.random_raw(count * size // 8 + 1))
            rows[name] = words.view(np.uint8)[: count * size].reshape(count, size)
            if byte is not None:
                rows[name][:] = byte
        return rows

    def _note(self, slots: Slots, rows: Rows, is_dirty: bool) -> None:
        for name, array in rows.items():
            stream = self._streams[name]
            stream.rows[slots], stream.is_defined[slots], stream.is_dirty[slots] = array, True, is_dirty

    def _dirty_slots(self) -> Slots:
        return np.flatnonzero(np.any([stream.is_dirty for stream in self._streams.values()], axis=0))

    def _snapshot(self) -> None:
        buffers = self.pool.buffers
        for name, stream in self._streams.items():
            found = np.empty_like(stream.rows)
            self.bus.read(buffers[name], 0, found)
            self._snapshots.append((name, found, stream.rows.copy(), stream.is_on_device))

    def _gate(self) -> Event:
        if isinstance(self.bus, StrictBus):
            return self.bus.gate()
        gate = cl.UserEvent(self.bus.queue.context)
        threading.Timer(_HOLD_SECONDS, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
        return gate

    def _close_pool(self) -> None:
        """Drop the model too: spies form a reference cycle, so large pools would pile up."""
        self.pool.close()
        self._streams, self._snapshots, self._loans = {}, [], []


def watch_strategy(checked: Checked, upload: str | StrategyFactory) -> Any:
    """Return the ``upload=`` for a pool, such that `checked` watches a strategy of the user's."""
    return (
        upload if isinstance(upload, str) else Spy(checked, make_strategy(upload), "upload", "upload_packed")
    )


def check_device(device: Device) -> None:
    """Refuse what is no `Device`."""
    if not isinstance(device, cl.CommandQueue) and device not in ("strict", "real"):
        raise ValueError(f"device is {device!r}; give 'strict', 'real' or a pyopencl.CommandQueue")


def difference(found: Bytes, expected: Bytes, matters: Bools | bool = True) -> tuple[int, str] | None:
    """Return the first compared row that differs, with a description, or None."""
    differs = found != expected
    if not differs.any() or not (wrong := differs.any(axis=1) & matters).any():
        return None
    row = int(wrong.argmax())
    byte = int(differs[row].argmax())
    had, wanted = (rows[row, byte : byte + 8].tobytes().hex() for rows in (found, expected))
    return row, f"{had}, not {wanted}, from byte {byte}"


def _compare(what: str, name: str, slots: Slots, found: Bytes, expected: Bytes, matters: Any) -> None:
    if wrong := difference(found, expected, matters):
        raise AssertionError(f"{what} {wrong[1]} in slot {slots[wrong[0]]} of {name!r}")


def _expect_refusal(misuse: Callable[[], object]) -> None:
    with contextlib.suppress(PoolError):
        misuse()
        raise AssertionError("the pool let a misuse pass")


@contextlib.contextmanager
def _failing(bus: Bus, index: int | None) -> Iterator[None]:
    counter = itertools.count()

    def failing(command: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if next(counter) == index:
                raise InjectedFailure
            return command(*args, **kwargs)

        return call

    names = () if index is None else ("write", "map", "unmap", "copy_slots", "barrier")
    for name in names:
        setattr(bus, name, failing(getattr(bus, name)))
    try:
        yield
    finally:
        for name in names:
            delattr(bus, name)
