"""Reading every source once, into pieces with known bounds."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.builder.aligning import SourceGrid
from treeletcl.builder.grid import check_indices
from treeletcl.builder.pieces import MeshPiece, Piece, ScenePiece, gatherable
from treeletcl.builder.scenes import scene_piece
from treeletcl.builder.scratch import Scratch, Stored, discard
from treeletcl.builder.survey import SourceInfo, check_not_degrees, common_depths, common_system, differs
from treeletcl.builder.triangles import mesh_piece
from treeletcl.builder.workers import Progress, Workers
from treeletcl.data.crs import System
from treeletcl.data.no_data import LEAST_FILL_VALUE, is_absent
from treeletcl.data.sources import Chunk, Mesh, Points, VoxelGrid, Voxels, bounds_of
from treeletcl.files.addresses import Address, as_location
from treeletcl.files.writing import StrPath
from treeletcl.tree.opening import HasStore, open_store
from treeletcl.tree.store import Store

Source = StrPath | Address | Chunk | HasStore | Store | Iterable["Source"]

_PIECE_ITEMS = 1 << 18
_PIECE_BYTES = 1 << 24
_PIECE_CHUNKS = 1 << 12


@dataclass(frozen=True)
class ReadOptions:
    """What reading needs to know."""

    scratch: Scratch
    voxel_size: float | None
    resolution: int | None
    attributes: Sequence[str]
    columns: str | None
    threshold: float | None
    crs: str | None
    target: System | None = None
    color_depth: int | None = None
    attributes_are_optional: bool = False

    def system(self, stated: System) -> System:
        """Return what a source's coordinates mean, from what it states and from the option `crs`."""
        return System() if self.crs == "none" else stated.assuming(self.crs)


@dataclass
class Content:
    """What sources hold. `source_grids` gives the grid of each piece of voxels, by its index."""

    pieces: list[Piece | MeshPiece] = field(default_factory=list)
    source_grids: dict[int, SourceGrid] = field(default_factory=dict)
    up: str | None = None
    item_count: int = 0
    dropped_count: int = 0
    fractional: set[str] = field(default_factory=set)
    """The attributes that are true floats, as opposed to integers stored as floats to allow NaN."""
    infos: list[SourceInfo] = field(default_factory=list)
    system: System = field(default_factory=System)

    @property
    def scenes(self) -> list[ScenePiece]:
        """The sources that are scenes."""
        return [piece for piece in self.pieces if isinstance(piece, ScenePiece)]

    def extend(self, other: "Content") -> None:
        """Add the content of later sources."""
        self.source_grids |= {len(self.pieces) + index: each for index, each in other.source_grids.items()}
        self.pieces += other.pieces
        self.up = self.up or other.up
        self.item_count += other.item_count
        self.dropped_count += other.dropped_count
        self.fractional |= other.fractional
        self.infos += other.infos


def read_sources(source: Source, options: ReadOptions, workers: Workers, progress: Progress) -> Content:
    """Read files on the workers, and meanwhile take the arrays here. Pieces keep the sources' order."""
    shared_progress = _SharedProgress(progress)
    arrays = SourceInfo(None, options.system(System()))
    started: list[Content | Future[Content]] = []
    for is_file, group in itertools.groupby(_flatten(source), lambda pair: not isinstance(pair[0], Chunk)):
        collector = _Collector(
            options, arrays, shared_progress.add, workers if workers.share_memory else None
        )
        for item, is_stable in group:
            if isinstance(item, Store):
                started.append(_scene_content(item, options))
            elif isinstance(item, Path):
                started.append(
                    workers.submit(
                        _read_file, item, options, shared_progress if workers.share_memory else None
                    )
                )
            else:
                collector.add(item, is_stable)
        if not is_file:
            started.append(collector.finish())
    contents, done = [], 0
    for each in started:
        contents.append(each if isinstance(each, Content) else workers.result(each))
        if not workers.share_memory:
            progress("Reading", done := done + contents[-1].item_count, None)
    started.clear()
    content = _reconcile(contents, options, workers)
    progress("Reading", content.item_count, content.item_count)
    return content


def _reconcile(contents: list[Content], options: ReadOptions, workers: Workers) -> Content:
    """Join what was read. Files that differ from the rest in system or colour depth are read again."""
    infos = [content.infos[0] for content in contents]
    is_edit = options.attributes_are_optional  # An edit takes arrays to be in the scene's system.
    for info in infos:
        if options.crs is None and (info.path or not is_edit):
            check_not_degrees(info)
    whole = Content(system=common_system(infos))
    again = {}
    for index, (info, depth) in enumerate(zip(infos, common_depths(infos), strict=True)):
        if (
            info.path
            and info.target
            and (depth != info.color_depth or differs(info, info.target, whole.system))
        ):
            for piece in contents[index].pieces:
                discard(*(piece.coords, *piece.attributes.values()) if isinstance(piece, Piece) else ())
            contents[index].pieces.clear()
            agreed = replace(options, target=whole.system, color_depth=depth)
            again[index] = workers.submit(_read_file, info.path, agreed, None)
    for index, content in enumerate(contents):
        whole.extend(workers.result(again[index]) if index in again else content)
    return whole


