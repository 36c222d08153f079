"""Keeping an editing thread off the GIL while a frame needs it.

A frame releases the GIL at each OpenCL call. Any thread that takes it then delays the frame by 50 us or
more. So a frame takes a *claim* while it runs Python, and edits pause at their next `give_way` until the
frame waits for the device or ends.
"""

import threading
import time

_MOST_WAIT_SECONDS = 0.005
"""An edit ignores a claim that lasts longer, so a slow frame delays it by no more than this."""

_claim: "tuple[int, threading.Lock] | None" = None
"""The thread that has the claim, and a lock that it holds until `let_go`."""


def claim() -> None:
    """Have edits on other threads pause until `let_go`, unless a frame has done so already."""
    global _claim
    if _claim is None:
        lock = threading.Lock()
        lock.acquire()
        _claim = threading.get_ident(), lock


def has_claimed() -> bool:
    """Whether this thread is in a frame that has the claim."""
    return (claimed := _claim) is not None and claimed[0] == threading.get_ident()


def let_go() -> None:
    """End this thread's claim, if it has one."""
    global _claim
    if (claimed := _claim) and claimed[0] == threading.get_ident():
        _claim = None
        claimed[1].release()


def give_way() -> None:
    """Wait while another thread's frame has the claim."""
    global _claim
    if _claim is None:
        return
    deadline = time.monotonic() + _MOST_WAIT_SECONDS
    while (claimed := _claim) and claimed[0] != threading.get_ident():
        if claimed[1].acquire(timeout=max(deadline - time.monotonic(), 0)):
            claimed[1].release()
        elif _claim is claimed:
            _claim = None


class Claimed:
    """Surrounds a frame. Blocks may nest, and a wait for the device within one calls `let_go` and `claim`."""

    def __enter__(self) -> None:
        claim()

    def __exit__(self, *_: object) -> None:
        let_go()
