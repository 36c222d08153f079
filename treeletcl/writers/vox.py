"""MagicaVoxel ``.vox``: models of at most 256 voxels a side, upright and centred in the editor's world."""

import itertools
import json
import mmap
import operator
import struct
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import BinaryIO

import numpy as np

from treeletcl.arrays.types import Bytes, Int64s
from treeletcl.data.sources import VoxelGrid, Voxels
from treeletcl.readers.vox import GRID_KEY, MAX_PLACED_NODES, Pose
from treeletcl.writers.palette import Palette
from treeletcl.writers.stream import Chunks

MAX_BYTES = 2**31 - 1

_MAX_MODELS = (MAX_PLACED_NODES - 2) // 2
_HEADER_BYTES = 20
_UNCOLORED = np.array([200, 200, 200], np.uint8)
_EDITOR_REACH = 1000
_UPRIGHT = {"x": Pose((1, 2, 0)), "y": Pose((0, 2, 1), (1, -1, 1)), "z": Pose()}
"""Rotations, never reflections, that bring each up axis to z."""


def is_export(file: BinaryIO) -> bool:
    """An export has the record of its grid, which editors drop when they save."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data[:4] == b"VOX " and data.rfind(_string(GRID_KEY)) > 0


def voxel_bytes(voxels: Voxels) -> int:
    return 4


def write(
    file: BinaryIO, chunks: Chunks, grid: VoxelGrid, crs: str | None, keep_indices: bool = False
) -> int:
    """Write a model for each cube of 256 that has voxels, then the scene graph that places them.

    It takes two passes, the first for the palette. Colour is the only attribute that the format holds.
    """
    palette = Palette(_colors(chunk) for chunk in chunks())
    file.seek(_HEADER_BYTES)
    pose = Pose() if keep_indices else _UPRIGHT[grid.up or "z"]
    count, boxes = 0, []
    pieces = (
        piece
        for chunk in filter(len, chunks())
        for piece in _by_tile(_turned(chunk.coords, pose), palette.indices(_colors(chunk)) + 1)
    )
    for tile, group in itertools.groupby(pieces, operator.itemgetter(0)):
        voxels = np.concatenate([voxels for _, voxels in group])
        low, high = np.array([(column.min(), column.max()) for column in voxels.T[:3]], np.int64).T
        words, size = voxels.view("<u4"), high - low + 1
        words -= np.uint32(low @ (1, 1 << 8, 1 << 16))  # Subtracts from x, y and z at once; none borrows.
        file.write(_chunk(b"SIZE", *size) + _chunk(b"XYZI", len(voxels), voxels.tobytes()))
        boxes.append((np.left_shift(tile, 8) + low, size))
        count += len(voxels)
        _check_size(file, len(boxes))
    if not boxes:
        file.write(_chunk(b"SIZE", 1, 1, 1) + _chunk(b"XYZI", 0))
        boxes.append((np.zeros(3, np.int64), np.ones(3, np.int64)))

    lows, sizes = np.array(boxes).swapaxes(0, 1)
    if not keep_indices:
        pose = replace(pose, shift=_centring(lows.min(axis=0), (lows + sizes).max(axis=0)))
    lows = lows + pose.shift
    if lows.min() < -(2**31) or (lows + sizes).max() > 2**31:
        raise ValueError(".vox holds indices of 32 bits, and the scene's are larger; export to .ply or .npz")
    shifts = [" ".join(map(str, middle)).encode() for middle in (lows + sizes // 2).tolist()]
    record = json.dumps({"grid": asdict(grid), "pose": asdict(pose.inverse())}).encode()

    # Node 0 moves node 1, a group. Node 2 + 2i moves node 3 + 2i, which shows model i.
    # A node's number is followed by the size of its dictionary: 1 for node 0, and 0 for the others.
    file.write(_chunk(b"nTRN", 0, 1, _string(GRID_KEY), _string(record), 1, -1, -1, 1, 0))
    file.write(_chunk(b"nGRP", 1, 0, len(shifts), *range(2, 2 + 2 * len(shifts), 2)))
    for model, shift in enumerate(shifts):
        node = 2 + 2 * model
        file.write(_chunk(b"nTRN", node, 0, node + 1, -1, 0, 1, 1, _string(b"_t"), _string(shift)))
        file.write(_chunk(b"nSHP", node + 1, 0, 1, model, 0))
    file.write(_chunk(b"LAYR", 0, 0, -1))
    rgba = np.full((256, 4), 255, np.uint8)
    rgba[: len(palette.colors), :3] = palette.colors
    file.write(_chunk(b"RGBA", rgba.tobytes()))
    _check_size(file, len(shifts))
    children_bytes = file.tell() - _HEADER_BYTES
    file.seek(0)
    file.write(struct.pack("<4si4sii", b"VOX ", 150, b"MAIN", 0, children_bytes))
    return count


def _turned(coords: Int64s, pose: Pose) -> Int64s:
    """Rotate indices. Reversing an axis takes i to -1 - i, which is ~i and keeps cubes of 256 aligned."""
    return coords if pose == Pose() else coords.take(pose.axes, axis=1) ^ np.minimum(pose.signs, 0)


def _centring(low: Int64s, high: Int64s) -> tuple[int, ...]:
    """Return the shift that centres a box. It stands on the ground, unless it is too tall for that."""
    extent = high - low
    if extent.max() > 2 * _EDITOR_REACH:
        warnings.warn(
            f"the export is {extent.max():,} voxels long, and MagicaVoxel's world is {2 * _EDITOR_REACH:,}; "
            "the file is whole, but to edit it there, export a smaller box",
            stacklevel=5,
        )
    shift = -low - extent // 2
    shift[2] = -low[2] if extent[2] <= _EDITOR_REACH else shift[2]
    return tuple(shift.tolist())


def _string(text: bytes) -> bytes:
    return struct.pack("<i", len(text)) + text


def _colors(chunk: Voxels) -> Bytes:
    return chunk.attributes.get("color", np.broadcast_to(_UNCOLORED, (len(chunk), 3)))


def _check_size(file: BinaryIO, model_count: int) -> None:
    if file.tell() > MAX_BYTES or model_count > _MAX_MODELS:
        raise ValueError(
            f".vox holds at most 2 GiB and {_MAX_MODELS:,} models; export a smaller box, or to .ply or .npz"
        )


def _chunk(name: bytes, *fields: int | bytes) -> bytes:
    """Return a chunk without children. Integers take four bytes."""
    content = b"".join(field if isinstance(field, bytes) else struct.pack("<i", field) for field in fields)
    return struct.pack("<4sii", name, len(content), 0) + content


def _by_tile(coords: Int64s, indices: Bytes) -> Iterator[tuple[list[int], Bytes]]:
    """Yield the index of each cube of 256, and its voxels as rows of x, y, z and palette index."""
    voxels = np.empty((len(coords), 4), np.uint8)
    voxels[:, :3], voxels[:, 3] = coords, indices
    tiles = np.right_shift(coords.T, 8, out=np.empty((3, len(coords)), np.int64))

    def starts() -> Int64s:
        return np.flatnonzero(np.append(True, (tiles[:, 1:] != tiles[:, :-1]).any(axis=0)))

    # A scene's voxels usually come a tile at a time, and then need no sorting.
    firsts = starts()
    if len(np.unique(tiles[:, firsts], axis=1).T) < len(firsts):
        order = np.lexsort(tiles)
        tiles, voxels = tiles[:, order], voxels.take(order, axis=0)
        firsts = starts()
    yield from zip(tiles[:, firsts].T.tolist(), np.split(voxels, firsts[1:]), strict=True)
