"""The ``treeletcl`` command. Each module here is one command, and imports its work only when it runs."""

import sys

import typer

from treeletcl.cli import build, compact, demo, devices, export, info, render, stress, verify, view
from treeletcl.errors import TreeletError

app = typer.Typer(
    help="Build, inspect and render sparse voxel scenes larger than device memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(epilog=demo.EXAMPLES)(demo.demo)
app.command(epilog=build.EXAMPLES)(build.build)
app.command(epilog=render.EXAMPLES)(render.render)
app.command(epilog=view.EXAMPLES)(view.view)
app.command(epilog=compact.EXAMPLES)(compact.compact)
app.command(epilog=export.EXAMPLES)(export.export)
app.command(epilog=info.EXAMPLES)(info.info)
app.command(epilog=verify.EXAMPLES)(verify.verify)
app.command(epilog=stress.EXAMPLES)(stress.stress)
app.command(epilog=devices.EXAMPLES)(devices.devices)


def main() -> None:
    """Run a command. A user's mistake ends in one line, not a traceback."""
    try:
        app(prog_name="treeletcl")
    except (TreeletError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
