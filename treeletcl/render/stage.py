"""What a viewer shows: a scene through a camera, with tools and panels. It needs no canvas."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from treeletcl.errors import SceneError, TreeletError
from treeletcl.render.camera import Camera
from treeletcl.render.controls import LEFT, Controls, Event
from treeletcl.render.frame import Frame
from treeletcl.render.pacing import Pacer
from treeletcl.render.renderer import Renderer
from treeletcl.render.section import dragged, section_facing
from treeletcl.render.status import Status
from treeletcl.render.style import SHADINGS, sun_behind
from treeletcl.render.tools import Pointer, Tools
from treeletcl.render.viewpoint import find_view
from treeletcl.scene.traced import Traced


@dataclass(frozen=True)
class Viewport:
    """The canvas's size in `pixels`. `scale` is its pixels for each unit of the events' coordinates."""

    pixels: tuple[int, int]
    scale: float
    has_focus: bool

    @property
    def window(self) -> tuple[int, int]:
        """The size in the events' coordinates."""
        width, height = (max(round(side / self.scale), 1) for side in self.pixels)
        return width, height


class Stage:
    """Passes each event to the camera's controls or to the tools, and draws the result."""

    def __init__(
        self, scene: Traced, size: tuple[int, int], camera: Camera | None, options: Mapping[str, Any]
    ) -> None:
        self.scene, self.renderer = scene, Renderer(scene, size, **{"samples": 16, "legend": True, **options})
        info = scene.info
        extent = max(math.dist(*info.bounds), 8 * info.voxel_size)
        camera = camera or find_view(scene, aspect=size[0] / size[1], where=self.renderer.style.shown, fov=40)
        self.controls = Controls(camera, info.up, (info.voxel_size, 30 * extent))
        if "sun" not in options:
            self.renderer.configure(sun=sun_behind(camera, info.up))
        self.status = Status(self.renderer)
        self.tools = Tools(scene, max(round(extent / info.voxel_size / 100), 0.5), self.status.tell)
        self.frame: Frame | None = None
        self.picture: Image.Image | None = None
        """The last frame, at its own size and without panels."""
        self.is_resting = False
        """Whether the next picture would be the same as the last."""
        self._pacer, self._position = Pacer(), (0.0, 0.0)
        self._drawn: tuple[Camera, object, object] | None = None
        self._drags_section = False

    def state(self) -> object:
        """Return a value that changes whenever a picture goes out of date. It takes no lock."""
        scene = self.scene
        shown = self.controls.camera, self.renderer.style, repr(self.tools.brush), self.status.notice
        return scene.closed, scene.revision, scene.modified, shown

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Show an error in the block as a notice, and keep the viewer running."""
        try:
            yield
        except (TreeletError, OSError, ValueError) as error:
            self.tools.end_stroke()
            self.status.tell(str(error))

    def handle(self, event: Event, viewport: Viewport) -> None:
        """Handle an event of rendercanvas. A click that only gives the canvas the focus doesn't edit."""
        kind, modifiers = event["event_type"], set(event.get("modifiers") or ())
        before = self._position
        if "x" in event:
            self._position = event["x"], event["y"]
        if kind in ("pointer_down", "pointer_up"):
            self._drags_section = kind == "pointer_down" and bool(modifiers & {"Control", "Meta"})
        if self._drags_section and (section := self.renderer.style.section) and kind.startswith("pointer"):
            if kind == "pointer_move":
                where = self.controls.camera, self.scene.info, viewport.window
                self.renderer.configure(section=dragged(section, *where, np.subtract(self._position, before)))
            return
        has_move_tool = self.tools.brush.tool == "move"
        is_plain_press = kind == "pointer_down" and event["button"] == LEFT and not modifiers
        if is_plain_press and not has_move_tool and event.get("has_focus", True):
            self.tools.begin_stroke(self._pointer(viewport))
            return
        self.controls.handle(event, viewport.window)
        if kind == "pointer_up":
            self.tools.end_stroke()
        elif kind == "double_click" and has_move_tool:
            rays = self.controls.camera.rays(viewport.window, self.scene.info.up, self._position)
            if (hits := self.scene.cast(*rays, where=self._pointer(viewport).where)).hit[0]:
                info, on_face = self.scene.info, rays[0][0] + hits.t[0] * rays[1][0]
                in_voxel = info.origin + (hits.voxel[0] + 0.5) * info.voxel_size
                self.controls.focus(in_voxel if hits.instance is None else on_face)
        elif kind == "key_down" and modifiers & {"Control", "Meta"}:
            self.tools.command(event["key"].lower(), "Shift" in modifiers)
        elif kind == "key_down":
            self._key(event["key"].lower(), "Shift" in modifiers, viewport)

    def draw(self, viewport: Viewport) -> Image.Image:
        """Return the next picture. While the view changes it has as many pixels as time allows."""
        if self.scene.closed:
            raise SceneError(f"{self.scene.name} is closed. Open it again, and make a new viewer")
        started, pacer, full = time.perf_counter(), self._pacer, viewport.pixels
        self.controls.advance(pacer.interval(started))
        with self.noting_errors():
            self.tools.continue_stroke(self._pointer(viewport))
        view = self.controls.camera, self.scene.revision, self.renderer.style.section
        has_changed, self._drawn = view != self._drawn, view
        size = pacer.choose_size(full, has_changed, started)
        self.renderer.configure(size)
        self.renderer.magnify(full[1] / size[1])
        self.frame = frame = self.renderer.step(view[0])
        self.picture = Image.fromarray(frame.color)
        image = self.picture.resize(full, Image.Resampling.NEAREST)
        self.is_resting = frame.settled and size == full and not self.controls.is_flying
        self.status.measure(frame, pacer.seconds, self.is_resting)
        self.status.write_over(image, viewport.scale, self.tools.brush, viewport.has_focus)
        if not frame.settled or has_changed:
            pacer.record(size, time.perf_counter() - started)
        return image

    def _pointer(self, viewport: Viewport) -> Pointer:
        return Pointer(self.controls.camera, viewport.window, self._position, self.renderer.style.shown)

    def _key(self, key: str, has_shift: bool, viewport: Viewport) -> None:
        camera, style, (width, height) = self.controls.camera, self.renderer.style, viewport.window
        if key == "f":
            lens: dict[str, Any] = {
                "aspect": width / height,
                "fov": camera.fov,
                "orthographic": camera.orthographic,
            }
            self.controls.camera = find_view(self.scene, where=style.shown, **lens)
        elif key == "o":
            self.controls.camera = replace(camera, orthographic=not camera.orthographic)
        elif key == "l":
            self.renderer.configure(sun=sun_behind(camera, self.scene.info.up))
        elif key == "v":
            self.renderer.configure(shading=SHADINGS[(SHADINGS.index(style.shading) + 1) % len(SHADINGS)])
        elif key == "x" and style.section:
            self.renderer.configure(section=None)
        elif key == "x":
            self.renderer.configure(section=section_facing(camera, self.scene.info, not has_shift))
            self.status.tell("Drag with Ctrl to move the section")
        elif key == "h":
            self.status.toggle(viewport.window)
        else:
            self.tools.key(key, self._pointer(viewport))
