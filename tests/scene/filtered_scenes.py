"""Random scenes and filters for the queries, with brute force over plain arrays as the reference."""

import contextlib
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import treeletcl as tcl
from treeletcl.streaming.budget import Budget, least_slots

seeds = st.integers(0, 2**32)


class Case(NamedTuple):
    """A scene open twice, with the smallest pool and a large one, and the voxels that `where` keeps."""

    scenes: tuple
    where: object
    coords: np.ndarray
    attributes: dict
    random: np.random.Generator
    spots: np.ndarray
    """Voxels to aim at."""


def random_values(random, count):
    return {
        "label": random.integers(-2, 3, count).astype(np.int8),
        "value": random.choice([-1.5, -0.0, 0.0, 0.1, 0.3, 7], count).astype(np.float32),
    }


def random_filter(random, spots):
    """Return a filter, and the same test of coordinates and attributes in plain NumPy."""
    a, b = spots[random.integers(0, len(spots), 2)] + random.choice([0, 0.5, 0.3], (2, 3))
    low, high = np.minimum(a, b) - 9, np.maximum(a, b) + 9
    normal, radius = random.integers(-3, 4, 3) + np.array([0, 0, 0.5]), random.choice([5, 13, 21.7])
    parts = [
        ({"within": tcl.Box(low, high)}, lambda c, _: ((low <= c) & (c < high)).all(axis=1)),
        ({"within": tcl.Sphere(a, radius)}, lambda c, _: ((c - a) ** 2).sum(axis=1) <= radius**2),
        ({"within": tcl.HalfSpace(np.round(a), normal)}, lambda c, _: (c - np.round(a)) @ normal <= 0),
        ({"label": [-2, 0, 1]}, lambda _, v: np.isin(v["label"], [-2, 0, 1])),
        ({"label": tcl.Except(-1)}, lambda _, v: v["label"] != -1),
        ({"value": tcl.Between(0, 0.3)}, lambda _, v: (v["value"] >= 0) & (v["value"] <= 0.3)),
    ]
    chosen = [parts[i] for i in random.choice(len(parts), random.integers(0, 4), replace=False)]
    where = None
    for keywords, _ in chosen:
        where &= tcl.Filter(**keywords)
    return where, lambda c, v: np.all(
        [np.ones(len(c), bool), *(test(c + 0.5, v) for _, test in chosen)], axis=0
    )


@contextlib.contextmanager
def random_case(folder, seed):
    """Noise and dust, then solid boxes and a hole as edits."""
    random = np.random.default_rng(seed)
    offset, side = random.choice([0, -37, 10**6]), random.choice([8, 40, 300])
    clumps = random.integers(0, side, (8, 1, 3)) + random.integers(0, 13, (8, 1500, 3)) + offset
    coords = np.unique(clumps.reshape(-1, 3), axis=0)
    path = folder.mktemp("case") / "a.tlt"
    tcl.build(tcl.Voxels(coords, **random_values(random, len(coords))), path, treelet_bytes=1024)
    with tcl.open(path, writable=True) as scene:
        for size in (random.integers(1, 12, 3), random.choice([20, 33], 3)):
            low = coords[random.integers(len(coords))] - size // 2
            scene.fill(tcl.Box(low, low + size), **{k: v[0] for k, v in random_values(random, 1).items()})
        scene.carve(tcl.Sphere(low + 3, 4.5))
        every, least = scene.voxels(), Budget(least_slots(scene.info.depth), 1024).total_bytes
    spots = np.concatenate([coords, every.coords[:: len(every) // len(coords) + 1]])
    where, keeps = random_filter(random, spots)
    kept = keeps(every.coords, every.attributes)
    with tcl.open(path, least) as small, tcl.open(path) as large:
        attributes = {name: values[kept] for name, values in every.attributes.items()}
        yield Case((small, large), where, every.coords[kept], attributes, random, spots)
