"""The structs that a world's kernels share with the host, and the headers that declare them."""

import functools
from typing import Any

import numpy as np
from pyopencl import cltypes

from treeletcl.pool.structs import c_declaration
from treeletcl.streaming import interface
from treeletcl.world import attributes
from treeletcl.world.transforms import MATRIX_BITS


def _integers(*names: str) -> list[Any]:
    return [(name, np.int32) for name in names]


EMPTY_WORLD = 2**31
"""A child in the top-level tree is a node's number, the complement of an instance's ordinal, or this."""
MODEL = np.dtype(
    [
        # As in a `SCENE`.
        ("index", np.int64, 3),
        ("low", np.int32, 3),
        ("last", np.int32, 3),
        *_integers("depth", "link", "kind", "value_bytes"),
    ],
    align=True,
)
INSTANCE = np.dtype(
    [
        # The rows of the matrix that takes a vector in the world's tree space to one in the model's. `w` is
        # half the extent of the voxels on that axis, plus a margin for rounding.
        ("rows", cltypes.float4, 3),
        # The middle of the voxels in the world's tree space. `w` of the offset bounds the matrix's row sums.
        ("middle_voxel", cltypes.int4),
        ("middle_offset", cltypes.float4),
        # Copies from the model, which save a dependent load: `low` and `depth`, then `last` and `link`.
        ("low", cltypes.int4),
        ("last", cltypes.int4),
        *_integers("exponent", "model", "index"),
        # A voxel's three edges in the world's tree space, and the lengths of the longest and the shortest.
        ("width", np.float32),
        ("thickness", np.float32),
        ("edges", np.float32, 9),
        ("padding", np.int32, 2),
        # The matrix and the middle in fixed point, as `transforms.WORDS` has them.
        ("fixed", np.int64, 9),
        ("middle", np.int64, 3),
    ]
)
"""The device's instances are sorted by their keys. An instance's ordinal is its position in that order."""
WAITER = np.dtype(
    [
        *interface.WAITER.descr,
        # The instance that the ray waits in, and whether `cursor` is a cell of it yet.
        *_integers("ordinal", "has_cursor"),
        # The nearest hit in the instances before that one.
        ("nearest", np.int32),
        ("nearest_t", np.float32),
        # The hit that a march reported last.
        ("last_ordinal", np.int32),
        ("last_t", np.float32),
        ("last_cell", np.int32, 3),
        # No other instance has a hit before `horizon`. Up to there the march `is_alone` in that instance.
        ("horizon", np.float32),
        ("is_alone", np.int32),
    ]
)


@functools.lru_cache(maxsize=64)
def headers(kinds: attributes.Kinds, has_one_instance: bool) -> dict[str, str]:
    """Return ``scene.h`` and ``attributes.h`` for a world."""
    own = interface.headers(attributes.joined(kinds), WAITER)
    scene = [
        own["scene.h"],
        f"#define TCL_WORLD\n#define TCL_ONE_INSTANCE {has_one_instance:d}",
        f"#define TCL_MATRIX_BITS {MATRIX_BITS}\n#define TCL_EMPTY_WORLD {EMPTY_WORLD}u",
        c_declaration(MODEL, "tcl_model"),
        c_declaration(INSTANCE, "tcl_instance"),
    ]
    if len(kinds) < 2:
        return own | {"scene.h": "\n".join(scene)}
    scene.append("#undef TCL_VALUE_BYTES\n#define TCL_VALUE_BYTES task->value_bytes")
    return {"scene.h": "\n".join(scene), "attributes.h": attributes.getters(kinds)}
