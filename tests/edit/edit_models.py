"""A scene as a plain dictionary of voxels, and checks of a store against it."""

import numpy as np
from trees import grow

import treeletcl as tcl
from treeletcl.tree import morton
from treeletcl.tree.header import Header
from treeletcl.tree.keys import encode
from treeletcl.tree.levels import Tally
from treeletcl.tree.runs import root_links
from treeletcl.tree.store import Store
from treeletcl.tree.walk import walk


def voxels_in(shape):
    """List the voxels of a unit grid whose centres lie in a shape, by testing each one."""
    is_box = isinstance(shape, tcl.Box)
    low, high = (
        (shape.low, shape.high) if is_box else (shape.center - shape.radius, shape.center + shape.radius)
    )
    grid = np.indices((high - low).astype(int) + 4).reshape(3, -1).T + low.astype(int) - 2
    if is_box:
        inside = ((grid + 0.5 >= low) & (grid + 0.5 < high)).all(axis=1)
    else:
        inside = ((grid + 0.5 - shape.center) ** 2).sum(axis=1) <= shape.radius**2
    return grid[inside]


def build_empty(path, treelet_bytes=1024):
    tcl.build(tcl.Voxels(np.empty((0, 3), int)), path, treelet_bytes=treelet_bytes)
    return path


def build_hills(path, size=48, treelet_bytes=1024):
    """Build a surface with a colour and a label; return the model of it."""
    x, y = np.indices((size, size)).reshape(2, -1)
    coords = np.stack([x, y, (6 * np.sin(x / 7) + 5 * np.cos(y / 5)).astype(int)], axis=1)
    voxels = tcl.Voxels(coords, color=(coords * 37).astype(np.uint8), label=(x // 9).astype(np.uint8))
    tcl.build(voxels, path, treelet_bytes=treelet_bytes)
    return changed({}, "set", coords, **voxels.attributes)


def changed(model, call, where, color=None, label=None):
    """Return the model after an edit. A value is three bytes of colour and one of label."""
    coords = voxels_in(where) if isinstance(where, tcl.Box | tcl.Sphere) else np.reshape(where, (-1, 3))
    new = np.zeros((len(coords), 4), np.uint8)
    new[:, :3], new[:, 3] = 255 if color is None else color, 0 if label is None else label
    model = dict(model)
    for voxel, value in zip(map(tuple, coords.tolist()), map(bytes, new), strict=True):
        if call in ("set", "fill"):
            model[voxel] = value
        elif call in ("erase", "carve"):
            model.pop(voxel, None)
        elif old := model.get(voxel):
            model[voxel] = (old if color is None else value)[:3] + (old if label is None else value)[3:]
    return model


def edit_both(scene, model, call, where, **attributes):
    getattr(scene, call)(where, **attributes)
    return changed(model, call, where, **attributes)


def saved_contents(path):
    with Store(path) as store:
        return contents(store)


def contents(store):
    """Return the packed value of each voxel."""
    found = {}
    for coords, values in walk(store, (-(2**61),) * 3, (2**61,) * 3):
        found.update(zip(map(tuple, coords.tolist()), map(bytes, values), strict=True))
    return found


def levels(store):
    """Return each level's entries from the root down, and the count and used bytes of the treelets read."""
    runs, tally, links = [], Tally(), root_links(store.header.root)
    while len(links):
        runs.append(tally.read(store, links, store.header.depth - len(runs)).run)
        links = runs[-1].below.links
    return runs, tally.treelet_count, tally.used_bytes


def check(scene, model):
    """Check the voxels, every figure of the header, and that all levels are those of a fresh build."""
    store = scene._store
    header = store.header
    assert contents(store) == model
    assert Header.decode(header.encode()) == header
    runs, treelet_count, used = levels(store)
    assert (header.voxel_count, header.treelet_count, header.used_bytes) == (len(model), treelet_count, used)
    if not model:
        assert (header.depth, header.low) == (1, header.high)
        return
    coords = np.array(list(model))
    assert (header.low, header.high) == (tuple(coords.min(axis=0)), tuple(coords.max(axis=0) + 1))
    if header.depth > morton.KEY_DEPTH:
        return
    keys = encode(coords - header.corner, header.depth)
    values = np.frombuffer(b"".join(model.values()), np.uint8).reshape(len(model), header.schema.value_bytes)
    order = keys.argsort()
    fresh = grow(keys[order], values[order], header.depth, header.schema)
    for run, expected in zip(runs, fresh.levels(), strict=True):
        for name in ("masks", "solid", "values"):
            assert np.array_equal(getattr(run, name), getattr(expected, name)), f"{name} of level {run.level}"
