"""The canvas in a notebook: rendercanvas's own, fitted to the page and aware of the keyboard's focus."""

import importlib
import logging
from typing import Any

_backend: Any = importlib.import_module("rendercanvas.anywidget")
importlib.import_module("simplejpeg")  # Without it rendercanvas loads, but can't send a frame.

loop = _backend.loop

# After a canvas closes, the page sends it one more message. Keep Jupyter from logging that as an error.
_model_ids: set[str] = set()
logging.getLogger("Comm").addFilter(lambda record: record.getMessage().rpartition(" ")[2] not in _model_ids)


class RenderCanvas(_backend.RenderCanvas):  # type: ignore[misc]
    """Marks each event with "has_focus", and reports a loss of focus as the pointer's leaving."""

    has_focus = False
    _is_pressed = False

    def __init__(self, *, size: tuple[int, int], **options: Any) -> None:
        super().__init__(size=size, **options)
        self._wanted_size: tuple[int, int] | None = size
        self.set_css_width(f"min({size[0]}px, 100% - 4px)")  # The border takes 4.
        self.on_msg(self._follow_page)
        _model_ids.add(self.model_id)

    def submit_event(self, event: dict[str, Any]) -> None:
        """Queue an event. Note the focus now: a click has brought it by the time it is handled."""
        if event["event_type"] in ("pointer_down", "pointer_up"):
            self._is_pressed = event["event_type"] == "pointer_down"
        super().submit_event(event | {"has_focus": self.has_focus})

    def _follow_page(self, _: object, message: dict[str, Any], buffers: object) -> None:
        kind = message.get("type")
        if kind == "focus_in":
            self.has_focus = True
        elif kind == "focus_out" and not self._is_pressed:  # Each press takes the focus for a moment.
            self.has_focus = False
            self.submit_event({"event_type": "pointer_leave"})
        elif kind == "resize" and self._wanted_size:
            # The first layout tells how wide the page is. The view keeps the shape that it was framed for.
            (width, height), self._wanted_size = self._wanted_size, None
            self.set_css_height(f"{round(height * message['width'] / width)}px")
