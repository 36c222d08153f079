"""Host arrays that a device can use in place."""

import contextlib
import math
import mmap
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from treeletcl.arrays.types import Array, Bytes
from treeletcl.system import PRIVATE_MEMORY

ALIGNMENT = 4096
PADDING = 64


class _AlignedMemory(mmap.mmap):
    """Memory from `aligned_zeros`, whose padding is safe to share with a device."""


def aligned_zeros(shape: int | Sequence[int], dtype: DTypeLike = np.uint8) -> Array:
    """Return zeros that start at a multiple of 4096 bytes and are padded to a multiple of 64.

    Drivers share such memory with the device, and silently copy any other.

    >>> aligned_zeros((3, 5), np.float32).ctypes.data % 4096
    0
    """
    sides = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    item = np.dtype(dtype)
    if min(sides, default=0) < 0:
        raise ValueError(f"shape is {sides}; no side can be negative")
    if item.hasobject:
        raise TypeError("a device cannot hold Python objects; give a dtype of numbers")
    block = _AlignedMemory(-1, _padded(math.prod(sides) * item.itemsize), access=PRIVATE_MEMORY)
    # Huge pages, where the system has them, make first use and scattered access several times cheaper.
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(sides, item, block)


def shareable_bytes(array: Array, label: str) -> Bytes:
    """Return the bytes of `array` with their padding, or say why a device cannot share them."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    padded = isinstance(owner, _AlignedMemory) and len(owner) == _padded(array.nbytes)
    misalignment = array.ctypes.data % ALIGNMENT
    faults = {
        "is not C-contiguous": not array.flags.c_contiguous,
        "is read-only": not array.flags.writeable,
        f"starts {misalignment} bytes past a multiple of {ALIGNMENT}": misalignment,
        f"has {array.nbytes} bytes, which is no multiple of {PADDING}": array.nbytes % PADDING and not padded,
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise ValueError(f"{label} {' and '.join(found)}; make it with treeletcl.aligned_zeros")
    return np.frombuffer(owner, np.uint8) if padded else array.reshape(-1).view(np.uint8)


def _padded(byte_count: int) -> int:
    return max(1, -(-byte_count // PADDING)) * PADDING
