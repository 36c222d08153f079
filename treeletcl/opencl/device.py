"""Choosing an OpenCL device, building programs for it, and keeping and mapping its buffers."""

import functools
import gc
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from treeletcl.arrays.types import Bytes
from treeletcl.errors import DeviceError
from treeletcl.opencl.parameters import describe
from treeletcl.opencl.runtimes import install_advice, load_failures, platforms

_PROBE = "kernel void probe(global uint *word) { *word = popcount(*word); }"
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([\w.]+)[">]', re.MULTILINE)
_BYTE = np.dtype(np.uint8)
_enqueue_map: Any = cl.enqueue_map_buffer  # PyOpenCL's stubs give it the wrong result.

_opencl_process: int | None = None


def check_process() -> None:
    """Refuse OpenCL work in the forked child of a process that had used OpenCL, where it would hang."""
    global _opencl_process
    if _opencl_process is None:
        _opencl_process = os.getpid()
        if hasattr(os, "register_at_fork"):
            # A child that collects its parent's garbage releases OpenCL objects, which can crash it.
            os.register_at_fork(after_in_child=gc.freeze)
    if _opencl_process != os.getpid():
        raise DeviceError("OpenCL does not survive a fork; use threads, or multiprocessing's 'spawn' method")


def all_devices() -> list[cl.Device]:
    """Return every device of every platform, the fastest kind first."""
    check_process()
    return sorted(selectors(), key=_rank)


def default_context(problem: Callable[[cl.Device], str | None] | None = None) -> cl.Context:
    """Return a context on the device that ``PYOPENCL_CTX`` names, or else on the best one that works.

    `problem` says why a device doesn't. By default it is `build_problem`.
    """
    devices, problem = all_devices(), problem or build_problem
    if wanted := os.environ.get("PYOPENCL_CTX"):
        if named := _named_device(wanted):
            return context_of(named)
        message = f"PYOPENCL_CTX={wanted!r} names no device; `treeletcl devices` lists the choices."
        raise DeviceError("\n".join([message, *load_failures()]))
    for device in devices:
        if not problem(device):
            return context_of(device)
    problems = "".join(f" {device.name.strip()}: {problem(device)}." for device in devices)
    raise DeviceError("\n".join([f"No OpenCL device works.{problems}", *load_failures(), install_advice()]))


def resolve_queue(queue: cl.CommandQueue | None = None) -> cl.CommandQueue:
    """Return the caller's queue, checked, or a new one on the default device."""
    check_process()
    if queue is None:
        return cl.CommandQueue(default_context())
    if not isinstance(queue, cl.CommandQueue):
        raise TypeError(f"queue must be a pyopencl.CommandQueue, not {type(queue).__name__}")
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise ValueError("queue runs commands out of order; treeletcl needs an in-order queue")
    return queue


def is_cpu(device: cl.Device) -> bool:
    """Whether the device is the host's own processor."""
    return bool(device.type & cl.device_type.CPU) and not device.type & cl.device_type.GPU


def map_bytes(
    queue: cl.CommandQueue, buffer: cl.Buffer, offset: int, size: int, *, invalidate: bool = False
) -> tuple[Bytes, cl.Event]:
    """Map a region, usable once the event has ended, until `unmap_bytes` or until the array is dropped."""
    flags = cl.map_flags.WRITE_INVALIDATE_REGION if invalidate else cl.map_flags.READ | cl.map_flags.WRITE
    array, event = _enqueue_map(queue, buffer, flags, offset, (size,), _BYTE, is_blocking=False)
    return array, event


def unmap_bytes(queue: cl.CommandQueue, array: Any) -> cl.Event:
    """Give back an array from `map_bytes`."""
    event: cl.Event = array.base.release(queue)
    return event


def default_memory(device: cl.Device) -> int:
    """Return the default `device_memory`: 1 GiB, or a quarter of the device."""
    return min(1 << 30, device.global_mem_size // 4)


def largest_group(kernel: cl.Kernel, device: cl.Device, wanted: int) -> int:
    """Return the group size `wanted` or, if the kernel cannot have it, the largest power of two it can."""
    limit: int = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    return wanted if wanted <= limit else 1 << limit.bit_length() - 1


class KeptBuffers:
    """Device buffers by name, which are kept from call to call and grow as needed."""

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._buffers: dict[int | str, cl.Buffer] = {}

    def get(self, name: int | str, size: int) -> cl.Buffer:
        """Return a buffer of at least `size` bytes, with undefined contents."""
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)  # Free the old one first: both may not fit.
            self._buffers[name] = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        return self._buffers[name]

    def clear(self) -> None:
        """Free all buffers."""
        self._buffers.clear()


def kernel_source(name: str) -> str:
    """Return the text of a file in ``kernels/``."""
    return (kernel_folder() / name).read_text(encoding="utf-8")


def build_program(
    context: cl.Context, source: str, headers: Mapping[str, str] | None = None, options: tuple[str, ...] = ()
) -> cl.Program:
    """Build OpenCL C 1.2. Programs are cached for each context.

    ``#include "name"`` takes `headers[name]` or a file of ``kernels/``, each once. They are pasted in here
    because drivers disagree on include paths and their caches miss changes to included files.
    """
    pasted: set[str] = set()

    def paste(text: str, label: str) -> str:
        def include(match: re.Match[str]) -> str:
            name = match[1]
            if name in pasted:
                return ""
            pasted.add(name)
            if headers and name in headers:
                included = headers[name]
            elif (kernel_folder() / name).is_file():
                included = kernel_source(name)
            else:
                return match[0]
            line = text.count("\n", 0, match.end()) + 1
            return f'{paste(included, name)}\n#line {line} "{label}"\n'

        return f'#line 1 "{label}"\n{_INCLUDE.sub(include, text)}'

    with device_errors("building a kernel"):
        return _build(context, paste(source, "source"), options)


class device_errors:
    """Turns PyOpenCL's errors into a `DeviceError` that says what was being done."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.MemoryError):
            raise DeviceError(
                f"The device ran out of memory while {self._doing}; ask for less ({error})"
            ) from error
        if isinstance(error, cl.Error):
            raise DeviceError(f"OpenCL failed while {self._doing}: {error}") from error


@functools.lru_cache(maxsize=64)
def _build(context: cl.Context, source: str, options: tuple[str, ...] = ()) -> cl.Program:
    every = ["-cl-std=CL1.2", "-cl-kernel-arg-info", *options]

    def build(cache_dir: Any = None) -> cl.Program:
        with warnings.catch_warnings():
            # NVIDIA and Intel print remarks on every successful build.
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program: cl.Program = cl.Program(context, source).build(every, cache_dir=cache_dir)
        return program

    inputs = source, every, [compiler_of(device) for device in context.devices]
    describe(program := build(), inputs, lambda: build(cache_dir=False))
    return program


def compiler_of(device: cl.Device) -> tuple[str | None, ...]:
    """Return what decides a device's binaries, besides the source and the options of a build."""
    driver = device.name, device.version, device.driver_version, device.platform.version
    return *driver, os.environ.get("PYOPENCL_BUILD_OPTIONS")


@functools.cache
def kernel_folder() -> Path:
    """The wheel holds ``kernels/`` inside the package; a checkout holds it beside."""
    package = Path(__file__).parents[1]
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


@functools.cache
def context_of(device: cl.Device) -> cl.Context:
    """Return the one context that the library makes for a device."""
    return cl.Context([device])


@functools.cache
def build_problem(device: cl.Device) -> str | None:
    """Return why a device cannot run a program at all, or None if it can."""
    if not device.endian_little:
        return "it is big-endian"
    try:
        _build(context_of(device), _PROBE)
    except cl.Error as error:
        return "it cannot build a program: " + " ".join(str(error).split())[:300]
    return None


def _rank(device: cl.Device) -> tuple[bool, bool, bool, int]:
    """GPUs first and discrete before integrated. Of two CPU runtimes Intel's is the faster."""
    return (
        not device.type & cl.device_type.GPU,
        bool(device.host_unified_memory),
        is_cpu(device) and "Intel" not in device.platform.name,
        -device.max_compute_units,
    )


@functools.cache
def selectors() -> dict[cl.Device, str]:
    """Return each device's value for ``PYOPENCL_CTX``."""
    return {
        device: f"{platform_index}:{device_index}"
        for platform_index, platform in enumerate(platforms())
        for device_index, device in enumerate(platform.get_devices())
    }


def _named_device(wanted: str) -> cl.Device | None:
    """Read ``platform:device`` as PyOpenCL does: each is an index or a part of a name, or else the first.

    PyOpenCL's own function knows only the platforms that the loader lists.
    """

    def matches(choices: list[Any], answer: str) -> list[Any]:
        if (answer := answer or "0").isdecimal() and int(answer) < len(choices):
            return [choices[int(answer)]]
        return [choice for choice in choices if answer.lower() in choice.name.lower()]

    platform, _, devices = wanted.partition(":")
    found = matches(platforms(), platform)
    return next(iter(matches(found[-1].get_devices(), devices.split(",")[0])), None) if found else None
