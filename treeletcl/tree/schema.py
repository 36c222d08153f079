"""A scene's attributes, and its *values*: all attributes of a voxel or a node in one row of bytes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from treeletcl.arrays.types import Array, Bytes, Int64s
from treeletcl.data.merge_rules import FEW_COMPONENTS, MANY_GROUPS, MERGE_RULES, RunningMerge, default_rule

_GROUPS_AT_ONCE = 1 << 17
"""Few enough to keep temporary arrays small, and enough that threads seldom wait for the GIL."""


@dataclass(frozen=True)
class Attribute:
    """One attribute. `dtype` includes the shape of a voxel's value; `merge` names a merge rule."""

    name: str
    dtype: np.dtype[Any]
    merge: str
    offset: int
    weak: tuple[int, ...] = ()
    """Labels that "mode" ignores unless a group has no other."""

    def components(self, values: Bytes) -> Array:
        """View this attribute within values, as (n, components)."""
        return values[:, self.offset : self.offset + self.dtype.itemsize].view(self.dtype.base)

    def items(self, values: Bytes) -> Array:
        """View this attribute within values as n opaque items, which NumPy copies faster than short rows."""
        return self.components(values).view(f"V{self.dtype.itemsize}")[:, 0]


@dataclass(frozen=True)
class Schema:
    """The attributes of a scene. Values are (n, value_bytes) uint8 arrays, with no padding."""

    attributes: tuple[Attribute, ...] = ()

    @classmethod
    def of(cls, arrays: Mapping[str, Array], merge: Mapping[str, str] | None = None) -> Self:
        """Describe arrays that hold a row a voxel. An attribute that `merge` lacks gets its default rule."""
        merge = merge or {}
        if unknown := merge.keys() - arrays.keys():
            raise ValueError(f"merge names {sorted(unknown)}, but the attributes are {list(arrays)}")

        def field(name: str, array: Array) -> dict[str, Any]:
            rule, weak = (merge[name], ()) if name in merge else default_rule(name, array.dtype)
            return {
                "name": name,
                "dtype": array.dtype.name,
                "shape": array.shape[1:],
                "merge": rule,
                "weak": weak,
            }

        return cls.from_json(field(*item) for item in arrays.items())

    @classmethod
    def from_json(cls, fields: Iterable[Mapping[str, Any]]) -> Self:
        """Read what `to_json` gives."""
        attributes: list[Attribute] = []
        offset = 0
        for field in fields:
            # Going through `.str` turns "<" into native order ("="), which memoryview requires.
            name, base = str(field["name"]), np.dtype(np.dtype(str(field["dtype"])).newbyteorder("<").str)
            dtype = np.dtype((base, tuple(field["shape"])))
            if base.kind not in "biuf" or base.itemsize > 8 or not dtype.itemsize:
                raise TypeError(f"attribute {name!r} is {dtype}; it must hold numbers of at most 64 bits")
            if field["merge"] not in MERGE_RULES:
                raise ValueError(
                    f"{name!r} has merge rule {field['merge']!r}; choose from {list(MERGE_RULES)}"
                )
            weak = tuple(int(label) for label in field.get("weak", ()))
            attributes.append(Attribute(name, dtype, field["merge"], offset, weak))
            offset += dtype.itemsize
        return cls(tuple(attributes))

    def to_json(self) -> list[dict[str, Any]]:
        """Describe the attributes for the file's header."""
        return [
            {"name": a.name, "dtype": a.dtype.base.name, "shape": a.dtype.shape, "merge": a.merge}
            | ({"weak": a.weak} if a.weak else {})
            for a in self.attributes
        ]

    @cached_property
    def value_bytes(self) -> int:
        """The bytes of one value."""
        return sum(attribute.dtype.itemsize for attribute in self.attributes)

    def pack(self, arrays: Mapping[str, Array], count: int) -> Bytes:
        """Join an array for each attribute into `count` values. An attribute that `arrays` lacks is zero."""
        values = np.zeros((count, self.value_bytes), np.uint8)
        for attribute in self.attributes:
            if attribute.name in arrays:
                components = attribute.components(values)
                _copy(arrays[attribute.name].reshape(components.shape), components)
        return values

    def unpack(self, values: Bytes) -> dict[str, Array]:
        """Split values into a contiguous array for each attribute."""
        return {
            a.name: np.ascontiguousarray(a.items(values)).view(a.dtype.base).reshape(-1, *a.dtype.shape)
            for a in self.attributes
        }

    def merge(self, values: Bytes, starts: Int64s) -> Bytes:
        """Return one value for each group, by each attribute's rule. No group may be empty."""
        if len(starts) == len(values):
            return values.copy()
        merged = np.empty((len(starts), self.value_bytes), np.uint8)
        for first in range(0, len(starts), _GROUPS_AT_ONCE):
            last = first + _GROUPS_AT_ONCE
            rows = values[starts[first] : starts[last] if last < len(starts) else None]
            offsets, out = starts[first:last] - starts[first], merged[first:last]
            for a in self.attributes:
                _copy(MERGE_RULES[a.merge](a.components(rows), offsets, a.weak), a.components(out))
        return merged

    def merge_blocks(self, blocks: Iterable[Bytes]) -> Bytes:
        """Return the merged value of one group that is too large for memory, and so comes in blocks.

        A "mode" carries only its most common labels, 1 MiB of them, from one block to the next.
        """
        merges: dict[Attribute, RunningMerge] = {}
        for block in blocks:
            for a in self.attributes:
                merges.setdefault(a, RunningMerge(a.merge, a.weak, a.components(block))).add(
                    a.components(block)
                )
        return self.pack({a.name: merge.rows[:1] for a, merge in merges.items()}, 1)


def _copy(source: Array, target: Array) -> None:
    """Copy between (n, components) arrays. NumPy is slow along short rows, so long arrays go by column."""
    if (
        len(target) < MANY_GROUPS
        or target.shape[1] > FEW_COMPONENTS
        or (source.flags.forc and source.strides == target.strides)
    ):
        target[...] = source
        return
    for column in range(target.shape[1]):
        target[:, column] = source[:, column]
