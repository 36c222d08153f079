"""A scene's edits, undo and saving."""

import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.edit import editor
from treeletcl.edit.copying import save_copy
from treeletcl.edit.rewriting import Mode
from treeletcl.edit.store import WritableStore
from treeletcl.errors import SceneError
from treeletcl.files import StrPath
from treeletcl.interrupts import uninterrupted
from treeletcl.scene.base import SceneBase
from treeletcl.shapes import Box, Sphere
from treeletcl.sources import Array, Mesh, Points, Voxels, as_attributes
from treeletcl.tree.store import Store


def open_store(path: StrPath, writable: bool) -> Store:
    """Open a scene's file."""
    return WritableStore(path) if writable else Store(path)


class Edits(SceneBase):
    """The calls that change a scene. Each is one step to undo, and happens whole or not at all.

    Voxels go by index, shapes by world coordinates. A voxel belongs to a shape when its centre does.
    """

    _saves_on_close = True
    _reminder: "weakref.finalize[..., Edits] | None" = None

    def set(self, voxels: Voxels | ArrayLike, /, **attributes: ArrayLike) -> None:
        """Add or replace voxels, given as `Voxels` or as indices and attributes. Those left out are zero."""
        voxels = _as_voxels(voxels, attributes, "set")
        self._edit(Mode.FILL, voxels.coords, voxels.attributes)

    def erase(self, coords: Voxels | ArrayLike) -> None:
        """Remove the voxels at some indices, where there are any."""
        self._edit(Mode.CARVE, _as_voxels(coords, {}, "erase").coords, {})

    def fill(self, shape: Box | Sphere, /, **attributes: ArrayLike) -> None:
        """Fill a shape with voxels of one value, at the cost of its surface. Attributes left out are zero."""
        self._edit(Mode.FILL, _as_shape(shape, "fill"), _one_row(attributes))

    def carve(self, shape: Box | Sphere) -> None:
        """Remove the voxels in a shape."""
        self._edit(Mode.CARVE, _as_shape(shape, "carve"), {})

    def paint(self, where: Box | Sphere | Voxels | ArrayLike, /, **attributes: ArrayLike) -> None:
        """Change some attributes of the voxels in a shape or at some indices. No voxel comes or goes."""
        region: editor.Region
        if isinstance(where, Box | Sphere):
            region, rows = where, _one_row(attributes)
        else:
            voxels = _as_voxels(where, attributes, "paint")
            region, rows = voxels.coords, voxels.attributes
        if not rows:
            raise ValueError("paint needs an attribute, as in paint(shape, color=(200, 30, 30))")
        self._edit(Mode.PAINT, region, rows)

    def undo(self) -> bool:
        """Take back the last edit. Return False if there is none since the last save."""
        with self._changing() as store:
            return store.undo()

    def redo(self) -> bool:
        """Make again the last edit that was undone. Return False if there is none."""
        with self._changing() as store:
            return store.redo()

    def revert(self) -> None:
        """Go back to the last save, as one step to undo."""
        with self._changing() as store:
            store.revert()

    @property
    def modified(self) -> bool:
        """Whether there is anything to save."""
        return isinstance(self._store, WritableStore) and self._store.modified

    def save(self) -> None:
        """Write what changed to the file, atomically and durably, and forget the steps to undo.

        If it fails, the file opens as the old state or the new one, and the edits are still in this scene.
        """
        with self._changing() as store:
            store.save()

    def compact(self) -> None:
        """Save into a new file without the treelets that edits have replaced, in the place of the old one."""
        with self._changing() as store:
            store.compact()

    def save_copy(self, path: StrPath) -> None:
        """Write the scene, unsaved edits included, to another file. This scene stays as it is."""
        with self._using():
            save_copy(self._store, path)

    def close(self) -> None:
        """Save any edits, free the device's memory, close the file. If saving fails, the scene stays open."""
        with self._lock:
            store = self._store
            if not self.closed and self._saves_on_close and self._process == os.getpid() and self.modified:
                assert isinstance(store, WritableStore)
                store.save()
            super().close()

    def __exit__(self, *error: object) -> None:
        self._saves_on_close = not any(error[:1])
        self.close()

    def _edit(self, mode: Mode, region: editor.Region, attributes: Mapping[str, Array]) -> None:
        with self._changing() as store:
            editor.edit(store, mode, region, attributes)

    @contextmanager
    def _changing(self) -> Iterator[WritableStore]:
        """Lend out the store, and have the device follow whatever happens to it."""
        with self._using():
            store, before = self._store, self._store.header
            if not isinstance(store, WritableStore):
                raise SceneError(f"{self.path} is read-only here; open it with writable=True to edit it")
            if self._opened_stream:
                self._opened_stream.refuse_in_frame("change the scene")
            self._reminder = self._reminder or weakref.finalize(self, _remind, store, self._process)
            try:
                yield store
            finally:
                if store.header is not before:
                    with uninterrupted():
                        self._changed(range(before.page_count, store.header.page_count))


def _remind(store: WritableStore, process: int) -> None:
    if store.modified and not store.file.closed and process == os.getpid():
        warnings.warn(f"{store.path} was never closed, and its last edits were not saved", stacklevel=1)
    store.close()


def _as_voxels(voxels: Voxels | ArrayLike, attributes: Mapping[str, ArrayLike], call: str) -> Voxels:
    if isinstance(voxels, Box | Sphere):
        other = "fill" if call == "set" else "carve"
        raise TypeError(f"{call} takes voxel indices; for a {type(voxels).__name__}, call {other}")
    if isinstance(voxels, Points | Mesh):
        raise TypeError(f"{call} takes Voxels or indices, not {type(voxels).__name__}")
    if not isinstance(voxels, Voxels):
        return Voxels(voxels, **attributes)
    return Voxels(voxels.coords, **{**voxels.attributes, **attributes}) if attributes else voxels


def _as_shape(shape: object, call: str) -> Box | Sphere:
    if not isinstance(shape, Box | Sphere):
        other = "set" if call == "fill" else "erase"
        raise TypeError(
            f"{call} takes a Box or a Sphere, not {type(shape).__name__}; for indices, call {other}"
        )
    return shape


def _one_row(attributes: Mapping[str, ArrayLike | None]) -> dict[str, Array]:
    given = {name: np.asarray(value)[None] for name, value in attributes.items() if value is not None}
    return as_attributes({**given}, 1)
