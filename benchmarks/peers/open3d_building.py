"""A peer of benchmarks/building.py. It needs only Open3D, so that it can run in another environment.

It takes an .npz file and a voxel size, and prints the seconds of the best run and the voxels made.
"""

import sys
import time
from functools import partial

import numpy as np
from open3d import geometry, utility

arrays, voxel_size = np.load(sys.argv[1]), float(sys.argv[2])
if "faces" in arrays:
    vertices, faces = utility.Vector3dVector(arrays["vertices"]), utility.Vector3iVector(arrays["faces"])
    work = partial(geometry.VoxelGrid.create_from_triangle_mesh, geometry.TriangleMesh(vertices, faces))
else:
    cloud = geometry.PointCloud(utility.Vector3dVector(arrays["positions"]))
    cloud.colors = utility.Vector3dVector(arrays["color"] / 255)
    work = partial(geometry.VoxelGrid.create_from_point_cloud, cloud)
times = []
while len(times) < 3 and sum(times) < 8:
    grid = None
    start = time.perf_counter()
    grid = work(voxel_size)
    times.append(time.perf_counter() - start)
print(min(times), repr(grid).split()[2])
