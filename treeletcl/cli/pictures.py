"""What the commands that draw pictures share."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from treeletcl.cli.common import local_path, location, progress_bar
from treeletcl.display.sizes import format_size
from treeletcl.files.addresses import Address, Location
from treeletcl.tree.signature import is_scene

if TYPE_CHECKING:
    from treeletcl.render.renderer import Renderer
    from treeletcl.render.style import Style
    from treeletcl.scene.traced import Traced
    from treeletcl.tree.info import SceneInfo

_MAX_RAYS = 1 << 40

files_argument = click.argument(
    "files",
    type=location,
    nargs=-1,
    required=True,
    metavar="FILE...",
    help="A scene or its URL, or a file that `build` reads. Several are drawn together.",
)
output_option = partial(
    click.option, "--output", "-o", type=local_path, metavar="FILE", help="The picture to write."
)
size_option = partial(click.option, "--size", metavar="WxH", help="The picture's width and height.")
samples_option = click.option(
    "--samples", type=int, default=8, metavar="N", help="Rays that each pixel averages."
)
resolution_option = click.option(
    "--resolution", type=int, metavar="N", help="For a source file: voxels along its longest side."
)


def numbers(text: str, count: int, name: str) -> tuple[float, ...]:
    """Read an option that holds `count` numbers between commas."""
    try:
        if len(values := tuple(map(float, text.split(",")))) == count:
            return values
    except ValueError:
        pass
    raise ValueError(f"{name} is {text!r}; give {count} numbers with commas between them")


def frame_size(text: str) -> tuple[int, int]:
    """Read ``--size``."""
    from treeletcl.render.camera import checked_size

    width, _, height = text.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal() and int(width) and int(height)):
        raise ValueError(f"--size is {text!r}; give a width and a height, such as 1920x1080")
    return checked_size((int(width), int(height)))


def check_work(size: tuple[int, int], samples: int, frame_count: int = 1) -> None:
    """Refuse pictures that would take days."""
    if (rays := size[0] * size[1] * samples * frame_count) > _MAX_RAYS:
        raise ValueError(
            f"that takes {rays:.2g} camera rays, and the most for one command is {_MAX_RAYS:.2g}; "
            "ask for a smaller --size, or fewer --samples or frames"
        )


def check_outputs(paths: Sequence[Path], *sources: Location | None) -> None:
    """Before the work, refuse pictures that cannot be written or would replace what they are made from."""
    from treeletcl.files.writing import check_replaceable
    from treeletcl.render.image_files import PICTURE, image_format

    image_format(paths[0])
    existing = [path for path in paths if path.exists()]
    inputs = [source for source in sources if isinstance(source, Path)]
    for source in [source for source in inputs if existing and source.exists() and not is_scene(source)]:
        from treeletcl.readers import find_sources, open_source

        inputs += [each for file in find_sources(source) for each in open_source(file).companions]
    resolved = set(map(Path.resolve, inputs))
    for path in (paths[0], *existing):
        if path.resolve() in resolved:
            raise ValueError(f"the picture is made from {path}; write it to another file")
        check_replaceable(path, PICTURE)


@contextmanager
def opened(
    files: Sequence[Location],
    resolution: int | None,
    style: "Style",
    device_memory: str | None,
    writable: bool = False,
) -> Iterator["Traced"]:
    """Yield the scene of one file, or a world that has each of several at its own coordinates."""
    import treeletcl as tcl

    if resolution is not None and all(map(is_scene, files)):
        raise ValueError(f"--resolution is for source files, and {files[0]} is a scene")
    with ExitStack() as stack:
        paths = [stack.enter_context(_scene_file(file, resolution, style)) for file in files]
        if len(paths) == 1:
            # Edits are saved even if drawing fails, so call `close`: `__exit__` discards them on an error.
            yield stack.enter_context(closing(tcl.open(paths[0], device_memory, writable=writable)))
            return
        world = stack.enter_context(tcl.World(device_memory))
        _check_together(files, [instance.info for instance in list(map(world.add, paths))])
        yield world


def _check_together(files: Sequence[Location], infos: Sequence["SceneInfo"]) -> None:
    """Raise unless the scenes share a coordinate system and an up axis."""
    from treeletcl.data.crs import is_same_map

    systems = {info.crs: file for file, info in zip(files, infos, strict=True) if info.crs}
    for crs, file in systems.items():
        if not is_same_map(crs, first := next(iter(systems))):
            raise ValueError(
                f"{systems[first]} and {file} have different coordinate systems; "
                "`treeletcl build` joins them into one scene"
            )
    if len(ups := {info.up: file for file, info in zip(files, infos, strict=True)}) > 1:
        which = " and ".join(f"{file} has {up}" for up, file in ups.items())
        raise ValueError(f"the files disagree on which axis is up: {which}; build them with the same --up")


@contextmanager
def _scene_file(path: Location, resolution: int | None, style: "Style") -> Iterator[Location]:
    """Yield `path` if it is a scene, and otherwise a temporary scene with what `style` needs of it."""
    if isinstance(path, Address) or is_scene(path):
        yield path
        return
    from treeletcl.builder.pipeline import build

    with tempfile.TemporaryDirectory(prefix="treeletcl-") as folder:
        built = Path(folder, f"{path.stem}.tlt")
        wanted = [name for name in style.attribute_names if name not in ("color", "height")]
        if path.suffix.lower() == ".npy" and style.shading in ("volume", "maximum") and not style.attribute:
            wanted = list(dict.fromkeys(["value", *wanted]))
        if path.suffix.lower() == ".vox":
            wanted = list(dict.fromkeys([*wanted, *_used_materials(path)]))
        with progress_bar() as progress:
            build(path, built, resolution=resolution, attributes=wanted, progress=progress)
        yield built


def _used_materials(path: Path) -> list[str]:
    """Without glass or glow, a .vox file is drawn as opaque, which is faster."""
    from treeletcl.data.sources import Voxels
    from treeletcl.readers import open_source
    from treeletcl.readers.vox_materials import ATTRIBUTES

    chunks = (c for c in open_source(path, attributes=ATTRIBUTES).chunks() if isinstance(c, Voxels))
    used = {name for chunk in chunks for name in ATTRIBUTES if chunk.attributes[name].any()}
    return sorted(used)


def render_report(scene: "Traced", renderer: "Renderer", frame_count: int, seconds: float) -> dict[str, Any]:
    """Return what drawing took, for ``--json``."""
    stats, (width, height) = scene.stats, renderer.size
    return {
        "device": scene.queue.device.name.strip(),
        "size": renderer.size,
        "samples": renderer.style.samples,
        "limits": renderer.limits,
        "voxel_count": scene.info.voxel_count,
        "file_bytes": scene.info.file_bytes,
        "device_bytes": stats.device_bytes,
        "loads": stats.loads,
        "evictions": stats.evictions,
        "seconds": seconds,
        "rays_per_second": width * height * renderer.style.samples * frame_count / seconds,
    }


def report_rows(report: dict[str, Any]) -> dict[str, str]:
    """Return `render_report` as lines for people."""
    share = report["device_bytes"] / report["file_bytes"]
    limits = {"limits": "{:.10g} to {:.10g}".format(*report["limits"])} if report["limits"] else {}
    return limits | {
        "device": report["device"],
        "scene": f"{report['voxel_count']:,} voxels, {format_size(report['file_bytes'])}",
        "pool": f"{format_size(report['device_bytes'])}, {min(share, 1):.0%} of the scene",
        "loads": f"{report['loads']:,}",
        "evictions": f"{report['evictions']:,}",
        "speed": f"{report['rays_per_second'] / 1e6:,.1f} M rays a second from the camera, "
        f"in {report['seconds']:.2f} s with streaming, shadows and shading",
    }
