"""What a slot of a stream holds, and how callers' arrays become rows of bytes."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from treeletcl.pool.aligned import Bytes
from treeletcl.sizes import Size, parse_size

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

    def typed(self, rows: Bytes) -> NDArray[Any]:
        """View rows of bytes as slots."""
        return rows.view(self.dtype).reshape(len(rows), *self.shape)

    def rows(self, data: ArrayLike, count: int) -> Bytes:
        """Return the caller's data as `count` rows of bytes, without a copy where that can be done."""
        if self.raw and type(data) is np.ndarray and data.shape == (count, self.slot_bytes):
            if data.dtype == self.dtype:
                return data
        elif isinstance(data, bytes):
            return self._view(np.frombuffer(data, np.uint8), count)
        # Only a dtype tells NumPy that the tuples of a list are structs.
        array = np.asarray(data, self.dtype if self.dtype.names and isinstance(data, list | tuple) else None)
        if not self.raw and array.dtype != self.dtype:
            array = self._converted(array)
        return self._view(np.ascontiguousarray(array), count)

    def destination(self, array: NDArray[Any], count: int) -> Bytes:
        """View an array that is to be filled in place as `count` rows of bytes."""
        if not isinstance(array, np.ndarray):
            raise TypeError(f"stream {self.name!r} needs a NumPy array to fill, not {type(array).__name__}")
        if not (array.flags.c_contiguous and array.flags.writeable):
            raise ValueError(f"stream {self.name!r} needs a C-contiguous, writable array to fill")
        if not self.raw and array.dtype != self.dtype:
            raise TypeError(f"stream {self.name!r} holds {self.dtype}, but the array holds {array.dtype}")
        return self._view(array, count)

    def _view(self, array: NDArray[Any], count: int) -> Bytes:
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

    def _converted(self, array: NDArray[Any]) -> NDArray[Any]:
        """Floats may be rounded to a narrower float. Any other change of a value is refused."""
        wanted = self.dtype
        if array.dtype.names == wanted.names and np.can_cast(array.dtype, wanted, "unsafe"):
            with np.errstate(invalid="ignore"):
                converted = array.astype(wanted)
            if _same_values(array, converted):
                return converted
        raise TypeError(
            f"stream {self.name!r} holds {wanted}, which cannot hold these values of {array.dtype}"
        )


def _same_values(given: NDArray[Any], converted: NDArray[Any]) -> bool:
    if converted.dtype.names:
        return all(_same_values(given[name], converted[name]) for name in converted.dtype.names)
    return given.shape == converted.shape and (
        converted.dtype.kind == "f" or np.array_equal(given, converted)
    )
