"""LAS 1.4 and LAZ: a point at each voxel's centre. The scale is the voxel size, so positions are exact."""

import math
import re
from typing import Any, BinaryIO

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.data.crs import as_wkt1
from treeletcl.data.sources import VoxelGrid, Voxels
from treeletcl.errors import TreeletError
from treeletcl.process.threads import THREAD_COUNT
from treeletcl.readers.columns import plain
from treeletcl.writers.stream import Chunks, write_each

_SOFTWARE, _SOFTWARE_OFFSET = "treeletcl export", 58
_MOST_EXTRAS, _NAME_LENGTH = 341, 32
"""The record that describes extra dimensions holds 65,535 bytes, and each takes 192."""
_COMPRESSED_AT_ONCE = THREAD_COUNT << 22
"""Bytes. lazrs gives each thread 50,000 points, so a single chunk would keep only one busy."""
_STAND_INS = {"bool": "u1", "float16": "f4"}
_RESERVED = ("X", "Y", "Z", "red", "green", "blue")


def is_export(file: BinaryIO) -> bool:
    """An export has our name as its generating software."""
    head = file.read(_SOFTWARE_OFFSET + len(_SOFTWARE))
    return head.startswith(b"LASF") and head[_SOFTWARE_OFFSET:] == _SOFTWARE.encode()


def voxel_bytes(voxels: Voxels) -> int:
    return 30 + sum(v.itemsize * math.prod(v.shape[1:]) for v in voxels.attributes.values())


def write(file: BinaryIO, chunks: Chunks, grid: VoxelGrid, crs: str | None, compress: bool = False) -> int:
    try:
        import laspy
    except ModuleNotFoundError as error:
        raise TreeletError("LAS needs laspy; install it with: pip install 'treeletcl[formats]'") from error

    sample = next(chunks())
    has_color, base = "color" in sample.attributes, sample.coords[0] if len(sample) else np.zeros(3, int)
    header = laspy.LasHeader(version="1.4", point_format=7 if has_color else 6)
    header.generating_software, header.global_encoding.wkt = _SOFTWARE, True
    header.scales, header.offsets = np.full(3, grid.voxel_size), (base + 0.5) * grid.voxel_size + grid.origin
    if np.abs(header.offsets).max() > 2**44 * grid.voxel_size:
        raise ValueError("LAS cannot place voxels more than 2**44 voxel sizes from zero; export to .npz")
    standard = _standard_dimensions(header.point_format, sample, chunks)
    extras = _extra_dimensions(header.point_format, sample, standard)
    header.add_extra_dims(
        [
            laspy.ExtraBytesParams(label, _stored(sample.attributes[name]))
            for name, labels in extras.items()
            for label in labels
        ]
    )
    if crs:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(as_wkt1(crs)))
    labels = {name: [label] for name, label in standard.items()} | extras
    waiting: list[Array] = []

    def write_chunk(chunk: Voxels) -> None:
        points = laspy.PackedPointRecord.zeros(len(chunk), header.point_format)
        points.array["bit_fields"] = 0x11  # Return number 1, of 1.
        for axis, indices, first in zip("XYZ", chunk.coords.T, base, strict=True):
            points.array[axis] = indices - first
        if has_color:
            for label, channel in zip(("red", "green", "blue"), chunk.attributes["color"].T, strict=False):
                points.array[label] = channel * np.uint16(257)  # 255 becomes 65535.
        for name, own in labels.items():
            for label, column in zip(own, chunk.attributes[name].reshape(len(chunk), -1).T, strict=True):
                kind = header.point_format.dimension_by_name(label).dtype  # None for a bit field.
                points[label] = column.astype(kind or np.uint8, copy=False)
        waiting.append(points.array)
        if not compress or sum(records.nbytes for records in waiting) >= _COMPRESSED_AT_ONCE:
            flush()

    def flush() -> None:
        if waiting:
            records = np.concatenate(waiting) if len(waiting) > 1 else waiting[0]
            writer.write_points(laspy.PackedPointRecord(records, header.point_format))
            waiting.clear()

    with laspy.LasWriter(file, header, do_compress=compress, closefd=False) as writer:
        count = write_each(write_chunk, filter(len, chunks()))
        flush()
    return count


def _stored(values: Array) -> np.dtype[Any]:
    """Return the dtype that LAS stores values as."""
    return np.dtype(_STAND_INS.get(values.dtype.name, values.dtype))


def _standard_dimensions(point_format: Any, sample: Voxels, chunks: Chunks) -> dict[str, str]:
    """Return the standard dimension for each attribute that has its name and whose values all fit it.

    Where the dtypes leave that in doubt, it takes a pass over the voxels.
    """
    free = {plain(each.name): each for each in point_format.dimensions if each.name not in _RESERVED}
    found = {
        name: free.pop(plain(name))
        for name, values in sample.attributes.items()
        if values.ndim == 1 and plain(name) in free
    }
    doubtful = [
        n for n, d in found.items() if not (d.dtype and np.can_cast(sample.attributes[n].dtype, d.dtype))
    ]
    for chunk in chunks() if doubtful else ():
        for name in found.keys() & doubtful:
            values, dimension = chunk.attributes[name], found[name]
            if not ((values >= dimension.min) & (values <= dimension.max) & (values % 1 == 0)).all():
                del found[name]
    return {name: dimension.name for name, dimension in found.items()}


def _extra_dimensions(point_format: Any, sample: Voxels, standard: dict[str, str]) -> dict[str, list[str]]:
    """Return a distinct name for each value of the other attributes."""
    others = {name: v for name, v in sample.attributes.items() if name != "color" and name not in standard}
    if (count := sum(math.prod(values.shape[1:]) for values in others.values())) > _MOST_EXTRAS:
        raise ValueError(
            f"LAS holds {_MOST_EXTRAS} extra values a point, not {count}; export to .ply or .npz"
        )
    taken = {name.lower() for name in (*point_format.dimension_names, *point_format.dtype().names)}
    extras = {}
    for name, values in others.items():
        endings = [f"_{i}" for i in range(math.prod(values.shape[1:]))] if values.ndim > 1 else [""]
        stem, room = re.sub(r"\W", "_", name, flags=re.ASCII) or "_", _NAME_LENGTH - len(endings[-1])
        word, number = stem[:room], 1
        while taken.intersection((word + ending).lower() for ending in endings):
            word, number = f"{stem[: room - 4]}_{number + 1}", number + 1
        extras[name] = [word + ending for ending in endings]
        taken.update(label.lower() for label in extras[name])
    return extras
