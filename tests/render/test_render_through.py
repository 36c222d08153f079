"""Filters, sections, translucent voxels, volumes and the floor."""

import numpy as np
import pytest
from render_scenes import FROM_ABOVE, SIZE, assert_same_frame, least_memory, settle

import treeletcl as tcl
from treeletcl.render.colormaps import to_linear

ROCK, WATER, GLASS, LAMP = 1, 2, 3, 4
COLORS = np.array([(0, 0, 0), (200, 200, 200), (90, 90, 90), (255, 0, 0), (120, 90, 20)], np.uint8)
DRY = tcl.Filter(block=tcl.Except(WATER))
CUT = {"where": tcl.Filter(), "section": tcl.HalfSpace((0, 0, 999), (0, 0, 1)), "floor": True}
"""It leaves nothing out. Tests change its numbers, and so share one set of kernels."""
LOOKS = {
    "cut": CUT | {"where": DRY, "section": tcl.HalfSpace((20, 20, 10), (1, -2, 0.5))},
    "glass": {"opacity": {WATER: 0.05, GLASS: 0.3}, "glow": {LAMP: 2}},
    "volume": {"shading": "volume", "opacity": [(1, 0.01), (4, 0.2)], "limits": (0, 5)},
    "maximum": {"shading": "maximum", "limits": (0, 5)},
}
FLAT = {"samples": 1, "lod": 0, "background": (0, 0, 0)}


@pytest.fixture(scope="module")
def blocks():
    """A floor, a pond on its western half, a lamp, a pane overhead, and rubble to the north."""
    blocks = np.zeros((64, 64, 24), np.uint8)
    blocks[:, 32:] = np.random.default_rng(0).choice(5, (64, 32, 24), p=(0.7, 0.02, 0.24, 0.02, 0.02))
    blocks[:, :, 0], blocks[:16, :32, 1:21], blocks[20:24, :8, 6], blocks[28, 28, 1] = (
        ROCK,
        WATER,
        GLASS,
        LAMP,
    )
    return blocks


@pytest.fixture(scope="module")
def pond_file(blocks, tmp_path_factory):
    kinds = blocks[blocks > 0]
    voxels = tcl.Voxels(np.argwhere(blocks), color=COLORS[kinds], block=kinds)
    return tcl.build(voxels, tmp_path_factory.mktemp("pond") / "pond.tlt", treelet_bytes=1024).path


@pytest.fixture
def pond(pond_file, queue):
    with tcl.open(pond_file, queue=queue) as scene:
        yield scene


@pytest.mark.parametrize("name", LOOKS)
def test_any_pool_and_a_settled_step_give_the_same_picture(pond, pond_file, queue, name):
    camera, look = tcl.Camera.framing(pond), LOOKS[name] | {"samples": 2}
    frame = tcl.Renderer(pond, (41, 51), **look).render(camera)
    assert frame.color[..., :3].std() > 10
    with tcl.open(pond_file, least_memory(pond_file), queue=queue) as small:
        assert_same_frame(tcl.Renderer(small, (41, 51), **look).render(camera), frame)
        assert small.stats.evictions
    with tcl.open(pond_file, queue=queue) as fresh:
        assert_same_frame(settle(tcl.Renderer(fresh, (41, 51), **look), camera), frame)


def test_a_filtered_picture_is_that_of_the_scene_without_those_voxels(pond, blocks, queue, tmp_path):
    kept = np.where(blocks == WATER, 0, blocks)
    voxels = tcl.Voxels(np.argwhere(kept), color=COLORS[kept[kept > 0]], block=kept[kept > 0])
    camera, look = tcl.Camera.framing(pond), CUT | {"lod": 0, "occlusion": False, "samples": 1}
    with tcl.open(tcl.build(voxels, tmp_path / "dry.tlt").path, queue=queue) as dry:
        expected = tcl.Renderer(dry, SIZE, **look).render(camera)
    assert_same_frame(tcl.Renderer(pond, SIZE, **look | {"where": DRY}).render(camera), expected)
    with pytest.raises(ValueError, match="no attribute 'kind'"):
        tcl.Renderer(pond, SIZE, **CUT | {"where": tcl.Filter(kind=1)})


