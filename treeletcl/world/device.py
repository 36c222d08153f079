"""A world's device side."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treeletcl.cache.eviction import EvictionPolicy, checked_policy
from treeletcl.scene.device import DeviceSide
from treeletcl.sizes import Size, parse_size, parse_upload_budget
from treeletcl.streaming.budget import slots_within
from treeletcl.tree.layout import MAX_DEPTH, MIN_TREELET_BYTES
from treeletcl.world.forest import directory_length
from treeletcl.world.layout import Layout
from treeletcl.world.models import Model, Models

if TYPE_CHECKING:
    import pyopencl as cl

    from treeletcl.scene.queries import Queries


class WorldDevice(DeviceSide):
    """As a scene's, it touches OpenCL only when a call first needs it."""

    def __init__(
        self,
        layout: Callable[[], Layout],
        models: Models,
        device_memory: Size | None,
        queue: "cl.CommandQueue | None",
        upload: str,
        eviction: EvictionPolicy | None,
    ) -> None:
        self._layout, self._models = layout, models
        self._budget = None if device_memory is None else parse_size(device_memory, "device_memory")
        self._choices = queue, upload, checked_policy(eviction)
        self._stream: Any = None
        self._queries = None
        if self._budget is not None:
            slots_within(self._budget, MIN_TREELET_BYTES, 1)
        if queue is not None or upload != "auto":
            self.stream()

    def stream(self) -> Any:
        if self._stream is None:
            from treeletcl.scene.selection import tracing_queue
            from treeletcl.world.stream import WorldStream

            queue, upload, policy = self._choices
            self._stream = WorldStream(
                self._layout, self._models, self._budget, tracing_queue(queue), upload, policy
            )
        return self._stream

    def queries(self) -> "Queries":
        if self._queries is None:
            from treeletcl.world.queries import WorldQueries

            self._queries = WorldQueries(self.stream(), self._layout)
        return self._queries

    def frame(self, upload_budget: Size, waits: bool) -> Any:
        return self.stream().frame(
            parse_upload_budget(upload_budget, self._layout().header.treelet_bytes), waits
        )

    def check_budget(self, model: Model) -> None:
        """Raise unless the budget allows one more model."""
        if self._budget is not None:
            summaries, header = self._models.summaries, model.header
            treelet_bytes = int(summaries["treelet_bytes"].max(initial=header.treelet_bytes))
            depth = MAX_DEPTH if model.may_change else int(summaries["depth"].max(initial=header.depth))
            directory = directory_length(len(self._models.by_number) + 1, treelet_bytes)
            slots_within(self._budget, treelet_bytes, depth + directory)
