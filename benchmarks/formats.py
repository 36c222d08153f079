"""Reading, building and exporting each file format, at three sizes.

Open3D (``open3d-cpu``) and trimesh are timed where they are installed: in the Python that
TREELETCL_PEERS_PYTHON names, or else in this one.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import laspy
import numpy as np

import treeletcl as tcl
from benchmarks.format_files import FILES, terrain
from benchmarks.report import SCRATCH, Table, best_seconds, publish, run_command
from treeletcl.readers import open_source
from treeletcl.writers import WRITERS

SIZES = {"5 k": 5_000, "500 k": 500_000, "5 M": 5_000_000}
PEER_SIZE = "500 k"
PEER_SCRIPT = Path(__file__).parent / "peers" / "read_file.py"


def read(path: Path) -> int:
    return sum(map(len, open_source(path).chunks()))


def read_with_laspy(path: Path) -> object:
    cloud = laspy.read(path, laz_backend=laspy.LazBackend.LazrsParallel)
    return cloud.xyz, np.stack([cloud.red, cloud.green, cloud.blue], axis=1)


def peer_seconds(path: Path) -> dict[str, float]:
    """Time the other ways to get a file's content into arrays."""
    here = {
        ".las": ("laspy", partial(read_with_laspy, path)),
        ".laz": ("laspy", partial(read_with_laspy, path)),
        ".csv": ("NumPy", partial(np.loadtxt, path, delimiter=",", skiprows=1)),
        ".xyzrgb": ("NumPy", partial(np.loadtxt, path)),
        ".npy": ("NumPy", lambda: np.argwhere(np.load(path))),
        ".npz": ("NumPy", lambda: dict(np.load(path))),
    }
    python = os.environ.get("TREELETCL_PEERS_PYTHON", sys.executable)
    output = subprocess.check_output([python, PEER_SCRIPT, path, open_source(path).kind], text=True)
    seconds = json.loads(output.splitlines()[-1])
    if path.suffix in here:
        name, work = here[path.suffix]
        seconds[name] = best_seconds(work)
    return seconds


def command_seconds(*arguments: object) -> float:
    return best_seconds(partial(run_command, *arguments))


def source_tables(folder: Path) -> list[Table]:
    reading = Table(
        "Reading source files",
        "Millions of points, triangles or voxels a second, from the page cache to arrays; best of up to 3. "
        f"The peer is the fastest of laspy, NumPy, Open3D and trimesh that reads the format, at {PEER_SIZE}.",
        ["Format", *SIZES, "Peer", "Peer's rate", "Times the peer"],
        summary={
            "Times the peer": "Reading files: times as fast as the best of laspy, NumPy, Open3D and trimesh"
        },
    )
    building = Table(
        "Building from each format",
        "Milliseconds for `tcl.build` from a file of so many points, triangles or voxels, at about a voxel "
        "an item; best of up to 3. The last column is `treeletcl build` of the smallest, start-up included.",
        ["Format", *SIZES, "Command"],
        summary={"5 M": "`build` from a file of 5 M points, triangles or voxels: ms"},
    )
    scene = folder / "scene.tlt"
    for name, (suffix, save) in FILES.items():
        path, rates, times = folder / f"source{suffix}", {}, []
        for label, size in SIZES.items():
            save(path, size)
            count, options = read(path), {} if open_source(path).kind == "voxels" else {"voxel_size": 1.0}
            rates[label] = count / best_seconds(partial(read, path)) / 1e6
            times.append(1e3 * best_seconds(partial(tcl.build, path, scene, **options)))
            if size == min(SIZES.values()):
                command = 1e3 * command_seconds("build", path, "-o", scene)
            if label == PEER_SIZE:
                others = [(count / seconds / 1e6, peer) for peer, seconds in peer_seconds(path).items()]
        path.unlink()
        rate, peer = max(others, default=(0, ""))
        versus = [peer, rate, rates[PEER_SIZE] / rate] if others else ["none", "", ""]
        reading.rows.append([name, *rates.values(), *versus])
        building.rows.append([name, *times, command])
    return [reading, building]


def export_table(folder: Path) -> Table:
    table = Table(
        "Exporting",
        "Milliseconds for `tcl.export` of so many coloured voxels, until the file is on disk; best of "
        "up to 3. The last column is `treeletcl export` of the smallest, start-up included.",
        ["Format", *SIZES, "Command"],
        summary={"5 M": "`export` of 5 M voxels: ms"},
    )
    scenes = [folder / f"{size}.tlt" for size in SIZES.values()]
    for scene, size in zip(scenes, SIZES.values(), strict=True):
        points, color = terrain(size)
        tcl.build(tcl.Points(points, color=color), scene, voxel_size=1)
    for suffix in WRITERS:
        path = folder / f"export{suffix}"
        times = [1e3 * best_seconds(partial(tcl.export, scene, path)) for scene in scenes]
        table.rows.append([suffix, *times, 1e3 * command_seconds("export", scenes[0], "-o", path)])
    return table


def main() -> None:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        publish("formats", [*source_tables(Path(folder)), export_table(Path(folder))])


if __name__ == "__main__":
    main()
