import contextlib
import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
from PIL import ImageGrab
from render_scenes import OVER_LAND

import treeletcl as tcl

offscreen = pytest.importorskip("rendercanvas.offscreen")


def send(viewer, kind, **details):
    viewer.handle({"event_type": kind, "modifiers": (), **details})
    picture = np.asarray(viewer.canvas.draw())
    assert viewer.error is None
    return picture


def click(viewer, x, y):
    for kind in ("pointer_down", "pointer_up"):
        send(viewer, kind, x=x, y=y, button=1)


def until(condition, what):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return result


def test_a_resting_viewer_shows_the_complete_frame(scene):
    viewer = tcl.Viewer(scene, camera=OVER_LAND, canvas=offscreen.RenderCanvas(size=(400, 240)), samples=2)
    send(viewer, "double_click", x=220, y=170, button=1)
    camera = viewer.controls.camera
    assert camera != OVER_LAND
    assert scene.lookup(np.floor(camera.target)).hit[0]
    until(
        lambda: (
            send(viewer, "key_up", key="h").size and viewer.frame.complete and viewer.frame.size == (400, 240)
        ),
        "rest",
    )
    picture, complete = send(viewer, "key_up", key="h"), viewer.renderer.render(camera).color
    np.testing.assert_array_equal(picture[120:], complete[120:])
    assert (picture[:90] != complete[:90]).any()
    send(viewer, "key_down", key="2")
    assert viewer.brush.tool == "move"


def test_a_key_cuts_a_section_and_a_drag_moves_it(scene):
    camera = tcl.Camera((128, -200, 60), (128, 128, 10))
    viewer = tcl.Viewer(scene, camera=camera, canvas=offscreen.RenderCanvas(size=(120, 80)), samples=1)
    send(viewer, "key_down", key="x")
    section = viewer.renderer.style.section
    assert (section.point.tolist(), section.normal.tolist()) == ([128, 128, 10], [0, -1, 0])
    for kind, y in (("pointer_down", 40), ("pointer_move", 50), ("pointer_up", 50)):
        send(viewer, kind, x=60, y=y, button=1, modifiers=("Control",))
    pixel = camera.pixel_size((120, 80)) * camera.distance
    assert viewer.renderer.style.section.point[1] == pytest.approx(128 - 10 * pixel)
    assert viewer.controls.camera == camera
    send(viewer, "key_down", key="x")
    assert viewer.renderer.style.section is None


def test_voxels_that_are_cubes_on_the_screen_stay_cubes_in_a_smaller_frame(scene):
    renderer, camera = (
        tcl.Renderer(scene, (40, 30), samples=1),
        tcl.Camera((128, 90, 90), (128, 128, 10), fov=25),
    )
    assert (renderer.render(camera).normal % 1).any()
    renderer.magnify(8)
    assert not (renderer.render(camera).normal % 1).any()


def test_the_mouse_digs_builds_and_paints(land, queue, tmp_path):
    with tcl.open(shutil.copy(land, tmp_path), queue=queue, writable=True) as scene:
        viewer = tcl.Viewer(scene, camera=OVER_LAND, canvas=offscreen.RenderCanvas(size=(160, 120)))

        def after(tool):
            send(viewer, "key_down", key=tool)
            click(viewer, 80, 80)
            hits = scene.cast(*OVER_LAND.rays((160, 120), pixels=(80, 80)))
            return scene.info.voxel_count, hits.t[0], tuple(hits.attributes["color"][0])

        (count, t, color), red = after("1"), viewer.brush.attributes["color"]
        assert after("4") == (count, t, red)
        send(viewer, "key_down", key="c")
        built = after("3")
        assert built[0] > count
        assert built[1] < t
        assert built[2] == viewer.brush.attributes["color"] != red
        assert after("2")[0] < built[0]
        for _ in range(4):
            send(viewer, "key_down", key="z", modifiers=("Control",))
        assert after("1") == (count, t, color)
        send(viewer, "key_down", key="y", modifiers=("Control",))
        assert after("1") == (count, t, red)
        send(viewer, "key_down", key="Z", modifiers=("Control", "Shift"))
        assert after("1") == built
        assert scene.modified
        send(viewer, "key_down", key="s", modifiers=("Control",))
        assert not scene.modified
        assert viewer.controls.camera == OVER_LAND


@pytest.mark.parametrize("way", ["escape", "viewer", "canvas"])
def test_closing_saves_what_was_dug(land, queue, tmp_path, way):
    with tcl.open(shutil.copy(land, tmp_path), queue=queue, writable=True) as scene:
        viewer = tcl.Viewer(scene, camera=OVER_LAND, canvas=offscreen.RenderCanvas(size=(160, 120)))
        before = scene.info.voxel_count
        send(viewer, "key_down", key="2")
        click(viewer, 80, 80)
        if way == "escape":
            viewer.handle({"event_type": "key_down", "key": "Escape"})
        else:
            (viewer if way == "viewer" else viewer.canvas).close()
        assert viewer.canvas.get_closed()
        assert tcl.verify(scene.path).voxel_count == scene.info.voxel_count < before


def test_a_viewer_saves_only_if_it_edited_and_stays_open_if_it_cannot(land, queue, tmp_path):
    with tcl.open(shutil.copy(land, tmp_path), queue=queue, writable=True) as scene:
        scene.set([[0, 0, 999]])
        preview, viewer = (
            tcl.Viewer(scene, camera=OVER_LAND, canvas=offscreen.RenderCanvas(size=(160, 120))) for _ in "ab"
        )
        preview.close()
        assert scene.modified
        send(viewer, "key_down", key="2")
        click(viewer, 80, 80)
        scene.path.rename(tmp_path / "moved")
        send(viewer, "key_down", key="Escape")
        assert not viewer.canvas.get_closed()
        with pytest.warns(UserWarning, match="moved"):
            viewer.canvas.close()
        (tmp_path / "moved").rename(scene.path)


