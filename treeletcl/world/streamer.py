"""Streaming the treelets of all a world's scenes through one cache."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Array
from treeletcl.cache.cache import PageCache
from treeletcl.cache.eviction import EvictionPolicy
from treeletcl.cache.table import Pages, grown
from treeletcl.opencl.device import KeptBuffers
from treeletcl.streaming.budget import Budget
from treeletcl.streaming.interface import STREAM, describe
from treeletcl.streaming.launcher import Launcher
from treeletcl.streaming.streamer import Streamer
from treeletcl.world.attributes import Kinds
from treeletcl.world.forest import Forest, ForestTable, PageRanges
from treeletcl.world.interface import MODEL, WAITER, headers
from treeletcl.world.layout import Contents, WorldLayout
from treeletcl.world.models import Models
from treeletcl.world.top_tree import TopTree, capacity, table_bytes


class _WorldLauncher(Launcher):
    argument_count = Launcher.argument_count + 3
    waiter_bytes = WAITER.itemsize


class WorldStreamer(Streamer):
    """A streamer whose kernels also take the models, the instances and their tree."""

    table: ForestTable
    _models_buffer: cl.Buffer

    def __init__(
        self,
        layout: Callable[[], WorldLayout],
        models: Models,
        device_memory: int | None,
        queue: cl.CommandQueue,
        upload: str,
        policy: EvictionPolicy | None,
    ) -> None:
        self._layout, self._models, self._top = layout, models, TopTree(queue)
        self._records, self._buffers = np.zeros(1, MODEL), KeptBuffers(queue.context)
        self._ranges = PageRanges()
        self._kinds: Kinds = ()
        self._built: WorldLayout | None = None
        self._followed: Contents | None = None
        super().__init__(lambda: layout().header, device_memory, queue, upload, policy, grows=True)

    def close(self) -> None:
        super().close()
        self._top.close()

    def _all(self, arguments: Sequence[object]) -> Sequence[object]:
        return [self._models_buffer, self._top.instances, self._top.nodes, *arguments]

    def _read(self, pages: Pages, rows: Mapping[str, Array]) -> None:
        self._ranges.read(pages, rows[STREAM])

    def _new_table(self, cache: PageCache, budget: Budget) -> ForestTable:
        return ForestTable(cache, self._ranges, budget)

    def _start(self, budget: Budget) -> None:
        self._ranges.clear()
        self.forest = Forest(self.cache, self.table, self._ranges)
        self.launcher = _WorldLauncher(self.cache, self.table, None, budget)
        self._built = self._followed = None

    def _follow(self, is_sound: bool, loads_file: bool) -> None:
        layout = self._layout()
        if not is_sound or self.forest.is_cluttered:
            self.forest.forget()
            self._built = self._followed = None
        if self._followed is not layout.contents:
            self._follow_models(layout.contents.kinds)
            self._followed = layout.contents
            self.table.device_bytes = self.table.own_bytes + self._reserved_bytes()
        if self._built is not layout:
            self._top.build(layout, self._models_buffer)
            describe(layout.header, self.launcher.scene)
            self.launcher.scene["root"], self._built = self._top.root, layout

    def _follow_models(self, kinds: Kinds) -> None:
        models, changed = self._models.by_number, self._models.changed
        numbers = sorted(changed) if self._followed else range(len(models))
        self.forest.follow(models, numbers)
        self._records = grown(self._records, len(models))[: capacity(len(models))]
        for number in numbers if kinds == self._kinds else range(len(models)):
            if model := models[number]:
                header, link = model.header, self.table.roots["link"][number]
                low, high = np.subtract([header.low, header.high], header.corner)
                own = header.depth, link, kinds.index(header.schema), header.schema.value_bytes
                self._records[number] = header.corner, low, high - 1, *own
        self._models_buffer = self._buffers.get("models", self._records.nbytes)
        cl.enqueue_copy(self.queue, self._models_buffer, self._records)
        self._kinds = kinds
        changed.clear()

    def _load_below(self) -> None:
        self.forest.load_below()

    def _use_spare_time(self) -> bool:
        return self.forest.load_previews(model.number for model in self._models.editable)

    def _depth(self) -> int:
        return self._layout().contents.depth

    def _reserved_bytes(self) -> int:
        return table_bytes(*self._layout().contents.most_counts)

    def _held_count(self) -> int:
        return len(self.forest.directory)

    def _numbering(self) -> object:
        return self._layout().contents

    def _register_count(self) -> int:
        """Among several instances a ray also holds its top-level stack and its nearest hit."""
        return super()._register_count() if self._layout().contents.count == 1 else 128

    def _kernel_key(self) -> object:
        contents = self._layout().contents
        return contents.kinds, contents.count == 1

    def _headers(self) -> Mapping[str, str]:
        contents = self._layout().contents
        return headers(contents.kinds, contents.count == 1)
