"""Small edits, batches, and frames beside them: ``python -m benchmarks.editing [--quick]``.

The peer needs Debian's g++, libopenvdb-dev, libnanovdb-dev and libboost-dev; else its rows are left out.
Edits are the host's work, so a GPU runs only the tables of batches and frames. `calls` times large edits.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import treeletcl as tcl
from benchmarks import scenes
from benchmarks.flythrough import landscape_file, over_the_land
from benchmarks.report import Table, median_seconds, publish
from treeletcl.arrays.types import Array
from treeletcl.opencl.device import default_context, is_cpu

RED = (200, 30, 30)
SPOT_COUNT = 200
BRUSHES: dict[str, Callable[[tcl.Scene, Array], object]] = {
    "set one voxel": lambda scene, at: scene.set(np.add(at, (0, 0, 1)), color=RED),
    "erase one voxel": lambda scene, at: scene.erase(at),
    "fill a sphere of radius 32": lambda scene, at: scene.fill(tcl.Sphere(at, 32), color=RED),
    "carve a sphere of radius 32": lambda scene, at: scene.carve(tcl.Sphere(at, 32)),
    "paint a sphere of radius 32": lambda scene, at: scene.paint(tcl.Sphere(at, 32), color=RED),
}


def build_terrain(path: Path, size: int) -> Array:
    coords = scenes.terrain(size)
    chunks = np.array_split(coords, 1 + len(coords) // 2**22)
    tcl.build((tcl.Voxels(chunk, color=scenes.colors(chunk)) for chunk in chunks), path)
    return coords


def milliseconds(scene: tcl.Scene, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    scene.queue.finish()
    return (time.perf_counter() - start) * 1e3


def time_brushes(scene: tcl.Scene, spots: Array) -> dict[str, float]:
    times = {}
    for name, brush in BRUSHES.items():
        scene.preload()
        times[name] = statistics.median(milliseconds(scene, partial(brush, scene, at)) for at in spots)
        undo = statistics.median(milliseconds(scene, scene.undo) for _ in spots)
    return times | {"undo": undo}


def compile_peer(folder: Path) -> Path | None:
    if not (
        shutil.which("g++")
        and all(Path("/usr/include", name).is_dir() for name in ("openvdb", "nanovdb", "boost"))
    ):
        return None
    source, program = Path(__file__).parent / "peers" / "openvdb_edits.cpp", folder / "openvdb_edits"
    flags = ["-std=c++17", "-O3", "-march=native", "-DNANOVDB_USE_TBB", "-lopenvdb", "-ltbb"]
    subprocess.run(["g++", source, "-o", program, *flags], check=True)
    return program


def time_peer(program: Path, coords: Array, spots: Array) -> dict[str, float]:
    files = [program.with_name("voxels"), program.with_name("spots")]
    for file, triples in zip(files, (coords, spots), strict=True):
        triples.tofile(file)
    output = subprocess.run([program, *files], check=True, capture_output=True).stdout
    voxel, sphere, convert = (float(word) * 1e3 for word in output.split())
    return {
        "OpenVDB: set one voxel, and convert to NanoVDB": voxel + convert,
        "OpenVDB: fill the sphere, and convert to NanoVDB": sphere + convert,
        "OpenVDB: set one voxel, host only": voxel,
        "OpenVDB: fill the sphere, host only": sphere,
    }


def speed_table(folder: Path, sizes: list[int], peer: Path | None) -> Table:
    columns, results = ["ms"], []
    for size in sizes:
        coords = build_terrain(folder / "scene.tlt", size)
        spots = coords[np.random.default_rng(0).integers(len(coords), size=SPOT_COUNT)]
        columns.append(f"{len(coords) / 1e6:.0f} M voxels")
        with tcl.open(folder / "scene.tlt", writable=True) as scene:
            results.append(time_brushes(scene, spots))
        results[-1] |= time_peer(peer, coords, spots) if peer else {}
    return Table(
        "Edits",
        f"A coloured terrain, all resident. The median at {SPOT_COUNT} random places on its surface, "
        "from the call until the queue is finished. OpenVDB holds the same voxels in an Int32Grid and "
        "converts on all cores, with no checksum and no value statistics; its times omit the upload.",
        columns,
        [[name, *(result[name] for result in results)] for name in results[0]],
        omit=[
            "erase one voxel",
            "paint a sphere of radius 32",
            "OpenVDB: set one voxel, and convert to NanoVDB",
        ],
    )


def batch_brushes(scene: tcl.Scene) -> dict[str, Callable[[int, Array], object]]:
    def mixed(index: int, at: Array) -> None:
        call = (scene.fill, scene.carve, scene.paint)[index % 3]
        call(tcl.Sphere(at, 4), **{} if call == scene.carve else {"color": (index, 30, 30)})

    return {
        "set one voxel": lambda index, at: scene.set(np.add(at, (0, 0, 1)), color=(index, 30, 30)),
        "carve a sphere of radius 4": lambda _, at: scene.carve(tcl.Sphere(at, 4)),
        "fill a sphere of radius 4": lambda index, at: scene.fill(tcl.Sphere(at, 4), color=(index, 30, 30)),
        "fill, carve and paint those in turn": mixed,
        "carve a sphere of radius 8": lambda _, at: scene.carve(tcl.Sphere(at, 8)),
        "carve a sphere of radius 32": lambda _, at: scene.carve(tcl.Sphere(at, 32)),
    }


def batch_table(folder: Path, size: int) -> Table:
    coords = build_terrain(folder / "scene.tlt", size)
    spots = coords[np.random.default_rng(3).integers(len(coords), size=100)]
    table = Table(
        "A batch of 100 scattered brushes",
        f"A terrain of {len(coords) / 1e6:.0f} M voxels, all resident, until the queue is finished. Each "
        "brush has its own colour. The median of the single edits, and of 5 batches.",
        ["brush", "one alone, ms", "the batch, ms", "in single edits"],
        summary={"in single edits": "A `batch` of 100 scattered brushes: times one brush's time"},
    )

    def batch(brush: Callable[[int, Array], object]) -> None:
        with scene.batch():
            for index, at in enumerate(spots):
                brush(index, at)

    def undone(work: Callable[[], object]) -> float:
        elapsed = milliseconds(scene, work)
        milliseconds(scene, scene.undo)
        return elapsed

    with tcl.open(folder / "scene.tlt", writable=True) as scene:
        for name, brush in batch_brushes(scene).items():
            scene.preload()
            single = statistics.median(undone(partial(brush, *each)) for each in enumerate(spots))
            whole = statistics.median(undone(partial(batch, brush)) for _ in range(5))
            table.rows.append([name, single, whole, whole / single])
    return table


def frames_beside(
    renderer: tcl.Renderer, cameras: list[tcl.Camera], work: Callable[[int], object] | None, seconds: float
) -> list[float]:
    """Return the median, 99th-percentile and longest frame in ms, and the calls of `work` a second."""
    end, times = time.perf_counter() + seconds, list[float]()

    def repeat() -> int:
        count = 0
        while work and time.perf_counter() < end:
            work(count := count + 1)
        return count

    with ThreadPoolExecutor(1) as thread:
        calls = thread.submit(repeat)
        while (start := time.perf_counter()) < end:
            _ = renderer.step(cameras[len(times) % len(cameras)]).color
            times.append((time.perf_counter() - start) * 1e3)
    return [*np.percentile(times, [50, 99, 100]), calls.result() / seconds]


def frame_table(path: Path, size: tuple[int, int], seconds: float) -> Table:
    """Edit a copy of the scene at `path`."""
    with tcl.open(shutil.copy(path, path.with_suffix(".edited")), "8 GiB", writable=True) as scene:
        scene.preload()
        cameras, renderer = over_the_land(scene, 1200)[:2], tcl.Renderer(scene, size)
        seen = scene.cast(*cameras[0].rays((64, 36), scene.info.up))
        spots = np.random.default_rng(4).permutation(seen.voxel[seen.hit])

        def edit(count: int) -> None:
            sphere = tcl.Sphere(spots[count % len(spots)], 8)
            scene.fill(sphere, color=RED) if count % 2 else scene.carve(sphere)

        def edit_and_save(count: int) -> None:
            edit(count)
            scene.save()

        works = {
            "none": None,
            "edits": edit,
            "edits, and saves after each": edit_and_save,
            "compacts": lambda _: scene.compact(),
        }
        for count in range(2):
            edit_and_save(count)
        frames_beside(renderer, cameras, edit_and_save, seconds / 4)
        table = Table(
            "Frames beside a thread that writes without pause",
            f"`step` and its colours at {size[0]} x {size[1]}, back to back, over a resident landscape of "
            f"{scene.info.voxel_count / 1e6:.0f} M voxels. Edits fill and carve spheres of radius 8 in view.",
            ["the other thread", "median, ms", "99th percentile, ms", "longest, ms", "its calls a second"],
            [[name, *frames_beside(renderer, cameras, work, seconds)] for name, work in works.items()],
        )
    scene.path.unlink()
    return table


def wear_table(folder: Path, size: int, brush_count: int) -> Table:
    random, worn_path, fresh_path = np.random.default_rng(2), folder / "worn.tlt", folder / "fresh.tlt"
    coords = build_terrain(worn_path, size)
    with tcl.open(worn_path, writable=True) as scene:
        for at in coords[random.integers(len(coords), size=brush_count)]:
            radius, color = 1 + 15 * random.random(), random.integers(0, 256, 3)
            shape = tcl.Sphere(at, radius) if random.random() < 0.5 else tcl.Box(at - radius, at + radius)
            call = random.choice(["fill", "carve", "paint"])
            getattr(scene, call)(shape, **{} if call == "carve" else {"color": color})
        tcl.build(scene.iter_voxels(), fresh_path)

    table = Table(
        f"After {brush_count:,} random brushes",
        f"Spheres and boxes of radius 1 to 16 fill, carve and paint a terrain of {len(coords) / 1e6:.0f} M "
        "voxels. Then the same voxels are built afresh. `cast` of a 1280 x 720 frame and of rays that "
        "leave its hits, all resident; the best of 3 alternating medians.",
        ["scene", "treelets", "% full", "M camera rays/s", "M scattered rays/s"],
        summary={"M camera rays/s": "`cast` after 10,000 random brushes, and on a fresh build: M rays/s"},
    )
    with tcl.open(worn_path) as worn, tcl.open(fresh_path) as fresh:
        camera = scenes.camera_rays(fresh, scenes.VIEWS["terrain"], (1280, 720))
        rays = [camera, scenes.scattered_rays(fresh, *camera)]
        millions = np.array([len(origins) for origins, _ in rays]) / 1e6
        seconds = [
            [[median_seconds(partial(scene.cast, *each), 3) for each in rays] for scene in (worn, fresh)]
            for _ in range(3)
        ]
        for name, scene, best in zip(
            ("edited", "fresh"), (worn, fresh), np.min(seconds, axis=0), strict=True
        ):
            table.rows.append([name, scene.info.treelet_count, 100 * scene.info.fill, *(millions / best)])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small scenes, and no peer")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        has_gpu = not is_cpu(default_context().devices[0])
        side, size = (6144, (1920, 1080)) if has_gpu and not quick else (1024, (640, 360))
        tables = [batch_table(folder, 3100), frame_table(landscape_file(side), size, 3)]
        if not has_gpu:
            sizes = [1000, 3100] if quick else [1000, 3100, 10_000]
            tables.insert(0, speed_table(folder, sizes, None if quick else compile_peer(folder)))
            tables.append(wear_table(folder, 1024 if quick else 2048, 1000 if quick else 10_000))
    publish("editing", tables)


if __name__ == "__main__":
    main()
