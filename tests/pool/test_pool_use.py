"""The pool as its users call it."""

import runpy
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from pool_helpers import full_pool, rows
from pyopencl import cltypes

from treeletcl import UPLOAD_STRATEGIES, DeviceError, PoolError, SlotPool, aligned_zeros
from treeletcl.opencl.device import build_program
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.pool.structs import check_layout
from treeletcl.testing import StrictBus

every_strategy = pytest.mark.parametrize("upload", UPLOAD_STRATEGIES)
random = np.random.default_rng(0)


def on_device(pool, stream="a"):
    """A whole buffer, fetched without the pool's help."""
    held = np.empty((pool.slot_count, pool.slot_bytes[stream]), np.uint8)
    cl.enqueue_copy(pool.queue, held, pool.buffers[stream])
    return held


@every_strategy
def test_large_flushes_arrive_and_spare_what_kernels_stored(queue, upload):
    streams = {"a": 1024, "b": 20_000, "c": 6}
    with full_pool(queue, upload, 600, streams, staging_bytes="1 MiB") as pool:
        expected = {name: rows(600, size) for name, size in streams.items()}
        for name, array in expected.items():
            cl.enqueue_copy(queue, pool.buffers[name], array)
        for names in ("abc", "b"):
            slots = random.permutation(600)[:250]
            new = {name: rows(250, streams[name]) for name in names}
            pool.write(slots, **new)
            report = pool.flush()
            assert (report.slot_count, report.gap_bytes) == (250, 0)
            assert report.bytes_sent == sum(array.nbytes for array in new.values())
            assert report.strategy == upload or (
                upload == "auto" and report.strategy in UPLOAD_STRATEGIES[1:]
            )
            for name, array in new.items():
                expected[name][slots] = array
        assert all(np.array_equal(on_device(pool, name), expected[name]) for name in streams)
        assert pool.device_bytes <= 600 * sum(streams.values()) + 2**20


@pytest.mark.parametrize(
    ("upload", "kernels_store", "ranges", "gap_slots"),
    [("per_slot", True, 5, 0), ("ranges", True, 3, 0), ("ranges", False, 2, 1)],
)
def test_the_report_counts_ranges_commands_and_gaps(upload, kernels_store, ranges, gap_slots):
    with full_pool(StrictBus(), upload, streams={"a": 64, "b": 32}, kernels_store=kernels_store) as pool:
        pool.write([3, 1, 2, 5, 20], a=rows(5), b=rows(5, 32))
        report = pool.flush()
        assert (report.slot_count, report.range_count, report.command_count) == (5, ranges, 2 * ranges)
        assert (report.bytes_sent, report.gap_bytes) == ((5 + gap_slots) * 96, gap_slots * 96)
        assert pool.flush().slot_count == 0


@pytest.mark.parametrize(("pulls", "scattered"), [(True, "pull"), (False, "staged")])
def test_auto_chooses_for_each_flush(pulls, scattered):
    with full_pool(StrictBus(pulls=pulls)) as pool:
        for slots, expected in [(range(0, 20, 2), scattered), (range(10), "ranges")]:
            pool.write(slots, a=rows(10))
            assert pool.flush().strategy == expected


def test_auto_measures_a_device_that_has_its_own_memory(queue):
    bus = OpenCLBus(queue)
    bus.unified = False
    with full_pool(bus, slot_count=4096) as pool:
        pool.write(range(0, 4096, 2), a=(data := rows(2048)))
        assert pool.flush().strategy in ("pull", "staged", "ranges")
        assert np.array_equal(on_device(pool)[::2], data)
    assert bus.costs["ranges"].seconds(1, 4096) > 0


def test_a_budget_spreads_a_flush_and_the_trace_records_it(queue):
    with full_pool(queue) as pool:
        pool.trace = []
        pool.write([9, 1, 7, 3, 5], a=rows(5))
        assert [pool.flush(budget=size).slots_left for size in (130, 0, "1 KiB", 64)] == [3, 2, 0, 0]
        assert [slots.tolist() for slots in pool.trace] == [[1, 3], [5], [7, 9]]


