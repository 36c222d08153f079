"""PLY clouds and meshes, and the voxels that `export` writes as PLY points."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treeletcl.arrays.types import Array, Bytes, Int64s
from treeletcl.data.crs import System, recorded
from treeletcl.data.sources import Mesh, Voxels
from treeletcl.readers import meshes
from treeletcl.readers.clouds import Cloud, RawPoints
from treeletcl.readers.colors import to_rgb
from treeletcl.readers.columns import Columns, find_color, find_triple, stack_color
from treeletcl.readers.ply_elements import Element, Ply, Rows, stacked
from treeletcl.readers.reading import Reading, Request, checked_grid

GRID_COMMENT = "treeletcl grid "
ATTRIBUTE_COMMENT = "treeletcl attribute "
CRS_COMMENT = "treeletcl crs "

_INDEX_LISTS = ("vertex_indices", "vertex_index")
_UV_NAMES = (("s", "t"), ("u", "v"), ("texture_u", "texture_v"), ("texture_s", "texture_t"))
_SPLAT_COLOR = ["f_dc_0", "f_dc_1", "f_dc_2"]
_SPLAT_SCALE = 0.5 / math.sqrt(math.pi)  # The constant spherical harmonic.
_LEAST_SPLAT_OPACITY = -math.log(254)  # The logit of 1 / 255, below which viewers skip a splat.


def read(path: Path, request: Request) -> Reading:
    ply = Ply(path)
    vertex = ply.elements.get("vertex", Element("vertex", 0))
    if not find_triple(vertex.scalars):
        raise ValueError("it has no element 'vertex' with the properties x, y and z")
    surfaces = [ply.elements[name] for name in ("face", "tristrips") if name in ply.elements]
    if not any(element.count for element in surfaces):
        return _read_exported(ply, request) or _read_cloud(ply, request)
    request.check()
    references = [line[12:] for line in ply.comments if line.lower().startswith("texturefile ")]
    textures = [meshes.find_optional(path, reference) for reference in references]
    companions = tuple(texture for texture in textures if texture)
    return Reading("mesh", "y", lambda _: _read_mesh(ply, textures), companions=companions)


def _vertex_rows(ply: Ply) -> Iterator[Rows]:
    return (rows for name, rows in ply.rows() if name == "vertex")


def _read_cloud(ply: Ply, request: Request) -> Reading:
    """Read the vertices as points. Gaussian splats give their base colour, and faint ones are dropped."""
    names = ply.elements["vertex"].scalars
    columns = Columns.named(names, request)
    is_splats = not columns.color and set(_SPLAT_COLOR) <= set(names)

    def batches(_: int) -> Iterator[RawPoints]:
        for rows in _vertex_rows(ply):
            batch = columns.batch([rows[name] for name in names])
            if is_splats:
                batch = replace(batch, color=to_rgb(0.5 + _SPLAT_SCALE * _stack(rows, _SPLAT_COLOR), 1))
                if "opacity" in names and (unseen := rows["opacity"] < _LEAST_SPLAT_OPACITY).any():
                    batch = replace(batch, positions=np.where(unseen[:, None], np.nan, batch.positions))
            for name, values in batch.attributes.items() if ply.format == "ascii" else ():
                if values.dtype.kind != "f" and max(-int(values.min()), int(values.max())) >= 2**53:
                    raise ValueError(f"{name!r} has integers too long for ASCII PLY; save it as binary")
            yield batch

    cloud = Cloud(batches, request, slow=ply.format == "ascii")
    return cloud.reading(ply.elements["vertex"].count, columns.system.assuming(_system(ply).crs))


def _system(ply: Ply) -> System:
    """Return the coordinate system that an export recorded in a comment."""
    texts = (line.removeprefix(CRS_COMMENT) for line in ply.comments if line.startswith(CRS_COMMENT))
    text = next(texts, "")
    return recorded(json.loads(text)) if text.startswith('"') else System()


def _read_exported(ply: Ply, request: Request) -> Reading | None:
    """Return the voxels, if the header records a grid and no other program has moved the points off it."""

    def records(prefix: str) -> list[Any]:
        return [json.loads(line.removeprefix(prefix)) for line in ply.comments if line.startswith(prefix)]

    vertex = ply.elements["vertex"]
    try:
        origin, voxel_size, up = checked_grid(**records(GRID_COMMENT)[0])
        attributes = {
            str(record["name"]): (np.dtype(str(record["dtype"])), list(record["shape"]), record["properties"])
            for record in records(ATTRIBUTE_COMMENT)
        }
        for dtype, shape, names in [(np.dtype(float), [3], "xyz"), *attributes.values()]:
            if dtype.kind not in "biuf" or not set(names) <= set(vertex.scalars):
                return None
            np.empty(len(names), bool).reshape(shape)
    except (ValueError, LookupError, TypeError, SyntaxError, RecursionError):
        return None

    def indices(rows: Rows) -> Int64s | None:
        coords = np.empty((3, len(rows["x"])), np.int64)
        for out, axis, corner in zip(coords, "xyz", origin, strict=True):
            steps = (rows[axis] - np.float64(corner)) / voxel_size
            out[:] = np.floor(steps)
            if not np.abs(steps - out - 0.5).max() < 0.01:
                return None
        return coords.T

    def chunks(_: int) -> Iterator[Voxels]:
        for rows in _vertex_rows(ply):
            if (coords := indices(rows)) is None:
                raise ValueError(
                    f"some points are off the grid that it records; delete 'comment {GRID_COMMENT}'"
                )
            values = {
                name: _stack(rows, names).astype(dtype, copy=False).reshape(-1, *shape)
                for name, (dtype, shape, names) in attributes.items()
            }
            yield Voxels(coords, **values)

    if request.resolution or request.voxel_size not in (None, voxel_size):
        return None
    if vertex.count and indices(next(_vertex_rows(ply))) is None:
        return None
    request.check(attributes)
    return Reading("voxels", up, chunks, origin, voxel_size, vertex.count, system=_system(ply))


def _stack(rows: Rows, names: list[str]) -> Array:
    return stacked([rows[name] for name in names])


def _scalars(rows: Rows) -> list[str]:
    return [name for name, values in rows.items() if not isinstance(values, tuple)]


def _color(rows: Rows) -> Bytes | None:
    """Return an element's RGB or RGBA colours, if it has any."""
    names = _scalars(rows)
    columns = find_color(names)
    if not columns:
        return None
    rgb = to_rgb(stack_color([rows[names[i]] for i in columns]))
    # Alpha that is zero throughout is a property that was never filled in.
    if "alpha" in names and rows["alpha"].any():
        return np.column_stack([rgb, to_rgb(rows["alpha"])])
    return rgb


