"""Moving cameras, and files of many frames."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treeletcl.files import StrPath, atomic_write
from treeletcl.render.camera import Camera, heading
from treeletcl.render.frame import Frame, image_format
from treeletcl.scene import Scene

_ANIMATIONS = (".gif", ".webp", ".apng")


def camera_path(keys: Sequence[Camera], count: int) -> list[Camera]:
    """Return `count` cameras along a smooth curve that passes through the `keys`, evenly spaced in time."""
    if not keys:
        raise ValueError("a camera path needs at least one camera")
    points = np.array([(*key.eye, *key.target, key.fov) for key in keys])
    points = np.pad(points, ((1, 2), (0, 0)), mode="reflect", reflect_type="odd")
    cameras = []
    for time in np.linspace(0, len(keys) - 1, count):
        index, t = int(time), time % 1
        a, b, c, d = points[index : index + 4]
        # Catmull and Rom's spline.
        point = b + t * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a))) / 2
        cameras.append(replace(keys[index], eye=point[:3], target=point[3:6], fov=b[6] + t * (c[6] - b[6])))
    return cameras


def turntable_camera(scene: Scene, azimuth: float, elevation: float, **lens: Any) -> Camera:
    """Return a camera that sees the whole scene wherever it orbits to. `lens` is for `Camera.framing`."""
    info = scene.info
    framings = [Camera.framing(scene, turn, elevation, **lens) for turn in range(0, 360, 10)]
    middle = info.bounds.mean(axis=0)
    away, fov = heading(azimuth, elevation, info.up), max(framing.fov for framing in framings)
    # A framing that looks past the middle needs that much more room once it looks at it.
    slope = math.tan(math.radians(fov) / 2)
    distance = max(
        each.distance + abs((each.target - middle) @ each.axes(info.up)[1]) / slope for each in framings
    )
    return replace(framings[0], eye=middle + distance * away, target=middle, fov=fov)


def read_cameras(path: StrPath, **defaults: Any) -> list[Camera]:
    """Read a JSON list of objects that hold the arguments of `Camera`."""
    try:
        return [Camera(**defaults | key) for key in json.loads(Path(path).read_bytes())]
    except (ValueError, TypeError) as error:
        raise ValueError(
            f'{path} must hold a list such as [{{"eye": [0, -9, 3], "target": [0, 0, 0]}}, ...]: {error}'
        ) from error


def save_frames(frames: Iterable[Frame], path: StrPath, fps: float = 24.0) -> list[Path]:
    """Write one looping animation to a .gif, .webp or .apng, or else numbered pictures. Return the files.

    The number takes the place of a run of # in the name, or follows it.
    """
    path, name = Path(path), image_format(path)
    if not fps > 0:
        raise ValueError(f"fps is {fps}; it must be positive")
    if path.suffix.lower() in _ANIMATIONS and "#" not in path.stem:
        with atomic_write(path) as file:
            first, *others = (frame.image() for frame in frames)
            clearing = {"disposal": 2} if name == "GIF" and first.has_transparency_data else {}
            first.save(
                file,
                name,
                save_all=True,
                append_images=others,
                duration=1000 / fps,
                loop=0,
                quality=90,
                **clearing,
            )
        return [path]
    before, marks, after = re.split(
        "(#+)", path.stem if "#" in path.stem else f"{path.stem}-####", maxsplit=1
    )
    paths = []
    for number, frame in enumerate(frames):
        paths.append(path.with_stem(f"{before}{number:0{len(marks)}}{after}"))
        frame.save(paths[-1])
    return paths
