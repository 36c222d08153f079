"""The ``treeletcl`` command. Each module here is one command, and imports its work only when it runs."""

import sys

import typer

from treeletcl.cli import build, compact, devices, export
from treeletcl.errors import TreeletError

app = typer.Typer(
    help="Build, inspect and render sparse voxel scenes larger than device memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(epilog=build.EXAMPLES)(build.build)
app.command(epilog=compact.EXAMPLES)(compact.compact)
app.command(epilog=export.EXAMPLES)(export.export)
app.command()(devices.devices)


@app.callback()
def _commands() -> None:
    pass


def main() -> None:
    """Run a command. A user's mistake ends in one line, not a traceback."""
    try:
        app(prog_name="treeletcl")
    except (TreeletError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
