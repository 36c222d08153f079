"""cast, occluded and lookup."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import ArrayLike

from treeletcl.device import device_errors, kernel_source
from treeletcl.errors import SceneError
from treeletcl.filters import Filter
from treeletcl.scene.rays import RayBatch, Rays
from treeletcl.scene.results import Hits, Lookup
from treeletcl.scene.transfers import Transfers
from treeletcl.sources import as_indices
from treeletcl.streaming.stream import Stream
from treeletcl.tree.header import Header
from treeletcl.tree.info import SceneInfo
from treeletcl.tree.schema import Schema
from treeletcl.tree.selecting import Selection

__all__ = ["Queries", "Rays"]

_MAX_BATCH = 1 << 24
"""The more rays are in flight together, the more of them share each load."""
_FINE_FROM_DEPTH = 9
"""Exact slopes take time, and across 4**8 voxels a float32 direction strays by less than 0.01 of one."""
_DEFER_VALUES_FROM = 1 << 12
_SCOUTS_FROM = 1 << 16
_SCOUT_SPACING = 37
"""A sample of the rays goes first and loads most of what all need, so that few wait at every level."""
_STEPS = np.uint32(0), np.uint32(3)
"""Row strides: 0 if broadcast, else 3."""

Fields = dict[str | int, Any]
"""Result arrays by name; an attribute goes by its index, since its name could be any."""
_Widths = tuple[int, int, int]
"""The bytes of a float in origins, in directions and in times."""


class _Rejected(Exception):
    """A kernel has met a ray that is bad, or too far away for it."""


@dataclass(frozen=True)
class _Layout:
    """A kernel's results, each with its offset and dtype, and the source that writes them there."""

    kernel: str
    source: str
    fields: list[tuple[str | int, int, np.dtype[Any]]]
    item_bytes: int


@functools.lru_cache(maxsize=64)
def _layout(kernel: str, schema: Schema, widths: _Widths, is_fine: bool) -> _Layout:
    dtypes: dict[str | int, Any] = {"hit": bool}
    if kernel != "occluded":
        dtypes |= {index: attribute.dtype for index, attribute in enumerate(schema.attributes)}
    if kernel == "cast":
        dtypes |= {"t": f"f{widths[2]}", "voxel": (np.int64, 3), "normal": (np.int8, 3)}
    fields, offset = [], 0
    for name, dtype in dtypes.items():
        fields.append((name, offset, np.dtype(dtype)))
        offset += np.dtype(dtype).itemsize
    defines = {f"AT_{name.upper()}": at for name, at, _ in fields if isinstance(name, str)}
    defines |= {"AT_VALUE": 1, f"WITH_{kernel.upper()}": 1}
    defines |= {
        f"{name}_BITS": 8 * width for name, width in zip(("ORIGIN", "DIRECTION", "TIME"), widths, strict=True)
    }
    defines |= {"TCL_FINE_DIRECTIONS": 1} if is_fine else {}
    source = "".join(f"#define {name} {value}\n" for name, value in defines.items())
    return _Layout(kernel, source + kernel_source("queries.cl"), fields, offset)


@functools.lru_cache(maxsize=16)
def _filter_buffer(where: Filter, header: Header, context: cl.Context) -> cl.Buffer:
    words = Selection.of(where, header).words()
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=words)


