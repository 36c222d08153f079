"""A scene file open for writing: the writer's lock, its last finished state, undo, and saving."""

import contextlib
import copy
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from treeletcl import system
from treeletcl.arrays.types import Array, Int64s
from treeletcl.edit.copying import Progress, copy_treelets, write_annex, write_compact
from treeletcl.edit.history import History
from treeletcl.edit.pages import FilePages, PageMap, Pages
from treeletcl.edit.states import Draft, State
from treeletcl.errors import SceneFileError
from treeletcl.files.writing import StrPath, open_locked, rewrite
from treeletcl.process.interrupts import uninterrupted
from treeletcl.process.turns import give_way
from treeletcl.tree.header import DATA_OFFSET, Header
from treeletcl.tree.preview import Preview
from treeletcl.tree.signature import COPY_BYTES
from treeletcl.tree.store import Store

MIN_RECLAIMED_BYTES = 1 << 20
"""A save compacts the file when more than half of it, and at least this much, is dead."""
SPILL_SLACK_BYTES = 16 << 20
"""The spill file is replaced when it exceeds twice what is still needed of it by this much."""
_STEP_BYTES = 1024
"""About what a step of the history takes in memory."""


def _content(header: Header) -> object:
    """Return the part of a header that differs after any edit that had an effect."""
    return header.root, header.notes


