"""Morton keys for trees of any depth, and sorting them.

Up to ten levels a key is an int64. Beyond, it is a complex number with the upper seven levels in its real
part and the lower seven in the other: NumPy compares and searches those in just that order.
"""

import numpy as np

from treeletcl.arrays.compiled import as_index, as_int, compiled, copy_row, helper, plain
from treeletcl.arrays.groups import group_sizes, group_starts
from treeletcl.arrays.types import Array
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


def _interleaved(axes: Array) -> Array:
    keys = np.empty(axes.shape[1], np.int64)
    _interleave(axes, keys)
    return keys


@compiled
def _interleave(axes: Array, keys: Array) -> None:
    for row in range(len(keys)):
        keys[row] = _spread(axes[0, row]) | _spread(axes[1, row]) << 2 | _spread(axes[2, row]) << 4


@helper
def _spread(number: int) -> int:
    """Move the n-th pair of bits, of ten, to bit 6 n."""
    bits = (as_int(number) | as_int(number) << 32) & 0xF00000000FFFF
    bits = (bits | bits << 16) & 0xF0000FF0000FF
    bits = (bits | bits << 8) & 0xF00F00F00F00F
    return (bits | bits << 4) & 0xC30C30C30C30C3


def decode(keys: Array) -> Array:
    """Return the (x, y, z) of each key, as int64."""
    if keys.dtype.kind == "c":
        coords = decode(keys.imag.astype(np.int64))
        coords |= decode(keys.real.astype(np.int64)) << 2 * LOWER_DEPTH
        return coords
    axes = np.empty((3, len(keys)), np.int64)
    _separate(np.require(keys, np.int64, ["C", "W"]), axes)
    return axes.T


@compiled
def _separate(keys: Array, axes: Array) -> None:
    for axis in range(3):
        for row in range(len(keys)):
            bits = keys[row] >> 2 * axis & 0xC30C30C30C30C3
            bits = (bits | bits >> 4) & 0xF00F00F00F00F
            bits = (bits | bits >> 8) & 0xF0000FF0000FF
            bits = (bits | bits >> 16) & 0xF00000000FFFF
            axes[axis, row] = (bits | bits >> 32) & 0xFFFFF


def siblings(keys: Array) -> tuple[Array, Array, Array]:
    """Return the parents of sorted, distinct keys: their keys, their masks, and their first children."""
    parents, masks, starts = (np.empty(len(keys) + 1, np.int64) for _ in range(3))
    count = _find_siblings(keys, parents, masks, starts)
    return parents[:count], masks[:count].view(np.uint64).copy(), starts[:count]


@compiled
def _find_siblings(keys: Array, parents: Array, masks: Array, starts: Array) -> int:
    count = mask = starts[0] = 0
    for row in range(len(keys)):
        # Every key stores its group as it is so far, so that nothing branches.
        parent, mask = keys[row] >> 6, mask | 1 << (keys[row] & 63)
        parents[as_index(count)], masks[as_index(count)], starts[as_index(count + 1)] = parent, mask, row + 1
        is_last = as_int(row + 1 == len(keys) or keys[as_index(row + 1)] >> 6 != parent)
        count, mask = count + is_last, mask & is_last - 1
    return count


def narrow(keys: Array) -> tuple[Array, Array | None]:
    """Return sorted keys as int64. The upper parts of wide ones, 2**21 at most, become ranks in a table."""
    if keys.dtype.kind != "c":
        return keys, None
    starts = group_starts(keys.real)
    ranks = np.repeat(np.arange(len(starts)), group_sizes(starts, len(keys)))
    return ranks << 6 * LOWER_DEPTH | keys.imag.astype(np.int64), keys.real[starts].astype(np.int64)


def sort(keys: Array, values: Array) -> tuple[Array, Array]:
    """Sort keys, which it may overwrite, with their rows of values. Equal keys keep their order.

    Each key carries its index in its spare bits, since a plain sort is several times as fast as an argsort.
    """
    if keys.dtype.kind != "c" and not values.size:
        keys.sort()
        return keys, values
    index_bits = (len(keys) - 1).bit_length()
    digit_bits = 63 - index_bits
    is_sorted, least, most = (
        _survey(keys) if keys.dtype.kind != "c" else ((keys[1:] >= keys[:-1]).all(), 0, 2**64)
    )
    if is_sorted:
        return keys, values
    if most - least >> digit_bits == 0:
        _tag(keys, least, index_bits)
        keys.sort()
        moved = np.empty(values.shape, values.dtype)
        _untag(keys, least, index_bits, *(plain(a).reshape(-1).view(np.uint8) for a in (values, moved)))
        return keys, moved
    ranks = None
    for part in (keys.imag, keys.real) if keys.dtype.kind == "c" else (keys,):
        word = part.astype(np.int64, copy=False)
        for shift in range(0, int(word.max() - (least := word.min())).bit_length(), digit_bits):
            digits = word.copy() if ranks is None else word.take(ranks)
            digits -= least
            digits >>= shift
            digits &= (1 << digit_bits) - 1
            order = _sort_digits(digits, index_bits)
            ranks = order if ranks is None else ranks.take(order, out=digits, mode="clip")
    assert ranks is not None, "keys that are all equal are sorted"
    return keys.take(ranks), values.take(ranks, axis=0)


@compiled
def _survey(keys: Array) -> tuple[bool, int, int]:
    """Return whether keys are sorted, the least and the greatest."""
    least = most = keys[0] if len(keys) else 0
    descents = 0
    for row in range(len(keys) - 1):
        key = keys[as_index(row + 1)]
        least, most, descents = min(least, key), max(most, key), descents + (key < keys[row])
    return descents == 0, least, most


@compiled
def _tag(keys: Array, least: int, index_bits: int) -> None:
    for row in range(len(keys)):
        keys[row] = keys[row] - least << index_bits | row


@compiled
def _untag(keys: Array, least: int, index_bits: int, values: Array, moved: Array) -> None:
    width = len(values) // len(keys)
    for row in range(len(keys)):
        copy_row(values, keys[row] & (1 << index_bits) - 1, moved, row, width)
        keys[row] = (keys[row] >> index_bits) + least


def last_of_each(keys: Array, values: Array) -> tuple[Array, Array]:
    """Sort as `sort` does, and keep only the last of equal keys."""
    keys, values = sort(keys, values)
    is_last = np.append(keys[1:] != keys[:-1], True)
    return (keys, values) if is_last.all() else (keys.compress(is_last), values.compress(is_last, axis=0))


def _sort_digits(digits: Array, index_bits: int) -> Array:
    _tag(digits, 0, index_bits)
    digits.sort()
    return digits & (1 << index_bits) - 1
