import shutil
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from reference import assert_same_hits

import treeletcl as tcl
from treeletcl.pool import staging
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.scene import transfers
from treeletcl.streaming import loading
from treeletcl.streaming.budget import Budget
from treeletcl.testing.streaming import audit
from treeletcl.tree.header import DATA_OFFSET


@pytest.fixture(scope="module")
def expected(world, rays):
    with tcl.open(world[0]) as scene:
        return scene.cast(*rays)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 70_000)
    staging._idle.cache_clear()
    yield
    staging._idle.cache_clear()


@pytest.fixture(params=["staged", "host copy"])
def either_way(request, monkeypatch, small_chunks):
    monkeypatch.setattr(loading, "_can_stage", lambda queue: request.param == "staged")
    monkeypatch.setattr(loading, "_THREAD_BYTES", 20_000)


@pytest.mark.parametrize("memory", [None, "200 KiB"])
@pytest.mark.parametrize("casts_first", [False, True])
def test_preload_fills_the_pool_once(world, rays, expected, either_way, memory, casts_first):
    with tcl.open(world[0], memory) as scene:
        scene.pool.trace = trace = []
        if casts_first:
            scene.cast(rays[0][:9], rays[1][:9])
        scene.preload()
        scene.preload()
        stats = scene.stats
        assert stats.loads == stats.resident_count == stats.slot_count == sum(map(len, trace))
        audit(scene._stream().cache)
        assert_same_hits(expected, scene.cast(*rays))
        assert memory or scene.stats.passes == stats.passes + 1
        audit(scene._stream().cache)


def test_a_preloaded_scene_takes_edits_and_an_edited_one_preloads(world, rays, tmp_path, either_way):
    path = shutil.copy(world[0], tmp_path / "copy.tlt")
    with tcl.open(path, writable=True) as scene:
        scene.preload()
        scene.carve(tcl.Sphere((0, 0, -70), 40))
        edited = scene.cast(*rays)
        audit(scene._stream().cache)
        scene.save()
    with tcl.open(path) as scene:
        scene.preload()
        assert_same_hits(edited, scene.cast(*rays))
        assert (scene.stats.loads, scene.stats.passes) == (scene.info.treelet_count, 1)


@pytest.mark.parametrize("treelet_bytes", [1024, 65536])
def test_damage_is_named_and_never_used(world, tmp_path, either_way, treelet_bytes):
    path, voxels, random = tmp_path / "a.tlt", world[1], np.random.default_rng(0)
    count = tcl.build(voxels, path, treelet_bytes=treelet_bytes).treelet_count
    sound = path.read_bytes()
    places = [
        (0, 0),
        (count - 1, 8),
        (count // 2, treelet_bytes - 1),
        random.integers((count, treelet_bytes)),
    ]
    for page, byte in places:
        data = bytearray(sound)
        data[DATA_OFFSET + page * treelet_bytes + byte] ^= 128
        path.write_bytes(data)
        with tcl.open(path) as scene:
            for call in (scene.preload, lambda scene=scene: scene.lookup(voxels.coords)):
                with pytest.raises(tcl.SceneFileError, match=f"damaged: treelet {page} fails its checksum"):
                    call()
            path.write_bytes(sound)
            np.testing.assert_array_equal(
                scene.lookup(voxels.coords[::9]).attributes["color"], voxels.attributes["color"][::9]
            )


@pytest.mark.parametrize("spacing", [1, 2])
def test_chunks_are_not_reused_while_the_device_is_busy(queue, keep_busy, either_way, spacing):
    loader, slots = loading.Loader(Budget(800, 1024), queue, "auto"), np.arange(400) * spacing
    for seed in range(2):  # The first round builds the kernel, which outlasts the busy spell.
        treelets = np.random.default_rng(seed).integers(0, 256, (400, 1024), np.uint8)
        keep_busy()
        loader.write(treelets, np.arange(400), slots)
        np.testing.assert_array_equal(loader.pool.read(slots, loading.STREAM), treelets)
    loader.close()


@pytest.mark.parametrize(("run", "delay", "is_slow"), [(1, 0, False), (1, 1e-3, True), (64, 0, True)])
def test_only_long_or_waiting_reads_are_shared_among_threads(monkeypatch, run, delay, is_slow):
    pages, clock = np.arange(640) + np.arange(640) // run, [0.0]
    monkeypatch.setattr(loading, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    assert loading._is_slow(lambda part, out: clock.append(delay), pages, 1024) == is_slow


def test_a_gpu_holds_no_host_copy_of_a_scene(world, rays, expected, queue, monkeypatch):
    if not loading._can_stage(queue):
        pytest.skip("it needs a device with its own memory, whose kernels can read the host's")
    monkeypatch.delattr(OpenCLBus, "host_buffer")
    with tcl.open(world[0], "200 KiB", queue) as scene:
        assert_same_hits(expected, scene.cast(*rays))


@pytest.mark.parametrize("size", [5, 70_000, 70_001, 333_333])
def test_rays_and_results_pass_through_chunks(queue, small_chunks, monkeypatch, size):
    monkeypatch.setattr(transfers, "_STAGE_BYTES", 1)
    monkeypatch.setattr(transfers, "_SHARE_BYTES", 9000)
    mover, data = transfers.Transfers(queue), np.random.default_rng(size).integers(0, 256, size, np.uint8)
    mover._is_unified = False
    buffer, on_device = mover.upload(0, data), np.empty_like(data)
    cl.enqueue_copy(queue, on_device, buffer)
    np.testing.assert_array_equal(on_device, data)
    np.testing.assert_array_equal(mover.download(buffer, size), data)
