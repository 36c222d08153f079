"""The steps to undo and to redo, within a bound in bytes."""

from collections import deque
from typing import NamedTuple

from treeletcl.edit.states import State


class _Step(NamedTuple):
    """The state on the other side of a step, the bytes that undoing it needs, and the group that made it."""

    state: State
    byte_count: int
    group: object = None


class History:
    """Beyond `most_bytes` it forgets the oldest steps, but never the newest. With 0 it keeps none."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self.byte_count = most_bytes, 0
        self._undo, self._redo = deque[_Step](), deque[_Step]()

    def add(self, before: State, byte_count: int, group: object) -> None:
        """Record a step. It joins the one before if both have the same `group`, other than None."""
        if not self._most_bytes:
            return
        self._redo.clear()
        self.byte_count += byte_count
        if group is not None and self._undo and self._undo[-1].group == group:
            before, earlier_bytes, _ = self._undo.pop()
            byte_count += earlier_bytes
        self._undo.append(_Step(before, byte_count, group))
        while self.byte_count > self._most_bytes and len(self._undo) > 1:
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
