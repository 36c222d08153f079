"""How a picture looks: a renderer's options."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treeletcl.data.filters import Filter, checked_filter
from treeletcl.data.shapes import HalfSpace
from treeletcl.render.amounts import MAX_GLOW, Amount
from treeletcl.render.camera import AZIMUTH, Camera, angles
from treeletcl.render.colormaps import Colormap, one_color

VOLUME_SHADINGS = ("volume", "maximum")
SHADINGS = ("lit", "unlit", "normal", "depth", "treelet", "level", "residency", "steps", *VOLUME_SHADINGS)
MAX_SAMPLES = 1 << 14
"""The noise that is left is then below one step of an 8-bit colour."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Style:
    """The options of a `Renderer`.

    shading: "lit" by sun and sky; "unlit" colours; "normal"; "depth"; a diagnostic view, which is
        "treelet", "level", "residency" or "steps"; a "volume"; or each ray's "maximum" value.
    samples: how many rays a pixel averages.
    lod: the width in pixels of the cells that rays stop at. With 0 they go down to voxels.
    sun: its azimuth and elevation, in degrees as for `Camera.framing`.
    shadows, occlusion: whether to trace rays to the sun, and to the sky.
    smooth: voxels up to this many pixels wide shade as one surface, and those of twice that as cubes.
        By default 1/160 of the frame's shorter side and at least 2.6, or 1.3 for a scene given as voxels.
    haze: the distance at which the air hides half of the light, in world units.
    background: "sky", "transparent", or an RGB colour.
    attribute: what to show through `colormap` in place of colour; "height" serves for any scene.
    colormap: a name, a map of matplotlib, RGB rows, or {label: colour}. By default "labels" for labels,
        "las" for a classification and "viridis" for quantities.
    limits: the values at the two ends of the map. By default they come from a sample of the scene.
    legend: whether a frame's `image` and `save` show what the colours stand for. A text is its title.
    where: a `Filter`. The voxels that it leaves out are not drawn, and cast no shadows.
    section: a `HalfSpace`. What lies outside it is cut away, which leaves a flat face.
    opacity: the share of light that one voxel's length stops. A number, an attribute's name,
        {label: opacity}, or the (value, opacity) pairs of a curve. The last two go by `attribute`, unless
        given as (name, table).
    glow: the light that a voxel gives off, as a multiple of its colour, in the same forms.
    floor: True or a colour, for a floor under the scene that takes its shadows.
    """

    shading: str = "lit"
    samples: int = 8
    lod: float = 1.0
    sun: tuple[float, float] = (-30.0, 44.0)
    shadows: bool = True
    occlusion: bool = True
    smooth: float | None = None
    haze: float = math.inf
    background: Any = "sky"
    attribute: str | None = None
    colormap: Any = None
    limits: Sequence[float] | None = None
    legend: bool | str = False
    where: Filter | None = None
    section: HalfSpace | None = None
    opacity: Any = None
    glow: Any = None
    floor: Any = False

    def __post_init__(self) -> None:
        if self.shading not in SHADINGS:
            raise ValueError(f"shading is {self.shading!r}; choose from {', '.join(SHADINGS)}")
        if not 1 <= operator.index(self.samples) <= MAX_SAMPLES:
            raise ValueError(f"samples is {self.samples}; it must be at least 1 and at most {MAX_SAMPLES:,}")
        if not 0 <= self.lod < math.inf:
            raise ValueError(f"lod is {self.lod}; give a width in pixels, or 0 for full detail")
        if self.smooth is not None and not 0 <= self.smooth < math.inf:
            raise ValueError(f"smooth is {self.smooth}; give a width in pixels, or 0 for cubes everywhere")
        if not self.haze > 0:
            raise ValueError(f"haze is {self.haze}; give a positive distance")
        if not _is_pair(self.sun):
            raise ValueError(f"sun is {self.sun!r}; give its azimuth and elevation in degrees")
        if self.limits is not None and not (_is_pair(self.limits) and self.limits[0] != self.limits[1]):
            raise ValueError(f"limits is {self.limits!r}; give two different numbers")
        if isinstance(self.background, str):
            if self.background not in ("sky", "transparent"):
                raise ValueError(f"background is {self.background!r}; give 'sky', 'transparent' or RGB")
        else:
            one_color(self.background, "background")
        if self.colormap is not None:
            Colormap.of(self.colormap)
        checked_filter(self.where)
        if not isinstance(self.section, HalfSpace | None):
            raise TypeError(f"section takes a HalfSpace, not {type(self.section).__name__}")
        if self.opacity is not None:
            Amount.of(self.opacity, "opacity", 1)
        if self.glow is not None:
            Amount.of(self.glow, "glow", MAX_GLOW)
        if not isinstance(self.floor, bool):
            one_color(self.floor, "floor")

    @property
    def shown(self) -> Filter | None:
        """The filter that keeps the voxels that are drawn, for queries such as picking."""
        return Filter(within=self.section) & self.where if self.section else self.where

    @property
    def attribute_names(self) -> list[str]:
        """The attributes that the options name."""
        amounts = (Amount.of(given, "", math.inf) for given in (self.opacity, self.glow) if given is not None)
        tested = (name for name, _ in self.where.tests) if self.where else ()
        names = self.attribute, *(amount.attribute for amount in amounts), *tested
        return [name for name in dict.fromkeys(names) if name]

    @property
    def has_floor(self) -> bool:
        """Whether a floor is drawn. Only lit pictures have one."""
        return self.floor is not False and self.shading == "lit"


def sun_behind(camera: Camera, up: str) -> tuple[float, float]:
    """Return a sun over a camera's left shoulder, where the default one is for `Camera.framing`."""
    return angles(camera.eye - camera.target, up)[0] + Style.sun[0] - AZIMUTH, Style.sun[1]


def _is_pair(value: Any) -> bool:
    return np.shape(value) == (2,) and bool(np.isfinite(value).all())
