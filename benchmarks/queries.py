"""The scene's calls from Python: large casts, streaming and opening."""

import sys
import time
import timeit
from functools import partial
from pathlib import Path

import pyopencl as cl
import pyopencl.array

import treeletcl as tcl
from benchmarks.report import Table, best_seconds, median_seconds, publish, run_command
from benchmarks.scenes import chosen_cameras, row_rays, scattered_rays, scene_file
from treeletcl.opencl.device import is_cpu, resolve_queue

MANY = 10_000_000
SIZE = 1280, 720


def large_casts(queue: cl.CommandQueue, names: list[str]) -> Table:
    table = Table(
        "10 M scattered rays, and one",
        "float32 rays, NumPy to NumPy unless it says device arrays. The last columns are for one cast "
        "through a cold pool of a tenth of the file: its loads over the scene's treelets, and its rate.",
        [
            "Scene",
            "`cast`, M rays/s",
            "`cast` on device arrays, M rays/s",
            "`occluded`, M rays/s",
            "`lookup`, M/s",
            "`cast` of one ray, us",
            "Pool of 10%: loads a treelet",
            "Pool of 10%: M rays/s",
        ],
        summary={
            "`cast`, M rays/s": "`cast` of 10 M scattered rays, NumPy to NumPy: M rays/s",
            "`cast` on device arrays, M rays/s": "The same on device arrays: M rays/s",
            "Pool of 10%: M rays/s": "The same from NumPy, cold, with a pool of 10% of the file: M rays/s",
            "`cast` of one ray, us": "`cast` of one ray: microseconds",
            "`lookup`, M/s": "`lookup`: M voxels/s",
        },
    )
    repeats = 1 if is_cpu(queue.device) else 3
    for name in names:
        with tcl.open(scene_file(name), queue=queue) as scene:
            scene.preload()
            rays = scattered_rays(scene, *row_rays(scene, chosen_cameras(scene, SIZE)[1], SIZE), MANY)
            on_device = [pyopencl.array.to_device(queue, array) for array in rays]
            works = [
                partial(scene.cast, *rays),
                partial(scene.cast, *on_device),
                partial(scene.occluded, *rays),
            ]
            works.append(partial(scene.lookup, scene.cast(*rays).voxel))
            rates = [MANY / 1e6 / median_seconds(work, repeats) for work in works]
            one = median_seconds(partial(scene.cast, rays[0][:1], rays[1][:1]), 500)
        with tcl.open(scene_file(name), max(scene.info.file_bytes // 10, 80_000), queue) as scene:
            start = time.perf_counter()
            scene.cast(*rays)
            rate = MANY / 1e6 / (time.perf_counter() - start)
            table.rows.append([name, *rates, one * 1e6, scene.stats.loads / scene.info.treelet_count, rate])
    return table


def preload_rate(path: Path, queue: cl.CommandQueue, queried: bool) -> float:
    with tcl.open(path, queue=queue) as scene:
        if queried:
            scene.lookup([(0, 0, 0)])
        before, seconds = scene.stats.bytes_uploaded, timeit.timeit(scene.preload, number=1)
        return (scene.stats.bytes_uploaded - before) / seconds / 1e9


def loading(queue: cl.CommandQueue, names: list[str]) -> Table:
    table = Table(
        "Opening and loading",
        "With the file in the page cache and the device up. `preload` reads, checks, uploads and links every "
        "treelet: in the file's order into an empty pool, and level by level after a query. It is the best "
        "of three, which leaves out what a process pays once: building kernels and pinning the chunks that "
        "loads pass through. `open` is with the default budget, its pool allocated, and includes closing.",
        [
            "Scene",
            "File, MB",
            "Bytes a voxel",
            "Fill, %",
            "`open`, ms",
            "`preload`, GB/s",
            "`preload` after a query, GB/s",
            "`voxels`, M/s",
            "`treeletcl info`, ms",
            "`treeletcl verify`, s",
        ],
        summary={"`preload`, GB/s": "`preload` from the system's page cache: GB/s"},
    )
    for name in names:
        path = scene_file(name)
        rates = [max(preload_rate(path, queue, queried) for _ in range(3)) for queried in (False, True)]
        with tcl.open(path) as scene:
            start, info = time.perf_counter(), scene.info
            listing = sum(map(len, scene.iter_voxels())) / (time.perf_counter() - start) / 1e6
        opening = median_seconds(lambda path=path: tcl.open(path, queue=queue).close())
        describing = best_seconds(partial(run_command, "info", path))
        verifying = timeit.timeit(partial(run_command, "verify", path), number=1)
        size = [info.file_bytes / 1e6, info.file_bytes / info.voxel_count, 100 * info.fill]
        table.rows.append([name, *size, opening * 1e3, *rates, listing, describing * 1e3, verifying])
    return table


def main(names: list[str]) -> None:
    queue = resolve_queue()
    publish("queries", [large_casts(queue, names), loading(queue, [*names, "features"])], queue.device)


if __name__ == "__main__":
    main(sys.argv[1:] or ["terrain", "spheres", "lidar", "room"])
