"""Sources that have been read, in pieces that wait for the grid to be known."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.builder.scratch import Stored
from treeletcl.tree.store import Store

SLIVER_POWER = math.log2(3)
"""Halving a thin triangle's long edges makes three, so its work grows with this power of its length."""


@dataclass(frozen=True, eq=False)
class Piece:
    """Voxels or points. With a `base`, `coords` are indices that count from it; else they are positions.

    `bounds` holds the lowest and the highest index or position. With a `level`, each voxel is the lowest of a
    solid cube of 4**level a side, which is a cell of the tree and overlaps nothing else.
    """

    kind: Literal["voxels", "points"]
    coords: Stored
    base: Array | None
    attributes: dict[str, Stored]
    bounds: Array
    level: int = 0

    def __len__(self) -> int:
        return len(self.coords)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScenePiece(Piece):
    """Stands for a scene, with one row unless that is empty, until the grid is known and it can be read.

    `base` is added to the scene's indices. An attribute that the scene lacks has its row for every voxel.
    """

    store: Store


@dataclass(frozen=True, eq=False)
class MeshPiece:
    """The arrays of a `Mesh`, by their names there.

    Over its triangles, `area` sums the three axis projections, and `reach` the length to SLIVER_POWER.
    `alpha_cutoff` is 0 if nothing has alpha.
    """

    arrays: dict[str, Stored]
    bounds: Array
    area: float
    reach: float
    wrap: tuple[str, str]
    alpha_cutoff: float

    def __len__(self) -> int:
        return len(self.arrays["faces"])

    @property
    def has_color(self) -> bool:
        """Whether anything colours it."""
        return bool(self.arrays.keys() & {"color", "face_color", "texture"})


def corners_of(per_vertex: Array, faces: Array) -> Array:
    """Return what triangles' vertices hold as float64, by component, corner and triangle.

    In that order NumPy works along long rows.
    """
    return np.ascontiguousarray(per_vertex.take(faces.T, axis=0).transpose(2, 0, 1), np.float64)


def sides_of(corners: Array) -> Array:
    """Return the sides of the triangles' boxes, a row an axis."""
    sides: Array = np.ptp(corners[:3], axis=1)
    return sides


def projected_areas(corners: Array) -> Array:
    """Return the summed areas of each triangle's three axis projections: about the voxels that it covers."""
    (ax, ay, az), (bx, by, bz) = (corners[:3, corner] - corners[:3, 0] for corner in (1, 2))
    areas: Array = (abs(ay * bz - az * by) + abs(az * bx - ax * bz) + abs(ax * by - ay * bx)) / 2
    return areas
