"""The compiled loops over a world's instances.

A frame in which all instances move waits for these loops. So that the compiler can vectorize them, arrays by
instance are in *blocks* of `LANES` instances. Number `k` of instance `i` is
``blocks[i // LANES, k * LANES + i % LANES]``.

A transform has 12 numbers, the top three rows of its matrix. `models` has each instance's model, or -1, by
block and lane. A row of `boxes` describes a model in its own coordinates: the middle of its voxels, half
their extent, and a voxel's size. The last row, for -1, has no extent.
"""

import math

import numpy as np

from treeletcl.arrays.compiled import as_index, compiled, helper
from treeletcl.arrays.types import Float64s, Int32s, Int64s
from treeletcl.streaming.interface import FRACTION_BITS

MAX_CONDITION = 1 << 20
"""A ray's direction has 24 bits, and a transform that squeezes one axis this much leaves it four."""
SOUND, NOT_FINITE, NOT_AFFINE, SINGULAR = range(4)
MATRIX_BITS = 62
LANES = 32
WORDS = {"MATRIX": 0, "MIDDLE": 9, "HALF": 12, "MODEL": 15, "COUNT": 16}
"""Where each part starts among the int64 words that `describe` gives for an instance.

- MATRIX, times 2**(exponent - MATRIX_BITS), takes a vector in the world's tree space to one in the model's.
- MIDDLE and HALF are the instance's box in the world's tree space, with FRACTION_BITS of fraction.
- MODEL is the model's number in the low half, and that exponent in the high half.
"""
_MATRIX, _MIDDLE, _HALF, _MODEL, _ = WORDS.values()
MEASURES = {"LOW": 0, "HIGH": 3, "SIZE": 6, "FINEST": 7, "FINEST_INDEX": 8, "COUNT": 9}
"""The numbers that `measure` accumulates for each lane."""
_LOW, _HIGH, _SIZE, _FINEST, _FINEST_INDEX, _ = MEASURES.values()
_KEY_BITS, _LAST_KEY = 20, 2**63 - 1

_Numbers = tuple[float, ...]


@helper
def _linear(m: Float64s | _Numbers) -> _Numbers:
    """Return a transform's 3 x 3 part, by rows."""
    return m[0], m[1], m[2], m[4], m[5], m[6], m[8], m[9], m[10]


@helper
def _adjugate(n: _Numbers) -> tuple[_Numbers, float]:
    """Return the inverse times the determinant, and the determinant."""
    a, b, c, d, e, f, g, h, i = n
    x, y, z = e * i - f * h, f * g - d * i, d * h - e * g
    adjugate = (
        x,
        c * h - b * i,
        b * f - c * e,
        y,
        a * i - c * g,
        c * d - a * f,
        z,
        b * g - a * h,
        a * e - b * d,
    )
    return adjugate, a * x + b * y + c * z


@helper
def _max(a: float, b: float) -> float:
    """One instruction. Numba's `max` takes several, to handle NaN."""
    return a if a > b else b


@helper
def _largest(n: _Numbers) -> float:
    first = _max(_max(abs(n[0]), abs(n[1])), _max(abs(n[2]), abs(n[3])))
    second = _max(_max(abs(n[4]), abs(n[5])), _max(abs(n[6]), abs(n[7])))
    return _max(_max(first, second), abs(n[8]))


@helper
def _span(m: _Numbers, box: _Numbers, axis: int) -> tuple[float, float]:
    """Return the middle of an instance's box along a world axis, and half its extent."""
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
def first_fault(transforms: Float64s) -> tuple[int, int]:
    """Return the first of (n, 16) matrices that can't be used, and why."""
    for row in range(len(transforms)):
        m = transforms[row]
        adjugate, determinant = _adjugate(_linear(m))
        # A NaN fails each of these tests, and an infinity in the 3 x 3 part shows in the determinant.
        is_affine = abs(m[12]) + abs(m[13]) + abs(m[14]) + abs(m[15] - 1) <= 1e-12
        is_invertible = 0 < _largest(adjugate) * abs(1 / determinant) * _largest(_linear(m)) <= MAX_CONDITION
        if not (is_affine & is_invertible & (m[3] * 0 + m[7] * 0 + m[11] * 0 == 0)):
            for entry in range(16):
                if not abs(m[entry]) < math.inf:
                    return row, NOT_FINITE
            return row, SINGULAR if is_affine else NOT_AFFINE
    return 0, SOUND


