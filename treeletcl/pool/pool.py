"""The slot pool."""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Concatenate, ParamSpec, Self, TypeVar

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array, Bytes
from treeletcl.display.sizes import Size, parse_size
from treeletcl.errors import DeviceError, PoolError
from treeletcl.opencl.device import check_process, device_errors, resolve_queue
from treeletcl.pool import mappings
from treeletcl.pool.aligned import aligned_zeros, shareable_bytes
from treeletcl.pool.allocator import AllocatorFactory, Ledger, LowestFirst
from treeletcl.pool.bus import Bus, Event
from treeletcl.pool.dirty import SlotBatch, all_slots
from treeletcl.pool.filling import Fill, Produce
from treeletcl.pool.flushing import Flusher
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.pool.packed import PackedRows, capacity
from treeletcl.pool.slots import NO_SLOTS, Slots, as_slots
from treeletcl.pool.staged import Staged
from treeletcl.pool.storage import MirroredStorage, SharedStorage, Storage
from treeletcl.pool.strategies import Auto, ZeroCopy, make_strategy
from treeletcl.pool.streams import Stream, StreamSpec
from treeletcl.pool.structs import c_declaration, check_layout
from treeletcl.pool.upload import FlushReport, StrategyFactory, UploadStrategy

_MAX_SLOTS = 2**32 - 1
_STAGE_BYTES = 16 << 20

P = ParamSpec("P")
R = TypeVar("R")
Observer = Callable[[str, Slots, Sequence[str], int | None], None]
"""Gets a call's name, slots and streams, and a flush's budget or 1 for a contiguous allocation."""


def _guarded(method: Callable[Concatenate["SlotPool", P], R]) -> Callable[Concatenate["SlotPool", P], R]:
    """Run a method under the lock of an open pool, and restore a usable state after any exception."""

    @functools.wraps(method)
    def guarded(pool: "SlotPool", /, *args: P.args, **kwargs: P.kwargs) -> R:
        check_process()
        if pool._fill and pool._fill.is_producing():
            raise PoolError("produce cannot call the pool that it fills: calls on a pool take turns")
        with pool._lock:
            if pool.closed:
                raise PoolError("The pool is closed")
            try:
                return method(pool, *args, **kwargs)
            except (PoolError, TypeError, ValueError):
                raise
            except BaseException:
                with device_errors(f"running the pool's {method.__name__.strip('_')}()"):
                    pool._fill = None
                    if method.__name__ in ("allocate", "free"):
                        pool._ledger.recover()
                    pool._recover()
                    raise

    return guarded


def _close_bus(bus: Bus) -> None:
    with contextlib.suppress(DeviceError):  # A forked child must leave its parent's queue alone.
        check_process()
        with device_errors("closing a pool"):
            bus.close()


