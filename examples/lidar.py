"""A spinning LiDAR flown over a landscape. Its beams stay on the device; its returns become a scene."""

import tempfile
from pathlib import Path

import numpy as np
import pyopencl.array as cla

import treeletcl as tcl
from treeletcl.builder.landscape import landscape

RANGE = 150.0
SPAN = 3
"""A normal is taken from the returns this many beams to each side."""
azimuth, elevation = np.meshgrid(np.radians(np.arange(0, 360, 0.5)), np.radians(np.linspace(-60, 5, 64)))
beams = (
    np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], axis=-1) * np.cos(elevation)[..., None]
)
beams = beams.reshape(-1, 3)


def incidence(points):
    """Return the cosine between each beam and the surface, from a grid of returns with NaN for none.

    The normal comes from neighbouring returns. `hits.normal`, a voxel's face, would show a slope's steps.
    """
    rows = np.arange(len(points))
    across = np.roll(points, SPAN, axis=1) - np.roll(points, -SPAN, axis=1)
    above, below = points[(rows + SPAN).clip(max=rows[-1])], points[(rows - SPAN).clip(0)]
    along = np.where(np.isnan(above), points, above) - np.where(np.isnan(below), points, below)
    normals = np.cross(across, along).reshape(-1, 3)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs((normals * beams).sum(axis=1)) / np.linalg.norm(normals, axis=1))


def sweeps(scene):
    """Yield the returns of each turn, with an intensity that falls as a beam grazes."""
    device_beams = cla.to_device(scene.queue, beams)
    for x in range(100, 420, 40):
        sensor = np.array([x, 170.0, 70.0])
        ranges = scene.cast(sensor, device_beams, t_max=RANGE).t.get()
        seen = np.isfinite(ranges)
        # A hit lies on a face. A little further on it is in the voxel that was hit, however it rounds.
        points = sensor + np.where(seen, ranges + 0.01, np.nan)[:, None] * beams
        intensity = incidence(points.reshape(*azimuth.shape, 3)).astype(np.float32)
        yield tcl.Points(points[seen], intensity=intensity[seen])


with tempfile.TemporaryDirectory() as folder:
    with tcl.open(tcl.build(landscape(512, seed=1), Path(folder, "land.tlt")).path, "1 MiB") as land:
        scan = tcl.build(sweeps(land), Path(folder, "scan.tlt"), voxel_size=1.0)
    with tcl.open(scan.path) as scene:
        renderer = tcl.Renderer(scene, (640, 400), attribute="intensity", samples=4)
        renderer.render(tcl.Camera.framing(scene, 15, 40, aspect=1.6)).save("lidar.png")
print(f"{scan.item_count:,} returns in {scan.voxel_count:,} voxels; wrote lidar.png")
