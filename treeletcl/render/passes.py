"""The kernels of one sample, and the buffers between them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.device import build_program, is_cpu
from treeletcl.render.colormaps import colormap_table, from_base, to_linear, usual_limits
from treeletcl.render.frame import PIXEL_BYTES
from treeletcl.render.memory import FrameMemory
from treeletcl.render.style import SHADINGS, Style
from treeletcl.render.view import DEFINITIONS, SKY_APRON, TILE, VIEW
from treeletcl.scene import Scene
from treeletcl.sources import Array

_OPAQUE = np.dtype(VIEW.str)
"""A view as plain bytes. PyOpenCL's cache on disk warns when it meets two structs of one size."""
_MANAGER_COLORMAPS = {"depth": "gray", "treelet": "labels", "level": "labels", "steps": "magma"}
_FLAT_SHADINGS = ("unlit", "depth", "steps")
"""These use no normals, so only the first sample finds them, for the frame."""
_BYTES_A_PIXEL = {
    "times": 4,
    "surfaces": 4,
    "normals": 4,
    "sunlight": 1,
    "skylight": 1,
    "openness": 1,
    "sums": 16,
}


def _item_count(width: int, height: int, step: int = 1) -> int:
    """Return how many items cover every `step`-th pixel of a frame, in whole tiles."""
    return math.ceil(width / (TILE * step)) * math.ceil(height / (TILE * step)) * TILE**2


def _extent(view: Array, apron: int) -> tuple[int, int]:
    """Return the width and the height of the view's rows, with an apron above and below."""
    (width, height), (first, end) = view["size"].tolist(), view["rows"].tolist()
    return width, min(end + apron, height) - max(first - apron, 0)


