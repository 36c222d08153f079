"""What it costs a frame to see through voxels: an ocean against the opaque frame, and volumes.

A GPU draws 1920 x 1080 and a CPU 640 x 360.
"""

import statistics
import time

import numpy as np

import treeletcl as tcl
from benchmarks.report import SCRATCH, Table, publish
from treeletcl.opencl.device import default_context, is_cpu

SAND, WATER = 1, 2
OCEAN_SIDE, OCEAN_DEPTH, VOLUME_SIDE = 1024, 64, 512


def ocean_file():
    """Dunes under water that is 64 voxels deep on average. Its surface lies on no node's boundary."""
    path = SCRATCH / "ocean.tlt"
    if not path.exists():
        x, y = np.indices((OCEAN_SIDE,) * 2).reshape(2, -1)
        bed = np.rint(9 + 4 * np.sin(x / 37) + 4 * np.cos(y / 53 + x / 91)).astype(int)
        coords = np.concatenate([np.column_stack([x, y, bed - below]) for below in (0, 1)])
        tcl.build(tcl.Voxels(coords[:1], color=(0, 0, 0), block=np.uint8(0)), path)
        with tcl.open(path, writable=True) as scene:
            sea = tcl.Box((0, 0, 0), (OCEAN_SIDE, OCEAN_SIDE, 10 + OCEAN_DEPTH))
            scene.fill(sea, color=(40, 120, 190), block=WATER)
            scene.set(coords, color=(214, 196, 140), block=SAND)
    return path


def volume_file(side):
    """A noisy head, as a CT scan has it: air, tissue, a skull and a brain, in a full cube."""

    def slabs():
        random, axis = np.random.default_rng(0), np.linspace(-1, 1, side, dtype=np.float32)
        coords = np.indices((16, side, side), np.int32).reshape(3, -1).T
        for first in range(0, side, 16):
            x, y, z = np.ix_(axis[first : first + 16], axis, axis)
            radius = np.sqrt((x / 0.8) ** 2 + (y / 0.95) ** 2 + (z / 0.9) ** 2)
            values = np.array([90, 230, 70, 10], np.uint8)[
                np.searchsorted(np.float32([0.82, 0.9, 1]), radius)
            ]
            noise = random.integers(0, 8, values.size, np.uint8)
            yield tcl.Voxels(coords + np.int32([first, 0, 0]), value=values.ravel() + noise)

    path = SCRATCH / f"head-{side}.tlt"
    return path if path.exists() else tcl.build(slabs(), path, merge={"value": "mean"}).path


def frame_milliseconds(scene, size, camera, styles, repeats):
    """Return each style's median time for `step`. The styles take turns, and the camera moves each time."""
    scene.preload()
    renderers, times = [tcl.Renderer(scene, size, **style) for style in styles], [[] for _ in styles]
    for index in range(repeats + 2):
        moved = camera.orbit(0.01 * (index % 2))
        for renderer, own in zip(renderers, times, strict=True):
            started = time.perf_counter()
            renderer.step(moved).color  # noqa: B018
            own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own[2:]) for own in times]


def ocean_table(size, repeats):
    table = Table(
        "An ocean 64 voxels deep",
        "`step` with default lighting on a resident scene, with a moving camera and the colours on the host; "
        "1920 x 1080 on the GPU and 640 x 360 on the CPU. Water fills the frame. It has opacity 0.01, so "
        "that rays reach the sea bed, and go from there to the sun.",
        ["view", "opaque ms", "translucent ms", "ratio"],
        summary={"ratio": "A frame of translucent water 64 voxels deep: times the opaque frame"},
    )
    middle, styles = OCEAN_SIDE / 2, [{}, {"opacity": {WATER: 0.01}}]
    with tcl.open(ocean_file(), "2 GiB") as scene:
        for name, height in {"from above": 500, "at 35 degrees": 240}.items():
            back = 1 if height == 500 else 237
            camera = tcl.Camera((middle - 0.4 * back, 400 - 0.9 * back, height), (middle, 400, 74), fov=30)
            opaque, clear = frame_milliseconds(scene, size, camera, styles, repeats)
            table.rows.append([name, opaque, clear, clear / opaque])
    return table


def volume_table(side, size, repeats):
    styles = {
        "opaque, lit": {},
        "volume, default transfer function": {"shading": "volume"},
        "volume, bone only": {"shading": "volume", "opacity": [(150, 0), (230, 0.2)]},
        "volume, every voxel faint": {"shading": "volume", "opacity": 0.002},
        "maximum": {"shading": "maximum"},
    }
    with tcl.open(volume_file(side), "2 GiB") as scene:
        camera = tcl.Camera.framing(scene, aspect=size[0] / size[1])
        times = frame_milliseconds(scene, size, camera, list(styles.values()), repeats)
    return Table(
        "A dense volume",
        "`step` on a resident scene, with a moving camera and the colours on the host. The scene is a "
        "noisy head in a cube of which every voxel is stored, air included: 512^3 at 1920 x 1080 on the "
        "GPU, and 256^3 at 640 x 360 on the CPU. The frame just holds the cube. With every voxel faint, "
        "no ray ends early.",
        ["style", "ms"],
        [list(row) for row in zip(styles, times, strict=True)],
        summary={"ms": "A frame of a dense volume, 512^3 on the GPU and 256^3 on the CPU: ms"},
    )


def main():
    SCRATCH.mkdir(parents=True, exist_ok=True)
    device = default_context().devices[0]
    side, size, repeats = (
        (VOLUME_SIDE // 2, (640, 360), 5) if is_cpu(device) else (VOLUME_SIDE, (1920, 1080), 25)
    )
    publish("pictures", [ocean_table(size, repeats), volume_table(side, size, repeats)], device)


if __name__ == "__main__":
    main()
