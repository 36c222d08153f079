"""`open`, and the scene that it returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.files import StrPath
from treeletcl.scene.edits import Edits, open_store
from treeletcl.scene.results import Hits, Lookup
from treeletcl.sizes import Size, parse_size
from treeletcl.sources import Array, as_triples
from treeletcl.streaming.eviction import EvictionPolicy

if TYPE_CHECKING:
    import pyopencl as cl

    from treeletcl.scene.kernels import SceneKernel
    from treeletcl.scene.queries import Queries, Rays
    from treeletcl.streaming.stream import StreamedFrame


class Scene(Edits):
    """A scene file, open. Its answers don't depend on how much of it is on the device."""

    _opened_queries: "Queries | None" = None

    def cast(self, origins: "Rays", directions: "Rays", t_max: "Rays" = np.inf) -> Hits:
        """Return each ray's nearest hit with ``t <= t_max``.

        Rays are (n, 3) arrays in world coordinates; one origin or direction may stand for all. `t_max` is one
        number, or one a ray. PyOpenCL arrays on the scene's queue give PyOpenCL arrays.
        """
        with self._using():
            return self._queries().cast(origins, directions, t_max)

    def occluded(self, origins: "Rays", directions: "Rays", t_max: "Rays" = np.inf) -> Any:
        """Return whether each ray hits anything with ``t <= t_max``. It loads no attributes."""
        with self._using():
            return self._queries().occluded(origins, directions, t_max)

    def lookup(self, coords: ArrayLike) -> Lookup:
        """Return what lies at each of an (n, 3) array of voxel indices."""
        with self._using():
            return self._queries().lookup(coords)

    def preload(self) -> None:
        """Fill the pool's free slots now, from the root down, instead of as rays ask."""
        with self._using():
            stream = self._stream()
            stream.refuse_in_frame("preload")
            stream.cache.preload()

    def kernel(self, source: str, name: str) -> "SceneKernel":
        """Build a kernel of your own that includes ``treeletcl.h``. See docs/kernels.md."""
        from treeletcl.scene.kernels import SceneKernel

        return SceneKernel(self, source, name)

    @contextmanager
    def streaming(self, upload_budget: Size = "8 MiB") -> Iterator["StreamedFrame"]:
        """Surround the kernels of one frame. They don't wait: a missing treelet's parent stands in for it.

        What they request is read in the background, and at most `upload_budget` of it is uploaded as a later
        frame begins.
        """
        upload_bytes, least = parse_size(upload_budget, "upload_budget"), self._store.header.treelet_bytes
        if 0 < upload_bytes < least:
            raise ValueError(
                f"upload_budget is {upload_bytes} bytes; the least that loads anything is {least}"
            )
        with self._using(), self._stream().frame(upload_bytes) as frame:
            yield frame

    def to_tree(self, points: ArrayLike) -> Array:
        """Return world points in the kernels' tree space, as float64. An edit may move that space."""
        header = self._store.header
        tree: Array = (
            as_triples(points, "points") - np.array(header.origin)
        ) / header.voxel_size - header.corner
        return tree.reshape(np.shape(points))

    def _release_device(self) -> None:
        if self._opened_queries:
            self._opened_queries.close()
        super()._release_device()

    def _queries(self) -> "Queries":
        if self._opened_queries is None:
            from treeletcl.scene.queries import Queries

            self._opened_queries = Queries(self._stream(), lambda: self._store.header)
        return self._opened_queries


def open(
    path: StrPath,
    device_memory: Size | None = None,
    queue: "cl.CommandQueue | None" = None,
    upload: str = "auto",
    writable: bool = False,
    *,
    eviction: EvictionPolicy | None = None,
) -> Scene:
    """Open a scene file. Only its header is read.

    `device_memory` bounds the pool and its tables; by default it is 1 GiB, or a quarter of a smaller device.
    No more is taken than the scene can use. `upload` names the pool's strategy.
    """
    budget = None if device_memory is None else parse_size(device_memory, "device_memory")
    store = open_store(path, writable)
    try:
        return Scene(store, writable, budget, queue, upload, eviction)
    except BaseException:
        store.close()
        raise
