"""What host and kernels share: the structs, and the header ``scene.h`` that is made for each scene."""

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from treeletcl.sources import Array
from treeletcl.streaming.lines import PLACE_BITS, SLOPE_BITS
from treeletcl.tree import layout
from treeletcl.tree.header import Header
from treeletcl.tree.schema import Attribute, Schema

FRACTION_BITS = 30


def _words(*names: str) -> list[Any]:
    return [(name, np.uint32) for name in names]


SCENE = np.dtype(
    [
        # The root's corner: as a voxel index, and in the fixed point of world.h, wrapped and rounded.
        ("index", np.int64, 3),
        ("corner", np.uint64, 3),
        ("voxel_inverse", np.int64),
        ("rough_corner", np.float32, 3),
        ("voxel_significand", np.float32),
        ("voxel_exponent", np.int32),
        # The first and the last voxel of the bounds, in tree space.
        ("low", np.int32, 3),
        ("last", np.int32, 3),
        ("depth", np.int32),
        *_words("root", "cell_shift", "cell_mask", "last_cell", "request_capacity"),
        *_words("stamp", "link_stamp", "item_count", "resuming", "approximate"),
    ],
    align=True,
)
FEEDBACK = np.dtype(_words("waiter_count", "advanced", "rejected", "request_count"))
"""The counts of one pass. A stamp for each slot follows it in the same buffer."""
REQUEST = np.dtype(_words("link", "level", "votes", "distance", "checksum"))
WAITER = np.dtype([*_words("item", "stage", "link", "level"), ("cursor", np.int32, 3)])

_C_TYPES = {"b1": "uchar", "f2": "ushort", "f4": "float", "f8": "ulong"} | {
    f"{kind}{size}": prefix + name
    for kind, prefix in (("i", ""), ("u", "u"))
    for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long"))
}
_READ = {
    "f2": ("float", "vload_half(0, (const half *)&bits.number)"),
    "f8": ("float", "tcl_to_float(tcl_from_double(bits.number), 0)"),
}


def describe(header: Header, scene: Array) -> None:
    """Fill in the fields of a `SCENE` that come from the file's header."""
    fraction, exponent = math.frexp(header.voxel_size)
    significand, exponent = 2 * fraction, exponent - 1
    unit = Fraction(2) ** (exponent - FRACTION_BITS)
    corner = [
        (Fraction(origin) + index * Fraction(header.voxel_size)) // unit
        for origin, index in zip(header.origin, header.corner, strict=True)
    ]
    scene["index"] = header.corner
    scene["corner"] = [fixed % 2**64 for fixed in corner]
    scene["rough_corner"] = [float(max(-(2**127), min(fixed, 2**127))) for fixed in corner]
    scene["voxel_inverse"] = math.ceil(2**62 / Fraction(significand))
    scene["voxel_significand"], scene["voxel_exponent"] = significand, exponent
    scene["low"] = low = np.subtract(header.low, header.corner).clip(0, 4**header.depth - 1)
    scene["last"] = np.maximum(np.subtract(header.high, header.corner) - 1, low)
    scene["depth"] = header.depth


@functools.lru_cache(maxsize=64)
def headers(schema: Schema) -> dict[str, str]:
    """Return the OpenCL C headers that depend on a scene's attributes, by name."""
    structs = {"tcl_scene": SCENE, "tcl_feedback": FEEDBACK, "tcl_request": REQUEST, "tcl_waiter": WAITER}
    each = " ".join(f"F({a.offset}, {a.dtype.itemsize})" for a in schema.attributes)
    scene = [
        layout.c_definitions(),
        f"#define TCL_FRACTION_BITS {FRACTION_BITS}",
        f"#define TCL_SLOPE_BITS {SLOPE_BITS}\n#define TCL_PLACE_BITS {PLACE_BITS}",
        f"#define TCL_VALUE_BYTES {schema.value_bytes}",
        f"#define TCL_EACH_ATTRIBUTE(F) {each}",
        *(_struct(name, dtype) for name, dtype in structs.items()),
    ]
    readers = [_reader(index, attribute) for index, attribute in enumerate(schema.attributes)]
    return {"scene.h": "\n".join(scene), "attributes.h": "\n".join(readers)}


def _struct(name: str, dtype: np.dtype[Any]) -> str:
    members = (
        f"{_C_TYPES[dtype[field].base.str[1:]]} {field}{''.join(f'[{n}]' for n in dtype[field].shape)};"
        for field in dtype.names or ()
    )
    return f"typedef struct {{ {' '.join(members)} }} {name};"


def _reader(index: int, attribute: Attribute) -> str:
    """Values are packed, so a reader goes byte by byte."""
    code, size = attribute.dtype.base.str[1:], attribute.dtype.base.itemsize
    result, expression = _READ.get(code, (_C_TYPES[code], "bits.number"))
    names = f"#define tcl_get_{attribute.name} tcl_get_{index}\n#define TCL_HAS_{attribute.name} 1"
    return f"""
TCL_INLINE {result} tcl_get_{index}(const tcl_hit *hit, int component)
{{
    union {{ {_C_TYPES[code]} number; uchar bytes[{size}]; }} bits;
    for (int byte = 0; byte < {size}; byte++)
        bits.bytes[byte] = hit->value[{attribute.offset} + component * {size} + byte];
    return {expression};
}}
{names if attribute.name.isascii() and attribute.name.isidentifier() else ""}"""
