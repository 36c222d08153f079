"""A coloured terrain of any size, saved in each format that is read."""

import json
import struct
from collections.abc import Callable
from pathlib import Path

import laspy
import numpy as np
import pyarrow as pa
import pyarrow.csv

from treeletcl import VoxelGrid, Voxels
from treeletcl.writers import write_voxels


def terrain(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return about `count` points, one to a unit square in scan order, and their colours."""
    side, rng = round(count**0.5), np.random.default_rng(count)
    x, y = np.indices((side, side)).reshape(2, -1) + rng.random((2, side * side))
    z = 40 + 30 * np.sin(x / 90) * np.cos(y / 70) + rng.random(len(x))
    color = np.stack([z * 3, x % 200, y % 200], axis=1) + rng.integers(0, 20, (len(x), 3))
    return np.stack([x, y, z], axis=1).round(3), color.astype(np.uint8)


def surface(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices and about `count` triangles of the terrain."""
    vertices, _ = terrain(count // 2)
    side = round(len(vertices) ** 0.5)
    corners = np.arange(side * side, dtype=np.uint32).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    return vertices, (corners + np.uint32([0, side, 1, 1, side, side + 1])).reshape(-1, 3)


def text(*columns: np.ndarray | str, separator: str = " ") -> bytes:
    count = len(columns[-1])
    arrays = [pa.repeat(column, count) if isinstance(column, str) else column for column in columns]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
    table = pa.table(arrays, names=list(map(str, range(len(arrays)))))
    pyarrow.csv.write_csv(table, stream := pa.BufferOutputStream(), options)
    return stream.getvalue().to_pybytes()


def ply(count: int, *, is_mesh: bool, is_ascii: bool) -> bytes:
    points, faces = surface(count) if is_mesh else (None, None)
    points, color = (points, np.empty((len(points), 0), np.uint8)) if is_mesh else terrain(count)
    header = (
        f"ply\nformat {'ascii' if is_ascii else 'binary_little_endian'} 1.0\nelement vertex {len(points)}\n"
    )
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    header += "".join(f"property uchar {name}\n" for name in ("red", "green", "blue")[: color.shape[1]])
    body = (
        text(*points.T, *color.T)
        if is_ascii
        else np.hstack([points.astype("<f4").view("u1"), color]).tobytes()
    )
    if is_mesh:
        header += f"element face {len(faces)}\nproperty list uchar int vertex_indices\n"
        body += text("3", *faces.T) if is_ascii else np.insert(faces.view("u1"), 0, 3, axis=1).tobytes()
    return f"{header}end_header\n".encode() + body


def obj(count: int) -> bytes:
    vertices, faces = surface(count)
    return text("v", *vertices.T) + text("f", *(faces + 1).T)


def stl(count: int) -> bytes:
    vertices, faces = surface(count)
    facets = np.zeros((len(faces), 50), np.uint8)
    facets[:, 12:48] = vertices.astype("<f4")[faces].reshape(-1, 9).view("u1")
    return bytes(80) + struct.pack("<I", len(faces)) + facets.tobytes()


def glb(count: int) -> bytes:
    vertices, faces = surface(count)
    data = vertices.astype("<f4").tobytes() + faces.tobytes()
    box = {"min": vertices.min(axis=0).tolist(), "max": vertices.max(axis=0).tolist()}
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "indices": 1}]}],
        "buffers": [{"byteLength": len(data)}],
        "bufferViews": [
            {"buffer": 0, "byteLength": 12 * len(vertices)},
            {"buffer": 0, "byteOffset": 12 * len(vertices), "byteLength": faces.nbytes},
        ],
        "accessors": [
            {"bufferView": 0, "componentType": 5126, "count": len(vertices), "type": "VEC3"} | box,
            {"bufferView": 1, "componentType": 5125, "count": faces.size, "type": "SCALAR"},
        ],
    }
    head = json.dumps(document).encode().ljust(1024)
    body = struct.pack("<I4s", len(head), b"JSON") + head + struct.pack("<I4s", len(data), b"BIN\0") + data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def table(count: int, header: bytes, separator: str) -> bytes:
    points, color = terrain(count)
    return header + text(*points.T, *color.T, separator=separator)


def dense(count: int) -> np.ndarray:
    """Return a cube with about `count` filled cells, which are an eighth of it."""
    side = round((8 * count) ** (1 / 3))
    x, y, z = np.ogrid[:side, :side, :side]
    return (x // 5 + y // 4 + z // 3) % 8 == 0


def binvox(count: int) -> bytes:
    grid = dense(count)
    cells = grid.transpose(0, 2, 1).ravel()
    starts = np.flatnonzero(np.append(True, cells[1:] != cells[:-1]))
    runs = np.stack([cells[starts], np.diff(starts, append=len(cells))], axis=1).astype(np.uint8)
    return b"#binvox 1\ndim %d %d %d\ntranslate 0 0 0\nscale 1\ndata\n" % grid.shape + runs.tobytes()


def save_las(path: Path, count: int) -> None:
    points, color = terrain(count)
    cloud = laspy.create(point_format=2)
    cloud.header.scales = [0.001] * 3
    cloud.x, cloud.y, cloud.z = points.T
    cloud.red, cloud.green, cloud.blue = color.T.astype(np.uint16) * 257
    cloud.write(path)


def save_voxels(path: Path, count: int) -> None:
    points, color = terrain(count)
    write_voxels(path, lambda: iter([Voxels(points.astype(np.int64), color=color)]), VoxelGrid(up="z"))


def _saving(make: Callable[..., bytes], **options: object) -> Callable[[Path, int], object]:
    return lambda path, count: path.write_bytes(make(count, **options))


FILES: dict[str, tuple[str, Callable[[Path, int], object]]] = {
    "LAS": (".las", save_las),
    "LAZ": (".laz", save_las),
    "PLY cloud": (".ply", _saving(ply, is_mesh=False, is_ascii=False)),
    "PLY cloud, ASCII": (".ply", _saving(ply, is_mesh=False, is_ascii=True)),
    "XYZ": (".xyzrgb", _saving(table, header=b"", separator=" ")),
    "CSV": (".csv", _saving(table, header=b"x,y,z,red,green,blue\n", separator=",")),
    "OBJ": (".obj", _saving(obj)),
    "PLY mesh": (".ply", _saving(ply, is_mesh=True, is_ascii=False)),
    "STL": (".stl", _saving(stl)),
    "GLB": (".glb", _saving(glb)),
    "vox": (".vox", save_voxels),
    "binvox": (".binvox", _saving(binvox)),
    "npy grid": (".npy", lambda path, count: np.save(path, dense(count))),
    "npz": (".npz", save_voxels),
}
"""For each format its suffix, and a function that saves about so many points, triangles or voxels."""
