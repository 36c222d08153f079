"""What a scene's calls return."""

from dataclasses import dataclass
from typing import Any

from treeletcl.sources import Array


@dataclass(frozen=True)
class SceneStats:
    """What streaming has done since the scene was opened, and what it holds now. All 0 before any ray."""

    loads: int = 0
    evictions: int = 0
    bytes_uploaded: int = 0
    passes: int = 0
    kernel_seconds: float = 0.0
    """The device's time in tracing kernels, counted only on a queue with profiling enabled."""
    device_bytes: int = 0
    slot_count: int = 0
    resident_count: int = 0


@dataclass(frozen=True, eq=False)
class Hits:
    """One row a ray: NumPy arrays, or PyOpenCL's where the rays were. For a miss `t` is inf, the rest 0."""

    hit: Any
    t: Any
    voxel: Any
    normal: Any
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Lookup:
    """One row an index: whether a voxel is there, and its attributes, which are 0 where none is."""

    hit: Array
    attributes: dict[str, Array]
