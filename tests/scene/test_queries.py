"""Every query against float64 brute force, with filters, solid nodes, edits and the smallest pool."""

import dataclasses

import numpy as np
import pyopencl.array
import pytest
from filtered_scenes import random_case, seeds
from hypothesis import Phase, given, settings
from reference import check_hits, slab_times

import treeletcl as tcl
from treeletcl.scene import ordering, queries, running

few = settings(max_examples=settings().max_examples // 2, phases=[Phase.generate])


def arrays_of(result):
    fields = vars(result) if dataclasses.is_dataclass(result) else {"": result}
    arrays = {name: a for name, a in fields.items() if name != "attributes"} | fields.get("attributes", {})
    return {name: a if isinstance(a, np.ndarray) else a.get() for name, a in arrays.items() if a is not None}


def assert_same(a, b):
    for (name, own), other in zip(arrays_of(a).items(), arrays_of(b).values(), strict=True):
        np.testing.assert_array_equal(own, other, err_msg=name, strict=True)


def with_any_pool(scenes, name, *arguments, **keywords):
    small, large = (getattr(scene, name)(*arguments, **keywords) for scene in scenes)
    assert_same(small, large)
    return large


def assert_values(attributes, voxels, coords, expected):
    """The voxels are among `coords`, and have their values."""
    rows = [np.flatnonzero((coords == voxel).all(axis=1))[0] for voxel in voxels]
    for name, values in expected.items():
        np.testing.assert_array_equal(attributes[name], values[rows])


@few
@given(seeds)
def test_rays_that_go_on(tmp_path_factory, seed):
    with random_case(tmp_path_factory, seed) as (scenes, where, coords, attributes, random, spots):
        spots, where = spots[random.integers(0, len(spots), 10)], where or tcl.Filter()
        directions = random.normal(size=spots.shape) * random.choice([1, 1, 1, 1e-3, 1e-12, 0], spots.shape)
        directions[np.abs(directions).max(axis=1) < 0.01, 1] = -2
        origins = spots + random.uniform(0.1, 0.9, spots.shape) - directions * random.choice([0, 40], (10, 1))
        t_min, t_max = random.choice([0, 0, 3.3, 39], 10), random.choice([np.inf, np.inf, 44.4, 2], 10)
        limits = {"t_min": t_min, "t_max": t_max, "where": where}
        hits = with_any_pool(scenes, "cast", origins, directions, **limits)
        crossed = with_any_pool(scenes, "cast_all", origins, directions, **limits)
        sums = with_any_pool(scenes, "integrate", origins, directions, "value", **limits)
        np.testing.assert_array_equal(
            with_any_pool(scenes, "occluded", origins, directions, **limits), hits.hit
        )
    moved = dataclasses.replace(hits, t=hits.t - t_min)
    reach = np.where(t_max < t_min, -np.inf, t_max - t_min)
    check_hits(coords, origins + t_min[:, None] * directions, directions, moved, reach)
    np.testing.assert_array_equal(np.diff(crossed.offsets) > 0, hits.hit)
    np.testing.assert_array_equal(crossed.t_in[crossed.offsets[:-1][hits.hit]], hits.t[hits.hit])
    assert_values(crossed.attributes, crossed.voxel, coords, attributes)
    for i, (origin, direction) in enumerate(zip(origins, directions, strict=True)):
        enter, leave = slab_times(origin, direction, coords, coords + 1)
        enter, leave = enter.max(axis=1).clip(t_min[i]), leave.min(axis=1).clip(None, t_max[i])
        speed, inside = np.linalg.norm(direction), enter < leave
        enter, leave, values = enter[inside], leave[inside], attributes["value"][inside]
        assert sums[i] == pytest.approx((leave - enter) @ values * speed, rel=1e-4, abs=2e-3)
        rows = slice(*crossed.offsets[i : i + 2])
        t_in, t_out = crossed.t_in[rows], crossed.t_out[rows]
        assert (t_in <= t_out).all()
        assert (t_out[:-1] <= t_in[1:] + 1e-4 / speed).all()
        assert (t_out - t_in).sum() == pytest.approx((leave - enter).sum(), abs=1e-3 / speed)
        is_long = (leave - enter) * speed > 1e-3
        own = t_out.searchsorted((enter + leave)[is_long] / 2)
        np.testing.assert_array_equal(crossed.attributes["value"][rows][own], values[is_long])


@few
@given(seeds)
def test_points_and_boxes(tmp_path_factory, seed):
    with random_case(tmp_path_factory, seed) as (scenes, where, coords, attributes, random, spots):
        spots = spots[random.integers(0, len(spots), 24)]
        points = spots + random.normal(size=spots.shape) * random.choice([0, 1, 9, 200, 1e5], (24, 1))
        limits = random.choice([np.inf, np.inf, 6.1, 0], 24)
        near = with_any_pool(scenes, "nearest", points, limits, where)
        lows = spots + random.choice([0, 0.25, -3, -40, 1], spots.shape)
        highs = lows + random.choice([0, 0.5, 1, 6, np.inf], spots.shape)
        meets = with_any_pool(scenes, "overlaps", lows, highs, where)
        found = with_any_pool(scenes, "lookup", spots, where)
    for i, point in enumerate(points):
        distances = np.linalg.norm(np.maximum(np.maximum(coords - point, point - coords - 1), 0), axis=1)
        least = distances.min(initial=np.inf)
        assert near.hit[i] == (least <= limits[i] and len(coords) > 0)
        assert near.distance[i] == (pytest.approx(least, rel=1e-6, abs=1e-5) if near.hit[i] else np.inf)
        if near.hit[i]:
            assert distances[(coords == near.voxel[i]).all(axis=1)] == pytest.approx(
                least, rel=1e-6, abs=1e-5
            )
        if (coords == np.floor(point)).all(axis=1).any():
            assert (near.distance[i], *near.voxel[i]) == (0, *np.floor(point))
        is_past_low = coords + 1 > lows[i]
        assert meets[i] == (is_past_low & ((coords < highs[i]) | (coords <= lows[i]))).all(axis=1).any()
        assert found.hit[i] == (coords == spots[i]).all(axis=1).any()
    for result, voxels in ((near, near.voxel), (found, spots)):
        values = {name: array[result.hit] for name, array in result.attributes.items()}
        assert_values(values, voxels[result.hit], coords, attributes)


@few
@given(seeds)
def test_the_host_keeps_the_same_voxels(tmp_path_factory, seed):
    with random_case(tmp_path_factory, seed) as ((scene, _), where, coords, attributes, random, spots):
        kept = scene.voxels(where=where)
        np.testing.assert_array_equal(kept.coords, coords)
        np.testing.assert_array_equal(kept.attributes["value"], attributes["value"])
        assert scene.count(where=where) == len(coords)
        low = spots[random.integers(len(spots))] - 20
        high = np.add(low, (30, 41, 52))
        box, inside = (low, high), ((low <= coords) & (coords < high)).all(axis=1)
        expected = np.full((30, 41, 52), 9, np.int8)
        expected[tuple((coords[inside] - low).T)] = attributes["label"][inside]
        np.testing.assert_array_equal(scene.dense(box, "label", 9, where), expected, strict=True)
        np.testing.assert_array_equal(scene.dense(box, where=where), expected != 9, strict=True)
        assert scene.count(box, where=where) == inside.sum()


@pytest.fixture(scope="module")
def wall(tmp_path_factory):
    """Voxels of 0.5 from the origin to (2, 8, 8), whose density is 1 plus their x index."""
    coords, path = np.argwhere(np.ones((4, 16, 16))), tmp_path_factory.mktemp("wall") / "a.tlt"
    grid = tcl.VoxelGrid(voxel_size=0.5)
    tcl.build(tcl.Voxels(coords, grid, density=np.float32(1 + coords[:, 0]), color=(1, 2, 3)), path)
    with tcl.open(path) as scene:
        yield scene


@pytest.mark.usefixtures("any_device")
def test_answers_are_in_world_units(wall):
    ray = (-3, 4.2, 4.2), (4, 0, 0)
    assert wall.integrate(*ray, "density").tolist() == [5]
    assert wall.integrate(*ray, "color", 1).tolist() == [[1, 2, 3]]
    assert wall.integrate(*ray).tolist() == [2]
    crossed = wall.cast_all(*ray)
    assert crossed.t_in.tolist() == [0.75, 0.875, 1, 1.125]
    assert crossed.voxel[:, 0].tolist() == [0, 1, 2, 3]
    near = wall.nearest([(5, 12, 4.2), (5, 12, 4.2), (1e30, 0, 0)], [5, 4.999, 9])
    assert (near.distance.tolist(), near.voxel[0].tolist()) == ([5, np.inf, np.inf], [3, 15, 8])
    lows = [(2, 0, 0), (1.99, 0, 0), (-np.inf, 0, 0), (-1e300, 1, 1), (1, 1, 1), (1e20, 0, 0)]
    highs = [(3, 1, 1), (3, 1, 1), (0, 1, 1), (1e300, 1, 1), (1, 1, 1), (np.inf, 1, 1)]
    assert wall.overlaps(lows, highs).tolist() == [False, True, False, True, True, False]


def test_an_infinite_value_is_opaque(scene_of):
    scene = scene_of(tcl.Voxels([(x, 0, 0) for x in range(3)], value=[-2, np.inf, np.nan]))
    sums = scene.integrate([(-1, 0.5, 0.5), (-1, 0.5, 0.5), (2.5, 0.5, 0.5)], (1, 0, 0), "value", [2, 9, 9])
    np.testing.assert_array_equal(sums, [-2, np.inf, np.nan])


def test_a_time_that_comes_back_as_t_min_means_the_next_voxel(wall):
    ray = np.float32([-3.3, 0.21, 0.4]), np.float32([0.7, 0.31, 0.53])
    crossed = wall.cast_all(*ray)
    after = wall.cast(ray[0], np.tile(ray[1], (len(crossed.t_out), 1)), t_min=crossed.t_out)
    np.testing.assert_array_equal(after.voxel[:-1], crossed.voxel[1:])
    assert after.normal[:-1].any(axis=1).all()
    assert not after.hit[-1]


@pytest.mark.parametrize("stray", [-6e-17, 1e-9, -1e-9, -3e-8, 1e-5])
def test_a_ray_that_all_but_runs_along_a_face_keeps_its_length(wall, stray):
    origins = [(-3, 4, 4), (-3, 4, 4.2), (-3, 4 - 4 * stray, 4.2), (-3e9, 4.2 - 3e9 * stray, 4.2)]
    assert wall.integrate(origins, (1, stray, 0)) == pytest.approx(2, abs=1e-3)


def test_rays_from_beyond_a_kernel_s_reach(wall):
    ray = (-1e12, 4.2, 4.2), (1, 0, 0)
    assert (wall.cast_all(*ray, t_min=1e12 + 0.75).t_in - 1e12).tolist() == [0.75, 1, 1.5]
    assert wall.integrate(*ray, "density", 1e12 + 1) == pytest.approx(1.5, abs=1e-3)


def test_any_leading_shape_on_the_host_and_on_the_device(wall):
    random = np.random.default_rng(0)
    first, second = random.uniform(-3, 8, (2, 5, 4, 3)).astype(np.float32)
    limits = random.uniform(0, 3, (5, 4)).astype(np.float32)
    calls = {
        "cast": (first, second, limits),
        "occluded": (first, second, limits),
        "cast_all": (first, second, limits),
        "integrate": (first, second),
        "nearest": (first, limits),
        "overlaps": (first, first + np.abs(second)),
        "lookup": (np.int64(first),),
    }
    for name, arrays in calls.items():
        query = getattr(wall, name)
        shaped, flat = query(*arrays), arrays_of(query(*(a.reshape(20, *a.shape[2:]) for a in arrays)))
        assert_same(shaped, query(*(pyopencl.array.to_device(wall.queue, a) for a in arrays)))
        for field, array in arrays_of(shaped).items():
            rows = flat[field]
            np.testing.assert_array_equal(
                array, rows if name == "cast_all" else rows.reshape(5, 4, *rows.shape[1:])
            )
    every_pair = wall.cast(first[:, :1], second[0], limits[0]).t
    np.testing.assert_array_equal(every_pair[3], wall.cast(first[3, 0], second[0], limits[0]).t)


def test_parts_change_nothing_and_nothing_gives_nothing(wall, monkeypatch):
    origins, directions = np.random.default_rng(0).uniform(-3, 8, (2, 300, 3))
    whole = wall.cast_all(origins, directions)
    monkeypatch.setattr(running, "_MAX_BATCH", 41)
    assert_same(whole, wall.cast_all(origins, directions))
    assert wall.cast_all([], []).offsets.tolist() == [0]
    assert wall.cast_all((9, 9, 9), (1, 1, 1)).voxel.shape == (0, 3)
    assert wall.nearest(np.empty((2, 0, 3))).voxel.shape == (2, 0, 3)


def test_results_too_large_for_memory_are_refused(scene_of, tmp_path):
    rod = scene_of(tcl.Voxels(np.argwhere(np.ones((100_000, 1, 1)))))
    with pytest.raises(MemoryError, match="cross about 1e\\+11 voxels"):
        rod.cast_all((-1, 0.5, 0.5), np.tile((1.0, 0, 0), (10**6, 1)))
    with pytest.raises(MemoryError, match="don't fit in memory"):
        rod.cast(np.zeros((10**6, 1, 3)), np.ones((10**6, 3)))
    with pytest.raises(MemoryError, match="give a smaller box"):
        rod.dense(((0, 0, 0), (1e5, 1e5, 1e5)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.cast((0, 0, 0), np.ones((2, 2, 3)), t_min=[0, -1]), r"t_min\[0, 1\] is negative"),
        (lambda s: s.integrate((0, 0, 0), (1, 0, 0), "mass"), "no attribute 'mass'; it has"),
        (lambda s: s.nearest([(0, 0, 0), (0, np.nan, 0)]), r"points\[1\] is not finite"),
        (lambda s: s.nearest((0, 0, 0), np.nan), r"max_distance\[0\] is NaN"),
        (lambda s: s.nearest((1e30, 0, 0)), "needs a max_distance"),
        (lambda s: s.overlaps((1, 0, 0), (0, 1, 1)), r"lows\[0\] lies above"),
        (lambda s: s.overlaps((0, 0, 0), (np.nan, 1, 1)), r"highs\[0\] has a NaN"),
        (lambda s: s.dense(None, "color", -1), "uint8 cannot hold"),
        (lambda s: s.count(where=tcl.Filter(color=3)), "attributes of one number"),
        (lambda s: s.cast([], [], where=tcl.Filter(mass=3)), "no attribute 'mass'"),
    ],
)
def test_bad_input_is_named(wall, call, message):
    with pytest.raises(ValueError, match=message):
        call(wall)


