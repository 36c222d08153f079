"""Hours of sunlight on a point cloud, on a winter's day. Give it a file and a voxel size, or it makes a town.

python sunlight.py [scan.laz 2.0]

Voxels turn a slope into steps, which would shade each other. So each voxel gets a plane, fitted to the
points around it, and its rays start above the steps of that plane.
"""

import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import treeletcl as tcl

LATITUDE, DECLINATION, STEP_HOURS = np.radians(45), np.radians(-12), 1 / 6
SUBDIVISIONS = 64
"""Points are placed to this fraction of a voxel."""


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


def read_points(source, voxel_size, path):
    """Return a cloud's points in voxels, from the corner of its box."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the points lie far apart")
        tcl.build(source, path, voxel_size=voxel_size / SUBDIVISIONS)
    with tcl.open(path) as scene:
        fine = scene.voxels().coords
    return (fine - fine.min(axis=0) + 0.5) / SUBDIVISIONS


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


def sunlight_hours(scene, centers, normals):
    """Add up the steps of the day in which each voxel sees the sun."""
    # The voxels that a plane touches reach |x| + |y| + |z| of its normal above it.
    lifts = 1.1 * normals * np.abs(normals).sum(axis=1, keepdims=True)
    has_plane, hours = normals.any(axis=1, keepdims=True), np.zeros(len(centers), np.float32)
    for sun in suns():
        # A cloud doesn't say which side of a wall is outside, so the sun's side is tried.
        sides = np.where(normals @ sun > 0, 1, -1)
        starts = centers + np.where(has_plane, sides[:, None] * lifts, 1.1 * np.sign(sun))
        is_beneath_ground = (normals[:, 2] > 0.3) & (sides < 0)
        hours += STEP_HOURS * ~(is_beneath_ground | scene.occluded(starts, sun))
    return hours


source, voxel_size = (sys.argv[1], float(sys.argv[2])) if len(sys.argv) > 2 else (town(), 0.75)
with tempfile.TemporaryDirectory() as folder:
    points = read_points(source, voxel_size, Path(folder, "points.tlt"))
    coords = np.unique(points.astype(int), axis=0)
    numbered = tcl.Voxels(coords, row=np.arange(len(coords)))
    with tcl.open(tcl.build(numbered, Path(folder, "cloud.tlt")).path) as scene:
        hours = sunlight_hours(scene, *fit_planes(scene, coords, points))
    with tcl.open(tcl.build(tcl.Voxels(coords, hours=hours), Path(folder, "hours.tlt")).path) as scene:
        look = {"attribute": "hours", "colormap": "magma", "limits": (0, STEP_HOURS * len(suns()))}
        renderer = tcl.Renderer(scene, (640, 400), shadows=False, samples=4, **look)
        renderer.render(tcl.Camera.framing(scene, 60, 40, aspect=1.6)).save("sunlight.png")
print(f"{len(hours):,} voxels get {hours.mean():.1f} hours on average; wrote sunlight.png")
