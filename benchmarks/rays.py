"""First hits: kernel time against NanoVDB and OptiX on a GPU, and `cast` against Embree on a CPU.

Needs NanoVDB's headers (Debian's libnanovdb-dev, or a folder in CPATH), and nvcc on a GPU or g++ on a CPU.
Mitsuba (OptiX) or Open3D (Embree) runs in the Python that TREELETCL_PEERS_PYTHON names, or else in this one.
"""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array

import treeletcl as tcl
from benchmarks.report import SCRATCH, Cell, Table, publish
from benchmarks.scenes import (
    RAY_SCENES,
    chosen_cameras,
    exposed_faces,
    in_tiles,
    row_rays,
    scattered_rays,
    scene_file,
)
from treeletcl.arrays.types import Array
from treeletcl.opencl.device import default_context, is_cpu

KINDS = "Camera", "Scattered"
HERE = Path(__file__).parent
REPEATS = 5
START_BYTES = 72
"""The size of ``tcl_start`` in a world, which is the larger."""
GPU_METHOD = (
    "Kernel time on resident scenes, with page table and feedback on, best of five. Ranges are over three "
    "cameras that `find_view` chooses: its own, that from a third of the distance, and a low one from "
    "behind. 3840 x 2160 camera rays go in 8 x 8 tiles, with the beam pre-pass counted. Scattered rays "
    "leave their hits in random upward directions. NanoVDB 10's `firstActive` runs on CUDA with its best "
    "block size, and steps past some voxels. OptiX traces the exposed faces through Mitsuba 3, on a GPU "
    "with no ray-tracing cores."
)
CPU_METHOD = (
    "1280 x 720 float32 rays in row order, NumPy to NumPy, colours included. Embree is Open3D's `cast_rays`"
    " on the exposed faces, and NanoVDB its bare `firstActive` loop on OpenMP. Cameras as above."
)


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


def triangle_peer(name: str, mesh: Path, rays: list[Path]) -> Array:
    """Return the seconds and the hits of Embree or OptiX for each file of rays; NaN if it can't run."""
    python = os.environ.get("TREELETCL_PEERS_PYTHON", sys.executable)
    command = [python, HERE / "peers" / "triangle_rays.py", name, mesh, *rays]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    return np.full((len(rays), 2), np.nan) if done.returncode else np.loadtxt(done.stdout.splitlines())


def trace(
    scene: tcl.Scene, origins: Array, directions: Array, tiled: bool, kernel: str = "nearest"
) -> tuple[float, Array]:
    """Return the kernel seconds of the fastest run, and each ray's time. Tiles get the beam pre-pass."""
    source, count = (HERE / "rays.cl").read_text(encoding="utf-8"), len(origins)
    beams, nearest = scene.kernel(source, "beams"), scene.kernel(source, kernel)
    on_device = [pyopencl.array.to_device(scene.queue, array) for array in (origins, directions)]
    starts = cl.Buffer(scene.queue.context, cl.mem_flags.READ_WRITE, (count // 64 + 1) * START_BYTES)
    times = pyopencl.array.empty(scene.queue, count, np.float32)
    seconds = []
    for _ in range(REPEATS):
        before = scene.stats.kernel_seconds
        if tiled:
            beams(count // 64, *on_device, starts)
        nearest(count, *on_device, starts if tiled else None, times)
        seconds.append(scene.stats.kernel_seconds - before)
    return min(seconds), times.get()


class Contest:
    """One resident scene, the peers' copies of it, and each camera's rays as files in tree space."""

    def __init__(self, name: str, device: cl.Context) -> None:
        queue = cl.CommandQueue(device, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._on_cpu, self._folder = is_cpu(queue.device), tempfile.TemporaryDirectory()
        size, folder = (1280, 720) if self._on_cpu else (3840, 2160), Path(self._folder.name)
        self.scene = scene = tcl.open(scene_file(name), queue=queue)
        scene.preload()
        self._rays: list[Path] = []
        for index, camera in enumerate(chosen_cameras(scene, size)):
            seen = row_rays(scene, camera, size)
            seen = seen if self._on_cpu else in_tiles(seen, size)
            for kind, (origins, directions) in zip(KINDS, (seen, scattered_rays(scene, *seen)), strict=True):
                self._rays.append(folder / f"{kind}{index}.npy")
                np.save(self._rays[-1], [np.float32(scene.to_tree(origins)), directions])
        self._grid = NanoGrid(scene.path)
        self._mesh, (vertices, triangles) = folder / "mesh.npz", exposed_faces(scene)
        np.savez(self._mesh, vertices=vertices, triangles=triangles)

    def run(self) -> Array:
        """Return a row for each camera. For each kind of ray it has our M rays a second, and two ratios."""
        results, peer = [], triangle_peer("embree" if self._on_cpu else "optix", self._mesh, self._rays)
        for path, (triangles, hit_count) in zip(self._rays, peer, strict=True):
            rays, tiled = np.load(path), path.name.startswith("Camera")
            ours, times = self._cast(rays) if self._on_cpu else trace(self.scene, *rays, tiled)
            assert not abs(hit_count - np.isfinite(times).sum()) > 0.01 * len(times), "the peer's hits differ"
            results.append([len(times) / ours / 1e6, self._grid.trace(*rays)[0] / ours, triangles / ours])
        return np.reshape(results, (-1, 3 * len(KINDS)))

    def reading_rate(self) -> float:
        """Return the M rays a second of a kernel that only reads each ray and writes a number."""
        rays = np.load(self._rays[0])
        return len(rays[0]) / trace(self.scene, *rays, False, "only_read")[0] / 1e6

    def _cast(self, rays: Array) -> tuple[float, Array]:
        info = self.scene.info
        origins = np.float32((rays[0] + info.corner) * info.voxel_size + info.origin)
        cast = functools.partial(self.scene.cast, origins, rays[1])
        return min(timeit.repeat(cast, number=1, repeat=REPEATS)), cast().t


def main(names: list[str]) -> None:
    context = default_context()
    on_cpu = is_cpu(context.devices[0])
    table = Table(
        "`cast` on a CPU" if on_cpu else "First hits on a GPU",
        CPU_METHOD if on_cpu else GPU_METHOD,
        ["Scene"]
        + [
            column
            for kind in KINDS
            for column in (
                f"{kind}, M rays/s",
                f"{kind} / NanoVDB",
                f"{kind} / {'Embree' if on_cpu else 'OptiX'}",
            )
        ],
    )
    nanovdb()
    with ThreadPoolExecutor() as workers:
        # A GPU's host sets all scenes up at once. A CPU takes one at a time, to spare memory.
        prepare = functools.partial(Contest, device=context)
        contests = map(prepare, names) if on_cpu else list(workers.map(prepare, names))
    results = []
    for name, contest in zip(names, contests, strict=True):
        results.append(contest.run())
        ranges: list[Cell] = ["" if np.isnan(c).any() else [c.min(), c.max()] for c in results[-1].T]
        table.rows.append([f"{name}, {contest.scene.info.voxel_count / 1e6:.2g} M voxels", *ranges])
        print(name, results[-1].round(2).tolist(), flush=True)
    table.rows.append(["Geometric mean", *np.exp(np.nanmean(np.log(np.vstack(results)), axis=0))])
    if not on_cpu:
        table.rows.append(["Only reading the rays", contest.reading_rate(), *[""] * 5])
    publish("rays", [table], context.devices[0])


if __name__ == "__main__":
    main(sys.argv[1:] or RAY_SCENES)
