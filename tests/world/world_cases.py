"""Small scenes of every kind, random worlds of them, and what their instances give one by one."""

from dataclasses import dataclass

import numpy as np

import treeletcl as tcl
from benchmarks.scenes import colors, terrain
from treeletcl.streaming.budget import Budget, least_slots
from treeletcl.world.top_tree import table_bytes

TOLERANCE = 2e-3


def sources():
    """Voxels and their treelet size. They differ in attributes, grid, depth and treelet size."""
    random = np.random.default_rng(0)
    land, block = terrain(96), np.argwhere(np.ones((20, 20, 20)))
    dust = np.unique(random.integers(-30, 30, (5000, 3)), axis=0)
    mixed = np.concatenate([block, np.unique(random.integers(20, 70, (2000, 3)), axis=0)])
    label = np.where(np.arange(len(mixed)) < len(block), 3, mixed.sum(axis=1) % 5 - 1).astype(np.int16)
    grid = tcl.VoxelGrid((-7.3, 2.1, 0.4), 0.3, "z")
    return [
        (tcl.Voxels(land - 40, color=colors(land), label=np.uint8(land[:, 0] % 4)), 1024),
        (tcl.Voxels(dust, grid, value=np.float32(dust[:, 0]), color=colors(dust)), 1024),
        (tcl.Voxels(mixed, label=label), 2048),
        (tcl.Voxels([(0, 0, 0), (1, 2, 3), (3, 3, 0)]), 1024),
    ]


def matrix(linear=None, shift=(0, 0, 0)):
    result = np.eye(4)
    result[:3, :3], result[:3, 3] = np.eye(3) if linear is None else linear, shift
    return result


def random_transform(random):
    """A shift, a turn with a scale, or any mirroring, stretching and shear."""
    turn = np.linalg.qr(random.normal(size=(3, 3)))[0]
    stretch = np.diag(random.uniform(0.3, 3, 3)) @ np.linalg.qr(random.normal(size=(3, 3)))[0]
    linear = [None, turn * random.choice([0.2, 1, 4]), turn @ stretch][random.integers(3)]
    return matrix(linear, random.uniform(-60, 60, 3))


def least_budget(extra_slots=0):
    return Budget(least_slots(5) + extra_slots, 2048).total_bytes + table_bytes(32, 8)


def to_scene(transform, origins, directions):
    inverse = np.linalg.inv(transform[:3, :3])
    return (origins - transform[:3, 3]) @ inverse.T, directions @ inverse.T


def rays_at(random, placed, count):
    """Unit rays towards random places in the instances' boxes."""
    chosen = [list(placed.values())[index] for index in random.integers(0, len(placed), count)]
    targets = np.array([(t @ [*random.uniform(*scene.info.bounds), 1])[:3] for scene, t in chosen])
    directions = random.normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return targets - directions * random.choice([0, 10, 300], (count, 1)), directions


@dataclass
class Nearest:
    t: np.ndarray
    instance: np.ndarray
    voxel: np.ndarray
    normal: np.ndarray
    attributes: dict


def one_by_one(placed, origins, directions, **limits):
    """`placed` has a scene and a transform for each index."""
    count = len(origins)
    best = Nearest(
        np.full(count, np.inf), np.full(count, -1), np.zeros((count, 3), int), np.zeros((count, 3)), {}
    )
    for index, (scene, transform) in sorted(placed.items()):
        hits = scene.cast(*to_scene(transform, origins, directions), **limits)
        wins = hits.t < best.t
        normal = hits.normal @ np.linalg.inv(transform[:3, :3])
        normal /= np.linalg.norm(normal, axis=1, keepdims=True).clip(1e-30)
        best.t[wins], best.instance[wins] = hits.t[wins], index
        best.voxel[wins], best.normal[wins] = hits.voxel[wins], normal[wins]
        for values in best.attributes.values():
            values[wins] = 0
        for name, values in hits.attributes.items():
            best.attributes.setdefault(name, np.zeros(values.shape))[wins] = values[wins]
    return best


def assert_agrees(hits, expected, most_grazing=2):
    """Rounding may decide a ray that grazes an edge either way. All others must agree in everything."""
    same = (hits.instance == expected.instance) & (hits.voxel == expected.voxel).all(axis=1)
    same &= np.isclose(hits.t, expected.t, rtol=1e-5, atol=TOLERANCE)
    same &= np.isclose(hits.normal, expected.normal, atol=1e-4).all(axis=1)
    assert np.count_nonzero(~same) <= most_grazing, np.flatnonzero(~same)
    np.testing.assert_array_equal(hits.hit, hits.instance >= 0)
    assert hits.attributes.keys() == expected.attributes.keys()
    for name, values in expected.attributes.items():
        np.testing.assert_array_equal(hits.attributes[name][same], values[same])


def assert_identical(first, second):
    for name, array in vars(first).items():
        np.testing.assert_equal(array, getattr(second, name), name)


def with_all_kinds(scenes, memory=None):
    """A world with each scene parked far below, so that it compiles the kernels that other tests have."""
    world = tcl.World(memory)
    for scene in scenes:
        world.add(scene.path, matrix(shift=(0, 0, -3000)))
    return world
