"""The page table of a user's own pages: one word a page, which ``kernels/pagecache.h`` reads."""

import bisect
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Bools, Int64s
from treeletcl.cache.launching import Mailbox
from treeletcl.cache.residents import Residents
from treeletcl.cache.table import NO_SLOTS, STAMP_BYTES, Pages, Slots, Wanted
from treeletcl.display.sizes import format_size
from treeletcl.errors import PoolError
from treeletcl.opencl.device import build_program, kernel_source

RESIDENT = 1 << 31
"""Set in a resident page's word, above its slot. A missing page's word counts its votes."""
_WANTED = np.dtype([("page", np.int64)])
_PAIR_BYTES = 8
_GROUP_SIZE = 64
_ZERO = np.zeros(1, np.uint32)


def _buffer_sizes(page_count: int, slot_count: int) -> tuple[int, int, int]:
    """Return the bytes of the table, of the request list (pagecache.h), and of the list of changes."""
    request_capacity = min(page_count, max(4 * slot_count, 1024), 1 << 17)
    return 4 * page_count, _PAIR_BYTES * (1 + request_capacity), _PAIR_BYTES * min(2 * slot_count, 1 << 15)


def slots_within(device_memory: int, page_count: int, page_bytes: int) -> int:
    """Return how many slots a budget holds beside their tables, or raise with the smallest budget."""

    def total(count: int) -> int:
        return count * (page_bytes + STAMP_BYTES) + sum(_buffer_sizes(page_count, count))

    if device_memory < (least := total(1)):
        raise PoolError(
            f"device_memory of {device_memory} bytes is too small for one slot and a table of {page_count:,} "
            f"pages; the least that works is {least} bytes ({format_size(least)})"
        )
    return bisect.bisect(range(1, min(page_count, RESIDENT - 1) + 1), device_memory, key=total)


def definitions(slot_bytes: Mapping[str, int]) -> dict[str, str]:
    """Return ``streams.h``, the part of ``pagecache.h`` that depends on a cache's streams."""
    lines = [
        f"#define TCL_RESIDENT {RESIDENT}u",
        f"#define TCL_EACH_STREAM(F) {' '.join(f'F({index})' for index in range(len(slot_bytes)))}",
    ]
    for index, (name, size) in enumerate(slot_bytes.items()):
        row = f"(global void *)((cache)->stream_{index} + (ulong)(slot) * {size})"
        lines.append(f"#define tcl_row_{index}(cache, slot) ({row})")
        if name.isascii() and name.isidentifier():
            lines.append(f"#define tcl_row_{name} tcl_row_{index}")
    return {"streams.h": "\n".join(lines)}


class FlatTable:
    """A `PageTable` in which any page can be found by its number."""

    def __init__(self, queue: cl.CommandQueue, residents: Residents, page_count: int) -> None:
        self._queue, self._residents, self._page_count = queue, residents, page_count
        word_bytes, request_bytes, change_bytes = sizes = _buffer_sizes(page_count, residents.slot_count)
        self.device_bytes = sum(sizes)
        self._words, self._requests = (
            cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size) for size in (word_bytes, request_bytes)
        )
        self._changes, self._capacity = Mailbox(queue, change_bytes), request_bytes // _PAIR_BYTES - 1
        program = build_program(queue.context, kernel_source("pages.cl"), definitions({}))
        self._collect, self._set = (cl.Kernel(program, name) for name in ("collect_votes", "set_words"))
        for kernel in (self._collect, self._set):
            kernel.set_scalar_arg_dtypes([None, None, np.uint32])
        self._mapped_pages = np.zeros(residents.slot_count, np.uint32)
        """By slot: the page that the device's table maps to it."""
        self.clear()

    def arguments(self) -> list[Any]:
        """Return the table's part of ``TCL_CACHE_PARAMS``."""
        return [self._words, self._requests, np.uint32(self._page_count), np.uint32(self._capacity)]

    def wanted(self, pages: Pages) -> Wanted:
        return np.ascontiguousarray(pages).view(_WANTED)

    def take_requests(self) -> Wanted:
        counters = np.empty(2, np.uint32)
        cl.enqueue_copy(self._queue, counters, self._requests)
        count, stray_page = min(int(counters[0]), self._capacity), int(counters[1])
        pairs = np.empty((count, 2), np.uint32)
        if count:
            self._launch(self._collect, self._requests, count)
            cl.enqueue_copy(self._queue, pairs, self._requests, src_offset=_PAIR_BYTES)
        if count or stray_page:
            cl.enqueue_fill_buffer(self._queue, self._requests, _ZERO, 0, _PAIR_BYTES)
        if stray_page:
            raise ValueError(
                f"a kernel asked for page {stray_page}; the cache has pages 0 to {self._page_count - 1}"
            )
        # One sort of packed keys orders by most votes, and then by page.
        keys = (-pairs[:, 1].astype(np.int64) << 32 | pairs[:, 0])[pairs[:, 1] > 0]
        keys.sort()
        return self.wanted(keys & 0xFFFFFFFF)

    def is_current(self, wanted: Wanted) -> Bools:
        return np.ones(len(wanted), bool)

    def needs(self, wanted: Wanted) -> Slots:
        return NO_SLOTS

    def change(self, removed: Slots, wanted: Wanted, slots: Slots) -> None:
        pairs = np.zeros((len(removed) + len(slots), 2), np.uint32)
        pairs[: len(removed), 0] = self._mapped_pages[removed]
        pairs[len(removed) :, 0] = self._mapped_pages[slots] = wanted["page"]
        pairs[len(removed) :, 1] = slots | RESIDENT
        for count in self._changes.send(pairs):
            self._launch(self._set, self._changes.buffer, count)

    def levels(self, slots: Slots) -> Int64s:
        return np.zeros(len(slots), np.int64)

    def boxes(self, slots: Slots) -> None:
        return None

    def clear(self) -> None:
        for buffer in (self._words, self._requests):
            cl.enqueue_fill_buffer(self._queue, buffer, _ZERO, 0, buffer.size)

    def _launch(self, kernel: cl.Kernel, pairs: cl.Buffer, count: int) -> None:
        kernel(self._queue, (count + -count % _GROUP_SIZE,), None, self._words, pairs, count)
