import dataclasses

import numpy as np
import pytest

import treeletcl as tcl
from benchmarks.scenes import colors, spheres, terrain
from treeletcl.scene import running


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """The path and the voxels of a coloured scene of some 500 treelets: surfaces, dust and a solid block."""
    dust = np.random.default_rng(0).integers(0, 256, (2000, 3))
    block = np.argwhere(np.ones((36, 36, 36))) + np.array([190, 14, 140])
    coords = np.unique(np.concatenate([terrain(256), spheres(2, 256), dust, block]), axis=0) - 100
    color = colors(coords)
    color[((coords >= block[0] - 100) & (coords <= block[-1] - 100)).all(axis=1)] = 77
    path = tmp_path_factory.mktemp("world") / "world.tlt"
    tcl.build(tcl.Voxels(coords, color=color), path, treelet_bytes=1024)
    return path, tcl.Voxels(coords, color=color)


@pytest.fixture(scope="session")
def rays(world):
    """Rays of every kind: half at random, half between corners, edges and faces of voxels."""
    random, coords = np.random.default_rng(1), world[1].coords
    origins = random.uniform(-130, 190, (5000, 3))
    origins[::2] = np.round(2 * origins[::2]) / 2
    targets = coords[random.integers(0, len(coords), len(origins))] + random.integers(0, 3, origins.shape) / 2
    directions = (targets - origins) * (random.random(origins.shape) > 0.1)
    directions[~directions.any(axis=1)] = 1
    return origins, directions


@pytest.fixture
def scene_of(tmp_path):
    """Opens scenes that are built on the spot."""
    scenes = []

    def make(source, **options):
        tcl.build(source, tmp_path / f"{len(scenes)}.tlt", **options)
        scenes.append(tcl.open(tmp_path / f"{len(scenes)}.tlt"))
        return scenes[-1]

    yield make
    for scene in scenes:
        scene.close()


@pytest.fixture(params=["", "#define TCL_NO_DOUBLES\n"], ids=["as the device is", "without doubles"])
def any_device(request, monkeypatch):
    layout = running._layout
    monkeypatch.setattr(
        running,
        "_layout",
        lambda *a: dataclasses.replace(layout(*a), source=request.param + layout(*a).source),
    )
