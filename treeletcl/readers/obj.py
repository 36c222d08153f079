"""Wavefront OBJ, with colour from vertices or from MTL materials and their textures."""

import codecs
import functools
import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from treeletcl.groups import ranges
from treeletcl.readers import meshes
from treeletcl.readers.colors import brightest, color_depth, to_rgb
from treeletcl.readers.reading import Reading, Request
from treeletcl.readers.words import Words, blocks
from treeletcl.sources import Array, Mesh, Points
from treeletcl.threads import in_parallel

_MAP_OPTION = re.compile(rb"-([ost])((?:\s+[-+.\deE]+(?=\s)){1,3})\s+|-mm\s+\S+\s+\S+\s+|-\w+\s+\S+\s+")


@dataclass
class _Material:
    color: Array | None = None
    texture: Path | None = None
    uv_scale: Array | float = 1.0
    uv_offset: Array | float = 0.0


@dataclass
class _Block:
    """Indices are as in the file: from 1, or negative to count back; a uv index of 0 means none."""

    vertices: Array
    colors: Array | None
    uv: Array
    sizes: Array
    corners: Array
    uv_corners: Array
    vertices_before: Array
    uv_before: Array
    switches: list[tuple[int, bytes]]
    """Each ``usemtl``: the number of faces before it, and the name."""


def read(path: Path, request: Request) -> Reading:
    request.check()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if not any(_statements(data, b"v")):
            raise ValueError("it is not a Wavefront OBJ file in ASCII or UTF-8: no line starts with 'v'")
        if not any(_statements(data, b"f")):
            if any(_statements(data, b"surf")):
                raise ValueError("it holds free-form surfaces; export it as polygons")
            return Reading("points", "y", functools.partial(_points, path))
        references = dict.fromkeys(filter(None, _statements(data, b"mtllib")))
    libraries = [library for line in references for library in _find_libraries(path, os.fsdecode(line))]
    materials = {name: material for file in libraries for name, material in _read_library(file).items()}
    textures = [material.texture for material in materials.values() if material.texture]
    companions = tuple(dict.fromkeys(libraries + textures))
    return Reading("mesh", "y", lambda _: _meshes(path, materials), companions=companions)


def _statements(data: mmap.mmap, keyword: bytes) -> Iterator[bytes]:
    """Yield the rest of each line that starts with `keyword`."""
    word, rest = re.compile(keyword + rb"[ \t]"), re.compile(rb"[^\r\n]*")
    position = 0
    while found := word.search(data, position):
        start, position = found.span()
        before = data[max(start - 64, 0) : start].rstrip(b" \t").removeprefix(codecs.BOM_UTF8)
        if before[-1:] in b"\r\n" and (line := rest.match(data, position)):
            position = line.end()
            yield line[0].strip()


def _find_libraries(path: Path, line: str) -> list[Path]:
    """A line names one file, perhaps with spaces, or several."""
    whole = meshes.find_companion(path, line)
    names = [] if whole else re.findall(r"\S.*?(?:\.mtl\b|$)", line.split(" #")[0], re.IGNORECASE)
    return [file for file in [whole, *(meshes.find_optional(path, name) for name in names)] if file]


def _read_library(path: Path) -> dict[bytes, _Material]:
    materials: dict[bytes, _Material] = {}
    material = _Material()
    for line in path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines():
        keyword, rest, *_ = [*line.strip().split(None, 1), b"", b""]
        if keyword.lower() == b"newmtl":
            material = materials[rest] = _Material()
        elif keyword.lower() == b"kd" and not rest.startswith((b"spectral", b"xyz")):
            material.color = to_rgb(np.resize(_floats(path, rest.split(b"#")[0]), 3))
        elif keyword.lower() == b"map_kd" and rest:
            while option := _MAP_OPTION.match(rest):
                rest = rest[option.end() :]
                if option[1] == b"s":
                    material.uv_scale = np.append(_floats(path, option[2]), 1)[:2]
                elif option[1] == b"o":
                    material.uv_offset = np.append(_floats(path, option[2]), 0)[:2]
            material.texture = meshes.find_optional(path, os.fsdecode(rest))
    return materials


def _floats(path: Path, text: bytes) -> Array:
    try:
        return np.array([float(word) for word in text.replace(b",", b".").split()])
    except ValueError:
        raise ValueError(f"{path.name} has {text[:80].decode(errors='replace')!r} for numbers") from None


