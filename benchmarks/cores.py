"""Work that should use the whole machine: ``python -m benchmarks.cores [MILLIONS_OF_POINTS]``."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import treeletcl as tcl
from benchmarks.building import land
from benchmarks.report import SCRATCH, Table, publish
from treeletcl.arrays.types import Array
from treeletcl.builder.landscape import landscape
from treeletcl.process.threads import CORE_COUNT, in_parallel


def build_table(path: Path, count: int) -> Table:
    table = Table(
        "Building on all cores",
        f"{count / 1e6:g} M points of random colours on rolling ground, one to a voxel's area, in random "
        "order. From arrays to a synced file, with the default memory; one run.",
        ["Cores", "M points/s"],
        summary={"M points/s": "`build` from 100 M points on all of the host's cores: M points/s"},
    )
    sizes = np.diff([*range(0, count, 10**6), count]).tolist()
    points = list(in_parallel(lambda seed: land(sizes[seed], count**0.5, seed), range(len(sizes))))
    tcl.build(land(10**6, 1000), path, voxel_size=1)  # This loads the compiled code.
    table.rows.append([CORE_COUNT, count / tcl.build(points, path, voxel_size=1).seconds / 1e6])
    return table


def scanned(scene: tcl.Scene, random: np.random.Generator) -> Array:
    """Return the empty voxels in front of what a rotating scanner sees, from 60 voxels above the ground."""
    low, high = scene.info.bounds
    x, y = (low + (high - low) * random.uniform(0.3, 0.7, 3))[:2]
    ground = scene.cast([(x, y, high[2] + 1)], [(0, 0, -1)]).voxel[0]
    origin = scene.info.origin + np.add(ground, (0.5, 0.5, 60)) * scene.info.voxel_size
    around, up = np.meshgrid(np.arange(2048) * np.pi / 1024, np.radians(np.linspace(-30, 2, 96)))
    directions = np.stack([np.cos(around) * np.cos(up), np.sin(around) * np.cos(up), np.sin(up)], -1)
    hits = scene.cast(np.tile(origin, (around.size, 1)), directions.reshape(-1, 3))
    return np.unique((hits.voxel + hits.normal)[hits.hit], axis=0)


def scan_table(path: Path) -> Table:
    random, counts, seconds = np.random.default_rng(0), [], []
    tcl.build(landscape(4096, 2), path)
    with tcl.open(path, writable=True) as scene:
        scene.preload()
        for _ in range(7):
            voxels = scanned(scene, random)
            colors, start = random.integers(0, 256, voxels.shape, np.uint8), time.perf_counter()
            scene.set(voxels, color=colors)
            scene.queue.finish()
            seconds.append(time.perf_counter() - start)
            counts.append(len(voxels))
        scene.revert()
    return Table(
        "A scan into a landscape",
        "`set` of a simulated scan in `landscape(4096, 2)`, all resident, until the queue is finished. "
        "Medians of seven scans at random places.",
        ["Voxels", "ms"],
        [[statistics.median(counts), statistics.median(seconds) * 1e3]],
        summary={"ms": "`set` of a scan of 110,000 voxels in a landscape of 21 M: ms"},
    )


def main(millions: str = "100") -> None:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        path = Path(folder, "scene.tlt")
        publish("cores", [build_table(path, int(float(millions) * 1e6)), scan_table(path)])


if __name__ == "__main__":
    main(*sys.argv[1:])
