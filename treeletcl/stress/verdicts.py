"""Deciding which strategy is the fastest, and whether one has become slower."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.stress.cases import Case, by_workload
from treeletcl.stress.estimates import Estimate, geometric_mean, median_of, product

MARGIN = 1.05
"""A smaller ratio is a tie: memory placement alone makes two equal pools differ by a few percent."""
SLOWDOWN = 1.12
"""The limit for the mean. Midway to 25% slower, so noise is as unlikely to hide that as to fake it."""
SLOWDOWN_OF_ONE = 1.5
"""The limit for any one workload. Among dozens, some would exceed a lower one by chance."""


@dataclass(frozen=True)
class Recommendation:
    """`leaders` are the fastest strategy, then those tied with it. `ratios` are relative to its time.

    Strategies that sent wrong bytes are left out.
    """

    leaders: tuple[str, ...]
    ratios: dict[str, Estimate]


@dataclass(frozen=True)
class Comparison:
    """A strategy's `Case.over_bus` relative to a baseline: the geometric mean, and the worst workload."""

    strategy: str
    workload_count: int
    ratio: Estimate
    worst_workload: str
    worst_ratio: Estimate
    is_slower: bool


def recommend(cases: Sequence[Case]) -> Recommendation:
    """Rank strategies by the geometric mean over the workloads of their ratios within each repeat."""
    wrong, groups = {case.strategy for case in cases if case.wrong_bytes}, by_workload(cases)
    names = [name for name in dict.fromkeys(case.strategy for case in cases) if name not in wrong]

    def ratio(name: str, other: str) -> Estimate:
        return geometric_mean(
            [
                median_of(np.divide(group[name].repeat_seconds, group[other].repeat_seconds))
                for group in groups
            ]
        )

    if not names:
        return Recommendation((), {})
    # Medians of ratios need not be transitive, so take the strategy whose worst ratio is the lowest.
    best = min(names, key=lambda name: max(ratio(name, other).value for other in names))
    others = {name: ratio(name, best) for name in names if name != best}
    ratios = {best: Estimate(1, 1, 1)} | dict(sorted(others.items(), key=lambda item: item[1].value))
    return Recommendation(tuple(name for name, each in ratios.items() if each.low <= MARGIN), ratios)


def changes(cases: Sequence[Case], baseline: Sequence[Case]) -> tuple[Comparison, ...]:
    """Compare each strategy with itself in a baseline, on the workloads that both ran."""
    before = {(case.strategy, case.workload): case for case in baseline}
    ratios: dict[str, list[tuple[Case, Estimate]]] = {}
    for case in cases:
        if old := before.get((case.strategy, case.workload)):
            ratios.setdefault(case.strategy, []).append(
                (case, product([case.over_bus, old.over_bus.inverse]))
            )
    if not ratios:
        raise ValueError(
            "the baseline has none of this run's strategies on the same workload; use the same options"
        )
    found = []
    for name, some in ratios.items():
        mean = geometric_mean([ratio for _, ratio in some])
        if not mean.low:
            raise ValueError("too few repeats to compare; the run and its baseline each need at least 6")
        case, worst = max(some, key=lambda pair: pair[1].low)
        is_slower = (mean.value > SLOWDOWN and mean.low > MARGIN) or worst.low > SLOWDOWN_OF_ONE
        where = f"{case.pattern}, {case.dirty_count:,} slots of {case.layout}"
        found.append(Comparison(name, len(some), mean, where, worst, is_slower))
    return tuple(found)
