"""Clouds as text: XYZ, CSV and PTS, with or without a header, in any column order.

Arrow parses a block at a time. A block that it refuses is read line by line, which copes with comments,
ragged rows and thousands separators, and can name a faulty line.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from treeletcl.readers.clouds import Batch, Cloud
from treeletcl.readers.columns import Columns
from treeletcl.readers.reading import Reading, Request
from treeletcl.readers.text_layout import (
    COMMENT,
    SAMPLE_BYTES,
    Layout,
    filled_width,
    find_layout,
    is_count,
    number,
    records,
    split,
)
from treeletcl.readers.words import Words, blocks
from treeletcl.sources import Array
from treeletcl.threads import in_parallel

_TOTALS = re.compile(rb'(?:^|[\r\n])[;\t|, "]{0,40}(?:(?:grand |sub)?totals?|sum|average):?"?[;\t|, ]', re.I)


def read(path: Path, request: Request) -> Reading:
    is_pts = path.suffix.lower() == ".pts"
    with path.open("rb") as file:
        layout = find_layout(file.read(SAMPLE_BYTES), request.columns, is_pts=is_pts)
    columns = Columns.named(layout.names, request)
    count = layout.count if is_pts else None

    def parse(item: tuple[int, bytes]) -> Batch:
        start, block = item
        values = _parse_block(block, layout, columns.used) or _parse_lines(
            path, start, block, layout, columns.used
        )
        return columns.batch(dict(zip(columns.used, values, strict=True)))

    def batches(_: int) -> Iterator[Batch]:
        found = 0
        for batch in in_parallel(parse, _blocks(path, layout.start)):
            found += len(batch.positions)
            yield batch
        if count and found < count:
            raise ValueError(f"it is truncated: it declares {count:,} points and holds {found:,}")

    return Reading("points", "z", Cloud(batches, slow=True, untyped=request.attributes), count=count)


def _blocks(path: Path, start: int) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        file.seek(start)
        for block in blocks(file):
            yield start, block
            start += len(block)


def _parse_block(block: bytes, layout: Layout, used: list[int]) -> list[Array] | None:
    """Return the `used` columns, or None unless every line is a plain point."""
    # Arrow never looks at a first column that is not used, where a comment or a row of totals would show.
    if used[0] and (_TOTALS.search(block[-1024:]) or (b"#" in block and b"\n#" in b"\n" + block)):
        return None
    names = list(map(str, used))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(Words(block).single_spaced() if layout.padded else block),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=2 * len(block), column_names=list(map(str, range(layout.width)))
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.float64()),
                include_columns=names,
                decimal_point=layout.decimal or ".",
                null_values=["NA", "N/A", "#N/A", "NULL", *([] if layout.separator == " " else [""])],
            ),
        )
    except pa.ArrowException:
        return None
    columns = [column.chunk(0) for column in table.combine_chunks().columns if len(column)]
    values = list(map(_with_nan, columns))
    if all(column.null_count for column in columns) and np.isnan(values).all(axis=0).any():
        return None  # A row without any value may be a blank one, which is no point.
    return values


def _with_nan(column: Any) -> Array:
    validity, data = column.buffers()
    values = np.frombuffer(data, np.float64, len(column))
    if not column.null_count:
        return values
    return np.where(
        np.unpackbits(np.frombuffer(validity, np.uint8), count=len(column), bitorder="little"), values, np.nan
    )


def _parse_lines(path: Path, start: int, block: bytes, layout: Layout, used: list[int]) -> list[Array]:
    points = []
    # Without a separator to mark an empty cell, a row of another width has its values in other columns.
    least = layout.width if layout.separator == " " else used[-1] + 1
    most = max(layout.width, len(layout.header))
    for raw, line in records(block):
        start += len(raw)
        row = split(line, layout.separator)
        if (
            not any(row)
            or COMMENT.match(line)
            or _TOTALS.match(raw)
            or (layout.count is not None and is_count(row))
        ):
            continue
        if len(row) < least or (len(row) > most and filled_width(row) > most):
            fault = f"has {len(row)} columns, and the others have {layout.width}"
        elif None in (point := [number(row[column], layout.decimal) for column in used]):
            fault = f"has {row[used[point.index(None)]][:40]!r} where a number belongs"
        else:
            points.append(point)
            continue
        if any(map(str.isdigit, line)) and row != layout.header:  # Else it is the header again, or a footer.
            raise ValueError(f"line {_line_number(path, start - len(raw))} {fault}: {line[:80]!r}")
    return list(np.array(points, np.float64).reshape(-1, len(used)).T)


def _line_number(path: Path, offset: int) -> int:
    found = 1
    for start, block in _blocks(path, 0):
        if start >= offset:
            break
        found += len(block[: offset - start].splitlines())
    return found
