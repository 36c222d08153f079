"""Rays that a kernel has rejected: raising for invalid ones, and moving distant origins nearer."""

import numpy as np

from treeletcl.arrays.types import Array, Bools, Float64s
from treeletcl.scene.batches import QueryItems
from treeletcl.tree.info import SceneInfo

_NEAR_VOXELS = 2**27
"""An origin within this many voxels of a scene's bounds is within the kernels' TCL_MAX_DISTANCE."""


def is_far(points: Array, info: SceneInfo) -> Bools:
    """Return which points may lie beyond a kernel's reach."""
    reach = _NEAR_VOXELS * info.voxel_size
    far: Bools = ~((points > info.bounds[0] - reach) & (points < info.bounds[1] + reach)).all(axis=1)
    return far


def brought_near(rays: QueryItems, info: SceneInfo) -> tuple[QueryItems, Float64s]:
    """Return host rays that start within a kernel's reach, and the time that each has skipped.

    A kernel has rejected one of the rays. If that is for a bad value, this raises and names it.
    """
    origins, directions, limits, starts = rays.on_host().values()
    rays.refuse("origins", origins, ~np.isfinite(origins).all(axis=1), "is not finite")
    rays.refuse("directions", directions, ~np.isfinite(directions).all(axis=1), "is not finite (NaN or inf)")
    rays.refuse("directions", directions, ~directions.any(axis=1), "is zero")
    rays.refuse("t_max", limits, np.isnan(limits), "is NaN")
    rays.refuse("t_min", starts, ~(starts >= 0), "is negative or NaN")

    far, skipped = is_far(origins, info), np.zeros(rays.item_count)
    margin = 16 * info.voxel_size
    faces = np.where(directions[far] > 0, info.bounds[0] - margin, info.bounds[1] + margin)
    with np.errstate(all="ignore"):
        entries = np.where(directions[far] == 0, -np.inf, (faces - origins[far]) / directions[far])
        skipped[far] = times = entries.max(axis=1).clip(0)
        origins[far] = np.where(
            entries == times[:, None], faces, origins[far] + times[:, None] * directions[far]
        )
        # t_max bounds the time as reported, which is rounded after `skipped` is added.
        given = limits.astype(rays.dtype)
        limits = limits - skipped + np.where(skipped > 0, np.nan_to_num(np.spacing(given)) / 2, 0)
        rounds_up = (limits + skipped).astype(given.dtype) > given
        limits[rounds_up] = np.nextafter(limits[rounds_up], -np.inf)
    misses = is_far(origins, info) | np.isinf(skipped)
    origins[misses], limits[misses], skipped[misses] = info.bounds[0], -1, 0
    numbers = {"t_max": limits, "t_min": (starts - skipped).clip(0)}
    return QueryItems(
        rays.shape, {"origins": origins, "directions": directions}, numbers, limits.dtype, None
    ), skipped
