"""Hypothesis machines for your strategies, allocators and eviction policies. Needs ``treeletcl[testing]``."""

try:
    import hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "treeletcl.testing needs Hypothesis: pip install 'treeletcl[testing]'"
    ) from error

from treeletcl.testing.pool import PoolMachine, fuzz_pool, pool_machine
from treeletcl.testing.streaming import StreamingMachine, fuzz_streaming, streaming_machine
from treeletcl.testing.strict import RuleBroken, StrictBus

__all__ = [
    "PoolMachine",
    "RuleBroken",
    "StreamingMachine",
    "StrictBus",
    "fuzz_pool",
    "fuzz_streaming",
    "pool_machine",
    "streaming_machine",
]