class Queries:
    """The built-in kernels of one scene."""

    def __init__(self, stream: Stream, header: Callable[[], Header]) -> None:
        self._stream, self._header = stream, header
        self._transfers = Transfers(stream.queue)
        self._max_buffer_bytes = stream.queue.device.max_mem_alloc_size
        self._alignment = stream.queue.device.mem_base_addr_align // 8

    def cast(self, origins: Rays, directions: Rays, t_max: Rays) -> Hits:
        fields = self._trace("cast", RayBatch.of(origins, directions, t_max, self._stream.queue))
        return Hits(fields["hit"], fields["t"], fields["voxel"], fields["normal"], self._attributes(fields))

    def occluded(self, origins: Rays, directions: Rays, t_max: Rays) -> Any:
        return self._trace("occluded", RayBatch.of(origins, directions, t_max, self._stream.queue))["hit"]

    def lookup(self, coords: ArrayLike) -> Lookup:
        indices = np.ascontiguousarray(as_indices(coords, "coords"), np.int64)
        fields = self._run("lookup", (4, 4, 4), len(indices), [indices], [], on_device=False)
        return Lookup(fields["hit"], self._attributes(fields))

    def filter_buffer(self, where: Filter | None) -> cl.Buffer | None:
        return None if where is None else _filter_buffer(where, self._header(), self._stream.queue.context)

    def close(self) -> None:
        self._transfers.close()

    def _attributes(self, fields: Fields) -> dict[str, Any]:
        return {
            attribute.name: fields[index] for index, attribute in enumerate(self._header().schema.attributes)
        }

    def _trace(self, kernel: str, rays: RayBatch) -> Fields:
        try:
            return self._run_rays(kernel, rays)
        except _Rejected:
            pass
        near, skipped = rays.brought_near(SceneInfo.of(self._header()))
        try:
            fields = self._run_rays(kernel, near)
        except _Rejected:
            raise SceneError(
                "The scene lies too far from the origin for float64 rays to tell its voxels apart"
            ) from None
        if "t" in fields:
            with np.errstate(over="ignore"):
                fields["t"] = (fields["t"] + skipped).astype(rays.limit.dtype)
        if rays.on_device:
            return {
                name: pyopencl.array.to_device(self._stream.queue, array) for name, array in fields.items()
            }
        return fields

    def _run_rays(self, kernel: str, rays: RayBatch) -> Fields:
        scalars = [rays.limit, _STEPS[len(rays.origins) > 1], _STEPS[len(rays.directions) > 1]]
        widths = rays.origins.dtype.itemsize, rays.directions.dtype.itemsize, rays.limit.itemsize
        return self._run(kernel, widths, rays.ray_count, rays.arrays, scalars, rays.on_device)

    def _run(
        self, name: str, widths: _Widths, count: int, inputs: list[Any], scalars: list[Any], on_device: bool
    ) -> Fields:
        """Run a kernel on inputs of a row an item, or one for all, in batches that the device can hold."""
        self._stream.refuse_in_frame(f"call {name}")
        header = self._header()
        layout = _layout(name, header.schema, widths, header.depth >= _FINE_FROM_DEPTH)
        if not count:
            empty = functools.partial(pyopencl.array.empty, self._stream.queue) if on_device else np.empty
            return {field: empty((0, *dtype.shape), dtype.base) for field, _, dtype in layout.fields}
        most = min(
            self._stream.launcher.max_items, self._max_buffer_bytes // layout.item_bytes - self._alignment
        )
        if on_device and count > most:
            raise ValueError(f"{count} rays are more than this device's buffers hold; give {most} at most")
        if on_device or count <= (step := min(most, _MAX_BATCH)):
            with device_errors(f"running {name}"):
                return self._run_batch(layout, count, inputs, scalars, on_device)
        parts = []
        for first in range(0, count, step):
            some = [a if a is None or len(a) == 1 else a[first : first + step] for a in inputs]
            parts.append(self._run(name, widths, min(step, count - first), some, scalars, on_device))
        return {field: np.concatenate([part.pop(field) for part in parts]) for field, _, _ in layout.fields}

    def _run_batch(
        self, layout: _Layout, count: int, inputs: list[Any], scalars: list[Any], on_device: bool
    ) -> Fields:
        stream, transfers = self._stream, self._transfers
        arguments = [
            a if a is None else transfers.upload(index, a) if isinstance(a, np.ndarray) else a.base_data
            for index, a in enumerate(inputs)
        ]
        stride = count + -count % (self._alignment if on_device else 8)
        size = stride * layout.item_bytes
        results = (
            cl.Buffer(stream.queue.context, cl.mem_flags.READ_WRITE, size)
            if on_device
            else transfers.results(size)
        )
        output = [results, np.uint32(stride)]
        defers = layout.kernel == "cast" and count >= _DEFER_VALUES_FROM and not stream.holds_scene
        options = [np.uint32(defers)] if layout.kernel == "cast" else []
        has_scouts = count >= _SCOUTS_FROM and stream.holds_scene and not stream.is_resident
        for spacing in (_SCOUT_SPACING, 1) if has_scouts else (1,):
            every = [*arguments, *scalars, np.uint32(spacing), *output, *options]
            if stream.run(stream.kernel(layout.source, layout.kernel), count // spacing, every) is not None:
                raise _Rejected
        if defers:
            stream.run(stream.kernel(layout.source, "fetch_values"), count, output)
        if not on_device:
            block = transfers.download(results, size)
            return {field: np.ndarray(count, dtype, block, at * stride) for field, at, dtype in layout.fields}
        fields: Fields = {}
        for field, at, dtype in layout.fields:
            part = results.get_sub_region(at * stride, count * dtype.itemsize)
            fields[field] = pyopencl.array.Array(stream.queue, (count, *dtype.shape), dtype.base, data=part)
        return fields
