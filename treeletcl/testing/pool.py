"""The Hypothesis machines for a slot pool: one for all of it, and one for `fill`, `stage` and `send`."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from treeletcl.pool import LowestFirst
from treeletcl.pool.allocator import AllocatorFactory
from treeletcl.pool.filling import Produce
from treeletcl.pool.slots import Slots
from treeletcl.pool.streams import StreamSpec
from treeletcl.pool.upload import StrategyFactory
from treeletcl.testing.allocator import MOST_SLOTS, AllocatorMachine
from treeletcl.testing.checked_pool import CheckedPool, Device, check_device
from treeletcl.testing.machine import PATTERNS, PICKS, Machine, Pick, sizes, thresholds
from treeletcl.testing.source import BATCH, CheckedProduce, Expected, source_machine

_SLOT_BYTES = [(16,), (16, 48), (3, 8), (32, 4, 16), (8, 8), (1,), (260, 1), (4, 12, 7, 2, 64)]
_OPTIONS: list[dict[str, Any]] = [{}, {"kernels_store": False}, {"unified": True}, {"pulls": False}]
_OPTIONS += [{"staging_bytes": size} for size in (0, 160, 4096)]
_ONLY = st.sampled_from([None, None, "a", "b", "c"])
_ALL = Pick("first", 1 << 30)


class FillMachine(Machine[CheckedPool]):
    """Fills that fail, and loans that are slow, given up, or sent out of order, among other uploads."""

    upload: ClassVar[str | StrategyFactory] = "auto"
    allocator: ClassVar[AllocatorFactory] = LowestFirst
    device: ClassVar[Device] = "strict"

    @initialize(
        slot_count=sizes(MOST_SLOTS),
        slot_bytes=st.sampled_from(_SLOT_BYTES),
        options=st.fixed_dictionaries(
            {
                "kernels_store": st.sampled_from([True, True, False]),
                "staging_bytes": st.sampled_from([16 << 20, 4096, 160, 0]),
                "unified": st.sampled_from([False, False, False, True]),
                "pulls": st.booleans(),
            }
        ),
    )
    def create(self, slot_count: int, slot_bytes: tuple[int, ...], options: dict[str, Any]) -> None:
        kind, streams = type(self), dict(zip("abcde", slot_bytes, strict=False))
        allocator = kind.allocator if slot_count <= MOST_SLOTS else LowestFirst
        self.checked = CheckedPool(slot_count, streams, kind.upload, allocator, kind.device, **options)
        self.checked.allocate(self.checked.guaranteed_count)

    @rule(pick=PICKS, only=_ONLY, byte=st.sampled_from([None, None, 0, 255]), flush=st.booleans())
    def write(self, pick: Pick, only: str | None = None, byte: int | None = None, flush: bool = True) -> None:
        self.checked.write(self._slots(pick), only, byte)
        if flush:
            self.checked.flush()

    @rule(pick=PICKS, only=_ONLY, fails=st.sampled_from([False, False, True]))
    def fill(self, pick: Pick, only: str | None = None, fails: bool = False) -> None:
        self.checked.fill(self._slots(pick), only, fails)

    @rule(counts=st.lists(sizes(MOST_SLOTS), min_size=1, max_size=3), only=_ONLY)
    def stage(self, counts: list[int], only: str | None = None) -> None:
        for count in counts:
            self.checked.stage(count, only)

    @rule(pick=PICKS, loan=st.integers(0, 5), is_given_up=st.sampled_from([False, False, False, True]))
    def send(self, pick: Pick, loan: int = 0, is_given_up: bool = False) -> None:
        self.checked.send(self._slots(pick)[: 0 if is_given_up else None], loan)

    @rule(pick=PICKS, only=_ONLY)
    def kernel_store(self, pick: Pick, only: str | None = None) -> None:
        self.checked.kernel_store(self._slots(pick), only)

    @rule(pick=PICKS, count=sizes(MOST_SLOTS), run=st.booleans())
    def reallocate(self, pick: Pick, count: int, run: bool) -> None:
        self.checked.free(self._slots(pick))
        (self.checked.allocate_run if run else self.checked.allocate)(
            min(count, self.checked.pool.free_count + 1)
        )

    @rule()
    def hold(self) -> None:
        self.checked.hold()

    @rule(pick=PICKS)
    def read(self, pick: Pick) -> None:
        self.checked.wait()
        self.checked.read(self._slots(pick))

    def tour(self) -> Iterator[None]:
        for slot_count, slot_bytes in ((12, (8, 8)), (300, (3, 16)), (72, (65_540,))):
            for is_held in (False, True)[: 2 if slot_count != 72 else 1]:
                self.create(slot_count, slot_bytes, {"kernels_store": is_held})
                self.write(Pick("every other", 4), flush=False)
                if is_held:
                    self.hold()
                self.fill(Pick("shuffled", slot_count - 2))
                if slot_count != 72:
                    self.fill(Pick("run", 5, 1), "b", fails=True)
                    self.stage([4, slot_count // 2, 3, 2])
                    for loan, pattern in ((1, "every other"), (2, "last"), (0, "random")):
                        self.send(Pick(pattern, slot_count // 2 if loan else 3), loan)
                    self.write(Pick("spread", 5))
                yield

    def _slots(self, pick: Pick) -> Slots:
        return pick.of(self.checked.held)


class PoolMachine(FillMachine):
    """Random use of one pool. `pool_machine` makes a subclass with the class attributes set."""

    @rule(pick=PICKS, only=_ONLY)
    def overwrite(self, pick: Pick, only: str | None) -> None:
        self.checked.overwrite(self._slots(pick), only)

    @rule(pick=PICKS, only=_ONLY)
    def edit(self, pick: Pick, only: str | None) -> None:
        self.checked.edit(self._slots(pick), only)

    @rule(pick=PICKS, budget=st.none() | sizes(5000), times=st.integers(1, 4), gated=st.booleans())
    def flush(self, pick: Pick, budget: int | None, times: int = 1, gated: bool = False) -> None:
        """With a budget, each flush follows the one before with no wait between them."""
        self.write(pick, flush=False)
        for _ in range(times):
            self.checked.flush(budget, gated)

    @rule(pick=PICKS, index=st.integers(0, 5))
    def failing_flush(self, pick: Pick, index: int) -> None:
        self.write(pick, flush=False)
        self.checked.flush(fail_at=index)
        self.checked.flush()

    def tour(self) -> Iterator[None]:
        yield from self._small_pools()
        yield from self._counts()
        yield from super().tour()
        yield from self._large_pools()

    def _small_pools(self) -> Iterator[None]:
        """Each pattern and each kind of failure, under each option."""
        for index, slot_bytes in enumerate(_SLOT_BYTES):
            self.create(40 + index, slot_bytes, _OPTIONS[index % len(_OPTIONS)])
            self.kernel_store(_ALL)
            for seed, pattern in enumerate(PATTERNS):
                self.write(Pick(pattern, 3 + seed, seed), [None, "b", None, "a"][seed % 4])
            for byte in (0, 0, 255, 255):  # Rows that look empty, and rows that were sent before.
                self.write(Pick("first", 3), byte=byte)
                self.kernel_store(Pick("first", 2))
            self.write(Pick("spread", 6), "b", flush=False)
            self.flush(Pick("every other", 12), 5 * sum(slot_bytes) - 1, 4)
            self.failing_flush(Pick("clusters", 9), index % 4)
            self.flush(Pick("random", 7), None, gated=True)
            self.write(_ALL)
            yield
        self.create(1, (4,), {})
        self.write(_ALL)
        yield

    def _counts(self) -> Iterator[None]:
        """Each notable count of slots in one range, of ranges, and of flushes in flight."""
        is_strict = type(self).device == "strict"  # On a device each command takes real time.
        for pattern, most in (("run", 4100), ("every other", 1025)) if is_strict else (("every other", 20),):
            self.create(2 * most + 1, (4, 3) if pattern == "run" else (4,), {})
            self.kernel_store(_ALL)
            for count in thresholds(most):
                self.write(Pick(pattern, count, count))
                self.checked.wait()
            yield
        count = 1030 if is_strict else 70
        self.create(count, (2,), {})
        self.flush(_ALL, 2, count)
        yield

    def _large_pools(self) -> Iterator[None]:
        """Wide gaps, slot numbers and counts past 16 bits, and more bytes than any staging buffer."""
        is_strict = type(self).device == "strict"
        for seed, each in enumerate(_OPTIONS if is_strict else ()):
            self.create(5000, (8, 5), each)
            self.kernel_store(_ALL)
            self.flush(Pick("clusters", 2100, seed), 20_000, 2)
            self.failing_flush(Pick("lengthening", 4200), 1)
            yield
        for slot_count, slot_bytes, options in (
            (600, (1024, 100), {"kernels_store": False}),
            (600, (4096,), {"staging_bytes": 1 << 16}),
            (70_000, (3,), {}),
        ):
            self.create(slot_count, slot_bytes, options)
            self.kernel_store(Pick("first", 600))
            for pick in (Pick("last", 3), Pick("spread", 3), Pick("widening", 300), Pick("last", 600)):
                self.write(pick)
                self.checked.wait()
            if is_strict and slot_count == 70_000:
                self.write(Pick("every other", 4200))
                self.write(Pick("lengthening", 60_000))
                self.write(_ALL)
            yield
        self.create(260, (65_540,), {})
        self.write(_ALL)
        yield


def pool_machine(
    upload: str | StrategyFactory = "auto",
    allocator: AllocatorFactory = LowestFirst,
    device: Device = "strict",
) -> type[PoolMachine]:
    """Return a machine for a strategy and an allocator. Its ``TestCase`` is a test for pytest or unittest.

    `device` is "strict" for `StrictBus`, "real" for the default OpenCL device, or a queue.
    """
    check_device(device)
    parts = [] if allocator is LowestFirst else [AllocatorMachine.having(allocator=allocator)]
    return PoolMachine.having(upload=upload, allocator=allocator, device=device, parts=parts)


def fuzz_pool(
    upload: str | StrategyFactory = "auto",
    allocator: AllocatorFactory = LowestFirst,
    device: Device = "strict",
    *,
    examples: int = 30,
) -> None:
    """Run `pool_machine` now. A fault is raised, with a script that shows it in the error's notes."""
    pool_machine(upload, allocator, device).fuzz(examples)


def fill_machine(
    produce: Produce | type | None = None,
    row_count: int | None = None,
    streams: Mapping[str, StreamSpec] | None = None,
    *,
    expected: Expected = None,
    batch: int = BATCH,
    upload: str | StrategyFactory = "auto",
    device: Device = "strict",
) -> type[FillMachine]:
    """Return a machine for `fill`, `stage` and `send`, and for a ``produce`` of `row_count` rows.

    `expected` and `batch` are as for `cache_machine`, and `upload` and `device` as for `pool_machine`.
    """
    check_device(device)
    parts = (
        []
        if produce is None
        else [source_machine(CheckedProduce, produce, row_count, streams, expected, batch)]
    )
    return FillMachine.having(upload=upload, device=device, parts=parts)


def fuzz_fill(
    produce: Produce | type | None = None,
    row_count: int | None = None,
    streams: Mapping[str, StreamSpec] | None = None,
    *,
    examples: int = 30,
    **options: Any,
) -> None:
    """Run `fill_machine` now, with its options. A fault is raised as by `fuzz_pool`."""
    fill_machine(produce, row_count, streams, **options).fuzz(examples)
