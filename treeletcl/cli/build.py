"""``treeletcl build``."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from treeletcl.cli.common import (
    command,
    json_option,
    local_path,
    location,
    print_json,
    print_rows,
    progress_bar,
)
from treeletcl.display.sizes import format_size
from treeletcl.errors import TreeletError
from treeletcl.files.addresses import Location

if TYPE_CHECKING:
    from concurrent.futures import Executor


@command(
    "treeletcl build statue.obj -o statue.tlt --resolution 2048 --solid",
    "treeletcl build tiles/ -o city.tlt --voxel-size 0.05 --attribute intensity --memory 4GiB",
    "treeletcl build castle.vox -o castle.tlt",
)
@click.argument(
    "sources",
    type=location,
    nargs=-1,
    required=True,
    metavar="SOURCE...",
    help="Files, scenes or their URLs, or folders of tiles.",
)
@click.option(
    "--output", "-o", type=local_path, required=True, metavar="FILE", help="The scene file to write."
)
@click.option("--resolution", type=int, metavar="N", help="Voxels along the longest side.")
@click.option("--voxel-size", type=float, metavar="LENGTH", help="A voxel's side, in the source's units.")
@click.option("--solid", is_flag=True, help="Fill closed meshes.")
@click.option(
    "--attribute",
    multiple=True,
    metavar="NAME",
    help="Also read this attribute, such as intensity. Repeatable.",
)
@click.option("--columns", metavar="NAMES", help="A text file's columns, such as x,y,z,_,red,green,blue.")
@click.option(
    "--merge",
    multiple=True,
    metavar="NAME=RULE",
    help="Merge an attribute by mean, max, min or mode. Repeatable.",
)
@click.option("--up", metavar="x|y|z", help="The axis that is up, if not the format's own.")
@click.option(
    "--crs", metavar="EPSG:CODE", help="The system of sources that name none; 'none' converts nothing."
)
@click.option("--note", multiple=True, metavar="NAME=TEXT", help="A note to keep in the scene. Repeatable.")
@click.option("--threshold", type=float, metavar="VALUE", help="The least value of a dense array's voxels.")
@click.option("--treelet-bytes", metavar="SIZE", help="A power of two from 1KiB to 64KiB.")
@click.option("--memory", default="2GiB", metavar="SIZE", help="Memory to use, besides 400 MiB.")
@click.option("--workers", type=int, metavar="N", help="The most threads; by default one a core.")
@click.option(
    "--scratch", type=local_path, metavar="FOLDER", help="For temporary files; by default the scene's."
)
@click.option("--scheduler", metavar="ADDRESS", help="Build on this Dask cluster.")
@json_option
def build(
    sources: tuple[Location, ...],
    output: Path,
    resolution: int | None,
    voxel_size: float | None,
    solid: bool,
    attribute: tuple[str, ...],
    columns: str | None,
    merge: tuple[str, ...],
    up: str | None,
    crs: str | None,
    note: tuple[str, ...],
    threshold: float | None,
    treelet_bytes: str | None,
    memory: str,
    workers: int | None,
    scratch: Path | None,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Build a scene from voxel files, meshes, point clouds or other scenes.

    With neither --resolution nor --voxel-size, a resolution is chosen. Voxel files keep their indices.
    """
    from treeletcl.builder import pipeline
    from treeletcl.data.crs import name_of

    if not all("=" in rule for rule in merge):
        raise ValueError("--merge takes NAME=RULE, such as intensity=max")
    if not all("=" in text for text in note):
        raise ValueError("--note takes NAME=TEXT, such as survey=2026")
    with _cluster(scheduler) as executor, progress_bar() as progress:
        report = pipeline.build(
            sources,
            output,
            resolution=resolution,
            voxel_size=voxel_size,
            solid=solid,
            attributes=[name for names in attribute for name in names.split(",")],
            columns=columns,
            merge=dict(rule.rsplit("=", 1) for rule in merge),
            up=up,
            crs=crs,
            notes=dict(text.split("=", 1) for text in note),
            threshold=threshold,
            treelet_bytes=treelet_bytes,
            memory=memory,
            workers=workers,
            executor=executor,
            scratch=scratch,
            progress=progress,
        )
    if as_json:
        print_json(asdict(report))
        return
    chosen = "" if resolution else " (chosen; set it with --resolution or --voxel-size)"
    rows = {
        "scene": f"{report.path}, {format_size(report.file_bytes)}, built in {report.seconds:.2f} s",
        "voxels": f"{report.voxel_count:,} in a grid of {' x '.join(map(str, report.shape))}",
        "resolution": report.resolution and f"{report.resolution}{chosen}",
        "voxel size": f"{report.voxel_size:.6g}",
        "system": report.crs and name_of(report.crs),
        "attributes": ", ".join(report.attributes) or "none",
        "points dropped": report.dropped_count
        and f"{report.dropped_count:,} not finite, or marked as absent",
    }
    print_rows({label: value for label, value in rows.items() if value})


@contextmanager
def _cluster(address: str | None) -> Iterator["Executor | None"]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise TreeletError(
            "--scheduler needs Dask; install it with: pip install 'treeletcl[dask]'"
        ) from error
    with Client(address) as client:  # type: ignore[no-untyped-call]
        yield client.get_executor(pure=False)
