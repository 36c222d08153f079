"""A mesh builds to what a viewer of its format shows: the same parts, in the same colours."""

import json

import numpy as np
import pytest

import treeletcl as tcl
from tests.readers.source_files import CHECKS, RGB, XYZ, data_uri, gltf_document, ply, png, saved, stl_binary

RED, GREEN, BLUE, DARK = map(tuple, CHECKS.reshape(4, 3).tolist())
SQUARE = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]])
QUAD = np.pad(SQUARE, ((0, 0), (0, 1)))
FACES = np.uint8([[0, 1, 2], [0, 2, 3]])
HALF_CLEAR = np.uint8([[(0, 0, 0, 0), (*RED, 255)]])
RAMP = np.uint8([[(x, 0, 0) for x in range(32)]])
OBJ_QUAD = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nf 1/1 2/2 3/3 4/4\n"
FAR_TRIANGLE = "v 9 9 9\nv 9 8 9\nv 8 9 9\nf -1 -2 -3\n"


@pytest.fixture
def build(tmp_path):
    def colors_by_cell(source):
        if isinstance(source, dict):
            source = saved(tmp_path, "a.gltf", json.dumps(source))
        report = tcl.build(source, tmp_path / "a.tlt", resolution=16)
        with tcl.open(tmp_path / "a.tlt") as scene:
            voxels, info = scene.voxels(), scene.info
        if len(voxels):
            tight = np.array([voxels.coords.min(axis=0), voxels.coords.max(axis=0) + 1])
            np.testing.assert_allclose(info.bounds, info.origin + tight * info.voxel_size, atol=1e-12)
            assert report.shape == tuple(tight[1] - tight[0])
        colors = voxels.attributes.get("color", voxels.coords * 0).tolist()
        return dict(zip(map(tuple, voxels.coords.tolist()), map(tuple, colors), strict=True))

    return colors_by_cell


@pytest.fixture
def obj(tmp_path):
    def write(library, body="usemtl a\n" + OBJ_QUAD, **images):
        for name, pixels in images.items():
            saved(tmp_path, f"{name}.png", png(pixels))
        saved(tmp_path, "a.mtl", f"newmtl a\n{library}\n")
        return saved(tmp_path, "a.obj", f"mtllib a.mtl\n{body}")

    return write


def gltf_quad(image=None, uv=SQUARE, color=None, factor=None, sampler=None, transform=None, **material):
    attributes = {"POSITION": 0, "TEXCOORD_0": 2} | ({} if color is None else {"COLOR_0": 3})
    model = {"baseColorFactor": factor} if factor else {}
    if image is not None:
        model["baseColorTexture"] = {"index": 0, "extensions": {"KHR_texture_transform": transform or {}}}
    return gltf_document(
        [QUAD, FACES.ravel(), np.full((4, 2), uv, np.float32), np.float32(QUAD if color is None else color)],
        {"attributes": attributes, "indices": 1, "material": 0},
        materials=[{"pbrMetallicRoughness": model} | material],
        textures=[{"source": 0, "sampler": 0}],
        samplers=[sampler or {}],
        images=[{"uri": data_uri(png(CHECKS if image is None else image))}],
    )


def columns(first, color=RED):
    return {(x, y, 0): color for x in range(first, 16) for y in range(16)}


def bottom_row(cells):
    """The red of each voxel, but for the two that both triangles touch."""
    return [cells[x, 0, 0][0] for x in range(2, 16)]


@pytest.mark.parametrize("mode", ["MASK", "BLEND"])
def test_clear_texels_make_no_voxels(build, mode):
    cells = build(gltf_quad(HALF_CLEAR, alphaMode=mode))
    assert columns(8).items() <= cells.items()
    assert set(cells.values()) == {RED}
    assert len(cells) <= 129  # One voxel may take its colour from the diagonal's nearest point.


def test_an_opaque_material_ignores_alpha(build):
    assert len(build(gltf_quad(HALF_CLEAR, factor=[1, 1, 1, 0]))) == 256


