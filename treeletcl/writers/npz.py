"""NumPy ``.npz``: ``coords``, an array for each attribute, ``origin``, ``voxel_size``, ``up`` and ``crs``."""

import math
import os
import shutil
import tempfile
import zipfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.data.sources import VoxelGrid, Voxels
from treeletcl.errors import SceneFileError
from treeletcl.readers.arrays import RESERVED_NAMES
from treeletcl.writers.stream import Chunks, write_each

_COMMENT = b"treeletcl export"


def is_export(file: BinaryIO) -> bool:
    """An export ends with our archive comment, which is lost if NumPy saves the arrays again."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_COMMENT)))
    return file.read() == _COMMENT


def voxel_bytes(voxels: Voxels) -> int:
    """While an attribute is copied into the archive, it is on disk twice."""
    sizes = [values.itemsize * math.prod(values.shape[1:]) for values in voxels.attributes.values()]
    return 24 + sum(sizes) + max(sizes, default=0)


def write(file: BinaryIO, chunks: Chunks, grid: VoxelGrid, crs: str | None, count: int) -> int:
    """An archive takes one array at a time, and its length first, so `count` is the number of voxels.

    The coordinates go straight in. The attributes wait in unnamed files beside it.
    """
    sample = next(chunks())
    with ExitStack() as stack, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _COMMENT
        spools = {
            name: stack.enter_context(tempfile.TemporaryFile(dir=Path(file.name).parent))
            for name in sample.attributes
        }

        def start_array(name: str, rows: Array) -> IO[bytes]:
            member = archive.open(f"{name}.npy", "w", force_zip64=True)
            header = np.lib.format.header_data_from_array_1_0(rows[:0].copy())
            np.lib.format.write_array_header_1_0(member, header | {"shape": (count, *rows.shape[1:])})
            return member

        def write_chunk(chunk: Voxels) -> None:
            coords.write(np.ascontiguousarray(chunk.coords).data)
            for name, values in chunk.attributes.items():
                spools[name].write(np.ascontiguousarray(values).data)

        with start_array("coords", sample.coords) as coords:
            if (written := write_each(write_chunk, chunks())) != count:
                raise SceneFileError(f"the scene is malformed: it has {written:,} voxels, not {count:,}")
        for name, spool in spools.items():
            key = f"attributes/{name}" if name in RESERVED_NAMES or "/" in name else name
            with spool, start_array(key, sample.attributes[name]) as member:
                spool.seek(0)
                shutil.copyfileobj(spool, member, 1 << 20)
        for name, value in (asdict(grid) | ({"crs": crs} if crs else {})).items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.array(value))
    return count
