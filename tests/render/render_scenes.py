"""Scenes and helpers for the renderer's tests. All have one colour attribute, so they share their kernels."""

import re
import time

import numpy as np
import pytest

import treeletcl as tcl

SIZE = (61, 43)
"""No multiple of a tile, nor of a work-group."""
OVER_LAND = tcl.Camera((150, -40, 70), (120, 130, 10), fov=50)
FROM_ABOVE = tcl.Camera((16, 16, 60), (16, 16, 0), fov=2 * np.degrees(np.arctan(16 / 60)), orthographic=True)
"""Sees the square from 0 to 32, with y upwards."""


def least_memory(path):
    with pytest.raises(tcl.SceneError) as refusal:
        tcl.open(path, 1)
    return int(re.search(r"least that works is (\d+)", str(refusal.value))[1])


def settle(renderer, camera, limit=400, **options):
    for _ in range(limit):
        if (frame := renderer.step(camera, **options)).settled:
            return frame
        time.sleep(0.001)  # The reader needs time, not frames.
    pytest.fail(f"the frame has not settled after {limit} steps: {frame}")


def assert_same_frame(a, b):
    for name in ("color", "depth", "normal"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name), err_msg=name)


def slab(low, high):
    return np.indices(np.subtract(high, low)).reshape(3, -1).T + low
