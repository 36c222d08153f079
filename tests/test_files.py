"""What a write may replace, what it keeps, and what it leaves behind."""

import contextlib
import errno
import functools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import treeletcl as tcl
from treeletcl import system
from treeletcl.cli import app
from treeletcl.edit import store
from treeletcl.files import temporary
from treeletcl.tree.signature import COPY_BYTES

ONE, TWO = tcl.Voxels([[0, 0, 0]], label=1), tcl.Voxels([[0, 0, 0], [9, 9, 9]], label=2)
as_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="only root can make files of other users"
)


@pytest.fixture
def path(tmp_path):
    return tcl.build(ONE, tmp_path / "scene.tlt").path


@pytest.fixture(params=["build", "save_copy"])
def write(request, tmp_path_factory):
    """A call that writes a scene of two voxels."""
    if request.param == "build":
        yield lambda path: tcl.build(TWO, path)
        return
    with tcl.open(tcl.build(TWO, tmp_path_factory.mktemp("source") / "two.tlt").path) as scene:
        yield scene.save_copy


def count(path):
    return tcl.verify(path).voxel_count


def refusing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("name", ["a.e57", "c.las", "notes.tlt"])
def test_a_scene_replaces_no_other_file(tmp_path, write, name):
    (tmp_path / name).write_bytes(b"precious")
    (Path.hardlink_to if sys.platform == "win32" else Path.symlink_to)(tmp_path / "link.tlt", tmp_path / name)
    for target in (name, "link.tlt"):
        with pytest.raises(ValueError, match=f"{target} exists and is not a treeletcl scene"):
            write(tmp_path / target)
    assert (tmp_path / name).read_bytes() == b"precious"
    assert len(list(tmp_path.iterdir())) == 2


def test_a_file_that_comes_during_the_build_is_kept(tmp_path):
    target = tmp_path / "s.tlt"
    with pytest.raises(ValueError, match="not a treeletcl scene"):
        tcl.build(ONE, target, progress=lambda *_: target.write_bytes(b"precious"))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"precious"]


@pytest.mark.parametrize("old", ["empty", "damaged", "truncated"])
def test_a_scene_replaces_an_empty_file_or_a_broken_scene(path, write, old):
    data = path.read_bytes()
    path.write_bytes({"empty": b"", "damaged": bytes(99) + data[99:], "truncated": data[:99]}[old])
    write(path)
    assert count(path) == 2


def test_a_read_only_scene_is_kept(path, write):
    path.chmod(0o444)
    with pytest.raises(tcl.SceneFileError, match="read-only"):
        write(path)
    assert count(path) == 1


def test_a_scene_with_a_writer_is_kept(path, write):
    with tcl.open(path, writable=True) as scene:
        scene.erase(ONE)
        with pytest.raises(tcl.SceneFileError, match="open for writing"):
            write(path)
    assert count(path) == 0
    write(path)
    tcl.open(path, writable=True).close()


def test_a_reader_keeps_its_scene_whether_or_not_it_can_be_replaced(path, write, replaces_open_files):
    with tcl.open(path) as reader:
        refusal = pytest.raises((PermissionError, tcl.SceneFileError), match="open elsewhere")
        with contextlib.nullcontext() if replaces_open_files else refusal:
            write(path)
        assert len(reader.voxels()) == 1
    assert count(path) == 1 + replaces_open_files
    assert list(path.parent.iterdir()) == [path]


def test_no_writer_opens_a_scene_that_is_being_rebuilt(path):
    def sources():
        with pytest.raises(tcl.SceneFileError, match="open for writing"):
            tcl.open(path, writable=True)
        yield TWO

    assert tcl.build(sources(), path).voxel_count == 2


def access(path):
    found = path.stat()
    return found.st_uid, found.st_gid, found.st_mode, {n: os.getxattr(path, n) for n in os.listxattr(path)}


@as_root
def test_owner_group_mode_and_attributes_are_kept(path, write):
    os.chown(path, 1234, 5678)
    path.chmod(0o660)
    with contextlib.suppress(OSError):
        os.setxattr(path, "user.origin", b"survey")
    before = access(path)
    write(path)
    assert access(path) == before
    with tcl.open(path, writable=True) as scene:
        scene.compact()
    assert access(path) == before


@pytest.mark.posix("modes")
def test_nothing_temporary_is_more_readable_than_the_scene(path):
    path.chmod(0o600)
    modes = []
    tcl.build(TWO, path, progress=lambda *_: modes.extend(f.stat().st_mode for f in path.parent.iterdir()))
    assert len(modes) >= 3
    assert not any(mode & 0o077 for mode in modes)


