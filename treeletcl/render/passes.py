"""The kernels of one sample, and the buffers between them.

    kernel           one item for            writes
    find_starts      a tile of pixels        starts: how far its camera rays can skip
    trace_camera     a pixel                 times, surfaces: where the ray hit, and the colour and face there
    find_normals     a pixel                 normals, fitted to the neighbours' times; depths
    trace_light      a pixel, a 2 x 2 block  sunlight; skylight
    find_openness    2 x 2 pixels            openness: the skylight, blurred
    shade            a pixel                 sums of all samples; colors

A launch may draw only some rows. Since normals and openness read neighbours, the kernels before them also
draw an *apron* of rows above and below. The kernels are in render_rays.cl and render_pixels.cl.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Array
from treeletcl.opencl.device import build_program, is_cpu, largest_group
from treeletcl.render.colormaps import to_linear
from treeletcl.render.frame import PIXEL_BYTES
from treeletcl.render.materials import Materials
from treeletcl.render.memory import FrameMemory
from treeletcl.render.style import SHADINGS, Style
from treeletcl.render.view import DEFINITIONS, SKY_APRON, TILE, VIEW
from treeletcl.scene import Scene
from treeletcl.scene.traced import Traced

_VIEW_BYTES = np.dtype(VIEW.str)
"""A view as plain bytes. PyOpenCL's cache on disk warns when it meets two structs of one size."""
_FLAT_SHADINGS = ("unlit", "depth", "steps", "volume", "maximum")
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
_VOLUME_BYTES = _BYTES_A_PIXEL | {"veils": 16}
_VEIL_BYTES = _BYTES_A_PIXEL | {"times": 8, "surfaces": 8, "normals": 8, "sunlight": 20, "veils": 48}
"""A translucent frame has two layers, and sunlight in colour."""
_WORLD_START_BYTES = 72
"""The size of ``tcl_start`` in a world, where it has a shortlist of instances."""


def bytes_a_pixel(scene: Traced, materials: Materials) -> dict[str, int]:
    """Return what each buffer between the passes takes. A world's surfaces are twice as large."""
    sizes = _VEIL_BYTES if materials.has_veil else _VOLUME_BYTES if materials.is_volume else _BYTES_A_PIXEL
    return sizes if isinstance(scene, Scene) else sizes | {"surfaces": 2 * sizes["surfaces"]}


