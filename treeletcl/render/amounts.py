"""The options that give each voxel a number: its opacity, and its glow."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from treeletcl.arrays.types import Array, Int64s

MAX_GLOW = 16.0


@dataclass(frozen=True, eq=False)
class Amount:
    """An option for opacity or glow, in one of four forms.

    It is a `constant`; a table of `amounts` by `labels`; a curve through `values` and `amounts`; or the value
    of `attribute` itself. A table or a curve that names no attribute goes by the one that is shown.
    """

    attribute: str | None = None
    constant: float | None = None
    labels: Int64s | None = None
    values: Array | None = None
    amounts: Array | None = None

    @classmethod
    def of(cls, option: Any, name: str, maximum: float) -> Self:
        """Read an option whose numbers lie from 0 to `maximum`."""
        if isinstance(option, str):
            return cls(option)
        attribute = None
        if isinstance(option, tuple | list) and len(option) == 2 and isinstance(option[0], str):
            attribute, option = option
        try:
            rows = np.array(list(option.values()) if isinstance(option, Mapping) else option, np.float64)
        except (TypeError, ValueError):
            rows = np.empty((0, 0))
        if isinstance(option, Mapping) and rows.ndim == 1:
            amount = cls(attribute, labels=as_labels(option, name), amounts=rows)
        elif rows.ndim == 0 and attribute is None:
            amount = cls(constant=float(rows))
        elif rows.shape[1:] == (2,) and len(rows) > 1:
            values, rows = rows.T
            if not (np.isfinite(values).all() and (np.diff(values) >= 0).all() and values[0] < values[-1]):
                raise ValueError(f"the values of {name}'s curve must be finite and rise, not {values}")
            amount = cls(attribute, values=values, amounts=rows)
        else:
            raise ValueError(
                f"{name} is {option!r}; give a number, an attribute's name, {{label: {name}}}, "
                f"or two or more (value, {name}) pairs"
            )
        if not ((rows >= 0) & (rows <= maximum)).all():
            raise ValueError(f"{name} must lie from 0 to {maximum:g}, not {rows}")
        return amount


def as_labels(table: Mapping[Any, Any], name: str) -> Int64s:
    """Return a table's keys as int64. Those of 2**63 and more wrap around, as in kernels."""
    if not table:
        raise ValueError(f"{name} lists no labels")
    for key in table:
        if not (isinstance(key, numbers.Real | np.bool) and float(key).is_integer()):
            raise ValueError(f"{name} has the key {key!r}; labels are whole numbers")
    return np.array([int(key) % 2**64 for key in table], np.uint64).view(np.int64)
