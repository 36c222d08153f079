"""Files of each format, committed, that every release must open whole. Never write them again."""

import hashlib
import shutil
import struct
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import spec_reader

import treeletcl as tcl

HERE = Path(__file__).parent


def fresh_voxels():
    """A wavy sheet, a solid block and a far speck: (red, green, blue, label, height) by index."""
    voxels = {
        (x, y, (x * x + 3 * y) % 7 - 3): (x % 256, y % 256, x * y % 256, x // 8 - 3, x / 4)
        for x, y in product(range(-20, 20), repeat=2)
    }
    voxels |= dict.fromkeys(product(range(28, 48), range(-4, 14), range(8, 30)), (9, 8, 7, 500, 0.5))
    return voxels | {(5000, -3000, 70): (1, 2, 3, -1, -2.0)}


def edited_voxels():
    """After carving a box, filling another outside the bounds, and painting one voxel, in two saves."""
    voxels = {at: value for at, value in fresh_voxels().items() if not (0 <= at[0] < 35 and 0 <= at[1] < 9)}
    voxels |= dict.fromkeys(product(range(-30000, -29995), range(4), range(3)), (200, 30, 30, 0, 0.0))
    return voxels | {(5000, -3000, 70): (1, 2, 3, 77, -2.0)}


def with_noise(voxels):
    """Format 2's files have a cube of hashed values too, which no form packs smaller."""
    for x, y, z in product(range(100, 112), repeat=3):
        digest = hashlib.sha256(bytes([x, y, z])).digest()
        label, height = struct.unpack_from("<hI", digest, 3)
        voxels[x, y, z] = (*digest[:3], label, *struct.unpack("<f", struct.pack("<I", height & ~(1 << 23))))
    return voxels


def listed(scene):
    found = scene.voxels()
    values = np.column_stack([found.attributes[name] for name in ("color", "label", "height")])
    return dict(zip(map(tuple, found.coords.tolist()), map(tuple, values.tolist()), strict=True))


FILES = [
    ("format1_fresh.tlt", fresh_voxels),
    ("format1_edited.tlt", edited_voxels),
    ("format2_fresh.tlt", lambda: with_noise(fresh_voxels())),
    # This one began as format1_edited.tlt, and has runs of both formats, and an annex.
    ("format2_edited.tlt", lambda: with_noise(edited_voxels())),
]
NOTES = {"format2_fresh.tlt": {"made": "für immer"}, "format2_edited.tlt": {"log": "line\n" * 900}}


@pytest.mark.parametrize(("name", "voxels"), FILES)
def test_opens_whole(name, voxels):
    expected = voxels()
    assert tcl.verify(HERE / name).voxel_count == len(expected)
    with tcl.open(HERE / name) as scene:
        assert listed(scene) == expected
        assert (scene.info.format_version, scene.info.notes) == (int(name[6]), NOTES.get(name, {}))
        assert ("UTM zone 32N" in (scene.info.crs or "")) == (name == "format2_fresh.tlt")
        found = scene.lookup(list(expected))
        assert found.hit.all()
        assert found.attributes["label"].tolist() == [value[3] for value in expected.values()]


@pytest.mark.parametrize(("name", "voxels"), FILES)
def test_the_specification_is_enough_to_read_it(name, voxels):
    header, found = spec_reader.read(HERE / name)
    assert (found, header.get("notes")) == (voxels(), NOTES.get(name))
    assert ("annex" in header, "crs" in header) == (name == "format2_edited.tlt", name == "format2_fresh.tlt")


@pytest.mark.parametrize(("name", "voxels"), FILES)
def test_an_upgrade_keeps_everything(name, voxels, tmp_path, replaces_open_files):
    path = Path(shutil.copy(HERE / name, tmp_path))
    with tcl.open(path if replaces_open_files else HERE / name) as old:
        tcl.upgrade(path)
        assert listed(old) == voxels()
    before, (after, found) = spec_reader.read(HERE / name)[0], spec_reader.read(path)
    assert found == voxels()
    for key in "schema", "origin", "voxel_size", "up", "low", "high", "corner", "voxel_count", "crs", "notes":
        assert after.get(key) == before.get(key)
    assert (path.read_bytes()[8], tcl.verify(path).unused_bytes) == (2, 0)
    assert after["used_bytes"] < before["used_bytes"] * (0.8 if name[6] == "1" else 1.01)


def test_an_upgrade_that_fails_leaves_the_file_as_it_was(tmp_path):
    path, data = tmp_path / "a.tlt", bytearray((HERE / "format1_fresh.tlt").read_bytes())
    path.write_bytes(data)
    with tcl.open(path, writable=True), pytest.raises(tcl.SceneFileError, match="already open"):
        tcl.upgrade(path)
    data[9000] ^= 1
    path.write_bytes(data)
    with pytest.raises(tcl.SceneFileError, match="checksum"):
        tcl.upgrade(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (data, [path])


@pytest.mark.parametrize(("name", "voxels"), FILES)
def test_what_this_release_adds_follows_the_specification(name, voxels, tmp_path):
    path = Path(shutil.copy(HERE / name, tmp_path))
    with tcl.open(path, writable=True) as scene:
        scene.set(tcl.Voxels([(1, 1, 40)], color=(4, 5, 6), label=3, height=1.5))
    assert spec_reader.read(path)[1] == voxels() | {(1, 1, 40): (4, 5, 6, 3, 1.5)}
