"""Hours of sun under a canopy, stored as an attribute and drawn with a legend.

python sunlight.py [scan.laz 1.0]

Give it a classified scan and a voxel size in metres, or it makes a grove. Leaves thin the light by the length
of a ray's way through them, and everything else stops it.
"""

import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import treeletcl as tcl

LATITUDE, DECLINATION, STEP_HOURS = np.radians(45), np.radians(5), 1 / 6
GROUND, TREE, BUILDING = 2, 5, 6
LEAF_CLASSES = [1, 3, 4, TREE]
"""Many scans leave their vegetation unclassified, as 1."""
LEAF_EXTINCTION = 0.5
"""For each metre of leaves."""
SUBDIVISIONS = 64
"""Points are placed to this fraction of a voxel."""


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


def read_points(source, voxel_size, path):
    """Return a cloud's points in voxels, from the corner of its box, and their classes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the points lie far apart")
        tcl.build(source, path, voxel_size=voxel_size / SUBDIVISIONS, attributes=["classification"])
    with tcl.open(path) as scene:
        fine = scene.voxels()
    return (fine.coords - fine.coords.min(axis=0) + 0.5) / SUBDIVISIONS, fine.attributes["classification"]


def fit_planes(scene, coords, points):
    """Return the mean of each voxel's points, and the upward normal of those in its 3 x 3 x 3 voxels."""
    rows = scene.lookup(points.astype(int)).attributes["row"]
    terms = itertools.product([np.ones(len(points)), *points.T], repeat=2)
    own = np.column_stack([np.bincount(rows, a * b) for a, b in terms]).reshape(-1, 4, 4)
    sums = np.zeros_like(own)
    for offset in itertools.product((-1, 0, 1), repeat=3):
        found = scene.lookup(coords + offset)
        sums[found.hit] += own[found.attributes["row"][found.hit]]
    moments = sums / sums[:, :1, :1]
    spreads, axes = np.linalg.eigh(moments[:, 1:, 1:] - moments[:, 1:, :1] * moments[:, :1, 1:])
    # A plane's normal is the axis of least spread. An edge, a bush or a lone point has none, and gets 0.
    normals = axes[:, :, 0] * ((spreads[:, :1] < 0.02) & (spreads[:, 1:2] > 0.02))
    return own[:, 0, 1:] / own[:, 0, :1], np.where(normals[:, 2:] < 0, -normals, normals)


def sun_hours(scene, centers, normals, voxel_size):
    """Add up, over the day, the share of the sun's light that reaches each voxel."""
    leaves = tcl.Filter(classification=LEAF_CLASSES)
    solids = tcl.Filter(classification=tcl.Except(LEAF_CLASSES))
    # Voxels turn a slope into steps, which would shade each other. So rays start above them:
    # the voxels that a plane touches reach |x| + |y| + |z| of its normal above it.
    lifts = 1.1 * normals * np.abs(normals).sum(axis=1, keepdims=True)
    has_plane, hours = normals.any(axis=1, keepdims=True), np.zeros(len(centers), np.float32)
    for sun in suns():
        # A cloud doesn't say which side of a wall is outside, so the sun's side is tried.
        sides = np.where(normals @ sun > 0, 1, -1)
        starts = centers + np.where(has_plane, sides[:, None] * lifts, 1.1 * np.sign(sun))
        is_dark = ((normals[:, 2] > 0.3) & (sides < 0)) | scene.occluded(starts, sun, where=solids)
        leaf_metres = voxel_size * scene.integrate(starts, sun, where=leaves)
        hours += STEP_HOURS * np.exp(-LEAF_EXTINCTION * leaf_metres) * ~is_dark
    return hours


source, voxel_size = (sys.argv[1], float(sys.argv[2])) if len(sys.argv) > 2 else (grove(), 0.4)
with tempfile.TemporaryDirectory() as folder:
    points, classes = read_points(source, voxel_size, Path(folder, "points.tlt"))
    coords, firsts = np.unique(points.astype(int), axis=0, return_index=True)
    site = tcl.Voxels(coords, row=np.arange(len(coords)), classification=classes[firsts])
    with tcl.open(tcl.build(site, Path(folder, "site.tlt")).path, writable=True) as scene:
        hours = sun_hours(scene, *fit_planes(scene, coords, points), voxel_size)
        scene.add_attribute("hours", np.float32)
        scene.paint(coords, hours=hours)
        look = {"attribute": "hours", "colormap": "magma", "limits": (0, STEP_HOURS * len(suns()))}
        renderer = tcl.Renderer(scene, (720, 450), legend="Hours of sun", shadows=False, samples=4, **look)
        renderer.render(tcl.find_view(scene, 1.6, azimuth=150, elevation=35)).save("sunlight.png")
print(f"{len(hours):,} voxels get {hours.mean():.1f} hours on average; wrote sunlight.png")
