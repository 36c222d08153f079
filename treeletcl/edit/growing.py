"""Edits that go through the builder: whole sources, new attributes, and the newest format."""

import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from treeletcl.arrays.types import Array, Float32s
from treeletcl.builder.deriving import repack, temporary_parent, voxels_on_grid
from treeletcl.builder.intake import Source
from treeletcl.display.progress import ProgressOption, progress_bar
from treeletcl.edit.editor import edit
from treeletcl.edit.rewriting import Mode
from treeletcl.edit.states import Draft
from treeletcl.edit.store import WritableStore
from treeletcl.files.writing import StrPath
from treeletcl.tree.header import DATA_OFFSET
from treeletcl.tree.layout import choose_treelet_bytes
from treeletcl.tree.schema import Schema

_COPY_BYTES = 1 << 22


def set_source(store: Draft, source: Source, rows: Mapping[str, Array]) -> None:
    """Set a source's voxels, or on failure none. `rows` has one value for all of them, by attribute."""
    draft = store.draft()
    with progress_bar() as progress, closing(voxels_on_grid(source, store, progress)) as batches:
        for voxels in batches:
            same = {name: np.broadcast_to(row, (len(voxels), *row.shape[1:])) for name, row in rows.items()}
            edit(draft, Mode.FILL, voxels.coords, voxels.attributes | same)
    store.commit(draft.header)


def add_attribute(store: Draft, name: str, row: Float32s, merge: str | None) -> None:
    """Give every voxel an attribute with the value of one row."""
    draft, old = store.draft(), store.header
    added = Schema.of({name: row}, {} if merge is None else {name: merge})
    schema = Schema.from_json(old.schema.to_json() + added.to_json())
    choose_treelet_bytes(None, schema.value_bytes)
    try:
        choose_treelet_bytes(old.treelet_bytes, schema.value_bytes)
    except ValueError as error:
        raise ValueError(f"{error}; build a scene with those from this one, and add {name!r} there") from None
    replace(old, schema=schema).metadata_text()  # Raises if the names are too long.
    with tempfile.TemporaryFile(dir=temporary_parent(store)) as file, progress_bar() as progress:
        new, size = repack(store, file, schema, {name: row}, progress), old.treelet_bytes
        # Links are distances, so the treelets can move as a block.
        file.seek(DATA_OFFSET)
        for first in range(0, new.treelet_count, _COPY_BYTES // size):
            count = min(_COPY_BYTES // size, new.treelet_count - first)
            draft.spill(np.frombuffer(file.read(count * size), np.uint8).reshape(count, size))
            draft.header = replace(old, page_count=old.page_count + first + count)
    root = new.root._replace(page=old.page_count + new.root.page)
    store.commit(replace(new, root=root, page_count=draft.header.page_count, annex=old.annex))


def upgrade(path: StrPath, *, progress: ProgressOption = None) -> None:
    """Repack a scene in the newest format, even if its header has that one: edits keep older treelets.

    The new file takes the place of the old one whole or not at all. Needs no device.
    """
    with WritableStore(path) as store, progress_bar(progress) as report:
        store.rewrite(lambda file: repack(store.disk, file, store.disk.header.schema, {}, report))