@pytest.mark.parametrize(("dtype", "scans_leaves"), [(np.float32, 1), (np.float64, 0)])
def test_ordering_points_changes_no_answer(world, monkeypatch, dtype, scans_leaves):
    """Whole-numbered points have many equally near voxels, and far ones many that are nearly so."""
    defines = (("TCL_SCANS_LEAVES", scans_leaves),)
    monkeypatch.setattr(queries, "_NEAREST", dataclasses.replace(queries._NEAREST, defines=defines))
    (path, voxels), random = world, np.random.default_rng(2)
    spots = random.choice(voxels.coords, 5000) + random.integers(-3, 4, (5000, 3)) ** 3 // 2
    points = dtype(spots + random.normal(size=spots.shape) * random.choice([0, 1, 3000], (5000, 1)))
    calls = {"nearest": (points,), "lookup": (spots,), "overlaps": (points, points + 2)}
    with tcl.open(path) as scene, tcl.open(path, "256 KiB") as small:
        monkeypatch.setattr(ordering, "_LEAST_CPU_SCENE_BYTES", 0)
        monkeypatch.setattr(ordering, "_LEAST_GPU_ITEMS", 2)
        ordered = {name: with_any_pool((small, scene), name, *arrays) for name, arrays in calls.items()}
        monkeypatch.setattr(ordering.Ordering, "of", lambda *arguments: None)
        for name, arrays in calls.items():
            assert_same(ordered[name], getattr(scene, name)(*arrays))
    for point, distance in zip(np.float64(points[:60]), ordered["nearest"].distance, strict=False):
        gaps = np.maximum(np.abs(voxels.coords + (0.5 - point)) - 0.5, 0)
        assert distance == pytest.approx(np.einsum("ij,ij->i", gaps, gaps).min() ** 0.5, rel=3e-7, abs=1e-6)
