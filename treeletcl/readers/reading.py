"""What a reader is asked for, what it returns, and how it reads a stretch of its file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from treeletcl.data.crs import System
from treeletcl.data.sources import Chunk, VoxelGrid
from treeletcl.process.threads import in_parts
from treeletcl.system import open_file, read_at

Axis = Literal["x", "y", "z"]

_LEAST_SHARED_BYTES = 1 << 21


def read_span(path: Path, start: int, size: int) -> memoryview:
    """Return `size` bytes of a file from `start`, or as many as it has. Threads share a large read."""
    data = np.empty(max(0, min(size, path.stat().st_size - start)), np.uint8)

    def read(part: slice) -> None:
        if read_at(file, start + part.start, data[part]) < part.stop - part.start:
            raise ValueError("it was cut short while it was read")

    with open_file(path, "rb") as file:
        in_parts(read, len(data), _LEAST_SHARED_BYTES)
    return data.data


class NoSuchAttribute(ValueError):
    """A file lacks attributes that were asked for."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = set(names)


@dataclass(frozen=True)
class Request:
    """The options of `open_source`."""

    attributes: tuple[str, ...] = ()
    columns: str | None = None
    voxel_size: float | None = None
    resolution: int | None = None
    threshold: float | None = None
    color_depth: int | None = None

    def check(self, available: Iterable[str] = ()) -> None:
        """Refuse an attribute that is not among those that the file has."""
        names = list(available)
        if missing := [name for name in self.attributes if name not in names]:
            others = f"it has {', '.join(names)}" if names else "it can give colour only"
            raise NoSuchAttribute(f"there is no attribute {missing[0]!r}; {others}", missing)


def checked_grid(
    origin: Any = (0, 0, 0), voxel_size: Any = 1, up: Any = "z"
) -> tuple[tuple[float, float, float], float, Axis]:
    """Return the grid that a file records, once it is known to be one."""
    try:
        grid = VoxelGrid(origin, voxel_size, up)
        if grid.up:
            return grid.origin, grid.voxel_size, up
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"its grid is impossible: origin {origin}, voxel_size {voxel_size}, up {up!r}")


@dataclass
class Findings:
    """What a reader learns only from a file's content, and fills in as it goes."""

    color_depth: int | None = None
    """The value of white, unless the colours' type says it."""
    integers: set[str] = field(default_factory=set)
    """Attributes whose values are whole, even if they come as floats so that NaN can mark missing ones."""
    skipped_count: int = 0
    """The rows that hold coordinates and are no points: totals, and points that are commented out."""


@dataclass(frozen=True)
class Reading:
    """A source file whose header has been read."""

    kind: Literal["voxels", "points", "mesh"]
    up: Axis
    read: Callable[[int], Iterator[Chunk]] = field(repr=False)
    origin: tuple[float, float, float] | None = None
    """With `voxel_size`, the grid of a file of voxels; None for points and meshes."""
    voxel_size: float | None = None
    count: int | None = None
    """Voxels, points or faces, where the header tells. For progress only."""
    companions: tuple[Path, ...] = ()
    """The other files that are read: materials, textures, buffers."""
    system: System = field(default_factory=System)
    """What the file says of its coordinates. Chunks hold them as they are stored."""
    findings: Findings = field(default_factory=Findings)

    def chunks(self, max_items: int = 1 << 20) -> Iterator[Chunk]:
        """Read the file from its start. No chunk is empty.

        Voxels and points come at most `max_items` at a time, all with the same attributes and dtypes, except
        that points whose colour is missing come without one.
        A mesh comes whole, as one Mesh for each material or primitive.
        """
        if max_items < 1:
            raise ValueError(f"max_items is {max_items}; it must be at least 1")
        return self.read(max_items)
