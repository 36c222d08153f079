"""What holds for every format."""

import contextlib
import itertools
import subprocess
import sys

import numpy as np
import pytest

from tests.readers.source_files import examples, png, saved
from treeletcl import SourceError
from treeletcl.readers import FORMATS, find_sources, open_source

EXAMPLES = examples()
SOURCES = [name for name in EXAMPLES if name.endswith(tuple(FORMATS))]
WITHOUT_AN_END = ("shape.obj", "table.csv", "plain.xyz", "scan.pts")


@pytest.fixture
def folder(tmp_path):
    for name in "shape.mtl", "checks.png":
        saved(tmp_path, name, EXAMPLES[name])
    return tmp_path


def sizes(path):
    return [len(chunk) for chunk in itertools.islice(open_source(path).chunks(1 << 16), 20)]


@pytest.mark.parametrize("name", SOURCES)
def test_a_second_pass_gives_the_same(folder, name):
    reading = open_source(saved(folder, name, EXAMPLES[name]))
    first, second = ([repr(chunk) for chunk in reading.chunks(4)] for _ in range(2))
    assert first == second != []


@pytest.mark.parametrize("name", [name for name in SOURCES if name not in WITHOUT_AN_END])
def test_a_truncated_file_is_refused_by_name(folder, name):
    data = EXAMPLES[name]
    for length in np.linspace(0, len(data) - (7 if name.endswith(".stl") else 3), 25).astype(int):
        if name != "ascii.stl" or b"endsolid" not in data[:length]:
            with pytest.raises(SourceError, match=name):
                sizes(saved(folder, name, data[:length]))


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "data", [png(), b"<!DOCTYPE html>\n<title>404 Not Found</title>\n" * 9], ids=["png", "html"]
)
def test_a_foreign_file_is_refused_by_name(tmp_path, suffix, data):
    with pytest.raises(SourceError, match=f"foreign{suffix}"):
        sizes(saved(tmp_path, f"foreign{suffix}", data))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [name for name in SOURCES if not name.endswith(".laz")])
def test_damage_raises_only_source_errors(folder, name):
    rng, survivors = np.random.default_rng(0), []
    for _ in range(60):
        data = np.frombuffer(EXAMPLES[name], np.uint8).copy()
        data[rng.integers(len(data))] = rng.choice([0, 255, ord("-"), ord("9"), rng.choice(data)])
        with contextlib.suppress(SourceError):
            survivors += sizes(saved(folder, name, data.tobytes()))
    assert 0 not in survivors


def test_a_folder_gives_its_tiles_and_no_companions(tmp_path):
    others = ["README.txt", "a.mtl", "a.png", "a.bin", "._a.obj", ".git/a.obj", "index.csv", "scene.tlt"]
    tiles = [saved(tmp_path, name, "") for name in ["a.obj", "b.LAZ", "more/c.ply", *others]][:3]
    assert find_sources(tmp_path) == tiles
    assert find_sources(tmp_path / "index.csv") == [tmp_path / "index.csv"]
    saved(tmp_path, "index.csv", "tile,left,top,right,bottom\na.obj,1,2,3,4\n")
    saved(tmp_path, "about.txt", "Scanned in 2020.\n")
    assert find_sources(tmp_path) == tiles
    assert saved(tmp_path, "points.csv", "x,y,z\n1,2,3\n") in find_sources(tmp_path)
    text = [saved(tmp_path, f"text/{name}", "") for name in ("1.txt", "2.csv", "LICENSE.txt")][:2]
    assert find_sources(tmp_path / "text") == text
    with pytest.raises(SourceError, match="no file of a known format"):
        find_sources(saved(tmp_path, "empty/a.png", "").parent)
    with pytest.raises(SourceError, match="no such file"):
        find_sources(tmp_path / "absent.ply")


@pytest.mark.posix("symbolic links")
def test_a_folder_gives_linked_tiles_once(tmp_path):
    tiles = [saved(tmp_path, name, "") for name in ("tiles/a.ply", "elsewhere/b.ply")]
    for name, target in {
        "linked": "elsewhere",
        "twice": "elsewhere",
        "loop": "tiles",
        "c.ply": tiles[0],
    }.items():
        (tmp_path / "tiles" / name).symlink_to(tmp_path / target)
    assert [file.resolve() for file in find_sources(tmp_path / "tiles")] == tiles


def test_a_mesh_has_no_attribute_to_ask_for(folder):
    with pytest.raises(SourceError, match="no attribute 'intensity'"):
        open_source(saved(folder, "a.stl", EXAMPLES["binary.stl"]), attributes=["intensity"])


def test_without_the_extra_binary_formats_work_and_the_others_name_it(folder):
    script = """
import sys
sys.modules.update(dict.fromkeys(["pyarrow", "laspy", "mapbox_earcut", "DracoPy", "pyopencl"]))
from treeletcl import SourceError
from treeletcl.readers import open_source
for path in sys.argv[1:]:
    try:
        print(bool(list(open_source(path).chunks())))
    except SourceError as error:
        print("pip install 'treeletcl[formats]'" in str(error) and "extra")
"""
    core = ["scene.vox", "grid.binvox", "dense.npy", "list.npz", "binary.ply", "binary.stl", "textured.gltf"]
    extra = ["shape.obj", "ascii.ply", "ascii.stl", "plain.xyz", "packed.laz"]
    paths = [saved(folder, name, EXAMPLES[name]) for name in core + extra]
    output = subprocess.check_output([sys.executable, "-c", script, *paths], text=True)
    assert output.split() == ["True"] * len(core) + ["extra"] * len(extra)
