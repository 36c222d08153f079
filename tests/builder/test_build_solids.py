"""Which voxels `solid` fills, however the bodies are wound, split and placed."""

import json

import numpy as np
import pytest
from built import CUBE_FACES, CUBE_VERTICES, as_set, box, voxels
from hypothesis import given
from hypothesis import strategies as st

import treeletcl as tcl
from tests.readers.source_files import gltf_document, saved
from treeletcl.builder import pipeline

pytestmark = pytest.mark.filterwarnings("error")

ALL = slice(None)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("solids") / "scene.tlt"


def cube(low, high, flipped=()):
    """The box through the centres of voxels `low` and `high`."""
    faces = CUBE_FACES.copy()
    flipped = flipped if flipped is ALL else list(flipped)
    faces[flipped] = faces[flipped, ::-1]
    return tcl.Mesh(box(low, high).vertices + 0.5, faces)


def corners(meshes):
    return np.concatenate([mesh.vertices[mesh.faces] for mesh in meshes])


def soup(meshes):
    points = corners(meshes).reshape(-1, 3)
    return tcl.Mesh(points, np.arange(len(points)).reshape(-1, 3))


def by_material(meshes):
    return [tcl.Mesh(mesh.vertices, mesh.faces[k::3], color=(k, 0, 0)) for k in range(3) for mesh in meshes]


def inverted(meshes):
    return [tcl.Mesh(mesh.vertices, mesh.faces[:, ::-1]) for mesh in meshes]


CASES = {
    "an overlap, and a flipped triangle elsewhere": (
        [cube(0, 19), cube(10, 29), cube(40, 49, [10])],
        2 * 20**3 - 10**3 + 10**3,
    ),
    "an overlap with a mirrored body": ([cube(0, 19), cube(10, 29, ALL)], 2 * 20**3 - 10**3),
    "an overlap with flipped triangles": ([cube(0, 19, [10, 3]), cube(10, 29, [8])], 2 * 20**3 - 10**3),
    "a mirrored body that shares an edge": ([cube(0, (19, 9, 9)), cube(0, (9, 19, 9), ALL)], 3000),
    "a mirrored body that shares a face": ([cube(0, 9), cube((0, 0, 9), (9, 9, 18), ALL)], 1900),
    "a body within a body": ([cube(0, 19), cube(4, 15)], 20**3),
    "a body twice": ([cube(0, 9), cube(0, 9)], 1000),
    "a double-sided body": ([cube(0, 9), cube(0, 9, ALL)], 1000),
    "a cavity": ([cube(0, 19, [11]), cube(4, 15, range(10))], 20**3 - 10**3),
    "a cavity with jumbled faces": ([cube(0, 19, range(5)), cube(4, 15, range(0, 10, 2))], 20**3 - 10**3),
    "a body within a body, with a face flipped": ([cube(0, 19, [0]), cube(4, 15, [10, 11])], 20**3),
    "a cavity beside a mirrored body": ([cube(0, 19), cube(4, 15, ALL), cube(30, 39, ALL)], 20**3),
    "a body that reaches into a cavity": (
        [cube(0, 19), cube(4, 15, ALL), cube((8, 8, 10), (11, 11, 24), ALL)],
        20**3 - 10**3 + 16 * 10,
    ),
    "an island": ([cube(0, 19), cube(2, 17, ALL), cube(5, 14)], 20**3 - 14**3 + 10**3),
    "a mirrored island": ([cube(0, 19), cube(2, 17, ALL), cube(5, 14, ALL)], 20**3 - 14**3 + 10**3),
    # Of each cavity's 8**3 inner voxels, the other's walls pass through 5**3 - 4**3, and they share 4**3.
    "cavities that overlap": (
        [cube(0, 19), cube(2, 11, ALL), cube(6, 15, ALL)],
        20**3 - 2 * (8**3 - 5**3) - 4**3,
    ),
}


@pytest.mark.parametrize("form", [list, soup, by_material, inverted])
@pytest.mark.parametrize("case", CASES)
def test_inside_is_decided_for_each_body(out, case, form):
    meshes, count = CASES[case]
    assert tcl.build(form(meshes), out, voxel_size=1, solid=True).voxel_count == count


