"""Frames that never wait: flights through scenes ten times the pool, the first frame, and each shading mode.

A GPU gets scenes of 250 M voxels and more at 1920 x 1080; a CPU gets smaller ones, and the viewer's rate.
"""

import importlib.util
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import treeletcl as tcl
from benchmarks.report import SAMPLES, SCRATCH, Table, median_seconds, publish
from treeletcl.builder.landscape import landscape
from treeletcl.opencl.device import default_context, is_cpu
from treeletcl.render.camera import heading
from treeletcl.render.style import SHADINGS

POOL_SHARE = 0.099
CHECK_EVERY = 20
NO_KERNEL_CACHES = {"PYOPENCL_NO_CACHE": "1", "CUDA_CACHE_DISABLE": "1", "POCL_KERNEL_CACHE": "0"}


def over_the_land(scene, count):
    """A loop from the lakes up to the peaks and back, a twenty-fifth of the map's side above the ground."""
    side = scene.info.bounds[1, 0]
    turns = np.linspace(0, 2 * np.pi, 17)
    stops = side * np.stack([0.5 + 0.3 * np.sin(turns), 0.4 - 0.33 * np.cos(turns), np.ones(17)], axis=1)
    stops[:, 2] += side / 25 - scene.cast(stops, (0, 0, -1)).t
    targets = 0.6 * np.roll(stops[:-1], -2, axis=0) + 0.4 * side * np.array([0.5, 0.55, 0.01])
    return tcl.camera_path([tcl.Camera(eye, targets[i % 16], fov=50) for i, eye in enumerate(stops)], count)


def around_the_model(scene, count):
    """Once round, from a view of all of it to a close one and out again."""
    info, shares = scene.info, np.linspace(0, 1, count)
    middle, radius = info.bounds.mean(axis=0), np.linalg.norm(np.ptp(info.bounds, axis=0)) / 2
    distances = radius * (1.4 + 0.55 * np.cos(2 * np.pi * shares))
    return [
        tcl.Camera(middle + distance * heading(360 * share, 15, info.up), middle, fov=50)
        for share, distance in zip(shares, distances, strict=True)
    ]


def landscape_file(side):
    """Return the file of a landscape, building it the first time."""
    return built_once(f"landscape {side}", landscape(side, 4), memory="8 GiB")


def built_once(name, source, **options):
    if not (path := SCRATCH / f"{name}.tlt").exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        tcl.build(source, path, **options)
    return path


def open_small(path):
    return tcl.open(path, int(path.stat().st_size * POOL_SHARE))


def current_mib():
    """Return the memory that this process has resident now. `report.resident_mib` gives its peak."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def forget(path):
    """Have the system drop a file's pages."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_frame(path, camera, size):
    started = time.perf_counter()
    with open_small(path) as scene:
        assert tcl.Renderer(scene, size).render(camera).color.size
        return 1000 * (time.perf_counter() - started)


def measure_start(path, cameras, size):
    """In a new process: milliseconds to a complete frame, and the memory that a flight adds."""
    forget(path)
    cold = first_frame(path, cameras[0], size)
    with tcl.open(path) as scene:
        views = cameras[0], tcl.Camera.framing(scene)
    warm = [np.median([first_frame(path, view, size) for _ in range(3)]) for view in views]
    before = current_mib()
    with open_small(path) as scene:
        renderer = tcl.Renderer(scene, size)
        for camera in cameras[::4]:
            assert renderer.step(camera).color.size
        return [*warm, cold, scene.stats.device_bytes / 2**20, current_mib() - before]


def fly(path, cameras, size):
    """Return the figures of one flight. It starts from a settled frame."""
    times, coarseness, shown = [], [], []
    with open_small(path) as scene:
        renderer = tcl.Renderer(scene, size)
        while not (frame := renderer.step(cameras[0])).settled:
            assert frame.color.size
        uploaded = scene.stats.bytes_uploaded
        for index, camera in enumerate(cameras[1:]):
            started = time.perf_counter()
            frame = renderer.step(camera)
            color = frame.color
            times.append(1000 * (time.perf_counter() - started))
            coarseness.append(frame.coarseness)
            if index % CHECK_EVERY == CHECK_EVERY - 1:
                shown.append((camera, color[::4, ::4].astype(np.int16), frame.depth[::4, ::4].copy()))
        uploaded = (scene.stats.bytes_uploaded - uploaded) / 2**20 / len(times)
    shares = []
    with tcl.open(path) as scene:
        renderer = tcl.Renderer(scene, size, samples=1)
        for camera, color, depth in shown:
            frame = renderer.render(camera)
            is_same = (depth == frame.depth[::4, ::4]) & (
                np.abs(color - frame.color[::4, ::4]).max(axis=2) <= 8
            )
            shares.append(100 * is_same[np.isfinite(depth)].mean())
    return [
        *np.percentile(times, [50, 99]),
        np.mean(shares),
        np.median(coarseness),
        max(coarseness),
        uploaded,
    ]


