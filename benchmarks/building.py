"""Building scenes, beside Open3D and NanoVDB: ``python -m benchmarks.building [--huge]``.

Open3D (``open3d-cpu``) runs in the Python that TREELETCL_PEERS_PYTHON names, or else in this one. NanoVDB
needs g++ and Debian's ``libnanovdb-dev``. ``--huge`` adds 500 M points, which need 12 GB of disk.
"""

import ctypes
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import treeletcl as tcl
from benchmarks import scenes
from benchmarks.report import SAMPLES, SCRATCH, Table, best_seconds, publish, resident_mib, run_command
from treeletcl.arrays.types import Array
from treeletcl.readers import open_source

PEERS = Path(__file__).parent / "peers"
CHUNK = 1_000_000


def land(count: int, side: float, seed: int = 0) -> tcl.Points:
    """Coloured points on rolling ground, in random order."""
    random = np.random.default_rng(seed)
    x, y = random.random((2, count), np.float32) * side
    positions = np.stack([x, y, 200 * np.sin(x / 300) * np.cos(y / 200)], axis=1, dtype=np.float64)
    return tcl.Points(positions, color=np.frombuffer(random.bytes(3 * count), np.uint8).reshape(-1, 3))


def globe(rings: int) -> tcl.Mesh:
    """A closed sphere of diameter 1, with four triangles for each ring squared."""
    ring, step = np.indices((rings + 1, 2 * rings))
    across, around = np.pi * ring / rings, np.pi * step / rings
    vertices = np.stack(
        [np.sin(across) * np.cos(around), np.sin(across) * np.sin(around), np.cos(across)], -1
    )
    here, east = (ring * 2 * rings + (step + shift) % (2 * rings) for shift in (0, 1))
    faces = np.stack([here[:-1], here[1:], east[1:], here[:-1], east[1:], east[:-1]], -1)
    return tcl.Mesh(vertices.reshape(-1, 3) / 2, faces.reshape(-1, 3))


