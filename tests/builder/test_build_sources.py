"""Voxels and points, against dictionaries."""

import collections
import math
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
from built import as_dict, as_set, box, header, root_values, voxels
from hypothesis import given
from hypothesis import strategies as st

import treeletcl as tcl


@pytest.fixture
def out(tmp_path):
    return tmp_path / "scene.tlt"


@given(
    seed=st.integers(0, 2**32),
    count=st.integers(1, 400),
    extent=st.sampled_from([1, 3, 5, 17, 300, 2**20, 2**20 + 1, 2**28]),
    offset=st.sampled_from([0, -2, 1000, -(2**40)]),
    chunk=st.sampled_from([7, 1000]),
)
def test_the_last_of_repeated_voxels_wins(tmp_path_factory, seed, count, extent, offset, chunk):
    random, out = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "last.tlt"
    coords = offset + random.integers(0, extent, (count, 3))[random.integers(0, count, count)]
    labels = np.arange(count, dtype=np.int16)
    chunks = (tcl.Voxels(coords[i : i + chunk], label=labels[i : i + chunk]) for i in range(0, count, chunk))
    tcl.build(chunks, out, treelet_bytes=1024)
    assert as_dict(out, "label") == dict(zip(map(tuple, coords.tolist()), labels.tolist(), strict=True))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
@pytest.mark.parametrize("wrap", [list, iter])
def test_narrow_indices_do_not_overflow(out, dtype, wrap):
    coords = np.array([[-128, 127, 0], [127, -128, 5]] * 40_000, dtype)
    tcl.build(wrap([tcl.Voxels(coords)]), out)
    assert as_set(voxels(out)[0]) == as_set(coords[:2])


def test_a_grid_that_is_no_cube(out):
    cells = {(2, 0, 0), (0, 4, 0), (0, 0, 6), (2, 4, 6)}
    grid = np.zeros((3, 5, 7), bool)
    grid[tuple(np.array(list(cells)).T)] = True
    assert tcl.build(tcl.Voxels.from_dense(grid), out).shape == (3, 5, 7)
    assert as_set(voxels(out)[0]) == cells


def test_cost_follows_the_content(out):
    report = tcl.build(tcl.Voxels([[0, 0, 0], [10**6] * 3]), out)
    assert (report.voxel_count, report.treelet_count) == (2, 1)
    assert report.file_bytes == out.stat().st_size


@pytest.mark.parametrize(("low", "high", "depth"), [(-2, 1, 1), (-1, 3, 2), (13, 76, 3), (-2048, 2047, 6)])
def test_the_root_is_as_shallow_as_can_be(out, low, high, depth):
    tcl.build(tcl.Voxels([[low] * 3, [high] * 3]), out)
    assert header(out).depth == depth


def test_uniform_blocks_become_solid(out):
    report = tcl.build(tcl.Voxels(np.indices((64, 64, 64)).reshape(3, -1).T - 64, color=(1, 2, 3)), out)
    assert (report.voxel_count, report.treelet_count) == (64**3, 1)
    assert (voxels(out)[1]["color"] == (1, 2, 3)).all()


@pytest.mark.parametrize("kind", [tcl.Voxels, tcl.Points])
def test_an_empty_source_keeps_its_attributes(out, kind):
    report = tcl.build(kind(np.empty((0, 3)), heat=np.empty(0, np.float32)), out)
    assert (report.voxel_count, report.attributes) == (0, ("heat",))
    assert voxels(out)[1]["heat"].dtype == np.float32


@pytest.mark.parametrize("source", [[], iter(()), tcl.Mesh([], []), tcl.Points([[np.nan, 0, 0]])])
def test_nothing_makes_an_empty_scene(out, source):
    assert tcl.build(source, out, resolution=8).voxel_count == 0
    assert not len(voxels(out)[0])


def mode(values):
    return min(collections.Counter(values).items(), key=lambda item: (-item[1], item[0]))[0]


