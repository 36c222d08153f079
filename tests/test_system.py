"""The calls that differ between systems. Those of macOS run against stand-ins."""

import ctypes
import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import treeletcl as tcl
from treeletcl import system
from treeletcl.edit import store

ONE = tcl.Voxels([[0, 0, 0]], label=1)
DATA = np.random.default_rng(0).integers(256, size=(256, 4096), dtype=np.uint8)
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@pytest.fixture
def path(tmp_path):
    return tcl.build(ONE, tmp_path / "scene.tlt").path


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_threads_read_one_file_while_it_is_locked(tmp_path, mode):
    def read(rows):
        out = np.empty((len(rows), 4096), np.uint8)
        for row, place in zip(rows.tolist(), out, strict=True):
            assert system.read_at(file, row * 4096, place) == 4096
        return out

    DATA.tofile(path := tmp_path / "data")
    rows = np.random.default_rng(1).integers(256, size=(8, 200))
    with (
        system.open_file(path, "r+b") as writer,
        system.open_file(path, mode) as file,
        ThreadPoolExecutor(8) as threads,
    ):
        assert system.lock(writer)
        np.testing.assert_array_equal(list(threads.map(read, rows)), DATA[rows])
        assert [system.read_at(file, DATA.nbytes + shift, np.empty(9, np.uint8)) for shift in (-4, 0, 5)] == [
            4,
            0,
            0,
        ]


def test_long_transfers_go_in_pieces_and_offsets_have_64_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_MOST_BYTES", 1000)
    out = np.zeros_like(DATA[:3])
    with system.open_file(tmp_path / "data", "x+b") as file:
        system.write_at(file, 7, DATA[:3])
        assert system.read_at(file, (1 << 32) + 7, out) == 0
        assert system.read_at(file, 7, out) == out.nbytes
    assert (tmp_path / "data").read_bytes() == bytes(7) + out.tobytes() == bytes(7) + DATA[:3].tobytes()


def test_memory_and_folders(tmp_path):
    assert 1 << 28 < system.memory_bytes() < 1 << 48
    assert system.can_create_in(tmp_path)
    assert not system.can_create_in(tmp_path / "missing")


def test_saves_go_on_beside_a_reader_and_compact_once_it_has_gone(path, monkeypatch):
    monkeypatch.setattr(store, "MIN_RECLAIMED_BYTES", 0)
    size = path.stat().st_size
    with tcl.open(path, writable=True) as scene:
        with tcl.open(path) as reader:
            for label in range(2, 8):
                scene.paint(ONE, label=label)
                scene.save()
            assert reader.voxels().attributes["label"] == 1
        scene.paint(ONE, label=9)
        scene.compact()
        assert path.stat().st_size == size
    with tcl.open(path) as reader:
        assert reader.voxels().attributes["label"] == 9


@on_windows
def test_the_record_of_a_rename(tmp_path):
    """Wine lacks the rename that replaces an open file. The older one takes the same record."""
    for name in ("new", "地.tlt"):
        (tmp_path / name).write_bytes(name.encode())
    assert system.native._rename(tmp_path / "new", tmp_path / "地.tlt", 3, 1)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("地.tlt", b"new")]


@on_windows
def test_a_writer_that_comes_during_a_refused_compaction_is_not_overwritten(path, monkeypatch):
    def replace(*_):
        monkeypatch.undo()
        with tcl.open(path, writable=True) as other:
            other.paint(ONE, label=3)
        raise OSError(None, "denied", None, 5)

    scene = tcl.open(path, writable=True)
    scene.set([[5, 5, 5]])
    monkeypatch.setattr(system.native, "_rename", lambda *_: False)
    monkeypatch.setattr(Path, "replace", replace)
    for write in (scene.compact, scene.save, scene.compact):
        with pytest.raises(tcl.SceneFileError):
            write()
    scene.save_copy(path.with_name("copy.tlt"))
    scene.revert()
    scene.close()
    assert tcl.verify(path.with_name("copy.tlt")).voxel_count == 2
    with tcl.open(path) as reader:
        assert reader.voxels().attributes["label"].tolist() == [3]


@pytest.mark.posix("fcntl")
@pytest.mark.parametrize("refusal", [None, errno.ENOTSUP, errno.EIO])
def test_macos_syncs_through_the_drive_and_makes_no_call_of_linux(path, refusal, monkeypatch):
    def fcntl(descriptor, command):
        calls.append(command)
        if refusal:
            raise OSError(refusal, os.strerror(refusal))

    calls, copied = [], []
    libc = SimpleNamespace(fcopyfile=lambda source, *_: copied.append(os.fstat(source).st_ino))
    monkeypatch.setattr(system.native, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(system.native, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: libc}))
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", fcntl)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    for name in ("listxattr", "getxattr", "setxattr", "removexattr", "sched_getaffinity", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    old = path.stat().st_ino
    if refusal == errno.EIO:
        with pytest.raises((OSError, tcl.SceneFileError), match="Input/output"):
            tcl.build(ONE, path)
        assert path.stat().st_ino == old
        return
    with tcl.open(tcl.build(ONE, path).path, writable=True) as scene:
        scene.set([[5, 5, 5]])
        scene.save()
        scene.compact()
    assert tcl.verify(path).voxel_count == 2
    assert calls[:4] == ([51, "fsync"] * 2 if refusal else [51] * 4)
    assert ("fsync" in calls) == bool(refusal)
    assert copied[0] == old
