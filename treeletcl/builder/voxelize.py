"""Triangles to records, on an OpenCL device."""

import threading
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.builder.grid import VOXEL_UNITS, Grid
from treeletcl.builder.interior import column_keys
from treeletcl.builder.pieces import sides_of
from treeletcl.builder.scratch import Scratch, mapped
from treeletcl.builder.shards import Shard, make_shard, pack_values
from treeletcl.builder.triangles import FRACTION_BITS, Triangles, rim_hash
from treeletcl.device import build_program, device_errors, kernel_source, resolve_queue
from treeletcl.sources import Array
from treeletcl.tree import keys as keying
from treeletcl.tree.schema import Schema

_UNIT_BITS = VOXEL_UNITS.bit_length() - 1
_CONSTANTS = f"#define UNIT_BITS {_UNIT_BITS}\n#define FRACTION_BITS {FRACTION_BITS}\n"
_GROUP_ITEMS = 64
_WHITE = np.full((1, 1, 3), 255, np.uint8)

_device_lock = threading.Lock()
"""One launch fills the device, and Oclgrind aborts on two at once, so threads take turns."""


def voxelize(
    grid: Grid, schema: Schema, scratch: Scratch, solid: bool, triangles: Triangles
) -> tuple[Shard | None, Shard | None, int]:
    """Return the voxels that triangles touch and, with `solid`, their crossings and their rim's hash."""
    surface = crossings = None
    with device_errors("voxelizing a mesh"):
        launcher = _Launcher(corners := triangles.corners[:])
        has_color = len(corners) > 3
        texture = _WHITE if triangles.texture is None else mapped(triangles.texture)
        height, width = np.int32(texture.shape[0]), np.int32(texture.shape[1] * has_color)
        with _device_lock:
            coords, colors = launcher.run("surface", 3, launcher.upload(texture), width, height)
        if len(coords):
            own = {"color": colors} if has_color else {}
            values = pack_values(schema, own, len(coords))
            surface = make_shard(keying.encode(coords, grid.depth), values, frozenset(own), False, scratch)
        if solid:
            with _device_lock:
                coords, faces_up = launcher.run("crossings", 1)
            if len(coords):
                crossings = make_shard(column_keys(coords), faces_up, frozenset(), False, scratch)
    return surface, crossings, rim_hash(corners) if solid else 0


class _Launcher:
    """Runs kernels that take a work-item for each row of each triangle."""

    def __init__(self, corners: Array) -> None:
        with _device_lock:
            self._queue = resolve_queue()
            headers = {"voxelize_constants.h": _CONSTANTS}
            self._program = build_program(self._queue.context, kernel_source("voxelize.cl"), headers)
        # The kernel chooses the axis of the rows, so each triangle gets enough for its longest.
        counts = sides_of(corners[:3] >> _UNIT_BITS).max(axis=0) + 1
        rows = np.empty((counts.sum(), 2), np.int32)
        rows[:, 0] = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        rows[:, 1] = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
        self._row_count = len(rows)
        self._inputs = (self.upload(corners), np.int32(len(counts)), self.upload(rows), np.int32(len(rows)))

    def upload(self, array: Array) -> cl.Buffer:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self._queue.context, flags, hostbuf=np.ascontiguousarray(array))

    def run(self, name: str, value_bytes: int, *arguments: Any) -> tuple[Array, Array]:
        """Count a kernel's records, then return their voxels and values."""
        kernel = cl.Kernel(self._program, name)
        size = (-(-self._row_count // _GROUP_ITEMS) * _GROUP_ITEMS,)

        def launch(emit: bool, places: cl.Buffer, *outputs: cl.Buffer | None) -> None:
            kernel(
                self._queue,
                size,
                (_GROUP_ITEMS,),
                *self._inputs,
                np.int32(emit),
                places,
                *outputs,
                *arguments,
            )

        counts = np.empty(self._row_count, np.int32)
        places = self._output(counts)
        launch(False, places, None, None)
        cl.enqueue_copy(self._queue, counts, places)
        ends = counts.cumsum(dtype=np.int32)
        coords, values = np.empty((ends[-1], 3), np.int32), np.empty((ends[-1], value_bytes), np.uint8)
        if len(coords):
            places, outputs = self.upload(ends - counts), (self._output(coords), self._output(values))
            launch(True, places, *outputs)
            cl.enqueue_copy(self._queue, coords, outputs[0])
            cl.enqueue_copy(self._queue, values, outputs[1])
        return coords, values

    def _output(self, like: Array) -> cl.Buffer:
        return cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, like.nbytes)
