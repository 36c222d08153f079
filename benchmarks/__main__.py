"""Run the benchmarks on the default device, and rewrite the tables of docs/performance.md.

    python -m benchmarks                 all of them
    python -m benchmarks rays queries    some
    python -m benchmarks --write         none: only rewrite the page from benchmarks/results/
    python -m benchmarks --show rays     none: print the stored results in full, with their methods

Results are kept for a CPU and for a GPU, so a run replaces only those of its own kind of device.
"""

import subprocess
import sys
from pathlib import Path

from benchmarks.page import rewritten
from benchmarks.report import stored_results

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


def main(arguments: list[str]) -> None:
    if "--show" in arguments:
        for result in stored_results():
            if result.name in arguments or arguments == ["--show"]:
                result.show()
        return
    if unknown := set(arguments) - {*NAMES, "--write"}:
        sys.exit(f"no benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    names = [name for name in arguments or NAMES if name != "--write"]
    failed = [
        name for name in names if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
    ]
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8"), stored_results()), encoding="utf-8")
    if failed:
        sys.exit(f"failed, and left as they were: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
