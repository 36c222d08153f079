"""Limits, failures, interrupts, threads and forks."""

import itertools
import linecache
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import treeletcl.pool
from treeletcl import UPLOAD_STRATEGIES, DeviceError, PoolError, SlotPool
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.testing import RuleBroken, StrictBus

DATA = np.random.default_rng(0).integers(1, 256, (3, 64), np.uint8)


def test_a_size_above_the_devices_limits_names_them(queue):
    limit = queue.device.max_mem_alloc_size
    with pytest.raises(PoolError, match=rf"max_mem_alloc_size.*{limit} bytes"):
        SlotPool(limit // 4096 + 1, {"a": 4096}, queue)
    streams = {f"s{i}": limit for i in range(queue.device.global_mem_size // limit + 1)}
    with pytest.raises(PoolError, match="The pool needs"):
        SlotPool(1, streams, queue)


def test_running_out_of_memory_is_a_device_error_and_frees_the_rest(queue):
    class Exhausted(OpenCLBus):
        def host_buffer(self, size):
            raise cl.MemoryError("MEM_OBJECT_ALLOCATION_FAILURE")

    bus = Exhausted(queue)
    with pytest.raises(DeviceError, match="ran out of memory while allocating a pool"):
        SlotPool(4, {"a": 64}, bus, "ranges", lazy=False)
    assert bus.device_bytes == 0


@pytest.mark.parametrize("upload", UPLOAD_STRATEGIES)
def test_slots_past_4_gib(queue, upload):
    if queue.device.max_mem_alloc_size < 2**32 + 2**20:
        pytest.skip("the device has no buffer that large")
    if upload != "auto" and not os.environ.get("TREELETCL_LARGE_TESTS"):
        pytest.skip("takes 4 GiB of host memory; TREELETCL_LARGE_TESTS=1 runs it")
    slots = [1, 2**16 - 1, 2**16 + 1, 2**16 + 7]
    data = np.random.default_rng(0).integers(1, 256, (4, 2**16), np.uint8)
    with SlotPool(2**16 + 8, {"a": 2**16}, queue, upload) as pool:
        pool.allocate(pool.slot_count)
        pool.write(slots, a=data)
        pool.flush()
        assert np.array_equal(pool.read(slots, "a"), data)
        assert not pool.read([7], "a").any()


def interrupted(call, line):
    """Call with a Ctrl-C before the pool's `line`-th line. Return whether it got that far."""
    lines, folder = itertools.count(), treeletcl.pool.__path__[0]

    def trace(frame, event, argument):
        # An exception from a trace function would skip the exit of the lock's `with`, as a real one cannot.
        if not frame.f_code.co_filename.startswith(folder) or frame.f_code.co_name == "guarded":
            return None
        if linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with "):
            return trace
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("upload", UPLOAD_STRATEGIES)
def test_ctrl_c_at_any_line_of_a_flush_loses_nothing(queue, upload, strict):
    with SlotPool(16, {"a": 64, "b": 64}, StrictBus() if strict else queue, upload) as pool:
        pool.allocate(16)
        pool.write([0, 2, 4], a=DATA)
        pool.flush()
        for line in itertools.count():
            a, b = DATA ^ (line % 256), ~DATA ^ (line % 256)
            pool.write([9, 2, 3], a=a, b=b)
            reached = interrupted(pool.flush, line)
            pool.flush()
            assert np.array_equal([pool.read([9, 2, 3], name) for name in "ab"], [a, b]), line
            if not reached:
                break
    assert line > 30


@pytest.mark.parametrize("upload", ["auto", "ranges", "zero_copy"])
def test_ctrl_c_at_any_line_of_a_fill_leaves_the_pool_sound(upload):
    with SlotPool(16, {"a": 64}, StrictBus(), upload) as pool:
        pool.allocate(16)
        pool.write([5, 6, 7], a=DATA)
        for line in itertools.count():
            data = DATA ^ (line % 256)

            def fill(data=data):
                pool.fill([9, 2, 3], lambda part, rows: np.copyto(rows["a"], data[part]))

            reached = interrupted(fill, line)
            fill()
            pool.flush()
            assert np.array_equal(pool.read([9, 2, 3, 5, 6, 7], "a"), [*data, *DATA]), line
            if not reached:
                break
    assert line > 30


def test_ctrl_c_at_any_line_of_allocate_or_free_keeps_the_accounts():
    for line in itertools.count():
        pool = SlotPool(16, {"a": 4}, StrictBus())
        pool.allocate(12)

        def use(pool=pool):
            pool.free([1, 2, 5, 11])
            pool.allocate(2, contiguous=True)
            pool.free([7])
            pool.allocate(3)

        reached = interrupted(use, line)
        pool.allocate(pool.free_count)
        pool.free(range(16))
        assert pool.allocate(16, contiguous=True).tolist() == list(range(16)), line
        if not reached:
            break
    assert line > 30


def test_a_strategy_that_raises_leaves_the_slots_dirty(queue):
    class Flaky:
        def upload(self, upload):
            upload.bus.map(upload.streams[0].buffer, 0, 64)
            upload.bus.write(upload.streams[0].buffer, 10**9, DATA)

    with SlotPool(4, {"a": 64}, queue, Flaky) as pool:
        pool.write(pool.allocate(3), a=DATA)
        with pytest.raises(DeviceError, match="flush"):
            pool.flush()
        assert pool.dirty_slots.tolist() == [0, 1, 2]


@pytest.mark.parametrize("upload", ["ranges", "staged", "pull"])
def test_a_flush_that_fails_on_the_device_leaves_its_slots_dirty(upload):
    bus = StrictBus()
    with SlotPool(4, {"a": 64}, bus, upload) as pool:
        pool.write(pool.allocate(3), a=DATA)
        pool.flush(wait_for=[gate := bus.gate()])
        bus.open(gate, fail=True)
        assert pool.flush().slot_count == 3
        assert np.array_equal(pool.read(range(3), "a"), DATA)
    assert bus.forced_gates == 0


def test_a_closed_pool_says_so(queue):
    with SlotPool(4, {"a": 64}, queue) as pool:
        pool.write(pool.allocate(3), a=DATA)
    pool.close()
    for use in (pool.flush, pool.allocate, lambda: pool.buffers["a"], lambda: pool.read([0], "a")):
        with pytest.raises(PoolError, match="closed"):
            use()
    assert pool.device_bytes == 0


@pytest.mark.parametrize("upload", ["auto", "pull"])
def test_threads_may_share_a_pool(queue, upload):
    def work(value):
        for _ in range(25):
            slots = pool.allocate(3)
            pool.write(slots, a=DATA ^ value)
            pool.flush()
            assert np.array_equal(pool.read(slots, "a"), DATA ^ value)
            pool.free(slots)

    with SlotPool(12, {"a": 64}, queue, upload) as pool, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
        assert pool.free_count == 12


def run_python(script, *before):
    return subprocess.run(
        [*before, sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_spares_its_parents_pool():
    result = run_python(
        """
import os, treeletcl as tcl
with tcl.SlotPool(4, {"a": 4}, upload="pull") as pool:
    pool.write(pool.allocate(), a=b"tree")
    if child := os.fork():
        os.waitpid(child, 0)
        pool.flush()
        print(pool.read(0, "a").tobytes())
    else:
        try:
            pool.flush()
        except tcl.DeviceError as error:
            print(error, flush=True)
        pool.close()
        os._exit(0)
"""
    )
    assert "does not survive a fork" in result.stdout, result.stderr
    assert "b'tree'" in result.stdout


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
def test_oclgrind_finds_nothing_in_any_strategy(monkeypatch):
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    script = """
import numpy as np, treeletcl as tcl
from treeletcl.stress import run_soak
report = run_soak(0.01, slot_bytes=16, slot_count=8)
streams = {"a": np.dtype("u1,f4"), "b": 6, "c": 4100}
for upload in tcl.UPLOAD_STRATEGIES:
    with tcl.SlotPool(8, streams, upload=upload, kernels_store=False) as pool:
        pool.declaration("a", "Thing")
        pool.allocate(8)
        pool.write([7, 1], a=np.ones(2, "u1,f4"), b=bytes(12), c=bytes(8200))
        with pool.edit([2, 3], "b") as rows:
            rows += 1
        pool.flush()
        assert pool.read([3, 1], "b").sum() == 6
print(report.device, report.wrong_bytes)
"""
    result = run_python(script, "oclgrind", "--data-races")
    assert (result.stderr, result.stdout.split()[-2:]) == ("", ["Oclgrind", "0"])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda bus, buffer: bus.write(buffer, 32, DATA[0]), "outside the buffer"),
        (lambda bus, buffer: bus.write(buffer, 0, DATA[:0]), "empty"),
        (lambda bus, buffer: bus.write(buffer, 0, DATA[:, :4].T), "C-contiguous"),
        (lambda bus, buffer: [bus.map(buffer, 0, 8), bus.map(buffer, 7, 8)], "overlap"),
        (lambda bus, buffer: [bus.map(buffer, 63, 1), bus.write(buffer, 0, DATA[0, :4])], "mapped buffer"),
        (lambda bus, buffer: bus.unmap(DATA), "not mapped"),
    ],
)
def test_the_stand_in_refuses_illegal_commands(misuse, message):
    bus = StrictBus()
    with pytest.raises(RuleBroken, match=message):
        misuse(bus, bus.device_buffer(64))
