"""Edits between frames."""

import numpy as np
import pytest
from edit_models import build_hills

import treeletcl as tcl
from benchmarks import soak


def test_a_short_soak(tmp_path):
    checkpoints = list(soak.soak(tmp_path / "soak.tlt", frame_count=600, checkpoint_count=3, size=96))
    assert soak.faults(checkpoints) == []


def test_the_next_frame_shows_an_edit_and_its_undo(tmp_path):
    build_hills(tmp_path / "scene.tlt")
    with tcl.open(tmp_path / "scene.tlt", writable=True) as scene:
        renderer, camera = tcl.Renderer(scene, size=(32, 32)), tcl.Camera((24, 23, 100), (24, 24, 0))
        before = renderer.render(camera)
        scene.fill(tcl.Box((-40, -40, 40), (90, 90, 45)), color=(255, 0, 0))
        assert renderer.step(camera).depth[16, 16] == pytest.approx(55, abs=1)
        scene.undo()
        np.testing.assert_allclose(renderer.render(camera).depth, before.depth, rtol=1e-5)


def test_an_edit_within_a_frame_is_refused(tmp_path):
    build_hills(tmp_path / "scene.tlt")
    with tcl.open(tmp_path / "scene.tlt", writable=True) as scene:
        with scene.streaming(), pytest.raises(ValueError, match="end that block first"):
            scene.erase([0, 0, 5])
        assert not scene.modified
