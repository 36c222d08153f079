import os
import signal
import threading
import time

import numpy as np
import pyopencl.array
import pytest

import treeletcl as tcl
from treeletcl.cache import residents
from treeletcl.display.sizes import parse_size
from treeletcl.files import gather
from treeletcl.pool import LowestFirst, merge_ranges

PAGES = 500
STREAMS = {"head": np.dtype((np.uint32, 4)), "tail bytes": 48}
PAGE_BYTES = 64
SOURCE = """
#include "pagecache.h"
kernel void fetch(TCL_CACHE_PARAMS, global const uint *pages, global int2 *found)
{
    TCL_CACHE_BEGIN(cache);
    int item = get_global_id(0), slot = tcl_page(&cache, pages[item]);
    found[item] = -1;
    if (slot < 0) return;
    global uint *head = tcl_row_head(&cache, slot);
    global uchar *tail = tcl_row_1(&cache, slot);
    found[item] = (int2)(head[3], tail[47]);
}
"""


class Source:
    """Page p holds `values[p]`. A read takes its values, and then waits for `gate`."""

    def __init__(self, count=PAGES):
        self.values, self.gate, self.bad, self.reads = np.arange(count) + 1000, threading.Event(), [], []
        self.gate.set()

    def __call__(self, pages, rows):
        rows["head"][:], rows["tail bytes"][:] = self.values[pages, None], self.values[pages, None] % 256
        self.reads.append(pages.tolist())
        assert self.gate.wait(60)
        if np.isin(pages, self.bad).any():
            raise OSError("bad sector")


@pytest.fixture
def source():
    return Source()


@pytest.fixture
def make(source, queue):
    caches = []

    def make(slot_count=20, **options):
        caches.append(tcl.PageCache(source, PAGES, STREAMS, queue=queue, slot_count=slot_count, **options))
        return caches[-1]

    yield make
    source.gate.set()
    for cache in caches:
        cache.close()


def use(cache, pages):
    """Return what a kernel finds in each page, or -1."""
    found = pyopencl.array.empty(cache.queue, (len(pages), 2), np.int32)
    cache.kernel(SOURCE, "fetch")(len(pages), pyopencl.array.to_device(cache.queue, np.uint32(pages)), found)
    head, tail = found.get().T
    assert ((head % 256 == tail) | (head < 0)).all()
    return head.tolist()


def resident(cache):
    return (cache.find(range(cache.page_count)) >= 0).nonzero()[0].tolist()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def drain(cache, **options):
    until(lambda: not cache.update(**options).pending_count)


def reads_end(cache):
    cache._reader.finished(0, 30)


@pytest.mark.parametrize("upload", tcl.UPLOAD_STRATEGIES)
def test_required_and_requested_pages_reach_kernels(make, upload):
    cache = make(upload=upload)
    slots = cache.require([7, 400, 7, 3])
    assert cache.pool.read(slots, "head")[:, 0].tolist() == [1007, 1400, 1007, 1003]
    assert use(cache, [400, 9, 250]) == [1400, -1, -1]
    drain(cache)
    assert use(cache, [400, 9, 250]) == [1400, 1009, 1250]
    stats = cache.stats
    assert (stats.loads, stats.bytes_uploaded, stats.resident_count, stats.evictions) == (5, 320, 5, 0)


def test_a_strategy_of_your_own_sees_every_upload(make):
    seen = []

    class Spy:
        def upload(self, upload):
            seen.extend(upload.slots)
            for stream in upload.streams:
                for start, stop in merge_ranges(upload.slots):
                    upload.bus.write(stream.buffer, start * stream.slot_bytes, stream.host[start:stop])

    cache = make(upload=Spy)
    cache.require(range(15))
    cache.prefetch(range(100, 110))
    drain(cache)
    assert use(cache, range(100, 110)) == list(range(1100, 1110))
    assert len(seen) == cache.stats.loads == 25


def test_the_most_wanted_load_first_within_the_budget(make):
    cache = make()
    use(cache, np.repeat(np.arange(12), np.arange(1, 13)))
    assert cache.update(4 * PAGE_BYTES) == tcl.UpdateReport(12, 0, 12)
    for first in (8, 4, 0):
        reads_end(cache)
        assert cache.update(4 * PAGE_BYTES).loaded_count == 4
        assert resident(cache) == list(range(first, 12))


def test_update_evicts_the_least_recently_used_and_never_what_the_frame_used(make):
    cache = make(4)
    cache.require([0, 1, 2, 3])
    for page in (2, 0, 3, 1):
        use(cache, [page])
        cache.update()
    for _ in range(3):
        use(cache, [1, 2, 3, 50, 50, 60])
        cache.update()
        reads_end(cache)
    assert resident(cache) == [1, 2, 3, 50]


def test_serving_finishes_work_far_larger_than_the_cache(make):
    cache, left = make(3), np.random.default_rng(0).permutation(PAGES)[:60]
    while len(left):
        found = np.array(use(cache, left))
        assert ((found < 0) | (found == left + 1000)).all()
        left = left[found < 0]
        assert (cache.serve() > 0) == (len(left) > 0)
    assert cache.stats.loads == 60


