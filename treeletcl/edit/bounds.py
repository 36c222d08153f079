"""Where a scene lies: the cube of its root, which grows and shrinks, and the tight box around its voxels."""

from dataclasses import replace

import numpy as np

from treeletcl.arrays.groups import group_starts
from treeletcl.arrays.types import Array, Int64s
from treeletcl.tree import cells
from treeletcl.tree.header import MAX_INDEX, Header, Index
from treeletcl.tree.layout import MAX_DEPTH
from treeletcl.tree.levels import read_level
from treeletcl.tree.morton import occupied_cells
from treeletcl.tree.runs import Run, link_ranks, parents, root_links
from treeletcl.tree.store import Store


def enclosing(root: Run, header: Header, low: Index, high: Index) -> tuple[Run, list[int]]:
    """Return a root that holds the scene and a box, and its corner. No level below the old root changes.

    It adds levels until the voxels span at most 4 of the root's cells an axis, and then slides the root over
    them.
    """
    corner = list(header.corner) if header.voxel_count else [coord & -4 for coord in low]
    first, last = list(low), [coord - 1 for coord in high]
    if header.voxel_count:
        first = list(map(min, first, header.low))
        last = [max(coord, other - 1) for coord, other in zip(last, header.high, strict=True)]
    while True:
        size = 4 ** (root.level - 1)
        spans = [((a - c) // size, (b - c) // size) for a, b, c in zip(first, last, corner, strict=True)]
        if all(b - a < 4 for a, b in spans):
            break
        # Choose the old root's cell to make the new corner rounder: aligned boxes take fewer nodes.
        coords = [coord >> 2 * root.level & 3 for coord in corner]
        corner = [c - coord * 4 * size for c, coord in zip(corner, coords, strict=True)]
        if header.voxel_count:
            root, _ = parents(root, np.array([_cell(coords)]), header.schema)
        else:
            root = replace(root, level=root.level + 1)
    # Sliding the root by whole cells keeps its children's order, and so changes its mask alone.
    steps = [max(min(a, 0), b - 3) for a, b in spans]
    corner = [c + step * size for c, step in zip(corner, steps, strict=True)]
    if root.level > MAX_DEPTH or max(map(abs, corner)) > MAX_INDEX:
        raise ValueError(
            f"with this edit the scene would reach from voxel {tuple(first)} to {tuple(last)}; the limit is "
            f"about {3 * 4 ** (MAX_DEPTH - 1):,} voxels an axis, within 2**60 of the origin"
        )
    mask, shift = root.masks.item(), _cell(steps)
    return replace(root, masks=np.array([mask >> shift if shift > 0 else mask << -shift], np.uint64)), corner


def _cell(coords: list[int]) -> int:
    return coords[0] + 4 * coords[1] + 16 * coords[2]


def fits_one_cell(header: Header) -> bool:
    """Tell whether all voxels lie in one cell of the root, so that the tree could be a level lower."""
    shift = 2 * (header.depth - 1)
    return shift > 0 and all(
        (low - corner) >> shift >= (high - 1 - corner) >> shift
        for corner, low, high in zip(header.corner, header.low, header.high, strict=True)
    )


def margin(store: Store, axis: int, upper: bool, at_least: int) -> int:
    """Return the distance from one face of the root to the nearest voxel, which is known to be `at_least`.

    It descends only into the outermost occupied layer of cells, and stops once it finds a voxel at
    `at_least`.
    """
    header = store.header
    layers = cells.LAYERS[axis][:: -1 if upper else 1].tolist()
    best: int = 4**header.depth

    def search(link: Array, level: int, rows: Int64s, distance: int) -> None:
        """Search some `rows` of the run behind a link. Those nodes lie `distance` from the face."""
        nonlocal best
        run = read_level(store, link, level, with_values=False).run
        masks = run.masks.take(rows)
        occupied = int(np.bitwise_or.reduce(masks))
        layer = next((layer for layer, cells_of_layer in enumerate(layers) if occupied & cells_of_layer), 4)
        distance += layer << 2 * (level - 1)
        if distance >= best or layer == 4:
            return
        outermost = masks & np.uint64(layers[layer])
        if level == 1 or outermost[run.solid.take(rows)].any():
            best = distance
            return
        node, cell = occupied_cells(outermost)
        ranks = run.first_children().take(rows.take(node)) + cells.ranks(masks.take(node), cell)
        starts = link_ranks(links := run.below.links)
        for group in np.split(ranks, group_starts(starts.searchsorted(ranks, "right"))[1:]):
            if best > max(distance, at_least):
                index = starts.searchsorted(group[0], "right") - 1
                search(links[index : index + 1], level - 1, group - starts[index], distance)

    search(root_links(header.root), header.depth, np.zeros(1, np.int64), 0)
    return best
