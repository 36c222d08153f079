"""What a scene's calls return: NumPy arrays, or PyOpenCL's where the call was given any."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Hits:
    """One row a ray. For a miss `t` is inf, and the rest 0.

    Only a world's hits have `instance`: its index, or -1. Their `voxel` is an index in that instance's scene,
    and their `normal` a float32 unit vector in the world.
    """

    hit: Any
    t: Any
    voxel: Any
    normal: Any
    attributes: dict[str, Any]
    instance: Any = None


@dataclass(frozen=True, eq=False)
class Crossings:
    """Ray i, counted in C order, has the rows from ``offsets[i]`` up to ``offsets[i + 1]``, nearest first.

    Equal voxels one after another may share a row, whose `voxel` is then the first of them.
    """

    offsets: Any
    t_in: Any
    t_out: Any
    voxel: Any
    attributes: dict[str, Any]
    instance: Any = None


@dataclass(frozen=True, eq=False)
class Lookup:
    """One row an index: whether a voxel is there, and its attributes, which are 0 where none is."""

    hit: Any
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Nearest:
    """One row a point. `distance` is to the voxel's box, and 0 inside it. For a miss it is inf."""

    hit: Any
    distance: Any
    voxel: Any
    attributes: dict[str, Any]
