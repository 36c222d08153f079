"""Which pages make way for new ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treeletcl.arrays.types import Array


@dataclass(frozen=True)
class Candidates:
    """The pages that may be evicted, an element each, in read-only arrays.

    `last_used` and `loaded_at` are times of a clock that ticks for each frame, pass of rays and load. `level`
    is a treelet's level in its scene, and 0 for other pages.
    """

    slots: NDArray[np.int64]
    last_used: NDArray[np.int64]
    loaded_at: NDArray[np.int64]
    level: NDArray[np.int64]
    pages: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    _find_boxes: Callable[[], NDArray[np.float64] | None] = field(default=lambda: None, repr=False)

    def __post_init__(self) -> None:
        for name in ("slots", "last_used", "loaded_at", "level", "pages"):
            object.__setattr__(self, name, _read_only(getattr(self, name)))

    @cached_property
    def boxes(self) -> NDArray[np.float64] | None:
        """For a scene, each treelet's low and high corner in world coordinates, (n, 2, 3). Else None."""
        boxes = self._find_boxes()
        return None if boxes is None else _read_only(boxes)


class EvictionPolicy(Protocol):
    """Orders the candidates for eviction. No order can change an answer or stop progress."""

    def rank(self, candidates: Candidates) -> ArrayLike:
        """Return a number for each candidate. The lowest go first."""


class LeastRecentlyUsed:
    """Evicts what kernels have not used for longest, and among those the finest."""

    def rank(self, candidates: Candidates) -> ArrayLike:
        return candidates.last_used * 16 + candidates.level


def checked_policy(policy: EvictionPolicy | None) -> EvictionPolicy:
    """Return the caller's policy, or the default one."""
    if policy is not None and (isinstance(policy, type) or not hasattr(policy, "rank")):
        raise TypeError(f"eviction must be an object with a rank method, not {policy!r}")
    return LeastRecentlyUsed() if policy is None else policy


def lowest_ranked(policy: EvictionPolicy, candidates: Candidates, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` candidates that the policy would evict first."""
    ranks = np.asarray(policy.rank(candidates))
    if ranks.shape != candidates.slots.shape or ranks.dtype.kind not in "biuf":
        raise ValueError(
            f"the eviction policy gave {ranks.dtype} of shape {ranks.shape}; it must give a number for each "
            f"of the {len(candidates.slots)} candidates"
        )
    return ranks.argpartition(count)[:count]


def _read_only(array: ArrayLike) -> Array:
    """A copy, so that a policy which makes it writable again still changes nothing of the cache's."""
    copy = np.array(array)
    copy.flags.writeable = False
    return copy
