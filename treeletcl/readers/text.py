"""Clouds as text: XYZ, CSV and PTS, with or without a header, in any column order.

Arrow parses a block at a time. A block that it refuses is read line by line, which copes with comments,
ragged rows and thousands separators, and can name a faulty line.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from treeletcl.arrays.types import Array, Float64s
from treeletcl.data.crs import System, is_known
from treeletcl.process.threads import in_parallel
from treeletcl.readers.clouds import Cloud, RawPoints, inexact
from treeletcl.readers.columns import Columns, check_guessed_color
from treeletcl.readers.esri_grid import read_grid
from treeletcl.readers.reading import Reading, Request
from treeletcl.readers.text_layout import (
    COMMENT,
    LONG_INTEGER,
    SAMPLE_BYTES,
    TextLayout,
    filled_width,
    find_layout,
    grid_header,
    is_count,
    note_start,
    number,
    records,
    split,
)
from treeletcl.readers.words import Words, blocks

_TOTALS = re.compile(r"(?:(?:grand |sub)?totals?|sum|average):?", re.I)
_MAY_BE_TOTALS = re.compile(rb'(?:^|[\r\n])[;\t|, "]{0,40}' + _TOTALS.pattern.encode(), re.I)


def read(path: Path, request: Request) -> Reading:
    with path.open("rb") as file:
        head = file.read(SAMPLE_BYTES)
    crs = _crs_beside(path)
    if grid := grid_header(head):
        return read_grid(path, request, *grid, System(crs))
    is_pts = path.suffix.lower() == ".pts"
    layout = find_layout(head, request.columns, is_pts=is_pts)
    columns = Columns.named(layout.names, request)
    count = layout.count if is_pts else None
    has_tails = bool(request.columns)

    def parse(item: tuple[int, bytes]) -> RawPoints:
        start, block = item
        table, skipped_count = _parse_block(block, layout, columns, has_tails), 0
        if table is None:
            table, skipped_count = _parse_lines(path, start, block, layout, columns, has_tails)
        batch = columns.batch(table)
        if layout.is_guessed:
            check_guessed_color(batch)
        attributes = {name: _narrowed(values) for name, values in batch.attributes.items()}
        return replace(batch, attributes=attributes, skipped_count=skipped_count)

    def batches(_: int) -> Iterator[RawPoints]:
        found = 0
        for batch in in_parallel(parse, _blocks(path, layout.start)):
            found += len(batch.positions)
            yield batch
        if count and found < count:
            raise ValueError(f"it is truncated: it declares {count:,} points and holds {found:,}")

    cloud = Cloud(batches, request, slow=True, varying=request.attributes)
    return cloud.reading(count, columns.system.assuming(crs))


def _crs_beside(path: Path) -> str | None:
    """Return the system in the ``.prj`` file that GIS programs write beside a text file."""
    files = [file for suffix in (".prj", ".PRJ") if (file := path.with_suffix(suffix)).is_file()]
    return next(filter(is_known, (file.read_text("utf-8-sig", "replace") for file in files)), None)


def _narrowed(values: Array) -> Array:
    """Return floats as int64 if all are whole."""
    is_whole = values.dtype.kind == "f" and ((np.floor(values) == values) & (np.abs(values) <= 2**53)).all()
    return values.astype(np.int64) if is_whole else values


def _blocks(path: Path, start: int) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole lines from `start` on, each with its offset."""
    with path.open("rb") as file:
        file.seek(start)
        for block in blocks(file):
            yield start, block
            start += len(block)


def _parse_block(
    block: bytes, layout: TextLayout, columns: Columns, has_tails: bool
) -> dict[int, Array] | None:
    """Return the used columns, quickly, or None unless every line is a plain point.

    With `has_tails`, the user named the first columns, and anything may follow them on a line.
    """
    used, attributes = columns.used, set(columns.attributes.values())
    # Arrow never looks at a first column that is not used, where a comment or a row of totals would show.
    if used[0] and (
        _MAY_BE_TOTALS.search(block[-1024:])
        or (b"o" in block and b"otal" in block)
        or (b"#" in block and b"\n#" in b"\n" + block)
    ):
        return None
    table = _parse_table(block, layout, used, layout.long_columns & attributes)
    if table is None and has_tails and layout.separator == " " and not any(mark in block for mark in b'"#%/'):
        words = Words(block)
        with suppress(ValueError):
            if words.counts.min(initial=used[-1] + 1) > used[-1]:
                table = {column: words.numbers(words.firsts + column) for column in used}
    for values in (table[column] for column in attributes) if table else ():
        if values.dtype.kind == "f" and (((sizes := np.abs(values)) >= 2**53) & (sizes <= 2**64)).any():
            return None
    return table


