"""What scenes and worlds have in common: the calls that trace rays."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Float64s
from treeletcl.cache.stats import SceneStats
from treeletcl.data.filters import Filter
from treeletcl.data.sources import as_triples
from treeletcl.display.sizes import DEFAULT_UPLOAD_BUDGET, Size
from treeletcl.scene.device import DeviceSide
from treeletcl.scene.results import Crossings, Hits
from treeletcl.tree.info import SceneInfo

if TYPE_CHECKING:
    import pyopencl as cl

    from treeletcl.cache.cache import PageCache
    from treeletcl.pool import SlotPool
    from treeletcl.scene.batches import Arrays
    from treeletcl.scene.kernels import SceneKernel
    from treeletcl.scene.queries import Queries
    from treeletcl.streaming.streamer import StreamedFrame


class Traced(ABC):
    """A `Scene` or a `World`. Renderers and kernels take either."""

    _device: DeviceSide
    closed: bool

    @property
    def name(self) -> str:
        """What to call it in a title."""
        return self.path.name if hasattr(self, "path") else "World"

    @property
    def writable(self) -> bool:
        """Whether it has voxels of its own to edit."""
        return False

    @property
    def modified(self) -> bool:
        """Whether there is anything to save."""
        return False

    @property
    @abstractmethod
    def revision(self) -> int:
        """A number that every change replaces, so that a renderer can tell an old picture."""

    @property
    @abstractmethod
    def info(self) -> SceneInfo:
        """What it holds."""

    def to_tree(self, points: ArrayLike) -> Float64s:
        """Return world points in the kernels' tree space, as float64. Any change may move that space."""
        info = self.info
        tree: Float64s = (as_triples(points, "points") - info.origin) / info.voxel_size - info.corner
        return tree.reshape(np.shape(points))

    @property
    def stats(self) -> SceneStats:
        """What streaming has done, and what it holds now."""
        return self._device.stats

    @property
    def queue(self) -> "cl.CommandQueue":
        """The queue that the scene's kernels run on."""
        with self._using() as device:
            return device.queue

    @property
    def pool(self) -> "SlotPool":
        """The slot pool that holds the resident treelets, to look at but not to change."""
        with self._using() as device:
            return device.pool

    @property
    def cache(self) -> "PageCache":
        """The page cache that streams the treelets, to look at but not to change."""
        with self._using() as device:
            return device.streamer().cache

    def cast(
        self,
        origins: "Arrays",
        directions: "Arrays",
        t_max: "Arrays" = np.inf,
        t_min: "Arrays" = 0,
        where: Filter | None = None,
    ) -> Hits:
        """Return each ray's nearest hit with ``t_min <= t <= t_max``.

        Rays are (..., 3) arrays in world coordinates, which broadcast. A limit is one number, or one a ray.
        PyOpenCL arrays on the scene's queue give PyOpenCL arrays. A voxel that `where` leaves out is empty.
        """
        with self._querying() as queries:
            return queries.cast(queries.rays(origins, directions, t_max, t_min), where)

    def occluded(
        self,
        origins: "Arrays",
        directions: "Arrays",
        t_max: "Arrays" = np.inf,
        t_min: "Arrays" = 0,
        where: Filter | None = None,
    ) -> Any:
        """Return whether `cast` would hit. It loads no attributes, unless the filter tests some."""
        with self._querying() as queries:
            return queries.occluded(queries.rays(origins, directions, t_max, t_min), where)

    def cast_all(
        self,
        origins: "Arrays",
        directions: "Arrays",
        t_max: "Arrays" = np.inf,
        where: Filter | None = None,
        *,
        t_min: "Arrays" = 0,
    ) -> Crossings:
        """Return every voxel that each ray crosses, with the times at which it enters and leaves."""
        with self._querying() as queries:
            return queries.cast_all(queries.rays(origins, directions, t_max, t_min), where)

    def integrate(
        self,
        origins: "Arrays",
        directions: "Arrays",
        attribute: str | None = None,
        t_max: "Arrays" = np.inf,
        where: Filter | None = None,
        *,
        t_min: "Arrays" = 0,
    ) -> Any:
        """Return each ray's sum of value times length in world units; without an attribute, of length."""
        with self._querying() as queries:
            return queries.integrate(queries.rays(origins, directions, t_max, t_min), attribute, where)

    def preload(self) -> None:
        """Fill the pool's free slots now, from the root down, instead of as rays ask."""
        with self._using() as device:
            device.streamer().preload()

    def kernel(self, source: str, name: str) -> "SceneKernel":
        """Build a kernel of your own that includes ``treeletcl.h``. See docs/kernels.md."""
        from treeletcl.scene.kernels import SceneKernel

        return SceneKernel(self, source, name)

    @contextmanager
    def streaming(
        self, upload_budget: Size = DEFAULT_UPLOAD_BUDGET, *, wait: bool = True
    ) -> Iterator["StreamedFrame"]:
        """Surround the kernels of one frame. They don't wait: a missing treelet's parent stands in for it.

        What they request is read in the background, and at most `upload_budget` of it is uploaded as a later
        frame begins. With ``wait=False`` each kernel call only enqueues its kernel.
        """
        with self._using() as device, device.frame(upload_budget, wait) as frame:
            yield frame

    @contextmanager
    def _querying(self) -> Iterator["Queries"]:
        with self._using() as device:
            yield device.queries()

    @abstractmethod
    def _using(self) -> AbstractContextManager[DeviceSide]:
        """Lock the device for this thread."""
