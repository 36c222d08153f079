"""The ``--where`` option."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from treeletcl.data.filters import Filter

where_option = click.option(
    "--where",
    multiple=True,
    metavar="TEST",
    help="Keep only some voxels; repeat it to narrow them further. NAME=2,6 keeps values of an attribute, "
    "NAME=300..inf a range, NAME!=7,18 all others. box=X0,Y0,Z0,X1,Y1,Z1, sphere=X,Y,Z,RADIUS and "
    "halfspace=X,Y,Z,NX,NY,NZ keep a region; a half-space's normal points to what is cut away.",
)
_REGIONS = {"box": "X0,Y0,Z0,X1,Y1,Z1", "sphere": "X,Y,Z,RADIUS", "halfspace": "X,Y,Z,NX,NY,NZ"}


def parse_where(tests: Sequence[str] | None) -> "Filter | None":
    """Return the filter that keeps what all the tests keep, or None if there are none."""
    where = None
    for text in tests or ():
        try:
            where &= _parse(text)
        except ValueError as error:
            raise ValueError(f"--where {text}: {error}") from None
    return where


def _parse(text: str) -> "Filter":
    from treeletcl.data.filters import Between, Except, Filter
    from treeletcl.data.shapes import Box, HalfSpace, Sphere

    if not (match := re.fullmatch(r"\s*([^<>=]*?[^\s<>=!])\s*(!?=)([^=]+)", text)):
        raise ValueError("write NAME=VALUES or NAME!=VALUES, such as label=2,6 or value=300..inf")
    name, keeps, parts = match[1], match[2] == "=", match[3].split(",")
    if name in _REGIONS:
        if not keeps or len(parts) != _REGIONS[name].count(",") + 1:
            raise ValueError(f"write {name}={_REGIONS[name]}")
        first, rest = list(map(_number, parts[:3])), list(map(_number, parts[3:]))
        shape = Box if name == "box" else HalfSpace
        return Filter(within=Sphere(first, *rest) if name == "sphere" else shape(first, rest))
    ends = [part.partition("..") for part in parts]
    ranges = [
        Between(_number(low or "-inf"), _number(high or "inf")) if dots else _number(low)
        for low, dots, high in ends
    ]
    return Filter({name: ranges if keeps else Except(ranges)})


def _number(text: str) -> int | float:
    """Whole numbers stay integers, since a float would round a 64-bit label."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    raise ValueError(f"{text!r} is not a number")