class Passes:
    """Draws samples of one scene in one style, at any size."""

    def __init__(self, scene: Scene, memory: FrameMemory) -> None:
        self._scene, self._memory, self._queue = scene, memory, memory.queue
        program = build_program(self._queue.context, DEFINITIONS + '#include "render_pixels.cl"')
        self._find_normals, self._find_openness, self._shade = (
            cl.Kernel(program, name) for name in ("find_normals", "find_openness", "shade")
        )
        for kernel in (self._find_normals, self._find_openness):
            kernel.set_scalar_arg_dtypes([_OPAQUE, *[None] * 4])
        self._shade.set_scalar_arg_dtypes([_OPAQUE, *[None] * 7, np.int32, None])
        self._group = (64, 1) if is_cpu(self._queue.device) else (16, 8)
        self._linear = self._constant(to_linear(np.arange(256)))
        self._buffers: dict[str, cl.Buffer] = {}
        self._capacity = 0
        self.uses_beams = True
        self.depths: cl.Buffer
        """With `first_normals`, what the first sample found. Frames keep both."""
        self.first_normals: cl.Buffer

    def restyle(self, style: Style) -> Sequence[float]:
        """Build the kernels and the colour map for a style. Return the map's limits, as its kernel counts."""
        info, name = self._scene.info, style.attribute
        colormap, limits, base = style.colormap, style.limits, np.zeros(8, np.uint8)
        if name is None:
            channels = ", ".join(f"tcl_get_color(hit, {channel})" for channel in range(3))
            paint = f"(uchar3)({channels})" if "color" in info.attributes else "CLAY"
        elif name in info.attributes:
            index = list(info.attributes).index(name)
            is_label = info.merge[name] == "mode" and limits is None
            colormap = "labels" if colormap is None and is_label else colormap
            if isinstance(colormap, str) and colormap == "labels":
                paint = f"table[(long)tcl_get_{index}(hit, 0) & 255].xyz"
            else:
                limits = usual_limits(self._scene, name) if limits is None else limits
                value, base, limits = from_base(index, info.attributes[name].base, limits)
                paint = f"mapped(view, table, {value})"
        elif name == "height":
            paint, axis = "mapped(view, table, height_of(view, hit))", "xyz".index(info.up)
            ends = info.bounds if limits is None else np.repeat(np.reshape(limits, (2, 1)), 3, axis=1)
            limits = tuple(self._scene.to_tree(ends)[:, axis])
        else:
            raise ValueError(
                f"attribute is {name!r}; this scene has {', '.join([*info.attributes, 'height'])}"
            )
        need = "TCL_VALUE" if "tcl_get" in paint else "TCL_NO_VALUE"
        source = f'{DEFINITIONS}#define PAINT(hit) {paint}\n#define NEED {need}\n#include "render_rays.cl"'
        self._find_starts, self._trace_camera, self._trace_light = (
            self._scene.kernel(source, kernel) for kernel in ("find_starts", "trace_camera", "trace_light")
        )
        colormap = _MANAGER_COLORMAPS.get(style.shading, "viridis" if colormap is None else colormap)
        self._table = self._constant(np.append(colormap_table(colormap), base))
        return (0.0, 1.0) if limits is None else limits

    def start_picture(self, view: Array) -> None:
        """Make room for the samples of a new picture."""
        pixels = _item_count(*view["size"].tolist())
        if not self._capacity // 64 <= pixels <= self._capacity:
            self._allocate(pixels)
        self.depths, self.first_normals = self.picture(view), self.picture(view)

    def picture(self, view: Array) -> cl.Buffer:
        """Return a buffer of a frame's size, to keep."""
        return self._memory.buffer(math.prod(view["size"].tolist()) * PIXEL_BYTES)

    def trace(self, view: Array) -> None:
        """Trace one sample of the view's rows."""
        times, surfaces, normals, sunlight, skylight, openness, _, starts = self._buffers.values()
        sample, arguments = int(view["sample"]), view[()]
        self._normals = normals if sample else self.first_normals
        width, height = _extent(view, SKY_APRON + int(view["normal_reach"]))
        # Beams get further once the first sample has loaded what it sees, and then serve all the others.
        if self.uses_beams and sample < 2:
            self._find_starts(_item_count(width, height, TILE), arguments, starts)
        beams = starts if self.uses_beams else None
        self._trace_camera(_item_count(width, height), arguments, beams, self._table, times, surfaces)
        if not sample or SHADINGS[view["shading"]] not in _FLAT_SHADINGS:
            buffers = times, surfaces, self._normals, self.depths
            self._launch(self._find_normals, view, _extent(view, SKY_APRON), *buffers)
        sun_count = _item_count(*_extent(view, 0)) if view["has_shadows"] else 0
        sky_count = _item_count(*_extent(view, SKY_APRON), 2) if view["has_occlusion"] else 0
        if sun_count or sky_count:
            lights = times, surfaces, self._normals, sunlight, skylight
            self._trace_light(sun_count + sky_count, arguments, np.uint32(sun_count), *lights)
        if sky_count:
            corners = [side // 2 + 1 for side in _extent(view, 0)]
            self._launch(self._find_openness, view, corners, times, self._normals, skylight, openness)

    def prefetch(self, view: Array) -> None:
        """Ask for what a view's camera rays need, and draw nothing."""
        count = _item_count(*_extent(view, SKY_APRON + int(view["normal_reach"])))
        self._trace_camera(count, view[()], None, self._table, None, None)

    def shade(self, view: Array, keeps: bool, colors: cl.Buffer | None = None) -> None:
        """Shade the traced sample. If it `keeps`, add it to those before. Show them all in `colors`."""
        times, surfaces, _, sunlight, _, openness, sums, _ = self._buffers.values()
        inputs = times, surfaces, self._normals, sunlight, openness, self._linear
        self._launch(self._shade, view, _extent(view, 0), *inputs, sums, np.int32(keeps), colors)

    def _allocate(self, pixels: int) -> None:
        self._buffers, self._capacity = {}, 0
        self._memory.trim()
        sizes = {name: size * pixels for name, size in _BYTES_A_PIXEL.items()} | {"starts": pixels // 16}
        context = self._queue.context
        self._buffers = {
            name: cl.Buffer(context, cl.mem_flags.READ_WRITE, size) for name, size in sizes.items()
        }
        self._capacity = pixels

    def _constant(self, array: Array) -> cl.Buffer:
        return cl.Buffer(
            self._queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=array
        )

    def _launch(self, kernel: cl.Kernel, view: Array, extent: Sequence[int], *arguments: Any) -> None:
        kernel.set_args(view[()], *arguments)
        size = [side + -side % group for side, group in zip(extent, self._group, strict=True)]
        cl.enqueue_nd_range_kernel(self._queue, kernel, tuple(size), self._group)