def _whole_elements(ply: Ply) -> defaultdict[str, Rows]:
    """Read the whole file. Return all rows of each element, by its name."""

    def join(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], tuple):
            return tuple(map(join, zip(*parts, strict=True)))
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    pieces = defaultdict(list)
    for name, rows in ply.rows(at_once=True):
        pieces[name].append(rows)
    joined = {
        name: {key: join([rows[key] for rows in parts]) for key in parts[0]} for name, parts in pieces.items()
    }
    return defaultdict(dict, joined)


def _index_list(rows: Rows) -> tuple[Array, Array]:
    """Return each face's number of corners, and all their vertex indices."""
    for name in _INDEX_LISTS:
        if isinstance(rows.get(name), tuple):
            return rows[name][0], rows[name][1]
    raise ValueError(f"its faces have no list called {' or '.join(_INDEX_LISTS)}")


def _read_mesh(ply: Ply, textures: list[Path | None]) -> Iterator[Mesh]:
    elements = _whole_elements(ply)
    vertex, face, names = elements["vertex"], elements["face"], ply.elements["vertex"].scalars
    if not vertex:
        raise ValueError("it has faces and no vertices")
    vertices, color = _stack(vertex, [names[i] for i in find_triple(names) or []]), _color(vertex)
    uv = next((_stack(vertex, list(pair)) for pair in _UV_NAMES if set(pair) <= set(names)), None)
    if strips := elements["tristrips"]:
        sizes, indices = _index_list(strips)
        separated = np.insert(indices.astype(np.int64), np.cumsum(sizes, dtype=np.int64), -1)
        faces = meshes.checked_indices(meshes.strip_triangles(separated), len(vertices))
        yield from _painted(Mesh(vertices, faces, color), uv, faces, textures[:1], 0)
    if not face and not strips:
        raise ValueError("its faces have no properties")
    if not face:
        return

    sizes, corners = _index_list(face)
    corners = meshes.checked_indices(corners, len(vertices))
    triangles, polygons = meshes.triangulate(vertices, corners, sizes)
    face_color, palette = _color(face), _color(elements["material"])
    if face_color is None and palette is not None and "material_index" in _scalars(face):
        face_color = palette[meshes.checked_indices(face["material_index"], len(palette), "materials")]
    # Programs that write both kinds of colour fill the one that is not in use with a constant.
    if color is not None and face_color is not None:
        color, face_color = (None, face_color) if (color == color[0]).all() else (color, None)
    faces = uv_faces = corners[triangles].reshape(-1, 3)
    if isinstance(face.get("texcoord"), tuple) and (face["texcoord"][0] == np.int64(2) * sizes).all():
        uv, uv_faces = face["texcoord"][1].reshape(-1, 2), np.arange(len(corners))[triangles].reshape(-1, 3)
    mesh = Mesh(vertices, faces, color, face_color=None if face_color is None else face_color[polygons])
    numbers = face["texnumber"][polygons] if "texnumber" in _scalars(face) else 0
    yield from _painted(mesh, uv, uv_faces, textures, numbers)


def _painted(
    mesh: Mesh, uv: Array | None, uv_faces: Array, textures: list[Path | None], numbers: Array | int
) -> Iterator[Mesh]:
    """Split a mesh by each face's texture number. A texture takes the place of other colours."""
    bare = np.ones(len(mesh), bool)
    for number, texture in enumerate(textures):
        if texture and uv is not None and (chosen := np.broadcast_to(numbers == number, len(mesh))).any():
            bare &= ~chosen
            used, uv_used, faces = meshes.split_by_uv(mesh.faces[chosen], uv_faces[chosen])
            yield Mesh(mesh.vertices[used], faces, uv=uv[uv_used], texture=meshes.load_texture(texture))
    if bare.all():
        yield mesh
    else:
        face_color = None if mesh.face_color is None else mesh.face_color[bare]
        yield Mesh(mesh.vertices, mesh.faces[bare], mesh.color, face_color=face_color)