def test_cavities_are_found_across_batches(out, monkeypatch):
    monkeypatch.setattr(pipeline, "max_batch_records", lambda *_: 300)
    meshes, count = CASES["a body that reaches into a cavity"]
    assert tcl.build(meshes, out, voxel_size=1, solid=True).voxel_count == count


@given(st.integers(0, 2**32))
def test_turned_boxes_with_random_faces_flipped_give_their_union(out, seed):
    random = np.random.default_rng(seed)
    cells = np.argwhere(np.ones((28, 28, 28))) - 14
    meshes, inside = [], np.zeros(len(cells), bool)
    for _ in range(3):  # They are alike in size, so none is within another.
        turn, centre = np.linalg.qr(random.normal(size=(3, 3)))[0], random.uniform(-4, 4, 3)
        faces = np.where(random.random((12, 1)) < random.random(), CUBE_FACES[:, ::-1], CUBE_FACES)
        meshes.append(tcl.Mesh((2 * CUBE_VERTICES - 1) * 5 @ turn + centre, faces))
        inside |= abs((cells + 0.5 - centre) @ turn.T).max(axis=1) < 5
    tcl.build(meshes, out, voxel_size=1)
    surface = as_set(voxels(out)[0])
    tcl.build(soup(meshes), out, voxel_size=1, solid=True)
    assert as_set(voxels(out)[0]) == surface | as_set(cells[inside])


def test_a_mirrored_gltf_instance_within_another_is_no_cavity(out, tmp_path):
    nodes = [{"mesh": 0, "scale": [20, 20, 20]}, {"mesh": 0, "scale": [-9, 9, 9], "translation": [14, 5, 5]}]
    document = gltf_document([corners([box(0, 1)]).reshape(-1, 3).astype(np.float32)], nodes=nodes, scenes=[])
    path = saved(tmp_path, "a.gltf", json.dumps(document))
    assert tcl.build(path, out, resolution=20, solid=True).voxel_count == 20**3


def test_a_t_junction_is_no_hole(out):
    whole = cube(0, 16)
    a, b, c = whole.faces[-1]
    vertices = np.vstack([whole.vertices, whole.vertices[[a, b]].mean(axis=0)])
    mesh = tcl.Mesh(vertices, [*whole.faces[:-1], (a, 8, c), (8, b, c)])
    assert tcl.build(mesh, out, voxel_size=1, solid=True).voxel_count == 17**3


@pytest.mark.parametrize("faces", [CUBE_FACES[:8], CUBE_FACES[8:]], ids=["an upright tube", "two sheets"])
def test_holes_that_no_line_leaks_through_are_refused_too(out, faces):
    with pytest.raises(ValueError, match=r"closed meshes.*hole with a corner at \(0, 0, 0\)"):
        tcl.build(tcl.Mesh(CUBE_VERTICES, faces), out, resolution=8, solid=True)


def test_a_hole_cut_by_transparency_is_refused(out):
    color = np.column_stack([CUBE_VERTICES, CUBE_VERTICES[:, 0]]) * 255
    with pytest.raises(ValueError, match="transparency cuts a hole"):
        tcl.build(box(0, 1, color=color, alpha_cutoff=0.5), out, resolution=8, solid=True)


def test_the_inside_of_each_body_has_the_mean_colour_of_its_surface(out):
    halves = np.repeat([(200, 0, 0), (0, 100, 0)], 6, axis=0)
    texture = np.array([[(9, 9, 9)], [(0, 0, 250)]], np.uint8)
    lower, upper = cube((0, 0, 0), (70, 70, 70)), cube((0, 0, 70), (70, 70, 110))
    meshes = [
        tcl.Mesh(lower.vertices, lower.faces, face_color=halves),
        tcl.Mesh(upper.vertices, upper.faces, uv=np.full((8, 2), 0.2), texture=texture),
    ]
    with tcl.open(tcl.build(meshes, out, voxel_size=1, solid=True).path) as scene:
        found = scene.voxels()
    inner = ((found.coords > 0) & (found.coords < (70, 70, 110))).all(axis=1) & (found.coords[:, 2] != 70)
    expected = np.where(found.coords[inner, 2:] < 70, (100, 50, 0), (0, 0, 250))
    np.testing.assert_array_equal(found.attributes["color"][inner], expected)
