"""Meshes as jobs for the voxelizer: triangles on the grid, none too large and not too many at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.builder.grid import VOXEL_UNITS, Grid
from treeletcl.builder.pieces import SLIVER_POWER, MeshPiece, box_of, longest_sides, projected_areas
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


def triangle_jobs(meshes: Sequence[MeshPiece], grid: Grid, record_count: int) -> Iterator[Triangles]:
    """Yield the meshes' triangles, for about `record_count` records at a time. Small meshes share a job."""
    for _, group in itertools.groupby(meshes, lambda mesh: (id(mesh.arrays.get("texture")), mesh.has_color)):
        alike = list(group)
        for corners in itertools.chain.from_iterable(map(_split, _blocks(alike, grid))):
            low, high = box_of(corners)
            x, y, z = (high - low).T
            # This is how many voxels a triangle touches, on average over where it might lie.
            counts = projected_areas(corners) / VOXEL_UNITS**2 + (x + y + z) / VOXEL_UNITS + 1
            totals = counts.cumsum()
            steps = totals.searchsorted(np.linspace(0, totals[-1], int(totals[-1] / record_count) + 1, False))
            for start, stop in itertools.pairwise(np.unique([*steps, len(corners)])):
                rounded, count = np.rint(corners[start:stop]).astype(np.int64), int(counts[start:stop].sum())
                yield Triangles(rounded, alike[0].arrays.get("texture"), alike[0].has_color, count)


def expected_records(meshes: Sequence[MeshPiece], voxel_size: float) -> float:
    """Return roughly how many records meshes make."""
    area, reach = np.sum([(0, 0), *((mesh.area, mesh.reach) for mesh in meshes)], axis=0)
    longest = _LONGEST_EDGE / VOXEL_UNITS
    with np.errstate(all="ignore"):
        slivers = np.fmax(reach / np.float64(voxel_size * longest) ** SLIVER_POWER * longest, 0)
        return float(sum(map(len, meshes)) + area / voxel_size / voxel_size + slivers)


def rim_hash(corners: Array) -> int:
    """Hash triangles' edges so that pairs cancel: over a closed surface, the exclusive or of all is 0."""
    vertices = _mixed(_mixed(_mixed(corners[..., 0]) + corners[..., 1]) + corners[..., 2])
    following = vertices[:, (1, 2, 0)]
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
            if (count := count + len(parts[-1])) >= _TRIANGLES_AT_ONCE:
                yield np.concatenate(parts)
                parts, count = [], 0
    if parts:
        yield np.concatenate(parts)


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
        is_large = longest_sides(*box_of(corners)) > _LONGEST_EDGE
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
