"""Stress-testing upload strategies: how fast each is on this device, and whether every byte arrives."""

from treeletcl.stress.patterns import PATTERNS
from treeletcl.stress.results import Case, Soak, StressReport
from treeletcl.stress.runs import run_soak, run_stress

__all__ = ["PATTERNS", "Case", "Soak", "StressReport", "run_soak", "run_stress"]
