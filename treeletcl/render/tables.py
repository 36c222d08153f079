"""Lookup tables from a voxel's value to a colour or a number, each with the OpenCL C that reads it.

Their layout is that of render_tables.h. Each holds 32-bit entries, and the entry `other` for values that it
doesn't cover. The code depends only on a table's kind, so changing its numbers recompiles nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treeletcl.arrays.types import Array, Int64s, UInt32s

_HEADER = np.dtype([("base", "u8"), ("low", "f4"), ("scale", "f4"), ("count", "u4"), ("other", "u4")])


@dataclass(frozen=True, eq=False)
class Table:
    """`code` is an expression for a hit's entry, and `fraction` for how far along a ramp that lies."""

    code: str
    data: bytes
    fraction: str = "0"


@dataclass(frozen=True)
class Scalar:
    """The number that a table goes by: the first component of the scene's attribute at `index`."""

    index: int
    dtype: np.dtype[Any]

    @property
    def code(self) -> str:
        return f"tcl_get_{self.index}(hit, 0)"

    @property
    def is_short(self) -> bool:
        """Whether it is an integer of up to 16 bits, so that a table can have an entry for every value."""
        return self.dtype.kind in "iu" and self.dtype.itemsize <= 2

    @property
    def every_value(self) -> Int64s:
        """A short scalar's values, in order."""
        return np.arange(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max + 1, dtype=np.int64)


def color_entries(colors: Any) -> UInt32s:
    """Return RGB rows, or one colour, as entries."""
    return np.pad(np.array(colors, np.uint8, ndmin=2, order="C"), ((0, 0), (0, 1))).view(np.uint32)[:, 0]


def constant(entry: Array) -> Table:
    """Return a table that gives every voxel one entry."""
    return Table("table->other", _data(entry, entry))


def ramp(value: Scalar | str, limits: Sequence[float], entries: Array, other: Array) -> Table:
    """Return a table whose entries span `limits` of a scalar, or of an expression. NaN gets `other`.

    A float32 has 24 bits, so wider values count from a base near the limits. GPS times or large ids would
    otherwise all get one entry.
    """
    code, base = value if isinstance(value, str) else value.code, np.zeros(1, np.int64)
    if isinstance(value, Scalar) and value.dtype.kind in "iu" and value.dtype.itemsize > 2:
        bounds = np.iinfo(value.dtype)
        base = np.array([min(max(int(limits[0]), bounds.min), bounds.max)], f"{value.dtype.kind}8")
        code = f"INTEGER_FROM_BASE({'long' if value.dtype.kind == 'i' else 'ulong'}, {code}, table)"
    elif isinstance(value, Scalar) and value.dtype == np.float64:
        base = np.array([limits[0]], np.float64)
        code = f"double_difference(tcl_get_bits_{value.index}(hit, 0), table->base)"
    low, high = (np.asarray(limit).item() - base.item() for limit in limits)
    fraction = f"fraction_of(table, {code})"
    return Table(
        f"entry_at(table, {fraction})", _data(entries, other, base.view("u8")[0], low, high), fraction
    )


def fast_ramp(value: Scalar | str, limits: Sequence[float], entries: Array, other: Array) -> Table:
    """As `ramp`, but for a short scalar it has an entry for every value, and no `fraction`."""
    if isinstance(value, str) or not value.is_short:
        return ramp(value, limits, entries, other)
    low, high = map(float, limits)
    fractions = ((value.every_value - low) / (high - low)).clip(0, 1)
    return _by_value(value, entries[(fractions * (len(entries) - 1) + 0.5).astype(int)], other)


def cycle(scalar: Scalar, entries: Array, other: Array) -> Table:
    """Return a table that gives label n the entry n modulo their number."""
    return Table(_by_label("entry_in_turn", scalar), _data(entries, other))


def by_label(scalar: Scalar, labels: Int64s, entries: Array, other: Array) -> Table:
    """Return a table with an entry for each of some labels, and `other` for the rest."""
    if scalar.is_short:
        values = scalar.every_value
        listed, fits = np.full(len(values), other[0], entries.dtype), np.isin(labels, values)
        listed[labels[fits].astype(np.int64) - values[0]] = entries[fits]
        return _by_value(scalar, listed, other)
    order = labels.argsort()
    data = _data(entries[order], other, labels=labels[order].tobytes())
    return Table(_by_label("entry_of_label", scalar), data)


def _by_value(scalar: Scalar, entries: Array, other: Array) -> Table:
    """Return a table with an entry for every value of a short scalar. Reading it is one load."""
    return Table(f"entry(table, {scalar.code} - {np.iinfo(scalar.dtype).min})", _data(entries, other))


def _by_label(function: str, scalar: Scalar) -> str:
    code = f"{function}(table, (long){scalar.code})"
    return f"(isfinite({scalar.code}) ? {code} : table->other)" if scalar.dtype.kind == "f" else code


def _data(
    entries: Array, other: Array, base: int = 0, low: float = 0, high: float = 1, labels: bytes = b""
) -> bytes:
    header = np.array((base, low, 1 / (high - low), len(entries), other.view(np.uint32)[0]), _HEADER)
    return header.tobytes() + labels + entries.tobytes()
