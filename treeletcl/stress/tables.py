"""A stress report as text."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from treeletcl.display.sizes import format_size
from treeletcl.stress.cases import Case, by_workload
from treeletcl.stress.estimates import Estimate, geometric_mean
from treeletcl.stress.verdicts import MARGIN, recommend

if TYPE_CHECKING:
    from treeletcl.stress.results import StressReport


def paragraphs(report: "StressReport") -> Iterator[str]:
    yield report.device
    groups = by_workload(report.cases)
    if points := [group for group in groups if _first(group).pattern != "trace"]:
        yield from _grid(points)
    for group in groups:
        if _first(group).pattern == "trace":
            yield from _trace(group)
    if report.soaks:
        yield _aligned(
            ["strategy", "flushes", "sent", "device memory", "wrong bytes"],
            [
                [
                    soak.strategy,
                    f"{soak.flush_count:,}",
                    *map(format_size, (soak.bytes_sent, soak.device_bytes)),
                    f"{soak.wrong_bytes:,}",
                ]
                for soak in report.soaks
            ],
        )
    yield from _comparisons(report)
    if report.cases:
        yield from _ranking(report)
    if report.changes:
        yield from _changes(report)
    if report.wrong_bytes:
        yield f"{report.wrong_bytes:,} WRONG BYTES. treeletcl.testing.fuzz_pool can find out why."
    elif report.cases or report.soaks:
        yield "Every byte was right."
    if report.cases:
        yield _advice(report)


def _grid(points: list[dict[str, Case]]) -> Iterator[str]:
    yield (
        "Median microseconds from write() until the device has the data. * marks the fastest, and any that\n"
        "cannot be told from it. The bus column is one contiguous pinned copy of as many bytes."
    )
    rows = []
    for point in points:
        one, leaders = _first(point), recommend(list(point.values())).leaders
        times = [
            "WRONG " if case.wrong_bytes else f"{_us(case.median.value)}{'*' if name in leaders else ' '}"
            for name, case in point.items()
        ]
        chosen = [point["auto"].chosen] if "auto" in point else []
        rows.append([one.pattern, one.layout, f"{one.dirty_count:,}", _us(one.bus_seconds), *times, *chosen])
    names = [f"{name} " for name in points[0]]
    yield _aligned(["pattern", "slot", "dirty", "bus", *names, *["auto chose"] * ("auto" in points[0])], rows)


def _trace(group: dict[str, Case]) -> Iterator[str]:
    one = _first(group)
    yield (
        f"Trace: {len(one.upload_seconds):,} uploads of a median {one.dirty_count:,} slots of {one.layout}, "
        f"{len(one.repeat_seconds)} repeats. Microseconds from an upload's\nfirst write until the device has "
        f"the data, with 95% intervals. The limit of the bus is {_us(sum(one.bus_upload_seconds))} in total."
    )
    yield _aligned(
        ["strategy", "total", "median", "99th percentile", "worst"],
        [
            [name, *(_interval(each, 1e6) for each in (case.total, case.median, case.p99, case.worst))]
            for name, case in group.items()
        ],
    )
    for name, case in group.items():
        if found := case.wrong_uploads:
            is_final = found[0] == len(case.upload_seconds)
            when = "in the final check" if is_final else f"by the end of upload {found[0]:,}, counting from 0"
            yield f"{name} sent WRONG bytes, first found {when}."


def _comparisons(report: "StressReport") -> Iterator[str]:
    if report.policies:
        best, recorded = report.policies[0].optimal_load_count, report.policies[0].recorded_load_count
        loads = [
            *((p.policy, p.load_count) for p in report.policies),
            ("as recorded", recorded),
            ("Belady's optimum", best),
        ]
        rows = [[name, f"{count:,}", f"{count / best:.2f}" if best else "-"] for name, count in loads]
        yield _aligned(["eviction policy", "loads", "over the optimum"], rows)
    if report.allocators:
        rows = [
            [
                a.allocator,
                f"{a.ranges_per_upload:,.1f}",
                f"{a.fragmentation:.2f}",
                f"{a.worst_fragmentation:.2f}",
            ]
            for a in report.allocators
        ]
        yield _aligned(["allocator", "ranges an upload", "fragmentation", "worst"], rows)
        yield from (f"{a.allocator} stopped {a.failure}" for a in report.allocators if a.failure)


def _ranking(report: "StressReport") -> Iterator[str]:
    one, rows = report.cases[0], []
    for name, ratio in report.recommendation.ratios.items():
        cases = [case for case in report.cases if case.strategy == name]
        rows.append([name, _interval(ratio)])
        if slowdowns := [case.kernel_slowdown for case in cases if case.kernel_slowdown]:
            rows[-1].append(_interval(geometric_mean(slowdowns)))
        if not one.kernels_store:
            rows[-1].append(format_size(sum(case.gap_bytes for case in cases)))
    kernel = [f"time of a {one.beside_kernel * 1e3:g} ms kernel, over alone"] if one.beside_kernel else []
    if rows:
        yield _aligned(
            ["strategy", "time over the fastest", *kernel, *["gaps sent"] * (not one.kernels_store)], rows
        )


def _changes(report: "StressReport") -> Iterator[str]:
    yield _aligned(
        ["strategy", "time over the baseline", "worst workload", "", ""],
        [
            [
                c.strategy,
                _interval(c.ratio),
                c.worst_workload,
                _interval(c.worst_ratio),
                "SLOWER" * c.is_slower,
            ]
            for c in report.changes
        ],
    )
    if missing := len(report.cases) - sum(change.workload_count for change in report.changes):
        yield f"{missing} of the {len(report.cases)} cases are not in the baseline, and were not compared."
    if slower := [change.strategy for change in report.changes if change.is_slower]:
        yield f"SLOWER than the baseline: {', '.join(slower)}."
    elif unsure := [change.strategy for change in report.changes if change.ratio.high > 1.25]:
        yield f"The noise could hide a slowdown of 25% in {', '.join(unsure)}; give more repeats."
    else:
        yield "No strategy is slower than the baseline."


def _advice(report: "StressReport") -> str:
    leaders, ratios = report.recommendation.leaders, report.recommendation.ratios
    if not leaders:
        return "No recommendation: every strategy sent wrong bytes."
    if len(ratios) == 1:
        return f"No recommendation: there is nothing to compare {leaders[0]} with."
    if len(leaders) == 1:
        second, ratio = list(ratios.items())[1]
        return f"Use {leaders[0]}. The next, {second}, takes {_interval(ratio)} times as long."
    names = f"{', '.join(leaders[:-1])} and {leaders[-1]}"
    if all(ratios[name].high <= MARGIN**2 for name in leaders):
        advice = "keep auto, the default" if "auto" in leaders else "use any of them"
    else:
        advice = "more repeats may separate them"
    return f"The leaders, {names}, can't be told apart; {advice}."


def _first(group: dict[str, Case]) -> Case:
    return next(iter(group.values()))


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}"


def _interval(estimate: Estimate, scale: float = 1) -> str:
    """Ratios have two decimals, and microseconds none."""
    value, low, high = (
        f"{each * scale:,.{2 if scale == 1 else 0}f}"
        for each in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} ({low}-{high})" if 0 < estimate.low < estimate.high else value


def _aligned(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    rows = [header, *body]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
    return "\n".join(map(str.rstrip, lines))
