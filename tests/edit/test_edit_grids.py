"""Voxels keep their place in the world from one scene to another."""

import numpy as np
import pytest

import treeletcl as tcl

SURVEY = np.array([500000.0, 4000000.0, 0.0])


def tile(path, east, **options):
    """Build points on a slope of 100 m by 100 m, and return the scene's voxels."""
    x, y = np.indices((21, 21)).reshape(2, -1) * 5.0
    points = tcl.Points(np.stack([x + east, y, x / 10], axis=1) + SURVEY, color=(9, 9, 9), label=1)
    with tcl.open(tcl.build(points, path, **{"resolution": 30} | options).path) as scene:
        return scene.voxels()


def centres(*chunks):
    places = np.vstack([v.grid.origin + (v.coords + 0.5) * v.grid.voxel_size for v in chunks])
    return set(map(tuple, places.round(4).tolist()))


def test_voxels_from_a_scene_carry_its_grid(tmp_path):
    whole = tile(tmp_path / "a.tlt", 0, up="y")
    assert whole.grid == tcl.VoxelGrid(SURVEY, 100 / 30, "y")
    with tcl.open(tmp_path / "a.tlt") as scene:
        for voxels in (next(scene.iter_voxels()), scene.voxels(tcl.Box((0, 0, 0), (1, 1, 1)))):
            assert voxels.grid == whole.grid


def test_edits_place_a_tile_beside_its_neighbour(tmp_path):
    a, b = tile(tmp_path / "a.tlt", 0), tile(tmp_path / "b.tlt", 100)
    with tcl.open(tmp_path / "a.tlt", writable=True) as scene:
        scene.set(b)
        assert centres(scene.voxels()) == centres(a, b)
        scene.paint(b, label=2)
        found = scene.voxels()
        assert centres(tcl.Voxels(found.coords[found.attributes["label"] == 2], found.grid)) == centres(b)
        scene.erase(b)
        assert centres(scene.voxels()) == centres(a)
        scene.set(tcl.Voxels(b.coords, **b.attributes))
        assert centres(scene.voxels()) == centres(a)


@pytest.mark.parametrize(("east", "options"), [(101, {}), (100, {"resolution": 31}), (100, {"up": "y"})])
def test_edits_refuse_a_grid_that_does_not_line_up(tmp_path, east, options):
    tile(tmp_path / "a.tlt", 0)
    other = tile(tmp_path / "b.tlt", east, **options)
    with tcl.open(tmp_path / "a.tlt", writable=True) as scene:
        for edit in (scene.set, scene.erase, scene.paint):
            with pytest.raises(ValueError, match=r"50010.*doesn't line up.*500000"):
                edit(other)
        assert not scene.modified


def test_a_tiny_difference_in_size_counts_far_from_the_origin():
    grid, other = tcl.VoxelGrid(voxel_size=1 + 1e-9), tcl.VoxelGrid()
    assert tcl.Voxels([[0, 0, 0], [999, 0, 0]], grid).coords_on(other)[1, 0] == 999
    with pytest.raises(ValueError, match="line up"):
        tcl.Voxels([[0, 0, 0], [10**8, 0, 0]], grid).coords_on(other)


def test_attributes_may_have_the_names_of_a_grid(tmp_path):
    values = {name: np.arange(3) + 1 for name in ("origin", "voxel_size", "up", "grid")}
    tcl.build(tcl.Voxels([[0, 0, 0], [1, 0, 0], [2, 0, 0]], **values), tmp_path / "s.tlt")
    with tcl.open(tmp_path / "s.tlt", writable=True) as scene:
        scene.paint([[0, 0, 0]], voxel_size=7)
        found = {name: array.tolist() for name, array in scene.voxels().attributes.items()}
    assert found == dict.fromkeys(values, [1, 2, 3]) | {"voxel_size": [7, 2, 3]}  # noqa: RUF024


@pytest.mark.parametrize(
    "keyword", [{"origin": (1, 2, 3)}, {"voxel_size": 0.5}, {"up": "y"}, {"grid": tcl.VoxelGrid()}], ids=str
)
def test_a_grid_given_by_keywords_is_not_taken_for_attributes(keyword):
    with pytest.raises(TypeError, match="VoxelGrid"):
        tcl.Voxels(np.eye(3), **keyword)


