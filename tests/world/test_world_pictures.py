"""Renderers and viewers take a world as they take a scene."""

import numpy as np
import pyopencl as cl
import pytest
from PIL import Image
from world_cases import least_budget, matrix, random_transform, with_all_kinds

import treeletcl as tcl
from treeletcl.cli import main

SIZE = (96, 64)
CAMERA = tcl.Camera((150, -190, 130), (0, 0, 0), fov=40)


def crowded(scenes, memory=None):
    world, random = tcl.World(memory), np.random.default_rng(4)
    for scene in scenes * 2:
        world.add(scene.path, random_transform(random))
    return world


def test_depths_and_normals_are_those_of_cast(scenes):
    with crowded(scenes) as world:
        world.preload()
        frame = tcl.Renderer(world, SIZE, samples=1, lod=0, smooth=0).render(CAMERA)
        hits = world.cast(*CAMERA.rays(SIZE, "z"))
        assert len(np.unique(hits.instance)) > 3
        assert np.isclose(frame.depth.ravel(), hits.t, rtol=1e-4).mean() > 0.998
        assert np.isclose(frame.normal.reshape(-1, 3), hits.normal, atol=0.02).all(axis=1).mean() > 0.995


def test_no_budget_changes_a_picture_and_frames_settle_on_it(scenes):
    with crowded(scenes) as large, crowded(scenes, least_budget(4)) as small:
        renderer = tcl.Renderer(large, SIZE, samples=2)
        frame = next(frame for _ in range(5000) if (frame := renderer.step(CAMERA)).settled)
        np.testing.assert_array_equal(frame.color, tcl.Renderer(small, SIZE, samples=2).render(CAMERA).color)
        assert frame.color.std() > 10


@pytest.mark.parametrize("lod", [0, 4])
def test_shortlists_change_no_pixel_even_where_they_overflow(scenes, lod):
    random = np.random.default_rng(5)
    with crowded(scenes) as world:
        world.add_many(scenes[1].path, [random_transform(random) for _ in range(40)])
        renderer = tcl.Renderer(world, SIZE, samples=1, lod=lod)
        with_beams = renderer.render(CAMERA).color
        # All zeros is a start at the eye, with an empty shortlist.
        renderer._passes._find_starts = lambda count, view, starts: cl.enqueue_fill_buffer(
            world.queue, starts, np.uint32(0), 0, starts.size
        )
        np.testing.assert_array_equal(with_beams, renderer.render(CAMERA).color)


def test_one_instance_shadows_another_and_frames_follow_its_moves(scenes):
    floor = tcl.Voxels(np.argwhere(np.ones((8, 8, 1))))
    camera = tcl.Camera((16, 16, 20), (16, 16, 0), (0, 1, 0), fov=60)
    with with_all_kinds(scenes) as world:
        world.add(floor, matrix(4 * np.eye(3), (0, 0, -4)))
        roof = world.add(
            tcl.Voxels(np.argwhere(np.ones((40, 40, 1)))), matrix(np.eye(3) / 8, (13.5, 13.5, 30))
        )
        renderer, brightness = tcl.Renderer(world, (33, 33), samples=1, sun=(0, 89), occlusion=False), []
        for x in (13.5, 25):
            roof.transform = matrix(np.eye(3) / 8, (x, 13.5, 30))
            frame = next(frame for _ in range(5000) if (frame := renderer.step(camera)).settled)
            brightness.append(frame.color[16, 16, :3].mean())
        assert brightness[0] < 0.8 * brightness[1]


def test_each_instance_has_the_detail_that_its_size_on_the_screen_needs(scenes):
    loads = []
    for scale in (1, 1 / 64):
        with with_all_kinds(scenes) as world:
            world.add(scenes[0].path, matrix(scale * np.eye(3)))
            tcl.Renderer(world, (256, 256), samples=1, shadows=False, occlusion=False).render(CAMERA)
            loads.append(world.stats.loads)
    assert 2 < loads[1] < loads[0] / 4


def test_frames_go_on_while_scenes_come_and_go(scenes):
    with crowded(scenes) as world, crowded(scenes) as expected:
        renderer = tcl.Renderer(world, SIZE, samples=2)
        for _ in range(6):
            world.remove([world.instance(index) for index in range(world.instance_count)])
            for index, scene in enumerate(scenes * 2):
                world.add(scene.path, expected.instance(index).transform)
            renderer.step(CAMERA)
        frame = next(frame for _ in range(5000) if (frame := renderer.step(CAMERA)).settled)
        np.testing.assert_array_equal(
            frame.color, tcl.Renderer(expected, SIZE, samples=2).render(CAMERA).color
        )


def test_a_viewer_shows_a_world(scenes):
    offscreen = pytest.importorskip("rendercanvas.offscreen")
    with crowded(scenes) as world:
        camera = tcl.Camera((0, 0, 300), world.instance(2).transform[:3] @ (9, 9, 9, 1), (0, 1, 0), fov=9)
        viewer = tcl.Viewer(world, camera=camera, canvas=offscreen.RenderCanvas(size=SIZE), samples=1)
        for event in (
            {"event_type": "double_click", "x": 48, "y": 32, "button": 1},
            {"event_type": "key_down", "key": "z", "modifiers": ("Control",)},
            {"event_type": "key_down", "key": "2"},
        ):
            viewer.handle({"modifiers": (), **event})
            assert np.asarray(viewer.canvas.draw()).std() > 5
            assert viewer.error is None
        assert viewer.controls.camera != camera
        viewer.close()


def test_the_command_line_draws_several_files_together(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    block = np.argwhere(np.ones((60, 60, 60)))
    tcl.build(
        tcl.Voxels(block, tcl.VoxelGrid((150, 0, 0), 1.5, "z"), color=(0, 0, 255), label=np.uint8(1)),
        "blue.tlt",
    )
    tcl.build(tcl.Voxels(block[:1]), "lying.tlt", up="y")

    def render(*files):
        options = ["-o", "a.png", "--size", "64x48", "--samples", "1", "--azimuth", "0"]
        monkeypatch.setattr("sys.argv", ["treeletcl", "render", *files, *options])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code

    assert not render(*(str(scene.path) for scene in scenes), "blue.tlt")
    red, _, blue = np.asarray(Image.open("a.png").convert("RGB"), int).transpose(2, 0, 1)
    is_blue = blue > 3 * red + 30
    assert is_blue[:, 32:].sum() > 100 + 10 * is_blue[:, :32].sum()
    assert "which axis is up" in render("blue.tlt", "lying.tlt")
