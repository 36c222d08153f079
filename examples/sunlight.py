"""Hours of sun under a canopy, stored as an attribute and drawn with a legend.

python sunlight.py [scan.laz 1.0]

Give it a classified scan and a voxel size in metres, or it makes a grove. Leaves thin the light by the length
of a ray's way through them, and everything else stops it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import treeletcl as tcl

LATITUDE, DECLINATION, STEP_HOURS = np.radians(45), np.radians(5), 1 / 4
GROUND, TREE, BUILDING = 2, 5, 6
LEAF_CLASSES = [1, 3, 4, TREE]
"""Many scans leave their vegetation unclassified, as 1."""
LEAF_EXTINCTION = 0.5
"""For each metre of leaves."""


def grove():
    """Points of a slope, a hut, and the crowns and trunks of some trees."""
    random = np.random.default_rng(3)

    def points(xyz, kind):
        return tcl.Points(xyz + np.outer(xyz[:, 1], (0, 0, 0.05)), classification=np.uint8(kind))

    yield points(random.random((200_000, 3)) * (60, 60, 0), GROUND)
    yield points(random.random((60_000, 3)) * (9, 6, 4) + (42, 14, 0), BUILDING)
    for x, y, radius in random.uniform((7, 16, 2.5), (50, 54, 5), (13, 3)):
        leaves = random.uniform(-1, 1, (int(150 * radius**3), 3))
        yield points(leaves[np.linalg.norm(leaves, axis=1) < 1] * radius + (x, y, 2.2 * radius), TREE)
        yield points(random.random((300, 3)) * (0.4, 0.4, 2 * radius) + (x, y, 0), TREE)


def suns():
    """The direction of the sun at each step of the day, with x east, y north and z up."""
    hour = np.radians(15 * np.arange(-12, 12, STEP_HOURS))
    pole, noon = np.sin(DECLINATION), np.cos(DECLINATION) * np.cos(hour)
    north = np.cos(LATITUDE) * pole - np.sin(LATITUDE) * noon
    up = np.sin(LATITUDE) * pole + np.cos(LATITUDE) * noon
    return np.stack([-np.cos(DECLINATION) * np.sin(hour), north, up], axis=1)[up > 0]


def sun_hours(scene, coords):
    """Add up, over the day, the share of the sun's light that reaches each voxel."""
    info, hours = scene.info, np.zeros(len(coords), np.float32)
    leaves, solids = (
        tcl.Filter(classification=LEAF_CLASSES),
        tcl.Filter(classification=tcl.Except(LEAF_CLASSES)),
    )
    for sun in suns():
        # Voxels turn a slope into steps, which would shade each other. So rays start past the next step.
        starts = info.origin + (coords + (0.5, 0.5, 1.6) + sun * (1.5, 1.5, 0)) * info.voxel_size
        through_leaves = np.exp(-LEAF_EXTINCTION * scene.integrate(starts, sun, where=leaves))
        hours += STEP_HOURS * through_leaves * ~scene.occluded(starts, sun, where=solids)
    return hours


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "site.tlt")
    if len(sys.argv) > 2:
        tcl.build(sys.argv[1], path, voxel_size=float(sys.argv[2]), attributes=["classification"])
    else:
        tcl.build(grove(), path, voxel_size=0.4)
    with tcl.open(path, writable=True) as scene:
        coords = scene.voxels().coords
        hours = sun_hours(scene, coords)
        scene.add_attribute("hours", np.float32)
        scene.paint(coords, hours=hours)
        look = {"attribute": "hours", "colormap": "magma", "limits": (0, STEP_HOURS * len(suns()))}
        renderer = tcl.Renderer(scene, (720, 450), legend="Hours of sun", shadows=False, samples=4, **look)
        renderer.render(tcl.find_view(scene, 1.6, azimuth=150, elevation=35)).save("sunlight.png")
print(f"{len(hours):,} voxels get {hours.mean():.1f} hours on average; wrote sunlight.png")