def open3d(folder: Path, voxel_size: float, **arrays: Array) -> tuple[float, float]:
    """Return Open3D's seconds and voxels; NaN where it is not installed."""
    np.savez(folder / "peer.npz", **arrays)
    python = os.environ.get("TREELETCL_PEERS_PYTHON", sys.executable)
    command = [python, PEERS / "open3d_building.py", folder / "peer.npz", repr(voxel_size)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print("Open3D did not run:", done.stderr.strip().rsplit("\n")[-1], file=sys.stderr)
        return math.nan, math.nan
    seconds, voxel_count = done.stdout.split()
    return float(seconds), int(voxel_count)


def against_open3d(folder: Path) -> list[Table]:
    columns = ["Source", "Voxels", "Open3D's voxels", "treeletcl, ms", "Open3D, ms", "Times as fast"]
    method = "From arrays to a finished file, against `VoxelGrid.{}`, which ends in memory. Best runs."
    points = Table(
        "Coloured points",
        method.format("create_from_point_cloud"),
        columns,
        summary={
            "treeletcl, ms": "`build` from coloured points in arrays to a finished file: ms",
            "Times as fast": "The same: times as fast as Open3D, which writes no file",
        },
    )
    meshes = Table(
        "Meshes",
        method.format("create_from_triangle_mesh"),
        columns,
        summary={"Times as fast": "`build` from a mesh: times as fast as Open3D"},
    )

    def compare(table: Table, name: str, source: tcl.Points | tcl.Mesh, **options: float) -> None:
        work = partial(tcl.build, source, folder / "scene.tlt", **options)
        report, ours = work(), best_seconds(work)
        if isinstance(source, tcl.Mesh):
            arrays = {"vertices": source.vertices.astype(float), "faces": source.faces.astype(np.int32)}
        else:
            arrays = {"positions": source.positions, "color": source.attributes["color"]}
        theirs, voxel_count = open3d(folder, report.voxel_size, **arrays)
        table.rows.append([name, report.voxel_count, voxel_count, 1e3 * ours, 1e3 * theirs, theirs / ours])

    for count, side in [(420_000, 640), (4_200_000, 2048), (21_000_000, 4600)]:
        compare(points, f"{count / 1e6:g} M on the ground", land(count, side), voxel_size=1)
    compare(points, "4.2 M, 60 to a voxel", land(4_200_000, 2048), voxel_size=10)
    scattered = np.random.default_rng(0).random((2_000_000, 3)) * 100_000
    compare(points, "2 M, far apart", tcl.Points(scattered, color=scenes.colors(scattered)), voxel_size=1)
    for rings, resolution in [(45, 256), (143, 1024), (143, 2048), (700, 512)]:
        sphere = globe(rings)
        compare(meshes, f"Sphere, {len(sphere):,} triangles, at {resolution}", sphere, resolution=resolution)
    if (skull := SAMPLES / "obj" / "skull.obj").exists():
        compare(meshes, "skull.obj at 1024", next(open_source(skull).chunks()), resolution=1024)
    return [points, meshes]


def nanovdb_builder(folder: Path) -> ctypes.CDLL:
    """Return the library whose ``build(coords, words, count)`` makes a grid, and returns its bytes."""
    library = folder / "nanovdb_building.so"
    compiler = "g++ -O3 -march=native -std=c++17 -pthread -fPIC -shared"
    subprocess.run([*compiler.split(), PEERS / "nanovdb_building.cpp", "-o", library], check=True)
    peer, array = ctypes.CDLL(str(library)), np.ctypeslib.ndpointer(flags="C")
    peer.build.argtypes = [array, array, ctypes.c_long]
    peer.build.restype = ctypes.c_long
    return peer


def against_nanovdb(folder: Path) -> Table:
    peer = nanovdb_builder(folder)
    table = Table(
        "Coloured voxels",
        "From arrays to a finished file, against NanoVDB's `GridBuilder`, which ends in memory. Best runs.",
        ["Source", "Voxels", "treeletcl, ms", "NanoVDB, ms", "Times as fast"],
        summary={"Times as fast": "`build` from voxels: times as fast as NanoVDB's `GridBuilder`"},
    )
    terrain = scenes.terrain()
    for name, coords in [
        ("Terrain, 512", scenes.terrain(512)),
        ("Terrain, 4096", terrain),
        ("Terrain, 4096, shuffled", terrain[np.random.default_rng(0).permutation(len(terrain))]),
        ("Spheres", scenes.spheres()),
    ]:
        color = scenes.colors(coords)
        words = np.pad(color, ((0, 0), (0, 1))).view(np.uint32)
        ours = best_seconds(partial(tcl.build, tcl.Voxels(coords, color=color), folder / "scene.tlt"))
        theirs = best_seconds(partial(peer.build, coords, words, len(coords)))
        table.rows.append([name, len(coords), 1e3 * ours, 1e3 * theirs, theirs / ours])
    return table


def stream(count: int, crowded: bool) -> Iterator[tcl.Points]:
    """Chunks that each cover all the ground, the worst order, with two points to a column of voxels."""
    for seed in range(count // CHUNK):
        points = land(CHUNK, 0.7 * math.sqrt(count), seed)
        if crowded:
            points.positions[1:] *= 1e-4
        yield points


def build_stream(path: Path, count: int, crowded: bool, memory: str) -> tuple[tcl.BuildReport, float]:
    """Run in a new process, so that the peak, in MiB, is this build's."""
    report = tcl.build(stream(count, crowded), path, voxel_size=1, memory=memory)
    return report, resident_mib()


def out_of_core(folder: Path, huge: bool) -> Table:
    table = Table(
        "Building from more points than fit in memory",
        "Coloured points from a generator, whose time counts. Each chunk covers the whole scene. The peak "
        "is the process's resident memory.",
        ["Points", "memory", "Voxels", "Seconds", "ns a point", "Peak, MiB", "Fill, %"],
        omit=["ns a point", "Fill, %"],
    )
    cases = [
        (50, False, "1 GiB"),
        (50, False, "16 MiB"),
        (50, True, "16 MiB"),
        *huge * [(500, False, "1 GiB")],
    ]
    for millions, crowded, memory in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            report, peak = process.submit(
                build_stream, folder / "s.tlt", millions * CHUNK, crowded, memory
            ).result()
        name, each = f"{millions} M{', in one corner' * crowded}", 1e9 * report.seconds / report.item_count
        table.rows.append([name, memory, report.voxel_count, report.seconds, each, peak, 100 * report.fill])
    return table


def command_line(folder: Path) -> Table:
    table = Table(
        "`treeletcl build`",
        "The whole process, with its start-up. Best runs.",
        ["Arguments", "Seconds"],
        summary={"Seconds": "`treeletcl build` of sample files, start-up included: s"},
    )
    for arguments in [
        "vox/study.vox",
        "las/autzen_trim.laz",
        "text/agisoft.xyz",
        "gltf/pins.glb",
        "obj/cube_vertex_colors.obj",
        "obj/skull.obj",
        "obj/skull.obj --resolution 2048",
        "obj/skull.obj --resolution 2048 --solid",
    ]:
        name, *options = arguments.split()
        if (SAMPLES / name).exists():
            seconds = best_seconds(
                partial(run_command, "build", SAMPLES / name, "-o", folder / "s.tlt", *options)
            )
            table.rows.append([f"`{arguments}`", seconds])
    return table


def main() -> None:
    warnings.filterwarnings("ignore", "the points lie far apart")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
        folder = Path(name)
        tables = [*against_open3d(folder), against_nanovdb(folder), command_line(folder)]
        publish("building", [*tables, out_of_core(folder, "--huge" in sys.argv)])


if __name__ == "__main__":
    main()
