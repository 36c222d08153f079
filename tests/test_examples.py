"""Every example runs as a user would run it, in an empty folder."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import treeletcl as tcl
from treeletcl.builder.landscape import landscape

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tcl.__file__).parents[1]), prepend=os.pathsep)
    for library in ("distributed", "torch"):
        if library in example.read_text(encoding="utf-8") and not importlib.util.find_spec(library):
            pytest.skip(f"{library} is not installed")
    result = subprocess.run(
        [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout
    for picture in tmp_path.glob("*.png"):
        assert np.asarray(Image.open(picture).convert("L")).std() > 10


def test_the_own_octree_looks_the_same_through_a_tenth_of_its_size():
    example = runpy.run_path(EXAMPLES / "own_octree.py")
    pages, floors = example["build_treelets"]()
    (small, stats), (whole, _) = (example["draw"](pages, floors, size) for size in ("512 KiB", "8 MiB"))
    np.testing.assert_array_equal(small, whole)
    assert stats.slot_count <= len(floors) / 10 < stats.evictions


def test_the_path_tracer_keeps_its_state_across_waits(tmp_path, queue):
    trace_paths = runpy.run_path(EXAMPLES / "path_tracer.py")["trace_paths"]
    trace_paths.__globals__.update(WIDTH=64, HEIGHT=40, SAMPLES=2)
    path = tcl.build(landscape(256, seed=1), tmp_path / "land.tlt", treelet_bytes=1024).path
    with tcl.open(path, "30 KiB", queue) as small, tcl.open(path, queue=queue) as whole:
        whole.preload()
        np.testing.assert_array_equal(trace_paths(small), trace_paths(whole))
        assert small.stats.evictions


@pytest.mark.parametrize("slope", [(0, 0.04), (0, -0.04), (0.04, 0), (-0.03, 0.03), (0.3, -0.3)])
def test_sunlight_on_a_bare_slope_lasts_while_the_sun_is_above_it(slope, tmp_path, monkeypatch):
    ground = np.random.default_rng(0).random((20_000, 2)) * 60
    rows = np.column_stack([ground, ground @ slope, np.full(len(ground), 2)])
    np.savetxt(tmp_path / "slope.xyz", rows, "%.6g", header="x y z classification", comments="")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["sunlight.py", "slope.xyz", "1"])
    hours = runpy.run_path(EXAMPLES / "sunlight.py")["hours"]
    # The sun's direction each minute, at 45 degrees north and a declination of 5.
    angle, declination = np.radians(np.arange(1440) / 4), np.radians(5)
    east, noon, pole = (
        np.cos(declination) * np.sin(angle),
        np.cos(declination) * np.cos(angle),
        np.sin(declination),
    )
    north, up = (pole - noon) / 2**0.5, (pole + noon) / 2**0.5
    expected = (up > np.maximum(0, slope[0] * east + slope[1] * north)).sum() / 60
    assert np.abs(hours - expected).max() < 0.3


def test_the_lidars_intensity_follows_a_slope_and_not_its_steps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweeps = runpy.run_path(EXAMPLES / "lidar.py")["sweeps"]
    x, y = np.indices((400, 400)).reshape(2, -1) - np.array([[100], [30]])
    tcl.build(tcl.Voxels(np.column_stack([x, y, x // 25])), "slope.tlt")
    with tcl.open("slope.tlt") as scene:
        returns = next(sweeps(scene))
        assert scene.lookup(np.floor(returns.positions).astype(int)).hit.mean() > 0.99
    beams = returns.positions - (100, 170, 70)
    expected = beams @ (0.04, 0, -1) / np.linalg.norm(beams, axis=1)
    assert np.quantile(np.abs(returns.attributes["intensity"] - expected), 0.99) < 0.15
