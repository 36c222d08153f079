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
from treeletcl.readers.arrays import RESERVED_NAMES
from treeletcl.writers.stream import Chunks

_COMMENT = b"treeletcl export"


def is_export(file: BinaryIO) -> bool:
    """An archive ends with its comment, which NumPy doesn't keep when it saves the arrays again."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_COMMENT)))
    return file.read() == _COMMENT


def voxel_bytes(voxels: Voxels) -> int:
    """One array at a time is on disk twice."""
    sizes = [24, *(values.itemsize * math.prod(values.shape[1:]) for values in voxels.attributes.values())]
    return sum(sizes) + max(sizes)


def write(file: BinaryIO, chunks: Chunks, grid: VoxelGrid, crs: str | None) -> int:
    """An archive takes one array at a time, so the others wait in unnamed files beside it."""
    count, folder = 0, Path(file.name).parent
    waiting: dict[str, tuple[IO[bytes], Array]] = {}
    with ExitStack() as stack, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _COMMENT
        for chunk in chunks():
            arrays = {"coords": chunk.coords} | {
                f"attributes/{name}" if name in RESERVED_NAMES or "/" in name else name: values
                for name, values in chunk.attributes.items()
            }
            for name, values in arrays.items():
                if name not in waiting:
                    waiting[name] = stack.enter_context(tempfile.TemporaryFile(dir=folder)), values[:0].copy()
                waiting[name][0].write(np.ascontiguousarray(values).data)
            count += len(chunk)
        for name, (spool, empty) in waiting.items():
            with spool, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = np.lib.format.header_data_from_array_1_0(empty) | {
                    "shape": (count, *empty.shape[1:])
                }
                np.lib.format.write_array_header_1_0(member, header)
                spool.seek(0)
                shutil.copyfileobj(spool, member, 1 << 20)
        for name, value in (asdict(grid) | ({"crs": crs} if crs else {})).items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.array(value))
    return count
