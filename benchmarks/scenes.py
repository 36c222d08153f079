"""The voxels that the benchmarks trace."""

import numpy as np
from PIL import Image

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
