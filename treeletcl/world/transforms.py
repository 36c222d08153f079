"""The loops over a world's instances, compiled. A transform is a row of 16 numbers: a 4 x 4 matrix by rows.

A row of `boxes` describes a model in its own coordinates: the middle of its voxels, half their extent, and a
voxel's size.
"""

import math

from treeletcl.arrays.compiled import as_index, compiled, helper
from treeletcl.arrays.types import Array
from treeletcl.streaming.interface import FRACTION_BITS

MAX_CONDITION = 1 << 20
"""A ray's direction has 24 bits, and a transform that squeezes one axis this much leaves it four."""
SOUND, NOT_FINITE, NOT_AFFINE, SINGULAR = range(4)
MATRIX_BITS = 62
WORDS = {"MATRIX": 0, "MIDDLE": 9, "HALF": 12, "EXPONENT": 15, "MODEL": 16, "COUNT": 17}
"""Where each part starts among the int64 words that `describe` gives for an instance.

- MATRIX, times 2**(EXPONENT - MATRIX_BITS), takes a step in the world's tree space to one in the model's.
- MIDDLE and HALF are the instance's box in the world's tree space, with FRACTION_BITS of fraction.
- MODEL is the model's number in the low half, and the instance's index in the high half.
"""
_MATRIX, _MIDDLE, _HALF, _EXPONENT, _MODEL, _COUNT = WORDS.values()
_KEY_BITS = 20


@helper
def _inverse(m: Array) -> tuple[float, ...]:
    """That of the linear part, by rows."""
    a, b, c, d, e, f, g, h, i = m[0], m[1], m[2], m[4], m[5], m[6], m[8], m[9], m[10]
    x, y, z = e * i - f * h, f * g - d * i, d * h - e * g
    s = 1 / (a * x + b * y + c * z)
    u, v, w = (c * h - b * i) * s, (a * i - c * g) * s, (b * g - a * h) * s
    return x * s, u, (b * f - c * e) * s, y * s, v, (c * d - a * f) * s, z * s, w, (a * e - b * d) * s


@helper
def _largest(n: tuple[float, ...]) -> float:
    first, second = max(abs(n[0]), abs(n[1]), abs(n[2])), max(abs(n[3]), abs(n[4]), abs(n[5]))
    return max(first, second, max(abs(n[6]), abs(n[7]), abs(n[8])))


@helper
def _span(m: Array, box: Array, axis: int) -> tuple[float, float]:
    """The middle of an instance's box along a world axis, and half its extent."""
    x, y, z = m[4 * axis], m[4 * axis + 1], m[4 * axis + 2]
    middle = x * box[0] + y * box[1] + z * box[2] + m[4 * axis + 3]
    return middle, abs(x) * box[3] + abs(y) * box[4] + abs(z) * box[5]


@helper
def _spread(bits: int) -> int:
    """Put two zeros between each bit and the next."""
    bits = (bits | bits << 32) & 0x1F00000000FFFF
    bits = (bits | bits << 16) & 0x1F0000FF0000FF
    bits = (bits | bits << 8) & 0x100F00F00F00F00F
    bits = (bits | bits << 4) & 0x10C30C30C30C30C3
    return (bits | bits << 2) & 0x1249249249249249


@compiled
def first_fault(transforms: Array) -> tuple[int, int]:
    """Return the first transform that can't be used, and why."""
    for row in range(len(transforms)):
        m, finite = transforms[row], True
        for item in range(16):
            finite &= abs(m[item]) < math.inf
        if not finite:
            return row, NOT_FINITE
        if abs(m[12]) + abs(m[13]) + abs(m[14]) + abs(m[15] - 1) > 1e-12:
            return row, NOT_AFFINE
        inverse = _inverse(m)
        condition = _largest(inverse) * _largest((m[0], m[1], m[2], m[4], m[5], m[6], m[8], m[9], m[10]))
        if not 0 < condition <= MAX_CONDITION or math.isnan(inverse[0]):
            return row, SINGULAR
    return 0, SOUND


@compiled
def measure(
    transforms: Array, indices: Array, models: Array, boxes: Array, bounds: Array
) -> tuple[float, int, float]:
    """Widen `bounds` to some instances. Return the finest voxel's width, its instance, and the mean size."""
    most, finest, total = 0.0, 0, 0.0
    for row in range(len(indices)):
        m, box = transforms[as_index(indices[row])], boxes[as_index(models[row])]
        for axis in range(3):
            middle, half = _span(m, box, axis)
            bounds[0, axis] = min(bounds[0, axis], middle - half)
            bounds[1, axis] = max(bounds[1, axis], middle + half)
            total += half
        gain = _largest(_inverse(m))
        if gain > most * box[6]:
            most, finest = gain / box[6], indices[row]
    return 1 / most, finest, total / len(indices)


@compiled
def describe(
    transforms: Array,
    indices: Array,
    models: Array,
    boxes: Array,
    corner: Array,
    unit: float,
    width: float,
    large: float,
    row_bits: int,
    words: Array,
) -> None:
    """Write each instance's words for a grid that is `width` units wide, and then a key for each.

    A key is a bit for an instance whose size is above `large`, the Morton code of its middle, and its row.
    """
    count, to_fixed = len(indices), 2.0**FRACTION_BITS / unit
    to_steps = (2**_KEY_BITS - 1) / (width * unit)
    for row in range(count):
        m, box, first = transforms[as_index(indices[row])], boxes[as_index(models[row])], row * _COUNT
        inverse, voxels = _inverse(m), unit / box[6]
        gain = _largest(inverse) * voxels
        fraction, exponent = math.frexp(gain)
        scale = voxels * (fraction / gain) * 2.0**MATRIX_BITS
        for item in range(9):
            words[as_index(first + _MATRIX + item)] = int(inverse[item] * scale)
        key, size = 0, 0.0
        for axis in range(3):
            middle, half = _span(m, box, axis)
            middle -= corner[axis]
            words[as_index(first + _MIDDLE + axis)] = int(middle * to_fixed)
            words[as_index(first + _HALF + axis)] = int(half * to_fixed)
            key, size = key << 1 | _spread(int(middle * to_steps)), size + half
        words[as_index(first + _EXPONENT)] = exponent
        words[as_index(first + _MODEL)] = indices[row] << 32 | models[row]
        words[as_index(count * _COUNT + row)] = (
            int(size > large) << 3 * _KEY_BITS | key
        ) >> row_bits << row_bits | row
