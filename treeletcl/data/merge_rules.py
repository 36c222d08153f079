"""How the values of an attribute merge: the rules, and the table that gives each attribute its default.

NaN marks a missing value. Every rule ignores it, unless all of a group's values are NaN.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from treeletcl.arrays.groups import group_sizes, group_starts
from treeletcl.arrays.types import Array, Float64s, Int64s

MANY_GROUPS = 1 << 8
FEW_COMPONENTS = 4
UNIT = re.compile(r"\([^()]*\)|\[[^][]*\]")
"""A unit in a name, as in ``Height [m]``."""

_MOST_LABEL_BYTES = 1 << 20
_LOW_HALF = 0xFFFFFFFF

_DEFAULTS = (
    # ASPRS classes 0 and 1 mean "never classified" and "unclassified".
    ("classification", "mode", (0, 1)),
    (
        "class label id category segment instance cluster material species type kind code flag "
        "returnnumber numberofreturns userdata edgeofflightline scannerchannel",
        "mode",
        (),
    ),
    (
        "color colour red green blue alpha nir infrared intensity reflectance reflectivity amplitude "
        "value density temperature temp pressure speed height elevation depth distance deviation "
        "confidence probability angle scananglerank time timestamp",
        "mean",
        (),
    ),
)
"""Names, their rule, and their weak labels. Other floats take "mean", and other integers "mode"."""
_BY_NAME = {name: (rule, weak) for names, rule, weak in _DEFAULTS for name in names.split()}


def default_rule(name: str, dtype: np.dtype[Any]) -> tuple[str, tuple[int, ...]]:
    """Return an attribute's rule, and its weak labels: those that lose to any other label.

    The last words of the name decide, so ``scalar_PointSourceID`` is a label and ``class_probability`` is
    a quantity. Case, digits, a unit and a plural make no difference.
    """
    if dtype.kind == "b":
        return "mode", ()
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", UNIT.sub("", name))
    for first in range(len(words)):
        ending = "".join(words[first:]).lower()
        for key in ending, ending.removesuffix("s"), ending.removesuffix("es"):
            if key in _BY_NAME:
                return _BY_NAME[key]
    return "mean" if dtype.kind == "f" else "mode", ()


def _divide(sums: Array, sizes: Array | int, dtype: np.dtype[Any]) -> Array:
    means: Array = sums / sizes
    return means.astype(dtype)


def _float_sums(values: Array, starts: Int64s) -> tuple[Float64s, Int64s]:
    """Return the sum and the number of each group's values that are not missing."""
    missing = np.isnan(values)
    sums = np.add.reduceat(np.where(missing, 0, values), starts, dtype=np.float64)
    return sums, np.add.reduceat(~missing, starts, dtype=np.int64)


def _half_sums(values: Array, starts: Int64s) -> tuple[Int64s, Int64s]:
    """Return the sums of the high and of the low 32 bits of integers. Neither overflows or rounds."""
    wide = values if values.itemsize == 8 else values.astype(np.int64)
    high, low = (
        np.add.reduceat(half.astype(np.int64, copy=False), starts) for half in (wide >> 32, wide & _LOW_HALF)
    )
    return high, low


