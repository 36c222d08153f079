"""Worlds: frames with instances that all move, a world of one scene, and rays beside OptiX.

A GPU gets a landscape of 270 M voxels, 10,000 instances and 1920 x 1080; a CPU gets less.
The peer needs `mitsuba`. An argument gives another side for the landscape.
"""

import importlib.util
import sys
import time

import numpy as np
import pyopencl as cl

import treeletcl as tcl
from benchmarks.flythrough import landscape_file, over_the_land
from benchmarks.rays import trace
from benchmarks.report import Table, publish
from treeletcl.opencl.device import default_context, is_cpu

FRAME_COUNT, POSE_COUNT = 120, 8


def models():
    """Four solid shapes of 32 voxels a side: a ball, a ring, a cross and a hut."""
    x, y, z = np.indices((32, 32, 32)) - 15.5
    shapes = [
        x**2 + y**2 + z**2 < 16**2,
        (np.hypot(x, y) - 11) ** 2 + z**2 < 5**2,
        np.sort(np.abs([x, y, z]), axis=0)[1] < 4,
        (np.abs(x) < np.minimum(12, 16 - z)) & ~((np.abs(x) < 4) & (z < -4)),
    ]
    colors = [(220, 70, 50), (240, 190, 60), (70, 130, 220), (230, 230, 220)]
    return [
        tcl.Voxels(coords - 16, color=np.uint8(np.multiply(color, 0.8 + coords[:, 2:] % 8 / 40)))
        for coords, color in zip(map(np.argwhere, shapes), colors, strict=True)
    ]


def poses(land, count):
    """Return (POSE_COUNT, count, 4, 4) transforms: models that tumble and circle above the whole land."""
    random, side = np.random.default_rng(0), land.info.bounds[1, 0]
    places = side * np.column_stack([random.random((count, 2)), np.ones(count)])
    places[:, 2] += random.uniform(20, 20 + side / 40, count) - land.cast(places, (0, 0, -1)).t.clip(0, side)
    tilts = np.linalg.qr(random.normal(size=(count, 3, 3)))[0] * random.uniform(0.5, 1.5, (count, 1, 1))
    transforms = np.tile(np.eye(4), (POSE_COUNT, count, 1, 1))
    for pose, angle in zip(transforms, np.arange(POSE_COUNT) * 2 * np.pi / POSE_COUNT, strict=True):
        cos, sin = np.cos(angle), np.sin(angle)
        pose[:, :3, :3] = np.array([(cos, -sin, 0), (sin, cos, 0), (0, 0, 1)]) @ tilts
        pose[:, :3, 3] = places + 10 * np.array([cos, sin, 0])
    return transforms


def add_models(world, transforms):
    """Give each model a share of the transforms, and return the indices in their order."""
    shares = np.array_split(transforms, 4)
    return np.concatenate([world.add_many(*pair).indices for pair in zip(models(), shares, strict=True)])


def frame_milliseconds(scene, cameras, size, move=lambda number: None):
    """Return the median and the 99th percentile of a flight's second round, and the kernels' share."""
    renderer, times = tcl.Renderer(scene, size), []
    for number, camera in enumerate(2 * list(cameras)):
        if number == len(cameras):
            times, before = [], scene.stats.kernel_seconds
        started = time.perf_counter()
        move(number)
        assert renderer.step(camera).color.size
        times.append(1000 * (time.perf_counter() - started))
    return [*np.percentile(times, (50, 99)), 1000 * (scene.stats.kernel_seconds - before) / len(times)]


