"""`World`, and the handles of its instances."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Float64s, Int64s
from treeletcl.cache.eviction import EvictionPolicy
from treeletcl.display.sizes import Size
from treeletcl.errors import SceneError
from treeletcl.scene import Scene
from treeletcl.scene.traced import Traced
from treeletcl.tree.info import SceneInfo
from treeletcl.world.device import WorldDevice
from treeletcl.world.layout import Contents, WorldLayout
from treeletcl.world.models import Model, Models, ModelSource
from treeletcl.world.placements import FREE, Placements, as_transforms

if TYPE_CHECKING:
    import pyopencl as cl


class Instances:
    """Instances that were added together. `indices` are what hits report."""

    def __init__(self, world: "World", indices: Int64s, serial: int) -> None:
        self.world, self.indices, self._serial = world, indices, serial
        indices.flags.writeable = False

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, row: int) -> "Instance":
        return Instance(self.world, self.indices[[row]], self._serial)

    @property
    def transforms(self) -> Float64s:
        """A read-only (n, 4, 4) copy. Assign an array to move them all."""
        with self.world._turn():
            matrices = self.world._placements.matrices(self._current_indices())
        matrices.flags.writeable = False
        return matrices

    @transforms.setter
    def transforms(self, matrices: ArrayLike) -> None:
        self.world._move(self, as_transforms(matrices, "transforms", (len(self),)))

    def _current_indices(self) -> Int64s:
        if (is_gone := self.world._placements.serials[self.indices] != self._serial).any():
            raise ValueError(f"instance {self.indices[is_gone.argmax()]} was removed from its world")
        return self.indices


class Instance:
    """One placement of a scene in a world. `index` is what hits report, and a new instance may reuse it."""

    def __init__(self, world: "World", indices: Int64s, serial: int) -> None:
        self.world, self.index, self._group = world, int(indices[0]), Instances(world, indices, serial)

    def __repr__(self) -> str:
        return f"<Instance {self.index}>"

    @property
    def transform(self) -> Float64s:
        """A read-only copy of the matrix from the scene's coordinates to the world's. Assign to move."""
        matrix: Float64s = self._group.transforms[0]
        return matrix

    @transform.setter
    def transform(self, matrix: ArrayLike) -> None:
        self.world._move(self._group, as_transforms(matrix, "transform", ()))

    @property
    def scene(self) -> Scene | None:
        """The open scene that it was added as, if it was."""
        return self._model().scene

    @property
    def info(self) -> SceneInfo:
        """What its scene holds, in that scene's own coordinates."""
        return SceneInfo.of(self._model().snapshot().header)

    def _model(self) -> Model:
        with self.world._turn():
            self._group._current_indices()
            return self.world._models[self.world._placements.models.item(self.index)]


Chosen = Instance | Instances | Iterable[Instance | Instances] | ArrayLike


