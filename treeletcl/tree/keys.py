"""Morton keys for trees of any depth, and sorting them.

Up to ten levels a key is an int64. Beyond, it is a complex number with the upper seven levels in its real
part and the lower seven in the other: NumPy compares and searches those in just that order.
"""

import numpy as np

from treeletcl.groups import group_sizes, group_starts
from treeletcl.sources import Array
from treeletcl.tree import morton

LOWER_DEPTH = 7


def encode(coords: Array, depth: int) -> Array:
    """Return the key of each (x, y, z) in ``[0, 4**depth)``."""
    if depth <= morton.KEY_DEPTH:
        return morton.encode(coords)
    keys = np.empty(len(coords), np.complex128)
    keys.real = morton.encode(coords >> 2 * LOWER_DEPTH)
    keys.imag = morton.encode(coords & 4**LOWER_DEPTH - 1)
    return keys


def narrow(keys: Array) -> tuple[Array, Array | None]:
    """Return sorted keys as int64. The upper parts of wide ones, 2**21 at most, become places in a table."""
    if keys.dtype.kind != "c":
        return keys, None
    starts = group_starts(keys.real)
    places = np.repeat(np.arange(len(starts)), group_sizes(starts, len(keys)))
    return places << 6 * LOWER_DEPTH | keys.imag.astype(np.int64), keys.real[starts].astype(np.int64)


def sort(keys: Array, values: Array) -> tuple[Array, Array]:
    """Sort keys, which it may overwrite, with their rows of values. Equal keys keep their order.

    Each key carries its index in its spare bits, since a plain sort is several times as fast as an argsort.
    """
    if keys.dtype.kind != "c" and not values.size:
        keys.sort()
        return keys, values
    if (keys[1:] >= keys[:-1]).all():
        return keys, values
    index_bits = (len(keys) - 1).bit_length()
    digit_bits = 63 - index_bits
    if keys.dtype.kind != "c" and int(keys.max() - (least := keys.min())) >> digit_bits == 0:
        keys -= least
        order = _sort_digits(keys, index_bits)
        keys >>= index_bits
        keys += least
        return keys, values.take(order, axis=0)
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


def last_of_each(keys: Array, values: Array) -> tuple[Array, Array]:
    """Sort as `sort` does, and keep only the last of equal keys."""
    keys, values = sort(keys, values)
    is_last = np.append(keys[1:] != keys[:-1], True)
    return (keys, values) if is_last.all() else (keys.compress(is_last), values.compress(is_last, axis=0))


def _sort_digits(digits: Array, index_bits: int) -> Array:
    order = np.arange(len(digits))
    digits <<= index_bits
    digits |= order
    digits.sort()
    return np.bitwise_and(digits, (1 << index_bits) - 1, out=order)
