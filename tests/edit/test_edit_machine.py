"""Edits, undo, queries, saves and reopening under the smallest pool, against a dictionary of voxels."""

import contextlib
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from edit_models import build_empty, build_hills, check, contents, edit_both, saved_contents
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from reference import check_hits

import treeletcl as tcl
from treeletcl.streaming.budget import Budget, least_slots
from treeletcl.tree.layout import MAX_DEPTH

TINY = Budget(least_slots(MAX_DEPTH), 1024).total_bytes

points = st.tuples(*[st.integers(-20, 50)] * 3).map(np.array)
colors = st.sampled_from([(200, 30, 30), (30, 30, 200)])
labels = st.integers(0, 1).map(np.uint8)
boxes = st.builds(lambda low, size: tcl.Box(low, low + size), points, st.tuples(*[st.integers(0, 18)] * 3))
spheres = st.builds(
    tcl.Sphere, points.map(lambda p: p * (1, 1, 0.25)), st.integers(0, 40).map(lambda r: r / 4)
)
shapes = boxes | spheres
randoms = st.integers(0, 2**16).map(np.random.default_rng)


def check_queries(scene, model, random, count=8):
    """Look up and shoot at some of the voxels, and at what lies beside them."""
    voxels = np.array(list(model)).reshape(-1, 3)
    near = voxels[random.integers(len(voxels), size=40)] if model else np.zeros((40, 3), int)
    near[::2] += random.integers(-1, 2, (20, 3))

    def values(found):
        rows = np.column_stack([found.attributes["color"], found.attributes["label"]])
        return [bytes(row) if hit else None for hit, row in zip(found.hit, rows, strict=True)]

    origins = near[:count] + random.normal(0, 30, (count, 3))
    directions = near[:count] + random.random((count, 3)) - origins
    hits, found = scene.cast(origins, directions), scene.lookup(near)
    check_hits(voxels, origins, directions, hits)
    if model:
        assert values(found) == [model.get(voxel) for voxel in map(tuple, near.tolist())]
        hit_voxels = map(tuple, hits.voxel.tolist())
        assert values(hits) == [
            model[v] if hit else None for hit, v in zip(hits.hit, hit_voxels, strict=True)
        ]
    else:
        assert not found.hit.any()


class EditMachine(RuleBasedStateMachine):
    scene = None

    @initialize(size=st.sampled_from([0, 48, 80]))
    def build(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / "scene.tlt"
        self.saved = build_hills(self.path, size) if size else build_empty(self.path) and {}
        self.open()

    def open(self):
        self.scene = tcl.open(self.path, TINY, writable=True)
        self.past, self.model, self.future = [], self.saved, []

    def edit(self, call, where, **attributes):
        self.past, self.future = [*self.past, self.model], []
        self.model = edit_both(self.scene, self.model, call, where, **attributes)
        check_queries(self.scene, self.model, np.random.default_rng(len(self.model)), count=2)

    @rule(shape=shapes, color=colors, label=labels)
    def fill(self, shape, color, label):
        self.edit("fill", shape, color=color, label=label)

    @rule(shape=shapes)
    def carve(self, shape):
        self.edit("carve", shape)

    @rule(
        shape=shapes,
        attributes=st.fixed_dictionaries({"color": colors}) | st.fixed_dictionaries({"label": labels}),
    )
    def paint(self, shape, attributes):
        self.edit("paint", shape, **attributes)

    @rule(
        center=points,
        count=st.sampled_from([1, 3, 700]),
        spread=st.sampled_from([2, 9, 3000]),
        random=randoms,
    )
    def set(self, center, count, spread, random):
        coords = center + random.integers(-spread, spread, (count, 3))
        self.edit("set", coords, color=random.integers(0, 256, (count, 3)), label=np.uint8(1))

    @precondition(lambda self: self.model)
    @rule(share=st.sampled_from([0.001, 0.5, 1]), random=randoms)
    def erase(self, share, random):
        self.edit("erase", random.permutation(list(self.model))[: 1 + int(share * len(self.model))])

    @rule(
        edits=st.lists(
            st.tuples(st.sampled_from(["fill", "carve", "paint"]), shapes, labels), min_size=1, max_size=6
        ),
        looks=st.booleans(),
        fails=st.booleans(),
    )
    def batch(self, edits, looks, fails):
        model = self.model
        with contextlib.suppress(KeyError), self.scene.batch():
            for index, (call, shape, label) in enumerate(edits):
                attributes = {} if call == "carve" else {"color": (index, 0, 0), "label": label}
                model = edit_both(self.scene, model, call, shape, **attributes)
                if looks and not index:
                    check_queries(self.scene, model, np.random.default_rng(0), count=2)
            if fails:
                raise KeyError
            self.past, self.model, self.future = [*self.past, self.model], model, []

    @rule()
    def revert(self):
        self.scene.revert()
        self.past, self.model, self.future = [*self.past, self.model], self.saved, []

    @rule()
    def undo(self):
        assert self.scene.undo() == bool(self.past)
        if self.past:
            self.future.append(self.model)
            self.model = self.past.pop()

    @rule()
    def redo(self):
        assert self.scene.redo() == bool(self.future)
        if self.future:
            self.past.append(self.model)
            self.model = self.future.pop()

    @rule(random=randoms)
    def query(self, random):
        check_queries(self.scene, self.model, random)
        assert self.scene.stats.device_bytes <= TINY

    @rule(call=st.sampled_from(["save", "compact"]))
    def save(self, call):
        getattr(self.scene, call)()
        self.saved = self.model
        assert saved_contents(self.path) == self.model

    @rule(keep=st.booleans())
    def reopen(self, keep):
        check(self.scene, self.model)
        self.saved = self.model if keep else self.saved
        if not keep:
            self.scene.revert()
        self.scene.close()
        self.open()

    def teardown(self):
        if self.scene:
            with self.folder, self.scene:
                check(self.scene, self.model)
                check_queries(self.scene, self.model, np.random.default_rng(0))


TestEditMachine = EditMachine.TestCase
TestEditMachine.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=30)


