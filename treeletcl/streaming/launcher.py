"""Running a kernel until every item is done, serving its requests between passes. See kernels/task.h."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.cache.cache import PageCache
from treeletcl.cache.launching import MAX_ITEMS
from treeletcl.errors import PoolError, SceneError
from treeletcl.opencl.device import KeptBuffers
from treeletcl.streaming.budget import Budget
from treeletcl.streaming.interface import SCENE, STREAM, WAITER
from treeletcl.streaming.lines import crossing_table
from treeletcl.streaming.table import LinkTable
from treeletcl.tree.layout import MAX_DEPTH
from treeletcl.tree.store import Store

_MAX_IDLE_PASSES = 4 * MAX_DEPTH
"""A ray takes a pass a level to reach its cursor. Far more passes with no progress mean a fault."""
_IN_PLACE_FROM, _COMPACT_EVERY = 1 << 12, 8
"""A list of at least 4,096 waiters is compacted only every eighth pass. In between, items keep their rows."""


@functools.lru_cache(maxsize=8)
def _crossings(context: cl.Context) -> cl.Buffer:
    """The table of `lines`. Scenes share it, and no budget counts it, as none counts the kernels' code."""
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=crossing_table())


class Launcher:
    """Holds the kernels' first argument, `scene`, and two lists of waiters: one read, one written."""

    argument_count = 7
    """How many parameters ``TCL_PARAMS`` declares."""
    waiter_bytes = WAITER.itemsize

    def __init__(
        self, cache: PageCache, table: LinkTable, store: Callable[[], Store] | None, budget: Budget
    ) -> None:
        self._cache, self._table, self._store, context = cache, table, store, cache.queue.context
        self._lists = KeptBuffers(context)
        self._buffers = (
            _crossings(context),
            cache.pool.buffers[STREAM],
            table.feedback.buffer,
            cache.residents.stamps,
        )
        self.max_items = min(MAX_ITEMS, cache.queue.device.max_mem_alloc_size // self.waiter_bytes)
        self.scene = scene = np.zeros((), SCENE)
        scene["quad_shift"], scene["quad_mask"] = budget.quad_shift, budget.quad_mask
        scene["last_quad"] = (budget.slot_count << budget.quad_shift) - 1
        scene["request_capacity"] = budget.request_capacity

    def start(self, kernel: cl.Kernel, count: int, arguments: Sequence[Any]) -> None:
        """Enqueue one approximate pass without waiting. The frame reads its counts when it ends."""
        if count:
            self._pass(kernel, count, arguments, True, None, self._lists.get(0, count * self.waiter_bytes))

    def prepare(self, kernel: cl.Kernel, count: int, arguments: Sequence[Any]) -> None:
        """Enqueue a kernel that neither requests nor waits, so that there are no counts to read."""
        self._pass(kernel, count, arguments, True, None, None)

    def run(self, kernel: cl.Kernel, count: int, arguments: Sequence[Any], approximate: bool) -> int | None:
        """Run passes until all `count` items are done. If the kernel rejects any, stop and return the lowest.

        An `approximate` run is part of a frame, and loads nothing. Items still wait in it if they run out of
        steps.
        """
        cache = self._cache
        cache.now += not approximate  # All kernels of a frame share its one stamp.
        woken, passes, idle_passes, sides = None, 0, 0, itertools.cycle((0, 1))
        while count:
            in_place = count >= _IN_PLACE_FROM and passes % _COMPACT_EVERY != 0
            waiters = woken if in_place else self._lists.get(next(sides), count * self.waiter_bytes)
            self._pass(kernel, count, arguments, approximate, woken, waiters)
            counts = self._table.take_counts()
            cache.launches.ended()
            if counts.rejected is not None or (
                counts.request_count and not (counts.waiter_count or approximate)
            ):
                self._table.take_requests()  # Discard them: nothing waits for them.
                return counts.rejected
            waiting = count if in_place and counts.waiter_count else counts.waiter_count
            idle_passes = 0 if counts.advanced or waiting < count else idle_passes + 1
            if idle_passes > _MAX_IDLE_PASSES or waiting > count:
                name = self._store().path if self._store else "a scene of the world"
                raise SceneError(
                    f"Rays make no progress in {name}: either its tree is malformed, which "
                    "`treeletcl verify` tells, or a kernel goes on after TCL_WAIT"
                )
            if waiting and not approximate:
                # Only a malformed tree can fill the pool with one path. The check above reports it.
                with contextlib.suppress(PoolError):
                    cache.serve()
            woken, count, passes = waiters, waiting, passes + 1
        return None

    def _pass(
        self,
        kernel: cl.Kernel,
        count: int,
        arguments: Sequence[Any],
        approximate: bool,
        woken: cl.Buffer | None,
        waiters: cl.Buffer | None,
    ) -> None:
        scene, now = self.scene, self._cache.now
        # The link stamp has its top bit set, so that it never matches the 0 of a missing link.
        scene["stamp"], scene["link_stamp"] = now & 0xFFFFFFFF, now & 0x7FFF | 0x8000
        scene["item_count"], scene["approximate"] = count, approximate
        scene["resuming"], scene["in_place"] = woken is not None, woken is waiters
        every = [scene[()], *self._buffers, woken, waiters, *arguments]
        self._cache.launches.start(kernel, count, every, is_pass=waiters is not None)
