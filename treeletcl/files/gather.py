"""Reading many scattered rows of a file while other threads have the GIL.

A ``pread`` from Python for each row makes threads queue for the GIL, and a memory map turns a truncated file
into a crash. Linux's ``io_submit`` has neither fault: it runs a whole list of reads in one system call.
"""

import ctypes
import functools
import itertools
import os
import platform
import sys
from typing import BinaryIO

import numpy as np

from treeletcl.arrays.types import Bytes, Int64s
from treeletcl.system import read_at

_BATCH_ROWS = 500
"""Above 500 elements NumPy releases the GIL, and retaking it costs more than the arithmetic."""
_MOST_RUNS = 3
"""Rows that form no more runs than this take a ``pread`` for each run."""
_NO_WAIT = 8
"""``RWF_NOWAIT``: if the data is not in the page cache, start fetching it from the disk and return."""
_CALLS = (
    {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}.get(platform.machine())
    if sys.platform == "linux"
    else None
)
"""The numbers of ``io_setup``, ``io_submit`` and ``io_getevents``."""


class FileEnded(Exception):
    """The file ends before the end of `row`."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row


def read_rows(file: BinaryIO, start: int, stride: int, rows: Int64s, out: Bytes) -> None:
    """Fill each row of the C-contiguous `out` from byte ``start + row * stride`` of a file, on any thread.

    Raises `FileEnded` or `OSError`.
    """
    row_bytes, batch_count = out.shape[1], -(-len(rows) // _BATCH_ROWS)
    for batch in range(batch_count):
        first, end = len(rows) * batch // batch_count, len(rows) * (batch + 1) // batch_count
        offsets, part = rows[first:end] * np.int64(stride) + start, out[first:end]
        breaks = (offsets[1:] - offsets[:-1] != row_bytes).nonzero()[0]
        if len(breaks) >= _MOST_RUNS and _read_batch(file.fileno(), offsets, part):
            continue
        edges = [0, *(breaks + 1).tolist(), len(part)]
        for run, stop in itertools.pairwise(edges):
            whole = run + read_at(file, offsets.item(run), part[run:stop]) // row_bytes
            if whole < stop:
                raise FileEnded(int(rows[first + whole]))


def _read_batch(descriptor: int, offsets: Int64s, out: Bytes) -> bool:
    """Try to read all rows. If that fails for any reason, plain reads will succeed or find the cause."""
    idle = _idle_contexts(os.getpid())
    try:
        context = idle.pop()
    except IndexError:
        context = _Context()
    is_read = context.read(descriptor, offsets, out)
    idle.append(context)
    return is_read


@functools.cache
def _idle_contexts(process: int) -> list["_Context"]:
    """A thread borrows a context for one batch. A forked child inherits none."""
    return []


class _Context:
    """A Linux AIO context, and the arrays of ``struct iocb`` and ``struct io_event`` for it."""

    def __init__(self) -> None:
        self._id = ctypes.c_ulong()
        if _CALLS is None:
            return
        # Buffered reads are complete when io_submit returns, so io_getevents need not release the GIL.
        self._call, self._quick_call = ctypes.CDLL(None).syscall, ctypes.PyDLL(None).syscall
        self._call(_CALLS[0], ctypes.c_long(_BATCH_ROWS), ctypes.byref(self._id))
        self._indices = np.arange(_BATCH_ROWS)
        reads, results = np.zeros((_BATCH_ROWS, 8), np.int64), np.zeros((_BATCH_ROWS, 4), np.int64)
        # A read, as int64: | index | key, flags | opcode (0: read), fd | address | size | offset | 0 | 0 |
        # A result:         | index | the read's address | bytes read | 0 |
        reads[:, 0], self._addresses, self._sizes, self._offsets = self._indices, *reads.T[3:6]
        self._flags, self._descriptors = reads.view(np.int32).T[3:6:2]
        self._result_indices, self._result_sizes = results.T[0:3:2]
        self._pointers = reads.ctypes.data + self._indices * reads.strides[0]
        self._pointers_at, self._results_at = (
            ctypes.c_void_p(a.ctypes.data) for a in (self._pointers, results)
        )

    def read(self, descriptor: int, offsets: Int64s, out: Bytes) -> bool:
        if not self._id:
            return False
        count, size = out.shape
        self._addresses[:count] = self._indices[:count] * size + out.ctypes.data
        self._offsets[:count], self._sizes[:count], self._descriptors[:count] = offsets, size, descriptor
        # The first round reads what is cached, and has the disk fetch all the rest at once. The second waits.
        self._flags[:count] = _NO_WAIT
        left = self._run(self._pointers_at, self._indices[:count], size)
        if len(left):
            self._flags[:count], pointers = 0, self._pointers[left]
            left = self._run(ctypes.c_void_p(pointers.ctypes.data), left, size)
        return not len(left)

    def _run(self, pointers: ctypes.c_void_p, indices: Int64s, size: int) -> Int64s:
        """Run the reads with some indices, and return those that failed or came short."""
        assert _CALLS
        count = self._call(_CALLS[1], self._id, ctypes.c_long(len(indices)), pointers)
        left, is_whole = max(count, 0), count == len(indices)
        while left:  # A signal can end the wait early.
            rest = ctypes.c_long(left)
            taken = self._quick_call(_CALLS[2], self._id, rest, rest, self._results_at, None)
            left, is_whole = left - max(taken, 0), is_whole and taken == left
        if not is_whole:
            return indices
        failed: Int64s = self._result_indices[:count][self._result_sizes[:count] != size]
        return failed
