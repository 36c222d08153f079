import numpy as np
import pyopencl.array
import pytest

import treeletcl as tcl
from treeletcl.scene.batches import QueryItems
from treeletcl.scene.beams import row_width

SOURCE = """
#include "treeletcl.h"

/* Each beam is 12 numbers: origin, direction, width and opening. */
kernel void beams(TCL_PARAMS, global const float *beams, global float *starts)
{
    TCL_BEGIN(task);
    beams += 12 * task.item;
    tcl_ray middle = tcl_make_ray(tcl_point_at((int3)0, vload3(0, beams)), vload3(1, beams));
    starts[task.item] = tcl_beam(&task, &middle, vload3(2, beams), vload3(3, beams));
}
"""
RAYS_A_BEAM = 64


def starts_and_nearest_hits(scene, origins, directions, widths, openings, random):
    """Rays fill each beam, and many lie on its edges."""
    beams = np.hstack([scene.to_tree(origins), directions, widths, openings]).astype(np.float32)
    starts = pyopencl.array.empty(scene.queue, len(beams), np.float32)
    scene.preload()
    scene.kernel(SOURCE, "beams")(len(beams), pyopencl.array.to_device(scene.queue, beams), starts)
    shares = random.uniform(-2, 2, (2, RAYS_A_BEAM, len(beams), 3)).clip(-1, 1)
    rays = origins + shares[0] * widths, directions + shares[1] * openings
    times = scene.cast(*(array.reshape(-1, 3) for array in rays)).t
    return starts.get(), times.reshape(RAYS_A_BEAM, -1).min(axis=0)


@pytest.mark.parametrize(("width", "opening"), [(0, 0), (0, 0.01), (3, 0), (1, 0.2)])
def test_no_ray_of_a_beam_hits_before_its_start(world, width, opening):
    random, count = np.random.default_rng(4), 4000
    with tcl.open(world[0]) as scene:
        low, high = scene.info.bounds
        origins = random.uniform(2 * low - high, 2 * high - low, (count, 3)).astype(np.float32)
        origins[::2] = random.uniform(low, high, (count // 2, 3))
        origins[::5] = origins[::5].round()
        directions = random.uniform(low, high, (count, 3)) - origins
        directions *= random.choice([1, 1, 1, 1, 1e-3, 0], (count, 3))
        directions[~directions.any(axis=1)] = 1
        directions = np.float32(directions / abs(directions).max(axis=1, keepdims=True))
        widths, openings = random.random((2, count, 3)) * [[[width]], [[opening]]]
        starts, nearest = starts_and_nearest_hits(scene, origins, directions, widths, openings, random)
    assert (starts <= nearest).all()
    is_hit = np.isfinite(nearest) & (nearest > 0)
    assert np.median(starts[is_hit] / nearest[is_hit]) > 0.4
    assert np.isinf(starts).sum() > np.isinf(nearest).sum() / 4


@pytest.fixture(autouse=True)
def beams_on_any_device(monkeypatch):
    monkeypatch.setattr("treeletcl.scene.beams._LEAST_GPU_RAYS", 1 << 12)


def camera_rays(scene, orthographic, size=(150, 70)):
    """From near enough that tiles of them get beams, some of which meet nothing."""
    return tcl.Camera.framing(scene, fov=12, orthographic=orthographic).rays(size)


def assert_as_when_shuffled(scene, origins, directions):
    """Shuffled rays have no neighbours, so they get no beams."""
    shape = np.broadcast_shapes(origins.shape, directions.shape)
    order = np.random.default_rng(0).permutation(np.prod(shape[:-1]))
    shuffled = [np.broadcast_to(array, shape).reshape(-1, 3)[order] for array in (origins, directions)]
    hits, expected = scene.cast(origins, directions), scene.cast(*shuffled)
    assert 0 < expected.hit.mean() < 1
    for name in ("hit", "t", "voxel", "normal"):
        found = getattr(hits, name).reshape(getattr(expected, name).shape)
        np.testing.assert_array_equal(found[order], getattr(expected, name))
    np.testing.assert_array_equal(scene.occluded(origins, directions), hits.hit)


@pytest.mark.parametrize("orthographic", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_beams_change_no_answer_of_cast(world, orthographic, dtype):
    with tcl.open(world[0]) as scene:
        origins, directions = (array.astype(dtype) for array in camera_rays(scene, orthographic))
        assert_as_when_shuffled(scene, origins, directions)
        assert_as_when_shuffled(scene, origins[77:-5], directions[77:-5] * dtype(1e-7))
        assert_as_when_shuffled(scene, origins.reshape(70, 150, 3), directions.reshape(70, 150, 3))
        assert_as_when_shuffled(
            scene, *((origins, directions[0]) if orthographic else (origins[0], directions))
        )
        lengths = np.random.default_rng(1).uniform(0.97, 1.03, (len(origins), 1)).astype(dtype)
        assert_as_when_shuffled(scene, origins, directions * lengths)


def test_beams_change_no_answer_in_a_world_or_a_small_pool(world):
    with tcl.open(world[0], device_memory="100 KiB") as scene:
        assert_as_when_shuffled(scene, *camera_rays(scene, False))
    with tcl.World() as many:
        for shift in (0, 30, 200):
            many.add(
                world[0], transform=[[0.8, 0.6, 0, shift], [-0.6, 0.8, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]]
            )
        many.preload()
        assert_as_when_shuffled(many, *camera_rays(many, False))


@pytest.mark.parametrize(("bad", "value"), [(0, np.nan), (1, np.nan), (1, np.inf), (1, 0), (2, np.nan)])
def test_a_bad_ray_is_refused_in_a_tile_that_meets_nothing(world, bad, value):
    with tcl.open(world[0]) as scene:
        origins, directions = camera_rays(scene, False)
        arrays = [origins, -directions, np.full(len(origins), np.inf)]
        assert not scene.cast(*arrays).hit.any()
        arrays[bad][453] = value
        with pytest.raises(ValueError, match="453"):
            scene.cast(*arrays)


@pytest.mark.parametrize("orthographic", [False, True])
def test_the_width_of_a_camera_s_rows_is_found(orthographic):
    origins, directions = tcl.Camera((9, 7, 5), (0, 0, 0), orthographic=orthographic).rays((150, 70))
    rays = QueryItems(
        (len(origins),), {"origins": origins, "directions": directions}, {}, origins.dtype, None
    )
    assert row_width(rays) == 150
