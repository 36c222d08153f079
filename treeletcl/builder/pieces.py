"""Pieces: the arrays of sources that have been read, kept until the grid is known."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from treeletcl.arrays.compiled import as_index, compiled, helper, plain
from treeletcl.arrays.types import Array, Float64s, Int64s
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
    """A placeholder for a scene, until the grid is known and its voxels can be read.

    It has one row, or none if the scene is empty, which gives its attributes' types. For an attribute that is
    being added to the scene, that row is every voxel's value. `base` is added to the scene's indices.
    """

    store: Store


@dataclass(frozen=True, eq=False)
class MeshPiece:
    """The arrays of a `Mesh`, by their names there.

    Over its triangles, `area` sums the three axis projections, and `sliver_work` sums length ** SLIVER_POWER.
    `alpha_cutoff` is 0 if nothing has alpha.
    """

    arrays: dict[str, Stored]
    bounds: Float64s
    area: float
    sliver_work: float
    wrap: tuple[str, str]
    alpha_cutoff: float

    def __len__(self) -> int:
        return len(self.arrays["faces"])

    @property
    def has_color(self) -> bool:
        """Whether anything colours it."""
        return bool(self.arrays.keys() & {"color", "face_color", "texture"})


def gatherable(array: Array) -> Array:
    """Return a mesh's array as `corners_of` takes it: contiguous, and of a type that Numba has."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.require(
        array, np.float64 if dtype.kind == "f" and dtype.itemsize not in (4, 8) else dtype, ["C", "A"]
    )


def corners_of(per_vertex: Array, faces: Array, out: Float64s | None = None) -> Float64s:
    """Return what triangles' vertices hold, by component, corner and triangle, so that loops vectorize."""
    out = np.empty((per_vertex.shape[1], 3, len(faces))) if out is None else out
    per_vertex = per_vertex.view()
    per_vertex.flags.writeable = False  # As a mapped file is, so that one compiled version serves both.
    _gather(per_vertex, plain(faces, np.int64), out)
    return out


@compiled
def _gather(per_vertex: Array, faces: Int64s, corners: Float64s) -> None:
    for triangle in range(len(faces)):
        a, b, c = as_index(faces[triangle, 0]), as_index(faces[triangle, 1]), as_index(faces[triangle, 2])
        for component in range(len(corners)):
            corners[component, 0, triangle] = per_vertex[a, component]
            corners[component, 1, triangle] = per_vertex[b, component]
            corners[component, 2, triangle] = per_vertex[c, component]


class Extents(NamedTuple):
    """The sizes of some triangles."""

    areas: Float64s
    """The sum of each one's three axis projections: about the voxels that it covers."""
    longest_sides: Float64s
    """Of each one's bounding box."""
    summed_sides: Float64s


def extents_of(corners: Float64s) -> Extents:
    """Measure triangles whose first three components are x, y and z."""
    sizes = np.empty((3, corners.shape[2]))
    _measure(plain(corners[:3]), sizes)
    return Extents(*sizes)


@compiled
def _measure(corners: Float64s, sizes: Float64s) -> None:
    xs, ys, zs = corners[0], corners[1], corners[2]
    for i in range(corners.shape[2]):
        (ax, bx, x), (ay, by, y), (az, bz, z) = _edges(xs, i), _edges(ys, i), _edges(zs, i)
        sizes[0, i] = (abs(ay * bz - az * by) + abs(az * bx - ax * bz) + abs(ax * by - ay * bx)) / 2
        sizes[1, i], sizes[2, i] = max(x, y, z), x + y + z


@helper
def _edges(corners: Float64s, triangle: int) -> tuple[float, float, float]:
    """Along one axis: the two edges from the first corner, and the side of the bounding box."""
    a, b, c = corners[0, triangle], corners[1, triangle], corners[2, triangle]
    return b - a, c - a, max(a, b, c) - min(a, b, c)
