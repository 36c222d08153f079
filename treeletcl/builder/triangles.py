"""Meshes as jobs for the voxelizer: triangles on the grid, none too large and not too many at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from treeletcl.arrays.types import Array, Bools, Bytes, Float64s, Int64s
from treeletcl.builder.grid import VOXEL_UNITS, Grid
from treeletcl.builder.pieces import SLIVER_POWER, Extents, MeshPiece, corners_of, extents_of
from treeletcl.builder.scratch import Stored, mapped
from treeletcl.builder.shards import Shard
from treeletcl.data.sources import Mesh, bounds_of
from treeletcl.tree import keys as keying

FRACTION_BITS = 8
"""Colours and places in a texture are kept to this many binary places."""

_LONGEST_EDGE = 2**23 - 2
"""In 1 / VOXEL_UNITS of a voxel, on any axis: what the kernel's 64-bit products allow, less rounding."""
_TRIANGLES_AT_ONCE = 1 << 15
_MAX_REPEATS = 1 << 20
_UV_ROUNDING = 2.0**-23
"""A texel's edge that was rounded to float32 still counts as on the edge."""


@dataclass(frozen=True, eq=False)
class Triangles:
    """Triangles that make about `record_count` records.

    `corners` is float64, by component, corner and triangle. The components are x, y and z; with `has_color`,
    u, v, red, green, blue and alpha; and last, for a solid build, the triangle's tag.
    """

    corners: Stored
    has_color: bool
    texture: Stored | None
    wrap: tuple[str, str]
    alpha_cutoff: float
    record_count: int


def mesh_piece(mesh: Mesh, keep: Callable[[Array], Stored], keeps_degenerate: bool) -> MeshPiece:
    """Measure the faces that can be seen, and store the mesh's arrays with `keep`.

    Without `keeps_degenerate`, a triangle with two corners in one position is left out, as viewers leave it.
    """
    arrays = {name: array for name, array in vars(mesh).items() if isinstance(array, np.ndarray)}
    vertices, is_shown = keep(arrays.pop("vertices")), _may_show(mesh)
    bounds, area, sliver_work = [np.empty((0, 3))], 0.0, 0.0
    for start in range(0, len(mesh), _TRIANGLES_AT_ONCE):
        corners = corners_of(mapped(vertices), mesh.faces[start : start + _TRIANGLES_AT_ONCE])
        shown = is_shown[start : start + _TRIANGLES_AT_ONCE]
        with np.errstate(over="ignore", invalid="ignore"):
            areas, lengths, _ = extents_of(corners)
            if not keeps_degenerate and not areas.all():
                flat = corners[..., areas == 0]
                shown[areas == 0] &= (flat != flat[:, [1, 2, 0]]).any(axis=0).all(axis=0)
            if not shown.all():
                corners, areas, lengths = corners.compress(shown, axis=2), areas[shown], lengths[shown]
            area += float(areas.sum())
            sliver_work += float((lengths**SLIVER_POWER).sum())
        if len(areas):
            bounds.append(bounds_of(corners.reshape(3, -1).T))
    if not is_shown.all():
        arrays |= {name: arrays[name][is_shown] for name in arrays.keys() & {"faces", "face_color"}}
    kept = {"vertices": vertices} | {name: keep(array) for name, array in arrays.items()}
    has_alpha = any(array.shape[-1] == 4 for array in arrays.values())
    return MeshPiece(kept, np.vstack(bounds), area, sliver_work, mesh.wrap, mesh.alpha_cutoff * has_alpha)


def _may_show(mesh: Mesh) -> Bools:
    """Return False for each face whose alpha is surely below the cutoff all over."""
    alpha: Array = np.ones(1)
    if mesh.color is not None and mesh.color.shape[1] == 4:
        alpha = alpha * mesh.color[:, 3].take(mesh.faces.T).max(axis=0) / 255
    if mesh.face_color is not None and mesh.face_color.shape[1] == 4:
        alpha = alpha * mesh.face_color[:, 3] / 255
    # Many parts may share a large texture, so it is scanned only if a sample of it is clear.
    if mesh.texture is not None and mesh.texture.shape[2] == 4 and not mesh.texture[::32, ::32, 3].any():
        alpha = alpha * mesh.texture[..., 3].max() / 255
    return np.broadcast_to(alpha >= mesh.alpha_cutoff, len(mesh)).copy()


