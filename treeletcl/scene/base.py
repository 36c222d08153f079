"""An open scene's file and device, and the calls that need no rays."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.errors import SceneError
from treeletcl.shapes import Box
from treeletcl.sources import Voxels
from treeletcl.streaming.budget import slots_within
from treeletcl.streaming.eviction import EvictionPolicy
from treeletcl.streaming.stats import SceneStats
from treeletcl.tree.info import SceneInfo
from treeletcl.tree.layout import MAX_DEPTH
from treeletcl.tree.store import Store
from treeletcl.tree.walk import walk

if TYPE_CHECKING:
    import pyopencl as cl

    from treeletcl.pool import SlotPool
    from treeletcl.streaming.stream import Stream

_FIRST_BYTES = 1 << 27


class SceneBase:
    """Threads may share a scene; its calls take turns. The device is first used when it is needed."""

    def __init__(
        self,
        store: Store,
        writable: bool,
        device_memory: int | None,
        queue: "cl.CommandQueue | None",
        upload: str,
        eviction: EvictionPolicy | None,
    ) -> None:
        if device_memory is not None:
            slots_within(
                device_memory, store.header.treelet_bytes, MAX_DEPTH if writable else store.header.depth
            )
        if eviction is not None and (isinstance(eviction, type) or not hasattr(eviction, "rank")):
            raise TypeError(f"eviction must be an object with a rank method, not {eviction!r}")
        self._store, self.writable = store, writable
        self.closed = False
        self.revision = 0
        """Counts the changes to the scene's voxels, so that a renderer can tell when its picture is old."""
        self._options = device_memory, queue, upload, eviction, writable
        self._lock, self._process = threading.RLock(), os.getpid()
        self._opened_stream: Stream | None = None
        if queue is not None or upload != "auto":
            self._stream()  # A bad choice fails here, where it was made.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self._store.header.voxel_count:,} voxels"
        return f"<Scene {str(self.path)!r}, {state}>"

    @property
    def path(self) -> Path:
        """The scene's file."""
        return self._store.path

    @property
    def info(self) -> SceneInfo:
        """What the scene holds, unsaved edits included."""
        return SceneInfo.of(self._store.header)

    @property
    def stats(self) -> SceneStats:
        """What streaming has done, and what it holds now."""
        if (stream := self._opened_stream) is None:
            return SceneStats()
        if self.closed:
            return SceneStats(**stream.totals)
        table = stream.cache.table
        return SceneStats(
            **stream.totals,
            device_bytes=stream.cache.device_bytes,
            slot_count=table.slot_count,
            resident_count=table.resident_count,
        )

    @property
    def queue(self) -> "cl.CommandQueue":
        """The queue that the scene's kernels run on."""
        with self._using():
            return self._stream().queue

    @property
    def pool(self) -> "SlotPool":
        """The slot pool that holds the resident treelets, to look at but not to change."""
        with self._using():
            return self._stream().cache.pool

    def iter_voxels(self, box: Box | ArrayLike | None = None) -> Iterator[Voxels]:
        """Yield the voxels, or those in a box, in Morton order, 2**18 at most at a time. Needs no device."""
        with self._using():
            header, revision = self._store.header, self.revision
            low, high = header.low, header.high
            if box is not None:
                low, high = _as_box(box).indices(header.origin, header.voxel_size).tolist()
            batches = walk(self._store, low, high)
        while True:
            with self._using():
                if self.revision != revision:
                    raise SceneError("The scene changed while its voxels were being listed")
                batch = next(batches, None)
            if batch is None:
                return
            yield Voxels(batch[0], **header.schema.unpack(batch[1]))

    def voxels(self, box: Box | ArrayLike | None = None) -> Voxels:
        """Return the voxels, or those in a box of world coordinates, in Morton order. Needs no device."""
        with self._using():
            header = self._store.header
            # Room takes memory only once it is written, and `resize` remaps large arrays without a copy.
            room = header.voxel_count
            if box is not None:
                sides = np.diff(_as_box(box).indices(header.origin, header.voxel_size), axis=0)[0]
                room = min(room, math.prod(sides.tolist()), _FIRST_BYTES // (24 + header.schema.value_bytes))
            try:
                coords = np.empty((room, 3), np.int64)
                attributes = {a.name: np.empty(room, a.dtype) for a in header.schema.attributes}
            except (MemoryError, ValueError):
                raise MemoryError(
                    f"{room:,} voxels don't fit in memory; give a box, or use iter_voxels"
                ) from None
            arrays, count = [coords, *attributes.values()], 0
            for chunk in self.iter_voxels(box):
                start, count = count, count + len(chunk)
                for array, part in zip(arrays, [chunk.coords, *chunk.attributes.values()], strict=True):
                    if count > len(array):
                        array.resize((count + count // 16, *array.shape[1:]), refcheck=False)
                    array[start:count] = part
        for array in arrays:
            array.resize((count, *array.shape[1:]), refcheck=False)
        return Voxels(coords, **attributes)

    def close(self) -> None:
        """Free the device's memory and close the file. Closing again does nothing."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            try:
                if self._process == os.getpid():
                    self._release_device()
            finally:
                self._store.close()

    def _release_device(self) -> None:
        if self._opened_stream:
            self._opened_stream.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        if self._process != os.getpid():
            raise SceneError(
                f"{self.path} was opened before a fork; use threads or 'spawn', and open it there"
            )
        with self._lock:
            if self.closed:
                raise SceneError(f"The scene {self.path} is closed")
            yield

    def _stream(self) -> "Stream":
        if self._opened_stream is None:
            from treeletcl.streaming.stream import Stream

            self._opened_stream = Stream(lambda: self._store, *self._options)
        return self._opened_stream

    def _changed(self, fresh_pages: Sequence[int] = ()) -> None:
        """Follow a change of the store's header. `fresh_pages` are the consecutive pages that it added."""
        self.revision += 1
        if self._opened_stream:
            self._opened_stream.changed(
                range(fresh_pages[0], fresh_pages[-1] + 1) if len(fresh_pages) else range(0)
            )


def _as_box(box: Box | ArrayLike) -> Box:
    if isinstance(box, Box):
        return box
    corners = np.asarray(box)
    if corners.shape != (2, 3):
        raise ValueError(f"box must be a Box or a (low, high) pair of points, not of shape {corners.shape}")
    return Box(*corners)
