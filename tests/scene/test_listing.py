"""A scene on the host: counting and listing its voxels, and what opening it imports."""

import subprocess
import sys

import numpy as np
import pytest

import treeletcl as tcl


def solid(path, side):
    tcl.build(tcl.Voxels(np.empty((0, 3), int)), path)
    with tcl.open(path, writable=True) as scene:
        scene.fill(tcl.Box((0, 0, 0), (side,) * 3), color=(1, 2, 3))
    return path


def test_counts_agree_with_a_dense_grid(tmp_path):
    random = np.random.default_rng(0)
    dense = random.random((100, 90, 80)) < 0.02
    dense[:70, :66, 3:70] = True
    tcl.build(tcl.Voxels(np.argwhere(dense) - 64), tmp_path / "s.tlt", treelet_bytes=1024)
    with tcl.open(tmp_path / "s.tlt") as scene:
        assert scene.count() == dense.sum()
        for low, high in np.sort(random.integers(0, 110, (60, 2, 3)), axis=1):
            expected, box = dense[tuple(map(slice, low, high))].sum(), tcl.Box(low - 64, high - 64)
            assert scene.count(box) == scene.count(box, expected) == len(scene.voxels(box)) == expected
            assert min(expected, 11) <= scene.count(box, 10) <= expected


@pytest.mark.parametrize("side", [4096, 4**12])
def test_more_voxels_than_fit_in_memory_are_refused(tmp_path, side):
    with tcl.open(solid(tmp_path / "s.tlt", side)) as scene:
        box = tcl.Box((1, 2, 3), (side - 1, np.inf, side))
        assert scene.count(box) == (side - 2) * (side - 2) * (side - 3)
        for too_large in (None, box):
            with pytest.raises(MemoryError, match="a box with fewer"):
                scene.voxels(too_large)
        assert len(scene.voxels(tcl.Box((5, 5, 5), (9, 9, 9)))) == 64


def test_a_large_box_with_few_voxels_is_listed(tmp_path):
    with tcl.open(solid(tmp_path / "s.tlt", 4096), writable=True) as scene:
        scene.set([[-9000, 0, 0], [-1, 9000, 9000]])
        assert len(scene.voxels(tcl.Box((-np.inf,) * 3, (0, np.inf, np.inf)))) == 2


def test_reading_imports_no_writer(tmp_path):
    program = """import sys, treeletcl as tcl
with tcl.open(sys.argv[1]) as scene:
    assert len(scene.voxels()) == 512 and not scene.modified
    assert "pyopencl" not in sys.modules
    assert scene.cast((0.5, 0.5, -1), (0, 0, 1)).hit.all()
print(*sys.modules)"""
    path = solid(tmp_path / "s.tlt", 8)
    modules = subprocess.check_output([sys.executable, "-c", program, path], text=True).split()
    assert "treeletcl.scene.queries" in modules
    writers = "treeletcl.edit", "treeletcl.scene.editor", "treeletcl.builder", "treeletcl.writers"
    assert not [name for name in modules if name.startswith(writers)]
