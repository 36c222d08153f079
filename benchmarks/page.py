"""Rewrite the generated parts of docs/performance.md from the stored results.

A generated part stands between ``<!-- NAMES -->`` and ``<!-- end -->``. It holds the whole tables of the
named benchmarks, and then one table with a row for each of their summaries (see `Table`).
``<!-- machines -->`` lists the hardware.
"""

import re
import textwrap
import warnings
from collections import defaultdict

import numpy as np

from benchmarks.report import Cell, Result, Table

PART = re.compile(r"(<!-- ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
LINE_WIDTH = 130


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, LINE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def without_omitted(table: Table) -> Table:
    """Drop the rows and columns that `omit` names, and the columns that are empty."""
    rows = [row for row in table.rows if Table.text(row[0]) not in table.omit]
    kept = [
        index
        for index, name in enumerate(table.columns)
        if name not in table.omit and any(row[index] != "" for row in rows)
    ]
    columns = [table.columns[index] for index in kept]
    return Table(table.title, table.method, columns, [[row[index] for index in kept] for row in rows])


def merged_method(methods: dict[str, str]) -> str:
    """Give the sentences that all devices share once, and then each device's own."""
    sentences = {device: re.split(r"(?<=\.) +", method) for device, method in methods.items()}
    shared = [
        one for one in next(iter(sentences.values())) if all(one in each for each in sentences.values())
    ]
    own = {device: [one for one in each if one not in shared] for device, each in sentences.items()}
    return " ".join([*shared, *(f"{device}: {' '.join(each)}" for device, each in own.items() if each)])


def side_by_side(tables: dict[str, Table], row_names: list[str]) -> tuple[list[str], list[list[Cell]]]:
    """Give each device its own columns. A column that reads the same on both devices stands once."""
    by_name: dict[str, dict[str, list[Cell]]] = defaultdict(dict)
    for device, table in tables.items():
        rows = {Table.text(row[0]): row for row in table.rows}
        for index, name in enumerate(table.columns[1:], 1):
            by_name[name][device] = [Table.text(rows[row][index]) if row in rows else "" for row in row_names]
    first, last = list(tables)
    columns: dict[str, list[Cell]] = {next(iter(tables.values())).columns[0]: list(row_names)}
    columns |= {name: cells[first] for name, cells in by_name.items() if cells.get(first) == cells.get(last)}
    columns |= {
        f"{device}: {name}": by_name[name][device]
        for device, table in tables.items()
        for name in table.columns[1:]
        if name not in columns
    }
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def stacked(tables: dict[str, Table]) -> tuple[list[str], list[list[Cell]]]:
    """Give each device its own rows, under the union of the columns."""
    columns = list(dict.fromkeys(name for table in tables.values() for name in table.columns))
    rows = [
        [device, *(dict(zip(table.columns, row, strict=True)).get(name, "") for name in columns)]
        for device, table in tables.items()
        for row in table.rows
    ]
    return ["Device", *columns], rows


def merged(tables: dict[str, Table]) -> Table:
    """Make one table of the devices' tables: side by side if one has all the other's rows, else stacked."""
    tables = {device: without_omitted(table) for device, table in tables.items()}
    device, first = next(iter(tables.items()))
    if len(tables) == 1:
        title = first.title if device in first.title else f"{first.title}, on the {device}"
        return Table(title, first.method, first.columns, first.rows)
    fewer, more = sorted(([Table.text(row[0]) for row in table.rows] for table in tables.values()), key=len)
    rows_match = set(fewer) <= set(more) and len(set(more)) == len(more)
    method = merged_method({device: table.method for device, table in tables.items()})
    return Table(first.title, method, *(side_by_side(tables, more) if rows_match else stacked(tables)))


def row_name(table: Table, row: list[Cell]) -> str:
    """Return the row's first cell. A bare number gets its column's name, as in "16 slots"."""
    name = Table.text(row[0])
    return f"{name} {table.columns[0]}" if re.fullmatch(r"[\d,.]+", name) else name


def column_range(table: Table, column: str) -> str:
    """List a column's numbers with their rows' names. Of more than three, give the lowest and highest."""
    if column not in table.columns:
        return ""
    index = table.columns.index(column)
    rows = [row for row in table.rows if not isinstance(row[index], str)]
    cells = [(row[index], f" ({row_name(table, row)})" if len(table.rows) > 1 else "") for row in rows]
    if len(cells) <= 3:
        return "; ".join(Table.text(cell) + name for cell, name in cells)
    numbers = sorted((number, name) for cell, name in cells for number in np.ravel(cell))
    return " to ".join(Table.text(number) + name for number, name in (numbers[0], numbers[-1]))


def tables_part(results: list[Result]) -> str:
    by_title: dict[tuple[str, str], dict[str, Table]] = defaultdict(dict)
    for result in results:
        for table in result.tables:
            by_title[result.name, table.title][result.device] = table
    blocks, summaries = [], Table("", "", ["Measurement", "GPU", "CPU", "Benchmark"])
    for (name, _), tables in by_title.items():
        if all(table.summary is None for table in tables.values()):
            table = merged(tables)
            blocks += [wrapped(f"**{table.title}** (`{name}`). {table.method}"), table.markdown()]
        labels = {column: label for each in tables.values() for column, label in (each.summary or {}).items()}
        for column, label in labels.items():
            if all(column not in table.columns for table in tables.values()):
                warnings.warn(f"`{name}` sums up the column {column!r}, which its table lacks", stacklevel=1)
            cells = [
                column_range(tables[device], column) if device in tables else "" for device in ("GPU", "CPU")
            ]
            if any(cells):
                summaries.rows.append([label, *cells, f"`{name}`"])
    if summaries.rows:
        blocks.append(without_omitted(summaries).markdown())
    return "\n\n".join(blocks)


def machines_part(results: list[Result]) -> str:
    """List each machine once. All but the one that ran the most of its kind name their benchmarks."""
    lines = []
    for device in ("GPU", "CPU"):
        names = defaultdict(list)
        for result in results:
            if result.device == device:
                names[result.hardware].append(f"`{result.name}`")
        for rank, hardware in enumerate(sorted(names, key=lambda each: -len(names[each]))):
            users = f" in {', '.join(names[hardware])}" if rank else ""
            lines.append(wrapped(f"- {device}{users}: {hardware}.", "  "))
    return "\n".join(lines)


def rewritten(page: str, results: list[Result]) -> str:
    def part(match: re.Match[str]) -> str:
        chosen = [result for name in match[2].split() for result in results if result.name == name]
        text = machines_part(results) if match[2] == "machines" else tables_part(chosen)
        return f"{match[1]}{text}\n{match[3]}"

    return PART.sub(part, page)
