"""Scenes as sources, and sources set into scenes."""

import laspy
import numpy as np
import pyproj
import pytest
from built import as_dict, root_values

import treeletcl as tcl

EMPTY = tcl.Voxels(np.empty((0, 3), int))


def listed(scene):
    voxels = scene.voxels()
    order = np.lexsort(voxels.coords.T)
    return voxels.coords[order].tolist(), {name: a[order].tolist() for name, a in voxels.attributes.items()}


def content(path):
    with tcl.open(path) as scene:
        return listed(scene)


def blocks(path, seed, origin=(0, 0, 0)):
    """A scene with solid nodes on several levels, and loose voxels."""
    random = np.random.default_rng(seed)
    tcl.build(tcl.Voxels(EMPTY.coords, tcl.VoxelGrid(origin, 1, "z")), path)
    with tcl.open(path, writable=True) as scene:
        low = random.integers(-3, 3, 3) * 8 + origin
        scene.fill(tcl.Box(low, np.add(low, (40, 37, 33))), label=seed + 1)
        scene.set(random.integers(-30, 50, (300, 3)), label=random.integers(10, 20, 300))
    return path


def save_las(path, crs, positions, **dimensions):
    header = laspy.LasHeader(version="1.4", point_format=7)
    header.add_crs(pyproj.CRS(crs))
    header.offsets, header.scales = positions[0], [1e-7 if crs == "EPSG:4326" else 1e-3] * 2 + [1e-3]
    las = laspy.LasData(header)
    las.xyz = np.array(positions, float)
    for name, values in dimensions.items():
        las[name] = values
    las.write(path)
    return path


def test_a_scene_keeps_its_grid_system_notes_and_rules(tmp_path):
    random = np.random.default_rng(0)
    points = tcl.Points(random.random((5000, 3)) * 40 + 5e5, value=random.random(5000), classification=1)
    options = {"crs": "EPSG:25832+7837", "notes": {"a": "1", "b": "2"}, "merge": {"value": "max"}, "up": "y"}
    old = tcl.build(points, tmp_path / "old.tlt", resolution=20, **options).path
    new = tcl.build(old, tmp_path / "new.tlt").path
    assert new.read_bytes() == old.read_bytes()
    with tcl.open(old, writable=True) as scene:
        scene.carve(tcl.Sphere((5e5,) * 3, 20))
        tcl.build(scene, new, notes={"b": "3"}, merge={"value": "min"})
        assert content(new) == listed(scene) != content(old)
    with tcl.open(new) as scene:
        assert (scene.info.notes, scene.info.merge["value"]) == ({"a": "1", "b": "3"}, "min")
        assert root_values(new)["value"] == scene.voxels().attributes["value"].min()
    with pytest.raises(ValueError, match="never resampled"):
        tcl.build(old, new, voxel_size=7)


@pytest.mark.parametrize("shift", [(0, 0, 0), (16, 4, -32), (61, 2, 3), (4**11, 0, 0)])
def test_scenes_join_as_their_voxels_do(tmp_path, shift):
    paths = [blocks(tmp_path / "a.tlt", 0), blocks(tmp_path / "b.tlt", 1, shift)]
    points = tcl.Points(np.random.default_rng(2).random((200, 3)) * (90, 9, 9), label=99, color=(1, 2, 3))
    with tcl.open(paths[0]) as a, tcl.open(paths[1]) as b:
        expected = tcl.build([a.voxels(), points, b.voxels()], tmp_path / "plain.tlt").path
        found = tcl.build([paths[0], points, b], tmp_path / "joined.tlt", memory="1 KiB").path
    assert tcl.verify(found).voxel_count == tcl.verify(expected).voxel_count
    assert content(found) == content(expected)


