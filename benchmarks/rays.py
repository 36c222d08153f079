"""Ray traversal against NanoVDB's firstActive, in kernel time.

Needs NanoVDB's headers (Debian's libnanovdb-dev, or a folder in CPATH), and nvcc on a GPU or g++ on a CPU.
"""

import ctypes
import functools
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array

import treeletcl as tcl
from benchmarks.report import SCRATCH, Table, publish
from benchmarks.scenes import TARGET_SCENES, VIEWS, camera_rays, scattered_rays, scene_file
from treeletcl.device import default_context, is_cpu
from treeletcl.sources import Array

HERE = Path(__file__).parent
REPEATS = 5


@functools.cache
def nanovdb(marches: bool = False) -> ctypes.CDLL:
    """Compile the peer for the default device, to find first hits or else to march."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    library = SCRATCH / f"nanovdb_rays_{marches:d}.so"
    if is_cpu(default_context().devices[0]):
        compiler = "g++ -march=native -fopenmp -fPIC"
    else:
        compiler = "nvcc -x cu -arch=native --use_fast_math -w -Xcompiler -fPIC"
    source = HERE / "peers" / "nanovdb_rays.cpp"
    options = ["-O3", "-std=c++17", "-shared", f"-DMARCH={marches:d}"]
    subprocess.run([*compiler.split(), *options, source, "-o", library], check=True)
    peer = ctypes.CDLL(str(library))
    array, handle = np.ctypeslib.ndpointer(flags="C"), ctypes.c_void_p
    peer.build.argtypes, peer.build.restype = [array, array, ctypes.c_long], handle
    peer.run.argtypes, peer.run.restype = (
        [handle, array, array, array, ctypes.c_long, ctypes.c_int],
        ctypes.c_double,
    )
    peer.release.argtypes = [handle]
    return peer


class NanoGrid:
    """A scene's voxels as a NanoVDB grid, in tree space. Given an attribute, its rays integrate that."""

    def __init__(self, path: Path, attribute: str | None = None) -> None:
        with tcl.open(path) as scene:
            coords = np.concatenate(
                [(v.coords - scene.info.corner).astype(np.int32) for v in scene.iter_voxels()]
            )
            values = scene.voxels().attributes[attribute] if attribute else np.ones(len(coords), np.float32)
        self._peer = nanovdb(True) if attribute else nanovdb()
        self._handle = self._peer.build(coords, values, len(coords))

    def trace(self, origins: Array, directions: Array) -> tuple[float, Array]:
        """Return the seconds of the fastest run, and each ray's time or sum."""
        times = np.empty(len(origins), np.float32)
        return self._peer.run(self._handle, origins, directions, times, len(times), REPEATS), times

    def __del__(self) -> None:
        self._peer.release(self._handle)


def trace(scene: tcl.Scene, origins: Array, directions: Array, tiled: bool) -> tuple[float, Array]:
    """Return the kernel seconds of the fastest run, and each ray's time. Tiles get the beam pre-pass."""
    source = (HERE / "rays.cl").read_text(encoding="utf-8")
    beams, nearest, count = scene.kernel(source, "beams"), scene.kernel(source, "nearest"), len(origins)
    rays = [pyopencl.array.to_device(scene.queue, array) for array in (origins, directions)]
    starts, times = (pyopencl.array.empty(scene.queue, size, np.float32) for size in (count // 64 + 1, count))
    seconds = []
    for _ in range(REPEATS):
        before = scene.stats.kernel_seconds
        if tiled:
            beams(count // 64, *rays, starts)
        nearest(count, *rays, starts if tiled else None, times)
        seconds.append(scene.stats.kernel_seconds - before)
    return min(seconds), times.get()


def main(names: list[str]) -> None:
    queue = cl.CommandQueue(default_context(), properties=cl.command_queue_properties.PROFILING_ENABLE)
    size = (1280, 720) if is_cpu(queue.device) else (3840, 2160)
    method = (
        "Millions of rays a second in kernel time, best of five, on the same voxels and the same arrays of "
        "rays. The coloured scene is resident, with page table and feedback on. NanoVDB 10's `firstActive` "
        "runs on CUDA with its best block size, or on OpenMP. It steps past voxels, so `Differ` gives the "
        "share of rays on which it is over 3 voxels from the exact hit. "
    )
    columns, plot = (
        ["Scene", "M voxels", "treeletcl", "NanoVDB", "Ratio", "Differ, %"],
        ["treeletcl", "NanoVDB"],
    )
    camera = Table(
        "Camera rays",
        method + f"{size[0]} x {size[1]} rays in 8 x 8 tiles at full detail, with the beam pre-pass counted.",
        [*columns, "Ratio with no pre-pass"],
        plot=plot,
        unit="M rays/s",
    )
    scattered = Table(
        "Scattered rays",
        "As for camera rays. The rays leave the camera rays' hits in random upward directions.",
        columns,
        plot=plot,
        unit="M rays/s",
    )
    nanovdb()
    with ThreadPoolExecutor(1 if is_cpu(queue.device) else None) as workers:
        grids = list(workers.map(lambda name: NanoGrid(scene_file(name)), names))
    for name, grid in zip(names, grids, strict=True):
        with tcl.open(scene_file(name), queue=queue) as scene:
            scene.preload()
            seen = camera_rays(scene, VIEWS[name], size)
            for table, (origins, directions) in ((camera, seen), (scattered, scattered_rays(scene, *seen))):
                rays = scene.to_tree(origins).astype(np.float32), directions
                ours, times = trace(scene, *rays, tiled=table is camera)
                theirs, their_times = grid.trace(*rays)
                differ = 100 * (1 - np.isclose(times, their_times, 0, 3).mean())
                millions = len(origins) / 1e6
                row = [
                    name,
                    scene.info.voxel_count / 1e6,
                    millions / ours,
                    millions / theirs,
                    theirs / ours,
                    differ,
                ]
                if table is camera:
                    plain, plain_times = trace(scene, *rays, tiled=False)
                    assert (plain_times == times).all(), "the beam changed an answer"
                    row.append(theirs / plain)
                table.rows.append(row)
    for table in (camera, scattered):
        mean = statistics.geometric_mean(float(row[4]) for row in table.rows if row[0] in TARGET_SCENES)
        table.rows.append(
            ["Geometric mean, without skull 2048", "", "", "", mean] + [""] * (len(table.columns) - 5)
        )
    publish("rays", [camera, scattered], queue.device)


if __name__ == "__main__":
    main(sys.argv[1:] or list(VIEWS))
