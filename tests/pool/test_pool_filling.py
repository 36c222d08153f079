"""fill, stage and send, on the stand-in and on the device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from pool_helpers import full_pool, rows

from treeletcl import UPLOAD_STRATEGIES, DeviceError, PoolError
from treeletcl.pool import filling, merge_ranges, pinned
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.testing import StrictBus

random = np.random.default_rng(0)


class WriteRanges:
    """The strategy of the manual, which also records what it is given."""

    def __init__(self):
        self.seen = []

    def upload(self, upload):
        self.seen += upload.slots.tolist()
        for stream in upload.streams:
            for start, stop in merge_ranges(upload.slots):
                upload.bus.write(stream.buffer, start * stream.slot_bytes, stream.host[start:stop])


every_strategy = pytest.mark.parametrize("upload", [*UPLOAD_STRATEGIES, WriteRanges])


@pytest.fixture(params=["strict", "real"])
def bus(request, queue):
    """A device with memory of its own, as far as the pool can tell."""
    made = StrictBus() if request.param == "strict" else OpenCLBus(queue)
    made.unified = False
    return made


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(filling, "BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(filling, "_PART_BYTES", 300_000)


def copier(**given):
    def produce(part, rows):
        assert rows.keys() == given.keys()
        for name, array in rows.items():
            assert array.flags.c_contiguous
            assert array.dtype == given[name].dtype
            array[:] = given[name][part]

    return produce


def send(pool, slots, data, chosen=None):
    staged = pool.stage(len(data))
    staged.rows["a"][:] = data
    return pool.send(slots, staged, chosen)


def gate_of(bus):
    """An event that holds the queue, and the call that opens it."""
    if isinstance(bus, StrictBus):
        gate = bus.gate()
        return gate, lambda: bus.open(gate)
    gate = cl.UserEvent(bus.queue.context)
    return gate, lambda: gate.set_status(cl.command_execution_status.COMPLETE)


@every_strategy
@pytest.mark.parametrize("order", ["scattered", "runs"])
def test_a_large_fill_arrives_in_parts_and_touches_nothing_else(bus, upload, order):
    streams = {"a": np.dtype((np.float32, (100, 100))), "b": 6, "c": 1}
    slots = random.permutation(300)[:240] if order == "scattered" else np.r_[170:290, 3:123]
    a, b = random.random((240, 100, 100), np.float32), rows(240, 6)
    with full_pool(bus, upload, 300, streams, staging_bytes="5 MiB") as pool:
        pool.trace = []
        report = pool.fill(slots, copier(a=a, b=b), "a", "b")
        assert (report.slot_count, report.bytes_sent, report.slots_left) == (240, a.nbytes + b.nbytes, 0)
        assert np.array_equal(pool.trace, [np.sort(slots)])
        assert np.array_equal(pool.read(slots, "a"), a)
        assert np.array_equal(pool.read(slots, "b"), b)
        assert not pool.read(np.setdiff1d(range(300), slots), "a").any()
        assert not pool.read(range(300), "c").any()
        assert pool.fill([], copier()).slot_count == len(pool.dirty_slots) == 0


@every_strategy
def test_send_takes_any_rows_to_any_slots(bus, upload):
    data = rows(5)
    with full_pool(bus, upload) as pool:
        expected = np.zeros((32, 64), np.uint8)
        for slots, chosen in [
            ([9, 2, 30, 3, 4], None),
            ([10, 11, 12, 13, 14], None),
            ([19, 18, 17, 16, 15], None),
            ([20, 21], [4, 1]),
            ([], []),
        ]:
            assert send(pool, slots, data, chosen).slot_count == len(slots)
            expected[slots] = data if chosen is None else data[chosen]
        assert np.array_equal(pool.read(range(32), "a"), expected)


@pytest.mark.parametrize("upload", ["auto", "direct", "staged", "pull"])
def test_no_host_copy_and_no_device_memory_is_needed(bus, upload, monkeypatch):
    monkeypatch.setattr(bus, "host_buffer", None)
    data = rows(3)
    with full_pool(bus, upload, staging_bytes=0) as pool:
        pool.fill([5, 1, 9], copier(a=data))
        send(pool, [7, 2, 4], data)
        assert np.array_equal(pool.read([5, 1, 9, 7, 2, 4], "a"), [*data, *data])
        assert pool.device_bytes == 32 * 64


def test_shared_memory_is_filled_in_place(queue):
    with full_pool(queue, "zero_copy", streams={"a": 1 << 17}) as pool:
        addresses = {}
        pool.fill([8, 9, 2, 3], lambda part, rows: addresses.update({part.start: rows["a"].ctypes.data}))
        with pool.overwrite([]) as host:
            assert addresses == {0: host["a"][8].ctypes.data, 2: host["a"][2].ctypes.data}


@every_strategy
def test_nothing_waits_behind_a_gate_and_uploads_keep_their_order(bus, upload):
    strategy = upload() if upload is WriteRanges else upload
    first, second, third, seen = rows(3), rows(3), rows(2), np.zeros((32, 64), np.uint8)
    with full_pool(bus, strategy) as pool:
        gate, open_gate = gate_of(bus)
        try:
            pool.write([1, 4, 5], a=first)
            pool.flush(wait_for=[gate])
            report = send(pool, [9, 4, 20], second)
            bus.read(pool.buffers["a"], 0, seen)
            pool.fill([20, 5], copier(a=third))
            pool.stage(3).rows["a"][:] = 0  # Not the memory that is still on its way.
            assert report.event.command_execution_status > 0
        finally:
            open_gate()
        assert np.array_equal(pool.read([1, 9, 4, 20, 5], "a"), [first[0], *second[:2], *third])
        assert np.array_equal(seen[[1, 5, 9, 4, 20]], [first[0], first[2], *second])
    assert getattr(bus, "forced_gates", 0) == 0
    assert upload is not WriteRanges or strategy.seen == [1, 4, 5, 4, 9, 20, 5, 20]


@pytest.mark.parametrize("upload", ["auto", "direct", "staged", WriteRanges])
def test_blocks_are_not_reused_behind_a_running_kernel(queue, keep_busy, upload):
    with full_pool(queue, upload, 512) as pool:
        for _ in range(2):  # The first round builds the kernel, which outlasts the busy spell.
            data, order = rows(512), random.permutation(512)
            keep_busy()
            for slots in order.reshape(8, -1):
                send(pool, slots, data[slots])
            assert np.array_equal(pool.read(range(512), "a"), data)


@every_strategy
def test_the_host_copy_never_overwrites_filled_slots(bus, upload):
    old, new = rows(4), rows(1)
    with full_pool(bus, upload, kernels_store=False) as pool:
        pool.write([1, 2, 3, 8], a=old)
        pool.fill([2], copier(a=new))
        assert pool.dirty_slots.tolist() == [1, 3, 8]
        pool.flush()  # May bridge slot 2.
        pool.mark_dirty([1, 2])
        pool.flush()
        with pool.edit([2], "a") as shown:
            assert np.array_equal(shown, new)
        pool.flush()
        assert np.array_equal(pool.read([1, 2, 3], "a"), [old[0], new[0], old[2]])


@every_strategy
@pytest.mark.parametrize("error", [OSError, ValueError, KeyboardInterrupt])
def test_a_produce_that_raises_leaves_the_pool_sound(bus, upload, error):
    data, running = rows(100, 1 << 16), []

    def produce(part, rows):
        running.append(part)
        rows["a"][:] = 0
        running.pop()
        if part.stop > 60:
            raise error("truncated")

    with full_pool(bus, upload, 101, {"a": 1 << 16}) as pool:
        pool.write([100], a=data[:1])
        with pytest.raises(error, match="truncated"):
            pool.fill(range(100), produce)
        assert (running, pool.dirty_slots.tolist()) == ([], [100])
        pool.fill(range(100), copier(a=data))
        pool.flush()
        assert np.array_equal(pool.read(range(101), "a"), [*data, data[0]])


def test_a_send_that_the_device_gives_up_is_reported():
    bus, data = StrictBus(), rows(2)
    with full_pool(bus) as pool:
        pool.flush(wait_for=[gate := bus.gate()])
        send(pool, [7, 3], data)
        bus.open(gate, fail=True)
        with pytest.raises(DeviceError, match="2 slots from 3 to 7"):
            pool.flush()
        send(pool, [7, 3], data)
        assert np.array_equal(pool.read([7, 3], "a"), data)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda p, s: p.send([1], s), ValueError, "1 slots for 2 rows"),
        (lambda p, s: p.send([1, 1], s), PoolError, "slot 1 twice"),
        (lambda p, s: p.send([1, 32], s), PoolError, "out of range"),
        (lambda p, s: p.send([1, 2], s, [0, 0]), ValueError, "different indices from 0 to 1"),
        (lambda p, s: p.send([1], s, [2]), ValueError, "different indices"),
        (lambda p, s: p.send([1], s, [True]), TypeError, "rows must be integers"),
        (lambda p, s: p.send([1, 2], s.rows), TypeError, "a loan from stage"),
        (lambda p, s: full_pool(StrictBus()).send([1, 2], s), PoolError, "another pool"),
        (lambda p, s: p.stage(p.stage_capacity + 1), ValueError, "stage_capacity"),
        (lambda p, s: p.stage(1, "b"), ValueError, "no stream 'b'"),
        (lambda p, s: p.fill([4, 4], copier()), PoolError, "slot 4 twice"),
        (lambda p, s: p.fill([4], rows(1)), TypeError, "must be a function"),
        (lambda p, s: p.fill([4], lambda part, rows: rows.update(a=0)), TypeError, "store into it"),
        (lambda p, s: p.fill([4], lambda part, rows: p.flush()), PoolError, "cannot call the pool"),
    ],
)
def test_misuse_is_named_and_the_loan_survives_it(misuse, error, message):
    with full_pool(StrictBus()) as pool:
        staged = pool.stage(2)
        staged.rows["a"][:] = data = rows(2)
        with pytest.raises(error, match=message):
            misuse(pool, staged)
        pool.send([2, 1], staged)
        assert np.array_equal(pool.read([2, 1], "a"), data)


def test_a_loan_whose_rows_were_replaced_is_refused():
    with full_pool(StrictBus()) as pool:
        staged = pool.stage(1)
        staged.rows["a"] = rows(1)
        with pytest.raises(TypeError, match="store into it"):
            pool.send([0], staged)


def test_rows_that_are_returned_instead_of_stored_are_refused():
    with full_pool(StrictBus()) as pool:
        for produce in (lambda part, lent: rows(2), lambda part, lent: {"a": rows(2)}):
            with pytest.raises(TypeError, match="rows were returned"):
                pool.fill([0, 1], produce, "a")
        pool.fill([0, 1], lambda part, lent: np.take(np.ones_like(rows(1)), [0, 0], 0, lent["a"]), "a")
        assert (pool.read([0, 1], "a") == 1).all()


def test_a_loan_ends_once(bus):
    with full_pool(bus) as pool:
        sent, released, outliving = pool.stage(1), pool.stage(1), pool.stage(1)
        pool.send([0], sent)
        for staged in (sent, released):
            staged.release()
            with pytest.raises(PoolError, match="has ended"):
                pool.send([0], staged)
            with pytest.raises(ValueError, match="read-only"):
                staged.rows["a"][:] = 0
    outliving.rows["a"][:] = 1
    outliving.release()
    with pytest.raises(PoolError, match="closed"):
        pool.stage(1)


def test_threads_stage_while_another_call_holds_the_pool(queue):
    data = rows(32)

    def read(slot):
        staged = pool.stage(1)
        staged.rows["a"][:] = data[slot]
        return staged

    with full_pool(queue) as pool, ThreadPoolExecutor(4) as threads:
        loans = []
        pool.fill([0], lambda part, rows: loans.extend(threads.map(read, range(32), timeout=20)))
        list(threads.map(lambda slot: pool.send([slot], loans[slot]), range(32)))
        assert np.array_equal(pool.read(range(32), "a"), data)


def test_only_a_large_fill_uses_threads(queue):
    with full_pool(queue, streams={"a": 1024}) as pool:
        threads = set()
        pool.fill(range(32), lambda part, rows: threads.add(threading.current_thread()))
        assert threads == {threading.current_thread()}


def test_pinned_memory_is_sized_to_the_loan_reused_and_bounded(monkeypatch):
    monkeypatch.setattr(pinned, "KEPT_BYTES", 1_000_000)
    bus, sizes = StrictBus(), []
    bus.pinned = pinned.PinnedMemory(lambda size: sizes.append(size) or bus._pin(size))
    with full_pool(bus, streams={"a": 8192}) as pool:
        assert pool.stage_capacity == 2048
        for _ in range(5):
            send(pool, [5, 1, 3, 9], rows(4, 8192)).event.wait()
        assert len(sizes) == 1
        assert sizes[0] < 300_000
        for _ in range(2):
            for staged in [pool.stage(4) for _ in range(10)]:
                staged.release()
        assert len(sizes) == 10 + 10 - 1_000_000 // sizes[0]
