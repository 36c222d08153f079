"""Batches, and the history of steps to undo."""

import numpy as np
import pytest
from edit_models import build_empty, build_hills, changed, check, edit_both, saved_contents

import treeletcl as tcl
from treeletcl.edit import batch, rewriting, store

BALL = tcl.Sphere((9, 9, 3), 7)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scene.tlt"


@pytest.fixture
def model(path):
    return build_hills(path, size=40)


def random_edit(random, calls):
    call, at = random.choice(calls), random.integers(-8, 48, 3) * (1, 1, 0.25)
    attributes = {"color": random.integers(0, 2, 3) * 255, "label": random.integers(3)}
    if call in ("carve", "erase"):
        attributes = {}
    elif call == "paint" and random.random() < 0.7:
        del attributes[random.choice(["color", "label"])]
    if call in ("set", "erase"):
        return call, at.astype(int) + random.integers(-3, 4, (random.integers(1, 30), 3)), attributes
    size = 9 * random.random()
    return call, tcl.Sphere(at, size) if random.random() < 0.5 else tcl.Box(at - size, at + size), attributes


@pytest.mark.parametrize("calls", ["fill", "paint", "carve", "set", "fill carve paint set erase"])
@pytest.mark.parametrize("is_cramped", [False, True])
def test_a_batch_gives_what_its_edits_give_in_turn(path, model, calls, is_cramped, monkeypatch):
    if is_cramped:
        monkeypatch.setattr(batch, "_MAX_DEFERRED", 17)
        monkeypatch.setattr(batch, "_MAX_MIXED_WIDTH", 12)
        monkeypatch.setattr(rewriting, "MAX_LEVEL_BYTES", 1 << 16)
    random, after = np.random.default_rng(is_cramped), model
    with tcl.open(path, writable=True) as scene:
        with scene.batch():
            for _ in range(40):
                call, where, attributes = random_edit(random, calls.split())
                after = edit_both(scene, after, call, where, **attributes)
        check(scene, after)
        assert scene.undo()
        check(scene, model)
        assert not scene.undo()


def test_a_batch_writes_the_root_once(path, model):
    with tcl.open(path, writable=True) as scene:
        before = scene._store.header.page_count
        with scene.batch():
            for x in range(40):
                scene.paint(tcl.Sphere((x, x, 0), 9), label=x)
        assert scene._store.header.page_count - before <= scene.info.treelet_count


def test_a_batch_that_raises_changes_nothing_even_after_its_thread_saw_it(path, model):
    def half_of_a_change():
        with scene.batch():
            scene.set([[3, 3, 30]], label=1)
            assert scene.modified
            assert scene.lookup([[3, 3, 30]]).hit.all()
            scene.set([[3, 3, 31]], label=256)

    with tcl.open(path, writable=True) as scene:
        with pytest.raises(ValueError, match="cannot hold 256"):
            half_of_a_change()
        assert not scene.modified
        assert not scene.undo()
        model = edit_both(scene, model, "set", [[3, 3, 29]], label=2)
        assert scene.lookup([[3, 3, 29], [3, 3, 30]]).hit.tolist() == [True, False]
        check(scene, model)


def test_an_inner_batch_that_raises_takes_back_only_its_own_edits(path, model):
    def inner():
        with scene.batch():
            scene.carve(BALL)
            assert scene.count() < len(model)
            raise KeyError

    with tcl.open(path, writable=True) as scene:
        with scene.batch():
            model = edit_both(scene, model, "set", [[3, 3, 30]], label=1)
            with pytest.raises(KeyError):
                inner()
            model = edit_both(scene, model, "set", [[3, 3, 31]], label=2)
        check(scene, model)


def test_a_batch_keeps_its_own_copy_of_arrays(path, model):
    coords, label = np.array([[0, 0, 30]]), np.zeros(1, np.uint8)
    with tcl.open(path, writable=True) as scene:
        with scene.batch():
            for step in range(3):
                coords[0, 0] = label[0] = step
                model = edit_both(scene, model, "set", coords, label=label)
        check(scene, model)


def test_any_edit_can_join_a_batch(path):
    with tcl.open(build_empty(path), writable=True) as scene:
        with scene.batch():
            scene.fill(tcl.Box((0, 0, 0), (2, 1, 1)), label=np.uint8(1))
            scene.erase([[0, 0, 0]])
            scene.add_attribute("hours", np.float32, 2)
            scene.set(tcl.Points([[5.5, 0.5, 0.5]]), hours=3)
            scene.paint([[1, 0, 0]], hours=4)
            scene.set_notes({"by": "me"})
        assert (scene.voxels().attributes["hours"].tolist(), scene.info.notes) == ([4, 3], {"by": "me"})
        assert scene.undo()
        assert (scene.info.voxel_count, scene.info.notes, scene.undo()) == (0, {}, False)


@pytest.mark.parametrize("call", ["undo", "redo", "revert", "save", "compact", "close"])
def test_a_batch_refuses_what_would_split_it(path, model, call):
    with tcl.open(path, writable=True) as scene, scene.batch():
        after = edit_both(scene, model, "carve", BALL)
        with pytest.raises(ValueError, match="end that block first"):
            getattr(scene, call)()
    assert saved_contents(path) == after


def test_batches_of_a_group_share_a_step(path, model):
    with tcl.open(path, writable=True) as scene:
        for x, group in enumerate("aabbb"):
            with scene.batch(group):
                scene.set([[x, 0, 30]])
        for added in (2, 0):
            assert scene.undo()
            assert scene.count() == len(model) + added
        assert not scene.undo()


@pytest.mark.parametrize("slack", [0, 1 << 20])
def test_undo_and_redo_reach_past_saves_and_compactions(path, model, slack, monkeypatch):
    monkeypatch.setattr(store, "MIN_RECLAIMED_BYTES", 0)
    monkeypatch.setattr(store, "SPILL_SLACK_BYTES", slack)
    random, states = np.random.default_rng(0), [model]
    with tcl.open(path, writable=True) as scene:
        for step in range(9):
            call, where, attributes = random_edit(random, ["fill", "carve", "paint"])
            states.append(edit_both(scene, states[-1], call, where, **attributes))
            scene.save() if step % 4 else scene.compact()
        for step, wanted in ((scene.undo, states[-2::-1]), (scene.redo, states[1:])):
            for index, state in enumerate(wanted):
                assert step()
                scene.save() if index % 3 else scene.compact()
                check(scene, state)
                assert saved_contents(path) == state
            assert not step()


@pytest.mark.parametrize("undo_memory", [0, 1, 100_000])
def test_the_history_and_its_file_stay_within_their_bound(path, model, undo_memory, monkeypatch):
    monkeypatch.setattr(store, "SPILL_SLACK_BYTES", 0)
    with tcl.open(path, writable=True, undo_memory=undo_memory) as scene:
        for label in range(60):
            scene.fill(BALL, label=label)
            if label % 25 == 0:
                scene.save()
            spill = scene._store.pages.page_map.spill
            assert spill.seek(0, 2) <= 2 * undo_memory + 6 * 1024 * scene.info.treelet_count
        count = sum(iter(scene.undo, False))
        assert count == undo_memory if undo_memory < 2 else 5 < count < 50
        check(scene, changed(model, "fill", BALL, label=59 - count))
        scene.revert()
        check(scene, changed(model, "fill", BALL, label=50))