@pytest.mark.parametrize(
    ("alpha", "material", "first"),
    [
        (1, {"alphaMode": "MASK"}, 8),
        (1, {"alphaMode": "MASK", "alphaCutoff": 0.25}, 4),
        (0.5, {"alphaMode": "MASK", "alphaCutoff": 0.25}, 8),
        (0, {"alphaMode": "MASK", "alphaCutoff": 0}, 0),
        (0.9, {"alphaMode": "BLEND"}, 0),
    ],
)
def test_vertex_alpha_is_cut_within_a_triangle(build, alpha, material, first):
    color = [(1, 0, 0, x) for x, _ in SQUARE]
    cells = build(gltf_quad(color=color, factor=[1, 1, 1, alpha], **material))
    assert columns(first).items() <= cells.items()
    assert len(cells) <= len(columns(first)) + 1


HIDDEN = {"KHR_node_visibility": {"visible": False}}
FAR = {"mesh": 0, "translation": [9, 9, 9]}


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": [{"mesh": 0}, FAR | {"extensions": HIDDEN}], "extensionsRequired": list(HIDDEN)},
        {"nodes": [{"mesh": 0}, {"extensions": HIDDEN, "children": [2]}, FAR]},
        {"nodes": [{"mesh": 0}, FAR | {"scale": [0, 0, 0]}]},
        {"nodes": [{"mesh": 0}, FAR | {"scale": [0, 1, 1]}]},
        {"nodes": [{"mesh": 0, "extensions": {"MSFT_lod": {"ids": [1]}}}, FAR]},
        {"nodes": [FAR, {"mesh": 0}], "scenes": [{"nodes": [0]}, {"nodes": [1]}], "scene": 1},
    ],
    ids=["hidden", "hidden parent", "no size", "flattened to a line", "coarser level", "other scene"],
)
def test_nodes_that_are_not_shown_neither_build_nor_stretch_the_grid(build, change):
    assert build(gltf_quad(factor=[1, 0, 0, 1]) | {"scenes": []} | change) == columns(0)


@pytest.mark.parametrize(
    "model",
    [{"baseColorFactor": [1, 1, 1, 0]}, {"baseColorTexture": {"index": 0}}],
    ids=["factor", "texture"],
)
def test_a_clear_primitive_neither_builds_nor_stretches_the_grid(build, model):
    document = gltf_quad(factor=[1, 0, 0, 1]) | {"images": [{"uri": data_uri(png(HALF_CLEAR[:, :1]))}]}
    document["materials"].append({"alphaMode": "BLEND", "pbrMetallicRoughness": model})
    document["meshes"].append({"primitives": [document["meshes"][0]["primitives"][0] | {"material": 1}]})
    assert build(document | {"nodes": [{"mesh": 0}, FAR | {"mesh": 1}], "scenes": []}) == columns(0)


def test_gltf_points_beside_triangles_are_built(build):
    document = gltf_quad(factor=[1, 0, 0, 1])
    document["meshes"].append({"primitives": [{"attributes": {"POSITION": 0}, "mode": 0}]})
    nodes = [{"mesh": 0}, {"mesh": 1, "translation": [0, 0, 1]}]
    assert len(build(document | {"nodes": nodes, "scenes": []})) == 256 + 4


def test_a_black_material_that_glows_has_the_colour_of_its_light(build):
    assert build(gltf_quad(factor=[0, 0, 0, 1], emissiveFactor=[1, 0, 0])) == columns(0)


