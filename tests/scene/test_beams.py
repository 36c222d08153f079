import numpy as np
import pyopencl.array
import pytest

import treeletcl as tcl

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
