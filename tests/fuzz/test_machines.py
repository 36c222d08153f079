"""Correct classes pass the machines, planted faults are caught, and each fault's script shows it again."""

import re
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import settings

from tests.fuzz.planted import CORRECT, FAULTS, FirstFit, LastFreedFirst, WriteRanges, take
from treeletcl import UPLOAD_STRATEGIES
from treeletcl.cache.admission import Admission
from treeletcl.cache.reader import Reader
from treeletcl.testing import (
    CheckedCache,
    CheckedSource,
    allocator,
    fuzz_cache,
    fuzz_fill,
    fuzz_pool,
    pool_machine,
    shrinking,
)
from treeletcl.testing.calls import PATIENCE_SECONDS
from treeletcl.testing.scripts import _numbers

TestAuto = pool_machine().TestCase
TestAuto.settings = settings(TestAuto.settings, max_examples=10)


@pytest.fixture
def hurry(monkeypatch):
    monkeypatch.setattr(shrinking, "_CPU_SECONDS", 0.05)


@pytest.fixture
def no_tour(monkeypatch):
    monkeypatch.setattr("treeletcl.testing.PoolMachine.tour", lambda self: iter(()))


@pytest.fixture
def impatient():
    token = PATIENCE_SECONDS.set(0.3)
    yield
    PATIENCE_SECONDS.reset(token)


def caught(run, message):
    """Return a fault's script, having checked that it raises the same error."""
    with pytest.raises(Exception, match=message) as fault:
        run()
    assert fault.value.script in fault.value.__notes__[0]
    with pytest.raises(fault.type, match=message):
        exec(fault.value.script, {})
    return fault.value.script


def body(script):
    return script.partition("\nwith ")[2].splitlines()[1:]


@pytest.mark.parametrize("upload", UPLOAD_STRATEGIES)
@pytest.mark.parametrize("device", ["strict", "real"])
def test_a_built_in_strategy_passes_the_random_search(upload, device, no_tour):
    fuzz_pool(upload, device=device, examples=10 if device == "strict" else 3)


def test_the_tour_runs_on_the_device(queue):
    fuzz_pool("staged", device=queue, examples=1)


@pytest.mark.parametrize("name", ["Aligns", "copies_its_part"])
def test_a_correct_class_passes(name, no_tour):
    CORRECT[name](examples=3)


def test_a_cache_passes_with_classes_of_the_user(queue):
    CORRECT["LocksItsFiles"](batch=300, upload=WriteRanges, queue=queue, examples=5)


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "ScansForEver"])
def test_a_planted_fault_is_caught_and_its_script_shows_it(name, hurry):
    assert name in caught(FAULTS[name].run, FAULTS[name].message)


def test_a_script_has_the_fewest_calls_and_what_reached_the_class():
    assert body(caught(FAULTS["DropsAfter19"].run, "slot 19"))[:3] == [
        "    pool.allocate(20)",
        "    pool.write(np.r_[0:20])",
        "    pool.flush()",
    ]
    assert body(caught(FAULTS["NeverCoalesces"].run, "refused")) == [
        "    allocator.allocate_run(1)",
        "    # NeverCoalesces.allocate_run(1) -> 0",
        "    allocator.free([0])",
        "    # NeverCoalesces.free([0])",
        "    allocator.allocate_run(2)",
        "    # NeverCoalesces.allocate_run(2) raised PoolError",
    ]


def test_a_script_for_a_main_program_runs_in_a_new_process(tmp_path):
    program = """
import numpy
from treeletcl.testing import fuzz_pool
MOST = 5
class Mine:
    def upload(self, upload):
        for stream in upload.streams:
            for slot in numpy.sort(upload.slots)[:MOST]:
                upload.bus.write(stream.buffer, slot * stream.slot_bytes, stream.host[slot])
fuzz_pool(Mine)
"""
    errors = []
    for name in ("program.py", "script.py"):
        (tmp_path / name).write_text(program)
        errors.append(
            subprocess.run([sys.executable, tmp_path / name], capture_output=True, text=True).stderr
        )
        program = errors[0].partition("# This script shows the fault.\n")[2]
    assert "fuzz_pool" not in program
    first, second = (re.findall("^AssertionError: .*", text, re.MULTILINE) for text in errors)
    assert first == second
    assert "slot 5" in first[0]


def test_a_script_holds_a_function_s_own_source_and_arrays():
    tiles = np.arange(40, dtype=np.float32).reshape(10, 4)

    def read(pages, rows):
        rows["a"][:] = tiles[pages % 9]

    caught(lambda: fuzz_cache(read, 10, {"a": (np.float32, 4)}, expected={"a": tiles}), "number 9")


def test_a_script_holds_a_class_that_a_function_defines():
    class Local(FirstFit):
        def free(self, slots):
            super().free(slots[:2])

    assert "class Local(FirstFit):" in caught(lambda: fuzz_pool(allocator=Local), "refused")


@pytest.mark.parametrize(
    "numbers", [[], [4], [3, 3, 3, 3, 3], [5, 4, 3, 2, 1, 0], [9, 0, 2, 4, 6, 7, 8, 9, 10]]
)
def test_slots_print_as_they_are(numbers):
    assert list(eval(_numbers(numbers))) == numbers


def test_the_random_search_reports_what_the_tour_misses(no_tour):
    caught(FAULTS["RangeOneShort"].run, "in slot")


def test_calls_that_never_return_are_faults(impatient, hurry):
    lock = threading.Lock()

    def keeps_its_lock(pages, rows):
        lock.acquire()

    caught(FAULTS["ScansForEver"].run, "did not return")
    with pytest.raises(AssertionError, match="did not return"):
        fuzz_fill(keeps_its_lock, 4, {"a": 1})


def test_a_slow_allocator_is_spared_the_large_pools(monkeypatch):
    monkeypatch.setattr(allocator.CheckedAllocator, "slowest_seconds", 1.0)
    with pytest.warns(UserWarning, match="at most 1100 slots"):
        allocator.AllocatorMachine.having(allocator=LastFreedFirst).fuzz(1)


def test_a_source_may_leave_the_padding_of_a_struct():
    def read(pages, rows):
        rows["a"]["on"], rows["a"]["power"] = True, pages

    with CheckedSource(read, 9, {"a": np.dtype([("on", "?"), ("power", "f4")], align=True)}) as source:
        assert source.rows(np.array([2]))["a"].tobytes() == b"\1\0\0\0" + np.float32(2).tobytes()


@pytest.mark.parametrize(
    ("kind", "method", "message"),
    [(Reader, "invalidate", "holds"), (Admission, "set_pinned", "pinned")],
)
def test_the_machine_catches_a_fault_in_the_cache(kind, method, message, monkeypatch, hurry):
    monkeypatch.setattr(kind, method, lambda *_: None)
    caught(fuzz_cache, message)


def test_what_a_frame_requests_lands_before_older_reads():
    with CheckedCache(40, page_seconds=1) as cache:
        cache.require(range(100, 138), pin=True)
        cache.prefetch(range(200, 240))
        for _ in range(2):
            cache.use([1, 2])
            cache.update()
            cache.end_reads()
        assert cache.resident[:2].tolist() == [1, 2]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="their streams"):
        fuzz_cache(take)
    with pytest.raises(TypeError, match="class"):
        fuzz_cache(eviction=object())
    with pytest.raises(ValueError, match="'strict', 'real'"):
        fuzz_pool(device="gpu")
