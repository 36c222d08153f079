"""How a table is written as text, told from its first lines: separator, decimal mark, header."""

import codecs
import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from treeletcl.data.merge_rules import UNIT
from treeletcl.readers.columns import find_color, find_triple, given_names, guess_names, is_axis, unit_of

SAMPLE_BYTES = 1 << 18
LONG_INTEGER = re.compile(r"[-+]?\d{16,20}", re.ASCII)
"""A number that float64 may round."""
COMMENT = re.compile(r'\s*"?(?:#(?!N/A|[A-Z/0]+[!?])|//|%)')  # A spreadsheet's #DIV/0! is no comment.

_SAMPLE_LINES = 400
_MAX_TOKEN_LINES = 64
_SEPARATORS = (";", "\t", "|", ",", " ")
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,'\u2019 \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d*)?")
_UNGROUPED = re.compile(
    r"[-+\u2212]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A
)
_PLAIN = re.compile(r"-?\d+(?:\.\d*)?", re.ASCII)
_MISSING = re.compile(r"|-|#?n/?a|null|none|-?1\.#(?:qnan|ind|inf)0*|-?nan\(ind\)", re.I)
_OPEN_QUOTE = re.compile(rb'(?:^|[;\t|, ])"(?:[^"]|"")*$')
_GRID_ENTRY = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(ncols|nrows|[xy]ll(?:corner|center)|cellsize|d[xy]|nodata_value)[ \t]+(\S+)", re.I
)
_OTHER_GRID = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(?:DSAA\s|(?:(?:proj|zone|north|south|east|west)\s*:[^:\r\n]*[\r\n]\s*){0,6}"
    rb"(?:rows|cols)\s*:\s*\d+\s+(?:rows|cols)\s*:)",
    re.I,
)
_SPACED_UNIT = re.compile(f" {{0,8}}(?:{UNIT.pattern})")


class _NoPointsError(ValueError):
    pass


def grid_header(head: bytes) -> tuple[dict[str, bytes], int] | None:
    """Return the keys and values at the start of a file and where they end, if it is an Esri grid."""
    entries, end = {}, 0
    while entry := _GRID_ENTRY.match(head, end):
        entries[entry[1].lower().decode()], end = entry[2], entry.end()
    return (entries, end) if entries.keys() & {"ncols", "nrows"} else None


def records(data: bytes) -> Iterator[tuple[bytes, str]]:
    """Yield each line as it is stored and as text. A quoted token may run over several lines."""
    lines = data.splitlines(keepends=True)
    start = 0
    while start < len(lines):
        end = start + 1
        if lines[start].count(b'"') % 2 and _OPEN_QUOTE.search(lines[start]):
            later = range(end, min(end + _MAX_TOKEN_LINES, len(lines)))
            closing = next((i for i in later if lines[i].count(b'"') % 2), start)
            end = end if COMMENT.match(lines[start].decode(errors="replace")) else closing + 1
        raw, start = b"".join(lines[start:end]), end
        yield raw, raw.decode(errors="replace").lstrip("\ufeff").rstrip("\r\n\x1a")


