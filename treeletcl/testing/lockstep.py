"""Running calls on threads that take turns line by line, which makes a race happen every time."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from treeletcl.testing.calls import Stuck

_BLOCKED_SECONDS = 0.03
"""A thread that takes this long over a line is taken to wait for a lock, and the other one goes on."""
_MOST_TURNS = 400


def run_in_lockstep(calls: Sequence[Callable[[], object]], seconds: float, lead: int = 0) -> None:
    """Run one call, or two in alternation, the first `lead` lines ahead. Wait at most `seconds`."""
    turns, errors = _Turns(lead), list[BaseException]()

    def run(index: int) -> None:
        if len(calls) > 1:
            sys.settrace(turns.tracer(index))
        try:
            calls[index]()
        except BaseException as error:
            errors.append(error)
        finally:
            sys.settrace(None)
            turns.end()

    # Daemons, so that a deadlock in the user's code doesn't keep the process from ending.
    threads = [threading.Thread(target=run, args=[index], daemon=True) for index in range(len(calls))]
    for thread in threads:
        thread.start()
    end = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(end - time.monotonic(), 0))
    if errors:
        raise errors[0]
    if any(thread.is_alive() for thread in threads):
        raise Stuck("a call did not return: it loops, or waits for a lock")


class _Turns:
    """Thread 0 starts its line n once thread 1 has ended n - lead lines. Thread 1 follows likewise."""

    def __init__(self, lead: int) -> None:
        self._changed, self._is_over = threading.Condition(), False
        self._lines = [-lead, 0]
        """How many lines each thread has reached."""
        self._blocked_at: list[int | None] = [None, None]

    def tracer(self, index: int) -> Callable[..., Any]:
        def trace(frame: object, event: str, argument: object) -> Any:
            if event == "line":
                self._take_turn(index)
            return None if self._is_over else trace

        return trace

    def end(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def _take_turn(self, index: int) -> None:
        lines, other = self._lines, 1 - index

        def may_go() -> bool:
            return (
                self._is_over
                or lines[other] >= lines[index] + index
                or self._blocked_at[other] == lines[other]
            )

        with self._changed:
            lines[index] += 1
            self._is_over |= lines[index] > _MOST_TURNS
            self._changed.notify_all()
            while not may_go():
                seen = lines[other]
                # A thread that has not started yet is slow, not blocked.
                if not self._changed.wait(_BLOCKED_SECONDS) and lines[other] == seen > 0:
                    self._blocked_at[other] = seen
