"""MagicaVoxel ``.vox``: models of at most 256 cells a side, placed so that every voxel keeps its index."""

import itertools
import operator
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from treeletcl.readers.vox import MAX_PLACED_NODES
from treeletcl.sources import Array, Voxels
from treeletcl.writers.palette import Palette
from treeletcl.writers.stream import Chunks, Grid

_MAX_BYTES = 2**31 - 1
_MAX_MODELS = (MAX_PLACED_NODES - 2) // 2
_HEADER_BYTES = 20
_UNCOLORED = np.array([200, 200, 200], np.uint8)


def write(file: BinaryIO, chunks: Chunks, grid: Grid) -> int:
    """The format has no place for the grid, nor for an attribute other than colour."""
    palette = Palette(_colors(chunk) for chunk in chunks())
    file.seek(_HEADER_BYTES)
    count, shifts = 0, []
    pieces = (
        piece
        for chunk in filter(len, chunks())
        for piece in _by_tile(chunk.coords, palette.indices(_colors(chunk)) + 1)
    )
    for tile, group in itertools.groupby(pieces, operator.itemgetter(0)):
        cells = np.concatenate([cells for _, cells in group])
        low, high = np.array([(column.min(), column.max()) for column in cells.T[:3]], np.int64).T
        words, size = cells.view("<u4"), high - low + 1
        words -= np.uint32(low @ (1, 1 << 8, 1 << 16))  # No byte is below its own minimum, so none borrows.
        file.write(_chunk(b"SIZE", *size) + _chunk(b"XYZI", len(cells), cells.tobytes()))
        shifts.append(" ".join(map(str, np.left_shift(tile, 8) + low + size // 2)))
        count += len(cells)
        _check_size(file, len(shifts))
    if not shifts:
        file.write(_chunk(b"SIZE", 1, 1, 1) + _chunk(b"XYZI", 0))
        shifts.append("0 0 0")

    # Node 0 moves node 1, a group. Node 2 + 2i moves node 3 + 2i, which shows model i.
    # The 0 after the number of a node is its dictionary, which is empty.
    file.write(_chunk(b"nTRN", 0, 0, 1, -1, -1, 1, 0))
    file.write(_chunk(b"nGRP", 1, 0, len(shifts), *range(2, 2 + 2 * len(shifts), 2)))
    for model, shift in enumerate(shifts):
        node = 2 + 2 * model
        file.write(_chunk(b"nTRN", node, 0, node + 1, -1, 0, 1, 1, 2, b"_t", len(shift), shift.encode()))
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


def _colors(chunk: Voxels) -> Array:
    return chunk.attributes.get("color", np.broadcast_to(_UNCOLORED, (len(chunk), 3)))


def _check_size(file: BinaryIO, model_count: int) -> None:
    if file.tell() > _MAX_BYTES or model_count > _MAX_MODELS:
        raise ValueError(
            f".vox holds at most 2 GiB and {_MAX_MODELS:,} models; export a smaller box, or to .ply or .npz"
        )


def _chunk(name: bytes, *fields: int | bytes) -> bytes:
    content = b"".join(field if isinstance(field, bytes) else struct.pack("<i", field) for field in fields)
    return struct.pack("<4sii", name, len(content), 0) + content


def _by_tile(coords: Array, indices: Array) -> Iterator[tuple[list[int], Array]]:
    """Yield each cube of 256 that has voxels, and their cells in it."""
    if coords.min() < -(2**31) or coords.max() >= 2**31:
        raise ValueError(".vox holds indices of 32 bits, and the scene's are larger; export to .ply or .npz")
    cells = np.empty((len(coords), 4), np.uint8)
    cells[:, :3], cells[:, 3] = coords, indices
    tiles = np.right_shift(coords.T, 8, out=np.empty((3, len(coords)), np.int32), casting="unsafe")

    def starts() -> Array:
        return np.flatnonzero(np.append(True, (tiles[:, 1:] != tiles[:, :-1]).any(axis=0)))

    # A scene's voxels usually come a tile at a time, and then need no sorting.
    firsts = starts()
    if len(np.unique(tiles[:, firsts], axis=1).T) < len(firsts):
        order = np.lexsort(tiles)
        tiles, cells = tiles[:, order], cells.take(order, axis=0)
        firsts = starts()
    yield from zip(tiles[:, firsts].T.tolist(), np.split(cells, firsts[1:]), strict=True)