def split(line: str, separator: str) -> list[str]:
    """Return a line's tokens. A space for `separator` means any run of blanks."""
    if '"' not in line:
        if separator == " ":
            return line.split(" #")[0].split()
        return [token.strip() for token in line.split(separator)]
    line = " ".join(line.split()) if separator == " " else line
    try:
        return [
            token.strip() for token in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error:
        return [line]


def filled_width(row: list[str]) -> int:
    """Return the number of tokens, without the empty ones at the end."""
    return max((i + 1 for i, token in enumerate(row) if token), default=0)


def note_start(row: list[str]) -> int:
    """Return where free text starts after a point's numbers, or else the number of tokens."""
    numbers = 0
    for i, token in enumerate(row):
        if _is_number(token) or _MISSING.fullmatch(token):
            numbers += 1
        elif numbers >= 3:
            return i
    return len(row)


def is_count(row: list[str]) -> bool:
    """Return whether a row is one whole number, as PTS puts before each scan."""
    return filled_width(row) == 1 and bool(re.fullmatch(r"\d{1,18}", row[0]))


def number(token: str, decimal: str) -> float | None:
    """Return a token's value, NaN for a missing one, and None for text."""
    if decimal != "," and _PLAIN.fullmatch(token):
        return float(token)
    if _MISSING.fullmatch(token):
        return math.nan
    if decimal and (grouped := _GROUPED.fullmatch(token)) and grouped[1] != decimal:
        token = token.replace(grouped[1], "")
    token = token.replace(decimal or ".", ".").replace("\u2212", "-")
    try:
        return float(token) if _UNGROUPED.fullmatch(token) else None
    except ValueError:
        return None


@dataclass(frozen=True)
class TextLayout:
    """How a text file lays out its points."""

    start: int
    """The offset of the first point."""
    separator: str
    decimal: str
    """Empty if the first lines hold only whole numbers."""
    width: int
    padded: bool
    """Whether runs of blanks separate the columns."""
    count: int | None
    """The number on a line of its own before the points."""
    header: list[str]
    names: list[str]
    is_guessed: bool
    note_start: int
    """Where most rows end or go on with free text, which may hold separators."""
    long_columns: frozenset[int]
    """The columns that start with integers too long for float64."""


def find_layout(head: bytes, columns: str | None, *, is_pts: bool) -> TextLayout:
    """Work out a file's layout from its first SAMPLE_BYTES. `columns` is the user's names for them."""
    if head.count(b"\0") > len(head) // 1000 + 1 or head.startswith(
        (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    ):
        raise ValueError("it is not ASCII or UTF-8 text; if it is UTF-16 ('Unicode'), save it as UTF-8")
    if _OTHER_GRID.match(head):
        raise ValueError("it is a GRASS or Surfer grid; save it as an Esri ASCII grid, or as x, y and z")
    whole_lines = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1] if len(head) == SAMPLE_BYTES else head
    sample = list(itertools.islice(records(whole_lines), _SAMPLE_LINES))
    lines = [line for _, line in sample]
    uncommented = [line for line in lines if line.strip() and not COMMENT.match(line)]
    present = [separator for separator in _SEPARATORS if separator == " " or separator.encode() in head]
    separator = max(present, key=lambda separator: _fit(uncommented[:100], separator))
    rows = [split(line, separator) for line in lines]
    first, header = _find_start(lines, rows, separator)
    data = [row for line, row in zip(lines[first:], rows[first:], strict=True) if _is_data(line, row)]
    width = Counter(map(len, data)).most_common(1)[0][0] if data else len(header)
    decimal = _find_decimal(data, separator)

    is_guessed = False
    if columns:
        names = given_names(columns, max([width, *map(len, data)]))
    elif header and not _is_numbering(header) and (width > 3 or any(map(is_axis, header))):
        names = _with_units(header, rows[:first])
        if (
            data
            and len(packed := find_color(names) or []) == 1
            and not _is_number("".join(data[0][packed[0] :][:1]))
        ):
            names[packed[0]] = "_"
        if filled_width(header) > width or any(
            min(filled_width(row), note_start(row)) > len(header) for row in data[:1]
        ):
            raise ValueError(
                f"its header names {len(header)} columns, and line {first + 1} has {len(rows[first])}; "
                "correct that, or name the columns in order with columns= (--columns)"
            )
    else:
        values = np.array(
            [[number(token, decimal) for token in row] for row in data if len(row) == width], float
        )
        if header[:1] == [""]:  # The index of a data frame.
            values[:, 0] = np.nan
        names, is_guessed = guess_names(values, is_pts=is_pts), True
    return TextLayout(
        start=sum(len(raw) for raw, _ in sample[:first]),
        separator=separator,
        decimal=decimal,
        width=width,
        padded=separator == " " and any(line != " ".join(line.split()) for line in lines[first:]),
        count=next((int(row[0]) for row in reversed(rows[:first]) if is_count(row)), None),
        header=header,
        names=names,
        is_guessed=is_guessed,
        note_start=Counter(map(note_start, data[:20])).most_common(1)[0][0] if data else width,
        long_columns=frozenset(
            i for row in data[:1] for i, token in enumerate(row) if LONG_INTEGER.fullmatch(token)
        ),
    )


def _with_units(header: list[str], rows: list[list[str]]) -> list[str]:
    """Add to the names the units that one of the `rows` before the points lists."""
    axes = find_triple(header) or []
    for row in reversed(rows):
        units = {i: f"[{row[i].strip('[]()')}]" for i in axes if i < len(row) and not is_axis(row[i])}
        if sum(unit_of(unit) is not None for unit in units.values()) == 3:
            return [name + units.get(i, "") for i, name in enumerate(header)]
    return list(header)