def test_an_edit_uploads_only_its_own_treelets(tmp_path):
    model = build_hills(tmp_path / "scene.tlt", size=200)
    with tcl.open(tmp_path / "scene.tlt", writable=True) as scene:
        scene.preload()
        before = scene.stats.loads
        model = edit_both(scene, model, "set", [[100, 100, 30]], label=7)
        loads = scene.stats.loads
        assert 0 < loads - before <= 4 * scene.info.depth < scene.info.treelet_count / 10
        assert scene.lookup(list(model)).hit.all()
        assert scene.stats.loads == loads


def interrupted(work, line):
    """Run `work` with Ctrl-C pressed as it reaches its nth line of the package; tell if it got that far."""
    package, remaining = str(Path(tcl.__file__).parent), line

    def trace(frame, event, _):
        nonlocal remaining
        if not frame.f_code.co_filename.startswith(package):
            return None
        remaining -= event == "line"
        if remaining == 0:
            remaining = -1
            signal.raise_signal(signal.SIGINT)
        return trace

    earlier, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
        signal.signal(signal.SIGINT, handler)
    return False


@pytest.mark.parametrize(("call", "stride"), [("fill", 67), ("undo", 2), ("save", 9), ("compact", 11)])
def test_ctrl_c_anywhere_leaves_the_state_before_or_after(tmp_path, call, stride):
    path, ball, random = tmp_path / "scene.tlt", tcl.Sphere((2, 2, 2), 4), np.random.default_rng(0)
    model = build_hills(path, size=24)
    with tcl.open(path, TINY, writable=True) as scene:
        for line in range(1, 10**5, stride):
            on_disk, before = saved_contents(path), model
            after = edit_both(scene, model, "fill", ball, color=random.integers(0, 256, 3))
            if call == "fill":
                before, after = after, edit_both(scene, after, "fill", ball, label=9)
                scene.undo()
            arguments = ((ball,), {"label": 9}) if call == "fill" else ((), {})
            was_interrupted = interrupted(lambda a=arguments: getattr(scene, call)(*a[0], **a[1]), line)
            model = contents(scene._store)
            assert model in ([before, after] if call in ("fill", "undo") else [after])
            assert saved_contents(path) in (on_disk, after)
            check_queries(scene, model, random, count=1)
            if not was_interrupted:
                break
        assert line > 10 * stride
        check(scene, model)
    assert saved_contents(path) == model