@every_strategy
def test_nothing_waits_behind_a_gate_and_flushes_keep_their_order(queue, upload):
    first, second, seen = rows(3), rows(2), np.zeros((32, 64), np.uint8)
    with full_pool(queue, upload) as pool:
        gate = cl.UserEvent(queue.context)
        try:
            pool.write([1, 4, 5], a=first)
            report = pool.flush(wait_for=[gate])
            between = cl.enqueue_copy(queue, seen, pool.buffers["a"], is_blocking=False)
            pool.write([4, 9], a=(reused := second.copy()))
            reused[:] = 0
            pool.flush()
            assert report.event.command_execution_status != cl.command_execution_status.COMPLETE
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        between.wait()
        assert np.array_equal(seen[[1, 4, 5]], first)
        assert np.array_equal(pool.read([1, 4, 9], "a"), [first[0], *second])


def test_streams_too_large_for_one_host_buffer_get_several():
    with full_pool(StrictBus(max_buffer_bytes=2048), "pull", streams={"a": 64, "b": 64}) as pool:
        pool.write([31, 2], a=(a := rows(2)), b=(b := rows(2)))
        pool.flush()
        assert np.array_equal([pool.read([31, 2], name) for name in "ab"], [a, b])


@pytest.mark.parametrize("upload", ["auto", "ranges"])
def test_write_and_read_take_arrays_as_they_come(queue, upload):
    data = rows(3)
    with full_pool(queue, upload, streams={"a": 64, "f": np.dtype((np.float32, (2, 2)))}) as pool:
        for given in (
            np.asfortranarray(data),
            data.view(np.uint32),
            data.tobytes(),
            data.repeat(2, 1)[:, ::2],
        ):
            pool.write([7, 2, 3], a=np.zeros_like(data))
            pool.write(np.array([7, 2, 3], np.uint8), a=given)
            pool.flush()
            assert np.array_equal(on_device(pool)[[7, 2, 3]], data)
        pool.write([4, 5, 4], a=data)
        pool.write(6, f=[[1, 2], [3, 4.5]])
        pool.write([], a=rows(0))
        pool.flush()
        out = np.empty((3, 16), np.uint32)
        assert pool.read([5, 4, 5], "a", out=out) is out
        assert np.array_equal(out.view(np.uint8), data[[1, 2, 1]])
        assert pool.read(6, "f").tolist() == [[[1, 2], [3, 4.5]]]
        assert pool.read([], "a").shape == (0, 64)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (
            lambda p: p.write([0, 1], a=rows(2), u=np.zeros(3, np.uint8)),
            ValueError,
            "needs 2 rows of 1 bytes",
        ),
        (lambda p: p.write([0, 1], a=rows(4, 32)), ValueError, "has 4 of 32"),
        (lambda p: p.write([0], u=np.array([300])), TypeError, "cannot hold these values"),
        (lambda p: p.write([0], u=[1.5]), TypeError, "cannot hold these values"),
        (lambda p: p.write([0], u=[-1]), TypeError, "cannot hold these values"),
        (lambda p: p.write([0], b=rows(1)), ValueError, "no stream 'b'; it has a, u"),
        (lambda p: p.write([0]), TypeError, "needs rows"),
        (lambda p: p.write([0.0], a=rows(1)), TypeError, "integers"),
        (lambda p: p.write([True], a=rows(1)), TypeError, "integers"),
        (lambda p: p.write([0, 32], a=rows(2)), PoolError, "Slot 32 is out of range"),
        (lambda p: p.read([0], "a", out=rows(1, 128)[:, ::2]), ValueError, "C-contiguous"),
        (lambda p: p.flush(budget="a lot"), ValueError, "budget"),
        (lambda p: p.flush(wait_for=[3]), TypeError, "wait_for"),
        (lambda p: p.allocate(-1), ValueError, "negative"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(queue, misuse, error, message):
    with full_pool(queue, streams={"a": 64, "u": np.uint8}) as pool:
        with pytest.raises(error, match=message):
            misuse(pool)
        assert pool.flush().slot_count == 0
        assert not on_device(pool).any()


STRUCT = np.dtype([("id", "u1"), ("xy", "f2", 2)])


@pytest.mark.parametrize(
    ("dtype", "refused", "taken"),
    [
        ("f2", [70000], [60001]),
        ("f2", np.array([-1e5]), np.array([-np.inf])),
        ("f4", [1e39], [0.1]),
        ("f4", [1 + 2j], [np.nan]),
        ("c8", [1e39j], [0.1j]),
        ("i8", [2**63], [2**63 - 1]),
        ("i4", [np.nan], [3.0]),
        ("?", [2], [1]),
        (STRUCT, [(1, (0, 70000))], [(1, (0, 0.1))]),
        (STRUCT, [(1.5, (0, 0))], [np.ones(1, STRUCT)[0]]),
        (STRUCT, [(300, (0, 0))], (255, (1, 2))),
        (STRUCT, np.array([(1, (0, 1e5))], [("id", "i4"), ("xy", "f8", 2)]), [(1, 2)]),
    ],
)
def test_a_conversion_may_round_and_do_nothing_else(dtype, refused, taken):
    with full_pool(StrictBus(), streams={"heights": np.dtype(dtype)}) as pool:
        with pytest.raises(TypeError, match=r"stream 'heights' holds .* cannot hold these values"):
            pool.write([0], heights=refused)
        pool.write([0], heights=taken)
        pool.flush()
        assert pool.read([0], "heights").tobytes() == np.array(taken, dtype).tobytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, {"a": 4}), "at least one slot"),
        ((4, {}), "empty"),
        ((4, {"a": 0}), "no bytes"),
        ((4, {"a": -4}), "negative"),
        ((4, {"a": 4}, None, "fast"), "choose from auto, per_slot"),
    ],
)
def test_a_pool_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        SlotPool(*arguments)


