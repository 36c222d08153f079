"""Frames and edits under a small pool, for long: ``python -m benchmarks.soak [--frames N]``.

It fails if any voxel that the device or the file holds differs from a dense array that gets the same edits,
or if memory grows.
"""

import argparse
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

import treeletcl as tcl
from benchmarks import scenes
from benchmarks.flythrough import current_mib
from benchmarks.report import Table, publish
from treeletcl.arrays.types import Array
from treeletcl.process.threads import CORE_COUNT

FRAMES_AN_EDIT = 5
MOST_GROWTH_MIB = 16


@dataclass
class Checkpoint:
    frames: int
    evictions: int
    host_mib: float
    device_kib: float
    file_kib: float
    open_files: int
    threads: int
    wrong_voxels: int


class Model:
    """The scene as a dense array of red, green, blue and whether a voxel is there."""

    def __init__(self, size: int) -> None:
        coords = scenes.terrain(size)
        self.grid = np.zeros((size, size, size // 2, 4), np.uint8)
        self.grid[tuple(coords.T)] = np.column_stack([scenes.colors(coords), np.ones(len(coords))])
        self.voxels = tcl.Voxels(coords, color=scenes.colors(coords))

    def edit(self, scene: tcl.Scene, random: np.random.Generator) -> Array:
        """Make one random edit to both, and return the voxels around it."""
        radius, color = random.uniform(1, 6), random.integers(0, 256, 3)
        center = np.clip(
            self.voxels.coords[random.integers(len(self.voxels))], 7, np.array(self.grid.shape[:3]) - 8
        )
        around = np.indices((14, 14, 14)).reshape(3, -1).T + center - 7
        inside = around[((around + 0.5 - center) ** 2).sum(axis=1) <= radius**2]
        cells, sphere = tuple(inside.T), tcl.Sphere(center, radius)
        match random.integers(5):
            case 0:
                scene.fill(sphere, color=color)
                self.grid[cells] = (*color, 1)
            case 1:
                scene.carve(sphere)
                self.grid[cells] = 0
            case 2:
                scene.paint(sphere, color=color)
                self.grid[cells] = self.grid[cells][:, 3:] * (*color, 1)
            case 3:
                colors = random.integers(0, 256, inside.shape)
                scene.set(inside, color=colors)
                self.grid[cells] = np.column_stack([colors, np.ones(len(inside))])
            case _:
                scene.erase(around)
                scene.undo()
        return around

    def wrong_on_device(self, scene: tcl.Scene, coords: Array) -> int:
        found = scene.lookup(coords)
        rows = np.column_stack([found.attributes["color"], found.hit])
        return int((rows != self.grid[tuple(coords.T)]).any(axis=1).sum())

    def wrong_in_file(self, path: Path) -> int:
        rest = self.grid.copy()
        with tcl.open(path) as scene:
            for voxels in scene.iter_voxels():
                rest[tuple(voxels.coords.T)] ^= np.insert(voxels.attributes["color"], 3, 1, axis=1)
        return int(np.count_nonzero(rest.view(np.uint32)))


def soak(path: Path, frame_count: int, checkpoint_count: int, size: int = 256) -> Iterator[Checkpoint]:
    """Circle a terrain with a pool of a quarter of its size at first, editing and saving on the way."""
    model, random, wrong = Model(size), np.random.default_rng(0), 0
    tcl.build(model.voxels, path, treelet_bytes=1024)
    with tcl.open(path, max(path.stat().st_size // 4, 20 << 10), writable=True) as scene:
        renderer, middle = tcl.Renderer(scene, size=(64, 48)), np.array([size / 2, size / 2, size / 8])
        for frame in range(1, frame_count + 1):
            way = np.array([np.cos(frame / 50), np.sin(frame / 50), 0])
            eye = middle + way * size / 3 + (0, 0, size / 5)
            renderer.step(tcl.Camera(eye, middle + way * size / 6), upload_budget="16 KiB")
            if frame % FRAMES_AN_EDIT == 0:
                wrong += model.wrong_on_device(scene, model.edit(scene, random))
            if frame % (100 * FRAMES_AN_EDIT) == 0:
                scene.save()
            if frame % (frame_count // checkpoint_count) == 0:
                scene.save()
                wrong += model.wrong_in_file(path)
                for x in range(size):
                    wrong += model.wrong_on_device(
                        scene, np.insert(np.argwhere(model.grid[x, ..., 3]), 0, x, axis=1)
                    )
                yield Checkpoint(
                    frames=frame,
                    evictions=scene.stats.evictions,
                    host_mib=current_mib(),
                    device_kib=scene.stats.device_bytes / 1024,
                    file_kib=path.stat().st_size / 1024,
                    open_files=len(list(Path("/proc/self/fd").iterdir())),
                    threads=threading.active_count(),
                    wrong_voxels=wrong,
                )


def faults(checkpoints: list[Checkpoint]) -> list[str]:
    """Compare the end with the second checkpoint, by when every kernel is built and every cache is warm."""
    warm, last = checkpoints[1], checkpoints[-1]
    found = {
        f"{last.wrong_voxels} voxels were wrong": last.wrong_voxels,
        "host memory grew": last.host_mib > warm.host_mib + MOST_GROWTH_MIB,
        "device memory grew": last.device_kib > warm.device_kib,
        "files were left open": last.open_files > warm.open_files,
        # The cache's 8 readers, and a worker for each core, start only when first needed.
        "threads were left running": last.threads > warm.threads + 8 + CORE_COUNT,
        "the pool never filled": not last.evictions,
    }
    return [fault for fault, happened in found.items() if happened]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = list(soak(Path(folder) / "soak.tlt", parser.parse_args().frames, 10))
    table = Table(
        "Soak",
        f"`step` at 64 x 48 around a terrain, with an edit every {FRAMES_AN_EDIT} frames and a save every "
        "100 edits. The device's voxels are compared with a dense array around each edit, and all of the "
        "device's and the file's at each row.",
        [
            "frames",
            "evictions",
            "host MiB",
            "device KiB",
            "file KiB",
            "open files",
            "threads",
            "wrong voxels",
        ],
        [list(astuple(checkpoint)) for checkpoint in checkpoints],
        summary={"host MiB": "A long run of frames, edits and saves: host MiB"},
    )
    publish("soak", [table])
    sys.exit("; ".join(faults(checkpoints)) or None)


if __name__ == "__main__":
    main()