def test_water_passes_light_by_its_depth(pond):
    frame = tcl.Renderer(pond, (32, 32), shading="unlit", **LOOKS["glass"], **FLAT).render(FROM_ABOVE)
    through = 0.95**20
    expected = through * to_linear(200) + (1 - through) * to_linear(90)
    np.testing.assert_allclose(to_linear(frame.color[:, :16, :3]), expected, rtol=0.02)
    assert (frame.color[:, 16:20, :3] == 200).all()
    np.testing.assert_allclose(frame.depth[:, :16], 60 - 21)


def test_glass_tints_its_shadow_and_a_lamp_glows(pond):
    look = {"sun": (-90, 45), "occlusion": False, "smooth": 0, "samples": 1} | LOOKS["glass"]
    look["opacity"] = {WATER: 0, GLASS: 0.3}
    color = tcl.Renderer(pond, (32, 32), **look).render(FROM_ABOVE).color[::-1, :, :3].astype(int)
    sunny, shaded = color[12, 26], color[4, 26]
    assert 0 < sunny[0] - shaded[0] < (sunny[1] - shaded[1]) / 2
    dark = tcl.Renderer(pond, (32, 32), **look | {"glow": {LAMP: 0}}).render(FROM_ABOVE).color[::-1, :, :3]
    assert np.argwhere((color != dark).any(axis=2)).tolist() == [[28, 28]]
    assert color[28, 28, 0] > dark[28, 28, 0] + 40


def test_volumes_match_compositing_and_the_maximum_in_numpy(pond, blocks):
    camera = tcl.Camera((32, 32, 99), (32, 32, 0), fov=2 * np.degrees(np.arctan(32 / 99)), orthographic=True)
    columns = blocks.transpose(1, 0, 2)[::-1, :, ::-1]

    def picture(name):
        return (
            tcl.Renderer(pond, (64, 64), colormap="gray", **LOOKS[name], **FLAT).render(camera).color[..., 0]
        )

    np.testing.assert_allclose(picture("maximum"), 51 * columns.max(axis=2), atol=1)
    opacity = np.where(columns, np.interp(columns, (1, 4), (0.01, 0.2)), 0)
    cover = np.cumprod(1 - opacity, axis=2) / (1 - opacity) * opacity
    mean = np.sqrt((cover * (51.0 * columns) ** 2).sum(axis=2) / cover.sum(axis=2))
    np.testing.assert_allclose(to_linear(picture("volume")), to_linear(mean) * cover.sum(axis=2), atol=0.006)


def test_a_section_leaves_a_flat_face(pond):
    plane = tcl.HalfSpace((8, 16, 10), (0.2, 0.1, 1))
    frame = tcl.Renderer(pond, (32, 32), samples=1, **CUT | {"section": plane}).render(FROM_ABOVE)
    y, x = np.mgrid[31.5:0:-1, 0.5:16]
    np.testing.assert_allclose(60 - frame.depth[:, :16], 10 - 0.2 * (x - 8) - 0.1 * (y - 16), atol=0.01)
    assert np.abs(frame.normal[:, :16] - plane.normal / np.linalg.norm(plane.normal)).max() < 0.003
    assert np.ptp(frame.color[8:, :16, 0]) <= 2  # What was cut away casts no shadow.


def test_the_floor_takes_a_shadow(pond):
    camera = tcl.Camera((32, 16, 99), (32, 16, 0), fov=2 * np.degrees(np.arctan(64 / 99)), orthographic=True)
    look = {"sun": (90, 45), "occlusion": False, "samples": 1, "background": "transparent"}
    alpha = tcl.Renderer(pond, (128, 128), **look, **CUT).render(camera).color
    assert np.flatnonzero(alpha[64, :32, 3]).tolist() == list(range(11, 32))  # The pond is 21 high.
