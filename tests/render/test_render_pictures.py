import gc
import io

import numpy as np
import pyopencl as cl
import pytest
from PIL import Image
from render_scenes import FROM_ABOVE, OVER_LAND, SIZE, assert_same_frame, slab

import treeletcl as tcl
from treeletcl.render.camera import heading
from treeletcl.render.style import SHADINGS


@pytest.fixture
def made(tmp_path, queue):
    scenes = []

    def make(source, **options):
        scenes.append(
            tcl.open(tcl.build(source, tmp_path / f"{len(scenes)}.tlt", **options).path, queue=queue)
        )
        return scenes[-1]

    yield make
    for scene in scenes:
        scene.close()


@pytest.mark.parametrize("orthographic", [False, True])
def test_full_detail_shows_what_cast_hits(made, orthographic):
    random = np.random.default_rng(0)
    points = random.random((4000, 3)) * 4 + (5e6, -3e6, 100)
    scene = made(tcl.Points(points, color=random.integers(0, 256, (4000, 3))), voxel_size=0.1, up="y")
    camera = tcl.Camera.framing(scene, orthographic=orthographic)
    frame = tcl.Renderer(scene, SIZE, shading="unlit", samples=1, lod=0, smooth=0).render(camera)
    hits = scene.cast(*camera.rays(SIZE, "y"))
    agrees = np.isclose(frame.depth.ravel(), hits.t, rtol=1e-5) & (
        frame.normal.reshape(-1, 3) == hits.normal
    ).all(1)
    assert agrees.mean() > 0.998  # The two round their rays differently, which tells next to an edge.
    assert hits.hit.mean() > 0.2
    np.testing.assert_array_equal(
        frame.color.reshape(-1, 4)[agrees & hits.hit, :3], hits.attributes["color"][agrees & hits.hit]
    )


def test_voxels_larger_than_a_pixel_are_not_coarsened(scene):
    camera, size = tcl.Camera((128, 20, 50), (128, 60, 0), fov=20), (160, 120)
    frame = tcl.Renderer(scene, size, samples=2).render(camera)
    assert np.isclose(frame.depth.ravel(), scene.cast(*camera.rays(size)).t, rtol=1e-5).mean() > 0.998


def test_beams_change_no_pixel(scene):
    def start_at_the_eye(count, view, starts):
        cl.enqueue_fill_buffer(scene.queue, starts, np.float32(0), 0, starts.size)

    random = np.random.default_rng(1)
    for case in range(40):
        eye = random.uniform((-100, -100, -20), (350, 350, 120)) * (30 if case % 10 == 9 else 1)
        target = random.uniform(0, (256, 256, 40)) if case % 7 else eye + np.eye(3)[case % 3] * -50
        camera = tcl.Camera(eye, target, fov=random.choice([2, 15, 60, 150]), orthographic=case % 4 == 3)
        renderer = tcl.Renderer(scene, (131, 75), samples=3, shading="unlit", lod=random.choice([0, 1, 3]))
        frame = renderer.render(camera)
        renderer._passes._find_starts = start_at_the_eye
        assert_same_frame(frame, renderer.render(camera))


def test_samples_average_light_not_srgb(made):
    coords = slab((0, 0, 0), (32, 32, 1))
    scene = made(tcl.Voxels(coords, color=np.repeat(coords[:, :1] % 2 * 255, 3, axis=1)))
    frame = tcl.Renderer(scene, (16, 16), shading="unlit", samples=64, lod=0).render(FROM_ABOVE)
    assert np.abs(frame.color[..., :3] - 188.0).max() < 5


def test_the_sun_casts_a_shadow_and_a_wall_hides_the_sky(made):
    scene = made(
        tcl.Voxels(
            np.concatenate([slab((0, 0, 0), (32, 32, 1)), slab((8, 0, 1), (9, 32, 11))]), color=(150,) * 3
        )
    )

    def brightness(**style):
        return (
            tcl.Renderer(scene, (128, 128), sun=(-90, 45), **style)
            .render(FROM_ABOVE)
            .color[64, 2::4, 1]
            .astype(int)
        )

    plain = brightness(shadows=False, occlusion=False)
    assert np.ptp(plain) == 0
    assert np.flatnonzero(brightness(occlusion=False) < plain - 25).tolist() == list(range(9, 19))
    occluded = brightness(shadows=False)
    assert occluded[9] < occluded[12] - 3 < plain[0]
    assert occluded[28] == plain[0]


