"""``treeletcl view``."""

from typing import Annotated

from treeletcl.cli import looks, pictures
from treeletcl.cli.common import DeviceMemoryOption, examples
from treeletcl.cli.filters import WhereOption
from treeletcl.cli.parameters import option
from treeletcl.files.addresses import is_scene

EXAMPLES = examples(
    "treeletcl view city.tlt --device-memory 512MiB",
    "treeletcl view scan.laz --attribute intensity",
    "treeletcl view world.tlt --edit",
)


def view(
    files: pictures.FilesArgument,
    size: pictures.SizeOption = "1280x720",
    edit: Annotated[bool, option("Dig, build and paint. Closing saves.")] = False,
    shading: looks.ShadingOption = "lit",
    attribute: looks.AttributeOption = None,
    colormap: looks.ColormapOption = None,
    limits: looks.LimitsOption = None,
    opacity: looks.OpacityOption = None,
    glow: looks.GlowOption = None,
    where: WhereOption = None,
    section: looks.SectionOption = None,
    floor: looks.FloorOption = False,
    resolution: pictures.ResolutionOption = None,
    device_memory: DeviceMemoryOption = None,
) -> None:
    """Orbit and fly through a scene in a window, which lists its keys."""
    import logging

    import treeletcl as tcl
    from treeletcl.render.canvases import canvas_backend

    window = pictures.frame_size(size)
    look = looks.read_look(shading, attribute, colormap, limits, opacity, glow, where, section)
    if edit and len(files) > 1:
        raise ValueError("--edit takes one scene")
    if edit and not is_scene(files[0]):
        raise ValueError(
            f"--edit needs a scene to save into; make one with: treeletcl build {files[0]} -o FILE.tlt"
        )
    canvas_backend()  # What is missing is told before a long build.
    with pictures.opened(files, resolution, tcl.Style(**look), device_memory, edit) as scene:
        tcl.Viewer(scene, window, floor=floor, **look).run()
        # A timer of rendercanvas may outlive Qt's objects, and would complain as the process ends.
        logging.getLogger("rendercanvas").disabled = True
    if edit and scene.revision:
        print(f"saved {files[0]}")
