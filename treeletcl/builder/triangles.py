"""Meshes as jobs for the voxelizer: triangles on the grid, none too large and not too many at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from treeletcl.builder.grid import VOXEL_UNITS, Grid
from treeletcl.builder.pieces import MeshPiece, projected_areas
from treeletcl.builder.scratch import Stored, mapped
from treeletcl.sources import Array

FRACTION_BITS = 8
"""Colours and places in a texture are kept to this many binary places."""

_LONGEST_EDGE = 2**23 - 2
"""In units, along any axis: as much as the kernel's 64-bit products allow, less the rounding of two ends."""
_TRIANGLES_AT_ONCE = 1 << 15
_MOST_REPEATS = 1 << 20


@dataclass(frozen=True, eq=False)
class Triangles:
    """`corners` is (n, 3, 8) int64, as the kernel's Corner. They make about `record_count` records."""

    corners: Stored
    texture: Stored | None
    has_color: bool
    record_count: int


def triangle_jobs(mesh: MeshPiece, grid: Grid, record_count: int) -> Iterator[Triangles]:
    """Yield a mesh's triangles, for about `record_count` records at a time."""
    for start in range(0, len(mesh), _TRIANGLES_AT_ONCE):
        for corners in _split(_corners(mesh, slice(start, start + _TRIANGLES_AT_ONCE), grid)):
            totals = expected_records(corners).cumsum()
            steps = totals.searchsorted(np.arange(record_count, totals[-1], record_count))
            for begin, end in itertools.pairwise(np.unique([0, *steps, len(corners)])):
                count = int(totals[end - 1] - (totals[begin - 1] if begin else 0))
                rounded = np.rint(corners[begin:end]).astype(np.int64)
                yield Triangles(rounded, mesh.arrays.get("texture"), mesh.has_color, count)


def expected_records(corners: Array) -> Array:
    """Return how many voxels each triangle touches, on average over where it might lie."""
    x, y, z = _sides(corners).T
    counts: Array = projected_areas(corners) / VOXEL_UNITS**2 + (x + y + z) / VOXEL_UNITS + 1
    return counts


def box_of(corners: Array) -> tuple[Array, Array]:
    """Return each triangle's lowest and highest position."""
    a, b, c = (corners[:, corner, :3] for corner in range(3))
    return np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)


def _sides(corners: Array) -> Array:
    low, high = box_of(corners)
    sides: Array = high - low
    return sides


def _corners(mesh: MeshPiece, rows: slice, grid: Grid) -> Array:
    arrays = mesh.arrays
    faces = arrays["faces"][rows]
    corners = np.zeros((len(faces), 3, 8))
    corners[..., :3] = grid.units(mapped(arrays["vertices"]).take(faces, axis=0))
    if not mesh.has_color:
        return corners
    colors = mapped(arrays["color"]).take(faces, axis=0) if "color" in arrays else 255
    shade = arrays["face_color"][rows][:, None] / 255 if "face_color" in arrays else 1.0
    corners[..., 3:6] = colors * (shade * 2.0**FRACTION_BITS)
    if "texture" in arrays:
        height, width, _ = arrays["texture"].shape
        uv = np.nan_to_num(mapped(arrays["uv"]).take(faces, axis=0), posinf=0, neginf=0) * (1, -1)
        uv -= np.floor(np.minimum(np.minimum(uv[:, 0], uv[:, 1]), uv[:, 2]))[:, None]
        # A corner on the image's far side, as at u = 1, still belongs to its last texel.
        texels = uv.clip(0, _MOST_REPEATS) * (width << FRACTION_BITS, height << FRACTION_BITS)
        corners[..., 6:] = (texels - 1).clip(0)
    return corners


def _split(corners: Array) -> Iterator[Array]:
    """Halve edges until none is too long. Triangles that share an edge cut it alike, so no crack opens."""
    stack = [corners]
    while stack:
        corners = stack.pop()
        x, y, z = (_sides(corners) > _LONGEST_EDGE).T
        is_large = x | y | z
        if not is_large.any():
            yield corners
            continue
        if not is_large.all():
            yield corners[~is_large]
        large = corners[is_large]
        longest = abs(large[:, (1, 2, 0), :3] - large[..., :3]).max(axis=2).argmax(axis=1)
        a, b, c = (large[np.arange(len(large)), (longest + step) % 3] for step in range(3))
        middle = (a + b) / 2
        halves = np.stack([a, middle, c, middle, b, c], axis=1).reshape(-1, 3, 8)
        stack += np.array_split(halves, -(-len(halves) // (_TRIANGLES_AT_ONCE // 4)))[::-1]
