"""Intervals and verdicts, on simulated times."""

import math
from dataclasses import fields, replace

import numpy as np
import pytest

from treeletcl.stress import Case, StressReport
from treeletcl.stress.estimates import median_of, undisturbed_ratio


def report_of(random, costs, machine=1.0, repeats=30, counts=(16, 128)):
    """The machine drifts from repeat to repeat, and one upload in ten is held up."""
    cases = []
    for count in counts:
        drift = machine * random.lognormal(0, 0.05, (repeats, 1))

        def times(cost, drift=drift):
            stalls = (random.random((repeats, 4)) < 0.1) * random.exponential(1, (repeats, 4))
            return drift * (cost * random.lognormal(0, 0.05, (repeats, 4)) + stalls)

        bus = times(0.5)
        for name, cost in costs.items():
            seconds = times(cost[count] if isinstance(cost, dict) else cost)
            values = dict.fromkeys((field.name for field in fields(Case)), 0)
            values |= dict.fromkeys(["total", "median", "p99", "worst"], median_of(seconds.sum(axis=1)))
            values |= {"strategy": name, "pattern": "random", "dirty_count": count, "streams": {"a": 4}}
            values |= {"over_bus": undisturbed_ratio(seconds, bus), "kernel_slowdown": None}
            cases.append(Case(**values | {"repeat_seconds": tuple(seconds.sum(axis=1).tolist())}))
    return StressReport("a device", tuple(cases))


@pytest.mark.parametrize(("count", "low", "high"), [(5, 0, math.inf), (6, 1, 6), (10, 2, 9), (100, 40, 61)])
def test_the_interval_of_a_median_is_that_of_the_tables(count, low, high):
    estimate = median_of(np.arange(count, 0, -1))
    assert (estimate.value, estimate.low, estimate.high) == ((count + 1) / 2, low, high)


def test_only_real_differences_are_named():
    random = np.random.default_rng(0)
    reports = [report_of(random, {"slow": 1.5, "a": 1, "b": 1}) for _ in range(10)]
    assert {frozenset(report.recommendation.leaders) for report in reports} == {frozenset("ab")}
    assert "can't be told apart" in reports[0].table()
    assert "Use b. The next, a, takes" in report_of(random, {"a": 23, "b": 1}).table()
    assert len(report_of(random, {"a": 23, "b": 1}, repeats=3).recommendation.leaders) == 2


def test_a_baseline_fails_a_slower_strategy_but_not_a_slower_machine(tmp_path):
    random = np.random.default_rng(0)
    report_of(random, {"a": 1, "b": 1}).save_json(tmp_path / "before.json")
    for machine in (0.5, 1, 2):
        report = report_of(random, {"a": 1, "b": 1.25, "new": 9}, machine).against(tmp_path / "before.json")
        assert [(change.strategy, change.is_slower) for change in report.changes] == [
            ("a", False),
            ("b", True),
        ]
    assert not report.passed
    assert "2 of the 6 cases are not in the baseline" in report.table()


def test_one_slow_workload_among_many_fails():
    random, counts = np.random.default_rng(0), range(1, 13)
    before = report_of(random, {"a": 1}, counts=counts)
    (change,) = (
        report_of(random, {"a": dict.fromkeys(counts, 1) | {5: 2}}, counts=counts).against(before).changes
    )
    assert change.is_slower
    assert change.ratio.value < 1.12
    assert "5 slots" in change.worst_workload


def test_a_baseline_that_cannot_decide_is_refused(tmp_path):
    random = np.random.default_rng(0)
    report = report_of(random, {"a": 1})
    report_of(random, {"a": 1}, repeats=3).save_json(tmp_path / "short.json")
    (tmp_path / "old.json").write_text('{"device": "", "cases": [{"strategy": "a"}], "soaks": []}')
    (tmp_path / "text.json").write_text("hello")
    for baseline, message in [
        (tmp_path / "short.json", "at least 6"),
        (tmp_path / "old.json", "no baseline: it has no 'pattern'"),
        (tmp_path / "text.json", "no baseline"),
        (replace(report, cases=[replace(case, kernels_store=True) for case in report.cases]), "same options"),
    ]:
        with pytest.raises(ValueError, match=message):
            report.against(baseline)
