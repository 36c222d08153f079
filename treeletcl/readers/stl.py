"""STL, binary or ASCII, with the face colours of VisCAM and Materialise files."""

import codecs
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from treeletcl.readers.reading import Reading, Request
from treeletcl.sources import Array, Mesh
from treeletcl.threads import in_parallel

_HEADER_BYTES = 84
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("color", "<u2")])


def read(path: Path, request: Request) -> Reading:
    request.check()
    with path.open("rb") as file:
        head = file.read(512)
    count, size = int.from_bytes(head[80:_HEADER_BYTES], "little"), path.stat().st_size
    spare = size - _HEADER_BYTES - count * _FACET.itemsize
    # Binary files may start with "solid" too, but their count has a zero byte or matches their size.
    is_text = head.removeprefix(codecs.BOM_UTF8).lstrip()[:5].lower() == b"solid" and b"\0" not in head
    if is_text and spare:
        return Reading("mesh", "z", lambda _: _read_ascii(path))
    if spare < 0 or (spare >= _FACET.itemsize and (not count or spare % _FACET.itemsize == 0)):
        raise ValueError(
            f"it is truncated, or is no STL file: {count:,} triangles take {size - spare:,} bytes, "
            f"and it has {size:,}"
        )
    return Reading("mesh", "z", lambda _: _read_binary(path, head[:80], count), count=count)


def _soup(corners: Array, face_color: Array | None = None) -> Mesh:
    vertices = corners.reshape(-1, 3)
    return Mesh(vertices, np.arange(len(vertices)).reshape(-1, 3), face_color=face_color)


def _read_binary(path: Path, header: bytes, count: int) -> Iterator[Mesh]:
    facets = np.fromfile(path, _FACET, count, offset=_HEADER_BYTES)
    yield _soup(facets["corners"], _face_colors(header, facets["color"]))


def _face_colors(header: bytes, words: Array) -> Array | None:
    """Materialise puts red in the low bits and clears the top bit; VisCAM does the opposite of both."""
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

    def parse(block: bytes) -> tuple[Array, int, bytes]:
        words = Words(block)
        is_vertex = words.match(words.firsts, b"vertex")
        if len(faulty := words.firsts[is_vertex & (words.counts != 4)]):
            raise ValueError(f"the line {words.quote(faulty[0])} does not have three numbers")
        facets = int(words.match(words.firsts, b"endloop").sum())
        last = words.line(words.firsts[-1]) if len(words) else b""
        return words.numbers(words.firsts[is_vertex, None] + [1, 2, 3]), facets, last

    with path.open("rb") as file:
        corners, facets, last_lines = zip(*in_parallel(parse, blocks(file)), strict=True)
    vertices = np.concatenate(corners)
    if not [b"", *filter(None, last_lines)][-1].lower().replace(b" ", b"").startswith(b"endsolid"):
        raise ValueError("it is truncated: the last line is not 'endsolid'")
    if len(vertices) != 3 * sum(facets):
        raise ValueError(f"its {sum(facets):,} facets have {len(vertices):,} vertices, not three each")
    yield _soup(vertices)