class WritableStore:
    """The one writer of a scene file. `state` has all edits so far, and any thread may take it.

    The other calls are for one thread at a time. Only `save` and `compact` touch the scene file.
    """

    def __init__(self, path: StrPath, undo_bytes: int = 0) -> None:
        self.path, self._process = Path(path), os.getpid()
        self.target, disk = self.path.resolve(), Store(path)
        disk.close()
        try:
            disk.file = open_locked(self.path)
            disk.header = disk.read_header()
            self._pages = Pages(disk, self.target)
        except OSError as error:
            disk.close()
            raise SceneFileError(f"{self.path} cannot be opened for writing: {error.strerror}") from error
        except BaseException:
            disk.close()
            raise
        self._history, self._revisions = History(undo_bytes), itertools.count()
        self._preview = Preview()
        self._in_use = weakref.WeakSet[State]()
        """The states that anyone still refers to. Their pages are kept."""
        self.state = self._saved = self.finished(disk.header)
        self._failed: Header | None = None
        """A header that may have reached the file, though its save then failed."""
        self._extra_spill_bytes = 0
        """What the spill file held beyond `_needed_bytes` when last collected, such as steps to redo."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file, dropping what is unsaved."""
        if not self.disk.closed and os.getpid() == self._process:
            system.unlock(self.disk.file)
        self._pages.page_map.spill.close()
        self.disk.close()

    @property
    def disk(self) -> Store:
        """The file as it was last saved, with its own page numbers."""
        return self._pages.page_map.file.store

    @property
    def modified(self) -> bool:
        """Whether the file may hold another state than this one."""
        return _content(self.state.header) != _content(self._saved.header) or self._failed is not None

    @property
    def unsaved_count(self) -> int:
        """The edits by which a modified scene differs from its last save."""
        return max(abs(self.state.edit_count - self._saved.edit_count), 1)

    @property
    def is_compact(self) -> bool:
        """Whether the file holds this state, under two intact copies of its header, and nothing else."""
        header = self.disk.header
        is_intact = all(isinstance(each, Header) for each in self.disk.header_copies())
        live_bytes = DATA_OFFSET + header.live_page_count * header.treelet_bytes
        return is_intact and not self.modified and self.disk.size() == live_bytes

    # Edits and their history.

    def draft(self) -> Draft:
        """Return a draft of the next state."""
        return Draft(self._pages, self.with_all_pages(self.state.header))

    def with_all_pages(self, header: Header) -> Header:
        """Return a header whose new pages follow those of all finished states, so no number is reused."""
        count = self._pages.count
        return header if header.page_count >= count else replace(header, page_count=count)

    def finished(self, header: Header, edit_count: int = 0) -> State:
        """Return an immutable state for a header, which queries and the history can use."""
        self._pages.count = max(self._pages.count, header.page_count)
        state = State(self._pages, self.with_all_pages(header), next(self._revisions), edit_count)
        state.preview = self._preview
        self._in_use.add(state)
        return state

    def commit(self, header: Header, edit_count: int, group: object = None) -> None:
        """Make a draft's header the state, as one step to undo, or as a part of the step of its `group`."""
        before, after = self.state, self.state
        if header is not before.header:
            after = self.finished(header, before.edit_count + edit_count)
            give_way()
            self._preview.offer(before.header, after)
        new_count = header.page_count - before.header.page_count
        self._step_to(after, new_count + before.header.treelet_count - header.treelet_count, group)

    def revert(self) -> None:
        """Go back to the last save, as one step to undo."""
        self._step_to(self.finished(self._saved.header, self._saved.edit_count), self._unsaved_page_count())

    def step(self, *, back: bool) -> bool:
        """Undo or redo one step, if there is one."""
        with uninterrupted():
            if state := self._history.step(self.state, back=back):
                self.state = self.finished(state.header, state.edit_count)
        return state is not None

    def _step_to(self, state: State, replaced_count: int, group: object = None) -> None:
        """Make `state` the current one. Undoing that needs the `replaced_count` treelets that it replaced."""
        give_way()
        old = self.state.header
        byte_count = min(replaced_count, old.treelet_count) * old.treelet_bytes + _STEP_BYTES
        if old.notes != state.header.notes:
            byte_count += len(old.metadata_text())
        with uninterrupted():
            self._history.add(self.state, byte_count, group)
            self.state = state
        self._trim_spill()

    def _unsaved_page_count(self) -> int:
        """Estimate the state's pages that the file lacks."""
        return min(self._pages.count - self._saved.header.page_count, self.state.header.treelet_count)

    def _needed_bytes(self) -> int:
        """Estimate the bytes of the spill file that the history and the unsaved edits use."""
        return self._history.byte_count + self._unsaved_page_count() * self.state.header.treelet_bytes

    def _trim_spill(self) -> None:
        """Collect the spill file if most of it is garbage."""
        pages, needed = self._pages, self._needed_bytes()
        if pages.spill_bytes > 2 * (needed + self._extra_spill_bytes) + SPILL_SLACK_BYTES:
            with contextlib.suppress(OSError, SceneFileError):  # On a full disk, keep the old one.
                pages.move_to(pages.collected(pages.page_map.file, self._roots()))
            self._extra_spill_bytes = max(pages.spill_bytes - needed, 0)

    def _roots(self) -> Int64s:
        return np.array([state.header.root.page for state in self._in_use])

    # Saving.

    def save(self) -> None:
        """Make this state the file's, durably. If that fails, the edits are still here to save again."""
        if not self.modified:
            return
        self._check_in_place()
        try:
            self._adopt(replace(self._pages.page_map, file=self._append()))
        except OSError as error:
            raise SceneFileError(
                f"{self.path} cannot be saved: {error.strerror}; the edits are still in the open scene"
            ) from error
        header = self.disk.header
        dead = header.page_count - header.live_page_count
        if dead > header.live_page_count and dead * header.treelet_bytes >= MIN_RECLAIMED_BYTES:
            # The save has succeeded, so ignore a failure to compact, as on a full disk or where the file's
            # owner can't be kept. Skip a file with other hard links, which would keep the old content.
            with contextlib.suppress(SceneFileError):
                if os.fstat(self.disk.file.fileno()).st_nlink == 1:
                    self.compact()
        self._trim_spill()

    def compact(self, progress: Progress = None) -> None:
        """Save this state into a new file with no dead pages, which takes the place of the old one."""
        with self._replacing("compacted") as (new, after_rename):
            moves: list[Array] = []
            header = replace(self.state.header, generation=self.disk.header.generation)
            disk = self._disk_with(write_compact(Draft(self._pages, header), new, progress, moves))
            system.sync(new)
            page_map = self._pages.for_new_file(FilePages(disk).extended(disk, 0, moves), self._roots())
            after_rename.enter_context(uninterrupted())
            after_rename.enter_context(self._pages.moving)
            after_rename.callback(self._move_to, page_map)
            disk.file = os.fdopen(os.dup(new.fileno()), "r+b", buffering=0)

    def rewrite(self, write: Callable[[BinaryIO], object]) -> None:
        """Put a new file, into which `write` puts a whole scene, in the place of the old one, and close."""
        with self._replacing("rewritten") as (new, _):
            write(new)
        self.close()

    def _check_in_place(self) -> None:
        is_overwritten = not self._failed and self.disk.header not in self.disk.header_copies()
        give_way()
        if is_overwritten or not system.is_at(self.disk.file, self.target):
            raise SceneFileError(
                f"{self.path} was replaced, overwritten, moved or deleted while open; "
                "write this scene with save_copy"
            )

    def _append(self) -> FilePages:
        """Add the unsaved pages to the file, then overwrite the header's copies, as docs/format.md says."""
        file, written, latest = self.disk.file, self._pages.page_map.file, self._failed or self.disk.header
        if self.disk.size() < latest.file_bytes:
            raise SceneFileError(f"{self.path} was truncated while open, and cannot be saved")
        moves: list[Array] = []
        try:
            os.ftruncate(file.fileno(), latest.file_bytes)
            header = copy_treelets(self.draft(), file, latest.page_count, written, moves)
            header = write_annex(file, header, self.disk.header)
            give_way()
            system.sync(file)
        except BaseException:
            os.ftruncate(file.fileno(), latest.file_bytes)
            raise
        give_way()
        self._failed = header = replace(header, generation=latest.generation + 1)
        # Overwrite the newest intact copy last, once the other is on disk.
        ages = [each.generation if isinstance(each, Header) else -1 for each in self.disk.header_copies()]
        give_way()
        encoded = header.encode()
        for index in sorted(range(2), key=ages.__getitem__):
            system.write_at(file, index * COPY_BYTES, encoded)
            system.sync(file)
            give_way()
        return written.extended(self._disk_with(header), latest.page_count, moves)

    def _disk_with(self, header: Header) -> Store:
        disk = copy.copy(self.disk)
        disk.header = header
        return disk

    @contextlib.contextmanager
    def _replacing(self, done: str) -> Iterator[tuple[BinaryIO, contextlib.ExitStack]]:
        """Yield a file that replaces the scene's after the block, and a stack that unwinds after that."""
        self._check_in_place()
        try:
            with contextlib.ExitStack() as after_rename, rewrite(self.target, self.disk.file) as new:
                yield new, after_rename
        except OSError as error:
            raise SceneFileError(f"{self.path} cannot be {done}: {error.strerror or error}") from error

    def _move_to(self, page_map: PageMap) -> None:
        """Switch to the new file if the rename happened, even if syncing the folder then failed."""
        file = page_map.file.store.file
        if file is not self.disk.file and system.is_at(file, self.target):
            self._adopt(page_map)
        else:
            self._pages.discard(page_map)

    def _adopt(self, page_map: PageMap) -> None:
        with uninterrupted():
            self._saved, self._failed = self.state, None
            self._pages.move_to(page_map)
