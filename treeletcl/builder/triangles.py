"""Meshes as jobs for the voxelizer: triangles on the grid, none too large and not too many at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.builder.grid import VOXEL_UNITS, Grid
from treeletcl.builder.pieces import SLIVER_POWER, MeshPiece, corners_of, projected_areas, sides_of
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
    """Triangles that make about `record_count` records.

    `corners` is int64, by component, corner and triangle. The components are those of the kernel's Corner,
    or with no colour just the first three.
    """

    corners: Stored
    texture: Stored | None
    record_count: int


def triangle_jobs(meshes: Sequence[MeshPiece], grid: Grid, record_count: int) -> Iterator[Triangles]:
    """Yield the meshes' triangles, for about `record_count` records at a time. Small meshes share a job."""
    groups: dict[tuple[int, bool], list[MeshPiece]] = {}
    for mesh in meshes:
        groups.setdefault((id(mesh.arrays.get("texture")), mesh.has_color), []).append(mesh)
    for alike in groups.values():
        for corners in itertools.chain.from_iterable(map(_split, _blocks(alike, grid))):
            # This is how many voxels a triangle touches, on average over where it might lie.
            counts = (
                projected_areas(corners) / VOXEL_UNITS**2 + sides_of(corners).sum(axis=0) / VOXEL_UNITS + 1
            )
            totals = counts.cumsum()
            steps = totals.searchsorted(np.linspace(0, totals[-1], int(totals[-1] / record_count) + 1, False))
            for start, stop in itertools.pairwise(np.unique([*steps, len(counts)])):
                rounded = np.rint(corners[..., start:stop]).astype(np.int64, order="C")
                yield Triangles(rounded, alike[0].arrays.get("texture"), int(counts[start:stop].sum()))


def expected_records(meshes: Sequence[MeshPiece], voxel_size: float) -> float:
    """Return roughly how many records meshes make."""
    area, reach = np.sum([(0, 0), *((mesh.area, mesh.reach) for mesh in meshes)], axis=0)
    longest = _LONGEST_EDGE / VOXEL_UNITS
    with np.errstate(all="ignore"):
        slivers = np.fmax(reach / np.float64(voxel_size * longest) ** SLIVER_POWER * longest, 0)
        return float(sum(map(len, meshes)) + area / voxel_size / voxel_size + slivers)


def rim_hash(corners: Array) -> int:
    """Hash triangles' edges so that pairs cancel: over a closed surface, the exclusive or of all is 0."""
    vertices = _mixed(_mixed(_mixed(corners[0]) + corners[1]) + corners[2])
    following = vertices[[1, 2, 0]]
    return int(np.bitwise_xor.reduce(_mixed(vertices + following)[vertices != following], initial=0))


def _mixed(numbers: Array) -> Array:
    scrambled: Array = (numbers + 1) * 0x5851F42D4C957F2D
    scrambled ^= scrambled >> 29
    return scrambled


def _blocks(meshes: Sequence[MeshPiece], grid: Grid) -> Iterator[Array]:
    parts: list[Array] = []
    count = 0
    for mesh in meshes:
        for start in range(0, len(mesh), _TRIANGLES_AT_ONCE):
            parts.append(_corners(mesh, slice(start, start + _TRIANGLES_AT_ONCE), grid))
            if (count := count + parts[-1].shape[2]) >= _TRIANGLES_AT_ONCE:
                yield np.concatenate(parts, axis=2)
                parts, count = [], 0
    if parts:
        yield np.concatenate(parts, axis=2)


def _corners(mesh: MeshPiece, rows: slice, grid: Grid) -> Array:
    arrays = mesh.arrays
    faces = arrays["faces"][rows]
    positions = corners_of(mapped(arrays["vertices"]), faces)
    grid.to_units(positions)
    if not mesh.has_color:
        return positions
    corners = np.zeros((8, 3, len(faces)))
    corners[:3] = positions
    corners[3:6] = corners_of(mapped(arrays["color"]), faces) if "color" in arrays else 255
    corners[3:6] *= 2**FRACTION_BITS * (
        arrays["face_color"][rows].T[:, None] / 255 if "face_color" in arrays else 1
    )
    if "texture" in arrays:
        height, width, _ = arrays["texture"].shape
        u, v = np.nan_to_num(corners_of(mapped(arrays["uv"]), faces), posinf=0, neginf=0)
        for out, place, size in zip(corners[6:], (u, -v), (width, height), strict=True):
            repeats = np.minimum(place - np.floor(place.min(axis=0)), _MOST_REPEATS)
            # A corner on the image's far side, as at u = 1, still belongs to its last texel.
            np.maximum(repeats * (size << FRACTION_BITS) - 1, 0, out=out)
    return corners


def _split(corners: Array) -> Iterator[Array]:
    """Halve edges until none is too long. Triangles that share an edge cut it alike, so no crack opens."""
    stack = [corners]
    while stack:
        corners = stack.pop()
        is_large = sides_of(corners).max(axis=0) > _LONGEST_EDGE
        if not is_large.any():
            yield corners
            continue
        if not is_large.all():
            yield corners.compress(~is_large, axis=2)
        large = corners.compress(is_large, axis=2)
        longest = abs(large[:3, [1, 2, 0]] - large[:3]).max(axis=0).argmax(axis=0)
        a, b, c = (large[:, (longest + step) % 3, np.arange(len(longest))] for step in range(3))
        middle = (a + b) / 2
        halves = np.stack([np.stack([a, middle, c], 1), np.stack([middle, b, c], 1)], 3).reshape(
            len(a), 3, -1
        )
        stack += np.array_split(halves, 1 + halves.shape[2] // (_TRIANGLES_AT_ONCE // 4), axis=2)[::-1]
