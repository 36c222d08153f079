"""Sources that have been read, in pieces that wait for the grid to be known."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from treeletcl.builder.scratch import Stored
from treeletcl.sources import Array

SLIVER_POWER = math.log2(3)
"""Halving a thin triangle's long edges makes three, so its work grows with this power of its length."""

_FOLD = 512


@dataclass(frozen=True, eq=False)
class Piece:
    """Voxels or points. With a `base`, `coords` are indices that count from it; else they are positions.

    `bounds` holds the lowest and the highest index or position.
    """

    kind: Literal["voxels", "points"]
    coords: Stored
    base: Array | None
    attributes: dict[str, Stored]
    bounds: Array

    def __len__(self) -> int:
        return len(self.coords)


@dataclass(frozen=True, eq=False)
class MeshPiece:
    """The arrays of a `Mesh`, by their names there.

    Over its triangles, `area` sums the three axis projections, and `reach` the length to SLIVER_POWER.
    """

    arrays: dict[str, Stored]
    bounds: Array
    area: float
    reach: float

    def __len__(self) -> int:
        return len(self.arrays["faces"])

    @property
    def has_color(self) -> bool:
        """Whether anything colours it."""
        return bool(self.arrays.keys() & {"color", "face_color", "texture"})


def bounds_of(triples: Array) -> Array:
    """Return the least and the greatest value of each column, as int64 or float64; NaN where one is NaN."""
    lows = highs = triples
    if len(triples) > _FOLD and triples.flags.c_contiguous:
        # NumPy reduces long rows many times as fast as rows of three.
        rest = len(triples) % _FOLD
        folded = triples[rest:].reshape(-1, 3 * _FOLD)
        lows, highs = (
            np.vstack([triples[:rest], f(folded, axis=0).reshape(-1, 3)]) for f in (np.min, np.max)
        )
    bounds = [[column.min() for column in lows.T], [column.max() for column in highs.T]]
    return np.array(bounds, np.float64 if triples.dtype.kind == "f" else np.int64)


def box_of(corners: Array) -> tuple[Array, Array]:
    """Return each triangle's lowest and highest position."""
    a, b, c = (corners[:, corner, :3] for corner in range(3))
    return np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)


def longest_sides(low: Array, high: Array) -> Array:
    """Return the longest side of each box."""
    x, y, z = (high - low).T
    sides: Array = np.maximum(np.maximum(x, y), z)
    return sides


def projected_areas(corners: Array) -> Array:
    """Return the summed areas of each triangle's three axis projections: about the voxels that it covers."""
    (ax, ay, az), (bx, by, bz) = ((corners[:, i, :3] - corners[:, 0, :3]).T for i in (1, 2))
    areas: Array = (abs(ay * bz - az * by) + abs(az * bx - ax * bz) + abs(ax * by - ay * bx)) / 2
    return areas
