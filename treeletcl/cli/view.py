"""``treeletcl view``."""

from contextlib import closing
from typing import Annotated

from treeletcl.addresses import is_scene
from treeletcl.cli import pictures
from treeletcl.cli.common import DeviceMemoryOption, examples
from treeletcl.cli.parameters import option

EXAMPLES = examples(
    "treeletcl view city.tlt --device-memory 512MiB",
    "treeletcl view scan.laz --attribute intensity",
    "treeletcl view world.tlt --edit",
)


def view(
    file: pictures.FileArgument,
    size: pictures.SizeOption = "1280x720",
    edit: Annotated[bool, option("Dig, build and paint. Closing saves.")] = False,
    shading: pictures.ShadingOption = "lit",
    attribute: pictures.AttributeOption = None,
    colormap: pictures.ColormapOption = None,
    limits: pictures.LimitsOption = None,
    resolution: pictures.ResolutionOption = None,
    device_memory: DeviceMemoryOption = None,
) -> None:
    """Orbit and fly through a scene in a window, which lists its keys."""
    import logging

    import treeletcl as tcl
    from treeletcl.render.canvases import canvas_backend

    window, ends = pictures.frame_size(size), limits and pictures.numbers(limits, 2, "--limits")
    if edit and not is_scene(file):
        raise ValueError(
            f"--edit needs a scene to save into; make one with: treeletcl build {file} -o FILE.tlt"
        )
    canvas_backend()  # What is missing is told before a long build.
    # The edits that were made are saved even if drawing fails, so the scene is closed, not left by an error.
    with (
        pictures.scene_file(file, resolution, attribute) as built,
        closing(tcl.open(built, device_memory, writable=edit)) as scene,
    ):
        tcl.Viewer(scene, window, shading=shading, attribute=attribute, colormap=colormap, limits=ends).run()
        # A timer of rendercanvas may outlive Qt's objects, and would complain as the process ends.
        logging.getLogger("rendercanvas").disabled = True
    if scene.revision:
        print(f"saved {file}")
