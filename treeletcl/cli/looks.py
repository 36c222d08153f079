"""The options for how a picture looks, which ``render`` and ``view`` share."""

from collections.abc import Callable
from typing import Any

import click

from treeletcl.cli.filters import parse_where, where_option
from treeletcl.cli.pictures import numbers

_OPTIONS = [
    click.option(
        "--shading",
        default="lit",
        metavar="MODE",
        help="lit, unlit, volume, maximum, normal, depth, treelet, level, residency or steps.",
    ),
    click.option("--attribute", metavar="NAME", help="Show this attribute, or height, in place of colour."),
    click.option(
        "--colormap",
        metavar="MAP",
        help="viridis, magma, terrain, gray, labels, las, a map of matplotlib, or a table as 2=tan,6=red.",
    ),
    click.option("--limits", metavar="LOW,HIGH", help="The values at the ends of the colour map."),
    click.option(
        "--opacity",
        metavar="AMOUNT",
        help="The share of light that a voxel stops: a number, an attribute, a table by label as "
        "9=0.1,5=0.5, or a curve as 300=0..900=0.4. Put NAME: before a table or a curve to choose "
        "its attribute.",
    ),
    click.option(
        "--glow",
        metavar="AMOUNT",
        help="The light that a voxel gives off, times its colour; written as --opacity.",
    ),
    where_option,
    click.option(
        "--section",
        metavar="X,Y,Z,NX,NY,NZ",
        help="Cut at this point, and leave out where this normal points.",
    ),
    click.option("--floor", is_flag=True, help="Stand the scene on a floor that takes its shadows."),
]


def look_options(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that `read_look` takes."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def read_look(
    shading: str,
    attribute: str | None,
    colormap: str | None,
    limits: str | None,
    opacity: str | None,
    glow: str | None,
    where: tuple[str, ...],
    section: str | None,
    floor: bool,
) -> dict[str, Any]:
    """Return these options as `Style` takes them."""
    from treeletcl.data.shapes import HalfSpace
    from treeletcl.render.style import VOLUME_SHADINGS

    if (colormap or limits) and not attribute and shading not in VOLUME_SHADINGS:
        raise ValueError("--colormap and --limits go with --attribute, which may be height")
    plane = section and numbers(section, 6, "--section")
    has_labels = colormap and "=" in colormap
    return {
        "shading": shading,
        "attribute": attribute,
        "colormap": dict(_pairs(colormap, ",", str.strip, "--colormap"))
        if colormap and has_labels
        else colormap,
        "limits": None if limits is None else numbers(limits, 2, "--limits"),
        "opacity": _amount(opacity, "--opacity"),
        "glow": _amount(glow, "--glow"),
        "floor": floor,
        "where": parse_where(where),
        "section": HalfSpace(plane[:3], plane[3:]) if plane else None,
    }


def _amount(text: str | None, name: str) -> Any:
    if text is None:
        return None
    if "=" not in text:
        try:
            return float(text)
        except ValueError:
            return text
    attribute, _, rows = text.rpartition(":")
    table = _pairs(rows, "..", float, name) if ".." in rows else dict(_pairs(rows, ",", float, name))
    return (attribute, table) if attribute else table


def _pairs(text: str, separator: str, convert: Callable[[str], Any], name: str) -> list[tuple[float, Any]]:
    try:
        pairs = [part.split("=") for part in text.split(separator)]
        return [(int(key) if key.isdecimal() else float(key), convert(value)) for key, value in pairs]
    except ValueError:
        raise ValueError(f"{name} is {text!r}; write pairs such as 2=A{separator}6=B") from None
