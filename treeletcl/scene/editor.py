"""A writable scene's editor: the arguments of edits, and what becomes of edits that are never saved."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from treeletcl.edit import values
from treeletcl.edit.editor import Region, edit
from treeletcl.edit.rewriting import Mode
from treeletcl.edit.store import WritableStore
from treeletcl.errors import SceneFileError
from treeletcl.files import StrPath
from treeletcl.scene.listing import grid_of
from treeletcl.scene.scene import Scene
from treeletcl.shapes import Box, Sphere
from treeletcl.sources import Array, Mesh, Points, Voxels, as_attributes, as_indices
from treeletcl.tree.header import VERSION, as_notes
from treeletcl.tree.schema import Schema

Attributes = Mapping[str, ArrayLike]

_EXIT_WAIT_SECONDS = 60
"""How long the end of the program waits for another thread's call on the scene."""


class Editor:
    """The one writer of a scene file. `Scene` documents its calls, and its lock guards them."""

    def __init__(self, path: StrPath) -> None:
        self.store = WritableStore(path)
        self._process = os.getpid()
        self._older_error = _uncaught_error()

    def set(self, source: Any, attributes: Attributes) -> None:
        if not _needs_builder(source):
            self._edit(Mode.FILL, *self._placed(source, attributes, "set"))
            return
        from treeletcl.edit.growing import set_source

        if isinstance(source, Points):
            source, attributes = Points(source.positions, **{**source.attributes, **attributes}), {}
        self._older_error = _uncaught_error()
        set_source(self.store, source, _one_row(attributes))

    def add_attribute(self, name: str, dtype: DTypeLike, fill: ArrayLike | None, merge: str | None) -> None:
        from treeletcl.edit.growing import add_attribute

        if not isinstance(name, str):
            raise TypeError(f"an attribute's name is a str, not {type(name).__name__}")
        if any(attribute.name == name for attribute in self.store.header.schema.attributes):
            raise ValueError(f"the scene has an attribute {name!r} already; paint changes its values")
        if name == "color" and np.dtype(dtype) not in (np.dtype(np.uint8), np.dtype((np.uint8, 3))):
            raise ValueError(f"color is three uint8, not {np.dtype(dtype)}")
        schema = Schema.of({name: np.empty(0, (np.uint8, 3) if name == "color" else dtype)})
        row = schema.unpack(values.packed(schema, _one_row({name: fill}), 1))[name]
        self._older_error = _uncaught_error()
        add_attribute(self.store, name, row, merge)

    def set_notes(self, notes: Mapping[str, str | None]) -> None:
        merged = {**dict(self.store.header.notes), **notes}
        kept = as_notes({name: text for name, text in merged.items() if text is not None})
        header = replace(self.store.header, version=VERSION, notes=kept)
        header.metadata_text()
        self._older_error = _uncaught_error()
        self.store.commit(header)

    def erase(self, coords: Voxels | ArrayLike) -> None:
        self._edit(Mode.CARVE, self._placed(coords, {}, "erase")[0], {})

    def fill(self, shape: Box | Sphere, attributes: Attributes) -> None:
        self._edit(Mode.FILL, _as_shape(shape, "fill"), _one_row(attributes))

    def carve(self, shape: Box | Sphere) -> None:
        self._edit(Mode.CARVE, _as_shape(shape, "carve"), {})

    def paint(self, where: Box | Sphere | Voxels | ArrayLike, attributes: Attributes) -> None:
        region: Region
        if isinstance(where, Box | Sphere):
            region, rows = where, _one_row(attributes)
        else:
            region, rows = self._placed(where, attributes, "paint")
        if not rows:
            raise ValueError("paint needs an attribute, as in paint(shape, color=(200, 30, 30))")
        self._edit(Mode.PAINT, region, rows)

    def finish(self, error: BaseException | None) -> None:
        """Save the edits, unless `error` may have cut their sequence short; then say how many are lost."""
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

    def abandon(self, lock: "threading.RLock") -> None:
        """Finish and close for a scene that is collected, or is still open when the program ends."""
        has_turn = self._has_edits() and lock.acquire(timeout=_EXIT_WAIT_SECONDS)
        try:
            if has_turn:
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
            if has_turn:
                lock.release()

    def _has_edits(self) -> bool:
        return self._process == os.getpid() and not self.store.file.closed and self.store.modified

    def _dropped(self, reason: str) -> str:
        count = self.store.unsaved_count
        return f"{count} edit{' was' if count == 1 else 's were'} not saved to {self.store.path}, {reason}"

    def _edit(self, mode: Mode, region: Region, rows: Mapping[str, Array]) -> None:
        self._older_error = _uncaught_error()
        edit(self.store, mode, region, rows)

    def _placed(
        self, voxels: Voxels | ArrayLike, attributes: Attributes, call: str
    ) -> tuple[Array, dict[str, Array]]:
        """Return voxels' indices in this scene, and a row of each attribute for each."""
        if isinstance(voxels, Box | Sphere):
            other = "fill" if call == "set" else "carve"
            raise TypeError(f"{call} takes voxel indices; for a {type(voxels).__name__}, call {other}")
        if isinstance(voxels, Points | Mesh):
            raise TypeError(f"{call} takes Voxels or indices, not {type(voxels).__name__}")
        if isinstance(voxels, Voxels):
            coords, attributes = voxels.coords_on(grid_of(self.store)), {**voxels.attributes, **attributes}
        else:
            coords = as_indices(voxels, "coords")
        return coords, as_attributes({**attributes}, len(coords))


def _needs_builder(source: object) -> bool:
    """Whether the argument of `set` is a source of `build`, and not just voxels or their indices."""
    if isinstance(source, list | tuple) and source:
        return isinstance(source[0], Voxels) or _needs_builder(source[0])
    return isinstance(source, Points | Mesh | Scene | str | os.PathLike | Iterator)


def _is_normal_exit(error: BaseException) -> bool:
    """Whether an exception only steers the program: a closed generator, or an exit with status 0."""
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
