"""Keeping the memory of temporary arrays from one batch of work to the next."""

import functools


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc keep up to 62 MiB of freed memory, instead of returning it and faulting it in again.

    Those faults can take half of a batch's time. glibc raises its trim threshold to twice the largest block
    under 32 MiB that was ever freed, so this frees one. The block is never touched, so it takes no memory.
    """
    bytes(31 << 20)
