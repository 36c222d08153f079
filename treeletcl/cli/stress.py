"""``treeletcl stress``."""

import importlib
import pkgutil
import runpy
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from treeletcl.cli.common import command, json_option, local_path, print_json, progress_bar

if TYPE_CHECKING:
    from treeletcl.stress import Trace

_VIEW_COUNT = 6


@command(
    "treeletcl stress -o stress.json --plot stress.png",
    "treeletcl stress --trace game.trace --strategy auto --strategy mine.py:MyStrategy",
    "treeletcl stress --trace game.trace --strategy auto --baseline stress.json",
    "treeletcl stress --scene scan.tlt --pattern trace --eviction mine.py:MyPolicy",
    "treeletcl stress --soak 600",
)
@click.option(
    "--strategy",
    multiple=True,
    metavar="NAME",
    help="A strategy's name, or your own as FILE.py:CLASS or MODULE:CLASS. Default: all.",
)
@click.option(
    "--trace",
    type=local_path,
    metavar="FILE",
    help="Replay a file from treeletcl.stress.record, in place of the patterns.",
)
@click.option(
    "--scene",
    type=local_path,
    metavar="FILE",
    help="The scene to record a trace from. Default: a small landscape.",
)
@click.option(
    "--pattern",
    multiple=True,
    metavar="NAME",
    help="contiguous, clustered, strided, random or trace. Default: all.",
)
@click.option(
    "--dirty", type=int, multiple=True, metavar="N", help="Dirty slots a flush. Default: 16, 128 and 1024."
)
@click.option(
    "--slot-bytes",
    multiple=True,
    metavar="SIZE",
    help="A slot's size in each of two streams. Default: 1, 2, 4 and 16 KiB.",
)
@click.option(
    "--stream", multiple=True, metavar="SIZE", help="A slot's size in one stream, in place of --slot-bytes."
)
@click.option(
    "--no-kernels-store",
    is_flag=True,
    help="Promise that kernels only read the pool, which lets ranges bridge gaps.",
)
@click.option(
    "--beside-kernel",
    type=float,
    metavar="SECONDS",
    help="Upload beside a kernel of so many seconds, and time that too.",
)
@click.option(
    "--repeats", type=int, metavar="N", help="Interleaved repeats. Default: 7, and more of quick workloads."
)
@click.option(
    "--baseline",
    type=local_path,
    metavar="FILE",
    help="Fail if a strategy is slower than in this report from --output.",
)
@click.option(
    "--eviction", multiple=True, metavar="FILE.py:CLASS", help="An eviction policy to compare on the trace."
)
@click.option(
    "--allocator", multiple=True, metavar="FILE.py:CLASS", help="An allocator to compare on the trace."
)
@click.option(
    "--soak",
    type=float,
    metavar="SECONDS",
    help="Instead of timing, use each strategy at random for so long in all.",
)
@click.option("--output", "-o", type=local_path, metavar="FILE", help="Write the report as JSON.")
@click.option("--plot", type=local_path, metavar="FILE", help="Draw the timings, as a .png.")
@json_option
def stress(
    strategy: tuple[str, ...],
    trace: Path | None,
    scene: Path | None,
    pattern: tuple[str, ...],
    dirty: tuple[int, ...],
    slot_bytes: tuple[str, ...],
    stream: tuple[str, ...],
    no_kernels_store: bool,
    beside_kernel: float | None,
    repeats: int | None,
    baseline: Path | None,
    eviction: tuple[str, ...],
    allocator: tuple[str, ...],
    soak: float | None,
    output: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Time the upload strategies on this device, check every byte, and recommend one.

    Exits with 1 if a byte is wrong, or a strategy is slower than in the baseline. Repeat --strategy,
    --pattern, --dirty, --slot-bytes, --stream, --eviction and --allocator for several values.
    """
    from treeletcl import stress as tests
    from treeletcl.display.sizes import parse_size
    from treeletcl.pool import UPLOAD_STRATEGIES
    from treeletcl.stress.results import load_cases
    from treeletcl.stress.runs import DIRTY_COUNTS, SLOT_BYTES

    strategies = [
        _load(name, "--strategy", "upload") if ":" in name or name.endswith(".py") else name
        for name in strategy or UPLOAD_STRATEGIES
    ]
    policies = [_load(name, "--eviction", "rank") for name in eviction]
    allocators = [_load(name, "--allocator", "allocate") for name in allocator]
    sizes = [parse_size(size, "--slot-bytes") for size in slot_bytes]
    streams = {f"stream{index}": parse_size(size, "--stream") for index, size in enumerate(stream)}
    patterns = [name for name in pattern or (() if trace else tests.PATTERNS) if name != "trace"]
    for_timing = [dirty, pattern, scene, trace, plot, baseline, beside_kernel, eviction, allocator]
    if soak is not None and (any(for_timing) or len(sizes) > 1):
        raise ValueError(
            "--soak takes only --strategy, one --slot-bytes or --stream, --no-kernels-store, -o and --json"
        )
    if (trace and scene) or (sizes and streams):
        raise ValueError(
            f"give {'--trace or --scene' if trace and scene else '--slot-bytes or --stream'}, not both"
        )
    if trace and not patterns and (dirty or sizes or streams):
        raise ValueError(
            "a trace has its own slots and streams; --dirty, --slot-bytes and --stream need a --pattern"
        )
    _check_outputs(output, plot, baseline)
    before = tests.StressReport("", load_cases(baseline)) if baseline else None

    with _tracebacks_from_user_code(), progress_bar() as progress:
        shared: dict[str, Any] = {"streams": streams or None, "progress": progress}
        if soak is not None:
            report = tests.run_soak(
                soak,
                strategies,
                slot_bytes=(sizes or [4096])[0],
                kernels_store=not no_kernels_store,
                **shared,
            )
        else:
            wants_trace = scene or policies or allocators or not pattern or "trace" in pattern
            recorded = tests.Trace.load(trace) if trace else _record(scene) if wants_trace else None
            compared: dict[str, Any] = {}
            if recorded:
                compared["allocators"] = tests.compare_allocators(recorded, allocators)
                if recorded.steps or policies:
                    compared["policies"] = tests.compare_policies(recorded, policies)
            report = tests.run_stress(
                strategies,
                slot_bytes=sizes or SLOT_BYTES,
                dirty_counts=dirty or DIRTY_COUNTS,
                patterns=patterns,
                trace=recorded,
                kernels_store=False if no_kernels_store else None,
                beside_kernel=beside_kernel,
                repeats=repeats,
                **shared,
            )
            report = replace(report, **compared)
    try:
        report = report.against(before) if before else report
    finally:  # Report the run even if the baseline doesn't match it.
        if as_json:
            print_json(report.as_dict())
        else:
            print(report.table())
        if output:
            report.save_json(output)
        if plot:
            report.save_plot(plot)
    if not report.passed:
        sys.exit(1)


def _check_outputs(output: Path | None, plot: Path | None, baseline: Path | None) -> None:
    from treeletcl.files.writing import check_replaceable
    from treeletcl.render.image_files import PICTURE
    from treeletcl.stress.results import REPORT

    for name, path, suffix, kind in (
        ("--output", output, ".json", REPORT),
        ("--plot", plot, ".png", PICTURE),
    ):
        if path and path.suffix.lower() != suffix:
            raise ValueError(f"{name} is {path}; give a name that ends in {suffix}")
        if path:
            check_replaceable(path, kind)
    if output and baseline and output.resolve() == baseline.resolve():
        raise ValueError(f"--output would replace the baseline {baseline}; name another file")
    if plot:
        importlib.import_module("treeletcl.stress.plot")  # Fails now if matplotlib is missing.


@contextmanager
def _tracebacks_from_user_code() -> Iterator[None]:
    """An error inside the user's class needs its traceback, unlike a mistake on the command line."""
    try:
        yield
    except (ValueError, OSError) as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            is_ours = frame.f_globals.get("__name__", "").startswith("treeletcl.")
            if frame.f_code.co_name in ("upload", "rank", "allocate", "allocate_run", "free") and not is_ours:
                raise RuntimeError(f"{frame.f_code.co_qualname} failed") from error
        raise


def _load(name: str, flag: str, method: str) -> Any:
    """Return the class that FILE.py:CLASS or MODULE:CLASS names."""
    home, colon, attribute = name.rpartition(":")
    if name.endswith(".py") or not colon:
        raise ValueError(f"{flag} is {name}; name the class too, as in {name}:MyClass")
    sys.path.append(str(Path(home).parent if home.endswith(".py") else Path.cwd()))
    try:
        found = runpy.run_path(home).get(attribute) if home.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {flag} {name}: {error}") from error
    if not hasattr(found, method):
        raise ValueError(f"{home} has no class {attribute} with the method {method}")
    return found


def _record(path: Path | None) -> "Trace":
    """Draw a scene from six sides, in small pictures, through a pool of a quarter of its size."""
    import treeletcl as tcl
    from treeletcl.builder.landscape import landscape
    from treeletcl.stress import record

    if path is None:
        with tempfile.TemporaryDirectory() as folder:
            tcl.build(landscape(512), path := Path(folder, "landscape.tlt"), treelet_bytes=1024)
            return _record(path)
    with tcl.open(path) as scene:
        info = scene.info
    slot_count = min(max(info.treelet_count // 4, 64), 4096)
    with tcl.open(path, device_memory=slot_count * info.treelet_bytes) as scene, record(scene) as recording:
        renderer, camera = tcl.Renderer(scene, size=(160, 90), samples=1), tcl.Camera.framing(scene)
        for view in range(_VIEW_COUNT):
            renderer.render(camera.orbit(360 * view / _VIEW_COUNT, up=info.up))
    return recording.trace
