"""Checking and flattening a query's arrays, and giving its results the caller's shape and type."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import ArrayLike
from pyopencl.array import Array as DeviceArray

from treeletcl.arrays.types import Array
from treeletcl.data.sources import as_indices, as_triples, unmasked
from treeletcl.opencl.arguments import buffer_of
from treeletcl.system import memory_bytes
from treeletcl.tensors.bridge import Bridge, is_tensor

Arrays = ArrayLike | DeviceArray

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_UNCHECKED_BYTES = 1 << 27


class QueryItems(NamedTuple):
    """A query's items, flat and contiguous.

    Each of `triples` has shape (n, 3), or (1, 3) if broadcast. Each of `numbers` has shape (n,), or is a
    scalar. Floats in `numbers` and in the results are of `dtype`.
    """

    shape: tuple[int, ...]
    triples: dict[str, Any]
    numbers: dict[str, Any]
    dtype: np.dtype[Any]
    device_queue: cl.CommandQueue | None
    """The queue if any of the arrays is PyOpenCL's, as the results then are."""
    give: Callable[[Any], Any] | None = None
    """If any of the arrays was a CUDA tensor, this converts a result to one."""

    @classmethod
    def of(cls, bridge: Bridge, triples: Mapping[str, Any], numbers: Mapping[str, Any]) -> Self:
        """Check shapes and types, and broadcast. The values are checked on the device, which is faster."""
        if (dtype := _ready_dtype(triples, numbers)) is not None:
            scalars = {name: dtype.type(number) for name, number in numbers.items()}
            return cls((len(next(iter(triples.values()))),), dict(triples), scalars, dtype, None)
        queue, give = bridge.queue, None
        if any(map(is_tensor, (*triples.values(), *numbers.values()))):
            taken, give = bridge.take_all({**triples, **numbers}, row_names=triples.keys())
            triples, numbers = ({name: taken[name] for name in given} for given in (triples, numbers))
        triples = {name: _triples(array, name) for name, array in triples.items()}
        limits = numbers
        numbers = {name: _numbers(a, name) for name, a in limits.items() if not _is_plain_number(a)}
        shape = _common_shape(triples, numbers)
        check_fits(math.prod(shape), 12 * len(triples), "items")
        on_device = {name: a for name, a in (triples | numbers).items() if isinstance(a, DeviceArray)}
        is_single = all(array.dtype == _FLOAT32 for array in (on_device or triples).values())
        dtype = _FLOAT32 if is_single else _FLOAT64
        for name, array in on_device.items():
            _accept(array, name, dtype, queue)
        for name, array in triples.items():
            triples[name] = _unrounded(_flat(array, name, shape, (3,)), dtype)
        for name, array in numbers.items():
            numbers[name] = _converted(_flat(array, name, shape, ()) if array.size != 1 else array, dtype)
            if array.size == 1:
                numbers[name] = (array.get() if name in on_device else numbers[name]).flat[0]
        numbers = {name: numbers[name] if name in numbers else dtype.type(a) for name, a in limits.items()}
        return cls(shape, triples, numbers, dtype, queue if on_device else None, give)

    @classmethod
    def of_indices(cls, bridge: Bridge, indices: Any, name: str) -> Self:
        """As `of`, for one array of voxel indices."""
        taken, give = (
            bridge.take_all({name: indices}, [name]) if is_tensor(indices) else ({name: indices}, None)
        )
        indices, queue = _triples(taken[name], name), bridge.queue
        shape = indices.shape[:-1]
        check_fits(math.prod(shape), 24, "items")
        if isinstance(indices, DeviceArray):
            _accept(indices, name, np.dtype(np.int64), queue)
            return cls(shape, {name: _flat(indices, name, shape, (3,))}, {}, _FLOAT64, queue, give)
        flat = np.ascontiguousarray(as_indices(indices.reshape(-1, 3), name), np.int64)
        return cls(shape, {name: flat}, {}, _FLOAT64, None, give)

    @property
    def item_count(self) -> int:
        return math.prod(self.shape)

    def part(self, items: slice) -> "QueryItems":
        """Return some of the items of a batch on the host."""
        triples = {name: a if len(a) == 1 else a[items] for name, a in self.triples.items()}
        numbers = {name: a[items] if a.shape else a for name, a in self.numbers.items()}
        return QueryItems((items.stop - items.start,), triples, numbers, self.dtype, None)

    def on_host(self) -> dict[str, Array]:
        """Return a float64 copy of each array, broadcast to all items."""
        return {
            name: np.broadcast_to(a.get() if isinstance(a, DeviceArray) else a, shape).astype(np.float64, "C")
            for arrays, shape in ((self.triples, (self.item_count, 3)), (self.numbers, (self.item_count,)))
            for name, a in arrays.items()
        }

    def refuse(self, name: str, values: Array, is_bad: Any, fault: str) -> None:
        """Raise for the first bad item, if there is one."""
        if is_bad.any():
            item = ", ".join(map(str, np.unravel_index(is_bad.argmax(), self.shape)))
            raise ValueError(f"{name}[{item}] {fault}: {values[is_bad.argmax()]}")

    def result(self, array: Any, *, by_item: bool = True) -> Any:
        """Return a flat result as the caller's kind of array, and if `by_item` in the items' shape."""
        if by_item and len(self.shape) > 1:
            array = array.reshape(*self.shape, *array.shape[1:])
        if self.give:
            return self.give(array)
        if self.device_queue and isinstance(array, np.ndarray):
            return pyopencl.array.to_device(self.device_queue, np.ascontiguousarray(array))
        return array


