import dataclasses
import gc
import multiprocessing
import os
import shutil
import signal
import struct
import threading
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from forging import exercise, forge
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_same_hits

import treeletcl as tcl
from treeletcl.cache import cache
from treeletcl.cache.residents import Residents
from treeletcl.streaming import streamer
from treeletcl.streaming.feedback import Feedback
from treeletcl.streaming.table import LinkTable
from treeletcl.tree.header import Header
from treeletcl.tree.store import Store


@pytest.fixture
def copy(world, tmp_path):
    return shutil.copy(world[0], tmp_path / "copy.tlt")


@pytest.fixture(scope="module")
def expected(world, rays):
    with tcl.open(world[0]) as scene:
        return scene.cast(*rays)


@given(place=st.floats(0, 1, exclude_max=True), in_header=st.booleans(), bit=st.integers(0, 7))
def test_a_flipped_bit_never_gives_a_wrong_hit(
    world, rays, expected, tmp_path_factory, place, in_header, bit
):
    data, path = bytearray(world[0].read_bytes()), tmp_path_factory.mktemp("flip") / "a.tlt"
    data[int(place * (8192 if in_header else len(data)))] ^= 1 << bit
    path.write_bytes(data)
    with pytest.raises(tcl.SceneFileError, match="damaged"):
        tcl.verify(path)
    with tcl.open(path) as scene:
        try:
            assert_same_hits(expected, scene.cast(*rays))
        except tcl.SceneFileError as error:
            assert "fails its checksum" in str(error)  # noqa: PT017


def rewritten(data, root):
    header = Header.decode(data[:4096])
    return 2 * dataclasses.replace(header, root=root(header)).encode() + data[8192:]


def newer(data):
    body = data[:8] + struct.pack("<I", 3) + data[12:4092]
    return 2 * (body + struct.pack("<I", zlib.crc32(body))) + data[8192:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not a treeletcl scene"),
        (lambda data: b"ply\nformat ascii 1.0\n" * 500, "not a treeletcl scene"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:40] + bytes(8000) + data[8040:], "header fails its checksum"),
        (lambda data: rewritten(data, lambda h: h.root._replace(fill=2**64)), "malformed header"),
        (newer, "has format 3, and this release reads 1 to 2"),
    ],
)
def test_a_bad_file_is_named(copy, change, message):
    copy.write_bytes(change(copy.read_bytes()))
    with pytest.raises(tcl.SceneFileError, match=f"copy.tlt .*{message}"):
        tcl.open(copy)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tcl.SceneFileError, match=r"none\.tlt cannot be opened: No such file"):
        tcl.open(tmp_path / "none.tlt")


def test_truncation_while_open(copy, world, rays, expected):
    with tcl.open(copy) as scene:
        os.truncate(copy, 20_000)
        for call in (lambda: scene.cast(*rays), scene.voxels):
            with pytest.raises(tcl.SceneFileError, match="truncated while open"):
                call()
        copy.write_bytes(world[0].read_bytes())
        assert_same_hits(expected, scene.cast(*rays))


def test_a_long_read_of_a_truncated_file_names_a_treelet_that_is_gone(copy):
    with tcl.open(copy) as scene:
        os.truncate(copy, copy.stat().st_size - 1)
        with pytest.raises(tcl.SceneFileError, match=f"treelet {scene.info.treelet_count - 1} is gone"):
            scene.preload()


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 255), st.integers(0, 2**32 - 1)), max_size=30))
def test_a_malformed_tree_with_right_checksums_ends_cleanly(world, tmp_path_factory, words):
    path = tmp_path_factory.mktemp("forged") / "a.tlt"
    path.write_bytes(forge(world[0], words))
    is_sound, outcomes = exercise(path)
    assert all(outcomes) or not is_sound


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Feedback, "take_counts"),
        (Feedback, "change_links"),
        (LinkTable, "change"),
        (Residents, "choose_victims"),
        (Store, "read_unchecked"),
        (Feedback, "take_requests"),
        (tcl.SlotPool, "fill"),
    ],
)
def test_an_interrupted_cast_leaves_the_scene_usable(
    world, rays, expected, monkeypatch, owner, method, error
):
    real, calls = getattr(owner, method), iter(range(5, -1, -1))

    def interrupted(*args, **kwargs):
        result = real(*args, **kwargs)
        if next(calls, None) == 0:
            raise error
        return result

    monkeypatch.setattr(owner, method, interrupted)
    with tcl.open(world[0], "150 KiB") as scene:
        with pytest.raises(error):
            scene.cast(*rays)
        assert_same_hits(expected, scene.cast(*rays))


