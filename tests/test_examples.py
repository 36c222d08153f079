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
    if "distributed" in example.read_text(encoding="utf-8") and not importlib.util.find_spec("distributed"):
        pytest.skip("Dask is not installed")
    result = subprocess.run(
        [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout
    for picture in tmp_path.glob("*.png"):
        assert np.asarray(Image.open(picture).convert("L")).std() > 10


def test_the_path_tracer_keeps_its_state_across_waits(tmp_path, queue):
    trace_paths = runpy.run_path(EXAMPLES / "path_tracer.py")["trace_paths"]
    trace_paths.__globals__.update(WIDTH=64, HEIGHT=40, SAMPLES=2)
    path = tcl.build(landscape(256, seed=1), tmp_path / "land.tlt", treelet_bytes=1024).path
    with tcl.open(path, "30 KiB", queue) as small, tcl.open(path, queue=queue) as whole:
        whole.preload()
        np.testing.assert_array_equal(trace_paths(small), trace_paths(whole))
        assert small.stats.evictions
