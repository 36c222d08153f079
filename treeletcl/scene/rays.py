"""Checking the rays that callers give."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import ArrayLike

from treeletcl.scene.kernels import as_argument
from treeletcl.sources import Array, as_triples
from treeletcl.tree.info import SceneInfo

Rays = ArrayLike | pyopencl.array.Array

_NEAR_VOXELS = 2**27
"""Within this distance of a scene's bounds, TCL_MAX_DISTANCE holds."""


@dataclass(frozen=True)
class RayBatch:
    """Contiguous rays of one float type, all on the host or all on the device. `limits` overrides `limit`."""

    origins: Any
    directions: Any
    limits: Any
    limit: np.floating[Any]

    @classmethod
    def of(cls, origins: Any, directions: Any, t_max: Any, queue: cl.CommandQueue) -> Self:
        """Check shapes and types. The values are checked on the device, which is faster."""
        if any(isinstance(given, pyopencl.array.Array) for given in (origins, directions, t_max)):
            return cls._of_device_arrays(origins, directions, t_max, queue)
        starts, ways = as_triples(origins, "origins"), as_triples(directions, "directions")
        count = len(ways) if len(starts) == 1 else len(starts)
        if len(ways) not in (1, count):
            raise ValueError(f"origins has shape {starts.shape} and directions {ways.shape}; they must match")
        dtype = np.float32 if starts.dtype == ways.dtype == np.float32 else np.float64
        limits = np.asarray(t_max)
        if limits.dtype.kind not in "iuf":
            raise TypeError(f"t_max must hold real numbers, not {limits.dtype}")
        if limits.shape not in ((), (count,)):
            raise ValueError(f"t_max must be one number or have shape ({count},), not {limits.shape}")
        with np.errstate(over="ignore"):
            limits = limits.astype(dtype, order="C", copy=False)
        starts, ways = (
            np.ascontiguousarray(a if len(a) == count else np.broadcast_to(a, (count, 3)), dtype)
            for a in (starts, ways)
        )
        return (
            cls(starts, ways, limits, dtype(np.inf))
            if limits.ndim
            else cls(starts, ways, None, dtype(limits))
        )

    @classmethod
    def _of_device_arrays(cls, origins: Any, directions: Any, t_max: Any, queue: cl.CommandQueue) -> Self:
        arrays = {"origins": origins, "directions": directions} | ({"t_max": t_max} if np.ndim(t_max) else {})
        for name, array in arrays.items():
            if not isinstance(array, pyopencl.array.Array):
                raise TypeError(f"{name} is on the host and other arrays on the device; put all in one place")
            if array.context != queue.context:
                raise ValueError(
                    f"{name} is in another context; make it on scene.queue, or pass its queue to open"
                )
            if array.dtype != origins.dtype or array.dtype not in (np.float32, np.float64):
                raise TypeError(
                    f"{name} holds {array.dtype}; rays on the device are all float32 or all float64"
                )
            if array.shape != (shape := (*origins.shape[:1], *(() if name == "t_max" else (3,)))):
                raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
            as_argument(array, name)
            if array.events:
                cl.enqueue_barrier(queue, wait_for=array.events)
        return cls(
            origins,
            directions,
            arrays.get("t_max"),
            origins.dtype.type(np.inf if "t_max" in arrays else t_max),
        )

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def on_device(self) -> bool:
        return isinstance(self.origins, pyopencl.array.Array)

    def brought_near(self, info: SceneInfo) -> tuple["RayBatch", Array]:
        """Return host rays that start within a kernel's reach, and the time that each has skipped.

        A kernel has rejected one of the rays. If that is for a bad value, this raises and names it.
        """
        origins, directions, limits = (
            np.array(a.get() if isinstance(a, pyopencl.array.Array) else a, np.float64)
            for a in (
                self.origins,
                self.directions,
                np.full(len(self), self.limit) if self.limits is None else self.limits,
            )
        )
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

        far, skipped = is_far(origins), np.zeros(len(self))
        margin = 16 * info.voxel_size
        faces = np.where(directions[far] > 0, info.bounds[0] - margin, info.bounds[1] + margin)
        with np.errstate(all="ignore"):
            entries = np.where(directions[far] == 0, -np.inf, (faces - origins[far]) / directions[far])
            skipped[far] = times = entries.max(axis=1).clip(0)
            origins[far] = np.where(
                entries == times[:, None], faces, origins[far] + times[:, None] * directions[far]
            )
            limits -= skipped
        misses = is_far(origins) | np.isinf(skipped)
        origins[misses], limits[misses], skipped[misses] = info.bounds[0], -1, 0
        return RayBatch(origins, directions, limits, np.float64(np.inf)), skipped
