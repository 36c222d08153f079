"""First hits on a mesh, by Embree (through Open3D) or OptiX (through Mitsuba 3).

It needs no treeletcl, so that it can run in another environment. It takes the peer's name, an .npz file of
`vertices` and `triangles`, and .npy files of origins and directions. For each of those it prints the seconds
of the best run and the number of hits.
"""

import sys
import timeit

import numpy as np

REPEATS = 5


def embree(vertices, triangles):
    from open3d import core, t

    scene = t.geometry.RaycastingScene()
    scene.add_triangles(core.Tensor(vertices), core.Tensor(triangles))

    def trace(rays):
        tensor = core.Tensor(np.hstack(rays))
        times = scene.cast_rays(tensor)["t_hit"].numpy()
        return min(timeit.repeat(lambda: scene.cast_rays(tensor), number=1, repeat=REPEATS)), times

    return trace


def optix(vertices, triangles):
    from optix_instances import OptixScene, mesh_of

    scene = OptixScene({"mesh": mesh_of("mesh", vertices, triangles)})
    return lambda rays: scene.trace(*rays)


if __name__ == "__main__":
    arrays = np.load(sys.argv[2])
    trace = globals()[sys.argv[1]](arrays["vertices"], arrays["triangles"])
    for path in sys.argv[3:]:
        seconds, times = trace(np.load(path))
        print(seconds, np.isfinite(times).sum())
