"""Colour maps, and sRGB."""

import colorsys
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import ImageColor

from treeletcl.arrays.types import Bytes, Float32s, Int64s
from treeletcl.data.sources import as_color
from treeletcl.render.amounts import as_labels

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
LAS_CLASSES = {
    0: ("never classified", "#b4b4b4"),
    1: ("unclassified", "#d2d2d2"),
    2: ("ground", "#a9804f"),
    3: ("low vegetation", "#b5d977"),
    4: ("medium vegetation", "#66b04b"),
    5: ("high vegetation", "#24752f"),
    6: ("building", "#d9503c"),
    7: ("low noise", "#e23fd2"),
    8: ("key point", "#f2e26b"),
    9: ("water", "#3c82dc"),
    10: ("rail", "#7a4a7e"),
    11: ("road", "#55555c"),
    12: ("overlap", "#e8d9a8"),
    13: ("wire guard", "#f0b43c"),
    14: ("wire conductor", "#ffe119"),
    15: ("transmission tower", "#f08228"),
    16: ("wire connector", "#46d2d2"),
    17: ("bridge deck", "#8c8cd2"),
    18: ("high noise", "#ff8ce6"),
}
"""The standard classes of LAS 1.4, with key points and overlap from its earlier versions."""
_MAX_QUALITATIVE = 20
"""A map of matplotlib with no more colours than this, such as tab10, is a set of distinct ones."""


@dataclass(frozen=True, eq=False)
class Colormap:
    """RGB rows, and how values choose among them.

    A "ramp" is interpolated between two limits. A "cycle" gives label n the row n modulo their number. With
    "rows", label n has row n. In a "table", row i is for `labels[i]`.
    """

    colors: Bytes
    kind: Literal["ramp", "cycle", "rows", "table"]
    labels: Int64s | None = None

    @classmethod
    def of(cls, colormap: Any) -> Self:
        """Read the option: a name, a map of matplotlib, RGB rows, or ``{label: colour}``."""
        if isinstance(colormap, str):
            if colormap in COLORMAPS:
                colors = np.frombuffer(bytes.fromhex(COLORMAPS[colormap]), np.uint8).reshape(-1, 3)
                return cls(colors, "cycle" if colormap == "labels" else "ramp")
            las = {label: color for label, (_, color) in LAS_CLASSES.items()}
            colormap = las if colormap == "las" else _from_matplotlib(colormap)
        if isinstance(colormap, Mapping):
            labels = as_labels(colormap, "colormap")
            return cls(np.array([one_color(c, "colormap") for c in colormap.values()]), "table", labels)
        if callable(colormap) and hasattr(colormap, "N"):
            colors = as_color(colormap(np.arange(colormap.N)), "colormap")
            return cls(colors, "cycle" if len(colors) <= _MAX_QUALITATIVE else "ramp")
        colors = as_color(colormap, "colormap")
        if colors.ndim != 2 or len(colors) < 2:
            raise ValueError(f"colormap needs two or more RGB rows, not shape {colors.shape}")
        return cls(colors, "rows")

    def ramp(self) -> Bytes:
        """Return `TABLE_SIZE` colours, evenly from the first to the last."""
        positions = np.linspace(0, len(self.colors) - 1, TABLE_SIZE)
        channels = [np.interp(positions, np.arange(len(self.colors)), channel) for channel in self.colors.T]
        colors: Bytes = np.rint(np.stack(channels, axis=1)).astype(np.uint8)
        return colors


def one_color(color: Any, name: str) -> Bytes:
    """Return RGB as uint8, from three numbers or from a text such as "teal" or "#203040"."""
    try:
        given = ImageColor.getrgb(color) if isinstance(color, str) else color
    except ValueError:
        raise ValueError(f"{name} has {color!r}; give a colour such as teal or #203040") from None
    if (rgb := as_color(given, name)).ndim != 1:
        raise ValueError(f"{name} must be one colour")
    return rgb


def _from_matplotlib(name: str) -> Any:
    try:
        return importlib.import_module("matplotlib").colormaps[name]
    except KeyError:
        others = "a map of matplotlib"
    except ImportError:
        others = "a map of matplotlib after `pip install matplotlib`"
    raise ValueError(f"colormap is {name!r}; choose from {', '.join(COLORMAPS)}, las, or {others}")


def to_linear(srgb: ArrayLike) -> Float32s:
    """Return the light that 8-bit sRGB values stand for, from 0 to 1."""
    value = np.divide(srgb, 255)
    return np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4).astype(np.float32)
