"""The builder's steps for a scene that exists: packing it anew, and bringing sources onto its grid."""

import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.builder.aligning import join_grids
from treeletcl.builder.assembly import BatchOptions
from treeletcl.builder.checks import check_content, explaining_full_disks
from treeletcl.builder.grid import Grid, choose_grid
from treeletcl.builder.intake import Content, ReadOptions, Source, read_sources
from treeletcl.builder.merging import common_schema, merge_records
from treeletcl.builder.partition import partition
from treeletcl.builder.pieces import MeshPiece
from treeletcl.builder.pipeline import (
    TASK_BYTES,
    make_shards,
    max_batch_records,
    max_shard_records,
    write_scene,
)
from treeletcl.builder.scenes import read_scenes, scene_piece, with_scene_rules
from treeletcl.builder.scratch import Scratch
from treeletcl.builder.shards import slices_between
from treeletcl.builder.workers import Progress, Workers
from treeletcl.data.crs import System, scene_system
from treeletcl.data.sources import Voxels
from treeletcl.process.heap import keep_freed_memory
from treeletcl.process.threads import CORE_COUNT
from treeletcl.system import can_create_in
from treeletcl.tree import keys as keying
from treeletcl.tree.header import VERSION, Header
from treeletcl.tree.schema import Schema
from treeletcl.tree.store import Store

_SHARE_BYTES = 1 << 29
"""The memory for the arrays between steps, and as much again for the tasks."""


def repack(
    store: Store, file: BinaryIO, schema: Schema, added: Mapping[str, Array], progress: Progress
) -> Header:
    """Write a scene into an empty file in the newest format. `added` has one row for each new attribute."""
    old = store.header
    low, high, corner = np.array([old.low, old.high, old.corner])
    grid = Grid(np.array(old.origin), old.voxel_size, None, low, high, old.depth, corner)
    header = replace(old, version=VERSION, schema=schema, depth=old.depth if old.voxel_count else 1)
    with _workspace(store) as (scratch, workers):
        content = Content(read_scenes([scene_piece(store, added)], grid, scratch, progress, cubes=True))
        shards, _ = make_shards(
            content, [], None, grid, schema, max_shard_records(schema, TASK_BYTES), scratch, workers, progress
        )
        batch_options = BatchOptions(
            schema, old.treelet_bytes, max_batch_records(shards, schema, grid), None, None
        )
        return write_scene(file, header, shards, grid, batch_options, 0, workers, progress)[0]


def voxels_on_grid(source: Source, store: Store, progress: Progress) -> Generator[Voxels, None, None]:
    """Yield the voxels that a build would make of a source on a scene's grid and in its system, by index.

    Files give those of the scene's attributes that they have, and others only to an empty scene.
    """
    header, names = store.header, [attribute.name for attribute in store.header.schema.attributes]
    target = scene_system(System(header.crs), None) if header.crs else None
    with _workspace(store) as (scratch, workers):
        options = ReadOptions(
            scratch, None, None, names, None, None, None, target, attributes_are_optional=True
        )
        content = read_sources([store, source], options, workers, progress)
        # The scene comes first, and so sets the grid and the narrowest types, even if it is empty.
        scene = content.pieces[0] = scene_piece(store, even_if_empty=True)
        given = join_grids(content.pieces, content.source_grids, None, None)
        schema = with_scene_rules(
            common_schema(content.pieces, None, content.fractional), content.scenes, None
        )
        if header.voxel_count and all(info.path for info in content.infos):
            schema = Schema.from_json(field for field in schema.to_json() if field["name"] in names)
        content.pieces.remove(scene)
        grid = choose_grid(content.pieces, given, None)
        check_content(content, grid, schema, None, False, scratch)
        content.pieces = read_scenes(content.pieces, grid, scratch, progress, cubes=False)
        meshes = [piece for piece in content.pieces if isinstance(piece, MeshPiece) and len(piece)]
        max_records = max_shard_records(schema, TASK_BYTES)
        shards, _ = make_shards(content, meshes, None, grid, schema, max_records, scratch, workers, progress)
        if not shards:
            return
        batches = list(partition(shards, grid, max_records, None).batches())
        first_keys = keying.encode(np.array([batch.corner for batch in batches]), grid.depth)
        merged = map(
            partial(merge_records, schema=schema, max_records=max_records), slices_between(shards, first_keys)
        )
        for done, (keys, values) in enumerate(merged):
            progress("Setting", done, len(batches))
            coords = keying.decode(keys)
            coords += grid.corner
            yield Voxels(coords, **schema.unpack(values))


def temporary_parent(store: Store) -> Path:
    """Return the folder for temporary files: the scene's, or if that is read-only the system's."""
    folder = Path(str(store.path)).resolve().parent
    return folder if can_create_in(folder) else Path(tempfile.gettempdir())


@contextmanager
def _workspace(store: Store) -> Iterator[tuple[Scratch, Workers]]:
    keep_freed_memory()
    scratch = Scratch(temporary_parent(store), _SHARE_BYTES)
    workers = Workers(None, min(CORE_COUNT, _SHARE_BYTES // TASK_BYTES))
    with explaining_full_disks(str(store.path), scratch), scratch, workers:
        yield scratch, workers
