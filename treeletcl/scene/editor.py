"""A writable scene's editor: the arguments of edits, and what becomes of edits that are never saved."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treeletcl.arrays.types import Array
from treeletcl.data.shapes import Box, Sphere
from treeletcl.data.sources import Mesh, Points, Voxels, as_attributes, as_indices
from treeletcl.edit import values
from treeletcl.edit.batch import Transaction
from treeletcl.edit.editor import Region, edit
from treeletcl.edit.rewriting import Mode
from treeletcl.edit.states import Draft, State
from treeletcl.edit.store import WritableStore
from treeletcl.errors import SceneFileError
from treeletcl.files.writing import StrPath
from treeletcl.scene.listing import grid_of
from treeletcl.tree.header import VERSION, as_notes
from treeletcl.tree.opening import HasStore
from treeletcl.tree.schema import Schema

Attributes = Mapping[str, ArrayLike]

_EXIT_WAIT_SECONDS = 60
"""How long the end of the program waits for another thread's call on the scene."""


class Editor:
    """The one writer of a scene file. `Scene` documents its calls, and holds `lock` for each that writes."""

    def __init__(self, path: StrPath, undo_bytes: int) -> None:
        self.store, self.lock = WritableStore(path, undo_bytes), threading.RLock()
        self._batch: Transaction | None = None
        self._process = os.getpid()
        self._older_error = _uncaught_error()
        """An uncaught error from before the last edit, which so cannot have interrupted the edits."""

    @property
    def modified(self) -> bool:
        batch = self._own_batch()
        return self.store.modified or bool(batch and batch.edit_count)

    def state(self) -> State:
        """Return the last finished state or, to the thread of an open batch, that with its edits so far."""
        return batch.shown() if (batch := self._own_batch()) else self.store.state

    @contextmanager
    def batch(self, group: object) -> Iterator[None]:
        if self._batch:
            with self._batch.undone_on_error():
                yield
            return
        try:
            self._batch = batch = Transaction(self.store)
            yield
        finally:
            self._batch = None
        batch.commit(group)

    def store_to(self, doing: str) -> WritableStore:
        """Return the store, for a call that can't be a part of a batch."""
        if self._batch:
            raise ValueError(f"cannot {doing} within `with scene.batch()`; end that block first")
        return self.store

    def set(self, source: Any, attributes: Attributes) -> None:
        if not _needs_builder(source):
            self._edit(Mode.FILL, *self._indexed(source, attributes, "set"))
            return
        from treeletcl.edit.growing import set_source

        if isinstance(source, Points):
            source, attributes = Points(source.positions, **{**source.attributes, **attributes}), {}
        with self._drafting() as draft:
            set_source(draft, source, _one_row(attributes))

    def add_attribute(self, name: str, dtype: DTypeLike, fill: ArrayLike | None, merge: str | None) -> None:
        from treeletcl.edit.growing import add_attribute

        if not isinstance(name, str):
            raise TypeError(f"an attribute's name is a str, not {type(name).__name__}")
        if name == "color" and np.dtype(dtype) not in (np.dtype(np.uint8), np.dtype((np.uint8, 3))):
            raise ValueError(f"color is three uint8, not {np.dtype(dtype)}")
        schema = Schema.of({name: np.empty(0, (np.uint8, 3) if name == "color" else dtype)})
        row = schema.unpack(values.packed(schema, _one_row({name: fill}), 1))[name]
        with self._drafting() as draft:
            if any(attribute.name == name for attribute in draft.header.schema.attributes):
                raise ValueError(f"the scene has an attribute {name!r} already; paint changes its values")
            add_attribute(draft, name, row, merge)

    def set_notes(self, notes: Mapping[str, str | None]) -> None:
        with self._drafting() as draft:
            merged = {**dict(draft.header.notes), **notes}
            kept = as_notes({name: text for name, text in merged.items() if text is not None})
            header = replace(draft.header, version=VERSION, notes=kept)
            header.metadata_text()
            draft.commit(header)

    def erase(self, coords: Voxels | ArrayLike) -> None:
        self._edit(Mode.CARVE, self._indexed(coords, {}, "erase")[0], {})

    def fill(self, shape: Box | Sphere, attributes: Attributes) -> None:
        self._edit(Mode.FILL, _as_shape(shape, "fill"), _one_row(attributes))

    def carve(self, shape: Box | Sphere) -> None:
        self._edit(Mode.CARVE, _as_shape(shape, "carve"), {})

    def paint(self, where: Box | Sphere | Voxels | ArrayLike, attributes: Attributes) -> None:
        region: Region
        if isinstance(where, Box | Sphere):
            region, rows = where, _one_row(attributes)
        else:
            region, rows = self._indexed(where, attributes, "paint")
        if not rows:
            raise ValueError("paint needs an attribute, as in paint(shape, color=(200, 30, 30))")
        self._edit(Mode.PAINT, region, rows)

    def finish(self, error: BaseException | None) -> None:
        """Save the edits, unless `error` may have cut their sequence short; then warn of the loss."""
        if not self._has_edits():
            return
        if error is None or _is_normal_exit(error):
            self.store.save()
            return
        message = self._dropped(f"because of {type(error).__name__}")
        try:
            warnings.warn(message, stacklevel=4)
        except Warning:  # Where warnings are errors, this one must not hide the first.
            error.add_note(message)

    def abandon(self) -> None:
        """Finish and close for a scene that is collected, or is still open when the program ends."""
        is_locked = self._has_edits() and self.lock.acquire(timeout=_EXIT_WAIT_SECONDS)
        try:
            if is_locked:
                error = _uncaught_error()
                self.finish(None if error is self._older_error else error)
            elif self._has_edits():
                warnings.warn(self._dropped("because another thread was still using it"), stacklevel=1)
        except SceneFileError as failure:
            warnings.warn(
                self._dropped(f"because saving failed: {failure.__cause__ or failure}"), stacklevel=1
            )
        finally:
            self.store.close()
            if is_locked:
                self.lock.release()

    def _own_batch(self) -> Transaction | None:
        return batch if (batch := self._batch) and batch.thread == threading.get_ident() else None

    def _has_edits(self) -> bool:
        return self._process == os.getpid() and not self.store.disk.closed and self.store.modified

    def _dropped(self, reason: str) -> str:
        count = self.store.unsaved_count
        return f"{count} edit{' was' if count == 1 else 's were'} not saved to {self.store.path}, {reason}"

    def _edit(self, mode: Mode, region: Region, rows: Mapping[str, Array]) -> None:
        if not (self._batch and self._batch.defer(mode, region, rows)):
            with self._drafting() as draft:
                edit(draft, mode, region, rows)
        self._older_error = _uncaught_error()

    @contextmanager
    def _drafting(self) -> Iterator[Draft]:
        """Yield the draft for one edit: that of the open batch, or else of a batch of its own."""
        self._older_error, batch = _uncaught_error(), self._batch or Transaction(self.store)
        yield batch.written()
        batch.edit_count += 1
        if batch is not self._batch:
            batch.commit()

    def _indexed(
        self, voxels: Voxels | ArrayLike, attributes: Attributes, call: str
    ) -> tuple[Array, dict[str, Array]]:
        """Return voxels' indices in this scene, and a row of each attribute for each."""
        if isinstance(voxels, Box | Sphere):
            other = "fill" if call == "set" else "carve"
            raise TypeError(f"{call} takes voxel indices; for a {type(voxels).__name__}, call {other}")
        if isinstance(voxels, Points | Mesh):
            raise TypeError(f"{call} takes Voxels or indices, not {type(voxels).__name__}")
        if isinstance(voxels, Voxels):
            coords, attributes = (
                voxels.coords_on(grid_of(self.store.state)),
                {**voxels.attributes, **attributes},
            )
        else:
            coords = as_indices(voxels, "coords")
        return coords, as_attributes({**attributes}, len(coords))


def _needs_builder(source: object) -> bool:
    """Whether the argument of `set` is a source of `build`, and not just voxels or their indices."""
    if isinstance(source, list | tuple) and source:
        return isinstance(source[0], Voxels) or _needs_builder(source[0])
    return isinstance(source, Points | Mesh | HasStore | str | os.PathLike | Iterator)


def _is_normal_exit(error: BaseException) -> bool:
    """Whether an exception is only control flow: a closed generator, or an exit with status 0."""
    if isinstance(error, SystemExit):
        return error.code in (None, 0)
    return isinstance(error, GeneratorExit) or getattr(error, "exit_code", None) == 0  # As Click exits.


def _uncaught_error() -> BaseException | None:
    """The last exception that nothing caught. At an interactive prompt, none ends the program."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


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
