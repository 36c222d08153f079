import json
import socket

import numpy as np
import pytest

from tests.readers.source_files import (
    CUBE,
    RGB,
    TRIANGLE,
    XYZ,
    area,
    glb,
    gltf_document,
    gltf_rigged,
    gltf_textured,
    items,
    meshes,
    ply,
    ply_cube,
    png,
    saved,
    stl_ascii,
    stl_binary,
    texels,
    triangles,
)
from treeletcl import SourceError
from treeletcl.readers import open_source, ply_elements, words

THREE = "v 0 0 0\nv 1 0 0\nv 0 1 0\n"
RED, GREEN, BLUE = [255, 0, 0], [0, 255, 0], [0, 0, 255]


@pytest.mark.parametrize(
    "text",
    [
        THREE + "f 1 2 3",
        "# 1.0, by hand\nv 0,0 0,0 0,0\nv 1,000000 0 0\nv 0 1,0e0 0\nv nan 0 0\nf 1 2 3\n",
        "\ufeff" + (THREE + "f -3 -2 -1\nv 5 5 5\n").replace("\n", "\r\n"),
        (THREE + "vn 0 0 1\nvt 0 0\nf 1//1 2/1/1 3/1\n").replace("\n", "\r"),
        "# f 9 9 9\n  v\t0 0 0 1\nv +1.0e0 0 0 # 1 2 3\nv 0 \\\n 1 0\ng f\nl 1 2\n\tf  1 2 \\\r\n3 #4\n",
    ],
)
def test_obj_spellings(tmp_path, text):
    assert (triangles(saved(tmp_path, "a.obj", text)) == [TRIANGLE]).all()


def test_obj_indices_and_materials_carry_over_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(words, "BLOCK_BYTES", 50)
    saved(tmp_path, "a.mtl", "newmtl m0\nKd 1 0 0\nnewmtl m1\nKd 0 0 1\n")
    parts = (f"usemtl m{z % 2}\nv 0 0 {z}\nv 1 0 {z}\nv 0 1 \\\n{z}\nf -3 -2 -1\n" for z in range(40))
    red, blue = meshes(saved(tmp_path, "a.obj", "mtllib a.mtl\n" + "".join(parts)))
    assert (red.face_color[0].tolist(), blue.face_color[0].tolist()) == (RED, BLUE)
    assert blue.vertices[blue.faces][..., 2].tolist() == [[z] * 3 for z in range(1, 40, 2)]


@pytest.mark.parametrize("size", [4, 5, 8, 30])
def test_concave_polygons_keep_their_area(tmp_path, size):
    rng = np.random.default_rng(size)
    angles, radii = np.arange(size) * 2 * np.pi / size, rng.uniform(0.1, 1, (50, size))
    radii[:, 1] *= -0.05 if size == 4 else 1
    x, y = radii * np.cos(angles), radii * np.sin(angles)
    expected = np.abs((x * np.roll(y, -1, 1) - y * np.roll(x, -1, 1)).sum(axis=1)).sum() / 2
    points = np.stack([x, y, 0 * x], axis=2).reshape(-1, 3) @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    text = "".join(f"v {x} {y} {z}\n" for x, y, z in points)
    text += "".join(
        f"f {' '.join(map(str, np.roll(row, row[0] // size)))}\n"
        for row in np.arange(50 * size).reshape(50, -1) + 1
    )
    corners = triangles(saved(tmp_path, "a.obj", text))
    assert (len(corners), area(corners)) == (50 * (size - 2), pytest.approx(expected))


@pytest.mark.parametrize(
    "reference",
    [r".\Maps\Checks Two.PNG", r"C:\work\textures\other.png", "-bm 1 -o 1 0 0 maps/checks two.png"],
)
def test_obj_finds_textures_that_another_system_named(tmp_path, reference):
    images = [saved(tmp_path, name, png()) for name in ("maps/checks two.png", "textures/other.png")]
    library = saved(tmp_path, "my lib.mtl", f"newmtl Material #1\r\nKd 0 0 1\r\nmap_Kd {reference}\r\n")
    faces = "usemtl Material #1\nf 1/1 2/1 3/1\nf 1/-1 2/-1 3/-1\nf 1 2 3\n"
    path = saved(tmp_path, "a.obj", f"mtllib my lib.mtl\n{THREE}vt 0.2 0.8\nvt 0.7 0.8\n{faces}")
    plain, textured = meshes(path)
    assert (plain.face_color.tolist(), texels(textured), textured.face_color) == ([BLUE], [RED, GREEN], None)
    assert open_source(path).companions == (library, images["other" in reference])


