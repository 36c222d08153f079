"""The PLY container: a header, then elements whose rows hold scalars and lists."""

import codecs
import functools
import itertools
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treeletcl.arrays.groups import ranges
from treeletcl.arrays.types import Array, Int64s
from treeletcl.process.threads import in_parallel
from treeletcl.readers.reading import read_span

MAX_HEADER_BYTES = 1 << 20
TYPES = dict(
    zip(["char", "uchar", "short", "ushort", "int", "uint", "float", "double"], "bBhHiIfd", strict=True)
)

_USUAL_HEADER_BYTES = 1 << 13
_WINDOW_BYTES = 4 << 20
_MOST_MIXED_ROWS = 1 << 15
_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_SIZED_TYPE = re.compile(r"u?int(8|16|32|64)|float(16|32|64)")
_COMMENT = re.compile(rb"(?<!\S)(?:#|comment\b)[^\r\n]*")

Rows = dict[str, Any]
"""For each property an array; for a list, the pair of each row's length and all the values."""


class Property(NamedTuple):
    """The dtype of a property's values and, if it is a list, that of its length."""

    dtype: np.dtype[Any]
    length_dtype: np.dtype[Any] | None


@dataclass
class Element:
    name: str
    count: int
    properties: dict[str, Property] = field(default_factory=dict)

    @property
    def scalars(self) -> list[str]:
        return [name for name, declared in self.properties.items() if declared.length_dtype is None]


class Ply:
    """A PLY file whose header has been read."""

    def __init__(self, path: Path) -> None:
        self.path, self.format = path, ""
        self.comments: list[str] = []
        self.elements: dict[str, Element] = {}
        with path.open("rb") as file:
            head = file.read(_USUAL_HEADER_BYTES)
            if b"\nend_header\n" not in head:
                head += file.read(MAX_HEADER_BYTES - len(head))
        if head.removeprefix(codecs.BOM_UTF8)[:3].lower() != b"ply":
            raise ValueError("it is not a PLY file, which starts with 'ply'")
        end = re.search(rb"[\r\n][ \t]{0,80}end_header[ \t]*(\r\n|\r|\n|\Z)", head, re.IGNORECASE)
        if not end:
            raise ValueError(f"it is truncated: 'end_header' is not in its first {len(head):,} bytes")
        self.start = end.end()
        for line in head[: end.start()].splitlines()[1:]:
            text = line.decode(errors="replace").strip()
            try:
                self._declare(text)
            except (ValueError, LookupError):
                raise ValueError(f"its header has the faulty line {text[:80]!r}") from None
        if self.format not in _ORDERS:
            raise ValueError(f"its format is {self.format!r}, which is none of {', '.join(_ORDERS)}")
        if b"\n" not in head[: end.start() + 1] and end[1] == b"\r\n":
            self.start -= 1  # Lines end in CR alone, so the LF is data.

    def _declare(self, line: str) -> None:
        """Take one line of the header."""
        keyword, *words = line.split() or [""]
        keyword = keyword.lower()
        if keyword == "format":
            self.format = words[0].lower()
        elif keyword == "element":
            if words[0] in self.elements or not 0 <= int(words[1]) < 2**62:
                raise ValueError(line)
            self.elements[words[0]] = Element(words[0], int(words[1]))
        elif keyword == "property":
            properties = next(reversed(self.elements.values()), Element("", 0)).properties
            is_list = words[0] == "list"
            name = " ".join(words[3 if is_list else 1 :])
            declared = Property(_dtype(words[2 * is_list]), _dtype(words[1]) if is_list else None)
            if not name or name in properties or (is_list and words[1].startswith(("float", "double"))):
                raise ValueError(line)
            properties[name] = declared
        else:
            self.comments.append(line.removeprefix("comment").strip())

    def rows(self, at_once: bool = False) -> Iterator[tuple[str, Rows]]:
        """Yield each element's name with some of its rows, in the file's order.

        With `at_once`, a binary body is read whole, so that an element's rows mostly come in one piece.
        """
        with self.path.open("rb") as file:
            file.seek(self.start)
            body = _TextBody(file, self) if self.format == "ascii" else _Body(file, _ORDERS[self.format])
            if at_once and self.format != "ascii":
                body.window = read_span(self.path, self.start, sys.maxsize)
                file.seek(self.start + len(body.window))
            for element in self.elements.values():
                left = element.count if element.properties else 0
                while left:
                    rows, count = body.take(element, left, element.count - left)
                    left -= count
                    yield element.name, rows
            body.finish()


def _dtype(name: str) -> np.dtype[Any]:
    name = name.lower()
    return np.dtype(name if _SIZED_TYPE.fullmatch(name) else TYPES[name])


