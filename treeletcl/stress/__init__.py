"""Recording workloads, and comparing upload strategies, eviction policies and allocators on them.

`recording` makes a `trace`, and `workloads` makes traces from patterns. `runs` has each strategy `replay`
them into a pool whose bytes are `checked`. `estimates` and `verdicts` turn the times into `results`.
"""

from treeletcl.stress.allocators import AllocatorResult, compare_allocators
from treeletcl.stress.cases import Case, Soak
from treeletcl.stress.estimates import Estimate
from treeletcl.stress.patterns import PATTERNS
from treeletcl.stress.policies import PolicyResult, compare_policies
from treeletcl.stress.recording import record
from treeletcl.stress.results import StressReport
from treeletcl.stress.runs import run_stress
from treeletcl.stress.soak import run_soak
from treeletcl.stress.trace import Trace
from treeletcl.stress.verdicts import Comparison, Recommendation

__all__ = [
    "PATTERNS",
    "AllocatorResult",
    "Case",
    "Comparison",
    "Estimate",
    "PolicyResult",
    "Recommendation",
    "Soak",
    "StressReport",
    "Trace",
    "compare_allocators",
    "compare_policies",
    "record",
    "run_soak",
    "run_stress",
]
