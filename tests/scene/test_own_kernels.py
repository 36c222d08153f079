import numpy as np
import pyopencl.array
import pytest

import treeletcl as tcl

SOURCE = """
#include "treeletcl.h"

/* Down from a point to the ground, then up from there to whatever covers it. */
kernel void there_and_back(TCL_PARAMS, global const ulong *points, global tcl_point *grounds,
                           global float2 *times)
{
    TCL_BEGIN(task);
    for (; task.stage < 2; task.stage++) {
        tcl_point origin = grounds[task.item];
        if (task.stage == 0 && !tcl_load_point(&task, points, task.item, &origin)) {
            tcl_reject(&task);
            return;
        }
        tcl_ray ray = tcl_make_ray(origin, task.stage ? (float3)(0, 0, 1) : (float3)(0.25f, 0, -1));
        tcl_hit hit;
        tcl_status status = tcl_trace(&task, &ray, TCL_NO_VALUE, &hit);
        if (status != TCL_HIT) return;
        ((global float *)(times + task.item))[task.stage] = hit.t;
        grounds[task.item] = tcl_hit_point(&ray, &hit);
    }
}

/* A fan of rays from one point, at some level of detail, with or without a beam for each 64. */
kernel void fan(TCL_PARAMS, float3 eye, float spread, int with_beam, global float4 *hits)
{
    TCL_BEGIN(task);
    int2 tile = (int2)(task.item / 64 % 16, task.item / 1024);
    int2 pixel = (int2)(task.item % 8, task.item / 8 % 8);
    float3 middle = (float3)((convert_float2(8 * tile) - 60.5f) / 128, -1);
    tcl_ray ray = tcl_make_ray(tcl_point_at((int3)0, eye), middle);
    ray.spread = spread;
    if (with_beam) ray.t_min = tcl_beam(&task, &ray, (float3)0, (float3)(3.5f / 128, 3.5f / 128, 0));
    ray.direction.xy += (convert_float2(pixel) - 3.5f) / 128;
    tcl_hit hit;
    tcl_status status = tcl_trace(&task, &ray, TCL_VALUE, &hit);
    if (status == TCL_MISS) hits[task.item] = (float4)(INFINITY, 0, 0, 1);
    if (status == TCL_HIT) hits[task.item] = (float4)(hit.t, hit.level, tcl_get_color(&hit, 1), hit.exact);
}
"""


def fan(scene, spread=0.0, with_beam=False, source=SOURCE):
    hits = pyopencl.array.empty(scene.queue, (128 * 128, 4), np.float32)
    eye = pyopencl.cltypes.make_float3(*scene.to_tree((20.0, 31.0, 170.0)))[()]
    scene.kernel(source, "fan")(len(hits), eye, np.float32(spread), np.int32(with_beam), hits)
    return hits.get()


def test_several_rays_an_item_resume_with_any_pool(world, queue):
    points = np.random.default_rng(0).uniform((-90, -90, 160), (90, 150, 170), (3000, 3))
    results = []
    for memory in (None, "12 KiB"):
        with tcl.open(world[0], memory, queue) as scene:
            times = pyopencl.array.zeros(queue, (len(points), 2), np.float32) + np.float32(np.inf)
            grounds = pyopencl.array.zeros(queue, (len(points), 8), np.int32)
            scene.kernel(SOURCE, "there_and_back")(
                len(points), pyopencl.array.to_device(queue, points), grounds, times
            )
            results.append(times.get())
            np.testing.assert_array_equal(results[-1][:, 0], scene.cast(points, (0.25, 0, -1)).t)
    np.testing.assert_array_equal(*results)
    assert np.isfinite(results[0][:, 1]).sum() > 20
    assert (results[0][:, 1] > 0).all()


