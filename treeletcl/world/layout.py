"""One state of a world: its grid, its bounds, and its instances as the numbers that kernels need.

To kernels a world looks like a scene. Its tree space has a grid of its own, whose unit is a power of two no
larger than the finest voxel, unless that would make the world more than 2**26 units wide. A point there is a
whole unit and a float32 offset, which is 50 bits and more across the world.
"""

import math
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.errors import SceneError
from treeletcl.tree.header import Header
from treeletcl.tree.layout import MIN_TREELET_BYTES, Link
from treeletcl.world.attributes import Kinds, joined
from treeletcl.world.forest import directory_length
from treeletcl.world.models import Models
from treeletcl.world.placements import FREE, Placements
from treeletcl.world.transforms import describe, measure

_WIDTH_BITS = 26
_MAX_VOXELS = 2.0**46
"""Beyond this many of its finest voxels from the origin, a world's points are vaguer than 1/16 of one."""
_LARGE_FROM = 4
"""Instances this many times the mean size get a subtree of their own, or they would swell many boxes."""


@dataclass(frozen=True)
class Cast:
    """All about a world that moving its instances doesn't change.

    `indices` and `models` list the instances that have voxels. `boxes` has a row for each model.
    """

    indices: Array
    models: Array
    boxes: Array
    kinds: Kinds
    depth: int
    """How many treelets may lie on a ray's way down, but for the topmost. The directory counts whole."""
    totals: dict[str, int]

    @classmethod
    def of(cls, models: Models, placements: Placements) -> "Cast":
        summaries, numbers = models.summaries, placements.models[: placements.end]
        boxes = summaries["box"].copy()
        indices = np.flatnonzero((numbers != FREE) & (boxes[numbers, 3] > 0))
        treelet_bytes = int(summaries["treelet_bytes"].max(initial=MIN_TREELET_BYTES))
        directory = directory_length(len(models.by_number), treelet_bytes)
        totals = {
            "treelet_bytes": treelet_bytes,
            "treelet_count": int(summaries["treelet_count"].sum()) + directory,
            "used_bytes": int(summaries["used_bytes"].sum()),
            "voxel_count": sum(m.header.voxel_count * m.instance_count for m in models.by_number if m),
        }
        depth = int(summaries["depth"].max(initial=0)) + directory
        return cls(indices, numbers[indices], boxes, models.kinds, depth, totals)


@dataclass(frozen=True)
class WorldLayout:
    """`header` describes the world as a scene, and `bounds` is its box before rounding to the grid.

    It holds until `placements` changes.
    """

    cast: Cast
    placements: Placements
    header: Header
    bounds: Array
    mean_size: float

    @property
    def row_bits(self) -> int:
        """So many of a key's lowest bits are its instance's row."""
        return len(self.cast.indices).bit_length()

    @classmethod
    def of(cls, cast: Cast, placements: Placements, up: str) -> "WorldLayout":
        if not len(cast.indices):
            bounds = np.zeros((2, 3))
            return cls(cast, placements, _header(cast, bounds, 1.0, up), bounds, 0.0)
        bounds = np.array([[np.inf] * 3, [-np.inf] * 3])
        finest, index, mean_size = measure(
            placements.transforms, cast.indices, cast.models, cast.boxes, bounds
        )
        if not (farthest := np.abs(bounds).max()) <= _MAX_VOXELS * finest:
            raise SceneError(
                f"The world reaches {farthest:.3g} from its origin, and instance {index} has voxels of "
                f"{finest:.3g}, which float64 cannot tell apart there; the most is {_MAX_VOXELS:.3g} voxels"
            )
        widest = (bounds[1] - bounds[0]).max() * 2.0 ** (1 - _WIDTH_BITS)
        unit = math.ldexp(0.5, math.frexp(max(finest * (1 + 1e-9), widest))[1])
        return cls(cast, placements, _header(cast, bounds, unit, up), bounds, mean_size)

    def write(self, words: Array) -> None:
        """Fill int64 `words` with those of each instance, and then with the sorted keys."""
        cast, header = self.cast, self.header
        instances = self.placements.transforms, cast.indices, cast.models, cast.boxes
        grid = np.multiply(header.corner, header.voxel_size), header.voxel_size, 4.0**header.depth
        describe(*instances, *grid, _LARGE_FROM * self.mean_size, self.row_bits, words)
        words[-len(cast.indices) :].sort()


def _header(cast: Cast, bounds: Array, unit: float, up: str) -> Header:
    (x, y, z), (last_x, last_y, last_z) = (bounds / unit).tolist()
    low = math.floor(x), math.floor(y), math.floor(z)
    high = math.ceil(last_x), math.ceil(last_y), math.ceil(last_z)
    width = max(end - start for start, end in zip(low, high, strict=True))
    return Header(
        schema=joined(cast.kinds),
        voxel_size=unit,
        up=up,
        depth=width.bit_length() // 2 + 1,
        corner=low,
        low=low,
        high=high,
        root=Link(0, 0, 1, 0),
        page_count=cast.totals["treelet_count"],
        **cast.totals,  # type: ignore[arg-type]
    )
