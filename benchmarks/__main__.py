"""Run the benchmarks on the default device, and rewrite the tables and plots of docs/performance.md.

    python -m benchmarks               all of them
    python -m benchmarks rays queries  some
    python -m benchmarks --write       none: only rewrite the page from benchmarks/results/

Results are kept for a CPU and for a GPU, so a run replaces only those of its own kind of device.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.report import RESULTS, Table

NAMES = [
    "rays",
    "queries",
    "searches",
    "flythrough",
    "frames",
    "worlds",
    "pictures",
    "remote",
    "tensors",
    "uploads",
    "stress",
    "building",
    "cores",
    "sizes",
    "formats",
    "editing",
    "calls",
    "soak",
    "treelets",
]
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
SECTION = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def plot(table: Table, hardware: str, path: Path) -> None:
    """Draw a group of bars for each row. Rows differ by orders of magnitude, so each has its own scale."""
    import matplotlib.pyplot as plt

    columns = [table.columns.index(name) for name in table.plot]
    rows = [row for row in table.rows if not isinstance(row[columns[0]], str)]
    figure, axes = plt.subplots(
        figsize=(7, 0.9 + 0.2 * len(rows) * (len(columns) + 0.7)), layout="constrained"
    )
    for place, (name, column) in enumerate(zip(table.plot, columns, strict=True)):
        values = [0 if isinstance(row[column], str) else row[column] for row in rows]
        scales = [max(row[c] for c in columns if not isinstance(row[c], str)) for row in rows]
        heights = [
            index + (place - (len(columns) - 1) / 2) / (len(columns) + 0.7) for index in range(len(rows))
        ]
        widths = [value / scale for value, scale in zip(values, scales, strict=True)]
        bars = axes.barh(heights, widths, 1 / (len(columns) + 0.7), label=name)
        axes.bar_label(bars, [Table.text(value) if value else "" for value in values], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [Table.text(row[0]) for row in rows], fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.12), ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"{table.title.replace('`', '')}: {table.unit}\n{hardware}", fontsize=9)
    figure.legend(loc="outside lower center", ncols=min(len(columns), 3), fontsize=8, frameon=False)
    figure.savefig(path, dpi=90)
    plt.close(figure)


def section(name: str) -> str:
    """The tables of one benchmark. Each method stands once, over the results of both kinds of device."""
    by_title: dict[str, list[str]] = {}
    for path in sorted(RESULTS.glob(f"{name}-*.json"), reverse=True):
        result = json.loads(path.read_text(encoding="utf-8"))
        for index, table in enumerate(Table(**fields) for fields in result["tables"]):
            parts = by_title.setdefault(table.title, [f"### {table.title}"])
            parts += [table.method] * (table.method not in parts) + [
                f"*{result['hardware']}*",
                table.markdown(),
            ]
            if table.plot:
                image = f"plots/{path.stem}-{index}.png"
                plot(table, result["hardware"], PAGE.parent / image)
                parts.append(f"![{table.title}]({image})")
    return "".join(f"\n{part}\n" for parts in by_title.values() for part in parts) + "\n"


def main(arguments: list[str]) -> None:
    if unknown := set(arguments) - {*NAMES, "--write"}:
        sys.exit(f"no benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    names = [name for name in arguments or NAMES if name != "--write"]
    failed = [
        name for name in names if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
    ]
    (PAGE.parent / "plots").mkdir(exist_ok=True)
    for old in PAGE.parent.glob("plots/*.png"):
        old.unlink()
    text = SECTION.sub(
        lambda match: match[1] + section(match[2]) + match[3], PAGE.read_text(encoding="utf-8")
    )
    PAGE.write_text(text, encoding="utf-8")
    if failed:
        sys.exit(f"failed, and left as they were: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
