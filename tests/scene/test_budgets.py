import re

import numpy as np
import pytest
from reference import assert_same_hits

import treeletcl as tcl
from treeletcl.streaming import budget, table
from treeletcl.testing import fuzz_streaming
from treeletcl.testing.streaming import audit


def least_budget(path, **options):
    with pytest.raises(tcl.TreeletError, match="too small") as refusal:
        tcl.open(path, 1000, **options)
    return int(re.search(r"least that works is (\d+)", str(refusal.value))[1])


def test_the_budget_never_changes_an_answer(world, rays):
    path, voxels = world
    with tcl.open(path) as scene:
        expected = scene.cast(*rays)
        assert scene.stats.evictions == 0
    for memory in (least_budget(path), path.stat().st_size // 50, path.stat().st_size // 4):
        with tcl.open(path, memory) as scene:
            assert_same_hits(expected, scene.cast(*rays))
            np.testing.assert_array_equal(scene.occluded(*rays), expected.hit)
            found = scene.lookup(voxels.coords[::50])
            np.testing.assert_array_equal(found.attributes["color"], voxels.attributes["color"][::50])
            assert scene.stats.evictions > 0
            assert 0.8 * memory < scene.stats.device_bytes <= memory
            audit(scene)


def test_the_least_budget_is_the_least(world):
    with pytest.raises(tcl.SceneError, match="too small"):
        tcl.open(world[0], least_budget(world[0]) - 1)


@pytest.mark.parametrize("upload", tcl.UPLOAD_STRATEGIES)
def test_every_strategy_streams(world, rays, upload):
    with tcl.open(world[0]) as whole, tcl.open(world[0], "100 KiB", upload=upload) as scene:
        assert_same_hits(whole.cast(*rays), scene.cast(*rays))
        assert scene.stats.device_bytes <= 100 << 10


def test_requests_survive_a_list_that_overflows(world, rays, monkeypatch):
    with tcl.open(world[0]) as scene:
        expected = scene.cast(*rays)
    monkeypatch.setattr(budget.Budget, "request_capacity", 2)
    with tcl.open(world[0]) as scene:
        assert_same_hits(expected, scene.cast(*rays))
        assert scene.stats.passes > 50
        audit(scene)


def test_only_what_rays_need_is_loaded(world, rays):
    with tcl.open(world[0]) as scene:
        assert scene.stats.loads == 0
        scene.cast((0.5, 0.5, 500), (0, 0, -1))
        assert 0 < scene.stats.loads < 15
        scene.occluded(*rays)
        without_values = scene.stats.loads
        scene.cast(*rays)
        assert scene.stats.loads > 1.3 * without_values
        scene.preload()
        assert scene.stats.loads == scene.stats.resident_count == scene.info.treelet_count
        passes = scene.stats.passes
        scene.cast(*rays)
        assert scene.stats.passes == passes + 1


def test_what_is_in_use_stays_resident(world):
    path, voxels = world
    with tcl.open(path, "40 KiB") as scene:
        scene.lookup(voxels.coords[:1])
        for probe in voxels.coords[::400]:
            scene.lookup(probe)
            loads = scene.stats.loads
            scene.lookup(voxels.coords[:1])
            assert scene.stats.loads == loads
        assert scene.stats.evictions > 100


def test_a_budget_beyond_the_device_works(world, rays):
    with tcl.open(world[0]) as scene, tcl.open(world[0], "4 TiB") as lavish:
        assert_same_hits(scene.cast(*rays), lavish.cast(*rays))


class MostRecentlyUsed:
    def rank(self, candidates):
        return -candidates.last_used


@pytest.mark.parametrize("eviction", [tcl.LeastRecentlyUsed, MostRecentlyUsed])
def test_random_rays_cameras_and_budgets(eviction):
    fuzz_streaming(eviction, examples=6)


def test_a_policy_sees_the_box_of_each_treelet(tmp_path):
    """Two clusters lie far apart. With only one in use so far, no leaf's box may reach the other."""
    near = np.random.default_rng(0).integers(0, 60, (20_000, 3))
    grid, seen = tcl.VoxelGrid((100, 0, 0), 0.5), []
    tcl.build(
        tcl.Voxels(np.vstack([near, near + 4096]), grid, value=np.random.default_rng(1).random((40_000, 2))),
        tmp_path / "a.tlt",
        treelet_bytes=1024,
    )

    class Looking:
        def rank(self, candidates):
            seen.append(candidates.boxes[candidates.level == 0])
            return candidates.last_used

    with tcl.open(tmp_path / "a.tlt", "20 KiB", eviction=Looking()) as scene:
        scene.lookup(near[near.max(axis=1) < 32])
    boxes = np.concatenate(seen)
    assert len(boxes) > 10
    assert (boxes[:, 0] >= (100, 0, 0)).all()
    assert (boxes[:, 1] <= (130, 30, 30)).all()
    assert 0 < np.median(np.prod(boxes[:, 1] - boxes[:, 0], axis=1)) < 30**3 / 20


def test_a_policy_that_changes_its_candidates_changes_no_answer(world, rays):
    class Meddling:
        def rank(self, candidates):
            candidates.slots.flags.writeable = True
            candidates.slots[:] = candidates.slots[::-1] + 1
            return candidates.last_used

    with tcl.open(world[0]) as whole, tcl.open(world[0], "60 KiB", eviction=Meddling()) as scene:
        assert_same_hits(whole.cast(*rays), scene.cast(*rays))
        audit(scene)


def test_the_machine_catches_a_link_left_to_an_evicted_treelet(monkeypatch):
    monkeypatch.setattr(table, "UNLINK", 0)
    with pytest.raises((AssertionError, tcl.TreeletError)):
        fuzz_streaming(examples=10)


def test_a_frame_counts_the_root_once(tmp_path):
    tcl.build(tcl.Voxels([(0, 0, 0), (9, 9, 9)]), tmp_path / "a.tlt")
    with tcl.open(tmp_path / "a.tlt") as scene:
        assert scene.info.treelet_count == 1
        source = """
        #include "treeletcl.h"
        kernel void one_ray(TCL_PARAMS)
        {
            TCL_BEGIN(task);
            tcl_ray ray = tcl_make_ray(tcl_point_at((int3)0, (float3)0.5f), (float3)1.0f);
            tcl_occluded(&task, &ray);
        }"""
        trace = scene.kernel(source, "one_ray")
        with scene.streaming() as frame:
            trace(1)
        assert frame.demand.used_count == 1
