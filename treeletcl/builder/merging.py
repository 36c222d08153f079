"""Merging the records of a batch into voxels, and the attributes of all sources into one schema.

Records of points and meshes are *samples*, which merge by each attribute's rule. Records of voxels replace
those, and the last one wins. With "mean" for both attributes, and "-" for one that a source lacks:

    source     key   color   heat          key   color   heat
    points       5      10    1.0
    points       5      20    3.0   ->       5      30    2.0
    mesh         5      60      -
    points       9      10    1.0   ->       9      99    7.0
    voxels       9      99    7.0
"""

from collections.abc import Iterator, Mapping, Sequence, Set

import numpy as np

from treeletcl.arrays.groups import group_starts
from treeletcl.arrays.types import Array, Bytes
from treeletcl.builder.pieces import MeshPiece, Piece
from treeletcl.builder.scratch import Stored
from treeletcl.builder.shards import Slice, load
from treeletcl.data.merge_rules import default_rule
from treeletcl.tree import keys as keying
from treeletcl.tree.schema import Schema


def common_schema(
    pieces: Sequence[Piece | MeshPiece], merge: Mapping[str, str] | None, fractional: Set[str]
) -> Schema:
    """Return every attribute that any piece has, each in a type that holds all its values.

    Floats that are not `fractional` are integers with gaps, and take the default rule of integers.
    """
    found: dict[str, list[Stored]] = {}
    # Empty pieces go last, so they add only the attributes that no other has.
    for piece in sorted(pieces, key=lambda piece: not len(piece)):
        color: dict[str, Stored] = {"color": np.empty((0, 3), np.uint8)}
        own = piece.attributes if isinstance(piece, Piece) else color if piece.has_color else {}
        for name, array in own.items():
            if len(piece) or name not in found:
                found.setdefault(name, []).append(array)
    examples = {name: _common_example(name, arrays) for name, arrays in found.items()}
    labels = {
        name: "mode"
        for name, example in examples.items()
        if name not in fractional and default_rule(name, example.dtype) != default_rule(name, np.dtype(int))
        if example.dtype.kind == "f"
    }
    return Schema.of(examples, labels | dict(merge or {}))


def with_room_for_nan(schema: Schema, pieces: Sequence[Piece | MeshPiece]) -> Schema:
    """Turn integer quantities that some piece lacks into floats, so that its voxels can hold NaN.

    A zero there would pull down the means and minima of coarser levels. Labels keep their type, since
    "mode" gives zero only to a node where it is the most common.
    """
    given = [piece.attributes if isinstance(piece, Piece) else {} for piece in pieces if len(piece)]
    fields = schema.to_json()
    for field, attribute in zip(fields, schema.attributes, strict=True):
        arrays = [own[attribute.name] for own in given if attribute.name in own]
        is_quantity = attribute.merge != "mode" and attribute.name != "color"
        if is_quantity and attribute.dtype.base.kind in "iu" and 0 < len(arrays) < len(given):
            if any(map(_is_past_float64, arrays)):
                raise ValueError(
                    f"some sources lack {attribute.name!r}, and its 64-bit integers may not fit the floats "
                    "that could mark it as missing; give it in every source, or merge it by 'mode'"
                )
            field["dtype"] = np.result_type(attribute.dtype.base, np.float32).name
    return Schema.from_json(fields)


def _is_past_float64(array: Stored) -> bool:
    """Return whether an array has integers that float64 may round."""
    return array.dtype.str[1:] in ("i8", "u8") and max(-int(array[:].min()), int(array[:].max())) > 2**53


def _common_example(name: str, arrays: Sequence[Stored]) -> Array:
    """Return an array without rows, of the type and shape that all `arrays` fit."""
    first, dtype = arrays[0], np.result_type(*{array.dtype for array in arrays})
    has_floats = any(array.dtype.kind == "f" for array in arrays)
    for array in arrays:
        rounds = dtype.kind == "f" and array.dtype.str[1:] in ("i8", "u8")
        if rounds and has_floats:
            rounds = _is_past_float64(array)
        if rounds or array.shape[1:] != first.shape[1:]:
            other = next(a for a in arrays if (a.dtype, a.shape[1:]) != (array.dtype, array.shape[1:]))
            raise ValueError(
                f"attribute {name!r} is {array.dtype} of shape {array.shape[1:]} in one source and "
                f"{other.dtype} of shape {other.shape[1:]} in another, and no type holds both; give it one"
            )
    return np.empty((0, *first.shape[1:]), dtype)


def merge_records(slices: Sequence[Slice], schema: Schema, max_records: int) -> tuple[Array, Bytes]:
    """Return a batch's sorted, distinct keys and their values. Only a lone voxel may exceed `max_records`."""
    samples = [part for part in slices if not part.shard.replaces]
    voxels = [part for part in slices if part.shard.replaces]
    merged = [_merge_samples(samples, schema, max_records)] if samples else []
    if voxels:
        if _count(voxels) > max_records:  # All have one key, so read only the last.
            voxels = [voxels[-1]._replace(start=voxels[-1].stop - 1)]
        merged.append(keying.last_of_each(*load(voxels)))
    if len(merged) == 1:
        return merged[0]
    return keying.last_of_each(*map(np.concatenate, zip(*merged, strict=True)))


def _count(slices: Sequence[Slice]) -> int:
    return sum(stop - start for _, start, stop in slices)


def _merge_samples(slices: Sequence[Slice], schema: Schema, max_records: int) -> tuple[Array, Bytes]:
    """Merge all records, and then again for each attribute that some lack, from only those that have it."""
    keys, values = _merge(slices, schema, max_records)
    for attribute in schema.attributes:
        with_attribute = [part for part in slices if attribute.name in part.shard.names]
        if 0 < len(with_attribute) < len(slices):
            own_keys, own_values = _merge(with_attribute, schema, max_records)
            attribute.components(values)[keys.searchsorted(own_keys)] = attribute.components(own_values)
    return keys, values


def _merge(slices: Sequence[Slice], schema: Schema, max_records: int) -> tuple[Array, Bytes]:
    if _count(slices) > max_records:  # All have one key.
        shard, start, _ = slices[0]
        return shard.keys[start : start + 1], schema.merge_blocks(_blocks(slices, max_records))
    keys, values = keying.sort(*load(slices))
    starts = group_starts(keys)
    return (keys, values) if len(starts) == len(keys) else (keys.take(starts), schema.merge(values, starts))


def _blocks(slices: Sequence[Slice], size: int) -> Iterator[Bytes]:
    """Yield values `size` at a time, wherever shards end, so that floats always add up in one order."""
    block: list[Slice] = []
    room = size
    for shard, start, stop in slices:
        while start < stop:
            taken = min(room, stop - start)
            block.append(Slice(shard, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield load(block)[1]
                block, room = [], size
    if block:
        yield load(block)[1]