def _mean(values: Array, starts: Int64s) -> Array:
    is_float = values.dtype.kind == "f"
    if not is_float and values.itemsize < 8:
        from treeletcl.arrays.means import integer_means  # It imports Numba, which opening a scene must not.

        return integer_means(values, starts)
    sizes = group_sizes(starts, len(values))
    if is_float and np.isnan(values).any():
        with np.errstate(invalid="ignore"):
            return _divide(*_float_sums(values, starts), values.dtype)
    if not is_float:
        # Long division of high * 2**32 + low, since float64 holds only 53 bits.
        high, low = _half_sums(values, starts)
        sizes = sizes[:, None]
        quotient, rest = np.divmod(high, sizes)
        exact: Array = (quotient << 32) + ((rest << 32) + low + sizes // 2) // sizes
        return exact.view(values.dtype)
    if len(starts) >= MANY_GROUPS and values.shape[1] > FEW_COMPONENTS:
        return _mean_by_size(np.ascontiguousarray(values), starts, sizes)
    return _divide(np.add.reduceat(values, starts, dtype=np.float64), sizes[:, None], values.dtype)


def _mean_by_size(values: Array, starts: Int64s, sizes: Int64s) -> Array:
    """Sum all groups of equal size in one array operation. For wide rows that beats ``reduceat``."""
    means, order = np.empty((len(starts), values.shape[1]), values.dtype), sizes.argsort()
    for groups in np.split(order, group_starts(sizes.take(order))[1:]):
        rows = values.take(starts.take(groups) + np.arange(sizes[groups[0]])[:, None], axis=0)
        means[groups] = _divide(rows.sum(axis=0, dtype=np.float64), len(rows), values.dtype)
    return means


def _codes(values: Array) -> tuple[Array, Array | None]:
    """Map each row to a code below 2**32, ordered as its bytes are when read as a little-endian number.

    A short row is its own code. Wide rows are numbered, and the second result has a row index for each code.
    """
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


def _priority(rows: Array, weak: tuple[int, ...]) -> Int64s:
    """Return 0 for each row that is missing, 1 for a weak label, and 2 for any other."""
    priority = np.full(len(rows), 2)
    for label in weak:
        priority -= (rows == label).all(axis=1)
    priority[np.isnan(rows).any(axis=1)] = 0
    return priority


def _most_common(values: Array, starts: Int64s, weak: tuple[int, ...]) -> Array:
    """Return each group's mode, comparing whole rows. In a tie the lowest code wins."""
    codes, examples = _codes(values)

    def rows_of(chosen: Array) -> Array:
        if examples is None:
            return chosen.astype(codes.dtype)[:, None].view(values.dtype)
        return values.take(examples.take(chosen), axis=0)

    keys = np.repeat(np.arange(len(starts)) << 32, group_sizes(starts, len(values))) | codes
    keys.sort()
    runs = group_starts(keys)
    keys = keys.take(runs)
    # In each group the highest `priority << 61 | count << 32 | ~code` wins.
    scores = group_sizes(runs, len(values)) << 32 | ~keys & _LOW_HALF
    if weak or values.dtype.kind == "f":
        scores |= _priority(rows_of(keys & _LOW_HALF), weak) << 61
    return rows_of(~np.maximum.reduceat(scores, group_starts(keys >> 32)) & _LOW_HALF)


MERGE_RULES: dict[str, Callable[[Array, Array, tuple[int, ...]], Array]] = {
    "mean": lambda values, starts, _: _mean(values, starts),
    "max": lambda values, starts, _: np.fmax.reduceat(values, starts),
    "min": lambda values, starts, _: np.fmin.reduceat(values, starts),
    "mode": _most_common,
}
"""Each takes (n, components) values, their groups' starts and the weak labels, and returns a row each."""


class RunningMerge:
    """One attribute's merge of a group that arrives in blocks. ``rows[0]`` is the result so far."""

    def __init__(self, rule: str, weak: tuple[int, ...], first: Array) -> None:
        self.rule, self.weak = rule, weak
        self.rows = first[:0]
        self.counts: Array = np.empty(0)
        self.sums: Any = 0
        self.sizes: Any = 0

    def add(self, values: Array) -> None:
        """Merge one more block."""
        whole = np.zeros(1, np.int64)
        if self.rule == "mean":
            self._add_to_mean(values, whole)
            return
        rows = np.concatenate([self.rows, values])
        if self.rule != "mode":
            self.rows = MERGE_RULES[self.rule](rows, whole, ())
            return
        _, examples, groups = np.unique(_codes(rows)[0], return_index=True, return_inverse=True)
        rows, counts = rows[examples], np.bincount(groups, np.append(self.counts, np.ones(len(values))))
        kept_count = max(_MOST_LABEL_BYTES // rows[0].nbytes, 1024)
        best = np.lexsort((-counts, -_priority(rows, self.weak)))[:kept_count]
        self.rows, self.counts = rows[best], counts[best]

    def _add_to_mean(self, values: Array, whole: Int64s) -> None:
        if values.dtype.kind == "f":
            sums, sizes = _float_sums(values, whole)
            self.sums, self.sizes = self.sums + sums, self.sizes + sizes
            with np.errstate(invalid="ignore"):
                self.rows = _divide(self.sums, self.sizes, values.dtype)
        else:
            high, low = (half.astype(object) for half in _half_sums(values, whole))
            self.sums, self.sizes = self.sums + (high << 32) + low, self.sizes + len(values)
            self.rows = ((self.sums + self.sizes // 2) // self.sizes).astype(values.dtype)
