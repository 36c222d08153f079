"""Files of format 1, committed, that every release must open whole. Never write them again."""

import shutil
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


def listed(scene):
    found = scene.voxels()
    values = np.column_stack([found.attributes[name] for name in ("color", "label", "height")])
    return dict(zip(map(tuple, found.coords.tolist()), map(tuple, values.tolist()), strict=True))


FILES = [("format1_fresh.tlt", fresh_voxels), ("format1_edited.tlt", edited_voxels)]


@pytest.mark.parametrize(("name", "voxels"), FILES)
def test_opens_whole(name, voxels):
    expected = voxels()
    assert tcl.verify(HERE / name).voxel_count == len(expected)
    with tcl.open(HERE / name) as scene:
        assert listed(scene) == expected
        found = scene.lookup(list(expected))
        assert found.hit.all()
        assert found.attributes["label"].tolist() == [value[3] for value in expected.values()]


@pytest.mark.parametrize(("name", "voxels"), FILES)
def test_the_specification_is_enough_to_read_it(name, voxels):
    assert spec_reader.read(HERE / name)[1] == voxels()


@pytest.mark.parametrize(("name", "voxels"), FILES)
def test_what_this_release_adds_follows_the_specification(name, voxels, tmp_path):
    path = Path(shutil.copy(HERE / name, tmp_path))
    with tcl.open(path, writable=True) as scene:
        scene.set(tcl.Voxels([(1, 1, 40)], color=(4, 5, 6), label=3, height=1.5))
    assert spec_reader.read(path)[1] == voxels() | {(1, 1, 40): (4, 5, 6, 3, 1.5)}
