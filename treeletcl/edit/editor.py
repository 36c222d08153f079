"""Edits, from a user's region and attributes to the next header of a draft.

`planned` checks an edit and converts it to the scene's grid. `apply` then grows the root if need be, rewrites
the tree with a brush (`rewriting`), packs the result (`writing`), and shrinks the bounds and the root.
"""

import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treeletcl.arrays.types import Array, Bools, Bytes, Int64s
from treeletcl.data.shapes import Box, Sphere
from treeletcl.data.sources import bounds_of
from treeletcl.display.sizes import format_size
from treeletcl.edit import bounds, values
from treeletcl.edit.brushes import Brush, VoxelBrush
from treeletcl.edit.opening import Opener
from treeletcl.edit.rewriting import Mode, Rewriter, TooLarge
from treeletcl.edit.shapes import GridShape, ShapeBrush
from treeletcl.edit.states import Draft
from treeletcl.edit.writing import write_root
from treeletcl.errors import SceneFileError
from treeletcl.process.heap import keep_freed_memory
from treeletcl.process.turns import give_way
from treeletcl.tree.header import Header, Index
from treeletcl.tree.layout import QUAD_BYTES
from treeletcl.tree.levels import Tally
from treeletcl.tree.runs import Run, empty_root, solid_cubes

Region = Box | Sphere | Array
"""A shape, or (n, 3) voxel indices."""

_MAX_UNCHECKED_WIDTH = 1000
"""The surface of a shape narrower than this is far below a gigabyte."""


@dataclass(frozen=True)
class Change:
    """A checked edit, within a half-open box of voxels. `region` is a `GridShape`, or (n, 3) indices.

    `values` has one row, or one for each index. `byte_flags` marks the bytes of it to write.
    """

    mode: Mode
    low: Index
    high: Index
    region: GridShape | Int64s
    values: Bytes
    byte_flags: Bools


def edit(store: Draft, mode: Mode, region: Region, attributes: Mapping[str, Array]) -> None:
    """Apply one edit. On any failure the draft stays as it was.

    `attributes` holds a row for each voxel listed, or one row for a shape.
    """
    before, draft = store.header, store.draft()
    if not before.voxel_count and mode is Mode.FILL:
        draft.header = replace(before, schema=values.extended(before, attributes))
        draft.header.metadata_text()  # Names too long for the header must fail now, not at the save.
    elif not before.voxel_count:
        return
    if change := planned(draft, mode, region, attributes):
        apply(draft, [change])
        store.commit(draft.header)


def planned(draft: Draft, mode: Mode, region: Region, attributes: Mapping[str, Array]) -> Change | None:
    """Check an edit against the scene's grid and attributes. Return None if its region is empty."""
    schema = draft.header.schema
    packed = values.packed(schema, attributes, len(region) if isinstance(region, np.ndarray) else 1)
    byte_flags = values.byte_flags(schema, attributes if mode is Mode.PAINT else None)
    if not isinstance(region, np.ndarray):
        shape = GridShape.of(region, draft.header)
        if not _overlap(shape.low, shape.high, shape.low, shape.high):
            return None
        return Change(mode, shape.low, shape.high, shape, packed, byte_flags)
    if not len(region):
        return None
    lowest, highest = bounds_of(region).tolist()
    return Change(mode, _index(lowest), _index(coord + 1 for coord in highest), region, packed, byte_flags)


def apply(draft: Draft, changes: Sequence[Change]) -> None:
    """Apply changes in their order, in one rewrite. They share their mode, byte_flags and kind of region."""
    keep_freed_memory()
    give_way()
    before, mode = draft.header, changes[0].mode
    if mode is not Mode.FILL:
        changes = [each for each in changes if _overlap(each.low, each.high, before.low, before.high)]
        if not changes:
            return
    low = _index(map(min, zip(*(each.low for each in changes), strict=True)))
    high = _index(map(max, zip(*(each.high for each in changes), strict=True)))
    shapes = [each.region for each in changes if isinstance(each.region, GridShape)]
    if mode is Mode.FILL:
        _grow_root(draft, low, high)
        _check_disk_space(draft, shapes)
    brushes: Sequence[Brush]
    if shapes:
        brushes = [ShapeBrush.of(draft.header, shapes, np.concatenate([each.values for each in changes]))]
    else:
        brushes = _voxel_brushes(draft.header, changes, low, high)
    for brush in brushes:
        _apply_brush(draft, brush, mode, changes[0].byte_flags)
    give_way()
    if draft.header.voxel_count != before.voxel_count:
        fills_box = mode is Mode.FILL and not any(shape.is_round for shape in shapes)
        _update_bounds(draft, before, low, high, fills_box=fills_box)
    give_way()
    _shrink_root(draft)


def _index(numbers: Iterable[int]) -> Index:
    x, y, z = map(int, numbers)
    return x, y, z


def _overlap(low: Index, high: Index, other_low: Index, other_high: Index) -> bool:
    return all(max(a, c) < min(b, d) for a, b, c, d in zip(low, high, other_low, other_high, strict=True))


def _within_root(header: Header, low: Index, high: Index) -> bool:
    size = 4**header.depth
    return all(c <= a and b <= c + size for a, b, c in zip(low, high, header.corner, strict=True))


