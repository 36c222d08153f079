"""An interactive view of a scene, in a window or a notebook."""

import ctypes
import importlib
import math
import os
import sys
import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from treeletcl.errors import TreeletError
from treeletcl.render.brush import TOOLS, Brush
from treeletcl.render.camera import Camera
from treeletcl.render.controls import LEFT, Controls, Event
from treeletcl.render.frame import Frame
from treeletcl.render.overlay import panel
from treeletcl.render.pacing import Pacer
from treeletcl.render.renderer import Renderer
from treeletcl.render.style import SHADINGS, sun_behind
from treeletcl.render.viewpoint import find_view
from treeletcl.scene import Scene
from treeletcl.scene.results import Hits
from treeletcl.sizes import format_size

_EVENTS = "pointer_down pointer_up pointer_move pointer_leave double_click wheel key_down key_up resize"
_STATUS_SECONDS, _NOTICE_SECONDS = 0.25, 4
_QT_PACKAGES = (
    "libdbus-1-3 libegl1 libfontconfig1 libgl1 libglib2.0-0 libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 "
    "libxcb-shape0 libxkbcommon-x11-0"
)
_HELP = (
    ("drag", "orbit; right: look; middle or Shift: pan"),
    ("wheel", "zoom; double click: orbit that point"),
    ("W A S D Q E", "fly; Shift: faster"),
    ("F  O  L", "frame all, orthographic, light from here"),
    ("V  H", "next shading, this help"),
)
_EDIT_HELP = (
    ("1 2 3 4", ", ".join(TOOLS)),
    ("[ ]  C  I", "brush size, next colour, pick it up"),
    ("Ctrl Z Y S", "undo, redo, save"),
)


