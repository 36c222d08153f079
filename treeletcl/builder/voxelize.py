"""Triangles to records, on an OpenCL device."""

import functools
import math
import threading

import numpy as np
import pyopencl as cl

from treeletcl.arrays.compiled import compiled, plain
from treeletcl.arrays.types import Array, Bytes, Float64s, Int32s, Int64s
from treeletcl.builder.grid import VOXEL_UNITS, Grid
from treeletcl.builder.interior import column_keys
from treeletcl.builder.scratch import Scratch, mapped
from treeletcl.builder.shards import Shard, make_shard, pack_values
from treeletcl.builder.triangles import FRACTION_BITS, Triangles
from treeletcl.data.sources import WRAPS
from treeletcl.opencl.device import (
    KeptBuffers,
    build_program,
    device_errors,
    is_cpu,
    kernel_source,
    largest_group,
    resolve_queue,
)
from treeletcl.pool.aligned import ALIGNMENT
from treeletcl.tree import keys as keying
from treeletcl.tree.schema import Schema

_UNIT_BITS = VOXEL_UNITS.bit_length() - 1
_CONSTANTS = f"""
#define UNIT_BITS {_UNIT_BITS}
#define FRACTION_BITS {FRACTION_BITS}
enum {{ {", ".join(WRAPS).upper()} }};
"""
_GROUP_ITEMS = 64
_WORK_ITEMS = 1 << 12
_RECORD_BYTES = {"coords": 12, "values": 4}
_WHITE = np.full((1, 1, 3), 255, np.uint8)

_device_lock = threading.Lock()
"""One launch fills the device, and Oclgrind aborts on two at once, so threads take turns."""


def voxelize(
    grid: Grid, schema: Schema, scratch: Scratch, solid: bool, triangles: Triangles
) -> tuple[Shard | None, Shard | None]:
    """Return the voxels that triangles touch and, with `solid`, their crossings."""
    surface = crossings = None
    with device_errors("voxelizing a mesh"):
        launcher = _Launcher(triangles)
        coords, values = launcher.run(crossings=False)
        if triangles.alpha_cutoff and not (is_shown := values[:, 3] != 0).all():
            if solid:
                x, y, z = (coords[is_shown.argmin()] + grid.corner + 0.5) * grid.voxel_size + grid.origin
                raise ValueError(
                    f"solid needs closed meshes, but transparency cuts a hole at ({x:.7g}, {y:.7g}, "
                    f"{z:.7g}); make the material opaque, or build without solid"
                )
            coords, values = coords[is_shown], values[is_shown]
        if len(coords):
            own = {"color": values[:, :3]} if triangles.has_color else {}
            values = pack_values(schema, own, len(coords))
            surface = make_shard(keying.encode(coords, grid.depth), values, frozenset(own), False, scratch)
        if solid:
            coords, tags = launcher.run(crossings=True)
            if len(coords):
                crossings = make_shard(column_keys(coords), tags, frozenset(), False, scratch)
    return surface, crossings


@functools.lru_cache(maxsize=1)
def _kernel(context: cl.Context) -> cl.Kernel:
    program = build_program(context, kernel_source("voxelize.cl"), {"voxelize_constants.h": _CONSTANTS})
    return cl.Kernel(program, "voxelize")


def _rounded(corners: Float64s) -> Int64s:
    """Round into aligned memory, which a CPU runtime uses in place. The heap saves page faults."""
    block = np.empty(corners.size + ALIGNMENT // 8, np.int64)
    rounded = block[-block.ctypes.data % ALIGNMENT // 8 :][: corners.size]
    _round(plain(corners).ravel(), rounded)
    return rounded.reshape(corners.shape)


@compiled
def _round(corners: Float64s, rounded: Int64s) -> None:
    for index in range(len(corners)):
        rounded[index] = np.rint(corners[index])


@compiled
def _count_rows(corners: Int64s, counts: Int32s) -> None:
    """The kernel scans a triangle in rows of voxels along an axis of its choice, so allow for the longest."""
    for triangle in range(len(counts)):
        longest = 0
        for axis in range(3):
            a, b, c = corners[axis, 0, triangle], corners[axis, 1, triangle], corners[axis, 2, triangle]
            longest = max(longest, (max(a, b, c) >> _UNIT_BITS) - (min(a, b, c) >> _UNIT_BITS))
        counts[triangle] = longest + 1


class _Launcher:
    """Runs the kernel over some triangles. Their rows of voxels are shared evenly among the work-items."""

    def __init__(self, triangles: Triangles) -> None:
        with _device_lock:
            self._queue = resolve_queue()
            self._kernel = _kernel(self._queue.context)
            self._group = largest_group(self._kernel, self._queue.device, _GROUP_ITEMS)
        self._outputs = KeptBuffers(self._queue.context)
        corners = _rounded(triangles.corners[:])
        first_rows = np.zeros(corners.shape[2] + 1, np.int32)
        _count_rows(corners, first_rows[1:])
        first_rows.cumsum(out=first_rows)
        step = -(-int(first_rows[-1]) // _WORK_ITEMS)
        self._size = -(-int(first_rows[-1]) // (step * _GROUP_ITEMS)) * _GROUP_ITEMS
        first_triangles = first_rows.searchsorted(np.arange(self._size, dtype=np.int32) * step, "right") - 1
        texture = _WHITE if triangles.texture is None else mapped(triangles.texture)
        height, width, channels = texture.shape
        self._capacity = triangles.record_count * 5 // 4
        self._inputs: tuple[cl.Buffer | np.int32 | Array, ...] = (
            self._buffer(corners, shares=is_cpu(self._queue.device)),
            np.int32(len(corners)),
            np.int32(corners.shape[2]),
            self._buffer(first_rows),
            self._buffer(first_triangles.astype(np.int32)),
            np.int32(step),
            self._buffer(texture),
            np.array([width * triangles.has_color, height, *map(WRAPS.index, triangles.wrap)], np.int32),
            np.int32(channels),
            np.int32(math.ceil(triangles.alpha_cutoff * (255 * 255 << FRACTION_BITS) - 1e-6)),
        )

    def run(self, crossings: bool) -> tuple[Int32s, Bytes]:
        """Return the records' voxels, and four bytes of value for each. If they overflow, run again."""
        capacity, total = np.int32(self._capacity), np.zeros(1, np.int32)
        counter = self._buffer(total)
        outputs = [self._outputs.get(name, size * self._capacity) for name, size in _RECORD_BYTES.items()]
        with _device_lock:
            self._kernel.set_args(*self._inputs, np.int32(crossings), counter, capacity, *outputs)
            cl.enqueue_nd_range_kernel(self._queue, self._kernel, (self._size,), (self._group,))
            cl.enqueue_copy(self._queue, total, counter)
            if total[0] <= capacity:
                coords, values = np.empty((total[0], 3), np.int32), np.empty((total[0], 4), np.uint8)
                if total[0]:
                    cl.enqueue_copy(self._queue, coords, outputs[0])
                    cl.enqueue_copy(self._queue, values, outputs[1])
                return coords, values
        del outputs  # Free these first: the device may not hold both them and larger ones.
        self._capacity = total.item()
        return self.run(crossings)

    def _buffer(self, array: Array, shares: bool = False) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | (
            cl.mem_flags.USE_HOST_PTR if shares else cl.mem_flags.COPY_HOST_PTR
        )
        return cl.Buffer(self._queue.context, flags, hostbuf=np.ascontiguousarray(array))
