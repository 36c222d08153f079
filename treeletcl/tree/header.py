"""The header of a scene file: everything but the treelets. It is stored twice, so that a save is atomic."""

import json
import math
import struct
import zlib
from dataclasses import dataclass, fields
from typing import Any, Self

from treeletcl.tree.layout import FILL_STEPS, MAX_DEPTH, Link, choose_treelet_bytes
from treeletcl.tree.schema import Schema

MAGIC = b"\x89TLT\r\n\x1a\n"
VERSION = 2
COPY_BYTES = 4096
DATA_OFFSET = 2 * COPY_BYTES
MAX_PAGES = 2**32 - 1
MAX_INDEX = 2**60

_PREFIX = struct.Struct("<8sII")
_CRC = struct.Struct("<I")

Index = tuple[int, int, int]


class BadHeader(Exception):
    """A copy of the header can't be used. The text completes a sentence that starts with the file's name."""


class NewerHeader(BadHeader):
    """An intact header of a later version."""


@dataclass(frozen=True, kw_only=True)
class Header:
    """One state of a scene.

    The root is a node of level `depth` whose lowest voxel is `corner`. `low` and `high` bound the voxels,
    half-open. Of the file's `page_count` pages, `treelet_count` belong to this state.
    """

    version: int = VERSION
    generation: int = 0
    treelet_bytes: int
    schema: Schema
    origin: tuple[float, float, float] = (0.0, 0.0, 0.0)
    voxel_size: float = 1.0
    up: str = "z"
    depth: int
    corner: Index
    low: Index
    high: Index
    root: Link
    page_count: int
    treelet_count: int
    used_bytes: int
    voxel_count: int

    @property
    def file_bytes(self) -> int:
        """Where the last page ends."""
        return DATA_OFFSET + self.page_count * self.treelet_bytes

    @property
    def fill(self) -> float:
        """The share of the treelets' bytes that isn't padding."""
        return self.used_bytes / (self.treelet_count * self.treelet_bytes)

    def encode(self) -> bytes:
        """Return one copy of the header, as stored."""
        content = {f.name: getattr(self, f.name) for f in fields(self)} | {"schema": self.schema.to_json()}
        del content["version"]
        text = json.dumps(content, separators=(",", ":"), default=lambda number: number.item()).encode()
        body = (_PREFIX.pack(MAGIC, self.version, len(text)) + text).ljust(COPY_BYTES - _CRC.size, b"\0")
        if len(body) + _CRC.size > COPY_BYTES:
            raise ValueError(
                f"the names of the {len(self.schema.attributes)} attributes don't fit in the file's header; "
                "shorten them, or join attributes into one with more columns"
            )
        return body + _CRC.pack(zlib.crc32(body))

    @classmethod
    def decode(cls, copy: bytes) -> Self:
        """Read one stored copy, or raise `BadHeader`."""
        if not copy.startswith(MAGIC):
            raise BadHeader("is not a treeletcl scene; `treeletcl build` makes one from other files")
        if len(copy) < COPY_BYTES:
            raise BadHeader("is truncated within its header")
        _, version, length = _PREFIX.unpack_from(copy)
        if copy[-_CRC.size :] != _CRC.pack(zlib.crc32(copy[: -_CRC.size])):
            newer = f", or has the newer format {version}" if version > VERSION else ""
            raise BadHeader(f"is damaged (its header fails its checksum){newer}")
        if not 1 <= version <= VERSION:
            raise NewerHeader(
                f"has format {version}, and this release reads 1 to {VERSION}; install a newer treeletcl"
            )
        try:
            header = cls(
                **_typed({**json.loads(copy[_PREFIX.size : _PREFIX.size + length]), "version": version})
            )
            header._check()
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, SyntaxError) as error:
            raise BadHeader(f"has a malformed header ({type(error).__name__}: {error})") from error
        return header

    def _check(self) -> None:
        choose_treelet_bytes(self.treelet_bytes, self.schema.value_bytes)
        axes = list(zip(self.corner, self.low, self.high, self.origin, strict=True))
        sound = (
            1 <= self.depth <= MAX_DEPTH
            and len(axes) == 3
            and all(
                abs(corner) <= MAX_INDEX
                and corner <= low <= high <= corner + 4**self.depth
                and math.isfinite(abs(at) + max(-low, high, high - low) * self.voxel_size)
                for corner, low, high, at in axes
            )
            and 0 < self.voxel_size < math.inf
            and self.up in ("x", "y", "z")
            and 0 <= self.root.page < self.page_count <= MAX_PAGES
            and 0 <= self.root.checksum < 2**32
            and self.root.entry_count == 1
            and 0 <= self.root.fill <= FILL_STEPS
            and 0 <= self.generation < 2**63
            and 0 < self.treelet_count <= self.page_count
            and 0 < self.used_bytes <= self.treelet_count * self.treelet_bytes
            and 0 <= self.voxel_count <= 64**self.depth
        )
        if not sound:
            raise ValueError("its figures are out of range")


def _typed(content: Any) -> dict[str, Any]:
    special = {
        "schema": Schema.from_json(content["schema"]),
        "origin": tuple(map(float, content["origin"])),
        "voxel_size": float(content["voxel_size"]),
        "up": content["up"],
        "root": Link(*map(int, content["root"])),
    } | {name: tuple(map(int, content[name])) for name in ("corner", "low", "high")}
    return {f.name: special[f.name] if f.name in special else int(content[f.name]) for f in fields(Header)}
