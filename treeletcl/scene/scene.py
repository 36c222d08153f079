"""`open`, and the scene that it returns: a store of pages, a device side and, if writable, an editor."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treeletcl.arrays.types import Array
from treeletcl.cache.eviction import EvictionPolicy
from treeletcl.cache.stats import SceneStats
from treeletcl.data.filters import Filter
from treeletcl.data.shapes import Box, Sphere
from treeletcl.data.sources import Voxels
from treeletcl.display.progress import ProgressOption, progress_bar
from treeletcl.display.sizes import Size, parse_size
from treeletcl.errors import SceneError
from treeletcl.files import reopening
from treeletcl.files.addresses import Address, AnyLocation, Location, as_location
from treeletcl.files.writing import StrPath
from treeletcl.process.turns import give_way
from treeletcl.scene import listing
from treeletcl.scene.device import SceneDevice
from treeletcl.scene.results import Lookup, Nearest
from treeletcl.scene.traced import Traced
from treeletcl.tree.info import SceneInfo
from treeletcl.tree.opening import HasStore, open_store
from treeletcl.tree.store import Store

if TYPE_CHECKING:
    import pyopencl as cl

    from treeletcl.builder.intake import Source
    from treeletcl.scene.batches import Arrays
    from treeletcl.scene.editor import Editor


class Scene(Traced, HasStore):
    """A scene file, open. Its answers don't depend on how much of it is on the device.

    Threads may share a scene. Queries, listings and frames see its last finished state, and never wait for an
    edit or a save. Each edit is one step to undo, and happens whole or not at all.

    Voxels go by index, shapes by world coordinates. A voxel belongs to a shape when its centre does.
    """

    _device: SceneDevice

    def __init__(self, device: SceneDevice, editor: "Editor | None") -> None:
        self._device, self._editor = device, editor
        self._lock, self._process = threading.RLock(), os.getpid()
        self.closed = False
        self._readings: set[threading.RLock] = set()
        """Each listing or copy in progress holds one of these, so that `close` can wait for it."""
        if editor:
            weakref.finalize(self, editor.abandon)
            reopening.remember_writer(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._close(kind() if kind and error is None else error)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self._store.header.voxel_count:,} voxels"
        return f"<Scene {str(self.path)!r}, {state}>"

    def close(self) -> None:
        """Save any edits, free the device's memory, close the file. If saving fails, the scene stays open."""
        self._close(None)

    # The store. These calls need no device.

    @property
    def path(self) -> Location:
        """The scene's file. An address shows no credentials."""
        return self._device.store.path

    @property
    def info(self) -> SceneInfo:
        """What the scene holds, unsaved edits included."""
        info = SceneInfo.of(self._store.header)
        return replace(info, file_bytes=self._editor.store.disk.header.file_bytes) if self._editor else info

    @property
    def revision(self) -> int:
        """A number that every change to the scene replaces, so that a renderer can tell an old picture."""
        return getattr(self._store, "revision", 0)  # A read-only scene has one state.

    def count(
        self, box: Box | ArrayLike | None = None, limit: int | None = None, *, where: Filter | None = None
    ) -> int:
        """Count the voxels, or those in a box. Once the count passes `limit`, it may stop there."""
        with self._reading() as store:
            return listing.count(store, box, limit, where)

    def voxels(self, box: Box | ArrayLike | None = None, *, where: Filter | None = None) -> Voxels:
        """Return the voxels, or those in a box of world coordinates, in Morton order, with their grid."""
        with self._reading() as store:
            return listing.gather(store, box, where)

    def dense(
        self,
        box: Box | ArrayLike | None = None,
        attribute: str | None = None,
        fill: ArrayLike = 0,
        where: Filter | None = None,
    ) -> Array:
        """Return an attribute in a box of world coordinates as an array by x, y and z, `fill` where empty.

        Without an attribute it is whether each voxel is there. Without a box it spans the scene's bounds.
        """
        with self._reading() as store:
            return listing.dense(store, box, attribute, fill, where)

    def iter_voxels(
        self, box: Box | ArrayLike | None = None, *, where: Filter | None = None
    ) -> Iterator[Voxels]:
        """Yield what `voxels` returns, 2**18 voxels at most at a time, whatever is edited meanwhile."""
        chunks = listing.chunks(self._snapshot(), box, where)
        while True:
            with self._reading():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def save_copy(self, path: StrPath) -> None:
        """Write the scene, unsaved edits included, to another file. This scene stays as it is."""
        from treeletcl.edit.copying import save_copy

        with self._reading() as store, progress_bar(stage="Copying"):
            save_copy(store, path)

    # The device side. `Traced` has the calls that trace rays.

    @property
    def stats(self) -> SceneStats:
        """What streaming has done, and what the device holds after any edits."""
        if self._editor and not self.closed and self._process == os.getpid() and self._lock.acquire(False):
            self._lock.release()  # If another thread holds the lock, it applies the edits.
            with self._using():
                pass
        return self._device.stats

    def lookup(self, coords: "Arrays", where: Filter | None = None) -> Lookup:
        """Return what lies at each of a (..., 3) array of voxel indices."""
        with self._querying() as queries:
            return queries.lookup(coords, where)

    def nearest(
        self, points: "Arrays", max_distance: "Arrays" = np.inf, where: Filter | None = None
    ) -> Nearest:
        """Return the voxel nearest to each world point, by the distance to its box, if one is that near."""
        with self._querying() as queries:
            return queries.nearest(points, max_distance, where)

    def overlaps(self, lows: "Arrays", highs: "Arrays", where: Filter | None = None) -> Any:
        """Return whether each box of world coordinates meets a voxel. Touching a face is not meeting."""
        with self._querying() as queries:
            return queries.overlaps(lows, highs, where)

    # The editor.

    @property
    def writable(self) -> bool:
        """Whether the scene can be edited."""
        return self._editor is not None

    @property
    def modified(self) -> bool:
        """Whether there is anything to save."""
        return self._editor is not None and self._editor.modified

    def set(self, voxels: "Source | ArrayLike", /, **attributes: ArrayLike) -> None:
        """Add or replace voxels, given as `Voxels`, as indices and attributes, or as any source of `build`.

        Points, meshes and files become voxels on the scene's grid, and files are converted to its system.

        A colour left out is white, and any other attribute zero. `Voxels` with a grid keep their position in
        the world; if that grid doesn't line up with the scene's, it is a `ValueError`.
        """
        with self._editing() as editor:
            editor.set(voxels, attributes)

    def erase(self, coords: Voxels | ArrayLike) -> None:
        """Remove the voxels at some indices, where there are any."""
        with self._editing() as editor:
            editor.erase(coords)

    def fill(self, shape: Box | Sphere, /, **attributes: ArrayLike) -> None:
        """Fill a shape with voxels of one value, as `set` gives it, at the cost of the shape's surface."""
        with self._editing() as editor:
            editor.fill(shape, attributes)

    def carve(self, shape: Box | Sphere) -> None:
        """Remove the voxels in a shape."""
        with self._editing() as editor:
            editor.carve(shape)

    def paint(self, where: Box | Sphere | Voxels | ArrayLike, /, **attributes: ArrayLike) -> None:
        """Change some attributes of the voxels in a shape or at some indices. None is added or removed."""
        with self._editing() as editor:
            editor.paint(where, attributes)

    def add_attribute(
        self, name: str, dtype: DTypeLike, fill: ArrayLike | None = None, *, merge: str | None = None
    ) -> None:
        """Give every voxel a new attribute, with the value `fill` or else zero. It rewrites the whole scene.

        `dtype` may have a shape, as in ``(np.float32, 3)``. `merge` is a rule of `build`.
        """
        with self._editing() as editor:
            editor.add_attribute(name, dtype, fill, merge)

    def set_notes(self, notes: Mapping[str, str | None]) -> None:
        """Add or replace texts of `info.notes`, by name. None removes one."""
        with self._editing() as editor:
            editor.set_notes(notes)

    @contextmanager
    def batch(self, group: object = None) -> Iterator[None]:
        """Make the edits in a block one rewrite and one step to undo. If the block raises, none happens.

        Other threads see them when the block ends, and their own edits wait until then. Batches in a row with
        the same `group`, other than None, share one step, as the dabs of a stroke do.
        """
        with self._editing() as editor, editor.batch(group):
            yield

    def undo(self) -> bool:
        """Take back the last edit or batch, saved or not. Return False if the history has none."""
        with self._editing() as editor:
            return editor.store_to("undo").step(back=True)

    def redo(self) -> bool:
        """Repeat the last step that was undone. Return False if there is none."""
        with self._editing() as editor:
            return editor.store_to("redo").step(back=False)

    def revert(self) -> None:
        """Go back to the last save, as one step to undo."""
        with self._editing() as editor:
            editor.store_to("revert").revert()

    def save(self) -> None:
        """Write what changed to the file, atomically and durably.

        If it fails, the file opens as the old state or the new one, and the edits are still in this scene.
        """
        with self._editing() as editor, progress_bar(stage="Saving"):
            editor.store_to("save").save()

    def compact(self, *, progress: ProgressOption = None) -> None:
        """Save by rewriting the file, without the treelets that edits have replaced."""
        with self._editing() as editor, progress_bar(progress, "Compacting") as report:
            editor.store_to("compact").compact(lambda done, total: report("Compacting", done, total))

    @property
    def _store(self) -> Store:
        """The latest state or, while this thread holds the device's lock, the state on the device."""
        return self._device.store if self._editor is None or self._holds_device() else self._editor.state()

    def _holds_device(self) -> bool:
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def _snapshot(self) -> Store:
        self._check_open()
        return self._store

    def _check_open(self) -> None:
        if self._process != os.getpid():
            raise SceneError(
                f"{self.path} was opened before a fork; use threads or 'spawn', and open it there"
            )
        if self.closed:
            raise SceneError(f"The scene {self.path} is closed")

    @contextmanager
    def _reading(self) -> Iterator[Store]:
        """Yield the present state for the host to read. Only `close` waits for that."""
        self._check_open()
        with (reading := threading.RLock()):
            self._readings.add(reading)
            try:
                yield self._snapshot()
            finally:
                self._readings.discard(reading)

    @contextmanager
    def _using(self) -> Iterator[SceneDevice]:
        """Lock the device, and bring it to the latest state. Nested uses keep the outermost one's state."""
        self._check_open()
        editor = None if self._editor is None or self._holds_device() else self._editor
        with self._lock:
            if self.closed:
                self._check_open()
            if editor:
                self._device.show(editor.state())
            yield self._device

    @contextmanager
    def _editing(self) -> Iterator["Editor"]:
        """Lock the editor."""
        self._check_open()
        if self._editor is None:
            raise SceneError(f"{self.path} is read-only here; open it with writable=True to edit it")
        if self._holds_device():
            self._device.refuse_in_frame("change the scene")
        give_way()
        with self._editor.lock:
            self._check_open()
            yield self._editor

    def _close(self, error: BaseException | None) -> None:
        editor = self._editor
        with editor.lock if editor else nullcontext():
            if editor and not self.closed:
                editor.store_to("close the scene")
                editor.finish(error)
            with self._lock:
                if self.closed:
                    return
                self.closed = True
            with editor.store if editor else self._device.store:
                if self._process == os.getpid():
                    self._device.close()
                    for reading in self._readings.copy():
                        with reading:
                            pass


