"""``treeletcl view``."""

from typing import Any

import click

from treeletcl.cli import looks, pictures
from treeletcl.cli.common import command, device_memory_option
from treeletcl.files.addresses import Location
from treeletcl.tree.signature import is_scene


@command(
    "treeletcl view city.tlt --device-memory 512MiB",
    "treeletcl view scan.laz --attribute intensity",
    "treeletcl view world.tlt --edit",
)
@pictures.files_argument
@pictures.size_option(default="1280x720")
@click.option("--edit", is_flag=True, help="Dig, build and paint. Closing saves.")
@looks.look_options
@pictures.resolution_option
@device_memory_option
def view(
    files: tuple[Location, ...],
    size: str,
    edit: bool,
    resolution: int | None,
    device_memory: str | None,
    **look: Any,
) -> None:
    """Orbit and fly through a scene in a window, which lists its keys."""
    import logging

    import treeletcl as tcl
    from treeletcl.render.canvases import canvas_backend

    window = pictures.frame_size(size)
    look = looks.read_look(**look)
    if edit and len(files) > 1:
        raise ValueError("--edit takes one scene")
    if edit and not is_scene(files[0]):
        raise ValueError(
            f"--edit needs a scene to save into; make one with: treeletcl build {files[0]} -o FILE.tlt"
        )
    canvas_backend()  # Fails now, not after a long build, if a package is missing.
    with pictures.opened(files, resolution, tcl.Style(**look), device_memory, edit) as scene:
        tcl.Viewer(scene, window, **look).run()
        # A timer of rendercanvas may outlive Qt's objects, and would complain as the process ends.
        logging.getLogger("rendercanvas").disabled = True
    if edit and scene.revision:
        print(f"saved {files[0]}")
