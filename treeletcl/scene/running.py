"""Running a query's kernel on a batch, in parts that the device can hold. See kernels/queries.h."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from treeletcl.arrays.types import Int64s
from treeletcl.data.filters import Filter, checked_filter
from treeletcl.opencl.device import device_errors, kernel_source
from treeletcl.scene.batches import QueryItems, check_fits
from treeletcl.scene.beams import NO_BEAMS, Beams
from treeletcl.scene.ordering import Ordering
from treeletcl.scene.transfers import Transfers
from treeletcl.streaming.streamer import Streamer
from treeletcl.tensors.bridge import Bridge
from treeletcl.tree.header import Header
from treeletcl.tree.schema import Schema
from treeletcl.tree.selecting import Selection

_MAX_BATCH = 1 << 24
"""The more rays are in flight together, the more of them share each load."""
_FINE_FROM_DEPTH = 9
"""From this depth on, kernels use exact slopes. Across 4**8 voxels float32 errs by under 0.01 voxel."""
_DEFER_VALUES_FROM = 1 << 12
"""From this many rays on, `cast` in a partial pool finds all hits first, and then loads their values."""
_SCOUTS_FROM = 1 << 16
_SCOUT_SPACING = 37
"""A sample of the rays goes first and loads most of what all need, so that few wait at every level."""
_STEPS = np.uint32(0), np.uint32(3)
"""Row strides: 0 if broadcast, else 3."""

Fields = dict[str | int, Any]
"""Result arrays by name; an attribute goes by its index, since its name could clash."""


class Rejected(Exception):
    """A kernel has met an item that is bad, or too far away for it."""


@dataclass(frozen=True)
class Query:
    """A kernel and its results. A field is a name, a type and a row's shape; `float` is the batch's dtype."""

    name: str
    file: str
    fields: tuple[tuple[str, type, tuple[int, ...]], ...]
    with_values: bool = False
    scratch_bytes: int = 0
    defines: tuple[tuple[str, object], ...] = ()
    takes_beams: bool = False
    is_ordered: bool = False
    """Whether the kernel's last parameter is the order in which to take the items. See `ordering`."""


@dataclass(frozen=True)
class _Layout:
    """A kernel's results, each with its offset and dtype, and the source that writes them there."""

    defines: str
    source: str
    fields: list[tuple[str | int, int, np.dtype[Any]]]
    row_bytes: int
    is_plain: bool
    """Whether the kernel has neither a filter nor a `t_min`."""


@functools.lru_cache(maxsize=64)
def _layout(
    query: Query, schema: Schema, widths: tuple[int, ...], options: tuple[bool, bool, bool]
) -> _Layout:
    """`widths` are the bytes of a float in the two triples and in the numbers."""
    dtypes: dict[str | int, np.dtype[Any]] = {
        name: np.dtype((f"f{widths[2]}" if kind is float else kind, shape))
        for name, kind, shape in query.fields
    }
    defines = dict(query.defines) | {f"WITH_{query.name.upper()}": 1}
    if query.with_values:
        defines["AT_VALUE"] = sum(dtype.itemsize for dtype in dtypes.values())
        dtypes |= {index: attribute.dtype for index, attribute in enumerate(schema.attributes)}
    fields, offset = [], 0
    for name, dtype in dtypes.items():
        fields.append((name, offset, dtype))
        offset += dtype.itemsize
    defines |= {f"AT_{name.upper()}": at for name, at, _ in fields if isinstance(name, str)}
    defines |= {f"{name}_BITS": 8 * w for name, w in zip(("FIRST", "SECOND", "NUMBER"), widths, strict=True)}
    has_filter, has_start, is_fine = options
    defines |= {"AT_SCRATCH": offset, "WITH_FILTER": int(has_filter), "WITH_START": int(has_start)}
    defines |= {"TCL_FINE_DIRECTIONS": 1} if is_fine else {}
    source = "".join(f"#define {name} {value}\n" for name, value in defines.items())
    return _Layout(source, source + kernel_source(query.file), fields, offset, not (has_filter or has_start))


@functools.lru_cache(maxsize=16)
def _filter_buffer(where: Filter, header: Header, context: cl.Context) -> cl.Buffer:
    words = Selection.of(where, header).words()
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=words)


