"""STL, binary or ASCII, with the face colours of VisCAM and Materialise files."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from treeletcl.arrays.groups import ranges
from treeletcl.arrays.types import Bytes, Float64s, Int64s, UInt16s
from treeletcl.data.sources import Mesh
from treeletcl.process.threads import in_parallel
from treeletcl.readers import meshes
from treeletcl.readers.reading import Reading, Request, read_span

_HEADER_BYTES = 84
_FACET = np.dtype([("normal", "V12"), ("corners", "V36"), ("color", "<u2")])
"""The floats are opaque here, since NumPy copies 36 bytes at once faster than nine unaligned floats."""
_FACETS_AT_ONCE = 1 << 15


def read(path: Path, request: Request) -> Reading:
    request.check()
    with path.open("rb") as file:
        head = file.read(512)
    count, size = int.from_bytes(head[80:_HEADER_BYTES], "little"), path.stat().st_size
    spare = size - _HEADER_BYTES - count * _FACET.itemsize
    # Binary files may start with "solid" too, but their count has a zero byte or matches their size.
    start = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if spare and b"\0" not in head[:_HEADER_BYTES] and (start.startswith(b"solid") or b"facet" in start):
        return Reading("mesh", "z", lambda _: _read_ascii(path))
    if spare > 0 and spare % _FACET.itemsize == 0:  # Programs that stream leave the count at zero.
        count += spare // _FACET.itemsize
    elif spare < 0 or (spare >= _FACET.itemsize and not count):
        raise ValueError(
            f"it is truncated, or is no STL file: {count:,} triangles take {size - spare:,} bytes, "
            f"and it has {size:,}"
        )
    return Reading("mesh", "z", lambda _: _read_binary(path, head[:80], count), count=count)


def _read_binary(path: Path, header: bytes, count: int) -> Iterator[Mesh]:
    vertices, colors = np.empty((3 * count, 3), "<f4"), np.empty(count, np.uint16)
    corners = vertices.reshape(count, 9).view(_FACET["corners"])[:, 0]

    def read_facets(start: int) -> None:
        rows = slice(start, start + _FACETS_AT_ONCE)
        data = read_span(path, _HEADER_BYTES + start * _FACET.itemsize, len(colors[rows]) * _FACET.itemsize)
        facets = np.frombuffer(data, _FACET)
        corners[rows], colors[rows] = facets["corners"], facets["color"]

    deque(in_parallel(read_facets, range(0, count, _FACETS_AT_ONCE)), maxlen=0)
    faces = np.arange(3 * count, dtype=np.int32 if 3 * count < 2**31 else np.int64).reshape(-1, 3)
    yield Mesh(vertices, faces, face_color=_face_colors(header, colors))


def _face_colors(header: bytes, words: UInt16s) -> Bytes | None:
    """Return the colours in the facets' 16-bit attribute words, or None if there are none.

    Materialise puts red in the low bits, and clears the top bit to mark a colour. VisCAM does the opposite of
    both.
    """
    default = header.partition(b"COLOR=")[2][:3]
    is_materialise = len(default) == 3
    has_own = (words >> 15 == 0) if is_materialise else (words >> 15 == 1)
    if not is_materialise and not has_own.any():
        return None
    shifts = np.array([0, 5, 10] if is_materialise else [10, 5, 0], np.uint16)
    own = ((words[:, None] >> shifts & 31) * 255 // 31).astype(np.uint8)
    shared = np.frombuffer(default if is_materialise else b"\xff\xff\xff", np.uint8)
    return np.where(has_own[:, None] & words.any(), own, shared)


def _read_ascii(path: Path) -> Iterator[Mesh]:
    from treeletcl.readers.words import Words, blocks

    def parse(block: bytes) -> tuple[Float64s, Int64s, bool | None]:
        """Return the vertices, how many come before each loop's end, and whether the last solid is ended."""
        words = Words(meshes.with_decimal_points(block))
        # A keyword starts its line, unless a facet is written on one. `left` counts words to the line's end.
        keywords, left = words.firsts, words.counts
        if words.match(keywords[words.counts > 5], b"facet").any():
            is_statement = ~(words.match(keywords, b"solid") | words.match(keywords, b"endsolid"))
            firsts, counts = keywords[is_statement], left[is_statement]
            keywords, left = ranges(firsts, counts), ranges(counts, counts, -1)
        is_vertex = words.match(keywords, b"vertex")
        vertices = keywords[is_vertex]
        if len(faulty := keywords[is_vertex & (left < 4)]):
            raise ValueError(f"the line {words.quote(faulty[0])} does not have three numbers")
        ends = vertices.searchsorted(keywords[words.match(keywords, b"endloop")])
        tail = words.block[words.starts[vertices[-1]] if len(vertices) else 0 :]
        is_ended = True if re.search(rb"(?i)end\s*solid", tail) else False if len(vertices) else None
        return words.numbers(vertices[:, None] + [1, 2, 3]), ends, is_ended

    with path.open("rb") as file:
        parts, ends, endings = zip(*in_parallel(parse, blocks(file)), strict=True)
    if not [False, *(ending for ending in endings if ending is not None)][-1]:
        raise ValueError("it is truncated: no 'endsolid' follows its last facet. If it is whole, add one")
    vertices, befores = np.concatenate(parts), np.cumsum([0, *map(len, parts)])
    sizes = np.diff(np.concatenate([*map(np.add, ends, befores)]), prepend=0)
    if sizes.sum() != len(vertices) or sizes.min(initial=3) < 3:
        raise ValueError(f"its {len(sizes):,} facets have {len(vertices):,} vertices, not three each")
    corners = np.arange(len(vertices))
    yield Mesh(vertices, corners[meshes.triangulate(vertices, corners, sizes)[0]].reshape(-1, 3))
