"""A small game: endless terrain, a few hundred drones that bomb it, and autosave.

    python examples/game.py                     fly for a few seconds, and save game.png
    python examples/game.py --play              fly yourself, in a window
    python examples/game.py --model ship.vox    drones of your own

One thread makes every edit, and no frame waits for it. The terrain stays in terrain.tlt, craters and all.
"""

import argparse
import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import treeletcl as tcl

CHUNK, REACH, DRONE_COUNT, SAVE_SECONDS = 64, 4, 300, 2
GROUND = np.array(
    [(60, 110, 190), (214, 196, 140), (88, 150, 64), (52, 110, 56), (130, 122, 116), (240, 240, 245)]
)


def height(x, y):
    """Hills that go on for ever, with lakes at 0."""
    waves = [(26, 0.013, 0.3), (14, 0.029, 1.9), (6, 0.061, 4.0), (2, 0.15, 2.6)]
    total = sum(
        size
        * np.sin(
            rate * (x * np.cos(turn) + y * np.sin(turn))
            + 2 * np.sin(rate * (y * np.cos(turn) - x * np.sin(turn)) / 2)
        )
        for size, rate, turn in waves
    )
    return np.maximum(total + 14, 0).astype(int)


def add_chunk(terrain, chunk):
    """Solid rock below, which costs only its surface, and soil on top of it."""
    x, y = np.indices((CHUNK, CHUNK)).reshape(2, -1) + CHUNK * np.array(chunk)[:, None]
    top = height(x, y)
    rock_top = top.min() // 4 * 4 - 4
    terrain.fill(tcl.Box((x[0], y[0], -64), (x[-1] + 1, y[-1] + 1, rock_top)), color=(96, 84, 76))
    column, z = np.nonzero(np.arange(rock_top, top.max() + 1) <= top[:, None])
    color = np.where(
        (z + rock_top == top[column])[:, None],
        GROUND[np.digitize(top, (1, 4, 22, 36, 48))][column],
        (128, 96, 66),
    )
    terrain.set(np.column_stack([x[column], y[column], z + rock_top]), color=color)


def drone_file():
    """Write a .vox file of a cabin with four rotors."""
    x, y, z = np.indices((25, 25, 7)) - np.array([12, 12, 3])[:, None, None, None]
    cabin, arms = x**2 / 30 + y**2 / 14 + z**2 / 9 <= 1, (abs(x) == abs(y)) & (abs(x) < 9) & (z == 0)
    rotors = (abs(np.hypot(abs(x) - 8, abs(y) - 8) - 3.3) < 0.7) & (z == 1)
    color = np.where(cabin[..., None], (235, 80, 40), (235, 235, 240))
    tcl.build(tcl.Voxels.from_dense(cabin | arms | rotors, color=color), "drone.tlt")
    tcl.export("drone.tlt", "drone.vox")
    return "drone.vox"


