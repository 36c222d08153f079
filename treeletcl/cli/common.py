"""Options and output that commands share."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from treeletcl.display.progress import progress_bar as progress_bar
from treeletcl.files.addresses import Location, as_location


def location(text: str) -> Location:
    """Convert an argument that is a path or a URL."""
    try:
        return as_location(text)
    except ValueError as error:
        raise click.UsageError(str(error)) from None  # Click would quote the text, credentials included.


def local_path(text: str) -> Path:
    """Convert an argument that must be a path."""
    if not isinstance(path := location(text), Path):
        raise click.UsageError(f"{path} is on a server, and this takes a local file")
    return path


scene_argument = click.argument(
    "path", type=location, metavar="FILE", help="A scene file (.tlt), or its URL."
)
local_scene_argument = click.argument("scene", type=local_path, metavar="FILE", help="A scene file (.tlt).")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
device_memory_option = click.option(
    "--device-memory", metavar="SIZE", help="Device memory for the scene, such as 256MiB."
)


def command(*examples: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a function a command whose help ends in examples. The backspace stops Click rewrapping them."""
    return click.command(
        epilog="\n  ".join(["\b\nExamples:", *examples]), context_settings={"show_default": True}
    )


def print_json(report: Any) -> None:
    """Print a report for programs. NumPy values become numbers and lists; anything else its text."""
    print(json.dumps(report, indent=2, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)))


def print_rows(rows: Mapping[str, object]) -> None:
    """Print a report for people, one aligned line a fact."""
    width = max(map(len, rows))
    for label, value in rows.items():
        print(f"{label:<{width}}  {value}")
