"""Marches, visits and look-ups from a kernel of one's own."""

import numpy as np
import pyopencl.array
import pytest
from filtered_scenes import random_case, seeds
from hypothesis import given, settings
from reference import slab_times

import treeletcl as tcl

SOURCE = """
#include "treeletcl.h"

/* The length in voxels with a label other than 0, that times the label, the hits, and their highest level. */
kernel void march(TCL_PARAMS, global const tcl_filter *where, global const float *rays, int level,
                  global float4 *sums)
{
    TCL_BEGIN(task);
    float4 sum = task.resumed ? sums[task.item] : 0.0f;
    tcl_point origin = tcl_point_at((int3)0, vload3(2 * task.item, rays));
    tcl_ray ray = tcl_make_ray(origin, vload3(2 * task.item + 1, rays));
    ray.where = where;
    ray.level = level;
    tcl_hit hit;
    TCL_MARCH(march, &task, &ray);
    while (tcl_next(&task, &march, TCL_VALUE, &hit) == TCL_HIT) {
        if (!tcl_get_label(&hit, 0)) continue;
        sum.xyz += (float3)((hit.t_out - hit.t) * (float2)(1, tcl_get_label(&hit, 0)), 1);
        sum.w = max(sum.w, (float)hit.level);
    }
    sums[task.item] = sum;
}

/* A checksum of a ray's voxels and labels in order, their count, and how many tcl_next_in_leaf gave. */
kernel void order(TCL_PARAMS, global const tcl_filter *where, global const int *rays, int in_leaf,
                  global int4 *sums)
{
    TCL_BEGIN(task);
    uint4 sum = task.resumed ? as_uint4(sums[task.item]) : 0;
    tcl_point origin = tcl_point_at((int3)0, 0.5f * convert_float3(vload3(2 * task.item, rays)));
    tcl_ray ray = tcl_make_ray(origin, convert_float3(vload3(2 * task.item + 1, rays)));
    ray.where = where;
    ray.t_max = task.item % 3 ? INFINITY : 3.3f;
    tcl_hit hit;
    TCL_MARCH(march, &task, &ray);
    while (tcl_next(&task, &march, TCL_VALUE, &hit) == TCL_HIT) {
        do {
            sum.x = 31 * sum.x + tcl_sum(hit.voxel << (int3)(0, 6, 12)) + 65537 * tcl_get_label(&hit, 0);
            sum.y++;
        } while (in_leaf && tcl_next_in_leaf(&task, &march, TCL_VALUE, &hit) && ++sum.z);
    }
    sums[task.item] = as_int4(sum);
}

/* The voxels of a box, the sum of their labels, and whether its first voxel is there. */
kernel void visit(TCL_PARAMS, global const tcl_filter *where, global const int *boxes, global int4 *sums)
{
    TCL_BEGIN(task);
    int4 sum = task.resumed ? sums[task.item] : 0;
    int3 low = vload3(2 * task.item, boxes);
    tcl_hit hit;
    if (!task.stage) {
        tcl_status status = tcl_lookup(&task, low, where, TCL_NO_VALUE, &hit);
        sums[task.item] = sum = (int4)(0, 0, status == TCL_HIT, 0);
        if (status == TCL_WAIT) return;
        task.stage = 1;
    }
    TCL_VISIT(visit, &task, low, vload3(2 * task.item + 1, boxes), where);
    while (tcl_next_in_box(&task, &visit, TCL_VALUE, &hit) == TCL_HIT)
        sum.xy += (int2)(1, tcl_get_label(&hit, 0)) * (1 << 6 * hit.level);
    sums[task.item] = sum;
}
"""


def run(scene, name, where, rows, *arguments):
    rows = pyopencl.array.to_device(scene.queue, np.ascontiguousarray(rows))
    sums = pyopencl.array.empty(scene.queue, (len(rows), 4), rows.dtype)
    scene.kernel(SOURCE, name)(len(rows), where, rows, *arguments, sums)
    return sums.get()


