"""Checking the rays that callers give."""

from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike
from pyopencl.array import Array as DeviceArray

from treeletcl.arguments import buffer_of
from treeletcl.sources import Array, as_triples
from treeletcl.tree.info import SceneInfo

Rays = ArrayLike | DeviceArray

_NEAR_VOXELS = 2**27
"""Within this distance of a scene's bounds, TCL_MAX_DISTANCE holds."""
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_NO_LIMIT: dict[np.dtype[Any], np.floating[Any]] = {
    _FLOAT32: np.float32(np.inf),
    _FLOAT64: np.float64(np.inf),
}


class RayBatch(NamedTuple):
    """Contiguous float arrays, with a row a ray or one for all. `limits` overrides `limit`, in its type."""

    ray_count: int
    origins: Any
    directions: Any
    limits: Any
    limit: np.floating[Any]
    on_device: bool
    """Whether any of the arrays is PyOpenCL's."""

    @classmethod
    def of(cls, origins: Any, directions: Any, t_max: Any, queue: cl.CommandQueue) -> Self:
        """Check shapes and types. The values are checked on the device, which is faster."""
        given = ("origins", origins), ("directions", directions), ("t_max", t_max)
        on_device = {name: array for name, array in given if isinstance(array, DeviceArray)}
        origins, directions = _triples(origins, "origins"), _triples(directions, "directions")
        count = len(directions) if len(origins) == 1 else len(origins)
        if len(directions) not in (1, count):
            raise ValueError(
                f"origins has shape {origins.shape} and directions {directions.shape}; they must match"
            )
        limits = t_max if "t_max" in on_device else np.asarray(t_max)
        if limits.dtype.kind not in "iuf":
            raise TypeError(f"t_max must hold real numbers, not {limits.dtype}")
        if limits.shape not in ((), (count,)):
            raise ValueError(f"t_max must be one number or have shape ({count},), not {limits.shape}")
        deciding = [array.dtype for array in on_device.values()] or [origins.dtype, directions.dtype]
        dtype = _FLOAT32 if deciding.count(_FLOAT32) == len(deciding) else _FLOAT64
        for name, array in on_device.items():
            _accept(array, name, dtype, queue)
        origins, directions = _unrounded(origins, dtype), _unrounded(directions, dtype)
        if t_max is np.inf:
            return cls(count, origins, directions, None, _NO_LIMIT[dtype], bool(on_device))
        limits = _converted(limits, dtype)
        if limits.shape:
            return cls(count, origins, directions, limits, _NO_LIMIT[dtype], bool(on_device))
        return cls(count, origins, directions, None, dtype.type(_on_host(limits)), bool(on_device))

    @property
    def arrays(self) -> list[Any]:
        return [self.origins, self.directions, self.limits]

    def brought_near(self, info: SceneInfo) -> tuple["RayBatch", Array]:
        """Return host rays that start within a kernel's reach, and the time that each has skipped.

        A kernel has rejected one of the rays. If that is for a bad value, this raises and names it.
        """
        origins, directions = (
            np.broadcast_to(_on_host(a), (self.ray_count, 3)).copy() for a in self.arrays[:2]
        )
        limits = np.full(self.ray_count, _on_host(self.limit if self.limits is None else self.limits))
        for name, values, is_bad, fault in (
            ("origins", origins, ~np.isfinite(origins).all(axis=1), "is not finite"),
            ("directions", directions, ~np.isfinite(directions).all(axis=1), "is not finite (NaN or inf)"),
            ("directions", directions, ~directions.any(axis=1), "is zero"),
            ("t_max", limits, np.isnan(limits), "is NaN"),
        ):
            if is_bad.any():
                raise ValueError(f"{name}[{is_bad.argmax()}] {fault}: {values[is_bad.argmax()]}")

        def is_far(points: Array) -> Array:
            reach = _NEAR_VOXELS * info.voxel_size
            far: Array = ~((points > info.bounds[0] - reach) & (points < info.bounds[1] + reach)).all(axis=1)
            return far

        far, skipped = is_far(origins), np.zeros(self.ray_count)
        margin = 16 * info.voxel_size
        faces = np.where(directions[far] > 0, info.bounds[0] - margin, info.bounds[1] + margin)
        with np.errstate(all="ignore"):
            entries = np.where(directions[far] == 0, -np.inf, (faces - origins[far]) / directions[far])
            skipped[far] = times = entries.max(axis=1).clip(0)
            origins[far] = np.where(
                entries == times[:, None], faces, origins[far] + times[:, None] * directions[far]
            )
            # t_max bounds the time as reported, which is rounded after `skipped` is added.
            given = limits.astype(self.limit.dtype)
            limits = limits - skipped + np.where(skipped > 0, np.nan_to_num(np.spacing(given)) / 2, 0)
            rounds_up = (limits + skipped).astype(given.dtype) > given
            limits[rounds_up] = np.nextafter(limits[rounds_up], -np.inf)
        misses = is_far(origins) | np.isinf(skipped)
        origins[misses], limits[misses], skipped[misses] = info.bounds[0], -1, 0
        return RayBatch(self.ray_count, origins, directions, limits, _NO_LIMIT[_FLOAT64], False), skipped


def _on_host(array: Any) -> Array:
    return np.asarray(array.get() if isinstance(array, DeviceArray) else array, np.float64)


def _triples(array: Any, name: str) -> Any:
    if not isinstance(array, DeviceArray):
        return as_triples(array, name)
    if array.shape[-1:] != (3,) or array.ndim > 2:
        raise ValueError(f"{name} must have shape (n, 3), not {array.shape}")
    return array if array.ndim == 2 else array[None]


def _converted(array: Any, dtype: np.dtype[Any]) -> Any:
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def _unrounded(array: Any, dtype: np.dtype[Any]) -> Any:
    """As `_converted`, but float64 where float32 would round, as it would a map coordinate by decimetres."""
    converted = _converted(array, dtype)
    if dtype in (array.dtype, _FLOAT64) or (converted == array).all():
        return converted
    return _converted(array, _FLOAT64)


def _accept(array: DeviceArray, name: str, dtype: np.dtype[Any], queue: cl.CommandQueue) -> None:
    """Check an array on the device, and have the queue wait for whatever still fills it."""
    if array.context != queue.context:
        raise ValueError(f"{name} is in another context; make it on scene.queue, or pass its queue to open")
    if array.dtype != dtype:
        raise TypeError(f"{name} holds {array.dtype}; rays on the device are all float32 or all float64")
    buffer_of(array, name)
    if array.events:
        cl.enqueue_barrier(queue, wait_for=array.events)
