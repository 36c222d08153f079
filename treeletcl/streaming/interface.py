"""What host and kernels share: the structs, and the header ``scene.h`` that is made for each scene."""

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.streaming.lines import INTERCEPT_BITS, SLOPE_BITS
from treeletcl.tree import accessors
from treeletcl.tree.header import Header, Index
from treeletcl.tree.schema import Schema

STREAM = "treelets"
"""The one stream of a scene's pool."""
FRACTION_BITS = 30
BLOCK_SLOTS = 64
"""Each block of this many slots has a stamp of its own, so that counting used slots can skip blocks."""


def _words(*names: str) -> list[Any]:
    return [(name, np.uint32) for name in names]


SCENE = np.dtype(
    [
        # The grid, as the bits of float64 numbers.
        ("origin", np.uint64, 3),
        ("voxel_size", np.uint64),
        # The root's corner: as a voxel index, and in the fixed point of coordinates.h, wrapped and rounded.
        ("index", np.int64, 3),
        ("corner", np.uint64, 3),
        ("voxel_inverse", np.int64),
        ("rough_corner", np.float32, 3),
        ("voxel_significand", np.float32),
        ("voxel_exponent", np.int32),
        # The first and the last voxel of the bounds, in tree space.
        ("low", np.int32, 3),
        ("last", np.int32, 3),
        ("depth", np.int32),
        # The pool: the address of the root's node, how an address splits (see `Budget`), and the last one.
        *_words("root", "quad_shift", "quad_mask", "last_quad", "request_capacity"),
        # The pass: the clock as slots and links store it (links.cl), and the work-items that have an item.
        *_words("stamp", "link_stamp", "item_count"),
        # Its flags: the items have waited; it is part of a frame; waiters keep their rows (task.h).
        *_words("resuming", "approximate", "in_place"),
    ],
    align=True,
)
"""Every kernel's first argument, which it reads as ``task.scene``."""
FEEDBACK = np.dtype(_words("waiter_count", "advanced", "rejected", "damaged", "used_count", "request_count"))
"""What kernels count, at the start of the feedback buffer::

    | FEEDBACK | REQUEST x request_capacity | a reserve REQUEST for each level | a stamp for each block |
"""
CHANGE = np.dtype(_words("action", "link", "slot", "checksum"))
"""A change of the link at address `link`, for ``change_links``."""
LINK, CHECK, UNLINK = range(3)
"""Actions: point it at `slot`; the same, if the treelet has `checksum`; mark it as missing."""
REQUEST = np.dtype(_words("link", "level", "votes", "distance", "checksum"))
"""A ray writes a missing link's address and its target's level. ``collect_requests`` copies the rest."""
WAITER = np.dtype([*_words("item", "stage", "link", "level"), ("cursor", np.int32, 3)])
"""What an item keeps while it waits. See kernels/task.h."""


def describe(header: Header, scene: Array) -> None:
    """Fill in the fields of a `SCENE` that come from the file's header."""
    for name, value in _grid_fields(header.origin, header.voxel_size, header.corner).items():
        scene[name] = value
    scene["low"] = low = np.subtract(header.low, header.corner).clip(0, 4**header.depth - 1)
    scene["last"] = np.maximum(np.subtract(header.high, header.corner) - 1, low)
    scene["depth"] = header.depth


@functools.lru_cache(maxsize=16)
def _grid_fields(origin: tuple[float, ...], voxel_size: float, index: Index) -> dict[str, Any]:
    """The grid for kernels/coordinates.h. Cached: fractions are slow, and few edits move the corner."""
    scene: dict[str, Any] = {}
    fraction, exponent = math.frexp(voxel_size)
    significand, exponent = 2 * fraction, exponent - 1
    unit = Fraction(2) ** (exponent - FRACTION_BITS)
    corner = [
        (Fraction(at) + step * Fraction(voxel_size)) // unit for at, step in zip(origin, index, strict=True)
    ]
    grid = np.array([*origin, voxel_size]).view(np.uint64)
    scene["origin"], scene["voxel_size"] = grid[:3], grid[3]
    scene["index"] = index
    scene["corner"] = [fixed % 2**64 for fixed in corner]
    scene["rough_corner"] = [float(max(-(2**127), min(fixed, 2**127))) for fixed in corner]
    scene["voxel_inverse"] = math.ceil(2**62 / Fraction(significand))
    scene["voxel_significand"], scene["voxel_exponent"] = significand, exponent
    return scene


@functools.lru_cache(maxsize=64)
def headers(schema: Schema, waiter: np.dtype[Any] = WAITER) -> dict[str, str]:
    """Return the OpenCL C headers that depend on a scene's attributes, by name."""
    from treeletcl.pool.structs import c_declaration  # It imports OpenCL, which `Budget` must not.

    structs = {"scene": SCENE, "feedback": FEEDBACK, "request": REQUEST, "waiter": waiter, "change": CHANGE}
    scene = [
        accessors.definitions(schema),
        f"#define TCL_FRACTION_BITS {FRACTION_BITS}",
        f"#define TCL_SLOPE_BITS {SLOPE_BITS}\n#define TCL_INTERCEPT_BITS {INTERCEPT_BITS}",
        *(c_declaration(dtype, f"tcl_{name}") for name, dtype in structs.items()),
        f"#define TCL_CHECK {CHECK}u\n#define TCL_UNLINK {UNLINK}u\n#define TCL_BLOCK_SLOTS {BLOCK_SLOTS}u",
        "#define TCL_REQUESTS(feedback) ((global tcl_request *)((feedback) + 1))",
        "#define TCL_BLOCK_STAMPS(feedback, capacity) "
        "((global uint *)(TCL_REQUESTS(feedback) + (capacity) + TCL_MAX_DEPTH))",
    ]
    return {"scene.h": "\n".join(scene), "attributes.h": accessors.getters(schema)}