def open(
    path: AnyLocation,
    device_memory: Size | None = None,
    queue: "cl.CommandQueue | None" = None,
    upload: str = "auto",
    writable: bool = False,
    *,
    eviction: EvictionPolicy | None = None,
    undo_memory: Size = "256 MiB",
) -> Scene:
    """Open a scene file, or its http(s)://, s3://, gs:// or az:// address. Only its header is read.

    `device_memory` bounds the pool and its tables; by default it is 1 GiB, or a quarter of a smaller device.
    No more is taken than the scene can use. `upload` names the pool's strategy. `undo_memory` bounds the
    history of a writable scene, which lies in a temporary file; 0 turns undo off.

    In a notebook, a writer of this file that an earlier run of a cell opened is first saved and closed.
    """
    path, editor = as_location(path), None
    if isinstance(path, Path):
        reopening.before_opening(path, writable)
    if writable:
        if isinstance(path, Address):
            raise SceneError(f"{path} cannot be edited on its server; open it read-only, and call save_copy")
        from treeletcl.scene.editor import Editor

        editor = Editor(path, parse_size(undo_memory, "undo_memory"))
    store = editor.state() if editor else open_store(path)
    try:
        return Scene(SceneDevice(store, device_memory, queue, upload, eviction, writable), editor)
    except BaseException:
        (editor.store if editor else store).close()
        raise