def test_small_voxels_shade_as_the_surface_that_they_sample(made):
    coords = slab((-61,) * 3, (61,) * 3)
    scene = made(tcl.Voxels(coords[np.abs(np.linalg.norm(coords + 0.5, axis=1) - 59) < 1], color=(200,) * 3))
    camera, size = tcl.Camera.framing(scene), (200, 200)
    frame = tcl.Renderer(scene, size, samples=1).render(camera)
    origins, directions = camera.rays(size)
    seen = np.isfinite(frame.depth.ravel())
    truth = (origins[seen] + frame.depth.reshape(-1, 1)[seen] * directions[seen]) / 60
    errors = np.degrees(np.arccos((truth * frame.normal.reshape(-1, 3)[seen]).sum(axis=1).clip(-1, 1)))
    assert np.percentile(errors, 90) < 12
    # No step shadows the next.
    sunny = truth @ heading(*tcl.Style.sun, "z") > 0.3
    unshadowed = tcl.Renderer(scene, size, samples=1, shadows=False).render(camera)
    assert (frame.color != unshadowed.color).any(axis=2).ravel()[seen][sunny].mean() < 0.002


def test_attributes_go_through_a_colour_map(made):
    coords = slab((0, 0, 0), (32, 32, 1))
    heat = np.where(coords[:, 1] == 0, np.nan, coords[:, 0] + 100.0)
    scene = made(tcl.Voxels(coords, **{"body heat": heat, "kind": coords[:, 0] // 16}))

    def picture(**style):
        return tcl.Renderer(scene, (32, 32), shading="unlit", samples=1, **style).render(FROM_ABOVE).color

    ramp = picture(attribute="body heat", colormap=[(0, 0, 0), (255, 0, 0)], limits=(100, 131))
    np.testing.assert_allclose(ramp[5, :, 0], np.linspace(0, 255, 32), atol=0.51)
    assert (ramp[-1, :, :3] == 128).all()
    assert picture(attribute="body heat")[5, [0, -1], :3].tolist() == [[68, 1, 84], [253, 231, 37]]
    assert len(np.unique(picture(attribute="kind").reshape(-1, 4), axis=0)) == 2
    assert (picture(attribute="height", colormap="gray", limits=(0, 2))[..., :3] == 64).all()
    with pytest.raises(ValueError, match="this scene has body heat, kind, height"):
        picture(attribute="hue")


def test_every_shading_is_its_own_picture(scene):
    renderer, pictures = tcl.Renderer(scene, SIZE, samples=2), set()
    for shading in SHADINGS:
        renderer.configure(shading=shading)
        color = renderer.render(OVER_LAND).color
        assert len(np.unique(color[-20:].reshape(-1, 4), axis=0)) > 10
        pictures.add(color.tobytes())
    assert len(pictures) == len(SHADINGS)


def test_an_empty_scene_is_background_and_the_inside_of_a_voxel_is_depth_zero(made):
    empty = made(tcl.Voxels(np.empty((0, 3), int), color=np.empty((0, 3), np.uint8)))
    frame = tcl.Renderer(empty, (1, 1), background=(10, 20, 30)).render(tcl.find_view(empty))
    assert (frame.color.tolist(), frame.depth.tolist()) == ([[[10, 20, 30, 255]]], [[np.inf]])
    inside = tcl.Renderer(made(tcl.Voxels([(0, 0, 0)], color=(200, 0, 0))), (9, 9)).render(
        tcl.Camera((0.5,) * 3, (9, 9, 9))
    )
    assert not inside.depth.any()
    assert (inside.color[..., 0] > 50).all()


def test_a_transparent_background_leaves_edges_their_colour(made, tmp_path):
    scene = made(tcl.Voxels([(0, 0, 0)], color=(200, 100, 50)))
    frame = tcl.Renderer(scene, SIZE, shading="unlit", background="transparent").render(
        tcl.Camera.framing(scene)
    )
    alpha = frame.color[..., 3]
    assert {0, 255} < set(alpha.ravel().tolist())
    assert (frame.color[alpha > 0, :3] == (200, 100, 50)).all()
    frame.save(tmp_path / "a.png")
    frame.save(tmp_path / "a.jpg")
    for file in (tmp_path / "a.png", io.BytesIO(frame._repr_png_())):
        np.testing.assert_array_equal(Image.open(file), frame.color)
    with pytest.raises(ValueError, match="picture format"):
        frame.save(tmp_path / "a.tlt")


def test_find_view_looks_into_a_room_from_its_open_side(made):
    floor = slab((0, 1, 0), (40, 20, 1))
    tiles = tcl.Voxels(floor, color=np.random.default_rng(2).integers(0, 256, (len(floor), 3)))
    camera = tcl.find_view(made([tcl.Voxels(slab((0, 0, 0), (40, 1, 30)), color=(90,) * 3), tiles]))
    assert camera.eye[1] > 20


def test_frames_outlive_later_frames_their_renderer_and_their_scene(land, queue):
    cameras = [OVER_LAND.orbit(9 * turn) for turn in range(9)]
    with tcl.open(land, queue=queue) as scene:
        renderer = tcl.Renderer(scene, SIZE, samples=2)
        rows = [renderer.render(camera).color[3:] for camera in cameras]
        frames = [renderer.render(camera) for camera in cameras]
        depths = [renderer.render(camera).depth.copy() for camera in cameras]
    del renderer
    gc.collect()
    for frame, color, depth in zip(frames, rows, depths, strict=True):
        np.testing.assert_array_equal(frame.color[3:], color)
        np.testing.assert_array_equal(frame.depth, depth)
    assert len({color.tobytes() for color in rows}) == len(cameras)


def test_a_frame_goes_into_arrays_and_images_or_stays_on_the_device(scene, queue):
    frame, (width, height) = tcl.Renderer(scene, SIZE).render(OVER_LAND), SIZE
    for rows in (slice(1, -1), slice(-2, 0, -1)):
        canvas = np.full((height + 2, width + 9, 4), 7, np.uint8)
        frame.copy_to(canvas[rows, 4:-5])
        np.testing.assert_array_equal(canvas[rows, 4:-5], frame.color)
        canvas[rows, 4:-5] = 7
        assert (canvas == 7).all()
    with pytest.raises(ValueError, match="shape"):
        frame.copy_to(canvas)
    np.testing.assert_array_equal(frame.device_color.get(), frame.color)
    np.testing.assert_array_equal(frame.device_depth.get(), frame.depth)
    if queue.device.image_support:
        rgba = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNORM_INT8)
        image, back = (
            cl.create_image(queue.context, cl.mem_flags.READ_WRITE, rgba, SIZE),
            np.empty_like(frame.color),
        )
        frame.copy_to(image)
        cl.enqueue_copy(queue, back, image, origin=(0, 0), region=SIZE)
        np.testing.assert_array_equal(back, frame.color)


@pytest.mark.parametrize(
    "options",
    [
        {"size": (0, 5)},
        {"size": 64},
        {"samples": 0},
        {"shading": "glossy"},
        {"lod": -1},
        {"smooth": -1},
        {"sun": (1, 2, 3)},
        {"haze": 0},
        {"background": "blue"},
        {"colormap": "plaid"},
        {"colormap": {0.5: "red"}},
        {"colormap": {1: "reddish"}},
        {"opacity": 1.5},
        {"opacity": {1: 0.5}},
        {"opacity": [(3, 0), (2, 1)]},
        {"opacity": "nothing"},
        {"glow": -1},
        {"floor": "wood"},
        {"limits": (1, 1)},
        {"attribute": "nothing"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_changes_nothing(scene, options):
    renderer = tcl.Renderer(scene, SIZE, samples=1)
    before = renderer.render(OVER_LAND)
    with pytest.raises(ValueError, match=next(iter(options))):
        renderer.configure(**options)
    assert_same_frame(before, renderer.render(OVER_LAND))


def test_a_camera_out_of_reach_and_a_closed_scene_are_refused(scene):
    renderer = tcl.Renderer(scene, SIZE, samples=1)
    before = renderer.render(OVER_LAND)
    with pytest.raises(ValueError, match="voxels from the scene"):
        renderer.step(tcl.Camera((1e12, 0, 0), (0, 0, 0)))
    assert_same_frame(before, renderer.step(OVER_LAND))
    scene.close()
    with pytest.raises(tcl.SceneError, match="closed"):
        renderer.render(OVER_LAND)
