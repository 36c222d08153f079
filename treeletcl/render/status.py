"""The viewer's panels: figures, keys and notices."""

import time

from PIL import Image

from treeletcl.display.sizes import format_size
from treeletcl.render.brush import TOOLS, BrushSettings
from treeletcl.render.frame import Frame
from treeletcl.render.overlay import Rows, panel, paragraph
from treeletcl.render.renderer import Renderer

_FIGURES_SECONDS, _NOTICE_SECONDS = 0.25, 4
_LARGE_WINDOW_AREA = 900_000
"""From this area on, the figures and the keys cover about a tenth of a window, and show by default."""
_HELP = (
    ("drag", "orbit; right: look; middle or Shift: pan"),
    ("wheel", "zoom; double click: orbit that point"),
    ("W A S D Q E", "fly; Shift: faster"),
    ("F  O  L", "frame all, orthographic, light from here"),
    ("X", "section; Ctrl and drag: move it"),
    ("V  H", "next shading, these panels"),
)
_EDIT_HELP = (
    ("1 2 3 4", ", ".join(TOOLS)),
    ("[ ]  C  I", "brush size, next colour, pick it up"),
    ("Ctrl Z Y S", "undo, redo, save"),
)


class Status:
    """Draws panels over the pictures: all of them in a large window or on request, and otherwise one line."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._scene = renderer, renderer.scene
        self._wants_all: bool | None = None
        self._notice = "", 0.0
        self._figures: Rows = ()
        self._measured_at, self._uploaded = time.perf_counter(), 0

    @property
    def notice(self) -> str:
        """What `tell` was last given, for a few seconds."""
        text, until = self._notice
        return text if time.perf_counter() < until else ""

    def tell(self, notice: str) -> None:
        """Show a notice."""
        self._notice = notice, time.perf_counter() + _NOTICE_SECONDS

    def toggle(self, window: tuple[int, int]) -> None:
        """Switch between the full panels and one line."""
        self._wants_all = not self._shows_all(window[0] * window[1])

    def measure(self, frame: Frame, seconds: float, is_resting: bool) -> None:
        """Update the figures, at most every _FIGURES_SECONDS so that they can be read."""
        now = time.perf_counter()
        if self._figures and not is_resting and now - self._measured_at < _FIGURES_SECONDS:
            return
        stats, style = self._scene.stats, self._renderer.style
        rate = 0 if is_resting else (stats.bytes_uploaded - self._uploaded) / (now - self._measured_at)
        self._measured_at, self._uploaded = now, stats.bytes_uploaded
        coarser = f", {frame.coarseness:.1f} times coarser to fit" if frame.coarseness > 1 else ""
        self._figures = (
            ("frame", f"{seconds * 1000:.0f} ms at {frame.size[0]} x {frame.size[1]}"),
            ("picture", f"{style.shading}, sample {frame.samples} of {style.samples}{coarser}"),
            ("pool", f"{stats.resident_count / stats.slot_count:.0%} of {format_size(stats.device_bytes)}"),
            ("uploads", f"{format_size(round(rate))}/s, {format_size(stats.bytes_uploaded)} in all"),
        )

    def write_over(self, image: Image.Image, scale: float, brush: BrushSettings, has_focus: bool) -> None:
        """Put the panels on a picture that has `scale` pixels for each of its window's."""
        scene, margin = self._scene, round(8 * scale)
        tool = brush.tool if brush.tool == "move" else f"{brush.tool}, radius {brush.radius:.3g}"
        tool = tool + ", unsaved" * scene.modified if scene.writable else ""
        swatch = brush.attributes.get("color") if brush.tool in ("build", "paint") else None
        if self._shows_all(image.width * image.height / scale**2):
            rows = self._figures + ((("tool", tool),) if tool else ())
            listed = _HELP + (_EDIT_HELP if scene.writable else ())
            room = image.height - 3 * margin
            scale *= min(max(room / (panel(rows, scale).height + panel(listed, scale).height), 0.6), 1)
            keys = panel(listed, scale)
            image.alpha_composite(keys, (margin, max(image.height - keys.height - margin, 0)))
        else:
            rows = (("H: help" if has_focus else "Click to use keys", tool),)
        top = panel(rows, scale, swatch)
        image.alpha_composite(top, (margin, margin))
        if self._renderer.style.legend and (legend := self._renderer.legend):
            legend.draw_on(image, scale)
        if notice := self.notice:
            below = margin, top.height + 2 * margin
            image.alpha_composite(paragraph(notice, scale, image.width - 2 * margin), below)

    def _shows_all(self, area: float) -> bool:
        return area >= _LARGE_WINDOW_AREA if self._wants_all is None else self._wants_all
