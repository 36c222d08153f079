"""Tables of results: printed, and kept in benchmarks/results/ for docs/performance.md."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pyopencl as cl

from treeletcl.opencl.device import all_devices, is_cpu

RESULTS = Path(os.environ.get("TREELETCL_RESULTS", Path(__file__).parent / "results"))
SCRATCH = Path(__file__).parents[1] / "build" / "benchmarks"
SAMPLES = Path(os.environ.get("TREELETCL_SAMPLES", Path(__file__).parents[2] / "shared" / "samples"))


Cell = str | float | list[float]  # A list is a range: [lowest, highest].


@dataclass
class Table:
    """One table. `method` says what was timed, and the first column names the rows.

    docs/performance.md merges the CPU's and the GPU's tables that have the same title. It leaves out the
    columns and rows that `omit` names. Given a `summary`, which maps columns to labels, it shows only the
    range of each of those columns; an empty one keeps the table off the page.
    """

    title: str
    method: str
    columns: list[str]
    rows: list[list[Cell]] = field(default_factory=list)
    omit: list[str] = field(default_factory=list)
    summary: dict[str, str] | None = None

    @staticmethod
    def text(cell: Cell) -> str:
        if isinstance(cell, list | tuple):
            return "-".join(dict.fromkeys(map(Table.text, cell)))
        return cell if isinstance(cell, str) else f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            return f"| {' | '.join(cells)} |"

        rows = [line([self.text(cell) for cell in row]) for row in self.rows]
        return "\n".join([line(self.columns), line(["---"] * len(self.columns)), *rows])


@dataclass
class Result:
    """The tables of one benchmark on one kind of `device`, "CPU" or "GPU"."""

    name: str
    device: str
    hardware: str
    tables: list[Table]

    def show(self) -> None:
        for table in self.tables:
            print(f"\n{table.title} ({self.hardware})\n\n{table.method}\n\n{table.markdown()}", flush=True)


def stored_results() -> list[Result]:
    """Return the results that `publish` has kept, with the GPU's before the CPU's."""
    results = []
    for device in ("GPU", "CPU"):
        for path in sorted(RESULTS.glob(f"*-{device.lower()}.json")):
            kept = json.loads(path.read_text(encoding="utf-8"))
            tables = [Table(**fields) for fields in kept["tables"]]
            results.append(Result(kept["name"], device, kept["hardware"], tables))
    return results


def median_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """Time `work` after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def best_seconds(work: Callable[[], object]) -> float:
    """Return the best of three runs, or of fewer once they have taken two seconds."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 2:
        times.append(timeit.timeit(work, number=1))
    return min(times)


def resident_mib(status: str | None = None) -> float:
    """Return the peak of this process's resident memory, or that in the text of another's status."""
    return int(re.findall(r"VmHWM:\s*(\d+)", status or Path("/proc/self/status").read_text())[0]) / 1024


def run_command(*arguments: object) -> float:
    """Run ``treeletcl`` in a new process, and return its peak memory in MiB."""
    # The system's own figure for a child would count this process's memory too.
    script = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()));"
        "from treeletcl.cli import main; main()"
    )
    return resident_mib(
        subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], text=True)
    )


def publish(name: str, tables: list[Table], device: cl.Device | None = None) -> None:
    """Print the tables of ``python -m benchmarks.<name>`` and keep them. `device` ran them."""
    device = device or all_devices()[0]
    cores = f"{os.cpu_count()} cores"
    hardware = (
        f"{device.name.strip()}, {cores if is_cpu(device) else 'host with ' + cores}, {device.platform.name}"
    )
    kind = "CPU" if is_cpu(device) else "GPU"
    Result(name, kind, hardware, tables).show()
    RESULTS.mkdir(parents=True, exist_ok=True)
    result = {"name": name, "hardware": hardware, "tables": [asdict(table) for table in tables]}
    path = RESULTS / f"{name}-{kind.lower()}.json"
    path.write_text(json.dumps(result, indent=1, default=float) + "\n", encoding="utf-8")
