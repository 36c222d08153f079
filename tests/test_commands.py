import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

import treeletcl as tcl
from treeletcl.cli import COMMANDS, app


def run(*arguments, prefix=(), **environment):
    command = [*prefix, sys.executable, *map(str, arguments)]
    environment = {name: value for name, value in (os.environ | environment).items() if value is not None}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


@pytest.fixture
def path(tmp_path):
    tcl.build(tcl.Points([(0.1, 0.1, 0.1), (-3, 2, 1)], color=(1, 2, 3)), tmp_path / "a.tlt", voxel_size=0.5)
    return tmp_path / "a.tlt"


def test_info(path):
    report = json.loads(run("-m", "treeletcl", "info", path, "--json").stdout)
    assert (report["voxel_count"], report["bounds"]) == (2, [[-3, 0, 0], [0.5, 2.5, 1.5]])
    assert report["attributes"] == {"color": {"dtype": "uint8", "shape": [3], "merge": "mean"}}
    assert "2 in 7 x 5 x 3" in run("-m", "treeletcl", "info", path).stdout


def test_verify_passes_a_sound_file_and_names_a_fault_with_no_traceback(path):
    assert "is sound: 2 voxels" in run("-m", "treeletcl", "verify", path).stdout
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    result = run("-m", "treeletcl", "verify", path)
    assert (result.returncode, result.stderr) == (
        1,
        f"error: {path} is damaged: treelet 0 fails its checksum\n",
    )


def test_a_name_outside_the_code_page_is_printed(path):
    path = path.rename(path.with_name("地.tlt"))
    result = run("-m", "treeletcl", "verify", path, PYTHONIOENCODING="cp1252")
    assert r"\u5730.tlt is sound" in result.stdout


def test_devices_shows_the_chosen_one(queue):
    chosen = [d for d in json.loads(run("-m", "treeletcl", "devices", "--json").stdout) if d["chosen"]]
    assert [device["name"] for device in chosen] == [queue.device.name.strip()]
    result = run("-m", "treeletcl", "devices", PYOPENCL_CTX="no such platform")
    assert result.returncode == 1
    assert "PYOPENCL_CTX='no such platform' names no device" in result.stderr


def test_with_no_device_the_error_says_what_to_install(path):
    script = (
        "import pyopencl, treeletcl.cli, treeletcl.opencl.runtimes; pyopencl.get_platforms = list; "
        "treeletcl.opencl.runtimes._installed = lambda *_: None; treeletcl.cli.main()"
    )
    result = run("-c", script, "render", path, "-o", path.with_suffix(".png"), PYOPENCL_CTX=None)
    assert result.stderr.startswith("error: No OpenCL device works.")
    assert "treeletcl[cpu]" in result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_listed_and_has_examples(name):
    assert f"\n  {name} " in CliRunner().invoke(app, ["--help"]).output
    assert f"treeletcl {name}" in CliRunner().invoke(app, [name, "--help"]).output.partition("Examples:")[2]


def test_a_misspelt_command_draws_the_right_name():
    result = CliRunner().invoke(app, ["bild"])
    assert result.exit_code == 2
    assert "Did you mean 'build'?" in result.output


def test_info_loads_only_what_it_needs(path):
    result = run("-X", "importtime", "-m", "treeletcl", "info", path)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"pyopencl", "rich", "PIL", "treeletcl.cli.pictures", "treeletcl.builder"}


def test_importing_and_listing_voxels_touch_neither_opencl_nor_an_extra(path):
    script = (
        "import sys, treeletcl as tcl; tcl.open(sys.argv[1]).voxels();"
        "print({'pyopencl', 'laspy', 'pyarrow', 'dask', 'rendercanvas', 'hypothesis'} & {*sys.modules})"
    )
    assert run("-c", script, path).stdout == "set()\n"


def test_every_public_name_loads():
    assert all(getattr(tcl, name) for name in tcl.__all__)


OCLGRIND_PASS = """
import sys, numpy as np, treeletcl as tcl
from pathlib import Path
from forging import exercise, forge
random, path = np.random.default_rng(0), Path(sys.argv[1])
coords = np.concatenate([random.integers(0, 70, (500, 3)), np.argwhere(np.ones((16, 16, 16)))])
tcl.build(tcl.Voxels(coords, label=coords[:, 0] // 16), path, treelet_bytes=1024)
with tcl.open(path, "7 KiB") as scene:
    origins, directions = random.uniform(-9, 70, (2, 40, 3))
    hits = scene.cast(origins, directions - origins)
    assert (scene.occluded(np.float32(origins), np.float32(directions - origins)) == hits.hit).all()
    assert scene.lookup(coords[::99]).hit.all()
    print(scene.queue.device.platform.name)
for _ in range(6):
    path.with_suffix(".bad").write_bytes(forge(path, random.integers(0, (9, 256, 2**32), (300, 3))))
    exercise(path.with_suffix(".bad"), 20)
"""


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
def test_oclgrind_finds_nothing_in_the_queries_even_on_malformed_trees(tmp_path):
    paths = os.pathsep.join(sys.path)
    result = run(
        "-c", OCLGRIND_PASS, tmp_path / "a.tlt", prefix=["oclgrind"], PYOPENCL_CTX=None, PYTHONPATH=paths
    )
    assert (result.stderr, result.stdout) == ("", "Oclgrind\n")


@pytest.mark.parametrize(
    "command",
    [
        "build -o b.obj a.obj",
        "render a.obj -o skin.png",
        "stress --scene a.tlt -o a.tlt",
        "demo --scene skin.png -o skin.png",
    ],
)
def test_no_command_replaces_the_user_s_data(path, monkeypatch, command):
    monkeypatch.chdir(path.parent)
    Image.new("RGB", (1, 1)).save("skin.png")
    Path("a.mtl").write_text("newmtl skin\nmap_Kd skin.png\n")
    for name in ("a.obj", "b.obj"):
        Path(name).write_text("mtllib a.mtl\nusemtl skin\nv 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nf 1/1 2/1 3/1\n")
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    result = run("-m", "treeletcl", *command.split())
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_version():
    assert run("-m", "treeletcl", "--version").stdout == f"treeletcl {tcl.__version__}\n"
