import itertools
import pickle

import numpy as np
import pytest

import treeletcl as tcl
from treeletcl.builder.landscape import landscape
from treeletcl.render.animation import turntable_camera
from treeletcl.render.controls import Controls
from treeletcl.render.detail import Governor
from treeletcl.render.pacing import Pacer
from treeletcl.streaming.streamer import Demand


def reach(camera, points, size, up):
    """How far points lie from the middle of the picture, where its edges are 1."""
    local = (np.asarray(points) - camera.eye) @ camera.axes(up).T
    assert (local[:, 2] > 0).all()
    pixels = local[:, :2] / camera.pixel_size(size) / (1 if camera.orthographic else local[:, 2:])
    return np.abs(pixels / np.divide(size, 2)).max()


@pytest.mark.parametrize("up", "xyz")
@pytest.mark.parametrize("orthographic", [False, True])
def test_framing_fits_the_scene_upright(tmp_path, up, orthographic):
    with tcl.open(
        tcl.build(tcl.Voxels([(-50, 3, 7), (90, 40, 20)]), tmp_path / "s.tlt", up=up).path
    ) as scene:
        corners = list(itertools.product(*scene.info.bounds.T))
        for size, elevation in itertools.product([(200, 100), (100, 300)], [25, 90, -40]):
            lens = {"aspect": size[0] / size[1], "orthographic": orthographic}
            assert 0.85 < reach(tcl.Camera.framing(scene, 70, elevation, **lens), corners, size, up) < 1
            assert (
                reach(tcl.Camera.framing(scene, 70, elevation, orthographic=orthographic), corners, size, up)
                < 1
            )
        turning = turntable_camera(scene, 0, 25, **lens)
        assert all(reach(turning.orbit(turn, 0, up), corners, size, up) < 1 for turn in range(0, 360, 7))
        right, down, forward = tcl.Camera.framing(scene).axes(up)
    assert right["xyz".index(up)] == pytest.approx(0)
    assert down["xyz".index(up)] < 0
    np.testing.assert_allclose(np.cross(right, down), forward)


def test_rays_span_the_field_of_view():
    origins, directions = tcl.Camera((0, 0, 0), (0, 5, 0), fov=90).rays((40, 20), pixels=[(20, 0), (40, 10)])
    assert not origins.any()
    np.testing.assert_allclose(directions, [np.divide((0, 1, 1), 2**0.5), np.divide((2, 1, 0), 5**0.5)])


def test_cameras_are_values():
    camera = tcl.Camera((1, 2, 3), (0, 0, 0))
    assert {camera} == {pickle.loads(pickle.dumps(camera))}
    assert camera != tcl.Camera((1, 2, 3), (0, 0, 0), fov=41)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eye": (0, 0, 0)}, "needs a direction"),
        ({"eye": (np.inf, 0, 0)}, "finite"),
        ({"eye": (1, 2)}, "eye"),
        ({"up": (0, 0, 0)}, "up is zero"),
        ({"fov": 180}, "fov"),
    ],
)
def test_bad_cameras_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tcl.Camera(**{"eye": (1, 1, 1), "target": (0, 0, 0)} | options)


def test_a_path_passes_through_its_keys():
    keys = [tcl.Camera((x, x * x, 1), (x, 99, 0), fov=30 + x) for x in range(4)]
    path = tcl.camera_path(keys, 7)
    assert path[::2] == keys
    np.testing.assert_allclose(path[3].eye, (1.5, 2.25, 1))
    assert tcl.camera_path(keys[:1], 2) == keys[:1] * 2


def test_controls_orbit_look_pan_zoom_and_fly():
    start = tcl.Camera((0, -10, 0), (0, 0, 0))

    def after(*events):
        controls = Controls(start, "z", (1, 100))
        for kind, details in events:
            controls.handle({"event_type": kind, **details}, (400, 300))
        controls.advance(0.3)
        return controls.camera

    def drag(button):
        return after(
            ("pointer_down", {"button": button, "x": 0, "y": 0}), ("pointer_move", {"x": 300, "y": 0})
        )

    np.testing.assert_allclose(drag(1).eye, (-10, 0, 0), atol=1e-9)
    assert (drag(2).eye == start.eye).all()
    assert drag(2).target[0] > 0
    assert drag(3).eye[0] == drag(3).target[0] < 0
    assert after(*[("wheel", {"dy": -999})] * 9).distance == pytest.approx(1)
    np.testing.assert_allclose(after(("key_down", {"key": "W"})).eye, (0, -9, 0))
    assert (
        after(("key_down", {"key": "w"}), ("key_up", {"key": "W"}), ("pointer_move", {"x": 5, "y": 5}))
        == start
    )


