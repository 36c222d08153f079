"""An X-ray of a CT volume, beside two pictures of it. It takes Hounsfield units, or makes a chest.

python xray.py [ct.npy]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import treeletcl as tcl

SIZE = (320, 400)
WATER_ATTENUATION = 0.02
"""In one voxel's length, which is right for millimetres and 60 keV."""


def chest():
    """Lungs in a body, with ribs around them and a spine behind."""
    x, y, z = np.ogrid[-1:1:128j, -1:1:96j, -1:1:160j]
    radius = np.hypot(x, y) / (0.95 - 0.25 * np.maximum(z, 0) ** 2)
    units = np.where(radius < 1, 40, -1000).astype(np.int16)
    units[((abs(x) - 0.36) / 0.3) ** 2 + (y / 0.6) ** 2 + ((z - 0.1) / 0.7) ** 2 < 1] = -800
    is_rib = np.hypot((radius - 0.86) * 30, ((z - 0.15 * y) * 5 % 1 - 0.5) * 8) < 1.4
    units[is_rib & (abs(z - 0.15 * y - 0.1) < 0.7) & ((y > 0) | (abs(x) > 0.2))] = 1100
    units[(np.hypot(x, 0.75 * (y - 0.62)) < 0.13) & (z * 5 % 1 > 0.2)] = 900
    return units


units = np.load(sys.argv[1]) if len(sys.argv) > 1 else chest()
is_matter = units > -950
attenuation = (WATER_ATTENUATION * (1 + units[is_matter] / 1000)).astype(np.float32)
voxels = tcl.Voxels(np.argwhere(is_matter), value=units[is_matter], attenuation=attenuation)
with (
    tempfile.TemporaryDirectory() as folder,
    tcl.open(tcl.build(voxels, Path(folder, "ct.tlt")).path) as scene,
):
    # The film records how much of each ray from the source is stopped: the Beer-Lambert law.
    source = tcl.Camera.framing(scene, 0, 0, SIZE[0] / SIZE[1], fov=15)
    thickness = scene.integrate(*source.rays(SIZE), "attenuation").reshape(SIZE[::-1])
    film = np.uint8(255 * thickness / thickness.max())

    camera = tcl.Camera.framing(scene, aspect=SIZE[0] / SIZE[1])
    curve = [(-900, 0), (40, 0.004), (300, 0.004), (900, 0.4)]
    volume = tcl.Renderer(scene, SIZE, shading="volume", opacity=curve, samples=2).render(camera)
    bone = tcl.Filter(value=tcl.Between(300))
    bones = tcl.Renderer(scene, SIZE, where=bone, smooth=4, background=(0, 0, 0), samples=4).render(camera)
Image.fromarray(np.hstack([np.dstack([film] * 3), volume.color[..., :3], bones.color[..., :3]])).save(
    "xray.png"
)
print(f"the thickest part passes {np.exp(-thickness.max()):.1%} of the rays; wrote xray.png")