def _parse(block: bytes, textured: bool) -> _Block:
    block = block.removeprefix(codecs.BOM_UTF8)
    if b"\\" in block:
        block = re.sub(rb"\\\r?\n(?=[ \t]*[-+.\d])", b" ", block)
    words = Words(block, b"/")
    firsts, counts = words.firsts, words.counts - 1
    if b"#" in block:
        comments = np.append(np.flatnonzero(words.data[words.starts] == ord("#")), len(words))
        counts = np.minimum(counts, comments[np.searchsorted(comments, firsts)] - firsts - 1)

    def lines(keyword: bytes, least: int) -> Array:
        found = np.flatnonzero(words.match(firsts, keyword))
        if len(short := found[counts[found] < least]):
            raise ValueError(f"the line {words.quote(firsts[short[0]])} is cut short")
        return found

    v, f = lines(b"v", 3), lines(b"f", 1)
    colors = None
    if (colored := counts[v] >= 6).any():
        colors = np.full((len(v), 3), np.nan)
        colors[colored] = words.numbers(firsts[v[colored], None] + [4, 5, 6])
    vt = lines(b"vt", 1) if textured else v[:0]
    given = counts[vt, None] >= [1, 2]
    uv = np.where(given, words.numbers(firsts[vt, None] + np.where(given, [1, 2], 1)), 0)

    corners, sizes = ranges(firsts[f] + 1, counts[f]), counts[f]
    uv_corners = np.zeros(len(corners) if textured else 0)
    if b"/" in block and len(f):
        is_position = words.data[words.starts[corners] - 1] != ord("/")
        sizes = np.add.reduceat(is_position, np.cumsum(sizes) - sizes, dtype=np.int64)
        corners = corners[is_position]
        if textured:
            ends = words.ends[corners]
            has_uv = (words.data[ends] == ord("/")) & (np.append(words.starts, 0)[corners + 1] == ends + 1)
            uv_corners = np.zeros(len(corners))
            uv_corners[has_uv] = words.numbers(corners[has_uv] + 1)
    if len(f) and sizes[-1] < 3 and not block.endswith((b"\n", b"\r")):
        raise ValueError(f"it is truncated in the line {words.quote(firsts[f[-1]])}")
    switches = [
        (int(np.searchsorted(f, line)), words.line(firsts[line])[len("usemtl") :].strip())
        for line in lines(b"usemtl", -1)
    ]
    vertices = words.numbers(firsts[v, None] + [1, 2, 3])
    before = np.searchsorted(v, f), np.searchsorted(vt, f)
    return _Block(vertices, colors, uv, sizes, words.numbers(corners), uv_corners, *before, switches)


def _read_blocks(path: Path, textured: bool = False) -> Iterator[_Block]:
    with path.open("rb") as file:
        yield from in_parallel(lambda block: _parse(block, textured), blocks(file))


def _colors(block: _Block, depth: int) -> Array:
    if block.colors is None:
        return np.full((len(block.vertices), 3), 255, np.uint8)
    return to_rgb(np.nan_to_num(block.colors, nan=depth), depth)


def _points(path: Path, _: int) -> Iterator[Points]:
    tops = [brightest(block.colors) for block in _read_blocks(path) if block.colors is not None]
    for block in _read_blocks(path):
        yield Points(block.vertices, color=_colors(block, color_depth(max(tops))) if tops else None)


def _from_zero(indices: Array, sizes: Array, before: Array) -> Array:
    if indices.min(initial=0) >= 0:
        return indices - 1
    return np.where(indices < 0, indices + np.repeat(before, sizes), indices - 1)


def _meshes(path: Path, materials: dict[bytes, _Material]) -> Iterator[Mesh]:
    textured = any(material.texture for material in materials.values())
    parts = list(_read_blocks(path, textured))
    numbers = {name: number for number, name in enumerate(materials, 1)}
    switches, switch_materials = [0], [0]
    vertex_count = uv_count = face_count = 0
    for part in parts:
        part.corners = _from_zero(part.corners, part.sizes, part.vertices_before + vertex_count)
        part.uv_corners = _from_zero(part.uv_corners, part.sizes, part.uv_before + uv_count)
        switches += [face_count + faces for faces, _ in part.switches]
        switch_materials += [numbers.get(name, 0) for _, name in part.switches]
        vertex_count += len(part.vertices)
        uv_count += len(part.uv)
        face_count += len(part.sizes)

    def joined(name: str) -> Array:
        return np.concatenate([getattr(part, name) for part in parts])

    vertices, uv, uv_corners = joined("vertices"), joined("uv"), joined("uv_corners")
    corners = meshes.checked_indices(joined("corners"), vertex_count)
    triangles, polygons = meshes.triangulate(vertices, corners, joined("sizes"))
    tops = [brightest(part.colors) for part in parts if part.colors is not None]
    color = np.concatenate([_colors(part, color_depth(max(tops))) for part in parts]) if tops else None
    parts.clear()

    # A face without uv takes its material's plain colour, so it goes into a group of its own.
    groups = 2 * np.repeat(switch_materials, np.diff([*switches, face_count]))[polygons]
    if textured and uv_count:
        groups += (uv_corners[triangles] >= 0).all(axis=1)
    order = np.argsort(groups, kind="stable")
    load_texture = functools.lru_cache(4)(meshes.load_texture)
    by_number = [_Material(), *materials.values()]
    for group in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else []:
        material, has_uv = by_number[groups[group[0]] // 2], groups[group[0]] % 2
        chosen = triangles if len(group) == len(triangles) else triangles[group]
        if material.texture and has_uv:
            uv_indices = meshes.checked_indices(uv_corners[chosen], uv_count, "texture coordinates")
            used, uv_used, faces = meshes.split_by_uv(corners[chosen], uv_indices)
            mapped = uv[uv_used] * material.uv_scale + material.uv_offset
            yield Mesh(vertices[used], faces, uv=mapped, texture=load_texture(material.texture))
        else:
            kept, faces = meshes.compact(corners[chosen], vertex_count)
            if color is None:
                yield Mesh(vertices[kept], faces, face_color=material.color)
            else:
                yield Mesh(vertices[kept], faces, color[kept])
