"""A scene's attributes: how they pack into one value a voxel, and how values merge."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from treeletcl.sources import Array


def group_sizes(starts: Array, count: int) -> Array:
    """Return the length of each group, from where the groups start among `count` items."""
    sizes = np.empty(len(starts), np.int64)
    np.subtract(starts[1:], starts[:-1], out=sizes[:-1])
    sizes[-1:] = count - starts[-1:]
    return sizes


def group_starts(keys: Array) -> Array:
    """Return where each run of equal keys starts."""
    is_first = np.empty(len(keys), bool)
    is_first[:1] = True
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    return is_first.nonzero()[0]


def _mean(values: Array, starts: Array) -> Array:
    sizes = group_sizes(starts, len(values))[:, None]
    narrow = values.dtype.kind != "f" and values.dtype.itemsize <= 4
    sums = np.add.reduceat(values, starts, dtype=np.int64 if narrow else np.float64)
    means: Array = sums / sizes
    return (means if values.dtype.kind == "f" else np.floor(means + 0.5)).astype(values.dtype)


def _most_common(values: Array, starts: Array) -> Array:
    """A row counts as a whole. Of equally common rows, the one whose bytes make the lowest number wins."""
    rows = np.ascontiguousarray(values).view(np.uint8)
    if rows.shape[1] in (1, 2, 4):
        distinct, codes = None, rows.view(f"<u{rows.shape[1]}")[:, 0]
    else:
        big_endian = np.ascontiguousarray(rows[:, ::-1]).view(f"V{rows.shape[1]}")[:, 0]
        _, distinct, codes = np.unique(big_endian, return_index=True, return_inverse=True)
    keys = np.repeat(np.arange(len(starts)) << 32, group_sizes(starts, len(values))) | codes
    keys.sort()
    runs = group_starts(keys)
    ranked = group_sizes(runs, len(keys)) << 32 | ~keys[runs] & 0xFFFFFFFF
    winners: Array = ~np.maximum.reduceat(ranked, np.searchsorted(runs, starts)) & 0xFFFFFFFF
    if distinct is None:
        return winners.astype(codes.dtype)[:, None].view(values.dtype)
    merged: Array = values[distinct[winners]]
    return merged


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
            name, base = str(field["name"]), np.dtype(str(field["dtype"])).newbyteorder("<")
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
                columns[...] = arrays[attribute.name].reshape(columns.shape)
        return values

    def unpack(self, values: Array) -> dict[str, Array]:
        """Return a contiguous array for each attribute of packed values."""
        return {
            a.name: np.ascontiguousarray(a.columns(values)).reshape(len(values), *a.dtype.shape)
            for a in self.attributes
        }

    def merge(self, values: Array, starts: Array) -> Array:
        """Return one packed value for each group, by each attribute's rule. No group may be empty."""
        merged = np.empty((len(starts), self.value_bytes), np.uint8)
        if len(starts):
            for a in self.attributes:
                a.columns(merged)[...] = MERGE_RULES[a.merge](a.columns(values), starts)
        return merged
