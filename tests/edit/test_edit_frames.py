"""Edits between frames."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from edit_models import build_hills

import treeletcl as tcl
from benchmarks import soak
from treeletcl.render.tools import Pointer, Tools
from treeletcl.streaming import rooting
from treeletcl.testing.streaming import audit
from treeletcl.tree import preview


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


def test_a_stroke_shows_as_it_is_drawn_and_is_one_step(tmp_path):
    model = build_hills(tmp_path / "scene.tlt")
    camera = tcl.Camera((24, 23, 100), (24, 24, 0))
    with tcl.open(tmp_path / "scene.tlt", writable=True) as scene:
        tools, counts = Tools(scene, 2, print), [len(model)]
        tools.brush.tool = "dig"
        for y in (45, 55):
            for x in (40, 50, 60):
                (tools.continue_stroke if x > 40 else tools.begin_stroke)(Pointer(camera, (100, 100), (x, y)))
                counts.append(scene.count())
            tools.end_stroke()
        assert (np.diff(counts) < 0).all()
        assert [scene.undo() and scene.count() for _ in range(3)] == [counts[3], counts[0], False]


@pytest.mark.parametrize("limit", [None, (preview, "_MOST_PAGES"), (rooting, "_MOST_SCANNED_SLOTS")])
def test_frames_keep_exactly_the_edited_scene_resident(tmp_path, limit, monkeypatch):
    if limit:
        monkeypatch.setattr(*limit, 0)
    build_hills(tmp_path / "scene.tlt", size=100)
    random, camera = np.random.default_rng(0), tcl.Camera((50, 49, 200), (50, 50, 0))
    with tcl.open(tmp_path / "scene.tlt", writable=True) as scene:
        renderer = tcl.Renderer(scene, size=(16, 16))
        scene.preload()
        for step in range(12):
            for _ in range(1 + step % 3):
                scene.fill(tcl.Sphere(random.random(3) * (100, 100, 5), 5), label=step)
                if random.random() < 0.3:
                    scene.undo()
            renderer.step(camera)
            assert scene.stats.resident_count == scene.info.treelet_count
            audit(scene)


@pytest.mark.parametrize("in_world", [False, True])
def test_an_edit_on_another_thread_loads_before_it_shows(tmp_path, in_world, monkeypatch):
    monkeypatch.setattr(preview, "_MOST_WAIT_SECONDS", 30)
    build_hills(tmp_path / "scene.tlt", size=100)
    camera = tcl.Camera((50, 49, 200), (50, 50, 0))
    with (
        tcl.open(tmp_path / "scene.tlt", writable=True) as scene,
        tcl.World() as world,
        ThreadPoolExecutor(1) as thread,
    ):
        world.add(scene)
        drawn = world if in_world else scene
        renderer = tcl.Renderer(drawn, size=(16, 16), lod=0)
        drawn.preload()
        for top, is_undone in ((45, False), (50, True), (55, False)):
            depth, loads = renderer.render(camera).depth[8, 8], drawn.stats.loads
            with drawn.streaming():
                pass
            with drawn.streaming():
                offered = scene._store.preview.new
                edit = thread.submit(scene.fill, tcl.Box((30, 30, 40), (70, 70, top)), label=top)
                while (new := scene._store.preview.new) is offered:
                    assert not edit.done()
            edit.result()
            assert drawn._device.stats.loads == loads + len(new.treelets)
            if is_undone:
                scene.undo()
            expected = depth if is_undone else pytest.approx(200 - top, abs=1)
            assert renderer.step(camera).depth[8, 8] == expected
            assert drawn.stats.loads == loads + len(new.treelets)
            renderer.step(tcl.Camera((50, 48, 200), (50, 50, 0)))
            assert drawn.stats.resident_count == drawn.info.treelet_count
            if not in_world:
                audit(scene)
