"""The steps to undo and to redo, within a bound in bytes."""

from collections import deque
from typing import NamedTuple

from treeletcl.edit.states import State


class _Step(NamedTuple):
    """The state that a step leads to, the bytes that keeping it costs, and the group that made it."""

    state: State
    byte_count: int
    group: object = None


class History:
    """Beyond `max_bytes` it forgets the oldest steps, but never the newest. With 0 it keeps none."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self.byte_count = max_bytes, 0
        self._undo, self._redo = deque[_Step](), deque[_Step]()

    def add(self, before: State, byte_count: int, group: object) -> None:
        """Record a step. It joins the one before if both have the same `group`, other than None."""
        if not self._max_bytes:
            return
        self._redo.clear()
        self.byte_count += byte_count
        if group is not None and self._undo and self._undo[-1].group == group:
            before, earlier_bytes, _ = self._undo.pop()
            byte_count += earlier_bytes
        self._undo.append(_Step(before, byte_count, group))
        while self.byte_count > self._max_bytes and len(self._undo) > 1:
            self.byte_count -= self._undo.popleft().byte_count

    def step(self, present: State, *, back: bool) -> State | None:
        """Take a step back or forth, and return the state that it leads to, if there is one."""
        source, target = (self._undo, self._redo) if back else (self._redo, self._undo)
        if not source:
            return None
        state, byte_count, _ = source.pop()
        target.append(_Step(present, byte_count))
        self.byte_count += -byte_count if back else byte_count
        return state
