"""Buffers in host memory that NVIDIA's kernels read in place. PyOpenCL does not wrap this extension."""

import ctypes
import functools
from typing import Any

import pyopencl as cl

from treeletcl.display.sizes import format_size
from treeletcl.errors import DeviceError

_MEM_LOCATION_HOST_NV = 1
_POINTER, _FLAGS = ctypes.c_void_p, ctypes.c_uint64


def is_nvidia(device: cl.Device) -> bool:
    """Whether the device's driver has the extension."""
    return "cl_nv_create_buffer" in device.extensions


def create_host_buffer(context: cl.Context, size: int) -> cl.Buffer:
    """Call ``clCreateBufferNV`` of ``cl_nv_create_buffer``."""
    status = ctypes.c_int32()
    create = _create_buffer_nv(context.devices[0].platform.int_ptr)
    flags = cl.mem_flags.READ_WRITE
    handle = create(context.int_ptr, flags, _MEM_LOCATION_HOST_NV, size, None, ctypes.byref(status))
    if status.value:
        raise DeviceError(
            f"The driver cannot pin {format_size(size)} of host memory (status {status.value}); ask for less"
        )
    buffer: Any = cl.Buffer.from_int_ptr(handle, retain=False)
    return buffer  # type: ignore[no-any-return]


@functools.cache
def _create_buffer_nv(platform: int) -> Any:
    # Symbols are looked up through PyOpenCL's own module, which finds the very ICD loader that it links to.
    library = ctypes.CDLL("OpenCL" if hasattr(ctypes, "WinDLL") else cl._cl.__file__)
    find = ctypes.CFUNCTYPE(_POINTER, _POINTER, ctypes.c_char_p)(
        ("clGetExtensionFunctionAddressForPlatform", library)
    )
    signature = ctypes.CFUNCTYPE(_POINTER, _POINTER, _FLAGS, _FLAGS, ctypes.c_size_t, _POINTER, _POINTER)
    return signature(find(platform, b"clCreateBufferNV"))
