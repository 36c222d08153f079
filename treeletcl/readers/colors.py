"""Colours as files store them: from 0 to 1, to 255 or to 65535."""

import numpy as np

from treeletcl.arrays.types import Array, Bytes, Int64s

_DEPTHS = (1, 255, 65535)


def depth_votes(values: Array) -> Int64s:
    """Count the channel values that need a white of 1, of 255, of 65535, and of more.

    Zero and NaN fit any depth, and are not counted.
    """
    if values.dtype.kind == "f":
        above = [np.count_nonzero(values > limit) for limit in (0, 1.5, 255.5, 65535.5)]
        # If no value is a fraction, a 1 among larger values is a dark integer, not white on a scale to 1.
        if 0 < above[1] == above[0] - np.count_nonzero(values == 1):
            above[1] = above[0]
    else:
        lit = np.count_nonzero(values if values.dtype.kind == "u" else values > 0)
        above = [
            lit,
            lit,
            np.count_nonzero(values > 255),
            np.count_nonzero(values.itemsize > 2 and values > 65535),
        ]
    return -np.diff(above, append=0)


def voted_depth(votes: Int64s) -> int:
    """Return the value of white: the least that holds most channels. `votes` is a sum of `depth_votes`."""
    held = np.cumsum(votes)
    for depth, count in zip(_DEPTHS, held, strict=False):
        if 2 * count > held[-1] or not held[-1]:
            return depth
    raise ValueError("most of its colours are above 65535; colours run to 1, 255 or 65535")


def to_rgb(values: Array, depth: int | None = None) -> Bytes:
    """Return colours as uint8, clamped. Without a `depth`, it is voted on by `values` themselves."""
    if values.dtype == np.uint8:
        return values
    depth = depth or voted_depth(depth_votes(values))
    if values.dtype == np.uint16 and depth > 1:
        narrow, limit = (np.right_shift, 8) if depth == 65535 else (np.minimum, 255)
        return np.asarray(narrow(values, limit, out=np.empty_like(values, np.uint8), casting="unsafe"))
    # Writers widen 8 bits to 16 by 256 or by 257, and the high byte undoes both.
    scaled = np.fmin(np.fmax(values, 0.0), depth)
    scaled = scaled / 256 if depth == 65535 else np.rint(scaled * 255 if depth == 1 else scaled)
    rgb: Bytes = scaled.astype(np.uint8)
    return rgb


def unpack_rgb(values: Array) -> Bytes:
    """Return the colours that PCL and ROS pack as 0xAARRGGBB, into an integer or the bits of a float32."""
    if values.dtype.kind == "f" and values.itemsize == 8:  # Text may spell the integer or the float.
        is_integer = (values % 1 == 0) & (np.abs(values) < 2**32)
        words = np.where(is_integer, values.astype(np.int64), values.astype(np.float32).view(np.uint32))
    else:
        words = values.astype(np.float32).view(np.uint32) if values.dtype.kind == "f" else values
    return np.ascontiguousarray(words.astype("<u4").view(np.uint8).reshape(-1, 4)[:, 2::-1])
