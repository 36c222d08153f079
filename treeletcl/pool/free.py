"""The two forms in which the default allocator keeps free slots."""

import numpy as np
from sortedcontainers import SortedDict, SortedList

from treeletcl.pool.slots import NO_SLOTS, Slots


class FreeRuns:
    """Runs of slots, sorted both by start and by length. Adjacent runs merge. Each change is O(log runs).

    >>> runs = FreeRuns()
    >>> for start, stop in [(0, 5), (20, 22), (10, 13), (22, 24)]:
    ...     runs.add(start, stop)
    >>> runs.take_best_fit(4), runs.lowest(6).tolist()
    (20, [0, 1, 2, 3, 4, 10])
    """

    def __init__(self) -> None:
        self._stops: SortedDict[int, int] = SortedDict()
        self._starts: dict[int, int] = {}
        self._by_length: SortedList[tuple[int, int]] = SortedList()

    @property
    def longest(self) -> int:
        return int(self._by_length[-1][0]) if self._stops else 0

    def add(self, start: int, stop: int) -> None:
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        if stop in self._stops:
            stop = self._remove(stop)
        self._stops[start], self._starts[stop] = stop, start
        self._by_length.add((stop - start, start))

    def take_best_fit(self, count: int) -> int | None:
        """Remove `count` slots from the front of the shortest run that has them, and return the first."""
        for length, start in self._by_length.irange((count, 0)):
            self._remove(start)
            if count < length:
                self.add(start + count, start + length)
            return int(start)
        return None

    def lowest(self, count: int, below: int | None = None) -> Slots:
        """Return up to `count` of the lowest slots, from runs that start below `below`."""
        found = []
        for start in self._stops:
            if not count or (below is not None and start >= below):
                break
            found.append(np.arange(start, min(self._stops[start], start + count)))
            count -= len(found[-1])
        return np.concatenate(found) if found else NO_SLOTS

    def remove_below(self, limit: int) -> None:
        for start in list(self._stops.irange(maximum=limit - 1)):
            if (stop := self._remove(start)) > limit:
                self.add(limit, stop)

    def _remove(self, start: int) -> int:
        stop: int = self._stops.pop(start)
        del self._starts[stop]
        self._by_length.remove((stop - start, start))
        return stop


class LooseSlots:
    """Slots in a few sorted arrays. An array is merged into the one before once it is half as long.

    So there are O(log slots) arrays, and a call's cost follows its own slots, not the pool's size.
    """

    def __init__(self) -> None:
        self._arrays: list[Slots] = []

    def add(self, ordered: Slots) -> None:
        while self._arrays and 2 * len(ordered) >= len(self._arrays[-1]):
            ordered = _merged([self._arrays.pop(), ordered])
        self._arrays.append(ordered)

    def lowest(self, count: int) -> Slots:
        return _merged([array[:count] for array in self._arrays])[:count]

    def remove_below(self, limit: int) -> None:
        self._arrays = [array[array.searchsorted(limit) :] for array in self._arrays if array[-1] >= limit]

    def take_all(self) -> Slots:
        arrays, self._arrays = self._arrays, []
        return _merged(arrays)


def _merged(arrays: list[Slots]) -> Slots:
    if len(arrays) < 2:
        return arrays[0] if arrays else NO_SLOTS
    merged = np.concatenate(arrays)
    merged.sort(kind="stable")  # This sort merges sorted stretches in linear time.
    return merged
