"""NumPy ``.npy`` and ``.npz``: dense grids, tables of points, and lists of voxels.

Arrays are read a slab at a time. A memory map would leave every page that it has read in the process.
"""

import itertools
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import IO

import numpy as np

from treeletcl.arrays.types import Array, Bools, Int64s
from treeletcl.data.crs import System, recorded
from treeletcl.data.no_data import without_no_data
from treeletcl.data.sources import Voxels, is_filled
from treeletcl.readers.clouds import Cloud, RawPoints
from treeletcl.readers.columns import Columns, check_guessed_color, given_names, guess_names, native
from treeletcl.readers.reading import Reading, Request, checked_grid

MAX_ROW_VALUES = 4096
MAX_FORTRAN_ROW_VALUES = 128
_MOST_TEXT_BYTES = 1 << 20
_SLAB_BYTES = 32 << 20
_GRID = ("origin", "voxel_size", "up")
_POINTS = ("points", "positions", "xyz")
_COLORS = ("color", "colors", "rgb")
RESERVED_NAMES = ("coords", "crs", *_GRID, *_POINTS, *_COLORS[1:])
"""In an archive, an attribute with one of these names is called ``attributes/NAME``."""


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is truncated or damaged, or is no .npz archive: {error}") from error


class _Stored:
    """An array in a file or an archive, of which only the header has been read."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path, self.member, self.name = path, member, member or "the array"
        with self._open() as file:
            try:
                is_short = np.lib.format.read_magic(file) == (1, 0)
                reader = (
                    np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
                )
                shape, self.fortran_order, self.dtype = reader(file)
            except (ValueError, TypeError, SyntaxError, IndexError, tokenize.TokenError) as error:
                raise ValueError(f"{self.name} is truncated or not in NumPy's format: {error}") from error
            self.start = file.tell()
        self.shape = tuple(map(int, shape))  # NumPy lets True pass for a side.
        if min(self.shape, default=0) < 0 or math.prod(filter(None, self.shape)) >= 2**62:
            raise ValueError(f"{self.name} has the impossible shape {self.shape}")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if not self.member:
            with self.path.open("rb") as file:
                yield file
        else:
            with _unzipping(), zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                yield member

    def _take(self, file: IO[bytes], count: int) -> Array:
        """Read the next `count` values."""
        data = file.read(count * self.dtype.itemsize)
        if len(data) < count * self.dtype.itemsize:
            raise ValueError(f"it is truncated: {self.name} is too short for its shape {self.shape}")
        return native(np.frombuffer(data, self.dtype))

    def small(self, most_bytes: int = 16) -> object:
        """Return an entry that describes the grid, as a Python number, a list of three, or a text."""
        if math.prod(self.shape) > 3 or self.dtype.kind not in "iufU" or self.dtype.itemsize > most_bytes:
            raise ValueError(f"{self.name} is {self.dtype} of shape {self.shape}, which describes no grid")
        with self._open() as file:
            file.read(self.start)
            values = self._take(file, math.prod(self.shape))
        return values.tobytes().decode("utf-32") if self.dtype.kind == "U" else values.squeeze().tolist()

    def rows(self, axes: int, step: int) -> Iterator[Array]:
        """Yield `step` items at a time, in the file's order. The first `axes` axes number the items."""
        count, row_shape = math.prod(self.shape[:axes]), self.shape[axes:]
        width = math.prod(row_shape)
        kinds = [self.dtype[name].kind for name in self.dtype.names] if self.dtype.names else self.dtype.kind
        most = MAX_FORTRAN_ROW_VALUES if self.fortran_order else MAX_ROW_VALUES
        if not set(kinds) & set("biuf") or self.dtype.hasobject or not 0 < width <= most:
            raise ValueError(
                f"{self.name} is {self.dtype} of shape {self.shape}, not 1 to {most} numbers an item"
            )
        with ExitStack() as stack:
            # In Fortran order an item's values lie far apart, so each has a file position of its own.
            files = [stack.enter_context(self._open()) for _ in range(width if self.fortran_order else 1)]
            for number, file in enumerate(files):
                file.seek(self.start + number * count * self.dtype.itemsize)
            for done in range(0, count, step):
                size = min(step, count - done)
                if len(files) == 1:
                    yield self._take(files[0], size * width).reshape(size, *row_shape)
                else:
                    yield (
                        np.stack([self._take(file, size) for file in files]).reshape(*row_shape[::-1], size).T
                    )