def test_pins_hold_slots_and_too_much_is_refused_with_nothing_lost(make):
    cache = make(4)
    slots = cache.pin([5, 6, 7])
    cache.pin([5])
    for page in range(100, 110):
        cache.require([page, 5])
    with pytest.raises(tcl.PoolError, match=r"2 pages don't fit.* 3 are pinned"):
        cache.require([1, 2, 6])
    assert cache.find([5, 6, 7]).tolist() == slots.tolist()
    cache.pin([109])
    use(cache, [1])
    with pytest.raises(tcl.PoolError, match="all 4 slots are pinned"):
        cache.serve()
    cache.unpin([5, 109, 300])
    cache.require([1, 2])
    assert resident(cache) == [1, 2, 6, 7]


def test_no_kernel_sees_an_invalidated_page_whether_resident_pinned_or_being_read(make, source):
    cache = make()
    cache.require([1])
    slot = cache.pin([2])
    source.gate.clear()
    cache.prefetch([3])
    until(lambda: [3] in source.reads)
    source.values[:] += 5000
    source.gate.set()
    cache.invalidate([1, 2, 3])
    drain(cache)
    assert use(cache, [1, 2, 3]) == [-1, 6002, -1]
    assert cache.find([2]) == slot
    drain(cache)
    assert use(cache, [1, 2, 3]) == [6001, 6002, 6003]


def test_a_pinned_page_whose_new_contents_cannot_be_read_comes_back_pinned(make, source):
    cache = make(2)
    cache.pin([2])
    source.values[2], source.bad = 7, [2]
    with pytest.raises(OSError, match="bad sector"):
        cache.invalidate([2])
    assert resident(cache) == []
    source.bad = []
    drain(cache)
    for page in range(10, 14):
        cache.require([page])
    assert use(cache, [2]) == [7]


def test_update_never_waits_for_a_slow_source(make, source):
    cache = make()
    cache.require([0])
    source.gate.clear()
    for _ in range(5):
        assert use(cache, [0, 1]) == [1000, -1]
        assert cache.update() == tcl.UpdateReport(1, 0, 1)
    source.gate.set()
    drain(cache)
    assert source.reads == [[0], [1]]


def test_requests_gather_while_every_thread_waits_for_the_source(make, source):
    cache = make(100)
    source.gate.clear()
    for count in range(1, 61):
        cache.fetch(cache.table.wanted(np.arange(count)), 1 << 20, 100)
        time.sleep(0.004)
    source.gate.set()
    reads_end(cache)
    cache.fetch(cache.table.wanted(np.arange(60)), 1 << 20, 100)
    drain(cache)
    assert resident(cache) == list(range(60))
    assert len(source.reads) <= 16


def test_a_bad_page_raises_and_keeps_no_other_from_loading(make, source):
    cache, source.bad, errors = make(200), [77], 0
    cache.require([0])
    for _ in range(8):
        use(cache, range(150))
        try:
            cache.update()
        except OSError:
            errors += 1
        reads_end(cache)
    assert errors
    assert resident(cache) == [page for page in range(150) if page != 77]


def test_a_source_that_returns_its_rows_is_an_error_and_not_garbage(queue):
    def read(pages, rows):
        return {"head": np.zeros((len(pages), 4), np.uint32)}

    with tcl.PageCache(read, PAGES, STREAMS, queue=queue) as cache:
        with pytest.raises(TypeError, match="rows were returned"):
            cache.require([1])
        assert resident(cache) == []


def test_a_source_that_replaces_its_rows_is_an_error_and_not_garbage(queue):
    def read(pages, rows):
        rows["head"] = np.zeros((len(pages), 4), np.uint32)

    with tcl.PageCache(read, PAGES, STREAMS, queue=queue) as cache:
        with pytest.raises(TypeError, match=r"rows\['head'\] was replaced"):
            cache.require([1])
        cache.prefetch([2])
        with pytest.raises(TypeError, match="was replaced"):
            drain(cache)
        assert resident(cache) == []


def test_an_allocator_of_whole_runs_is_asked_for_shorter_ones(make):
    class WholeRuns(LowestFirst):
        def allocate(self, count):
            return self.allocate_run(count) + np.arange(count)

    cache = make(8, allocator=WholeRuns)
    cache.require(range(8))
    cache.require([0, 2, 4, 6, 20, 21, 22, 23])
    assert use(cache, [20, 21, 22, 23, 6]) == [1020, 1021, 1022, 1023, 1006]


def test_a_failed_require_leaves_the_cache_sound(make, source):
    cache, source.bad = make(4), [9]
    cache.require([0, 1, 2, 3])
    with pytest.raises(OSError, match="bad sector"):
        cache.require([3, 8, 9])
    assert use(cache, range(10)) == [1000 + page if page in resident(cache) else -1 for page in range(10)]
    assert cache.stats.resident_count == len(resident(cache)) == 2
    cache.require([4, 5, 6, 7])
    assert use(cache, [4, 5, 6, 7]) == [1004, 1005, 1006, 1007]


