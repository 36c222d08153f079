"""Checking the functions that make rows: a cache's ``read``, and the ``produce`` of `fill`."""

import functools
import itertools
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Bools
from treeletcl.cache.table import Pages
from treeletcl.pool import merge_ranges
from treeletcl.pool.slots import as_slots, distinct
from treeletcl.pool.streams import Stream, StreamSpec
from treeletcl.testing.calls import PATIENCE_SECONDS, Checked, brief, recorded
from treeletcl.testing.checked_pool import Rows, difference
from treeletcl.testing.lockstep import run_in_lockstep
from treeletcl.testing.machine import PATTERNS, PICKS, Machine, Pick, thresholds
from treeletcl.testing.strict import POISON

Function = Callable[..., object]
Expected = Mapping[str, Any] | Function | None
"""The reference: for each stream an array by page, or a simpler function that makes the same rows."""

BATCH = 4200
_BATCH_BYTES = 16 << 20
_ALONE_AT_A_TIME = 64
_SWEEP_SECONDS = 1
"""The tour ends by reading one page after another for so long."""


class CheckedSource(Checked):
    """A cache's ``read`` alone. A class is made first, with no arguments.

    Its rows are filled with garbage before each call, and again after it.
    """

    @recorded
    def __init__(
        self, read: Function, page_count: int, streams: Mapping[str, StreamSpec], expected: Expected = None
    ) -> None:
        self._function: Any = read() if isinstance(read, type) else read
        self._name, self._expected = getattr(read, "__name__", type(read).__name__), expected
        self.page_count, self.streams = page_count, Stream.parse_all(streams)
        self._padding = {name: ~_used_bytes(np.dtype((s.dtype, s.shape))) for name, s in self.streams.items()}
        self._known: dict[str, dict[int, bytes]] = {name: {} for name in self.streams}
        self._page_seconds = 0.0

    @recorded
    def read(self, pages: ArrayLike) -> None:
        """Make one call."""
        self.narrow(pages=(given := self._legal(pages)))
        self.rows(given)

    @recorded
    def read_together(self, first: ArrayLike, second: ArrayLike, lead: int = 0) -> None:
        """Make two calls on two threads that take turns line by line, the first `lead` lines ahead."""
        self._checked_calls([self._legal(first), self._legal(second)], lead)

    def rows(self, pages: Pages) -> Rows:
        """Make one call, and return its rows as bytes."""
        return self._checked_calls([pages])[0] if len(pages) else self.truth(pages)

    def truth(self, pages: Pages) -> Rows:
        """Return what the pages hold: by `expected`, or else as each was when it was first read alone."""
        if isinstance(self._expected, Mapping):
            arrays = self._expected
            rows = {name: s.rows(arrays[name][pages], len(pages)) for name, s in self.streams.items()}
            return self._unpadded(rows)
        new = [page for page in pages.tolist() if page not in self._known[next(iter(self.streams))]]
        for start in range(0, len(new), _ALONE_AT_A_TIME):
            some, started = new[start : start + _ALONE_AT_A_TIME], time.monotonic()
            run_in_lockstep([functools.partial(self._read_alone, some)], self._patience(len(some)))
            self._page_seconds = (time.monotonic() - started) / len(some)
        return {
            name: np.frombuffer(b"".join(map(known.__getitem__, pages.tolist())), np.uint8).reshape(
                len(pages), self.streams[name].slot_bytes
            )
            for name, known in self._known.items()
        }

    def _legal(self, pages: ArrayLike) -> Pages:
        given = distinct(as_slots(pages))
        return given[given < self.page_count]

    def _argument(self, pages: Pages) -> object:
        copy = pages.copy()
        copy.flags.writeable = False  # As in a cache.
        return copy

    def _read_alone(self, pages: list[int]) -> None:
        function: Any = self._expected or self._function
        for page in pages:
            # Start with a different filler byte than later calls, so that a byte left unset shows there.
            call, collect = self._prepared(function, np.array([page]), POISON ^ 0xFF)
            call()
            for name, rows in collect().items():
                self._known[name][page] = rows.tobytes()

    def _prepared(
        self, function: Function, pages: Pages, rubbish: int
    ) -> tuple[Function, Callable[[], Rows]]:
        """Return a call of `function`, and a call that takes its rows afterwards."""
        memory = {n: np.full((len(pages), s.slot_bytes), rubbish, np.uint8) for n, s in self.streams.items()}
        lent = {name: self.streams[name].typed(rows) for name, rows in memory.items()}
        given = dict(lent)

        def collect() -> Rows:
            for name, array in lent.items():
                assert given.get(name) is array, f"rows[{name!r}] was replaced; store in rows[{name!r}][:]"
            copies = self._unpadded(memory)
            for rows in memory.values():
                rows[:] = POISON
            return copies

        return functools.partial(function, self._argument(pages), given), collect

    def _unpadded(self, rows: Rows) -> Rows:
        return {name: np.where(self._padding[name], np.uint8(0), array) for name, array in rows.items()}

    def _checked_calls(self, batches: list[Pages], lead: int = 0) -> list[Rows]:
        batches = [pages for pages in batches if len(pages)]
        truths = [self.truth(pages) for pages in batches]
        prepared = [self._prepared(self._function, pages, POISON) for pages in batches]
        self.calls[-1].reached += [f"{self._name}({brief(self._argument(pages))}, rows)" for pages in batches]
        run_in_lockstep([call for call, _ in prepared], self._patience(sum(map(len, batches))), lead)
        for pages, truth, (_, collect) in zip(batches, truths, prepared, strict=True):
            for name, found in collect().items():
                if wrong := difference(found, truth[name]):
                    row, how = wrong
                    is_unset = found[row][found[row] != truth[name][row]][0] == POISON
                    raise AssertionError(
                        f"{self._name} gave {how} of {name!r} for number {pages[row]}, in row {row} of "
                        f"{len(pages)}. "
                        + ("It left that byte as it was; rows don't start as zeros. " * bool(is_unset))
                        + ("Another call ran at the same time. " * (len(batches) > 1))
                        + "The truth is "
                        + ("`expected`." if self._expected else "what it gave for that one alone.")
                    )
        return truths

    def _patience(self, count: int) -> float:
        return PATIENCE_SECONDS.get() + 4 * count * self._page_seconds


