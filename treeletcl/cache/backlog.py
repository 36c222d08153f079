"""Requested and prefetched pages whose reads have not started yet."""

from collections import deque
from collections.abc import Callable

import numpy as np

from treeletcl.arrays.types import Bools
from treeletcl.cache.table import Pages


class Backlog:
    """A queue of arrays of pages, the most wanted first. Beyond `capacity` the least wanted are forgotten.

    A page may be in it twice, or be resident already; `take` skips those.
    """

    def __init__(self, capacity: int) -> None:
        self._batches: deque[Pages] = deque()
        self._capacity, self._count = capacity, 0

    def __len__(self) -> int:
        return self._count

    def add(self, pages: Pages, *, first: bool) -> None:
        """Put pages at the front or at the back."""
        if len(pages):
            self._batches.insert(0 if first else len(self._batches), pages)
            self._count += len(pages)
        while (excess := self._count - self._capacity) > 0:
            last = self._batches.pop()
            self._count -= min(excess, len(last))
            if excess < len(last):
                self._batches.append(last[:-excess])

    def take(self, count: int, is_needed: Callable[[Pages], Bools]) -> Pages:
        """Remove and return the first `count` distinct pages that are still needed."""
        taken: Pages = np.empty(0, np.int64)
        while self._batches and (missing := count - len(taken)) > 0:
            batch = self._batches.popleft()
            # Test at least 1,024 pages at a time, so that a long stretch of stale ones takes few rounds.
            head = batch[: max(missing, 1024)]
            needed = is_needed(head)
            if len(taken):
                needed &= ~np.isin(head, taken)
            rows = needed.nonzero()[0]
            end = rows[missing] if len(rows) > missing else len(head)
            taken = np.concatenate([taken, head[rows[:missing]]])
            self._count -= int(end)
            if end < len(batch):
                self._batches.appendleft(batch[end:])
        return taken