@pytest.mark.parametrize("color", ["1 0 0.2", "255 0 51"])
def test_obj_vertex_colours_in_a_mesh_and_in_a_cloud(tmp_path, color):
    vertices = THREE.replace("\n", f" {color}\n")
    assert meshes(saved(tmp_path, "a.obj", vertices + "f 1 2 3\n"))[0].color.tolist() == [[255, 0, 51]] * 3
    assert items(saved(tmp_path, "b.obj", vertices), 2)[1]["color"].tolist() == [[255, 0, 51]] * 3


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("f 1 2 4\n", "missing; there are 3"),
        ("f 0 1 2\n", "missing"),
        ("f 1 2 -4\n", "missing"),
        ("f 1 2 2.5\n", "fraction"),
        ("f 1 2", "truncated"),
        ("f 1 2 3\nv 1 2\n", "'v 1 2' is cut short"),
        ("f 1 2 3\nv 1,5 2.5 3\n", "'1,5' is not a number"),
        ("f 1 2 3\nv 1,500 2 3\n", "'1,500' is not a number"),
        ("v nan 0 0\nf 1 2 4\n", "not finite"),
    ],
)
def test_obj_faults(tmp_path, rest, cause):
    with pytest.raises(SourceError, match=cause):
        meshes(saved(tmp_path, "a.obj", THREE + rest))


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("window", [7, 1 << 20])
def test_ply_faces_of_mixed_length_keep_their_colours(tmp_path, monkeypatch, form, window):
    monkeypatch.setattr(ply_elements, "_WINDOW_BYTES", window)
    monkeypatch.setattr(words, "BLOCK_BYTES", window)
    (mesh,) = meshes(saved(tmp_path, "a.ply", ply_cube(form, "\r\n")))
    assert area(mesh.vertices[mesh.faces]) == 6
    assert np.bincount(mesh.face_color[:, 0]).tolist() == [2] * 4 + [1] * 4
    assert (mesh.vertices[mesh.faces[mesh.face_color[:, 0] == 1]][..., 0] == 1).all()


def test_ply_strips_restart(tmp_path):
    strips = (["list int int vertex_indices"], [[[0, 1, 2, 3, -1, 4, 5, 6, 7]], [[0, 1, 4, 4, 4]]])
    corners = triangles(
        saved(tmp_path, "a.ply", ply("ascii", {"vertex": (XYZ, CUBE.tolist()), "tristrips": strips}))
    )
    assert (len(corners), area(corners)) == (5, 2.5)


def test_ply_colours_on_both_vertices_and_faces_are_not_multiplied(tmp_path):
    def read(colors):
        vertex = (XYZ + RGB, [[*point, *color] for point, color in zip(TRIANGLE, colors, strict=True)])
        face = (["list uchar int vertex_indices", *RGB], [[[0, 1, 2], 9, 9, 9]])
        return meshes(saved(tmp_path, "a.ply", ply("ascii", {"vertex": vertex, "face": face})))[0]

    assert (read([RED] * 3).color, read([RED] * 3).face_color.tolist()) == (None, [[9, 9, 9]])
    assert read([RED, GREEN, BLUE]).face_color is None


def test_ply_textures(tmp_path):
    saved(tmp_path, "t.png", png())
    indices = "list uchar int vertex_indices"
    by_face = {
        "vertex": (XYZ, TRIANGLE),
        "face": ([indices, "list uchar float texcoord"], [[[0, 1, 2], [0.25] * 6]]),
    }
    by_vertex = {
        "vertex": ([*XYZ, "float s", "float t"], [[*p, 0.25, 0.25] for p in TRIANGLE]),
        "face": ([indices], [[[0, 1, 2]]]),
    }
    for elements in by_face, by_vertex:
        (mesh,) = meshes(
            saved(tmp_path, "a.ply", ply("binary_little_endian", elements, ["TextureFile t.png"]))
        )
        assert texels(mesh) == [BLUE]


