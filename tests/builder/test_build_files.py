"""Building from files, and the command."""

import json
import subprocess
import sys

import numpy as np
import pytest
from built import CUBE_FACES, CUBE_VERTICES, as_dict, as_set, header, voxels

import treeletcl as tcl


def command(*arguments):
    line = [sys.executable, "-m", "treeletcl", "build", *map(str, arguments)]
    return subprocess.run(line, text=True, capture_output=True)


def write(path, *lines):
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def binvox(path, translate):
    path.write_bytes(b"#binvox 1\ndim 2 2 2\ntranslate %d 0 0\nscale 1\ndata\n\0\1\1\1\0\6" % translate)
    return path


def test_tiles_in_a_folder_make_one_scene(tmp_path):
    write(tmp_path / "a.xyz", "0.5 0.5 0.5", "1.5 0.5 0.5")
    write(tmp_path / "b.xyz", "1.7 0.5 0.5", "-7.5 0.5 0.5")
    for _ in range(2):
        assert tcl.build(tmp_path, tmp_path / "scene.tlt", voxel_size=1).item_count == 4
    assert as_set(voxels(tmp_path / "scene.tlt")[0]) == {(0, 0, 0), (1, 0, 0), (-8, 0, 0)}


def test_voxel_files_keep_their_grid(tmp_path):
    first, second, out = (
        binvox(tmp_path / "a.binvox", 3),
        binvox(tmp_path / "b.binvox", 4),
        tmp_path / "s.tlt",
    )
    report = tcl.build(first, out)
    assert (report.origin, report.voxel_size, report.resolution) == ((3, 0, 0), 0.5, None)
    assert as_set(voxels(out)[0]) == {(0, 1, 0)}
    tcl.build([first, second], out)
    assert as_set(voxels(out)[0]) == {(0, 1, 0), (2, 1, 0)}
    second.write_bytes(second.read_bytes().replace(b"translate 4", b"translate 4.1"))
    with pytest.raises(ValueError, match=r"a.binvox has origin.*b.binvox has origin"):
        tcl.build([first, second], out)


@pytest.mark.posix("symbolic links")
def test_a_source_is_never_overwritten(tmp_path):
    source = write(tmp_path / "a.xyz", "0 0 0")
    (tmp_path / "link.tlt").symlink_to(source)
    material = write(tmp_path / "m.mtl", "newmtl m", "Kd 1 0 0")
    mesh = write(tmp_path / "m.obj", "mtllib m.mtl", "usemtl m", "v 0 0 0", "v 1 0 0", "v 0 1 0", "f 1 2 3")
    for given, target in [(source, source), (tmp_path, tmp_path / "link.tlt"), (mesh, material)]:
        before = target.read_bytes()
        with pytest.raises(ValueError, match="is not a treeletcl scene"):
            tcl.build(given, target)
        assert target.read_bytes() == before


def test_the_command_prints_the_resolution_that_it_chose(tmp_path):
    source = write(tmp_path / "a.xyz", "0 0 0", "1 1 1", "nan 0 0")
    printed = command(source, "-o", tmp_path / "s.tlt")
    assert "32 (chosen" in printed.stdout
    assert "1 not finite" in printed.stdout
    assert not printed.stderr


def test_the_command_passes_its_options_on(tmp_path):
    source, out = write(tmp_path / "a.xyz", "7 0 0 0", "9 0.1 0 0"), tmp_path / "s.tlt"
    options = "--voxel-size 2 --columns intensity,x,y,z --attribute intensity --merge intensity=max --up x"
    report = json.loads(
        command(source, "-o", out, *options.split(), "--treelet-bytes", "2KiB", "--json").stdout
    )
    assert (report["voxel_count"], report["voxel_size"], report["attributes"]) == (1, 2, ["intensity"])
    assert as_dict(out, "intensity") == {(0, 0, 0): 9}
    assert (header(out).up, header(out).treelet_bytes) == ("x", 2048)


def test_the_command_fills_a_mesh(tmp_path):
    lines = [f"v {x} {y} {z}" for x, y, z in CUBE_VERTICES] + [f"f {a} {b} {c}" for a, b, c in CUBE_FACES + 1]
    command(write(tmp_path / "a.obj", *lines), "-o", tmp_path / "s.tlt", "--resolution", 10, "--solid")
    assert (header(tmp_path / "s.tlt").voxel_count, header(tmp_path / "s.tlt").up) == (1000, "y")


@pytest.mark.parametrize(
    ("options", "text"), [([], "missing.ply: no such file"), (["--merge", "x"], "NAME=RULE")]
)
def test_a_mistake_gets_one_line(tmp_path, options, text):
    printed = command(tmp_path / "missing.ply", "-o", tmp_path / "s.tlt", *options)
    assert (printed.returncode, printed.stderr.count("\n")) == (1, 1)
    assert text in printed.stderr


def test_samples_build_to_their_figures(tmp_path, samples, manifest):
    out = tmp_path / "s.tlt"
    for name, truth in manifest.items():
        if name.endswith(".vox"):
            shown = truth["visible"] if isinstance(truth.get("visible"), dict) else truth["all"]
            assert tcl.build(samples / name, out).voxel_count == shown["distinct"], name
        elif "triangles" in truth or "points" in truth:
            report = tcl.build(samples / name, out, resolution=32, crs="none")
            longest = np.subtract(truth["max"], truth["min"]).max()
            assert report.origin == pytest.approx(truth["min"], abs=1e-4 * longest), name
            assert report.voxel_size * 32 == pytest.approx(longest, rel=1e-4), name
            assert max(report.shape) == 32, name
            voxels(out)
            if "points" in truth:
                assert tcl.build(samples / name, out, resolution=32).item_count == truth["points"], name