def _voxel_brushes(header: Header, changes: Sequence[Change], low: Index, high: Index) -> list[VoxelBrush]:
    """Return brushes for those of the changes' voxels that lie in the root."""
    corner, size = np.array(header.corner), 4**header.depth
    regions = [np.asarray(each.region) for each in changes]
    region, packed = regions[0], changes[0].values
    if len(changes) > 1:
        rows = (
            each.values.repeat(len(own) // len(each.values), axis=0)
            for each, own in zip(changes, regions, strict=True)
        )
        region, packed = np.concatenate(regions), np.concatenate(list(rows))
    if not _within_root(header, low, high):
        inside = ((region >= corner) & (region < corner + size)).all(axis=1)
        region, packed = region[inside], packed[inside] if len(packed) > 1 else packed
    offsets = np.subtract(region.T, corner[:, None], np.empty(region.T.shape, np.int32), casting="unsafe").T
    return VoxelBrush.parts(offsets, packed, header.depth) if len(offsets) else []


def _check_disk_space(draft: Draft, shapes: Sequence[GridShape]) -> None:
    """Refuse at once a shape that would fill the disk after hours, such as one given in the wrong unit."""
    for shape in shapes:
        if shape.width < _MAX_UNCHECKED_WIDTH:
            continue
        needed = shape.surface_nodes(draft.header.corner) * (QUAD_BYTES + draft.header.schema.value_bytes)
        if needed > 1 << 30 and needed > (free := shutil.disk_usage(draft.pages.target.parent).free):
            raise SceneFileError(
                f"the shape is {shape.width:,} voxels across, and its surface would take "
                f"{format_size(needed)} or more; the disk of {draft.path} has {format_size(free)} free"
            )


def _grow_root(draft: Draft, low: Index, high: Index) -> None:
    """Give the scene a root that holds the box."""
    header = draft.header
    if header.voxel_count and _within_root(header, low, high):
        return
    if header.voxel_count:
        opener = Opener(draft)
        root, corner = bounds.enclosing(opener.root(), header, low, high)
    else:
        opener = Opener(draft, Tally(header.treelet_count, header.used_bytes))
        root, corner = bounds.enclosing(empty_root(header.schema), header, low, high)
        draft.header = replace(header, low=_index(corner), high=_index(corner))
    _write(draft, opener, root, corner=_index(corner))


def _apply_brush(draft: Draft, brush: Brush, mode: Mode, byte_flags: Bools) -> None:
    """Apply a brush, in as many parts as keep the memory bounded."""
    pending = [brush]
    while pending:
        rewriter = Rewriter(Opener(draft), pending.pop(), mode, byte_flags)
        try:
            root = rewriter.rewrite(rewriter.opener.root())
        except TooLarge as excess:
            parts = [rewriter.brush]  # Nothing has been written yet.
            for _ in range(math.ceil(math.log2(excess.ratio))):
                parts = [half for part in parts for half in part.halves()]
            assert len(parts) > 1, "one voxel is never too large"
            pending += reversed(parts)
            continue
        if rewriter.voxel_change or mode is not Mode.CARVE:
            _write(draft, rewriter.opener, root, voxel_count=draft.header.voxel_count + rewriter.voxel_change)


def _update_bounds(draft: Draft, before: Header, low: Index, high: Index, *, fills_box: bool) -> None:
    """Make the bounds tight after voxels were added or removed within a box.

    If the edit `fills_box`, it added voxels on each of the box's faces, and nothing has to be searched.
    """
    header = draft.header
    if not header.voxel_count:
        draft.header = replace(header, low=header.corner, high=header.corner)
        return
    grew = header.voxel_count > before.voxel_count
    ends = [list(before.low), list(before.high)]
    for axis, corner in enumerate(header.corner):
        for upper, face, sign, box in ((False, corner, 1, low), (True, corner + 4**header.depth, -1, high)):
            # A bound can move only if the box passes it, when adding, or reaches it, when removing.
            old_margin, box_margin = sign * (ends[upper][axis] - face), sign * (box[axis] - face)
            if not before.voxel_count or (box_margin < old_margin if grew else box_margin <= old_margin):
                at_least = box_margin if grew else old_margin
                margin = at_least if fills_box else bounds.margin(draft, axis, upper, at_least)
                ends[upper][axis] = face + sign * margin
    if ends != [list(header.low), list(header.high)]:
        draft.header = replace(header, low=_index(ends[0]), high=_index(ends[1]))


def _shrink_root(draft: Draft) -> None:
    """Drop the levels above the smallest node that holds all voxels, which every ray would pass through."""
    while bounds.fits_one_cell(header := draft.header):
        opener, level = Opener(draft), header.depth - 1
        root = opener.root()
        if not header.voxel_count:
            _write(draft, opener, empty_root(header.schema))
            return
        child = (
            solid_cubes(level, root.values)
            if root.solid.item()
            else opener.open_with_inline(root.below, True)
        )
        corner = (a - (a - c) % 4**level for c, a in zip(header.corner, header.low, strict=True))
        _write(draft, opener, child, corner=_index(corner))


def _write(draft: Draft, opener: Opener, root: Run, **changes: Any) -> None:
    write_root(draft, opener, root)
    draft.header = replace(draft.header, **changes)
