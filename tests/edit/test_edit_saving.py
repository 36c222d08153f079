"""Saving and compacting: crashes, full disks, kills, readers and other writers."""

import contextlib
import errno
import itertools
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner
from edit_models import build_hills, check, contents, edit_both, saved_contents

import treeletcl as tcl
from treeletcl import system
from treeletcl.cli import app
from treeletcl.edit import copying, store
from treeletcl.tree.header import DATA_OFFSET
from treeletcl.tree.signature import COPY_BYTES

BALL = tcl.Sphere((9, 9, 3), 7)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scene.tlt"


@pytest.fixture
def old(path):
    return build_hills(path, size=32)


def record_save(scene, monkeypatch):
    """Save, and return the writes between each sync and the next, as (offset, bytes)."""
    epochs, pwrite, fsync = [[]], system.native.write, system.native.sync

    def write(file, data, offset):
        epochs[-1].append((offset, bytes(data)))
        return pwrite(file, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(system.native, "write", write)
        patch.setattr(system.native, "sync", lambda descriptor: epochs.append([]) or fsync(descriptor))
        scene.save()
    return epochs


def after_power_cuts(start, epochs, random):
    """Yield what the disk may hold: of the writes since the last sync any may be lost, torn or garbled."""

    def written(image, writes):
        image = bytearray(image)
        for offset, data in writes:
            image.extend(bytes(max(offset + len(data) - len(image), 0)))
            image[offset : offset + len(data)] = data
        return image

    def fates(offset, data):
        torn = [[(offset, data[:40])], [(offset + 40, data[40:])], [(offset, random.bytes(len(data)))]]
        return [[], [(offset, data)], *torn]

    for writes in epochs:
        for index, write in enumerate(writes):
            for others, fate in itertools.product((writes[:index], writes[index + 1 :]), fates(*write)):
                yield written(start, others + fate)
        start = written(start, writes)


@pytest.mark.parametrize("harm", ["none", "first stale", "second stale", "first damaged", "second damaged"])
def test_a_crash_at_any_write_leaves_the_old_state_or_the_new(path, old, harm, monkeypatch):
    stale = path.read_bytes()[:COPY_BYTES]
    with tcl.open(path, writable=True) as scene:
        old = edit_both(scene, old, "erase", [[0, 0, 5]])
    if harm != "none":
        with path.open("r+b") as file:
            file.seek(COPY_BYTES * harm.startswith("second"))
            file.write(stale if harm.endswith("stale") else b"damage")
    start, crashed = path.read_bytes(), path.with_name("crashed.tlt")
    with tcl.open(path, writable=True) as scene:
        new = edit_both(scene, old, "fill", BALL, label=1)
        epochs = record_save(scene, monkeypatch)
    assert epochs[-1] == [], "a save ends with a sync"
    end = path.read_bytes()
    assert end[:COPY_BYTES] == end[COPY_BYTES:DATA_OFFSET]
    assert end[DATA_OFFSET : len(start)] == start[DATA_OFFSET:]

    seen = set()
    for image in after_power_cuts(start, epochs, np.random.default_rng(0)):
        crashed.write_bytes(image)
        with tcl.open(crashed, writable=True) as scene:
            found = contents(scene._store)
            seen.add([old, new].index(found))
            found = edit_both(scene, found, "erase", [[1, 0, 5]])
        assert saved_contents(crashed) == found
    assert seen == {0, 1}


def fail_at(patch, number):
    """Make the nth of all writes, syncs and renames fail as on a full disk; a write takes a part first."""
    calls = itertools.count()

    def failing(name, real):
        def call(*arguments):
            if next(calls) != number:
                return real(*arguments)
            if name == "write":
                real(arguments[0], arguments[1][:50], arguments[2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return call

    for name in ("write", "sync", "replace"):
        patch.setattr(system.native, name, failing(name, getattr(system.native, name)))


@pytest.mark.parametrize("call", ["save", "compact", "close"])
def test_a_full_disk_at_any_point_loses_nothing(path, old, call, monkeypatch):
    for number in itertools.count():
        scene = tcl.open(path, writable=True)
        new = edit_both(scene, old, "fill", BALL, label=number)
        with monkeypatch.context() as patch:
            fail_at(patch, number)
            try:
                getattr(scene, call)()
                break
            except tcl.SceneFileError as error:
                message = str(error)
        assert "No space left" in message
        assert not list(path.parent.glob(".*"))
        with tcl.open(path) as reader:
            seen = contents(reader._store)
            assert seen in (old, new)
            check(scene, new)
            old = edit_both(scene, new, "carve", tcl.Sphere((20, number, 0), 5))
            scene.close()
            assert contents(reader._store) == seen
        assert saved_contents(path) == old
    scene.close()
    assert number >= 5
    assert saved_contents(path) == new


def test_undoing_a_save_that_failed_late_is_saved_too(path, old, monkeypatch):
    def fsync(_):
        if saved_contents(path) != old:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with tcl.open(path, writable=True) as scene:
        scene.carve(BALL)
        with monkeypatch.context() as patch:
            patch.setattr(system.native, "sync", fsync)
            with pytest.raises(tcl.SceneFileError, match="Input/output"):
                scene.save()
        assert scene.undo()
    assert saved_contents(path) == old


def test_a_full_disk_in_an_edit_changes_nothing(path, old, monkeypatch):
    with tcl.open(path, writable=True) as scene:
        with monkeypatch.context() as patch:
            fail_at(patch, 0)
            with pytest.raises(tcl.SceneFileError, match="No space left"):
                scene.carve(BALL)
        check(scene, old)
        check(scene, edit_both(scene, old, "carve", BALL))


WRITER = """
import itertools, sys
import treeletcl as tcl
with tcl.open(sys.argv[1], writable=True) as scene:
    for step in itertools.count(1):
        scene.paint(tcl.Box((-99,) * 3, (99,) * 3), color=(step // 256, step % 256, 0))
        scene.save() if step % 3 else scene.compact()
        print(step, flush=True)
"""


@pytest.mark.parametrize("seed", range(5))
def test_a_killed_writer_leaves_its_last_save_or_the_next(path, old, seed):
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE, text=True) as writer:
        try:
            first = writer.stdout.readline()
            with pytest.raises(tcl.SceneFileError, match="already open for writing"):
                tcl.open(path, writable=True)
            time.sleep(0.05 * np.random.default_rng(seed).random())
        finally:
            writer.kill()
        last = int([first, *writer.stdout][-1])
    assert writer.returncode == (1 if sys.platform == "win32" else -9)
    with tcl.open(path, writable=True) as scene:
        ((high, low, _),) = np.unique(scene.voxels().attributes["color"], axis=0).tolist()
        assert 256 * high + low in (last, last + 1)
        check(scene, {voxel: bytes([high, low, 0]) + value[3:] for voxel, value in old.items()})


def test_a_reader_keeps_its_state_and_a_second_writer_is_refused(path, old, replaces_open_files):
    with tcl.open(path) as reader, tcl.open(path, writable=True) as scene:
        for write in (scene.save, scene.compact, scene.save):
            scene.carve(tcl.Sphere(scene.voxels().coords[0], 9))
            is_refused = write == scene.compact and not replaces_open_files
            refusal = pytest.raises(tcl.SceneFileError, match="open elsewhere")
            with refusal if is_refused else contextlib.nullcontext():
                write()
            check(reader, old)
            with pytest.raises(tcl.SceneFileError, match="already open for writing"):
                tcl.open(path, writable=True)


@pytest.mark.posix("a rename onto an open file")
def test_a_writer_that_opened_the_file_before_its_compaction_gets_the_new_one(path, old, monkeypatch):
    first = tcl.open(path, writable=True)
    new = edit_both(first, old, "carve", BALL)

    def late_lock(*arguments):
        monkeypatch.undo()
        first.compact()
        first.close()
        return system.lock(*arguments)

    monkeypatch.setattr(system, "lock", late_lock)
    with tcl.open(path, writable=True) as second:
        new = edit_both(second, new, "erase", [[0, 0, 5]])
    assert saved_contents(path) == new


def test_a_save_writes_only_what_is_still_in_use(path, old):
    with tcl.open(path, writable=True) as scene:
        before = scene.info
        for label in range(50):
            scene.paint([[0, 0, 5]], label=label)
    assert 0 < path.stat().st_size - before.file_bytes <= (before.depth + 1) * 1024
    saved = path.read_bytes()
    with tcl.open(path, writable=True) as scene:
        scene.carve(BALL)
        scene.undo()
    assert path.read_bytes() == saved


@pytest.mark.posix("symbolic links and modes")
def test_a_file_that_is_edited_for_long_stays_small(path, old, monkeypatch):
    monkeypatch.setattr(store, "MIN_RECLAIMED_BYTES", 0)
    monkeypatch.setattr(copying, "_BATCH_BYTES", 2048)
    link = path.with_name("link.tlt")
    link.symlink_to(path)
    path.chmod(0o640)
    with tcl.open(link, writable=True) as scene:
        for step in range(30):
            old = edit_both(scene, old, "fill", BALL, label=step)
            scene.save()
            assert path.stat().st_size <= DATA_OFFSET + 2 * 1024 * scene.info.treelet_count
    assert saved_contents(path) == old
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.posix("os.replace onto an open file")
def test_a_file_replaced_while_open_is_not_saved_into(path, old):
    scene = tcl.open(path, writable=True)
    new = edit_both(scene, old, "carve", BALL)
    with pytest.raises(ValueError, match="own file"):
        scene.save_copy(path)
    rebuilt = build_hills(path.with_name("other.tlt"), size=8)
    path.with_name("other.tlt").replace(path)
    for write in (scene.save, scene.compact, scene.close):
        with pytest.raises(tcl.SceneFileError, match="replaced"):
            write()
    scene.save_copy(path.with_name("copy.tlt"))
    scene.revert()
    scene.close()
    assert (saved_contents(path), saved_contents(path.with_name("copy.tlt"))) == (rebuilt, new)


def test_damage_is_not_copied_under_a_new_checksum(path, old):
    damaged = bytearray(path.read_bytes())
    damaged[DATA_OFFSET + 100] ^= 1
    path.write_bytes(damaged)
    with tcl.open(path, writable=True) as scene:
        for change in (scene.compact, lambda: scene.paint(tcl.Sphere((0, 0, 0), 99), label=1)):
            with pytest.raises(tcl.SceneFileError, match="checksum"):
                change()
    assert path.read_bytes() == damaged


def test_the_compact_command(path, old):
    with tcl.open(path, writable=True) as scene:
        new = edit_both(scene, old, "carve", BALL)
        live = DATA_OFFSET + 1024 * scene.info.treelet_count
    before = path.stat().st_size
    report = json.loads(CliRunner().invoke(app, ["compact", str(path), "--json"]).output)
    assert report == {"path": str(path), "file_bytes_before": before, "file_bytes": live}
    assert before > live == path.stat().st_size
    with tcl.open(path) as scene:
        check(scene, new)
    assert "no space to reclaim" in CliRunner().invoke(app, ["compact", str(path)]).output
