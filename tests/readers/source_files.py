"""Small source files made from the formats' specifications, and plain views of what a reader gives."""

import base64
import io
import json
import struct

import numpy as np
from PIL import Image

from treeletcl.readers import open_source

CUBE = np.array([(x, y, z) for x in (0, 1) for y in (0, 1) for z in (0, 1)], np.float32)
CUBE_QUADS = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
TRIANGLE = np.array([(0, 0, 0), (1, 0, 0), (0, 1, 0)], np.float32)
CHECKS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (9, 9, 9)]], np.uint8)


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def items(path, max_items=1 << 20, **options):
    """Return all positions or indices, and the attributes."""
    reading = open_source(path, **options)
    chunks = list(reading.chunks(max_items))
    assert all(0 < len(chunk) <= max_items for chunk in chunks)
    assert len({str({k: v.dtype for k, v in chunk.attributes.items()}) for chunk in chunks}) <= 1
    if not chunks:
        return np.empty((0, 3)), {}
    places = np.concatenate([c.coords if reading.kind == "voxels" else c.positions for c in chunks])
    return places, {k: np.concatenate([c.attributes[k] for c in chunks]) for k in chunks[0].attributes}


def colors_by_cell(path):
    coords, attributes = items(path)
    return dict(zip(map(tuple, coords.tolist()), map(tuple, attributes["color"].tolist()), strict=True))


def meshes(path):
    return list(open_source(path).chunks())


def triangles(path):
    return np.concatenate([mesh.vertices[mesh.faces] for mesh in meshes(path)]).astype(np.float64)


def area(corners):
    return np.linalg.norm(np.cross(*(corners[:, 1:] - corners[:, :1]).swapaxes(0, 1)), axis=1).sum() / 2


def texels(mesh):
    """Return the texture's colour at the middle of each face, by the convention of Mesh."""
    u, v = (mesh.uv[mesh.faces].mean(axis=1) % 1).T
    height, width, _ = mesh.texture.shape
    return mesh.texture[((1 - v) * height).astype(int), (u * width).astype(int)].tolist()