def stacked(columns: Sequence[Array]) -> Array:
    """As ``np.stack(columns, axis=1)``, but faster for properties that lie side by side in the file."""
    first = columns[0]
    are_adjacent = all(
        (each.dtype, each.strides, each.ctypes.data)
        == (first.dtype, first.strides, first.ctypes.data + offset)
        for each, offset in zip(columns, itertools.count(0, first.itemsize), strict=False)
    )
    if not are_adjacent:
        return np.stack(columns, axis=1)
    return _packed(as_strided(first, (len(first), len(columns)), (*first.strides, first.itemsize)))


def _packed(rows: Array) -> Array:
    """Return short rows without gaps between them. NumPy copies them fastest if each is one item."""
    return rows if rows.flags.c_contiguous else rows.view(f"V{rows[0].nbytes}").copy().view(rows.dtype)


class _Body:
    """A binary body. `window` is the bytes that have been read and not yet taken.

    Rows with lists have no fixed size. Where all lists are as long as the first row's, as in a mesh of
    triangles, each property is a strided view of the window. Otherwise Python walks the rows to find where
    each starts.
    """

    def __init__(self, file: BinaryIO, order: str) -> None:
        self.file, self.order, self.window = file, order, memoryview(b"")
        self.least_row_bytes, self.most_rows = 0, sys.maxsize

    def stored(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype that the window holds a declared one as."""
        return dtype.newbyteorder(self.order)  # type: ignore[arg-type]

    def more(self) -> bytes:
        """Return the next bytes of the body; none at its end."""
        return self.file.read(max(_WINDOW_BYTES, len(self.window)))

    def convert(self, values: Array, name: str, dtype: np.dtype[Any]) -> Array:
        return values.astype(dtype, copy=False)

    def finish(self) -> None:
        """Refuse data after the last element, unless it is padding or is shorter than a row."""
        rest = bytes(self.window) + self.more()
        if rest.strip(b"\0\t\n\r\x1a ") and len(rest) >= self.least_row_bytes:
            raise ValueError("it holds more data than its header declares")

    def take(self, element: Element, limit: int, done: int) -> tuple[Rows, int]:
        """Return at least one row and at most `limit`, and their number."""
        while not (first := self._walk(element, 1)):
            if not (more := self.more()):
                raise ValueError(
                    f"it is truncated: it declares {element.count:,} of {element.name!r} and holds {done:,}"
                )
            self.window = memoryview(bytes(self.window) + more)
        self.least_row_bytes = min(self.least_row_bytes or _WINDOW_BYTES, int(first[-1]))
        taken = self._take_alike(element, min(limit, self.most_rows), first)
        if not taken:  # Walking is slow, so go on in short stretches, most of which may be alike.
            self.most_rows = _MOST_MIXED_ROWS
        rows, count, size = taken or self._take_mixed(element, min(limit, self.most_rows))
        return self.consume(element, rows, size), count

    def consume(self, element: Element, rows: Rows, size: int) -> Rows:
        """Move the window past the `size` bytes of `rows`, and give those their declared types."""
        self.window = self.window[size:]
        for name, (dtype, length_dtype) in element.properties.items():
            values = self.convert(rows[name] if length_dtype is None else rows[name][1], name, dtype)
            rows[name] = values if length_dtype is None else (rows[name][0], values)
        return rows

    def _walk(self, element: Element, limit: int) -> list[int]:
        """Step through up to `limit` whole rows. Return, flat, each one's list lengths and its end."""
        steps, fixed = [], 0
        for dtype, length_dtype in element.properties.values():
            if length_dtype is None:
                fixed += self.stored(dtype).itemsize
            else:
                code = self.stored(length_dtype).char.replace("l", "q").replace("L", "Q")
                length = struct.Struct(f"{self.order}{fixed}x{code}")
                steps.append((length.unpack_from, length.size, self.stored(dtype).itemsize))
                fixed = 0
        found: list[int] = []
        window, position, end = self.window, 0, len(self.window)
        try:
            for _ in range(limit):
                for unpack, size, item_size in steps:
                    (value,) = unpack(window, position)
                    if not 0 <= value < 2**32 or value % 1:
                        raise ValueError(f"a list of {element.name!r} has the length {value}")
                    found.append(value)
                    position += size + item_size * int(value)
                position += fixed
                if position > end:
                    break
                found.append(position)
        except struct.error:
            pass
        return found[: len(found) - len(found) % (len(steps) + 1)]

    def _take_alike(self, element: Element, limit: int, first: list[int]) -> tuple[Rows, int, int] | None:
        """Return rows as views of the window, their count and bytes; or None if their lists differ.

        `first` is what `_walk` gives for the first row.
        """
        *lengths, stride = map(int, first)
        count = min(limit, len(self.window) // stride)
        rows: Rows = {}
        offset = 0

        def view(dtype: np.dtype[Any], width: int) -> Array:
            nonlocal offset
            dtype = self.stored(dtype)
            start, offset = offset, offset + dtype.itemsize * width
            return np.ndarray((count, width), dtype, self.window, start, (stride, dtype.itemsize))

        for name, (dtype, length_dtype) in element.properties.items():
            if length_dtype is None:
                rows[name] = view(dtype, 1)[:, 0]
                continue
            length = lengths.pop(0)
            if ((sizes := view(length_dtype, 1)[:, 0].copy()) != length).any():
                return None
            rows[name] = sizes, _packed(view(dtype, length)).ravel()
        return rows, count, count * stride

    def _take_mixed(self, element: Element, limit: int) -> tuple[Rows, int, int]:
        """As `_take_alike`, for lists of any lengths."""
        list_count = len(element.properties) - len(element.scalars)
        *lengths, ends = np.array(self._walk(element, limit), np.int64).reshape(-1, list_count + 1).T
        offsets = np.append(0, ends[:-1])
        rows: Rows = {}
        for name, (dtype, length_dtype) in element.properties.items():
            dtype = self.stored(dtype)
            positions = max(len(self.window) - dtype.itemsize + 1, 0)
            at_any_byte: Array = np.ndarray(positions, dtype, self.window, 0, (1,))
            if length_dtype is None:
                rows[name], offsets = at_any_byte[offsets], offsets + dtype.itemsize
            else:
                sizes, offsets = lengths.pop(0), offsets + self.stored(length_dtype).itemsize
                rows[name] = sizes, at_any_byte[ranges(offsets, sizes, dtype.itemsize)]
                offsets = offsets + sizes * dtype.itemsize
        return rows, len(ends), int(ends[-1])


class _TextBody(_Body):
    """An ASCII body, parsed into a binary one in which every value is a float64.

    A line is normally one row, and any values after the declared ones are ignored. Some files wrap a row over
    lines, or put several on one. From the first such row on, line ends are ignored.
    """

    def __init__(self, file: BinaryIO, ply: Ply) -> None:
        from treeletcl.readers.words import Words, blocks

        def parse(block: bytes) -> tuple[bytes, Int64s]:
            words = Words(_COMMENT.sub(b"", block) if b"#" in block or b"m" in block else block)
            return words.numbers(np.arange(len(words))).tobytes(), words.counts

        @functools.cache
        def has_a_line_a_row() -> bool:
            with ply.path.open("rb") as again:
                again.seek(ply.start)
                line_count = sum(len(Words(block).counts) for block in blocks(again))
            return line_count >= sum(element.count for element in ply.elements.values() if element.properties)

        super().__init__(file, "=")
        self.blocks = (pair for pair in in_parallel(parse, blocks(file)) if pair[0])
        self.has_a_line_a_row, self.is_by_line = has_a_line_a_row, True
        self.counts: Int64s = np.empty(0, np.int64)
        """The number of values on each line of the window."""

    def take(self, element: Element, limit: int, done: int) -> tuple[Rows, int]:
        if self.is_by_line:
            self.window = self.window or memoryview(self.more())
            counts, self.counts = self.counts[:limit], self.counts[limit:]
            if self.window and (rows := self._take_lines(element, counts)):
                return self.consume(element, rows, 8 * int(counts.sum())), len(counts)
            self.is_by_line = False
        return super().take(element, limit, done)

    def _take_lines(self, element: Element, counts: Int64s) -> Rows | None:
        """Return a row for each line, of `counts` values; or None if lines and rows differ."""
        values, ends = np.frombuffer(self.window), counts.cumsum()
        if (counts == len(element.scalars)).all() and len(element.scalars) == len(element.properties):
            return dict(zip(element.properties, values[: ends[-1]].reshape(len(counts), -1).T, strict=True))
        positions = ends - counts
        rows: Rows = {}
        for name, declared in element.properties.items():
            if (positions >= ends).any():
                return None
            rows[name], positions = values.take(positions), positions + 1
            if declared.length_dtype is not None:
                sizes = rows[name].astype(np.int64)
                if not ((sizes == rows[name]) & (sizes >= 0) & (sizes <= ends - positions)).all():
                    return None
                rows[name], positions = (sizes, values.take(ranges(positions, sizes))), positions + sizes
        return rows if (positions == ends).all() or self.has_a_line_a_row() else None

    def stored(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(np.float64)

    def more(self) -> bytes:
        data, self.counts = next(self.blocks, (b"", self.counts))
        return data

    def convert(self, values: Array, name: str, dtype: np.dtype[Any]) -> Array:
        if dtype.kind == "f":  # Map coordinates that are declared as float would lose their digits.
            return values
        if name in ("red", "green", "blue", "alpha"):
            values = values.clip(0, np.iinfo(dtype).max)
        with np.errstate(invalid="ignore"):
            converted = values.astype(dtype)
        if len(wrong := values[converted != values]):
            raise ValueError(f"{name!r} is declared as {dtype} and has the value {wrong[0]:g}")
        return converted

    def finish(self) -> None:
        if self.window or self.more():
            raise ValueError("it holds more numbers than its header declares")
