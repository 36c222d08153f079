"""Binary PLY: a point at each voxel's centre. Comments record the grid, the system and the dtypes."""

import json
import math
import re
from dataclasses import asdict
from typing import BinaryIO

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.data.sources import VoxelGrid, Voxels
from treeletcl.readers.ply import ATTRIBUTE_COMMENT, CRS_COMMENT, GRID_COMMENT
from treeletcl.readers.ply_elements import TYPES
from treeletcl.writers.stream import Chunks, write_each

_START = f"ply\nformat binary_little_endian 1.0\ncomment {GRID_COMMENT}"
_COUNT_DIGITS = 19
_ROWS = 1 << 15  # Filled a column at a time, so they must stay in the cache.
_TYPE_NAMES = {np.dtype(code): name for name, code in TYPES.items()}
_STAND_INS = {"bool": "u1", "float16": "<f4", "int64": "<f8", "uint64": "<f8"}


def is_export(file: BinaryIO) -> bool:
    """An export starts with our comment and has one element. Editors may keep the comment and add faces."""
    header = file.read(1 << 20).partition(b"end_header\n")[0]
    return header.startswith(_START.encode()) and header.count(b"\nelement ") == 1


def voxel_bytes(voxels: Voxels) -> int:
    return 24 + sum(_stored(v).itemsize * math.prod(v.shape[1:]) for v in voxels.attributes.values())


def write(file: BinaryIO, chunks: Chunks, grid: VoxelGrid, crs: str | None) -> int:
    sample = next(chunks())
    properties = _property_names(sample)
    row = np.dtype(
        [(axis, "<f8") for axis in "xyz"]
        + [(label, _stored(sample.attributes[name])) for name in properties for label in properties[name]]
    )

    def write_chunk(chunk: Voxels) -> None:
        _check_exact(chunk, grid)
        for start in range(0, len(chunk), _ROWS):
            coords = chunk.coords[start : start + _ROWS]
            rows = np.empty(len(coords), row)
            for axis, indices, corner in zip("xyz", coords.T, grid.origin, strict=True):
                rows[axis] = (indices + 0.5) * grid.voxel_size + corner
            for name, values in chunk.attributes.items():
                columns = values[start : start + _ROWS].reshape(len(rows), -1).T
                for label, column in zip(properties[name], columns, strict=True):
                    rows[label] = column
            file.write(rows.data)

    file.write(_header(0, row, sample, properties, grid, crs))
    count = write_each(write_chunk, chunks())
    file.seek(0)
    file.write(_header(count, row, sample, properties, grid, crs))
    return count


def _stored(values: Array) -> np.dtype[np.generic]:
    """Return the dtype that PLY stores values as."""
    return np.dtype(_STAND_INS.get(values.dtype.name, values.dtype)).newbyteorder("<")


def _property_names(voxels: Voxels) -> dict[str, list[str]]:
    """Return a distinct property name for each component of each attribute."""
    taken = {"x", "y", "z", "red", "green", "blue"}
    properties = {}
    for name, values in voxels.attributes.items():
        word = re.sub(r"\W", "_", name, flags=re.ASCII) or "_"
        endings = [f"_{i}" for i in range(math.prod(values.shape[1:]))] if values.ndim > 1 else [""]
        while taken.intersection(word + ending for ending in endings):
            word += "_"
        properties[name] = ["red", "green", "blue"] if name == "color" else [word + e for e in endings]
        taken.update(properties[name])
    return properties


def _header(
    count: int,
    row: np.dtype[np.void],
    sample: Voxels,
    properties: dict[str, list[str]],
    grid: VoxelGrid,
    crs: str | None,
) -> bytes:
    """Return the header. It is padded to one length for any `count`, so it can be rewritten at the end."""
    attributes = [
        {"name": name, "dtype": values.dtype.name, "shape": values.shape[1:], "properties": properties[name]}
        for name, values in sample.attributes.items()
    ]
    lines = [
        f"{_START}{json.dumps(asdict(grid))}{' ' * (_COUNT_DIGITS - len(str(count)))}",
        *(f"comment {ATTRIBUTE_COMMENT}{json.dumps(attribute)}" for attribute in attributes),
        *([f"comment {CRS_COMMENT}{json.dumps(crs)}"] if crs else []),
        f"element vertex {count}",
        *(f"property {_TYPE_NAMES[row[name]]} {name}" for name in row.names or ()),
        "end_header\n",
    ]
    return "\n".join(lines).encode()


def _check_exact(chunk: Voxels, grid: VoxelGrid) -> None:
    """PLY's widest type is a double. Refuse what would not read back from it."""

    def largest(values: Array) -> int:
        return max(int(values.max(initial=0)), -int(values.min(initial=0)))

    if largest(chunk.coords) + max(map(abs, grid.origin)) / grid.voxel_size > 2**44:
        raise ValueError("PLY cannot place voxels more than 2**44 voxel sizes from zero; export to .npz")
    for name, values in chunk.attributes.items():
        if values.dtype.kind in "iu" and values.dtype.itemsize == 8 and largest(values) > 2**53:
            raise ValueError(f"PLY cannot hold {name!r}, which has integers beyond 2**53; export to .npz")
