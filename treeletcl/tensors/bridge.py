"""Tensors in, and results out.

PyTorch's and CuPy's own memory cannot be shared with OpenCL, so a CUDA tensor is copied on the device into a
block that both see, and results return the same way::

    tensor --CUDA--> shared block --kernel--> results --OpenCL--> shared block --its library--> new tensor

Each step waits for the one before. The last is enqueued on the caller's current stream.
"""

import math
import sys
import threading
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from treeletcl.arrays.types import Array
from treeletcl.opencl.device import build_program, kernel_source
from treeletcl.tensors import cuda
from treeletcl.tensors.dlpack import CUDA, HOST, MANAGED, CudaView

_MOST_AXES = 8
_COPY_METHODS = {"torch": "clone", "cupy": "copy"}
"""These libraries copy a result out of its block at once, so the block can be reused. With any other the
tensor keeps the block, since its copy may be lazy or, as in JAX, share the memory."""

Give = Callable[[Array | DeviceArray], Any]
"""Converts a result to a new tensor of the caller's library."""


def is_tensor(value: object) -> bool:
    """Whether a value is another library's array."""
    return not isinstance(value, np.ndarray | np.generic) and hasattr(value, "__dlpack_device__")


def is_cuda(value: Any) -> bool:
    """Whether a value is a tensor in CUDA memory."""
    return is_tensor(value) and value.__dlpack_device__()[0] in (CUDA, MANAGED)


def on_host(tensor: Any) -> Array:
    """Return a non-CUDA tensor as a NumPy array, which shares its memory if that is the host's."""
    if tensor.__dlpack_device__()[0] != HOST:
        return np.from_dlpack(tensor, device="cpu")
    return np.asarray(tensor) if hasattr(tensor, "__array__") else np.from_dlpack(tensor)


