"""Strategies, allocators, policies and sources with one fault each, and correct ones that look suspect."""

import io
import threading
from dataclasses import dataclass
from functools import partial

import numpy as np

from treeletcl import PoolError
from treeletcl.pool import LowestFirst, merge_ranges
from treeletcl.testing import fuzz_cache, fuzz_fill, fuzz_pool


@dataclass
class Fault:
    role: str
    run: partial
    message: str
    """What the error must say, so that a mistake in planting doesn't count as a catch."""
    is_rare: bool
    """Whether it needs a large or rare state."""


FAULTS: dict[str, Fault] = {}
CORRECT: dict[str, partial] = {}

STREAMS = {"heights": np.dtype((np.float32, 4)), "flags": 2}
PAGE_COUNT = 70_000
DATA = {
    "heights": np.random.default_rng(0).random((PAGE_COUNT, 4), np.float32),
    "flags": np.random.default_rng(1).integers(0, 256, (PAGE_COUNT, 2), np.uint8),
}
DATA["flags"][::7] = 0


def strategy(kind):
    return partial(fuzz_pool, upload=kind)


def allocator(kind):
    return partial(fuzz_pool, allocator=kind)


def policy(kind):
    return partial(fuzz_cache, eviction=kind)


def source(read, **options):
    return partial(fuzz_cache, read, PAGE_COUNT, STREAMS, **options)


def producer(produce):
    return partial(fuzz_fill, produce, PAGE_COUNT, STREAMS)


def planted(role, message, rare=False, **options):
    def register(kind):
        FAULTS[kind.__name__] = Fault(role.__name__, role(kind, **options), message, rare)
        return kind

    return register


def correct(role):
    def register(kind):
        CORRECT[kind.__name__] = role(kind)
        return kind

    return register


# Strategies


def write_ranges(upload, ranges):
    for stream in upload.streams:
        for start, stop in ranges:
            upload.bus.write(stream.buffer, start * stream.slot_bytes, stream.host[start:stop])


@correct(strategy)
class WriteRanges:
    def upload(self, upload):
        write_ranges(upload, merge_ranges(upload.slots).tolist())


@planted(strategy, "in slot")
class RangeOneShort:
    def upload(self, upload):
        write_ranges(
            upload, [(start, max(stop - 1, start + 1)) for start, stop in merge_ranges(upload.slots)]
        )


@planted(strategy, "dbdb|held db")
class UnwrittenGap:
    def upload(self, upload):
        start, stop = upload.slots[0], upload.slots[-1] + 1
        for stream in upload.streams:
            size = stream.slot_bytes
            array, event = upload.bus.map(stream.buffer, start * size, (stop - start) * size, invalidate=True)
            upload.bus.wait(event)
            array.reshape(-1, size)[upload.slots - start] = stream.host[upload.slots]
            upload.bus.unmap(array)


@planted(strategy, "in slot")
class BridgesOverKernelStores:
    def upload(self, upload):
        write_ranges(upload, [(upload.slots[0], upload.slots[-1] + 1)])


@planted(strategy, "over budget", rare=True)
class BridgesPastTheBudget:
    def upload(self, upload):
        ranges = merge_ranges(upload.slots, 3 if upload.spare_bytes else 0)
        write_ranges(upload, ranges)
        return ranges


@planted(strategy, "in slot", rare=True)
class DropsAfter19:
    def upload(self, upload):
        write_ranges(upload, merge_ranges(upload.slots[:19]))


@planted(strategy, "in slot", rare=True)
class DropsAfter1024Ranges:
    def upload(self, upload):
        write_ranges(upload, merge_ranges(upload.slots)[:1024])


