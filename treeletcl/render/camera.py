"""Where a picture is taken from. Needs no device."""

import itertools
import math
import operator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Float64s
from treeletcl.data.shapes import as_point
from treeletcl.data.sources import as_triples

if TYPE_CHECKING:
    from treeletcl.scene.traced import Traced

_COMPASS = {
    "x": ((0, 1, 0), (0, 0, -1), (1, 0, 0)),
    "y": ((1, 0, 0), (0, 0, 1), (0, 1, 0)),
    "z": ((1, 0, 0), (0, -1, 0), (0, 0, 1)),
}
AZIMUTH, ELEVATION = 30.0, 25.0
MAX_PIXELS = 1 << 28
_MARGIN = 1.08


def checked_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return a frame's width and height as ints, if a frame can have them."""
    if np.shape(size) != (2,):
        raise ValueError(f"size is {size!r}; give a width and a height")
    width, height = map(operator.index, size)
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise ValueError(f"size is {width} x {height}; a frame has 1 to {MAX_PIXELS:,} pixels")
    return width, height


def compass(up: str) -> Float64s:
    """Return a scene's right, front and up as rows. The front is the side that azimuth 0 sees."""
    if up not in _COMPASS:
        raise ValueError(f"up is {up!r}; choose 'x', 'y' or 'z'")
    return np.array(_COMPASS[up], np.float64)


def heading(azimuth: float, elevation: float, up: str) -> Float64s:
    """Return the unit vector `azimuth` degrees right of the front, and `elevation` above the horizon."""
    turn, rise = math.radians(azimuth), math.radians(elevation)
    parts = math.sin(turn) * math.cos(rise), math.cos(turn) * math.cos(rise), math.sin(rise)
    direction: Float64s = parts @ compass(up)
    return direction


def angles(direction: Float64s, up: str) -> tuple[float, float]:
    """Return the azimuth and the elevation of a vector: the inverse of `heading`."""
    right, front, top = compass(up) @ direction
    return math.degrees(math.atan2(right, front)), math.degrees(math.atan2(top, math.hypot(right, front)))