def triangle_jobs(
    meshes: Sequence[MeshPiece], tags: Int64s | None, grid: Grid, record_count: int
) -> Iterator[Triangles]:
    """Yield the meshes' triangles, for about `record_count` records at a time. Small meshes share a job.

    `tags` are those of `Bodies`, for a solid build.
    """
    groups: dict[object, list[tuple[MeshPiece, Array | None]]] = {}
    for mesh, end in zip(meshes, itertools.accumulate(map(len, meshes)), strict=True):
        key = id(mesh.arrays.get("texture")), mesh.has_color, mesh.wrap, mesh.alpha_cutoff
        groups.setdefault(key, []).append((mesh, None if tags is None else tags[end - len(mesh) : end]))
    for alike in groups.values():
        mesh = alike[0][0]
        look = mesh.has_color, mesh.arrays.get("texture"), mesh.wrap, mesh.alpha_cutoff
        for corners, extents in itertools.chain.from_iterable(map(_split, _blocks(alike, grid))):
            # This is how many voxels a triangle touches, on average over where it might lie.
            counts = extents.areas / VOXEL_UNITS**2 + extents.summed_sides / VOXEL_UNITS + 1
            totals = counts.cumsum()
            steps = totals.searchsorted(np.linspace(0, totals[-1], int(totals[-1] / record_count) + 1, False))
            for start, stop in itertools.pairwise(np.unique([*steps, len(counts)])):
                yield Triangles(corners[..., start:stop], *look, int(counts[start:stop].sum()))


def body_colors(meshes: Sequence[MeshPiece], bodies: Int64s, grid: Grid) -> Bytes:
    """Return each body's mean colour by area, from each triangle's middle. `bodies` has each triangle's."""
    sums, first = np.zeros((4, bodies.max() + 1)), 0
    for mesh in meshes:
        for start in range(0, len(mesh) * mesh.has_color, _TRIANGLES_AT_ONCE):
            corners = _corners(mesh, slice(start, start + _TRIANGLES_AT_ONCE), grid)
            middles = corners[3:8].mean(axis=1) / 2**FRACTION_BITS
            colors, areas = middles[2:], extents_of(corners).areas
            if "texture" in mesh.arrays:
                texture = mapped(mesh.arrays["texture"])
                u, v = (
                    _wrapped(*each) for each in zip(middles[:2], texture.shape[1::-1], mesh.wrap, strict=True)
                )
                colors = colors * texture[-1 - v, u, :3].T / 255
            body = bodies[first + start :][: len(areas)]
            for total, weights in zip(sums, [*colors * areas, areas], strict=True):
                np.add.at(total, body, weights)
        first += len(mesh)
    means: Array = np.divide(sums[:3], sums[3], out=np.full_like(sums[:3], 255), where=sums[3] > 0)
    return means.T.round().astype(np.uint8)


def _wrapped(positions: Float64s, size: int, wrap: str) -> Int64s:
    texels = np.floor(positions).astype(np.int64)
    if wrap == "mirror":
        texels = np.minimum(texels % (2 * size), (-1 - texels) % (2 * size))
    return texels.clip(0, size - 1) if wrap == "clamp" else texels % size


def expected_records(meshes: Sequence[MeshPiece], voxel_size: float) -> float:
    """Return roughly how many records meshes make."""
    area, sliver_work = np.sum([(0, 0), *((mesh.area, mesh.sliver_work) for mesh in meshes)], axis=0)
    longest = _LONGEST_EDGE / VOXEL_UNITS
    with np.errstate(all="ignore"):
        slivers = np.fmax(sliver_work / np.float64(voxel_size * longest) ** SLIVER_POWER * longest, 0)
        return float(sum(map(len, meshes)) + area / voxel_size / voxel_size + slivers)