class Game:
    def __init__(self, world, terrain, model):
        self.world, self.terrain, self.random = world, terrain, np.random.default_rng(0)
        self.land = world.add(terrain)
        self.drones = world.add_many(model, np.tile(np.eye(4), (DRONE_COUNT, 1, 1)))
        self.model_bounds = self.drones[0].info.bounds
        self.positions = self.random.uniform(-1, 1, (DRONE_COUNT, 2)) * CHUNK * REACH
        self.headings, self.turning = self.random.uniform((0, -0.8), (7, 0.8), (DRONE_COUNT, 2)).T
        self.eye, self.blasts, self.is_over = np.zeros(3), queue.SimpleQueue(), threading.Event()
        self.made, self.crater_count = set(), 0

    def tick(self, eye, seconds):
        """Move all drones with one assignment, and let a few of them fire."""
        self.eye, self.headings = eye, self.headings + self.turning * seconds
        cos, sin, reach = np.cos(self.headings), np.sin(self.headings), CHUNK * REACH
        self.positions += 30 * seconds * np.column_stack([cos, sin])
        self.positions = (self.positions - eye[:2] + reach) % (2 * reach) + eye[:2] - reach
        positions = np.column_stack(
            [self.positions, 75 + 14 * np.sin(np.arange(DRONE_COUNT) + self.headings)]
        )

        transforms = np.tile(np.eye(4), (DRONE_COUNT, 1, 1))
        transforms[:, :2, :2] = np.transpose([(cos, sin), (-sin, cos)])
        transforms[:, :3, :3] *= 9 / np.ptp(self.model_bounds, axis=0).max()
        transforms[:, :3, 3] = positions - transforms[:, :3, :3] @ self.model_bounds.mean(axis=0)
        self.drones.transforms = transforms

        muzzles = positions[self.random.random(DRONE_COUNT) < 0.1 * seconds] - (0, 0, 6)
        hits = self.world.cast(muzzles, (0, 0, -1))
        for voxel in hits.voxel[hits.instance == self.land.index]:
            self.blasts.put(voxel + 0.5)

    def missing_chunks(self):
        """Those around the eye that the terrain lacks, nearest first. An earlier game may have made some."""
        around = np.argwhere(np.ones((2 * REACH + 1,) * 2)) - REACH
        chunks = around[np.hypot(*around.T).argsort()] + (self.eye[:2] // CHUNK).astype(int)
        for x, y in chunks.tolist():
            if (x, y) not in self.made:
                self.made.add((x, y))
                if not self.terrain.count(
                    tcl.Box((CHUNK * x, CHUNK * y, -64), (CHUNK * x + 1, CHUNK * y + 1, -63))
                ):
                    yield x, y

    def edit(self, chunk_count=2):
        """Make some chunks and all the craters as one edit, which frames show whole or not at all."""
        chunks = list(itertools.islice(self.missing_chunks(), chunk_count))
        with self.terrain.batch():
            for chunk in chunks:
                add_chunk(self.terrain, chunk)
            while not self.blasts.empty():
                center = self.blasts.get()
                self.terrain.carve(tcl.Sphere(center, 6))
                self.terrain.paint(tcl.Sphere(center, 8), color=(110, 78, 56))
                self.crater_count += 1

    def keep_editing(self):
        saved_at = time.monotonic()
        while not self.is_over.wait(0.01):
            self.edit()
            if time.monotonic() > saved_at + SAVE_SECONDS:
                self.terrain.save()
                saved_at = time.monotonic()


def camera_at(seconds):
    x = 25 * seconds
    return tcl.Camera((x, 0, 125), (x + 100, 20, 45), fov=55)


def fly(game):
    """Draw 30 frames with no window, and then a finished picture."""
    renderer, times = tcl.Renderer(game.world, (320, 180), haze=450), []
    for frame in range(30):
        started, camera = time.perf_counter(), camera_at(frame / 10)
        game.tick(camera.eye, 1 / 10)
        renderer.step(camera)
        times.append(time.perf_counter() - started)
    renderer.configure((960, 540), samples=2)
    renderer.render(camera).save("game.png")
    print(f"{1000 * np.median(times):.1f} ms a frame, {game.crater_count} craters; saved game.png")


def play(game):
    viewer = tcl.Viewer(game.world, camera=camera_at(0), haze=450)

    def animate():
        while not game.is_over.wait(1 / 60):
            game.tick(viewer.controls.camera.eye, 1 / 60)

    with ThreadPoolExecutor() as thread:
        animating = thread.submit(animate)
        try:
            viewer.run()
        finally:
            game.is_over.set()
    animating.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--play", action="store_true", help="fly yourself, in a window")
    parser.add_argument("--model", help="a .vox file for the drones")
    arguments = parser.parse_args()
    if not Path("terrain.tlt").exists():
        tcl.build(tcl.Voxels([(0, 0, -1)], color=(96, 84, 76)), "terrain.tlt")
    with (
        tcl.open("terrain.tlt", writable=True, undo_memory=0) as terrain,
        tcl.World("256 MiB") as world,
        ThreadPoolExecutor() as thread,
    ):
        game = Game(world, terrain, arguments.model or drone_file())
        game.edit(chunk_count=None)
        editing = thread.submit(game.keep_editing)
        try:
            play(game) if arguments.play else fly(game)
        finally:
            game.is_over.set()
        editing.result()
