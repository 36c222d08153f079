"""Eviction policies: the order in which resident pages are replaced."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array, Float64s, Int64s


@dataclass(frozen=True)
class Candidates:
    """The pages that may be evicted, as parallel read-only arrays.

    `last_used` and `loaded_at` are times of a clock that ticks for each frame, pass of rays and load. `level`
    is a treelet's level in its scene, and 0 for other pages.
    """

    slots: Int64s
    last_used: Int64s
    loaded_at: Int64s
    level: Int64s
    pages: Int64s = field(default_factory=lambda: np.empty(0, np.int64))
    _find_boxes: Callable[[], Float64s | None] = field(default=lambda: None, repr=False)

    def __post_init__(self) -> None:
        for name in ("slots", "last_used", "loaded_at", "level", "pages"):
            object.__setattr__(self, name, _read_only(getattr(self, name)))

    @cached_property
    def boxes(self) -> Float64s | None:
        """For a scene, each treelet's low and high corner in world coordinates, (n, 2, 3). Else None."""
        boxes = self._find_boxes()
        return None if boxes is None else _read_only(boxes)


class EvictionPolicy(Protocol):
    """Orders the candidates for eviction. No order can change an answer or stop progress."""

    def rank(self, candidates: Candidates) -> ArrayLike:
        """Return a number for each candidate. The lowest go first."""


class LeastRecentlyUsed:
    """Evicts the least recently used pages, and among equals those of the lowest level."""

    def rank(self, candidates: Candidates) -> ArrayLike:
        return candidates.last_used * 16 + candidates.level


def checked_policy(policy: EvictionPolicy | None) -> EvictionPolicy:
    """Return the caller's policy, or the default one."""
    if policy is not None and (isinstance(policy, type) or not hasattr(policy, "rank")):
        raise TypeError(f"eviction must be an object with a rank method, not {policy!r}")
    return LeastRecentlyUsed() if policy is None else policy


def lowest_ranked(policy: EvictionPolicy, candidates: Candidates, count: int) -> Int64s:
    """Return the indices of the `count` candidates that the policy would evict first."""
    ranks = np.asarray(policy.rank(candidates))
    if ranks.shape != candidates.slots.shape or ranks.dtype.kind not in "biuf":
        raise ValueError(
            f"the eviction policy gave {ranks.dtype} of shape {ranks.shape}; it must give a number for each "
            f"of the {len(candidates.slots)} candidates"
        )
    return ranks.argpartition(count)[:count]


def _read_only(array: ArrayLike) -> Array:
    """Copy it too, so that a policy which sets `writeable` again still cannot change the cache."""
    copy = np.array(array)
    copy.flags.writeable = False
    return copy
