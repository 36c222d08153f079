"""A camera that follows the mouse and the keys. It takes events as dictionaries, and needs no window."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from treeletcl.arrays.types import Float64s
from treeletcl.render.camera import Camera, compass

Event = Mapping[str, Any]
LEFT, RIGHT, MIDDLE = 1, 2, 3

_DEGREES_A_PIXEL = 0.3
_WHEEL_A_HALVING = 480
_SHIFT_SPEEDUP = 4
# Right, up and forward.
_MOTIONS = {"d": (1, 0, 0), "a": (-1, 0, 0), "e": (0, 1, 0), "q": (0, -1, 0), "w": (0, 0, 1), "s": (0, 0, -1)}
_SHORTCUT_KEYS = {"Control", "Alt", "Meta"}
_ARROWS = {"arrowright": "d", "arrowleft": "a", "arrowup": "w", "arrowdown": "s"}


class Controls:
    """Orbits, pans, zooms and flies `camera`. Speeds scale with the target's distance, kept in `reach`."""

    def __init__(self, camera: Camera, up: str, reach: tuple[float, float]) -> None:
        self.camera, self._up, self._reach = camera, up, reach
        self._held: set[str] = set()
        self._dragged: tuple[int, float, float] | None = None

    @property
    def camera(self) -> Camera:
        """The current camera, to read or to set."""
        return self._camera

    @camera.setter
    def camera(self, camera: Camera) -> None:
        if not isinstance(camera, Camera):
            raise TypeError(f"camera must be a Camera, not {type(camera).__name__}")
        self._camera = camera

    @property
    def is_flying(self) -> bool:
        """Whether a key that moves the camera is down."""
        return not self._held.isdisjoint(_MOTIONS)

    def handle(self, event: Event, size: tuple[int, int]) -> None:
        """Follow an event of rendercanvas, in a window of `size`."""
        kind = event["event_type"]
        if kind in ("key_down", "key_up") and _SHORTCUT_KEYS & {event["key"], *event.get("modifiers", ())}:
            self._held.clear()  # With these down, a key's release may be lost or come as another character.
        elif kind in ("key_down", "key_up"):
            key = _ARROWS.get(event["key"].lower(), event["key"].lower())
            (self._held.add if kind == "key_down" else self._held.discard)(key)
        elif kind == "pointer_down":
            self._dragged = event["button"], event["x"], event["y"]
        elif kind == "pointer_up":
            self._dragged = None
        elif kind == "pointer_leave":
            self._held.clear()  # Their release may go to another window.
        elif kind == "wheel":
            self._zoom(2 ** min(max(event["dy"] / _WHEEL_A_HALVING, -2), 2))
        elif kind == "pointer_move" and self._dragged:
            button, x, y = self._dragged
            self._dragged = button, event["x"], event["y"]
            if "Shift" in event.get("modifiers", ()) and button == LEFT:
                button = MIDDLE
            self._drag(button, event["x"] - x, event["y"] - y, size)

    def advance(self, seconds: float) -> None:
        """Fly for some time, as the keys that are down say."""
        if self.is_flying:
            right, _, forward = self.camera.axes(self._up)
            motion = np.sum([_MOTIONS[key] for key in self._held & _MOTIONS.keys()], axis=0)
            speed = self.camera.distance / 3 * (_SHIFT_SPEEDUP if "shift" in self._held else 1)
            self._shift(motion @ np.array([right, compass(self._up)[2], forward]) * speed * seconds)

    def focus(self, point: Float64s) -> None:
        """Turn to a point, and orbit it from now on."""
        if math.dist(point, self.camera.eye) >= self._reach[0]:
            self.camera = replace(self.camera, target=point)

    def _drag(self, button: int, x: float, y: float, size: tuple[int, int]) -> None:
        camera = self.camera
        if not (x or y):
            return
        if button == MIDDLE:
            pixel = camera.pixel_size(size) * (1 if camera.orthographic else camera.distance)
            self._shift(np.array([-x, -y]) @ camera.axes(self._up)[:2] * pixel)
        elif button == LEFT:
            self.camera = camera.orbit(-x * _DEGREES_A_PIXEL, y * _DEGREES_A_PIXEL, self._up)
        else:
            degrees = 2 * camera.fov / min(size)
            self.camera = camera.orbit(-x * degrees, y * degrees, self._up)
            self.camera = replace(camera, target=camera.eye + self.camera.target - self.camera.eye)

    def _shift(self, offset: Float64s) -> None:
        self.camera = replace(self.camera, eye=self.camera.eye + offset, target=self.camera.target + offset)

    def _zoom(self, factor: float) -> None:
        camera = self.camera
        distance = min(max(camera.distance * factor, self._reach[0]), self._reach[1])
        self.camera = replace(camera, eye=camera.target - camera.axes(self._up)[2] * distance)
