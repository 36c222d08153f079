"""The `view_t` struct that the kernels take: a camera and a style, in voxels from the root's corner."""

import math

import numpy as np

from treeletcl.arrays.types import Array, Int64s
from treeletcl.data.shapes import HalfSpace
from treeletcl.data.sources import as_color
from treeletcl.render.camera import Camera, compass, heading
from treeletcl.render.colormaps import one_color, to_linear
from treeletcl.render.style import SHADINGS, VOLUME_SHADINGS, Style
from treeletcl.render.tables import color_entries
from treeletcl.tree.info import SceneInfo

TILE = 8
SKY_APRON = 4
"""The radius, in pixels, over which sky rays are blurred."""
_MAX_DISTANCE = 2**27
_NEAR_VOXELS = 1024
_SMOOTH_VOXELS = 160
"""By default, voxels shade as a smooth surface while at least this many span the frame's shorter side."""
_SUN_RADIUS = 0.03
_FLOOR_COLOR = (176, 178, 182)
_FLOOR_RADIUS = 2
"""In diagonals of the scene's box."""
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_PLASTIC = 1.324717957244746
"""The plastic number p. Multiples of (1 / p, 1 / p**2) are the R2 low-discrepancy sequence in a square."""

# kernels/render.h says what each member means.
_MEMBERS = {
    "int3": ((np.int32, 4), "eye_voxel section_voxel floor_voxel"),
    "float3": ((np.float32, 4), "eye_offset right down forward up sun sun_ray"),
    "float4": ((np.float32, 4), "background section"),
    "float2": ((np.float32, 2), "center scatter turn limits"),
    "int2": ((np.int32, 2), "size rows"),
    "float": (np.float32, "skipped pixel lod smooth coarseness share voxel_size haze floor_radius"),
    "int": (
        np.int32,
        "normal_reach orthographic shading sample has_sky has_shadows has_occlusion floor_color",
    ),
}
_FIELDS = [(name, dtype) for dtype, names in _MEMBERS.values() for name in names.split()]
VIEW = np.dtype([*_FIELDS, ("padding", np.uint8, -np.dtype(_FIELDS).itemsize % 16)])
"""The widest members come first, so the device pads only the end."""
DEFINITIONS = "\n".join(
    [
        "typedef struct {",
        *(f"{kind} {', '.join(names.split())};" for kind, (_, names) in _MEMBERS.items()),
        "} view_t;",
        f"enum {{ {', '.join(f'SHADING_{name.upper()}' for name in SHADINGS)} }};",
        f"#define TILE {TILE}\n#define SKY_APRON {SKY_APRON}\n",
    ]
)


