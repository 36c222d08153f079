"""Reading many scattered rows of a file in one call that releases the GIL.

A ``pread`` from Python for each row makes threads queue for the GIL, and a memory map turns a truncated file
into a crash. Linux's ``io_submit`` has neither fault: it runs a whole list of reads in one system call.
"""

import ctypes
import functools
import os
import platform
import sys
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from treeletcl.system import read_at

_LEAST_BATCH = 12
"""Fewer reads than this are quicker one by one."""
_MOST_BATCH = 512
_NO_WAIT = 8
"""``RWF_NOWAIT``: if the data is not in the page cache, start fetching it from the disk and return."""
_SETUP, _SUBMIT, _GET_EVENTS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}.get(
    platform.machine() if sys.platform == "linux" else "", (None, None, None)
)
_READ = np.dtype(
    {
        "names": ["index", "flags", "descriptor", "address", "size", "offset"],
        "formats": ["u8", "u4", "u4", "u8", "i8", "i8"],
        "offsets": [0, 12, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
"""``struct iocb``. The fields left out are zero, which asks for a plain read."""
_RESULT = np.dtype([("index", "i8"), ("read", "u8"), ("size", "i8"), ("unused", "i8")])
"""``struct io_event``."""


class FileEnded(Exception):
    """The file ends before the end of `row`."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row


def read_rows(file: BinaryIO, offsets: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
    """Fill each row of the C-contiguous `out` from its offset in a file. Any thread may call this.

    Rows that follow each other in the file are one read. Raises `FileEnded` or `OSError`.
    """
    row_bytes, runs = out.shape[1], [(0, 1)] * len(offsets[:1])
    if len(offsets) > 1:
        breaks = (offsets[1:] - offsets[:-1] != row_bytes).nonzero()[0]
        edges = np.concatenate([[0], breaks + 1, [len(offsets)]])
        starts, stops = edges[:-1], edges[1:]
        if len(starts) >= _LEAST_BATCH:
            addresses, sizes = out.ctypes.data + starts * row_bytes, (stops - starts) * row_bytes
            left = _read_batch(file.fileno(), offsets[starts], addresses, sizes)
            starts, stops = starts[left], stops[left]
        runs = list(zip(starts.tolist(), stops.tolist(), strict=True))
    for start, stop in runs:
        row_count = read_at(file, offsets.item(start), out[start:stop]) // row_bytes
        if start + row_count < stop:
            raise FileEnded(start + row_count)


def _read_batch(
    descriptor: int, offsets: NDArray[np.int64], addresses: NDArray[np.int64], sizes: NDArray[np.int64]
) -> NDArray[np.intp]:
    """Run some reads, and return the indices of those that failed or came short."""
    left, idle = np.arange(len(sizes)), _idle_contexts(os.getpid())
    try:
        context = idle.pop()
    except IndexError:
        context = ctypes.c_ulong()
        if _SETUP is None or _syscall()(_SETUP, ctypes.c_long(_MOST_BATCH), ctypes.byref(context)):
            return left
    reads = np.zeros(len(sizes), _READ)
    reads["index"], reads["descriptor"] = left, descriptor
    reads["address"], reads["size"], reads["offset"] = addresses, sizes, offsets
    # The first round reads what is cached, and has the disk fetch all the rest at once. The second waits.
    for flags in (_NO_WAIT, 0):
        reads["flags"] = flags
        is_done = np.zeros(len(sizes), bool)
        for first in range(0, len(left), _MOST_BATCH):
            results = _submit(context, reads.ctypes.data + _READ.itemsize * left[first : first + _MOST_BATCH])
            is_done[results["index"]] = results["size"] == sizes[results["index"]]
        if not len(left := left[~is_done[left]]):
            break
    idle.append(context)
    return left


def _submit(context: ctypes.c_ulong, pointers: NDArray[np.int64]) -> NDArray[Any]:
    """Run the reads at some addresses. Return a result for each that the system accepted."""
    call, long = _syscall(), ctypes.c_long
    count = max(call(_SUBMIT, context, long(len(pointers)), long(pointers.ctypes.data)), 0)
    results, taken = np.empty(count, _RESULT), 0
    while taken < count:  # A signal can end the wait early.
        rest, address = long(count - taken), long(results.ctypes.data + taken * _RESULT.itemsize)
        taken += max(call(_GET_EVENTS, context, rest, rest, address, None), 0)
    return results


@functools.cache
def _syscall() -> Any:
    return ctypes.CDLL(None).syscall


@functools.cache
def _idle_contexts(process: int) -> list[ctypes.c_ulong]:
    """A thread borrows a context for one batch. A forked child inherits none."""
    return []
