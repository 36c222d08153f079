"""A scene's attributes: how they pack into one value a voxel, and how values merge."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from treeletcl.groups import group_sizes, group_starts
from treeletcl.sources import Array

_MANY_GROUPS = 1 << 8
_FEW_COMPONENTS = 4
_GROUPS_AT_ONCE = 1 << 15
"""So few that the arrays between steps stay in the cache."""
_MOST_LABEL_BYTES = 1 << 20


def _sum_type(values: Array) -> type:
    return np.int64 if values.dtype.kind != "f" and values.dtype.itemsize <= 4 else np.float64


def _divide(sums: Array, sizes: Array | int, dtype: np.dtype[Any]) -> Array:
    means: Array = sums / sizes
    if dtype.kind != "f":
        means += 0.5
        np.floor(means, out=means)
    return means.astype(dtype)


def _mean(values: Array, starts: Array) -> Array:
    sizes, sum_type = group_sizes(starts, len(values)), _sum_type(values)
    if len(starts) >= _MANY_GROUPS and values.shape[1] > _FEW_COMPONENTS:
        return _mean_by_size(np.ascontiguousarray(values), starts, sizes)
    if sum_type is np.float64 or len(starts) < _MANY_GROUPS:
        return _divide(np.add.reduceat(values, starts, dtype=sum_type), sizes[:, None], values.dtype)
    # `reduceat` pays for each group and component; a running total only for each item.
    is_small = values.itemsize == 1 and len(values) < 2**23
    totals: Array = np.zeros(len(values) + 1, np.int32 if is_small else np.int64)
    means = np.empty((values.shape[1], len(starts)), values.dtype)
    edges, divisors = np.append(starts, len(values)), sizes.astype(np.float64)
    for column, out in zip(values.T, means, strict=True):
        totals[1:] = column
        found = totals.cumsum(dtype=totals.dtype, out=totals).take(edges)
        out[:] = _divide(found[1:] - found[:-1], divisors, values.dtype)
    return means.T


def _mean_by_size(values: Array, starts: Array, sizes: Array) -> Array:
    """Groups of one size add up whole rows at a time, which pays where rows are wide."""
    means, order = np.empty((len(starts), values.shape[1]), values.dtype), sizes.argsort()
    for groups in np.split(order, group_starts(sizes.take(order))[1:]):
        rows = values.take(starts.take(groups) + np.arange(sizes[groups[0]])[:, None], axis=0)
        means[groups] = _divide(rows.sum(axis=0, dtype=_sum_type(values)), len(rows), values.dtype)
    return means


def _codes(values: Array) -> tuple[Array, Array | None]:
    """Number the rows in the order of their bytes, below 2**32. For wide rows, also find one of each."""
    rows = np.ascontiguousarray(values).view(np.uint8)
    if rows.shape[1] in (1, 2, 4):
        return rows.view(f"<u{rows.shape[1]}")[:, 0], None
    if rows.shape[1] == 8 and rows.view("<u8").max(initial=0) < 2**32:
        return rows.view("<i8")[:, 0], None
    wide = rows.view("<u8") if rows.shape[1] == 8 else rows[:, ::-1].copy().view(f"V{rows.shape[1]}")
    distinct, codes = np.unique(wide[:, 0], return_inverse=True)
    examples = np.empty(len(distinct), np.int64)
    examples[codes] = np.arange(len(codes))
    return codes, examples


def _most_common(values: Array, starts: Array) -> Array:
    """A row counts as a whole. Of equally common rows, the one whose bytes make the lowest number wins."""
    codes, examples = _codes(values)
    keys = np.repeat(np.arange(len(starts)) << 32, group_sizes(starts, len(values))) | codes
    keys.sort()
    runs = group_starts(keys)
    keys = keys.take(runs)
    ranked = group_sizes(runs, len(values)) << 32 | ~keys & 0xFFFFFFFF
    winners: Array = ~np.maximum.reduceat(ranked, group_starts(keys >> 32)) & 0xFFFFFFFF
    if examples is None:
        return winners.astype(codes.dtype)[:, None].view(values.dtype)
    return values.take(examples.take(winners), axis=0)


class _RunningMerge:
    """One attribute's merge of a group that arrives in blocks. `rows` starts with the result so far."""

    def __init__(self, rule: str, first: Array) -> None:
        self.rule = rule
        self.rows = first[:0]
        self.counts: Array = np.empty(0)
        self.sums: Array | int = 0
        self.size = 0

    def add(self, values: Array) -> None:
        whole = np.zeros(1, np.int64)
        if self.rule == "mean":
            self.sums = self.sums + np.add.reduceat(values, whole, dtype=_sum_type(values))
            self.size += len(values)
            self.rows = _divide(self.sums, self.size, values.dtype)
            return
        rows = np.concatenate([self.rows, values])
        if self.rule != "mode":
            self.rows = MERGE_RULES[self.rule](rows, whole)
            return
        _, examples, places = np.unique(_codes(rows)[0], return_index=True, return_inverse=True)
        counts = np.bincount(places, np.append(self.counts, np.ones(len(values))))
        best = np.argsort(-counts, kind="stable")[: max(_MOST_LABEL_BYTES // rows[0].nbytes, 1 << 10)]
        self.rows, self.counts = rows[examples[best]], counts[best]


MERGE_RULES: dict[str, Callable[[Array, Array], Array]] = {
    "mean": _mean,
    "max": np.maximum.reduceat,
    "min": np.minimum.reduceat,
    "mode": _most_common,
}
"""Each takes (n, components) values and where their groups start, and gives a row a group."""


@dataclass(frozen=True)
class Attribute:
    """One attribute. `dtype` includes the shape of a voxel's value; `merge` names a merge rule."""

    name: str
    dtype: np.dtype[Any]
    merge: str
    offset: int

    def columns(self, values: Array) -> Array:
        """View this attribute in packed values, as (n, components)."""
        return values[:, self.offset : self.offset + self.dtype.itemsize].view(self.dtype.base)


@dataclass(frozen=True)
class Schema:
    """The attributes of a scene. Packed values are (n, value_bytes) uint8 arrays, with no padding."""

    attributes: tuple[Attribute, ...] = ()

    @classmethod
    def of(cls, arrays: Mapping[str, Array], merge: Mapping[str, str] | None = None) -> Self:
        """Describe arrays that hold a row a voxel.

        Unless `merge` says otherwise, colours, intensities and floats are averaged, and the other integers
        are taken for labels: the most common one wins.
        """
        merge = merge or {}
        if unknown := merge.keys() - arrays.keys():
            raise ValueError(f"merge names {sorted(unknown)}, but the attributes are {list(arrays)}")

        def rule(name: str) -> str:
            is_quantity = name in ("color", "intensity") or arrays[name].dtype.kind == "f"
            return merge.get(name, "mean" if is_quantity else "mode")

        return cls.from_json(
            {"name": name, "dtype": array.dtype.name, "shape": array.shape[1:], "merge": rule(name)}
            for name, array in arrays.items()
        )

    @classmethod
    def from_json(cls, fields: Iterable[Mapping[str, Any]]) -> Self:
        """Read what `to_json` gives."""
        attributes: list[Attribute] = []
        offset = 0
        for field in fields:
            # By way of its text the type becomes the native one, which memoryview and the like insist on.
            name, base = str(field["name"]), np.dtype(np.dtype(str(field["dtype"])).newbyteorder("<").str)
            dtype = np.dtype((base, tuple(field["shape"])))
            if base.kind not in "biuf" or base.itemsize > 8 or not dtype.itemsize:
                raise TypeError(f"attribute {name!r} is {dtype}; it must hold numbers of at most 64 bits")
            if field["merge"] not in MERGE_RULES:
                raise ValueError(
                    f"{name!r} has merge rule {field['merge']!r}; choose from {list(MERGE_RULES)}"
                )
            attributes.append(Attribute(name, dtype, field["merge"], offset))
            offset += dtype.itemsize
        return cls(tuple(attributes))

    def to_json(self) -> list[dict[str, Any]]:
        """Describe the attributes for the file's header."""
        return [
            {"name": a.name, "dtype": a.dtype.base.name, "shape": a.dtype.shape, "merge": a.merge}
            for a in self.attributes
        ]

    @cached_property
    def value_bytes(self) -> int:
        """The bytes of one packed value."""
        return sum(attribute.dtype.itemsize for attribute in self.attributes)

    def pack(self, arrays: Mapping[str, Array], count: int) -> Array:
        """Return `count` packed values. An attribute that `arrays` lacks is zero."""
        values = np.zeros((count, self.value_bytes), np.uint8)
        for attribute in self.attributes:
            if attribute.name in arrays:
                columns = attribute.columns(values)
                _copy(arrays[attribute.name].reshape(columns.shape), columns)
        return values

    def unpack(self, values: Array) -> dict[str, Array]:
        """Return a contiguous array for each attribute of packed values."""
        return {
            a.name: np.ascontiguousarray(a.columns(values)).reshape(len(values), *a.dtype.shape)
            for a in self.attributes
        }

    def merge(self, values: Array, starts: Array) -> Array:
        """Return one packed value for each group, by each attribute's rule. No group may be empty."""
        if len(starts) == len(values):
            return values.copy()
        merged = np.empty((len(starts), self.value_bytes), np.uint8)
        for first in range(0, len(starts), _GROUPS_AT_ONCE):
            last = first + _GROUPS_AT_ONCE
            rows = values[starts[first] : starts[last] if last < len(starts) else None]
            places, out = starts[first:last] - starts[first], merged[first:last]
            for a in self.attributes:
                _copy(MERGE_RULES[a.merge](a.columns(rows), places), a.columns(out))
        return merged

    def merge_blocks(self, blocks: Iterable[Array]) -> Array:
        """Return the one packed value of a group too large for memory, which comes in one block or more.

        Only the most common 1 MiB of distinct labels are counted on from one block to the next.
        """
        merges: dict[Attribute, _RunningMerge] = {}
        for block in blocks:
            for a in self.attributes:
                merges.setdefault(a, _RunningMerge(a.merge, a.columns(block))).add(a.columns(block))
        return self.pack({a.name: merge.rows[:1] for a, merge in merges.items()}, 1)


def _copy(source: Array, target: Array) -> None:
    """Copy between (n, components) arrays. NumPy is slow along short rows, so long arrays go by column."""
    if (
        len(target) < _MANY_GROUPS
        or target.shape[1] > _FEW_COMPONENTS
        or (source.flags.forc and source.strides == target.strides)
    ):
        target[...] = source
        return
    for column in range(target.shape[1]):
        target[:, column] = source[:, column]
