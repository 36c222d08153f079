"""The layout of treelets as OpenCL C, for a scene's attributes."""

from treeletcl.tree import layout
from treeletcl.tree.schema import Attribute, Schema

_MAX_UNROLLED = 8
"""Up to this many attributes, queries have unrolled code for each. With more, they loop over a table."""
_MAX_EAGER = 4
"""A hit unpacks up to this many attributes as soon as it is found. See ``tcl_stored``."""
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_AS_FLOAT = {
    2: "vload_half(0, (const half *)&bits)",
    4: "as_float(bits)",
    8: "tcl_is_nan(bits) ? NAN : tcl_to_float(tcl_from_double(bits), 0)",
}
"""The expression that turns `bits` into a float, by the type's size. Not every device has half and double."""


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
        "MAX_EAGER": _MAX_EAGER,
        "EACH_EAGER(F)": " ".join(
            f"F({index}, {_column_arguments(schema, a, '0')})" for index, a in enumerate(_eager(schema))
        ),
    }
    return "".join(f"#define TCL_{name} {value}\n" for name, value in constants.items())


def getters(schema: Schema) -> str:
    """Return ``attributes.h``, which has a ``tcl_get_`` function for each attribute."""
    eager = {a.name: f"hit->stored.eager[{index}]" for index, a in enumerate(_eager(schema))}
    return _column_table(schema) + "\n".join(
        getter(str(index), a, eager.get(a.name) or word_reader(schema, a)) + names(index, a)
        for index, a in enumerate(schema.attributes)
    )


def _column_table(schema: Schema) -> str:
    """Return ``tcl_columns``, by which queries read many attributes in one loop. For a few, return ""."""
    if len(schema.attributes) <= _MAX_UNROLLED:
        return ""
    words = [(a, byte) for a in schema.attributes for byte in range(0, a.dtype.itemsize, 4)]
    rows = ", ".join(
        f"{{{a.offset}, {a.dtype.itemsize}, {byte}, {column['lane_bits']}, {column['is_color']}}}"
        for (a, byte), column in zip(words, layout.columns(schema), strict=True)
    )
    return f"""#define TCL_COLUMN_COUNT {len(words)}
typedef struct {{ short attribute_offset, attribute_bytes, byte, lane_bits, is_color; }} tcl_column;
constant tcl_column tcl_columns[] = {{{rows}}};
"""


def _eager(schema: Schema) -> list[Attribute]:
    """Return the attributes that a hit unpacks at once: the colour, and the first others that fit a word."""
    small = [attribute for attribute in schema.attributes if attribute.dtype.itemsize <= 4]
    return sorted(small, key=lambda attribute: attribute.name != "color")[:_MAX_EAGER]


def _column_arguments(schema: Schema, attribute: Attribute, word: str) -> str:
    """Return the arguments of ``tcl_read_column`` that select an attribute's `word`-th four bytes."""
    columns = layout.columns(schema)
    column = columns[first := columns["offset"].searchsorted(attribute.offset)]
    return (
        f"{first} + {word}, {attribute.offset} + 4 * {word}, "
        f"min({attribute.dtype.itemsize} - 4 * {word}, 4), {column['lane_bits']}, {column['is_color']}"
    )


def word_reader(schema: Schema, attribute: Attribute) -> str:
    """Return the expression that unpacks the `word`-th four bytes of an attribute of `hit`."""
    return f"tcl_read_column(hit->value, hit->stored, {_column_arguments(schema, attribute, 'word')})"


def getter(label: str, attribute: Attribute, read_word: str) -> str:
    """Return an attribute's functions: ``tcl_word_N`` reads four bytes, and ``tcl_get_N`` one component.

    ``tcl_get_bits_N`` gives that component as it is stored, without converting a float.
    """
    base, size = attribute.dtype.base, attribute.dtype.itemsize
    stored = f"{'' if base.kind == 'i' else 'u'}{_INTEGERS[base.itemsize]}"
    if base.itemsize == 8:
        bits = f"upsample(tcl_word_{label}(hit, 2 * component + 1), tcl_word_{label}(hit, 2 * component))"
    else:
        word = f"component / {4 // base.itemsize}" if size > 4 else "0"
        bits = f"tcl_word_{label}(hit, {word}) >> component * {8 * base.itemsize} % 32"
    return f"""TCL_INLINE uint tcl_word_{label}(const tcl_hit *hit, int word) {{ return {read_word}; }}
TCL_INLINE {stored} tcl_get_bits_{label}(const tcl_hit *hit, int component) {{ return {bits}; }}
TCL_INLINE {"float" if base.kind == "f" else stored} tcl_get_{label}(const tcl_hit *hit, int component)
{{
    {stored} bits = tcl_get_bits_{label}(hit, component);
    return {_AS_FLOAT[base.itemsize] if base.kind == "f" else "bits"};
}}
"""


def names(index: int, attribute: Attribute, has_it: str = "true") -> str:
    """Return ``tcl_has_N``, which tells whether a hit's scene has the attribute, and macros by its name."""
    lines, name = (
        [f"TCL_INLINE bool tcl_has_{index}(const tcl_hit *hit) {{ return {has_it}; }}"],
        attribute.name,
    )
    if name.isascii() and name.isidentifier():
        lines += [f"#define tcl_get_{name} tcl_get_{index}", f"#define TCL_HAS_{name} 1"]
    return "\n".join([*lines, ""])
