"""A scene's place on a device: the pool that its budget allows, and the kernels that trace it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyopencl as cl

from treeletcl.device import build_program, resolve_queue
from treeletcl.errors import DeviceError, PoolError
from treeletcl.streaming.budget import Budget, least_slots, slots_within
from treeletcl.streaming.cache import TreeletCache
from treeletcl.streaming.eviction import EvictionPolicy, LeastRecentlyUsed
from treeletcl.streaming.frames import Demand, FrameStreamer
from treeletcl.streaming.interface import headers
from treeletcl.streaming.launcher import Launcher
from treeletcl.streaming.stats import Totals
from treeletcl.tree.store import Store

DEFAULT_DEVICE_BYTES = 1 << 30
_EDIT_ROOM_BYTES = 32 << 20
_NVIDIA_OPTIONS = ("-cl-nv-maxrregcount=56",)
"""The traversal fits these registers. Left alone the compiler takes more, and fewer rays are in flight."""


@dataclass
class StreamedFrame:
    """A frame in progress. `demand` is set when its with block ends."""

    demand: Demand | None = None


class Stream:
    """Everything that a scene holds on its device."""

    def __init__(
        self,
        store: Callable[[], Store],
        device_memory: int | None,
        queue: cl.CommandQueue | None,
        upload: str,
        policy: EvictionPolicy | None,
        grows: bool,
    ) -> None:
        self.queue = resolve_queue(queue)
        self.totals: Totals = defaultdict(int)
        """The running counts, which outlive a cache."""
        self._store, self._device_memory, self._upload, self._grows = store, device_memory, upload, grows
        self._policy = policy or LeastRecentlyUsed()
        self._kernels: dict[tuple[object, ...], cl.Kernel] = {}
        self._in_frame = False
        self._allocate()

    def kernel(self, source: str, name: str) -> cl.Kernel:
        """Return a kernel of `source`, built for the scene's attributes."""
        schema = self._store().header.schema
        if (key := (source, name, schema)) not in self._kernels:
            options = _NVIDIA_OPTIONS if "cl_nv_compiler_options" in self.queue.device.extensions else ()
            program = build_program(self.queue.context, source, headers(schema), options)
            if name not in (names := program.kernel_names.split(";")):
                raise ValueError(f"the source has no kernel {name!r}; it has {', '.join(names) or 'none'}")
            self._kernels[key] = cl.Kernel(program, name)
        return self._kernels[key]

    def run(self, kernel: cl.Kernel, count: int, arguments: Sequence[object]) -> int | None:
        """Run a kernel: within a frame on what is resident, and otherwise exactly. See `Launcher.run`."""
        if self._in_frame:
            return self.launcher.run(kernel, count, arguments, approximate=True)
        with self.cache.working():
            return self.launcher.run(kernel, count, arguments, approximate=False)

    @contextmanager
    def frame(self, upload_bytes: int) -> Iterator[StreamedFrame]:
        """Surround the kernels of one frame that doesn't wait."""
        self.refuse_in_frame("start another")
        frame = StreamedFrame()
        with self.cache.working():
            self._frames.begin(upload_bytes)
            try:
                self._in_frame = True
                yield frame
            finally:
                self._in_frame = False
            frame.demand = self._frames.end(upload_bytes)

    def refuse_in_frame(self, doing: str) -> None:
        """Raise if a frame is in progress."""
        if self._in_frame:
            raise ValueError(f"cannot {doing} within `with scene.streaming(...)`; end that block first")

    def changed(self, fresh_pages: range) -> None:
        """Follow an edit, in a new pool if the scene has outgrown this one and the budget allows it."""
        slot_count = self.cache.budget.slot_count
        if slot_count < min(self._store().header.treelet_count, self._most_slots()):
            self.close()
            try:
                self._allocate()
            except (DeviceError, PoolError):
                self._device_memory = Budget(slot_count, self._store().header.treelet_bytes).total_bytes
                self._allocate()
        with self.cache.working(fresh_pages):
            pass

    def close(self) -> None:
        """Free the device's memory."""
        self._frames.close()
        self.cache.close()
        self.launcher.close()

    def _most_slots(self) -> int:
        header, device = self._store().header, self.queue.device
        memory = self._device_memory or min(DEFAULT_DEVICE_BYTES, device.global_mem_size // 4)
        within = slots_within(memory, header.treelet_bytes, header.depth)
        return min(within, device.max_mem_alloc_size // header.treelet_bytes)

    def _allocate(self) -> None:
        header = self._store().header
        useful = max(header.treelet_count, least_slots(header.depth))
        if self._grows:
            useful += useful // 2 + _EDIT_ROOM_BYTES // header.treelet_bytes
        budget = Budget(min(useful, self._most_slots()), header.treelet_bytes)
        self.cache = TreeletCache(self._store, budget, self.queue, self._upload, self._policy, self.totals)
        self.launcher, self._frames = Launcher(self.cache), FrameStreamer(self.cache)
