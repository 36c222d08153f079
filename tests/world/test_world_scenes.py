"""Adding, moving, editing and removing a world's scenes, and what is refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from world_cases import assert_agrees, matrix, one_by_one, random_transform, rays_at

import treeletcl as tcl
from treeletcl.streaming.budget import Budget, least_slots
from treeletcl.tree.header import DATA_OFFSET
from treeletcl.world import forest
from treeletcl.world.top_tree import table_bytes

DOT = tcl.Voxels([(0, 0, 0)])
DOWN = (0, 0, -1)


def with_entry(row, column, value):
    result = np.eye(4)
    result[row, column] = value
    return result


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (with_entry(1, 1, 0), "singular"),
        (matrix(np.arange(1, 10).reshape(3, 3) / 10), "singular"),
        (with_entry(2, 2, 1e-9), "squeezes"),
        (with_entry(0, 3, np.nan), "not finite"),
        (with_entry(0, 1, np.inf), "not finite"),
        (with_entry(3, 0, 5), "translation in its last column"),
        (np.eye(3), "shape"),
    ],
)
def test_a_bad_transform_is_refused_and_changes_nothing(transform, message):
    with tcl.World() as world:
        dots = world.add_many(DOT, [np.eye(4), matrix(shift=(5, 0, 0))])
        with pytest.raises(ValueError, match=message):
            world.add(DOT, transform)
        with pytest.raises(ValueError, match=message):
            dots[1].transform = transform
        if len(transform) == 4:
            with pytest.raises(ValueError, match=rf"transforms\[1\].*{message}"):
                dots.transforms = [matrix(shift=(9, 9, 9)), transform]
        np.testing.assert_array_equal(dots.transforms, [np.eye(4), matrix(shift=(5, 0, 0))])
        assert world.instance_count == 2


def test_handles_know_when_their_instance_is_gone():
    with tcl.World() as world, tcl.World() as other:
        assert world.cast((0.5, 0.5, 9), DOWN).instance.tolist() == [-1]
        first, second = world.add(DOT), world.add(DOT, matrix(shift=(0, 0, 2)))
        with pytest.raises(ValueError, match="read-only"):
            first.transform[0, 3] = 1
        world.remove(first)
        third = world.add(DOT, matrix(shift=(0, 0, 4)))
        assert (third.index, second.index) == (0, 1)
        for call in (lambda: world.remove(first), lambda: setattr(first, "transform", np.eye(4))):
            with pytest.raises(ValueError, match="was removed"):
                call()
        with pytest.raises(ValueError, match="another world"):
            other.remove(second)
        with pytest.raises(ValueError, match="no instance -1"):
            world.remove([1, -1])
        world.move([second, third], [matrix(shift=(0, 0, 6)), np.eye(4)])
        assert world.cast((0.5, 0.5, 9), DOWN).t.tolist() == [2]
        np.testing.assert_array_equal(world.info.bounds, [(0, 0, 0), (1, 1, 7)])
        with world.streaming(), pytest.raises(ValueError, match="cannot change the world"):
            world.remove(second)
        world.remove([second, third])
        assert not world.cast((0.5, 0.5, 9), DOWN).hit.any()
    with pytest.raises(tcl.SceneError, match="closed"):
        world.add(DOT)


def test_a_world_that_float64_cannot_resolve_is_refused_until_it_is_mended():
    with tcl.World() as world:
        dot = world.add(DOT, matrix(shift=(1e18, 0, 0)))
        with pytest.raises(tcl.SceneError, match="instance 0 has voxels of 1"):
            world.cast((0, 0, 0), DOWN)
        dot.transform = np.eye(4)
        assert world.cast((0.5, 0.5, 9), DOWN).hit.all()


def test_too_small_a_budget_gives_the_least_that_works(scenes):
    with tcl.World("8 KiB") as world:
        with pytest.raises(tcl.SceneError, match=r"least that works is (\d+)") as error:
            world.add(scenes[2].path)
        assert not world.instance_count
    with tcl.World(int(error.value.args[0].split("works is ")[1].split()[0])) as world:
        world.add(scenes[2].path)
        world.preload()
        assert world.stats.resident_count == scenes[2].info.treelet_count + 1


def test_instances_take_their_memory_from_the_budget(scenes):
    budget = 200_000
    with tcl.World(budget) as world:
        world.add(scenes[0].path)
        depth, slot_count = world.cast((0.5, 0.5, 99), DOWN).t, world.stats.slot_count
        far = np.tile(matrix(shift=(0, 0, -500)), (200, 1, 1))
        world.add_many(scenes[0].path, far)
        assert world.cast((0.5, 0.5, 99), DOWN).t == depth
        assert world.stats.slot_count < slot_count / 3
        streamer = world._device.streamer()
        buffers = *streamer._top._buffers._buffers.values(), streamer._models_buffer
        assert (
            sum(buffer.size for buffer in buffers) + world.pool.device_bytes
            < world.stats.device_bytes
            <= budget
        )
        with pytest.raises(tcl.SceneError, match="least that works"):
            world.add_many(scenes[0].path, far)
        assert world.instance_count == 201


def test_instances_share_their_treelets_and_built_files_go_with_them(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    tcl.export(
        tcl.build(tcl.Voxels([(0, 0, 0), (0, 0, 3)], color=(9, 80, 200)), tmp_path / "a.tlt").path,
        tmp_path / "a.vox",
    )
    with tcl.World() as world:
        added = [
            world.add(source, matrix(shift=(9 * x, 0, 0)))
            for x, source in enumerate([tmp_path / "a.vox", tcl.Voxels([(1, 1, 1)])] * 3)
        ]
        world.preload()
        assert world.stats.resident_count == 3
        assert len(list(tmp_path.glob("treeletcl-*/*.tlt"))) == 2
        world.remove(added[1::2])
        assert len(list(tmp_path.glob("treeletcl-*/*.tlt"))) == 1
        assert (added[0].info.voxel_count, world.info.voxel_count) == (2, 6)
    assert not list(tmp_path.glob("treeletcl-*"))


@pytest.fixture(scope="module")
def tile(tmp_path_factory):
    coords = np.argwhere(np.ones((32, 32, 1)))
    voxels = tcl.Voxels(coords, tcl.VoxelGrid((500_000, 5_000_000, 0), 0.25, "z"))
    return tcl.build(voxels, tmp_path_factory.mktemp("tile") / "tile.tlt", treelet_bytes=1024).path


def test_a_thousand_tiles_work_in_a_small_pool_with_few_open_files(tile, tmp_path):
    shifts = np.argwhere(np.ones((40, 25, 1))) * 8.0
    descriptors = Path("/proc/self/fd")
    open_before = len(list(descriptors.iterdir())) if descriptors.exists() else 0
    with tcl.World(65_536 + table_bytes(1000, 1000)) as world:
        for index, shift in enumerate(shifts):
            world.add(shutil.copy(tile, tmp_path / f"{index}.tlt"), matrix(shift=shift))
        assert not world.stats.loads
        hits = world.cast(shifts + np.array([500_001.3, 5_000_007.9, 5]), DOWN)
        np.testing.assert_array_equal(hits.instance, np.arange(1000))
        assert (hits.voxel == (5, 31, 0)).all()
        assert world.stats.slot_count < 64
        assert not open_before or len(list(descriptors.iterdir())) < open_before + 60

        Path(shutil.copy(tile, tmp_path / "new.tlt")).replace(tmp_path / "500.tlt")
        world.cast(shifts[:100] + np.array([500_001.3, 5_000_007.9, 5]), DOWN)
        with pytest.raises(tcl.SceneFileError, match=r"500\.tlt was replaced"):
            world.cast(shifts + np.array([500_006.3, 5_000_000.9, 5]), DOWN)


def test_a_damaged_scene_is_named_and_the_rest_goes_on(tile, scenes, tmp_path):
    data = bytearray(tile.read_bytes())
    data[DATA_OFFSET + 100 :: 1024] = bytes(byte ^ 1 for byte in data[DATA_OFFSET + 100 :: 1024])
    (tmp_path / "bad.tlt").write_bytes(data)
    with tcl.World() as world:
        world.add(scenes[3].path)
        bad = world.add(tmp_path / "bad.tlt")
        with pytest.raises(tcl.SceneFileError, match=r"bad\.tlt is damaged: treelet \d "):
            world.cast((500_001, 5_000_001, 5), DOWN)
        world.remove(bad)
        assert world.cast((0.5, 0.5, 99), DOWN).hit.all()


@pytest.mark.parametrize("memory", [None, Budget(least_slots(15), 2048).total_bytes + table_bytes(8, 8)])
def test_a_world_follows_the_edits_of_its_scenes(scenes, tmp_path, memory, monkeypatch):
    monkeypatch.setattr(forest, "_SPARE_PAGES", 0)
    random = np.random.default_rng(3)
    with tcl.open(shutil.copy(scenes[0].path, tmp_path), writable=True) as land, tcl.World(memory) as world:
        placed = {
            index: (scene, random_transform(random)) for index, scene in enumerate([land, land, *scenes[1:]])
        }
        for scene, transform in placed.values():
            world.add(scene, transform)
        for step in (
            lambda: land.carve(tcl.Sphere((0, 0, -30), 20)),
            lambda: land.fill(tcl.Box((300, 0, 0), (340, 40, 40)), color=(1, 2, 3), label=9),
            land.undo,
            lambda: land.set(random.integers(-40, 40, (3000, 3)), label=7),
            land.compact,
            lambda: world.remove(world.add(DOT, treelet_bytes=1024)),
            lambda: land.carve(tcl.Box([-np.inf] * 3, [np.inf] * 3)),
            land.undo,
        ):
            revision = world.revision, land.revision
            step()
            assert (world.revision != revision[0]) >= (land.revision != revision[1])
            rays = rays_at(random, placed, 150)
            assert_agrees(world.cast(*rays), one_by_one(placed, *rays))
        land.close()
        with pytest.raises(tcl.SceneError, match="keep it open"):
            world.cast(*rays)


def test_an_edit_loads_only_what_it_changed(scenes, tmp_path):
    with tcl.open(shutil.copy(scenes[0].path, tmp_path), writable=True) as land, tcl.World() as world:
        world.add(land)
        world.preload()
        loads = world.stats.loads
        land.set([(0, 0, -20)], label=1)
        world.preload()
        assert 0 < world.stats.loads - loads < loads / 4
        assert world.stats.resident_count == land.info.treelet_count + 1


def test_a_policy_sees_each_treelets_box_in_its_own_scene(scenes):
    seen = []

    class Looking:
        def rank(self, candidates):
            seen.append(candidates.boxes)
            return candidates.last_used

    placed = {index: (scene, matrix(shift=(1e4 * (index + 1), 0, 0))) for index, scene in enumerate(scenes)}
    with tcl.World(30_720 + table_bytes(4, 4), eviction=Looking()) as world:
        for scene, transform in placed.values():
            world.add(scene, transform)
        world.cast(*rays_at(np.random.default_rng(0), placed, 100))
    assert 0 < np.abs(np.concatenate(seen)).max() < 300
