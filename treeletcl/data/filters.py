"""Filters: which voxels of a scene count, by where they are and by their attributes."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from treeletcl.data.shapes import Box, HalfSpace, Sphere

Region = Box | Sphere | HalfSpace
Number = int | float


def _number(value: object) -> Number:
    """Integers stay whole, since a float would round a 64-bit label."""
    if not isinstance(value, numbers.Real | np.bool):
        raise TypeError(f"a filter compares attributes with numbers, not with {value!r}")
    if value != value:
        raise ValueError("a filter can't compare with NaN; Except(Between(-inf, inf)) keeps just the NaNs")
    return int(value) if isinstance(value, numbers.Integral | np.bool) else float(value)


@dataclass(frozen=True, init=False)
class Between:
    """The numbers from `low` to `high`, both included. Either may be infinite. NaN is never between."""

    low: Number
    high: Number

    def __init__(self, low: Any = -np.inf, high: Any = np.inf) -> None:
        vars(self).update(low=_number(low), high=_number(high))
        if self.low > self.high:
            raise ValueError(f"Between needs its low end first, not {low} and then {high}")


def _ranges(values: object) -> tuple[Between, ...]:
    """Return a number, a `Between` or any collection of them as ranges."""
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return tuple(each for value in values for each in _ranges(value))
    return (values if isinstance(values, Between) else Between(values, values),)


@dataclass(frozen=True, init=False)
class Except:
    """Everything but some numbers and ranges, as in ``Filter(classification=Except(7, 18))``."""

    ranges: tuple[Between, ...]

    def __init__(self, *values: object) -> None:
        vars(self).update(ranges=_ranges(values))


@dataclass(frozen=True, init=False, eq=False)
class Filter:
    """The voxels whose centres lie `within` a shape, or all of several, and whose attributes all match.

    An attribute is given a number, a `Between`, a collection of those, or an `Except`. One whose name is no
    keyword goes in a dictionary, as the first argument. ``a & b`` keeps the voxels that both filters keep.

    >>> where = Filter(within=Box((0, 0, 0), (9, 9, 9)), label=[2, 6], value=Between(300, np.inf))
    """

    within: tuple[Region, ...]
    tests: tuple[tuple[str, tuple[Between, ...] | Except], ...]

    def __init__(
        self,
        attributes: Mapping[str, object] | None = None,
        /,
        *,
        within: Region | Iterable[Region] | None = None,
        **named: object,
    ) -> None:
        if not isinstance(attributes, Mapping | None):
            raise TypeError(f"Filter takes attributes by name and shapes as within=, not {attributes!r}")
        regions = () if within is None else tuple(within) if isinstance(within, Iterable) else (within,)
        if not all(isinstance(region, Region) for region in regions):
            raise TypeError(f"within takes a Box, a Sphere, a HalfSpace or several, not {within!r}")
        given = [*(attributes or {}).items(), *named.items()]
        tests = tuple((name, test if isinstance(test, Except) else _ranges(test)) for name, test in given)
        vars(self).update(within=regions, tests=tests)

    def __and__(self, other: "Filter | None") -> "Filter":
        if not isinstance(other, Filter | None):
            return NotImplemented
        both, other = Filter(), other or Filter()
        vars(both).update(within=self.within + other.within, tests=self.tests + other.tests)
        return both

    __rand__ = __and__


def checked_filter(where: object) -> Filter | None:
    """Return a call's `where`, or say what it should be."""
    if not isinstance(where, Filter | None):
        advice = "Filter(within=shape)" if isinstance(where, Region) else "Filter, such as Filter(label=2)"
        raise TypeError(f"where takes a {advice}, not {type(where).__name__}")
    return where
