"""What each kernel's parameters are declared as.

A driver tells that only of a program that it compiled from source. Intel's takes a second for that, and a
few milliseconds to load PyOpenCL's cached binary, so the declarations are cached on disk too.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import platformdirs
import pyopencl as cl


class Declaration(NamedTuple):
    """One parameter of a kernel."""

    type_name: str
    name: str
    is_const: bool


_Kernels = dict[str, list[Declaration]]
_of_program: dict[int, _Kernels] = {}
"""By each program's handle, since a kernel leads back to nothing else of it."""


def declarations(kernel: cl.Kernel) -> list[Declaration]:
    """Return the parameters of a kernel whose program `describe` has seen."""
    return _of_program[kernel.program.int_ptr][kernel.function_name]


def describe(program: cl.Program, inputs: object, compile_anew: Callable[[], cl.Program]) -> None:
    """Find a program's declarations. `inputs` is all that its compiler was given."""
    name = hashlib.sha256(repr(inputs).encode()).hexdigest()
    path = platformdirs.user_cache_path("treeletcl") / "parameters" / name
    try:
        stored = json.loads(path.read_bytes())
        kernels = {kernel: [Declaration(*row) for row in rows] for kernel, rows in stored.items()}
    except (OSError, ValueError):  # It is missing, or another process is writing it.
        try:
            kernels = _ask_driver(program)
        except cl.Error:
            kernels = _ask_driver(compile_anew())
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(kernels), encoding="utf-8")
    _of_program[program.int_ptr] = kernels


def _ask_driver(program: cl.Program) -> _Kernels:
    def declaration(kernel: Any, index: int) -> Declaration:
        info = cl.kernel_arg_info
        type_name, name, qualifiers = (
            kernel.get_arg_info(index, key) for key in (info.TYPE_NAME, info.NAME, info.TYPE_QUALIFIER)
        )
        return Declaration(type_name, name, bool(qualifiers & cl.kernel_arg_type_qualifier.CONST))

    return {
        kernel.function_name: [declaration(kernel, index) for index in range(kernel.num_args)]
        for kernel in program.all_kernels()
    }
