"""A scene's device side: its stream of treelets and its built-in kernels. No other part knows `Stream`."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from treeletcl.cache.eviction import EvictionPolicy, checked_policy
from treeletcl.cache.stats import SceneStats
from treeletcl.filters import Filter
from treeletcl.sizes import Size, parse_size, parse_upload_budget
from treeletcl.streaming.budget import slots_within
from treeletcl.tree.layout import MAX_DEPTH
from treeletcl.tree.store import Store

if TYPE_CHECKING:
    import pyopencl as cl

    from treeletcl.pool import SlotPool
    from treeletcl.scene.queries import Queries
    from treeletcl.streaming.stream import Stream, StreamedFrame


class DeviceSide:
    """Touches OpenCL only when a call first needs it. The scene's lock guards every call but `stats`."""

    def __init__(
        self,
        store: Store,
        device_memory: Size | None,
        queue: "cl.CommandQueue | None",
        upload: str,
        eviction: EvictionPolicy | None,
        grows: bool,
    ) -> None:
        budget = None if device_memory is None else parse_size(device_memory, "device_memory")
        if budget is not None:
            slots_within(budget, store.header.treelet_bytes, MAX_DEPTH if grows else store.header.depth)
        self.store, self._options = store, (budget, queue, upload, checked_policy(eviction), grows)
        self._stream: Stream | None = None
        self._queries: Queries | None = None
        if queue is not None or upload != "auto":
            self.stream()  # A bad choice fails here, where it was made.

    def stream(self) -> "Stream":
        """Return the stream, which the first call makes."""
        if self._stream is None:
            from treeletcl.scene.selection import tracing_queue
            from treeletcl.streaming.stream import Stream

            budget, queue = self._options[:2]
            # The cycle through `self` leaves the stream to the collector, which a forked child keeps away.
            self._stream = Stream(lambda: self.store, budget, tracing_queue(queue), *self._options[2:])
        return self._stream

    def queries(self) -> "Queries":
        """Return the built-in kernels, which the first call makes."""
        if self._queries is None:
            from treeletcl.scene.queries import Queries

            self._queries = Queries(self.stream(), lambda: self.store.header)
        return self._queries

    def filter_buffer(self, where: Filter | None) -> "cl.Buffer | None":
        """Return a filter as kernels take it, for the scene as it is now."""
        return self.queries().runner.filter_buffer(where)

    @property
    def queue(self) -> "cl.CommandQueue":
        return self.stream().queue

    @property
    def pool(self) -> "SlotPool":
        return self.stream().cache.pool

    @property
    def stats(self) -> SceneStats:
        return self._stream.cache.stats if self._stream else SceneStats()

    def frame(self, upload_budget: Size, waits: bool) -> "AbstractContextManager[StreamedFrame]":
        """Surround the kernels of one frame, whose rays don't wait for treelets."""
        return self.stream().frame(parse_upload_budget(upload_budget, self.store.header.treelet_bytes), waits)

    def refuse_in_frame(self, doing: str) -> None:
        """Raise if a frame is in progress."""
        if self._stream:
            self._stream.refuse_in_frame(doing)

    def show(self, store: Store) -> None:
        """Change to another state of the scene."""
        if store is not self.store:
            self.store = store
            self.changed()

    def changed(self) -> None:
        """Follow a change of the store's header."""
        if self._stream:
            self._stream.changed()

    def close(self) -> None:
        """Free the device's memory."""
        if self._queries:
            self._queries.runner.close()
        if self._stream:
            self._stream.close()
