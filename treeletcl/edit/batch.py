"""Many edits as one step. Small ones are deferred, so that those of a kind share one rewrite of the tree."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.edit.editor import Change, Region, apply, planned
from treeletcl.edit.rewriting import Mode
from treeletcl.edit.shapes import GridShape
from treeletcl.edit.states import Draft, State
from treeletcl.edit.store import WritableStore
from treeletcl.process.turns import give_way

_MAX_DEFERRED = 1024
"""Grouping the deferred edits takes time quadratic in their number."""
_MAX_DEFERRED_BYTES = 1 << 16
"""An edit with more bytes of indices and values gains little by sharing a rewrite."""
_MAX_MIXED_WIDTH = 80
"""A brush with several values visits every node that it covers. So a wider shape shares a rewrite only with
shapes of the same value."""


class Transaction:
    """Edits that nobody else sees until `commit`. It belongs to one thread."""

    def __init__(self, store: WritableStore) -> None:
        self._store, self._draft, self.thread = store, store.draft(), threading.get_ident()
        self._deferred: list[Change] = []
        self._shown = store.state
        self.edit_count = 0

    def defer(self, mode: Mode, region: Region, attributes: Mapping[str, Array]) -> bool:
        """Check an edit and keep it for later. Return False if it must be made at once, in `written()`."""
        give_way()
        header = self._draft.header
        is_large = (
            isinstance(region, np.ndarray)
            and len(region) * (24 + header.schema.value_bytes) > _MAX_DEFERRED_BYTES
        )
        # Only an empty scene takes new attributes, and the deferred edits may leave it empty.
        is_new = not attributes.keys() <= {attribute.name for attribute in header.schema.attributes}
        if is_large or is_new or not header.voxel_count:
            return False
        if len(self._deferred) >= _MAX_DEFERRED:
            self.written()
        if change := planned(self._draft, mode, region, attributes):
            own = region.copy() if isinstance(region, np.ndarray) else change.region
            self._deferred.append(replace(change, region=own, values=change.values.copy()))
        self.edit_count += 1
        return True

    def written(self) -> Draft:
        """Return the draft with all edits so far. If that fails they stay deferred, so none is lost."""
        if self._deferred:
            draft = self._draft.draft()
            for changes in _rewrites(self._deferred):
                apply(draft, changes)
            self._draft.header, self._deferred = draft.header, []
        return self._draft

    def shown(self) -> State:
        """Return the state with all edits so far, for this thread's queries."""
        if (header := self.written().header) is not self._shown.header:
            self._shown = self._store.finished(header)
        return self._shown

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Take back the edits made within the block if it raises. This is how batches nest."""
        header, deferred, count = self._draft.header, self._deferred.copy(), self.edit_count
        try:
            yield
        except BaseException:
            header = self._store.with_all_pages(header)
            self._draft.header, self._deferred, self.edit_count = header, deferred, count
            raise

    def commit(self, group: object = None) -> None:
        """Make the edits, if there were any, the scene's state."""
        if self.edit_count:
            self._store.commit(self.written().header, self.edit_count, group)


def _rewrites(changes: list[Change]) -> list[list[Change]]:
    """Group changes that can share a rewrite. Two swap order only if their boxes are apart.

    Each joins the first rewrite of its kind that comes no earlier than those of the earlier changes that it
    meets.
    """
    kinds = [_kind(change) for change in changes]
    if len(set(kinds)) == 1:
        return [changes]
    low, high = np.array([(change.low, change.high) for change in changes]).transpose(1, 2, 0)
    meets = ((low[:, :, None] < high[:, None]) & (low[:, None] < high[:, :, None])).all(axis=0)
    rewrites: list[list[Change]] = []
    rewrite_kinds, rewrite_of = list[object](), np.zeros(len(changes), np.int64)
    for index, (change, kind) in enumerate(zip(changes, kinds, strict=True)):
        earliest = rewrite_of[:index].max(where=meets[index, :index], initial=0)
        if kind not in rewrite_kinds[earliest:]:
            rewrites.append([])
            rewrite_kinds.append(kind)
        rewrite_of[index] = chosen = rewrite_kinds.index(kind, earliest)
        rewrites[chosen].append(change)
    return rewrites


def _kind(change: Change) -> object:
    """Return a key that is equal for changes that can share a rewrite."""
    is_shape = isinstance(region := change.region, GridShape)
    is_wide = isinstance(region, GridShape) and region.width > _MAX_MIXED_WIDTH
    return change.mode, change.byte_flags.tobytes(), is_shape, change.values.tobytes() if is_wide else None
