"""Small scenes for tests, and the shortest way from voxels to a scene file."""

import numpy as np

from treeletcl.tree.header import Header
from treeletcl.tree.keys import encode
from treeletcl.tree.packing import pack
from treeletcl.tree.runs import Run, parents
from treeletcl.tree.schema import Schema


def grow(keys, values, depth, schema):
    """Return the root above voxels with sorted, distinct keys."""
    run = Run(0, values)
    while run.level < depth:
        run, keys = parents(run, keys, schema)
    return run


def write_scene(path, coords, treelet_bytes=1024, **attributes):
    """Write distinct voxels with the tree layer alone."""
    schema = Schema.of(attributes)
    low, high = coords.min(axis=0), coords.max(axis=0) + 1
    depth = max(1, (int((high - low).max() - 1).bit_length() + 1) // 2)
    keys = encode(coords - low, depth)
    order = np.argsort(keys)
    root = grow(keys[order], schema.pack(attributes, len(keys))[order], depth, schema)
    packed = pack(root, schema, treelet_bytes)
    header = Header(
        treelet_bytes=treelet_bytes,
        schema=schema,
        depth=depth,
        corner=tuple(low),
        low=tuple(low),
        high=tuple(high),
        root=packed.root,
        page_count=len(packed.treelets),
        treelet_count=len(packed.treelets),
        used_bytes=packed.used_bytes,
        voxel_count=root.voxel_count(),
    )
    path.write_bytes(2 * header.encode() + packed.treelets.tobytes())
    return path