def shading_table(path, camera, sizes):
    table = Table(
        "One sample in each shading mode",
        "Milliseconds for `render` of one sample of the landscape, resident, with the colours on the host.",
        ["shading", *(f"{width} x {height}" for width, height in sizes)],
        summary={},
    )
    styles = {name: {"shading": name} for name in SHADINGS} | {
        "lit, no shadows or occlusion": {"shadows": False, "occlusion": False},
        "lit, full detail": {"lod": 0},
        "lit, by height": {"attribute": "height"},
    }
    with tcl.open(path) as scene:
        for name, style in styles.items():
            renderers = (tcl.Renderer(scene, size, samples=1, **style) for size in sizes)
            table.rows.append(
                [name, *(1000 * median_seconds(lambda r=r: r.render(camera).color, 3) for r in renderers)]
            )
    return table


def viewer_row(path, cameras):
    from rendercanvas.offscreen import RenderCanvas

    with open_small(path) as scene:
        viewer, times = tcl.Viewer(scene, camera=cameras[0], canvas=RenderCanvas(size=(1280, 720))), []
        for camera in cameras:
            started = time.perf_counter()
            viewer.controls.camera = camera
            viewer.canvas.draw()
            times.append(time.perf_counter() - started)
        return [*(1 / np.percentile(times[10:], [50, 95])), "{} x {}".format(*viewer.frame.size)]


def main():
    device = default_context().devices[0]
    sides, resolution, size, count = (
        ((3072,), 2048, (640, 360), 200) if is_cpu(device) else ((14336, 32768), 8192, (1920, 1080), 1200)
    )
    flights = Table(
        "Flying through a pool a tenth of the file's size",
        "`step` with shadows and ambient occlusion, timed until the colours are on the host: 1,200 frames "
        "of 1920 x 1080 on the GPU, and 200 of 640 x 360 on the CPU. A pixel is at full detail if "
        "`render` gives it the same depth, and the same colour to within 8 of 255.",
        [
            "scene",
            "M voxels",
            "file MiB",
            "median ms",
            "99th percentile ms",
            "% at full detail",
            "median coarseness",
            "most coarseness",
            "MiB uploaded a frame",
        ],
        omit=["median coarseness", "most coarseness"],
    )
    starts = Table(
        "From `open` to a complete frame",
        "All 8 samples of the flight's first view, or of `Camera.framing`, with the same pool. "
        "Cold is a new process with no kernel caches, after the system was told to drop the file's pages. "
        "Host memory is what opening and a flight add.",
        ["scene", "warm ms", "warm ms, overview", "cold ms", "pool MiB", "host MiB"],
        summary={
            "warm ms": "From `open` to a complete frame of 8 samples, with that pool: ms",
            "cold ms": "The same with no kernel cache and a cold file: ms",
        },
    )
    viewers = Table(
        "The viewer while it moves",
        "The same flights in a 1280 x 720 viewer that draws off screen, scaling and text included.",
        ["scene", "median frames a second", "5th percentile", "last size"],
        summary={"median frames a second": "The viewer on those flights, at 1280 x 720: frames/s"},
    )
    scenes = {f"landscape {side}": (landscape_file(side), over_the_land) for side in sides}
    if (skull := SAMPLES / "obj" / "skull.obj").is_file():
        scenes["skull"] = built_once(f"skull {resolution}", skull, resolution=resolution), around_the_model
    shadings = None
    for name, (path, route) in scenes.items():
        with tcl.open(path) as scene:
            cameras, info = route(scene, count), scene.info
        flights.rows.append(
            [name, info.voxel_count / 1e6, info.file_bytes / 2**20, *fly(path, cameras, size)]
        )
        if shadings:
            continue
        shadings = shading_table(path, cameras[0], [(size[0] * n // 2, size[1] * n // 2) for n in (1, 2, 4)])
        if importlib.util.find_spec("rendercanvas"):
            viewers.rows.append([name, *viewer_row(path, cameras)])
        with (
            mock.patch.dict(os.environ, NO_KERNEL_CACHES),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            starts.rows.append([name, *process.submit(measure_start, path, cameras, size).result()])
    publish("flythrough", [table for table in (flights, starts, viewers, shadings) if table.rows], device)


if __name__ == "__main__":
    main()
