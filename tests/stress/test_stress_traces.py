"""Recording, trace files, and the comparisons of eviction policies and allocators."""

import functools
import itertools
import json

import numpy as np
import pyopencl.array
import pytest

import treeletcl as tcl
from treeletcl.pool import LowestFirst
from treeletcl.stress import Trace, compare_allocators, compare_policies, record, run_stress
from treeletcl.stress.policies import optimal_load_count
from treeletcl.stress.trace import USE, PoolCall, Step

TOUCH = """
#include "pagecache.h"
kernel void touch(TCL_CACHE_PARAMS, global const uint *pages)
{
    TCL_CACHE_BEGIN(cache);
    tcl_page(&cache, pages[get_global_id(0)]);
}
"""


class NewestFirst:
    def rank(self, candidates):
        return -candidates.last_used * 2**20 - candidates.pages


def cache_of(queue, slot_count, **options):
    return tcl.PageCache(
        lambda pages, rows: None, 40, {"a": 8}, queue=queue, slot_count=slot_count, **options
    )


def plain(trace):
    return [(name, slots.tolist(), streams, number) for name, slots, streams, number in trace.calls]


@pytest.fixture
def pool_trace(queue, tmp_path):
    with tcl.SlotPool(16, {"a": 6, "b": 64}, queue, kernels_store=False) as pool:
        pool.write(pool.allocate(4)[:1], a=bytes(6))
        with record(pool, tmp_path / "pool.trace"):
            pool.allocate(6, contiguous=True)
            pool.write([7, 2, 5], b=bytes(192))
            pool.free([5])
            pool.fill([9, 8], lambda part, rows: None, "a")
            pool.flush(budget=70)
            pool.send([3], pool.stage(1))
            with pool.edit([1], "a"):
                pass
            pool.flush()
            pool.flush()
            pool.write([4], a=bytes(6))
        pool.flush()
    return tmp_path / "pool.trace"


def test_a_pools_calls_are_recorded_and_replayed(pool_trace, queue):
    trace = Trace.load(pool_trace)
    assert (trace.slot_count, trace.streams, trace.kernels_store) == (16, {"a": 6, "b": 64}, False)
    assert plain(trace) == [
        ("allocate", [0, 1, 2, 3], (), None),
        ("write", [0], ("a",), None),
        ("allocate", [4, 5, 6, 7, 8, 9], (), 1),
        ("write", [7, 2, 5], ("b",), None),
        ("free", [5], (), None),
        ("fill", [9, 8], ("a",), None),
        ("flush", [0, 2], (), 70),
        ("send", [3], ("a", "b"), None),
        ("write", [1], ("a",), None),
        ("flush", [1, 7], (), None),
        ("write", [4], ("a",), None),
    ]
    for kernels_store in (None, True):
        report = run_stress(trace=pool_trace, kernels_store=kernels_store, repeats=1, queue=queue)
        assert {(len(case.upload_seconds), case.wrong_bytes) for case in report.cases} == {(4, 0)}


def test_recording_refuses_early_and_saves_on_an_error(queue, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with tcl.SlotPool(4, {"a": 4}, queue) as pool:
        with pytest.raises(ValueError, match="not an earlier trace"), record(pool, tmp_path / "notes"):
            pytest.fail("the block ran")
        with pytest.raises(TypeError, match="takes a SlotPool"), record([]):
            pass
        with pytest.raises(tcl.PoolError, match="already"), record(pool, tmp_path / "t"), record(pool):
            pass
    assert Trace.load(tmp_path / "t").slot_count == 4


def test_a_damaged_file_is_refused_or_unchanged(pool_trace, tmp_path):
    data, whole, path = pool_trace.read_bytes(), plain(Trace.load(pool_trace)), tmp_path / "bad.trace"
    flipped = [data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :] for at in range(0, len(data), 7)]
    refusals = []
    for damaged in [b"", b"ply\n", data[:-30], data[:100], *flipped]:
        path.write_bytes(damaged)
        try:
            assert plain(Trace.load(path)) == whole
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > len(flipped) / 2
    assert all(str(path) in refusal for refusal in refusals)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": np.array([None])}, "allow_pickle=False"),
        ({"slots": np.arange(3)}, "don't add up"),
        ({"calls": np.zeros((2, 4))}, "calls are float64"),
        ({"treeletcl_trace": np.frombuffer(json.dumps({"format": 2}).encode(), "u1")}, "upgrade treeletcl"),
    ],
)
def test_a_forged_file_is_refused(pool_trace, change, message):
    with np.load(pool_trace) as archive:
        arrays = dict(archive) | change
    with pool_trace.open("wb") as file:
        np.savez(file, **arrays)
    with pytest.raises(ValueError, match=message):
        Trace.load(pool_trace)


@pytest.mark.parametrize("call", [("free", [3]), ("write", [0], ("c",)), ("flush", [-1]), ("flush", [0, 0])])
def test_an_impossible_call_is_refused(tmp_path, call):
    calls = PoolCall("allocate", np.arange(2)), PoolCall(call[0], np.array(call[1]), *call[2:])
    Trace(4, {"a": 4}, calls).save(tmp_path / "t")
    with pytest.raises(ValueError, match="call 1"):
        Trace.load(tmp_path / "t")


