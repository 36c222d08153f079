"""Which treelets make way for new ones."""

from dataclasses import dataclass
from typing import Protocol

from numpy.typing import ArrayLike

from treeletcl.sources import Array


@dataclass(frozen=True)
class Candidates:
    """The treelets that may be evicted, one element each. Times count passes of rays."""

    slots: Array
    last_used: Array
    loaded_at: Array
    level: Array


class EvictionPolicy(Protocol):
    """Orders the candidates for eviction. No order can change an answer or stop progress."""

    def rank(self, candidates: Candidates) -> ArrayLike:
        """Return a number for each candidate. The lowest go first."""


class LeastRecentlyUsed:
    """Evicts what rays have not entered for longest, and among those the finest."""

    def rank(self, candidates: Candidates) -> ArrayLike:
        ranks: Array = candidates.last_used * 16 + candidates.level
        return ranks
