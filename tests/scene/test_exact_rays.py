import dataclasses

import numpy as np
import pyopencl.array
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_same_hits, check_hits

import treeletcl as tcl
from treeletcl.scene import running

ONE = tcl.Voxels([(0, 0, 0)])


def awkward_rays(random, voxels, count, reach):
    """Rays at voxels' faces, edges and corners, from inside voxels, along axes and planes, and with -0.0."""
    targets = voxels[random.integers(0, len(voxels), count)] + random.choice(
        [0, 0.5, 1, 0.3, 0.81], (count, 3)
    )
    directions = random.choice([0.0, -0.0, 1, -1, 2, -3, 1e-9, -1e-40], (count, 3))
    directions[::2] = random.normal(size=directions[::2].shape)
    directions[np.abs(directions).max(axis=1) < 1e-3, 0] = 1
    return targets - directions * random.choice([0, 1, 7.5, reach], (count, 1)), directions


@given(
    seed=st.integers(0, 2**32),
    side=st.sampled_from([1, 4, 9, 60, 5000, 2**21]),
    offset=st.sampled_from([0, -3, 10**6, -(10**9)]),
    reach=st.sampled_from([30, 1e3, 1e5]),
    t_max=st.sampled_from([np.inf, np.inf, 0, 7.5]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_hits_are_exact(tmp_path_factory, seed, side, offset, reach, t_max, dtype):
    random = np.random.default_rng(seed)
    clumps = random.integers(0, side, (8, 1, 3)) + random.integers(0, 5, (8, 40, 3))
    voxels = np.unique(clumps.reshape(-1, 3), axis=0) + offset
    origins, directions = (a.astype(dtype) for a in awkward_rays(random, voxels, 60, reach))
    path = tmp_path_factory.mktemp("exact") / "a.tlt"
    tcl.build(tcl.Voxels(voxels), path, treelet_bytes=1024)
    with tcl.open(path) as scene:
        hits = scene.cast(origins, directions, t_max)
        assert hits.t.dtype == dtype
        check_hits(voxels, origins, directions, hits, t_max)
        np.testing.assert_array_equal(scene.occluded(origins, directions, t_max), hits.hit)


def test_hits_and_colours_in_a_larger_scene(world, rays):
    path, voxels = world
    with tcl.open(path) as scene:
        hits = scene.cast(*rays)
    check_hits(voxels.coords, rays[0][:80], rays[1][:80], hits)
    colors = dict(zip(map(tuple, voxels.coords.tolist()), voxels.attributes["color"].tolist(), strict=True))
    assert hits.attributes["color"][hits.hit].tolist() == [
        colors[tuple(v)] for v in hits.voxel[hits.hit].tolist()
    ]
    assert not hits.attributes["color"][~hits.hit].any()


@pytest.mark.parametrize("voxel_size", [0.01, 0.1])
@pytest.mark.filterwarnings("ignore:the points lie far apart")
def test_a_cloud_s_own_points_start_inside_their_voxels(scene_of, queue, voxel_size):
    if "cl_khr_fp64" not in queue.device.extensions:
        pytest.skip("without doubles, a point on a face may fall on either side")
    points = np.random.default_rng(4).integers(-3000, 3000, (2000, 3)) / 100
    hits = scene_of(tcl.Points(points), voxel_size=voxel_size).cast(points, (1, -1, 0))
    assert not hits.t.any()
    np.testing.assert_array_equal(hits.voxel, np.floor(points / voxel_size))


@pytest.mark.usefixtures("any_device")
@pytest.mark.parametrize("voxel_size", [0.001, 0.05, 3.0])
def test_survey_coordinates_keep_their_precision(scene_of, voxel_size):
    random, site = np.random.default_rng(2), np.array([665171.37, 5648340.49, -233.5])
    scene = scene_of(tcl.Points(site + random.uniform(0, 12 * voxel_size, (300, 3))), voxel_size=voxel_size)
    voxels = scene.voxels().coords
    origins = site + random.uniform(-20, 30, (200, 3)) * voxel_size
    directions = site + random.uniform(0, 12, (200, 3)) * voxel_size - origins
    hits = scene.cast(origins, directions)
    assert 0.3 < hits.hit.mean() < 1
    check_hits(voxels, origins / voxel_size, directions / voxel_size, hits)


def test_no_ray_slips_through_a_wall_far_away(scene_of):
    wall = np.argwhere(np.ones((1, 70, 70))) + np.array([10**6, 0, 0])
    scene = scene_of(tcl.Voxels(np.concatenate([wall, [(0, -(10**6), 10**5)]])))
    random = np.random.default_rng(3)
    corners = np.column_stack([np.full(200_000, 10**6), random.integers(10, 60, (200_000, 2))])
    origins = corners - random.uniform(0.3, 1, (len(corners), 3)) * (10**6, 10**6, -(10**5))
    assert scene.occluded(origins, corners - origins).all()


@pytest.mark.parametrize("slope", [3e-10, 1e-9, 1.4e-9, 2.6e-9])
def test_rays_that_all_but_run_along_a_face_hit_a_wall_on_time(scene_of, slope):
    wall = scene_of(tcl.Voxels(np.argwhere(np.ones((1, 8, 8)))))
    heights = 4 - slope * 1e5 * np.linspace(0.3, 1.7, 200)
    hits = wall.cast(np.column_stack([np.full(200, -1e5), heights, heights[::-1]]), (1, slope, slope))
    np.testing.assert_allclose(hits.t, 1e5, rtol=0, atol=1.01)


def test_zeros_in_a_direction(scene_of):
    hits = scene_of(ONE).cast([(0.25, 0.75, -3)], [(-0.0, 0, 4)])
    assert (hits.t.tolist(), hits.normal.tolist(), hits.voxel.tolist()) == ([0.75], [[0, 0, -1]], [[0, 0, 0]])


def test_a_ray_along_a_face_belongs_to_the_voxel_above_it(scene_of):
    origins = [(-5, y, z) for y in (0, 1) for z in (0, 1)]
    assert scene_of(ONE).cast(origins, (1, -0.0, 0)).hit.tolist() == [True, False, False, False]


def test_t_max_is_inclusive_and_may_differ_by_ray(scene_of):
    limits = [2, np.nextafter(2, 0), -1, np.inf]
    assert scene_of(ONE).cast(np.tile((0.5, 0.5, -2), (4, 1)), (0, 0, 1), limits).hit.tolist() == [1, 0, 0, 1]


def test_a_negative_t_max_misses_however_small(scene_of):
    hits = scene_of(ONE).cast([(0.5, 0.5, 0.5), (1e12, 5, 5)], [(1, 0, 0), (1e-50, 0, 0)], [-1e-60, np.inf])
    assert not hits.hit.any()


def test_traversal_ends(scene_of):
    assert scene_of(tcl.Voxels([])).cast((70, 0.5, 0.5), (-1, 0, 0)).t.tolist() == [np.inf]
    hits = scene_of(tcl.Voxels([(0, 0, 0), (16, 0, 0), (48, 0, 0)])).cast((70, 0.5, 0.5), (-1, 0, 0))
    assert (hits.voxel.tolist(), hits.t.tolist()) == ([[48, 0, 0]], [21])


def test_a_ray_past_the_step_limit_still_hits(scene_of):
    beside = np.column_stack([np.arange(0, 120_000, 4), np.ones(30_000), np.zeros(30_000)])
    scene = scene_of(tcl.Voxels(np.concatenate([beside, [(120_000, 0, 0)]])))
    scene.preload()
    assert scene.cast((-1, 0.5, 0.5), (1, 0, 0)).t.tolist() == [120_001]
    assert scene.stats.passes > 5


@pytest.mark.parametrize(
    ("distance", "length"), [(1e9, 1), (1e30, 1), (1e300, 1e10), (4, 1e-200), (4, 1e200)]
)
@pytest.mark.usefixtures("any_device")
def test_extreme_origins_and_lengths(scene_of, distance, length):
    hits = scene_of(ONE).cast(
        [(0.5, 0.5, -distance), (1.5, 0.5, -distance), (0.5, 0.5, distance)], (0, 0, length)
    )
    assert hits.t.tolist() == [pytest.approx(distance / length, rel=1e-6), np.inf, np.inf]
    assert hits.normal[0].tolist() == [0, 0, -1]


def test_any_attributes_come_back_by_ray_and_by_index(scene_of):
    coords = np.array([(0, 0, 0), (1, 0, 0), (-70, 0, 0)])
    attributes = {
        "t": np.array([1, 2**63 + 5, 3], np.uint64),
        "is wet?": np.array([True, False, True]),
        "frame": np.arange(12, dtype=np.float16).reshape(3, 2, 2),
    }
    scene = scene_of(tcl.Voxels(coords, **attributes))
    for found in (scene.cast(coords + np.array([0.5, 0.5, 9]), (0, 0, -1)), scene.lookup(coords)):
        assert found.attributes.keys() == attributes.keys()
        for name, values in attributes.items():
            np.testing.assert_array_equal(found.attributes[name], values, strict=True)


def test_attributes_come_back_in_types_that_the_buffer_protocol_calls_native(scene_of):
    scene = scene_of(tcl.Voxels([(0, 0, 0)], height=np.float32([2.5])))
    for found in (scene.voxels(), next(scene.iter_voxels()), scene.lookup([(0, 0, 0)])):
        assert memoryview(found.attributes["height"]).tolist() == [2.5]


def test_lookup_finds_just_the_voxels(world):
    path, voxels = world
    probes = np.concatenate(
        [np.add(voxels.coords[::9], (0, 0, 1)), [(2**62, 0, 0), (2**32 - 100, -100, -100)]]
    )
    present = set(map(tuple, voxels.coords.tolist()))
    with tcl.open(path) as scene:
        assert scene.lookup(probes).hit.tolist() == [tuple(probe) in present for probe in probes.tolist()]
        np.testing.assert_array_equal(
            scene.lookup(voxels.coords).attributes["color"], voxels.attributes["color"]
        )


def test_no_rays(world):
    with tcl.open(world[0]) as scene:
        hits = scene.cast(np.empty((0, 3)), np.empty((0, 3)))
        assert (hits.t.shape, hits.voxel.shape, hits.attributes["color"].shape) == ((0,), (0, 3), (0, 3))
        assert scene.occluded([], []).shape == scene.lookup([]).hit.shape == (0,)


@pytest.mark.parametrize(
    ("origins", "directions", "t_max", "message"),
    [
        ((0, 0, 0), [(1, 0, 0), (0, -0.0, 0)], 1, r"directions\[1\] is zero"),
        ((0, 0, 0), [(1, 0, 0), (np.nan, 1, 0)], 1, r"directions\[1\] is not finite \(NaN"),
        ([(np.inf, 0, 0)], (1, 0, 0), 1, r"origins\[0\] is not finite"),
        ((0, 0, 0), (1, 0, 0), np.nan, r"t_max\[0\] is NaN"),
        (np.zeros((2, 2)), (1, 0, 0), 1, r"origins must have shape \(n, 3\), not \(2, 2\)"),
        (np.zeros((2, 3)), np.ones((3, 3)), 1, r"origins has shape \(2, 3\) and directions \(3, 3\)"),
        (np.zeros((2, 3)), (1, 0, 0), [1, 2, 3], r"t_max must be one number or have shape \(2,\)"),
    ],
)
def test_bad_rays_are_named_and_do_no_harm(scene_of, origins, directions, t_max, message):
    scene = scene_of(ONE)
    for query in (scene.cast, scene.occluded):
        with pytest.raises(ValueError, match=message):
            query(origins, directions, t_max)
    assert scene.cast((0.5, 0.5, 3), (0, 0, -1)).t.tolist() == [2]


def test_layout_and_batching_change_nothing(world, rays, monkeypatch):
    origins, directions = (np.tile(array, (80, 1)) for array in rays)
    with tcl.open(world[0]) as scene:
        whole = scene.cast(origins, directions)
        np.testing.assert_array_equal(whole.voxel, np.tile(scene.cast(*rays).voxel, (80, 1)))
        monkeypatch.setattr(running, "_MAX_BATCH", 150_001)
        assert_same_hits(whole, scene.cast(np.asfortranarray(origins), directions.astype(">f8")))


def test_device_arrays_go_in_and_come_out(world, rays, queue):
    rays = [array.astype(np.float32) for array in (*rays, np.linspace(0, 2, len(rays[0])))]
    rays[0][7] = (0, 0, 1e12)
    with tcl.open(world[0], "60 KiB", queue) as scene:
        for some in (slice(8, None), slice(None)):
            expected = scene.cast(*(array[some] for array in rays))
            on_device = [pyopencl.array.to_device(queue, array[some]) for array in rays]
            hits = scene.cast(*on_device)
            fetched = {name: getattr(hits, name).get() for name in ("hit", "t", "voxel", "normal")}
            color = {"color": hits.attributes["color"].get()}
            assert_same_hits(expected, dataclasses.replace(hits, **fetched, attributes=color))
            np.testing.assert_array_equal(scene.occluded(*on_device).get(), expected.hit)
        from_eye = scene.cast(np.float32([9, 9, 150]), rays[1]).t
        np.testing.assert_array_equal(scene.cast((9, 9, 150), on_device[1]).t.get(), from_eye)
        with pytest.raises(TypeError, match="directions holds float32"):
            scene.cast(pyopencl.array.to_device(queue, rays[0].astype(float)), on_device[1])
        with pytest.raises(ValueError, match="origins is a slice"):
            scene.cast(on_device[0][1:], on_device[1][1:])
