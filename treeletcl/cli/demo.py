"""``treeletcl demo``."""

import tempfile
import time
from pathlib import Path

import click

from treeletcl.cli import pictures
from treeletcl.cli.common import (
    command,
    json_option,
    local_path,
    print_json,
    print_rows,
    progress_bar,
)

_SIDE, _SEED = 3072, 1
_EYE, _TARGET = (0.61, 0.02, 0.062), (0.52, 0.6, 0.052)
"""As shares of the landscape's side."""


@command(
    "treeletcl demo",
    "treeletcl demo -o valley.png --size 3840x2160 --samples 32",
    "treeletcl demo --scene valley.tlt && treeletcl view valley.tlt",
)
@pictures.output_option(default="demo.png")
@pictures.size_option(default="1280x720")
@pictures.samples_option
@click.option("--scene", "keep", type=local_path, metavar="FILE", help="Keep the landscape in this file.")
@json_option
def demo(output: Path, size: str, samples: int, keep: Path | None, as_json: bool) -> None:
    """Build a landscape, and render it through a pool a tenth of its size."""
    import numpy as np

    import treeletcl as tcl
    from treeletcl.builder.landscape import landscape
    from treeletcl.scene.selection import tracing_queue

    pictures.check_outputs([output], keep)
    width, height = pictures.frame_size(size)
    pictures.check_work((width, height), samples)
    style, queue = tcl.Style(samples=samples, smooth=2.6, sun=(-76, 23), haze=2.1 * _SIDE), tracing_queue()
    camera = tcl.Camera(np.multiply(_EYE, _SIDE), np.multiply(_TARGET, _SIDE), fov=32)
    with tempfile.TemporaryDirectory(prefix="treeletcl-") as folder, progress_bar() as progress:
        built = tcl.build(landscape(_SIDE, _SEED), keep or Path(folder, "demo.tlt"), progress=progress)
        with tcl.open(built.path, built.file_bytes // 10, queue) as scene:
            renderer = tcl.Renderer(scene, (width, height), **vars(style))
            started = time.perf_counter()
            frame = renderer.render(camera, progress)
            report = pictures.render_report(scene, renderer, 1, time.perf_counter() - started)
            frame.save(output)
    if as_json:
        print_json({"files": [output]} | report)
    else:
        print_rows({"picture": f"{output}, {width} x {height}"} | pictures.report_rows(report))