def test_masked_entries_are_missing():
    cells = np.ma.masked_equal([[[5, -9999, 7]]], -9999)
    voxels = tcl.Voxels.from_dense(cells, value=cells, other=np.ma.masked_equal(cells, 7))
    assert voxels.coords.tolist() == [[0, 0, 0], [0, 0, 2]]
    assert voxels.attributes["value"].dtype == cells.dtype
    np.testing.assert_array_equal(voxels.attributes["other"], [5, np.nan])
    masked = np.ma.masked_equal([[1, 2, 3], [0, 0, 0]], 0)
    points = tcl.Points(masked, color=masked)
    np.testing.assert_array_equal(points.positions, [[1, 2, 3], [np.nan] * 3])
    assert points.attributes["color"].tolist() == [[1, 2, 3], [255] * 3]


def built(source, path, **options):
    with tcl.open(tcl.build(source, path, **options).path) as scene:
        return scene.voxels()


@pytest.mark.parametrize("options", [{}, {"voxel_size": 100 / 30}, {"memory": 1}])
def test_a_build_keeps_voxels_in_their_place(tmp_path, options):
    a, b = tile(tmp_path / "a.tlt", 0, up="y"), tile(tmp_path / "b.tlt", 100, up="y")
    assert built(a, tmp_path / "copy.tlt", **options).grid == a.grid
    for suffix in ("ply", "npz"):
        tcl.export(tmp_path / "b.tlt", tmp_path / f"b.{suffix}")
    for second in (b, tmp_path / "b.ply", tmp_path / "b.npz"):
        both = built(iter([a, second]), tmp_path / "both.tlt", **options)
        assert (both.grid, centres(both)) == (a.grid, centres(a, b))


def test_points_and_plain_voxels_join_a_scenes_grid(tmp_path):
    a = tile(tmp_path / "a.tlt", 0)
    found = built([tcl.Voxels([[-5, 0, 0]]), tcl.Points(SURVEY - 1), a], tmp_path / "s.tlt")
    assert centres(found) == centres(a, tcl.Voxels([[-5, 0, 0], [-1, -1, -1]], a.grid))


def test_voxel_size_beside_placed_voxels(tmp_path):
    voxels, point = tcl.Voxels([[1, 0, 0]], tcl.VoxelGrid((10, 0, 0), 2)), tcl.Points([[0.5, 0.5, 0.5]])
    assert centres(built(voxels, tmp_path / "s.tlt", voxel_size=4)) == {(16, 2, 2)}
    assert centres(built([voxels, point], tmp_path / "s.tlt", voxel_size=2)) == {(13, 1, 1), (1, 1, 1)}
    with pytest.raises(ValueError, match="leave voxel_size out"):
        tcl.build([voxels, point], tmp_path / "s.tlt", voxel_size=4)


def test_a_build_refuses_grids_that_do_not_line_up(tmp_path):
    a, askew = tile(tmp_path / "a.tlt", 0), tile(tmp_path / "b.tlt", 101)
    on_its_side = tile(tmp_path / "b.tlt", 100, up="y")
    for other in (askew, on_its_side):
        with pytest.raises(ValueError, match="don't line up"):
            tcl.build([a, other], tmp_path / "s.tlt")
    assert built([a, on_its_side], tmp_path / "s.tlt", up="x").grid.up == "x"


def test_an_empty_scene_can_have_a_grid(tmp_path):
    grid = tcl.VoxelGrid(SURVEY, 0.25, "y")
    assert built(tcl.Voxels(np.empty((0, 3), int), grid), tmp_path / "s.tlt").grid == grid


def test_a_voxel_without_a_colour_is_white_in_builds_and_edits(tmp_path):
    tcl.build(
        [tcl.Voxels([[0, 0, 0]], color=(9, 9, 9)), tcl.Voxels([[1, 0, 0]], label=7)], tmp_path / "s.tlt"
    )
    with tcl.open(tmp_path / "s.tlt", writable=True) as scene:
        scene.set([[2, 0, 0]], label=7)
        scene.fill(tcl.Box((3, 0, 0), (4, 1, 1)))
        scene.paint([[0, 0, 0]], label=1)
        assert scene.voxels().attributes["color"].tolist() == [[9] * 3, *[[255] * 3] * 3]