class World(Traced):
    """Instances of scenes, each under an affine transform, that share one pool of `device_memory`.

    `up` names the up axis; by default it is the first scene's. The other arguments are those of `open`.
    Threads may share a world; its calls take turns.
    """

    def __init__(
        self,
        device_memory: Size | None = None,
        queue: "cl.CommandQueue | None" = None,
        upload: str = "auto",
        *,
        eviction: EvictionPolicy | None = None,
        up: str | None = None,
    ) -> None:
        if up not in (None, "x", "y", "z"):
            raise ValueError(f"up is {up!r}; choose from x, y, z")
        self._lock, self._process, self._up = threading.RLock(), os.getpid(), up
        self._models, self._placements = Models(), Placements()
        self._contents: Contents | None = None
        self._layout = WorldLayout.of(
            Contents.of(self._models, self._placements), self._placements, up or "z"
        )
        self._is_stale = self.closed = False
        self._user: int | None = None
        """The thread that is in a query or a frame, if any."""
        self._change_count = 0
        self._device: WorldDevice = WorldDevice(
            lambda: self._layout, self._models, device_memory, queue, upload, eviction
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<World, {'closed' if self.closed else f'{self.instance_count:,} instances'}>"

    def close(self) -> None:
        """Free the device's memory, and close the files that the world opened. Your own scenes stay open."""
        with self._lock:
            if not self.closed and self._process == os.getpid():
                self.closed = True
                self._device.close()
                self._models.close()

    @property
    def instance_count(self) -> int:
        """How many instances there are."""
        return self._placements.count

    @property
    def revision(self) -> int:
        """A number that every change of an instance, or of its scene, replaces."""
        editable = list(self._models.editable.items())
        states = (model.store if self._user == threading.get_ident() else scene for model, scene in editable)
        return hash((self._change_count, *(getattr(state, "revision", 0) for state in states)))

    @property
    def info(self) -> SceneInfo:
        """The world as one scene. `voxel_size` and `corner` are the grid of its kernels' tree space."""
        with self._using():
            return replace(SceneInfo.of(self._layout.header), bounds=self._layout.bounds.copy())

    def add(self, source: ModelSource, transform: ArrayLike | None = None, **options: Any) -> Instance:
        """Add an instance of a scene: a path or an address, an open `Scene`, or a source to build.

        `transform` is a 4 x 4 matrix that takes the scene's coordinates, as columns, to the world's. A source
        file, `Voxels`, `Points` or a `Mesh` is built once, with `options` as for `build`.
        """
        transforms = as_transforms(np.eye(4) if transform is None else transform, "transform", ())
        return self._add(source, transforms, options)[0]

    def add_many(self, source: ModelSource, transforms: ArrayLike, **options: Any) -> Instances:
        """As `add`, for each matrix of an (n, 4, 4) array."""
        shape = np.shape(transforms)
        return self._add(
            source, as_transforms(transforms, "transforms", shape[:1] if len(shape) > 2 else (1,)), options
        )

    def instance(self, index: int) -> Instance:
        """Return the instance that has an index, such as that of a hit."""
        with self._turn():
            indices = self._indices([index])
            return Instance(self, indices, self._placements.serials.item(indices[0]))

    def move(self, instances: Chosen, transforms: ArrayLike) -> None:
        """Give new transforms, (n, 4, 4), to some instances, which are given as for `remove`."""
        with self._turn():
            indices = self._indices(instances)
            self._move(indices, as_transforms(transforms, "transforms", indices.shape))

    def remove(self, instances: Chosen) -> None:
        """Remove an instance, `Instances`, or several given as a list or as an array of indices."""
        with self._changing():
            indices = np.unique(self._indices(instances))
            numbers, counts = np.unique(self._placements.models[indices], return_counts=True)
            self._placements.remove(indices)
            self._contents = None
            for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
                self._models.count(number, -count)

    def _add(self, source: ModelSource, transforms: Float64s, options: dict[str, Any]) -> Instances:
        with self._turn():
            self._refuse_in_use()
            self._placements.check_room(count := len(transforms))
        prepared = self._models.prepare(source, options)  # Building is slow, so it runs without the lock.
        with self._changing():
            total = max(self._placements.end, self._placements.count + count)
            self._models.join(model := prepared(), lambda model: self._device.check_budget(model, total))
            indices = self._placements.add(model.number, transforms)
            self._up, self._contents = self._up or model.header.up, None
            self._models.count(model.number, count)
            return Instances(self, indices, self._placements.serial)

    def _move(self, instances: Instances | Int64s, transforms: Float64s) -> None:
        with self._changing():
            indices = instances._current_indices() if isinstance(instances, Instances) else instances
            self._placements.move(indices, transforms)

    def _indices(self, instances: Any) -> Int64s:
        """Return the indices of instances that are in this world, or raise."""
        if isinstance(instances, Instance):
            instances = instances._group
        if isinstance(instances, Instances):
            if instances.world is not self:
                raise ValueError("that instance is of another world")
            return instances._current_indices()
        if isinstance(instances, list | tuple | set) and any(
            isinstance(each, Instance | Instances) for each in instances
        ):
            return np.concatenate([self._indices(each) for each in instances])
        indices, models = np.atleast_1d(np.asarray(instances)), self._placements.models
        if indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(f"give instances or a flat array of their indices, not {instances!r:.80}")
        indices = indices.astype(np.int64, copy=False)
        is_inside = len(indices) and 0 <= indices.min() <= indices.max() < len(models)
        if len(indices) and not (is_inside and models.take(indices).min() != FREE):
            stray = np.setdiff1d(indices, np.flatnonzero(models != FREE))
            raise ValueError(f"the world has no instance {stray[0]}")
        return indices

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._process != os.getpid():
            raise SceneError("The world was made before a fork; use threads or 'spawn', and make it there")
        with self._lock:
            if self.closed:
                raise SceneError("The world is closed")
            yield

    def _refuse_in_use(self) -> None:
        if self._user is not None:
            raise ValueError("cannot change the world while this thread draws a frame of it; end that first")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._turn():
            self._refuse_in_use()
            self._is_stale = True
            self._change_count += 1
            yield

    def _using(self) -> AbstractContextManager[WorldDevice]:
        """Lock the world, and bring the device up to date. Nested calls see the same state."""
        return nullcontext(self._device) if self._user == threading.get_ident() else self._first_turn()

    @contextmanager
    def _first_turn(self) -> Iterator[WorldDevice]:
        with self._turn():
            if self._models.editable and self._models.follow_edits():
                self._contents, self._is_stale = None, True
            if self._is_stale:
                self._contents = self._contents or Contents.of(self._models, self._placements)
                self._layout = WorldLayout.of(self._contents, self._placements, self._up or "z")
                self._device.changed()
                self._is_stale = False
            try:
                self._user = threading.get_ident()
                yield self._device
            finally:
                self._user = None