def styled_view(style: Style, info: SceneInfo, size: tuple[int, int], magnification: float) -> Array:
    """Return a view with the members that no camera changes."""
    view = np.zeros((), VIEW)
    is_lit = style.shading == "lit"
    view["up"][:3], view["sun"][:3] = compass(info.up)[2], heading(*style.sun, info.up)
    view["shading"] = SHADINGS.index(style.shading)
    # A scene on this grid was probably given as voxels, whose cubes are meant to be seen.
    is_blocky = info.voxel_size == 1 and not info.origin.any()
    smooth = 1.3 if is_blocky else max(2.6, min(size) * magnification / _SMOOTH_VOXELS)
    view["smooth"] = (smooth if style.smooth is None else style.smooth) / magnification
    view["has_shadows"], view["has_occlusion"] = is_lit and style.shadows, is_lit and style.occlusion
    view["voxel_size"], view["haze"] = info.voxel_size, info.voxel_size / style.haze
    if not isinstance(style.background, str):
        view["background"] = *to_linear(as_color(style.background)), 1
    elif style.background == "sky":  # Behind a volume it is black.
        view["has_sky"], view["background"][3] = style.shading not in VOLUME_SHADINGS, 1
    low, high = info.voxel_bounds - info.corner
    if style.section:
        _place_section(view, style.section, info, (low + high) // 2)
    if style.has_floor:
        view["floor_voxel"][:3] = np.where(view["up"][:3], low, (low + high) // 2)
        view["floor_radius"] = _FLOOR_RADIUS * math.dist(low, high)
        color = _FLOOR_COLOR if style.floor is True else one_color(style.floor, "floor")
        view["floor_color"] = color_entries(color)[0]
    return view


def _place_section(view: Array, section: HalfSpace, info: SceneInfo, middle: Int64s) -> None:
    """Store the plane relative to a voxel in the scene's middle, so that float32 is precise enough for it."""
    normal = section.normal / np.abs(section.normal).max()
    normal /= np.linalg.norm(normal)
    point = (section.point - info.origin) / info.voxel_size - info.corner - middle
    # Move it slightly inwards, so that a plane on the voxels' faces shows the voxels that it keeps.
    height = np.clip(normal @ point - 2**-8, -1e30, 1e30)
    view["section_voxel"][:3], view["section"] = middle, (*normal, height)


def aim(view: Array, camera: Camera, size: tuple[int, int], info: SceneInfo) -> None:
    """Fill in a view's camera.

    Rays are float32, and so err by 2**-23 of the distance travelled. Those of a distant camera start in a
    plane just before the scene's box, `skipped` voxels ahead of the eye.
    """
    # Plain floats: for a camera that moves in each frame, NumPy would take five times as long.
    axes, pixel, scale = camera.axes(info.up).tolist(), camera.pixel_size(size), info.voxel_size
    forward, corners = axes[2], (info.voxel_bounds - info.corner).T.tolist()
    eye = [
        (at - origin) / scale - corner
        for at, origin, corner in zip(
            camera.eye.tolist(), info.origin.tolist(), info.corner.tolist(), strict=True
        )
    ]
    if camera.orthographic:
        pixel /= scale
    ahead = [
        ((low - at) * way, (high - at) * way)
        for (low, high), at, way in zip(corners, eye, forward, strict=True)
    ]
    nearest, farthest = sum(map(min, ahead)), sum(map(max, ahead))

    def start(skipped: float) -> list[float]:
        return [at + skipped * way for at, way in zip(eye, forward, strict=True)]

    def reach(skipped: float) -> float:
        """How far from the root's corner a ray may start."""
        return max(map(abs, start(skipped))) + pixel * max(size) * (1 if camera.orthographic else skipped)

    most, skipped = _MAX_DISTANCE + 4**info.depth, nearest - 16
    # Level of detail is reckoned from the rays' start, so skip only if the box is shallow for its distance.
    if nearest < max(_NEAR_VOXELS, 4 * (farthest - nearest)) or reach(skipped) > most:
        skipped = 0.0
    if reach(skipped) > most:
        raise ValueError(
            f"the camera's rays start {reach(0):.3g} voxels from the scene; the most is {_MAX_DISTANCE:,}, "
            "unless it looks at the scene with a narrow fov"
        )
    view["skipped"] = skipped
    view["eye_voxel"][:3], view["eye_offset"][:3] = zip(
        *(divmod(at, 1) for at in start(skipped)), strict=True
    )
    view["right"][:3], view["down"][:3], view["forward"][:3] = axes
    if SHADINGS[view["shading"]] == "depth":
        view["limits"] = farthest - skipped, max(nearest - skipped, 0)
    view["size"], view["pixel"], view["orthographic"] = size, pixel, camera.orthographic
    view["rows"] = 0, size[1]


def choose_sample(view: Array, sample: int, style: Style, up: str, coarseness: float) -> None:
    """Fill in what varies by sample. The first goes through the middle of each pixel, and of the sun."""
    x, y = (0.5 + sample / _PLASTIC) % 1, (0.5 + sample / _PLASTIC**2) % 1
    width, height = view["size"].tolist()
    view["sample"], view["center"], view["scatter"] = sample, (width / 2 - x, height / 2 - y), (x, y)
    view["turn"] = turn = math.cos(sample * _GOLDEN_ANGLE), math.sin(sample * _GOLDEN_ANGLE)
    view["share"] = share = sample / style.samples
    off = math.degrees(_SUN_RADIUS) * math.sqrt(share)
    view["sun_ray"][:3] = heading(style.sun[0] + off * turn[0], style.sun[1] + off * turn[1], up)
    # A `lod` of 0 can't be scaled, so if the pool forces a coarser frame it rises from 0 instead.
    view["lod"] = lod = style.lod * coarseness or (coarseness - 1) / 4
    # The radius, in pixels, within which normals are fitted. Later samples need more, for terraces.
    reach = min(max(4 * max(lod, float(view["smooth"])), 12), 48)
    view["normal_reach"] = max(reach, min(width, height) // 16) if sample else reach
    view["coarseness"] = coarseness
