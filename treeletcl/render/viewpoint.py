"""Choosing a first view of a scene, by rendering small previews."""

from typing import Any

import numpy as np

from treeletcl.data.filters import Filter
from treeletcl.data.shapes import HalfSpace
from treeletcl.render.camera import AZIMUTH, ELEVATION, Camera, heading
from treeletcl.render.frame import Frame
from treeletcl.render.renderer import Renderer
from treeletcl.scene.traced import Traced

_PREVIEW_SIZE = (128, 128)
_FRONT_BONUS = 1.8
"""Most scenes are made to be seen from the front, so another side must show this much more."""


def find_view(
    scene: Traced,
    aspect: float = 1.0,
    *,
    azimuth: float | None = None,
    elevation: float = ELEVATION,
    where: Filter | None = None,
    **lens: Any,
) -> Camera:
    """Return a camera that frames the voxels closely, from `azimuth` or else the side that shows most.

    `aspect` is the frame's width over its height. Unlike `Camera.framing`, which takes the options in `lens`,
    it renders a few small pictures. With `where`, it frames what that keeps, and faces a half-space's cut.
    """
    plain = {"samples": 1, "shadows": False, "occlusion": False, "opacity": 1, "glow": 0}
    renderer, up = Renderer(scene, _PREVIEW_SIZE, where=where, **plain), scene.info.up

    def preview(angle: float) -> tuple[Camera, Frame]:
        camera = Camera.framing(scene, angle, elevation, orthographic=True)
        renderer.configure(sun=(angle - 40, 45))
        return camera, renderer.render(camera)

    if azimuth is None:
        azimuths = [AZIMUTH, -AZIMUTH, 180 - AZIMUTH, 180 + AZIMUTH]
        contrasts = [_contrast(preview(angle)[1]) for angle in azimuths]
        for region in where.within if where else ():
            if isinstance(region, HalfSpace):
                facing = [heading(angle, elevation, up) @ region.normal > 0 for angle in azimuths]
                contrasts = [
                    each * (1 if faces else 1e-3) for each, faces in zip(contrasts, facing, strict=True)
                ]
        azimuth = azimuths[np.argmax(np.multiply(contrasts, [_FRONT_BONUS, 1, 1, 1]))]

    # Frame the points that rays hit. With cells at least a pixel wide, nothing lies between the rays.
    renderer.configure(lod=4)
    camera, frame = preview(azimuth)
    (origins, directions), depth = camera.rays(_PREVIEW_SIZE, up), frame.depth.reshape(-1, 1)
    seen = np.isfinite(depth[:, 0])
    points = origins[seen] + depth[seen] * directions[seen]
    return Camera.framing(
        scene, azimuth, elevation, aspect, points=points if len(points) > 16 else None, **lens
    )


def _contrast(frame: Frame) -> float:
    """How much the picture varies within the outline of the scene."""
    color, is_hit = frame.color.astype(np.float32), np.isfinite(frame.depth)
    changes = np.abs(color[1:, 1:] - color[:-1, :-1]).sum(axis=2)
    return float(np.sqrt(changes[is_hit[1:, 1:] & is_hit[:-1, :-1]]).sum())
