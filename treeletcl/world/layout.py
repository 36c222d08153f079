"""One state of a world: its grid, its bounds, and its instances as the numbers that kernels need.

To kernels a world looks like a scene. Its tree space has a grid of its own, whose unit is a power of two no
larger than the finest voxel, unless that would make the world more than 2**26 units wide. A point there is a
whole number of units and a float32 offset, which gives at least 50 bits across the world.
"""

import math
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.types import Float64s, Int32s, Int64s
from treeletcl.errors import SceneError
from treeletcl.tree.header import Header
from treeletcl.tree.layout import MIN_TREELET_BYTES, Link
from treeletcl.world.attributes import Kinds, joined
from treeletcl.world.forest import directory_length
from treeletcl.world.models import Models
from treeletcl.world.placements import Placements
from treeletcl.world.transforms import LANES, describe, measure

_WIDTH_BITS = 26
_MAX_VOXELS = 2.0**46
"""Beyond this many of its finest voxels from the origin, rounding exceeds 1/16 of one."""
_LARGE_FROM = 4
"""Instances this many times the mean size get a subtree of their own, or they would enlarge many boxes."""


@dataclass(frozen=True)
class Contents:
    """What a world holds, apart from where. Moving instances doesn't change it."""

    count: int
    """How many instances have voxels."""
    models: Int32s
    boxes: Float64s
    """These two are as the module `transforms` describes them."""
    kinds: Kinds
    depth: int
    """The depth that the budget must allow for: that of the deepest scene, plus the directory's length."""
    totals: dict[str, int]
    most_counts: tuple[int, int]
    """The most instances, and the most models, that the world has had at once."""

    @classmethod
    def of(cls, models: Models, placements: Placements) -> "Contents":
        summaries, numbers = models.summaries, placements.models[: placements.end + -placements.end % LANES]
        boxes = np.concatenate([summaries["box"], np.zeros((1, 7))])
        treelet_bytes = int(summaries["treelet_bytes"].max(initial=MIN_TREELET_BYTES))
        directory = directory_length(len(models.by_number), treelet_bytes)
        totals = {
            "treelet_bytes": treelet_bytes,
            "treelet_count": int(summaries["treelet_count"].sum()) + directory,
            "used_bytes": int(summaries["used_bytes"].sum()),
            "voxel_count": sum(m.header.voxel_count * m.instance_count for m in models.by_number if m),
        }
        depth = int(summaries["depth"].max(initial=0)) + directory
        count, most_counts = (
            int(np.count_nonzero(boxes[:, 3].take(numbers))),
            (placements.end, len(models.by_number)),
        )
        return cls(
            count,
            numbers.astype(np.int32).reshape(-1, LANES),
            boxes,
            models.kinds,
            depth,
            totals,
            most_counts,
        )


@dataclass(frozen=True)
class WorldLayout:
    """`header` describes the world as a scene, and `bounds` is its box before rounding to the grid.

    It is valid until `placements` changes.
    """

    contents: Contents
    placements: Placements
    header: Header
    bounds: Float64s
    mean_size: float

    @classmethod
    def of(cls, contents: Contents, placements: Placements, up: str) -> "WorldLayout":
        if not contents.count:
            bounds = np.zeros((2, 3))
            return cls(contents, placements, _header(contents, bounds, 1.0, up), bounds, 0.0)
        bounds, total_size, finest, index = measure(placements.transforms, contents.models, contents.boxes)
        if not (farthest := np.abs(bounds).max()) <= _MAX_VOXELS * finest:
            raise SceneError(
                f"The world reaches {farthest:.3g} from its origin, and instance {index} has voxels of "
                f"{finest:.3g}, which float64 cannot tell apart there; the most is {_MAX_VOXELS:.3g} voxels"
            )
        widest = (bounds[1] - bounds[0]).max() * 2.0 ** (1 - _WIDTH_BITS)
        unit = math.ldexp(0.5, math.frexp(max(finest * (1 + 1e-9), widest))[1])
        return cls(
            contents, placements, _header(contents, bounds, unit, up), bounds, total_size / contents.count
        )

    def write(self, words: Int64s, keys: Int64s) -> None:
        """Fill in the blocks of `transforms.describe`, and sort the keys."""
        header, models = self.header, self.contents.models
        (x, y, z), unit = header.corner, header.voxel_size
        grid = (x * unit, y * unit, z * unit), unit, 4.0**header.depth
        blocks = words.reshape(len(models), -1), keys.reshape(-1, LANES)
        large = _LARGE_FROM * self.mean_size
        instances = self.placements.transforms, models, self.contents.boxes
        describe(*instances, np.empty(7 * LANES), *grid, large, len(keys).bit_length(), *blocks)
        keys.sort()


def _header(contents: Contents, bounds: Float64s, unit: float, up: str) -> Header:
    (x, y, z), (last_x, last_y, last_z) = (bounds / unit).tolist()
    low = math.floor(x), math.floor(y), math.floor(z)
    high = math.ceil(last_x), math.ceil(last_y), math.ceil(last_z)
    width = max(end - start for start, end in zip(low, high, strict=True))
    return Header(
        schema=joined(contents.kinds),
        voxel_size=unit,
        up=up,
        depth=width.bit_length() // 2 + 1,
        corner=low,
        low=low,
        high=high,
        root=Link(0, 0, 1, 0),
        page_count=contents.totals["treelet_count"],
        **contents.totals,  # type: ignore[arg-type]
    )
