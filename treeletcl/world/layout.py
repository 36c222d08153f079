"""One state of a world: its grid, its bounds, and its instances as the numbers that kernels need.

To kernels a world looks like a scene. Its tree space has a grid of its own, whose unit is a power of two no
larger than the finest voxel, unless that would make the world more than 2**26 units wide. A point there is a
whole unit and a float32 offset, which is 50 bits and more across the world.
"""

import math
from dataclasses import dataclass

import numpy as np

from treeletcl.errors import SceneError
from treeletcl.sources import Array
from treeletcl.streaming.interface import FRACTION_BITS
from treeletcl.tree.header import Header
from treeletcl.tree.layout import MIN_TREELET_BYTES, Link
from treeletcl.world.attributes import Kinds, joined
from treeletcl.world.forest import directory_length
from treeletcl.world.models import Models
from treeletcl.world.placements import FREE, Placements, as_rows

MATRIX_BITS = 62
ROWS = {"MATRIX": 0, "MIDDLE": 9, "HALF": 12, "EXPONENT": 15, "MODEL": 16, "KEY": 17}
"""The first row of each part of `Layout.words`."""
_WIDTH_BITS = 26
_MAX_VOXELS = 2.0**46
"""Beyond this many of its finest voxels from the origin, a world's points are vaguer than 1/16 of one."""
_LARGE_FROM = 4
"""Instances this many times the mean size get a subtree of their own, or they would swell many boxes."""


@dataclass(frozen=True)
class Cast:
    """All about a world that moving its instances doesn't change. Arrays have a column for each instance that
    has voxels: its index, its model, and that model's box and voxel size."""

    indices: Array
    rows: slice | Array
    models: Array
    middles: Array
    halves: Array
    voxel_sizes: Array
    kinds: Kinds
    depth: int
    """How many treelets may lie on a ray's way down, but for the topmost. The directory counts whole."""
    totals: dict[str, int]

    @classmethod
    def of(cls, models: Models, placements: Placements) -> "Cast":
        summaries, numbers = models.summaries, placements.models[: placements.end]
        indices = np.flatnonzero((numbers != FREE) & (summaries["half"][numbers, 0] > 0))
        numbers = numbers[indices]
        treelet_bytes = int(summaries["treelet_bytes"].max(initial=MIN_TREELET_BYTES))
        directory = directory_length(len(models.by_number), treelet_bytes)
        totals = {
            "treelet_bytes": treelet_bytes,
            "treelet_count": int(summaries["treelet_count"].sum()) + directory,
            "used_bytes": int(summaries["used_bytes"].sum()),
            "voxel_count": sum(m.header.voxel_count * m.instance_count for m in models.by_number if m),
        }
        middles, halves, sizes = (
            summaries[name].T.take(numbers, axis=-1) for name in ("middle", "half", "voxel_size")
        )
        depth = int(summaries["depth"].max(initial=0)) + directory
        return cls(indices, as_rows(indices), numbers, middles, halves, sizes, models.kinds, depth, totals)


@dataclass(frozen=True)
class Layout:
    """`header` describes the world as a scene, and `bounds` is its box before rounding to the grid.

    `words` has a column of int64 for each instance of `cast`:

    - MATRIX, times 2**(EXPONENT - MATRIX_BITS), takes a step in the world's tree space to one in the model's.
    - MIDDLE and HALF are the instance's box in the world's tree space, with FRACTION_BITS of fraction.
    - MODEL is the model's number in the low half, and the instance's index in the high half.
    - KEY is sorted, and so belongs to no column. Its lowest `column_bits` name one.
    """

    cast: Cast
    header: Header
    bounds: Array
    words: Array

    @property
    def column_bits(self) -> int:
        return len(self.cast.indices).bit_length()

    @classmethod
    def of(cls, cast: Cast, placements: Placements, up: str) -> "Layout":
        words = np.empty((ROWS["KEY"] + 1, len(cast.indices)), np.int64)
        if not len(cast.indices):
            bounds = np.zeros((2, 3))
            return cls(cast, _header(cast, bounds, 1.0, up), bounds, words)
        forward, inverse, gain = (array[..., cast.rows] for array in placements.transforms)
        with np.errstate(all="ignore"):
            middles = np.einsum("ijn,jn->in", forward[:, :3], cast.middles) + forward[:, 3]
            halves = np.einsum("ijn,jn->in", np.abs(forward[:, :3]), cast.halves)
            bounds = np.array([(middles - halves).min(axis=1), (middles + halves).max(axis=1)])
            gain = gain / cast.voxel_sizes
            finest, farthest = 1 / gain.max(), np.abs(bounds).max()
            if not farthest / finest <= _MAX_VOXELS:
                raise SceneError(
                    f"The world reaches {farthest:.3g} from its origin, and instance "
                    f"{cast.indices[gain.argmax()]} has voxels of {finest:.3g}, which float64 cannot tell "
                    f"apart there; the most is {_MAX_VOXELS:.3g} voxels"
                )
        widest = (bounds[1] - bounds[0]).max() * 2.0 ** (1 - _WIDTH_BITS)
        unit = math.ldexp(0.5, math.frexp(max(finest * (1 + 1e-9), widest))[1])
        header = _header(cast, bounds, unit, up)

        exponents = np.frexp(gain * unit)[1]
        scales = np.ldexp(unit / cast.voxel_sizes, MATRIX_BITS - exponents)
        fixed = 2.0**FRACTION_BITS / unit
        middles -= np.multiply(header.corner, unit)[:, None]
        np.multiply(inverse, scales, out=words[:9].reshape(3, 3, -1), casting="unsafe")
        np.multiply(middles, fixed, out=words[9:12], casting="unsafe")
        np.multiply(halves, fixed, out=words[12:15], casting="unsafe")
        words[15], words[16] = exponents, cast.indices << 32 | cast.models
        layout = cls(cast, header, bounds, words)
        words[17] = _sorted_keys(middles, halves, layout.column_bits)
        return layout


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


def _sorted_keys(middles: Array, halves: Array, column_bits: int) -> Array:
    """Each key is a bit for large instances, the Morton code of the middle, and the column."""
    cells = (middles * ((2**20 - 1) / middles.max())).astype(np.int64)
    spread = _SPREAD.take(cells >> 10)
    spread <<= 30
    spread |= _SPREAD.take(cells & 1023)
    sizes = halves.max(axis=0)
    keys: Array = (sizes > _LARGE_FROM * sizes.mean()) << 60 | spread[0] << 2 | spread[1] << 1 | spread[2]
    keys &= -1 << column_bits
    keys |= np.arange(len(keys))
    keys.sort()
    return keys


_SPREAD = np.bitwise_or.reduce([(np.arange(1024) >> bit & 1) << 3 * bit for bit in range(10)])
"""Ten bits, with two zeros between each and the next."""
