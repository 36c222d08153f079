"""Scenes as sources. A full solid node goes through the build as one record, in place of all its voxels.

That works if it is also a cell of the new tree, and no other source reaches into it. Otherwise it is split.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from treeletcl.arrays.types import Array, Bools, Int64s
from treeletcl.builder.grid import Grid
from treeletcl.builder.pieces import MeshPiece, Piece, ScenePiece
from treeletcl.builder.scratch import Scratch
from treeletcl.builder.workers import Progress
from treeletcl.data.sources import bounds_of
from treeletcl.errors import SceneFileError, SourceError
from treeletcl.tree.header import Notes
from treeletcl.tree.layout import MAX_DEPTH
from treeletcl.tree.opening import open_store
from treeletcl.tree.schema import Schema
from treeletcl.tree.store import Store
from treeletcl.tree.walk import count_voxels, walk_cubes

_MAX_BOXES = 32
_EXPANDED_VOXELS, _VOXELS_A_BYTE = 1 << 28, 16
"""Splitting solid nodes may make at most _EXPANDED_VOXELS + _VOXELS_A_BYTE * (file bytes) voxels."""


def scene_piece(
    store: Store, added: Mapping[str, Array] | None = None, *, even_if_empty: bool = False
) -> ScenePiece:
    """Return the piece for a scene, with one row of each attribute to add to it."""
    header = store.header
    count = int(even_if_empty or header.voxel_count > 0)
    rows = {a.name: np.zeros(1, a.dtype) for a in header.schema.attributes}
    for row in rows.values():
        if row.dtype.kind in "iu":
            # The scene's values are not read yet, so assume the largest: the common type must hold them.
            row[:] = np.iinfo(row.dtype).max
    attributes = {name: row[:count] for name, row in {**rows, **(added or {})}.items()}
    bounds = np.array([header.low, np.maximum(header.low, np.subtract(header.high, 1))])
    coords, base = np.zeros((count, 3), np.int64), np.zeros(3, np.int64)
    return ScenePiece("voxels", coords, base, {**attributes}, bounds, store=store)


def with_scene_rules(schema: Schema, scenes: Sequence[ScenePiece], merge: Mapping[str, str] | None) -> Schema:
    """Give each attribute that `merge` doesn't name its rule in the first scene that has it."""
    own = {a.name: a for scene in reversed(scenes) for a in scene.store.header.schema.attributes}
    kept = {name: {"merge": a.merge, "weak": a.weak} for name, a in own.items() if name not in (merge or {})}
    return Schema.from_json(field | kept.get(field["name"], {}) for field in schema.to_json())


def with_scene_notes(notes: Notes, scenes: Sequence[ScenePiece]) -> Notes:
    """Return the scenes' notes and `notes`. For one name, `notes` wins, and then the earliest scene."""
    inherited = [note for scene in reversed(scenes) for note in scene.store.header.notes]
    return tuple(dict([*inherited, *notes]).items())


def aligned(grid: Grid, scenes: Sequence[ScenePiece], most_depth: int = MAX_DEPTH) -> Grid:
    """Move the root, and raise it a level if need be, so that nodes line up with the largest scene's."""
    if not any(map(len, scenes)):
        return grid
    scene = max(scenes, key=lambda scene: scene.store.header.voxel_count)
    for depth in range(grid.depth, min(grid.depth + 1, most_depth) + 1):
        for step in 4**depth, 4 ** (depth - 1):
            corner = grid.low - (grid.low - _corner(scene)) % step
            if (corner + 4**depth >= grid.high).all():
                return replace(grid, depth=depth, corner=corner)
    return grid


def read_scenes(
    pieces: Sequence[Piece | MeshPiece], grid: Grid, scratch: Scratch, progress: Progress, *, cubes: bool
) -> list[Piece | MeshPiece]:
    """Replace each `ScenePiece` with pieces of its voxels. With `cubes`, solid nodes may stay whole."""
    pieces = list(filter(len, pieces))
    scenes = [piece for piece in pieces if isinstance(piece, ScenePiece)]
    boxes = np.array([_box(piece, grid) for piece in pieces] if scenes else [])
    done, total = 0, sum(scene.store.header.voxel_count for scene in scenes)
    unfolded: list[Piece | MeshPiece] = []
    for index, piece in enumerate(pieces):
        if not isinstance(piece, ScenePiece):
            unfolded.append(piece)
            continue
        assert piece.base is not None
        own, level = [], _common_level(piece, grid) if cubes else 0
        overlaps = _overlaps(boxes, index) - piece.base
        with _opened(piece.store) as store:
            for part in _read(replace(piece, store=store), level, overlaps, scratch):
                own.append(part)
                progress("Reading scenes", done := done + (len(part) << 6 * part.level), total)
        unfolded += sorted(own, key=lambda part: part.level)
    return unfolded