def test_ctrl_c_at_any_moment_leaves_the_cache_sound(make):
    cache, random = make(8), np.random.default_rng(0)
    use(cache, [0])
    for delay in np.linspace(0, 0.003, 40):
        timer = threading.Timer(delay, signal.raise_signal, [signal.SIGINT])
        try:
            timer.start()
            while True:
                cache.require(random.integers(0, 30, 5))
                cache.prefetch(random.integers(0, 30, 3))
                cache.update()
        except KeyboardInterrupt:
            pass
        there = resident(cache)
        assert use(cache, range(30)) == [1000 + page if page in there else -1 for page in range(30)]
        assert cache.stats.resident_count == len(there)


def test_a_policy_sees_pages_and_cannot_change_them(make):
    class HighestFirst:
        def rank(self, candidates):
            assert candidates.boxes is None
            for array in (candidates.slots, candidates.pages, candidates.last_used):
                with pytest.raises(ValueError, match="read-only"):
                    array[:] = 0
            candidates.slots.flags.writeable = True
            candidates.slots[:] = 0
            return -candidates.pages

    cache = make(4, eviction=HighestFirst())
    cache.require([10, 40, 30, 20])
    cache.require([1, 2])
    assert use(cache, [1, 2, 10, 20, 30, 40]) == [1001, 1002, 1010, 1020, -1, -1]


def test_a_large_pool_shows_its_policy_a_sample_and_still_evicts_what_is_old(queue, monkeypatch):
    monkeypatch.setattr(residents, "SAMPLE_SLOTS", 512)
    sizes = []

    class Counting(tcl.LeastRecentlyUsed):
        def rank(self, candidates):
            sizes.append(len(candidates.slots))
            return super().rank(candidates)

    with tcl.PageCache(
        Source(20_000), 20_000, STREAMS, queue=queue, slot_count=10_000, eviction=Counting()
    ) as cache:
        cache.require(range(10_000))
        use(cache, range(0, 10_000, 2))
        for first in range(10_000, 12_000, 50):
            cache.require(range(first, first + 50))
        assert max(sizes) <= 600
        assert use(cache, range(0, 10_000, 2)) == list(range(1000, 11_000, 2))


def test_more_requests_than_the_list_holds_are_asked_for_again(queue):
    with tcl.PageCache(Source(3000), 3000, STREAMS, queue=queue, slot_count=100) as cache:
        left = np.arange(3000)
        while len(left := left[np.array(use(cache, left)) < 0]):
            assert cache.serve()
        assert cache.stats.loads == 3000


@pytest.mark.parametrize("memory", [7000, "20 KiB", "1 GiB"])
def test_device_memory_bounds_the_pool_and_its_tables(source, queue, memory):
    with tcl.PageCache(source, PAGES, STREAMS, memory, queue) as cache:
        cache.require(range(cache.stats.slot_count))
        limit = parse_size(memory)
        assert cache.stats.device_bytes <= limit
        assert cache.stats.slot_count == PAGES or cache.stats.device_bytes > limit - 2 * PAGE_BYTES


def test_bad_input_is_named(make, source):
    cache = make()
    for call, error, message in [
        (lambda: cache.require([PAGES]), ValueError, "page 500 is out of range"),
        (lambda: cache.prefetch([-1]), ValueError, "page -1 is out of range"),
        (lambda: cache.pin([1.5]), TypeError, "must be integers"),
        (lambda: cache.update(10), ValueError, "least that loads anything is 64"),
        (lambda: cache.kernel(SOURCE, "fetc"), ValueError, "it has fetch"),
        (lambda: (use(cache, [777]), cache.update()), ValueError, "a kernel asked for page 777"),
        (lambda: tcl.PageCache(source, PAGES, STREAMS, 100), tcl.PoolError, "least that works is"),
        (lambda: tcl.PageCache(source, 0, STREAMS), ValueError, "page_count is 0"),
        (lambda: tcl.PageCache(None, 1, STREAMS), TypeError, "read must be a function"),
        (lambda: (cache.close(), cache.require([0])), tcl.PoolError, "closed"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("has_batches", [True, False])
def test_pages_come_from_a_file_and_a_truncated_one_is_an_error(tmp_path, queue, monkeypatch, has_batches):
    if not has_batches:
        monkeypatch.setattr(gather, "_MOST_RUNS", 10**9)
    data, path = np.random.default_rng(0).integers(0, 256, (3000, PAGE_BYTES), np.uint8), tmp_path / "pages"
    path.write_bytes(b"header" + data.tobytes())
    with tcl.PageFile(path, offset=6) as file, tcl.PageCache(file, 3000, STREAMS, queue=queue) as cache:
        pages = np.random.default_rng(1).permutation(2000)[:1500]
        slots = cache.require(pages)
        found = np.hstack([cache.pool.read(slots, name).view(np.uint8) for name in STREAMS])
        np.testing.assert_array_equal(found, data[pages])
        os.truncate(path, 6 + 2500 * PAGE_BYTES + 20)
        with pytest.raises(tcl.SourceError, match="ends before the end of page 25"):
            cache.require(range(2000, 2600, 2))
