"""Hypothesis machines for your strategies, allocators, policies and sources. Needs ``treeletcl[testing]``.

A `Machine` chooses steps: first a fixed *tour* of edge cases, then at random. A `Checked` object runs each
step on the real thing and on a model, compares them, and records the call. On a failure, `shrinking` shortens
the calls and `scripts` prints them as a program.
"""

try:
    import hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "treeletcl.testing needs Hypothesis: pip install 'treeletcl[testing]'"
    ) from error

from treeletcl.testing.allocator import CheckedAllocator
from treeletcl.testing.cache import CacheMachine, cache_machine, fuzz_cache
from treeletcl.testing.checked_cache import CheckedCache
from treeletcl.testing.checked_pool import CheckedPool
from treeletcl.testing.pool import FillMachine, PoolMachine, fill_machine, fuzz_fill, fuzz_pool, pool_machine
from treeletcl.testing.source import CheckedProduce, CheckedSource
from treeletcl.testing.streaming import CheckedScene, StreamingMachine, fuzz_streaming, streaming_machine
from treeletcl.testing.strict import RuleBroken, StrictBus

__all__ = [
    "CacheMachine",
    "CheckedAllocator",
    "CheckedCache",
    "CheckedPool",
    "CheckedProduce",
    "CheckedScene",
    "CheckedSource",
    "FillMachine",
    "PoolMachine",
    "RuleBroken",
    "StreamingMachine",
    "StrictBus",
    "cache_machine",
    "fill_machine",
    "fuzz_cache",
    "fuzz_fill",
    "fuzz_pool",
    "fuzz_streaming",
    "pool_machine",
    "streaming_machine",
]
