"""The header of a scene file: everything but the treelets. It is stored twice, so that a save is atomic.

Where the attributes, the coordinate system and the notes don't fit in a copy, they lie in the *annex*: pages
of their own, to which both copies point.
"""

import json
import math
import struct
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

from treeletcl.tree.layout import FILL_STEPS, MAX_DEPTH, Link, choose_treelet_bytes
from treeletcl.tree.schema import Schema
from treeletcl.tree.signature import COPY_BYTES, MAGIC

VERSION = 2
DATA_OFFSET = 2 * COPY_BYTES
MAX_PAGES = 2**32 - 1
MAX_INDEX = 2**60
MAX_ANNEX_BYTES = 1 << 22

_PREFIX = struct.Struct("<8sII")
_CRC = struct.Struct("<I")

_FIXED_KEY_BYTES = 700
"""The most that the keys other than `schema`, `crs` and `notes` take in the text."""
_INLINE_BYTES = COPY_BYTES - _PREFIX.size - _CRC.size - _FIXED_KEY_BYTES
"""Longer metadata goes in the annex."""

Index = tuple[int, int, int]
Notes = tuple[tuple[str, str], ...]


class Annex(NamedTuple):
    """Text that starts at `page`. `checksum` is its CRC-32."""

    page: int
    byte_count: int
    checksum: int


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
    crs: str | None = None
    notes: Notes = ()
    annex: Annex | None = None
    """The annex of the last saved state. `with_annex` brings it up to date."""

    @property
    def file_bytes(self) -> int:
        """Where the last page ends."""
        return DATA_OFFSET + self.page_count * self.treelet_bytes

    @property
    def fill(self) -> float:
        """The share of the treelets' bytes that isn't padding."""
        return self.used_bytes / (self.treelet_count * self.treelet_bytes)

    @property
    def live_page_count(self) -> int:
        """The pages that this state uses: its treelets and its annex."""
        return self.treelet_count + (-(-self.annex.byte_count // self.treelet_bytes) if self.annex else 0)

    def _metadata(self) -> dict[str, Any]:
        optional = {"crs": self.crs, "notes": dict(self.notes)}
        return {"schema": self.schema.to_json()} | {key: value for key, value in optional.items() if value}

    def metadata_text(self) -> bytes:
        """Return the attributes, the coordinate system and the notes as stored, unless they are too long."""
        if len(text := _as_text(self._metadata())) > MAX_ANNEX_BYTES:
            raise ValueError(
                f"the notes, the coordinate system and the attributes' names take {len(text):,} bytes; "
                f"the limit is {MAX_ANNEX_BYTES:,}"
            )
        return text

    def with_annex(self, old: "Header | None" = None) -> tuple[Self, bytes]:
        """Return the header to store, and the pages to add after this one's last.

        `old` is an earlier state in the same file, whose annex is reused if its text is the same.
        """
        text = self.metadata_text()
        if len(text) <= _INLINE_BYTES:
            return replace(self, annex=None), b""
        if old and old.annex and old.metadata_text() == text:
            return replace(self, annex=old.annex), b""
        annex, count = (
            Annex(self.page_count, len(text), zlib.crc32(text)),
            -(-len(text) // self.treelet_bytes),
        )
        header = replace(self, version=VERSION, annex=annex, page_count=self.page_count + count)
        return header, text.ljust(count * self.treelet_bytes, b"\0")

    def encode(self) -> bytes:
        """Return one copy of a header that `with_annex` gave, as stored."""
        content = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _STORED_SEPARATELY}
        text = _as_text(content | ({"annex": self.annex} if self.annex else self._metadata()))
        body = (_PREFIX.pack(MAGIC, self.version, len(text)) + text).ljust(COPY_BYTES - _CRC.size, b"\0")
        assert len(body) + _CRC.size == COPY_BYTES, "long metadata goes in the annex"
        return body + _CRC.pack(zlib.crc32(body))

    @classmethod
    def decode(cls, copy: bytes, read: Callable[[int, int], bytes] = lambda offset, count: b"") -> Self:
        """Read one stored copy, or raise `BadHeader`. Only for an annex does it `read` more of the file."""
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
            content = {**json.loads(copy[_PREFIX.size : _PREFIX.size + length]), "version": version}
            header = cls(**_typed(content | _read_annex(content, read)))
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
            and 0 < self.treelet_count <= self.live_page_count <= self.page_count
            and 0 < self.used_bytes <= self.treelet_count * self.treelet_bytes
            and 0 <= self.voxel_count <= 64**self.depth
        )
        if not sound:
            raise ValueError("its figures are out of range")


_STORED_SEPARATELY = ("version", "schema", "crs", "notes", "annex")


def as_notes(notes: Mapping[str, str]) -> Notes:
    """Return the user's notes as a header holds them."""
    if not isinstance(notes, Mapping):
        raise TypeError(f"notes must be a dict of texts by name, not {type(notes).__name__}")
    for name, text in notes.items():
        if not (isinstance(name, str) and isinstance(text, str)):
            raise TypeError(
                f"notes are texts by name, and {name!r:.80} is {text!r:.80}; use str or json.dumps"
            )
    return tuple(notes.items())


def _as_text(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":"), default=lambda number: number.item()).encode()


def _read_annex(content: dict[str, Any], read: Callable[[int, int], bytes]) -> dict[str, Any]:
    """Return the keys that the annex adds to a copy's content."""
    if "annex" not in content:
        return {"annex": None}
    annex, size = Annex(*map(int, content["annex"])), choose_treelet_bytes(int(content["treelet_bytes"]), 0)
    room = (min(int(content["page_count"]), MAX_PAGES) - annex.page) * size
    if annex.page < 0 or not 0 < annex.byte_count <= min(room, MAX_ANNEX_BYTES):
        raise ValueError("its annex is out of range")
    text = read(DATA_OFFSET + annex.page * size, annex.byte_count)
    if len(text) < annex.byte_count:
        raise BadHeader("is truncated: the annex of its header is gone")
    if zlib.crc32(text) != annex.checksum:
        raise BadHeader("is damaged (the annex of its header fails its checksum)")
    metadata = {"crs": None, "notes": {}, **json.loads(text)}
    return {"annex": annex} | {key: metadata[key] for key in ("schema", "crs", "notes")}


def _typed(content: Any) -> dict[str, Any]:
    """Convert parsed JSON to the arguments of `Header`."""
    if not isinstance(content.get("crs"), str | None):
        raise TypeError("its coordinate system is no text")
    special = {
        "crs": content.get("crs"),
        "notes": as_notes(content.get("notes", {})),
        "annex": content["annex"],
        "schema": Schema.from_json(content["schema"]),
        "origin": tuple(map(float, content["origin"])),
        "voxel_size": float(content["voxel_size"]),
        "up": content["up"],
        "root": Link(*map(int, content["root"])),
    } | {name: tuple(map(int, content[name])) for name in ("corner", "low", "high")}
    return {f.name: special[f.name] if f.name in special else int(content[f.name]) for f in fields(Header)}
