"""What a stress test found."""

import json
import math
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, BinaryIO

from treeletcl.files.writing import Kind, StrPath, atomic_write
from treeletcl.render.image_files import PICTURE, image_format, write_image
from treeletcl.stress import tables
from treeletcl.stress.allocators import AllocatorResult
from treeletcl.stress.cases import Case, Soak, by_workload
from treeletcl.stress.estimates import Estimate
from treeletcl.stress.policies import PolicyResult
from treeletcl.stress.verdicts import Comparison, Recommendation, changes, recommend


def _is_report(file: BinaryIO) -> bool:
    try:
        return {"device", "cases", "soaks"} <= set(json.load(file))
    except (ValueError, TypeError):
        return False


REPORT = Kind("an earlier stress report", _is_report)


@dataclass(frozen=True)
class StressReport:
    """The `cases` of `run_stress` or the `soaks` of `run_soak`, and any comparisons made beside them."""

    device: str
    cases: tuple[Case, ...] = ()
    soaks: tuple[Soak, ...] = ()
    changes: tuple[Comparison, ...] = ()
    policies: tuple[PolicyResult, ...] = ()
    allocators: tuple[AllocatorResult, ...] = ()

    @property
    def wrong_bytes(self) -> int:
        return sum(case.wrong_bytes for case in self.cases) + sum(soak.wrong_bytes for soak in self.soaks)

    @property
    def passed(self) -> bool:
        """Whether every byte was right, and no strategy is slower than in the baseline."""
        return not self.wrong_bytes and not any(change.is_slower for change in self.changes)

    @property
    def recommendation(self) -> Recommendation:
        return recommend(self.cases)

    def against(self, baseline: "StressReport | StrPath") -> "StressReport":
        """Return this report with its `changes` since an earlier one, or that one's JSON file."""
        before = baseline.cases if isinstance(baseline, StressReport) else load_cases(baseline)
        return replace(self, changes=changes(self.cases, before))

    def table(self) -> str:
        """Return the results as text."""
        return "\n\n".join(tables.paragraphs(self))

    def as_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so the end of an unbounded interval is None."""
        found = asdict(self, dict_factory=_finite)
        verdict = asdict(self.recommendation, dict_factory=_finite)
        return {**found, "recommendation": verdict, "wrong_bytes": self.wrong_bytes, "passed": self.passed}

    def save_json(self, path: StrPath) -> None:
        with atomic_write(path, REPORT) as file:
            file.write(json.dumps(self.as_dict(), indent=1).encode() + b"\n")

    def save_plot(self, path: StrPath) -> None:
        """Draw a trace's times and their distribution, and the grid's times. This needs matplotlib."""
        from treeletcl.stress.plot import draw

        if not self.cases:
            raise ValueError("this report has no timings to plot")
        with atomic_write(path, PICTURE) as file:
            write_image(draw(self), file, image_format(path))


def load_cases(path: StrPath) -> tuple[Case, ...]:
    """Read the timings of a report that `save_json` wrote."""
    try:
        cases = tuple(map(_case, json.loads(Path(path).read_bytes())["cases"]))
        if by_workload(cases):  # Grouping also raises for a workload's fields of the wrong type.
            return cases
        raise ValueError("it has no timings")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is no baseline: {cause}; make one with this version's `treeletcl stress -o FILE`"
        ) from error


def _case(saved: dict[str, Any]) -> Case:
    values = {field.name: saved[field.name] for field in fields(Case)}
    for name in ("total", "median", "p99", "worst", "over_bus", "kernel_slowdown"):
        if name == "kernel_slowdown" and values[name] is None:
            continue
        values[name] = each = Estimate(
            values[name]["value"], values[name]["low"], values[name]["high"] or math.inf
        )
        if not (0 <= each.low <= each.value <= each.high and 0 < each.value < math.inf):
            raise ValueError(f"a {name} is {each}")
    return Case(**values)


def _finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: None if value == math.inf else value for name, value in items}
