"""Partitions, memory, workers and interruptions: none may change the file or leave anything behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from built import as_dict, box, header, root_values, voxels

import treeletcl as tcl
from treeletcl.builder import assembly, intake, pipeline, shards
from treeletcl.tree.levels import read_level, read_root
from treeletcl.tree.store import Store


@pytest.fixture
def small_parts(monkeypatch):
    """Shrink pieces, shards and batches, so that a small source takes the paths of a huge one."""
    monkeypatch.setattr(intake, "_PIECE_ITEMS", 1000)
    monkeypatch.setattr(pipeline, "_SHARD_RECORDS", (2000, 2000))
    monkeypatch.setattr(pipeline, "_AHEAD_BYTES", 100_000)
    monkeypatch.setattr(shards, "_TABLE_ITEMS", 100)
    monkeypatch.setattr(pipeline, "max_batch_records", lambda *_: 3000)


def clustered(count, extent, seed=0):
    """Positions at every scale around one crowded voxel, with attributes for each merge rule."""
    random = np.random.default_rng(seed)
    positions = random.uniform(-0.5, 0.5, (count, 3)) * extent ** random.uniform(-0.3, 1, (count, 1)) + 0.5
    return positions, {
        "color": random.integers(0, 256, (count, 3), np.uint8),
        "heat": random.normal(size=count),
        "label": random.integers(0, 4, (count, 3), np.uint8),
        "top": random.integers(0, 1000, count, np.int16),
    }


def in_chunks(kind, coords, attributes, size):
    for start in range(0, len(coords), size):
        yield kind(
            coords[start : start + size], **{k: v[start : start + size] for k, v in attributes.items()}
        )


@pytest.mark.parametrize("extent", [100.0, 2.0**27])
@pytest.mark.parametrize("kind", [tcl.Points, tcl.Voxels])
@pytest.mark.filterwarnings("ignore:the points lie far apart")
def test_partitions_change_no_voxel_and_no_coarser_level(tmp_path, request, kind, extent):
    positions, attributes = clustered(20_000, extent)
    coords = positions if kind is tcl.Points else np.floor(positions)
    whole, parts, again = (tmp_path / name for name in ("whole", "parts", "again"))
    options = {"voxel_size": 1, "merge": {"top": "max"}, "treelet_bytes": 1024}
    tcl.build(kind(coords, **attributes), whole, **options)
    request.getfixturevalue("small_parts")
    tcl.build(kind(coords, **attributes), parts, workers=3, **options)
    tcl.build(in_chunks(kind, coords, attributes, 137), again, memory=0, **options)

    assert parts.read_bytes() == again.read_bytes()
    assert np.array_equal(voxels(parts)[0], np.unique(np.floor(positions), axis=0))
    for name in attributes:
        np.testing.assert_allclose(voxels(parts)[1][name], voxels(whole)[1][name], atol=1e-12)
        np.testing.assert_allclose(root_values(parts)[name], root_values(whole)[name], atol=1e-12)
    assert sorted(tmp_path.iterdir()) == [again, parts, whole]


@pytest.mark.parametrize(("limit", "width"), [(300, 1), (1000, 3), (3000, 3), (400, 20), (20_000, 40)])
def test_batches_of_any_size_join_into_one_tree(tmp_path, monkeypatch, limit, width):
    monkeypatch.setattr(pipeline, "max_batch_records", lambda *_: limit)
    monkeypatch.setattr(assembly, "_MIN_TREELETS", 2)
    random = np.random.default_rng(limit)
    coords = np.unique((random.random((60_000, 3)) ** 2 * (600, 600, 20)).astype(int), axis=0)
    labels = random.integers(0, 256, (len(coords), width), np.uint8)
    tcl.build(tcl.Voxels(coords, label=labels), tmp_path / "a", treelet_bytes=1024)
    tcl.verify(tmp_path / "a")
    assert np.array_equal(voxels(tmp_path / "a")[0], coords)
    assert np.array_equal(voxels(tmp_path / "a")[1]["label"], labels)


def test_the_root_has_no_link_for_each_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "max_batch_records", lambda *_: 30_000)
    coords = np.random.default_rng(0).integers(0, 256, (400_000, 3))
    tcl.build(tcl.Voxels(coords), tmp_path / "a", treelet_bytes=4096)
    with Store(tmp_path / "a") as store:
        (link,) = links = read_root(store).below.links
        nodes = read_level(store, links, store.header.depth - 1).run
    assert (link["quad"], nodes.entry_count) == (2, 64)
    assert len(nodes.below.links) > 13


@pytest.mark.usefixtures("small_parts")
def test_a_crowded_voxel_from_sources_that_differ(tmp_path):
    spot = np.zeros((5000, 3))
    sources = [tcl.Points(spot, heat=2.0), tcl.Points(spot, color=(1, 2, 3)), tcl.Points(spot, heat=4.0)]
    tcl.build(sources, tmp_path / "a", voxel_size=1)
    assert as_dict(tmp_path / "a", "heat") == {(0, 0, 0): 3.0}
    assert as_dict(tmp_path / "a", "color") == {(0, 0, 0): [1, 2, 3]}


@pytest.mark.parametrize(("extent", "count"), [((700, 700, 4), 1_200_000), ((2 * 10**6,) * 3, 300_000)])
def test_treelets_are_full_with_the_least_memory(tmp_path, extent, count):
    coords = np.random.default_rng(1).integers(0, extent, (count, 3), np.int32)
    source = tcl.Voxels(coords, color=coords.astype(np.uint8))
    assert tcl.build(source, tmp_path / "least", memory=0).fill > 0.9
    tcl.build(source, tmp_path / "plenty")
    assert (tmp_path / "least").read_bytes() == (tmp_path / "plenty").read_bytes()


def python(code, *arguments, **options):
    prelude = "import sys, numpy as np, treeletcl as tcl\n"
    return subprocess.run(
        [sys.executable, "-c", prelude + code, *arguments], text=True, capture_output=True, **options
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_stays_bounded_when_points_crowd_into_a_corner(tmp_path):
    code = (
        "chunk = tcl.Points(np.random.default_rng(0).random((500_000, 3)) ** 20 * 3, heat=1.0)\n"
        "far = tcl.Points(np.full((500_000, 3), 5000), heat=1.0)\n"
        "tcl.build(iter([far] + 40 * [chunk]), sys.argv[1], resolution=5000, memory='16 MiB')\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak = int(python(code, tmp_path / "a", check=True).stdout) << 10
    assert peak < 250 << 20  # The points take 610 MiB, and Numba 110.
    assert set(as_dict(tmp_path / "a", "heat").values()) == {1.0}


@pytest.fixture
def tiles(tmp_path):
    folder = tmp_path / "tiles"
    folder.mkdir()
    for index in range(6):
        np.savetxt(folder / f"{index}.xyz", clustered(3000, 500.0, index)[0] + 40 * index, "%.3f")
    return folder


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_any_executor_gives_the_same_file(tmp_path, tiles, kind):
    sources = [tiles, box(0.5, 70.5, color=(1, 2, 3)), tcl.Voxels([-1, -1, -1])]
    options = {"voxel_size": 1, "solid": True, "treelet_bytes": 1024}
    tcl.build(sources, tmp_path / "plain", **options)
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(3) if kind == "threads" else ProcessPoolExecutor(1, spawn) as executor:
        tcl.build(sources, tmp_path / "other", executor=executor, **options)
        assert executor.submit(int).result() == 0
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "other").read_bytes()


@pytest.mark.usefixtures("small_parts")
@pytest.mark.filterwarnings("ignore:the points lie far apart")
@pytest.mark.posix("SIGKILL")
def test_a_dask_cluster_survives_a_killed_worker(tmp_path, tiles):
    distributed = pytest.importorskip("distributed")
    options = {"voxel_size": 0.01, "treelet_bytes": 1024}
    tcl.build(tiles, tmp_path / "plain", **options)
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        executor, killed = client.get_executor(), []

        def die_once(task, *arguments):
            result = task(*arguments)
            try:
                (tmp_path / "killed").touch(exist_ok=False)
            except FileExistsError:
                return result
            os.kill(os.getpid(), signal.SIGKILL)

        class Deadly:
            """The worker that first sorts a shard dies when it has written it."""

            def submit(self, task, *arguments):
                killed.append(any(getattr(each, "func", None) is pipeline.sort_pieces for each in arguments))
                return executor.submit(*[die_once] * killed[-1], task, *arguments)

        tcl.build(tiles, tmp_path / "dask", executor=Deadly(), **options)
        assert (tmp_path / "killed").exists()
        command = ["build", tiles, "-o", tmp_path / "command", "--scheduler", cluster.scheduler_address]
        subprocess.run([sys.executable, "-m", "treeletcl", *command, "--voxel-size", "0.01"], check=True)
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "dask").read_bytes()
    assert np.array_equal(voxels(tmp_path / "command")[0], voxels(tmp_path / "plain")[0])
    assert not list(tmp_path.glob(".*"))


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("stage", ["Reading", "Sorting", "Voxelizing", "Packing"])
def test_ctrl_c_leaves_the_earlier_file_and_nothing_else(tmp_path, stage):
    def interrupt(name, done, total):
        assert total is None or done <= total
        if name == stage and done:
            raise KeyboardInterrupt

    earlier = tcl.build(tcl.Voxels([0, 0, 0]), out := tmp_path / "scene.tlt").path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        tcl.build([tcl.Points(clustered(9000, 99.0)[0]), box(0, 50)], out, memory=0, progress=interrupt)
    for thread in threading.enumerate():
        if thread.name.startswith("treeletcl-build"):
            thread.join()
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == earlier


@pytest.mark.parametrize("memory", ["0", "1 GiB"])
@pytest.mark.posix("setrlimit")
def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(tmp_path, memory):
    earlier = tcl.build(tcl.Voxels([0, 0, 0]), out := tmp_path / "scene.tlt").path.read_bytes()
    code = (
        "import resource\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
        "tcl.build(tcl.Points(np.random.default_rng(0).random((50_000, 3))), sys.argv[1], resolution=999,"
        " memory=sys.argv[2])"
    )
    assert f"SceneFileError: cannot build {out}" in python(code, out, memory).stderr
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == earlier


def test_temporary_files_go_where_they_are_told(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    seen = []
    source = tcl.Points(clustered(100, 99.0)[0])
    tcl.build(
        source,
        tmp_path / "a",
        memory=0,
        scratch=scratch,
        progress=lambda *_: seen.extend(scratch.glob("*/*")),
    )
    assert seen
    assert not list(scratch.iterdir())
    assert header(tmp_path / "a").voxel_count