class Viewer:
    """Shows a scene, and edits it if it is writable. `run` opens it on the desktop; a notebook displays it.

    `canvas` is one of rendercanvas, by default a new one of `size`. The other options are those of `Style`.
    """

    def __init__(
        self,
        scene: Scene,
        size: tuple[int, int] = (1280, 720),
        *,
        camera: Camera | None = None,
        canvas: Any = None,
        **options: Any,
    ) -> None:
        self.scene, self.renderer = scene, Renderer(scene, size, **{"samples": 16} | options)
        self._loop = None
        if canvas is None:
            backend = canvas_backend()
            canvas = backend.RenderCanvas(
                size=size, title=scene.path.name, max_fps=120, present_method="bitmap"
            )
            self._loop = backend.loop
        self.canvas, self._context = canvas, canvas.get_bitmap_context()
        info = scene.info
        extent = max(math.dist(*info.bounds), 8 * info.voxel_size)
        camera = camera or find_view(scene, aspect=size[0] / size[1], fov=40)
        self.controls = Controls(camera, info.up, (info.voxel_size, 30 * extent))
        self.brush = Brush(max(round(extent / info.voxel_size / 100), 0.5))
        if "color" in info.attributes:
            self.brush.next_color()
        if "sun" not in options:
            self.renderer.configure(sun=sun_behind(camera, info.up))
        self.frame: Frame | None = None
        """The last that was shown."""
        self.error: Exception | None = None
        """What closed the viewer, if anything failed."""
        self._pacer, self._has_edited = Pacer(), False
        self._drawn: tuple[Camera, int] | None = None
        self._pointer, self._is_brushing, self._dab_pixels = (0.0, 0.0), False, 0.0
        self._brushed_at: tuple[float, float] | None = None
        self._status: tuple[tuple[str, str], ...] = ()
        self._status_at, self._uploaded = time.perf_counter(), 0
        self._notice, self._notice_until, self._shows_help = "", 0.0, True
        canvas.add_event_handler(self.handle, *_EVENTS.split())
        canvas.add_event_handler(self._closed, "close")
        canvas.request_draw(self._draw)

    def run(self) -> None:
        """Keep the window open until it is closed."""
        if self._loop is None:
            raise ValueError("this viewer was given a canvas; run that canvas's own loop")
        try:
            self._loop.run()
        finally:
            self._save()
        if self.error:
            raise self.error

    def close(self) -> None:
        """Save the scene if it was edited here, and close the view. If saving fails, the view stays open."""
        self._save()
        self.canvas.close()

    def handle(self, event: Event) -> None:
        """Follow an event of rendercanvas."""
        kind, modifiers = event["event_type"], set(event.get("modifiers") or ())
        is_command = bool(modifiers & {"Control", "Meta"})
        if "x" in event:
            self._pointer = event["x"], event["y"]
        try:
            if kind == "key_down":
                (self._command if is_command else self._key)(event["key"].lower())
            if (
                kind == "pointer_down"
                and event["button"] == LEFT
                and self.brush.tool != "move"
                and not modifiers
            ):
                self._is_brushing, self._brushed_at = True, None
                self._brush()
            elif kind == "double_click" and self.brush.tool == "move":
                if (hits := self._pick()).hit[0]:
                    info = self.scene.info
                    self.controls.focus(info.origin + (hits.voxel[0] + 0.5) * info.voxel_size)
            elif not (is_command and kind == "key_down"):
                self._is_brushing &= kind != "pointer_up"
                self.controls.handle(event, self._window())
        except (TreeletError, OSError) as error:
            self._tell(str(error))
        if kind != "pointer_move" or event.get("buttons"):
            self.canvas.request_draw()

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.canvas._repr_mimebundle_(**options)

    def _key(self, key: str) -> None:
        camera, style, (width, height) = self.controls.camera, self.renderer.style, self._window()
        if key == "f":
            lens = {"aspect": width / height, "fov": camera.fov, "orthographic": camera.orthographic}
            self.controls.camera = find_view(self.scene, **lens)
        elif key == "o":
            self.controls.camera = replace(camera, orthographic=not camera.orthographic)
        elif key == "l":
            self.renderer.configure(sun=sun_behind(camera, self.scene.info.up))
        elif key == "v":
            self.renderer.configure(shading=SHADINGS[(SHADINGS.index(style.shading) + 1) % len(SHADINGS)])
        elif key == "h":
            self._shows_help = not self._shows_help
        elif key == "escape":
            self.close()
        elif key in ("1", "2", "3", "4"):
            if key != "1" and not self.scene.writable:
                self._tell("The scene is read-only; open it with --edit, or writable=True")
            else:
                self.brush.tool = TOOLS[int(key) - 1]
        elif key in ("[", "]"):
            self.brush.resize(2 ** (0.5 if key == "]" else -0.5))
        elif key == "c" and "color" in self.scene.info.attributes:
            self.brush.next_color()
        elif key == "i" and (hits := self._pick()).hit[0]:
            self.brush.pick(hits)

    def _command(self, key: str) -> None:
        # With Control down, Qt gives the letter's control character.
        key = chr(ord(key) + 96) if len(key) == 1 and key < " " else key
        if key == "s":
            self.scene.save()
            self._tell(f"Saved {self.scene.path.name}")
        elif key in ("z", "y"):
            if (self.scene.undo if key == "z" else self.scene.redo)():
                self._has_edited = True
            else:
                self._tell(f"Nothing to {'undo' if key == 'z' else 'redo'}")

    def _window(self) -> tuple[int, int]:
        width, height = self.canvas.get_logical_size()
        return max(round(width), 1), max(round(height), 1)

    def _pick(self) -> Hits:
        return self.scene.cast(*self.controls.camera.rays(self._window(), self.scene.info.up, self._pointer))

    def _brush(self) -> None:
        """Dab at the pointer, unless this stroke's last dab was there: that would drill, or tower."""
        if self._brushed_at and math.dist(self._brushed_at, self._pointer) < self._dab_pixels:
            return
        if (hits := self._pick()).hit[0]:
            camera, self._brushed_at = self.controls.camera, self._pointer
            pixel = camera.pixel_size(self._window()) * (1 if camera.orthographic else max(hits.t[0], 1e-30))
            self._dab_pixels = max(0.8 * self.brush.radius * self.scene.info.voxel_size / pixel, 2)
            if self.brush.tool == "paint" and not self.brush.attributes:
                self._tell("There is no colour to paint with; I picks up a voxel's attributes")
            self._has_edited = True
            self.brush.apply(self.scene, hits)

    def _save(self) -> None:
        if self._has_edited and not self.scene.closed and self.scene.modified:
            self.scene.save()

    def _closed(self, _: Event) -> None:
        """The canvas has closed, perhaps by its window's button or a signal. It would only log an error."""
        try:
            self._save()
        except TreeletError as error:
            self.error = error
            warnings.warn(str(error), stacklevel=1)

    def _tell(self, notice: str) -> None:
        self._notice, self._notice_until = notice, time.perf_counter() + _NOTICE_SECONDS

    def _draw(self) -> None:
        try:
            self._show()
        except Exception as error:  # The canvas would log it, and try again for ever.
            self.error = error
            self.canvas.close()
            if not isinstance(error, TreeletError):
                raise

    def _show(self) -> None:
        started, pacer = time.perf_counter(), self._pacer
        self.controls.advance(pacer.interval(started))
        if self._is_brushing:
            self._brush()
        state, full = (self.controls.camera, self.scene.revision), self.canvas.get_physical_size()
        has_changed = state != self._drawn
        size = pacer.choose_size(full, has_changed, started)
        self.renderer.configure(size)
        self._drawn = state
        self.frame = frame = self.renderer.step(self.controls.camera)
        image = Image.fromarray(frame.color)
        image = image.copy() if size == full else image.resize(full, Image.Resampling.NEAREST)
        is_resting = frame.settled and size == full and not self.controls.is_flying
        self._write_over(image, frame, is_resting)
        self._context.set_bitmap(np.asarray(image))
        if not frame.settled or has_changed:
            pacer.record(size, time.perf_counter() - started)
        if not is_resting or self._notice:
            self.canvas.request_draw()

    def _write_over(self, image: Image.Image, frame: Frame, is_resting: bool) -> None:
        now, scale = time.perf_counter(), self.canvas.get_pixel_ratio()
        if is_resting or not self._status or now - self._status_at > _STATUS_SECONDS:
            self._status = self._measure(frame, now, is_resting)
        if now > self._notice_until:
            self._notice = ""
        rows, brush = self._status, self.brush
        if self._notice:
            rows += (("note", self._notice),)
        if self.scene.writable:
            unsaved = ", unsaved" if self.scene.modified else ""
            rows += (("tool", f"{brush.tool}, radius {brush.radius:.3g}{unsaved}"),)
        margin = round(8 * scale)
        swatch = brush.attributes.get("color") if brush.tool in ("build", "paint") else None
        image.alpha_composite(panel(rows, scale, swatch), (margin, margin))
        if self._shows_help:
            keys = panel(_HELP + (_EDIT_HELP if self.scene.writable else ()), scale)
            image.alpha_composite(keys, (margin, max(image.height - keys.height - margin, 0)))

    def _measure(self, frame: Frame, now: float, is_resting: bool) -> tuple[tuple[str, str], ...]:
        stats, style = self.scene.stats, self.renderer.style
        rate = 0 if is_resting else (stats.bytes_uploaded - self._uploaded) / (now - self._status_at)
        self._status_at, self._uploaded = now, stats.bytes_uploaded
        coarser = f", {frame.coarseness:.1f} times coarser to fit" if frame.coarseness > 1 else ""
        return (
            ("frame", f"{self._pacer.seconds * 1000:.0f} ms at {frame.size[0]} x {frame.size[1]}"),
            ("picture", f"{style.shading}, sample {frame.samples} of {style.samples}{coarser}"),
            ("pool", f"{stats.resident_count / stats.slot_count:.0%} of {format_size(stats.device_bytes)}"),
            ("uploads", f"{format_size(round(rate))}/s, {format_size(stats.bytes_uploaded)} in all"),
        )


