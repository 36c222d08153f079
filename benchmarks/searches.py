"""`integrate`, `cast_all` and `nearest` against their peers.

On a CPU, SciPy, pykdtree, Open3D and voxcity run in the Python that TREELETCL_PEERS_PYTHON names, or else in
this one. NanoVDB needs what benchmarks/rays.py says.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array

import treeletcl as tcl
from benchmarks.rays import REPEATS, NanoGrid
from benchmarks.report import Table, publish
from benchmarks.scenes import VIEWS, camera_rays, exposed_faces, spheres, terrain
from treeletcl.arrays.types import Array
from treeletcl.opencl.device import default_context, is_cpu

PEERS = Path(__file__).parent / "peers" / "searches.py"


def fastest(work: Callable[[], object]) -> float:
    """On a CPU, time all threads together. The rate is then one core's, whatever else is running."""
    timer = time.process_time if is_cpu(default_context().devices[0]) else time.perf_counter
    return min(timeit.repeat(work, timer=timer, number=1, repeat=REPEATS))


def peer(name: str, **arrays: Array) -> tuple[float, Array]:
    """Return a peer's seconds and its answers."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "job.npz"), **arrays)
        python = os.environ.get("TREELETCL_PEERS_PYTHON", sys.executable)
        environment = os.environ | {"OMP_WAIT_POLICY": "passive"}  # Spinning threads would count against it.
        seconds = float(subprocess.check_output([python, PEERS, name, path], env=environment))
        return seconds, np.load(path.with_suffix(".npy"))


@contextmanager
def resident(queue: cl.CommandQueue, coords: Array, **attributes: Array) -> Iterator[tcl.Scene]:
    with tempfile.TemporaryDirectory() as folder:
        tcl.build(tcl.Voxels(coords, **attributes), Path(folder, "a.tlt"), progress=False)
        with tcl.open(Path(folder, "a.tlt"), queue=queue) as scene:
            scene.preload()
            yield scene


def kernel_seconds(scene: tcl.Scene, work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        before = scene.stats.kernel_seconds
        work()
        times.append(scene.stats.kernel_seconds - before)
    return min(times)


def on_device(scene: tcl.Scene, *arrays: Array) -> list[pyopencl.array.Array]:
    return [pyopencl.array.to_device(scene.queue, np.ascontiguousarray(array)) for array in arrays]


def city() -> Array:
    """The density of 512 x 512 x 64 voxels: inf in the ground and 400 buildings, 0.3 in 2000 trees."""
    random, density = np.random.default_rng(0), np.zeros((512, 512, 64), np.float32)
    crown = np.linalg.norm(np.indices((9, 9, 9)) - 4, axis=0) < 4.4
    for x, y, z in random.integers((0, 0, 4), (503, 503, 9), (2000, 3)):
        density[x : x + 9, y : y + 9, z : z + 9][crown] = 0.3
    for x, y, width, depth, height in random.integers((0, 0, 8, 8, 6), (490, 490, 22, 22, 60), (400, 5)):
        density[x : x + width, y : y + depth, :height] = np.inf
    density[:, :, 0] = np.inf
    return density


def clouds(side: int = 256) -> Array:
    """Smooth density, different in every voxel, in a fifth of a cube."""
    x, y, z = np.ix_(*[np.arange(side, dtype=np.float32) * (256 / side)] * 3)
    field = np.sin(x / 17 + np.cos(z / 23)) * np.cos(y / 13) + np.sin(z / 19 + y / 41) * np.cos(x / 29)
    return np.maximum(field - 0.62, 0)


def sky_rays(density: Array, count: int) -> tuple[Array, Array]:
    """Rays from eye level in the streets, 256 from each place, to a sky that is divided evenly."""
    places = np.argwhere(density[:, :, 2] == 0)
    places = places[np.linspace(0, len(places) - 1, count // 256).astype(int)]
    up, angle = (np.arange(256) + 0.5) / 256, np.arange(256) * 2.39996 + 0.1
    sky = np.column_stack([np.sqrt(1 - up**2) * np.cos(angle), np.sqrt(1 - up**2) * np.sin(angle), up])
    origins = np.column_stack([places + 0.5, np.full(len(places), 2.5)]).repeat(256, axis=0)
    return np.float32(origins), np.float32(np.tile(sky, (len(places), 1)))


def integrating(queue: cl.CommandQueue) -> Table:
    table = Table(
        "`integrate`",
        "Millions of float32 rays a second, resident. CPU rates in these tables are for a second of one "
        "core's time, summed over all threads. The city is 512 x 512 x 64, with rays from its streets to the"
        " sky. The clouds fill a fifth of 256^3 voxels, with a camera's rays. On a GPU, the peer is "
        "NanoVDB's HDDA over a float grid, in kernel time on both sides. On a CPU it is the fast sky view "
        "routine of voxcity 1.8, against the call from NumPy. All stop at the first building. `occluded` "
        "stops at the first voxel of any kind, and so bounds the rate.",
        ["Scene", "treeletcl", "`occluded`", "Peer", "Ratio"],
        summary={
            "treeletcl": "`integrate`: M rays/s (GPU: kernel time; CPU: for one core)",
            "Ratio": "`integrate`: times as fast as NanoVDB's HDDA (GPU) or voxcity (CPU)",
        },
    )
    size = (640, 480) if is_cpu(queue.device) else (3840, 2160)
    for name, density in (("city", city()), ("clouds", clouds())):
        with resident(queue, np.argwhere(density), density=density[density > 0]) as scene:
            is_city = name == "city"
            rays = (
                sky_rays(density, size[0] * size[1])
                if is_city
                else camera_rays(scene, VIEWS["spheres"], size)
            )
            millions, sums, theirs = len(rays[0]) / 1e6, scene.integrate(*rays, "density"), 0.0
            if is_cpu(queue.device):
                ours = fastest(partial(scene.integrate, *rays, "density"))
                first = fastest(partial(scene.occluded, *rays))
                if is_city:
                    theirs, passed = peer("voxcity", density=density, rays=np.hstack(rays))
                    assert np.isclose(passed, np.exp(-sums), atol=0.011).mean() > 0.9, "voxcity differs"
            else:
                arrays = on_device(scene, *rays)
                ours = kernel_seconds(scene, partial(scene.integrate, *arrays, "density"))
                first = kernel_seconds(scene, partial(scene.occluded, *arrays))
                theirs, others = NanoGrid(scene.path, "density").trace(
                    np.float32(scene.to_tree(rays[0])), rays[1]
                )
                assert np.isclose(others, sums, rtol=0.05, atol=0.05).mean() > 0.9, "NanoVDB differs"
        against = [millions / theirs, theirs / ours] if theirs else ["", ""]
        table.rows.append([name, millions / ours, millions / first, *against])
    return table


def listing(queue: cl.CommandQueue) -> Table:
    table = Table(
        "`cast_all`",
        "Millions of a camera's float32 rays a second, NumPy to NumPy. Open3D's "
        "`list_intersections` (Embree) lists the exposed faces that each crosses; its build isn't counted.",
        ["Scene", "Rows a ray", "treeletcl", "Open3D", "Faces a ray", "Ratio"],
        summary={
            "treeletcl": "`cast_all`, NumPy to NumPy: M rays/s (CPU: for one core)",
            "Ratio": "`cast_all`: times as fast as Open3D's `list_intersections`",
        },
    )
    for name, coords in (("terrain", terrain(1024)), ("spheres", spheres(200, 500))):
        with resident(queue, coords, label=np.uint8(coords.sum(axis=1) % 251)) as scene:
            rays = camera_rays(scene, VIEWS[name], (640, 480) if is_cpu(queue.device) else (1920, 1080))
            millions, rows = len(rays[0]) / 1e6, np.diff(scene.cast_all(*rays).offsets)
            row = [name, rows.mean(), millions / fastest(partial(scene.cast_all, *rays)), "", "", ""]
            if is_cpu(queue.device):
                vertices, triangles = exposed_faces(scene)
                in_tree = np.float32(np.hstack([scene.to_tree(rays[0]), rays[1]]))
                seconds, faces = peer("open3d", vertices=vertices, triangles=triangles, rays=in_tree)
                assert ((faces > 0) == (rows > 0)).mean() > 0.999, "Open3D hits with other rays"
                row[3:] = millions / seconds, faces.mean(), row[2] * seconds / millions
            table.rows.append(row)
    return table


def near(queue: cl.CommandQueue) -> Table:
    table = Table(
        "`nearest`",
        "Millions of float32 points a second, in random order, above a 2048 terrain of 4.5 M voxels with a "
        "label each. The k-d trees hold the voxels' centres, and their build is not counted.",
        ["voxels away", "From NumPy", "On device arrays", "cKDTree", "pykdtree", "Against the faster"],
        summary={
            "From NumPy": "`nearest`: M points/s (CPU: for one core)",
            "Against the faster": "`nearest`: times as fast as the faster of SciPy and pykdtree",
        },
    )
    coords, random = terrain(2048), np.random.default_rng(0)
    with resident(queue, coords, label=np.uint8(coords.sum(axis=1) % 251)) as scene:
        for height in (2, 10, 50):
            count = 400_000 // height if is_cpu(queue.device) else 8_000_000
            points = (
                coords[random.integers(0, len(coords), count)] + random.random((count, 3)) + (0, 0, height)
            )
            points = np.float32(points)
            rates = [
                count / 1e6 / fastest(partial(scene.nearest, a)) for a in (points, *on_device(scene, points))
            ]
            others = []
            for name in ("scipy", "pykdtree") if is_cpu(queue.device) else ():
                seconds, distances = peer(name, centers=np.float32(coords + 0.5), points=points)
                assert (np.abs(distances - 0.43 - scene.nearest(points).distance) < 0.44).all()
                others.append(count / 1e6 / seconds)
            table.rows.append(
                [str(height), *rates, *([*others, rates[0] / max(others)] if others else [""] * 3)]
            )
    return table


def main() -> None:
    queue = cl.CommandQueue(default_context(), properties=cl.command_queue_properties.PROFILING_ENABLE)
    publish("searches", [integrating(queue), listing(queue), near(queue)], queue.device)


if __name__ == "__main__":
    main()