@contextmanager
def _opened(store: Store) -> Iterator[Store]:
    """A scene's file is closed once its header is read, since there may be thousands."""
    with open_store(store.path) if store.closed else nullcontext(store) as opened:
        if opened.header != store.header:
            raise SourceError(f"{store.path} changed while it was being read")
        yield opened


def _corner(scene: ScenePiece) -> Int64s:
    corner: Int64s = np.array(scene.store.header.corner) + scene.base
    return corner


def _common_level(scene: ScenePiece, grid: Grid) -> int:
    """The highest level on which the scene's nodes are cells of the new tree."""
    apart = _corner(scene) - grid.corner
    return max(level for level in range(grid.depth) if not (apart % 4**level).any())


def _box(piece: Piece | MeshPiece, grid: Grid) -> Int64s:
    """Return a half-open box of voxels around a piece. Positions get a voxel to spare, for rounding."""
    if isinstance(piece, Piece) and piece.base is not None:
        indices, spare = piece.bounds, 0
    else:
        indices, spare = np.floor((piece.bounds - grid.origin) / grid.voxel_size).astype(np.int64), 1
    box: Int64s = indices + np.array([[-spare], [1 + spare]])
    return box


def _overlaps(boxes: Int64s, index: int) -> Int64s:
    """Return at most _MAX_BOXES boxes that together cover the other `boxes` that meet the one at `index`."""
    meets = ((boxes[:, 0] < boxes[index, 1]) & (boxes[:, 1] > boxes[index, 0])).all(axis=1)
    meets[index] = False
    starts = np.arange(0, meets.sum(), meets.sum() // _MAX_BOXES + 1)
    lows, highs = np.minimum.reduceat(boxes[meets, 0], starts), np.maximum.reduceat(boxes[meets, 1], starts)
    around: Int64s = np.stack([lows, highs], axis=1)
    return around


def _read(scene: ScenePiece, top_level: int, boxes: Int64s, scratch: Scratch) -> Iterator[Piece]:
    """Yield a scene's voxels. Solid nodes up to `top_level` stay whole, unless they meet the `boxes`."""
    store, header = scene.store, scene.store.header
    _check_expansion(store, top_level, boxes)

    def keep_whole(corners: Int64s, level: int) -> Bools:
        flags = np.full(len(corners), level <= top_level)
        for low, high in boxes if level <= top_level else ():
            flags &= ((corners >= high) | (corners + 4**level <= low)).any(axis=1)
        return flags

    count = 0
    for level, coords, values in walk_cubes(store, keep_whole):
        bounds, count = bounds_of(coords), count + (len(coords) << 6 * level)
        is_within = (bounds[0] >= header.low).all() and (bounds[1] + 4**level <= header.high).all()
        if count > header.voxel_count or not is_within:
            raise SceneFileError(f"{store.path} is malformed: it holds voxels that its header doesn't")
        narrow = (coords - bounds[0]).astype(np.min_scalar_type(np.ptp(bounds, axis=0).max()))
        own = header.schema.unpack(values)
        attributes = {
            name: scratch.keep(own[name]) if name in own else _repeated(row[:], len(coords))
            for name, row in scene.attributes.items()
        }
        bounds += scene.base
        yield Piece("voxels", scratch.keep(narrow), bounds[0], attributes, bounds, level)
    if count < header.voxel_count:
        raise SceneFileError(f"{store.path} is malformed: it holds fewer voxels than its header says")


def _repeated(row: Array, count: int) -> Array:
    return np.broadcast_to(row, (count, *row.shape[1:]))


def _check_expansion(store: Store, top_level: int, boxes: Int64s) -> None:
    """Refuse at once where solid nodes would fall apart into so many records that it would take hours."""
    header = store.header
    if header.voxel_count <= (limit := _EXPANDED_VOXELS + _VOXELS_A_BYTE * header.used_bytes):
        return
    # A box also cuts up the nodes along its faces, into a layer some voxels deep.
    clipped = (boxes + np.array([[-8], [8]])).clip(header.low, header.high).tolist()
    counts = [count_voxels(store, tuple(low), tuple(high), limit) for low, high in clipped]
    if (header.voxel_count >> 6 * top_level) + min(sum(counts), header.voxel_count) > limit:
        raise SourceError(
            f"{store.path} has solid volumes, and more than {limit:,} of their voxels would have to be taken "
            "one by one here; open it, or a copy, with writable=True, and add the rest to it with set"
        )
