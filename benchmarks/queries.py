"""The scene's calls from Python, NumPy to NumPy: cast, streaming, opening. On a CPU the peer is Embree.

Embree needs Open3D (``pip install open3d-cpu``); without it that column is left out.
"""

import importlib.util
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array

import treeletcl as tcl
from benchmarks.rays import REPEATS, NanoGrid
from benchmarks.report import Table, best_seconds, median_seconds, publish, run_command
from benchmarks.scenes import TARGET_SCENES, VIEWS, camera_rays, scattered_rays, scene_file
from treeletcl.device import is_cpu, resolve_queue
from treeletcl.sources import Array

MANY = 10_000_000
EMBREE_VOXELS = 20_000_000
"""Above this, the exposed faces and their tree outgrow a machine of 24 GiB."""


def fastest(work: Callable[[], object]) -> float:
    """Time as NanoVDB's driver does."""
    return min(timeit.repeat(work, number=1, repeat=REPEATS))


def exposed_faces(scene: tcl.Scene) -> tuple[Array, Array]:
    """Return the vertices, in tree space, and the triangles of the faces between voxels and empty space."""
    coords, side = scene.voxels().coords - scene.info.corner + 1, 4**scene.info.depth + 3
    strides = np.array([side * side, side, 1])
    keys = np.sort(coords @ strides)
    vertices, triangles = [], []
    for axis, step in np.ndindex(3, 2):
        neighbours = keys + (2 * step - 1) * strides[axis]
        exposed = (
            keys[keys.take(keys.searchsorted(neighbours), mode="clip") != neighbours] + step * strides[axis]
        )
        u, v = np.delete(strides, axis)
        corners, quads = np.unique(exposed[:, None] + [0, u, u + v, v], return_inverse=True)
        triangles.append(quads.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3) + sum(map(len, vertices)))
        vertices.append(corners[:, None] // strides % side - 1)
    return np.concatenate(vertices).astype(np.float32), np.concatenate(triangles).astype(np.uint32)


def embree(scene: tcl.Scene) -> Callable[[Array, Array], float]:
    """Put the scene's exposed faces in Open3D's RaycastingScene; return its timer for rays in tree space."""
    import open3d

    peer = open3d.t.geometry.RaycastingScene()
    peer.add_triangles(*map(open3d.core.Tensor, exposed_faces(scene)))
    return lambda *rays: fastest(partial(peer.cast_rays, open3d.core.Tensor(np.hstack(rays))))


def against_peers(queue: cl.CommandQueue, names: list[str]) -> list[Table]:
    method = (
        "Millions of rays a second through `scene.cast` on float32 arrays, resident, colours included. "
        "Embree is Open3D's `RaycastingScene.cast_rays` on the exposed faces, left out above 20 M voxels "
        "for want of memory. NanoVDB is its bare loop. Each is the best of five."
    )
    columns = ["Scene", "treeletcl", "Embree", "NanoVDB", "Against Embree", "Against NanoVDB"]
    tables = [
        Table(f"`cast` of {kind} rays", method, columns, plot=columns[1:4], unit="M rays/s")
        for kind in ("camera", "scattered")
    ]
    for name in names:
        grid = NanoGrid(scene_file(name))
        with tcl.open(scene_file(name), queue=queue) as scene:
            scene.preload()
            fits = importlib.util.find_spec("open3d") and scene.info.voxel_count < EMBREE_VOXELS
            time_embree = embree(scene) if fits else None
            seen = camera_rays(scene, VIEWS[name], (1280, 720))
            for table, rays in zip(tables, (seen, scattered_rays(scene, *seen)), strict=True):
                millions, in_tree = len(rays[0]) / 1e6, (scene.to_tree(rays[0]).astype(np.float32), rays[1])
                ours = millions / fastest(partial(scene.cast, *rays))
                nano = millions / grid.trace(*in_tree)[0]
                other = millions / time_embree(*in_tree) if time_embree else 0
                table.rows.append([name, ours, other or "", nano, ours / other if other else "", ours / nano])
            del time_embree
    for table in tables:
        ratios = ([float(row[column]) for row in table.rows if row[column]] for column in (4, 5))
        table.rows.append(
            ["Geometric mean", "", "", "", *(statistics.geometric_mean(r) if r else "" for r in ratios)]
        )
    return tables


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
    )
    repeats = 1 if is_cpu(queue.device) else 3
    for name in names:
        with tcl.open(scene_file(name), queue=queue) as scene:
            scene.preload()
            rays = scattered_rays(scene, *camera_rays(scene, VIEWS[name], (1280, 720)), MANY)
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
    tables = against_peers(queue, names) if is_cpu(queue.device) else []
    publish(
        "queries", [*tables, large_casts(queue, names), loading(queue, [*names, "features"])], queue.device
    )


if __name__ == "__main__":
    main(sys.argv[1:] or TARGET_SCENES)