def test_stl_forms(tmp_path):
    two = [TRIANGLE, TRIANGLE + 1]
    for data in (
        stl_binary(two, b"solid part"),
        stl_ascii(two).upper(),
        stl_ascii(two[:1]) + stl_ascii(two[1:]),
        stl_ascii(two).replace(".", ","),
        stl_ascii(two).replace("\n ", " "),
        stl_ascii(two).replace("\n  vertex", " 1\n  vertex"),
        "; a comment\n" + stl_ascii(two) + "written by hand\n\x1a\0\0",
        bytes(84) + stl_binary(two)[84:],
    ):
        assert (triangles(saved(tmp_path, "a.STL", data)) == two).all()
    (viscam,) = meshes(saved(tmp_path, "a.stl", stl_binary(two, colors=[0x8000 | 31, 0])))
    assert viscam.face_color.tolist() == [BLUE, [255] * 3]
    (magics,) = meshes(saved(tmp_path, "a.stl", stl_binary(two, b"COLOR=\0\xff\0\xff", [31, 0x8000])))
    assert magics.face_color.tolist() == [RED, GREEN]


def test_stl_facets_may_be_polygons(tmp_path):
    corners = triangles(saved(tmp_path, "a.stl", stl_ascii([CUBE[[0, 1, 3, 2]], TRIANGLE])))
    assert (len(corners), area(corners)) == (3, 1.5)


@pytest.mark.parametrize("order", [1, -1])
def test_concave_polygons_and_strips_keep_their_winding(tmp_path, order):
    outline = [(0, 0), (4, 0), (4, 4), (2, 1), (0, 4)][::order]
    obj = saved(tmp_path, "a.obj", "".join(f"v {x} {y} 0\n" for x, y in outline) + "f 1 2 3 4 5\n")
    vertices = [[x, y * order, 0] for x in range(4) for y in (1, 0)]
    strips = (["list int int vertex_indices"], [[[0, 1, 2, 3, -1, 2, 3, 4, -1, 4, 5, 6, 7]]])
    for path in obj, saved(tmp_path, "a.ply", ply("ascii", {"vertex": (XYZ, vertices), "tristrips": strips})):
        a, b, c = triangles(path).swapaxes(0, 1)
        assert (np.cross(b - a, c - a)[:, 2] * order > 0).all()


def gltf_path(tmp_path, document):
    return saved(tmp_path, "a.gltf", json.dumps(document))


def test_gltf_node_transforms_compose(tmp_path):
    turned = {"children": [1, 2], "rotation": [0, 0, 0.5**0.5, 0.5**0.5], "translation": [0, 0, 1e7]}
    moved = {"mesh": 0, "matrix": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 5, 0, 0.001, 1]}
    document = gltf_document([TRIANGLE], nodes=[turned, {"mesh": 0, "scale": [2, 3, 1]}, moved, {"mesh": 0}])
    expected = [[(0, 0, 0), (0, 2, 0), (-3, 0, 0)], [(0, 5, 0.001), (0, 6, 0.001), (-1, 5, 0.001)]]
    for path in gltf_path(tmp_path, document), saved(tmp_path, "a.glb", glb(document)):
        np.testing.assert_allclose(triangles(path) - [0, 0, 1e7], expected, atol=1e-8)


@pytest.mark.parametrize(("mode", "order"), [(5, [0, 1, 2, 3]), (6, [0, 1, 3, 2])])
def test_gltf_strips_and_fans(tmp_path, mode, order):
    corners = triangles(gltf_path(tmp_path, gltf_document([CUBE[order]], {"mode": mode})))
    assert area(corners) == 1
    assert corners.mean(axis=(0, 1)).tolist() == [0, 0.5, 0.5]


def test_gltf_sparse_accessors_morphs_and_skins(tmp_path):
    assert triangles(gltf_path(tmp_path, gltf_rigged())).tolist() == [[[0, 0, 5], [2, 0, 5], [0, 6, 5]]]


