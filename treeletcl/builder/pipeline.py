"""`build`: its arguments, its budget, and its steps in order."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from treeletcl.arrays.types import Int64s
from treeletcl.builder.aligning import join_grids
from treeletcl.builder.assembly import Assembler, BatchOptions, Subtrees, group_batches, grow_batches
from treeletcl.builder.bodies import Bodies, find_bodies
from treeletcl.builder.checks import (
    check_arguments,
    check_content,
    check_spacing,
    check_strays,
    explaining_full_disks,
)
from treeletcl.builder.grid import Grid, choose_grid
from treeletcl.builder.intake import Content, ReadOptions, Source, read_sources
from treeletcl.builder.interior import find_interior
from treeletcl.builder.merging import common_schema, with_room_for_nan
from treeletcl.builder.partition import partition
from treeletcl.builder.pieces import MeshPiece, Piece
from treeletcl.builder.scenes import aligned, read_scenes, with_scene_notes, with_scene_rules
from treeletcl.builder.scratch import Scratch, discard
from treeletcl.builder.shards import Shard, group_pieces, slices_between, sort_pieces
from treeletcl.builder.survey import check_upright
from treeletcl.builder.triangles import expected_records, tightened, triangle_jobs
from treeletcl.builder.workers import Progress, Workers
from treeletcl.display.progress import ProgressOption, progress_bar
from treeletcl.display.sizes import Size, parse_size
from treeletcl.files import reopening
from treeletcl.files.writing import StrPath, atomic_write
from treeletcl.process.heap import keep_freed_memory
from treeletcl.process.threads import CORE_COUNT
from treeletcl.tree import keys as keying
from treeletcl.tree.header import DATA_OFFSET, Header, as_notes
from treeletcl.tree.layout import MAX_DEPTH, Link, choose_treelet_bytes
from treeletcl.tree.morton import KEY_DEPTH
from treeletcl.tree.runs import empty_root
from treeletcl.tree.schema import Schema
from treeletcl.tree.signature import SCENE

TASK_BYTES = 1 << 26
"""The most memory that one task takes. One task's fits in the 400 MiB that come on top of `memory`."""
_AHEAD_BYTES = 24 << 20
"""The most bytes of records that a task reads at once, for several batches."""
_MIN_BATCH_RECORDS = 1 << 16
_SHARD_RECORDS = (1 << 18, 1 << 22)
_SHARD_COUNT = 64
"""The aim, within those sizes. Small shards sort faster, but each batch has to visit them all."""


@dataclass(frozen=True)
class BuildReport:
    """What `build` made.

    `resolution` is the one given or chosen, and None where the grid came from `voxel_size` or from voxels.
    `item_count` counts the voxels, points and triangles read; `dropped_count` the points among them that
    are absent: not finite, no-data or withheld. `crs` is the scene's coordinate system as WKT, or None.
    """

    path: Path
    voxel_count: int
    voxel_size: float
    origin: tuple[float, float, float]
    resolution: int | None
    shape: tuple[int, int, int]
    attributes: tuple[str, ...]
    item_count: int
    dropped_count: int
    treelet_count: int
    fill: float
    file_bytes: int
    seconds: float
    crs: str | None


