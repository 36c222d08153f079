"""Kernels of the user's own, on a cache's pages."""

import operator
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from treeletcl.cache.flat import FlatTable, definitions
from treeletcl.cache.launching import MAX_ITEMS
from treeletcl.opencl.arguments import KernelArguments
from treeletcl.opencl.device import build_program

if TYPE_CHECKING:
    from treeletcl.cache.cache import PageCache


def kernel_named(program: cl.Program, name: str) -> cl.Kernel:
    """Return a kernel of a user's program, or say which ones it has."""
    if name not in (names := program.kernel_names.split(";")):
        raise ValueError(f"the source has no kernel {name!r}; it has {', '.join(names) or 'none'}")
    return cl.Kernel(program, name)


class CacheKernel:
    """A kernel whose first parameters are ``TCL_CACHE_PARAMS``. Call it with the item count and the rest."""

    def __init__(self, cache: "PageCache", source: str, name: str) -> None:
        self._cache, self.name = cache, name
        program = build_program(cache.queue.context, source, definitions(cache.pool.slot_bytes))
        self._kernel = kernel_named(program, name)
        self._arguments = KernelArguments(self._kernel, len(self._first_arguments(0)), source)

    def __call__(self, count: int, *arguments: object) -> None:
        """Enqueue work-items 0 to `count` - 1 on the cache's queue, and return without waiting.

        Arguments are PyOpenCL buffers, images or arrays, numbers, or NumPy structs.
        """
        if not 0 <= operator.index(count) <= MAX_ITEMS:
            raise ValueError(f"count is {count}; a kernel runs 0 to {MAX_ITEMS} items a call")
        values, cache = self._arguments(arguments), self._cache
        with cache.using():
            cache.now += 1
            cache.launches.start(self._kernel, count, [*self._first_arguments(count), *values])

    def _first_arguments(self, count: int) -> list[object]:
        cache = self._cache
        assert isinstance(cache.table, FlatTable)
        numbers = np.uint32(cache.now & 0xFFFFFFFF), np.uint32(count)
        return [*cache.table.arguments(), cache.residents.stamps, *numbers, *cache.pool.buffers.values()]
