"""Colour maps, sRGB, and the range of values that a map spans."""

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.render.camera import Camera
from treeletcl.sources import Array, as_color

if TYPE_CHECKING:
    from treeletcl.scene import Scene

TABLE_SIZE = 256
# Evenly spaced samples. Viridis and magma are by Nathaniel Smith and Stéfan van der Walt, under CC0.
COLORMAPS = {
    "viridis": "440154 472d7b 3b528b 2c728e 21918c 28ae80 5ec962 addc30 fde725",
    "magma": "000004 1d1147 51127c 832681 b73779 e75263 fc8961 fec488 fcfdbf",
    "terrain": "2f5d50 5c8a4d a3ad62 d1b97e a98467 b9aaa0 ffffff",
    "gray": "000000 ffffff",
    "labels": " ".join(
        bytes(
            round(255 * c) for c in colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.7 - i % 3 / 8, 0.9 - i % 2 / 6)
        ).hex()
        for i in range(TABLE_SIZE)
    ),
}
_PROBE_SIZE = (32, 32)


def colormap_table(colormap: Any) -> Array:
    """Return a map, by name or from RGB rows, as `TABLE_SIZE` rows of RGBA."""
    if isinstance(colormap, str):
        if colormap not in COLORMAPS:
            raise ValueError(
                f"colormap is {colormap!r}; choose from {', '.join(COLORMAPS)}, or give RGB rows"
            )
        colormap = np.frombuffer(bytes.fromhex(COLORMAPS[colormap]), np.uint8).reshape(-1, 3)
    stops = as_color(colormap, "colormap")
    if stops.ndim != 2 or len(stops) < 2:
        raise ValueError(f"colormap needs two or more RGB rows, not shape {stops.shape}")
    places = np.linspace(0, len(stops) - 1, TABLE_SIZE)
    channels = [np.interp(places, np.arange(len(stops)), channel) for channel in stops.T]
    return np.rint(np.stack([*channels, np.zeros(TABLE_SIZE)], axis=1)).astype(np.uint8)


def from_base(
    index: int, dtype: np.dtype[Any], limits: Sequence[float]
) -> tuple[str, Array, Sequence[float]]:
    """Return OpenCL C for `value - base`, the 8 bytes of a base near the limits, and `limits - base`.

    A float32 has 24 bits, so GPS times or large ids would otherwise all get one colour.
    """
    value, base = f"tcl_get_{index}(hit, 0)", np.zeros(1, np.int64)
    if dtype.kind in "iu":
        most = np.iinfo(dtype)
        base = np.array([min(max(int(limits[0]), most.min), most.max)], f"{dtype.kind}8")
        value = f"INTEGER_FROM_BASE({'long' if dtype.kind == 'i' else 'ulong'}, {value}, table)"
    elif dtype == np.float64:
        base = np.array([limits[0]], np.float64)
        value = f"double_difference(tcl_get_bits_{index}(hit, 0), BASE(ulong, table))"
    return value, base.view(np.uint8), [limit - base.item() for limit in limits]


def to_linear(srgb: ArrayLike) -> Array:
    """Return the light that 8-bit sRGB values stand for, from 0 to 1."""
    value = np.divide(srgb, 255)
    return np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4).astype(np.float32)


def usual_limits(scene: "Scene", attribute: str) -> tuple[float, float]:
    """Return the range of most of an attribute's values, from a sample that no camera or pool affects."""
    found = [np.empty(0)]
    for azimuth, elevation in ((0, 90), (30, 25), (210, -25)):
        camera = Camera.framing(scene, azimuth, elevation, orthographic=True)
        hits = scene.cast(*camera.rays(_PROBE_SIZE, scene.info.up))
        found.append(_first_components(hits.attributes[attribute])[hits.hit])
    if sum(map(len, found)) < 100 and (voxels := next(scene.iter_voxels(), None)):
        found.append(_first_components(voxels.attributes[attribute]))
    values = np.concatenate(found)
    values = values[np.isfinite(values)]
    for percentiles in ((2, 98), (0, 100)) if len(values) else ():
        low, high = np.percentile(values, percentiles)
        if low < high:
            return float(low), float(high)
    value = float(values[0]) if len(values) else 0.0
    return value - max(abs(value), 1), value + max(abs(value), 1)


def _first_components(values: Array) -> Array:
    return values.reshape(len(values), -1)[:, 0].astype(np.float64)
