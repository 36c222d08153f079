"""Treelets on a device: the cache that a budget allows, and the kernels and frames that use it.

An exact call loads what it needs between passes (`launcher`). A frame draws with what is resident::

    frame n       | upload | kernels vote and stamp | start reads |
    read threads                                                  | read requests |
    frame n + 1                                                                   | upload | kernels ...
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Array
from treeletcl.cache.cache import PageCache
from treeletcl.cache.eviction import EvictionPolicy
from treeletcl.cache.kernels import kernel_named
from treeletcl.cache.table import Pages
from treeletcl.errors import DeviceError, PoolError, SceneFileError
from treeletcl.opencl.device import build_program, default_memory
from treeletcl.process import turns
from treeletcl.process.interrupts import uninterrupted
from treeletcl.streaming.budget import Budget, least_slots, slots_within
from treeletcl.streaming.interface import STREAM, describe, headers
from treeletcl.streaming.launcher import Launcher
from treeletcl.streaming.rooting import Root, load_below
from treeletcl.streaming.table import LinkTable
from treeletcl.tree.header import Header
from treeletcl.tree.store import Store

_EDIT_ROOM_BYTES = 32 << 20
"""A writable scene's pool has room for half as many treelets again, plus this, if its budget allows."""
_READ_WAIT_SECONDS = 0.0002
"""A frame waits this long for reads in flight, which may save it from showing coarse detail."""


@dataclass(frozen=True)
class Demand:
    """What one frame asked of the pool, in treelets. It has all it needs when `requested_count` is 0."""

    requested_count: int
    used_count: int
    slot_count: int
    holds_scene: bool
    """Whether the pool has a slot for every treelet, so that every view fits."""


@dataclass
class StreamedFrame:
    """A frame in progress. `demand` and `is_unfinished` are set when its with block ends."""

    waits: bool
    """Whether each kernel call waits for its kernel. Neither kind of frame waits for a treelet."""
    demand: Demand | None = None
    is_unfinished: bool = False
    """Whether, in a frame whose calls don't wait, some item returned ``TCL_WAIT`` and so has no result."""


