"""The attributes that an edit names, checked against the scene's and joined into its values."""

from collections.abc import Mapping

import numpy as np

from treeletcl.arrays.types import Array, Bools, Bytes
from treeletcl.data.sources import with_color
from treeletcl.tree.header import Header
from treeletcl.tree.layout import choose_treelet_bytes
from treeletcl.tree.schema import Attribute, Schema


def extended(header: Header, arrays: Mapping[str, Array]) -> Schema:
    """Return the scene's attributes, followed by those of `arrays` that it lacks."""
    known = {attribute.name for attribute in header.schema.attributes}
    more = Schema.of({name: array for name, array in arrays.items() if name not in known})
    schema = Schema.from_json(header.schema.to_json() + more.to_json())
    choose_treelet_bytes(header.treelet_bytes, schema.value_bytes)
    return schema


def packed(schema: Schema, arrays: Mapping[str, Array], count: int) -> Bytes:
    """Return `count` values, or one if every array is broadcast. Raise if a number doesn't fit its type."""
    attributes = {attribute.name: attribute for attribute in schema.attributes}
    if unknown := [name for name in arrays if name not in attributes]:
        raise ValueError(
            f"the scene has no attribute {unknown[0]!r}; it has {list(attributes) or 'none'}. "
            "Add one with add_attribute"
        )
    if not any(array.strides[0] for array in arrays.values()):
        count = min(count, 1)
    cast = {name: _cast(array[:count], attributes[name]) for name, array in arrays.items()}
    return schema.pack(with_color(cast, count), count)


def byte_flags(schema: Schema, arrays: Mapping[str, Array] | None) -> Bools:
    """Flag the bytes of a value that `arrays` gives; with None, all."""
    flags = [arrays is None or a.name in arrays for a in schema.attributes for _ in range(a.dtype.itemsize)]
    return np.array(flags, bool)


def _cast(array: Array, attribute: Attribute) -> Array:
    name, dtype = attribute.name, attribute.dtype
    if array.ndim == 1 and len(array) <= 1:
        array = array.reshape(len(array), *(1 for _ in dtype.shape))
    elif array.shape[1:] != dtype.shape:
        raise ValueError(f"attribute {name!r} has shape {dtype.shape} a voxel, not {array.shape[1:]}")
    if array.dtype != dtype.base:
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(dtype.base)
        wrong = np.isinf(cast) & ~np.isinf(array) if dtype.base.kind == "f" else cast != array
        if wrong.any():
            raise ValueError(
                f"attribute {name!r} is {dtype.base} in this scene, which cannot hold {array[wrong][0]}"
            )
        array = cast
    return np.broadcast_to(array, (len(array), *dtype.shape))