@settings(max_examples=settings().max_examples // 2)
@given(seeds)
def test_marches_and_visits_count_each_voxel_once(tmp_path_factory, seed):
    with random_case(tmp_path_factory, seed) as (scenes, where, coords, attributes, random, spots):
        corner, labels = np.array(scenes[0].info.corner), attributes["label"]
        coords, spots = coords - corner, spots[random.integers(0, len(spots), 12)] - corner
        directions = random.normal(size=spots.shape) * random.choice([1, 1, 1e-3, 1e-9], spots.shape)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        origins = spots + random.uniform(0.1, 0.9, spots.shape) - directions * random.choice([0, 60], (12, 1))
        rays = np.hstack([origins, directions]).astype(np.float32)
        sums, others = (run(scene, "march", where, rays, 0) for scene in scenes)
        np.testing.assert_array_equal(sums, others)
        for ray, found in zip(rays.astype(float), sums, strict=True):
            enter, leave = slab_times(ray[:3], ray[3:], coords, coords + 1)
            lengths = (leave.min(axis=1) - enter.max(axis=1).clip(0)).clip(0)
            assert found[:2] == pytest.approx([lengths @ (labels != 0), lengths @ labels], abs=2e-3)

        lows = spots - random.choice([0, 3, 30], (12, 1))
        boxes = np.hstack([lows, spots + random.integers(-1, 30, spots.shape)]).astype(np.int32)
        inside = [((box[:3] <= coords) & (coords <= box[3:])).all(axis=1) for box in boxes]
        firsts = [(coords == low).all(axis=1).any() for low in lows]
        expected = [
            [own.sum(), labels[own].sum(), first, 0] for own, first in zip(inside, firsts, strict=True)
        ]
        for scene in scenes:
            assert run(scene, "visit", where, boxes).tolist() == expected


@pytest.mark.parametrize("where", [None, tcl.Filter(within=tcl.Sphere((20, 20, 20), 17), label=range(50))])
def test_stepping_in_a_leaf_finds_the_same_voxels_even_through_corners(tmp_path, where):
    random = np.random.default_rng(0)
    coords = np.argwhere(random.random((40, 40, 40)) < 0.8)
    labels = np.where(coords[:, 0] < 8, 7, random.integers(0, 99, len(coords))).astype(np.int8)
    tcl.build(tcl.Voxels(coords, label=labels), tmp_path / "a.tlt", treelet_bytes=1024)
    rays = np.int32(np.hstack([random.integers(0, 80, (4000, 3)), random.integers(-7, 8, (4000, 3))]))
    rays = rays[rays[:, 3:].any(axis=1)]
    with tcl.open(tmp_path / "a.tlt") as scene:
        one_by_one, in_leaves = (run(scene, "order", where, rays, in_leaf) for in_leaf in (0, 1))
    np.testing.assert_array_equal(in_leaves[:, :2], one_by_one[:, :2])
    assert in_leaves[:, 2].sum() > in_leaves[:, 1].sum() / 5


def test_a_solid_node_is_crossed_in_one_step(tmp_path):
    tcl.build(tcl.Voxels([(0, 0, 0)], label=np.int8([1])), tmp_path / "a.tlt")
    with tcl.open(tmp_path / "a.tlt", writable=True) as scene:
        scene.fill(tcl.Box((0, 0, 0), (4096, 4096, 4096)), label=3)
        scene.set([(4096, 0, 0)], label=1)
        ray = np.float32([[*scene.to_tree((-5, 7.5, 900.5)), 1, 0, 0]])
        length, total, hits, _ = run(scene, "march", None, ray, 0)[0]
        assert (length, total) == (4096, 3 * 4096)
        assert hits <= 4
        assert not run(scene, "march", tcl.Filter(label=1), ray, 0).any()


def test_a_coarse_cell_that_fails_a_filter_is_opened_one_level(scene_of):
    coords = np.argwhere(np.ones((64, 16, 16)))
    ground = coords[:, 2] < 4
    scene = scene_of(
        tcl.Voxels(coords, label=np.where(ground, 2, 5 + (coords.sum(axis=1) % 9 == 0)).astype("i1"))
    )
    ray = np.float32([[*scene.to_tree((8.5, 8.5, 30)), 0, 0, -1]])
    assert run(scene, "march", tcl.Filter(label=5), ray, 2).tolist() == [[16, 80, 1, 2]]
    assert run(scene, "march", tcl.Filter(label=2), ray, 2).tolist() == [[4, 8, 1, 1]]


def test_a_frame_marches_through_what_is_resident_until_it_is_exact(tmp_path_factory):
    with (
        random_case(tmp_path_factory, 5) as ((small, _), _, _, _, _, spots),
        tcl.open(small.path, writable=True) as large,
    ):
        where = tcl.Filter(label=[1, 2, -2])
        rays = np.float32([[*large.to_tree(spot + 0.4), 0.6, 0.1, -0.8] for spot in spots[::200]])
        for _ in range(2000):
            with large.streaming() as frame:
                sums = run(large, "march", where, rays, 0)
            if not frame.demand.requested_count:
                break
        np.testing.assert_array_equal(sums, run(small, "march", where, rays, 0))
