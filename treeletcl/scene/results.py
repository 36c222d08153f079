"""What a scene's calls return."""

from dataclasses import dataclass
from typing import Any

from treeletcl.sources import Array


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
