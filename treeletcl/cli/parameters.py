"""From a function's annotations to a command line.

Typer does the same, but loading it takes longer than all the rest of a short command.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

import click

from treeletcl.files.addresses import Location, as_location


def _location(text: str) -> Location:
    try:
        return as_location(text)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _local_path(text: str | Path) -> Path:
    if not isinstance(path := _location(str(text)), Path):
        raise click.UsageError(f"{path} is on a server, and this takes a local file")
    return path


_CONVERTERS: dict[Any, Callable[[Any], Location]] = {Location: _location, Path: _local_path}


class _Declared(NamedTuple):
    text: str
    metavar: str | None
    names: tuple[str, ...] | None


def argument(text: str, metavar: str) -> _Declared:
    """Declare a positional argument, in ``Annotated``."""
    return _Declared(text, metavar, None)


def option(text: str, metavar: str | None = None, *names: str) -> _Declared:
    """Declare an option, in ``Annotated``. A bool is a flag, a list repeats, a tuple takes several values."""
    return _Declared(text, metavar, names)


class Command(click.Command):
    """A function whose parameters are all declared. Its docstring is the help."""

    def __init__(self, function: Callable[..., None], epilog: str) -> None:
        self._arguments: list[tuple[str, str]] = []
        text = inspect.getdoc(function) or ""
        super().__init__(
            function.__name__,
            callback=function,
            params=list(map(self._parameter, inspect.signature(function).parameters.values())),
            help=text,
            short_help=text.partition(".")[0] + ".",
            epilog=epilog,
        )

    def _parameter(self, parameter: inspect.Parameter) -> click.Parameter:
        kind, (text, metavar, names) = get_args(parameter.annotation)
        if isinstance(kind, UnionType) and kind != Location:
            kind, _ = get_args(kind)
        if is_list := get_origin(kind) is list:
            (kind,) = get_args(kind)
        kind = _CONVERTERS.get(kind) or get_args(kind) or kind
        if names is None:
            self._arguments.append((metavar, text))
            return click.Argument(
                [parameter.name], True, type=kind, nargs=-1 if is_list else 1, metavar=metavar
            )
        default: dict[str, Any] = (
            {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
        )
        return click.Option(
            [*(names or [f"--{parameter.name.replace('_', '-')}"]), parameter.name],
            show_default=True,
            is_flag=kind is bool or None,
            multiple=is_list,
            type=None if kind is bool else kind,
            help=text,
            metavar=metavar,
            **default,
        )

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self._arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(self._arguments)
        super().format_options(ctx, formatter)
