"""What `build` refuses or warns of, as early as it can tell."""

import errno
import math
import numbers
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from treeletcl.arrays.types import Int64s
from treeletcl.builder.grid import MAX_EXTENT, Grid, sample_points
from treeletcl.builder.intake import Content
from treeletcl.builder.interior import MAX_SOLID_EXTENT
from treeletcl.builder.pieces import MeshPiece, Piece
from treeletcl.builder.scratch import Scratch
from treeletcl.builder.triangles import expected_records
from treeletcl.data.crs import is_known
from treeletcl.data.merge_rules import MERGE_RULES
from treeletcl.data.sources import VoxelGrid
from treeletcl.display.sizes import format_size
from treeletcl.errors import SceneFileError
from treeletcl.files.writing import StrPath
from treeletcl.tree.schema import Schema

_MIN_CLOUD_POINTS = 10
_STRAY_SAMPLE = 1 << 11
_STRAY_FACTOR = 100
_MIN_CLOUD_VOXELS = 1000
_MIN_VOXELS_A_LEAF = 2
"""With fewer among a leaf's 4 x 4 x 4 cells, a surface is over nine tenths holes."""


def check_arguments(
    resolution: object,
    voxel_size: float | None,
    merge: Mapping[str, str] | None,
    up: str | None,
    crs: str | None,
    threshold: object,
    workers: object,
    executor: object,
) -> None:
    """Refuse bad options before any source is read."""
    if resolution is not None and voxel_size is not None:
        raise ValueError("give resolution or voxel_size, not both")
    for name, count in (("resolution", resolution), ("workers", workers)):
        if count is None:
            continue
        if isinstance(count, bool) or not isinstance(count, numbers.Integral):
            raise TypeError(f"{name} must be an int, not {type(count).__name__}")
        if not 1 <= int(count) <= MAX_EXTENT:
            raise ValueError(f"{name} is {count}; it must be from 1 to {MAX_EXTENT:,}")
    VoxelGrid(voxel_size=1.0 if voxel_size is None else voxel_size, up=up)  # It checks both.
    for name, rule in (merge or {}).items():
        if rule not in MERGE_RULES:
            raise ValueError(f"{name!r} has merge rule {rule!r}; choose from {', '.join(MERGE_RULES)}")
    if crs not in (None, "none") and not is_known(str(crs)):
        raise ValueError(f"crs is {crs!r:.80}; it must be WKT, a code such as 'EPSG:25832', or 'none'")
    if threshold is not None and (not isinstance(threshold, numbers.Real) or math.isnan(threshold)):
        raise ValueError(f"threshold is {threshold!r}; it must be a number")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")


def check_strays(content: Content, resolution: int | None) -> None:
    """Refuse a cloud in which a few far points would make the voxels of all the others too large."""
    pieces = [piece for piece in content.pieces if isinstance(piece, Piece) and piece.base is None]
    count = sum(map(len, pieces))
    if count < _MIN_CLOUD_POINTS or count != sum(map(len, content.pieces)):
        return
    # Take the box of the middle 98% along each axis. Points within ten of its sides of it are no strays.
    sample = sample_points(pieces, min(count, _STRAY_SAMPLE)).astype(np.float64)
    trimmed = max(1, len(sample) // 100)
    low, high = np.sort(sample, axis=0)[[trimmed, -1 - trimmed]]
    with np.errstate(over="ignore", invalid="ignore"):
        near = sample[np.maximum(low - sample, sample - high).max(axis=1) <= 10 * (high - low).max()]
        side = float(np.ptp(near, axis=0).max()) if len(near) else 0.0
        whole = np.ptp(np.vstack([piece.bounds for piece in pieces]).astype(np.float64), axis=0).max()
        # Without a given resolution the build raises it to suit the points, so strays harm only past
        # MAX_EXTENT.
        is_coarse = resolution or whole / MAX_EXTENT > 2 * side / math.sqrt(count)
        if not (0 < _STRAY_FACTOR * side < whole and is_coarse):
            return
        points = max(pieces, key=lambda piece: np.abs(piece.bounds - low).max(initial=0)).coords[:]
        stray = points[np.abs(points - low).max(axis=1).argmax()]
    info = next(p for p in content.infos if len(p.bounds) and (p.bounds == stray).any())
    raise ValueError(
        f"the point ({', '.join(f'{value:.9g}' for value in stray)}) of {info} lies far from the rest, which "
        f"is {side:.3g} across, and would coarsen it; remove such points, or give voxel_size"
    )


def check_content(
    content: Content, grid: Grid, schema: Schema, resolution: int | None, solid: bool, scratch: Scratch
) -> None:
    """Refuse what can't be built before the work starts, and warn of options that change nothing."""
    meshes = [piece for piece in content.pieces if isinstance(piece, MeshPiece)]
    if resolution and any(len(content.pieces[index]) for index in content.source_grids):
        if meshes or any(isinstance(p, Piece) and p.kind == "points" for p in content.pieces):
            raise ValueError(
                "voxels keep their indices, so to join them with points or meshes give voxel_size"
            )
        warnings.warn("voxels keep their indices, so resolution has no effect", stacklevel=3)
    if solid and not meshes:
        warnings.warn("there is no mesh to fill, so solid has no effect", stacklevel=3)
    if solid and meshes and (grid.high - grid.low).max() > MAX_SOLID_EXTENT:
        raise ValueError(f"solid takes up to {MAX_SOLID_EXTENT:,} voxels an axis; use larger voxels")
    record_count = expected_records(meshes, grid.voxel_size)
    needed, free = record_count * (8 + schema.value_bytes), shutil.disk_usage(scratch.folder).free
    if needed > free + scratch.room:
        raise ValueError(
            f"the meshes would make about {record_count:.2g} voxels, which need {format_size(needed)} of "
            f"temporary files; {scratch.folder.parent} has {format_size(free)} free. Use larger voxels"
        )


def check_spacing(entry_counts: Int64s, voxel_size: float, resolution: int | None) -> None:
    """Warn of a cloud whose voxels lie so far apart that most of its surface is holes."""
    voxels_a_node = entry_counts[0] / entry_counts.clip(1)
    if entry_counts[0] < _MIN_CLOUD_VOXELS or voxels_a_node[1] >= _MIN_VOXELS_A_LEAF:
        return
    # Find the lowest level with 3 voxels a node. On a surface, that count grows with the square of the size.
    level = int((voxels_a_node >= 3).argmax())
    better_size = voxel_size * 4**level * math.sqrt(2 / voxels_a_node[level])
    name, given, advised = "voxel size", f"{voxel_size:.3g}", f"{float(f'{better_size:.2g}'):g}"
    if resolution:
        better_resolution = math.ceil(resolution * voxel_size / better_size)
        name, given, advised = "resolution", str(resolution), str(better_resolution)
    warnings.warn(
        f"the points lie far apart for a {name} of {given}, so pictures will look faint and most rays "
        f"will pass through; give a {name} of about {advised}, or let the build choose one",
        stacklevel=3,
    )


@contextmanager
def explaining_full_disks(path: StrPath, scratch: Scratch) -> Iterator[None]:
    """Name the scene and the folder when a disk fills up: the system's error names neither."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SceneFileError(
            f"cannot build {path}: {error.strerror}; make room for it and for the temporary files in "
            f"{scratch.folder.parent}, or name another scratch folder"
        ) from error
