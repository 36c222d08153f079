"""What a writer is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from treeletcl.sources import Voxels

Chunks = Callable[[], Iterator[Voxels]]
"""Each call starts a pass over the voxels. A pass has at least one chunk, if only an empty one, and all
chunks have the same attributes."""


@dataclass(frozen=True)
class Grid:
    """Where the voxels lie in the world."""

    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    voxel_size: float = 1.0
    up: str = "z"
