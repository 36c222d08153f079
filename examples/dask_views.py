"""A batch of views over Dask workers. Each opens the scene itself, with a pool of its own.

python dask_views.py [SCHEDULER]    (its workers must see the current folder)
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client
from PIL import Image

import treeletcl as tcl
from treeletcl.builder.landscape import landscape


def render_views(path, cameras):
    """Neighbouring views go to one worker, because they share most of their treelets."""
    with tcl.open(path, device_memory="64 MiB") as scene:
        renderer = tcl.Renderer(scene, (240, 160), samples=4)
        return np.hstack([renderer.render(camera).color for camera in cameras])


if __name__ == "__main__":
    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = tcl.build(landscape(512, seed=1), Path(folder, "land.tlt").resolve()).path
        with tcl.open(path) as scene:
            cameras = [tcl.Camera.framing(scene, turn, aspect=1.5) for turn in range(0, 360, 45)]
        # Dask starts its workers with "spawn". OpenCL would not survive a fork.
        with Client(sys.argv[1]) if len(sys.argv) > 1 else Client(**local) as client:
            rows = client.gather([client.submit(render_views, path, cameras[i : i + 4]) for i in (0, 4)])
    Image.fromarray(np.vstack(rows)).save("views.png")
    print(f"{len(cameras)} views; wrote views.png")