def may_hold_points(head: bytes) -> bool:
    """Return whether a file in a folder is a cloud. One that is ambiguous counts, and so gets its error."""
    try:
        return any(map(is_axis, find_layout(head, None, is_pts=False).names))
    except _NoPointsError:
        return False
    except ValueError:
        return True


def _is_number(token: str) -> bool:
    return bool(_UNGROUPED.fullmatch(token) or _GROUPED.fullmatch(token))


def _is_data(line: str, row: list[str]) -> bool:
    """Whether a line has three numbers, and is no comment."""
    return sum(map(_is_number, row)) >= 3 and not COMMENT.match(line)


def _is_numbering(row: list[str]) -> bool:
    """Whether a row is 0, 1, 2 and so on, the header of a data frame whose columns have no names."""
    tokens = row[1:] if row[:1] == [""] else row
    return tokens == [str(i) for i in range(len(tokens))]


def _fit(lines: list[str], separator: str) -> tuple[int, int]:
    """Score a separator: the lines that it cuts into equally many numbers, then the headers it finds."""

    def is_uncut(token: str) -> bool:
        return not _is_number(token) and len(words := token.split()) > 1 and all(map(_is_number, words))

    rows = [split(line, separator) for line in lines]
    widths = Counter(len(row) for row in rows if _is_data("", row) and not any(map(is_uncut, row)))
    return max(widths.values(), default=0), sum(map(bool, map(find_triple, rows[:8])))


def _joined_unit(unit: re.Match[str]) -> str:
    """Rewrite a unit without blanks and separators, so that it stays in its name's token."""
    return "[" + "_".join(re.findall(r"[\w\xb0]+", unit[0])) + "]"


def _find_start(lines: list[str], rows: list[list[str]], separator: str) -> tuple[int, list[str]]:
    """Return the number of lines before the points, and the columns' names, if a line gives them."""
    data = [i for i, line in enumerate(lines) if _is_data(line, rows[i])]
    if data[1:] and _is_numbering(rows[data[0]]) and re.search(r"\d[.,]\d", " ".join(rows[data[1]])):
        return data[0] + 1, rows[data[0]]
    if data[1:] and find_triple(rows[data[0]]):
        del data[0]
    first = data[0] if data else len(lines)
    width = len(rows[first]) if data else 0
    header: list[str] = []
    for i in reversed(range(first)):
        text = _SPACED_UNIT.sub(_joined_unit, lines[i]).lstrip("#/% ")
        names = split(text, separator)
        names = names if len(names) >= 3 else re.split(r"[,;]\s*|\s+", text.strip())
        is_comment, numbers = COMMENT.match(lines[i]), sum(map(_is_number, rows[i]))
        if find_triple(names) and not (is_comment and data and filled_width(names) > width):
            partial = (
                j for j in range(i + 1, first) if len(rows[j]) == len(names) and any(map(_is_number, rows[j]))
            )
            return next((j for j in partial if not COMMENT.match(lines[j])), first), names
        if is_comment:
            continue
        if numbers >= 2 and len(rows[i]) in (width, numbers):  # A damaged point is no title.
            first = i
        elif len(rows[i]) == width and all(rows[i][1:]) and (separator != " " or any(map(is_axis, rows[i]))):
            header = header or rows[i]
    if not data:
        raise _NoPointsError("it is not a cloud as text: none of its first lines has three numbers")
    return first, header


def _find_decimal(rows: list[list[str]], separator: str) -> str:
    """Return the decimal mark, from the first number that can be read in only one way."""
    doubtful = {}
    for token in (token for row in rows for token in row if _is_number(token)):
        marks, grouped = re.findall("[.,]", token), _GROUPED.fullmatch(token)
        if len(marks) > 1 and grouped:
            return grouped[2] or ("," if grouped[1] == "." else ".")
        if marks and not (grouped and grouped[1] == marks[0]):
            return str(marks[0])
        doubtful.update(dict.fromkeys(marks, token))
    if "," in doubtful and (separator != ";" or "." in doubtful):
        raise ValueError(
            f"the comma in {doubtful[',']!r} could mark decimals or thousands; "
            "save it with decimal points and without thousands separators"
        )
    return "".join(doubtful)