def check_fits(count: int, each_bytes: int, what: str) -> None:
    """Refuse arrays that the host's memory can't hold, before anything is computed."""
    if count * each_bytes > _UNCHECKED_BYTES and count * each_bytes > memory_bytes():
        raise MemoryError(f"{count:,} {what} of {each_bytes} bytes don't fit in memory; ask for fewer a call")


def _triples(array: Any, name: str) -> Any:
    """Return an array of shape (..., 3). A lone triple becomes one row."""
    if isinstance(array, DeviceArray):
        if array.shape[-1:] != (3,):
            raise ValueError(f"{name} must have shape (n, 3), not {array.shape}")
        return array if array.ndim > 1 else array[None]
    array = unmasked(array)
    if array.ndim > 1 and array.shape[-1] == 3 and array.dtype.kind in "iuf":
        return array
    return as_triples(array, name)


def _is_plain_number(number: Any) -> bool:
    """Whether it is a Python number that either float type takes without a check or a warning."""
    return type(number) in (int, float) and (number == math.inf or abs(number) < 2**63)


def _ready_dtype(triples: Mapping[str, Any], numbers: Mapping[str, Any]) -> np.dtype[Any] | None:
    """Return the arrays' dtype if kernels can take them as they are. That saves a quarter of a short call."""
    first = next(iter(triples.values()))
    for array in triples.values():
        if type(array) is not np.ndarray or array.shape != first.shape or array.dtype != first.dtype:
            return None
        if not array.flags.c_contiguous:
            return None
    is_ready = first.shape[1:] == (3,) and first.dtype in (_FLOAT32, _FLOAT64)
    return first.dtype if is_ready and all(map(_is_plain_number, numbers.values())) else None


def _numbers(array: Any, name: str) -> Any:
    array = array if isinstance(array, DeviceArray) else unmasked(array)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _common_shape(triples: Mapping[str, Any], numbers: Mapping[str, Any]) -> tuple[int, ...]:
    shapes = {array.shape[:-1] for array in triples.values()}
    try:
        shape: tuple[int, ...] = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()
    except ValueError:
        (a, first), (b, second) = triples.items()
        raise ValueError(f"{a} has shape {first.shape} and {b} {second.shape}; they must match") from None
    for name, array in numbers.items():
        sides = zip(array.shape[::-1], shape[::-1], strict=False)
        if array.ndim > len(shape) or any(own not in (1, side) for own, side in sides):
            raise ValueError(f"{name} must be one number or have shape {shape}, not {array.shape}")
    return shape


def _flat(array: Any, name: str, shape: tuple[int, ...], row: tuple[int, ...]) -> Any:
    """Flatten an array to one row for each item, or to a single row that kernels broadcast."""
    if array.shape == shape + row and len(shape) == 1:
        return array
    rows = math.prod(array.shape[: array.ndim - len(row)])
    if rows not in (1, math.prod(shape)):
        if isinstance(array, DeviceArray):
            raise ValueError(f"{name} has shape {array.shape}; on the device it must have {shape + row}")
        array, rows = np.broadcast_to(array, shape + row), math.prod(shape)
    return array.reshape(rows, *row)


def _converted(array: Any, dtype: np.dtype[Any]) -> Any:
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def _unrounded(array: Any, dtype: np.dtype[Any]) -> Any:
    """As `_converted`, but keep float64 if float32 would round: map coordinates would move by decimetres."""
    converted = _converted(array, dtype)
    if dtype in (array.dtype, _FLOAT64) or (converted == array).all():
        return converted
    return _converted(array, _FLOAT64)


def _accept(array: DeviceArray, name: str, dtype: np.dtype[Any], queue: cl.CommandQueue) -> None:
    """Check an array on the device, and have the queue wait for its pending events."""
    if array.context != queue.context:
        raise ValueError(f"{name} is in another context; make it on scene.queue, or pass its queue to open")
    if array.dtype != dtype:
        wanted = (
            "indices are int64" if dtype.kind == "i" else "a call's arrays are all float32 or all float64"
        )
        raise TypeError(f"{name} holds {array.dtype}; on the device, {wanted}")
    buffer_of(array, name)
    if array.events:
        cl.enqueue_barrier(queue, wait_for=array.events)