@pytest.mark.parametrize("spread", [0, 0.025])
def test_a_beam_changes_no_hit(world, spread):
    with tcl.open(world[0]) as scene, tcl.open(world[0], "40 KiB") as small:
        expected = fan(scene, spread)
        np.testing.assert_array_equal(fan(scene, spread, with_beam=True), expected)
        np.testing.assert_array_equal(fan(small, spread, with_beam=True), expected)
    t, level = expected[np.isfinite(expected[:, 0]), :2].T
    assert (4**level <= np.maximum(1, 1.2 * spread * t)).all()
    assert (level[spread * t > 5] >= 1).all()


def test_pausing_at_the_step_limit_changes_no_hit(world):
    with tcl.open(world[0]) as scene:
        expected, passes = fan(scene), scene.stats.passes
        np.testing.assert_array_equal(fan(scene, source="#define TCL_STEP_LIMIT 5\n" + SOURCE), expected)
        assert scene.stats.passes > passes + 4


def test_frames_have_no_holes_and_converge(world):
    with tcl.open(world[0]) as whole, tcl.open(world[0]) as scene:
        expected = fan(whole)
        for _ in range(2000):
            with scene.streaming("32 KiB") as frame:
                hits = fan(scene)
            assert (hits[:, 0] <= expected[:, 0]).all()
            assert hits[:, 3].all() == (frame.demand.requested_count == 0)
            if hits[:, 3].all():
                break
    np.testing.assert_array_equal(hits, expected)


def test_attributes_are_read_in_their_own_types(scene_of):
    values = {"a": np.int8(-3), "b": np.float16(0.5), "c": np.float64(1e-3), "d e": np.uint32([[7, 2**20]])}
    scene = scene_of(tcl.Voxels([(5, 5, 5)], **values))
    source = """
    #include "treeletcl.h"
    kernel void values(TCL_PARAMS, global float4 *out) {
        TCL_BEGIN(task);
        tcl_ray ray = tcl_make_ray(tcl_point_at((int3)0, (float3)0.5f), (float3)1);
        tcl_hit hit;
        if (tcl_trace(&task, &ray, TCL_VALUE, &hit) == TCL_HIT && TCL_HAS_a)
            *out = (float4)(tcl_get_a(&hit, 0), tcl_get_b(&hit, 0), tcl_get_c(&hit, 0), tcl_get_3(&hit, 1));
    }"""
    out = pyopencl.array.zeros(scene.queue, 4, np.float32)
    scene.kernel(source, "values")(1, out)
    assert out.get().tolist() == pytest.approx([-3, 0.5, 1e-3, 2**20])


def test_mistakes_are_named(world):
    with tcl.open(world[0]) as scene:
        # NVIDIA's compiler ignores #line.
        place = "" if "NVIDIA" in scene.queue.device.vendor else "source:2:.*"
        with pytest.raises(tcl.DeviceError, match=place + "nonsense"):
            scene.kernel('#include "treeletcl.h"\nnonsense here;', "none")
        with pytest.raises(ValueError, match=r"no kernel 'absent'; it has .*fan"):
            scene.kernel(SOURCE, "absent")
        kernel = scene.kernel(SOURCE, "there_and_back")
        points = pyopencl.array.to_device(scene.queue, np.array([(0, 0, 0), (np.nan, 0, 0)]))
        scratch = pyopencl.array.zeros(scene.queue, 64, np.int32)
        with pytest.raises(ValueError, match="rejected item 1"):
            kernel(2, points, scratch, scratch.copy())
        with pytest.raises(TypeError, match=r"points\) holds float32"):
            kernel(2, points.view(np.float32), scratch, scratch)
        with pytest.raises(TypeError, match="takes 3 arguments"):
            kernel(2, points)
        with pytest.raises(TypeError, match=r"np\.float32\(1\.0\)"):
            kernel(2, points, scratch, 1.0)
        with scene.streaming(), pytest.raises(ValueError, match="cannot call cast within"):
            scene.cast((0, 0, 0), (1, 0, 0))
