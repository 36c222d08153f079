"""One call of `SlotPool.fill`: cutting it into parts, and producing those on threads."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from treeletcl.arrays.types import Array, Bytes
from treeletcl.pool.copying import thread_count
from treeletcl.pool.dirty import SlotBatch
from treeletcl.pool.flushing import Flusher
from treeletcl.pool.packed import BLOCK_BYTES, PackedRows, capacity
from treeletcl.pool.ranges import count_ranges, runs_in_order
from treeletcl.pool.slots import Slots
from treeletcl.pool.staged import refuse_replaced, refuse_returned
from treeletcl.pool.storage import WAIT_SECONDS, SharedStorage
from treeletcl.pool.streams import Stream
from treeletcl.pool.upload import FlushReport
from treeletcl.process.threads import THREAD_COUNT, in_parallel

Produce = Callable[[slice, dict[str, Array]], object]
"""Fills the rows of each stream for a part of some slots."""

_LONG_RUN_BYTES = 128 << 10  # Copying this much takes about as long as one more call of `produce`.
_SCRATCH_BYTES = 1 << 20  # Stays in a core's cache between `produce` and the copy into the slots.
# Each part costs about 0.1 ms in GIL switches, so parts are few and large.
_PART_BYTES = 8 << 20
_WAKE_BYTES = 500_000
_BLOCKS_IN_FLIGHT = 3


class Fill:
    """Has `produce` write straight into the upload's source: pinned blocks, or else the host copy.

    Workers only call `produce`, and the calling thread enqueues all commands. Each command releases the
    GIL, so commands from several threads take several times as long.
    """

    def __init__(self, flusher: Flusher, streams: Sequence[Stream], slots: Slots, produce: Produce) -> None:
        if not callable(produce):
            raise TypeError(f"produce must be a function of (part, rows), not {type(produce).__name__}")
        self._flusher, self._streams, self._slots, self._produce = flusher, streams, slots, produce
        self._names = tuple(stream.name for stream in streams)
        self._layout, self._row_bytes = flusher.layout(self._names)
        self._byte_count = len(slots) * self._row_bytes
        self._thread_count = min(THREAD_COUNT, thread_count(self._byte_count, _WAKE_BYTES))
        self._share = -(-len(slots) // self._thread_count)
        self._producers: set[int] = set()

    def is_producing(self) -> bool:
        """Whether this thread is inside `produce`."""
        return threading.get_ident() in self._producers

    def run(self, batch: SlotBatch) -> FlushReport:
        flusher, storage, count = self._flusher, self._flusher.storage, len(self._slots)
        if not count:
            return flusher.upload([])
        if flusher.takes_packed and not isinstance(storage, SharedStorage):
            return self._through_blocks()
        if not storage.acquire(batch, WAIT_SECONDS):
            storage.release()
            return self._through_blocks()
        is_long = self._byte_count >= (count_ranges(self._slots) - 1) * _LONG_RUN_BYTES
        work = self._in_place if is_long else self._through_scratch
        deque(in_parallel(work, _cut(0, count, self._share), self._thread_count), maxlen=0)
        flusher.stored(batch)
        return flusher.upload([batch])

    def _in_place(self, part: slice) -> None:
        """For long runs of slots: one call of `produce` for each run, into the host copy."""
        host, first = {name: self._flusher.storage.rows(name) for name in self._names}, part.start
        for start, stop in runs_in_order(self._slots[part]).tolist():
            self._call(slice(first, first + stop - start), {n: rows[start:stop] for n, rows in host.items()})
            first += stop - start

    def _through_scratch(self, share: slice) -> None:
        """For scattered slots: produce into a small array, then scatter that into the host copy."""
        step = max(1, _SCRATCH_BYTES // self._row_bytes)
        size = min(step, share.stop - share.start)
        scratch = {stream.name: np.empty((size, stream.slot_bytes), np.uint8) for stream in self._streams}
        for part in _cut(share.start, share.stop, step):
            slots = self._slots[part]
            self._call(part, {name: rows[: len(slots)] for name, rows in scratch.items()})
            for name, rows in scratch.items():
                self._flusher.storage.rows(name)[slots] = rows[: len(slots)]

    def _through_blocks(self) -> FlushReport:
        """Produce into pinned blocks, and send each while the next is being filled."""
        bus, reports = self._flusher.storage.bus, list[FlushReport]()
        block_rows = capacity([stream.slot_bytes for stream in self._streams], BLOCK_BYTES)
        part_rows = max(1, min(self._share, _PART_BYTES // self._row_bytes))

        def jobs() -> Iterator[tuple[slice, dict[str, Bytes], PackedRows | None]]:
            """Yield each part and its rows. The last part of a block also brings the block."""
            for whole in _cut(0, len(self._slots), block_rows):
                # Bound the blocks in flight. If the queue stalls, the wait times out and one more is pinned.
                if len(reports) >= _BLOCKS_IN_FLIGHT:
                    bus.wait(reports[-_BLOCKS_IN_FLIGHT].event, WAIT_SECONDS)
                packed = PackedRows(bus.pinned, self._layout, whole.stop - whole.start)
                packed.address(self._slots[whole])
                memory = packed.rows()
                for part in _cut(whole.start, whole.stop, part_rows):
                    inside = slice(part.start - whole.start, part.stop - whole.start)
                    rows = {name: array[inside] for name, array in memory.items()}
                    yield part, rows, packed if part.stop == whole.stop else None

        def work(job: tuple[slice, dict[str, Bytes], PackedRows | None]) -> PackedRows | None:
            self._call(job[0], job[1])
            return job[2]

        # Hand out two parts for each worker, so that they stay busy while this thread sends.
        with contextlib.closing(in_parallel(work, jobs(), 2 * self._thread_count)) as finished:
            for packed in filter(None, finished):
                reports.append(self._flusher.send(SlotBatch(np.sort(packed.slots), self._names), packed))
        return _total(reports)

    def _call(self, part: slice, memory: dict[str, Bytes]) -> None:
        lent = {stream.name: stream.typed(memory[stream.name]) for stream in self._streams}
        rows = lent.copy()
        self._producers.add(thread := threading.get_ident())
        try:
            result = self._produce(part, rows)
        finally:
            self._producers.discard(thread)
        for array in lent.values():
            array.setflags(write=False)
        refuse_replaced(rows, lent)
        refuse_returned(result, lent)


def _cut(start: int, stop: int, limit: int) -> list[slice]:
    """Cut a range into the fewest slices of up to `limit`, of equal length to within one."""
    count = -(-(stop - start) // limit)
    return [
        slice(*ends)
        for ends in itertools.pairwise(start + (stop - start) * i // count for i in range(count + 1))
    ]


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