class SlotPool:
    """`slot_count` fixed-size slots of device memory, in one buffer for each stream.

    `streams` gives each stream's bytes a slot, or its NumPy dtype. `upload` is one of `UPLOAD_STRATEGIES`,
    or an `UploadStrategy` class; `allocator` is an `Allocator` class. `staging_bytes` bounds the device
    memory that a strategy may add. ``kernels_store=False`` promises that kernels only read the pool, which
    lets flushes bridge gaps. `adopt` gives arrays from `aligned_zeros` to use as the streams' memory.
    The host copy is allocated when it is first needed, or at once with ``lazy=False``.

    Threads may share a pool; a lock serializes its calls.
    """

    def __init__(
        self,
        slot_count: int,
        streams: Mapping[str, StreamSpec],
        queue: cl.CommandQueue | Bus | None = None,
        upload: str | StrategyFactory | UploadStrategy = "auto",
        *,
        allocator: AllocatorFactory = LowestFirst,
        staging_bytes: Size = "16 MiB",
        kernels_store: bool = True,
        adopt: Mapping[str, Array] | None = None,
        lazy: bool = True,
    ) -> None:
        self.slot_count = operator.index(slot_count)
        if self.slot_count < 1:
            raise ValueError(f"slot_count is {slot_count}; a pool needs at least one slot")
        self._streams = Stream.parse_all(streams)
        self._names = tuple(self._streams)
        self.slot_bytes = MappingProxyType({name: s.slot_bytes for name, s in self._streams.items()})
        self.trace: list[Slots] | None = None
        """Set this to a list, and each flush appends the slots that it sent."""
        self._observer: Observer | None = None
        self.kernels_store, self._adopted = kernels_store, tuple(adopt or ())
        strategy, staging = make_strategy(upload), parse_size(staging_bytes, "staging_bytes")
        self.staging_bytes = staging
        self._bus = bus = queue if isinstance(queue, Bus) else OpenCLBus(resolve_queue(queue))
        self.queue: cl.CommandQueue = bus.queue
        bus.check_room({name: self.slot_count * size for name, size in self.slot_bytes.items()})
        if self.slot_count > _MAX_SLOTS:
            raise PoolError(f"slot_count is {slot_count}; a pool has at most {_MAX_SLOTS} slots")
        if isinstance(strategy, Auto) and (bus.unified or adopt):
            strategy = ZeroCopy()
        if adopt and not isinstance(strategy, ZeroCopy):
            raise ValueError(f"adopt needs upload='zero_copy' or 'auto', not {upload!r}")
        self._ledger = Ledger(self.slot_count, allocator)
        self._lock, self._mappings = threading.RLock(), mappings.Mappings()
        self._fill: Fill | None = None
        self.closed = False
        self._close = weakref.finalize(self, _close_bus, bus)
        with device_errors("allocating a pool"), contextlib.ExitStack() as on_failure:
            on_failure.callback(self._close)
            shared = self._shared_memory(adopt or {}) if isinstance(strategy, ZeroCopy) else None
            sizes = dict(self.slot_bytes)
            self._storage: Storage = (
                SharedStorage(bus, self.slot_count, sizes, shared)
                if shared
                else MirroredStorage(bus, self.slot_count, sizes, lazy)
            )
            on_failure.pop_all()
        self._flusher = Flusher(self._storage, strategy, staging, bridges=not kernels_store)
        # A pinned block has 1/32 extra for its list of slots, which very small rows would overrun.
        with_list = capacity(sizes.values(), _STAGE_BYTES + _STAGE_BYTES // 32)
        self.stage_capacity = max(1, min(with_list, _STAGE_BYTES // sum(sizes.values())))
        """The most rows that `stage` lends at a time: about 16 MiB, and at least one."""
        self.shares_memory = bool(shared) and bus.unified
        """Whether host and device work in the same memory, with no second copy."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.free_count} free"
        return f"<SlotPool of {self.slot_count} slots of {dict(self.slot_bytes)}, {state}>"

    @property
    @_guarded
    def buffers(self) -> Mapping[str, cl.Buffer]:
        """Each stream's buffer, for kernels on `queue`. Slot i starts at byte ``i * slot_bytes[stream]``."""
        return MappingProxyType(self._storage.buffers)

    @property
    def device_bytes(self) -> int:
        """All the device memory that the pool holds, staging included."""
        return self._bus.device_bytes

    @property
    def free_count(self) -> int:
        return self._ledger.free_count

    @property
    @_guarded
    def fragmentation(self) -> float:
        """The share of the free slots that lie outside the longest free run, from 0 to 1. Scans the pool."""
        return self._ledger.fragmentation

    @property
    @_guarded
    def dirty_slots(self) -> Slots:
        """The slots that wait for a flush, sorted."""
        self._handle_failed_uploads()
        return all_slots(self._flusher.dirty.batches()).copy()

    @_guarded
    def allocate(self, count: int = 1, *, contiguous: bool = False) -> Slots:
        """Return `count` slots, the lowest free ones first. They hold zeros, or what they last held.

        `contiguous` ones are neighbours, from the shortest free run that has room.
        """
        slots = self._ledger.allocate(count, contiguous)
        self._notify("allocate", slots, (), int(contiguous))
        return slots

    @_guarded
    def free(self, slots: ArrayLike) -> None:
        """Give slots back. Their unflushed rows are dropped."""
        given = as_slots(slots)
        self._mappings.refuse_overlap(SlotBatch(given, self._names), "free")
        self._ledger.free(given)
        self._flusher.dirty.discard(SlotBatch(given, self._names))
        self._notify("free", given)

    @_guarded
    def write(self, slots: ArrayLike, /, **rows: ArrayLike) -> None:
        """Copy one row a slot into any streams, for the next flush. Of repeated slots the last wins."""
        given = as_slots(slots)
        batch = self._batch(given, tuple(rows), "write")
        packed = {name: self._streams[name].rows(data, len(given)) for name, data in rows.items()}
        if not packed:
            raise TypeError(f"write needs rows for a stream, as in write(slots, {self._names[0]}=array)")
        if len(batch.slots) < len(given):
            last = len(given) - 1 - np.unique(given[::-1], return_index=True)[1]
            given, packed = given[last], {name: array[last] for name, array in packed.items()}
        if len(given):
            self._handle_failed_uploads()
            self._storage.store(batch, given, packed, wait=bool(self._mappings))
            self._flusher.stored(batch)
            self._notify("write", given, batch.streams)
            self._release_storage()

    @_guarded
    def fill(self, slots: ArrayLike, produce: Produce, *streams: str) -> FlushReport:
        """Upload rows that ``produce(part, rows)`` makes. Later work on `queue` sees them.

        `part` is a slice of `slots`. `rows` has an array for each of the given streams, or of all, with a row
        for each slot of the part, to fill completely. A large fill calls `produce` on several threads. If it
        raises, these slots are undefined until they are written again.
        """
        self._mappings.refuse_any("fill")
        given = as_slots(slots)
        batch = self._distinct_batch(given, streams or self._names, "fill")
        self._handle_failed_uploads()
        try:
            self._notify("fill", given, batch.streams)
            self._fill = Fill(self._flusher, [self._streams[name] for name in batch.streams], given, produce)
            return self._traced(self._fill.run(batch), batch.slots)
        except BaseException:
            self._storage.recover()
            raise
        finally:
            self._fill = None

    def stage(self, count: int, *streams: str) -> Staged:
        """Lend `count` rows of the memory that uploads are sent from, for the given streams or for all.

        This never waits for the pool or its queue. Fill the rows on any thread, then `send` or release them.
        """
        check_process()
        flusher = getattr(self, "_flusher", None)
        if flusher is None:
            raise PoolError("The pool is closed")
        if not 0 <= operator.index(count) <= self.stage_capacity:
            raise ValueError(f"count is {count}; a loan has 0 to {self.stage_capacity} rows (stage_capacity)")
        names = self._known(streams or self._names)
        with device_errors("pinning memory"):
            packed = PackedRows(self._bus.pinned, flusher.layout(names)[0], operator.index(count))
        return Staged(self._bus, packed, [self._streams[name] for name in names])

    @_guarded
    def send(self, slots: ArrayLike, staged: Staged, rows: ArrayLike | None = None) -> FlushReport:
        """Upload a loan from `stage`, or only its rows with the indices `rows`, to `slots`, and end the loan.

        This does not wait for the device. Later work on `queue` sees the rows.
        """
        self._mappings.refuse_any("send")
        if not isinstance(staged, Staged):
            raise TypeError(f"staged must be a loan from stage(), not {type(staged).__name__}")
        given = as_slots(slots)
        batch = self._distinct_batch(given, staged.streams, "send")
        self._handle_failed_uploads()
        packed = staged.take(self._bus, given, rows)
        self._notify("send", given, batch.streams)
        try:
            return self._traced(self._flusher.send(batch, packed), batch.slots)
        except BaseException:
            self._storage.recover()
            raise

    @_guarded
    def mark_dirty(self, slots: ArrayLike, *streams: str) -> None:
        """Have the next flush send the host copy of these slots, in the given streams or in all.

        Slots whose rows came by `fill` or `send` may have no host copy, and are then left as they are.
        Call it after storing straight into an adopted array, which is legal while the queue is idle.
        """
        batch = self._batch(as_slots(slots), streams or self._names, "mark")
        if self._adopted and len(batch.slots):
            self._mappings.refuse_any("mark an adopted array")
            for name in set(batch.streams) & set(self._adopted):
                # A driver may cache the array. Writing it onto itself tells OpenCL that it changed.
                self._storage.move_in_place(self._bus.write, name, batch.slots, self._storage.rows(name))
        for current in self._storage.current_part(batch):
            self._flusher.dirty.add(current)
            self._notify("write", *current)

    @_guarded
    def flush(self, *, budget: Size | None = None, wait_for: Sequence[Event] | None = None) -> FlushReport:
        """Start sending the dirty slots, after `wait_for`. Later work on `queue` sees them.

        With a `budget` in bytes, the lowest slots that fit are sent (one at least) and the rest stay dirty.
        If the flush fails, all stay dirty.
        """
        self._mappings.refuse_any("flush")
        self._handle_failed_uploads()
        limit = None if budget is None else parse_size(budget, "budget")
        if wait_for and not all(hasattr(event, "command_execution_status") for event in wait_for):
            raise TypeError(f"wait_for must be a list of pyopencl events, not {wait_for!r}")
        try:
            report, slots = self._flusher.flush(limit, wait_for or ())
        except BaseException:
            self._storage.recover()  # A strategy may raise anything, with anything mapped.
            raise
        self._notify("flush", slots, (), limit)
        return self._traced(report, slots)

    @_guarded
    def read(self, slots: ArrayLike, stream: str, out: Array | None = None) -> Array:
        """Return what the device holds once earlier work has ended, one row a slot, straight into `out`."""
        self._mappings.refuse_any("read")
        given = as_slots(slots)
        batch = self._batch(given, (stream,), "read")
        layout = self._streams[stream]
        if out is None:
            out = np.empty((len(given), *layout.shape), layout.dtype)
        rows = layout.destination(out, len(given))
        if len(given):
            self._storage.fetch(batch, given, rows)
        return out

    @_guarded
    def map(self, slots: ArrayLike, stream: str) -> Array:
        """Return the latest contents of some slots, one row each, to change until `unmap`.

        Consecutive slots are the pool's own memory. Run no kernel on the pool until they are unmapped.
        """
        given = as_slots(slots)
        batch = self._distinct_batch(given, (stream,), "map")
        host = self._host(batch)[stream]
        if isinstance(self._storage, MirroredStorage) and (self.kernels_store or self._storage.was_bypassed):
            dirty = all_slots([b for b in self._flusher.dirty.batches() if stream in b.streams])
            self._storage.move_in_place(self._bus.read, stream, np.setdiff1d(batch.slots, dirty, True), host)
        in_place = len(given) and np.all(np.diff(given) == 1)
        rows = host[given[0] : given[-1] + 1] if in_place else host[given]
        array = self._streams[stream].typed(rows)
        self._mappings.append(mappings.Mapping(batch, [array], None if in_place else (given.copy(), rows)))
        return array

    @_guarded
    def unmap(self, array: Array) -> None:
        """End a mapping and mark its slots dirty. The array becomes read-only."""
        self._end(self._mappings.find(array), dirty=True)

    @contextlib.contextmanager
    def edit(self, slots: ArrayLike, stream: str) -> Iterator[Array]:
        """`map` for the length of a with block."""
        array = self.map(slots, stream)
        try:
            yield array
        finally:
            if not self.closed:
                self.unmap(array)

    @contextlib.contextmanager
    def overwrite(self, slots: ArrayLike, *streams: str) -> Iterator[dict[str, Array]]:
        """Lend the whole host copy of the given streams, or of all, to rewrite exactly `slots` in place.

        Nothing is read from the device, so fill each slot completely; any thread may. The slots are marked
        dirty unless the block raises, which leaves their contents undefined.
        """
        # Create the mapping before opening it, so that `finally` can end it wherever Ctrl-C lands.
        mapping = mappings.Mapping(SlotBatch(as_slots(slots), streams or self._names), [])
        done = False
        try:
            yield self._begin_overwrite(mapping)
            done = True
        finally:
            if mapping in self._mappings:
                self._end(mapping, dirty=done)

    @_guarded
    def declaration(self, stream: str, name: str) -> str:
        """Return an OpenCL C typedef `name` for one slot of a stream, after checking it on the device."""
        self._batch(NO_SLOTS, (stream,), "declare")
        dtype = np.dtype((self._streams[stream].dtype, self._streams[stream].shape))
        text = c_declaration(dtype, name)
        check_layout(cl.CommandQueue(self.queue.context, self.queue.device), dtype, name, text)
        return text

    def observe(self, observer: Observer | None) -> None:
        """Report the allocated and dirty slots to `observer`, then each call. For `treeletcl.stress`."""
        with self._lock:
            if observer and (self._observer or self.closed):
                raise PoolError(f"The pool is {'closed' if self.closed else 'already being recorded'}")
            self._observer = observer
            if observer:
                self._notify("allocate", np.flatnonzero(self._ledger.allocated))
                for batch in self._flusher.dirty.batches():
                    self._notify("write", *batch)

    def close(self) -> None:
        """End all mappings, wait for the queue, and free the memory. Closing again does nothing."""
        with self._lock:
            if not self.closed:
                while self._mappings:
                    self._mappings.end(self._mappings[-1])
                self.closed = True
                self._close()
                del self._storage, self._flusher

    @_guarded
    def _begin_overwrite(self, mapping: mappings.Mapping) -> dict[str, Array]:
        mapping.batch = self._batch(*mapping.batch, "overwrite")
        arrays = {name: self._streams[name].typed(rows) for name, rows in self._host(mapping.batch).items()}
        mapping.arrays += arrays.values()
        self._mappings.append(mapping)
        return arrays

    @_guarded
    def _end(self, mapping: mappings.Mapping, dirty: bool) -> None:
        try:
            if mapping.copy:
                slots, rows = mapping.copy
                self._storage.store(mapping.batch, slots, {mapping.batch.streams[0]: rows}, wait=True)
            if dirty:
                self._flusher.stored(mapping.batch)
                self._notify("write", *mapping.batch)
        finally:
            self._mappings.end(mapping)
        self._release_storage()

    def _batch(self, slots: Slots, streams: tuple[str, ...], doing: str) -> SlotBatch:
        """Check that slots and streams exist and are not mapped."""
        streams = self._known(streams)
        batch = SlotBatch(self._ledger.check(slots), streams)
        self._mappings.refuse_overlap(batch, doing)
        return batch

    def _distinct_batch(self, slots: Slots, streams: tuple[str, ...], doing: str) -> SlotBatch:
        batch = self._batch(slots, streams, doing)
        if len(batch.slots) < len(slots):
            raise PoolError(
                f"Cannot {doing} slot {np.bincount(slots).argmax()} twice: the rows would overlap"
            )
        return batch

    def _known(self, streams: tuple[str, ...]) -> tuple[str, ...]:
        if streams != self._names:
            streams = tuple(dict.fromkeys(streams))
            if unknown := [name for name in streams if name not in self._streams]:
                raise ValueError(f"The pool has no stream {unknown[0]!r}; it has {', '.join(self._names)}")
        return streams

    def _notify(
        self, call: str, slots: Slots, streams: Sequence[str] = (), number: int | None = None
    ) -> None:
        if self._observer and len(slots):
            self._observer(call, slots, streams, number)

    def _traced(self, report: FlushReport, slots: Slots) -> FlushReport:
        if self.trace is not None and len(slots):
            self.trace.append(slots.copy())
        return report

    def _host(self, batch: SlotBatch) -> dict[str, Bytes]:
        self._handle_failed_uploads()
        self._storage.acquire(batch)
        return {name: self._storage.rows(name) for name in batch.streams}

    def _release_storage(self) -> None:
        if not self._mappings:
            self._storage.release()

    def _recover(self) -> None:
        if not self._mappings:
            self._storage.recover()

    def _handle_failed_uploads(self) -> None:
        """Mark the slots of failed uploads dirty again. Raise if the host has no copy of their rows."""
        lost = []
        for (slots, streams), is_kept in self._flusher.failed_batches():
            batch = SlotBatch(slots[self._ledger.allocated[slots]], streams)
            if is_kept:
                for current in self._storage.current_part(batch):
                    self._flusher.dirty.add(current)
            else:
                lost.append(batch)
            self._recover()
        if lost and len(slots := all_slots(lost)):
            raise DeviceError(
                f"The device gave up an earlier fill or send of {len(slots)} slots from {slots[0]} to "
                f"{slots[-1]}, and the pool has no copy of their rows; fill them again"
            )

    def _shared_memory(self, adopt: Mapping[str, Array]) -> dict[str, Bytes]:
        memory = {}
        for name, array in adopt.items():
            if name not in self._streams:
                raise ValueError(f"adopt names {name!r}, but the streams are {', '.join(self._names)}")
            memory[name] = shareable_bytes(array, f"The array for stream {name!r}")
            self._streams[name].destination(array, self.slot_count)
        for name in self._streams.keys() - memory.keys():
            memory[name] = shareable_bytes(aligned_zeros((self.slot_count, self.slot_bytes[name])), name)
        return memory