@as_root
def test_another_user_saves_without_taking_the_scene_over(monkeypatch):
    monkeypatch.setattr(store, "MIN_RECLAIMED_BYTES", 0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        path = tcl.build(ONE, Path(folder, "shared.tlt")).path
        os.chown(path, 1234, 5678)
        path.chmod(0o676)
        before = access(path)
        with tcl.open(path, writable=True) as scene:
            scene.paint(ONE)
            os.seteuid(4321)
            try:
                for label in range(2, 7):
                    scene.paint(ONE, label=label)
                    scene.save()
                with pytest.raises(tcl.SceneFileError, match="lose its owner"):
                    scene.compact()
                assert access(path) == before
                scene.close()
                tcl.build(TWO, path)
            finally:
                os.seteuid(0)
        assert path.stat().st_mode & 0o777 == 0o666, "another group gets no more than others had"


def test_saves_reach_every_hard_link(path, monkeypatch):
    monkeypatch.setattr(store, "MIN_RECLAIMED_BYTES", 0)
    os.link(path, path.with_name("other.tlt"))
    with tcl.open(path, writable=True) as scene:
        for x in range(1, 9):
            scene.set([[x, 0, 0]])
            scene.save()
    assert count(path.with_name("other.tlt")) == 9


@pytest.mark.parametrize("copy", [0, 1])
def test_compact_repairs_a_damaged_header(path, copy):
    with path.open("r+b") as file:
        file.seek(copy * COPY_BYTES)
        file.write(b"damage")
    with pytest.raises(tcl.SceneFileError, match="treeletcl compact"):
        tcl.verify(path)
    assert "Repaired" in CliRunner().invoke(app, ["compact", str(path)]).output
    assert count(path) == 1


@pytest.mark.parametrize(
    ("module", "name", "number"),
    [
        (os, "fsync", errno.EINVAL),
        (system, "lock", errno.ENOLCK),
        pytest.param(os, "fchmod", errno.EPERM, marks=pytest.mark.posix("modes")),
        pytest.param(os, "fchown", errno.EPERM, marks=pytest.mark.posix("owners")),
        pytest.param(os, "listxattr", errno.ENOTSUP, marks=pytest.mark.posix("extended attributes")),
    ],
)
def test_a_plain_file_system_takes_scenes(path, write, module, name, number, monkeypatch):
    monkeypatch.setattr(module, name, refusing(number), raising=False)
    write(path)
    assert count(path) == 2
    assert list(path.parent.iterdir()) == [path]
    if name == "lock":
        with pytest.raises(tcl.SceneFileError, match=r"refuses the lock.*No locks available"):
            tcl.open(path, writable=True)
        return
    with tcl.open(path, writable=True) as scene:
        scene.erase(ONE)
        scene.save()
        scene.compact()
    assert count(path) == 1


@pytest.mark.parametrize(
    "stem",
    [pytest.param("a" * 251, marks=pytest.mark.posix("long paths")), "地" * 83],
    ids=["letters", "three bytes a letter"],
)
def test_the_longest_names(tmp_path, write, stem):
    write(path := tmp_path / f"{stem}.tlt")
    with tcl.open(path, writable=True) as scene:
        scene.compact()
    assert count(path) == 2


def test_an_impossible_name_is_refused_before_the_work(tmp_path):
    name = "why?.tlt" if sys.platform == "win32" else "a" * 300
    with pytest.raises(OSError, match=r"too long|WinError 123"):
        tcl.build(ONE, tmp_path / name, progress=lambda *_: pytest.fail("the build began"))


STUCK_BUILD = """
import sys, treeletcl as tcl
from treeletcl.builder import pipeline
from treeletcl.cli import main
pipeline.read_sources = lambda *_: print(flush=True) or sys.stdin.read()
main()
"""


@pytest.mark.parametrize("name", ["SIGKILL"] if sys.platform == "win32" else ["SIGHUP", "SIGTERM", "SIGKILL"])
def test_a_stopped_build_leaves_nothing_for_long(path, name):
    line = [sys.executable, "-c", STUCK_BUILD, "build", path, "-o", path.with_name("stuck.tlt")]
    default = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL) if name == "SIGHUP" else None
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=default) as build:
        build.stdout.readline()
        tcl.build(TWO, path)
        assert len(list(path.parent.iterdir())) == 3, "a running build keeps its file and its folder"
        build.kill() if name == "SIGKILL" else build.send_signal(signal.Signals[name])
        build.wait()
    if name == "SIGKILL":
        tcl.build(TWO, path)
    assert list(path.parent.iterdir()) == [path]


def test_another_machines_temporary_file_is_left_for_a_day(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(temporary, "_HOST", "0" * 8)
        (other := path.with_name(temporary.temporary_name())).touch()
    (own := path.with_name(".treeletcl-notes.tmp")).touch()
    tcl.build(ONE, path)
    assert other.exists()
    for file in (other, own):
        os.utime(file, (0, 0))
    tcl.build(ONE, path)
    assert (other.exists(), own.exists()) == (False, True)


def test_stress_replaces_only_its_own_kinds(tmp_path):
    from treeletcl.stress.results import StressReport

    for option, name in (("--output", "package.json"), ("--plot", "plot.png")):
        (tmp_path / name).write_text('{"cases": []}')
        refusal = CliRunner().invoke(app, ["stress", option, str(tmp_path / name)]).exception
        assert f"{name} exists and is not" in str(refusal)
    with pytest.raises(ValueError, match="not an earlier stress report"):
        StressReport("a").save_json(tmp_path / "package.json")
    for device in ("old", "new"):
        StressReport(device).save_json(tmp_path / "report.json")
    assert '"new"' in (tmp_path / "report.json").read_text()
