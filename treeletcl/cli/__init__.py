"""The ``treeletcl`` command. Each module here is one command, and imports its work only when it runs."""

import atexit
import gc
import importlib
import io
import os
import signal
import sys
import warnings

import click

from treeletcl import __version__
from treeletcl.errors import TreeletError

COMMANDS = [
    "demo",
    "build",
    "render",
    "view",
    "compact",
    "upgrade",
    "export",
    "info",
    "verify",
    "stress",
    "devices",
]
"""Each is a module here, with a Click command of the same name."""


class _Commands(click.Group):
    """Imports only the command that runs. `commands` holds empty ones, for Click's "Did you mean"."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name)
        command.short_help = f"{command.help}".partition(".")[0] + "."  # Click would cut it to one line.
        return command


@click.group(
    cls=_Commands, commands=list(map(click.Command, COMMANDS)), context_settings={"max_content_width": 120}
)
@click.version_option(__version__, message="treeletcl %(version)s", help="Print the version.")
def app() -> None:
    """Build, inspect and render sparse voxel scenes larger than device memory."""


def main() -> None:
    """Run a command. A user's mistake ends in one line, not a traceback."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # No command needs BLAS's threads, which spin.
    atexit.register(gc.freeze)  # Skips the garbage collection at exit.
    # Exit through `finally` blocks, as for Ctrl-C, so that temporary files go. Under nohup SIGHUP is ignored.
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows has a code page, not Unicode.
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        app(prog_name="treeletcl")
    except (TreeletError, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")
