"""A spinning LiDAR flown over a landscape. Its beams stay on the device; its returns become a scene."""

import tempfile
from pathlib import Path

import numpy as np
import pyopencl.array as cla

import treeletcl as tcl
from treeletcl.builder.landscape import landscape

RANGE = 150.0
azimuth, elevation = np.meshgrid(np.radians(np.arange(0, 360, 0.5)), np.radians(np.linspace(-60, 5, 64)))
beams = (
    np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], axis=-1) * np.cos(elevation)[..., None]
)
beams = beams.reshape(-1, 3)


def sweeps(scene):
    """Yield the returns of each turn, with an intensity that falls as a beam grazes."""
    device_beams = cla.to_device(scene.queue, beams)
    for x in range(100, 420, 40):
        sensor = np.array([x, 170.0, 70.0])
        hits = scene.cast(
            cla.to_device(scene.queue, np.tile(sensor, (len(beams), 1))), device_beams, t_max=RANGE
        )
        ranges, normals = hits.t.get(), hits.normal.get()
        seen = np.isfinite(ranges)
        intensity = np.abs((normals * beams).sum(axis=1))[seen].astype(np.float32)
        yield tcl.Points(sensor + ranges[seen, None] * beams[seen], intensity=intensity)


with tempfile.TemporaryDirectory() as folder:
    with tcl.open(tcl.build(landscape(512, seed=1), Path(folder, "land.tlt")).path, "1 MiB") as land:
        scan = tcl.build(sweeps(land), Path(folder, "scan.tlt"), voxel_size=1.0)
    with tcl.open(scan.path) as scene:
        renderer = tcl.Renderer(scene, (640, 400), attribute="intensity", samples=4)
        renderer.render(tcl.Camera.framing(scene, 15, 40, aspect=1.6)).save("lidar.png")
print(f"{scan.item_count:,} returns in {scan.voxel_count:,} voxels; wrote lidar.png")
