"""Memory shared by CUDA and NVIDIA's OpenCL. It needs only CUDA's driver, not its toolkit."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import pyopencl as cl

from treeletcl.errors import DeviceError
from treeletcl.pool.nvidia import is_nvidia

_PCI_BUS_ID, _PINNED, _ON_DEVICE, _FILE_DESCRIPTOR, _READ_WRITE = 33, 1, 1, 1, 3
_CL_OPAQUE_FD, _CL_DEVICE_LIST = 0x2060, 0x2051
"""Properties of ``cl_khr_external_memory``."""
_ZERO = c_uint64(0)


class CudaBlock:
    """CUDA memory at `address`. It is also the OpenCL `buffer`, unless that is None."""

    def __init__(self, address: int, size: int, buffer: cl.Buffer | None) -> None:
        self.address, self.size, self.buffer = address, size, buffer


class CudaDevice:
    """The primary context of one device, which is the one that PyTorch, CuPy and JAX use."""

    def __init__(self, number: int) -> None:
        self._driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        self._number, self._device, self._context = number, c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), number)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)

    def wait(self) -> None:
        """Wait for the work of every stream."""
        with self._current():
            self._call("cuCtxSynchronize")

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy bytes between any two addresses, of the host or the device, and wait."""
        with self._current():
            self._call("cuMemcpy", c_uint64(target), c_uint64(source), c_size_t(size))
            self._call("cuCtxSynchronize")

    def allocate(self, size: int, queue: cl.CommandQueue) -> CudaBlock:
        """Return at least `size` bytes, which the queue's device shares if it is this one."""
        with self._current():
            return self._shared(size, queue) if self._can_share(queue.device) else self._plain(size)

    def _can_share(self, device: cl.Device) -> bool:
        bus = c_int()
        self._call("cuDeviceGetAttribute", byref(bus), _PCI_BUS_ID, self._device)
        imports = is_nvidia(device) and "cl_khr_external_memory_opaque_fd" in device.extensions
        return imports and device.get_info(cl.device_info.PCI_BUS_ID_NV) == bus.value

    def _plain(self, size: int) -> CudaBlock:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return self._freed_by(CudaBlock(address.value, size, None), [("cuMemFree_v2", address)])

    def _shared(self, size: int, queue: cl.CommandQueue) -> CudaBlock:
        location, step = (_ON_DEVICE, self._number), c_size_t()
        properties = (c_int * 8)(_PINNED, _FILE_DESCRIPTOR, *location)
        self._call("cuMemGetAllocationGranularity", byref(step), properties, 0)
        length, handle, address, descriptor = (
            c_size_t(size + -size % step.value),
            c_uint64(),
            c_uint64(),
            c_int(),
        )
        self._call("cuMemCreate", byref(handle), length, properties, _ZERO)
        self._call("cuMemAddressReserve", byref(address), length, _ZERO, _ZERO, _ZERO)
        self._call("cuMemMap", address, length, _ZERO, handle, _ZERO)
        undo = [
            ("cuMemUnmap", address, length),
            ("cuMemAddressFree", address, length),
            ("cuMemRelease", handle),
        ]
        block = self._freed_by(CudaBlock(address.value, length.value, None), undo)
        self._call("cuMemSetAccess", address, length, (c_int * 3)(*location, _READ_WRITE), c_size_t(1))
        self._call("cuMemExportToShareableHandle", byref(descriptor), handle, _FILE_DESCRIPTOR, _ZERO)
        block.buffer = _imported(queue, descriptor.value, length.value)
        return block

    def _freed_by(self, block: CudaBlock, calls: list[Any]) -> CudaBlock:
        def free() -> None:
            with self._current():
                for name, *arguments in [("cuCtxSynchronize",), *calls]:
                    self._call(name, *arguments)

        weakref.finalize(block, free).atexit = False
        return block

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            raise DeviceError(f"CUDA failed while passing a tensor: {name}: {(text.value or b'').decode()}")


cuda_device = functools.cache(CudaDevice)


def _imported(queue: cl.CommandQueue, descriptor: int, size: int) -> cl.Buffer:
    """Make a buffer of exported memory, which takes over the descriptor. PyOpenCL lacks this call."""
    create = ctypes.CDLL(cl._cl.__file__).clCreateBufferWithProperties
    create.restype, status = c_void_p, c_int()
    properties = (c_uint64 * 6)(_CL_OPAQUE_FD, descriptor, _CL_DEVICE_LIST, queue.device.int_ptr, 0, 0)
    flags = c_uint64(cl.mem_flags.READ_WRITE)
    handle = create(c_void_p(queue.context.int_ptr), properties, flags, c_size_t(size), None, byref(status))
    if status.value:
        raise DeviceError(f"OpenCL cannot use CUDA's memory (status {status.value}); pass tensor.cpu()")
    buffer: Any = cl.Buffer.from_int_ptr(handle, retain=False)
    return buffer  # type: ignore[no-any-return]
