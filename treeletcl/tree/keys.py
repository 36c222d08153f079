"""Morton keys for trees of any depth, and sorting them.

Up to ten levels a key is an int64. Beyond that it is *wide*: a complex number with the upper seven levels in
its real part and the lower seven in its imaginary part. NumPy orders complex numbers by just those two.
"""

import numpy as np

from treeletcl.arrays.compiled import as_index, as_int, compiled, copy_row, helper, plain
from treeletcl.arrays.groups import group_sizes, group_starts
from treeletcl.arrays.types import Array, Bytes, Int32s, Int64s, UInt64s
from treeletcl.tree import morton

LOWER_DEPTH = 7


def encode(coords: Array, depth: int) -> Array:
    """Return the key of each (x, y, z) in ``[0, 4**depth)``."""
    axes = plain(coords.T, np.int32)
    if depth <= morton.KEY_DEPTH:
        return _interleaved(axes)
    keys = np.empty(len(coords), np.complex128)
    keys.real = _interleaved(axes >> 2 * LOWER_DEPTH)
    keys.imag = _interleaved(axes & 4**LOWER_DEPTH - 1)
    return keys


def _interleaved(axes: Int32s) -> Int64s:
    keys = np.empty(axes.shape[1], np.int64)
    _interleave(axes, keys)
    return keys


@compiled
def _interleave(axes: Int32s, keys: Int64s) -> None:
    for row in range(len(keys)):
        keys[row] = _spread(axes[0, row]) | _spread(axes[1, row]) << 2 | _spread(axes[2, row]) << 4


@helper
def _spread(number: int) -> int:
    """Move the n-th of a coordinate's ten pairs of bits to bit 6 n."""
    bits = (as_int(number) | as_int(number) << 32) & 0xF00000000FFFF
    bits = (bits | bits << 16) & 0xF0000FF0000FF
    bits = (bits | bits << 8) & 0xF00F00F00F00F
    return (bits | bits << 4) & 0xC30C30C30C30C3


def decode(keys: Int64s) -> Int64s:
    """Return the (x, y, z) of each key, as int64."""
    if keys.dtype.kind == "c":
        coords = decode(keys.imag.astype(np.int64))
        coords |= decode(keys.real.astype(np.int64)) << 2 * LOWER_DEPTH
        return coords
    axes = np.empty((3, len(keys)), np.int64)
    _separate(np.require(keys, np.int64, ["C", "W"]), axes)
    return axes.T


@compiled
def _separate(keys: Int64s, axes: Int64s) -> None:
    for axis in range(3):
        for row in range(len(keys)):
            bits = keys[row] >> 2 * axis & 0xC30C30C30C30C3
            bits = (bits | bits >> 4) & 0xF00F00F00F00F
            bits = (bits | bits >> 8) & 0xF0000FF0000FF
            bits = (bits | bits >> 16) & 0xF00000000FFFF
            axes[axis, row] = (bits | bits >> 32) & 0xFFFFF


def siblings(keys: Int64s) -> tuple[Int64s, UInt64s, Int64s]:
    """Return the parents of sorted, distinct keys: their keys, their masks, and their first children."""
    parents, masks, starts = (np.empty(len(keys) + 1, np.int64) for _ in range(3))
    count = _find_siblings(keys, parents, masks, starts)
    return parents[:count], masks[:count].view(np.uint64).copy(), starts[:count]


@compiled
def _find_siblings(keys: Int64s, parents: Int64s, masks: Int64s, starts: Int64s) -> int:
    count = mask = starts[0] = 0
    for row in range(len(keys)):
        # To avoid a branch, every key overwrites its parent's row, and only a last sibling moves on.
        parent, mask = keys[row] >> 6, mask | 1 << (keys[row] & 63)
        parents[as_index(count)], masks[as_index(count)], starts[as_index(count + 1)] = parent, mask, row + 1
        is_last = as_int(row + 1 == len(keys) or keys[as_index(row + 1)] >> 6 != parent)
        count, mask = count + is_last, mask & is_last - 1
    return count


