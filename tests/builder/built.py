"""Reading back what `build` wrote, and meshes to feed it."""

import numpy as np

import treeletcl as tcl
from treeletcl.tree.levels import read_root
from treeletcl.tree.store import Store
from treeletcl.tree.walk import walk

CUBE_VERTICES = np.indices((2, 2, 2)).reshape(3, -1).T
CUBE_QUADS = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
CUBE_FACES = CUBE_QUADS[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


def box(low, high, **colors):
    """A closed box whose faces point outwards."""
    return tcl.Mesh(np.where(CUBE_VERTICES, high, low), CUBE_FACES, **colors)


def header(path):
    with Store(path) as store:
        return store.header


def voxels(path, low=None, high=None):
    """Return coordinates, sorted by x, y and z, and attributes. Checks the header's count and bounds."""
    with Store(path) as store:
        head = store.header
        everywhere = np.array(head.corner), np.array(head.corner) + 4**head.depth
        parts = list(walk(store, *(everywhere if low is None else (low, high))))
    coords = np.concatenate([np.empty((0, 3), np.int64), *(coords for coords, _ in parts)])
    values = np.concatenate([head.schema.pack({}, 0), *(values for _, values in parts)])
    if low is None:
        assert len(coords) == head.voxel_count
    if low is None and len(coords):
        assert (tuple(coords.min(axis=0)), tuple(coords.max(axis=0) + 1)) == (head.low, head.high)
    order = np.lexsort(coords.T[::-1])
    return coords[order], head.schema.unpack(values[order])


def as_set(coords):
    return set(map(tuple, np.asarray(coords).tolist()))


def as_dict(path, name):
    coords, attributes = voxels(path)
    return dict(zip(map(tuple, coords.tolist()), attributes[name].tolist(), strict=True))


def root_values(path):
    """The attributes of the coarsest level."""
    with Store(path) as store:
        root = read_root(store)
        return {name: rows[0].tolist() for name, rows in store.header.schema.unpack(root.values).items()}
