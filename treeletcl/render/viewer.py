"""An interactive view of a scene, in a window or a notebook: its canvas, and opening and closing it."""

import gc
import importlib
import threading
import time
import warnings
import weakref
from typing import Any

import numpy as np

from treeletcl.display.notebook import current_run
from treeletcl.errors import SceneError, TreeletError
from treeletcl.render.brush import BrushSettings
from treeletcl.render.camera import Camera
from treeletcl.render.canvases import default_size, new_canvas, uses_widget
from treeletcl.render.controls import Controls, Event
from treeletcl.render.frame import Frame
from treeletcl.render.overlay import message_over
from treeletcl.render.renderer import Renderer
from treeletcl.render.stage import Stage, Viewport
from treeletcl.scene.traced import Traced

_EVENTS = "pointer_down pointer_up pointer_move pointer_leave double_click wheel key_down key_up resize"
_WATCH_SECONDS = 0.05
_REPLACED = "This viewer was replaced when its cell ran again"

_in_cells: "weakref.WeakSet[Viewer]" = weakref.WeakSet()
"""The viewers in a notebook that still hold a scene."""


class Viewer:
    """Shows a world, or a scene to edit if writable. `run` opens it on the desktop; a notebook displays it.

    It follows changes that are made from anywhere else, to its camera, its style or its scene. `canvas` is
    one of rendercanvas, by default a new one of `size`. The other options are those of `Style`.
    """

    def __init__(
        self,
        scene: Traced,
        size: tuple[int, int] | None = None,
        *,
        camera: Camera | None = None,
        canvas: Any = None,
        **options: Any,
    ) -> None:
        self._is_widget = canvas is None and uses_widget()
        self._made_in = current_run() if self._is_widget else None
        self._is_shown_elsewhere = False
        self._replace_earlier_viewers()
        size = default_size(self._is_widget) if size is None else size
        self._stage: Stage | None = Stage(scene, size, camera, options)
        self._loop: Any
        self.canvas, self._loop = new_canvas(size, scene.name) if canvas is None else (canvas, None)
        self._context = self.canvas.get_bitmap_context()
        self.error: Exception | None = None
        """The error that stopped the last frame from being drawn, if any."""
        self._lock = threading.RLock()  # A kernel may deliver events on one thread while a cell has another.
        self._shown: object = None
        self._is_running = False
        self.canvas.add_event_handler(self.handle, *_EVENTS.split())
        self.canvas.add_event_handler(self._closed, "close")
        self.canvas.request_draw(self._draw)
        if self._made_in:
            _in_cells.add(self)
        threading.Thread(target=_watch, args=[weakref.ref(self)], name="treeletcl-view", daemon=True).start()

    @property
    def scene(self) -> Traced:
        """The scene or the world that is shown."""
        return self._live_stage().scene

    @property
    def renderer(self) -> Renderer:
        """The renderer. The viewer sets its size."""
        return self._live_stage().renderer

    @property
    def controls(self) -> Controls:
        """The camera's controls. Read or set `controls.camera`."""
        return self._live_stage().controls

    @property
    def brush(self) -> BrushSettings:
        """The tool of the left button."""
        return self._live_stage().tools.brush

    @property
    def frame(self) -> Frame | None:
        """The last frame that was shown."""
        return self._live_stage().frame

    def run(self) -> None:
        """Keep the window open until it is closed, or drawing fails. In a notebook, display the view."""
        if self._loop is None:
            raise ValueError("this viewer was given a canvas; run that canvas's own loop")
        if self._is_widget:
            importlib.import_module("IPython.display").display(self)
            return
        self._is_running = True
        try:
            self._loop.run()
        finally:
            self._is_running = False
            self._save()
        if self.error:
            raise self.error

    def close(self) -> None:
        """Save the scene if it was edited here, and close the view. If saving fails, the view stays open."""
        with self._lock:
            self._save()
            self.canvas.close()

    def handle(self, event: Event) -> None:
        """Handle an event of rendercanvas."""
        kind = event["event_type"]
        with self._lock:
            if stage := self._stage:
                with stage.noting_errors():
                    # In a notebook people press Escape to leave a cell, and don't mean to lose its output.
                    if kind == "key_down" and event["key"] == "Escape":
                        (self._save if self._is_widget else self.close)()
                    else:
                        stage.handle(event, self._viewport())
        if kind != "pointer_move" or event.get("buttons"):
            self.canvas.request_draw()

    def _repr_mimebundle_(self, **options: Any) -> Any:
        self._is_shown_elsewhere |= current_run() != self._made_in
        return self.canvas._repr_mimebundle_(**options)

    def _live_stage(self) -> Stage:
        if stage := self._stage:
            return stage
        raise SceneError(_REPLACED)

    def _viewport(self) -> Viewport:
        canvas = self.canvas
        has_focus = canvas.has_focus if self._is_widget else True
        return Viewport(canvas.get_physical_size(), canvas.get_pixel_ratio(), has_focus)

    def _state(self) -> object:
        """Return a value that changes whenever the picture goes out of date. Any thread may call this."""
        stage = self._stage
        return stage and (stage.state(), self._is_widget and self.canvas.has_focus)

    def _draw(self) -> None:
        with self._lock:
            self._shown, viewport, stage = self._state(), self._viewport(), self._stage
            try:
                image = self._live_stage().draw(viewport)
            except Exception as error:  # The canvas would only log it. The next input or change tries again.
                self.error = error
                if self._is_running:
                    self.canvas.close()
                    return
                cause = str(error) if isinstance(error, TreeletError) else f"{type(error).__name__}: {error}"
                image = message_over(stage.picture if stage else None, cause, viewport.pixels, viewport.scale)
            else:
                self.error = None
                if stage and not stage.is_resting:
                    self.canvas.request_draw()
            self._context.set_bitmap(np.asarray(image))

    def _save(self) -> None:
        if self._stage:
            self._stage.tools.save_own_edits()

    def _closed(self, _: Event) -> None:
        """Save when the canvas closes by any means. It would only log a failure, so warn of that."""
        try:
            self._save()
        except TreeletError as error:
            self.error = error
            warnings.warn(str(error), stacklevel=1)

    def _replace_earlier_viewers(self) -> None:
        """Make the viewers from this cell's earlier runs release their scenes, and so their device memory.

        A notebook keeps every widget, and every cell's result, for as long as its kernel lives.
        """
        run = self._made_in
        earlier = [each for each in _in_cells if run and each._made_in and run.repeats(each._made_in)]
        for viewer in earlier:
            with viewer._lock:
                try:
                    viewer._save()
                except TreeletError as error:
                    warnings.warn(f"An earlier viewer stays open: {error}", stacklevel=3)
                    continue
                _in_cells.discard(viewer)
                viewer._stage = viewer.error = None
                if not viewer._is_shown_elsewhere:
                    viewer.canvas.close()
        if earlier:
            gc.collect()


def _watch(reference: "weakref.ref[Viewer]") -> None:
    """Request a frame whenever the one shown is out of date. That only sets a flag, so any thread may."""
    while (viewer := reference()) and not viewer.canvas.get_closed():
        state = viewer._state()
        if state != viewer._shown:
            viewer.canvas.request_draw()
        if state is None:
            return
        del viewer, state
        time.sleep(_WATCH_SECONDS)
