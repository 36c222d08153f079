"""The size of scenes, beside format 1, LAZ, Draco and NanoVDB: ``python -m benchmarks.sizes``.

Format 1 is written by release 0.1.0, which is taken from this repository's history. NanoVDB needs g++ and
Debian's ``libnanovdb-dev``. TREELETCL_LIDR names the ``extdata`` folder of the R package lidR, for its scans.
"""

import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import DracoPy
import numpy as np

import treeletcl as tcl
from benchmarks.building import nanovdb_builder
from benchmarks.report import SAMPLES, SCRATCH, Table, publish

RELEASE = "db969f4"
LIDR = Path(os.environ.get("TREELETCL_LIDR", "extdata"))
SURVEY = {"attributes": ["intensity", "classification"]}
CASES: list[tuple[str, Path, dict[str, Any]]] = [
    ("Scan", SAMPLES / "las/autzen_trim.laz", {}),
    ("Scan", SAMPLES / "las/autzen_trim.laz", {"voxel_size": 2, **SURVEY}),
    ("Scan *", LIDR / "Megaplot.laz", {"voxel_size": 1}),
    ("Scan *", LIDR / "MixedConifer.laz", {"voxel_size": 0.5, **SURVEY}),
    ("Scan *", LIDR / "Topography.laz", {"voxel_size": 1, **SURVEY}),
    ("Textured mesh", SAMPLES / "obj/spider/spider.obj", {"resolution": 1024}),
    ("Textured mesh *", SAMPLES / "gltf/VertexColorTest/VertexColorTest.gltf", {"resolution": 1024}),
    ("Plain mesh", SAMPLES / "obj/skull.obj", {"resolution": 1024}),
    ("Plain mesh", SAMPLES / "obj/mountain.obj", {"resolution": 1024}),
    ("Plain mesh *", SAMPLES / "obj/sword_quads.obj", {"resolution": 4096}),
    ("Plain mesh *", SAMPLES / "stl/angle_block.STL", {"resolution": 512}),
    ("Voxel art", SAMPLES / "vox/study.vox", {}),
    ("Voxel art", SAMPLES / "vox/christmas_scene.vox", {}),
    ("Voxel art *", SAMPLES / "vox/multiple_model_scene.vox", {}),
]


def peer_bytes(voxels: tcl.Voxels, peer: Any) -> list[int | None]:
    """Return the sizes as Draco, whose binding takes colours alone, and as NanoVDB, with four bytes."""
    coords, color = voxels.coords - voxels.coords.min(axis=0), voxels.attributes.get("color")
    bits, draco, nanovdb = int(coords.max()).bit_length(), None, None
    if voxels.attributes.keys() <= {"color"}:
        grid = {
            "quantization_bits": bits,
            "quantization_range": 2**bits - 1,
            "quantization_origin": [0, 0, 0],
        }
        draco = len(DracoPy.encode(coords.astype(np.float32), colors=color, compression_level=10, **grid))
    if sum(values[0].nbytes for values in voxels.attributes.values()) <= 4:
        nanovdb = peer.build(coords.astype(np.int32), np.ones(len(coords), np.uint32), len(coords))
    return [draco, nanovdb]


def size_table(folder: Path) -> Table:
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as release:
        release.extractall(folder / "release", filter="data")
    peer, ratios = nanovdb_builder(folder), []
    table = Table(
        "Bits a voxel",
        "Whole files of the same voxels and attributes. Format 1 is that of release 0.1.0, and `Ratio` is "
        "format 2 over it. LAZ is as `export` writes it, and Draco is lossless at its highest level; "
        "rays can read neither in place. NanoVDB always stores 32-bit values. Sources marked * were not "
        "used to tune the format; the scans among them are from the R package lidR.",
        ["Source", "Kind", "Voxels", "Format 2", "Format 1", "Ratio", "LAZ", "Draco", "NanoVDB"],
        omit=["Voxels"],
    )
    for kind, source, options in CASES:
        if not source.exists():
            continue
        new, old, laz, npz = (folder / name for name in ("new.tlt", "old.tlt", "scene.laz", "scene.npz"))
        count = tcl.build(source, new, **options).voxel_count
        tcl.export(new, laz)
        tcl.export(new, npz)
        command = [sys.executable, "-m", "treeletcl", "build", npz, "-o", old]
        environment = os.environ | {"PYTHONPATH": str(folder / "release")}
        subprocess.run(command, cwd=folder / "release", env=environment, check=True, capture_output=True)
        with tcl.open(old) as scene:
            assert (scene.info.format_version, scene.info.voxel_count) == (1, count)
            sizes = [*(path.stat().st_size for path in (new, old, laz)), *peer_bytes(scene.voxels(), peer)]
        bits: list[str | float] = [8 * size / count if size else "" for size in sizes]
        ratios.append(new.stat().st_size / old.stat().st_size)
        details = [
            "with intensity and class" if name == "attributes" else f"{name.replace('_', ' ')} {value}"
            for name, value in options.items()
        ]
        name = ", ".join([f"`{source.name}`", *details])
        table.rows.append([name, kind, count, *bits[:2], ratios[-1], *bits[2:]])
    table.rows.append(["Geometric mean", *[""] * 4, statistics.geometric_mean(ratios), *[""] * 3])
    return table


def main() -> None:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
        publish("sizes", [size_table(Path(name))])


if __name__ == "__main__":
    main()
