"""Voxels as files that other programs read. One module a format, each with ``write(file, chunks, grid)``."""

from pathlib import Path

from treeletcl.files import StrPath, atomic_write
from treeletcl.writers import npz, ply, vox
from treeletcl.writers.stream import Chunks, Grid

__all__ = ["WRITERS", "Chunks", "Grid", "write_voxels"]

WRITERS = {".ply": ply.write, ".vox": vox.write, ".npz": npz.write}


def write_voxels(path: StrPath, chunks: Chunks, grid: Grid) -> int:
    """Write a file in the format of its suffix, whole or not at all. Returns the number of voxels."""
    write = WRITERS.get(Path(path).suffix.lower())
    if not write:
        raise ValueError(f"cannot export to {path}: its suffix must be one of {', '.join(WRITERS)}")
    with atomic_write(path) as file:
        return write(file, chunks, grid)
