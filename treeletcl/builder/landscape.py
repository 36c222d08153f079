"""A procedural landscape of any size: mountains, snow, forests and lakes, as the shell of a height field."""

import math
import operator
from collections.abc import Iterator

import numpy as np
from PIL import Image

from treeletcl.arrays.types import Array, Bytes, Float32s, Int32s
from treeletcl.data.sources import Voxels
from treeletcl.process.threads import in_parallel

_TILE = 512
_HALO = 2
_RELIEF_SIZE = 1024
"""The mountains are shaped at this size at most. A larger landscape enlarges them, and adds finer crags."""
_HEIGHT = 0.21
"""Of the highest peak, as a share of the side."""
_TREE_SPACING = 8

_SHALLOWS, _DEEPS, _SAND = (72, 164, 168), (24, 88, 130), (205, 190, 150)
_MEADOW, _HEATH, _FOREST_FLOOR = (112, 146, 62), (158, 150, 84), (66, 96, 48)
_DARK_ROCK, _PALE_ROCK, _SNOW = (92, 88, 90), (158, 146, 134), (244, 246, 250)
_FIR, _LARCH = (44, 88, 52), (206, 156, 52)


def landscape(size: int = 2048, seed: int = 0) -> Iterator[Voxels]:
    """Yield coloured voxels, a tile at a time, over `size` x `size` columns with z up and the lakes at z = 0.

    There are about 1.3 voxels a column. The same size and seed give the same voxels.
    """
    if operator.index(size) < 8:
        raise ValueError(f"size is {size}; a landscape needs at least 8")
    land = _Land(size, seed)
    corners = [(x, y) for x in range(0, size, _TILE) for y in range(0, size, _TILE)]
    yield from in_parallel(lambda corner: land.tile(*corner), corners)


def _enlarge(field: Float32s, box: tuple[float, float, float, float], shape: tuple[int, ...]) -> Float32s:
    """Resample the part of a field between (x0, y0, x1, y1)."""
    x0, y0, x1, y1 = box
    left, top = max(int(x0) - 3, 0), max(int(y0) - 3, 0)
    image = Image.fromarray(np.ascontiguousarray(field[left : int(x1) + 4, top : int(y1) + 4]))
    part = y0 - top, x0 - left, y1 - top, x1 - left
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BICUBIC, part))


def _ramp(values: Float32s, low: float, high: float) -> Float32s:
    """Return 0 at `low` and 1 at `high`, linear between and constant beyond."""
    share: Float32s = np.clip((values - low) * (1 / (high - low)), 0, 1)
    return share


def _mix(under: Float32s | tuple[int, ...], over: Float32s | tuple[int, ...], share: Array) -> Array:
    """Blend colours, which are triples or arrays with a plane for each channel."""
    a, b = (
        c if isinstance(c, np.ndarray) else np.array(c, np.float32).reshape(3, *[1] * share.ndim)
        for c in (under, over)
    )
    blend: Array = a + (b - a) * share
    return blend


def _corners(
    u: Float32s, v: Float32s, lattice: Float32s
) -> Iterator[tuple[Float32s, Float32s, Float32s, Float32s]]:
    """Yield the four lattice points around each (u, v): weight, random number, and offset to (u, v)."""
    i, j = np.floor(u), np.floor(v)
    s, t, index = u - i, v - j, (i * len(lattice) + j).astype(np.intp)
    ease_s, ease_t = s * s * (3 - 2 * s), t * t * (3 - 2 * t)
    for di, dj in ((0, 0), (0, 1), (1, 0), (1, 1)):
        weight = (ease_s if di else 1 - ease_s) * (ease_t if dj else 1 - ease_t)
        yield weight, lattice.take(index + di * len(lattice) + dj, mode="wrap"), s - di, t - dj


