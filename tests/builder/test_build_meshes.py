"""Voxelized and filled meshes, against a separating-axis test in float64 and against counts."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from built import CUBE_FACES, CUBE_VERTICES, as_set, box, root_values, voxels
from hypothesis import given
from hypothesis import strategies as st

import treeletcl as tcl
from treeletcl.builder import pipeline

TOLERANCE = 1e-4
"""Of a voxel: a triangle that comes closer to a voxel than this may count either way."""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("meshes") / "scene.tlt"


def touches(triangle, cells, below, above):
    """Whether the triangle touches each box from `cell + below` to `cell + above`."""
    edges = np.roll(triangle, -1, axis=0) - triangle
    axes = np.vstack(
        [np.eye(3), np.cross(edges[0], edges[1]), np.cross(edges[:, None], np.eye(3)).reshape(9, 3)]
    )
    spans = (triangle - triangle[0]) @ axes.T
    centers = (cells - triangle[0] + (below + above) / 2) @ axes.T
    radii = abs(axes).sum(axis=1) * (above - below) / 2
    return ((centers + radii >= spans.min(axis=0)) & (centers - radii <= spans.max(axis=0))).all(axis=1)


def cells_in(low, high):
    return np.indices(np.subtract(high, low)).reshape(3, -1).T + low


def assert_conservative(found, triangles, cells):
    surely, perhaps = (
        as_set(cells[np.any([touches(t, cells, margin, 1 - margin) for t in triangles], axis=0)])
        for margin in (TOLERANCE, -TOLERANCE)
    )
    assert surely <= as_set(found) <= perhaps
    assert perhaps


def soup(triangles, **colors):
    return tcl.Mesh(np.reshape(triangles, (-1, 3)), np.arange(3 * len(triangles)).reshape(-1, 3), **colors)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.1, 300.1), ((5e6, -0.7, 3.3), (5e6 + 2.1, 1.4, 5.4))])
@pytest.mark.parametrize(("resolution", "count"), [(1, 1), (8, 296), (10, 488), (50, 14_408)])
def test_a_cube_is_a_closed_shell(out, low, high, resolution, count):
    assert tcl.build(box(low, high), out, resolution=resolution).voxel_count == count
    assert np.isin(voxels(out)[0], (0, resolution - 1)).any(axis=1).all()


@given(st.lists(st.integers(-12, 12), min_size=9, max_size=9), st.sampled_from([1, 2, 4]))
def test_voxels_are_half_open(out, numbers, steps):
    """Corners on a coarse lattice give every kind of tie, and lines and points too."""
    triangle = np.reshape(numbers, (3, 3)) // (4 // steps) / steps
    tcl.build(soup([triangle]), out, voxel_size=1)
    cells = cells_in((-4, -4, -4), (5, 5, 5))
    assert as_set(voxels(out)[0]) == as_set(cells[touches(triangle, cells, 0, 1 - 2.0**-20)])


def test_triangles_that_touch_far_more_voxels_than_their_size_suggests(out):
    corners = cells_in((0, 0, 0), (4, 4, 4)) * 3
    triangles = corners[:, None] + np.array([(2, -1, -0.9), (-1, 2, -0.9), (-1, -1, 2.1)]) / 50
    assert tcl.build(soup(triangles), out, voxel_size=1).voxel_count == 7 * len(triangles)
    assert_conservative(voxels(out)[0], triangles, cells_in((-2, -2, -2), (12, 12, 12)))


@given(st.integers(0, 2**32), st.sampled_from([0.3, 3, 20]), st.sampled_from([1, 1e-3, 0]))
def test_random_triangles_far_from_the_origin(out, seed, size, thickness):
    triangles = np.random.default_rng(seed).random((3, 3, 3)) * size
    triangles[:, 2] = triangles[:, 1] + (triangles[:, 2] - triangles[:, 1]) * thickness
    offset = np.array([2**30, -(2**25), 0])
    tcl.build(soup((triangles + offset) / 8), out, voxel_size=1 / 8)
    assert_conservative(voxels(out)[0] - offset, triangles, cells_in((-1, -1, -1), (int(size) + 2,) * 3))


@pytest.mark.parametrize(
    "triangle",
    [
        [[0.3, 0.1, 511.2], [511.4, 0.7, 0.2], [0.9, 511.6, 1.1]],
        [[0.3, 0.1, 0.2], [1100.4, 300.7, 400.2], [500.9, 700.6, -90.1]],
        [[0.3, 0.1, 0.2], [9000.4, 8000.7, 7000.2], [9003.9, 7998.6, 7001.1]],
    ],
    ids=["the largest whole one", "split", "sliver"],
)
def test_large_triangles_stay_precise(out, triangle):
    triangle = np.array(triangle)
    tcl.build(soup([triangle]), out, voxel_size=1)
    for weights in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.5, 0.5, 0), (0.5, 0.25, 0.25), (0.1, 0.2, 0.7)]:
        low = (weights @ triangle).astype(int) - 12
        assert_conservative(voxels(out, low, low + 24)[0], [triangle], cells_in(low, low + 24))


def test_vertices_that_no_face_uses_do_not_count(out):
    mesh = tcl.Mesh(np.vstack([CUBE_VERTICES, [99, 99, 99]]), CUBE_FACES)
    assert tcl.build(mesh, out, resolution=8).voxel_count == 296


def test_many_small_meshes_equal_one(out):
    triangles = np.random.default_rng(3).random((50, 3, 3)) * 9
    tcl.build(soup(triangles, face_color=np.arange(150).reshape(50, 3)), out, voxel_size=1)
    whole = out.read_bytes()
    parts = (soup([t], face_color=np.arange(3) + 3 * index) for index, t in enumerate(triangles))
    tcl.build(parts, out, voxel_size=1, memory=0)
    assert out.read_bytes() == whole


@pytest.mark.parametrize("dtype", ["f2", ">f4", ">i2"])
def test_vertices_of_any_type_and_layout_give_one_scene(out, dtype):
    vertices = np.multiply(CUBE_VERTICES, 9.0)
    tcl.build(tcl.Mesh(vertices, CUBE_FACES, color=(1, 2, 3)), out, voxel_size=1)
    expected = out.read_bytes()
    faces = np.asfortranarray(CUBE_FACES, ">u2")
    tcl.build(tcl.Mesh(np.asfortranarray(vertices, dtype), faces, color=(1, 2, 3)), out, voxel_size=1)
    assert out.read_bytes() == expected


@pytest.mark.parametrize("colors", [{}, {"face_color": (9, 8, 7)}])
def test_triangles_under_a_voxel_and_slivers_along_an_axis(out, colors):
    random = np.random.default_rng(0)
    sizes = random.choice([0.1, 0.1, 0.1, 0.6, 5], (300, 1, 3))
    triangles = random.uniform(0, 15, (300, 1, 3)) + random.random((300, 3, 3)) * sizes
    tcl.build(soup(triangles, **colors), out, voxel_size=1)
    assert_conservative(voxels(out)[0], triangles, cells_in((0, 0, 0), (20, 20, 20)))


def test_vertex_colours_blend_and_face_colours_multiply(out):
    tcl.build(box(0, 1, color=CUBE_VERTICES * 255, face_color=(255, 255, 51)), out, resolution=64)
    coords, attributes = voxels(out)
    assert abs(attributes["color"] - (coords + 0.5) / 64 * (255, 255, 51)).max() < 2.6


def test_a_sliver_takes_the_colour_of_its_nearest_point(out):
    sliver = [[0, 0.1, 0.5], [255, 0.1, 0.5], [255, 0.11, 0.5]]
    tcl.build(soup([sliver], color=[[0] * 3, [255] * 3, [255] * 3]), out, voxel_size=1)
    coords, attributes = voxels(out)
    assert abs(attributes["color"] - coords[:, :1]).max() <= 1


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-2, 0)])
def test_textures_repeat_with_their_top_row_first(out, low, high):
    texture = np.random.default_rng(4).integers(0, 256, (4, 8, 3), np.uint8)
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    uv = low + square * (high - low)
    mesh = tcl.Mesh(np.column_stack([square, [0] * 4]), [[0, 1, 2], [0, 2, 3]], uv=uv, texture=texture)
    tcl.build(mesh, out, resolution=16)
    coords, attributes = voxels(out)
    u, v = (low + (coords[:, :2] + 0.5) / 16 * (high - low)).T % 1
    beside_the_seam = abs(coords[:, 0] - coords[:, 1]) == 1
    expected = texture[((1 - v) * 4).astype(int), (u * 8).astype(int)]
    assert np.array_equal(attributes["color"][~beside_the_seam], expected[~beside_the_seam])


def test_the_chosen_resolution_follows_the_surface(out):
    report = tcl.build(box(0, (1, 0.1, 0.01)), out)
    assert report.resolution == max(report.shape)
    assert 2**18 < report.voxel_count < 2**22


@pytest.mark.parametrize("resolution", [1, 3, 16, 50, 520])
@pytest.mark.filterwarnings("error")
def test_a_filled_cube_costs_its_surface(out, resolution):
    report = tcl.build(box(0.1, 300.1), out, resolution=resolution, solid=True)
    assert report.voxel_count == resolution**3
    assert report.file_bytes <= 2**14 + 6 * resolution**2


@pytest.mark.parametrize("limit", [40, 3000, 10**5])
@pytest.mark.parametrize("flipped", [[], [0, 5, 6], slice(None)], ids=["outwards", "mixed", "inwards"])
def test_solid_adds_the_voxels_whose_centres_are_inside(out, monkeypatch, limit, flipped):
    monkeypatch.setattr(pipeline, "max_batch_records", lambda *_: limit)
    turn, _ = np.linalg.qr(np.random.default_rng(5).normal(size=(3, 3)))
    faces = CUBE_FACES.copy()
    faces[flipped] = faces[flipped, ::-1]
    half = 6 if limit < 100 else 21
    mesh = tcl.Mesh((2 * CUBE_VERTICES - 1) * half @ turn, faces, color=(9, 8, 7))
    tcl.build(mesh, out, voxel_size=1)
    surface = as_set(voxels(out)[0])
    tcl.build(mesh, out, voxel_size=1, solid=True, treelet_bytes=1024)
    coords, attributes = voxels(out)
    cells = cells_in((-2 * half,) * 3, (2 * half,) * 3)
    assert as_set(coords) == surface | as_set(cells[abs((cells + 0.5) @ turn.T).max(axis=1) < half])
    assert (attributes["color"] == (9, 8, 7)).all()


def test_columns_through_edges_and_corners_cross_once(out):
    tips = np.vstack([np.eye(3), -np.eye(3)]) * 9 + 0.5
    faces = [[x, y, z] for x in (0, 3) for y in (1, 4) for z in (2, 5)]
    tcl.build(tcl.Mesh(tips, faces), out, voxel_size=1, solid=True)
    cells = cells_in((-9, -9, -9), (10, 10, 10))
    assert as_set(cells[abs(cells).sum(axis=1) <= 9]) <= as_set(voxels(out)[0])
    assert abs(voxels(out)[0]).sum(axis=1).max() == 10


def test_bodies_that_overlap_join_and_cavities_stay_empty(out):
    report = tcl.build([box(0.5, 19.5), box(10.5, 29.5)], out, voxel_size=1, solid=True)
    assert report.voxel_count == 2 * 20**3 - 10**3
    cavity = tcl.Mesh(box(4.5, 15.5).vertices, CUBE_FACES[:, ::-1])
    assert tcl.build([box(0.5, 19.5), cavity], out, voxel_size=1, solid=True).voxel_count == 20**3 - 10**3


def test_filling_keeps_the_colours_of_coarse_levels(out):
    mesh = box(0, 1, color=CUBE_VERTICES * (200, 0, 0) + (0, 30, 60))
    tcl.build(mesh, out, resolution=64, solid=True)
    assert root_values(out)["color"] == pytest.approx([100, 30, 60], abs=1)


@pytest.mark.filterwarnings("ignore:the meshes have edges")
def test_a_mesh_with_a_hole_is_refused(out):
    with pytest.raises(ValueError, match=r"closed meshes.* x = 0.0625, y = 0.0625"):
        tcl.build(tcl.Mesh(CUBE_VERTICES, CUBE_FACES[:-2]), out, resolution=8, solid=True)


def test_a_tube_gets_a_warning_and_stays_in_its_bounds(out):
    with pytest.warns(UserWarning, match="a face on one side only"):
        tcl.build(tcl.Mesh(CUBE_VERTICES * (21, 40, 40), CUBE_FACES[4:]), out, resolution=40, solid=True)
    assert voxels(out)[0][:, 0].max() == 20


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
def test_oclgrind_finds_nothing_and_makes_the_same_file(tmp_path):
    script = """
import sys, numpy as np, treeletcl as tcl
random = np.random.default_rng(6)
vertices = np.vstack([np.eye(3), -np.eye(3)]) * 4 + random.random((6, 3))
faces = [[x, y, z] for x in (0, 3) for y in (1, 4) for z in (2, 5)] + [[0, 0, 1], [2, 2, 2]]
texture = random.random((2, 3, 3))
painted = tcl.Mesh(vertices, faces, random.random((6, 3)), uv=vertices[:, :2], texture=texture)
tcl.build([painted, tcl.Mesh(vertices / 2 + 9, faces)], sys.argv[1], voxel_size=1, solid=True)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "device"], check=True)
    command = ["oclgrind", "--data-races", sys.executable, "-c", script, tmp_path / "checked"]
    checked = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYOPENCL_CTX": "Oclgrind"}
    )
    assert (checked.returncode, checked.stderr) == (0, "")
    assert (tmp_path / "checked").read_bytes() == (tmp_path / "device").read_bytes()
