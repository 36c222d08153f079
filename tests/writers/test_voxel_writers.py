import struct

import numpy as np
import pytest

from tests.readers.source_files import items
from treeletcl import VoxelGrid, Voxels
from treeletcl.readers import open_source
from treeletcl.writers import write_voxels

GRID = VoxelGrid((636_001.76, -0.1, 1 / 3), 0.05, "y")


def scattered(count=3000, reach=700):
    rng = np.random.default_rng(0)
    return rng.permutation(np.unique(rng.integers(-reach, reach, (count, 3)), axis=0)), rng


def write(path, coords, grid=GRID, /, **attributes):
    def chunks():
        for start in range(0, max(len(coords), 1), 1000):
            part = slice(start, start + 1000)
            yield Voxels(coords[part], **{name: values[part] for name, values in attributes.items()})

    assert write_voxels(path, chunks, grid, overwrite=True, keep_indices=True) == len(coords)
    return path


def in_order(coords, values):
    order = np.lexsort(coords.T)
    return np.hstack([coords[order], values[order]])


@pytest.mark.parametrize("suffix", [".ply", ".NPZ"])
def test_the_grid_and_every_attribute_read_back(tmp_path, suffix):
    coords, rng = scattered(reach=10**9)
    attributes = {
        "color": rng.integers(0, 256, (3000, 3), np.uint8),
        "label": rng.integers(-(2**53), 2**53, 3000),
        "normal": rng.normal(size=(3000, 3)).astype(np.float16),
        "normal_0": rng.integers(0, 2, (3000, 2, 2)).astype(bool),
        "höhe (m)/2": np.r_[np.nan, rng.normal(size=2999)],
    } | {name: rng.integers(0, 99, 3000, np.int8) for name in ("x", "red", "rgb", "origin", "coords")}
    path = write(tmp_path / f"a{suffix}", coords, **attributes)
    reading, (found, found_attributes) = open_source(path), items(path, 700)
    assert (reading.kind, VoxelGrid(reading.origin, reading.voxel_size, reading.up)) == ("voxels", GRID)
    assert (found == coords).all()
    assert found_attributes.keys() == attributes.keys()
    for name, values in attributes.items():
        np.testing.assert_array_equal(found_attributes[name], values, strict=True)


def test_other_programs_see_plain_arrays_and_points(tmp_path):
    coords, color = np.array([[1, -2, 3]]), np.uint8([[7, 8, 9]])
    with np.load(write(tmp_path / "a.npz", coords, color=color)) as archive:
        found = {name: array.tolist() for name, array in archive.items()}
    grid = {"origin": list(GRID.origin), "voxel_size": 0.05, "up": "y"}
    assert found == {"coords": [[1, -2, 3]], "color": [[7, 8, 9]], **grid}
    header, body = (
        write(tmp_path / "a.ply", coords, VoxelGrid((1, 1, 1), 2), color=color)
        .read_bytes()
        .split(b"end_header\n")
    )
    assert b"element vertex 1\nproperty double x\n" in header
    assert header.endswith(b"property uchar blue\n")
    assert struct.unpack("<3d3B", body) == (4, -2, 8, 7, 8, 9)


def test_ply_points_that_were_moved_off_their_grid_are_a_cloud(tmp_path):
    path = write(tmp_path / "a.ply", np.array([[0, 0, 0]]), VoxelGrid(up="z"))
    path.write_bytes(path.read_bytes()[:-24] + struct.pack("<3d", 0.1, 0.2, 0.3))
    assert items(path)[0].tolist() == [[0.1, 0.2, 0.3]]


def test_ply_points_are_a_cloud_to_a_build_on_another_grid(tmp_path):
    path = write(tmp_path / "a.ply", np.array([[0, 1, 2]]), VoxelGrid((0, 0, 0), 2, "z"))
    assert items(path, voxel_size=2)[0].tolist() == [[0, 1, 2]]
    assert items(path, voxel_size=4)[0].tolist() == items(path, resolution=8)[0].tolist() == [[1, 3, 5]]


def test_vox_keeps_indices_and_255_colours(tmp_path):
    coords, rng = scattered()
    coords[:4] = [[0, 0, 0], [255, 255, 255], [-(2**31)] * 3, [2**31 - 1] * 3]
    color = rng.integers(0, 256, (255, 3), np.uint8)[np.arange(len(coords)) % 255]
    found, attributes = items(write(tmp_path / "a.vox", coords, color=color))
    assert (in_order(found, attributes["color"]) == in_order(coords, color)).all()


def test_vox_gives_further_colours_a_close_one(tmp_path):
    coords, rng = scattered(20_000, 100)
    color = rng.integers(0, 256, (len(coords), 3), np.uint8)
    found, attributes = items(write(tmp_path / "a.vox", coords, color=color))
    errors = in_order(found, attributes["color"]) - in_order(coords, color)
    assert not errors[:, :3].any()
    assert errors[:, 3:].std() < 256 / 6 / 12**0.5  # Better than an even palette of 6 x 6 x 6.


@pytest.mark.parametrize("suffix", [".ply", ".npz", ".vox"])
@pytest.mark.parametrize("count", [0, 1])
def test_no_voxels_and_no_attributes(tmp_path, suffix, count):
    assert items(write(tmp_path / f"a{suffix}", np.ones((count, 3), int)))[0].tolist() == [[1, 1, 1]] * count


@pytest.mark.parametrize(
    ("name", "index", "label", "cause"),
    [
        ("a.ply", 0, 2**53 + 1, "'label'"),
        ("a.ply", 2**50, 0, "from zero"),
        ("a.vox", 2**31, 0, "32 bits"),
        ("a.xyz", 0, 0, "suffix"),
    ],
)
def test_what_would_not_read_back_is_refused_and_an_earlier_file_stays(tmp_path, name, index, label, cause):
    (path := tmp_path / name).write_text("earlier")
    with pytest.raises(ValueError, match=cause):
        write(path, np.array([[index, 0, 0]]), label=np.array([label]))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


@pytest.mark.parametrize("suffix", [".ply", ".npz", ".vox"])
def test_an_interrupt_leaves_nothing(tmp_path, suffix):
    def chunks():
        yield Voxels([[1, 2, 3]])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_voxels(tmp_path / f"a{suffix}", chunks, GRID)
    assert not list(tmp_path.iterdir())
