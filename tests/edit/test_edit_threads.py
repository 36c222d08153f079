"""Queries, listings and frames beside a thread that edits, saves and compacts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from edit_models import build_hills, changed, check, contents, saved_contents

import treeletcl as tcl
from treeletcl import system
from treeletcl.edit import store
from treeletcl.process import turns
from treeletcl.testing.streaming import audit

ROOF = tcl.Box((0, 0, 20), (32, 32, 21))
EVERYTHING = tcl.Box((-99,) * 3, (99,) * 3)
PATIENCE = 60


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scene.tlt"


@pytest.fixture
def model(path):
    return build_hills(path, size=32)


@pytest.fixture
def other():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def has_roof(scene):
    return bool(scene.cast([[9.5, 9.5, 50]], [[0, 0, -1]]).voxel[0, 2] == 20)


@pytest.mark.parametrize(
    ("call", "gated"), [("carve", "write"), ("save", "sync"), ("compact", "write"), ("compact", "replace")]
)
def test_nothing_waits_for_a_writer_that_is_held_up(path, model, other, call, gated, monkeypatch):
    reached, may_go_on, real = threading.Event(), threading.Event(), getattr(system.native, gated)

    def gate(*arguments):
        reached.set()
        assert may_go_on.wait(PATIENCE)
        return real(*arguments)

    with tcl.open(path, writable=True) as scene:
        scene.fill(ROOF)
        roofed = changed(model, "fill", ROOF)
        monkeypatch.setattr(system.native, gated, gate)
        writing = other.submit(getattr(scene, call), *[ROOF] * (call == "carve"))
        try:
            assert reached.wait(PATIENCE)
            assert has_roof(scene)
            assert scene.info.voxel_count == len(scene.voxels()) == len(roofed)
            with scene.streaming():
                assert not writing.done()
        finally:
            may_go_on.set()
        writing.result()
        assert has_roof(scene) == (call != "carve")
        check(scene, model if call == "carve" else roofed)


def test_other_threads_see_a_batch_only_when_it_ends(path, model, other):
    with tcl.open(path, writable=True) as scene:
        with scene.batch():
            scene.fill(ROOF)
            assert has_roof(scene)
            assert not other.submit(has_roof, scene).result()
            assert other.submit(scene.count).result() == len(model)
            assert has_roof(scene)
            saving = other.submit(scene.save)
            scene.erase([[0, 0, 20]])
        saving.result()
        assert len(saved_contents(path)) == len(model) + 32 * 32 - 1


def test_a_frame_keeps_its_state_throughout(path, model, other):
    with tcl.open(path, writable=True) as scene:
        with scene.streaming():
            before = scene.revision, scene.info.voxel_count
            other.submit(scene.fill, ROOF).result()
            other.submit(scene.compact).result()
            assert (scene.revision, scene.info.voxel_count) == before
        assert scene.revision != before[0]
        assert has_roof(scene)


def test_a_listing_keeps_its_state_with_no_history(path, model, monkeypatch):
    monkeypatch.setattr(store, "SPILL_SLACK_BYTES", 0)
    with tcl.open(path, writable=True, undo_memory=0) as scene:
        scene.fill(ROOF, label=9)
        scene.save()
        chunks, snapshot = scene.iter_voxels(), scene._snapshot()
        first = next(chunks)
        for label in range(4):
            scene.paint(EVERYTHING, label=label)
            scene.compact()
        assert len(first) + sum(map(len, chunks)) == len(model) + 32 * 32
        assert contents(snapshot) == changed(model, "fill", ROOF, label=9)


def test_saving_and_compacting_load_nothing_again(path, model):
    with tcl.open(path, writable=True) as scene:
        scene.fill(ROOF)
        scene.preload()
        before = scene.stats.loads, scene.revision
        for write in (scene.save, scene.compact):
            write()
            assert scene.lookup(list(model)).hit.all()
            assert (scene.stats.loads, scene.revision) == before
            audit(scene)


def test_every_answer_is_of_one_state_while_a_thread_writes_without_pause(path, model, other, monkeypatch):
    monkeypatch.setattr(store, "MIN_RECLAIMED_BYTES", 0)
    monkeypatch.setattr(store, "SPILL_SLACK_BYTES", 0)

    def write():
        for label in range(1, 41):
            with scene.batch():
                scene.paint(tcl.Box((-99,) * 3, (16, 99, 99)), label=label)
                scene.paint(tcl.Box((16, -99, -99), (99,) * 3), label=label)
            if label % 3:
                scene.save()

    coords, seen = np.array(list(model)), [0]
    with tcl.open(path, "40 KiB", writable=True, undo_memory=1) as scene:
        scene.paint(EVERYTHING, label=0)
        scene.lookup(coords)
        writing = other.submit(write)
        while seen[-1] < 40 and not (writing.done() and writing.exception()):
            for found in (scene.lookup(coords), scene.voxels()):
                (label,) = np.unique(found.attributes["label"])
                seen.append(label)
        writing.result()
        assert seen == sorted(seen)
    assert saved_contents(path) == changed(model, "paint", coords, label=40)


def test_an_edit_gives_way_to_a_frame_but_not_for_ever(other, monkeypatch):
    monkeypatch.setattr(turns, "_MOST_WAIT_SECONDS", PATIENCE)
    with turns.Claimed():
        turns.give_way()
        waiting = other.submit(turns.give_way)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
    waiting.result(PATIENCE / 2)
    monkeypatch.setattr(turns, "_MOST_WAIT_SECONDS", 0.001)
    with turns.Claimed():
        other.submit(turns.give_way).result(PATIENCE)


def test_an_export_is_of_one_state(path, model, other):
    with tcl.open(path, writable=True) as scene:
        target = path.with_suffix(".ply")
        tcl.export(scene, target, progress=lambda *_: other.submit(scene.fill, ROOF).result())
        assert scene.count() > len(model)
    assert tcl.build(target, path.with_name("again.tlt"), voxel_size=1).voxel_count == len(model)