@pytest.mark.parametrize("upload", ["zero_copy", "pull"])
def test_mappings_are_tracked(queue, upload):
    pool = full_pool(queue, upload)
    first, second = pool.map(range(4, 8), "a"), pool.map([20, 9], "a")
    first[:], second[0] = 1, 2
    pool.write([0], a=np.full(64, 3, np.uint8))
    for misuse, message in [
        (lambda: pool.map([7, 8], "a"), "slot 7: that overlaps"),
        (lambda: pool.map([1, 1], "a"), "twice"),
        (lambda: pool.write([9], a=rows(1)), "slot 9: that overlaps"),
        (lambda: pool.free([4]), "slot 4: that overlaps"),
        (lambda: pool.unmap(first.copy()), "not mapped"),
        (pool.flush, "flush while stream 'a' is mapped"),
    ]:
        with pytest.raises(PoolError, match=message):
            misuse()
    pool.unmap(first)
    pool.unmap(second)
    with pytest.raises(PoolError, match="not mapped"):
        pool.unmap(first)
    assert pool.flush().slot_count == 7
    assert on_device(pool)[[0, 4, 7, 9, 20], 0].tolist() == [3, 1, 1, 0, 2]
    with pool.edit(5, "a") as left_open:
        pool.close()
    assert left_open.sum() == 64  # Its memory outlives the pool.
    with pytest.raises(ValueError, match="read-only"):
        left_open[:] = 0


def test_an_overwrite_that_raises_marks_nothing(queue):
    with full_pool(queue) as pool:
        with pytest.raises(OSError, match="truncated"), pool.overwrite([1, 2]):
            raise OSError("truncated")
        assert pool.flush().slot_count == 0


@pytest.mark.parametrize("strict", [True, False])
def test_an_adopted_array_is_the_pools_memory(queue, strict):
    array = aligned_zeros((5, 3), np.float32)
    array[0] = 9
    streams = {"a": np.dtype((np.float32, 3)), "b": 8}
    with full_pool(
        StrictBus(unified=True) if strict else queue, "auto", 5, streams, adopt={"a": array}
    ) as pool:
        assert pool.shares_memory == (strict or queue.device.host_unified_memory)
        pool.write([4], a=[[1, 2, 3]])
        pool.flush().event.wait()
        assert array[4].tolist() == [1, 2, 3]
        array[2] = 7
        pool.mark_dirty([2], "a")
        pool.flush()
        assert pool.read([0, 2, 4], "a")[:, 2].tolist() == [9, 7, 3]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (aligned_zeros(300)[16:272], "starts 16 bytes past a multiple of 4096"),
        (aligned_zeros(4096)[:100], "100 bytes, which is no multiple of 64"),
        (aligned_zeros(512)[::2], "not C-contiguous"),
        (aligned_zeros(128), "needs 4 rows of 64 bytes"),
    ],
)
def test_an_array_that_cannot_be_adopted_is_explained(queue, array, message):
    with pytest.raises(ValueError, match=message):
        SlotPool(4, {"a": 64}, queue, adopt={"a": array})


