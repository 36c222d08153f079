"""Clouds as text: XYZ, CSV and PTS, with or without a header, in any column order.

The first lines settle the layout. Arrow then parses a block at a time. A block that it refuses is read
line by line, which copes with comments, blanks and thousands separators, and can name a faulty line.
"""

import codecs
import csv
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from treeletcl.readers.clouds import Batch, Cloud
from treeletcl.readers.columns import UNIT, Columns, find_triple, given_names, guess_names
from treeletcl.readers.reading import Reading, Request
from treeletcl.readers.words import Words, blocks, in_parallel
from treeletcl.sources import Array

_SAMPLE_BYTES = 1 << 18
_SAMPLE_LINES = 400
_SEPARATORS = (";", "\t", "|", ",", " ")
_NUMBER = re.compile(r"[-+\u2212]?(?:[.,]?\d[\d.,'\u2019 \xa0\u202f]*(?:e[-+]?\d+)?|nan|inf|infinity)", re.I)
_MISSING = re.compile(r"|-|#?n/?a|null|none|-?1\.#(?:qnan|ind|inf)0*|-?nan\(ind\)", re.I)
_COMMENT = re.compile(r"""\s*"?(?:#(?!N/A)|//|%)""")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,'\u2019 \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d*)?")


@dataclass(frozen=True)
class _Layout:
    separator: str
    decimal: str
    width: int
    padded: bool
    """Whether runs of blanks separate the columns."""
    counted: bool
    """Whether a line with the number of points precedes them."""
    header: list[str]


def read(path: Path, request: Request) -> Reading:
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
    if b"\0" in head:
        raise ValueError("it is not ASCII or UTF-8 text; if it is UTF-16 ('Unicode'), save it as UTF-8")
    raw_lines = head.splitlines(keepends=True)[: -1 if len(head) == _SAMPLE_BYTES else None][:_SAMPLE_LINES]
    lines = [line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in raw_lines]
    separator = max(_SEPARATORS, key=lambda s: sum(_score(_split(line, s)) for line in lines[:100]))
    rows = [_split(line, separator) for line in lines]
    first, header = _find_start(lines, rows, separator)
    data = [row for line, row in zip(lines[first:], rows[first:], strict=True) if _is_data(line, row)]
    width = Counter(map(len, data)).most_common(1)[0][0] if data else len(header)
    counts = [int(row[0]) for row in rows[:first] if _is_count(row)]
    count = counts[-1] if counts and path.suffix.lower() == ".pts" else None
    padded = separator == " " and any(line != " ".join(line.split()) for line in lines[first:])
    layout = _Layout(separator, _find_decimal(data, separator), width, padded, bool(counts), header)

    if request.columns:
        names = given_names(request.columns, width)
    elif header and (find_triple(header) or width > 3):
        names = header
        if len(_trimmed(header)) > width or any(len(_trimmed(row)) > len(header) for row in data[:1]):
            raise ValueError(
                f"its header names {len(header)} columns, and line {first + 1} has {len(rows[first])}; "
                "correct that, or name the columns in order with columns= (--columns)"
            )
    else:
        sample = [[_number_or_nan(cell, layout.decimal) for cell in row] for row in data if len(row) == width]
        names = guess_names(np.array(sample).reshape(-1, width), is_pts=path.suffix.lower() == ".pts")
    columns = Columns.named(names, request)
    start = sum(map(len, raw_lines[:first])) or len(head) - len(head.removeprefix(codecs.BOM_UTF8))

    def batches(_: int) -> Iterator[Batch]:
        found = 0
        for batch in in_parallel(lambda item: _parse(path, *item, layout, columns), _blocks(path, start)):
            found += len(batch.positions)
            yield batch
        if count and found < count:
            raise ValueError(f"it is truncated: it declares {count:,} points and holds {found:,}")

    return Reading("points", "z", Cloud(batches, slow=True, untyped=request.attributes), count=count)


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split() if separator == " " else [cell.strip() for cell in line.split(separator)]
    line = " ".join(line.split()) if separator == " " else line
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((i + 1 for i, cell in enumerate(row) if cell), default=0)]


def _number_count(row: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in row)


def _score(row: list[str]) -> int:
    count = _number_count(row)
    return count if count >= 3 else 0


def _is_data(line: str, row: list[str]) -> bool:
    return _number_count(row) >= 3 and not _COMMENT.match(line)


def _is_count(row: list[str]) -> bool:
    return len(_trimmed(row)) == 1 and bool(re.fullmatch(r"\d{1,18}", row[0]))


