"""A scene's voxels as arrays on the host."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array
from treeletcl.data.filters import Filter
from treeletcl.data.shapes import Box
from treeletcl.data.sources import VoxelGrid, Voxels
from treeletcl.errors import SceneFileError
from treeletcl.system import memory_bytes
from treeletcl.tree.header import Header, Index
from treeletcl.tree.store import Store

_UNCOUNTED_BYTES = 1 << 27
"""A box that could hold no more than this is listed without counting its voxels first."""


def grid_of(store: Store) -> VoxelGrid:
    """Return where a scene's voxels lie in the world."""
    return VoxelGrid(store.header.origin, store.header.voxel_size, store.header.up)


def count(store: Store, box: Box | ArrayLike | None, limit: int | None, where: Filter | None) -> int:
    """Count the voxels in a box. Past `limit`, any larger number may be returned."""
    from treeletcl.tree.walk import count_voxels  # It imports Numba, which opening a scene must not.

    header = store.header
    low, high = _index_range(header, box)
    if where is None and (low, high) == (header.low, header.high):
        return header.voxel_count
    return count_voxels(store, low, high, limit, where)


def chunks(store: Store, box: Box | ArrayLike | None, where: Filter | None) -> Iterator[Voxels]:
    """Yield the voxels in a box, in Morton order."""
    from treeletcl.tree.walk import walk

    header, grid = store.header, grid_of(store)
    for coords, values in walk(store, *_index_range(header, box), where):
        if len(coords):
            yield Voxels(coords, grid, **header.schema.unpack(values))


def gather(store: Store, box: Box | ArrayLike | None, where: Filter | None) -> Voxels:
    """Return the voxels in a box at once, or refuse quickly if they don't fit in memory."""
    header = store.header
    voxel_bytes, memory = 24 + header.schema.value_bytes, memory_bytes()
    room = min(header.voxel_count, math.prod(b - a for a, b in zip(*_index_range(header, box), strict=True)))
    if room * voxel_bytes > _UNCOUNTED_BYTES:
        room = count(store, box, memory // voxel_bytes, where)
    try:
        if room * voxel_bytes > memory:
            raise MemoryError
        coords = np.empty((room, 3), np.int64)
        attributes = {a.name: np.empty(room, a.dtype) for a in header.schema.attributes}
    except MemoryError:
        raise MemoryError(
            f"{'' if box is None and where is None else 'at least '}{room:,} voxels don't fit in memory; "
            "give a box with fewer, or use iter_voxels"
        ) from None
    arrays, done = [coords, *attributes.values()], 0
    for chunk in chunks(store, box, where):
        start, done = done, done + len(chunk)
        if done > room:
            raise SceneFileError(f"{store.path} is malformed: it holds more voxels than its header says")
        for array, part in zip(arrays, [chunk.coords, *chunk.attributes.values()], strict=True):
            array[start:done] = part
    for array in arrays:
        array.resize((done, *array.shape[1:]), refcheck=False)
    return Voxels(coords, grid_of(store), **attributes)


def dense(
    store: Store, box: Box | ArrayLike | None, name: str | None, fill: ArrayLike, where: Filter | None
) -> Array:
    """Return one attribute of a box's voxels as an array, or without a name whether each voxel is there."""
    from treeletcl.tree.selecting import attribute_named
    from treeletcl.tree.walk import walk

    header = store.header
    attribute = None if name is None else attribute_named(header, name)
    dtype, bounds = attribute.dtype if attribute else np.dtype(bool), np.array([header.low, header.high])
    if box is not None:
        box = _as_box(box)
        indices = box.indices(header.origin, header.voxel_size)
        bounds = np.where(np.isinf([box.low, box.high]), indices.clip(*bounds), indices)
    shape = (bounds[1] - bounds[0]).clip(0).tolist()
    if math.prod(shape) * dtype.itemsize > memory_bytes():
        raise MemoryError(
            f"{' x '.join(map(str, shape))} values of {dtype} don't fit in memory; give a smaller box, "
            "or use iter_voxels"
        )
    with np.errstate(all="ignore"):
        value = np.asarray(fill).astype(dtype.base)
    if dtype.base.kind != "f" and (value != fill).any():
        raise ValueError(f"fill is {fill!r}, which {dtype.base} cannot hold")
    array = np.zeros(shape, dtype)
    if value.any():
        array[...] = value
    elements = array.reshape(-1).view(f"V{dtype.itemsize}" if attribute else bool)
    for coords, values in walk(store, *_index_range(header, box), where):
        x, y, z = map(np.subtract, coords.T, bounds[0])
        elements[(x * shape[1] + y) * shape[2] + z] = attribute.items(values) if attribute else True
    return array


def _as_box(box: Box | ArrayLike) -> Box:
    if isinstance(box, Box):
        return box
    if (corners := np.asarray(box)).shape != (2, 3):
        raise ValueError(f"box must be a Box or a (low, high) pair of points, not of shape {corners.shape}")
    return Box(*corners)


def _index_range(header: Header, box: Box | ArrayLike | None) -> tuple[Index, Index]:
    """Return the half-open range of indices that a box of world coordinates shares with the scene's."""
    if box is None:
        return header.low, header.high
    low, high = _as_box(box).indices(header.origin, header.voxel_size).clip(header.low, header.high).tolist()
    return tuple(low), tuple(high)
