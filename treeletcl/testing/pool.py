"""A Hypothesis state machine that compares a slot pool with a plain model of one."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal

import numpy as np
import pyopencl as cl
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from treeletcl.device import resolve_queue
from treeletcl.errors import PoolError
from treeletcl.pool import LowestFirst, SlotPool
from treeletcl.pool.aligned import Bytes
from treeletcl.pool.allocator import AllocatorFactory
from treeletcl.pool.bus import Bus, Event, Place, SlotCopy
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.pool.upload import StrategyFactory
from treeletcl.testing.strict import StrictBus

Device = Literal["strict", "real"] | cl.CommandQueue

# Most pools are small, so that steps meet in the same slots. The others pass the word sizes of a bitmap.
_SMALL_POOL = 20
_SMALL_COUNTS = st.integers(1, _SMALL_POOL)
_SLOT_COUNTS = _SMALL_COUNTS | _SMALL_COUNTS.map(lambda n: n if n <= 10 else 2 ** (n // 2) + n)
_HOLD_SECONDS = 0.003
# Slots are drawn as positions among those that suit a rule, so that every draw is valid and shrinks well.
_PICKS = st.lists(st.integers(-10, 19), min_size=1, max_size=8)
_STREAM = st.integers(0, 2)
_SOME_STREAMS = st.none() | _STREAM


class InjectedFailure(BaseException):
    """Raised in place of a command. Like Ctrl-C, it is no `Exception`."""


class PoolMachine(RuleBasedStateMachine):
    """Random use of one pool. `pool_machine` makes a subclass with the class attributes set.

    The model holds, by stream and slot, what the device is known to hold and what waits for a flush. The
    device is compared with it through reads that are only queued, so that uploads stay in flight.
    """

    upload: ClassVar[str | StrategyFactory] = "auto"
    allocator: ClassVar[AllocatorFactory] = LowestFirst
    device: ClassVar[Device] = "strict"

    def __init__(self) -> None:
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.outer_exception = sys.exception()
        self.allocated: list[int] = []
        self.on_device: dict[tuple[str, int], bytes] = {}
        self.dirty: dict[tuple[str, int], bytes] = {}
        self.snapshots: list[tuple[dict[str, Bytes], dict[tuple[str, int], bytes]]] = []
        self.random = np.random.default_rng(0)

    @initialize(
        slot_count=_SLOT_COUNTS,
        slot_bytes=st.sampled_from([(16,), (16, 48), (3, 8), (32, 4, 16)]),
        kernels_store=st.sampled_from([True, True, False]),
        staging_bytes=st.sampled_from([4096, 160, 0]),
        unified=st.sampled_from([False, False, False, True]),
        pulls=st.booleans(),
    )
    def create(
        self,
        slot_count: int,
        slot_bytes: tuple[int, ...],
        kernels_store: bool,
        staging_bytes: int,
        unified: bool,
        pulls: bool,
    ) -> None:
        kind = type(self)
        self.bus: Bus
        if kind.device == "strict":
            self.bus = StrictBus(unified=unified, pulls=pulls)
        else:
            self.bus = OpenCLBus(resolve_queue(None if kind.device == "real" else kind.device))
            slot_count = min(slot_count, _SMALL_POOL)  # Here each command takes real time.
        self.streams = dict(zip("abc", slot_bytes, strict=False))
        self.kernels_store, self.staging_bytes = kernels_store, staging_bytes
        self.pool = SlotPool(
            slot_count,
            self.streams,
            self.bus,
            kind.upload,
            allocator=kind.allocator,
            staging_bytes=staging_bytes,
            kernels_store=kernels_store,
        )
        self.cleanup.callback(self.pool.close)
        self.bytes_at_start = self.pool.device_bytes
        self.allocate(slot_count - slot_count // 4)
        self.on_device = {
            (name, s): bytes(size) for name, size in self.streams.items() for s in self.allocated
        }

    def teardown(self) -> None:
        with self.cleanup:
            # After a fault, what follows from it would only hide it.
            if hasattr(self, "pool") and sys.exception() is self.outer_exception:
                self.wait()

    @rule(count=st.integers(0, 6))
    def allocate(self, count: int) -> None:
        free = sorted(set(range(self.pool.slot_count)) - set(self.allocated))
        if count > len(free):
            _expect_refusal(lambda: self.pool.allocate(count))
            return
        slots = self.pool.allocate(count).tolist()
        assert len(set(slots) & set(free)) == len(slots) == count, f"got {slots}, but {free} were free"
        if type(self).allocator is LowestFirst:
            assert slots == free[:count], f"got {slots}, but {free[:count]} were the lowest free slots"
        self.allocated = sorted(self.allocated + slots)

    @rule(picks=_PICKS, allocate=st.integers(0, 8))
    def free(self, picks: list[int], allocate: int) -> None:
        slots = _pick(self.allocated, picks)
        self.pool.free(slots)
        self.allocated = sorted(set(self.allocated) - set(slots))
        for key in itertools.product(self.streams, slots):
            self.dirty.pop(key, None)
            self.on_device.pop(key, None)
        if slots:
            _expect_refusal(lambda: self.pool.free(self.allocated[:1] + slots[:1]))
            _expect_refusal(lambda: self.pool.mark_dirty(self.allocated[:1] + slots[:1]))
        self.allocate(allocate)

    @rule(step=st.integers(1, 5))
    def refill(self, step: int) -> None:
        """Free slots all over the pool, and then take every free one."""
        self.free(list(range(0, len(self.allocated), step)), 0)
        self.allocate(self.pool.slot_count - len(self.allocated))

    @rule(picks=_PICKS, only=_SOME_STREAMS, flushes=st.integers(0, 3))
    def write(self, picks: list[int], only: int | None, flushes: int) -> None:
        """The rows go to the device in so many flushes, one right behind the other."""
        slots = _pick(self.allocated, picks)
        rows = {name: self._written(name, slots) for name in self._names(only)}
        self.pool.write(slots, **rows)
        for array in rows.values():
            array[:] = 0  # The caller's arrays are its own again.
        for later in reversed(range(flushes)):
            self.flush(sum(map(len, self.dirty.values())) // 2 if later else None, hold=False)

    @rule(picks=_PICKS, only=_SOME_STREAMS)
    def overwrite(self, picks: list[int], only: int | None) -> None:
        slots = _pick(self.allocated, picks)
        with self.pool.overwrite(slots, *self._names(only)) as rows:
            _expect_refusal(self.pool.flush)
            for name, array in rows.items():
                array[slots] = self._written(name, slots)

    @rule(picks=_PICKS, stream=_STREAM)
    def edit(self, picks: list[int], stream: int) -> None:
        slots, (name,) = _pick(self.allocated, picks), self._names(stream)
        with self.pool.edit(slots, name) as rows:
            _compare(name, slots, rows, self.on_device | self.dirty, "edit() showed")
            rows[:] = self._written(name, slots)

    @rule(picks=_PICKS, stream=_STREAM)
    def kernel_store(self, picks: list[int], stream: int) -> None:
        (name,) = self._names(stream)
        slots = _pick([slot for slot in self.allocated if (name, slot) not in self.dirty], picks)
        if not (slots and self.kernels_store):
            return
        rows = self._rows(name, slots, self.on_device)
        listed, packed = self.bus.host_buffer(4 * len(slots)), self.bus.host_buffer(rows.nbytes)
        self.bus.write(listed, 0, np.array(slots, np.uint32))
        self.bus.write(packed, 0, rows)
        copy = SlotCopy(self.pool.buffers[name], Place(packed, 0), self.streams[name])
        self.bus.copy_slots([copy], Place(listed, 0), len(slots), packed=True)

    @rule(budget=st.none() | st.integers(0, 200), hold=st.booleans())
    def flush(self, budget: int | None, hold: bool) -> None:
        """With `hold`, the upload waits behind a gate while the next steps run."""
        waiting = self._dirty_slots()
        # Users' own PyOpenCL calls may drop an event, which blocks with the GIL: no gate could open.
        hold &= isinstance(self.bus, StrictBus) or isinstance(type(self).upload, str)
        report = self.pool.flush(budget=budget, wait_for=[self._gate()] if hold else None)
        sent = waiting[: report.slot_count]
        assert sent == waiting or (budget is not None and sent), f"{report} left some of {waiting} dirty"
        moved = {key: self.dirty.pop(key) for key in list(self.dirty) if sent and key[1] <= sent[-1]}
        self.on_device |= moved
        assert report.bytes_sent - report.gap_bytes == sum(map(len, moved.values())), report
        assert report.slots_left == len(waiting) - len(sent), report
        assert budget is None or len(sent) <= 1 or report.bytes_sent <= budget, f"{report} is over budget"
        self._snapshot()

    @rule(commands=st.integers(0, 5))
    def failing_flush(self, commands: int) -> None:
        """The flush gets so many commands, and the next one fails."""
        with contextlib.suppress(InjectedFailure), _failing(self.bus, commands):
            self.pool.flush()
            self.on_device |= self.dirty
            self.dirty.clear()
        self._snapshot()

    @rule(picks=_PICKS, stream=_STREAM)
    def read(self, picks: list[int], stream: int) -> None:
        slots, (name,) = _pick(self.allocated, picks), self._names(stream)
        _compare(name, slots, self.pool.read(slots, name), self.on_device, "read() gave")

    @rule()
    def wait(self) -> None:
        """Let the queue run dry, and check all that the device held along the way."""
        self.bus.wait(self.bus.barrier())
        snapshots, self.snapshots = self.snapshots, []
        for arrays, expected in snapshots:
            for name, rows in arrays.items():
                _compare(name, list(range(len(rows))), rows, expected, "after a flush the device held")

    @invariant()
    def accounts_agree(self) -> None:
        assert self.pool.free_count == self.pool.slot_count - len(self.allocated)
        assert self.pool.dirty_slots.tolist() == self._dirty_slots()
        staging = self.pool.device_bytes - self.bytes_at_start
        assert staging <= self.staging_bytes, f"the strategy holds {staging} bytes of device memory"

    def _names(self, only: int | None) -> list[str]:
        names = list(self.streams)
        return names if only is None else [names[only % len(names)]]

    def _dirty_slots(self) -> list[int]:
        return sorted({slot for _, slot in self.dirty})

    def _rows(self, name: str, slots: list[int], record: dict[tuple[str, int], bytes]) -> Bytes:
        rows = self.random.integers(1, 200, (len(slots), self.streams[name]), np.uint8)
        record |= {(name, slot): row.tobytes() for slot, row in zip(slots, rows, strict=True)}
        return rows

    def _written(self, name: str, slots: list[int]) -> Bytes:
        """Return new rows. Until they are flushed, the device may hold either these or the old ones."""
        for slot in slots:
            self.on_device.pop((name, slot), None)
        return self._rows(name, slots, self.dirty)

    def _snapshot(self) -> None:
        arrays = {
            name: np.empty((self.pool.slot_count, size), np.uint8) for name, size in self.streams.items()
        }
        for name, rows in arrays.items():
            self.bus.read(self.pool.buffers[name], 0, rows)
        self.snapshots.append((arrays, dict(self.on_device)))

    def _gate(self) -> Event:
        if isinstance(self.bus, StrictBus):
            return self.bus.gate()
        gate = cl.UserEvent(self.bus.queue.context)
        threading.Timer(_HOLD_SECONDS, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
        return gate


def pool_machine(
    upload: str | StrategyFactory = "auto",
    allocator: AllocatorFactory = LowestFirst,
    device: Device = "strict",
) -> type[PoolMachine]:
    """Return a machine for a strategy and an allocator. Its ``TestCase`` is a test for pytest or unittest.

    `device` is "strict" for the stand-in, "real" for the default OpenCL device, or a queue.
    """
    if isinstance(device, str) and device not in ("strict", "real"):
        raise ValueError(f"device is {device!r}; give 'strict', 'real' or a pyopencl.CommandQueue")
    machine: Any = type("Pool", (PoolMachine,), {"upload": upload, "allocator": allocator, "device": device})
    machine.TestCase.settings = settings(
        phases=[Phase.reuse, Phase.generate, Phase.shrink],
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    return machine  # type: ignore[no-any-return]


def fuzz_pool(
    upload: str | StrategyFactory = "auto",
    allocator: AllocatorFactory = LowestFirst,
    device: Device = "strict",
    *,
    examples: int = 100,
) -> None:
    """Run `pool_machine` now. A fault is raised, with the fewest steps that show it in the error's notes."""
    machine = pool_machine(upload, allocator, device)
    chosen = settings(machine.TestCase.settings, max_examples=examples)
    run_state_machine_as_test(machine, settings=chosen)


def _pick(slots: list[int], picks: list[int]) -> list[int]:
    return list(dict.fromkeys(slots[pick % len(slots)] for pick in picks)) if slots else []


def _compare(
    name: str, slots: list[int], rows: Bytes, model: dict[tuple[str, int], bytes], what: str
) -> None:
    for slot, row in zip(slots, rows, strict=True):
        found = row.tobytes()
        expected = model.get((name, slot), found)
        assert found == expected, f"{what} {found.hex()} in slot {slot} of {name!r}, not {expected.hex()}"


def _expect_refusal(misuse: Callable[[], object]) -> None:
    with contextlib.suppress(PoolError):
        misuse()
        raise AssertionError("the pool let a misuse pass")


@contextlib.contextmanager
def _failing(bus: Bus, commands: int) -> Iterator[None]:
    counter = itertools.count()

    def failing(command: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if next(counter) == commands:
                raise InjectedFailure
            return command(*args, **kwargs)

        return call

    names = ("write", "map", "unmap", "copy_slots", "barrier")
    for name in names:
        setattr(bus, name, failing(getattr(bus, name)))
    try:
        yield
    finally:
        for name in names:
            delattr(bus, name)
