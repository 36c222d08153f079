"""The picture of a stress test."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from treeletcl.errors import TreeletError
from treeletcl.stress.cases import Case, by_workload

try:
    from matplotlib import rc_context, ticker
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ImportError as error:
    raise TreeletError("plots need matplotlib; install it with: pip install 'treeletcl[plot]'") from error

if TYPE_CHECKING:
    from treeletcl.stress.results import StressReport

Styles = dict[str, dict[str, Any]]
_COLORS = ("#d62728", "#8c564b", "#e69f00", "#9467bd", "#009e73", "#56b4e9", "#0050b2", "#e377c2", "#999933")
_BUS: dict[str, Any] = {"color": "#707070", "linestyle": "--", "linewidth": 1}
_TRACE_INCHES, _PANEL_INCHES = 3.6, 2.5
_MOST_POINTS = 200


def draw(report: "StressReport") -> Image.Image:
    """Return two panels for each trace, and for the grid one for each layout (down) and pattern (across)."""
    traces = by_workload(case for case in report.cases if case.pattern == "trace")
    points = [case for case in report.cases if case.pattern != "trace"]
    names = dict.fromkeys(case.strategy for case in report.cases)
    styles: Styles = {
        n: {"color": color, "linewidth": 1.2} for n, color in zip(names, itertools.cycle(_COLORS))
    }
    if "auto" in styles:  # Wide and behind, so that it shows beside the strategy that it chose.
        styles["auto"] |= {"linewidth": 3.5, "alpha": 0.5, "zorder": 1.9}
    heights = [_TRACE_INCHES] * len(traces)
    heights += [0.5 + _PANEL_INCHES * len({case.layout for case in points})] if points else []
    with rc_context({"text.parse_math": False, "axes.grid": True, "grid.color": "#e8e8e8", "font.size": 9}):
        figure = Figure((12, 0.8 + sum(heights)), 110, layout="constrained")
        figure.suptitle(f"Time from the first write until the device has the data: {report.device}")
        parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for part, group in zip(parts, traces, strict=False):
            _trace(part, group, styles)
        if points:
            _grid(parts[-1], points, styles)
        wrong = {case.strategy for case in report.cases if case.wrong_bytes}
        figure.legend(
            [Line2D([], [], **style) for style in [*styles.values(), _BUS]],
            [*(name + " (WRONG BYTES)" * (name in wrong) for name in styles), "bus limit"],
            loc="outside lower center",
            ncols=min(len(styles) + 1, 9),
            frameon=False,
        )
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _trace(part: Any, group: dict[str, Case], styles: Styles) -> None:
    along, spread = part.subplots(1, 2, width_ratios=(2, 1), sharey=True)
    one = next(iter(group.values()))
    step = -(-len(one.upload_seconds) // _MOST_POINTS)
    lines = [(case.upload_seconds, styles[name]) for name, case in group.items()]
    for seconds, style in [*lines, (one.bus_upload_seconds, _BUS)]:
        starts = np.arange(0, len(seconds), step)
        medians = [np.median(part) for part in np.split(np.array(seconds), starts[1:])]
        along.plot(starts + (step - 1) / 2, medians, marker="." if len(seconds) < 40 else "", **style)
        spread.ecdf(seconds, orientation="horizontal", **style)
    for case in group.values():
        if found := [at for at in case.wrong_uploads if at < len(case.upload_seconds)]:
            along.plot(found, np.take(case.upload_seconds, found), "kx", markersize=9, label="wrong bytes")
    if along.get_legend_handles_labels()[0]:
        along.legend(along.get_legend_handles_labels()[0][:1], ["wrong bytes"])
    along.set(
        title=f"Along the trace, {one.layout} a slot",
        xlabel="upload" + f" (medians of {step} at a time)" * (step > 1),
    )
    along.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    spread.set(title="Distribution", xlabel="share of the uploads that take at most so long")
    spread.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    _time_axis(along)


def _grid(part: Any, cases: list[Case], styles: Styles) -> None:
    layouts, patterns = (list(dict.fromkeys(getattr(c, key) for c in cases)) for key in ("layout", "pattern"))
    panels = part.subplots(len(layouts), len(patterns), sharex=True, sharey=True, squeeze=False)
    for panel, (layout, pattern) in zip(panels.flat, itertools.product(layouts, patterns), strict=True):
        for name, style in styles.items():
            line = [c for c in cases if (c.layout, c.pattern, c.strategy) == (layout, pattern, name)]
            counts = [case.dirty_count for case in line]
            panel.plot(counts, [case.median.value for case in line], marker=".", **style)
            if all(case.median.low for case in line):
                ends = [case.median.low for case in line], [case.median.high for case in line]
                panel.fill_between(counts, *ends, color=style["color"], alpha=0.12, linewidth=0)
        panel.plot(counts, [case.bus_seconds for case in line], marker=".", **_BUS)
        panel.set(title=f"{pattern}, {layout}", xscale="log")
        panel.set_xticks(counts, [f"{count:,}" for count in counts])
        panel.set_xticks([], minor=True)
        _time_axis(panel)
    part.supxlabel("dirty slots (medians, with 95% intervals shaded)", fontsize=9)


def _time_axis(panel: Any) -> None:
    panel.set_yscale("log")
    panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
    panel.yaxis.set_major_formatter(ticker.EngFormatter("s"))
    panel.yaxis.set_minor_formatter(ticker.NullFormatter())
