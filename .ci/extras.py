"""One small job for each extra, as a function of its name. `.ci/extras` runs it in an empty folder."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageGrab

import treeletcl as tcl

CUBE = np.argwhere(np.ones((8, 8, 8)))


def command(line, **environment):
    words = ["treeletcl", *line.split()]
    return subprocess.run(words, stdout=subprocess.PIPE, env=os.environ | environment, check=True).stdout


@contextlib.contextmanager
def running(line, **options):
    with subprocess.Popen(line.split(), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def red_cube():
    return tcl.build(tcl.Voxels(CUBE, color=(255, 0, 0)), "cube.tlt").path


def is_red(picture):
    return (np.asarray(picture.convert("RGB"), int) @ (1, -1, -1) > 60).mean() > 0.02


def core():
    command("demo -o demo.png")
    assert np.asarray(Image.open("demo.png")).std() > 10


def cpu():
    """With the system's runtimes hidden."""
    command(f"render {red_cube()} -o cube.png --size 64x48", OCL_ICD_VENDORS=str(Path.cwd()))
    assert is_red(Image.open("cube.png"))
    assert b"Intel" in command("devices", OCL_ICD_VENDORS=str(Path.cwd()))


def formats():
    import laspy
    import pyproj

    cloud = laspy.create(point_format=6)
    cloud.header.add_crs(pyproj.CRS.from_epsg(32633))
    cloud.x, cloud.y, cloud.z = CUBE.T + 0.5
    cloud.write("cube.laz")
    np.savetxt("cube.csv", CUBE + 0.5, delimiter=",", header="x,y,z", comments="")
    # A concave polygon, in the middle of a layer of voxels: an L that covers 4 x 4 less 2 x 2.
    corners = [(0.1, 0.1), (3.9, 0.1), (3.9, 1.9), (1.9, 1.9), (1.9, 3.9), (0.1, 3.9)]
    Path("l.obj").write_text("".join(f"v {x} {y} 0.5\n" for x, y in corners) + "f 3 4 5 6 1 2\n")
    for name, count in {"cube.laz": 512, "cube.csv": 512, "l.obj": 12}.items():
        assert tcl.build(name, f"{name}.tlt", voxel_size=1).voxel_count == count, name


def dask():
    from distributed import LocalCluster

    np.save("cube.npy", CUBE + 0.5)
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        command(f"build cube.npy -o cube.tlt --voxel-size 1 --scheduler {cluster.scheduler_address}")
    assert tcl.verify("cube.tlt").voxel_count == 512


def view():
    """The window. `.ci/notebook` tests the same extra in a notebook."""
    with running(
        "Xvfb -displayfd 1 -screen 0 560x400x24 -nolisten tcp -noreset", stdout=subprocess.PIPE
    ) as server:
        display = f":{int(server.stdout.readline())}"
        environment = os.environ | {"DISPLAY": display, "WAYLAND_DISPLAY": ""}
        with running(f"treeletcl view {red_cube()} --size 560x400", env=environment) as viewer:
            deadline = time.monotonic() + 120
            while not is_red(ImageGrab.grab(xdisplay=display)):
                assert viewer.poll() is None, "the viewer ended"
                assert time.monotonic() < deadline, "the window shows no cube"
                time.sleep(0.2)


def plot():
    options = "--strategy ranges --pattern random --dirty 16 --slot-bytes 1KiB --repeats 3"
    assert json.loads(command(f"stress {options} --plot stress.png --json"))
    assert np.asarray(Image.open("stress.png")).std() > 10


def testing():
    from treeletcl.testing import fuzz_pool

    fuzz_pool(examples=3)


def remote():
    data = red_cube().read_bytes()

    class Ranges(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            first = int(asked[1]) if asked else 0
            body = data[first : int(asked[2]) + 1 if asked and asked[2] else None]
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(data)}")
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", '"cube"')
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with tcl.open(f"http://127.0.0.1:{server.server_port}/cube.tlt") as scene:
            assert len(scene.voxels()) == 512
        server.shutdown()


if __name__ == "__main__":
    if sys.argv[1] not in globals():
        sys.exit(f"the extra {sys.argv[1]} has no job in {__file__}")
    globals()[sys.argv[1]]()
