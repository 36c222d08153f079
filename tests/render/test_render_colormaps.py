import numpy as np
import pytest
from render_scenes import FROM_ABOVE, slab

import treeletcl as tcl


@pytest.mark.parametrize(
    ("dtype", "first", "step"),
    [
        (np.int16, -32000, 2000),
        (np.int32, -2 * 10**9, 1),
        (np.uint64, 2**63 + 2**60, 2**14),
        (np.float64, 1.3e9, 0.01),
        (np.float64, -2.0, 0.125),
    ],
)
def test_a_colour_map_tells_apart_large_values_that_lie_close(tmp_path, queue, dtype, first, step):
    coords = slab((0, 0, 0), (32, 32, 1))
    times = np.array([first + step * x for x in range(32)], dtype)[coords[:, 0]]
    path = tcl.build(tcl.Voxels(coords, time=times), tmp_path / "a.tlt").path
    look = {"shading": "unlit", "samples": 1, "lod": 0, "attribute": "time", "colormap": "gray"}
    with tcl.open(path, queue=queue) as scene:
        renderer = tcl.Renderer(scene, (32, 32), limits=(first + 8 * step, first + 25 * step), **look)
        expected = np.clip(15 * (np.arange(32) - 8), 0, 255)
        np.testing.assert_allclose(renderer.render(FROM_ABOVE).color[5, :, 0], expected, atol=1)


def test_labels_get_their_own_colours_and_a_legend(tmp_path, queue):
    coords = slab((0, 0, 0), (32, 32, 1))
    classes = np.array([1, 2, 6, 40], np.uint8)[coords[:, 0] // 8]
    voxels = tcl.Voxels(coords, classification=classes, label=np.where(classes == 40, np.nan, classes))
    with tcl.open(tcl.build(voxels, tmp_path / "a.tlt").path, queue=queue) as scene:
        renderer = tcl.Renderer(scene, (32, 32), shading="unlit", samples=1, attribute="classification")

        def colors(**options):
            renderer.configure(**options)
            return renderer.render(FROM_ABOVE).color[5, ::8, :3].tolist()

        grey = [128] * 3
        assert colors() == [[210] * 3, [169, 128, 79], [217, 80, 60], grey]
        assert renderer.legend.labels == ("1 unclassified", "2 ground", "6 building", "40")
        assert (renderer.legend.colors.tolist(), renderer.limits) == (colors(), None)
        assert colors(colormap=[(n, 0, 0) for n in range(0, 70, 10)]) == [
            [10, 0, 0],
            [20, 0, 0],
            [60, 0, 0],
            grey,
        ]
        assert colors(colormap={40: "red", 2: (1, 2, 3)}) == [grey, [1, 2, 3], grey, [255, 0, 0]]
        assert colors(attribute="label", colormap=None)[3] == grey

        renderer.configure((320, 320), attribute="classification", colormap="gray", legend="Class")
        assert renderer.limits == renderer.legend.limits == (1, 40)
        frame = renderer.render(FROM_ABOVE)
        changed = (np.asarray(frame.image()) != frame.color[..., :3]).any(axis=2)
        assert changed[:160, 240:].mean() > 0.3
        assert not changed[:, :200].any()

        renderer.configure(where=tcl.Filter(classification=[2, 6]))
        assert renderer.limits == (2, 6)
        renderer.configure(where=None)

        maps = pytest.importorskip("matplotlib").colormaps
        assert colors(size=(32, 32), attribute="label", colormap="tab10")[2] == [227, 119, 194]
        np.testing.assert_allclose(
            colors(attribute="classification", colormap=maps["turbo"])[3],
            maps["turbo"](255, bytes=True)[:3],
            atol=1,
        )