class Streamer(ABC):
    """Everything that a scene or a world holds on its device. `header` describes what its kernels see."""

    launcher: Launcher
    _is_sound: bool
    """False once a use has raised, so that the cache may be inconsistent."""
    _is_behind = False
    """Whether this frame has applied an edit. It is then late, so it keeps editing threads paused."""

    def __init__(
        self,
        header: Callable[[], Header],
        device_memory: int | None,
        queue: cl.CommandQueue,
        upload: str,
        policy: EvictionPolicy | None,
        grows: bool,
    ) -> None:
        self.queue = queue
        self.header, self._device_memory, self._grows = header, device_memory, grows
        self._upload, self._policy = upload, policy
        self._kernels: dict[tuple[object, ...], cl.Kernel] = {}
        self._frame: StreamedFrame | None = None
        self._allocate()
        self._fetched_for = self._numbering()
        """What `_numbering` was when the reads in flight started."""

    @property
    def holds_scene(self) -> bool:
        """Whether the pool has a slot for each of the scene's treelets."""
        return self.cache.pool.slot_count >= self.header().treelet_count

    @property
    def is_resident(self) -> bool:
        """Whether all of the scene's treelets are in the pool."""
        return self.cache.stats.resident_count >= self.header().treelet_count

    def kernel(self, source: str, name: str) -> cl.Kernel:
        """Return a kernel of `source`, built for the scene's attributes."""
        if (key := (source, name, self._kernel_key())) not in self._kernels:
            is_nvidia = "cl_nv_compiler_options" in self.queue.device.extensions
            options = (f"-cl-nv-maxrregcount={self._register_count()}",) if is_nvidia else ()
            self._kernels[key] = kernel_named(
                build_program(self.queue.context, source, self._headers(), options), name
            )
        return self._kernels[key]

    def prepare(self, kernel: cl.Kernel, count: int, arguments: Sequence[object]) -> None:
        """Enqueue a kernel that reads what is resident for the next `run`. It does not count as a pass."""
        with self._working():
            self.launcher.prepare(kernel, count, self._all(arguments))

    def run(self, kernel: cl.Kernel, count: int, arguments: Sequence[object]) -> int | None:
        """Run a kernel: within a frame on what is resident, and otherwise exactly. See `Launcher.run`."""
        if self._frame is None:
            with self._working():
                return self.launcher.run(kernel, count, self._all(arguments), approximate=False)
        if self._frame.waits:
            turns.let_go()
            return self.launcher.run(kernel, count, self._all(arguments), approximate=True)
        self.launcher.start(kernel, count, self._all(arguments))
        return None

    @contextmanager
    def frame(self, upload_bytes: int, waits: bool) -> Iterator[StreamedFrame]:
        """Surround the kernels of one frame. Upload finished reads before them, and start new ones after."""
        self.refuse_in_frame("start another")
        frame = StreamedFrame(waits)
        with turns.Claimed(), self._working():
            cache, numbering = self.cache, self._numbering()
            try:
                cache.upload_finished(upload_bytes, _READ_WAIT_SECONDS)
            except SceneFileError:
                # After an edit the page may no longer exist. If it does, rays request it again.
                if self._fetched_for is numbering:
                    raise
            try:
                self._frame = frame
                yield frame
            finally:
                self._frame = None
            if not (self._use_spare_time() or self._is_behind):
                turns.let_go()
            self._is_behind = False
            counts, wanted = self.table.take_frame()
            turns.claim()
            cache.launches.ended()
            used_count, slot_count = counts.used_count + self._held_count(), cache.pool.slot_count
            cache.fetch(wanted, upload_bytes, slot_count - used_count)
            frame.demand = Demand(len(wanted), used_count, slot_count, self.holds_scene)
            frame.is_unfinished, self._fetched_for = counts.waiter_count > 0, numbering
        if counts.rejected is not None:
            raise ValueError(f"a kernel of this frame rejected item {counts.rejected}")

    def preload(self) -> None:
        """Fill the free slots, from the root down."""
        self.refuse_in_frame("preload")
        with self._working(loads_file=True):
            if not self.is_resident:
                self._load_below()
            self.table.take_counts()

    def refuse_in_frame(self, doing: str) -> None:
        """Raise if a frame is in progress."""
        if self._frame:
            raise ValueError(f"cannot {doing} within `with scene.streaming(...)`; end that block first")

    def changed(self) -> None:
        """Follow an edit, in a new pool if the scene has outgrown this one, or the budget has shrunk."""
        slot_count, slot_bytes, header = self.cache.pool.slot_count, self.cache.page_bytes, self.header()
        most = self._most_slots()
        if not min(header.treelet_count, most) <= slot_count <= most or slot_bytes != header.treelet_bytes:
            totals = self.cache.totals
            self.close()
            try:
                self._allocate()
            except (DeviceError, PoolError):
                self._device_memory = Budget(slot_count, slot_bytes).total_bytes + self._reserved_bytes()
                self._allocate()
            self.cache.totals.update(totals)
        with self._working():
            pass

    def close(self) -> None:
        """Free the device's memory."""
        self.cache.close()
        del self.table, self.launcher

    @contextmanager
    def _working(self, loads_file: bool = False) -> Iterator[None]:
        """Surround every use, with the device brought up to date. After an error the cache is emptied."""
        with self.cache.using():
            was_sound, self._is_sound = self._is_sound, False
            self._follow(was_sound, loads_file)
            try:
                yield
            except BaseException:
                self.queue.finish()  # A kernel doesn't keep alive the memory that it writes to.
                raise
            self._is_sound = True

    def _all(self, arguments: Sequence[object]) -> Sequence[object]:
        """Return a kernel's arguments after the launcher's. A world puts its own buffers first."""
        return arguments

    def _most_slots(self) -> int:
        header, device = self.header(), self.queue.device
        reserved = self._reserved_bytes()
        memory = self._device_memory or default_memory(device) + reserved
        within = slots_within(memory, header.treelet_bytes, self._depth(), reserved)
        return min(within, device.max_mem_alloc_size // header.treelet_bytes)

    def _allocate(self) -> None:
        header = self.header()
        useful = max(header.treelet_count, least_slots(self._depth()))
        if self._grows:
            useful += useful // 2 + _EDIT_ROOM_BYTES // header.treelet_bytes
        budget = Budget(min(useful, self._most_slots()), header.treelet_bytes)
        self.cache = cache = PageCache(
            self._read,
            header.page_count,
            {STREAM: header.treelet_bytes},
            queue=self.queue,
            upload=self._upload,
            eviction=self._policy,
            slot_count=budget.slot_count,
            table=lambda cache: self._new_table(cache, budget),
        )
        assert isinstance(cache.table, LinkTable)
        self.table, self._is_sound = cache.table, True
        self._start(budget)

    @abstractmethod
    def _read(self, pages: Pages, rows: Mapping[str, Array]) -> None:
        """The cache's source."""

    @abstractmethod
    def _new_table(self, cache: PageCache, budget: Budget) -> LinkTable:
        """Return the page table of a new cache."""

    @abstractmethod
    def _start(self, budget: Budget) -> None:
        """Make `launcher`, and all else that goes with a new cache."""

    @abstractmethod
    def _follow(self, is_sound: bool, loads_file: bool) -> None:
        """Bring the device to the current state. Unless it `is_sound`, empty the cache first.

        With `loads_file` the caller is about to preload, so the whole file may be read at once.
        """

    @abstractmethod
    def _load_below(self) -> None:
        """Fill the free slots."""

    @abstractmethod
    def _use_spare_time(self) -> bool:
        """Work on edits while the frame's kernels run. Return whether there was any such work."""

    def _depth(self) -> int:
        """The most treelets on a path from the root, not counting the root's."""
        return self.header().depth

    def _reserved_bytes(self) -> int:
        """What the budget must leave for buffers other than the cache's."""
        return 0

    def _held_count(self) -> int:
        """How many slots are always in use, though no ray stamps them."""
        return 1

    def _numbering(self) -> object:
        """An object that is replaced whenever a page number may have changed its meaning."""
        return self.header()

    def _register_count(self) -> int:
        """A cap for NVIDIA's compiler, which otherwise takes more and so runs fewer rays at once."""
        return 64

    def _kernel_key(self) -> object:
        """What `_headers` depends on."""
        return self.header().schema

    def _headers(self) -> Mapping[str, str]:
        return headers(self.header().schema)


class SceneStreamer(Streamer):
    """Streams one scene. Its root is always resident, so rays start there with no test."""

    root: Root

    def __init__(
        self,
        store: Callable[[], Store],
        device_memory: int | None,
        queue: cl.CommandQueue,
        upload: str,
        policy: EvictionPolicy | None,
        grows: bool,
    ) -> None:
        self._store = store
        super().__init__(lambda: store().header, device_memory, queue, upload, policy, grows)

    def close(self) -> None:
        super().close()
        del self.root

    def _read(self, pages: Pages, rows: Mapping[str, Array]) -> None:
        self._store().read_unchecked(pages, rows[STREAM])

    def _new_table(self, cache: PageCache, budget: Budget) -> LinkTable:
        return LinkTable(cache, lambda _: (self._store(), 0), budget)

    def _start(self, budget: Budget) -> None:
        self.root = Root(self.cache, self.table)
        self.launcher = Launcher(self.cache, self.table, self._store, budget)

    def _follow(self, is_sound: bool, loads_file: bool) -> None:
        root, store = self.root, self._store()
        if not is_sound:
            root.forget()
        if not turns.has_claimed():  # In a frame, `_use_spare_time` does it.
            root.free_replaced()
        if root.header is not store.header:
            if not (loads_file and root.load_file(store)):
                self._is_behind = True
                with uninterrupted():  # One swap of the signal handler, instead of one for each step.
                    root.follow(store, defer_free=turns.has_claimed())
            describe(store.header, self.launcher.scene)
            self.launcher.scene["root"] = root.slot << self.table.quad_shift | 1

    def _use_spare_time(self) -> bool:
        if self._is_behind and self.root.was_previewed:
            return False  # Another frame will soon come, with more time to spare.
        has_freed = self.root.free_replaced()
        return self.root.load_preview(self._store()) or has_freed

    def _load_below(self) -> None:
        load_below(self.cache, self.table, np.array([self.root.slot]))
