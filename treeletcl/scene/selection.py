"""Which devices a scene may use: those that get a small trace right. Some drivers miscompile kernels."""

import functools
import hashlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
import pyopencl as cl

from treeletcl.errors import DeviceError, TreeletError
from treeletcl.opencl.device import (
    all_devices,
    build_problem,
    compiler_of,
    context_of,
    default_context,
    is_cpu,
    kernel_folder,
    resolve_queue,
    selectors,
)

_SCENE = Path(__file__).with_name("known_answers.tlt")
"""A solid cube from voxel 0 to 7 on each axis with label 1, and the voxel (39, -41, 58) with label 2."""
_RAYS = [
    # Origin, direction, and the right t, voxel, normal and label.
    ((-0.5, 0.5, 0.5), (1, 0, 0), 0.5, (0, 0, 0), (-1, 0, 0), 1),
    ((2.5, 3.25, 20), (0.25, 0.125, -4), 3, (3, 3, 7), (0, 0, 1), 1),
    ((6.5, 5.5, 4.5), (0, -1, 0), 0, (6, 5, 4), (0, 0, 0), 1),
    ((10.5, -1, 9.5), (3, -4, 5), 9.75, (39, -41, 58), (0, 1, 0), 2),
    ((-3e7 + 39.5, -40.5, 4e7 + 59), (0.6, 0, -0.8), 5e7, (39, -41, 58), (0, 0, 1), 2),
    ((8.5, 0.5, 0.5), (0, 1, 1), np.inf, (0, 0, 0), (0, 0, 0), 0),
]


@dataclass(frozen=True)
class DeviceInfo:
    """One OpenCL device. `problem` says why it is unusable; `selector` is its ``PYOPENCL_CTX`` value."""

    name: str
    platform: str
    kind: str
    memory_bytes: int
    selector: str
    chosen: bool
    problem: str | None


def list_devices() -> list[DeviceInfo]:
    """Describe every device, with the outcome of a small trace on each."""
    try:
        chosen = tracing_queue().device
    except DeviceError:
        chosen = None
    return [
        DeviceInfo(
            name=device.name.strip(),
            platform=device.platform.name,
            kind="GPU" if device.type & cl.device_type.GPU else "CPU" if is_cpu(device) else "other",
            memory_bytes=device.global_mem_size,
            selector=selectors()[device],
            chosen=device == chosen,
            problem=_problem(device),
        )
        for device in all_devices()
    ]


def tracing_queue(queue: cl.CommandQueue | None = None) -> cl.CommandQueue:
    """As `resolve_queue`, but a device that traces wrongly is passed over, or refused if it was asked for."""
    queue = cl.CommandQueue(default_context(_problem)) if queue is None else resolve_queue(queue)
    if problem := _problem(queue.device):
        raise DeviceError(
            f"{queue.device.name.strip()} is unusable: {problem}. Update its driver, or choose another "
            "device from `treeletcl devices`"
        )
    return queue


@functools.cache
def _problem(device: cl.Device) -> str | None:
    """The trace takes a second to compile, so success is remembered on disk, as an empty file."""
    passed = platformdirs.user_cache_path("treeletcl") / "devices" / _fingerprint(device)
    with suppress(OSError):
        if passed.exists():
            return None
    if not (problem := build_problem(device) or _trace_problem(device)):
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return problem


def _fingerprint(device: cl.Device) -> str:
    """A hash of the device, its driver and all that its compiler is given."""
    digest = hashlib.sha256(repr(compiler_of(device)).encode())
    for path in sorted(kernel_folder().iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _trace_problem(device: cl.Device) -> str | None:
    from treeletcl.scene.queries import Queries
    from treeletcl.streaming.streamer import SceneStreamer
    from treeletcl.tree.store import Store

    origins, directions, *expected = map(np.array, zip(*_RAYS, strict=True))
    try:
        with Store(_SCENE) as store, ExitStack() as stack:
            queue = cl.CommandQueue(context_of(device))
            streamer = SceneStreamer(lambda: store, None, queue, "auto", None, grows=False)
            stack.callback(streamer.close)
            queries = Queries(streamer, streamer.header)
            stack.callback(queries.runner.close)
            hits = queries.cast(queries.rays(origins, directions, np.inf, 0), None)
    except (TreeletError, ValueError, cl.Error) as error:
        return "a test trace that works elsewhere fails on it with: " + " ".join(str(error).split())[:300]
    found = {"t": hits.t, "voxel": hits.voxel, "normal": hits.normal, "label": hits.attributes["label"]}
    for (name, values), right in zip(found.items(), expected, strict=True):
        is_right = np.isclose(values, right, rtol=0, atol=1e-3).reshape(len(right), -1).all(axis=1)
        if not is_right[ray := is_right.argmin()]:
            return f"its compiler gets a test trace wrong, with {name} = {values[ray]} for {right[ray]}"
    return None