def png(pixels=CHECKS):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def npz(save=np.savez, **arrays):
    save(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def vox_chunk(name, *fields):
    def encoded(field):
        if isinstance(field, dict):
            return encoded(len(field)) + b"".join(encoded(text) for pair in field.items() for text in pair)
        if isinstance(field, str):
            return encoded(len(field)) + field.encode()
        return field if isinstance(field, bytes) else struct.pack("<i", field)

    content = b"".join(map(encoded, fields))
    return name + struct.pack("<ii", len(content), 0) + content


def vox_model(size, cells):
    return vox_chunk(b"SIZE", *size) + vox_chunk(b"XYZI", len(cells), np.array(cells, np.uint8).tobytes())


def vox_graph(*instances):
    """Each instance is (model, frame, layer)."""
    nodes = range(2, 2 + 2 * len(instances), 2)
    graph = vox_chunk(b"nTRN", 0, {}, 1, -1, -1, 1, {}) + vox_chunk(b"nGRP", 1, {}, len(nodes), *nodes)
    for node, (model, frame, layer) in zip(nodes, instances, strict=True):
        graph += vox_chunk(b"nTRN", node, {}, node + 1, -1, layer, 1, frame)
        graph += vox_chunk(b"nSHP", node + 1, {}, 1, model, {})
    return graph


def vox(*chunks, version=150):
    body = b"".join(chunks)
    return b"VOX " + struct.pack("<i4sii", version, b"MAIN", 0, len(body)) + body


def ply(form, elements, comments=(), newline="\n"):
    """`elements` gives for each name its properties, such as "list uchar int vertex_index", and its rows."""
    codes = dict(zip(["uchar", "ushort", "int", "float", "double"], "BHifd", strict=True))
    lines, body = ["ply", f"format {form} 1.0", *(f"comment {comment}" for comment in comments)], []
    for name, (properties, rows) in elements.items():
        lines += [f"element {name} {len(rows)}", *(f"property {declared}" for declared in properties)]
        for row in rows:
            typed = []
            for declared, value in zip(map(str.split, properties), row, strict=True):
                if declared[0] == "list":
                    typed += [(declared[1], len(value)), *((declared[2], each) for each in value)]
                else:
                    typed.append((declared[0], value))
            if form == "ascii":
                body.append((" ".join(str(value) for _, value in typed) + newline).encode())
            else:
                body += [struct.pack((">" if "big" in form else "<") + codes[t], v) for t, v in typed]
    return newline.join([*lines, "end_header", ""]).encode() + b"".join(body)


XYZ = ["float x", "float y", "float z"]
RGB = ["uchar red", "uchar green", "uchar blue"]


def ply_cube(form, newline="\n"):
    """Four quads and four triangles; a face's red is its number."""
    polygons = [*CUBE_QUADS[:4], *(part for a, b, c, d in CUBE_QUADS[4:] for part in ((a, b, c), (a, c, d)))]
    faces = [(polygon, i, 0, 0) for i, polygon in enumerate(polygons)]
    elements = {"vertex": (XYZ, CUBE.tolist()), "face": (["list uchar int vertex_indices", *RGB], faces)}
    return ply(form, elements, newline=newline)


def stl_binary(corners, header=b"", colors=None):
    facets = (
        struct.pack("<12fH", 0, 0, 0, *c.ravel(), colors[i] if colors else 0) for i, c in enumerate(corners)
    )
    return header.ljust(80) + struct.pack("<I", len(corners)) + b"".join(facets)


def stl_ascii(corners):
    loops = ("".join(f"  vertex {x:e} {y:e} {z:e}\n" for x, y, z in triangle) for triangle in corners)
    facets = "".join(f"facet normal 0 0 1\n outer loop\n{loop} endloop\nendfacet\n" for loop in loops)
    return f"solid part\n{facets}endsolid part\n"


def gltf_document(arrays, primitive=None, **rest):
    """One mesh in one node. Accessor i holds `arrays[i]`; the first is the positions."""
    components = {"uint8": 5121, "int16": 5122, "uint16": 5123, "float32": 5126}
    types = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
    data, views, accessors = b"", [], []
    for index, array in enumerate(arrays):
        views.append({"buffer": 0, "byteOffset": len(data), "byteLength": array.nbytes})
        accessor = {"bufferView": index, "componentType": components[array.dtype.name], "count": len(array)}
        accessors.append(accessor | {"type": types[array[0].size]})
        data += array.tobytes() + b"\0" * (-array.nbytes % 4)
    return {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}} | (primitive or {})]}],
        "buffers": [{"byteLength": len(data), "uri": data_uri(data)}],
        "bufferViews": views,
        "accessors": accessors,
    } | rest


def data_uri(data):
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def glb(document):
    data = base64.b64decode(document["buffers"][0]["uri"].partition(",")[2])
    text = json.dumps(document | {"buffers": [{"byteLength": len(data)}]}).encode()
    body = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(data), b"BIN\0") + data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def gltf_textured(uv, texture_info=None, **rest):
    return (
        gltf_document(
            [TRIANGLE, np.full((3, 2), uv, np.float32)],
            {"attributes": {"POSITION": 0, "TEXCOORD_0": 1}, "material": 0},
            materials=[{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0} | (texture_info or {})}}],
            textures=[{"source": 0}],
            images=[{"uri": data_uri(png())}],
        )
        | rest
    )


def gltf_rigged():
    """A triangle that a morph target doubles, a sparse accessor bends, and a joint moves by (0, 0, 5)."""
    weights, unbind = np.tile(np.float32([1, 0, 0, 0]), (3, 1)), np.eye(4, dtype=np.float32)
    unbind[3, 2] = -2
    document = gltf_document(
        [
            TRIANGLE,
            np.zeros((3, 4), np.uint8),
            weights,
            unbind.reshape(1, 16),
            np.uint8([2]),
            TRIANGLE[2:] * 3,
        ],
        {"attributes": {"POSITION": 0, "JOINTS_0": 1, "WEIGHTS_0": 2}, "targets": [{"POSITION": 0}]},
        scenes=[{"nodes": [0, 1]}],
        nodes=[{"mesh": 0, "skin": 0, "weights": [1], "translation": [9, 9, 9]}, {"translation": [0, 0, 7]}],
        skins=[{"joints": [1], "inverseBindMatrices": 3}],
    )
    sparse = {"count": 1, "indices": {"bufferView": 4, "componentType": 5121}, "values": {"bufferView": 5}}
    document["accessors"][0]["sparse"] = sparse
    return document


