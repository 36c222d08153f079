"""The peers of benchmarks/searches.py. It needs no treeletcl, so that it can run in another environment.

It takes a peer's name and an .npz file, prints the CPU seconds of the best run, and saves its answers.
"""

import importlib.util
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np


def scipy(arrays):
    from scipy.spatial import cKDTree

    tree, points = cKDTree(arrays["centers"]), arrays["points"]
    return lambda: tree.query(points, workers=-1)[0]


def pykdtree(arrays):
    from pykdtree.kdtree import KDTree

    tree, points = KDTree(arrays["centers"]), arrays["points"]
    return lambda: tree.query(points)[0]


def open3d(arrays):
    from open3d import core, t

    scene, rays = t.geometry.RaycastingScene(), core.Tensor(arrays["rays"])
    scene.add_triangles(core.Tensor(arrays["vertices"]), core.Tensor(arrays["triangles"]))
    return lambda: np.diff(scene.list_intersections(rays)["ray_splits"].numpy())


def voxcity(arrays):
    """Its fast routine for sky views, on all cores. Importing the package would start its map services."""
    import numba

    sys.path.append(str(Path(importlib.util.find_spec("voxcity").origin).parent / "simulator" / "common"))
    from raytracing import _trace_ray_exclusion_masks as trace

    @numba.njit(parallel=True)
    def trace_all(is_tree, is_air, origins, directions):
        passed = np.empty(len(origins))
        for ray in numba.prange(len(origins)):
            is_blocked, share = trace(is_tree, is_air, origins[ray], directions[ray], 1.0, 0.6, 0.5)
            passed[ray] = 0.0 if is_blocked else share
        return passed

    density, rays = arrays["density"], arrays["rays"].astype(np.float64)
    return partial(
        trace_all, (density > 0) & (density < 1), density == 0, rays[:, :3] - 0.5, rays[:, 3:].copy()
    )


if __name__ == "__main__":
    work = globals()[sys.argv[1]](np.load(sys.argv[2]))
    np.save(Path(sys.argv[2]).with_suffix(".npy"), work())
    print(min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3)))
