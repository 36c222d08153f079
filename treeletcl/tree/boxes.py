"""Where treelets lie in space. A file doesn't store that, so it is worked out from their ancestors."""

import numpy as np

from treeletcl.arrays.compiled import compiled, count_bits
from treeletcl.arrays.types import Array, Bools, Int64s
from treeletcl.tree.levels import batches, read_level
from treeletcl.tree.runs import root_links
from treeletcl.tree.store import Store


def treelet_boxes(store: Store, pages: Int64s, parents: Int64s) -> Int64s:
    """Return the half-open box of voxel indices around each treelet's entries, as (n, 2, 3).

    `pages` includes all its own ancestors, and `parents` has the index of each one's parent, or -1. Only
    parents are read. A page that the store's root doesn't lead to gets the scene's bounds.
    """
    header, order = store.header, pages.argsort()
    boxes, is_parent = np.tile([header.low, header.high], (len(pages), 1, 1)), np.zeros(len(pages) + 1, bool)
    is_parent[parents] = True

    def visit(links: Array, level: int, corners: Int64s) -> None:
        rows = np.append(0, links["entry_count"].cumsum())
        for part in batches(store, links):
            run = read_level(store, links[part], level, with_values=False).run
            below = run.below.links
            index = order.take(pages.searchsorted(below["page"], sorter=order), mode="clip")
            is_listed, counts = pages[index] == below["page"], below["entry_count"].copy()
            descends = is_listed & is_parent[index] & (level > 1)
            found, child_corners = (
                np.empty((len(below), 2, 3), np.int64),
                np.empty((counts @ descends, 3), np.int64),
            )
            masks = (run.masks * ~run.solid).view(np.int64)
            _bound(
                masks, corners[rows[part.start] :], 4 ** (level - 1), counts, descends, found, child_corners
            )
            is_first_run = is_listed & (below["quad"] == 1)
            boxes[index[is_first_run]] = found[is_first_run].clip(header.low, header.high)
            visit(below[descends], level - 1, child_corners)

    if len(pages):
        visit(root_links(header.root), header.depth, np.array([header.corner]))
    return boxes


@compiled
def _bound(
    masks: Int64s,
    corners: Int64s,
    side: int,
    counts: Int64s,
    descends: Bools,
    boxes: Int64s,
    child_corners: Int64s,
) -> None:
    """Fill in the box around each link's entries. Link i holds the next `counts[i]` cells of the nodes.

    The children behind the links that the search `descends` into have their corners listed too.
    """
    link = rank = corner_count = 0
    for node in range(len(masks)):
        mask = masks[node]
        while mask:
            cell, mask = count_bits(~mask & mask - 1), mask & mask - 1  # Take the lowest bit.
            for axis in range(3):
                low = corners[node, axis] + (cell >> 2 * axis & 3) * side
                boxes[link, 0, axis] = min(boxes[link, 0, axis], low) if rank else low
                boxes[link, 1, axis] = max(boxes[link, 1, axis], low + side) if rank else low + side
                if descends[link]:
                    child_corners[corner_count, axis] = low
            corner_count, rank = corner_count + descends[link], rank + 1
            if rank == counts[link]:
                link, rank = link + 1, 0