def _find_start(lines: list[str], rows: list[list[str]], separator: str) -> tuple[int, list[str]]:
    """Return the number of lines before the points, and the names of the columns, if a line gives them."""
    data = [i for i, line in enumerate(lines) if _is_data(line, rows[i])]
    first = data[0] if data else len(lines)
    width = len(rows[first]) if data else 0
    header: list[str] = []
    for i in reversed(range(first)):
        text = UNIT.sub("", lines[i]).lstrip("#/% ")
        names = _split(text, separator)
        names = names if len(names) >= 3 else re.split(r"\s*[,;]\s*|\s+", text.strip())
        is_comment = _COMMENT.match(lines[i])
        if find_triple(names) and not (is_comment and data and len(_trimmed(names)) > width):
            return first, names
        if not is_comment and _is_damaged_point(rows[i], width):
            first = i
        elif not is_comment and len(rows[i]) == width and all(rows[i][1:]) and separator != " ":
            header = header or rows[i]
    if not data:
        raise ValueError("it is not a cloud as text: none of its first lines has three numbers")
    return first, header


def _is_damaged_point(row: list[str], width: int) -> bool:
    count = _number_count(row)
    return count >= 2 and (len(row) == width or count == len(row))


def _find_decimal(rows: list[list[str]], separator: str) -> str:
    """Return the decimal mark, from the first number that can be read in only one way."""
    doubtful = ""
    for cell in (cell for row in rows for cell in row if _NUMBER.fullmatch(cell)):
        marks, grouped = re.findall("[.,]", cell), _GROUPED.fullmatch(cell)
        if len(marks) > 1 and grouped:
            return grouped[2] or ("," if grouped[1] == "." else ".")
        if len(marks) == 1 and not (grouped and grouped[1] == marks[0]):
            return str(marks[0])
        if marks == [","]:
            doubtful = cell
    if doubtful and (separator != ";" or any("." in cell for row in rows for cell in row)):
        raise ValueError(
            f"the comma in {doubtful!r} could mark decimals or thousands; "
            "save it with decimal points and without thousands separators"
        )
    return "," if doubtful else "."


def _number(cell: str, decimal: str) -> float:
    if decimal == "." and "_" not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    if _MISSING.fullmatch(cell):
        return math.nan
    cell = cell.replace("\u2212", "-")
    if (grouped := _GROUPED.fullmatch(cell)) and grouped[1] != decimal:
        cell = cell.replace(grouped[1], "")
    if not _NUMBER.fullmatch(cell):
        raise ValueError(cell)
    return float(cell.replace(decimal, "."))


def _number_or_nan(cell: str, decimal: str) -> float:
    try:
        return _number(cell, decimal)
    except ValueError:
        return math.nan


def _blocks(path: Path, start: int) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        file.seek(start)
        for block in blocks(file):
            yield start, block
            start += len(block)


def _parse(path: Path, start: int, block: bytes, layout: _Layout, columns: Columns) -> Batch:
    used = [str(column) for column in columns.used]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(Words(block).single_spaced() if layout.padded else block),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=2 * len(block), column_names=list(map(str, range(layout.width)))
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(used, pa.float64()),
                include_columns=used,
                decimal_point=layout.decimal,
                null_values=[],
            ),
        )
        values = [np.from_dlpack(column.chunk(0)) for column in table.combine_chunks().columns]
    except (pa.ArrowInvalid, pa.ArrowKeyError, IndexError):
        values = list(_parse_lines(path, start, block, layout, columns).T)
    return columns.batch(dict(zip(columns.used, values, strict=True)))


def _parse_lines(path: Path, start: int, block: bytes, layout: _Layout, columns: Columns) -> Array:
    rows, used = [], columns.used
    for number, raw in enumerate(block.splitlines(), 1):
        line = raw.decode("utf-8-sig", "replace")
        row = _split(line.split(" #")[0] if layout.separator == " " else line, layout.separator)
        if not any(row) or _COMMENT.match(line) or (layout.counted and _is_count(row)):
            continue
        # Without a separator to mark an empty cell, a row of another width has its values in other columns.
        too_few = len(row) <= (layout.width - 1 if layout.separator == " " else used[-1])
        if too_few or (
            len(row) > layout.width and len(_trimmed(row)) > max(layout.width, len(layout.header))
        ):
            fault = f"has {len(row)} columns, and the others have {layout.width}"
        else:
            try:
                rows.append([_number(row[column], layout.decimal) for column in used])
                continue
            except ValueError:
                cell = next(row[i] for i in used if _is_text(row[i], layout.decimal))
                fault = f"has {cell[:40]!r} where a number belongs"
        if any(map(str.isdigit, line)) and row != layout.header:  # Else it is a header again, or a footer.
            raise ValueError(f"line {_lines_before(path, start) + number} {fault}: {line[:80]!r}")
    return np.array(rows).reshape(-1, len(used))


def _is_text(cell: str, decimal: str) -> bool:
    try:
        _number(cell, decimal)
    except ValueError:
        return True
    return False


def _lines_before(path: Path, start: int) -> int:
    count = 0
    for offset, block in _blocks(path, 0):
        if offset >= start:
            break
        count += len(block[: start - offset].splitlines())
    return count
