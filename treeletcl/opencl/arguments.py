"""Checking a call's arguments against a kernel's parameters. OpenCL itself compares only their sizes."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.lib.recfunctions import structured_to_unstructured
from pyopencl import cltypes
from pyopencl.array import Array as DeviceArray

from treeletcl.opencl.parameters import Declaration, declarations

_NUMBERS = {
    "char": "i1", "short": "i2", "int": "i4", "long": "i8",
    "uchar": "u1", "ushort": "u2", "uint": "u4", "ulong": "u8",
    "half": "f2", "float": "f4", "double": "f8",
}  # fmt: skip
_BUILT_IN = re.compile(rf"({'|'.join(_NUMBERS)})(2|3|4|8|16)?")
_TYPEDEF = re.compile(r"\btypedef\s+(?:const\s+)?(enum\b[^;]*\}|[\w\s]+?)\s*\b(\w+)\s*;")
_Type = tuple[np.dtype[Any], int]
"""A number's dtype, and how many of them a vector has."""


class KernelArguments:
    """Turns the arguments of a call into what `kernel.set_args` takes, or raises and names the wrong one.

    `kernel` comes from `build_program`. Its first `skip` parameters are not the caller's. `source` is
    searched for typedefs; structs, and ambiguous typedefs, are passed on unchecked.
    """

    def __init__(self, kernel: cl.Kernel, skip: int = 0, source: str = "") -> None:
        self._name = kernel.function_name
        self._parameters = [
            _Parameter(f"argument {index} of {self._name}", declaration, _typedefs(source))
            for index, declaration in enumerate(declarations(kernel)[skip:])
        ]

    def __call__(self, arguments: Sequence[object]) -> list[object]:
        if len(arguments) != len(self._parameters):
            raise TypeError(
                f"{self._name} takes {len(self._parameters)} arguments of its own, not {len(arguments)}"
            )
        return [
            value if type(value) in parameter.taken_as_given else parameter.take(value)
            for parameter, value in zip(self._parameters, arguments, strict=False)
        ]


def buffer_of(array: DeviceArray, name: str) -> object:
    """Return the buffer that a kernel reads `array` from."""
    if array.offset or not array.flags.c_contiguous:
        raise ValueError(f"{name} is a slice or a transpose; pass a contiguous array, such as its copy")
    return array.base_data