@compiled
def store(matrices: Float64s, indices: Int64s, transforms: Float64s) -> None:
    """Copy (n, 16) matrices to some indices of the blocks of `transforms`."""
    for row in range(len(indices)):
        index = as_index(indices[row])
        block, lane = transforms[index // as_index(LANES)], index % as_index(LANES)
        for k in range(12):
            block[as_index(k * LANES) + lane] = matrices[row, k]


@helper
def _fill_boxes(models: Int32s, block: int, boxes: Float64s, out: Float64s) -> None:
    """Update `out` from the previous block's boxes to this one's. Most lanes keep their model."""
    changes = 0
    for lane in range(LANES):
        changes |= models[block, lane] ^ models[block - 1, lane]
    if changes or not block:
        for lane in range(LANES):
            for k in range(7):
                out[k * LANES + lane] = boxes[models[block, lane], k]


@helper
def _four(block: Float64s, k: int, lane: int) -> _Numbers:
    at = k * LANES + lane
    return block[at], block[at + LANES], block[at + 2 * LANES], block[at + 3 * LANES]


@helper
def _instance(transforms: Float64s, boxes: Float64s, lane: int) -> tuple[_Numbers, _Numbers]:
    """Return a lane's transform and box from their blocks."""
    m = _four(transforms, 0, lane) + _four(transforms, 4, lane) + _four(transforms, 8, lane)
    return m, _four(boxes, 0, lane) + _four(boxes, 3, lane)[1:]


@compiled
def _measure_lanes(
    transforms: Float64s, models: Int32s, boxes: Float64s, own_boxes: Float64s, out: Float64s
) -> None:
    """The low bounds and the finest width are negated, so that they take a maximum too."""
    for block in range(len(models)):
        _fill_boxes(models, block, boxes, own_boxes)
        own_transforms = transforms[block]
        for lane in range(LANES):
            m, box = _instance(own_transforms, own_boxes, lane)
            is_used, size = box[3] > 0, 0.0
            for axis in range(3):
                middle, half = _span(m, box, axis)
                low, high = (_LOW + axis) * LANES + lane, (_HIGH + axis) * LANES + lane
                out[low] = _max(out[low], half - middle if is_used else -math.inf)
                out[high] = _max(out[high], half + middle if is_used else -math.inf)
                size += half
            out[_SIZE * LANES + lane] += size if is_used else 0.0
            adjugate, determinant = _adjugate(_linear(m))
            width = abs(determinant) / _largest(adjugate) * box[6]
            if is_used & (-width > out[_FINEST * LANES + lane]):
                out[_FINEST * LANES + lane], out[_FINEST_INDEX * LANES + lane] = -width, block * LANES + lane


def measure(transforms: Float64s, models: Int32s, boxes: Float64s) -> tuple[Float64s, float, float, int]:
    """Return the instances' bounds, the sum of their sizes, and the finest voxel's width and instance."""
    lanes = np.full((MEASURES["COUNT"], LANES), -np.inf)
    lanes[_SIZE] = 0
    _measure_lanes(transforms, models, boxes, np.empty(7 * LANES), lanes.ravel())
    most, finest_lane = lanes.max(axis=1), lanes[_FINEST].argmax()
    bounds = np.array([-most[_LOW:_HIGH], most[_HIGH:_SIZE]])
    return bounds, lanes[_SIZE].sum(), -most[_FINEST], int(lanes[_FINEST_INDEX, finest_lane])


@compiled
def describe(
    transforms: Float64s,
    models: Int32s,
    boxes: Float64s,
    own_boxes: Float64s,
    corner: tuple[float, float, float],
    unit: float,
    width: float,
    large: float,
    index_bits: int,
    words: Int64s,
    keys: Int64s,
) -> None:
    """Write blocks of the instances' words, for a grid that is `width` units wide, and of their sort keys.

    A key is a bit for an instance whose size is above `large`, the Morton code of its middle, and its index.
    Those of unused indices sort last. `own_boxes` is room for one block of boxes.
    """
    to_fixed, to_cells = 2.0**FRACTION_BITS / unit, (2**_KEY_BITS - 1) / (width * unit)
    for block in range(len(models)):
        _fill_boxes(models, block, boxes, own_boxes)
        own_transforms, own_models, out, own_keys = (
            transforms[block],
            models[block],
            words[block],
            keys[block],
        )
        for lane in range(LANES):
            m, box = _instance(own_transforms, own_boxes, lane)
            adjugate, determinant = _adjugate(_linear(m))
            scale = 1 / determinant * (unit / box[6])
            # The exponent of `math.frexp`, which would be a call, and 2**(MATRIX_BITS - exponent).
            exponent = (np.float64(_largest(adjugate) * abs(scale)).view(np.int64) >> 52) - 1022
            to_matrix = np.int64(1023 + MATRIX_BITS - exponent << 52).view(np.float64)
            for k in range(9):
                out[(_MATRIX + k) * LANES + lane] = int(adjugate[k] * scale * to_matrix)
            out[_MODEL * LANES + lane] = exponent << 32 | own_models[lane]
        for lane in range(LANES):
            (m, box), code, size = _instance(own_transforms, own_boxes, lane), 0, 0.0
            for axis in range(3):
                middle, half = _span(m, box, axis)
                middle -= corner[axis]
                out[(_MIDDLE + axis) * LANES + lane] = int(middle * to_fixed)
                out[(_HALF + axis) * LANES + lane] = int(half * to_fixed)
                code, size = code << 1 | _spread(int(middle * to_cells)), size + half
            code = (int(size > large) << 3 * _KEY_BITS | code) >> index_bits << index_bits
            own_keys[lane] = code | block * LANES + lane if box[3] > 0 else _LAST_KEY
