"""The ``treeletcl`` command. Each module here is one command, and imports its work only when it runs."""

import signal
import sys
import warnings
from typing import Annotated

import typer

from treeletcl import __version__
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


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"treeletcl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. A user's mistake ends in one line, not a traceback."""
    # A request to terminate cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        app(prog_name="treeletcl")
    except (TreeletError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")