def frames(path, queue, size, count):
    table = Table(
        "Frames of a world",
        f"Milliseconds for `step` at {size[0]} x {size[1]}, lit, with the colours brought to the host, "
        f"on the second round of the fly-through of `{path.stem}` in a 1 GiB pool. "
        "The instances, of four models 32 voxels a side, then join that world for two more rounds. Each "
        "frame gives them all new transforms with `world.move`, which is counted. `Host` is that call and "
        "all the work that follows from it, timed apart.",
        ["What is drawn", "Median", "99th percentile", "Tracing kernels", "Host, for the moves"],
    )
    with tcl.open(path, queue=queue) as land:
        cameras, transforms = over_the_land(land, FRAME_COUNT), poses(land, count)
    # Those calls load much of the land. The scene must start with an empty pool, as the world does.
    with tcl.open(path, queue=queue) as land:
        table.rows.append(["The landscape as a scene", *frame_milliseconds(land, cameras, size), ""])
    with tcl.World(queue=queue) as world:
        world.add(path)
        table.rows.append(["A world of that scene", *frame_milliseconds(world, cameras, size), ""])
        indices = add_models(world, transforms[0])

        def move(number):
            world.move(indices, transforms[number % POSE_COUNT])

        row, times = frame_milliseconds(world, cameras, size, move), []
        for number in range(50):
            queue.finish()
            started = time.perf_counter()
            move(number)
            assert world.queue  # Any use brings the device up to date.
            times.append(1000 * (time.perf_counter() - started))
        table.rows.append([f"With {count:,} instances that all move", *row, np.median(times)])
    return table


def tiled(camera, size):
    """A camera's rays in 8 x 8 tiles."""
    shape = size[1] // 8, 8, size[0] // 8, 8, 3
    return [array.reshape(shape).swapaxes(1, 2).reshape(-1, 3) for array in camera.rays(size, "z")]


def rays(queue, size, count):
    table = Table(
        "Rays in a world",
        f"Millions of rays a second in kernel time, best of five, at full detail, on {count:,} tumbled "
        "instances of those models in a cloud. OptiX runs through Mitsuba 3 on instances of their exposed "
        "faces, with the same rays. Camera rays come in 8 x 8 tiles, with the beam pre-pass counted; "
        "scattered rays leave their hits in random directions. `Differ` is the share of rays whose times "
        "differ by more than 0.05 voxels.",
        ["Rays", "Hit, %", "treeletcl", "OptiX", "Ratio", "Differ, %"],
        summary={
            "treeletcl": "Rays among 10,000 instances, in kernel time: M rays/s",
            "Ratio": "The same: times as fast as OptiX",
        },
    )
    random, extent = np.random.default_rng(1), 100 * np.cbrt(count) * np.array([2, 2, 0.25])
    transforms = np.tile(np.eye(4), (count, 1, 1))
    transforms[:, :3, :3] = np.linalg.qr(random.normal(size=(count, 3, 3)))[0]
    transforms[:, :3, 3] = extent * random.random((count, 3))
    peer = None
    if importlib.util.find_spec("mitsuba"):
        from benchmarks.peers.optix_instances import OptixWorld

        peer = OptixWorld(
            zip((model.coords for model in models()), np.array_split(transforms, 4), strict=True)
        )
    with tcl.World(queue=queue) as world:
        add_models(world, transforms)
        world.preload()
        seen = tiled(tcl.Camera(extent * (0.1, 0.1, 1.3), extent * (0.35, 0.35, 0.4), fov=50), size)
        hits = world.cast(*seen)
        starts = (seen[0] + seen[1] * hits.t.clip(0, 1e9)[:, None] + 0.01 * hits.normal)[hits.hit]
        ways = random.normal(size=starts.shape)
        ways *= np.sign((ways * hits.normal[hits.hit]).sum(axis=1, keepdims=True))
        ways /= np.linalg.norm(ways, axis=1, keepdims=True)
        for name, (origins, directions) in {"Camera": seen, "Scattered": (starts, ways)}.items():
            own = world.to_tree(origins).astype(np.float32), directions.astype(np.float32)
            seconds, times = trace(world, *own, tiled=name == "Camera")
            row = [name, 100 * np.isfinite(times).mean(), len(times) / seconds / 1e6, "", "", ""]
            if peer:
                theirs, their_times = peer.trace(origins, directions)
                differ = 100 * (1 - np.isclose(times * world.info.voxel_size, their_times, 0, 0.05).mean())
                row[3:] = len(times) / theirs / 1e6, theirs / seconds, differ
            table.rows.append(row)
    return table


def main():
    queue = cl.CommandQueue(default_context(), properties=cl.command_queue_properties.PROFILING_ENABLE)
    side, size, count = (2048, (640, 360), 1000) if is_cpu(queue.device) else (14336, (1920, 1080), 10_000)
    side = int(sys.argv[1]) if sys.argv[1:] else side
    publish(
        "worlds", [frames(landscape_file(side), queue, size, count), rays(queue, size, 10_000)], queue.device
    )


if __name__ == "__main__":
    main()
