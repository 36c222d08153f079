"""Moving cameras, and files of many frames."""

import json
import math
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treeletcl.display.sizes import format_size
from treeletcl.files.writing import StrPath, atomic_write
from treeletcl.render.camera import Camera, heading
from treeletcl.render.frame import Frame
from treeletcl.render.image_files import PICTURE, image_format, write_image
from treeletcl.scene import Scene

MAX_FRAMES = 100_000
"""Over an hour at 24 frames a second."""
_MAX_ANIMATION_PIXELS = 1 << 31
"""Pillow holds all frames of an animation in memory, at 4 bytes a pixel."""
_MAX_PATH_BYTES = 1 << 26
_ANIMATIONS = (".gif", ".webp", ".apng")


def camera_path(keys: Sequence[Camera], count: int) -> list[Camera]:
    """Return `count` cameras along a smooth curve that passes through the `keys`, evenly spaced in time."""
    if not keys:
        raise ValueError("a camera path needs at least one camera")
    if not 0 <= count <= MAX_FRAMES:
        raise ValueError(f"count is {count:,}; a camera path has at most {MAX_FRAMES:,} cameras")
    points = np.array([(*key.eye, *key.target, key.fov) for key in keys])
    points = np.pad(points, ((1, 2), (0, 0)), mode="reflect", reflect_type="odd")
    cameras = []
    for time in np.linspace(0, len(keys) - 1, count):
        index, t = int(time), time % 1
        a, b, c, d = points[index : index + 4]
        # A Catmull-Rom spline from b to c.
        point = b + t * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a))) / 2
        cameras.append(replace(keys[index], eye=point[:3], target=point[3:6], fov=b[6] + t * (c[6] - b[6])))
    return cameras


def turntable_camera(scene: Scene, azimuth: float, elevation: float, **lens: Any) -> Camera:
    """Return a camera that sees the whole scene wherever it orbits to. `lens` is for `Camera.framing`."""
    info = scene.info
    framings = [Camera.framing(scene, turn, elevation, **lens) for turn in range(0, 360, 10)]
    middle = info.bounds.mean(axis=0)
    away, fov = heading(azimuth, elevation, info.up), max(framing.fov for framing in framings)
    # A framing's target may lie above or below the middle. Aimed at the middle, it must back off to make up.
    slope = math.tan(math.radians(fov) / 2)
    distance = max(
        each.distance + abs((each.target - middle) @ each.axes(info.up)[1]) / slope for each in framings
    )
    return replace(framings[0], eye=middle + distance * away, target=middle, fov=fov)


def read_cameras(path: StrPath, **defaults: Any) -> list[Camera]:
    """Read a JSON list of objects that hold the arguments of `Camera`."""
    with Path(path).open("rb") as file:
        text = file.read(_MAX_PATH_BYTES + 1)
    try:
        if len(text) > _MAX_PATH_BYTES or len(keys := json.loads(text)) > MAX_FRAMES:
            raise ValueError(f"the most is {MAX_FRAMES:,} cameras, in {_MAX_PATH_BYTES >> 20} MiB")
        return [Camera(**defaults | key) for key in keys]
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f'{path} must hold a list such as [{{"eye": [0, -9, 3], "target": [0, 0, 0]}}, ...]: {error}'
        ) from error


class FrameFiles:
    """Where `count` frames go: into one looping .gif, .webp or .apng, or else into numbered pictures.

    The number takes the place of a run of # in the name, or follows it. `paths` lists the files.
    """

    def __init__(self, path: StrPath, count: int, size: tuple[int, int], fps: float = 24.0) -> None:
        path, self._format, self._fps = Path(path), image_format(path), fps
        if not 1 <= count <= MAX_FRAMES:
            raise ValueError(f"{count:,} frames were asked for; give at least 1 and at most {MAX_FRAMES:,}")
        if not 0.02 <= fps <= 1000:
            raise ValueError(f"fps is {fps}; it must be positive, from 0.02 to 1000")
        self._is_animation = path.suffix.lower() in _ANIMATIONS and "#" not in path.stem
        if self._is_animation:
            if count > (most := _MAX_ANIMATION_PIXELS // math.prod(size)):
                raise ValueError(
                    f"an animation is held in memory, so at this size it has at most {most:,} frames, "
                    f"not {count:,}; write numbered pictures, such as '{path.stem}-####.png'"
                )
            self.paths = [path]
            return
        stem = path.stem if "#" in path.stem else f"{path.stem}-####"
        before, marks, after = re.split("(#+)", stem, maxsplit=1)
        self.paths = [path.with_stem(f"{before}{number:0{len(marks)}}{after}") for number in range(count)]

    def save(self, frames: Iterable[Frame]) -> None:
        """Write the frames, each as it comes unless they share a file."""
        if self._is_animation:
            with atomic_write(self.paths[0], PICTURE) as file:
                first, *others = (frame.image() for frame in frames)
                clearing = {"disposal": 2} if self._format == "GIF" and first.has_transparency_data else {}
                timing = {"duration": 1000 / self._fps, "loop": 0}
                write_image(
                    first,
                    file,
                    self._format,
                    save_all=True,
                    append_images=others,
                    quality=90,
                    **timing,
                    **clearing,
                )
            return
        for path, frame in zip(self.paths, frames, strict=True):
            frame.save(path)
            if path is self.paths[0]:
                self._check_room(path)

    def _check_room(self, first: Path) -> None:
        """Raise now if the disk can't hold all pictures, estimated from the first."""
        needed = first.stat().st_size * sum(not path.exists() for path in self.paths)
        if needed > (free := shutil.disk_usage(first.parent).free):
            raise OSError(
                f"{len(self.paths):,} pictures like {first} need {format_size(needed)}, and its disk has "
                f"{format_size(free)} free; ask for fewer or smaller ones"
            )