def narrow(keys: Array) -> tuple[Int64s, Int64s | None]:
    """Return sorted keys as int64, and for wide ones a table of their distinct upper parts, 2**21 at most.

    A wide key's upper part is replaced by its index in that table. So after LOWER_DEPTH levels of `siblings`,
    the parents' keys are those indices, and the table turns them into true keys.
    """
    if keys.dtype.kind != "c":
        return keys, None
    starts = group_starts(keys.real)
    ranks = np.repeat(np.arange(len(starts)), group_sizes(starts, len(keys)))
    return ranks << 6 * LOWER_DEPTH | keys.imag.astype(np.int64), keys.real[starts].astype(np.int64)


def sort(keys: Array, values: Array) -> tuple[Array, Array]:
    """Sort keys, which it may overwrite, with their rows of values. Equal keys keep their order.

    A plain sort is several times as fast as an argsort, so it sorts ``(key - min) << index_bits | row``.
    Where that needs over 63 bits, it is a radix sort, with digits as wide as fit beside the row.
    """
    if keys.dtype.kind != "c" and not values.size:
        keys.sort()
        return keys, values
    index_bits = (len(keys) - 1).bit_length()
    digit_bits = 63 - index_bits
    is_sorted, low, high = (
        _scan(keys) if keys.dtype.kind != "c" else ((keys[1:] >= keys[:-1]).all(), 0, 2**64)
    )
    if is_sorted:
        return keys, values
    if high - low >> digit_bits == 0:
        _append_rows(keys, low, index_bits)
        keys.sort()
        moved = np.empty(values.shape, values.dtype)
        _remove_rows(keys, low, index_bits, *(plain(a).reshape(-1).view(np.uint8) for a in (values, moved)))
        return keys, moved
    order = None
    for part in (keys.imag, keys.real) if keys.dtype.kind == "c" else (keys,):
        word = part.astype(np.int64, copy=False)
        for shift in range(0, int(word.max() - (low := word.min())).bit_length(), digit_bits):
            digits = word.copy() if order is None else word.take(order)
            digits -= low
            digits >>= shift
            digits &= (1 << digit_bits) - 1
            step = _argsort(digits, index_bits)
            order = step if order is None else order.take(step, out=digits, mode="clip")
    assert order is not None, "keys that are all equal are sorted"
    return keys.take(order), values.take(order, axis=0)


@compiled
def _scan(keys: Int64s) -> tuple[bool, int, int]:
    """Return whether keys are sorted, their minimum and their maximum."""
    low = high = keys[0] if len(keys) else 0
    descents = 0
    for row in range(len(keys) - 1):
        key = keys[as_index(row + 1)]
        low, high, descents = min(low, key), max(high, key), descents + (key < keys[row])
    return descents == 0, low, high


@compiled
def _append_rows(keys: Int64s, low: int, index_bits: int) -> None:
    for row in range(len(keys)):
        keys[row] = keys[row] - low << index_bits | row


@compiled
def _remove_rows(keys: Int64s, low: int, index_bits: int, values: Bytes, moved: Bytes) -> None:
    """Undo `_append_rows`, and copy to `moved` the row of `values` that each key came from."""
    width = len(values) // len(keys)
    for row in range(len(keys)):
        copy_row(values, keys[row] & (1 << index_bits) - 1, moved, row, width)
        keys[row] = (keys[row] >> index_bits) + low


def last_of_each(keys: Array, values: Bytes) -> tuple[Array, Bytes]:
    """Sort as `sort` does, and keep only the last of equal keys."""
    keys, values = sort(keys, values)
    is_last = np.append(keys[1:] != keys[:-1], True)
    return (keys, values) if is_last.all() else (keys.compress(is_last), values.compress(is_last, axis=0))


def _argsort(digits: Int64s, index_bits: int) -> Int64s:
    _append_rows(digits, 0, index_bits)
    digits.sort()
    return digits & (1 << index_bits) - 1
