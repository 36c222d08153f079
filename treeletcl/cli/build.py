"""``treeletcl build``."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from treeletcl.cli.common import JsonOption, examples, print_json, print_rows, progress_bar
from treeletcl.cli.parameters import argument, option
from treeletcl.display.sizes import format_size
from treeletcl.errors import TreeletError
from treeletcl.files.addresses import Location

if TYPE_CHECKING:
    from concurrent.futures import Executor

EXAMPLES = examples(
    "treeletcl build statue.obj -o statue.tlt --resolution 2048 --solid",
    "treeletcl build tiles/ -o city.tlt --voxel-size 0.05 --attribute intensity --memory 4GiB",
    "treeletcl build castle.vox -o castle.tlt",
)


def build(
    sources: Annotated[
        list[Location], argument("Files, scenes or their URLs, or folders of tiles.", "SOURCE...")
    ],
    output: Annotated[Path, option("The scene file to write.", "FILE", "--output", "-o")],
    resolution: Annotated[int | None, option("Voxels along the longest side.", "N")] = None,
    voxel_size: Annotated[float | None, option("A voxel's side, in the source's units.", "LENGTH")] = None,
    solid: Annotated[bool, option("Fill closed meshes.")] = False,
    attribute: Annotated[
        list[str] | None, option("Also read this attribute, such as intensity. Repeatable.", "NAME")
    ] = None,
    columns: Annotated[
        str | None, option("A text file's columns, such as x,y,z,_,red,green,blue.", "NAMES")
    ] = None,
    merge: Annotated[
        list[str] | None, option("Merge an attribute by mean, max, min or mode. Repeatable.", "NAME=RULE")
    ] = None,
    up: Annotated[str | None, option("The axis that is up, if not the format's own.", "x|y|z")] = None,
    crs: Annotated[
        str | None, option("The system of sources that name none; 'none' converts nothing.", "EPSG:CODE")
    ] = None,
    note: Annotated[list[str] | None, option("A note to keep in the scene. Repeatable.", "NAME=TEXT")] = None,
    threshold: Annotated[float | None, option("The least value of a dense array's voxels.", "VALUE")] = None,
    treelet_bytes: Annotated[str | None, option("A power of two from 1KiB to 64KiB.", "SIZE")] = None,
    memory: Annotated[str, option("Memory to use, besides 400 MiB.", "SIZE")] = "2GiB",
    workers: Annotated[int | None, option("The most threads; by default one a core.", "N")] = None,
    scratch: Annotated[Path | None, option("For temporary files; by default the scene's.", "FOLDER")] = None,
    scheduler: Annotated[str | None, option("Build on this Dask cluster.", "ADDRESS")] = None,
    as_json: JsonOption = False,
) -> None:
    """Build a scene from voxel files, meshes, point clouds or other scenes.

    With neither --resolution nor --voxel-size, a resolution is chosen. Voxel files keep their indices.
    """
    from treeletcl.builder import pipeline
    from treeletcl.data.crs import name_of

    if not all("=" in rule for rule in merge or []):
        raise ValueError("--merge takes NAME=RULE, such as intensity=max")
    if not all("=" in text for text in note or []):
        raise ValueError("--note takes NAME=TEXT, such as survey=2026")
    with _cluster(scheduler) as executor, progress_bar() as progress:
        report = pipeline.build(
            sources,
            output,
            resolution=resolution,
            voxel_size=voxel_size,
            solid=solid,
            attributes=[name for names in attribute or [] for name in names.split(",")],
            columns=columns,
            merge=dict(rule.rsplit("=", 1) for rule in merge or []),
            up=up,
            crs=crs,
            notes=dict(text.split("=", 1) for text in note or []),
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