def _flatten(source: Any, is_stable: bool = True) -> Iterator[tuple[Path | Chunk | Store, bool]]:
    """Yield files, scenes and chunks, and whether each is stable: a generator may reuse its arrays."""
    if isinstance(source, Chunk | Store):
        yield source, is_stable
    elif isinstance(source, HasStore):
        yield source._snapshot(), True
    elif isinstance(source, str | Address) and isinstance(address := as_location(source), Address):
        yield open_store(address), True
    elif isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".tlt":
        with Store(Path(source).absolute()) as store:
            pass
        yield store, True
    elif isinstance(source, str | os.PathLike):
        from treeletcl.readers import find_sources

        yield from ((file.absolute(), True) for file in find_sources(source))
    elif isinstance(source, Iterable) and not isinstance(source, np.ndarray | bytes | dict):
        is_stable = (
            is_stable
            and isinstance(source, list | tuple)
            and all(isinstance(item, Chunk | HasStore | Store | str | os.PathLike) for item in source)
        )
        for item in source:
            yield from _flatten(item, is_stable)
    else:
        raise TypeError(
            "a source is a path, a scene, Voxels, Points or Mesh, or an iterable of those, "
            f"not {type(source).__name__}"
        )


class _SharedProgress:
    """Adds up the progress of several threads."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._lock = threading.Lock()
        self._done = self._total = 0

    def add(self, done: int, total: int = 0) -> None:
        with self._lock:
            self._done += done
            self._total += total
            self._progress("Reading", self._done, self._total if self._total >= self._done else None)


def _scene_content(store: Store, options: ReadOptions) -> Content:
    header = store.header
    info = SourceInfo(Path(str(store.path)), options.system(System(header.crs)), reader="scene")
    info.mark_fixed()
    grid = VoxelGrid(header.origin, header.voxel_size, header.up)
    source_grid = SourceGrid(grid, str(store.path), bool(header.crs and info.system.crs))
    floats = {a.name for a in header.schema.attributes if a.dtype.base.kind == "f"}
    return Content([scene_piece(store)], {0: source_grid}, header.up, header.voxel_count, 0, floats, [info])


def _read_file(path: Path, options: ReadOptions, shared_progress: _SharedProgress | None) -> Content:
    from treeletcl.readers import FORMATS, open_source

    reading = open_source(
        path,
        attributes=options.attributes,
        optional=options.attributes_are_optional,
        columns=options.columns,
        voxel_size=options.voxel_size,
        resolution=options.resolution,
        threshold=options.threshold,
        color_depth=options.color_depth,
    )
    info = SourceInfo(
        path, options.system(reading.system), options.target, reader=FORMATS[path.suffix.lower()]
    )
    if shared_progress:
        shared_progress.add(0, reading.count or 0)
    collector = _Collector(
        options, info, shared_progress.add if shared_progress else lambda count: None, None
    )
    for chunk in reading.chunks(_PIECE_ITEMS):
        collector.add(chunk, is_stable=True)
    if reading.kind == "voxels" and not collector.has_chunks:
        collector.add(Voxels(np.empty((0, 3), int)), is_stable=True)  # An empty file has a grid too.
    content = collector.finish()
    content.up, info.color_depth = reading.up, reading.findings.color_depth
    content.fractional -= reading.findings.integers
    content.item_count += reading.findings.skipped_count
    content.dropped_count += reading.findings.skipped_count
    if reading.kind == "voxels":
        grid = VoxelGrid(reading.origin or (0, 0, 0), reading.voxel_size or 1.0, reading.up)
        source_grid = SourceGrid(grid, str(path), bool(reading.system.crs and info.system.crs))
        content.source_grids = dict.fromkeys(content.source_grids, source_grid)
    return content


class _Collector:
    """Cuts large chunks into pieces, and joins small ones.

    With `threads`, it runs in the caller's process. Pieces then *borrow* a stable chunk's arrays, which the
    caller holds anyway, in place of copying them, and the threads find their bounds.
    """

    def __init__(
        self,
        options: ReadOptions,
        info: SourceInfo,
        count_items: Callable[[int], None],
        threads: Workers | None,
    ) -> None:
        self._threads = threads
        self._may_borrow = threads is not None
        self._kept: dict[str, tuple[weakref.ref[Array], Stored]] = {}
        self._options = options
        self._count_items = count_items
        self._info = info
        self._content = Content(infos=[info])
        self._small_chunks: list[list[Array]] = []
        self._small_item_count = 0
        self._layout: tuple[Any, ...] = ()
        """The last chunk's kind, attribute names, array types and grid. Only equal ones are joined."""

    def add(self, chunk: Chunk, is_stable: bool) -> None:
        borrow = is_stable and self._may_borrow
        self._content.item_count += len(chunk)
        if len(chunk) and not isinstance(chunk, Points):
            self._info.mark_fixed()
        if isinstance(chunk, Mesh):
            self._flush()
            self._add_mesh(chunk, is_stable)
            return
        grid = chunk.grid if isinstance(chunk, Voxels) else None
        self._content.up = self._content.up or (grid.up if grid else None)
        arrays = [chunk.coords if isinstance(chunk, Voxels) else chunk.positions, *chunk.attributes.values()]
        kind = "voxels" if isinstance(chunk, Voxels) else "points"
        layout = (kind, list(chunk.attributes), [(array.dtype, array.shape[1:]) for array in arrays], grid)
        self._content.fractional |= {name for name, a in chunk.attributes.items() if a.dtype.kind == "f"}
        step = min(_PIECE_ITEMS, _PIECE_BYTES // max(1, sum(array[:1].nbytes for array in arrays)) + 1)
        if layout != self._layout or len(chunk) >= step // 4:
            self._flush()
            self._layout = layout
        if len(chunk) >= step // 4:
            pieces = [
                [array[start : start + step] for array in arrays] for start in range(0, len(chunk), step)
            ]
            if self._threads and len(pieces) > 1:
                for piece, bounds in self._threads.map(lambda piece: bounds_of(piece[0]), pieces):
                    self._add_piece(piece, borrow, bounds)
            else:
                for piece in pieces:
                    self._add_piece(piece, borrow)
            return
        self._small_chunks.append([array.copy() for array in arrays])
        self._small_item_count += len(chunk)
        if self._small_item_count >= step or len(self._small_chunks) >= _PIECE_CHUNKS:
            self._flush()

    @property
    def has_chunks(self) -> bool:
        return bool(self._layout)

    def finish(self) -> Content:
        self._flush()
        return self._content

    def _flush(self) -> None:
        if self._small_chunks:
            self._add_piece(
                [np.concatenate(arrays) for arrays in zip(*self._small_chunks, strict=True)], False
            )
        self._small_chunks, self._small_item_count = [], 0

    def _keep(self, array: Array, borrow: bool) -> Stored:
        return array if borrow else self._options.scratch.keep(array, copy=True)

    def _add_piece(self, arrays: list[Array], borrow: bool, bounds: Array | None = None) -> None:
        kind: Literal["voxels", "points"] = self._layout[0]
        coords, *values = arrays
        self._count_items(len(coords))
        if bounds is None:
            bounds = bounds_of(coords) if len(coords) else np.empty((0, 3))
        if not (np.abs(bounds) < LEAST_FILL_VALUE).all():
            present = ~is_absent(coords).any(axis=1)
            self._content.dropped_count += len(coords) - int(present.sum())
            coords, *values = (array.compress(present, axis=0) for array in arrays)
            bounds, borrow = bounds_of(coords) if len(coords) else bounds[:0], False
        if len(coords) and kind == "points":
            if (converted := self._info.convert(coords)) is not coords:
                coords, bounds, borrow = converted, bounds_of(converted), False
            self._info.add(len(coords), bounds)
        voxel_size = self._options.voxel_size
        if len(coords) and not borrow and (kind == "voxels" or voxel_size):
            # Indices that count from the piece's own corner take a fraction of the room.
            if voxel_size and kind == "points":
                with np.errstate(over="ignore"):
                    coords, bounds = (np.divide(a, voxel_size, dtype=np.float64) for a in (coords, bounds))
                coords, bounds = np.floor(coords, out=coords), np.floor(bounds)
            bounds = check_indices(bounds)
            narrow = np.empty(coords.shape, np.min_scalar_type(np.ptp(bounds, axis=0).max()))
            for axis in range(3):
                np.subtract(coords[:, axis], bounds[0, axis], out=narrow[:, axis], casting="unsafe")
            stored, base = self._options.scratch.keep(narrow), bounds[0]
        else:
            stored, base = self._keep(coords, borrow), np.zeros(3, np.int64) if kind == "voxels" else None
        attributes = {name: self._keep(a, borrow) for name, a in zip(self._layout[1], values, strict=True)}
        if kind == "voxels":
            self._content.source_grids[len(self._content.pieces)] = SourceGrid(self._layout[3], "Voxels")
        self._content.pieces.append(Piece(kind, stored, base, attributes, bounds))

    def _add_mesh(self, mesh: Mesh, is_stable: bool) -> None:
        keep = self._keep_once if is_stable else partial(self._keep_gatherable, borrow=False)
        self._content.pieces.append(mesh_piece(mesh, keep, keeps_degenerate=self._info.path is None))
        self._count_items(len(mesh))

    def _keep_once(self, array: Array) -> Stored:
        """Keep an array once. A model's parts often share vertices or a texture, each through a view."""
        identity = repr(array.__array_interface__)
        if identity not in self._kept or self._kept[identity][0]() is None:
            owner = array.base if isinstance(array.base, np.ndarray) else array
            self._kept[identity] = weakref.ref(owner), self._keep_gatherable(array, self._may_borrow)
        return self._kept[identity][1]

    def _keep_gatherable(self, array: Array, borrow: bool) -> Stored:
        ready = gatherable(array)
        return self._keep(array, borrow) if ready is array else self._options.scratch.keep(ready)
