"""What a slot of a stream holds, and how callers' arrays become rows of bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treeletcl.arrays.types import Array, Bytes
from treeletcl.display.sizes import Size, parse_size

StreamSpec = Size | DTypeLike
"""The bytes of a slot, or its NumPy dtype."""


@dataclass(frozen=True)
class Stream:
    """A slot is an array of `dtype` and `shape`. A `raw` stream was given as a size, and takes any bytes."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    slot_bytes: int
    raw: bool

    @classmethod
    def parse(cls, name: str, spec: Any) -> Self:
        if not isinstance(name, str):
            raise TypeError(f"a stream's name must be a str, not {type(name).__name__}")
        if spec[:1].isdigit() if isinstance(spec, str) else spec is None or np.isscalar(spec):
            size = parse_size(spec, f"stream {name!r}")
            stream = cls(name, np.dtype(np.uint8), (size,), size, raw=True)
        else:
            dtype = np.dtype(spec)
            stream = cls(name, dtype.base, dtype.shape, dtype.itemsize, raw=False)
        if stream.dtype.hasobject:
            raise TypeError(f"stream {name!r} holds Python objects, which a device cannot")
        if not stream.slot_bytes:
            raise ValueError(f"stream {name!r} has no bytes a slot; it needs at least one")
        return stream

    @classmethod
    def parse_all(cls, streams: Mapping[str, StreamSpec]) -> dict[str, Self]:
        if not isinstance(streams, Mapping):
            raise TypeError(f"streams must be a dict such as {{'nodes': 1024}}, not {type(streams).__name__}")
        if not streams:
            raise ValueError("streams is empty; a pool needs at least one, such as {'nodes': 1024}")
        return {name: cls.parse(name, spec) for name, spec in streams.items()}

    def typed(self, rows: Bytes) -> Array:
        """View rows of bytes as slots."""
        return rows.view(self.dtype).reshape(len(rows), *self.shape)

    def rows(self, data: ArrayLike, count: int) -> Bytes:
        """Return the caller's data as `count` rows of bytes, without a copy where that can be done."""
        if self.raw and type(data) is np.ndarray and data.shape == (count, self.slot_bytes):
            if data.dtype == self.dtype:
                return data
        elif isinstance(data, bytes):
            return self._view(np.frombuffer(data, np.uint8), count)
        return self._view(np.ascontiguousarray(data if self.raw else self._converted(data)), count)

    def destination(self, array: Array, count: int) -> Bytes:
        """View an array that is to be filled in place as `count` rows of bytes."""
        if not isinstance(array, np.ndarray):
            raise TypeError(f"stream {self.name!r} needs a NumPy array to fill, not {type(array).__name__}")
        if not (array.flags.c_contiguous and array.flags.writeable):
            raise ValueError(f"stream {self.name!r} needs a C-contiguous, writable array to fill")
        if not self.raw and array.dtype != self.dtype:
            raise TypeError(f"stream {self.name!r} holds {self.dtype}, but the array holds {array.dtype}")
        return self._view(array, count)

    def _view(self, array: Array, count: int) -> Bytes:
        """View a contiguous array as `count` rows of bytes."""
        if array.dtype.hasobject:
            raise TypeError(f"stream {self.name!r} takes an array of numbers, not of Python objects")
        if array.nbytes != count * self.slot_bytes or (array.ndim > 1 and count not in (1, len(array))):
            row_bytes = math.prod(array.shape[1:]) * array.itemsize
            raise ValueError(
                f"stream {self.name!r} needs {count} rows of {self.slot_bytes} bytes, one a slot, but the "
                f"{array.dtype} array of shape {array.shape} has {len(array)} of {row_bytes}"
            )
        return array.reshape(-1).view(np.uint8).reshape(count, self.slot_bytes)

    def _converted(self, data: Any) -> Array:
        """Convert to the stream's dtype. Floats may round, but any other change of a value is an error."""
        wanted = self.dtype
        # Only a dtype tells NumPy that the tuples of a list are structs.
        given = np.asarray(data, _boxed(wanted) if wanted.names and isinstance(data, list | tuple) else None)
        if given.dtype == wanted:
            return given
        converted = np.zeros(given.shape, wanted)
        if not _convert(given, converted):
            raise TypeError(f"stream {self.name!r} holds {wanted}, which cannot hold these values: {given}")
        return converted


def _boxed(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a struct like `dtype` whose members are Python objects, so that no value is cast yet."""
    if dtype.names is None:
        return np.dtype(object)
    return np.dtype([(name, _boxed(dtype[name].base), dtype[name].shape) for name in dtype.names])


def _convert(given: Array, out: Array) -> bool:
    """Store `given` in `out`, and return whether its values survived."""
    if given.dtype.names != out.dtype.names or given.shape != out.shape:
        return False
    if out.dtype.names:
        return all(_convert(given[name], out[name]) for name in out.dtype.names)
    if given.dtype.kind == "c" and out.dtype.kind != "c":
        return not given.imag.any() and _convert(given.real, out)
    try:
        with np.errstate(all="ignore"):
            out[...] = given
            if out.dtype.kind not in "fc":
                return np.array_equal(given, out)
            infinite = np.isinf(out)
            return bool(np.isinf(given[infinite].astype(np.clongdouble)).all())
    except (OverflowError, TypeError, ValueError):
        return False
