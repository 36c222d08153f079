"""Fuzzing with Hypothesis, for your own upload strategies and allocators. Needs ``treeletcl[testing]``."""

try:
    import hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "treeletcl.testing needs Hypothesis: pip install 'treeletcl[testing]'"
    ) from error

from treeletcl.testing.pool import PoolMachine, fuzz_pool, pool_machine
from treeletcl.testing.strict import RuleBroken, StrictBus

__all__ = ["PoolMachine", "RuleBroken", "StrictBus", "fuzz_pool", "pool_machine"]
