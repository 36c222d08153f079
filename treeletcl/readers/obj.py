"""Wavefront OBJ, with colour from vertices or from MTL materials and their textures."""

import codecs
import functools
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treeletcl.arrays.groups import ranges
from treeletcl.arrays.types import Array, Bytes, Float64s, Int64s
from treeletcl.data.sources import LEAST_ALPHA, Mesh, Points
from treeletcl.process.threads import in_parallel
from treeletcl.readers import meshes
from treeletcl.readers.colors import depth_votes, to_rgb, voted_depth
from treeletcl.readers.mtl import MtlMaterial, read_library, uncommented
from treeletcl.readers.reading import Reading, Request
from treeletcl.readers.words import Words, blocks


@dataclass
class _Statements:
    """What one block of the file holds.

    Face i has the next `sizes[i]` of `corners` and `uv_corners`. Those are as in the file: from 1, or
    negative to count back from the face, which has `vertices_before` and `uv_before` in this block. A uv
    index of 0 means none.
    """

    vertices: Float64s
    colors: Float64s | None
    uv: Float64s
    sizes: Int64s
    corners: Float64s
    uv_corners: Float64s
    vertices_before: Int64s
    uv_before: Int64s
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
    materials = {name: material for file in libraries[::-1] for name, material in read_library(file).items()}
    textures = [image.path for material in materials.values() for image in material.maps]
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


def _parse(block: bytes, textured: bool) -> _Statements:
    """Parse a block of whole lines. Texture coordinates are read only if it is `textured`."""
    block = block.removeprefix(codecs.BOM_UTF8)
    if b"\\" in block:
        block = re.sub(rb"\\\r?\n(?=[ \t]*[-+.\d])", b" ", block)
    if textured and (b".#" in block or b"(" in block):  # Visual C++'s spellings of NaN.
        block = re.sub(rb"-?(?:1\.#[A-Z]+\d*|nan\(\w+\))", b"nan", block)
    words = Words(meshes.with_decimal_points(block), b"/")
    firsts, counts = words.firsts, words.counts - 1
    if b"#" in block:
        comments = np.append(np.flatnonzero(words.data[words.starts] == ord("#")), len(words))
        counts = np.minimum(counts, comments[np.searchsorted(comments, firsts)] - firsts - 1)

    def lines(keyword: bytes, least: int) -> Int64s:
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
        (int(np.searchsorted(f, line)), uncommented(words.line(firsts[line])[len("usemtl") :]))
        for line in lines(b"usemtl", -1)
    ]
    vertices = words.numbers(firsts[v, None] + [1, 2, 3])
    before = np.searchsorted(v, f), np.searchsorted(vt, f)
    return _Statements(vertices, colors, uv, sizes, words.numbers(corners), uv_corners, *before, switches)


def _read_blocks(path: Path, textured: bool = False) -> Iterator[_Statements]:
    with path.open("rb") as file:
        yield from in_parallel(lambda block: _parse(block, textured), blocks(file))


def _color_depth(parts: Iterable[_Statements]) -> int | None:
    votes = [depth_votes(part.colors) for part in parts if part.colors is not None]
    return voted_depth(np.sum(votes, axis=0)) if votes else None


def _colors(block: _Statements, depth: int) -> Bytes:
    if block.colors is None:
        return np.full((len(block.vertices), 3), 255, np.uint8)
    return to_rgb(np.nan_to_num(block.colors, nan=depth), depth)


def _points(path: Path, _: int) -> Iterator[Points]:
    depth = _color_depth(_read_blocks(path))
    for block in _read_blocks(path):
        yield Points(block.vertices, color=_colors(block, depth) if depth else None)


def _from_zero(indices: Float64s, sizes: Int64s, before: Int64s) -> Float64s:
    """Return indices that count from 0. `before` is what the negative ones of each face count back from."""
    if indices.min(initial=0) >= 0:
        return indices - 1
    return np.where(indices < 0, indices + np.repeat(before, sizes), indices - 1)


def _meshes(path: Path, materials: dict[bytes, MtlMaterial]) -> Iterator[Mesh]:
    """Yield a `Mesh` for each material in use."""
    textured = any(material.maps for material in materials.values())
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

    vertices, uv = joined("vertices"), joined("uv")
    corners = meshes.checked_indices(joined("corners"), vertex_count)
    triangles, polygons = meshes.triangulate(vertices, corners, joined("sizes"))
    all_faces = corners[triangles].reshape(-1, 3)
    uv_faces = joined("uv_corners")[triangles].reshape(-1, 3) if textured else np.empty((0, 3))
    depth = _color_depth(parts)
    color = np.concatenate([_colors(part, depth) for part in parts]) if depth else None
    parts.clear()

    # A triangle's group is 2 * its material, plus 1 if it has uv. Without uv it takes the plain colour.
    groups = 2 * np.repeat(switch_materials, np.diff([*switches, face_count]))[polygons]
    if textured and uv_count:
        groups += (uv_faces >= 0).all(axis=1)
    order = np.argsort(groups, kind="stable")
    by_number = [MtlMaterial(), *materials.values()]
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else []
    used_materials = [by_number[groups[group[0]] // 2] for group in members]
    if members and not any(material.is_shown for material in used_materials):
        # MeshLab and others write "Tr 1" for opaque. Nobody saves a model that is clear all over.
        if any(material.dissolve is not None for material in used_materials):
            raise ValueError("all of its materials are clear; for an opaque one, write 'd 1' in the MTL file")
        used_materials = [replace(material, transparency=0) for material in used_materials]
    load_texture = functools.lru_cache(4)(meshes.load_texture)
    for group, material in zip(members, used_materials, strict=True):
        if not material.is_shown:
            continue
        chosen = slice(None) if len(group) == len(all_faces) else group
        mapping: dict[str, Any] = {}
        used: Array | slice
        if material.maps and groups[group[0]] % 2:
            uv_indices = meshes.checked_indices(uv_faces[chosen], uv_count, "texture coordinates")
            used, uv_used, faces = meshes.split_by_uv(all_faces[chosen], uv_indices)
            first = material.maps[0]
            mapping = {
                "uv": uv[uv_used] * first.scale + first.offset,
                "texture": material.texture(load_texture),
                "wrap": first.wrap,
                "alpha_cutoff": LEAST_ALPHA / material.alpha,
            }
        else:
            used, faces = meshes.compact(all_faces[chosen], vertex_count)
        if mapping and material.color_map:
            yield Mesh(vertices[used], faces, **mapping)
        elif color is None:
            yield Mesh(vertices[used], faces, face_color=material.color, **mapping)
        else:
            yield Mesh(vertices[used], faces, color[used], **mapping)