class Bridge:
    """Passes CUDA tensors to and from one queue, through blocks that it keeps from call to call."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue, self._lock = queue, threading.Lock()
        self._blocks: dict[tuple[int, str], cuda.CudaBlock] = {}

    def take_all(
        self, arrays: Mapping[str, Any], row_names: Container[str]
    ) -> tuple[dict[str, Any], Give | None]:
        """Replace each tensor by a NumPy or a PyOpenCL array. Also return a `Give`, if any is CUDA's.

        The arrays named in `row_names` have a vector for each item, on the last axis. Kernels broadcast only
        a single item, so any other CUDA tensor is expanded here to the shape of all items.
        """
        give = next((self._giver(array) for array in arrays.values() if is_cuda(array)), None)
        taken = {name: on_host(a) if is_tensor(a) and not is_cuda(a) else a for name, a in arrays.items()}
        shapes = {name: tuple(a.shape) if hasattr(a, "shape") else np.shape(a) for name, a in taken.items()}
        cuts = {name: max(len(shape) - (name in row_names), 0) for name, shape in shapes.items()}
        try:
            items = np.broadcast_shapes(*(shapes[name][:cut] for name, cut in cuts.items()))
        except ValueError:
            items = None  # The caller names the arrays that don't match.
        for name, array in taken.items():
            if is_cuda(array):
                shape, cut = shapes[name], cuts[name]
                is_as_given = items is None or math.prod(shape[:cut]) == 1
                taken[name] = self._take(
                    array, name, shape if is_as_given else (*(items or ()), *shape[cut:])
                )
        return taken, give

    def _take(self, tensor: Any, name: str, shape: tuple[int, ...]) -> Array | DeviceArray:
        """Return a tensor's values, broadcast to `shape`. They last until the next call with this name."""
        view = CudaView.of(tensor)
        padding = (0,) * (len(shape) - len(view.shape))
        strides = padding + tuple(
            step * (side > 1) for step, side in zip(view.strides, view.shape, strict=True)
        )
        if not math.prod(shape):
            return np.empty(shape, view.dtype)
        reaches = [step * (side - 1) for step, side in zip(strides, shape, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + view.dtype.itemsize
        device, block = self._block(view.device, name, size)
        if block.buffer is None:
            device.copy((data := np.empty(size, np.uint8)).ctypes.data, view.address - before, size)
            return np.ndarray(shape, view.dtype, data, before, strides)
        device.copy(block.address, view.address - before, size)
        if strides == tuple(
            step * (side > 1) for step, side in zip(_c_strides(shape, view.dtype), shape, strict=True)
        ):
            return DeviceArray(self.queue, shape, view.dtype, data=block.buffer)
        return self._gathered(block.buffer, before, replace(view, shape=shape, strides=strides))

    def _giver(self, like: Any) -> Give:
        """Return a function that makes a result a new tensor of the same library and device as `like`."""
        modules = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(like).__mro__)
        library = like.__array_namespace__() if hasattr(like, "__array_namespace__") else None
        library = library or next((module for module in modules if hasattr(module, "from_dlpack")), None)

        def give(result: Array | DeviceArray) -> Any:
            if library is None:
                return result.get() if isinstance(result, DeviceArray) else result
            with self._lock:
                view = self._staged(result, int(like.__dlpack_device__()[1]))
                shared = library.from_dlpack(view)
                if method := _COPY_METHODS.get(library.__name__):
                    return getattr(shared, method)()
                del self._blocks[view.device, ""]
                return shared

        return give

    def copy_into(self, tensor: Any, result: DeviceArray) -> None:
        """Copy an array into a C-contiguous CUDA tensor of its shape and type, and wait."""
        view = CudaView.of(tensor)
        steps = zip(view.strides, _c_strides(view.shape, view.dtype), view.shape, strict=True)
        is_contiguous = all(own == right or side == 1 for own, right, side in steps)
        if (view.shape, view.dtype) != (result.shape, result.dtype) or not is_contiguous:
            raise ValueError(
                f"the tensor must be contiguous {result.dtype} of shape {result.shape}, "
                f"not {view.dtype} of shape {view.shape} with strides {view.strides}"
            )
        with self._lock:
            staged = self._staged(result, view.device)
            cuda.cuda_device(view.device).copy(view.address, staged.address, result.nbytes)

    def close(self) -> None:
        """Free the blocks."""
        self._blocks.clear()

    def _block(self, number: int, name: str, size: int) -> tuple[cuda.CudaDevice, cuda.CudaBlock]:
        """Wait for the queue and for all CUDA streams, and return the block of this name, now idle."""
        device, key = cuda.cuda_device(number), (number, name)
        self.queue.finish()
        device.wait()
        if key not in self._blocks or self._blocks[key].size < size:
            self._blocks.pop(key, None)
            self._blocks[key] = device.allocate(max(size, 1), self.queue)
        return device, self._blocks[key]

    def _staged(self, result: Array | DeviceArray, number: int) -> CudaView:
        device, block = self._block(number, "", result.nbytes)
        if result.nbytes and block.buffer is not None and isinstance(result, DeviceArray):
            source = cast(cl.Buffer, result.data)
            cl.enqueue_copy(self.queue, block.buffer, source, byte_count=result.nbytes).wait()
        elif result.nbytes:
            data = np.ascontiguousarray(result.get() if isinstance(result, DeviceArray) else result)
            device.copy(block.address, data.ctypes.data, data.nbytes)
        shape, dtype = tuple(result.shape), np.dtype(result.dtype)
        return CudaView(number, block.address, shape, _c_strides(shape, dtype), dtype, block)

    def _gathered(self, source: cl.Buffer, start: int, view: CudaView) -> DeviceArray:
        if len(view.shape) > _MOST_AXES:
            raise ValueError(f"a tensor with more than {_MOST_AXES} axes must be contiguous")
        size, padding = view.dtype.itemsize, _MOST_AXES - len(view.shape)
        word = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}[size]
        program = build_program(self.queue.context, f"typedef {word} Word;\n{kernel_source('strided.cl')}")
        layout = np.array([view.shape[::-1] + (1,) * padding, view.strides[::-1] + (0,) * padding], np.int64)
        layout[1] //= size
        dense = DeviceArray(self.queue, view.shape, view.dtype)
        arguments: Any = dense.data, source, np.int64(start // size), *layout.view(cl.cltypes.long8).ravel()
        cl.Kernel(program, "gather_strided")(self.queue, (dense.size,), None, *arguments)
        return dense


def _c_strides(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
