"""Where the voxels lie in the world, and where the tree lies among the voxels."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.compiled import compiled, plain
from treeletcl.arrays.groups import group_sizes, group_starts
from treeletcl.arrays.types import Array, Float64s, Int32s, Int64s
from treeletcl.builder.pieces import MeshPiece, Piece
from treeletcl.builder.scratch import mapped
from treeletcl.data.sources import VoxelGrid
from treeletcl.tree import keys as keying
from treeletcl.tree.layout import MAX_DEPTH

MAX_EXTENT = 4**MAX_DEPTH
MAX_INDEX = 2**52
"""Up to here float64 tells neighbouring voxels apart."""
VOXEL_UNITS = 1 << 14
"""A mesh's corners are rounded to this many steps a voxel, so that the rest is exact in integers."""

_ROUNDING = 1e-6
"""Bounds that pass a voxel's face by less than this share of a voxel don't add another layer."""
_MIN_MESH_VOXELS = 1 << 21
_VOXELS_A_TRIANGLE = 32
_MIN_RESOLUTION = 32
_SAMPLE_POINTS = 1 << 14


@dataclass(frozen=True, eq=False)
class Grid:
    """Voxels lie from `low` up to `high`, in a root of level `depth` whose lowest voxel is `corner`."""

    origin: Float64s
    voxel_size: float
    resolution: int | None
    low: Int64s
    high: Int64s
    depth: int
    corner: Int64s

    def indices(self, piece: Piece) -> Int32s:
        """Return the voxel of each item, counted from `corner`."""
        coords = piece.coords[:]
        indices = np.empty((3, len(coords)), np.int32)
        if piece.base is None:
            last = np.full(3, np.inf) if not self.resolution else self.high - 1.0
            grid = np.array([self.origin, self.corner, last], np.float64)
            _locate(plain(coords, np.float64), grid, self.voxel_size, indices)
            return indices.T
        for column, shift, out in zip(coords.T, piece.base - self.corner, indices, strict=True):
            np.add(column, shift, out=out, dtype=np.int64, casting="unsafe")
        return indices.T

    def to_units(self, corners: Float64s) -> None:
        """Turn positions, a row an axis, into 1 / VOXEL_UNITS of a voxel, counted from `corner`."""
        last = (self.high - self.corner) * VOXEL_UNITS - 1
        _to_units(corners, np.array([self.origin, self.corner, last], np.float64), float(self.voxel_size))


@compiled
def _to_units(corners: Float64s, grid: Float64s, voxel_size: float) -> None:
    """`grid` has the origin, the corner and the last unit."""
    for axis in range(3):
        origin, corner, last = grid[0, axis], grid[1, axis], grid[2, axis]
        for i in range(corners.shape[1]):
            corners[axis, i] = min(((corners[axis, i] - origin) / voxel_size - corner) * VOXEL_UNITS, last)


@compiled
def _locate(positions: Float64s, grid: Float64s, voxel_size: float, indices: Int32s) -> None:
    """`grid` has the origin, the corner and the last index."""
    for row in range(len(positions)):
        for axis in range(3):
            index = np.floor((positions[row, axis] - grid[0, axis]) / voxel_size) - grid[1, axis]
            indices[axis, row] = min(index, grid[2, axis])


