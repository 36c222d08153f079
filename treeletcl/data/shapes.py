"""Regions of space, in world coordinates. A voxel belongs to a shape when its centre does."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Float64s, Int64s
from treeletcl.data.sources import as_triples


def as_point(value: ArrayLike, name: str) -> Float64s:
    """Return one (x, y, z) as float64."""
    points = as_triples(value, name)
    if len(points) != 1 or np.isnan(points).any():
        raise ValueError(f"{name} must be three numbers, not {value!r}")
    point: Float64s = points[0].astype(np.float64)
    return point


@dataclass(frozen=True, init=False, eq=False)
class Box:
    """The half-open box from `low` up to `high`. Sides may be infinite."""

    low: Float64s
    high: Float64s

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        vars(self).update(low=as_point(low, "low"), high=as_point(high, "high"))
        if (self.low > self.high).any():
            raise ValueError(f"the box's low corner {self.low} lies above its high corner {self.high}")

    def indices(self, origin: ArrayLike, voxel_size: float) -> Int64s:
        """Return the half-open range of voxels in the box, as a (2, 3) array."""
        edges = np.ceil((np.stack([self.low, self.high]) - np.asarray(origin)) / voxel_size - 0.5)
        indices: Int64s = edges.clip(-(2.0**61), 2.0**61).astype(np.int64)
        return indices


@dataclass(frozen=True, init=False, eq=False)
class Sphere:
    """The points within `radius` of `center`."""

    center: Float64s
    radius: float

    def __init__(self, center: ArrayLike, radius: float) -> None:
        vars(self).update(center=as_point(center, "center"), radius=float(radius))
        if not (np.isfinite(self.center).all() and 0 <= self.radius < np.inf):
            raise ValueError(f"a sphere needs a finite centre and radius, not {self.center} and {radius}")


@dataclass(frozen=True, init=False, eq=False)
class HalfSpace:
    """The points on a plane through `point` and behind it. `normal` points outwards, to what is left out."""

    point: Float64s
    normal: Float64s

    def __init__(self, point: ArrayLike, normal: ArrayLike) -> None:
        vars(self).update(point=as_point(point, "point"), normal=as_point(normal, "normal"))
        if not (np.isfinite([self.point, self.normal]).all() and self.normal.any()):
            raise ValueError(
                f"a half-space needs a finite point and a finite normal other than zero, not {self.point} "
                f"and {self.normal}"
            )
