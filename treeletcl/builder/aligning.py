"""Bringing voxels that came on different grids onto one, each in its own place in the world."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from treeletcl.builder.pieces import MeshPiece, Piece
from treeletcl.data.sources import VoxelGrid


class SourceGrid(NamedTuple):
    """The grid that a piece of voxels came on, if any, and the name of its source."""

    grid: VoxelGrid | None
    source: str
    has_crs: bool = False
    """Whether the source names a coordinate system, in which its voxels must stay where they are."""


def join_grids(
    pieces: list[Piece | MeshPiece],
    source_grids: Mapping[int, SourceGrid],
    voxel_size: float | None,
    up: str | None,
) -> VoxelGrid | None:
    """Shift the pieces of voxels, which `source_grids` lists by index, onto the first grid among them.

    Return the scene's grid, or None if neither voxels nor `voxel_size` set it. `voxel_size` scales voxels
    about their origin, unless there are points or meshes too: with it, those lie on a grid through 0.
    """
    filled = {index for index, piece in enumerate(pieces) if len(piece)}
    voxels = {index: each for index, each in source_grids.items() if index in filled or not filled}
    for grid, source, has_crs in voxels.values():
        if has_crs and grid and voxel_size not in (None, grid.voxel_size):
            raise ValueError(
                f"{source} has voxels of size {grid.voxel_size} in a coordinate system, and voxels are never "
                "resampled; leave voxel_size out, or export them to .laz and build from that"
            )
    on_grids = {
        index: (replace(grid, up=up) if up else grid, source)
        for index, (grid, source, _) in voxels.items()
        if grid
    }
    if voxel_size and all(replace(grid, up=None) == VoxelGrid() for grid, _ in on_grids.values()):
        on_grids = {}  # Bare indices, such as those of a .vox file, take any size.
    if not on_grids:
        return VoxelGrid(voxel_size=voxel_size or 1.0) if voxel_size or voxels or not filled else None
    first, first_source = next(iter(on_grids.values()))
    first = replace(first, up=next((grid.up for grid, _ in on_grids.values() if grid.up), None))
    remedy = "build them from their own sources with one voxel_size, or name the up axis if only that differs"
    if voxel_size and filled - set(voxels):
        first, first_source = VoxelGrid(voxel_size=voxel_size, up=first.up), "the grid of voxel_size"
        remedy = "leave voxel_size out, and points and meshes go on the voxels' grid"
    for index, (grid, source) in on_grids.items():
        piece = pieces[index]
        if grid == first or index not in filled:
            continue
        assert isinstance(piece, Piece)
        assert piece.base is not None
        if (shift := grid.shift_to(first, piece.bounds)) is None:
            raise ValueError(
                f"{first_source} has {first}, but {source} has {grid}; they don't line up: {remedy}"
            )
        pieces[index] = replace(piece, base=shift + piece.base, bounds=piece.bounds + shift)
    return replace(first, voxel_size=voxel_size or first.voxel_size)
