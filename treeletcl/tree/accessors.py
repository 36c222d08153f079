"""The layout of treelets as OpenCL C, for a scene's attributes."""

import numpy as np

from treeletcl.tree import layout
from treeletcl.tree.schema import Attribute, Schema

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_AS_FLOAT = {
    2: "vload_half(0, (const half *)&bits)",
    4: "as_float(bits)",
    8: "tcl_is_nan(bits) ? NAN : tcl_to_float(tcl_from_double(bits), 0)",
}
"""How a float's bits become a float, by their bytes. Not every device has halves and doubles."""


def definitions(schema: Schema) -> str:
    """Return the constants that the traversal is compiled with."""
    constants = {
        "MAX_DEPTH": layout.MAX_DEPTH,
        "SOLID": f"{layout.SOLID}u",
        "MISSING": f"{layout.MISSING}u",
        "VOTES": f"{layout.VOTES}u",
        **{name: f"{getattr(layout, name)}u" for name in ("POSITION_BITS", "RAW", "WIDTH_SHIFT", "BLOCK")},
        "VALUE_BYTES": schema.value_bytes,
        "EACH_ATTRIBUTE(F)": " ".join(
            f"F({index}, {a.offset}, {a.dtype.itemsize})" for index, a in enumerate(schema.attributes)
        ),
    }
    for index, column in enumerate(layout.columns(schema)):
        if column["is_color"]:
            constants |= {"COLOR_COLUMN": index, "COLOR_OFFSET": column["offset"]}
    return "".join(f"#define TCL_{name} {value}\n" for name, value in constants.items())


def getters(schema: Schema) -> str:
    """Return ``attributes.h``, which has a ``tcl_get_`` function for each attribute."""
    columns = layout.columns(schema)
    firsts = columns["offset"].searchsorted([attribute.offset for attribute in schema.attributes]).tolist()
    return "\n".join(
        _getter(index, attribute, first, columns[first])
        for index, (attribute, first) in enumerate(zip(schema.attributes, firsts, strict=True))
    )


def _getter(index: int, attribute: Attribute, first_column: int, column: np.void) -> str:
    """``tcl_word_N`` gives four of an attribute's bytes, and the others take a component from them."""
    base, size = attribute.dtype.base, attribute.dtype.itemsize
    stored = f"{'' if base.kind == 'i' else 'u'}{_INTEGERS[base.itemsize]}"
    if base.itemsize == 8:
        bits = f"upsample(tcl_word_{index}(hit, 2 * component + 1), tcl_word_{index}(hit, 2 * component))"
    else:
        word = f"component / {4 // base.itemsize}" if size > 4 else "0"
        bits = f"tcl_word_{index}(hit, {word}) >> component * {8 * base.itemsize} % 32"
    read = (
        f"tcl_read_column(hit->value, hit->stored, {first_column} + word, {attribute.offset} + 4 * word, "
        f"min({size} - 4 * word, 4), {column['lane_bits']}, false)"
    )
    names = f"#define tcl_get_{attribute.name} tcl_get_{index}\n#define TCL_HAS_{attribute.name} 1"
    return f"""TCL_INLINE uint tcl_word_{index}(const tcl_hit *hit, int word)
{{
    return {"hit->stored.color" if column["is_color"] else read};
}}
TCL_INLINE {stored} tcl_get_bits_{index}(const tcl_hit *hit, int component) {{ return {bits}; }}
TCL_INLINE {"float" if base.kind == "f" else stored} tcl_get_{index}(const tcl_hit *hit, int component)
{{
    {stored} bits = tcl_get_bits_{index}(hit, component);
    return {_AS_FLOAT[base.itemsize] if base.kind == "f" else "bits"};
}}
{names if attribute.name.isascii() and attribute.name.isidentifier() else ""}"""