def choose_grid(pieces: Sequence[Piece | MeshPiece], given: VoxelGrid | None, resolution: int | None) -> Grid:
    """Take the origin and voxel size that are `given`, or else fit the grid to the sources."""
    pieces = [piece for piece in pieces if len(piece)]
    if given:
        origin, voxel_size, resolution = np.array(given.origin), given.voxel_size, None
        spans = [check_indices(_index_bounds(piece, origin, voxel_size)) for piece in pieces]
        low, high = (
            (np.min(spans, (0, 1)), np.max(spans, (0, 1)) + 1) if spans else np.zeros((2, 3), np.int64)
        )
    else:
        bounds = np.vstack([piece.bounds for piece in pieces]).astype(np.float64)
        origin = bounds.min(axis=0)
        with np.errstate(over="ignore"):
            sides = bounds.max(axis=0) - origin
        if not (sides.max() == 0 or 1e-100 < sides.max() < 1e100):
            raise ValueError(f"the sources are {sides.max():g} across; the limits are 1e-100 and 1e100")
        resolution = resolution or _default_resolution(pieces, origin, sides.max())
        voxel_size = float(sides.max()) / resolution or 1.0
        low, high = np.zeros(3, np.int64), np.ceil(sides / voxel_size - _ROUNDING).clip(1).astype(np.int64)
    extent = int((high - low).max())
    if extent > MAX_EXTENT:
        axis = (high - low).argmax()
        first, last = origin[axis] + voxel_size * np.array([low[axis], high[axis]])
        raise ValueError(
            f"the sources span {extent:,} voxels along {'xyz'[axis]}, from {first:.9g} to {last:.9g}, and "
            f"the limit is {MAX_EXTENT:,}; use larger voxels, or remove what lies far from the rest"
        )
    depth = max(1, ((extent - 1).bit_length() + 1) // 2)
    # Round the corner down to the highest power of 4 at which the root still holds all. Aligned blocks in the
    # source then line up with nodes, and become solid.
    corners = low - low % 4 ** np.arange(depth + 1)[::-1, None]
    corner = corners[(corners + 4**depth >= high).argmax(axis=0), range(3)]
    return Grid(origin, voxel_size, resolution, low, high, depth, corner)


def check_indices(bounds: Array) -> Int64s:
    """Return whole numbers as int64, if voxels can have them as indices."""
    if not (bounds.min() >= -MAX_INDEX and bounds.max() < MAX_INDEX):
        raise ValueError(
            f"voxel indices would run from {bounds.min():g} to {bounds.max():g}, and the limit is 2**52 "
            "either way; use larger voxels, or remove what lies far from the rest"
        )
    return bounds.astype(np.int64)


def _index_bounds(piece: Piece | MeshPiece, origin: Float64s, voxel_size: float) -> Array:
    """Return the lowest and the highest voxel index of a piece."""
    if isinstance(piece, Piece) and piece.base is not None:
        return piece.bounds
    with np.errstate(over="ignore"):
        scaled = (piece.bounds - origin) / voxel_size
    span: Array = np.floor(
        scaled if isinstance(piece, Piece) else np.rint(scaled * VOXEL_UNITS) / VOXEL_UNITS
    )
    return span


def _default_resolution(pieces: Sequence[Piece | MeshPiece], origin: Float64s, side: float) -> int:
    """A power of two at which triangles keep their shape, and points on a surface leave few holes."""
    if not side:
        return 1
    if meshes := [piece for piece in pieces if isinstance(piece, MeshPiece)]:
        voxel_count = max(_MIN_MESH_VOXELS, _VOXELS_A_TRIANGLE * sum(map(len, meshes)))
        area = sum(mesh.area for mesh in meshes) / side**2
        power = math.floor(math.log2(voxel_count / max(area, 1 / 64)) / 2)
    else:
        power = _power_for_points([piece for piece in pieces if isinstance(piece, Piece)], origin, side)
    return int(np.clip(2**power, _MIN_RESOLUTION, MAX_EXTENT))


def sample_points(pieces: Sequence[Piece], count: int) -> Array:
    """Return `count` of the pieces' positions, the same ones however they are cut into pieces."""
    edges = np.cumsum([0, *map(len, pieces)])
    picks = np.sort(np.random.default_rng(0).choice(edges[-1], count, replace=False))
    shares = zip(pieces, np.split(picks, picks.searchsorted(edges[1:-1])), edges, strict=False)
    return np.concatenate([mapped(piece.coords)[own - start] for piece, own, start in shares if len(own)])


def _power_for_points(pieces: Sequence[Piece], origin: Float64s, side: float) -> int:
    """Return the exponent of the finest resolution that has two points or more to a voxel.

    Bounds mislead where there are strays, so it counts the voxels of a sample of 1 / 4**k of the points. On a
    surface, four times the points allow twice the resolution, so it then adds k.
    """
    count = sum(map(len, pieces))
    k = (count // _SAMPLE_POINTS).bit_length() // 2
    sample = sample_points(pieces, count >> 2 * k)
    indices = np.minimum((sample - origin) / side * MAX_EXTENT, MAX_EXTENT - 1).astype(np.int64)

    def voxel_starts(power: int) -> Int64s:
        return group_starts(np.sort(keying.encode(indices >> 2 * MAX_DEPTH - power, (power + 1) // 2)))

    powers = range(2 * MAX_DEPTH + 1)
    repeats = group_sizes(voxel_starts(powers[-1]), len(indices))
    # Where points are repeated, the sample has more of the distinct ones than its size says.
    share = max(4.0**-k, float(np.mean(repeats > 1)))
    finest = bisect_right(powers, len(repeats) // 2, key=lambda power: len(voxel_starts(power))) - 1
    return finest + round(-math.log(share, 4))