@pytest.mark.parametrize(
    ("uv", "wrap", "transform", "expected"),
    [
        ((0.25, 0.25), 10497, {}, RED),
        ((1.25, 0.25), 10497, {}, RED),
        ((1.25, 0.25), 33071, {}, GREEN),
        ((1.25, 0.25), 33648, {}, GREEN),
        ((-0.25, 0.25), 33648, {}, RED),
        ((0.25, 0.25), 10497, {"offset": [0, 0.5]}, BLUE),
        ((0.25, 0.25), 10497, {"scale": [3, 1]}, GREEN),
        ((0.25, 0.25), 10497, {"rotation": np.pi / 2}, BLUE),
        ((0, 0), 10497, {}, RED),
        ((0.5, 0), 10497, {}, GREEN),
        ((0.5, 0.5), 10497, {}, DARK),
        ((1, 1), 10497, {}, RED),
        ((1, 0), 33071, {}, GREEN),
        ((0.99999, 0), 10497, {}, GREEN),
    ],
)
def test_gltf_texels(build, uv, wrap, transform, expected):
    assert build(gltf_quad(CHECKS, uv, sampler={"wrapS": wrap}, transform=transform)) == columns(0, expected)


@pytest.mark.parametrize("wrap", ["repeat", "clamp", "mirror"])
def test_textures_wrap_within_a_triangle_and_a_texel_holds_its_lower_edge(build, obj, wrap):
    texel = np.arange(2, 16) * 8 + 4 - 32  # u runs from -1 to 3, and every centre is on a texel's edge.
    expected = {
        "repeat": texel % 32,
        "clamp": texel.clip(0, 31),
        "mirror": np.where(texel // 32 % 2, 31 - texel % 32, texel % 32),
    }[wrap].tolist()
    code = {"repeat": 10497, "clamp": 33071, "mirror": 33648}[wrap]
    assert bottom_row(build(gltf_quad(RAMP, SQUARE * 4 - 1, sampler={"wrapS": code}))) == expected
    assert bottom_row(build(tcl.Mesh(QUAD, FACES, uv=SQUARE * 4 - 1, texture=RAMP, wrap=wrap))) == expected
    if wrap != "mirror":
        options = f"-clamp {'on' if wrap == 'clamp' else 'off'} -s 4 4 -o -1 -1"
        assert bottom_row(build(obj(f"map_Kd {options} ramp.png", ramp=RAMP))) == expected


@pytest.mark.parametrize(
    ("uv", "expected"), [("0 0", BLUE), ("0.5 0", DARK), ("0.5 0.5", GREEN), ("-1.#IND00 -nan(ind)", BLUE)]
)
def test_obj_texels_hold_their_left_and_bottom_edges(build, obj, uv, expected):
    body = f"usemtl a\nvt {uv}\n" + OBJ_QUAD.replace("2/2 3/3 4/4", "2/1 3/1 4/1")
    assert build(obj("map_Kd checks.png", body, checks=CHECKS)) == columns(0, expected)


@pytest.mark.parametrize(
    ("color", "expected"),
    [("1.6 1 0.5", (255, 255, 128)), ("2 0 -1", RED), ("255 128 0", (255, 128, 0)), ("0,2", (51, 51, 51))],
)
def test_kd_is_clamped(build, obj, color, expected):
    assert build(obj(f"Kd {color}")) == columns(0, expected)


@pytest.mark.parametrize(
    ("statement", "is_shown"),
    [("d 0", False), ("Tr 1", False), ("d 0.3", True), ("d 1\nTr 1", True), ("d -halo 0", True)],
)
def test_a_dissolved_material_is_left_out(build, obj, statement, is_shown):
    body = f"usemtl a # the quad\n{OBJ_QUAD}usemtl b\n{FAR_TRIANGLE}"
    assert (build(obj(f"Kd 1 0 0\nnewmtl b\n{statement}", body)) != columns(0)) == is_shown


def test_a_model_that_is_clear_all_over(build, obj):
    assert build(obj("Kd 1 0 0\nTr 1.000000")) == columns(0)
    with pytest.raises(tcl.SourceError, match="'d 1'"):
        build(obj("d 0"))
    with pytest.raises(tcl.SourceError, match="hidden or clear"):
        build(gltf_quad(factor=[1, 1, 1, 0.4], alphaMode="MASK"))


@pytest.mark.parametrize(
    ("library", "first"),
    [
        ("map_Kd half.png\nmap_d half.png", 8),
        ("map_Kd red.png\nmap_d grey.png", 8),
        ("Kd 1 0 0\nmap_d grey.png", 8),
        ("Kd 1 0 0\nmap_d -imfchan g channels.png", 8),
        ("Kd 1 0 0\nmap_d -imfchan r channels.png", 0),
    ],
)
def test_map_d_cuts_holes(build, obj, library, first):
    images = {"grey": np.uint8([[0, 0, 255, 255]]), "channels": np.uint8([[(255, 0, 0), (255, 255, 0)]])}
    cells = build(obj(library, half=HALF_CLEAR, red=CHECKS[:1, :1], **images))
    assert columns(first).items() <= cells.items()
    assert len(cells) <= len(columns(first)) + 1


def test_a_colour_image_without_alpha_as_map_d_cuts_nothing(build, obj):
    assert len(build(obj("map_Kd a.png\nmap_d a.png", a=HALF_CLEAR[..., :3]))) == 256


@pytest.mark.parametrize(("alphas", "count"), [((255, 0), 1), ((0, 0), 2), ((255, 100), 2)])
def test_ply_faces_with_no_alpha_are_left_out_unless_all_have_none(build, tmp_path, alphas, count):
    vertices = np.vstack([QUAD, QUAD + np.array([0, 0, 1])]).tolist()
    faces = [[[k, k + 1, k + 2, k + 3], *RED, alpha] for k, alpha in zip((0, 4), alphas, strict=True)]
    elements = {
        "vertex": (XYZ, vertices),
        "face": (["list uchar int vertex_indices", *RGB, "uchar alpha"], faces),
    }
    assert len(build(saved(tmp_path, "a.ply", ply("ascii", elements)))) == 256 * count


def test_a_files_collapsed_triangles_are_not_shown(build, tmp_path):
    facets = [*(QUAD[FACES] + 100), np.zeros((3, 3))]
    assert len(build(saved(tmp_path, "a.stl", stl_binary(facets)))) == 256


def test_alpha_in_arrays(build):
    far = tcl.Mesh(QUAD + 9, FACES, face_color=(1, 2, 3, 0))
    assert build([tcl.Mesh(QUAD, FACES, color=(*RED, 90)), far]) == columns(0)
    assert build(far) == {}
    assert len(build(tcl.Mesh(QUAD, FACES, uv=SQUARE, texture=HALF_CLEAR))) <= 129
    assert len(build(tcl.Mesh(QUAD, FACES, uv=SQUARE, texture=HALF_CLEAR, alpha_cutoff=0))) == 256
    assert build(tcl.Mesh(QUAD, FACES, uv=SQUARE * 0.4, texture=HALF_CLEAR)) == {}


def test_bounds_are_tight_in_a_scene_with_wide_keys(tmp_path):
    cut = tcl.Mesh(QUAD * 15.9, FACES, uv=SQUARE, texture=HALF_CLEAR)
    report = tcl.build([cut, tcl.Voxels([[2**22, 0, 0]])], tmp_path / "a.tlt", voxel_size=1)
    assert report.shape[0] in (2**22 - 7, 2**22 - 6)


def test_gltf_is_in_metres(tmp_path):
    cloud = saved(tmp_path, "a.csv", "x [mm],y [mm],z [mm]\n500,500,2500\n")
    mesh = saved(tmp_path, "a.gltf", json.dumps(gltf_quad()))
    assert tcl.build([cloud, mesh], tmp_path / "a.tlt", voxel_size=1, up="y").shape == (2, 2, 3)


def test_the_first_library_that_has_a_material_gives_it(build, obj, tmp_path):
    saved(tmp_path, "b.mtl", "newmtl a\nKd 0 0 1\n")
    assert build(obj("Kd 1 0 0", f"mtllib b.mtl\nusemtl a\n{OBJ_QUAD}")) == columns(0)
