"""First hits on a mesh, by Embree (through Open3D) or OptiX (through Mitsuba 3).

It needs no treeletcl, so that it can run in another environment. It takes the peer's name and an .npz file
of `vertices` and `triangles`, and prints a line once it is ready. Each line of input then names an .npy file
of origins and directions, and it answers with the seconds of the best run and the number of hits.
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
    trace(np.ones((2, 1, 3), np.float32))  # Embree builds its tree for the first ray.
    print("ready", flush=True)
    for line in sys.stdin:
        seconds, times = trace(np.load(line.strip()))
        print(seconds, np.isfinite(times).sum(), flush=True)