def las(positions, color=None, compress=False, point_format=3, **dimensions):
    import laspy

    cloud = laspy.create(point_format=point_format, file_version="1.4" if point_format > 5 else "1.2")
    cloud.header.scales, cloud.header.offsets = [0.01] * 3, np.floor(positions.min(axis=0))
    cloud.x, cloud.y, cloud.z = positions.T
    if color is not None:
        cloud.red, cloud.green, cloud.blue = np.transpose(color)
    for name, values in dimensions.items():
        cloud[name] = values
    cloud.write(stream := io.BytesIO(), do_compress=compress)
    return stream.getvalue()


def examples():
    """Return a valid file of every kind, by name."""
    spot = np.arange(30).reshape(10, 3)
    exported = ['treeletcl grid {"origin": [0, 0, 0], "voxel_size": 2, "up": "z"}']
    exported += ['treeletcl attribute {"name": "a", "dtype": "bool", "shape": [], "properties": ["red"]}']
    moved = [{"children": [1], "rotation": [0, 0, 0, 1], "scale": [1, 2, 3]}, {"mesh": 0}]
    strips = {
        "vertex": (XYZ, CUBE.tolist()),
        "tristrips": (["list int int vertex_indices"], [[[0, 1, 2, 3]]]),
    }
    files = {
        "scene.vox": vox(
            vox_model((2, 1, 1), [(0, 0, 0, 1), (1, 0, 0, 2)]),
            vox_graph((0, {"_t": "1 2 3", "_r": "52"}, 0), (0, {"_f": "0"}, 1)),
            vox_chunk(b"LAYR", 1, {"_hidden": "1"}, -1),
        ),
        "grid.binvox": b"#binvox 1\ndim 2 3 4\ntranslate 1 2 3\nscale 2\ndata\n\0\5\1\3\0\20",
        "dense.npy": npy(spot.reshape(2, 3, 5) % 2 == 0),
        "colors.npy": npy(np.asfortranarray(spot.reshape(1, 2, 5, 3).astype(np.uint8))),
        "table.npy": npy(np.hstack([spot / 7, spot])),
        "records.npy": npy(np.ones(3, [(axis, ">f4") for axis in "xyz"])),
        "list.npz": npz(coords=spot, color=spot.astype(np.uint8), origin=[1, 2, 3], voxel_size=0.5, up="y"),
        "packed.npz": npz(np.savez_compressed, points=spot / 7, colors=spot / 30),
        "ascii.ply": ply_cube("ascii"),
        "binary.ply": ply_cube("binary_little_endian"),
        "strips.ply": ply("binary_big_endian", strips),
        "cloud.ply": ply("binary_little_endian", {"vertex": (XYZ + RGB, np.hstack([spot, spot]).tolist())}),
        "voxels.ply": ply("ascii", {"vertex": (XYZ + RGB, [[1, 3, 5, 1, 0, 0]])}, exported),
        "shape.obj": "mtllib shape.mtl\nv 0 0 0 1 0 0\nv 4 0 0\nv 4 4 0\nv 2 1 0 # c\nv 0 4 0\nvt 0.2 0.7\n"
        "usemtl a\nf 1/1 2/1/1 -1/1\nusemtl b\nf 1//1 2 3 4 5\n",
        "shape.mtl": "newmtl a\nKd 1 0 0\nmap_Kd -s 1 1 1 checks.png\nnewmtl b\nKd 0.5\n",
        "checks.png": png(),
        "binary.stl": stl_binary([TRIANGLE] * 2, b"COLOR=abcd", [31, 1 << 15]),
        "ascii.stl": stl_ascii([TRIANGLE] * 2),
        "textured.gltf": json.dumps(gltf_textured(0.25, nodes=moved)),
        "rigged.gltf": json.dumps(gltf_rigged()),
        "strip.glb": glb(gltf_document([CUBE, np.arange(8, dtype=np.uint8)], {"indices": 1, "mode": 5})),
        "plain.las": las(spot / 2, spot),
        "packed.laz": las(spot / 2, spot, compress=True),
        "layered.laz": las(spot / 2, spot, compress=True, point_format=7),
        "table.csv": 'Site 1\n"X";Y;Z [m];r;g;b\n1,5;2;"1.003,5";1;2;3\n# note\n4;;6;7;8;9\n',
        "plain.xyz": "1.5 2 3 0 0 1 10 20 30\n  4 5 6   1 0 0 40 50 60\n",
        "scan.pts": "2\n1 2 3 -7 10 20 30\n4 5 6 -9 40 50 60\n",
    }
    return {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
