"""A world's attributes, which are those of all its scenes. Scenes with one schema are of one kind."""

import functools
from dataclasses import replace

import numpy as np

from treeletcl.tree import accessors
from treeletcl.tree.schema import Attribute, Schema

Kinds = tuple[Schema, ...]


@functools.lru_cache(maxsize=64)
def joined(kinds: Kinds) -> Schema:
    """Return every attribute once, in a type that holds all its values. Raise if its shapes differ."""
    found: dict[str, Attribute] = {}
    for attribute in (attribute for schema in kinds for attribute in schema.attributes):
        first = found.setdefault(attribute.name, attribute)
        if first.dtype.shape != attribute.dtype.shape:
            raise ValueError(
                f"attribute {attribute.name!r} has shape {attribute.dtype.shape} in this scene and "
                f"{first.dtype.shape} in another of the world; give one of them another name"
            )
        if (base := first.dtype.base) != attribute.dtype.base:
            base = np.promote_types(base, attribute.dtype.base)
            base = np.dtype(np.float32) if base == np.float16 else base
            found[attribute.name] = replace(first, dtype=np.dtype((base, first.dtype.shape)))
    return Schema.from_json(Schema(tuple(found.values())).to_json())


def getters(kinds: Kinds) -> str:
    """Return ``attributes.h``. What a hit's scene lacks reads as zero."""
    parts = []
    for index, attribute in enumerate(joined(kinds).attributes):
        words, owners = [], []
        for kind, schema in enumerate(kinds):
            for own in schema.attributes:
                if own.name != attribute.name:
                    continue
                word = accessors.word_reader(schema, own)
                if own.dtype != attribute.dtype:
                    parts.append(accessors.getter(f"{index}_{kind}", own, word))
                    word = _widened(f"{index}_{kind}", own, attribute)
                owners.append(f"hit->model->kind == {kind}")
                words.append(f"{owners[-1]} ? {word}")
        parts.append(accessors.getter(str(index), attribute, " : ".join([*words, "0"])))
        parts.append(accessors.names(index, attribute, " || ".join(owners)))
    return "\n".join(parts)


def _widened(label: str, own: Attribute, wide: Attribute) -> str:
    """Return OpenCL C for the four bytes at `word` of an attribute, in a wider type than it is stored in."""
    size, is_float = wide.dtype.base.itemsize, wide.dtype.base.kind == "f"
    if size == 8:
        value = f"tcl_get_{label}(hit, word / 2)"
        if is_float and own.dtype.base.kind == "f":
            value = f"tcl_float_as_double({value})"
        elif is_float:
            value = f"tcl_whole_as_double(abs({value}), {value} < 0)"
        return f"(uint)((ulong){value} >> 32 * (word & 1))"
    if is_float:
        return f"as_uint((float)tcl_get_{label}(hit, word))"
    lanes, last = 4 // size, wide.dtype.itemsize // size - 1
    values = [f"tcl_get_{label}(hit, min({lanes} * word + {lane}, {last}))" for lane in range(lanes)]
    parts = [f"((uint){value} & {256**size - 1}u) << {8 * size * lane}" for lane, value in enumerate(values)]
    return f"({' | '.join(parts)})"
