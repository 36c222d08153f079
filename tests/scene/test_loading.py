import shutil

import numpy as np
import pytest
from reference import assert_same_hits

import treeletcl as tcl
from treeletcl import system
from treeletcl.pool import merge_ranges
from treeletcl.testing.streaming import audit
from treeletcl.tree.header import DATA_OFFSET


@pytest.fixture(scope="module")
def expected(world, rays):
    with tcl.open(world[0]) as scene:
        return scene.cast(*rays)


@pytest.fixture(params=["auto", "direct", "ranges"])
def upload(request):
    return request.param


@pytest.mark.parametrize("memory", [None, "200 KiB"])
@pytest.mark.parametrize("casts_first", [False, True])
def test_preload_fills_the_pool_once(world, rays, expected, upload, memory, casts_first):
    with tcl.open(world[0], memory, upload=upload) as scene:
        scene.pool.trace = trace = []
        if casts_first:
            scene.cast(rays[0][:9], rays[1][:9])
        scene.preload()
        scene.preload()
        stats = scene.stats
        assert stats.loads == stats.resident_count == stats.slot_count == sum(map(len, trace))
        audit(scene)
        assert_same_hits(expected, scene.cast(*rays))
        assert memory or scene.stats.passes == stats.passes + 1
        audit(scene)


def test_a_preloaded_scene_takes_edits_and_an_edited_one_preloads(world, rays, tmp_path, upload):
    path = shutil.copy(world[0], tmp_path / "copy.tlt")
    with tcl.open(path, upload=upload, writable=True) as scene:
        scene.preload()
        scene.carve(tcl.Sphere((0, 0, -70), 40))
        edited = scene.cast(*rays)
        audit(scene)
        scene.save()
    with tcl.open(path, upload=upload) as scene:
        scene.preload()
        assert_same_hits(edited, scene.cast(*rays))
        assert (scene.stats.loads, scene.stats.passes) == (scene.info.treelet_count, 1)


@pytest.mark.parametrize("treelet_bytes", [1024, 65536])
def test_damage_is_named_and_never_used(world, tmp_path, upload, treelet_bytes):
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
        with tcl.open(path, upload=upload) as scene:
            for call in (scene.preload, lambda scene=scene: scene.lookup(voxels.coords)):
                with pytest.raises(tcl.SceneFileError, match=f"damaged: treelet {page} fails its checksum"):
                    call()
            path.write_bytes(sound)
            np.testing.assert_array_equal(
                scene.lookup(voxels.coords[::9]).attributes["color"], voxels.attributes["color"][::9]
            )


def test_a_strategy_of_your_own_sees_all_of_a_scenes_uploads(world, rays, expected):
    counts = []

    class Spy:
        def upload(self, upload):
            counts.append(len(upload.slots))
            for start, stop in merge_ranges(upload.slots):
                (stream,) = upload.streams
                upload.bus.write(stream.buffer, start * stream.slot_bytes, stream.host[start:stop])

    with tcl.open(world[0], "200 KiB", upload=Spy) as scene:
        renderer = tcl.Renderer(scene, (64, 48), samples=1)
        while not renderer.step(tcl.Camera.framing(scene)).settled:
            pass
        assert_same_hits(expected, scene.cast(*rays))
        assert sum(counts) == scene.stats.loads > scene.stats.slot_count


@pytest.mark.parametrize("share", [0.3, 1.1])
def test_an_edit_frees_what_it_replaces_and_keeps_the_rest(world, rays, tmp_path, share):
    path = shutil.copy(world[0], tmp_path / "copy.tlt")
    with tcl.open(path, int(path.stat().st_size * share) + 20_000, writable=True) as scene:
        scene.preload()
        for index in range(12):
            before = scene.stats
            if index % 4 == 2:
                scene.undo()
            elif index % 4 == 3:
                scene.save()
            else:
                scene.paint(tcl.Sphere(world[1].coords[index * 7000], 6), color=(index, 0, 0))
            audit(scene)
            assert scene.stats.evictions == 0
            assert scene.stats.loads - before.loads < 40
            assert scene.stats.resident_count > before.resident_count - 10
            assert share < 1 or scene.stats.resident_count == scene.info.treelet_count
        scene.carve(tcl.Box((-np.inf,) * 3, (np.inf, np.inf, 100)))
        audit(scene)
        assert scene.stats.resident_count <= scene.info.treelet_count < 40


def test_a_file_system_that_gives_short_reads(world, rays, expected, monkeypatch):
    read = system.native.read
    monkeypatch.setattr(system.native, "read", lambda file, out, at: read(file, out[:700], at))
    with tcl.open(world[0]) as scene:
        assert_same_hits(expected, scene.cast(*rays))
        assert len(scene.voxels()) == len(world[1])
