"""Making a failing list of calls short, within a time limit.

Hypothesis's own shrinker takes up to five minutes, and works on what the rules drew. This one works on the
calls that the rules made, so it can drop half of a rule's calls, and it also serves the fixed tour.
"""

import contextlib
import time
import traceback
from collections.abc import Iterator

import numpy as np

from treeletcl.testing.calls import PATIENCE_SECONDS, Call, Endless, Stuck, steps_to

_CPU_SECONDS, _WALL_SECONDS = 2.0, 8.0
_MOST_SIMPLIFIED = 40
_REPLAY_PATIENCE_SECONDS = 3.0
_ENDLESS_SECONDS = 0.05
"""Stands for "never" while shrinking a call that did not return."""


def shrink(fault: Exception) -> Exception:
    """Return the same fault, from the fewest and simplest calls that were found in time."""
    if isinstance(fault, Stuck):
        return fault
    shrinker = _Shrinker(fault)
    token = PATIENCE_SECONDS.set(_ENDLESS_SECONDS if isinstance(fault, Endless) else _REPLAY_PATIENCE_SECONDS)
    try:
        with contextlib.suppress(TimeoutError):
            shrinker.run()
    finally:
        PATIENCE_SECONDS.reset(token)
    return shrinker.fault


class _Shrinker:
    def __init__(self, fault: Exception) -> None:
        self.fault, self._origin = fault, _origin(fault)
        self._cpu_end, self._wall_end = time.process_time() + _CPU_SECONDS, time.monotonic() + _WALL_SECONDS

    @property
    def calls(self) -> list[Call]:
        return steps_to(self.fault)

    def run(self) -> None:
        before = None
        while before is not self.fault:
            before = self.fault
            self._drop_calls()
            count = len(self.calls)
            # In a long script, simplify only the first three calls: the rest print as a loop while equal.
            for index in reversed(range(count if count <= _MOST_SIMPLIFIED else 3)):
                for name in list(self.calls[index].arguments) if index < len(self.calls) else ():
                    self._simplify(index, name)

    def _fails(self, calls: list[Call]) -> bool:
        """Replay some calls, and keep them if they end in the same fault."""
        if time.process_time() > self._cpu_end or time.monotonic() > self._wall_end:
            raise TimeoutError
        try:
            with calls[0].method(**calls[0].arguments) as checked:
                for call in calls[1:]:
                    call.method(checked, **call.arguments)
        except Exception as error:
            if _origin(error) == self._origin:
                self.fault = error
                return True
        return False

    def _drop_calls(self) -> None:
        """Drop stretches of halving length. The first call makes the object, and stays."""
        size = len(self.calls)
        while size := size // 2:
            start = 1
            while start < len(calls := self.calls):
                if not self._fails(calls[:start] + calls[start + size :]) or len(self.calls) >= len(calls):
                    start += size
            if size > 2 and len(self.calls) > 200 * size:
                return  # Each pass would take longer than all before it, for little gain.

    def _simplify(self, index: int, name: str) -> None:
        calls = self.calls
        call = calls[index] if index < len(calls) else None
        if call is None or name not in call.arguments:
            return
        others = {key: value for key, value in call.arguments.items() if key != name}

        def fails_with(**changed: object) -> bool:
            return self._fails([*calls[:index], Call(call.method, others | changed), *calls[index + 1 :]])

        if name in call.defaults and fails_with():
            return
        value = call.arguments[name]
        if type(value) is int:
            low, high = -1, value
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if fails_with(**{name: middle}) else (middle, high)
            return
        while value is not None:
            value = next((each for each in _simpler(value) if fails_with(**{name: each})), None)


def _simpler(value: object) -> Iterator[object]:
    """Yield simpler forms of an array of slots or pages, or of a pool's streams."""
    if isinstance(value, dict) and all(type(size) is int for size in value.values()):
        yield from ({k: v for k, v in value.items() if k != name} for name in value if len(value) > 1)
        yield from (value | {name: size // 2} for name, size in value.items() if size > 1)
    if isinstance(value, np.ndarray) and len(value):
        forms = np.arange(len(value)), np.sort(value), value - value.min()
        yield from (form for form in forms if not np.array_equal(form, value))
        size = len(value)
        while size := size // 2:
            yield from (value[:-size], value[size:])
            if 2 < len(value) <= 8 * size:
                starts = range(size, len(value) - size, size)
                yield from (np.delete(value, slice(start, start + size)) for start in starts)


def _origin(error: Exception) -> object:
    """Two errors are the same fault if they have the same type and come from the same line."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return type(error), frame.f_code, line
