"""``treeletcl render``."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import click

from treeletcl.cli import looks, pictures
from treeletcl.cli.common import (
    command,
    device_memory_option,
    json_option,
    local_path,
    print_json,
    print_rows,
    progress_bar,
)
from treeletcl.cli.pictures import numbers
from treeletcl.files.addresses import Location


@command(
    "treeletcl render skull.tlt -o skull.png --device-memory 16MiB",
    "treeletcl render scan.laz -o map.png --attribute intensity --orthographic --azimuth 0 --elevation 90",
    "treeletcl render scan.laz -o classes.png --attribute classification --where classification!=7 --legend",
    "treeletcl render ct.tlt -o bone.png --shading volume --opacity 300=0..900=0.4",
    "treeletcl render tiles/*.tlt -o survey.png",
    "treeletcl render castle.tlt -o castle.webp --turntable 48 --size 800x600",
    "treeletcl render city.tlt -o 'flight-####.png' --path cameras.json --frames 240",
)
@pictures.files_argument
@pictures.output_option(required=True)
@pictures.size_option(default="1920x1080")
@pictures.samples_option
@click.option(
    "--azimuth",
    type=float,
    metavar="DEGREES",
    help="The camera's angle right of the front; by default the best side's.",
)
@click.option(
    "--elevation", type=float, default=25, metavar="DEGREES", help="The camera's angle above the horizon."
)
@click.option("--eye", metavar="X,Y,Z", help="The camera's position, in place of those angles.")
@click.option("--target", metavar="X,Y,Z", help="What it looks at; by default the middle.")
@click.option("--fov", type=float, default=30, metavar="DEGREES", help="The angle across the shorter side.")
@click.option("--orthographic", is_flag=True, help="Use parallel rays.")
@click.option("--turntable", type=int, metavar="N", help="Go once round the scene in this many frames.")
@click.option("--path", type=local_path, metavar="FILE", help="Fly through this JSON list of cameras.")
@click.option("--frames", type=int, metavar="N", help="Frames along the path; by default one a camera.")
@click.option("--fps", type=float, default=24, metavar="N", help="Frames a second of an animation.")
@looks.look_options
@click.option("--legend", is_flag=True, help="Show what the colours of --attribute stand for.")
@click.option("--sun", metavar="A,E", help="Its azimuth and elevation; by default over the left shoulder.")
@click.option(
    "--background",
    default="sky",
    metavar="COLOR",
    help="sky, transparent, or a colour such as white or #203040.",
)
@click.option(
    "--haze",
    type=float,
    default=math.inf,
    metavar="LENGTH",
    help="The distance at which air hides half the light.",
)
@click.option(
    "--lod",
    type=float,
    default=1,
    metavar="PIXELS",
    help="Stop at cells this many pixels wide; 0 is full detail.",
)
@click.option("--smooth", type=float, metavar="PIXELS", help="Shade voxels up to this wide as one surface.")
@pictures.resolution_option
@device_memory_option
@json_option
def render(
    files: tuple[Location, ...],
    output: Path,
    size: str,
    samples: int,
    azimuth: float | None,
    elevation: float,
    eye: str | None,
    target: str | None,
    fov: float,
    orthographic: bool,
    turntable: int | None,
    path: Path | None,
    frames: int | None,
    fps: float,
    legend: bool,
    sun: str | None,
    background: str,
    haze: float,
    lod: float,
    smooth: float | None,
    resolution: int | None,
    device_memory: str | None,
    as_json: bool,
    **look: Any,
) -> None:
    """Render a picture, a turntable or a flight.

    Many frames go into one .gif, .webp or .apng, or else into numbered pictures.
    """
    from PIL import ImageColor

    import treeletcl as tcl
    from treeletcl.render.animation import FrameFiles, read_cameras, turntable_camera
    from treeletcl.render.style import sun_behind

    if path and (turntable is not None or eye or target):
        raise ValueError("--path places the camera, so leave out --turntable, --eye and --target")
    if frames is not None and not path:
        raise ValueError("--frames goes with --path; a turntable's frames are given as --turntable N")
    if not all(map(math.isfinite, (azimuth or 0, elevation))):
        raise ValueError("--azimuth and --elevation must be finite")
    width, height = pictures.frame_size(size)
    style = tcl.Style(
        samples=samples,
        lod=lod,
        smooth=smooth,
        haze=haze,
        background=background if background in ("sky", "transparent") else ImageColor.getrgb(background),
        legend=legend,
        **looks.read_look(**look),
    )
    fixed_sun = sun and numbers(sun, 2, "--sun")
    keys = read_cameras(path, fov=fov, orthographic=orthographic) if path else None
    count = turntable if keys is None else len(keys) if frames is None else frames
    series = None if count is None else FrameFiles(output, count, (width, height), fps)
    written = series.paths if series else [output]
    pictures.check_work((width, height), samples, count or 1)
    pictures.check_outputs(written, *files)

    with pictures.opened(files, resolution, style, device_memory) as scene:
        up = scene.info.up
        if keys is not None:
            cameras = tcl.camera_path(keys, frames or len(keys))
        else:
            turns = [360 * index / turntable for index in range(turntable)] if turntable else [0.0]
            lens: dict[str, Any] = {"aspect": width / height, "fov": fov, "orthographic": orthographic}
            if turntable and not eye:
                camera = turntable_camera(cast(tcl.Scene, scene), azimuth or 0, elevation, **lens)
            else:
                camera = tcl.find_view(scene, azimuth=azimuth, elevation=elevation, where=style.shown, **lens)
            if eye or target:
                middle = numbers(target, 3, "--target") if target else scene.info.bounds.mean(axis=0)
                position = numbers(eye, 3, "--eye") if eye else camera.eye - camera.target + middle
                camera = tcl.Camera(position, middle, None, fov if eye else camera.fov, orthographic)
            cameras = [camera.orbit(turn, 0, up) if turn else camera for turn in turns]
        renderer = tcl.Renderer(scene, (width, height), **vars(style))
        spent: list[float] = []

        def draw() -> Iterator[tcl.Frame]:
            with progress_bar() as progress:

                def advance(stage: str, done: int, total: int | None) -> None:
                    assert total
                    progress(stage, len(spent) * total + done, len(cameras) * total)

                for camera in cameras:
                    if turntable or not spent:
                        renderer.configure(sun=fixed_sun or sun_behind(camera, up))
                    started = time.perf_counter()
                    frame = renderer.render(camera, advance)
                    spent.append(time.perf_counter() - started)
                    yield frame

        if series:
            series.save(draw())
        else:
            (frame,) = draw()
            frame.save(output)
        report = pictures.render_report(scene, renderer, len(cameras), sum(spent))
    if as_json:
        print_json({"files": written, "frame_count": len(cameras)} | report)
        return
    names = f"{written[0]}" + (f" to {written[-1].name}" if len(written) > 1 else "")
    many = f", {len(cameras)} frames" if len(cameras) > 1 else ""
    print_rows({"picture": f"{names}, {width} x {height}{many}"} | pictures.report_rows(report))
