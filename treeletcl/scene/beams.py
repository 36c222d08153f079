"""A head start for neighbouring rays of `cast` and `occluded`. See kernels/ray_beams.cl.

A camera's or a scanner's rays cross the same empty space as their neighbours. One beam crosses it for a
whole tile of them, and they start where it stops. The answers are the same with or without it.
"""

from typing import Any

import numpy as np

from treeletcl.opencl.device import KeptBuffers, is_cpu, kernel_source
from treeletcl.scene.batches import QueryItems
from treeletcl.streaming.streamer import Streamer

NO_BEAMS = None, np.uint32(0)
_LEAST_RAYS = 1 << 12
_LEAST_GPU_RAYS = 1 << 20
"""On a GPU a launch of beams takes some 60 microseconds, so only large images gain."""
_TILE = 8
_LINE_WIDTH = 2
"""Rays in no known rows count as an image this wide, so that a tile is 16 consecutive ones."""
_MOST_WIDTH = 1 << 13


def row_width(rays: QueryItems) -> int:
    """Guess how many rays make a row: from their shape, or else from the first jump between neighbours."""
    if len(rays.shape) > 1 and _TILE <= rays.shape[-1] <= _MOST_WIDTH:
        return rays.shape[-1]
    for name in ("directions", "origins") if rays.device_queue is None else ():
        head = rays.triples[name][: min(_MOST_WIDTH + 1, rays.item_count // _TILE)]
        with np.errstate(all="ignore"):
            steps = np.abs(np.diff(head, axis=0)) @ np.ones(3, head.dtype)
            jumps = np.flatnonzero(steps[1:] > 4 * steps[:-1])
        if len(jumps):
            return int(jumps[0]) + 2 if jumps[0] + 2 >= _TILE else _LINE_WIDTH
    return _LINE_WIDTH


class Beams:
    """Finds where the tiles of a batch start, and keeps the buffer for that."""

    def __init__(self, streamer: Streamer) -> None:
        self._streamer, self._buffers = streamer, KeptBuffers(streamer.queue.context)
        self._is_cpu = is_cpu(streamer.queue.device)

    def of(self, defines: str, rays: QueryItems, triples: list[Any]) -> tuple[Any, np.uint32]:
        """Return a kernel's `beam_starts` and `width`. `triples` are the two buffers and their steps."""
        if rays.item_count < (_LEAST_RAYS if self._is_cpu else _LEAST_GPU_RAYS):
            return NO_BEAMS
        width = row_width(rays)
        if width == _LINE_WIDTH and not self._is_cpu:
            return NO_BEAMS
        tile_count = -(-width // _TILE) * -(-rays.item_count // (width * _TILE))
        starts = self._buffers.get("starts", 4 * tile_count)
        arguments = [*triples, np.uint32(rays.item_count), np.uint32(width), starts]
        kernel = self._streamer.kernel(defines + kernel_source("ray_beams.cl"), "find_beam_starts")
        self._streamer.prepare(kernel, tile_count, arguments)
        return starts, np.uint32(width)

    def close(self) -> None:
        """Free the buffer."""
        self._buffers.clear()
