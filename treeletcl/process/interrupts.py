"""Deferring Ctrl-C, by swapping the SIGINT handler for the length of a block."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_is_holding = False


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Surround short work that must not stop halfway. A Ctrl-C takes effect when the outermost block ends."""
    global _is_holding
    is_main = not _is_holding and threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    pressed: list[int] = []
    try:
        signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
        _is_holding = True
        yield
    finally:
        _is_holding = False
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)
