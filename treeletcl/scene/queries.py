"""cast, occluded and lookup."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import ArrayLike

from treeletcl.device import device_errors, kernel_source
from treeletcl.errors import SceneError
from treeletcl.scene.rays import RayBatch, Rays
from treeletcl.scene.results import Hits, Lookup
from treeletcl.scene.transfers import Transfers
from treeletcl.sources import as_indices
from treeletcl.streaming.stream import Stream
from treeletcl.tree.header import Header
from treeletcl.tree.info import SceneInfo
from treeletcl.tree.schema import Schema

__all__ = ["Queries", "Rays"]

_MAX_BATCH = 1 << 24
"""The more rays are in flight together, the more of them share each load."""
_DEFER_VALUES_FROM = 1 << 12

Fields = dict[str | int, Any]
"""Result arrays by name; an attribute goes by its index, since its name could be any."""


class _Rejected(Exception):
    """A kernel has met a ray that is bad, or too far away for it."""


@functools.lru_cache(maxsize=64)
def _layout(
    kernel: str, schema: Schema, wide: bool
) -> tuple[dict[str | int, tuple[int, np.dtype[Any]]], str]:
    """Return each result's offset and dtype, and the source that writes them there."""
    dtypes: dict[str | int, Any] = {"hit": bool}
    dtypes |= {index: attribute.dtype for index, attribute in enumerate(schema.attributes)}
    dtypes |= {"t": np.float64 if wide else np.float32, "voxel": (np.int64, 3), "normal": (np.int8, 3)}
    fields, offset = {}, 0
    for name, dtype in dtypes.items():
        fields[name] = offset, np.dtype(dtype)
        offset += np.dtype(dtype).itemsize
    defines = {f"AT_{name.upper()}": at for name, (at, _) in fields.items() if isinstance(name, str)}
    defines |= {"AT_VALUE": 1, "WIDE": int(wide), f"WITH_{kernel.upper()}": 1}
    source = "".join(f"#define {name} {value}\n" for name, value in defines.items()) + kernel_source(
        "queries.cl"
    )
    count = {"occluded": 1, "lookup": 1 + len(schema.attributes), "cast": len(fields)}[kernel]
    return dict(list(fields.items())[:count]), source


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
        fields = self._run("lookup", False, [indices], [])
        return Lookup(fields["hit"], self._attributes(fields))

    def close(self) -> None:
        self._transfers.close()

    def _attributes(self, fields: Fields) -> dict[str, Any]:
        return {
            attribute.name: fields[index] for index, attribute in enumerate(self._header().schema.attributes)
        }

    def _trace(self, kernel: str, rays: RayBatch) -> Fields:
        def run(rays: RayBatch) -> Fields:
            wide = rays.limit.itemsize == 8
            return self._run(kernel, wide, [rays.origins, rays.directions, rays.limits], [rays.limit])

        try:
            return run(rays)
        except _Rejected:
            pass
        near, skipped = rays.brought_near(SceneInfo.of(self._header()))
        try:
            fields = run(near)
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

    def _run(self, name: str, wide: bool, inputs: list[Any], scalars: list[Any]) -> Fields:
        """Run a kernel on inputs of one row an item, in batches that the device can hold."""
        stream, count = self._stream, len(inputs[0])
        stream.refuse_in_frame(f"call {name}")
        layout, source = _layout(name, self._header().schema, wide)
        item_bytes = sum(dtype.itemsize for _, dtype in layout.values())
        on_device = isinstance(inputs[0], pyopencl.array.Array)
        if not count:
            empty = functools.partial(pyopencl.array.empty, stream.queue) if on_device else np.empty
            return {field: empty((0, *dtype.shape), dtype.base) for field, (_, dtype) in layout.items()}
        most = min(stream.launcher.max_items, self._max_buffer_bytes // item_bytes - self._alignment)
        if on_device and count > most:
            raise ValueError(
                f"{count} rays are more than this device's buffers hold; give at most {most} a call"
            )
        if not on_device and count > (step := min(most, _MAX_BATCH)):
            parts = [
                self._run(name, wide, [a if a is None else a[first : first + step] for a in inputs], scalars)
                for first in range(0, count, step)
            ]
            return {field: np.concatenate([part.pop(field) for part in parts]) for field in layout}

        stride = count + -count % (self._alignment if on_device else 8)
        with device_errors(f"running {name}"):
            if on_device:
                buffers = [a if a is None else a.base_data for a in inputs]
                results = cl.Buffer(stream.queue.context, cl.mem_flags.READ_WRITE, stride * item_bytes)
            else:
                buffers = [a if a is None else self._transfers.upload(i, a) for i, a in enumerate(inputs)]
                results = self._transfers.results(stride * item_bytes)
            output = [results, np.uint32(stride)]
            is_short = stream.cache.table.slot_count < self._header().treelet_count
            defers = name == "cast" and is_short and count >= _DEFER_VALUES_FROM
            options = [np.uint32(defers)] if name == "cast" else []
            if (
                stream.run(stream.kernel(source, name), count, [*buffers, *scalars, *output, *options])
                is not None
            ):
                raise _Rejected
            if defers:
                stream.run(stream.kernel(source, "fetch_values"), count, output)
            if on_device:
                return {
                    field: pyopencl.array.Array(
                        stream.queue,
                        (count, *dtype.shape),
                        dtype.base,
                        data=results.get_sub_region(offset * stride, count * dtype.itemsize),
                    )
                    for field, (offset, dtype) in layout.items()
                }
            block = self._transfers.download(results, stride * item_bytes)
        return {
            field: np.ndarray(count, dtype, block, offset * stride)
            for field, (offset, dtype) in layout.items()
        }
