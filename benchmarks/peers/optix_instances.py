"""OptiX, through Mitsuba 3, on a mesh, or on instances of the exposed faces of some voxel models."""

import os

import drjit as dr
import mitsuba as mi
import numpy as np

REPEATS = 5
mi.set_variant(os.environ.get("MI_VARIANT", "cuda_ad_rgb"))  # llvm_ad_rgb runs Embree instead.


def exposed_faces(coords):
    """Return the vertices and triangles of the faces between a voxel and empty space."""
    low = coords.min(axis=0) - 1
    filled = np.zeros(coords.max(axis=0) - low + 2, bool)
    filled[tuple((coords - low).T)] = True
    quads = []
    for axis, (along, u, v) in enumerate(np.eye(3, dtype=int)[[[0, 1, 2], [1, 2, 0], [2, 0, 1]]]):
        corners = np.argwhere(np.diff(filled, axis=axis)) + along + low
        quads.append(corners[:, None] + [0 * u, u, u + v, v])
    vertices, quads = np.unique(np.concatenate(quads).reshape(-1, 3), axis=0, return_inverse=True)
    return vertices, quads.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]]


def mesh_of(name, vertices, triangles):
    mesh = mi.Mesh(name, len(vertices), triangles.size // 3)
    parameters = mi.traverse(mesh)
    parameters["vertex_positions"] = mi.Float(vertices.astype(np.float32).ravel())
    parameters["faces"] = mi.UInt32(triangles.astype(np.uint32).ravel())
    parameters.update()
    return mesh


class OptixScene:
    def __init__(self, shapes):
        self._scene = mi.load_dict({"type": "scene", **shapes})

    def trace(self, origins, directions):
        """Return the kernel seconds of the fastest run, and each ray's time."""
        columns = (np.ascontiguousarray(array.T, np.float32) for array in (origins, directions))
        rays = mi.Ray3f(
            *(kind(array) for kind, array in zip((mi.Point3f, mi.Vector3f), columns, strict=True))
        )
        dr.eval(rays)
        seconds = []
        for _ in range(REPEATS):
            with dr.scoped_set_flag(dr.JitFlag.KernelHistory):
                times = self._scene.ray_intersect_preliminary(rays).t
                dr.eval(times)
                dr.sync_thread()
            seconds.append(sum(kernel["execution_time"] for kernel in dr.kernel_history()) / 1000)
        return min(seconds), times.numpy()


class OptixWorld(OptixScene):
    """Each of `models` is voxel indices and transforms."""

    def __init__(self, models):
        description = {}
        for number, (coords, transforms) in enumerate(models):
            mesh = mesh_of(f"mesh{number}", *exposed_faces(coords))
            description[f"model{number}"] = {"type": "shapegroup", "mesh": mesh}
            for index, transform in enumerate(transforms):
                description[f"instance{number}_{index}"] = {
                    "type": "instance",
                    "to_world": mi.ScalarTransform4f(transform.tolist()),
                    "model": {"type": "ref", "id": f"model{number}"},
                }
        super().__init__(description)