def test_a_view_asks_for_a_frame_after_changes_from_elsewhere(land, queue, tmp_path):
    with tcl.open(shutil.copy(land, tmp_path), queue=queue, writable=True) as scene:
        canvas = offscreen.RenderCanvas(size=(64, 48))
        viewer = tcl.Viewer(scene, camera=OVER_LAND, canvas=canvas, samples=1)
        for change in (
            lambda: setattr(viewer.controls, "camera", OVER_LAND.orbit(10, 0)),
            lambda: viewer.renderer.configure(shading="depth"),
            lambda: scene.set([[0, 0, 99]]),
            scene.save,
            scene.close,
        ):
            canvas.draw()
            with mock.patch.object(canvas, "request_draw") as request:
                time.sleep(0.08)
                assert not request.called
                change()
                until(lambda: request.called, "a request")


def test_an_error_or_a_closed_scene_is_shown_in_the_view(land, queue):
    with tcl.open(land, queue=queue) as scene:
        viewer = tcl.Viewer(scene, camera=OVER_LAND, canvas=offscreen.RenderCanvas(size=(320, 180)))
        bright = send(viewer, "resize")[..., :3].mean()

        def shows_message():
            picture = np.asarray(viewer.canvas.draw())[..., :3]
            return picture.mean() < bright * 0.6 and (picture[70:110].min(axis=2) > 200).sum() > 50

        with mock.patch.object(viewer.renderer, "step", side_effect=tcl.DeviceError("The device is lost")):
            assert shows_message()
        assert isinstance(viewer.error, tcl.DeviceError)
        assert not shows_message()
        assert viewer.error is None
    assert shows_message()
    assert "closed" in str(viewer.error)


@pytest.mark.parametrize("modifier", ["Control", "Alt", "Meta"])
def test_a_shortcut_stops_a_flight(scene, modifier):
    viewer = tcl.Viewer(scene, camera=OVER_LAND, canvas=offscreen.RenderCanvas(size=(32, 24)))
    send(viewer, "key_down", key="w")
    assert viewer.controls.is_flying
    send(viewer, "key_down", key=modifier, modifiers=(modifier,))
    send(viewer, "key_down", key="a", modifiers=(modifier,))
    assert not viewer.controls.is_flying


def test_panels_cover_little_of_a_small_view_until_asked_for(scene):
    viewer = tcl.Viewer(scene, camera=OVER_LAND, canvas=offscreen.RenderCanvas(size=(480, 270)), samples=1)

    def covered():
        picture = send(viewer, "resize")
        return viewer.frame.size == (480, 270) and (picture != viewer.frame.color).any(axis=2).mean()

    assert until(covered, "rest") < 0.03
    send(viewer, "key_down", key="h")
    assert until(covered, "rest") > 0.2


def test_a_notebook_gets_a_widget(scene, monkeypatch):
    pytest.importorskip("anywidget")
    monkeypatch.setenv("RENDERCANVAS_BACKEND", "anywidget")
    viewer = tcl.Viewer(scene, (64, 48), camera=OVER_LAND)
    assert "application/vnd.jupyter.widget-view+json" in str(viewer._repr_mimebundle_())
    viewer.canvas.close()


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="needs Xvfb and xdotool")
def test_a_real_window_follows_real_input(land, tmp_path):
    pytest.importorskip("PySide6")
    path = shutil.copy(land, tmp_path)
    with running(
        "Xvfb",
        "-displayfd",
        "1",
        "-screen",
        "0",
        "560x400x24",
        "-nolisten",
        "tcp",
        "-noreset",
        stdout=subprocess.PIPE,
    ) as server:
        display = f":{server.stdout.readline().strip()}"
        environment = os.environ | {"DISPLAY": display, "WAYLAND_DISPLAY": ""}
        command = sys.executable, "-m", "treeletcl", "view", path, "--edit", "--size", "560x400"
        with running(*command, env=environment, stdout=subprocess.PIPE) as viewer:

            def screen():
                assert viewer.poll() is None
                return np.asarray(ImageGrab.grab(xdisplay=display), np.int16)[130:250]

            def act(words, shows, what):
                subprocess.run(["xdotool", *words.split()], env=environment, check=True)
                until(shows, what)
                return screen()

            def differs(before):
                return lambda: (np.abs(screen() - before).max(axis=2) > 40).mean() > 0.1

            first = act("mousemove 280 200", lambda: (screen().argmax(axis=2) == 1).mean() > 0.1, "a meadow")
            turned = act("mousedown 1 mousemove 400 260 mouseup 1", differs(first), "an orbit")
            act("keydown w", differs(turned), "a flight")
            words = "keyup w key f 3 bracketright bracketright mousemove 280 210 sleep 0.2 click 1"
            act(words, lambda: (screen() @ (1, -2, 0) > 40).sum() > 50, "a red ball")
            subprocess.run(["xdotool", "key", "Escape"], env=environment, check=True)
            assert viewer.communicate(timeout=60)[0] == f"saved {path}\n"
    with tcl.open(path) as edited, tcl.open(land) as original:
        assert edited.info.voxel_count > original.info.voxel_count
