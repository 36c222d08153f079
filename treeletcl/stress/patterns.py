"""Synthetic patterns of dirty slots."""

from collections.abc import Callable

import numpy as np

from treeletcl.pool.slots import Slots

_CLUSTER_SLOTS = 8


def _contiguous(random: np.random.Generator, slot_count: int, count: int) -> Slots:
    return np.arange(count) + random.integers(slot_count - count + 1)


def _clustered(random: np.random.Generator, slot_count: int, count: int) -> Slots:
    """Runs of eight that don't overlap: run i starts at 8 i plus the i-th of some sorted random gaps."""
    clean_before = np.sort(random.integers(0, slot_count - count + 1, -(-count // _CLUSTER_SLOTS)))
    return np.arange(count) + clean_before.repeat(_CLUSTER_SLOTS)[:count]


def _strided(random: np.random.Generator, slot_count: int, count: int) -> Slots:
    stride = slot_count // count
    return np.arange(count) * stride + random.integers(stride)


def _random(random: np.random.Generator, slot_count: int, count: int) -> Slots:
    return random.choice(slot_count, count, replace=False)


PATTERNS: dict[str, Callable[[np.random.Generator, int, int], Slots]] = {
    "contiguous": _contiguous,
    "clustered": _clustered,
    "strided": _strided,
    "random": _random,
}
"""Each picks `count` different slots of `slot_count`."""