def test_ctrl_c_at_any_moment_leaves_the_scene_usable(world, rays):
    rays, kept = [array[:40] for array in rays], []
    with tcl.open(world[0], "20 KiB") as scene:
        expected = scene.cast(*rays)
        for delay in np.linspace(0, 0.002, 60):
            timer = threading.Timer(delay, signal.raise_signal, [signal.SIGINT])
            try:
                timer.start()
                while True:
                    scene.cast(*rays)
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)  # As an interactive shell does, which keeps half-left blocks alive.
            assert_same_hits(expected, scene.cast(*rays))


def test_rays_that_the_device_has_no_room_for(world, rays, expected, monkeypatch):
    def exhausted(*_):
        raise cl.MemoryError(cl._cl._ErrorRecord(msg="", code=-4, routine="clCreateBuffer"))

    with tcl.open(world[0]) as scene:
        scene.cast(rays[0][:1], rays[1][:1])
        with monkeypatch.context() as patch:
            patch.setattr(cl, "Buffer", exhausted)
            with pytest.raises(tcl.DeviceError, match="ran out of memory"):
                scene.cast(*rays)
        assert_same_hits(expected, scene.cast(*rays))


def test_use_after_close(world, rays):
    with tcl.open(world[0]) as scene:
        hits = scene.cast(*(np.tile(array, (10, 1)) for array in rays))
    scene.close()
    assert hits.hit.any()
    for call in (lambda: scene.cast(*rays), lambda: scene.lookup([(0, 0, 0)]), scene.voxels, scene.preload):
        with pytest.raises(tcl.SceneError, match="is closed"):
            call()


def test_threads_take_turns(world, rays, expected):
    with tcl.open(world[0], "150 KiB") as scene, ThreadPoolExecutor(4) as threads:
        for hits in threads.map(lambda _: scene.cast(*rays), range(6)):
            assert_same_hits(expected, hits)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix("fork")
def test_a_forked_child_gets_an_error_not_a_hang(world, rays, expected):
    def child():
        garbage.clear()
        gc.collect()
        assert inherited() is not None
        with pytest.raises(tcl.SceneError, match="before a fork"):
            scene.cast(*rays)
        with tcl.open(world[0]) as own:
            assert len(own.voxels()) == len(world[1])
            with pytest.raises(tcl.DeviceError, match="fork"):
                own.cast(*rays)
        scene.close()

    garbage = [tcl.open(world[0])]
    garbage[0].cast(*rays)
    garbage[0].close()
    inherited = weakref.ref(garbage[0]._device)
    with tcl.open(world[0]) as scene:
        scene.cast(*rays)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        assert_same_hits(expected, scene.cast(*rays))


def test_closing_lets_go_of_the_pool(world, rays):
    with tcl.open(world[0]) as scene:
        scene.cast(*rays)
        buffer = cl.Buffer.from_int_ptr(scene.pool.buffers["treelets"].int_ptr)
        held = buffer.reference_count
    assert buffer.reference_count < held


def test_a_pool_that_cannot_grow_after_an_edit_stays_as_it_was(copy, monkeypatch):
    monkeypatch.setattr(streamer, "_EDIT_ROOM_BYTES", 0)
    with tcl.open(copy, writable=True) as scene:
        scene.lookup([(0, 0, 0)])
        slot_count, real = scene.stats.slot_count, cache.SlotPool

        def pool(count, *args, **kwargs):
            if count > slot_count:
                raise tcl.DeviceError("out of memory")
            return real(count, *args, **kwargs)

        monkeypatch.setattr(cache, "SlotPool", pool)
        dust = np.random.default_rng(0).integers(0, 3000, (20_000, 3))
        scene.set(dust, color=(1, 2, 3))
        assert scene.lookup(dust).hit.all()
        assert scene.stats.slot_count == slot_count < scene.info.treelet_count
