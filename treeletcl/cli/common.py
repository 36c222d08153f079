"""Options and output that commands share."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from treeletcl.cli.parameters import argument, option
from treeletcl.display.progress import progress_bar as progress_bar
from treeletcl.files.addresses import Location

SceneArgument = Annotated[Location, argument("A scene file (.tlt), or its URL.", "FILE")]
LocalSceneArgument = Annotated[Path, argument("A scene file (.tlt).", "FILE")]
JsonOption = Annotated[bool, option("Print the report as JSON.", None, "--json")]
DeviceMemoryOption = Annotated[str | None, option("Device memory for the scene, such as 256MiB.", "SIZE")]


def examples(*lines: str) -> str:
    """Return an epilog for ``--help``. The backspace keeps its lines as they are."""
    return "\n  ".join(["\b\nExamples:", *lines])


def print_json(report: Any) -> None:
    """Print a report for programs. NumPy values become numbers and lists; anything else its text."""
    print(json.dumps(report, indent=2, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)))


def print_rows(rows: Mapping[str, object]) -> None:
    """Print a report for people, one aligned line a fact."""
    width = max(map(len, rows))
    for label, value in rows.items():
        print(f"{label:<{width}}  {value}")
