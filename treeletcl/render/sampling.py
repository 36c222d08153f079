"""Sampling a scene's values for a colour map's default limits. No camera or pool affects the result."""

import math

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.data.filters import Filter
from treeletcl.render.camera import Camera
from treeletcl.scene import Scene
from treeletcl.scene.traced import Traced

_PROBE_SIZE = (32, 32)
_LATTICE_SIDE = 24


def sample_values(scene: Traced, attribute: str, looks_inside: bool, where: Filter | None) -> Array:
    """Return an attribute's finite first components, from some outer voxels and perhaps inner ones."""
    found = []
    for azimuth, elevation in ((0, 90), (30, 25), (210, -25)):
        camera = Camera.framing(scene, azimuth, elevation, orthographic=True)
        hits = scene.cast(*(rays := camera.rays(_PROBE_SIZE, scene.info.up)), where=where)
        found.append(hits.attributes[attribute][hits.hit])
        if looks_inside and not isinstance(scene, Scene):
            found.append(scene.cast_all(rays[0][::7], rays[1][::7], where=where).attributes[attribute])
    if looks_inside and isinstance(scene, Scene):
        low, high = scene.info.voxel_bounds
        fractions = (np.indices((_LATTICE_SIDE,) * 3).reshape(3, -1).T + 0.5) / _LATTICE_SIDE
        inside = scene.lookup(low + (fractions * (high - low)).astype(np.int64), where)
        found.append(inside.attributes[attribute][inside.hit])
    if (
        sum(map(len, found)) < 100
        and isinstance(scene, Scene)
        and where is None  # Listing what a filter keeps could read the whole scene.
        and (voxels := next(scene.iter_voxels(), None))
    ):
        found.append(voxels.attributes[attribute])
    values = np.concatenate(found)
    values = values.ravel()[:: math.prod(values.shape[1:])]
    finite: Array = values[np.isfinite(values)]
    return finite


def usual_limits(values: Array, outliers: float) -> tuple[float, float]:
    """Return the range of a sample, without `outliers` percent at each end if that leaves any."""
    for share in (outliers, 0) if len(values) else ():
        low, high = np.percentile(values.astype(np.float64), (share, 100 - share))
        if low < high:
            return float(low), float(high)
    value = float(values[0]) if len(values) else 0.0
    return value - max(abs(value), 1), value + max(abs(value), 1)
