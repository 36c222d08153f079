"""Voxels as files that other programs read.

One module a format, each with these functions:

- ``write(file, chunks, grid, crs, ...)`` writes the voxels, and returns their number.
- ``is_export(file)`` tells a file that it wrote, which may be replaced unasked, from all others.
- ``voxel_bytes(voxels)`` is the room on disk that writing one such voxel takes.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
    count: Callable[[], int] | None = None,
    exceeds: Callable[[int], bool] = lambda limit: False,
    overwrite: bool = False,
    keep_indices: bool = False,
) -> int:
    """Write a file in the format of its suffix, whole or not at all. Returns the number of voxels.

    `count` counts the voxels faster than a pass over them. `exceeds` tells whether they are over a limit.
    """
    suffix = Path(path).suffix.lower()
    if not (writer := WRITERS.get(suffix)):
        raise ValueError(f"cannot export to {path}: its suffix must be one of {', '.join(WRITERS)}")
    earlier = Kind("an earlier export", writer.is_export, "to replace it, give overwrite=True or --overwrite")
    with atomic_write(path, ANY_FILE if overwrite else earlier) as file:
        room = shutil.disk_usage(Path(path).resolve().parent).free
        reason = f"the disk has {format_size(room)} free"
        if writer is vox:
            room, reason = min((room, reason), (vox.MAX_BYTES, ".vox holds at most 2 GiB"))
        if exceeds(limit := room // writer.voxel_bytes(next(chunks()))):
            raise ValueError(
                f"cannot export to {path}: there are more than {limit:,} voxels, and {reason}; "
                "export a smaller box"
            )
        options: dict[str, Any] = {}
        if writer is vox:
            options["keep_indices"] = keep_indices
        elif writer is las:
            options["compress"] = suffix == ".laz"
        elif writer is npz:
            options["count"] = count() if count else sum(map(len, chunks()))
        return int(writer.write(file, chunks, grid, crs, **options))