def _defines(macros: dict[str, Any]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def _item_count(width: int, height: int, step: int = 1) -> int:
    """Return how many items cover every `step`-th pixel of a frame, in whole tiles."""
    return math.ceil(width / (TILE * step)) * math.ceil(height / (TILE * step)) * TILE**2


def _extent(view: Array, apron: int) -> tuple[int, int]:
    """Return the width and the height of the view's rows, with an apron above and below."""
    (width, height), (first, end) = view["size"].tolist(), view["rows"].tolist()
    return width, min(end + apron, height) - max(first - apron, 0)


class Passes:
    """Draws samples of one scene in one style, at any size."""

    def __init__(self, scene: Traced, memory: FrameMemory) -> None:
        self._scene, self._memory, self._queue = scene, memory, memory.queue
        self._srgb_to_linear = self._constant(to_linear(np.arange(256)))
        self._buffers: dict[str, cl.Buffer] = {}
        self._capacity, self._bytes_a_pixel, self._pixel_source = 0, _BYTES_A_PIXEL, ""
        self.depths: cl.Buffer
        """This and `first_normals` come from the first sample, and become a frame's `depth` and `normal`."""
        self.first_normals: cl.Buffer

    def restyle(self, style: Style, materials: Materials) -> None:
        """Build the kernels and the tables for a style."""
        features = {
            "HAS_VEIL": materials.has_veil,
            "HAS_VOLUME": materials.is_volume,
            "HAS_SECTION": style.section is not None,
            "HAS_FLOOR": style.has_floor,
            "HAS_INSTANCES": not isinstance(self._scene, Scene),
        }
        shared = DEFINITIONS + _defines({name: int(value) for name, value in features.items()})
        marches = materials.has_veil or materials.is_volume
        tables = [materials.colors, materials.densities, materials.glows][: 3 if marches else 1]
        codes = dict(zip(("PAINT", "DENSITY", "GLOW"), (table.code for table in tables), strict=False))
        macros = {
            "FRACTION": materials.colors.fraction,
            "HAS_MAXIMUM": int(style.shading == "maximum"),
            "HAS_FILTER": int(style.where is not None),
            "NEED": "TCL_VALUE" if "tcl_get" in "".join(codes.values()) else "TCL_NO_VALUE",
            "MERGES": int("height_of" not in codes["PAINT"]),  # A solid cube has many heights.
        }
        source = shared + _defines(codes | macros) + '#include "render_rays.cl"'
        kernels = [
            self._scene.kernel(source, name) for name in ("find_starts", "trace_camera", "trace_light")
        ]
        where = [] if style.where is None else [style.where]
        if where:  # Launch no items, so that a filter that doesn't suit the scene raises now.
            kernels[1](0, np.zeros((), VIEW)[()], None, None, None, None, *where, *[None] * 4 * marches)
        self._build_pixel_kernels(shared + '#include "render_pixels.cl"', marches)
        self._find_starts, self._trace_camera, self._trace_light = kernels
        self._table, *others = (self._constant(np.frombuffer(table.data, np.uint8)) for table in tables)
        self._extra_arguments: list[object] = [*where, self._table, *others] if marches else [*where]
        self._layer_count = 1 + materials.has_veil
        if (sizes := bytes_a_pixel(self._scene, materials)) != self._bytes_a_pixel:
            self._bytes_a_pixel, self._capacity = sizes, 0

    def start_picture(self, view: Array) -> None:
        """Make room for the samples of a new picture."""
        pixels = _item_count(*view["size"].tolist())
        if not self._capacity // 64 <= pixels <= self._capacity:
            self._allocate(pixels)
        self.depths, self.first_normals = self.picture(view), self.picture(view, self._layer_count)

    def picture(self, view: Array, layer_count: int = 1) -> cl.Buffer:
        """Return a buffer of the frame's size, which the caller may keep."""
        return self._memory.buffer(math.prod(view["size"].tolist()) * PIXEL_BYTES * layer_count)

    def trace(self, view: Array) -> None:
        """Trace one sample of the view's rows."""
        times, surfaces, normals, sunlight, skylight, openness, _, *veils, starts = self._buffers.values()
        extra_arguments, layer_count = self._extra_arguments + veils, self._layer_count
        sample, arguments = int(view["sample"]), view[()]
        self._normals = normals if sample else self.first_normals
        width, height = _extent(view, SKY_APRON + int(view["normal_reach"]))
        # Beams reach further once the first sample has loaded its treelets. Later samples reuse the second's.
        if sample < 2:
            self._find_starts(_item_count(width, height, TILE), arguments, starts)
        self._trace_camera(
            _item_count(width, height), arguments, starts, self._table, times, surfaces, *extra_arguments
        )
        if not sample or SHADINGS[view["shading"]] not in _FLAT_SHADINGS:
            buffers = times, surfaces, self._normals, self.depths
            self._launch(
                self._find_normals, view, _extent(view, SKY_APRON), *buffers, layer_count=layer_count
            )
        sun_count = _item_count(*_extent(view, 0)) if view["has_shadows"] else 0
        sky_count = _item_count(*_extent(view, SKY_APRON), 2) if view["has_occlusion"] else 0
        if sun_count or sky_count:
            lights = times, surfaces, self._normals, sunlight, skylight
            second_layer_count = (
                _item_count(*_extent(view, SKY_APRON), 2) if sun_count and layer_count > 1 else 0
            )
            self._trace_light(
                sun_count + second_layer_count + sky_count,
                arguments,
                np.uint32(sun_count),
                *lights,
                *extra_arguments,
            )
        if sky_count:
            corners = [side // 2 + 1 for side in _extent(view, 0)]
            self._launch(self._find_openness, view, corners, times, self._normals, skylight, openness)

    def prefetch(self, view: Array) -> None:
        """Request the treelets that a view's camera rays need, and draw nothing."""
        count = _item_count(*_extent(view, SKY_APRON + int(view["normal_reach"])))
        veils = [None] * ("veils" in self._bytes_a_pixel)
        self._trace_camera(count, view[()], None, self._table, None, None, *self._extra_arguments, *veils)

    def shade(self, view: Array, keeps: bool, colors: cl.Buffer | None = None) -> None:
        """Shade the traced sample, and write the mean so far to `colors`. With `keeps`, save the sums."""
        times, surfaces, _, sunlight, _, openness, sums, *veils, _ = self._buffers.values()
        inputs = times, surfaces, self._normals, sunlight, openness, self._srgb_to_linear
        self._launch(self._shade, view, _extent(view, 0), *inputs, sums, np.int32(keeps), colors, *veils)

    def _build_pixel_kernels(self, source: str, marches: bool) -> None:
        if source == self._pixel_source:
            return
        program = build_program(self._queue.context, source)
        self._find_normals, self._find_openness, self._shade = (
            cl.Kernel(program, name) for name in ("find_normals", "find_openness", "shade")
        )
        for kernel in (self._find_normals, self._find_openness):
            kernel.set_scalar_arg_dtypes([_VIEW_BYTES, *[None] * 4])
        self._shade.set_scalar_arg_dtypes([_VIEW_BYTES, *[None] * 7, np.int32, *[None] * (1 + marches)])
        device = self._queue.device
        width, wanted = (64, 64) if is_cpu(device) else (16, 128)
        items = min(
            largest_group(k, device, wanted) for k in (self._find_normals, self._find_openness, self._shade)
        )
        self._group, self._pixel_source = (min(width, items), max(items // width, 1)), source

    def _allocate(self, pixels: int) -> None:
        self._buffers, self._capacity = {}, 0
        self._memory.trim()
        sizes = {name: size * pixels for name, size in self._bytes_a_pixel.items()}
        sizes["starts"] = pixels // TILE**2 * (4 if isinstance(self._scene, Scene) else _WORLD_START_BYTES)
        context = self._queue.context
        self._buffers = {
            name: cl.Buffer(context, cl.mem_flags.READ_WRITE, size) for name, size in sizes.items()
        }
        self._capacity = pixels

    def _constant(self, array: Array) -> cl.Buffer:
        return cl.Buffer(
            self._queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=array
        )

    def _launch(
        self, kernel: cl.Kernel, view: Array, extent: Sequence[int], *arguments: Any, layer_count: int = 1
    ) -> None:
        kernel.set_args(view[()], *arguments)
        size = [side + -side % group for side, group in zip(extent, self._group, strict=True)]
        cl.enqueue_nd_range_kernel(self._queue, kernel, (*size, layer_count), (*self._group, 1))
