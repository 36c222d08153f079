"""Slot sets, the ledger, the dirty set and range merging, against Python's own sets. No device is used."""

import doctest
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treeletcl import PoolError
from treeletcl.pool import aligned, copying, free, ranges, slots, structs
from treeletcl.pool.allocator import Ledger
from treeletcl.pool.dirty import DirtySet, SlotBatch, within_budget

some_slots = st.sets(st.integers(0, 29))


def array(members):
    return np.array(sorted(members), np.int64)


@pytest.mark.parametrize("module", [aligned, free, ranges, slots, structs])
def test_the_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert (failed, bool(attempted)) == (0, True)


@given(st.lists(st.tuples(st.booleans(), some_slots, st.integers(0, 31))))
def test_a_slot_set_is_a_sorted_set(steps):
    members, model = slots.SlotSet(120_000), set()
    for adding, few, count in steps:
        chosen = {4000 * slot for slot in few}  # Spread over several blocks.
        (members.add if adding else members.discard)(array(chosen))
        model = model | chosen if adding else model - chosen
        assert members.lowest(count).tolist() == sorted(model)[:count]
        assert bool(members) == bool(model)


@given(some_slots, st.integers(0, 5))
def test_ranges_bridge_exactly_the_small_gaps(members, max_gap):
    expected = []
    for slot in sorted(members):
        if expected and slot - expected[-1][1] <= max_gap:
            expected[-1][1] = slot + 1
        else:
            expected.append([slot, slot + 1])
    assert ranges.merge_ranges(array(members), max_gap).tolist() == expected
    assert ranges.count_ranges(array(members)) == len(ranges.merge_ranges(array(members)))


@given(st.lists(st.tuples(st.booleans(), some_slots, st.sampled_from(["a", "b", "ab"]))), st.integers(0, 60))
def test_the_dirty_set_and_its_budget(steps, budget):
    sizes = {"a": 3, "b": 5}
    dirty, model = DirtySet(30, sizes), set()

    def pairs(batches):
        return sorted((slot, name) for batch in batches for slot in batch.slots for name in batch.streams)

    for adding, chosen, names in steps:
        batch = SlotBatch(array(chosen), tuple(names))
        (dirty.add if adding else dirty.discard)(batch)
        model = model | set(pairs([batch])) if adding else model - set(pairs([batch]))
        assert pairs(dirty.batches()) == sorted(model)
    prefixes = [sorted(p for p in model if p[0] <= last) for last in sorted({slot for slot, _ in model})]
    fitting = [prefix for prefix in prefixes if sum(sizes[name] for _, name in prefix) <= budget]
    assert pairs(within_budget(dirty.batches(), sizes, budget)) == (fitting or prefixes[:1] or [[]])[-1]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ledger: ledger.allocate(5), "5 slots were asked for and 4 of 8"),
        (lambda ledger: ledger.free(np.array([1, 6])), "Slot 6 is already free"),
        (lambda ledger: ledger.free(np.array([2, 1, 2])), "Slot 2 is given more than once"),
        (lambda ledger: ledger.free(np.array([1, 8])), "Slot 8 is out of range"),
        (lambda ledger: ledger.free(np.array([1, -1])), "Slot -1 is out of range"),
        (lambda ledger: ledger.check(np.array([5, 0])), "Slot 5 is not allocated"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, message):
    ledger = Ledger(8)
    ledger.allocate(4)
    with pytest.raises(PoolError, match=message):
        misuse(ledger)
    assert ledger.allocate(4).tolist() == [4, 5, 6, 7]


@given(st.lists(st.tuples(some_slots, st.integers(0, 8), st.booleans())))
def test_the_allocator_takes_the_lowest_slots_and_the_best_fitting_run(steps):
    ledger, unused = Ledger(30), set(range(30))
    ledger.allocate(25)
    unused -= set(range(25))
    for freed, count, contiguous in steps:
        ledger.free(array(freed - unused))
        unused |= freed
        runs = [list(run) for is_free, run in itertools.groupby(range(30), unused.__contains__) if is_free]
        assert ledger.fragmentation == (1 - max(map(len, runs)) / len(unused) if unused else 0)
        choices = sorted(runs, key=len) if contiguous and count else [sorted(unused)]
        expected = next((run[:count] for run in choices if len(run) >= count), None)
        if expected is None:
            message = "exhausted" if count > len(unused) else f"longest free run has {max(map(len, runs))};"
            with pytest.raises(PoolError, match=message):
                ledger.allocate(count, contiguous)
        else:
            assert ledger.allocate(count, contiguous).tolist() == expected
            unused -= set(expected)


def test_an_allocator_without_runs_serves_all_but_contiguous_requests():
    class Highest:
        def __init__(self, slot_count):
            self.slots = list(range(slot_count))

        def allocate(self, count):
            return [self.slots.pop() for _ in range(count)]

    ledger = Ledger(8, Highest)
    with pytest.raises(PoolError, match="Highest serves no contiguous requests"):
        ledger.allocate(2, contiguous=True)
    assert ledger.allocate(2).tolist() == [7, 6]


def test_a_large_fragmented_pool_hands_out_its_lowest_slots():
    ledger = Ledger(1_000_000)
    freed = np.random.default_rng(0).permutation(ledger.allocate(1_000_000))[:30_000]
    ledger.free(freed)
    assert np.array_equal(ledger.allocate(10_000), np.sort(freed)[:10_000])


def test_copies_on_threads_match_numpy():
    random = np.random.default_rng(0)
    chosen = random.permutation(3000)[:1001]
    pairs = [(np.zeros((3000, n), np.uint8), random.integers(0, 256, (1001, n), np.uint8)) for n in (4096, 7)]
    copying.scatter(chosen, pairs)
    gathered = [(whole, np.empty_like(packed)) for whole, packed in pairs]
    copying.gather(chosen, gathered)
    for (whole, packed), (_, back) in zip(pairs, gathered, strict=True):
        assert np.array_equal(whole[chosen], packed)
        assert np.array_equal(back, packed)
        assert whole.sum() == packed.sum()
