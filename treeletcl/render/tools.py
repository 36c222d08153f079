"""Editing in a viewer: strokes of the brush, and the keys that choose it, undo and save."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from treeletcl.data.filters import Filter
from treeletcl.render.brush import TOOLS, BrushSettings
from treeletcl.render.camera import Camera
from treeletcl.scene import Scene
from treeletcl.scene.results import Hits
from treeletcl.scene.traced import Traced


@dataclass(frozen=True)
class Pointer:
    """A position in a window that looks through a camera, at the voxels that a filter keeps."""

    camera: Camera
    window: tuple[int, int]
    position: tuple[float, float]
    where: Filter | None = None

    def pick(self, scene: Traced) -> Hits:
        """Cast the one ray through the position."""
        return scene.cast(*self.camera.rays(self.window, scene.info.up, self.position), where=self.where)


class Tools:
    """Edits a scene with a brush of `radius` voxels. `tell` shows a notice. A world can't be edited."""

    def __init__(self, scene: Traced, radius: float, tell: Callable[[str], None]) -> None:
        self.brush, self._scene, self._tell = BrushSettings(radius), scene, tell
        if "color" in scene.info.attributes:
            self.brush.next_color()
        self._has_edited = False
        self._stroke: object = None
        """A token for the stroke in progress. Its dabs pass it to `batch`, and so share one step to undo."""
        self._dabbed_at: tuple[float, float] | None = None
        self._dab_pixels = 0.0

    def begin_stroke(self, pointer: Pointer) -> None:
        """Handle a press of the button."""
        self._stroke, self._dabbed_at = object(), None
        self.continue_stroke(pointer)

    def continue_stroke(self, pointer: Pointer) -> None:
        """Apply the brush once, unless the last dab was near: a still pointer would dig without end."""
        is_near = self._dabbed_at and math.dist(self._dabbed_at, pointer.position) < self._dab_pixels
        if not self._stroke or is_near or not isinstance(self._scene, Scene):
            return
        if not (hits := pointer.pick(self._scene)).hit[0]:
            return
        camera, self._dabbed_at = pointer.camera, pointer.position
        pixel = camera.pixel_size(pointer.window) * (1 if camera.orthographic else max(hits.t[0], 1e-30))
        self._dab_pixels = max(0.8 * self.brush.radius * self._scene.info.voxel_size / pixel, 2)
        if self.brush.tool == "paint" and not self.brush.attributes:
            self._tell("There is no colour to paint with; I picks up a voxel's attributes")
        self._has_edited = True
        with self._scene.batch(self._stroke):
            self.brush.apply(self._scene, hits)

    def end_stroke(self) -> None:
        """Handle a release of the button."""
        self._stroke = None

    def key(self, key: str, pointer: Pointer) -> None:
        """Handle a plain key, given in lower case."""
        if key in ("1", "2", "3", "4"):
            if key != "1" and not isinstance(self._scene, Scene):
                self._tell("Brushes edit a single scene, and this is a world")
            elif key != "1" and not self._scene.writable:
                self._tell("The scene is read-only; open it with --edit, or writable=True")
            else:
                self.brush.tool = TOOLS[int(key) - 1]
        elif key in ("[", "]"):
            self.brush.resize(2 ** (0.5 if key == "]" else -0.5))
        elif key == "c" and "color" in self._scene.info.attributes:
            self.brush.next_color()
        elif key == "i" and (hits := pointer.pick(self._scene)).hit[0]:
            self.brush.pick(hits)

    def command(self, key: str, has_shift: bool) -> None:
        """Handle a key that was pressed with Control or Command."""
        # With Control down, Qt gives the letter's control character.
        key = chr(ord(key) + 96) if len(key) == 1 and key < " " else key
        if not isinstance(self._scene, Scene):
            return
        if key == "s":
            self._scene.save()
            self._tell(f"Saved {self._scene.path.name}")
        elif key in ("z", "y"):
            is_undo = key == "z" and not has_shift
            if (self._scene.undo if is_undo else self._scene.redo)():
                self._has_edited = True
            else:
                self._tell(f"Nothing to {'undo' if is_undo else 'redo'}")

    def save_own_edits(self) -> None:
        """Save the scene if these tools have edited it."""
        scene = self._scene
        if self._has_edited and isinstance(scene, Scene) and not scene.closed and scene.modified:
            scene.save()
