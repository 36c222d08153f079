import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from render_scenes import OVER_LAND, SIZE, assert_same_frame, least_memory, settle

import treeletcl as tcl
from treeletcl.render import passes
from treeletcl.streaming.budget import Budget
from treeletcl.testing import CheckedScene
from treeletcl.tree.store import Store

LARGE = (200, 150)
"""At this size the view needs about half of the file."""


@pytest.fixture
def patient_frames(monkeypatch):
    """Let each read land in the next frame, however busy the machine is."""
    monkeypatch.setattr("treeletcl.streaming.streamer._READ_WAIT_SECONDS", 60)


@pytest.mark.parametrize("camera", [OVER_LAND, tcl.Camera((300, 0, 200), (128, 128, 0), orthographic=True)])
def test_the_budget_never_changes_a_picture(land, queue, camera):
    frames = []
    for memory in (None, least_memory(land), land.stat().st_size // 10, queue.device.max_mem_alloc_size * 2):
        with tcl.open(land, memory, queue) as scene:
            frames.append(tcl.Renderer(scene, SIZE, samples=2, lod=0.3).render(camera))
            assert (scene.stats.evictions > 0) == (len(frames) in (2, 3))
        assert frames[-1].complete
        assert_same_frame(frames[0], frames[-1])


@pytest.mark.parametrize("lod", [0, 1])
def test_a_still_camera_converges_on_the_complete_frame_and_then_uploads_nothing(land, queue, scene, lod):
    complete = tcl.Renderer(scene, LARGE, samples=3, lod=lod).render(OVER_LAND)
    with tcl.open(land, (scene.stats.resident_count + 5) * 1100, queue) as small:
        renderer = tcl.Renderer(small, LARGE, samples=3, lod=lod)
        for turn in range(200, 0, -20):
            assert not renderer.step(OVER_LAND.orbit(turn)).complete
        frame = settle(renderer, OVER_LAND)
        assert frame.complete
        assert_same_frame(frame, complete)
        stats = small.stats
        assert stats.evictions
        assert_same_frame(renderer.step(OVER_LAND), complete)
        assert small.stats == stats


@pytest.mark.parametrize("lod", [0.5, 4])
def test_samples_share_their_loads_where_a_view_overflows_the_pool(land, queue, scene, lod):
    camera, size, loads = tcl.Camera((128, 127, 300), (128, 128, 0)), (333, 401), []
    for samples in (1, 6):
        with tcl.open(land, land.stat().st_size // 3, queue) as small:
            frame = tcl.Renderer(small, size, samples=samples, lod=lod).render(camera)
            loads.append(small.stats.loads)
            assert small.stats.evictions
    assert_same_frame(frame, tcl.Renderer(scene, size, samples=6, lod=lod).render(camera))
    assert loads[1] < 4 * loads[0]


def test_frames_have_no_holes_and_keep_to_the_upload_budget(land, queue, scene, patient_frames):
    complete = tcl.Renderer(scene, LARGE, samples=1).render(OVER_LAND)
    with tcl.open(land, queue=queue) as cold:
        renderer, missing = tcl.Renderer(cold, LARGE, samples=1, shading="residency"), []
        while not missing or missing[-1]:
            before = max(cold.stats.bytes_uploaded, 1024)
            frame = renderer.step(OVER_LAND, upload_budget="8 KiB")
            assert cold.stats.bytes_uploaded - before <= 8192
            assert (frame.depth <= complete.depth).all()
            missing.append(((frame.color[..., 0] > frame.color[..., 1]) & np.isfinite(frame.depth)).sum())
            assert len(missing) < 400
        assert missing[0] > 10_000
        assert len(missing) > 5


@pytest.mark.parametrize("share", [0, 0.05, 0.2])
@pytest.mark.parametrize("options", [{}, {"lod": 0}, {"orthographic": True}], ids=str)
def test_a_view_that_overflows_the_pool_settles_on_an_evenly_coarser_frame(land, queue, share, options):
    camera = tcl.Camera(OVER_LAND.eye, OVER_LAND.target, None, 50, "orthographic" in options)
    with tcl.open(land, max(int(land.stat().st_size * share), least_memory(land)), queue) as scene:
        renderer = tcl.Renderer(
            scene, LARGE, samples=2, lod=options.get("lod", 1), shading="residency" if share else "lit"
        )
        frame = settle(renderer, camera)
        assert frame.coarseness > 1
        assert not frame.complete
        assert not share or (frame.color[..., 0] <= frame.color[..., 1]).all()
        stats = scene.stats
        assert_same_frame(renderer.step(camera), frame)
        assert scene.stats == stats


def test_requests_that_overflow_their_buffer_are_not_lost(land, queue, scene, monkeypatch):
    complete = tcl.Renderer(scene, LARGE, samples=1).render(OVER_LAND)
    monkeypatch.setattr(Budget, "request_capacity", 3)
    with tcl.open(land, queue=queue) as cramped:
        frame = settle(tcl.Renderer(cramped, LARGE, samples=1), OVER_LAND)
    assert frame.complete
    assert_same_frame(frame, complete)


def test_a_moving_camera_prefetches_where_it_is_going(land, queue, monkeypatch, patient_frames):
    def missing_pixels():
        cameras = [tcl.Camera((x, 128, 160), (x, 129, 0), fov=20) for x in range(30, 200, 5)]
        with tcl.open(land, queue=queue) as scene:
            renderer = tcl.Renderer(scene, (128, 128), samples=1, shading="residency")
            settle(renderer, cameras[0])
            colors = np.array([renderer.step(camera).color for camera in cameras[1:]])
        return (colors[..., 0] > colors[..., 1]).sum()

    with_prefetch = missing_pixels()
    monkeypatch.setattr("treeletcl.render.detail.Governor.has_room", False)
    assert with_prefetch < missing_pixels() / 5


def test_a_slow_disk_delays_detail_and_not_frames(scene, monkeypatch):
    renderer, disk, read = tcl.Renderer(scene, SIZE, samples=1), threading.Event(), Store.read_unchecked
    scene.lookup([(-9, -9, -9)])  # Loads the root.
    monkeypatch.setattr(Store, "read_unchecked", lambda *arguments: disk.wait(60) and read(*arguments))
    frames = [renderer.step(OVER_LAND) for _ in range(5)]
    disk.set()
    assert not frames[-1].complete
    assert_same_frame(frames[0], frames[-1])
    assert settle(renderer, OVER_LAND).complete


def test_a_damaged_treelet_fails_the_step_that_it_was_read_for(land, queue, tmp_path):
    content = bytearray(land.read_bytes())
    content[8192:100_000] = bytes(100_000 - 8192)
    (tmp_path / "bad.tlt").write_bytes(content)
    with tcl.open(tmp_path / "bad.tlt", queue=queue) as scene:
        renderer = tcl.Renderer(scene, LARGE, lod=0)
        for _ in range(2):
            with pytest.raises(tcl.SceneFileError, match="checksum"):
                settle(renderer, tcl.Camera.framing(scene))


def test_a_frame_with_rays_too_long_for_one_launch_is_drawn_again(land, queue, scene, monkeypatch):
    complete = tcl.Renderer(scene, SIZE, samples=2).render(OVER_LAND)
    monkeypatch.setattr(passes, "DEFINITIONS", f"#define TCL_STEP_LIMIT 8u\n{passes.DEFINITIONS}")
    renderer = tcl.Renderer(scene, SIZE, samples=2)
    assert_same_frame(settle(renderer, OVER_LAND), complete)
    assert renderer._has_long_rays


@pytest.mark.parametrize("slot_count", [6, 7, 8])
def test_every_legal_pool_settles(slot_count):
    with CheckedScene(slot_count=slot_count) as checked:
        for seed in (18, 3, 44, 101):
            checked.rest(seed)


def test_render_and_step_can_alternate(scene):
    renderer = tcl.Renderer(scene, SIZE, samples=4)
    complete = renderer.render(OVER_LAND)
    assert [renderer.step(OVER_LAND).samples for _ in range(2)] == [1, 2]
    renderer.render(OVER_LAND.orbit(90))
    assert_same_frame(settle(renderer, OVER_LAND), complete)


def test_a_settled_frame_follows_edits_even_outside_the_bounds(land, queue, tmp_path):
    with tcl.open(shutil.copy(land, tmp_path), queue=queue, writable=True) as scene:
        renderer = tcl.Renderer(scene, SIZE, samples=2)
        before = settle(renderer, OVER_LAND)
        scene.fill(tcl.Sphere((146, -15, 62), 6), color=(255, 0, 0))
        after = settle(renderer, OVER_LAND)
        assert after.color[21, 30, 0] > 100 > after.color[21, 30, 1]
        assert_same_frame(after, tcl.Renderer(scene, SIZE, samples=2).render(OVER_LAND))
        scene.undo()
        assert_same_frame(settle(renderer, OVER_LAND), before)


OCLGRIND_PASS = """
import sys, treeletcl as tcl
with tcl.open(sys.argv[1], 16_000) as scene:
    renderer, camera = tcl.Renderer(scene, (11, 9), samples=2), tcl.Camera((150, -40, 70), (120, 130, 10))
    for turn in range(4):
        renderer.step(camera.orbit(turn)).color
    cut = tcl.HalfSpace((128, 128, 0), (1, -1, 0))
    tcl.Renderer(scene, (5, 3), samples=1, opacity=0.5, floor=True, section=cut).render(camera)
    print(scene.queue.device.platform.name, renderer.render(camera).color.shape)
"""


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_the_kernels_are_clean_under_oclgrind(land):
    environment = {k: v for k, v in os.environ.items() if k != "PYOPENCL_CTX"}
    command = ["oclgrind", sys.executable, "-c", OCLGRIND_PASS, land]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert (result.stderr, result.stdout) == ("", "Oclgrind (9, 11, 4)\n")
