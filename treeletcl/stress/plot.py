"""The picture of a stress test: flush time against dirty count, on logarithmic axes."""

import itertools
import math
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont

from treeletcl.sizes import format_size

if TYPE_CHECKING:
    from treeletcl.stress.results import Case, StressReport

# Drawn at twice the final size, which smooths the lines.
_PANEL, _GAP, _LEFT, _TOP = (520, 360), (50, 120), 140, 220
_COLORS = ("#d62728", "#8c564b", "#e69f00", "#9467bd", "#009e73", "#56b4e9", "#0050b2", "#e377c2", "#999933")
_BUS, _INK, _GRID = "#909090", "#202020", "#e4e4e4"
_BUS_LABEL = "bus limit"


def draw(report: "StressReport") -> Image.Image:
    """Return a panel for each slot size (down) and pattern (across), all on the same scales."""
    cases = report.cases
    patterns, sizes = (
        list(dict.fromkeys(getattr(c, key) for c in cases)) for key in ("pattern", "slot_bytes")
    )
    colors = dict(zip(dict.fromkeys(c.strategy for c in cases), itertools.cycle(_COLORS))) | {
        _BUS_LABEL: _BUS
    }
    pitch = _PANEL[0] + _GAP[0], _PANEL[1] + _GAP[1]
    width = max(_LEFT + len(patterns) * pitch[0], _LEFT + 240 * len(colors), 1800)
    image = Image.new("RGB", (width, _TOP + len(sizes) * pitch[1]), "white")
    pen = ImageDraw.Draw(image)
    pen.font = ImageFont.load_default(26)
    title = f"Time from flush until the device has the data: {report.device}"
    pen.text((_LEFT, 30), title, _INK, ImageFont.load_default(34))
    x = float(_LEFT)
    for name, color in colors.items():
        pen.line([x, 120, x + 44, 120], color, 8)
        pen.text((x + 54, 120), name, _INK, anchor="lm")
        x += 94 + pen.textlength(name)
    times = [seconds for case in cases for seconds in (case.flush_seconds, case.bus_seconds)]
    decades = range(math.floor(math.log10(min(times))), math.floor(math.log10(max(times))) + 2)
    counts = min(c.dirty_count for c in cases) / 1.5, max(c.dirty_count for c in cases) * 1.5
    for (row, size), (column, pattern) in itertools.product(enumerate(sizes), enumerate(patterns)):
        corner = _LEFT + column * pitch[0], _TOP + row * pitch[1]
        shown = [case for case in cases if (case.slot_bytes, case.pattern) == (size, pattern)]
        pen.text((corner[0], corner[1] - 12), f"{pattern}, 2 x {format_size(size)} a slot", _INK, anchor="ls")
        _panel(pen, corner, shown, colors, counts, decades)
    return image.reduce(2)


def _panel(
    pen: ImageDraw.ImageDraw,
    corner: tuple[int, int],
    cases: list["Case"],
    colors: dict[str, str],
    counts: tuple[float, float],
    decades: range,
) -> None:
    left, top, right, bottom = *corner, corner[0] + _PANEL[0], corner[1] + _PANEL[1]

    def x_of(count: int) -> float:
        return left + _PANEL[0] * math.log(count / counts[0], counts[1] / counts[0])

    def y_of(seconds: float) -> float:
        return bottom - _PANEL[1] * (math.log10(seconds) - decades[0]) / (len(decades) - 1)

    for decade in decades:
        y = y_of(10.0**decade)
        pen.line([left, y, right, y], _GRID, 2)
        if left == _LEFT:
            unit = min(0, decade // 3)
            label = f"{10 ** (decade - 3 * unit)} {('s', 'ms', 'us', 'ns')[-unit]}"
            pen.text((left - 12, y), label, _INK, anchor="rm")
    for count in {case.dirty_count for case in cases}:
        pen.line([x_of(count), top, x_of(count), bottom], _GRID, 2)
        pen.text((x_of(count), bottom + 10), f"{count:,}", _INK, anchor="mt")
    pen.text(((left + right) / 2, bottom + 40), "dirty slots", _BUS, anchor="mt")
    # Wide lines go first, so that `auto` shows behind the strategy that it chose.
    for name in sorted(colors, key=lambda name: name not in ("auto", _BUS_LABEL)):
        line = {c.dirty_count: c.flush_seconds for c in cases if c.strategy == name}
        line = line or {c.dirty_count: c.bus_seconds for c in cases}
        points = [(x_of(count), y_of(seconds)) for count, seconds in line.items()]
        weight = 9 if name == "auto" else 4
        pen.line(points, colors[name], weight, "curve")
        for x, y in points:
            pen.ellipse([x - weight - 2, y - weight - 2, x + weight + 2, y + weight + 2], colors[name])
    if wrong := dict.fromkeys(case.strategy for case in cases if case.wrong_bytes):
        pen.text((left + 10, top + 10), f"WRONG BYTES: {', '.join(wrong)}", _COLORS[0])
