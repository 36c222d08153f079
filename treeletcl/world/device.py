"""A world's device side."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from treeletcl.cache.eviction import EvictionPolicy
from treeletcl.display.sizes import Size
from treeletcl.scene.device import DeviceSide, checked_budget
from treeletcl.streaming.budget import slots_within
from treeletcl.tree.layout import MAX_DEPTH, MIN_TREELET_BYTES
from treeletcl.world.forest import directory_length
from treeletcl.world.layout import WorldLayout
from treeletcl.world.models import Model, Models

if TYPE_CHECKING:
    import pyopencl as cl

    from treeletcl.scene.queries import Queries
    from treeletcl.streaming.streamer import Streamer


class WorldDevice(DeviceSide):
    """The device side of a world. `layout` returns the state to show."""

    def __init__(
        self,
        layout: Callable[[], WorldLayout],
        models: Models,
        device_memory: Size | None,
        queue: "cl.CommandQueue | None",
        upload: str,
        eviction: EvictionPolicy | None,
    ) -> None:
        self._layout, self._models = layout, models
        super().__init__(checked_budget(device_memory, MIN_TREELET_BYTES, 1), queue, upload, eviction)

    def check_budget(self, model: Model, instance_count: int) -> None:
        """Raise unless the budget holds this model, which may be new, and so many instances in all."""
        if self.budget is not None:
            from treeletcl.world.top_tree import table_bytes

            summaries, header = self._models.summaries, model.header
            treelet_bytes = int(summaries["treelet_bytes"].max(initial=header.treelet_bytes))
            may_deepen = model.may_change or self._models.editable
            depth = MAX_DEPTH if may_deepen else int(summaries["depth"].max(initial=header.depth))
            model_count = self._models.count_with(model)
            depth += directory_length(model_count, treelet_bytes)
            slots_within(self.budget, treelet_bytes, depth, table_bytes(instance_count, model_count))

    def _new_streamer(self, queue: "cl.CommandQueue") -> "Streamer":
        from treeletcl.world.streamer import WorldStreamer

        return WorldStreamer(self._layout, self._models, self.budget, queue, self._upload, self._policy)

    def _new_queries(self, streamer: "Streamer") -> "Queries":
        from treeletcl.world.queries import WorldQueries

        return WorldQueries(streamer, self._layout)
