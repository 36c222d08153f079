"""Time Open3D and trimesh, where they are installed, reading a file. Prints each one's seconds as JSON.

Arguments: the file, and "points", "mesh" or "voxels".
"""

import importlib.util
import json
import sys
import timeit

bytes(31 << 20)  # The allocator now keeps freed memory, as it does in the process that times treeletcl.
path, kind = sys.argv[1:]
readers = {}
if importlib.util.find_spec("open3d") and (kind == "mesh" or path.endswith((".ply", ".xyzrgb"))):
    import open3d

    for name, module in {"Open3D": open3d.io, "Open3D (tensor)": open3d.t.io}.items():
        read = module.read_triangle_mesh if kind == "mesh" else module.read_point_cloud
        if not read(path).is_empty():
            readers[name] = lambda read=read: read(path)
if importlib.util.find_spec("trimesh"):
    import trimesh

    if kind == "mesh" or path.endswith(".ply"):
        readers["trimesh"] = lambda: trimesh.load(path, process=False)
    elif path.endswith(".binvox"):
        readers["trimesh"] = lambda: trimesh.load(path).sparse_indices
print(json.dumps({name: min(timeit.repeat(read, number=1, repeat=3)) for name, read in readers.items()}))
