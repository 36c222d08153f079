"""The voxels that the benchmarks trace."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import treeletcl as tcl
from benchmarks.report import SAMPLES, SCRATCH
from treeletcl.sources import Array


def height_field(size: int, height: float, seed: int = 1) -> Array:
    """Fractal heights from 0 to `height`, each octave half as high as the one before."""
    random = np.random.default_rng(seed)
    field = np.zeros((size, size), np.float32)
    for octave in range(2, size.bit_length() - 2):
        noise = Image.fromarray(random.random((2**octave + 1,) * 2, np.float32))
        field += np.asarray(noise.resize((size, size), Image.Resampling.BICUBIC)) / 2**octave
    return ((field - field.min()) * (height / np.ptp(field))).astype(np.int32)


def terrain(size: int = 4096) -> Array:
    """The watertight shell of a height field, 900 high at a size of 4096."""
    top = height_field(size, 900 * size / 4096)
    padded = np.pad(top, 1, mode="edge")
    lowest = np.minimum.reduce([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
    counts = np.maximum(top - lowest, 1).ravel()
    column = np.repeat(np.arange(size * size, dtype=np.int32), counts)
    below_top = np.arange(len(column)) - np.repeat(counts.cumsum() - counts, counts)
    return np.stack([column // size, column % size, top.ravel()[column] - below_top], axis=1, dtype=np.int32)


def spheres(count: int = 1500, extent: int = 1800, seed: int = 2) -> Array:
    """Shells of radius 10 to 50, one voxel thick, scattered in a cube."""
    random = np.random.default_rng(seed)
    offsets = np.indices((103, 103, 103), np.int32).reshape(3, -1).T - 51
    distances = np.linalg.norm(offsets, axis=1)
    shells = {radius: offsets[(distances <= radius) & (distances > radius - 1)] for radius in range(10, 51)}
    centers = random.integers(50, extent - 50, (count, 3), np.int32)
    coords = np.concatenate([shells[int(random.integers(10, 51))] + center for center in centers])
    keys = np.sort(np.ravel_multi_index(tuple(coords.T), (extent + 1,) * 3))
    return np.stack(
        np.unravel_index(keys[np.diff(keys, prepend=-1) > 0], (extent + 1,) * 3), axis=1, dtype=np.int32
    )


def colors(coords: Array) -> Array:
    """A colour for each voxel that differs from its neighbours', so that no node is solid."""
    return (coords * (7, 5, 3)).astype(np.uint8)


@dataclass(frozen=True)
class View:
    """A scene, and a pinhole camera on it. `eye` and `target` are shares of the scene's bounds."""

    make: Callable[[Path], object]
    eye: tuple[float, float, float]
    target: tuple[float, float, float] = (0.5, 0.5, 0.5)


def _colored(make: Callable[[], Array]) -> Callable[[Path], object]:
    def build(path: Path) -> None:
        coords = make()
        tcl.build(tcl.Voxels(coords, color=colors(coords)), path)

    return build


def _sample(name: str, **options: float) -> Callable[[Path], object]:
    return lambda path: tcl.build(SAMPLES / name, path, **options)


def _lidar(path: Path) -> None:
    """The sample is a small strip, so it is laid side by side 6 x 12 times."""
    strip = path.with_stem("lidar strip")
    if not strip.exists():
        tcl.build(SAMPLES / "las/autzen_trim.laz", strip, voxel_size=2.0)
    with tcl.open(strip) as scene:
        voxels, extent = scene.voxels(), np.ptp(scene.info.voxel_bounds, axis=0)
    shifts = np.argwhere(np.ones((6, 12, 1))) * extent
    tcl.build((tcl.Voxels(voxels.coords + shift, **voxels.attributes) for shift in shifts), path)


def _features(path: Path) -> None:
    """A large file from few voxels, to time loading."""
    coords = terrain(2048)
    tcl.build(tcl.Voxels(coords, features=np.float32(coords).repeat(8, axis=1)), path)


VIEWS = {
    "terrain": View(_colored(terrain), (0, 0, 1300 / 900), (0.5, 0.5, 0.2)),
    "spheres": View(_colored(spheres), (-0.35, -0.15, 0.9)),
    "skull 2048": View(_sample("obj/skull.obj", resolution=2048), (1.3, 0.8, 1.3)),
    "skull 4096": View(_sample("obj/skull.obj", resolution=4096), (1.3, 0.8, 1.3)),
    "study": View(_sample("vox/study.vox"), (0.1, 0.9, 1.1), (0.6, 0.35, 0.2)),
    "lidar": View(_lidar, (0, 0, 10.0), (0.4, 0.4, 0)),
}
TARGET_SCENES = [name for name in VIEWS if name != "skull 2048"]
MAKERS = {name: view.make for name, view in VIEWS.items()} | {"features": _features}


def scene_file(name: str) -> Path:
    """Return the file of one of `MAKERS`, building it the first time."""
    path = SCRATCH / f"{name}.tlt"
    if not path.exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        MAKERS[name](path)
    return path


def camera_rays(scene: tcl.Scene, view: View, size: tuple[int, int]) -> tuple[Array, Array]:
    """Unit rays in world coordinates, 60 degrees high, in 8 x 8 tiles."""
    (low, high), (width, height) = scene.info.bounds, size
    eye, target = low + (high - low) * view.eye, low + (high - low) * view.target
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.cross(forward, np.eye(3)["xyz".index(scene.info.up)])
    right /= np.linalg.norm(right)
    pixel = 2 * np.tan(np.radians(30)) / height
    across = (np.arange(width).reshape(1, -1, 1, 8, 1) + 0.5 - width / 2) * pixel * right
    down = (np.arange(height).reshape(-1, 1, 8, 1, 1) + 0.5 - height / 2) * pixel * np.cross(forward, right)
    directions = ((forward + across).astype(np.float32) + down.astype(np.float32)).reshape(-1, 3)
    directions /= np.sqrt(np.einsum("ij,ij->i", directions, directions))[:, None]
    return np.tile(eye.astype(np.float32), (len(directions), 1)), directions


def scattered_rays(
    scene: tcl.Scene, origins: Array, directions: Array, count: int | None = None
) -> tuple[Array, Array]:
    """Unit rays that leave the hits of the given ones in random upward directions; `count` repeats hits."""
    hits = scene.cast(origins, directions)
    rows = hits.hit.nonzero()[0]
    if count:
        rows = rows[np.arange(count) * len(rows) // count]
    starts = origins.take(rows, axis=0) + hits.t[rows, None] * directions.take(rows, axis=0)
    starts += hits.normal.take(rows, axis=0) * np.float32(scene.info.voxel_size / 2)
    ways = np.random.default_rng(3).standard_normal((len(rows), 3), np.float32)
    up = "xyz".index(scene.info.up)
    ways[:, up] = np.abs(ways[:, up])
    return starts, ways / np.sqrt(np.einsum("ij,ij->i", ways, ways))[:, None]
