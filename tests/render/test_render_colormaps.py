import numpy as np
import pytest
from render_scenes import slab

import treeletcl as tcl


@pytest.mark.parametrize(
    ("dtype", "first", "step"),
    [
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
    camera = tcl.Camera((16, 16, 60), (16, 16, 0), fov=2 * np.degrees(np.arctan(16 / 60)), orthographic=True)
    look = {"shading": "unlit", "samples": 1, "lod": 0, "attribute": "time", "colormap": "gray"}
    with tcl.open(path, queue=queue) as scene:
        renderer = tcl.Renderer(scene, (32, 32), limits=(first + 8 * step, first + 25 * step), **look)
        expected = np.clip(15 * (np.arange(32) - 8), 0, 255)
        np.testing.assert_allclose(renderer.render(camera).color[5, :, 0], expected, atol=1)