def build(
    source: Source,
    path: StrPath,
    *,
    resolution: int | None = None,
    voxel_size: float | None = None,
    solid: bool = False,
    attributes: Sequence[str] = (),
    columns: str | None = None,
    merge: Mapping[str, str] | None = None,
    up: str | None = None,
    crs: str | None = None,
    notes: Mapping[str, str] | None = None,
    threshold: float | None = None,
    treelet_bytes: Size | None = None,
    memory: Size = "2 GiB",
    workers: int | None = None,
    executor: Executor | None = None,
    scratch: StrPath | None = None,
    progress: ProgressOption = None,
) -> BuildReport:
    """Build a scene file from a path, a scene, `Voxels`, `Points` or `Mesh`, or an iterable of those.

    The file appears whole or not at all, and is the same whatever the memory, chunks and workers.

    resolution: the voxels along the longest side, with the origin at the lowest corner.
    voxel_size: a voxel's side, with the origin at 0. With neither, a resolution is chosen.
        Voxels keep their own grid, or with none their indices; `voxel_size` scales them about its origin.
    solid: fill closed meshes.
    attributes: what to read from files besides colour, such as ``["intensity"]``.
    columns: the columns of text files, such as ``"x,y,z,_,red,green,blue"``.
    merge: "mean", "max", "min" or "mode" by attribute, for points in one voxel and for coarser levels.
    up: "x", "y" or "z", in place of what the first file's format says.
    crs: the coordinate system of sources that name none, such as "EPSG:4326". "none" takes all
        coordinates as they are stored, whatever system and units their files name.
    notes: texts by name, for `info.notes`. They add to those of sources that are scenes.
    threshold: the least value of a dense array's element that makes a voxel.
    treelet_bytes: a power of two from 1 KiB to 64 KiB.
    memory: the build stays within this plus 400 MiB, and keeps the rest in temporary files.
    workers: the most threads to use; by default one a core.
    executor: runs the tasks in place of those threads. Its workers must see the same files.
    scratch: the folder for temporary files; by default the scene's.
    progress: called with a stage's name, the work done and its total or None, from any thread.
        By default a long build shows a bar in a terminal or a notebook; False turns it off.
    """
    started = time.perf_counter()
    keep_freed_memory()
    crs = None if crs is None else str(crs)
    check_arguments(resolution, voxel_size, merge, up, crs, threshold, workers, executor)
    own_notes = as_notes({} if notes is None else notes)
    resolution, voxel_size = resolution and int(resolution), voxel_size and float(voxel_size)
    if treelet_bytes is not None:
        treelet_bytes = choose_treelet_bytes(parse_size(treelet_bytes, "treelet_bytes"), 0)
    # A third of the memory holds the arrays between steps, and a third is for the tasks. The rest allows
    # for the allocator, which may keep one step's memory while the next takes its own.
    memory_share = parse_size(memory, "memory") // 3
    target = Path(path).resolve()
    runner = Workers(executor, min(workers or CORE_COUNT, 1 + memory_share // TASK_BYTES))
    scratch_space = Scratch(
        Path(scratch).resolve() if scratch else target.parent, memory_share if runner.share_memory else 0
    )

    reopening.before_replacing(path)
    with (
        progress_bar(progress, "Reading") as report,
        explaining_full_disks(path, scratch_space),
        atomic_write(path, SCENE) as file,
        scratch_space,
        runner,
    ):
        # Read the sources, and settle the attributes and the grid.
        read_options = ReadOptions(scratch_space, voxel_size, resolution, attributes, columns, threshold, crs)
        content = read_sources(source, read_options, runner, report)
        schema = with_scene_rules(
            common_schema(content.pieces, merge, content.fractional), content.scenes, merge
        )
        schema = with_room_for_nan(schema, content.pieces)
        if not up:
            check_upright(content.infos)
        if not voxel_size:
            check_strays(content, resolution)
        if threshold is not None and not any(info.reader == "arrays" for info in content.infos):
            raise ValueError("threshold chooses the cells of a .npy or .npz grid, and no source is one")
        given = join_grids(content.pieces, content.source_grids, voxel_size, up)
        grid = choose_grid(content.pieces, given, resolution)
        grid = aligned(grid, content.scenes, KEY_DEPTH if solid else MAX_DEPTH)
        check_content(content, grid, schema, resolution, solid, scratch_space)
        is_cloud = all(isinstance(piece, Piece) and piece.kind == "points" for piece in content.pieces)
        header = _blank_header(grid, schema, treelet_bytes, up or content.up or "z")
        header = replace(header, crs=content.system.crs, notes=with_scene_notes(own_notes, content.scenes))
        header.metadata_text()  # If it is too long, say so before the work.

        # Sort all into shards.
        shard_records = max_shard_records(schema, max(memory_share // runner.count, TASK_BYTES))
        meshes = [piece for piece in content.pieces if isinstance(piece, MeshPiece) and len(piece)]
        bodies = find_bodies(meshes, grid) if solid and meshes else None
        has_cutouts = any(mesh.alpha_cutoff for mesh in meshes)
        content.pieces = read_scenes(content.pieces, grid, scratch_space, report, cubes=not has_cutouts)
        shards, crossings = make_shards(
            content, meshes, bodies, grid, schema, shard_records, scratch_space, runner, report
        )
        if has_cutouts:  # Transparent parts made no records, so the bounds may have shrunk.
            grid = tightened(grid, shards)
            tight = _blank_header(grid, schema, treelet_bytes, header.up)
            header = replace(tight, crs=header.crs, notes=header.notes)

        # Merge, grow and pack, a batch at a time.
        max_records = max_batch_records(shards, schema, grid)
        interior = find_interior(crossings, bodies, grid, max_records, scratch_space)
        batch_options = BatchOptions(
            schema,
            header.treelet_bytes,
            max_records,
            interior,
            None if runner.share_memory else scratch_space,
        )
        ahead_bytes = min(memory_share // 3 // runner.count, _AHEAD_BYTES) if runner.share_memory else 0
        header, entry_counts = write_scene(
            file, header, shards, grid, batch_options, ahead_bytes, runner, report
        )

    if is_cloud and (resolution or voxel_size):
        check_spacing(entry_counts, grid.voxel_size, resolution)
    x, y, z = (grid.high - grid.low).tolist()
    return BuildReport(
        path=Path(path),
        voxel_count=header.voxel_count,
        voxel_size=header.voxel_size,
        origin=header.origin,
        resolution=grid.resolution,
        shape=(x, y, z),
        attributes=tuple(attribute.name for attribute in schema.attributes),
        item_count=content.item_count,
        dropped_count=content.dropped_count,
        treelet_count=header.treelet_count,
        fill=header.fill,
        file_bytes=header.file_bytes,
        seconds=time.perf_counter() - started,
        crs=content.system.crs,
    )


def max_shard_records(schema: Schema, task_bytes: int) -> int:
    """Return how many records a task can make and sort in its memory."""
    return task_bytes // _record_bytes(schema)


def max_batch_records(shards: Sequence[Shard], schema: Schema, grid: Grid) -> int:
    """Return the most records in a batch: what fits a task, or for small scenes less, to occupy several."""
    # In a sparse cloud, each record has a node of its own on every level.
    node_bytes = grid.depth * (24 + 2 * schema.value_bytes)
    quarter = sum(len(shard.keys) for shard in shards) // 4
    return min(TASK_BYTES // (_record_bytes(schema) + node_bytes), max(quarter, _MIN_BATCH_RECORDS))


def _record_bytes(schema: Schema) -> int:
    """The memory of a record while it is sorted, with all its temporary copies."""
    return 64 + 4 * schema.value_bytes


def _blank_header(grid: Grid, schema: Schema, treelet_bytes: int | None, up: str) -> Header:
    return Header(
        treelet_bytes=choose_treelet_bytes(treelet_bytes, schema.value_bytes),
        schema=schema,
        origin=tuple(grid.origin.tolist()),
        voxel_size=grid.voxel_size,
        up=up,
        depth=grid.depth,
        corner=tuple(grid.corner.tolist()),
        low=tuple(grid.low.tolist()),
        high=tuple(grid.high.tolist()),
        root=Link(0, 0, 1, 0),
        page_count=0,
        treelet_count=0,
        used_bytes=0,
        voxel_count=0,
    )


def make_shards(
    content: Content,
    meshes: list[MeshPiece],
    bodies: Bodies | None,
    grid: Grid,
    schema: Schema,
    max_records: int,
    scratch: Scratch,
    workers: Workers,
    progress: Progress,
) -> tuple[list[Shard], list[Shard]]:
    """Return the records of all sources, and the crossings of meshes, at most `max_records` to a shard."""
    pieces = [piece for piece in content.pieces if isinstance(piece, Piece) and len(piece)]
    content.pieces.clear()
    shards: list[Shard] = []
    crossings: list[Shard] = []

    def shard_size(total: int, at_most: int = max_records) -> int:
        return min(int(np.clip(total // _SHARD_COUNT, *_SHARD_RECORDS)), at_most)

    # Sorting points takes less memory a record than voxelizing triangles.
    done, total = 0, sum(map(len, pieces))
    task = partial(sort_pieces, grid, schema, scratch)
    for group, shard in workers.map(task, group_pieces(pieces, shard_size(total, max_records * 3 // 2))):
        shards.append(shard)
        discard(*(array for piece in group for array in (piece.coords, *piece.attributes.values())))
        progress("Sorting", done := done + len(shard.keys), total)
    if not meshes:
        return shards, crossings

    from treeletcl.builder.voxelize import voxelize

    done, total, solid = 0, int(expected_records(meshes, grid.voxel_size)), bodies is not None
    jobs = triangle_jobs(meshes, bodies.tags if bodies else None, grid, shard_size(total))
    if not workers.share_memory:
        jobs = (replace(job, corners=scratch.keep(job.corners[:])) for job in jobs)
    for job, (surface, crossing) in workers.map(partial(voxelize, grid, schema, scratch, solid), jobs):
        shards += filter(None, [surface])
        crossings += filter(None, [crossing])
        discard(job.corners)
        progress("Voxelizing", done := min(done + job.record_count, total), total)
    meshes.clear()
    return shards, crossings


def write_scene(
    file: BinaryIO,
    header: Header,
    shards: Sequence[Shard],
    grid: Grid,
    options: BatchOptions,
    ahead_bytes: int,
    workers: Workers,
    progress: Progress,
) -> tuple[Header, Int64s]:
    """Write the shards' tree and its header. Return that, and about how many entries each level has."""
    file.seek(DATA_OFFSET)
    entry_counts = np.zeros(grid.depth + 1, np.int64)
    assembler = Assembler(file, options)
    root = empty_root(options.schema)
    if shards:
        root_node = partition(shards, grid, options.max_records, options.interior)
        batches = list(root_node.batches())
        total = sum(batch.record_count for batch in batches)
        record_bytes = shards[0].keys.dtype.itemsize + options.schema.value_bytes
        groups = group_batches(batches, min(ahead_bytes // record_bytes, total // (8 * workers.count)))
        first_keys = keying.encode(np.array([group[0].corner for group in groups]), grid.depth)

        def grown() -> Iterator[Subtrees]:
            done, jobs = 0, zip(groups, slices_between(shards, first_keys), strict=True)
            for (group, _), results in workers.map(partial(grow_batches, options, grid.depth), jobs):
                progress("Packing", done := done + sum(batch.record_count for batch in group), total)
                for subtrees in results:
                    entry_counts[: len(subtrees.entry_counts)] += subtrees.entry_counts
                    yield subtrees

        root = assembler.join(root_node, grown())
    link = assembler.write_root(root)
    header = replace(
        header,
        root=link,
        page_count=assembler.page_count,
        treelet_count=assembler.page_count,
        used_bytes=assembler.used_bytes,
        voxel_count=assembler.voxel_count,
    )
    header, annex = header.with_annex()
    file.write(annex)
    file.seek(0)
    file.write(2 * header.encode())
    file.flush()
    return header, entry_counts
