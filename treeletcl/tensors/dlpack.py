"""Reading and making DLPack capsules for CUDA memory.

NumPy parses, builds and frees capsules, but only for the host. So a capsule's device field is changed on the
way in and out, and the NumPy array in between only carries the address. Nothing may read its elements.
"""

import ctypes
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

HOST, CUDA, MANAGED = 1, 2, 13
"""``DLDeviceType``."""
_DEVICE_OFFSET = 8
"""A ``DLTensor`` starts with its address, and then its device's type and number as two int32."""
_LEGACY_STREAM = 1
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class CudaView:
    """An array in the memory of the CUDA device numbered `device`. Strides are in bytes."""

    device: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object = field(repr=False)

    @classmethod
    def of(cls, tensor: Any) -> "CudaView":
        """Describe a tensor, and keep it alive."""
        capsule = _with_device(tensor.__dlpack__(stream=_LEGACY_STREAM), HOST, 0)
        carrier = np.from_dlpack(_Capsule(capsule))
        device = int(tensor.__dlpack_device__()[1])
        return cls(device, carrier.ctypes.data, carrier.shape, carrier.strides, carrier.dtype, [carrier])

    def __dlpack__(self, **options: object) -> object:
        """The data is complete, so any stream may use it at once."""
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
        }
        holder = SimpleNamespace(__array_interface__=interface | {"strides": self.strides}, owner=self.owner)
        return _with_device(np.asarray(holder).__dlpack__(), CUDA, self.device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device


@dataclass(frozen=True)
class _Capsule:
    capsule: Any

    def __dlpack__(self, **options: object) -> Any:
        return self.capsule


def _with_device(capsule: object, kind: int, device: int) -> object:
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + _DEVICE_OFFSET)[:] = [
        kind,
        device,
    ]
    return capsule
