"""From the records of a batch to its voxels."""

from collections.abc import Iterator, Sequence

import numpy as np

from treeletcl.builder.shards import Slice, load
from treeletcl.groups import group_starts
from treeletcl.sources import Array
from treeletcl.tree import keys as keying
from treeletcl.tree.schema import Schema


def merge_records(slices: Sequence[Slice], schema: Schema, limit: int) -> tuple[Array, Array]:
    """Return sorted, distinct keys and their values. Voxels replace what points and meshes put there."""
    samples = [part for part in slices if not part.shard.replaces]
    voxels = [part for part in slices if part.shard.replaces]
    layers = [_merge_samples(samples, schema, limit)] if samples else []
    if voxels:
        if _count(voxels) > limit:
            voxels = [voxels[-1]._replace(start=voxels[-1].stop - 1)]
        layers.append(keying.last_of_each(*load(voxels)))
    return (
        layers[0]
        if len(layers) == 1
        else keying.last_of_each(*map(np.concatenate, zip(*layers, strict=True)))
    )


def _count(slices: Sequence[Slice]) -> int:
    return sum(stop - start for _, start, stop in slices)


def _merge_samples(slices: Sequence[Slice], schema: Schema, limit: int) -> tuple[Array, Array]:
    """A source that lacks an attribute has no say in it."""
    keys, values = _merge(slices, schema, limit)
    for attribute in schema.attributes:
        having = [part for part in slices if attribute.name in part.shard.names]
        if 0 < len(having) < len(slices):
            own_keys, own_values = _merge(having, schema, limit)
            attribute.columns(values)[keys.searchsorted(own_keys)] = attribute.columns(own_values)
    return keys, values


def _merge(slices: Sequence[Slice], schema: Schema, limit: int) -> tuple[Array, Array]:
    if _count(slices) > limit:
        shard, start, _ = slices[0]
        return shard.keys[start : start + 1], schema.merge_blocks(_blocks(slices, limit))
    keys, values = keying.sort(*load(slices))
    starts = group_starts(keys)
    return (keys, values) if len(starts) == len(keys) else (keys.take(starts), schema.merge(values, starts))


def _blocks(slices: Sequence[Slice], size: int) -> Iterator[Array]:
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
