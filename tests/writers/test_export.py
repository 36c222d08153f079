import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import treeletcl as tcl
from tests.readers.source_files import colors_by_cell, npz, ply_cube, vox, vox_model
from treeletcl.readers import open_source

pytestmark = pytest.mark.filterwarnings("ignore:the points lie far apart")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng = np.random.default_rng(0)
    positions = rng.uniform(-40, 40, (20_000, 3)) + np.array([636_000, 0, 0])
    color = rng.integers(0, 6, (20_000, 3)) * 51
    path = tmp_path_factory.mktemp("export") / "scene.tlt"
    points = tcl.Points(positions, color=color, label=np.arange(20_000), normal=positions.astype(np.float32))
    tcl.build(points, path, resolution=1000)
    return path


def content(path, box=None):
    with tcl.open(path) as scene:
        voxels, info = scene.voxels(box), scene.info
    order = np.lexsort(voxels.coords.T)
    arrays = {name: values[order] for name, values in {"coords": voxels.coords, **voxels.attributes}.items()}
    return arrays, (tuple(info.origin), info.voxel_size, info.up)


@pytest.mark.parametrize("suffix", [".ply", ".npz", ".vox"])
@pytest.mark.parametrize("box", [None, tcl.Box((635_990, -np.inf, 0), (636_020, 5, 30))])
def test_an_export_builds_to_the_same_scene(path, tmp_path, suffix, box):
    expected, grid = content(path, box)
    assert tcl.export(path, tmp_path / f"a{suffix}", box) == len(expected["coords"]) > 0
    tcl.build(tmp_path / f"a{suffix}", tmp_path / "again.tlt")
    found, found_grid = content(tmp_path / "again.tlt")
    if suffix == ".vox":
        expected = {name: expected[name] for name in ("coords", "color")}
    assert (found.keys(), found_grid) == (expected.keys(), grid)
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


def test_an_empty_box_gives_empty_arrays_and_the_scene_stays_open(path, tmp_path):
    with tcl.open(path) as scene:
        assert tcl.export(scene, tmp_path / "a.npz", tcl.Box((0, 0, 0), (1, 1, 1))) == 0
        assert len(scene.voxels()) == scene.info.voxel_count
    with np.load(tmp_path / "a.npz") as archive:
        assert (archive["coords"].shape, archive["normal"].shape) == ((0, 3), (0, 3))


@pytest.mark.posix("symbolic links")
def test_a_scene_is_never_replaced_by_its_own_export(tmp_path):
    tcl.build(tcl.Voxels([[1, 2, 3]]), tmp_path / "scene.tlt")
    (tmp_path / "link.npz").symlink_to(tmp_path / "scene.tlt")
    with pytest.raises(ValueError, match="scene itself"):
        tcl.export(tmp_path / "scene.tlt", tmp_path / "link.npz")


def test_the_command(path, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "treeletcl", "export", path, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    corners = ["-inf", "-10", "-10", "inf", "10", "0"]
    report = json.loads(run("-o", tmp_path / "a.ply", "--box", *corners, "--json").stdout)
    expected, _ = content(path, tcl.Box(*np.array(corners, float).reshape(2, 3)))
    assert report["voxel_count"] == open_source(tmp_path / "a.ply").count == len(expected["coords"])
    (tmp_path / "mine.vox").write_text("mine")
    assert "--overwrite" in run("-o", tmp_path / "mine.vox").stderr
    assert run("-o", tmp_path / "mine.vox", "--overwrite", "--keep-indices").returncode == 0
    refusal = run("-o", tmp_path / "a.obj")
    assert refusal.returncode == 1
    assert refusal.stderr.startswith("error: cannot export")


@pytest.mark.parametrize("grid", [{"voxel_size": 4.0}, {"resolution": 4}])
def test_an_exported_cloud_can_be_built_on_a_coarser_grid(tmp_path, grid):
    tcl.build(tcl.Voxels(np.argwhere(np.ones((16, 16, 1)))), tmp_path / "fine.tlt")
    tcl.export(tmp_path / "fine.tlt", tmp_path / "cloud.ply")
    tcl.build(tmp_path / "cloud.ply", tmp_path / "coarse.tlt", **grid)
    with tcl.open(tmp_path / "coarse.tlt") as scene:
        assert scene.info.voxel_count == 16
        assert scene.info.bounds[1, 0] == pytest.approx(16, abs=0.5)


def test_a_scene_that_fits_one_vox_model_gives_one(tmp_path):
    tcl.build(tcl.Voxels(np.argwhere(np.ones((100, 100, 100)))), tmp_path / "a.tlt")
    with tcl.open(tmp_path / "a.tlt") as scene:
        assert len(list(scene.iter_voxels())) > 1
        tcl.export(scene, tmp_path / "a.vox")
    assert (tmp_path / "a.vox").read_bytes().count(b"XYZI") == 1


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.ply", ply_cube("binary_little_endian")),
        ("a.npz", npz(coords=[[1, 2, 3]], origin=[0, 0, 0], voxel_size=1, up="z")),
        ("a.vox", vox(vox_model((1, 1, 1), [(0, 0, 0, 1)]))),
    ],
    ids=["ply", "npz", "vox"],
)
def test_only_an_earlier_export_is_replaced(path, tmp_path, name, data):
    (target := tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=r"not an earlier export.*overwrite"):
        tcl.export(path, target)
    assert target.read_bytes() == data
    assert tcl.export(path, target, tcl.Box((0, 0, 0), (1, 1, 1)), overwrite=True) == 0
    assert tcl.export(path, target) == open_source(target).count > 0