@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.parametrize("count", [30, 70_000])
def test_points_in_a_voxel_merge_by_each_rule(out, wrap, count):
    random = np.random.default_rng(count)
    positions = random.normal((500_000, -4_000_000, 0), 1, (count, 3))
    numbers = random.integers(0, 5, count)
    points = tcl.Points(
        positions,
        color=np.outer(numbers, [1, 20, 60]),
        heat=numbers / 4,
        label=numbers,
        top=numbers,
        low=numbers,
    )
    tcl.build(wrap([points]), out, voxel_size=0.3, merge={"top": "max", "low": "min"})
    groups = collections.defaultdict(list)
    for position, number in zip(positions.tolist(), numbers.tolist(), strict=True):
        groups[tuple(math.floor(value / 0.3) for value in position)].append(number)
    rules = {
        "color": lambda g: [(2 * scale * sum(g) + len(g)) // (2 * len(g)) for scale in (1, 20, 60)],
        "heat": lambda g: sum(g) / 4 / len(g),
        "label": mode,
        "top": max,
        "low": min,
    }
    for name, rule in rules.items():
        assert as_dict(out, name) == {cell: rule(group) for cell, group in groups.items()}, name
    assert header(out).origin == (0, 0, 0)


def test_coarser_levels_never_average_labels(out):
    source = tcl.Voxels([[0, 0, 0], [1, 0, 0], [2, 0, 0]], label=[90, 2, 90], heat=[0.0, 1, 5], age=[1, 7, 3])
    tcl.build(source, out, merge={"age": "max"})
    assert root_values(out) == {"label": 90, "heat": 2.0, "age": 7}


def test_resolution_counts_far_faces_into_the_last_voxels(out):
    report = tcl.build(tcl.Points([[1, 2, 3], [5, 4, 3], [3, 2.9, 3]]), out, resolution=8)
    assert (report.origin, report.voxel_size, report.shape) == ((1, 2, 3), 0.5, (8, 4, 1))
    assert as_set(voxels(out)[0]) == {(0, 0, 0), (7, 3, 0), (4, 1, 0)}


def test_one_point_is_one_voxel(out):
    assert tcl.build(tcl.Points([[4, 5, 6]] * 3), out, resolution=100).voxel_count == 1


@pytest.mark.parametrize("strays", [[], [[-500_000, -4_000_000, 0]]])
@pytest.mark.parametrize("count", [5000, 200_000])
def test_the_chosen_resolution_leaves_a_scanned_surface_few_holes(out, strays, count):
    positions = np.random.default_rng(0).random((count, 3)) * (30, 30, 0)
    report = tcl.build([tcl.Points(positions), tcl.Points(strays)], out)
    assert report.voxel_count > 0.75 * (30 / report.voxel_size) ** 2 > count / 10
    chunks = (tcl.Points(part) for part in np.array_split(np.vstack([positions, *strays]), 77))
    assert tcl.build(chunks, out, memory=0).resolution == report.resolution


@pytest.mark.parametrize(("count", "repeats"), [(3000, 400), (30_000, 30), (100_000, 6)])
def test_repeated_points_ask_for_no_finer_voxels(out, count, repeats):
    positions = np.random.default_rng(0).random((count, 3)) * (30, 30, 0)
    report = tcl.build(tcl.Points(np.tile(positions, (repeats, 1))), out)
    assert report.voxel_count > 0.75 * (30 / report.voxel_size) ** 2 > count / 20


@pytest.mark.parametrize("count", [5000, 300_000])
@pytest.mark.parametrize("fineness", [5, 16, 300])
def test_voxels_far_finer_than_the_points_spacing_draw_a_size_that_fits(out, count, fineness):
    cloud = tcl.Points(np.random.default_rng(0).random((count, 3)) * (count**0.5, count**0.5, 0))
    with pytest.warns(UserWarning, match="pictures will look faint") as caught:
        tcl.build(cloud, out, voxel_size=1 / fineness)
    size = float(re.search(r"voxel size of about (\S+),", str(caught[0].message))[1])
    with warnings.catch_warnings(action="error"):
        assert 1.5 < count / tcl.build(cloud, out, voxel_size=size).voxel_count < 4
        tcl.build(cloud, out, voxel_size=0.5)
        tcl.build(tcl.Voxels(np.int64(cloud.positions * fineness)), out, voxel_size=1)


def test_a_resolution_far_finer_than_the_points_spacing_draws_one_that_fits(out):
    cloud = tcl.Points(np.random.default_rng(0).random((20_000, 3)) * (1, 1, 0))
    with pytest.warns(UserWarning, match="far apart for a resolution of 4096") as caught:
        tcl.build(cloud, out, resolution=4096)
    resolution = int(re.search(r"resolution of about (\d+),", str(caught[0].message))[1])
    assert 1.5 < 20_000 / tcl.build(cloud, out, resolution=resolution).voxel_count < 4


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_wide_attributes_are_averaged(out, dtype):
    random = np.random.default_rng(0)
    cells, values = random.integers(0, 12, (9000, 3)), (random.random((9000, 7)) * 200).astype(dtype)
    tcl.build(tcl.Points(cells + 0.5, wide=values), out, voxel_size=1, merge={"wide": "mean"})
    found = as_dict(out, "wide")
    for cell in cells[:300]:
        expected = values[(cells == cell).all(axis=1)].mean(axis=0, dtype=np.float64)
        assert np.allclose(found[*cell], expected if dtype is np.float32 else np.floor(expected + 0.5))


@pytest.mark.parametrize("options", [{"voxel_size": 1}, {"resolution": 2}])
def test_points_that_are_not_finite_are_dropped_and_counted(out, options):
    positions = np.tile([[0.5, 0.5, 0.5], [np.nan, 0, 0], [0, np.inf, 0], [1.5, 1.5, 1.5]], (20_000, 1))
    report = tcl.build(tcl.Points(positions, label=np.tile([1, 2, 3, 4], 20_000)), out, **options)
    assert (report.item_count, report.dropped_count) == (80_000, 40_000)
    assert as_dict(out, "label") == {(0, 0, 0): 1, (1, 1, 1): 4}


@pytest.mark.parametrize("size", [3, 70_000])
def test_a_generator_may_reuse_its_arrays(out, size):
    def chunks():
        positions, labels = np.zeros((size, 3)), np.zeros(size, np.uint8)
        for step in range(4):
            positions[:, 0] = labels[:] = step
            yield [tcl.Points(positions, label=labels)]

    tcl.build(chunks(), out, resolution=4)
    assert as_dict(out, "label") == {(step, 0, 0): step for step in range(4)}


def test_sources_may_differ_in_their_attributes(out):
    sources = [
        tcl.Points([[0, 0, 0], [1, 0, 0]], heat=np.float32([8, 6]), label=np.uint8([200, 200])),
        tcl.Points([], label=[]),
        tcl.Points([[0, 0, 0], [2, 0, 0]], color=(10, 20, 30), label=np.int8([-1, -1])[::-1]),
        tcl.Points([[0, 0, 0]], label=np.uint8([200])),
    ]
    tcl.build(sources, out, voxel_size=1)
    _, attributes = voxels(out)
    assert attributes["color"].tolist() == [[10, 20, 30], [255, 255, 255], [10, 20, 30]]
    np.testing.assert_array_equal(attributes["heat"], [8, 6, np.nan])
    assert attributes["label"].tolist() == [200, 200, -1]


@pytest.mark.parametrize("other", [np.uint64([1]), np.float32([1]), np.zeros((1, 2), int)])
def test_attributes_that_no_one_type_holds_are_refused(out, other):
    with pytest.raises(ValueError, match=r"'id' is int64 .* in one source"):
        tcl.build([tcl.Voxels([0, 0, 0], id=[-(2**53) - 1]), tcl.Voxels([1, 0, 0], id=other)], out)


def test_voxels_replace_what_points_and_meshes_put_there(out):
    sources = [
        tcl.Voxels([[0, 0, 0]], color=(1, 1, 1)),
        tcl.Points([[0.1, 0.1, 0.1], [0.7, 0.1, 0.1]], color=(2, 2, 2)),
        box(2.1, 2.2, color=(3, 3, 3)),
    ]
    tcl.build(sources, out, voxel_size=0.5)
    assert as_dict(out, "color") == {(0, 0, 0): [1, 1, 1], (1, 0, 0): [2, 2, 2], (4, 4, 4): [3, 3, 3]}
    with pytest.raises(ValueError, match="give voxel_size"):
        tcl.build(sources, out, resolution=8)


@pytest.mark.parametrize("options", [{"resolution": 4}, {"solid": True}])
def test_options_that_do_nothing_to_voxels_say_so(out, options):
    with pytest.warns(UserWarning, match="has no effect"):
        tcl.build(tcl.Voxels([[0, 0, 0], [99, 0, 0]]), out, **options)
    assert as_set(voxels(out)[0]) == {(0, 0, 0), (99, 0, 0)}


def test_the_widest_values(out):
    features = np.random.default_rng(1).random((3000, 1020), np.float32)
    tcl.build(tcl.Voxels(np.indices((30, 10, 10)).reshape(3, -1).T, features=features), out)
    assert np.array_equal(voxels(out)[1]["features"], features)


@pytest.mark.parametrize(
    ("source", "options", "error", "text"),
    [
        (np.zeros((4, 3)), {}, TypeError, "not ndarray"),
        ([None], {}, TypeError, "not NoneType"),
        ([], {"resolution": 8, "voxel_size": 1}, ValueError, "not both"),
        ([], {"resolution": 0}, ValueError, "resolution is 0"),
        ([], {"resolution": 2**28 + 1}, ValueError, "268,435,456"),
        ([], {"resolution": 8.5}, TypeError, "must be an int"),
        ([], {"voxel_size": math.nan}, ValueError, "positive and finite"),
        ([], {"voxel_size": "1"}, TypeError, "must be a number"),
        ([], {"up": "w"}, ValueError, "up is 'w'"),
        ([], {"memory": "lots"}, ValueError, "memory is 'lots'"),
        ([], {"treelet_bytes": 3000}, ValueError, "power of two"),
        ([], {"executor": 4}, TypeError, "Executor"),
        ([], {"merge": {"color": "median"}}, ValueError, "mean, max"),
        ([], {"merge": {"heat": "max"}}, ValueError, "heat"),
        ([], {"scratch": "no/such/folder"}, FileNotFoundError, "temporary files"),
        (tcl.Voxels([[0, 0, 0], [0, 2**28, 0]]), {}, ValueError, "268,435,457 voxels along y"),
        (tcl.Voxels([[-(2**63), 0, 0], [2**63 - 1, 0, 0]]), {}, ValueError, r"2\*\*52"),
        (tcl.Points([[1e308, 0, 0]]), {"voxel_size": 1e-9}, ValueError, r"2\*\*52"),
        (tcl.Points([[1e308, 0, 0], [-1e308, 0, 0]]), {}, ValueError, "across"),
        (box(0, 1), {"resolution": 2**27}, ValueError, "temporary files"),
        (box(0, 1), {"resolution": 2**21, "solid": True}, ValueError, "solid takes up to"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_refusals_name_the_cause_and_leave_nothing(out, source, options, error, text):
    with pytest.raises(error, match=text):
        tcl.build(source, out, **options)
    assert not list(out.parent.iterdir())


def test_voxels_and_points_need_no_opencl(out):
    code = (
        "import sys, treeletcl as tcl\n"
        "tcl.build([tcl.Points([0, 0, 0]), tcl.Voxels([1, 1, 1])], sys.argv[1])\n"
        "assert 'pyopencl' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, out], check=True)
    assert header(out).voxel_count == 2
