"""A world agrees with its instances cast one by one, whatever its budget."""

from contextlib import contextmanager

import numpy as np
import pyopencl.array
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import slab_times
from world_cases import (
    TOLERANCE,
    assert_agrees,
    assert_identical,
    least_budget,
    matrix,
    one_by_one,
    random_transform,
    rays_at,
    to_scene,
    with_all_kinds,
)

import treeletcl as tcl

seeds, spare_slots = st.integers(0, 2**32 - 1), st.sampled_from([0, 1, 5, 30])
few = settings(max_examples=settings().max_examples // 10)


@contextmanager
def two_worlds(scenes, random, spare, count):
    """The same instances in a tight pool and in a roomy one. The first four are one of each scene."""
    chosen = [*scenes, *(scenes[index] for index in random.integers(0, len(scenes), count))]
    placed = {index: (scene, random_transform(random)) for index, scene in enumerate(chosen)}
    with tcl.World(least_budget(spare)) as small, tcl.World() as large:
        for world in (small, large):
            for index, (scene, transform) in placed.items():
                assert world.add(scene.path, transform).index == index
        yield small, large, placed


@few
@given(seeds, spare_slots, st.sampled_from([0, 3, 12]))
def test_casts_follow_moves_removals_and_additions(scenes, seed, spare, count):
    random = np.random.default_rng(seed)
    with two_worlds(scenes, random, spare, count) as (small, large, placed):
        for _ in range(2):
            rays, t_max = rays_at(random, placed, 150), random.choice([np.inf, 305, 12], 150)
            hits = small.cast(*rays, t_max)
            assert_identical(hits, large.cast(*rays, t_max))
            assert_agrees(hits, one_by_one(placed, *rays, t_max=t_max))
            assert small.stats.device_bytes <= least_budget(spare)

            moved, replaced = random.choice(len(placed), 2, replace=False).tolist()
            for index in (moved, replaced):
                placed[index] = placed[index][0], random_transform(random)
            for world in (small, large):
                world.instance(moved).transform = placed[moved][1]
                again = world.add(placed[replaced][0].path)
                world.remove(replaced)
                assert world.add(placed[replaced][0].path, placed[replaced][1]).index == replaced
                world.remove(again)
        assert spare > 5 or small.stats.evictions


def lengths_in(scene, transform, origins, directions, t_min=0, t_max=np.inf):
    """Return how long each ray is in each voxel of an instance, and each voxel's label."""
    voxels, info = scene.voxels(), scene.info
    low = info.origin + voxels.coords * info.voxel_size
    rows = []
    for origin, direction in zip(*to_scene(transform, origins, directions), strict=True):
        enter, leave = slab_times(origin, direction, low, low + info.voxel_size)
        rows.append((leave.min(axis=1).clip(None, t_max) - enter.max(axis=1).clip(t_min)).clip(0))
    return np.array(rows), voxels.attributes.get("label", np.zeros(len(low)))


@few
@given(seeds, spare_slots)
def test_every_crossing_of_overlapping_instances_comes_once_and_in_order(scenes, seed, spare):
    random = np.random.default_rng(seed)
    with two_worlds(scenes, random, spare, 1) as (small, large, placed):
        placed[5] = placed[2]
        for world in (small, large):
            world.add(placed[2][0].path, placed[2][1])
        rays, limits = rays_at(random, placed, 12), {"t_min": 7, "t_max": random.choice([np.inf, 310])}
        crossed = small.cast_all(*rays, **limits)
        assert_identical(crossed, large.cast_all(*rays, **limits))
        sums = small.integrate(*rays, "label", **limits)
        np.testing.assert_array_equal(sums, large.integrate(*rays, "label", **limits))
    ray_of, lengths = np.repeat(np.arange(12), np.diff(crossed.offsets)), crossed.t_out - crossed.t_in
    np.testing.assert_allclose(
        sums, np.bincount(ray_of, lengths * crossed.attributes["label"], 12), atol=0.01
    )
    assert (np.diff(crossed.t_in)[np.diff(ray_of) == 0] >= 0).all()
    assert len(np.unique(np.column_stack([ray_of, crossed.instance, crossed.voxel]), axis=0)) == len(ray_of)
    for index, (scene, transform) in placed.items():
        expected, labels = lengths_in(scene, transform, *rays, **limits)
        own = lengths * (crossed.instance == index)
        for found, right in (
            (own, expected.sum(axis=1)),
            (own * crossed.attributes["label"], expected @ labels),
        ):
            np.testing.assert_allclose(np.bincount(ray_of, found, 12), right, atol=20 * TOLERANCE)


@pytest.mark.parametrize("spare", [0, 1000])
def test_a_march_goes_on_through_volumes_that_abut_nest_and_coincide(scenes, spare):
    cube = tcl.Voxels(at := np.argwhere(np.ones((12, 12, 12))), label=np.int16(at.sum(axis=1) % 7))
    transforms = [matrix(shift=(0, 0, z)) for z in (12, 0, 40, 40, 70)] + [matrix(np.eye(3) / 2, (3, 3, 73))]
    origins = [(x, 5.2, -1.0) for x in (3.3, 4.7, 8.1)]
    with with_all_kinds(scenes, least_budget(spare)) as world:
        cubes = world.add_many(cube, transforms, treelet_bytes=1024)
        crossed = world.cast_all(origins, (0, 0, 1))
    rows = [
        (m[2, 3] + m[2, 2] * z + 1, i, z)
        for i, m in zip(cubes.indices, transforms, strict=True)
        for z in range(12)
    ]
    found = np.column_stack([crossed.t_in, crossed.instance, crossed.voxel[:, 2]])
    np.testing.assert_allclose(found, 3 * sorted(rows), atol=1e-4)
    np.testing.assert_array_equal(crossed.attributes["label"], crossed.voxel.sum(axis=1) % 7)


def test_one_instance_gives_a_volume_unequal_spacing(scenes):
    placed = scenes[2], matrix(np.diag([0.5, 0.5, 3.0]), (1, 2, 3))
    rays = rays_at(np.random.default_rng(0), {0: placed}, 60)
    lengths, labels = lengths_in(*placed, *rays)
    with tcl.World(least_budget()) as world:
        world.add(*placed)
        np.testing.assert_allclose(world.integrate(*rays, "label"), lengths @ labels, atol=20 * TOLERANCE)
    assert (lengths @ labels).max() > 20


@few
@given(seeds, spare_slots)
def test_a_filter_goes_by_world_coordinates_and_reads_a_missing_attribute_as_zero(scenes, seed, spare):
    random = np.random.default_rng(seed)
    low, normal, labels = random.uniform(-90, -10, 3), random.normal(size=3), [[0, 3], [1, 2, -1]][seed % 2]
    shapes = (
        tcl.Box(low, np.add(low, (130, 130, np.inf))),
        tcl.Sphere((0, 0, 0), 80),
        tcl.HalfSpace(20 * normal, normal),
    )
    where = tcl.Filter(within=shapes, label=labels)
    with two_worlds(scenes, random, spare, 2) as (small, large, placed), tcl.World() as kept:
        indices = []
        for index, (scene, transform) in placed.items():
            voxels, info = scene.voxels(), scene.info
            at = (info.origin + (voxels.coords + 0.5) * info.voxel_size) @ transform[:3, :3].T + transform[
                :3, 3
            ]
            passes = ((at >= shapes[0].low) & (at < shapes[0].high)).all(axis=1) & (
                (at - 20 * normal) @ normal <= 0
            )
            passes &= (np.linalg.norm(at, axis=1) <= 80) & np.isin(voxels.attributes.get("label", 0), labels)
            if passes.any():
                kept.add(tcl.Voxels(voxels.coords[passes], voxels.grid), transform)
                indices.append(index)
        rays = rays_at(random, placed, 200)
        hits, expected = small.cast(*rays, where=where), kept.cast(*rays)
        assert_identical(hits, large.cast(*rays, where=where))
        differs = hits.instance != np.array([*indices, -1])[expected.instance]
        assert np.count_nonzero(differs | (hits.voxel != expected.voxel).any(axis=1)) <= 2


def test_a_box_keeps_the_voxels_whose_centres_are_on_its_low_side_only(scenes):
    with with_all_kinds(scenes) as world:
        world.add(tcl.Voxels([(x, 0, 0) for x in range(8)]), matrix(shift=(100, 0, 0)))
        rays = np.array([(0, 0.5, 0.5), (200, 0.5, 0.5)]), np.array([(1.0, 0, 0), (-1, 0, 0)])
        hits = world.cast(*rays, where=tcl.Filter(within=tcl.Box((102.5, 0, 0), (105.5, 1, 1))))
        assert hits.voxel[:, 0].tolist() == [2, 4]
        with pytest.raises(ValueError, match="no attribute 'age'"):
            world.cast(*rays, where=tcl.Filter(age=1))


def test_many_instances_make_a_sound_tree():
    random, count = np.random.default_rng(0), 3000
    places = random.permutation(np.argwhere(np.ones((60, 50, 1)))) * 10.0
    transforms = np.tile(np.eye(4), (count, 1, 1))
    transforms[:, :3, 3] = places
    transforms[:50, :3, :3] *= 9
    with tcl.World() as world:
        cubes = world.add_many(tcl.Voxels([(0, 0, 0)]), transforms)
        for _ in range(2):
            above = transforms[:, :3, 3] + (0.5, 0.5, 99)
            np.testing.assert_array_equal(world.cast(above, (0, 0, -1)).instance, cubes.indices)
            cubes.transforms = transforms = transforms[::-1]
        cubes.transforms = np.broadcast_to(np.eye(4), (count, 4, 4))
        assert world.cast((0.5, 0.5, 9), (0, 0, -1)).instance.tolist() == [0]


@pytest.mark.parametrize("offset", [(0, 0, 0), (512_345.678, 5_432_109.876, 300)])
def test_instances_far_apart_and_far_out_keep_their_precision(scenes, offset):
    random = np.random.default_rng(1)
    turn = np.linalg.qr(random.normal(size=(3, 3)))[0]
    placed = {
        0: (scenes[0], matrix(turn * 0.001, offset)),
        1: (scenes[1], matrix(turn.T * 0.01, np.add(offset, (3e5, -2e5, 0)))),
    }
    with tcl.World() as world:
        for scene, transform in placed.values():
            world.add(scene, transform)
        origins, directions = rays_at(random, {0: (scenes[0], matrix(turn))}, 300)
        origins = origins * 0.001 + offset
        hits, expected = (
            world.cast(origins, directions * 0.001),
            one_by_one(placed, origins, directions * 0.001),
        )
        assert hits.hit.mean() > 0.3
        assert_agrees(hits, expected)
        # A ray along an axis stays exact over 3e8 voxels.
        across = (
            np.add(offset, (3e5, 0, 0)) + random.uniform(-0.04, 0.04, (300, 3)),
            np.tile((-1.0, 0, 0), (300, 1)),
        )
        hits, expected = world.cast(*across), one_by_one(placed, *across)
        assert hits.hit.mean() > 0.1
        assert_agrees(hits, expected, 4)


def test_attributes_widen_to_a_type_that_holds_every_scenes_values():
    rows = [
        {
            "a": np.uint8([200]),
            "b": np.float32([-1.5]),
            "c": np.int8([[-1, 2, 3]]),
            "d": np.int32([-7]),
            "e": np.int8([-4]),
        },
        {
            "d": np.float32([0.25]),
            "a": np.int8([-3]),
            "b": np.float64([1e-3]),
            "c": np.int16([[4, -500, 6]]),
            "e": np.int64([2**40]),
        },
    ]
    with tcl.World() as world:
        for x, attributes in enumerate(rows):
            world.add(tcl.Voxels([(x, 0, 0)], **attributes))
        found = world.cast([(0.5, 0.5, 5), (1.5, 0.5, 5)], (0, 0, -1)).attributes
        for name, values in found.items():
            expected = np.concatenate([row[name] for row in rows])
            np.testing.assert_array_equal(values, expected, strict=True)
        with pytest.raises(ValueError, match="'c' has shape"):
            world.add(tcl.Voxels([(0, 0, 0)], c=np.int8([1])))
        assert world.instance_count == 2


SOURCE = """
#include "treeletcl.h"

/* Describe each ray's hit, and what a beam around it says. */
kernel void describe(TCL_PARAMS, global const ulong *points, global const float *ways, global float8 *out)
{
    TCL_BEGIN(task);
    tcl_point origin;
    tcl_load_point(&task, points, task.item, &origin);
    tcl_ray ray = tcl_make_ray(origin, vload3(task.item, ways));
    float start = tcl_beam(&task, &ray, (float3)0.5f, (float3)0.01f);
    tcl_hit hit;
    tcl_status status = tcl_trace(&task, &ray, TCL_NO_VALUE, &hit);
    if (status == TCL_WAIT) return;
    out[task.item] = -1.0f;
    if (status != TCL_HIT) return;
    tcl_point point = tcl_hit_point(&ray, &hit);
    out[task.item] = (float8)(tcl_hit_instance(&hit), tcl_voxel_index(&task, hit.voxel).x, hit.t, start,
                              convert_float3(point.voxel) + point.offset, distance(tcl_hit_center(&hit),
                              convert_float3(point.voxel)) / (tcl_hit_width(&hit) + 2));
}
"""


def test_a_kernel_of_ones_own_takes_a_world(scenes):
    random = np.random.default_rng(2)
    with two_worlds(scenes, random, 0, 4) as (small, large, placed):
        origins, directions = rays_at(random, placed, 300)
        directions = directions.astype(np.float32)
        large.preload()
        for world in (small, large):
            hits, unit = world.cast(origins, np.float64(directions)), world.info.voxel_size
            out = pyopencl.array.empty(world.queue, (300, 8), np.float32)
            inputs = (pyopencl.array.to_device(world.queue, array) for array in (origins, directions))
            world.kernel(SOURCE, "describe")(300, *inputs, out)
            np.testing.assert_array_equal(out.get()[:, 0], hits.instance)
            _, x, t, start, *point, off_center = out.get()[hits.hit].T
            np.testing.assert_array_equal(x, hits.voxel[hits.hit, 0])
            np.testing.assert_allclose(t * unit, hits.t[hits.hit], rtol=1e-5)
            assert (start <= t).all()
            assert (start > 0.5 * t).mean() > 0.1
            at = world.to_tree(origins[hits.hit] + hits.t[hits.hit, None] * directions[hits.hit])
            np.testing.assert_allclose(np.transpose(point), at, atol=0.01 / unit + 0.01)
            assert off_center.max() < 1.5
