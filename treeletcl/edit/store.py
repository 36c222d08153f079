"""A scene file open for writing: the writer's lock, unsaved pages, undo, and saving."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from treeletcl import system
from treeletcl.edit.copying import Progress, copy_treelets, write_annex, write_compact
from treeletcl.errors import SceneFileError
from treeletcl.files import StrPath, open_locked, rewrite
from treeletcl.interrupts import uninterrupted
from treeletcl.sources import Array
from treeletcl.tree.header import COPY_BYTES, DATA_OFFSET, MAX_PAGES, Header
from treeletcl.tree.store import Store

MIN_RECLAIMED_BYTES = 1 << 20
"""A save compacts the file when more than half of it, and at least this much, is dead."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class _Step:
    """A stack of states, as a linked list, so that a step is taken in one assignment."""

    header: Header
    rest: "_Step | None"


def _content(header: Header) -> object:
    """Return what every edit that changes anything changes."""
    return header.root, header.notes


class WritableStore(Store):
    """The one writer of a scene file. `header` is the state with all edits so far.

    Edits put their pages in a nameless file beside the scene, which the system keeps in memory while it has
    room, and which vanishes with the process. Only `save` touches the scene file. Every change of state is a
    single assignment, so an interrupt leaves either the state before or the one after.
    """

    path: Path

    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        self.target = self.path.resolve()
        self._process = os.getpid()
        self.file.close()
        try:
            self.file = open_locked(self.path)
            self.header = self.read_header()
            self._spill = self._new_spill()
        except OSError as error:
            self.file.close()
            raise SceneFileError(f"{self.path} cannot be opened for writing: {error.strerror}") from error
        except BaseException:
            self.file.close()
            raise
        self._saved = self.header
        self._latest = self.header
        """The last header that may have reached the file, even if its save then failed."""
        self._undo: _Step | None = None
        self._redo: _Step | None = None

    def _new_spill(self) -> BinaryIO:
        folder = self.target.parent if system.can_create_in(self.target.parent) else None
        return tempfile.TemporaryFile(buffering=0, dir=folder)

    def close(self) -> None:
        """Close the file, dropping what is unsaved."""
        if not self.file.closed and os.getpid() == self._process:
            system.unlock(self.file)
        self._spill.close()
        super().close()

    def read_unchecked(self, pages: Array, out: Array) -> None:
        """Fill the rows of `out` with some pages, saved or not."""
        is_saved = pages < self._saved.page_count
        if is_saved.all():
            super().read_unchecked(pages, out)
        elif not is_saved.any():
            self._read_from(self._spill, self._spill_offset(0), pages, out)
        else:
            for rows in (is_saved, ~is_saved):
                part = np.empty((np.count_nonzero(rows), out.shape[1]), np.uint8)
                self.read_unchecked(pages[rows], part)
                out[rows] = part

    def _spill_offset(self, page: int) -> int:
        return (page - self._saved.page_count) * self.header.treelet_bytes

    @property
    def modified(self) -> bool:
        """Whether the file may hold another state than this one."""
        return _content(self.header) != _content(self._saved) or self._latest is not self._saved

    @property
    def unsaved_count(self) -> int:
        """The edits that have changed the scene since it was last as the file has it."""
        count, content, step = 0, _content(self.header), self._undo
        while step and content != _content(self._saved):
            before = _content(step.header)
            count, content, step = count + (before != content), before, step.rest
        return count

    @property
    def live_bytes(self) -> int:
        """The size of a file with this state alone."""
        return DATA_OFFSET + self.header.live_page_count * self.header.treelet_bytes

    @property
    def is_compact(self) -> bool:
        """Whether the file holds this state, under two intact copies of its header, and nothing else."""
        is_intact = all(isinstance(each, Header) for each in self.header_copies())
        return is_intact and not self.modified and os.fstat(self.file.fileno()).st_size == self.live_bytes

    def draft(self) -> Self:
        """Return a store on the same pages whose header can change without anyone seeing it."""
        return copy.copy(self)

    def spill(self, treelets: Array) -> None:
        """Keep new pages, the first of which is `header.page_count`."""
        if self.header.page_count + len(treelets) > MAX_PAGES:
            raise SceneFileError(f"{self.path} has run out of page numbers; save it, and then edit on")
        try:
            system.write_at(self._spill, self._spill_offset(self.header.page_count), treelets)
        except OSError as error:
            raise SceneFileError(
                f"the edit cannot be kept beside {self.path}: {error.strerror}; the scene is as it was before"
            ) from error

    def commit(self, header: Header) -> None:
        """Make a draft's header the state, as one step to undo."""
        self.header, self._undo, self._redo = header, _Step(self.header, self._undo), None

    def undo(self) -> bool:
        """Go back one step, if there is one since the last save."""
        if step := self._undo:
            self.header, self._undo, self._redo = (
                self._restored(step.header),
                step.rest,
                _Step(self.header, self._redo),
            )
        return step is not None

    def redo(self) -> bool:
        """Take again the last step undone, if there is one."""
        if step := self._redo:
            self.header, self._redo, self._undo = (
                self._restored(step.header),
                step.rest,
                _Step(self.header, self._undo),
            )
        return step is not None

    def revert(self) -> None:
        """Go back to the last save, as one step to undo."""
        self.commit(self._restored(self._saved))

    def _restored(self, header: Header) -> Header:
        # No page number is used twice between saves: a read may still be under way for an undone state.
        return replace(header, page_count=self.header.page_count)

    def save(self) -> None:
        """Make this state the file's, durably. If that fails, the edits are still here to save again."""
        if not self.modified:
            self._adopt(self._saved, self.file)
            return
        self._check_in_place()
        try:
            self._adopt(self._append(), self.file)
        except OSError as error:
            raise SceneFileError(
                f"{self.path} cannot be saved: {error.strerror}; the edits are still in the open scene"
            ) from error
        dead = self.header.page_count - self.header.live_page_count
        if dead > self.header.live_page_count and dead * self.header.treelet_bytes >= MIN_RECLAIMED_BYTES:
            # The save is done. Without room for a second file, or the right to keep its owner, the next one
            # will try again. A new file would leave the scene's other hard links behind.
            with contextlib.suppress(SceneFileError):
                if os.fstat(self.file.fileno()).st_nlink == 1:
                    self.compact()

    def _check_in_place(self) -> None:
        is_overwritten = self._latest is self._saved and self._saved not in self.header_copies()
        if is_overwritten or not system.is_at(self.file, self.target):
            raise SceneFileError(
                f"{self.path} was replaced, overwritten, moved or deleted while open; "
                "write this scene with save_copy"
            )

    def _append(self) -> Header:
        descriptor, first_free = self.file.fileno(), self._latest.page_count
        end = DATA_OFFSET + first_free * self.header.treelet_bytes
        if os.fstat(descriptor).st_size < end:
            raise SceneFileError(f"{self.path} was truncated while open, and cannot be saved")
        try:
            os.ftruncate(descriptor, end)
            header = copy_treelets(self, self.file, self._saved.page_count, first_free)
            header = write_annex(self.file, header, self._saved)
            system.sync(self.file)
        except BaseException:
            os.ftruncate(descriptor, end)
            raise
        self._latest = header = replace(header, generation=self._latest.generation + 1)
        # The best copy is overwritten last, when the other one is safely new.
        ages = [each.generation if isinstance(each, Header) else -1 for each in self.header_copies()]
        for index in sorted(range(2), key=ages.__getitem__):
            system.write_at(self.file, index * COPY_BYTES, header.encode())
            system.sync(self.file)
        return header

    def compact(self, progress: Progress = None) -> None:
        """Save this state into a new file with no dead pages, which takes the place of the old one."""
        self.rewrite(lambda file: write_compact(self, file, progress), "compacted")

    def rewrite(self, write: Callable[[BinaryIO], Header], done: str = "rewritten") -> None:
        """Go on in a new file, into which `write` puts a whole scene, in the place of the old one."""
        self._check_in_place()
        try:
            with contextlib.ExitStack() as after_rename, rewrite(self.target, self.file) as new:
                header = write(new)
                system.sync(new)
                after_rename.enter_context(uninterrupted())
                file = os.fdopen(os.dup(new.fileno()), "r+b", buffering=0)
                after_rename.callback(self._move_to, header, file)
        except OSError as error:
            raise SceneFileError(f"{self.path} cannot be {done}: {error.strerror or error}") from error

    def _move_to(self, header: Header, file: BinaryIO) -> None:
        """Go on in the new file if it has taken the old one's place, even where syncing the folder failed."""
        is_in_place = system.is_at(file, self.target)
        with self.file if is_in_place else file:
            if is_in_place:
                self._adopt(header, file)

    def _adopt(self, header: Header, file: BinaryIO) -> None:
        vars(self).update(header=header, file=file, _saved=header, _latest=header, _undo=None, _redo=None)
        os.ftruncate(self._spill.fileno(), 0)
