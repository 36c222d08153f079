"""Running a kernel until every item is done, serving its requests between passes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.device import KeptBuffers, is_cpu
from treeletcl.errors import SceneError
from treeletcl.streaming.cache import TreeletCache
from treeletcl.streaming.interface import WAITER
from treeletcl.streaming.lines import crossing_table
from treeletcl.tree.layout import MAX_DEPTH

GROUP_SIZE = 128
"""Two 8 x 8 tiles of pixels."""
SCENE_ARGUMENT_COUNT = 7
"""How many parameters ``TCL_PARAMS`` declares."""
_MAX_IDLE_PASSES = 4 * MAX_DEPTH
_IN_PLACE_FROM = 1 << 12
_COMPACT_EVERY = 8
"""A long list of waiting items drops those that are done only every so many passes."""


@functools.lru_cache(maxsize=8)
def _crossings(context: cl.Context) -> cl.Buffer:
    """A constant of the kernels, like their code: scenes share it, and no budget counts it."""
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=crossing_table())


class Launcher:
    """Holds the two lists of waiting items, which passes fill in turn."""

    def __init__(self, cache: TreeletCache) -> None:
        self._cache = cache
        self._types: dict[cl.Kernel, list[type]] = {}
        self._groups: dict[cl.Kernel, tuple[int]] = {}
        self._lists = KeptBuffers(cache.queue.context)
        self._crossings, device = _crossings(cache.queue.context), cache.queue.device
        # Short launches keep a display driver's watchdog quiet, and Ctrl-C prompt.
        self._launch_items = 1 << 20 if is_cpu(device) else max(1 << 20, device.max_compute_units << 16)
        self._is_profiled = bool(cache.queue.properties & cl.command_queue_properties.PROFILING_ENABLE)
        self.max_items = min(2**32 - 1 - GROUP_SIZE, device.max_mem_alloc_size // WAITER.itemsize)

    def run(self, kernel: cl.Kernel, count: int, arguments: Sequence[Any], approximate: bool) -> int | None:
        """Run `count` items to their end. Stops early to return the lowest item that the kernel rejects."""
        cache, feedback, scene = self._cache, self._cache.feedback, self._cache.scene
        if not approximate:
            cache.tick()
        scene["approximate"] = approximate
        self._declare(kernel, arguments)
        buffers = self._crossings, feedback.cells, feedback.counters, feedback.requests
        woken, passes, idle_passes, turns = None, 0, 0, itertools.cycle((0, 1))
        while count:
            in_place = count >= _IN_PLACE_FROM and passes % _COMPACT_EVERY != 0
            waiters = woken if in_place else self._lists.get(next(turns), count * WAITER.itemsize)
            scene["item_count"], scene["resuming"], scene["in_place"] = count, passes > 0, in_place
            kernel.set_args(scene[()], *buffers, woken, waiters, *arguments)
            launches = [self._launch(kernel, first, count) for first in range(0, count, self._launch_items)]
            waiting, advanced, rejected = feedback.take_counts()
            if self._is_profiled:
                cache.totals["kernel_seconds"] += sum(e.profile.end - e.profile.start for e in launches) / 1e9
            cache.totals["passes"] += 1
            if rejected is not None:
                feedback.take_requests()
                return rejected
            waiting = count if in_place and waiting else waiting
            idle_passes = 0 if advanced or waiting < count else idle_passes + 1
            if idle_passes > _MAX_IDLE_PASSES or waiting > count:
                raise SceneError(
                    f"Rays make no progress in {cache.store().path}: either its tree is malformed, which "
                    "`treeletcl verify` tells, or a kernel goes on after TCL_WAIT"
                )
            if waiting and not approximate:
                cache.serve()
            woken, count, passes = waiters, waiting, passes + 1
        return None

    def close(self) -> None:
        """Free the lists."""
        self._lists.clear()

    def _declare(self, kernel: cl.Kernel, arguments: Sequence[Any]) -> None:
        """PyOpenCL sets a scalar ten times faster once it knows the type."""
        types = list(map(type, arguments))
        if self._types.get(kernel) != types:
            # Structs go as plain bytes: PyOpenCL's cache confuses two struct types of one size.
            every = [self._cache.scene[()], *[None] * (SCENE_ARGUMENT_COUNT - 1), *arguments]
            dtypes = [np.dtype(each.dtype.str) if isinstance(each, np.generic) else None for each in every]
            kernel.set_scalar_arg_dtypes(dtypes)
            most = kernel.get_work_group_info(
                cl.kernel_work_group_info.WORK_GROUP_SIZE, self._cache.queue.device
            )
            self._types[kernel], self._groups[kernel] = types, (min(GROUP_SIZE, 1 << most.bit_length() - 1),)

    def _launch(self, kernel: cl.Kernel, first: int, count: int) -> cl.Event:
        size = min(count - first, self._launch_items)
        size += -size % GROUP_SIZE
        return cl.enqueue_nd_range_kernel(self._cache.queue, kernel, (size,), self._groups[kernel], (first,))