def as_an_editor_sees(path):
    """Return the colours by cell, with the record of the grid made unknown to the reader."""
    other = path.with_name("edited.vox")
    other.write_bytes(path.read_bytes().replace(b"treeletcl_grid", b"some_other_key"))
    return colors_by_cell(other)


@pytest.mark.parametrize("up", [0, 1, 2])
def test_vox_stands_upright_and_centred_and_builds_back(tmp_path, up):
    arms = np.roll(np.diag([1500, 10, 30]), up + 1, axis=1)  # Right-handed, and the last points up.
    coords = np.vstack([[0, 0, 0], arms]) + np.array([2**40, -77, 5])
    scene, target = tmp_path / "a.tlt", tmp_path / "a.vox"
    tcl.build(tcl.Voxels(coords, color=np.arange(12).reshape(4, 3)), scene, voxel_size=0.5, up="xyz"[up])
    tcl.export(scene, target)
    seen = as_an_editor_sees(target)
    cells = np.array(sorted(seen, key=seen.get))
    assert (cells[3] - cells[0]).tolist() == [0, 0, 30]
    assert np.linalg.det(cells[1:] - cells[0]) == pytest.approx(1500 * 10 * 30)
    assert ((cells.min(axis=0) + cells.max(axis=0))[:2].tolist(), cells[:, 2].min()) == ([0, 0], 0)
    tcl.build(target, tmp_path / "again.tlt")
    np.testing.assert_equal(content(tmp_path / "again.tlt"), content(scene))


def test_vox_can_keep_the_indices(tmp_path):
    tcl.build(tcl.Voxels([[5000, 2, -3]]), tmp_path / "a.tlt", up="y")
    tcl.export(tmp_path / "a.tlt", tmp_path / "a.vox", keep_indices=True)
    assert list(as_an_editor_sees(tmp_path / "a.vox")) == [(5000, 2, -3)]


@pytest.mark.parametrize("suffix", [".ply", ".npz", ".vox"])
def test_what_cannot_fit_is_refused_before_the_work(tmp_path, monkeypatch, suffix):
    tcl.build(tcl.Voxels([[0, 0, 0]]), tmp_path / "a.tlt")
    with tcl.open(tmp_path / "a.tlt", writable=True) as scene:
        scene.fill(tcl.Box((0, 0, 0), (4096,) * 3))
        usage = shutil.disk_usage(tmp_path)._replace(free=1 << 40)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        for box in None, tcl.Box((0, 0, 0), (4096, 4096, 3072)):
            with pytest.raises(ValueError, match=r"more than [\d,]+ voxels.*smaller box"):
                tcl.export(scene, tmp_path / f"a{suffix}", box)
        assert not (tmp_path / f"a{suffix}").exists()
        assert tcl.export(scene, tmp_path / f"a{suffix}", tcl.Box((1, 1, 1), (4, 4, 4))) == 27
