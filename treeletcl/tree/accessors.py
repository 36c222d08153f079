"""The layout of treelets as OpenCL C, for a scene's attributes."""

import numpy as np

from treeletcl.tree import layout
from treeletcl.tree.schema import Attribute, Schema

_AS_FLOAT = {
    "f2": ("u2", "vload_half(0, (const half *)&bits.number)"),
    "f8": ("u8", "tcl_is_nan(bits.number) ? NAN : tcl_to_float(tcl_from_double(bits.number), 0)"),
}
"""Floats that not every device has: the integers that hold their bits, and how those become a float."""


def definitions(schema: Schema) -> str:
    """Return the constants that the traversal is compiled with."""
    constants = {
        "MAX_DEPTH": layout.MAX_DEPTH,
        "SOLID": f"{layout.SOLID}u",
        "MISSING": f"{layout.MISSING}u",
        "VOTES": f"{layout.VOTES}u",
        "VALUE_BYTES": schema.value_bytes,
        "EACH_ATTRIBUTE(F)": " ".join(f"F({a.offset}, {a.dtype.itemsize})" for a in schema.attributes),
    }
    return "".join(f"#define TCL_{name} {value}\n" for name, value in constants.items())


def getters(schema: Schema) -> str:
    """Return ``attributes.h``, which has a ``tcl_get_`` function for each attribute."""
    return "\n".join(_reader(index, attribute) for index, attribute in enumerate(schema.attributes))


def _reader(index: int, attribute: Attribute) -> str:
    """Values are packed, so a reader goes byte by byte."""
    from treeletcl.pool.structs import c_declaration  # It imports OpenCL, which reading a file must not.

    base, stored = attribute.dtype.base, f"tcl_stored_{index}"
    bits, expression = _AS_FLOAT.get(base.str[1:], (base.str, "bits.number"))
    names = f"#define tcl_get_{attribute.name} tcl_get_{index}\n#define TCL_HAS_{attribute.name} 1"
    return f"""{c_declaration(np.dtype(bits), stored)}
TCL_INLINE {"float" if base.kind == "f" else stored} tcl_get_{index}(const tcl_hit *hit, int component)
{{
    union {{ {stored} number; uchar bytes[{base.itemsize}]; }} bits;
    for (int byte = 0; byte < {base.itemsize}; byte++)
        bits.bytes[byte] = hit->value[{attribute.offset} + component * {base.itemsize} + byte];
    return {expression};
}}
{names if attribute.name.isascii() and attribute.name.isidentifier() else ""}"""
