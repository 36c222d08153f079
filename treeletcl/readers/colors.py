"""Colours as files store them: from 0 to 1, to 255 or to 65535."""

import numpy as np

from treeletcl.sources import Array


def color_depth(top: float, integers: bool = False) -> int:
    """Return the value of white in a file whose brightest channel is `top`."""
    if top > 65535:
        raise ValueError(f"a colour is {top:g}; colours run to 1, 255 or 65535")
    return 1 if top < 1.5 and not integers else 255 if top < 256 else 65535


def brightest(values: Array) -> float:
    """Return the largest of `values`, ignoring NaN."""
    return float(np.fmax.reduce(values, axis=None, initial=0))


def to_rgb(values: Array, depth: int | None = None) -> Array:
    """Return uint8 colours. Without `depth`, `values` are all of the file's colours, and tell it."""
    if values.dtype == np.uint8:
        return values
    depth = depth or color_depth(brightest(values), values.dtype.kind != "f")
    if values.dtype.kind == "u" and depth > 1:
        return (values >> 8 if depth == 65535 else values).astype(np.uint8)
    # Writers widen 8 bits to 16 by 256 or by 257, and the high byte undoes both.
    scaled = np.fmin(np.fmax(values, 0.0), depth)
    scaled = scaled / 256 if depth == 65535 else np.rint(scaled * 255 if depth == 1 else scaled)
    rgb: Array = scaled.astype(np.uint8)
    return rgb
