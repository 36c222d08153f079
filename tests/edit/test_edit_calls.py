"""Edits on the host: what each call does, what it costs, and what it refuses."""

import numpy as np
import pytest
from edit_models import build_empty, build_hills, check, contents, edit_both, voxels_in

import treeletcl as tcl
from treeletcl.edit import rewriting
from treeletcl.edit.opening import Opener

RED, BLUE = (200, 30, 30), (30, 30, 200)
EVERYTHING = tcl.Box([-np.inf] * 3, [np.inf] * 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scene.tlt"


@pytest.fixture
def model(path):
    return build_hills(path)


@pytest.fixture
def scene(path, model):
    with tcl.open(path, writable=True) as scene:
        yield scene


@pytest.fixture
def empty(path):
    with tcl.open(build_empty(path, 8192), writable=True) as scene:
        yield scene


def random_edit(random):
    """Few colours and round corners make nodes turn solid and back."""
    call = random.choice(["fill", "carve", "paint", "set", "erase", "paint voxels"])
    center, count = random.integers(-5, 12, 3) * 4, 1
    if call in ("fill", "carve", "paint"):
        box = tcl.Box(center + random.integers(2), center + 1 + random.integers(0, 20, 3))
        where = box if random.random() < 0.5 else tcl.Sphere(center + random.random(3), 12 * random.random())
    else:
        count = random.choice([1, 5, 1500])
        where = center + random.integers(-8, 8, (count, 3)) * random.choice([1, 1, 1, 3, 1000])
    attributes = {
        "color": random.integers(0, 2 if count == 1 else 256, (count, 3)),
        "label": random.integers(0, 2, count),
    }
    if count == 1:
        attributes = {name: rows[0] for name, rows in attributes.items()}
    if random.random() < 0.5:
        del attributes[random.choice(["color", "label"])]
    return call.split()[0], where, {} if call in ("carve", "erase") else attributes


@pytest.mark.parametrize("batch_bytes", [rewriting.MAX_LEVEL_BYTES, 1 << 16], ids=["whole", "in parts"])
@pytest.mark.parametrize("seed", range(3))
def test_random_edits_give_the_tree_of_a_fresh_build(scene, model, seed, batch_bytes, monkeypatch):
    monkeypatch.setattr(rewriting, "MAX_LEVEL_BYTES", batch_bytes)
    monkeypatch.setattr("treeletcl.edit.brushes._MAX_VOXELS", batch_bytes >> 10)
    monkeypatch.setattr("treeletcl.edit.writing._PART_WORK", 100 << 5 * seed)
    random = np.random.default_rng([seed, batch_bytes])
    for step in range(60):
        call, where, attributes = random_edit(random)
        model = edit_both(scene, model, call, where, **attributes)
        if step % 4 == 3:
            check(scene, model)


@pytest.mark.parametrize("call", ["fill", "carve", "paint"])
@pytest.mark.parametrize("shape", [tcl.Box((-9, 7, -20), (70, 150, 17)), tcl.Sphere((50, 60, 0), 37)])
def test_treelets_that_a_shape_covers_go_unopened_and_are_counted(tmp_path, monkeypatch, call, shape):
    model = build_hills(path := tmp_path / "wide.tlt", 140)
    attributes, dropped, drop = {} if call == "carve" else {"color": RED, "label": 3}, [], Opener.drop
    monkeypatch.setattr(Opener, "drop", lambda *arguments: dropped.append(1) or drop(*arguments))
    with tcl.open(path, writable=True) as scene:
        check(scene, edit_both(scene, model, call, shape, **attributes))
    assert dropped


def test_one_voxel_breaks_and_mends_a_solid_cube(scene, model):
    model = edit_both(scene, model, "fill", tcl.Box((-16, -16, -16), (32, 32, 16)), color=RED)
    for call, attributes in [
        ("erase", {}),
        ("set", {"color": RED}),
        ("paint", {"color": BLUE}),
        ("paint", {"color": RED}),
    ]:
        model = edit_both(scene, model, call, [5, 6, 7], **attributes)
        check(scene, model)


@pytest.mark.parametrize("far", [(-1, 0, 0), (70, -70, 3), (-(10**5), 10**6, -7), (10**8, -(10**8), 10**7)])
def test_the_root_grows_to_a_far_voxel_and_shrinks_back(scene, model, far):
    depth = scene.info.depth
    check(scene, edit_both(scene, model, "set", [far, np.add(far, (0, 0, 1))], color=RED))
    scene.erase([far, np.add(far, (0, 0, 1))])
    check(scene, model)
    assert scene.info.depth <= depth + 1


def test_edits_around_a_scene_add_one_level_at_most(scene):
    depth = scene.info.depth
    for corner in np.indices((2, 2, 2)).reshape(3, -1).T:
        scene.set(corner * 90 - 20, color=RED)
    assert scene.info.depth <= depth + 1


def test_an_empty_scene_takes_its_place_and_attributes_from_the_first_edit(empty):
    empty.carve(tcl.Sphere((0, 0, 0), 5))
    empty.paint(EVERYTHING, color=RED)
    empty.fill(tcl.Box((2**50, 0, -2), (2**50 + 2, 1, -1)), color=RED, normal=np.float32([0, 0.5, 1]))
    voxels = empty.voxels()
    assert voxels.coords.tolist() == [[2**50, 0, -2], [2**50 + 1, 0, -2]]
    assert voxels.attributes["color"].tolist() == [list(RED)] * 2
    assert voxels.attributes["normal"].tolist() == [[0, 0.5, 1]] * 2
    assert empty.undo()
    assert empty.info.attributes == {}


def test_a_scene_without_attributes(empty):
    ball, hole = tcl.Sphere((0.2, -3, 9), 14), tcl.Box((-3, -30, 2), (5, 30, 11))
    empty.fill(ball)
    empty.carve(hole)
    empty.set([[40, 40, 40]])
    kept = {*map(tuple, voxels_in(ball).tolist())} - {*map(tuple, voxels_in(hole).tolist())}
    check(empty, dict.fromkeys(kept | {(40, 40, 40)}, b""))


def test_carving_everything_leaves_an_empty_scene(scene):
    scene.carve(EVERYTHING)
    check(scene, {})
    check(scene, edit_both(scene, {}, "set", [[-(10**12), 3, 4]], label=3))


def test_shapes_are_in_world_coordinates(path):
    tcl.build(tcl.Points([[1000.0, 20, 30], [1004, 24, 34]]), path, resolution=16)
    with tcl.open(path, writable=True) as scene:
        scene.carve(EVERYTHING)
        scene.fill(tcl.Sphere((1001.1, 21, 31), 0.9))
        scene.fill(tcl.Box((999, 19, 29), (999.5, 19.3, 29.2)))
        found = {*map(tuple, scene.voxels().coords.tolist())}
    ball = {*map(tuple, voxels_in(tcl.Sphere((4.4, 4, 4), 3.6)).tolist())}
    assert found == ball | {(-4, -4, -4), (-3, -4, -4)}


def test_a_large_box_costs_its_surface(empty):
    empty.fill(tcl.Box((0, 0, 0), (2**24,) * 3), color=RED)
    assert (empty.info.voxel_count, empty.info.treelet_count) == (2**72, 1)
    empty.carve(tcl.Box((1, 2, 3), (1001, 1002, 1003)))
    assert empty.info.voxel_count == 2**72 - 10**9
    assert empty.info.treelet_count * 8192 < 2 * 6 * 1000**2
    assert len(empty.voxels(tcl.Box((999, 1000, 1001), (1003, 1004, 1005)))) == 64 - 8


def test_an_edit_rewrites_only_the_treelets_that_it_touches(path):
    build_hills(path, size=300)
    with tcl.open(path, writable=True) as scene:
        before = scene.info
        scene.erase(scene.voxels(tcl.Box((150, 150, -99), (151, 151, 99))))
        assert scene.info.voxel_count == before.voxel_count - 1
    assert before.treelet_count > 400
    assert 0 < path.stat().st_size - before.file_bytes <= 2 * before.depth * 1024


def test_treelets_stay_full(path):
    build_hills(path, size=200)
    random = np.random.default_rng(0)
    with tcl.open(path, writable=True) as scene:
        for step in range(600):
            ball = tcl.Sphere(random.random(3) * (200, 200, 10), 1 + 8 * random.random())
            scene.carve(ball) if step % 2 else scene.fill(ball, color=random.integers(0, 256, 3))
            assert scene.info.fill > 0.75


def test_undo_and_redo_reach_back_past_a_save(scene, model):
    built, model = model, edit_both(scene, model, "erase", [[0, 0, 5]])
    scene.save()
    states = [model]
    for call, where, attributes in [
        ("fill", tcl.Sphere((9, 9, 0), 7), {"color": RED}),
        ("carve", tcl.Sphere((900, 9, 0), 7), {}),
        ("set", [[-500, 0, 0]], {"label": 4}),
    ]:
        states.append(edit_both(scene, states[-1], call, where, **attributes))
    for state in states[-2::-1]:
        assert scene.undo()
        check(scene, state)
    assert not scene.modified
    assert scene.undo()
    check(scene, built)
    assert scene.modified
    assert not scene.undo()
    assert scene.redo()
    assert scene.redo()
    check(scene, states[1])
    scene.revert()
    check(scene, model)
    assert not scene.redo()
    assert scene.undo()
    check(scene, states[1])


@pytest.mark.parametrize(
    ("call", "where", "attributes", "error", "text"),
    [
        ("set", [[0, 0, 0]], {"colour": 1}, ValueError, "no attribute 'colour'"),
        ("set", [[0, 0, 0]], {"label": 256}, ValueError, "uint8 in this scene, which cannot hold 256"),
        ("set", [[0, 0, 0]], {"label": -1}, ValueError, "cannot hold -1"),
        ("set", [[0, 0, 0]], {"label": 1.5}, ValueError, "cannot hold 1.5"),
        ("set", [[0, 0, 0]], {"label": [[1, 2]]}, ValueError, "shape"),
        ("set", [[0.5, 0, 0]], {}, ValueError, "whole numbers"),
        ("set", [[2**40, 0, 0]], {}, ValueError, "the limit is"),
        ("set", [[2**63 - 1, 0, -(2**63)]], {}, ValueError, "the limit is"),
        ("set", EVERYTHING, {}, TypeError, "call fill"),
        ("erase", tcl.Points([[0, 0, 0]]), {}, TypeError, "not Points"),
        ("erase", [[0, 0]], {}, ValueError, r"\(n, 3\)"),
        ("fill", EVERYTHING, {}, ValueError, "the limit is"),
        ("fill", tcl.Sphere((1e30, 0, 0), 1), {}, ValueError, "too far"),
        ("fill", tcl.Sphere((0, 0, 0), 5e7), {}, tcl.SceneFileError, "voxels across"),
        ("fill", tcl.Sphere((0, 0, 0), 5), {"color": (300, 0, 0)}, ValueError, "0..255"),
        ("carve", [[0, 0, 0]], {}, TypeError, "call erase"),
        ("paint", EVERYTHING, {}, ValueError, "needs an attribute"),
    ],
)
def test_a_bad_edit_names_its_fault_and_changes_nothing(scene, model, call, where, attributes, error, text):
    with pytest.raises(error, match=text):
        getattr(scene, call)(where, **attributes)
    assert contents(scene._store) == model
    assert not scene.undo()


def test_edits_that_touch_nothing(scene, model):
    scene.set(np.empty((0, 3), int), color=RED)
    scene.erase([[2**63 - 1, 0, 0], [0, 0, 9], [-(2**63), 0, 0]])
    scene.fill(tcl.Box((3, 3, 3), (3, 9, 9)))
    scene.fill(tcl.Sphere((500, 500, 500), 0.6))
    scene.carve(tcl.Sphere((-500, 0, 0), 20))
    check(scene, model)


def test_a_read_only_scene_refuses_every_change(path, model):
    with tcl.open(path) as scene:
        for change in (lambda: scene.erase([0, 0, 5]), scene.undo, scene.save, scene.compact):
            with pytest.raises(tcl.SceneError, match="writable=True"):
                change()