def test_solid_volumes_stay_solid(tmp_path):
    path, side = tcl.build(EMPTY, tmp_path / "a.tlt").path, 4**12
    with tcl.open(path, writable=True) as scene:
        scene.fill(tcl.Box((0, 0, 0), (side, side, side // 4)), label=3)
        scene.carve(tcl.Sphere((70, 70, 0), 9))
        scene.add_attribute("hours", np.float32, 1.5)
        count = scene.info.voxel_count
    specks = tcl.Voxels([[5, 5, 5], [6, 6, -1]], label=8)
    new = tcl.build([path, specks], tmp_path / "b.tlt").path
    assert tcl.verify(new).voxel_count == count + 1 > 4**34
    with tcl.open(new) as scene:
        found = scene.lookup([[5, 5, 5], [5, 5, 6], [side - 1, 9, 9], [70, 70, 3]])
        assert found.hit.tolist() == [True, True, True, False]
        assert found.attributes["label"][:3].tolist() == [8, 3, 3]
        np.testing.assert_array_equal(found.attributes["hours"][:3], [np.nan, 1.5, 1.5])
    beside = tcl.build(tcl.Voxels(EMPTY.coords, tcl.VoxelGrid((side, 0, 0))), tmp_path / "c.tlt").path
    with tcl.open(beside, writable=True) as scene:
        scene.fill(tcl.Box((side, 0, 0), (2 * side, side, side)))
    assert tcl.build([path, beside], new).voxel_count == count + side**3
    with pytest.raises(tcl.SourceError, match="solid volumes"):
        tcl.build([path, tcl.Voxels([[0, 0, 0], [side, side, 0]])], new)


def test_an_empty_scene_is_a_source(tmp_path):
    old = tcl.build(tcl.Voxels(EMPTY.coords, tcl.VoxelGrid((1, 2, 3), 0.5), label=0), tmp_path / "a.tlt").path
    with tcl.open(tcl.build(old, old).path, writable=True) as scene:
        scene.add_attribute("hours", "f4")
        scene.set(tcl.Points([[1.6, 2.1, 3.1]], color=(1, 2, 3)))
        expected = {"label": [0], "hours": [np.nan], "color": [[1, 2, 3]]}
        np.testing.assert_equal(listed(scene), ([[1, 0, 0]], expected))


def test_set_merges_points_by_the_scenes_rules_and_replaces_voxels(tmp_path):
    grid = tcl.VoxelGrid((10, 0, 0), 0.5)
    start = tcl.Voxels([[0, 0, 0], [1, 0, 0]], grid, value=np.uint8(200), depth=np.float32(9))
    with tcl.open(tcl.build(start, tmp_path / "a.tlt", merge={"value": "min"}).path, writable=True) as scene:
        positions = [[10.1, 0.1, 0.1], [10.4, 0.4, 0.4], [9.9, -0.1, 1e6], [np.nan, 0, 0]]
        scene.set(tcl.Points(positions, value=[7, 4, 1, 0]), depth=[1, 2, 3, 4])
        after = [[0, 0, 0], [1, 0, 0], [-1, -1, 2 * 10**6]], {"value": [4, 200, 1], "depth": [1.5, 9, 3]}
        assert listed(scene) == after
        for bad, fault in ({"value": 300}, "cannot hold 300"), ({"other": 1}, "no attribute 'other'"):
            with pytest.raises(ValueError, match=fault):
                scene.set(tcl.Points([[0, 0, 0]], **bad))
        assert listed(scene) == after
        assert scene.undo()
        assert not scene.modified


def test_set_in_several_batches_is_one_step_and_equals_a_build(tmp_path, monkeypatch):
    monkeypatch.setattr("treeletcl.builder.deriving.TASK_BYTES", 1 << 16)
    random = np.random.default_rng(0)
    points = tcl.Points(random.random((5000, 3)) * 8, color=random.integers(0, 256, (5000, 3)))
    mesh = tcl.Mesh([[0, 0, 0], [9, 0, 3], [0, 9, 9]], [[0, 1, 2]], color=(9, 8, 7))
    expected = tcl.build([points, mesh], tmp_path / "built.tlt", voxel_size=0.5).path
    with tcl.open(tcl.build(EMPTY, tmp_path / "a.tlt", voxel_size=0.5).path, writable=True) as scene:
        scene.set([points, mesh])
        assert listed(scene) == content(expected)
        assert (scene.undo(), scene.undo(), scene.info.voxel_count) == (True, False, 0)


def test_set_brings_a_file_to_the_scenes_system_with_its_attributes(tmp_path):
    start = tcl.Points([[5e5, 4982950.5, 100]], intensity=np.uint16(1), hours=np.float32(2))
    path = tcl.build(start, tmp_path / "a.tlt", voxel_size=1, crs="EPSG:32632").path
    tile = save_las(tmp_path / "b.las", "EPSG:4326", [[9.004, 45.003, 145.5]], intensity=[77], red=[999])
    x, y = pyproj.Transformer.from_crs(4326, 32632, always_xy=True).transform(9.004, 45.003)
    with tcl.open(path, writable=True) as scene:
        scene.set(tile, hours=5)
    assert as_dict(path, "intensity") == {(500000, 4982950, 100): 1, (int(x), int(y), 145): 77}
    assert as_dict(path, "hours")[int(x), int(y), 145] == 5


def test_add_attribute_is_an_edit_that_the_device_follows(tmp_path):
    path = blocks(tmp_path / "a.tlt", 0)
    coords, before = content(path)
    with tcl.open(path, writable=True) as scene:
        renderer, camera = tcl.Renderer(scene, size=(32, 32)), tcl.Camera.framing(scene)
        picture = renderer.render(camera).color.copy()
        assert list(scene.lookup(coords[:1]).attributes) == ["label"]
        scene.add_attribute("hours", np.float32)
        scene.add_attribute("normal", (np.int8, 3), (0, 0, -1), merge="max")
        scene.paint(coords[:1], hours=2.5)
        found = scene.lookup(coords[:2]).attributes
        assert (found["hours"].tolist(), found["normal"].tolist()) == ([2.5, 0], [[0, 0, -1]] * 2)
        assert np.array_equal(renderer.render(camera).color, picture)
        assert [scene.undo() for _ in range(3)] == [True] * 3
        assert (scene.modified, list(scene.lookup(coords[:1]).attributes)) == (False, ["label"])
        scene.redo()
        for arguments, fault in [(("label", int), "already"), (("a", np.uint8, 300), "cannot hold"),
                                 (("a", (float, 100)), "treelet_bytes")]:  # fmt: skip
            with pytest.raises(ValueError, match=fault):
                scene.add_attribute(*arguments)
    assert content(path) == (coords, before | {"hours": [0] * len(coords)})
    assert tcl.verify(path).voxel_count == len(coords)


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".npz"])
def test_exports_carry_the_system(tmp_path, suffix):
    points = tcl.Points(np.random.default_rng(0).random((50, 3)) * 9 + 5e5, color=(1, 0, 255))
    old = tcl.build(points, tmp_path / "a.tlt", voxel_size=0.3, crs="EPSG:25832+7837")
    tcl.export(old.path, tmp_path / f"a{suffix}")
    tcl.export(old.path, tmp_path / f"a{suffix}")
    new = tcl.build(tmp_path / f"a{suffix}", tmp_path / "b.tlt", voxel_size=0.3)
    assert pyproj.CRS(new.crs).equals(pyproj.CRS("EPSG:25832+7837"))
    assert content(new.path) == content(old.path)


def test_las_has_attributes_in_its_own_dimensions_where_they_fit(tmp_path):
    attributes = {
        "Classification": [2, 200], "intensity": [0.5, 1], "return_number": [2, 15], "X": [True, False],
        "n" * 40: np.float16([[1, 2], [3, np.inf]]), "id": [2**62 + 1, -1], "gps_time": [0.25, 1e9],
    }  # fmt: skip
    voxels = tcl.Voxels([[0, 0, 0], [2**27, 0, 0]], tcl.VoxelGrid((1, 2, 3), 0.5), **attributes)
    tcl.export(tcl.build(voxels, tmp_path / "a.tlt").path, tmp_path / "a.laz")
    las = laspy.read(tmp_path / "a.laz")
    assert las.header.are_points_compressed
    assert las.xyz.tolist() == [[1.25, 2.25, 3.25], [2**26 + 1.25, 2.25, 3.25]]
    names = "classification", "intensity_2", "return_number", "X_2", "n" * 30 + "_1", "id", "gps_time"
    expected = [2, 200], [0.5, 1], [2, 15], [1, 0], [2, np.inf], [2**62 + 1, -1], [0.25, 1e9]
    assert tuple(np.array(las[name]).tolist() for name in names) == expected
    assert tcl.export(tmp_path / "a.tlt", tmp_path / "a.laz", tcl.Box((-9, 0, 0), (-8, 1, 1))) == 0
    assert len(laspy.read(tmp_path / "a.laz")) == 0


def test_scenes_and_a_filled_mesh_join_as_their_voxels_do(tmp_path):
    corners, faces = (
        [[0, 0, 0], [60, 0, 0], [0, 60, 0], [0, 0, 60]],
        [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]],
    )
    mesh, options = tcl.Mesh(corners, faces, color=(9, 9, 9)), {"voxel_size": 1, "solid": True}
    paths = [blocks(tmp_path / f"{n}.tlt", n, (64 * n, 0, 0)) for n in range(3)]
    scenes = [tcl.open(path) for path in paths]
    expected = tcl.build([mesh, *(scene.voxels() for scene in scenes)], tmp_path / "a.tlt", **options).path
    for scene in scenes:
        scene.close()
    assert content(tcl.build([mesh, *paths], tmp_path / "b.tlt", **options).path) == content(expected)
