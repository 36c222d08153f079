"""Loops compiled by Numba. They hold no GIL and allocate nothing: callers pass in every array.

Importing Numba takes a third of a second, so opening a scene, rays and pictures never import this module.
Numbers in compiled code are int64, masks included, because Numba makes a float of int64 with uint64.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from treeletcl.arrays.types import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_SHARED = "arrays/compiled.py", "tree/layout.py", "tree/encoding.py"
"""The files whose functions and constants get compiled into those of other files."""
_VERSION = zlib.crc32(b"".join(Path(__file__).parents[1].joinpath(name).read_bytes() for name in _SHARED))


def compiled(function: _Function) -> _Function:
    """Compile a function at its first call from Python, and keep the code on disk."""
    # Numba invalidates its cache only if the function's own file changes, so put `_SHARED`'s hash in the key.
    function.__qualname__ += f"_{_VERSION:x}"
    try:
        return cast(_Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return cast(_Function, numba.njit(**_OPTIONS)(function))


def helper(function: _Function) -> _Function:
    """Compile a function that only other compiled functions call."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}
    return cast(_Function, numba.njit(**options)(function))


def plain(array: Array, dtype: DTypeLike | None = None) -> Array:
    """Return an array contiguous, aligned and writable. Numba would recompile for any other kind."""
    return np.require(array, dtype, ["C", "A", "W"])


def _instruction(emit: Callable[[Any, Any], Any]) -> Callable[[Any], int]:
    def typed(_: Any, number: Any) -> Any:
        return numba.int64(numba.int64), lambda _, builder, __, arguments: emit(builder, arguments[0])

    return cast(Callable[[Any], int], intrinsic(typed))


count_bits = _instruction(lambda builder, x: builder.ctpop(x))
bit_length = _instruction(
    lambda builder, x: builder.sub(x.type(64), builder.ctlz(x, builder.icmp_signed("!=", x, x).type(0)))
)
as_int: Callable[[Any], int] = cast(Any, np.int64)
"""Widen to int64. It also hides a literal, for which Numba would compile a helper a second time."""
as_index: Callable[[Any], int] = cast(Any, np.uint64)
"""Make an index unsigned. Numba tests signed ones for wraparound, which blocks vectorization."""


@helper
def copy_items(source: Array, start: int, target: Array, to: int, count: int) -> None:
    """Do ``target[to : to + count] = source[start : start + count]``, from the first item on."""
    for item in range(count):
        target[as_index(to + item)] = source[as_index(start + item)]


@helper
def copy_row(source: Array, row: int, target: Array, to: int, width: int) -> None:
    """Copy one row between flat arrays. For a few items, a vectorized loop's set-up would cost the most."""
    if width > 4:
        copy_items(source, row * width, target, to * width, width)
        return
    for item in range(4):
        if item < width:
            target[as_index(to * width + item)] = source[as_index(row * width + item)]