def canvas_backend() -> Any:
    """Return the module of rendercanvas for a notebook or for the desktop, or say what is missing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    is_chosen = hasattr(shell, "kernel") or "marimo" in sys.modules or os.environ.get("RENDERCANVAS_BACKEND")
    displays = "DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"
    if not is_chosen and sys.platform == "linux" and not any(map(os.environ.get, displays)):
        raise TreeletError("There is no display for a window; `treeletcl render` needs none")
    try:
        if is_chosen:
            return importlib.import_module("rendercanvas.auto")
        if sys.platform == "linux" and not (
            os.environ.get("WAYLAND_DISPLAY") or "QT_QPA_PLATFORM" in os.environ
        ):
            # Qt aborts the process where its X11 plug-in lacks a library, and blames another.
            qt = importlib.import_module("PySide6.QtCore").QLibraryInfo
            ctypes.CDLL(f"{qt.path(qt.LibraryPath.PluginsPath)}/platforms/libqxcb.so")
        # Left to itself, rendercanvas prefers glfw, which needs a graphics driver.
        return importlib.import_module("rendercanvas.pyside6")
    except ModuleNotFoundError as error:
        raise TreeletError(f"The viewer needs: pip install 'treeletcl[view]' ({error})") from error
    except (ImportError, OSError) as error:
        raise TreeletError(
            f"The viewer can't load ({error}). On Debian: apt install {_QT_PACKAGES}"
        ) from error