POINT = np.dtype([("flag", "u1"), ("xy", "i2", 2)], align=True)


@pytest.mark.parametrize(
    ("dtype", "member", "select"),
    [
        (np.dtype([("id", "u4"), ("at", cltypes.float3)], align=True), "at.z", lambda a: a["at"]["z"]),
        (np.dtype([("id", "u1"), ("big", "u8"), ("last", "f4")]), "last", lambda a: a["last"]),
        (np.dtype([("on", "?"), ("p", POINT, 3)], align=True), "p[2].xy[1]", lambda a: a["p"]["xy"][:, 2, 1]),
    ],
)
def test_a_kernel_sees_structs_as_numpy_does(queue, dtype, member, select):
    with full_pool(queue, slot_count=3, streams={"a": dtype}) as pool:
        data = np.zeros(3, dtype)
        select(data)[:] = [5, 6, 7]
        pool.write(range(3), a=data)
        pool.flush()
        kernel = f"kernel void twice(global Thing *things) {{ things[get_global_id(0)].{member} *= 2; }}"
        program = build_program(queue.context, pool.declaration("a", "Thing") + kernel)
        cl.Kernel(program, "twice")(queue, (3,), None, pool.buffers["a"])
        select(data)[:] *= 2
        assert np.array_equal(pool.read(range(3), "a"), data)


def test_a_layout_that_differs_on_the_device_is_refused(queue):
    dtype = np.dtype([("id", "u4"), ("at", cltypes.float3)])
    with pytest.raises(DeviceError, match="its size is 32 bytes there and 20 in NumPy"):
        check_layout(queue, dtype, "Thing", "typedef struct { uint id; float3 at; } Thing;\n")


@pytest.mark.parametrize(
    ("example", "printed"), [("lights", "matches NumPy"), ("own_strategy", "Every byte was right")]
)
def test_the_examples_run(example, printed, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{example}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


@every_strategy
def test_a_lazy_pool_allocates_its_host_copy_when_it_is_first_needed(upload, monkeypatch):
    bus, data = StrictBus(), rows(3)
    with full_pool(bus, upload, lazy=True) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(bus, "host_buffer", None)
            bus.write(pool.buffers["a"], 0, data[:2])
            assert pool.flush().slot_count == 0
            np.testing.assert_array_equal(pool.read([0, 1], "a"), data[:2])
        pool.mark_dirty([1])
        pool.flush()
        pool.write([2], a=data[2:])
        pool.flush()
        data[1] *= upload == "zero_copy"
        np.testing.assert_array_equal(pool.read([0, 1, 2], "a"), data)


@every_strategy
@pytest.mark.parametrize("staging_bytes", [0, "1 MiB"])
@pytest.mark.parametrize("call", ["write", "mark_dirty"])
def test_flushes_behind_a_running_kernel_each_send_their_own_rows(
    queue, keep_busy, upload, staging_bytes, call
):
    with full_pool(queue, upload, 512, staging_bytes=staging_bytes) as pool:
        everything, expected = np.arange(512), rows(512)
        pool.write(everything, a=expected)
        pool.flush().event.wait()
        if upload != "zero_copy" and not pool.shares_memory:
            cl.enqueue_copy(queue, pool.buffers["a"], np.zeros_like(expected))
        keep_busy()
        for slots in everything.reshape(-1, 4).T:
            if call == "write":
                expected[slots] = rows(128)
                pool.write(slots, a=expected[slots])
            else:
                pool.mark_dirty(slots)
            pool.flush()
        np.testing.assert_array_equal(on_device(pool), expected)