def tightened(grid: Grid, shards: Sequence[Shard]) -> Grid:
    """Return the grid with its bounds shrunk to those of the records."""
    if not shards:
        return replace(grid, high=grid.low, corner=grid.low, depth=1)
    corners = [bounds_of(keying.decode(shard.keys[:])) for shard in shards]
    low, high = bounds_of(np.vstack(corners))
    return replace(grid, low=grid.corner + low, high=grid.corner + high + 1)


def _blocks(meshes: Sequence[tuple[MeshPiece, Int64s | None]], grid: Grid) -> Iterator[Float64s]:
    """Yield the `Triangles.corners` of meshes, each with its tags, about _TRIANGLES_AT_ONCE at a time."""
    parts: list[Array] = []
    count = 0
    for mesh, tags in meshes:
        for start in range(0, len(mesh), _TRIANGLES_AT_ONCE):
            corners = _corners(mesh, rows := slice(start, start + _TRIANGLES_AT_ONCE), grid)
            parts.append(corners if tags is None else np.vstack([corners, np.tile(tags[rows], (1, 3, 1))]))
            if (count := count + corners.shape[2]) >= _TRIANGLES_AT_ONCE:
                yield np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]
                parts, count = [], 0
    if parts:
        yield np.concatenate(parts, axis=2)


def _corners(mesh: MeshPiece, rows: slice, grid: Grid) -> Float64s:
    arrays = mesh.arrays
    faces = arrays["faces"][rows]
    corners = np.empty((9 if mesh.has_color else 3, 3, len(faces)))
    grid.to_units(corners_of(mapped(arrays["vertices"]), faces, corners[:3]).reshape(3, -1))
    if not mesh.has_color:
        return corners
    rgba, channels = corners[5:], arrays["color"].shape[1] if "color" in arrays else 0
    corners[3:5], rgba[channels:] = 0, 255 << FRACTION_BITS
    if channels:
        corners_of(mapped(arrays["color"]), faces, rgba[:channels])
        rgba[:channels] *= 2**FRACTION_BITS
    if "face_color" in arrays:
        color = arrays["face_color"][rows].T[:, None]
        rgba[: len(color)] *= color / 255
    if "texture" in arrays:
        height, width, _ = arrays["texture"].shape
        uv = np.nan_to_num(corners_of(mapped(arrays["uv"]), faces), posinf=0, neginf=0) + _UV_ROUNDING
        for out, position, size, wrap in zip(corners[3:5], uv, (width, height), mesh.wrap, strict=True):
            if wrap != "clamp":
                position -= np.floor(position.min(axis=0) / 2) * 2  # An even shift suits "mirror" too.
            np.floor(position.clip(-_MAX_REPEATS, _MAX_REPEATS) * (size << FRACTION_BITS), out=out)
    return corners


def _split(corners: Float64s) -> Iterator[tuple[Float64s, Extents]]:
    """Halve edges until none is too long. Triangles that share an edge cut it alike, so no crack opens."""
    stack = [corners]
    while stack:
        corners = stack.pop()
        extents = extents_of(corners)
        is_large = extents.longest_sides > _LONGEST_EDGE
        if not is_large.any():
            yield corners, extents
            continue
        if not is_large.all():
            yield corners.compress(~is_large, axis=2), Extents(*(sizes[~is_large] for sizes in extents))
        large = corners.compress(is_large, axis=2)
        longest = abs(large[:3, [1, 2, 0]] - large[:3]).max(axis=0).argmax(axis=0)
        a, b, c = (large[:, (longest + step) % 3, np.arange(len(longest))] for step in range(3))
        middle = (a + b) / 2
        halves = np.stack([np.stack([a, middle, c], 1), np.stack([middle, b, c], 1)], 3).reshape(
            len(a), 3, -1
        )
        stack += np.array_split(halves, 1 + halves.shape[2] // (_TRIANGLES_AT_ONCE // 4), axis=2)[::-1]
