"""A scene's device side: its stream of treelets and its built-in kernels. No other part knows `Stream`."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from treeletcl.sizes import Size, parse_size
from treeletcl.streaming.budget import slots_within
from treeletcl.streaming.eviction import EvictionPolicy
from treeletcl.streaming.stats import SceneStats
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
        if eviction is not None and (isinstance(eviction, type) or not hasattr(eviction, "rank")):
            raise TypeError(f"eviction must be an object with a rank method, not {eviction!r}")
        self._store, self._options = store, (budget, queue, upload, eviction, grows)
        self._stream: Stream | None = None
        self._queries: Queries | None = None
        self._is_closed = False
        if queue is not None or upload != "auto":
            self.stream()  # A bad choice fails here, where it was made.

    def stream(self) -> "Stream":
        """Return the stream, which the first call makes."""
        if self._stream is None:
            from treeletcl.streaming.stream import Stream

            # The cycle through `self` leaves the stream to the collector, which a forked child keeps away.
            self._stream = Stream(lambda: self._store, *self._options)
        return self._stream

    def queries(self) -> "Queries":
        """Return the built-in kernels, which the first call makes."""
        if self._queries is None:
            from treeletcl.scene.queries import Queries

            self._queries = Queries(self.stream(), lambda: self._store.header)
        return self._queries

    @property
    def queue(self) -> "cl.CommandQueue":
        return self.stream().queue

    @property
    def pool(self) -> "SlotPool":
        return self.stream().cache.pool

    @property
    def stats(self) -> SceneStats:
        if (stream := self._stream) is None:
            return SceneStats()
        if self._is_closed:
            return SceneStats(**stream.totals)
        table = stream.cache.table
        return SceneStats(
            **stream.totals,
            device_bytes=stream.cache.device_bytes,
            slot_count=table.slot_count,
            resident_count=table.resident_count,
        )

    def preload(self) -> None:
        """Fill the pool's free slots, from the root down."""
        self.refuse_in_frame("preload")
        self.stream().cache.preload()

    def frame(self, upload_budget: Size) -> "AbstractContextManager[StreamedFrame]":
        """Surround the kernels of one frame that doesn't wait."""
        upload_bytes, least = parse_size(upload_budget, "upload_budget"), self._store.header.treelet_bytes
        if 0 < upload_bytes < least:
            raise ValueError(
                f"upload_budget is {upload_bytes} bytes; the least that loads anything is {least}"
            )
        return self.stream().frame(upload_bytes)

    def refuse_in_frame(self, doing: str) -> None:
        """Raise if a frame is in progress."""
        if self._stream:
            self._stream.refuse_in_frame(doing)

    def changed(self, fresh_pages: range) -> None:
        """Follow a change of the store's header, which added `fresh_pages`."""
        if self._stream:
            self._stream.changed(fresh_pages or range(0))

    def close(self) -> None:
        """Free the device's memory."""
        self._is_closed = True
        if self._queries:
            self._queries.close()
        if self._stream:
            self._stream.close()
