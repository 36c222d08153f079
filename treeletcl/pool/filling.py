"""One call of `SlotPool.fill`: cutting it into parts, and producing those on threads."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treeletcl.pool.aligned import Bytes
from treeletcl.pool.bus import Event
from treeletcl.pool.copying import thread_count
from treeletcl.pool.dirty import Batch
from treeletcl.pool.flushing import Flusher
from treeletcl.pool.packed import Packed, capacity
from treeletcl.pool.ranges import count_ranges, runs_in_order
from treeletcl.pool.slots import Slots
from treeletcl.pool.storage import PATIENCE_SECONDS, SharedStorage
from treeletcl.pool.streams import Stream
from treeletcl.pool.upload import FlushReport
from treeletcl.threads import run_all

Produce = Callable[[slice, dict[str, NDArray[Any]]], object]
"""Fills the rows of each stream for a part of some slots."""

_LONG_RUN_BYTES = 128 << 10  # Copying this much takes about as long as one more call of `produce`.
_SCRATCH_BYTES = 1 << 20  # Stays in a core's cache between `produce` and the copy into the slots.


class Fill:
    """Rows are produced where the strategy sends from: in pinned blocks, or else in the host copy."""

    def __init__(self, flusher: Flusher, streams: Sequence[Stream], slots: Slots, produce: Produce) -> None:
        if not callable(produce):
            raise TypeError(f"produce must be a function of (part, rows), not {type(produce).__name__}")
        self._flusher, self._streams, self._slots, self._produce = flusher, streams, slots, produce
        self._layout, self._row_bytes = flusher.layout(tuple(stream.name for stream in streams))
        self._thread_count = thread_count(len(slots) * self._row_bytes)
        self._producers: set[int] = set()
        self._sending = threading.Lock()
        self._reports: list[FlushReport] = []

    def is_producing(self) -> bool:
        """Whether this thread is inside `produce`."""
        return threading.get_ident() in self._producers

    def run(self, batch: Batch) -> FlushReport:
        flusher, storage = self._flusher, self._flusher.storage
        if not len(self._slots):
            return flusher.upload([])
        in_host = isinstance(storage, SharedStorage) or not flusher.takes_packed
        if in_host and storage.open(batch, PATIENCE_SECONDS):
            is_long = len(self._slots) * self._row_bytes >= (count_ranges(self._slots) - 1) * _LONG_RUN_BYTES
            if is_long:
                self._share(self._in_place, len(self._slots))
            else:
                self._share(self._through_scratch, max(1, _SCRATCH_BYTES // self._row_bytes))
            flusher.stored(batch)
            return flusher.upload([batch])
        if in_host:
            storage.rest()
        self._share(self._through_blocks, capacity(self._layout))
        return _total(self._reports)

    def _share(self, work: Callable[[Iterator[slice]], None], most: int) -> None:
        """Have threads take parts of up to `most` slots, until all are done or one has failed."""
        count = len(self._slots)
        rounds = math.ceil(count / (most * self._thread_count))
        step = math.ceil(count / (rounds * self._thread_count))
        parts = iter([slice(first, min(first + step, count)) for first in range(0, count, step)])

        def worker() -> None:
            try:
                work(parts)
            finally:
                deque(parts, maxlen=0)

        run_all([worker] * min(self._thread_count, count))

    def _in_place(self, parts: Iterator[slice]) -> None:
        host = {stream.name: self._flusher.storage.rows(stream.name) for stream in self._streams}
        for part in parts:
            first = part.start
            for start, stop in runs_in_order(self._slots[part]).tolist():
                self._call(
                    slice(first, first + stop - start), {n: rows[start:stop] for n, rows in host.items()}
                )
                first += stop - start

    def _through_scratch(self, parts: Iterator[slice]) -> None:
        for part in parts:
            slots = self._slots[part]
            scratch = {s.name: np.empty((len(slots), s.slot_bytes), np.uint8) for s in self._streams}
            self._call(part, scratch)
            for name, rows in scratch.items():
                self._flusher.storage.rows(name)[slots] = rows

    def _through_blocks(self, parts: Iterator[slice]) -> None:
        bus, names = self._flusher.storage.bus, tuple(stream.name for stream in self._streams)
        in_flight: deque[Event] = deque()
        for part in parts:
            # Two blocks a thread keep the bus busy. Behind a held queue, more are pinned slowly.
            if len(in_flight) == 2 and (event := in_flight.popleft()).command_execution_status > 0:
                with self._sending:
                    bus.wait(event, PATIENCE_SECONDS)
            slots = self._slots[part]
            packed = Packed(bus.pinned, self._layout, len(slots))
            self._call(part, packed.rows())
            packed.address(slots)
            batch = Batch(np.sort(slots), names)
            with self._sending:
                self._reports.append(self._flusher.send(batch, packed))
                in_flight.append(self._reports[-1].event)

    def _call(self, part: slice, memory: dict[str, Bytes]) -> None:
        arrays = [stream.typed(memory[stream.name]) for stream in self._streams]
        rows = dict(zip(memory, arrays, strict=True))
        self._producers.add(thread := threading.get_ident())
        try:
            self._produce(part, rows)
        finally:
            self._producers.discard(thread)
        for name, array in zip(memory, arrays, strict=True):
            array.setflags(write=False)
            if rows.get(name) is not array:
                raise TypeError(
                    f"produce replaced rows[{name!r}]; store into it, as in rows[{name!r}][:] = ..."
                )


def _total(reports: list[FlushReport]) -> FlushReport:
    if len(reports) == 1:
        return reports[0]
    return FlushReport(
        strategy="+".join(dict.fromkeys(report.strategy for report in reports)),
        slot_count=sum(report.slot_count for report in reports),
        range_count=sum(report.range_count for report in reports),
        command_count=sum(report.command_count for report in reports),
        bytes_sent=sum(report.bytes_sent for report in reports),
        gap_bytes=sum(report.gap_bytes for report in reports),
        slots_left=0,
        event=reports[-1].event,
    )
