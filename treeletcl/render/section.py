"""The viewer's section plane: where a key puts it, and how a drag moves it."""

import numpy as np

from treeletcl.arrays.types import Float64s
from treeletcl.data.shapes import HalfSpace
from treeletcl.render.camera import Camera
from treeletcl.tree.info import SceneInfo

_FACING = 0.3
"""A normal that is shorter than this on the screen points at the viewer. A drag then counts along y."""


def section_facing(camera: Camera, info: SceneInfo, snaps: bool) -> HalfSpace:
    """Return a plane through the camera's target that faces it, or if it `snaps`, the nearest axis."""
    normal = -camera.axes(info.up)[2]
    if snaps:
        normal = np.sign(normal) * (np.arange(3) == np.abs(normal).argmax())
    return HalfSpace(camera.target.clip(*info.bounds), normal)


def dragged(
    section: HalfSpace, camera: Camera, info: SceneInfo, window: tuple[int, int], drag: Float64s
) -> HalfSpace:
    """Move a plane along its normal by a drag in pixels, at most to the end of the scene's box."""
    normal = section.normal / np.linalg.norm(section.normal)
    on_screen = camera.axes(info.up)[:2] @ normal
    length = np.linalg.norm(on_screen)
    pixels = drag @ on_screen / length if length > _FACING else drag[1]
    distance = pixels * camera.pixel_size(window) * (1 if camera.orthographic else camera.distance)
    heights = (info.bounds - section.point) * normal
    distance = np.clip(distance, heights.min(axis=0).sum(), heights.max(axis=0).sum())
    return HalfSpace(section.point + distance * normal, section.normal)