def test_gltf_instances_of_quantized_interleaved_positions(tmp_path):
    stored = np.pad(TRIANGLE * -32767, ((0, 0), (0, 1))).astype(np.int16)
    node = {"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 1}}}}
    document = gltf_document([stored, CUBE], nodes=[node])
    document["accessors"][0] |= {"type": "VEC3", "normalized": True}
    document["bufferViews"][0]["byteStride"] = 8
    assert (triangles(gltf_path(tmp_path, document)) == CUBE[:, None] - TRIANGLE).all()


def test_gltf_is_refused_by_the_triangles_that_its_instances_make(tmp_path):
    node = {"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 1}}}}
    arrays = [TRIANGLE, np.zeros((2000, 3), np.float32), np.tile(np.uint8([0, 1, 2]), 5000)]
    document = gltf_document(arrays, {"indices": 2}, nodes=[node] * 500, scenes=[])
    with pytest.raises(SourceError, match="5,000,000,000 or more triangles"):
        open_source(gltf_path(tmp_path, document))
    assert open_source(gltf_path(tmp_path, document | {"nodes": [node]})).count == 10**7


def test_gltf_departures_that_viewers_allow(tmp_path):
    document = gltf_document(
        [CUBE[[0, 4, 2, 7]]],
        nodes=[{"mesh": 0, "rotation": [0, 0, 0, 0]}],
        scenes=[{"nodes": [0, 0]}],
        extensionsRequired=["KHR_animation_pointer"],
    )
    assert triangles(gltf_path(tmp_path, document)).tolist() == [TRIANGLE.tolist()]
    overstated = glb(document)[:8] + b"\xff\xff\0\0" + glb(document)[12:]
    assert triangles(saved(tmp_path, "a.glb", overstated)).tolist() == [TRIANGLE.tolist()]


def test_gltf_tiles_are_placed_by_their_centre(tmp_path):
    document = gltf_document([TRIANGLE], extensions={"CESIUM_RTC": {"center": [6e6, 20, 30]}})
    assert (triangles(gltf_path(tmp_path, document)) - TRIANGLE == [6e6, 30, -20]).all()


def test_gltf_draco(tmp_path):
    import DracoPy

    stream = np.frombuffer(DracoPy.encode(TRIANGLE, np.array([[0, 1, 2]])), np.uint8)
    extension = {"KHR_draco_mesh_compression": {"bufferView": 0, "attributes": {"POSITION": 0}}}
    document = gltf_document([stream], {"extensions": extension}, extensionsRequired=list(extension))
    document["accessors"] = [{"componentType": 5126, "count": 3, "type": "VEC3"}]
    assert area(triangles(gltf_path(tmp_path, document))) == pytest.approx(0.5, abs=1e-3)


def test_gltf_colours_become_srgb(tmp_path):
    primitive = {"attributes": {"POSITION": 0, "COLOR_0": 1}, "material": 0}
    material = {"pbrMetallicRoughness": {"baseColorFactor": [0.5, 1, 1, 1]}}
    document = gltf_document([TRIANGLE, np.float32([[1, 0.2159, 0]] * 3)], primitive, materials=[material])
    assert meshes(gltf_path(tmp_path, document))[0].color.tolist() == [[188, 128, 0]] * 3
    document["meshes"][0]["primitives"][0]["mode"] = 0
    assert items(gltf_path(tmp_path, document))[1]["color"].tolist() == [[188, 128, 0]] * 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "its own ancestor"),
        ({"nodes": [{"mesh": -1}]}, r"meshes\[-1\]"),
        ({"nodes": 7}, "not valid glTF"),
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "EXT_meshopt_compression"),
        ({"asset": {"version": "1.0"}}, "glTF 1"),
        (
            {"accessors": [{"bufferView": 0, "componentType": 5126, "count": 4, "type": "VEC3"}]},
            "does not fit",
        ),
        ({"accessors": [{"componentType": 5126, "count": 10**9, "type": "VEC3"}]}, "without data"),
    ],
)
def test_gltf_faults(tmp_path, change, cause):
    with pytest.raises(SourceError, match=cause):
        meshes(gltf_path(tmp_path, gltf_document([TRIANGLE]) | change))


@pytest.mark.parametrize(
    "form", ["http://127.0.0.1:{port}/x", "//127.0.0.1:{port}/x", "file://{outside}", "{outside}"]
)
def test_references_reach_neither_the_network_nor_absolute_paths(tmp_path, form):
    outside = saved(tmp_path, "outside/x", png())
    with socket.create_server(("127.0.0.1", 0)) as server:
        reference = form.format(port=server.getsockname()[1], outside=outside)
        with pytest.raises(SourceError, match="only local files"):
            meshes(
                gltf_path(tmp_path, gltf_document([TRIANGLE], buffers=[{"uri": reference, "byteLength": 36}]))
            )
        saved(tmp_path, "a.mtl", f"newmtl a\nmap_Kd {reference}\n")
        obj = saved(tmp_path, "a.obj", f"mtllib a.mtl\nusemtl a\n{THREE}vt 0 0\nf 1/1 2/1 3/1\n")
        for path in obj, gltf_path(tmp_path, gltf_textured(0, images=[{"uri": reference}])):
            with pytest.warns(UserWarning, match="colours are left out"):
                assert meshes(path)[0].texture is None
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