@planted(strategy, "in slot", rare=True)
class LosesAFullLastBatch:
    """Wrong only for a multiple of 256 slots."""

    def upload(self, upload):
        count = len(upload.slots)
        write_ranges(upload, merge_ranges(upload.slots[: (count - 1) // 256 * 256 + count % 256]))


@planted(strategy, "in slot", rare=True)
class SlotsIn16Bits:
    def upload(self, upload):
        write_ranges(upload, merge_ranges(np.unique(upload.slots & 0xFFFF)))


@planted(strategy, "in slot", rare=True)
class RangesOfAtMost16MiB:
    def upload(self, upload):
        most = (16 << 20) // upload.slot_bytes
        write_ranges(upload, [(start, min(stop, start + most)) for start, stop in merge_ranges(upload.slots)])


@planted(strategy, "changed before")
class StagingReusedEarly:
    """Right within one flush; the next one overwrites rows that may still be on their way."""

    turns = 1

    def __init__(self):
        self.staging, self.turn = {}, 0

    def upload(self, upload):
        self.turn = (self.turn + 1) % self.turns
        for stream in upload.streams:
            staging = self.staging.setdefault((stream.name, self.turn), np.empty_like(stream.host))
            row = 0
            for start, stop in merge_ranges(upload.slots):
                rows = staging[row : (row := row + stop - start)]
                rows[:] = stream.host[start:stop]
                upload.bus.write(stream.buffer, start * stream.slot_bytes, rows)


@planted(strategy, "changed before", rare=True)
class RingOf64NeverWaits(StagingReusedEarly):
    turns = 64


@planted(strategy, "in slot", rare=True)
class SkipsRowsOfZeros:
    def upload(self, upload):
        is_used = np.any([stream.host[upload.slots].any(axis=1) for stream in upload.streams], axis=0)
        write_ranges(upload, merge_ranges(upload.slots[is_used]))


@planted(strategy, "in slot", rare=True)
class KeepsTheFirstHostArray:
    """The rows of `send` may come in another array."""

    def __init__(self):
        self.hosts = {}

    def upload(self, upload):
        for stream in upload.streams:
            host = self.hosts.setdefault(stream.name, stream.host)
            for start, stop in merge_ranges(upload.slots):
                upload.bus.write(stream.buffer, start * stream.slot_bytes, host[start:stop].copy())


# Allocators


@correct(allocator)
class FirstFit:
    """Serves only runs, even when any slots would do, and so has to refuse."""

    def __init__(self, slot_count):
        self.runs = [(0, slot_count)]

    def allocate(self, count):
        return np.arange(count) + self.allocate_run(count)

    def allocate_run(self, count):
        for index, (start, stop) in enumerate(self.runs):
            if (first := self.place(start, stop, count)) is not None:
                self.runs[index : index + 1] = [
                    r for r in ((start, first), (first + count, stop)) if r[0] < r[1]
                ]
                return first
        raise PoolError("fragmented")

    def place(self, start, stop, count):
        return start if stop - start >= count else None

    def free(self, slots):
        runs, self.runs = sorted(self.runs + [tuple(run) for run in merge_ranges(slots).tolist()]), []
        for start, stop in runs:
            if self.runs and self.runs[-1][1] == start and self.joins(self.runs[-1][0], start, stop):
                start = self.runs.pop()[0]
            self.runs.append((start, stop))

    def joins(self, start, middle, stop):
        return True


@planted(allocator, "refused")
class AlignsWithoutSaying(FirstFit):
    def place(self, start, stop, count):
        return super().place(start + -start % 8, stop, count)


@correct(allocator)
class Aligns(AlignsWithoutSaying):
    def run_needed(self, count):
        return count + 7


@correct(allocator)
class LastFreedFirst:
    def __init__(self, slot_count):
        self.stack = list(range(slot_count))

    def allocate(self, count):
        return [self.stack.pop() for _ in range(count)]

    def free(self, slots):
        self.stack += slots.tolist()


@planted(allocator, "refused")
class NeverCoalesces(FirstFit):
    def joins(self, start, middle, stop):
        return False


@planted(allocator, "refused", rare=True)
class CoalescesUpTo4096(FirstFit):
    def joins(self, start, middle, stop):
        return stop - start <= 4096


@planted(allocator, "refused", rare=True)
class Keeps2048Runs(FirstFit):
    def free(self, slots):
        super().free(slots)
        del self.runs[2048:]


@planted(allocator, "refused")
class MissesAnExactFit(FirstFit):
    def place(self, start, stop, count):
        return start if stop - start > count else None


@planted(allocator, "twice")
class SlotHandedOutTwice(LowestFirst):
    """Takes back one slot too many when it is given neighbours."""

    def free(self, slots):
        neighbours = len(slots) > 1 and slots[1] == slots[0] + 1
        super().free(np.union1d(slots, [max(slots[0] - 1, 0)]) if neighbours else slots)


@planted(allocator, "twice", rare=True)
class FreeListIn16Bits(LastFreedFirst):
    def free(self, slots):
        self.stack += slots.astype(np.uint16).tolist()


@planted(allocator, "empty list", rare=True)
class LosesEvery1000thFree(LastFreedFirst):
    frees = 0

    def free(self, slots):
        self.frees += 1
        super().free(slots[self.frees % 1000 == 0 :])


@planted(allocator, "did not return")
class ScansForEver:
    """Next fit that wraps to slot 1."""

    def __init__(self, slot_count):
        self.is_free, self.cursor = [True] * slot_count, 0

    def allocate(self, count):
        slots = []
        while len(slots) < count:
            if self.is_free[self.cursor]:
                self.is_free[self.cursor] = False
                slots.append(self.cursor)
            self.cursor = self.cursor + 1 if self.cursor + 1 < len(self.is_free) else min(self.cursor, 1)
        return slots

    def free(self, slots):
        for slot in slots:
            self.is_free[slot] = True


# Policies


@correct(policy)
class Random:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def rank(self, candidates):
        return self.random.random(len(candidates.slots))


@planted(policy, "read-only")
class RanksInPlace:
    def rank(self, candidates):
        ranks = candidates.last_used
        ranks -= ranks.min()
        return ranks


@planted(policy, "NaN")
class DividesByTheSpread:
    def rank(self, candidates):
        with np.errstate(invalid="ignore"):
            return (candidates.last_used - candidates.last_used.min()) / np.ptp(candidates.last_used)


@planted(policy, "out of bounds", rare=True)
class TableOf16384Slots:
    def __init__(self):
        self.chances = np.zeros(16384)

    def rank(self, candidates):
        self.chances[candidates.slots] += 1
        return -self.chances[candidates.slots]


@planted(policy, "a number for each", rare=True)
class RanksTheFirst4096:
    def rank(self, candidates):
        return candidates.last_used[:4096]


@planted(policy, "out of bounds for int32", rare=True)
class ClockIn32Bits:
    def rank(self, candidates):
        return np.array(candidates.last_used.tolist(), np.int32)


# Sources


@correct(source)
def take(pages, rows):
    for name, array in rows.items():
        np.take(DATA[name], pages, axis=0, out=array, mode="clip")


@planted(source, "what it gave for that one alone")
def assumes_neighbours(pages, rows):
    take(pages[0] + np.arange(len(pages)), rows)


@planted(source, "left that byte")
def skips_empty_pages(pages, rows):
    rows["heights"][:] = DATA["heights"][pages]
    is_used = DATA["flags"][pages].any(axis=1)
    rows["flags"][is_used] = DATA["flags"][pages[is_used]]


@planted(source, "was replaced")
def replaces_its_rows(pages, rows):
    for name in rows:
        rows[name] = DATA[name][pages]


@planted(source, "in row 1024", rare=True)
def reads_at_most_1024(pages, rows):
    take(pages[:1024], {name: array[:1024] for name, array in rows.items()})


@planted(source, "`expected`", rare=True, expected=DATA)
def pages_in_16_bits(pages, rows):
    take(pages.astype(np.uint16), rows)


@planted(source, "same time", rare=True)
class SharesAFilePosition:
    def __init__(self):
        self.files = {name: io.BytesIO(array.tobytes()) for name, array in DATA.items()}

    def __call__(self, pages, rows):
        for name, array in rows.items():
            for page, row in zip(pages.tolist(), array, strict=True):
                self.files[name].seek(page * row.nbytes)
                self.files[name].readinto(row)


@correct(source)
class LocksItsFiles(SharesAFilePosition):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __call__(self, pages, rows):
        with self.lock:
            super().__call__(pages, rows)


@planted(source, "gave db", rare=True)
class RemembersItsRows:
    """Keeps views of rows, which are void once the call has returned."""

    def __init__(self):
        self.kept = {}

    def __call__(self, pages, rows):
        take(pages, rows)
        for page, row in zip(pages.tolist(), rows["flags"], strict=True):
            row[:] = self.kept.setdefault(page, row)


@correct(producer)
def copies_its_part(part, rows):
    for name, array in rows.items():
        array[:] = DATA[name][part]


@planted(producer, "alone")
def ignores_where_a_long_part_starts(part, rows):
    copies_its_part(part if part.stop - part.start == 1 else slice(part.stop - part.start), rows)
