"""What reports call the strategies, policies and allocators that they compare."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from treeletcl.pool.upload import name_of

T = TypeVar("T")


def named(things: Iterable[T], name_of: Callable[[T], str] = name_of) -> dict[str, T]:
    """Key distinct things by name. A repeated name, as of a subclass, gets a prime added."""
    found: dict[str, T] = {}
    for thing in things:
        if thing not in found.values():
            name = name_of(thing)
            while name in found:
                name += "'"
            found[name] = thing
    return found
