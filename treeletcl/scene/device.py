"""The device side of a scene or a world: its streamer and its built-in kernels."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from treeletcl.cache.eviction import EvictionPolicy, checked_policy
from treeletcl.cache.stats import SceneStats
from treeletcl.data.filters import Filter
from treeletcl.display.sizes import Size, parse_size, parse_upload_budget
from treeletcl.streaming.budget import slots_within
from treeletcl.tree.layout import MAX_DEPTH
from treeletcl.tree.store import Store

if TYPE_CHECKING:
    import pyopencl as cl

    from treeletcl.pool import SlotPool
    from treeletcl.scene.queries import Queries
    from treeletcl.streaming.streamer import StreamedFrame, Streamer


class DeviceSide(ABC):
    """Touches OpenCL only when a call first needs it. Its owner's lock guards every call but `stats`."""

    def __init__(
        self,
        budget: int | None,
        queue: "cl.CommandQueue | None",
        upload: str,
        eviction: EvictionPolicy | None,
    ) -> None:
        self.budget, self._queue, self._upload, self._policy = budget, queue, upload, checked_policy(eviction)
        self._streamer: Streamer | None = None
        self._queries: Queries | None = None
        if queue is not None or upload != "auto":
            self.streamer()  # A bad choice fails here, where it was made.

    def streamer(self) -> "Streamer":
        """Return the streamer, which the first call makes."""
        if self._streamer is None:
            from treeletcl.scene.selection import tracing_queue

            self._streamer = self._new_streamer(tracing_queue(self._queue))
        return self._streamer

    def queries(self) -> "Queries":
        """Return the built-in kernels, which the first call makes."""
        if self._queries is None:
            self._queries = self._new_queries(self.streamer())
        return self._queries

    @abstractmethod
    def _new_streamer(self, queue: "cl.CommandQueue") -> "Streamer": ...

    @abstractmethod
    def _new_queries(self, streamer: "Streamer") -> "Queries": ...

    def filter_buffer(self, where: Filter | None) -> "cl.Buffer | None":
        """Return a filter as kernels take it, for the scene as it is now."""
        return self.queries().runner.filter_buffer(where)

    @property
    def queue(self) -> "cl.CommandQueue":
        return self.streamer().queue

    @property
    def pool(self) -> "SlotPool":
        return self.streamer().cache.pool

    @property
    def stats(self) -> SceneStats:
        return self._streamer.cache.stats if self._streamer else SceneStats()

    def frame(self, upload_budget: Size, waits: bool) -> "AbstractContextManager[StreamedFrame]":
        """Surround the kernels of one frame, whose rays don't wait for treelets."""
        streamer = self.streamer()
        return streamer.frame(parse_upload_budget(upload_budget, streamer.cache.page_bytes), waits)

    def refuse_in_frame(self, doing: str) -> None:
        """Raise if a frame is in progress."""
        if self._streamer:
            self._streamer.refuse_in_frame(doing)

    def changed(self) -> None:
        """Follow a change of what the streamer shows."""
        if self._streamer:
            self._streamer.changed()

    def close(self) -> None:
        """Free the device's memory."""
        if self._queries:
            self._queries.runner.close()
        if self._streamer:
            self._streamer.close()


class SceneDevice(DeviceSide):
    """The device side of a scene. `store` is the state that it shows."""

    def __init__(
        self,
        store: Store,
        device_memory: Size | None,
        queue: "cl.CommandQueue | None",
        upload: str,
        eviction: EvictionPolicy | None,
        grows: bool,
    ) -> None:
        self.store, self._grows = store, grows
        budget = checked_budget(
            device_memory, store.header.treelet_bytes, MAX_DEPTH if grows else store.header.depth
        )
        super().__init__(budget, queue, upload, eviction)

    def show(self, store: Store) -> None:
        """Change to another state of the scene."""
        if store is not self.store:
            self.store = store
            self.changed()

    def _new_streamer(self, queue: "cl.CommandQueue") -> "Streamer":
        from treeletcl.streaming.streamer import SceneStreamer

        # The cycle through `self` is deliberate: only the garbage collector can free the streamer, and a
        # forked child freezes that, so it never releases its parent's OpenCL objects.
        return SceneStreamer(lambda: self.store, self.budget, queue, self._upload, self._policy, self._grows)

    def _new_queries(self, streamer: "Streamer") -> "Queries":
        from treeletcl.scene.queries import Queries

        return Queries(streamer, streamer.header)


def checked_budget(device_memory: Size | None, treelet_bytes: int, depth: int) -> int | None:
    """Return a budget in bytes, unless it is too small for a tree."""
    if device_memory is None:
        return None
    slots_within(budget := parse_size(device_memory, "device_memory"), treelet_bytes, depth)
    return budget