def _step(max_items: int, *arrays: _Stored, axes: int = 1) -> int:
    """Return how many items to read at a time, so that a slab of all `arrays` stays small."""
    row_bytes = sum(array.dtype.itemsize * math.prod(array.shape[axes:]) for array in arrays)
    return max(1, min(max(max_items, 1 << 16), _SLAB_BYTES // max(row_bytes, 32)))


def read(path: Path, request: Request) -> Reading:
    if path.suffix.lower() == ".npy":
        return _read_one(_Stored(path), request)
    with _unzipping(), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    arrays = {member.removesuffix(".npy"): _Stored(path, member) for member in members}
    key = next((name for name in ("coords", *_POINTS) if name in arrays), None)
    if key:
        return _read_list(key, arrays, request)
    if len(arrays) == 1:
        return _read_one(arrays.popitem()[1], request)
    raise ValueError(f"it holds the arrays {list(arrays)}; it needs 'coords', 'points', or one array alone")


def _read_one(array: _Stored, request: Request) -> Reading:
    """Read a lone array: a dense grid if it has three axes, or else a table of points."""
    shape = array.shape
    if array.dtype.kind in "biuf" and (len(shape) == 3 or (len(shape) == 4 and shape[3] in (1, 3, 4))):
        request.check(() if shape[3:] in ((3,), (4,)) else ("label", "value"))
        return Reading("voxels", "z", _dense(array, request), origin=(0.0, 0.0, 0.0), voxel_size=1.0)
    if len(shape) == 1 and (fields := array.dtype.names):
        names = [name for name in fields if array.dtype[name].kind in "biuf"]
    elif len(shape) == 2 and shape[1] >= 3 and array.dtype.kind in "iuf":
        if request.columns:
            names = given_names(request.columns, shape[1])
        else:
            names = guess_names(next(array.rows(1, 1000), np.empty((0, 3))).astype(np.float64))
    else:
        raise ValueError(
            f"the array is {array.dtype} of shape {shape}; a grid has the shape (x, y, z) or "
            "(x, y, z, 3 or 4), and a table of points (n, 3 or more)"
        )
    columns = Columns.named(names, request)

    def batches(max_items: int) -> Iterator[RawPoints]:
        for rows in array.rows(1, _step(max_items, array)):
            batch = columns.batch(list(rows.T) if rows.ndim == 2 else [rows[name] for name in names])
            if rows.ndim == 2 and not request.columns:
                check_guessed_color(batch)
            yield batch

    return Cloud(batches, request).reading(shape[0], columns.system)


def _as_voxels(cloud: Cloud, max_items: int) -> Iterator[Voxels]:
    """Yield voxels by way of a `Cloud`, which decides the depth of their colours."""
    return (Voxels(points.positions, **points.attributes) for points in cloud(max_items))


def _dense(array: _Stored, request: Request) -> Callable[[int], Iterator[Voxels]]:
    """Return the reader of a dense grid.

    Zero means empty, unless there is a threshold or the grid has a negative value. A negative value may turn
    up late, and the earlier slabs are then read again for their zeros.
    """
    is_color, threshold = array.shape[3:] in ((3,), (4,)), request.threshold

    def slabs(max_items: int) -> Iterator[tuple[int, Array]]:
        step = _step(max_items, array, axes=3)
        for number, rows in enumerate(array.rows(3, step)):
            yield number * step, rows if is_color else rows.ravel()

    def batch(elements: Int64s, values: Array) -> RawPoints:
        indices = np.unravel_index(elements, array.shape[:3], "F" if array.fortran_order else "C")
        color = values[:, :3] if is_color else None
        return RawPoints(np.stack(indices, axis=1), color, dict.fromkeys(request.attributes, values))

    def chosen(rows: Array) -> Bools:
        return is_filled(rows) if threshold is None else rows >= np.float64(threshold)

    def zeros(start: int, rows: Array) -> RawPoints:
        return batch(start + (elements := np.flatnonzero(rows == 0)), rows[elements])

    def colors(max_items: int) -> Iterator[RawPoints]:
        for start, rows in slabs(max_items):
            # Alpha tells which elements are filled; without it, those that are not black.
            channels = rows.T[3 if array.shape[3] == 4 else 0 :]
            elements = np.flatnonzero(reduce(np.logical_or, map(chosen, channels)))
            yield batch(start + elements, rows[elements])

    def numbers(max_items: int) -> Iterator[RawPoints]:
        keeps_zeros = False
        for number, (start, rows) in enumerate(slabs(max_items)):
            elements = np.flatnonzero(rows != 0 if threshold is None else chosen(rows))
            if (missing := np.isnan(values := without_no_data(rows.take(elements)))).any():
                elements, values = elements[~missing], values[~missing]
            if threshold is None and not keeps_zeros and values.min(initial=0) < 0:
                keeps_zeros = True
                yield from itertools.starmap(zeros, itertools.islice(slabs(max_items), number))
            yield batch(start + elements, values)
            if keeps_zeros:
                yield zeros(start, rows)

    return partial(_as_voxels, Cloud(colors if is_color else numbers, request))


def _read_list(key: str, arrays: dict[str, _Stored], request: Request) -> Reading:
    """Read an archive whose array `key` lists voxels or points.

    Every other array with a row for each item is an attribute. Voxels get all of those, and points the ones
    that were asked for.
    """
    main = arrays.pop(key)
    if len(main.shape) != 2 or main.shape[1] != 3 or main.dtype.kind not in "iuf":
        raise ValueError(f"{key!r} is {main.dtype} of shape {main.shape}; it must be numbers of shape (n, 3)")
    is_voxels = key == "coords" and main.dtype.kind != "f"
    grid = {name: arrays.pop(name).small() for name in _GRID if name in arrays}
    origin, voxel_size, up = checked_grid(**grid)
    has_system = "crs" in arrays and arrays["crs"].dtype.kind == "U" and not arrays["crs"].shape
    system = recorded(str(arrays["crs"].small(_MOST_TEXT_BYTES))) if has_system else System()
    for name, array in arrays.items():
        if name in _COLORS and (array.shape[:1] != main.shape[:1] or array.shape[1:] not in ((3,), (4,))):
            raise ValueError(f"{name!r} has shape {array.shape}; it must be ({main.shape[0]}, 3)")
    others = {
        name.removeprefix("attributes/"): array
        for name, array in arrays.items()
        if array.shape[:1] == main.shape[:1] and array.dtype.kind in "biuf"
    }
    color = next((others.pop(name) for name in _COLORS if name in arrays and name in others), None)
    request.check(others)
    others = {name: array for name, array in others.items() if is_voxels or name in request.attributes}
    stored = [main, *others.values(), *([color] if color else [])]

    def batches(max_items: int) -> Iterator[RawPoints]:
        step = _step(max_items, *stored)
        for positions, *rest in zip(*(array.rows(1, step) for array in stored), strict=True):
            colors = rest.pop()[:, :3] if color else None
            values = rest if is_voxels else map(without_no_data, rest)
            yield RawPoints(positions, colors, dict(zip(others, values, strict=True)))

    if is_voxels:
        chunks = partial(_as_voxels, Cloud(batches, request))
        return Reading("voxels", up, chunks, origin, voxel_size, main.shape[0], system=system)
    return Cloud(batches, request).reading(main.shape[0], system, up)
