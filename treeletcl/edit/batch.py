"""Many edits as one step. Small ones wait, so that those of a kind share one rewrite of the tree."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.edit.editor import Change, Region, apply, planned
from treeletcl.edit.rewriting import Mode
from treeletcl.edit.solids import Solid
from treeletcl.edit.states import Draft, State
from treeletcl.edit.store import WritableStore
from treeletcl.process.turns import give_way

_MOST_WAITING = 1024
"""Ordering the edits that wait takes the square of their number."""
_MOST_BYTES = 1 << 16
"""An edit with more bytes of indices and values gains little by waiting."""
_MOST_MIXED_WIDTH = 80
"""A pass with several values visits all that its shapes cover. So wider ones share it only with equals."""


class Transaction:
    """Edits that nobody else sees until `commit`. It belongs to one thread."""

    def __init__(self, store: WritableStore) -> None:
        self._store, self._draft, self.thread = store, store.draft(), threading.get_ident()
        self._waiting: list[Change] = []
        self._shown = store.state
        self.edit_count = 0

    def defer(self, mode: Mode, region: Region, attributes: Mapping[str, Array]) -> bool:
        """Check an edit and keep it for later. Return False if it must be made at once, in `written()`."""
        give_way()
        header = self._draft.header
        is_large = (
            isinstance(region, np.ndarray) and len(region) * (24 + header.schema.value_bytes) > _MOST_BYTES
        )
        # Only an empty scene takes new attributes, and the edits that wait may leave it empty.
        is_new = not attributes.keys() <= {attribute.name for attribute in header.schema.attributes}
        if is_large or is_new or not header.voxel_count:
            return False
        if len(self._waiting) >= _MOST_WAITING:
            self.written()
        if change := planned(self._draft, mode, region, attributes):
            own = region.copy() if isinstance(region, np.ndarray) else change.region
            self._waiting.append(replace(change, region=own, values=change.values.copy()))
        self.edit_count += 1
        return True

    def written(self) -> Draft:
        """Return the draft with all edits so far. If that fails they go on waiting, so none is skipped."""
        if self._waiting:
            draft = self._draft.draft()
            for changes in _passes(self._waiting):
                apply(draft, changes)
            self._draft.header, self._waiting = draft.header, []
        return self._draft

    def shown(self) -> State:
        """Return the state with all edits so far, for this thread's queries."""
        if (header := self.written().header) is not self._shown.header:
            self._shown = self._store.finished(header)
        return self._shown

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Surround a batch within this one."""
        header, waiting, count = self._draft.header, self._waiting.copy(), self.edit_count
        try:
            yield
        except BaseException:
            header = self._store.with_all_pages(header)
            self._draft.header, self._waiting, self.edit_count = header, waiting, count
            raise

    def commit(self, group: object = None) -> None:
        """Make the edits, if there were any, the scene's state."""
        if self.edit_count:
            self._store.commit(self.written().header, self.edit_count, group)


def _passes(changes: list[Change]) -> list[list[Change]]:
    """Group changes of a kind. Two change their order only if their boxes are apart, so the result stays."""
    kinds = [_kind(change) for change in changes]
    if len(set(kinds)) == 1:
        return [changes]
    low, high = np.array([(change.low, change.high) for change in changes]).transpose(1, 2, 0)
    meets = ((low[:, :, None] < high[:, None]) & (low[:, None] < high[:, :, None])).all(axis=0)
    passes: list[list[Change]] = []
    pass_kinds, pass_of = list[object](), np.zeros(len(changes), np.int64)
    for index, (change, kind) in enumerate(zip(changes, kinds, strict=True)):
        earliest = pass_of[:index].max(where=meets[index, :index], initial=0)
        if kind not in pass_kinds[earliest:]:
            passes.append([])
            pass_kinds.append(kind)
        pass_of[index] = chosen = pass_kinds.index(kind, earliest)
        passes[chosen].append(change)
    return passes


def _kind(change: Change) -> object:
    is_solid = isinstance(region := change.region, Solid)
    is_wide = isinstance(region, Solid) and region.width > _MOST_MIXED_WIDTH
    return change.mode, change.columns.tobytes(), is_solid, change.values.tobytes() if is_wide else None
