"""Finding the OpenCL platforms, and saying why an installed runtime offers none."""

import ctypes
import functools
import importlib.metadata
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyopencl as cl

_INTEL_NAMES = "libintelocl.so", "intelocl64.dll"
_TBB = "libtbb.so.12"
_TBB_SYMBOL = re.compile(r"undefined symbol: \w*tbb", re.IGNORECASE)
_POINTER = ctypes.c_void_p


@functools.cache
def platforms() -> list[cl.Platform]:
    """Return the platforms that the ICD loader lists, and that of the ``cpu`` extra."""
    intel = None
    if path := _installed("intel-opencl-rt", *_INTEL_NAMES):
        with suppress(OSError):
            intel = _load_intel(path)
        # The extra's own .icd file has a dead path. This lets the caller's PyOpenCL code see it too.
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(dict.fromkeys([*_named_libraries(), path]))
    try:
        listed = cl.get_platforms()
    except cl.Error:
        listed = []
    return listed + [each for each in (_platforms_of(intel) if intel else []) if each not in listed]


def load_failures() -> list[str]:
    """Return a sentence with the cause and the remedy for each installed runtime that does not load."""
    platforms()
    libraries = _named_libraries()
    vendors = os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors" if sys.platform == "linux" else None)
    for entry in sorted(Path(vendors).glob("*.icd")) if vendors else []:
        with suppress(OSError):
            libraries.append(os.fsdecode(entry.read_bytes().strip()))
    failures = []
    for library in dict.fromkeys(libraries):
        try:
            ctypes.CDLL(library)
        except OSError as error:
            cause = str(error).removeprefix(f"{library}: ").rstrip(".")
            failures.append(f"The OpenCL runtime {library} does not load: {cause}. {_remedy(library, cause)}")
    return failures


def install_advice() -> str:
    """Say what to install for a device, leaving out what is installed."""
    has_extra = _installed("intel-opencl-rt", *_INTEL_NAMES)
    choices = [] if has_extra or sys.platform == "darwin" else ['pip install "treeletcl[cpu]" on x86-64']
    choices += ["apt install pocl-opencl-icd"] * (sys.platform == "linux")
    choices.append("conda install -c conda-forge pocl-cpu")
    runtime = "another CPU runtime" if has_extra else "a CPU runtime"
    return f"Install your GPU's OpenCL driver, or {runtime}: {', or '.join(choices)}."


def _remedy(library: str, cause: str) -> str:
    if _TBB_SYMBOL.search(cause):
        return (
            f"Another package has loaded an older {_TBB} into this process. Call treeletcl.list_devices() "
            "before importing it, and take any older TBB out of LD_PRELOAD and LD_LIBRARY_PATH."
        )
    if library == _installed("intel-opencl-rt", *_INTEL_NAMES):
        return "Repair it: pip install --force-reinstall intel-opencl-rt intel-cmplr-lib-rt"
    return "Install the library that is missing, or reinstall that driver."


def _load_intel(path: str) -> ctypes.CDLL:
    """Load Intel's runtime, even after a package such as Open3D has loaded an older TBB.

    Both TBBs have the same soname, so the runtime would bind to the older one, which lacks symbols. But the
    linker searches global libraries first, so loading the newer one with RTLD_GLOBAL binds the runtime to it.
    Libraries loaded earlier are already bound, and keep the older. If the older is itself global, the runtime
    would get a mix of both, so the error is raised instead.
    """
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        own = _installed("tbb", _TBB)
        if not (own and _TBB_SYMBOL.search(str(error))) or hasattr(ctypes.CDLL(None), "TBB_runtime_version"):
            raise
    ctypes.CDLL(own, ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(path)


def _platforms_of(runtime: ctypes.CDLL) -> list[cl.Platform]:
    """Get a runtime's platform without the ICD loader. Its objects carry their own dispatch table.

    The loader misses the extra if it had started earlier, and on Windows in any process with an
    administrator's rights, where it reads only the registry.
    """
    find = ctypes.CFUNCTYPE(_POINTER, ctypes.c_char_p)(("clGetExtensionFunctionAddress", runtime))
    if find(b"clIcdSetPlatformDispatchDataKHR"):  # Under version 2 of the extension, they need the loader.
        return []
    ask = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_uint32, _POINTER, _POINTER)(
        find(b"clIcdGetPlatformIDsKHR")
    )
    handle = _POINTER()
    ask(1, ctypes.byref(handle), None)
    wrap: Any = cl.Platform.from_int_ptr
    return [wrap(handle.value)] if handle.value else []


def _named_libraries() -> list[str]:
    return [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]


@functools.cache
def _installed(distribution: str, *names: str) -> str | None:
    """Return the path of a file that pip installed."""
    with suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files(distribution) or []:
            if file.name in names:
                return str(Path(file.locate()).resolve())
    return None
