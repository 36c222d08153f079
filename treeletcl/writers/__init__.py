"""Voxels as files that other programs read.

One module a format, each with ``write(file, chunks, grid, crs)``, ``is_export(file)``, which tells its own
files from all others, and ``voxel_bytes(voxels)``, the room on disk that writing one such voxel takes.
"""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from treeletcl.data.sources import VoxelGrid
from treeletcl.display.sizes import format_size
from treeletcl.files.writing import ANY_FILE, Kind, StrPath, atomic_write
from treeletcl.writers import las, npz, ply, vox
from treeletcl.writers.stream import Chunks

__all__ = ["WRITERS", "Chunks", "write_voxels"]

WRITERS = {".ply": ply, ".vox": vox, ".npz": npz, ".las": las, ".laz": las}


def write_voxels(
    path: StrPath,
    chunks: Chunks,
    grid: VoxelGrid,
    *,
    crs: str | None = None,
    exceeds: Callable[[int], bool] = lambda limit: False,
    overwrite: bool = False,
    keep_indices: bool = False,
) -> int:
    """Write a file in the format of its suffix, whole or not at all. Returns the number of voxels.

    `exceeds` tells quickly whether there are more voxels than a limit.
    """
    writer = WRITERS.get(Path(path).suffix.lower())
    if not writer:
        raise ValueError(f"cannot export to {path}: its suffix must be one of {', '.join(WRITERS)}")
    earlier = Kind("an earlier export", writer.is_export, "to replace it, give overwrite=True or --overwrite")
    write: Callable[[BinaryIO, Chunks, VoxelGrid, str | None], int] = writer.write
    with atomic_write(path, ANY_FILE if overwrite else earlier) as file:
        room = shutil.disk_usage(Path(path).resolve().parent).free
        reason = f"the disk has {format_size(room)} free"
        if writer is vox:
            write = partial(vox.write, keep_indices=keep_indices)
            room, reason = min((room, reason), (vox.MAX_BYTES, ".vox holds at most 2 GiB"))
        if Path(path).suffix.lower() == ".laz":
            write = partial(las.write, compress=True)
        if exceeds(limit := room // writer.voxel_bytes(next(chunks()))):
            raise ValueError(
                f"cannot export to {path}: there are more than {limit:,} voxels, and {reason}; "
                "export a smaller box"
            )
        return write(file, chunks, grid, crs)
