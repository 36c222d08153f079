"""Shards of sorted records: a key and a value for each voxel, each point, and each voxel of each triangle."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from treeletcl.arrays.types import Array, Bytes, Int64s
from treeletcl.builder.grid import Grid
from treeletcl.builder.pieces import Piece
from treeletcl.builder.scratch import Scratch, Stored, mapped, read_into
from treeletcl.data.sources import with_color
from treeletcl.tree import keys as keying
from treeletcl.tree.schema import Schema

_TABLE_ITEMS = 1 << 20


@dataclass(frozen=True, eq=False)
class Shard:
    """Records sorted by key, from consecutive pieces. `ends` holds the first key and the last.

    `names` are the attributes that those pieces have; the others hold filler. With `replaces`, the records
    are voxels, of which the last wins; otherwise those in one voxel are merged. `level` is that of the
    pieces.
    """

    keys: Stored
    values: Stored
    ends: Array
    names: frozenset[str]
    replaces: bool
    level: int = 0

    def count_before(self, keys: Array) -> Int64s:
        """Return how many records come before each of some sorted keys."""
        start, stop = keys.searchsorted(self.ends, "right")
        counts = np.zeros(len(keys), np.int64)
        counts[stop:] = len(self.keys)
        if start < stop:
            counts[start:stop] = mapped(self.keys).searchsorted(keys[start:stop])
        return counts


class Slice(NamedTuple):
    """Some of a shard's records."""

    shard: Shard
    start: int
    stop: int


def make_shard(keys: Array, values: Bytes, names: frozenset[str], replaces: bool, scratch: Scratch) -> Shard:
    """Sort one record or more, and keep them in `scratch`."""
    keys, values = keying.sort(keys, values)
    return Shard(scratch.keep(keys), scratch.keep(values), keys[[0, -1]], names, replaces)


def slices_between(shards: Sequence[Shard], first_keys: Array) -> Iterator[list[Slice]]:
    """For each of some sorted keys, yield the records from it up to the next; for the last, all the rest."""
    step = max(1, _TABLE_ITEMS // len(shards))  # The table has a row a key and a column a shard.
    for first in range(0, len(first_keys), step):
        some = first_keys[first : first + step + 1]
        table = np.array([np.append(shard.count_before(some), len(shard.keys)) for shard in shards]).T
        for begin, end in itertools.pairwise(table[: step + 1]):
            used = (begin < end).nonzero()[0].tolist()
            yield list(map(Slice, [shards[i] for i in used], begin[used].tolist(), end[used].tolist()))


def load_as_shards(slices: Sequence[Slice]) -> list[Shard]:
    """Read slices into shards in memory, joining neighbours with equal `names`, `replaces` and `level`."""
    shards = []
    for kind, alike in itertools.groupby(slices, lambda s: (s.shard.names, s.shard.replaces, s.shard.level)):
        keys, values = keying.sort(*load(list(alike)))
        shards.append(Shard(keys, values, keys[[0, -1]], *kind))
    return shards


def load(slices: Sequence[Slice]) -> tuple[Array, Bytes]:
    """Return the keys and values of one slice or more, one after another."""
    count, first = sum(stop - start for _, start, stop in slices), slices[0].shard
    keys, values = np.empty(count, first.keys.dtype), np.empty((count, first.values.shape[1]), np.uint8)
    rank = 0
    for shard, start, stop in slices:
        rows = slice(rank, rank + stop - start)
        read_into(shard.keys, start, keys[rows])
        read_into(shard.values, start, values[rows])
        rank = rows.stop
    return keys, values


def pack_values(schema: Schema, arrays: Mapping[str, Array], count: int) -> Bytes:
    """Return values. A colour that is missing is white, a float NaN, and anything else zero."""
    missing = {
        a.name: np.broadcast_to(np.nan, (count, *a.dtype.shape))
        for a in schema.attributes
        if a.name not in arrays and a.dtype.base.kind == "f"
    }
    return schema.pack(missing | with_color(arrays, count), count)


def group_pieces(pieces: list[Piece], record_count: int) -> Iterator[list[Piece]]:
    """Yield groups of like neighbours, of about `record_count` records. Empties the list to save memory."""

    def layout(piece: Piece) -> object:
        return piece.kind, piece.attributes.keys(), piece.level

    pieces.reverse()
    while pieces:
        group = [pieces.pop()]
        size = len(group[0])
        while pieces and size < record_count and layout(pieces[-1]) == layout(group[0]):
            group.append(pieces.pop())
            size += len(group[-1])
        yield group


def sort_pieces(grid: Grid, schema: Schema, scratch: Scratch, pieces: Sequence[Piece]) -> Shard:
    """Turn a group of pieces into a shard."""
    keys = np.concatenate([keying.encode(grid.indices(piece), grid.depth) for piece in pieces])
    values = np.concatenate(
        [pack_values(schema, {name: a[:] for name, a in p.attributes.items()}, len(p)) for p in pieces]
    )
    shard = make_shard(keys, values, frozenset(pieces[0].attributes), pieces[0].kind == "voxels", scratch)
    return replace(shard, level=pieces[0].level)
