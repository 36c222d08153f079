"""A world's queries: a scene's, with each hit's instance, and normals in world coordinates."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyopencl as cl

from treeletcl.data.filters import Filter, checked_filter
from treeletcl.scene.queries import Queries
from treeletcl.scene.running import Runner
from treeletcl.streaming.streamer import Streamer
from treeletcl.tree.header import Header
from treeletcl.world.attributes import Kinds
from treeletcl.world.layout import WorldLayout
from treeletcl.world.selecting import filter_words

_INSTANCE = ("instance", np.int32, ())


@functools.lru_cache(maxsize=16)
def _filter_buffer(where: Filter, header: Header, kinds: Kinds, context: cl.Context) -> cl.Buffer:
    words = filter_words(where, header, kinds)
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=words)


class _WorldRunner(Runner):
    defers_values_from = np.inf
    """Fetching values afterwards goes by `lookup`, which a world lacks."""

    def __init__(self, streamer: Streamer, layout: Callable[[], WorldLayout]) -> None:
        super().__init__(streamer, streamer.header)
        self._layout = layout

    def filter_buffer(self, where: Filter | None) -> cl.Buffer | None:
        if checked_filter(where) is None:
            return None
        return _filter_buffer(
            where, self._header(), self._layout().contents.kinds, self._streamer.queue.context
        )


class WorldQueries(Queries):
    """The built-in kernels of a world."""

    cast_query = replace(
        Queries.cast_query,
        fields=(*Queries.cast_query.fields[:-1], ("normal", np.float32, (3,)), _INSTANCE),
    )
    list_query = replace(Queries.list_query, fields=(*Queries.list_query.fields, _INSTANCE))

    def __init__(self, streamer: Streamer, layout: Callable[[], WorldLayout]) -> None:
        super().__init__(streamer, streamer.header)
        self.runner = _WorldRunner(streamer, layout)