@dataclass(frozen=True, init=False, eq=False)
class Camera:
    """A view from `eye` towards `target`, in world coordinates.

    `fov` is the angle across the frame's shorter side, in degrees. `up` is a vector, by default the scene's
    up axis. An orthographic camera sees what the perspective one sees at the target's distance.

    The `up` of the methods names the scene's up axis. By default: the one nearest the camera's, or "z".
    """

    eye: Float64s
    target: Float64s
    up: Float64s | None
    fov: float
    orthographic: bool

    def __init__(
        self,
        eye: ArrayLike,
        target: ArrayLike,
        up: ArrayLike | None = None,
        fov: float = 40.0,
        orthographic: bool = False,
    ) -> None:
        vectors = {"eye": eye, "target": target} | ({} if up is None else {"up": up})
        vars(self).update(up=None, fov=float(fov), orthographic=bool(orthographic))
        for name, value in vectors.items():
            vars(self)[name] = vector = as_point(value, name)
            vector.flags.writeable = False
            if not np.isfinite(vector).all():
                raise ValueError(f"{name} must be finite, not {vector}")
        if not self.distance:
            raise ValueError(f"eye and target are both {self.eye}; the camera needs a direction")
        if self.up is not None and not self.up.any():
            raise ValueError("up is zero; give a direction, or None for the scene's up axis")
        if not 0 < self.fov < 180:
            raise ValueError(f"fov is {fov}; it must lie between 0 and 180 degrees")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Camera) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @classmethod
    def framing(
        cls,
        scene: "Traced",
        azimuth: float = AZIMUTH,
        elevation: float = ELEVATION,
        aspect: float = 1.0,
        *,
        fov: float = 30.0,
        orthographic: bool = False,
        points: ArrayLike | None = None,
    ) -> Self:
        """Return a camera that just sees the whole scene, from some degrees off its front and above it.

        It suits a frame of any shape. Give `aspect`, the width over the height, to fill one shape better.
        With `points`, it frames those in place of the scene's box.
        """
        if not 0 < aspect < math.inf:
            raise ValueError(f"aspect is {aspect}; it must be a frame's width over its height")
        info = scene.info
        low, high = info.bounds[0], np.maximum(info.bounds[1], info.bounds[0] + info.voxel_size)
        middle, radius = (low + high) / 2, math.dist(low, high) / 2
        top = compass(info.up)[2]
        axes = cls(middle + radius * heading(azimuth, elevation, info.up), middle, top, fov).axes()
        if points is None:
            points = list(itertools.product(*zip(low, high, strict=True)))
        corners = (as_triples(points, "points") - middle) @ axes.T
        across, ahead = corners[:, :2], corners[:, 2:]
        slopes = math.tan(math.radians(fov) / 2) * np.maximum([aspect, 1 / aspect], 1) / _MARGIN
        if orthographic:
            distance = (np.ptp(across, axis=0) / (2 * slopes)).max()
            middle += (across.min(axis=0) + across.max(axis=0)) / 2 @ axes[:2]
            # Rays start in the eye's plane. Move that outside the scene, and narrow the angle to compensate.
            outside = max(distance, radius * _MARGIN)
            fov = 2 * math.degrees(math.atan(math.tan(math.radians(fov) / 2) * distance / outside))
            return cls(middle - outside * axes[2], middle, top, fov, True)
        # Move each side plane of the frustum in until it touches a corner. `first` and `last` are where
        # opposite planes cross the middle's depth. They meet (last - first) / (2 * slope) before it, where
        # the eye goes.
        last, first = (across - slopes * ahead).max(axis=0), (across + slopes * ahead).min(axis=0)
        distance = max(((last - first) / (2 * slopes)).max(), -ahead.min() * _MARGIN)
        target = middle + (first + last) / 2 @ axes[:2]
        return cls(target - distance * axes[2], target, top, fov)

    @property
    def distance(self) -> float:
        """From the eye to the target."""
        return math.dist(self.eye, self.target)

    def orbit(self, azimuth: float, elevation: float = 0.0, up: str | None = None) -> Self:
        """Return this camera turned about its target by some degrees. It stops short of the poles."""
        up = self._up_axis(up)
        turn, rise = angles(self.eye - self.target, up)
        away = heading(turn + azimuth, min(max(rise + elevation, -89.9), 89.9), up)
        return replace(self, eye=self.target + self.distance * away)

    def axes(self, up: str | None = None) -> Float64s:
        """Return the unit vectors right, down and forward as rows."""
        forward = (self.target - self.eye) / self.distance
        sideways, front, top = compass(self._up_axis(up))
        # Looking straight down, the scene's back goes to the top of the frame, as on a map.
        for upward in (top if self.up is None else self.up / math.hypot(*self.up), -front, top, sideways):
            down = forward * (upward @ forward) - upward
            if (length := math.hypot(*down)) > 1e-7:
                break
        # The cross product is written out, since np.cross is slow for one pair.
        (a, b, c), (x, y, z) = (down / length).tolist(), forward.tolist()
        return np.array([(b * z - c * y, c * x - a * z, a * y - b * x), (a, b, c), (x, y, z)])

    def pixel_size(self, size: tuple[int, int]) -> float:
        """Return a pixel's side: at distance 1 in perspective, and in world units if orthographic."""
        side = 2 * math.tan(math.radians(self.fov) / 2) / min(size)
        return side * self.distance if self.orthographic else side

    def rays(
        self, size: tuple[int, int], up: str | None = None, pixels: ArrayLike | None = None
    ) -> tuple[Float64s, Float64s]:
        """Return (n, 3) origins and unit directions for `scene.cast`, whose `t` is then a frame's depth.

        They pass through the centre of every pixel, row by row, or through (x, y) `pixels` from the top left.
        """
        size = checked_size(size)
        if pixels is None:
            pixels = np.indices(size[::-1])[::-1].reshape(2, -1).T + 0.5
        axes = self.axes(up)
        offsets = (np.reshape(pixels, (-1, 2)) - np.divide(size, 2)) * self.pixel_size(size) @ axes[:2]
        if self.orthographic:
            return self.eye + offsets, np.tile(axes[2], (len(offsets), 1))
        directions = axes[2] + offsets
        return np.tile(self.eye, (len(offsets), 1)), directions / np.linalg.norm(directions, axis=1)[:, None]

    def _up_axis(self, up: str | None) -> str:
        if up is not None:
            return up
        return "z" if self.up is None else "zyx"[np.abs(self.up[::-1]).argmax()]

    def _key(self) -> tuple[object, ...]:
        up = None if self.up is None else tuple(self.up.tolist())
        return *self.eye.tolist(), *self.target.tolist(), up, self.fov, self.orthographic