def _relief(size: int, lattice: Float32s) -> Float32s:
    """Heights up to 1, below 0 under water: a basin that opens to the front, with gullies down its slopes."""
    coarse = min(size, _RELIEF_SIZE // 4)
    x, y = np.indices((coarse, coarse), np.float32) / np.float32(coarse)
    heights = 0.6 * y + 1.1 * (x - 0.5) ** 2 + 0.75 * np.exp(-7 * np.hypot(0.7 * (x - 0.56), y - 0.8))
    u, v = 4.3 * x + 9, 4.3 * y + 9
    for octave in range(4):
        noise = sum(weight * value for weight, value, _, _ in _corners(u, v, lattice))
        heights += 0.46**octave * (0.4 + 0.3 * y) * (0.3 - np.sqrt(0.01 + noise**2))
        u, v = 1.6 * u - 1.2 * v + 50, 1.2 * u + 1.6 * v
    heights -= np.quantile(heights, 0.17)
    heights *= (0.6 + np.abs(heights)) / (heights.max() * (0.6 + heights.max()))

    # Gullies: each octave adds stripes that run down the slope of the heights so far.
    for frequency in (14, 28, 56, 112):
        side = min(size, max(coarse, frequency * 10), _RELIEF_SIZE)
        heights = _enlarge(heights, (0, 0, len(heights), len(heights)), (side, side))
        if frequency * 4 > side:
            continue
        along_x, along_y = (part * (side * _HEIGHT) for part in np.gradient(heights))
        steepness = np.sqrt(along_x**2 + along_y**2 + 0.02)
        across_x, across_y = 3.5 * along_y / steepness, -3.5 * along_x / steepness
        u, v = np.indices((side, side), np.float32) * np.float32(frequency / side)
        stripes = sum(
            weight * (0.62 - np.abs(np.sin(s * across_x + t * across_y + value)))
            for weight, value, s, t in _corners(u, v, lattice)
        )
        heights = heights + stripes * np.minimum(steepness, 1) * _ramp(heights, -0.06, 0.3) * (
            1.05 / frequency
        )
    relief: Float32s = heights / heights.max()
    return relief


class _Land:
    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._lattice = np.random.default_rng(seed).random((257, 257), np.float32) * 2 - 1
        self._relief_size = min(size, _RELIEF_SIZE)
        self._relief = np.pad(_relief(self._relief_size, self._lattice), _HALO, mode="edge")

    def tile(self, x: int, y: int) -> Voxels:
        """The voxels over the columns from (x, y) on."""
        size = self._size
        box = x - _HALO, y - _HALO, min(x + _TILE, size) + _HALO, min(y + _TILE, size) + _HALO
        shape, scale = (box[2] - box[0], box[3] - box[1]), self._relief_size / size
        x0, y0, x1, y1 = (edge * scale + _HALO for edge in box)
        share = _enlarge(self._relief, (x0, y0, x1, y1), shape)
        crags = np.zeros(shape, np.float32)
        for octave in range(max(math.ceil(math.log2(1 / scale)), 0)):
            crags += (0.5 - np.abs(self._noise(box, 8 << octave))) * (1.5 * 2**octave)
        height = share * np.float32(_HEIGHT * size) + crags * _ramp(share, 0.1, 0.5)
        slope = np.hypot(*np.gradient(height))
        patches = (
            self._noise(box, size / 24)
            + 0.6 * self._noise(box, size / 70)
            + 0.4 * self._noise(box, size / 200)
        )
        forest = (
            _ramp(patches, -0.3, 0.3)
            * _ramp(share, 0.3, 0.18)
            * _ramp(share, 0.004, 0.02)
            * _ramp(slope, 1.1, 0.7)
        )
        colors = _ground_colors(share, slope, patches, forest, self._noise(box, 3))

        top = np.maximum(height, 0).astype(np.int32)
        inner = (slice(_HALO, -_HALO),) * 2
        lowest = np.minimum.reduce([np.roll(top, shift, axis)[inner] for shift in (1, -1) for axis in (0, 1)])
        ground = _columns(top[inner], lowest, colors[:, *inner])
        trees = _trees(top[inner], forest[inner], patches[inner], np.random.default_rng([self._seed, x, y]))
        coords, color = np.hstack([ground[0], trees[0]]), np.hstack([ground[1], trees[1]])
        coords[:2] += np.array([[x], [y]], np.int32)
        return Voxels(coords.T, color=color.T)

    def _noise(self, box: tuple[int, int, int, int], wavelength: float) -> Float32s:
        """Smooth noise from -1 to 1 over some columns."""
        x0, y0, x1, y1 = (edge / max(wavelength, 2) + int(wavelength * 37) % 256 + 8 for edge in box)
        rows, columns = (np.arange(int(low) - 3, int(high) + 4) % 257 for low, high in ((x0, x1), (y0, y1)))
        part = x0 % 1 + 3, y0 % 1 + 3, x1 - int(x0) + 3, y1 - int(y0) + 3
        return _enlarge(self._lattice[np.ix_(rows, columns)], part, (box[2] - box[0], box[3] - box[1]))


def _ground_colors(
    share: Float32s, slope: Float32s, patches: Float32s, forest: Float32s, speckle: Float32s
) -> Bytes:
    altitude = share + 0.05 * patches
    color = _mix(_mix(_MEADOW, _HEATH, _ramp(altitude, 0.08, 0.34)), _FOREST_FLOOR, forest)
    rock = _mix(
        _DARK_ROCK, _PALE_ROCK, _ramp(patches + 0.6 * speckle + 0.5 * np.sin(altitude * 90), -1.6, 1.6)
    )
    color = _mix(color, rock, _ramp(slope + 1.5 * altitude + 0.1 * speckle, 1.15, 1.4))
    color *= 1 + 0.06 * speckle
    color = _mix(color, _SNOW, _ramp(altitude - 0.24 * slope + 0.03 * speckle, 0.11, 0.15))
    color = _mix(color, _SAND, _ramp(share, 0.004, 0.001))
    return _mix(color, _mix(_SHALLOWS, _DEEPS, 1 - np.exp(np.minimum(share, 0) * 45)), share < 0).astype(
        np.uint8
    )


def _columns(top: Int32s, lowest: Int32s, colors: Bytes) -> tuple[Int32s, Bytes]:
    """Each column down to just above its lowest neighbour, as rows of coordinates and of channels."""
    counts = np.maximum(top - lowest, 1).ravel()
    column = np.repeat(np.arange(top.size, dtype=np.int32), counts)
    z = np.repeat(top.ravel() + counts.cumsum(dtype=np.int32) - counts, counts) - np.arange(
        len(column), dtype=np.int32
    )
    return np.stack([*np.divmod(column, top.shape[1]), z]), colors.reshape(3, -1).take(column, axis=1)


def _trees(
    top: Int32s, forest: Float32s, patches: Float32s, random: np.random.Generator
) -> tuple[Int32s, Bytes]:
    """Cones of a few heights, where the forest is dense enough."""
    count = top.size // _TREE_SPACING**2
    x, y = (random.integers(0, side, count, np.int32) for side in top.shape)
    grows = random.random(count) < forest[x, y]
    x, y = x[grows], y[grows]
    is_larch = random.random(len(x)) < 0.25 - 0.3 * patches[x, y]
    tints = _mix(_FIR, _LARCH, is_larch * random.uniform(0.5, 1, len(x))) * random.uniform(0.75, 1.2, len(x))
    roots, kinds = np.stack([x, y, top[x, y]]), random.integers(0, 4, len(x))
    offsets = np.indices((7, 7, 16), np.int32).reshape(3, -1) - np.array([[3], [3], [0]], np.int32)
    radii, coords, colors = np.hypot(offsets[0], offsets[1]), [], []
    for kind, height in enumerate((7, 9, 11, 14)):
        crown = np.where(offsets[2] < height, (height - offsets[2]) * 0.22 + 0.5, -1)
        cone = offsets[:, np.where(offsets[2] < 2, radii == 0, (radii <= crown) & (radii > crown - 1.3))]
        coords.append((roots[:, kinds == kind, None] + cone[:, None]).reshape(3, -1))
        colors.append((tints[:, kinds == kind, None] * (0.75 + 0.3 * cone[2] / height)).reshape(3, -1))
    voxels = np.concatenate(coords, axis=1)
    is_inside = (voxels[:2] >= 0).all(axis=0) & (voxels[0] < top.shape[0]) & (voxels[1] < top.shape[1])
    return voxels[:, is_inside], np.concatenate(colors, axis=1)[:, is_inside].clip(0, 255).astype(np.uint8)
