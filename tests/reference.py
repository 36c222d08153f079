"""An independent float64 reference for rays: every ray against every voxel's box, with no tree."""

import numpy as np


def slab_times(origin, direction, low, high):
    """When a ray enters and leaves the half-open slabs of boxes, for each box and axis."""
    with np.errstate(all="ignore"):
        a, b = (low - origin) / direction, (high - origin) / direction
    inside = (low <= origin) & (origin < high)
    enter = np.where(direction == 0, np.where(inside, -np.inf, np.inf), np.minimum(a, b))
    leave = np.where(direction == 0, np.where(inside, np.inf, -np.inf), np.maximum(a, b))
    return enter, leave


def check_ray(voxels, origin, direction, t_max, hit, t, voxel, normal):
    """Assert that one answer is exact. All is in voxel units; `t` is in units of the direction's length.

    A voxel must be hit if the ray passes through it clear of its edges by the tolerance, and may be hit
    if the ray comes within the tolerance of it.
    """
    length = np.linalg.norm(direction / np.abs(direction).max()) * np.abs(direction).max()
    low = voxels - origin
    tolerance = (1e-4 + 1e-6 * np.linalg.norm(low + 0.5, axis=1))[:, None]
    at_start = ((low <= 0) & (low + 1 > 0)).all(axis=1)
    if at_start.any() and t_max >= 0:
        assert hit
        assert (t, tuple(voxel), tuple(normal)) == (0, tuple(voxels[at_start][0]), (0, 0, 0))
        return
    # Along an axis that the ray doesn't move on, nothing is rounded.
    margin = tolerance * (direction != 0)
    enter, leave = slab_times(0, direction, low + margin, low + 1 - margin)
    enter, leave = enter.max(axis=1), leave.min(axis=1)
    surely = (enter < leave) & (leave > 0) & (enter <= t_max) & (margin.max(axis=1) < 0.5)
    if not hit:
        assert t == np.inf
        assert not surely.any(), f"missed {voxels[surely][0]}"
        return
    (index,) = (voxels == voxel).all(axis=1).nonzero()[0]
    slack = tolerance[index, 0] / length
    assert 0 <= t <= t_max
    assert not (surely & (enter < t - slack)).any(), (
        f"passed through {voxels[surely][enter[surely].argmin()]}"
    )
    point = t * direction - low[index]
    assert (point >= -tolerance[index]).all()
    assert (point <= 1 + tolerance[index]).all()
    (axis,) = np.nonzero(normal)[0]
    assert normal[axis] == -np.sign(direction[axis])
    assert abs(point[axis] - (normal[axis] > 0)) <= tolerance[index, 0]


def check_hits(voxels, origins, directions, hits, t_max=np.inf):
    for i, limit in enumerate(np.broadcast_to(t_max, len(origins))):
        answer = hits.hit[i], float(hits.t[i]), hits.voxel[i], hits.normal[i]
        check_ray(voxels, np.float64(origins[i]), np.float64(directions[i]), limit, *answer)


def assert_same_hits(a, b):
    for name in ("hit", "t", "voxel", "normal"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name), err_msg=name)
    for name in a.attributes:
        np.testing.assert_array_equal(a.attributes[name], b.attributes[name], err_msg=name)
