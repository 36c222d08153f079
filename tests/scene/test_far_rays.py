"""Rays from far outside a scene, where a direction rounded to float32 would miss by many voxels."""

import numpy as np
import pyopencl.array
import pytest

import treeletcl as tcl

pytestmark = pytest.mark.usefixtures("any_device")


def aimed(target, distance, count=500):
    """Rays from all sides, which reach `target` at t = 1."""
    away = np.random.default_rng(0).normal(size=(count, 3))
    origins = target + away * distance / np.linalg.norm(away, axis=1)[:, None]
    return origins, target - origins


def entry_times(origins, directions, low, high):
    return np.minimum((low - origins) / directions, (high - origins) / directions).max(axis=1)


@pytest.mark.parametrize("distance", [2e3, 2e5, 1e7, 1e8, 2.6e8, 1e9, 1e12])
@pytest.mark.parametrize(("size", "low"), [(1.0, (0, 0, 0)), (0.3, (600_000, 3_000_000, -90))])
def test_a_far_ray_hits_the_voxel_that_it_aims_at(scene_of, distance, size, low):
    scene = scene_of(tcl.Points([np.add(low, size / 2)]), voxel_size=size)
    low, high = scene.info.bounds
    origins, directions = aimed(low + size * np.array([0.01, 0.5, 0.99]), distance * size)
    hits, expected = scene.cast(origins, directions), entry_times(origins, directions, low, high)
    assert hits.hit.all()
    np.testing.assert_allclose(hits.t, expected, rtol=0, atol=0.002 / distance)
    assert scene.occluded(origins, directions, hits.t).all()
    assert not scene.occluded(origins, directions, hits.t - 0.01 / distance).any()
    assert not scene.occluded(origins, -directions).any()
    on_device = (pyopencl.array.to_device(scene.queue, array) for array in (origins, directions))
    np.testing.assert_array_equal(scene.cast(*on_device).t.get(), hits.t)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_far_rays_that_pass_beside_a_voxel_miss(scene_of, dtype):
    origins, directions = aimed(np.full(3, 0.5), 1e7, 4000)
    directions += np.random.default_rng(1).uniform(-1, 1, directions.shape)
    origins, directions = origins.astype(dtype), directions.astype(dtype)
    exact = origins.astype(float), directions.astype(float)
    gaps = (entry_times(*exact, 0, 1) + entry_times(exact[0], -exact[1], 0, 1)) * 1e7
    hits, is_clear = scene_of(tcl.Voxels([(0, 0, 0)])).occluded(origins, directions), np.abs(gaps) > 0.01
    np.testing.assert_array_equal(hits[is_clear], gaps[is_clear] < 0)
    assert 0.1 < hits.mean() < 0.9


def test_float32_directions_on_the_device_do_not_round_the_origins(scene_of):
    point = np.array([500_000.115, 4_000_000.115, 0.005])
    scene = scene_of(tcl.Points([point]), voxel_size=0.01)
    down = pyopencl.array.to_device(scene.queue, np.float32([(0, 0, -1)]))
    t = scene.cast(np.add(scene.info.bounds.mean(axis=0), (0, 0, 2)), down).t.get()
    assert (t.dtype, t[0]) == (np.float32, pytest.approx(1.995))


@pytest.mark.parametrize("side", [10**7, 10**8, 4**14 - 1])
def test_rays_across_the_largest_scenes_hit_the_voxels_that_they_aim_at(scene_of, side):
    random = np.random.default_rng(2)
    voxels, origins = random.integers(0, side, (500, 3)), random.uniform(-side / 2, 1.5 * side, (500, 3))
    scene = scene_of(tcl.Voxels(np.vstack([voxels, (0, 0, 0)])))
    hits = scene.cast(origins, voxels + 0.5 - origins)
    np.testing.assert_array_equal(hits.voxel, voxels)
    np.testing.assert_allclose(hits.t, 1, rtol=1e-6)
