"""Hours of sunlight on a point cloud, on a winter's day. Give it a file and a voxel size, or it makes a town.

python sunlight.py [scan.laz 2.0]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import treeletcl as tcl

LATITUDE, DECLINATION, STEP_HOURS = np.radians(45), np.radians(-12), 0.25


def town():
    """Points on the ground and on the walls and roofs of some blocks."""
    random = np.random.default_rng(3)
    yield tcl.Points(random.random((300_000, 3)) * (120, 120, 0))
    for corner in np.indices((4, 4, 1)).reshape(3, -1).T * 28 + (10, 10, 0):
        points = random.random((30_000, 3))
        points[np.arange(30_000), random.integers(0, 3, 30_000)] = random.integers(0, 2, 30_000)
        yield tcl.Points(corner + points * random.uniform((8, 8, 4), (18, 18, 22)))


def suns():
    """The direction of the sun at each step of the day, with x east, y north and z up."""
    hour = np.radians(15 * np.arange(-12, 12, STEP_HOURS))
    pole, noon = np.sin(DECLINATION), np.cos(DECLINATION) * np.cos(hour)
    north = np.cos(LATITUDE) * pole - np.sin(LATITUDE) * noon
    up = np.sin(LATITUDE) * pole + np.cos(LATITUDE) * noon
    return np.stack([-np.cos(DECLINATION) * np.sin(hour), north, up], axis=1)[up > 0]


source, voxel_size = (sys.argv[1], float(sys.argv[2])) if len(sys.argv) > 2 else (town(), 0.75)
with tempfile.TemporaryDirectory() as folder:
    with tcl.open(tcl.build(source, Path(folder, "cloud.tlt"), voxel_size=voxel_size).path) as scene:
        coords = scene.voxels().coords
        centers, hours = (coords + 0.5) * voxel_size, np.zeros(len(coords), np.float32)
        for sun in suns():
            # Each ray starts clear of its own voxel, and of the layer that this lies in.
            hours += STEP_HOURS * ~scene.occluded(centers + 0.51 * voxel_size * np.sign(sun), sun)
    with tcl.open(tcl.build(tcl.Voxels(coords, hours=hours), Path(folder, "hours.tlt")).path) as scene:
        renderer = tcl.Renderer(
            scene, (640, 400), attribute="hours", colormap="magma", shadows=False, samples=4
        )
        renderer.render(tcl.Camera.framing(scene, 60, 40, aspect=1.6)).save("sunlight.png")
print(f"{len(hours):,} voxels get {hours.mean():.1f} hours on average; wrote sunlight.png")
