"""The voxels that the benchmarks trace."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

import treeletcl as tcl
from benchmarks.report import SAMPLES, SCRATCH
from treeletcl.arrays.types import Array


def height_field(size: int, height: float, seed: int = 1) -> Array:
    """Fractal heights from 0 to `height`, each octave half as high as the one before."""
    random = np.random.default_rng(seed)
    field = np.zeros((size, size), np.float32)
    for octave in range(2, size.bit_length() - 2):
        noise = Image.fromarray(random.random((2**octave + 1,) * 2, np.float32))
        field += np.asarray(noise.resize((size, size), Image.Resampling.BICUBIC)) / 2**octave
    return ((field - field.min()) * (height / np.ptp(field))).astype(np.int32)


def terrain(size: int = 4096) -> Array:
    """Smooth hills, 900 high at a size of 4096."""
    return _shell(height_field(size, 900 * size / 4096))


def fractal_ground(exponent: float, size: int = 1536) -> Array:
    """Heights with a 1/f^exponent amplitude spectrum, a fifth of the size from lowest to highest."""
    noise = np.fft.rfft2(np.random.default_rng(4).standard_normal((size, size)))
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)).clip(1 / size)
    field = np.fft.irfft2(noise / frequency**exponent)
    return _shell(((field - field.min()) * (size / 5 / np.ptp(field))).astype(np.int32))


def buildings(size: int = 1024) -> Array:
    """Flat ground with 300 blocks: large faces along the axes."""
    top, random = np.zeros((size, size), np.int32), np.random.default_rng(5)
    for x, y, width, depth, height in random.integers(
        (0, 0, 16, 16, 12), (size, size, 60, 60, 140), (300, 5)
    ):
        top[x : x + width, y : y + depth] = height
    return _shell(top)


def _shell(top: Array) -> Array:
    """The voxels of a watertight surface with these heights."""
    size = len(top)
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
    """A fixed camera. `eye` and `target` are shares of the scene's bounds."""

    eye: tuple[float, float, float]
    target: tuple[float, float, float] = (0.5, 0.5, 0.5)


VIEWS = {"terrain": View((0, 0, 1300 / 900), (0.5, 0.5, 0.2)), "spheres": View((-0.35, -0.15, 0.9))}


def _colored(make: Callable[[], Array]) -> Callable[[Path], object]:
    def build(path: Path) -> None:
        coords = make()
        tcl.build(tcl.Voxels(coords, color=colors(coords)), path)

    return build


def _sample(name: str, **options: object) -> Callable[[Path], object]:
    return lambda path: tcl.build(SAMPLES / name, path, **options)


def _lidar(path: Path) -> None:
    """The sample is a small strip, so it is laid side by side 6 x 12 times."""
    strip = path.with_stem("lidar strip")
    if not strip.exists():
        tcl.build(SAMPLES / "las/autzen_trim.laz", strip, voxel_size=2.0, crs="none")
    with tcl.open(strip) as scene:
        voxels, extent = scene.voxels(), np.ptp(scene.info.voxel_bounds, axis=0)
    shifts = np.argwhere(np.ones((6, 12, 1))) * extent
    tcl.build((tcl.Voxels(voxels.coords + shift, **voxels.attributes) for shift in shifts), path)


def _features(path: Path) -> None:
    """A large file from few voxels, to time loading."""
    coords = terrain(2048)
    tcl.build(tcl.Voxels(coords, features=np.float32(coords).repeat(8, axis=1)), path)


MAKERS = {
    "terrain": _colored(terrain),
    "rolling ground": _colored(lambda: fractal_ground(2.2)),
    "rough ground": _colored(lambda: fractal_ground(1.5)),
    "spheres": _colored(spheres),
    "skull": _sample("obj/skull.obj", resolution=2048),
    "lidar": _lidar,
    "buildings": _colored(buildings),
    "room": _sample("vox/study.vox"),
    "voxel art": _sample("vox/christmas_scene.vox"),
    "features": _features,
}
RAY_SCENES = [name for name in MAKERS if name != "features"]


def scene_file(name: str) -> Path:
    """Return the file of one of `MAKERS`, building it the first time."""
    path = SCRATCH / f"{name}.tlt"
    if not path.exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        MAKERS[name](path)
    return path


def chosen_cameras(scene: tcl.Scene, size: tuple[int, int]) -> list[tcl.Camera]:
    """The view that `find_view` chooses, the same from a third of the distance, and a low one from behind."""
    aspect = size[0] / size[1]
    first = tcl.find_view(scene, aspect)
    close = replace(first, eye=first.target + (first.eye - first.target) / 3)
    return [first, close, tcl.find_view(scene, aspect, azimuth=160, elevation=12)]


def row_rays(scene: tcl.Scene, camera: tcl.Camera, size: tuple[int, int]) -> tuple[Array, Array]:
    """A perspective camera's float32 unit rays in world coordinates, row by row."""
    (right, down, forward), pixel = np.float32(camera.axes(scene.info.up)), camera.pixel_size(size)
    x, y = (np.float32((np.arange(count) + 0.5 - count / 2) * pixel) for count in size)
    directions = ((forward + x[:, None] * right) + y[:, None, None] * down).reshape(-1, 3)
    directions /= np.sqrt(np.einsum("ij,ij->i", directions, directions))[:, None]
    return np.tile(np.float32(camera.eye), (len(directions), 1)), directions


def in_tiles(rays: tuple[Array, Array], size: tuple[int, int]) -> tuple[Array, Array]:
    """Reorder one camera's rays from rows to 8 x 8 tiles."""
    return rays[0], rays[1].reshape(-1, 8, size[0] // 8, 24).swapaxes(1, 2).reshape(-1, 3)


def camera_rays(scene: tcl.Scene, view: View, size: tuple[int, int]) -> tuple[Array, Array]:
    """The rays of a fixed camera, 60 degrees high, in 8 x 8 tiles."""
    low, high = scene.info.bounds
    camera = tcl.Camera(low + (high - low) * view.eye, low + (high - low) * view.target, fov=60)
    return in_tiles(row_rays(scene, camera, size), size)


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