class _Parameter:
    def __init__(self, label: str, declaration: Declaration, typedefs: dict[str, set[str]]) -> None:
        declared, name, self._is_const = declaration
        self._label, self._is_pointer = f"{label} ({declared} {name})", declared.endswith("*")
        self._type = _resolve(declared.rstrip("* "), typedefs)
        self._accepted: set[tuple[np.dtype[Any], tuple[int, ...]]] = set()
        self.taken_as_given: set[type] = set()
        if self._is_pointer:
            self.taken_as_given = {cl.Buffer, type(None)}
        elif self._type and self._type[1] == 1:
            self.taken_as_given = {self._type[0].type}

    def take(self, value: Any) -> object:
        if isinstance(value, np.ndarray):
            if value.ndim:
                advice = "pyopencl.array.to_device(queue, array)" if self._is_pointer else "one value"
                raise TypeError(f"{self._label} is a NumPy array; pass {advice}")
            value = value[()]
        if self._type and not self._is_pointer:
            return self._number(value, *self._type)
        if isinstance(value, DeviceArray):
            if self._type and (key := (value.dtype, value.shape[1:][-1:])) not in self._accepted:
                self._check_elements(*key, *self._type)
                self._accepted.add(key)
            return buffer_of(value, self._label)
        if isinstance(value, int | float) and not isinstance(value, np.generic):
            raise TypeError(f"{self._label} takes no Python number; give a type, as in np.float32({value})")
        if self._is_pointer and isinstance(value, np.generic):
            raise TypeError(f"{self._label} takes an array on the device, not {value!r}")
        return value

    def _number(self, value: Any, dtype: np.dtype[Any], width: int) -> object:
        if width == 1:
            if not isinstance(value, int | float | np.integer | np.floating | np.bool):
                raise TypeError(f"{self._label} takes a number, not {type(value).__name__}")
            return self._exactly(value, dtype)
        vector: Any = cltypes.vec_types[dtype, width]
        if isinstance(value, np.void) and value.dtype == vector:
            return value
        if not isinstance(value, np.void) or len(value.dtype.names or ()) not in (width, len(vector)):
            raise TypeError(f"{self._label} takes a vector of {width}, from pyopencl.cltypes")
        numbers = [self._exactly(n, dtype) for n in structured_to_unstructured(np.asarray(value))[:width]]
        return np.array((*numbers, 0)[: len(vector)], vector)[()]

    def _exactly(self, value: Any, dtype: np.dtype[Any]) -> object:
        """Convert a number, or raise if that changes it. As in NumPy, only a Python float may round."""
        number = value.item() if isinstance(value, np.generic) else value
        try:
            with np.errstate(over="raise"):
                converted = dtype.type(number if dtype.kind == "f" else int(number))
            rounds = dtype.kind == "f" and (type(value) is float or number != number)
            if rounds or converted.item() == number:
                return converted
        except (ArithmeticError, ValueError):
            pass
        raise ValueError(f"{self._label} is {value!r}, which {dtype} cannot hold exactly")

    def _check_elements(self, given: Any, row: tuple[int, ...], dtype: np.dtype[Any], width: int) -> None:
        if given in cltypes.vec_type_to_scalar_and_count:
            given, row = cltypes.vec_type_to_scalar_and_count[given][0], (len(given),)
        if given.kind == "c":
            given, row = np.finfo(given).dtype, (2,)
        if given.kind == "V" or dtype.itemsize == 1:
            return  # The kernel may reinterpret structs and bytes as it likes.
        if given.kind in "iu" and dtype.kind == "f" and width > 1 and not (row or self._is_const):
            return  # A flat integer array may be scratch memory for writable float vectors.
        are_integers = given.kind in "iu" and dtype.kind in "iu"
        if (
            not given.isnative
            or not (
                given == dtype
                or (are_integers and given.itemsize == dtype.itemsize)
                or (are_integers and row == (dtype.itemsize / given.itemsize,))  # Such as RGBA in one uint.
                or (given.str[1:], dtype.str[1:])
                in (("f8", "u8"), ("f2", "u2"))  # Raw bits, for devices without double or half.
            )
        ):
            raise TypeError(
                f"{self._label} holds {given}, not {dtype}; convert it with astype, or pass array.data "
                "for the kernel to take its bytes as they are"
            )
        if width == 3 and row == (3,):
            raise TypeError(
                f"{self._label} has rows of 3 numbers, but a vector of 3 takes the room of 4; pad the rows, "
                "or read them with vload3"
            )


@functools.lru_cache(maxsize=16)
def _typedefs(source: str) -> dict[str, set[str]]:
    """What each name is defined as. Branches of an ``#if`` can give it several meanings."""
    meanings: dict[str, set[str]] = {}
    for meaning, name in _TYPEDEF.findall(source):
        meanings.setdefault(name, set()).add(meaning)
    return meanings


def _resolve(name: str, typedefs: dict[str, set[str]]) -> _Type | None:
    words = [word for word in name.split() if word not in ("signed", "unsigned", "int")] or ["int"]
    spelled = "int" if re.match(r"enum\b", name) else "u" * ("unsigned" in name.split()) + words[0]
    if match := _BUILT_IN.fullmatch(spelled):
        return np.dtype(_NUMBERS[match[1]]), int(match[2] or 1)
    others = {other: meanings for other, meanings in typedefs.items() if other != name}
    types = {_resolve(meaning, others) for meaning in typedefs.get(name, ())}
    return types.pop() if len(types) == 1 else None
