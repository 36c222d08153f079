"""Figures with 95% intervals that assume nothing about the shape of the noise."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Float64s, Int64s

_DRAWS = 200


@dataclass(frozen=True)
class Estimate:
    """A positive figure and its 95% interval. With under six repeats that is 0 to infinity."""

    value: float
    low: float
    high: float

    @property
    def inverse(self) -> "Estimate":
        return Estimate(1 / self.value, 1 / self.high, 1 / self.low if self.low else math.inf)


def median_of(samples: ArrayLike) -> Estimate:
    """The interval is the sign test's: from the k-th smallest sample to the k-th largest."""
    ordered = np.sort(samples)
    k = _rank(len(ordered))
    low, high = ordered[[k - 1, -k]].tolist() if k else (0.0, math.inf)
    return Estimate(float(np.median(ordered)), low, high)


def product(factors: Sequence[Estimate], power: float = 1) -> Estimate:
    """Multiply independent estimates, and take a power. Their logarithms' errors add in quadrature."""
    value = math.exp(power * sum(math.log(each.value) for each in factors))
    below = math.hypot(*(math.log(each.value / each.low) if each.low else math.inf for each in factors))
    above = math.hypot(*(math.log(each.high / each.value) for each in factors))
    return Estimate(value, value * math.exp(-power * below), value * math.exp(power * above))


def geometric_mean(estimates: Sequence[Estimate]) -> Estimate:
    return product(estimates, 1 / len(estimates))


@functools.cache
def _rank(count: int) -> int:
    """The largest k for which fewer than k of `count` samples lie below the median at most 1 time in 40."""
    ways = itertools.accumulate(math.comb(count, below) for below in range(count // 2))
    return sum(40 * total <= 2**count for total in ways)


def undisturbed_ratio(seconds: Float64s, reference: Float64s) -> Estimate:
    """Compare two totals of (repeat, upload) times, taking each upload's lower quartile over the repeats.

    Other programs only ever add time, so this moves far less between runs than a median. The interval is a
    bootstrap's, over the repeats.
    """
    count = len(seconds)
    draws = np.random.default_rng(0).integers(count, size=(_DRAWS, count))

    def ratio(rows: Int64s) -> float:
        ours, theirs = (np.sort(each[rows], axis=0)[count // 4].sum() for each in (seconds, reference))
        return float(ours / theirs)

    value = ratio(np.arange(count))
    if not _rank(count):
        return Estimate(value, 0.0, math.inf)
    low, high = np.quantile(list(map(ratio, draws)), [0.025, 0.975]).tolist()
    return Estimate(value, min(low, value), max(high, value))
