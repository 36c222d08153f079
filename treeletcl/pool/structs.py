"""OpenCL C declarations for NumPy dtypes, checked against the device's own layout."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import cltypes

from treeletcl.errors import DeviceError
from treeletcl.opencl.device import build_program, kernel_source

_SCALARS = {
    "b1": "uchar",
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "i8": "long",
    "u8": "ulong",
    "f2": "ushort",  # OpenCL C has no half members; vload_half reads these bits.
    "f4": "float",
    "f8": "double",
    "c8": "float2",
}


def c_declaration(dtype: np.dtype[Any], name: str) -> str:
    """Return a typedef `name` with exactly the layout of `dtype`, padded or packed as that needs.

    >>> print(c_declaration(np.dtype([("id", "u1"), ("position", "f4", 3)], align=True), "Light"), end="")
    typedef struct {
        uchar id;
        uchar padding_1[3];
        float position[3];
    } Light;
    """
    return f"typedef {_declare(dtype, name, '')};\n"


def check_layout(queue: cl.CommandQueue, dtype: np.dtype[Any], name: str, declaration: str) -> None:
    """Refuse a declaration whose size or offsets on the device differ from those of `dtype`."""
    members = dict(_members(dtype, "value", 0))
    header = (
        f"{declaration}typedef struct {{ {name} value; }} Subject;\n"
        f"#define MEMBERS {' '.join(f'OFFSET({member})' for member in members)}\n"
    )
    program = build_program(queue.context, kernel_source("struct_layout.cl"), {"subject.h": header})
    found = np.zeros(1 + len(members), np.uint32)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, found.nbytes)
    cl.Kernel(program, "struct_layout")(queue, (1,), None, buffer)
    cl.enqueue_copy(queue, found, buffer)
    expected = {"its size": dtype.itemsize} | {f"the offset of {m[6:]}": at for m, at in members.items()}
    for (what, in_numpy), on_device in zip(expected.items(), found, strict=True):
        if in_numpy != on_device:
            raise DeviceError(
                f"The device lays out {name} differently: {what} is {on_device} bytes there and {in_numpy} "
                "in NumPy; give each field an offset that is a multiple of its size"
            )


def _declare(dtype: np.dtype[Any], name: str, indent: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"{name!r} is not a name in OpenCL C")
    base, dimensions = dtype.base, "".join(f"[{side}]" for side in dtype.shape)
    if simple := _simple_type(base):
        return f"{simple} {name}{dimensions}"
    if not base.names:
        raise TypeError(
            f"{name} is {base}, which OpenCL C lacks; use little-endian numbers or structs of them"
        )
    lines, end, inner = [], 0, indent + "    "
    for field, member, offset in [*_fields(base), ("", np.dtype("V0"), base.itemsize)]:
        if offset < end:
            raise TypeError(f"field {field!r} of {name} overlaps the one before it")
        if offset > end:
            lines.append(f"{inner}uchar padding_{end}[{offset - end}];\n")
        if field:
            lines.append(f"{inner}{_declare(member, field, inner)};\n")
        end = offset + member.itemsize
    packed = "" if _natural(base) else "__attribute__((packed)) "
    return f"struct {packed}{{\n{''.join(lines)}{indent}}} {name}{dimensions}"


def _simple_type(dtype: np.dtype[Any]) -> str | None:
    """The name of a scalar type, or of one of PyOpenCL's vector types."""
    if dtype.names and dtype in cltypes.vec_type_to_scalar_and_count:
        scalar, count = cltypes.vec_type_to_scalar_and_count[dtype]
        return f"{_simple_type(np.dtype(scalar))}{count}"
    return None if dtype.byteorder == ">" else _SCALARS.get(dtype.str[1:])


def _fields(dtype: np.dtype[Any]) -> list[tuple[str, np.dtype[Any], int]]:
    fields: Any = dtype.fields
    members = [(name, fields[name][0], fields[name][1]) for name in dtype.names or ()]
    return sorted(members, key=lambda member: member[2])


def _alignment(dtype: np.dtype[Any]) -> int:
    if _simple_type(dtype):
        return dtype.itemsize
    return max(_alignment(member.base) for _, member, _ in _fields(dtype)) if _natural(dtype) else 1


def _natural(dtype: np.dtype[Any]) -> bool:
    """Whether a compiler would add no padding of its own to this struct."""
    return not any(
        (offset | dtype.itemsize) % _alignment(member.base) for _, member, offset in _fields(dtype)
    )


def _members(dtype: np.dtype[Any], path: str, start: int) -> Iterator[tuple[str, int]]:
    """Yield the C expression and the offset of each member; of an array of structs, those of its last."""
    base = dtype.base
    if _simple_type(base):
        yield path, start
        return
    path += "".join(f"[{side - 1}]" for side in dtype.shape)
    for field, member, offset in _fields(base):
        yield from _members(member, f"{path}.{field}", start + dtype.itemsize - base.itemsize + offset)
