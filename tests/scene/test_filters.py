"""What a filter keeps, on the host and in kernels, and the commands' way to write one."""

import numpy as np
import pytest

import treeletcl as tcl
from treeletcl.cli.filters import parse_where
from treeletcl.opencl.device import _build

INF = np.inf
NUMBERS = {
    "bool": [False, True],
    "int8": [-128, -3, -1, 0, 1, 127],
    "uint16": [0, 1, 300, 65535],
    "int64": [-(2**63), -3, 0, 2**53 + 1, 2**53, 2**63 - 1],
    "uint64": [0, 1, 2**53 + 1, 2**53, 2**64 - 1],
    **{f"float{bits}": [-INF, -3, -0.1, -0.0, 0, 0.1, 1, 300, INF, np.nan] for bits in (16, 32, 64)},
}
RANGES = [
    (-INF, INF),
    (0, 0),
    (-3, -0.1),
    (-2.5, 0.1),
    (0.1, 0.1),
    (1, INF),
    (2**53 + 1, 2**53 + 1),
    (-INF, -1),
]


def test_tests_of_every_type_agree_with_plain_comparisons(scene_of):
    coords = np.argwhere(np.ones((300, 1, 1)))
    columns = {name: np.resize(np.array(numbers, name), 300) for name, numbers in NUMBERS.items()}
    scene = scene_of(tcl.Voxels(coords, **columns), merge=dict.fromkeys(columns, "max"))
    scene.lookup(coords, tcl.Filter())
    builds = _build.cache_info().misses
    for name, values in columns.items():
        for low, high in RANGES:
            with np.errstate(over="ignore"):
                exact = values if values.dtype.kind == "f" else values.astype(object)
                keeps = (low <= exact) & (exact <= high)
            between = tcl.Between(low, high)
            for test, expected in ((between, keeps), (tcl.Except(between, between), ~keeps)):
                where = tcl.Filter({name: test})
                np.testing.assert_array_equal(scene.lookup(coords, where).hit, expected, f"{name} {test}")
                np.testing.assert_array_equal(scene.dense(where=where).ravel(), expected, f"{name} {test}")
    assert _build.cache_info().misses == builds


def test_regions_keep_what_edits_fill_and_follow_the_root(tmp_path):
    grid = tcl.VoxelGrid((665171.37, 5648340.49, -233.5), 0.05)
    tcl.build(tcl.Voxels([(0, 0, 0)], grid, label=np.uint8([1])), tmp_path / "a.tlt")
    sphere = tcl.Sphere(np.add(grid.origin, (0.31, -0.4, 0.77)), 0.93)
    with tcl.open(tmp_path / "a.tlt", writable=True) as scene:
        where = tcl.Filter(within=sphere)
        assert scene.lookup([(0, 0, 0)], where).hit.all()
        scene.fill(tcl.Box(sphere.center - 2, sphere.center + 2), label=1)
        scene.fill(sphere, label=2)
        every = scene.voxels()
        np.testing.assert_array_equal(scene.lookup(every.coords, where).hit, every.attributes["label"] == 2)
        assert scene.count(where=where) == scene.count(where=tcl.Filter(label=2))
        far = np.add(grid.origin, 1e15)
        for region, count in [
            (tcl.Sphere(far, 1e16), len(every)),
            (tcl.Sphere(far, 1e14), 0),
            (tcl.HalfSpace(far, (1e-300, 0, 0)), len(every)),
            (tcl.HalfSpace(far, (-1e300, -1, 0)), 0),
        ]:
            assert scene.count(where=tcl.Filter(within=region)) == count
            assert scene.lookup(every.coords, tcl.Filter(within=region)).hit.sum() == count


def test_a_vast_solid_is_cut_without_walking_it(tmp_path):
    tcl.build(tcl.Voxels([(0, 0, 0)], label=np.uint8([1])), tmp_path / "a.tlt")
    with tcl.open(tmp_path / "a.tlt", writable=True) as scene:
        scene.fill(tcl.Box((0, 0, 0), [2**20] * 3), label=2)
        below = tcl.Filter(within=tcl.HalfSpace((0, 0, 2**19), (0, 0, 1)))
        assert (scene.count(where=below), scene.count(where=tcl.Filter(label=1))) == (2**59, 0)
        assert scene.cast((9.5, 9.5, 2**20), (0, 0, -1), where=below).t.tolist() == [2**19]
        assert not scene.nearest((5, 5, 5), where=tcl.Filter(label=1)).hit.any()
        assert scene.stats.passes < 10


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["label=2,6"], [2, 6]),
        (["label != 1..7", "label=..8"], [0, 8]),
        (["box=1,0,0,4,inf,1", "label!=2"], [1, 3]),
        (["sphere=5.5,0.5,0.5,1"], [4, 5, 6]),
        (["halfspace=7,0,0,-1,0,0"], [7, 8, 9]),
    ],
)
def test_export_keeps_what_where_says(scene_of, tmp_path, texts, expected):
    scene = scene_of(tcl.Voxels(np.argwhere(np.ones((10, 1, 1))), label=np.arange(10)))
    assert tcl.export(scene, tmp_path / "kept.npz", where=parse_where(texts)) == len(expected)
    assert sorted(np.load(tmp_path / "kept.npz")["label"]) == expected


@pytest.mark.parametrize(
    "text", ["label", "label>=3", "label==3", "label=red", "label=5..1", "box=1,2", "label=2,"]
)
def test_a_bad_where_is_quoted(text):
    with pytest.raises(ValueError, match=f"--where {text}: "):
        parse_where([text])


def test_bad_filters_are_refused(scene_of):
    box = tcl.Box((0, 0, 0), (1, 1, 1))
    for make in (
        lambda: tcl.Filter(box),
        lambda: tcl.Filter(within=(0, 0, 0)),
        lambda: tcl.Filter(label="2"),
    ):
        with pytest.raises(TypeError):
            make()
    with pytest.raises(TypeError, match=r"Filter\(within=shape\)"):
        scene_of(tcl.Voxels([(0, 0, 0)])).count(where=box)