def _parse_table(
    block: bytes, layout: TextLayout, used: list[int], integers: frozenset[int]
) -> dict[int, Array] | None:
    """Return the used columns as Arrow's CSV reader parses them, or None if it can't."""
    types = {str(column): pa.int64() if column in integers else pa.float64() for column in used}
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(Words(block).single_spaced() if layout.padded else block),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=2 * len(block), column_names=list(map(str, range(layout.width)))
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.separator),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                decimal_point=layout.decimal or ".",
                null_values=["NA", "N/A", "#N/A", "NULL", *([] if layout.separator == " " else [""])],
            ),
        )
    except pa.ArrowException:
        return None
    if not len(table) or any(table[str(column)].null_count for column in integers):
        return None
    arrays = [column.chunk(0) for column in table.combine_chunks().columns]
    values = list(map(_with_nan, arrays))
    if all(array.null_count for array in arrays) and np.isnan(values).all(axis=0).any():
        return None  # A row without any value may be a blank one, which is no point.
    return dict(zip(used, values, strict=True))


def _with_nan(column: Any) -> Array:
    """Return an Arrow column as an array, with NaN for its nulls."""
    validity, data = column.buffers()
    values = np.frombuffer(data, np.int64 if column.type == pa.int64() else np.float64, len(column))
    if not column.null_count:
        return values
    return np.where(
        np.unpackbits(np.frombuffer(validity, np.uint8), count=len(column), bitorder="little"), values, np.nan
    )


def _parse_lines(
    path: Path, start: int, block: bytes, layout: TextLayout, columns: Columns, has_tails: bool
) -> tuple[dict[int, Array], int]:
    """Parse a block line by line. Return the used columns, and the number of rows that were skipped.

    That counts only rows with three coordinates: totals, and points that are commented out.
    """
    rows, points, skipped_count, used = [], [], 0, columns.used
    # Blanks can't mark an empty token, so between blanks a short row's values may be in the wrong columns.
    least = layout.width if layout.separator == " " else 0
    most = max(layout.width, len(layout.header))
    for raw, line in records(block):
        start += len(raw)
        comment = COMMENT.match(line)
        row = split(line[comment.end() :] if comment else line, layout.separator)
        if comment or (not line[:1].isdigit() and _is_totals(row, layout.decimal)):
            tokens = [row[column] for column in columns.position if column < len(row)]
            skipped_count += (
                sum(bool(token) and number(token, layout.decimal) is not None for token in tokens) == 3
            )
            continue
        if not any(row) or (layout.count is not None and is_count(row)):
            continue
        is_aligned = has_tails or (least <= len(row) and (len(row) <= most or filled_width(row) <= most))
        if len(row) <= used[-1] or not (is_aligned or note_start(row) == layout.note_start):
            fault = f"has {len(row)} columns, and the others have {layout.width}"
            fault += " (columns= or --columns reads the first ones alone)" * (len(row) > used[-1])
        elif None in (point := [number(row[column], layout.decimal) for column in used]):
            fault = f"has {row[used[point.index(None)]][:40]!r} where a number belongs"
        else:
            points.append(point)
            rows.append(row)
            continue
        if any(map(str.isdigit, line)) and row != layout.header:  # Else it is the header again, or a footer.
            raise ValueError(f"line {_line_number(path, start - len(raw))} {fault}: {line[:80]!r}")
    table = dict(zip(used, np.array(points, np.float64).reshape(-1, len(used)).T, strict=True))
    for name, column in columns.attributes.items():
        if (np.abs(table[column]) >= 2**53).any():
            table[column] = _unrounded(name, table[column], [row[column] for row in rows])
    return table, skipped_count


def _is_totals(row: list[str], decimal: str) -> bool:
    """Return whether a row starts with a word such as "Total", and has no other text."""
    if not next(filter(None, row), "")[:1].isalpha():
        return False
    return bool(_TOTALS.fullmatch(" ".join(token for token in row if number(token, decimal) is None)))


def _unrounded(name: str, values: Float64s, tokens: list[str]) -> Array:
    """Return a column as 64-bit integers if float64 has rounded some of its `tokens`."""
    pairs = list(zip(tokens, values.tolist(), strict=True))
    exact = [int(token) if LONG_INTEGER.fullmatch(token) else value for token, value in pairs]
    if all(value % 1 == 0 for value in exact):
        for dtype in np.int64, np.uint64:
            with suppress(OverflowError):
                return np.array(list(map(int, exact)), dtype)
    if rounded := [token for token, value in pairs if LONG_INTEGER.fullmatch(token) and int(token) != value]:
        raise inexact(name, rounded[0])
    return values


def _line_number(path: Path, offset: int) -> int:
    found = 1
    for start, block in _blocks(path, 0):
        if start >= offset:
            break
        found += len(block[: offset - start].splitlines())
    return found