class CheckedProduce(CheckedSource):
    """A ``produce(part, rows)`` alone. Its pages are the rows of a fill, and a call gets a range of them."""

    def _legal(self, pages: ArrayLike) -> Pages:
        given = super()._legal(pages)
        return np.arange(*merge_ranges(given)[0]) if len(given) else given

    def _argument(self, pages: Pages) -> object:
        return slice(int(pages[0]), int(pages[-1]) + 1)


def _used_bytes(dtype: np.dtype[Any]) -> Bools:
    """Return which bytes of a value are not a struct's padding."""
    if dtype.subdtype:
        return np.tile(_used_bytes(dtype.base), dtype.itemsize // dtype.base.itemsize)
    used = np.full(dtype.itemsize, not dtype.fields)
    for member, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + member.itemsize] |= _used_bytes(member)
    return used


def notable_pages(page_count: int, page_bytes: int, count: int) -> Pages:
    """Return `count` of the first pages, the last ones, and those whose number or offset is near 2**k."""
    marks = [page_count, *((1 << bits) // size for bits in range(8, 41) for size in (1, page_bytes))]
    near = np.add.outer(marks, np.arange(-2, 3)).ravel()
    pages = distinct(
        np.concatenate([np.arange(count), near, Pick("spread", 64).of(np.arange(1000)) * page_count // 1000])
    )
    return pages[(pages >= 0) & (pages < page_count)]


class SourceMachine(Machine[CheckedSource]):
    """Batches of all sizes and patterns, in any order, again and again, and two at a time."""

    kind: ClassVar[type[CheckedSource]]
    arguments: ClassVar[dict[str, Any]]
    pages: ClassVar[Pages]
    batch: ClassVar[int]

    @initialize()
    def create(self) -> None:
        self.checked = self.kind(**self.arguments)

    @rule(pick=PICKS)
    def read(self, pick: Pick) -> None:
        self.checked.read(pick._replace(most=min(pick.most, self.batch, 70)).of(self.pages))

    @rule(picks=st.tuples(PICKS, PICKS), lead=st.integers(0, 12))
    def read_together(self, picks: tuple[Pick, Pick], lead: int) -> None:
        first, second = (pick._replace(most=1 + pick.most % 3).of(self.pages) for pick in picks)
        self.checked.read_together(first, second, lead)

    def tour(self) -> Iterator[None]:
        self.create()
        for count, pattern in itertools.product((1, 2, 9), PATTERNS[:-1]):
            self.read(Pick(pattern, count, count))
        yield
        for lead in range(6):
            self.create()
            for seed in (0, 1, 0):
                self.read_together((Pick("run", lead, 3 * seed), Pick("spread", lead + 1, seed)), lead)
            yield
        self.create()
        for count in thresholds(self.batch):
            for pattern in ("first", "last", "every other"):
                self.checked.read(Pick(pattern, count).of(self.pages))
        for page in self.pages[self.pages >= self.batch][::-1]:
            self.checked.read([page])
        yield
        self.create()
        end = time.monotonic() + _SWEEP_SECONDS
        for start in range(0, self.checked.page_count, self.batch):
            self.checked.read(np.arange(start, start + self.batch))
            if time.monotonic() > end:
                break
        yield


def source_machine(
    kind: type[CheckedSource],
    function: Function,
    count: int | None,
    streams: Mapping[str, StreamSpec] | None,
    expected: Expected,
    batch: int,
) -> type[SourceMachine]:
    """Return the machine that tries a user's ``read`` or ``produce`` alone."""
    if not callable(function) or count is None or streams is None:
        raise TypeError("give a function that makes rows, how many pages or rows it has, and their streams")
    if min(count := operator.index(count), batch) < 1:
        raise ValueError(f"the count is {count} and batch is {batch}; each must be 1 or more")
    page_bytes = sum(stream.slot_bytes for stream in Stream.parse_all(streams).values())
    batch = max(min(batch, count, _BATCH_BYTES // page_bytes), 1)
    # Not a dict, which the shrinker would take for a pool's streams, and change.
    arguments = {
        "read": function,
        "page_count": count,
        "streams": MappingProxyType(streams),
        "expected": expected,
    }
    return SourceMachine.having(
        kind=kind, arguments=arguments, pages=notable_pages(count, page_bytes, batch), batch=batch
    )