def steps_of(sets):
    steps = [Step(1, np.empty(0, USE))]
    for time, (pages, is_drop) in enumerate(sets, 2):
        steps.append(Step(time, np.array([(page, -1, 0, time) for page in pages], USE), is_drop))
    return tuple(steps)


def test_the_textbook_reference_string(queue):
    pages = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]

    class FirstIn:
        def rank(self, candidates):
            return candidates.loaded_at

    trace = Trace(3, {"a": 4}, (), steps=steps_of([([page], False) for page in pages]))
    results = compare_policies(trace, [FirstIn], queue=queue)
    assert [(each.load_count, each.optimal_load_count) for each in results] == [(12, 9), (15, 9)]


@pytest.mark.parametrize("seed", range(20))
def test_the_optimum_is_that_of_trying_every_choice(seed):
    random = np.random.default_rng(seed)
    sets = [
        (random.choice(7, random.integers(1, 4), False).tolist(), random.random() < 0.1) for _ in range(14)
    ]

    @functools.cache
    def fewest(at, resident):
        if at == len(sets):
            return 0
        pages, is_drop = frozenset(sets[at][0]), sets[at][1]
        if is_drop:
            return fewest(at + 1, resident - pages)
        kept = itertools.combinations(resident - pages, min(len(resident - pages), 4 - len(pages)))
        return len(pages - resident) + min(fewest(at + 1, pages.union(some)) for some in kept)

    assert optimal_load_count(steps_of(sets), 4) == fewest(0, frozenset())


def test_a_replay_predicts_the_loads_of_a_real_cache(queue):
    def run(policy):
        random = np.random.default_rng(0)
        with cache_of(queue, 12, eviction=policy) as cache, record(cache) as recording:
            cache.pin([39])
            for frame in range(60):
                cache.require([frame % 15])
                if frame % 20 == 10:
                    cache.invalidate([*random.integers(0, 15, 3), 39])
            assert recording.trace.load_count == cache.stats.loads
            return recording.trace, cache.stats.loads

    (trace, by_default), (_, by_newest) = run(None), run(NewestFirst())
    default, newest = compare_policies(trace, [NewestFirst], queue=queue)
    assert (default.load_count, newest.load_count) == (by_default, by_newest)
    assert default.optimal_load_count <= by_newest < by_default


def test_the_pages_that_kernels_use_are_recorded(queue):
    with cache_of(queue, 8) as cache:
        cache.require([1, 2, 3])
        touch = cache.kernel(TOUCH, "touch")
        with record(cache) as recording:
            for pages in ([2, 9], [9, 1]):
                touch(2, pyopencl.array.to_device(queue, np.uint32(pages)))
                cache.serve()
        assert cache.recorder is None
    steps = [sorted(step.uses["page"].tolist()) for step in recording.trace.steps]
    assert steps == [[1, 2, 3], [2], [9], [1, 9]]


def test_policies_see_a_scenes_levels_and_boxes_and_only_its_leaves(queue, tmp_path):
    dust = np.random.default_rng(0).integers(0, 500, (20_000, 3))
    tcl.build(tcl.Voxels(dust), tmp_path / "dust.tlt", treelet_bytes=1024)

    class Watcher(tcl.LeastRecentlyUsed):
        def __init__(self):
            self.facts, self.offers = {}, []

        def rank(self, candidates):
            facts = zip(candidates.level.tolist(), candidates.boxes.tolist(), strict=True)
            self.facts.update(zip(candidates.pages.tolist(), facts, strict=True))
            self.offers.append(set(candidates.pages.tolist()))
            return super().rank(candidates)

    live, replayed = Watcher(), Watcher()
    with tcl.open(tmp_path / "dust.tlt", "96 KiB", queue=queue, eviction=live) as scene:
        with record(scene, tmp_path / "scene.trace"):
            for part in [*np.split(dust[dust[:, 0].argsort()], 10)] * 2:
                assert scene.lookup(part[::8]).hit.all()
        loads = scene.stats.loads
    trace = Trace.load(tmp_path / "scene.trace")
    default, watched = compare_policies(trace, [replayed], queue=queue)
    assert default.optimal_load_count < watched.load_count == pytest.approx(loads, rel=0.05)
    shared = live.facts.keys() & replayed.facts.keys()
    assert len(shared) > 50
    assert all(live.facts[page] == replayed.facts[page] for page in shared)
    parents = {page: parent for step in trace.steps for page, parent, *_ in step.uses.tolist()}
    assert not any(parents[page] in offer for offer in replayed.offers for page in offer)


def test_allocators_are_compared(pool_trace):
    class EveryOther:
        def __init__(self, slot_count):
            self.slots = [*range(0, slot_count, 2), *range(1, slot_count, 2)]

        def allocate(self, count):
            taken, self.slots = self.slots[:count], self.slots[count:]
            return taken

        def free(self, slots):
            self.slots += slots.tolist()

    slots = np.arange(4)
    trace = Trace(8, {"a": 4}, (PoolCall("allocate", slots), PoolCall("fill", slots, ("a",))))
    figures = [
        (a.ranges_per_upload, a.fragmentation) for a in compare_allocators(trace, [LowestFirst, EveryOther])
    ]
    assert figures == [(1, 0), (4, 0.75)]
    default, other = compare_allocators(pool_trace, [EveryOther])
    assert default.failure is None
    assert "at call 2 of 11" in other.failure
    with pytest.raises(ValueError, match="has no pages"):
        compare_policies(trace)