class Runner:
    """Runs queries on one streamer, and keeps the buffers that they need."""

    defers_values_from: float = _DEFER_VALUES_FROM

    def __init__(self, streamer: Streamer, header: Callable[[], Header]) -> None:
        self._streamer, self._header = streamer, header
        self._transfers, self.bridge = Transfers(streamer.queue), Bridge(streamer.queue)
        self._ordering, self._beams = Ordering(streamer), Beams(streamer)
        self._max_buffer_bytes = streamer.queue.device.max_mem_alloc_size
        self._alignment = streamer.queue.device.mem_base_addr_align // 8

    def filter_buffer(self, where: Filter | None) -> cl.Buffer | None:
        """Return a filter as kernels take it, for the scene as it is now."""
        if checked_filter(where) is None:
            return None
        return _filter_buffer(where, self._header(), self._streamer.queue.context)

    def run(
        self,
        query: Query,
        batch: QueryItems,
        where: Filter | None,
        *,
        offsets: Int64s | None = None,
        spacing: int = 1,
        to_host: bool = False,
    ) -> Fields:
        """Return flat results, on the device if the batch is. Raise `Rejected` if the kernel rejects an item.

        offsets: item i has the rows from ``offsets[i]`` to ``offsets[i + 1]``, and not just row i.
        spacing: run only every `spacing`-th item. Those must fit in one part.
        """
        streamer, header = self._streamer, self._header()
        streamer.refuse_in_frame(f"call {query.name}")
        buffer, start = self.filter_buffer(where), batch.numbers.get("t_min")
        triples = [array.dtype.itemsize for array in batch.triples.values()]
        has_start = start is not None and bool(start.shape or start)
        options = where is not None, has_start, header.depth >= _FINE_FROM_DEPTH
        layout = _layout(query, header.schema, (triples[0], triples[-1], batch.dtype.itemsize), options)
        count, on_device = batch.item_count // spacing, bool(batch.device_queue) and not to_host
        rows = count if offsets is None else int(offsets[-1])
        if not on_device:
            check_fits(rows, layout.row_bytes, "results")
        if not rows:
            return {field: np.empty(0, dtype) for field, _, dtype in layout.fields}
        most_rows = (
            self._max_buffer_bytes // max(layout.row_bytes + query.scratch_bytes, 24) - self._alignment
        )
        most = min(most_rows, streamer.launcher.max_items, 2**32 if batch.device_queue else _MAX_BATCH)
        if max(count, rows) <= most:
            with device_errors(f"running {query.name}"):
                return self._run_part(query, layout, batch, buffer, offsets, spacing, on_device)
        if batch.device_queue:
            raise ValueError(
                f"{max(count, rows)} results are more than this device's buffers hold, {most} at most"
            )
        fields: Fields = {field: np.empty(rows, dtype) for field, _, dtype in layout.fields}
        first = 0
        while first < count:
            stop, own = min(first + most, count), None
            part = slice(first, stop)
            if offsets is not None:
                stop = max(
                    first + 1, min(stop, int(offsets.searchsorted(offsets[first] + most, "right")) - 1)
                )
                own, part = offsets[first : stop + 1], slice(offsets[first], offsets[stop])
            if part.stop > part.start:
                with device_errors(f"running {query.name}"):
                    found = self._run_part(
                        query, layout, batch.part(slice(first, stop)), buffer, own, 1, False
                    )
                for field, array in found.items():
                    fields[field][part] = array
            first = stop
        return fields

    def close(self) -> None:
        self._transfers.close()
        self._ordering.close()
        self._beams.close()
        self.bridge.close()

    def _run_part(
        self,
        query: Query,
        layout: _Layout,
        batch: QueryItems,
        where: cl.Buffer | None,
        offsets: Int64s | None,
        spacing: int,
        on_device: bool,
    ) -> Fields:
        streamer, transfers, count = self._streamer, self._transfers, batch.item_count
        rows = count // spacing if offsets is None else int(offsets[-1] - offsets[0])
        stride = rows + -rows % (self._alignment if on_device else 8)
        size = stride * (layout.row_bytes + query.scratch_bytes)
        results = (
            cl.Buffer(streamer.queue.context, cl.mem_flags.READ_WRITE, size)
            if on_device
            else transfers.results(size)
        )
        inputs, output = self._inputs(batch), [results, np.uint32(stride)]
        defers = query.name == "cast" and count >= self.defers_values_from and not streamer.holds_scene
        options: list[Any] = [np.uint32(defers)] if query.name == "cast" else []
        options += [] if offsets is None else [transfers.upload(4, offsets)]
        has_scouts = count >= _SCOUTS_FROM and streamer.holds_scene and not streamer.is_resident
        for step in (_SCOUT_SPACING, 1) if has_scouts and spacing == 1 and offsets is None else (spacing,):
            every = [*inputs, np.uint32(step), where, *output]
            if query.takes_beams:
                triples = [*inputs[:2], *inputs[-2:]]
                every += (
                    self._beams.of(layout.defines, batch, triples)
                    if step == 1 and layout.is_plain
                    else NO_BEAMS
                )
            every += options
            if query.is_ordered:
                is_whole = step == 1 and all(len(array) == count for array in batch.triples.values())
                every.append(
                    self._ordering.of(layout.source, query.name, inputs[0], count) if is_whole else None
                )
            if streamer.run(streamer.kernel(layout.source, query.name), count // step, every) is not None:
                raise Rejected
        if defers:
            streamer.run(streamer.kernel(layout.source, "fetch_values"), count, output)
        if not on_device:
            block = transfers.download(results, stride * layout.row_bytes)
            return {field: np.ndarray(rows, dtype, block, at * stride) for field, at, dtype in layout.fields}
        fields: Fields = {}
        for field, at, dtype in layout.fields:
            part = results.get_sub_region(at * stride, rows * dtype.itemsize)
            fields[field] = pyopencl.array.Array(streamer.queue, (rows, *dtype.shape), dtype.base, data=part)
        return fields

    def _inputs(self, batch: QueryItems) -> list[Any]:
        """Return the arguments of ``QUERY_PARAMS`` that come before `spacing`."""
        zero = batch.dtype.type(0)
        triples: list[Any] = [*batch.triples.values(), None]
        first, second = triples[:2]
        limit, start = (*batch.numbers.values(), zero, zero)[:2]
        buffers = [
            self._transfers.upload(index, array)
            if isinstance(array, np.ndarray)
            else getattr(array, "base_data", None)  # None for a scalar, or for no array.
            for index, array in enumerate((first, second, limit, start))
        ]
        steps = _STEPS[len(first) > 1], _STEPS[second is not None and len(second) > 1]
        return [*buffers, zero if limit.shape else limit, zero if start.shape else start, *steps]