@pytest.mark.parametrize("need", [50, 99, 101, 700, 50_000])
def test_a_still_view_rests_at_the_finest_detail_that_fits(need):
    governor = Governor()
    for frame in range(200):
        wanted = int(need / governor.coarseness**2)
        demand = Demand(max(wanted - 100, int(frame < 20)), min(wanted, 100), 100, holds_scene=False)
        has_changed = governor.follow(demand, is_moving=frame < 20, has_prefetched=False)
        assert frame < 100 or not has_changed
    assert wanted <= 100
    assert governor.coarseness == 1 or wanted * 2**0.5 >= 100


@pytest.mark.parametrize("seconds_a_pixel", [1e-9, 3e-7, 4e-6])
def test_the_pacer_finds_a_steady_size_and_then_rests_at_the_full_one(seconds_a_pixel):
    pacer, sizes = Pacer(), []
    for frame in range(40):
        sizes.append(size := pacer.choose_size((1280, 720), True, frame / 30))
        pacer.record(size, seconds := 0.004 + size[0] * size[1] * seconds_a_pixel)
    assert len(set(sizes[20:])) == 1
    assert seconds < 1 / 30
    assert size == (1280, 720) or seconds > 1 / 60
    assert pacer.choose_size((1280, 720), False, 9) == (1280, 720)


@pytest.mark.parametrize("size", [8, 37, 1100])
def test_the_landscape_covers_its_square_without_gaps(size):
    coords = np.concatenate([chunk.coords for chunk in landscape(size, 3)])
    assert (coords.min(axis=0) >= 0).all()
    floor, top = np.full((size, size), 1 << 20, np.int32), np.full((size, size), -1, np.int32)
    np.minimum.at(floor, tuple(coords.T[:2]), coords[:, 2])
    np.maximum.at(top, tuple(coords.T[:2]), coords[:, 2])
    for low, high in ((floor, top), (floor.T, top.T)):
        assert (low[1:] <= high[:-1] + 1).all()
        assert (low[:-1] <= high[1:] + 1).all()
    np.testing.assert_array_equal(coords, np.concatenate([chunk.coords for chunk in landscape(size, 3)]))


def test_the_aspect_goes_where_the_manual_puts_it(scene):
    assert tcl.find_view(scene, 16 / 9) == tcl.find_view(scene, aspect=16 / 9) != tcl.find_view(scene)
    assert tcl.Camera.framing(scene, 10, 20, 16 / 9) == tcl.Camera.framing(scene, 10, 20, aspect=16 / 9)


def test_a_framing_camera_keeps_the_scenes_up_axis(tmp_path):
    with tcl.open(tcl.build(tcl.Voxels([(0, 0, 0), (9, 4, 7)]), tmp_path / "a.tlt", up="y").path) as scene:
        camera = tcl.Camera.framing(scene)
    assert camera.orbit(70).eye[1] == pytest.approx(camera.eye[1])
    np.testing.assert_array_equal(camera.rays((5, 4)), camera.rays((5, 4), "y"))


def test_endless_work_is_refused():
    camera = tcl.Camera((0, -9, 3), (0, 0, 0))
    with pytest.raises(ValueError, match="at most 100,000"):
        tcl.camera_path([camera], 10**9)
    with pytest.raises(ValueError, match="a frame has 1 to"):
        camera.rays((10**5, 10**5))
    with pytest.raises(ValueError, match="at most 16,384"):
        tcl.Style(samples=10**9)


@pytest.mark.parametrize("orthographic", [False, True])
@pytest.mark.parametrize("shading", ["lit", "depth"])
def test_a_distant_camera_draws_what_a_nearer_one_does(scene, orthographic, shading):
    middle, away = scene.info.bounds.mean(axis=0), np.array([0.48, -0.6, 0.64])
    renderer = tcl.Renderer(scene, (96, 64), samples=2, lod=0, shading=shading, background=(0, 0, 0))

    def draw(distance):
        camera = tcl.Camera(
            middle + distance * away, middle, None, 2 * np.degrees(np.arctan(100 / distance)), orthographic
        )
        frame, expected = renderer.render(camera), scene.cast(*camera.rays(renderer.size)).t.reshape(64, 96)
        assert np.isclose(frame.depth, expected, rtol=3e-7).mean() > 0.999
        return frame.color.astype(int)

    near = draw(500 if orthographic else 1e6)
    assert near[..., :3].std() > 10
    for distance in (1e8, 1e11):
        assert (np.abs(draw(distance) - near).max(axis=2) > 8).mean() < 0.02
