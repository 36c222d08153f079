"""Other people's files, against the figures of independent readers."""

import numpy as np
import pytest

import treeletcl as tcl
from tests.readers.source_files import area, items, meshes, triangles


def each(samples, manifest, *folders):
    found = [(samples / name, truth) for name, truth in manifest.items() if name.split("/")[0] in folders]
    assert found
    return found


def built(path, tmp_path, **options):
    tcl.build(path, tmp_path / "scene.tlt", **options)
    with tcl.open(tmp_path / "scene.tlt") as scene:
        return scene.voxels(), scene.info


def test_vox_files_build_to_their_visible_voxels(samples, manifest, tmp_path):
    for path, truth in each(samples, manifest, "vox"):
        expected = truth["all"] if truth["visible"] == "same as all" else truth["visible"]
        voxels, _ = built(path, tmp_path)
        low, high = voxels.coords.min(axis=0), voxels.coords.max(axis=0)
        winner = "sum_rgb_first_wins" if truth["version"] >= 200 else "sum_rgb_last_wins"
        assert len(voxels) == expected["distinct"], path
        assert [low.tolist(), high.tolist()] == [expected["min"], expected["max"]], path
        assert (voxels.coords - low).sum(axis=0).tolist() == expected["sum_xyz_from_min"], path
        assert voxels.attributes["color"].sum(axis=0).tolist() == expected[winner], path


def test_binvox_files_build_on_their_own_grid(samples, manifest, tmp_path):
    for path, truth in each(samples, manifest, "binvox"):
        voxels, info = built(path, tmp_path)
        assert (len(voxels), voxels.coords.sum(axis=0).tolist()) == (truth["voxels"], truth["sum_xyz"])
        assert (list(info.origin), info.voxel_size) == (truth["translate"], truth["scale"] / truth["dim"][0])


@pytest.mark.parametrize("folder", ["ply_mesh", "obj", "stl", "gltf"])
def test_meshes_have_their_area_and_build_to_their_box(samples, manifest, tmp_path, folder):
    for path, truth in each(samples, manifest, folder):
        corners = triangles(path)
        assert len(corners) == truth["triangles"], path
        assert area(corners) == pytest.approx(truth["area"], rel=1e-5), path
        box = [corners.min(axis=(0, 1)), corners.max(axis=(0, 1))]
        np.testing.assert_allclose(box, [truth["min"], truth["max"]], rtol=1e-6, atol=1e-6, err_msg=str(path))
        if "face_rgb_mean" in truth:
            assert meshes(path)[0].face_color.mean(axis=0) == pytest.approx(truth["face_rgb_mean"], abs=0.01)
        elif "vertex_rgb_mean" in truth:
            mean = np.array(truth["vertex_rgb_mean"]) * (255 if max(truth["vertex_rgb_mean"]) <= 1 else 1)
            assert meshes(path)[0].color.mean(axis=0) == pytest.approx(mean, abs=0.5), path
        voxels, info = built(path, tmp_path, resolution=32)
        scene_box = info.origin + info.voxel_size * np.array([voxels.coords.min(0), voxels.coords.max(0) + 1])
        np.testing.assert_allclose(scene_box, box, rtol=0, atol=1.001 * info.voxel_size, err_msg=str(path))


@pytest.mark.parametrize("folder", ["ply_points", "las", "text"])
@pytest.mark.filterwarnings("ignore:the points lie far apart")
def test_clouds_keep_every_point_and_build_to_its_voxel(samples, manifest, tmp_path, folder):
    for path, truth in each(samples, manifest, folder):
        positions, attributes = items(path)
        finite = positions[np.isfinite(positions).all(axis=1)].astype(np.float64)
        assert (len(positions), len(positions) - len(finite)) == (truth["points"], truth.get("non_finite", 0))
        box = [finite.min(axis=0), finite.max(axis=0)]
        np.testing.assert_allclose(box, [truth["min"], truth["max"]], rtol=0, atol=1e-5, err_msg=str(path))
        assert ("color" in attributes) == bool(truth.get("rgb_max")), path
        if attributes:
            mean = np.array(truth["rgb_mean"]) / (256 if truth["rgb_max"] > 255 else 1)
            assert attributes["color"].mean(axis=0) == pytest.approx(mean, abs=0.01), path
        voxels, _ = built(path, tmp_path, voxel_size=0.5, crs="none")
        assert sorted(voxels.coords.tolist()) == np.unique(np.floor(finite / 0.5), axis=0).tolist(), path
