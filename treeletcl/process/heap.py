"""Keeping the memory of temporary arrays from one batch of work to the next."""

import functools


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 62 MiB that was freed, rather than return it and fault it in again.

    It keeps twice the largest block under 32 MiB that was ever freed. Without one, those faults can take
    half of a batch's time. This block is never touched, so it costs nothing with any allocator.
    """
    bytes(31 << 20)
