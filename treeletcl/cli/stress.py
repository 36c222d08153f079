"""``treeletcl stress``."""

import pkgutil
import runpy
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from treeletcl.cli.common import JsonOption, examples, print_json, progress_bar
from treeletcl.cli.parameters import option

EXAMPLES = examples(
    "treeletcl stress -o stress.json --plot stress.png",
    "treeletcl stress --scene scan.tlt --pattern trace --slot-bytes 8KiB",
    "treeletcl stress --strategy auto --strategy mine.py:MyStrategy",
    "treeletcl stress --soak 600",
)
_VIEW_COUNT = 6


def stress(
    strategy: Annotated[
        list[str] | None,
        option("A strategy's name, or your own as FILE.py:CLASS or MODULE:CLASS. Default: all.", "NAME"),
    ] = None,
    slot_bytes: Annotated[
        list[str] | None,
        option("A slot's size in each of two streams. Default: 1, 2, 4 and 16 KiB.", "SIZE"),
    ] = None,
    dirty: Annotated[list[int] | None, option("Dirty slots a flush. Default: 16, 128 and 1024.", "N")] = None,
    pattern: Annotated[
        list[str] | None, option("contiguous, clustered, strided, random or trace. Default: all.", "NAME")
    ] = None,
    scene: Annotated[
        Path | None, option("The scene to record the trace from. Default: a small landscape.", "FILE")
    ] = None,
    repeats: Annotated[int, option("Timed flushes for each figure.", "N")] = 7,
    soak: Annotated[
        float | None, option("Instead of timing, use each strategy at random for so long in all.", "SECONDS")
    ] = None,
    output: Annotated[Path | None, option("Write the report as JSON.", "FILE", "--output", "-o")] = None,
    plot: Annotated[Path | None, option("Draw the timings, as a .png.", "FILE")] = None,
    as_json: JsonOption = False,
) -> None:
    """Time the upload strategies on this device and check every byte. Exits with 1 if any is wrong.

    Give --strategy, --slot-bytes, --dirty and --pattern once for each value.
    """
    from treeletcl.files import check_replaceable
    from treeletcl.pool import UPLOAD_STRATEGIES
    from treeletcl.render.image_files import PICTURE
    from treeletcl.stress import PATTERNS, run_soak, run_stress
    from treeletcl.stress.results import REPORT
    from treeletcl.stress.runs import DIRTY_COUNTS, SLOT_BYTES

    strategies = [_load_strategy(name) for name in strategy or UPLOAD_STRATEGIES]
    patterns = pattern or [*PATTERNS, "trace"]
    if soak is not None and (dirty or pattern or scene or plot or len(slot_bytes or ()) > 1):
        raise ValueError("--soak takes one --slot-bytes, and no --dirty, --pattern, --scene or --plot")
    for name, path, suffix, kind in (
        ("--output", output, ".json", REPORT),
        ("--plot", plot, ".png", PICTURE),
    ):
        if path and path.suffix.lower() != suffix:
            raise ValueError(f"{name} is {path}; give a name that ends in {suffix}")
        if path:
            check_replaceable(path, kind)
    with _showing_own_faults(), progress_bar() as progress:
        if soak is not None:
            report = run_soak(soak, strategies, slot_bytes=(slot_bytes or ["4096"])[0], progress=progress)
        else:
            report = run_stress(
                strategies,
                slot_bytes=slot_bytes or SLOT_BYTES,
                dirty_counts=dirty or DIRTY_COUNTS,
                patterns=[name for name in patterns if name != "trace"],
                trace=_record_trace(scene) if scene or "trace" in patterns else None,
                repeats=repeats,
                progress=progress,
            )
    if as_json:
        print_json(report.as_dict())
    else:
        print(report.table())
    if output:
        report.save_json(output)
    if plot:
        report.save_plot(plot)
    if report.wrong_bytes:
        sys.exit(1)


@contextmanager
def _showing_own_faults() -> Iterator[None]:
    """An error inside the user's strategy needs its traceback, unlike a mistake on the command line."""
    try:
        yield
    except (ValueError, OSError) as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "upload" and not frame.f_globals.get("__name__", "").startswith(
                "treeletcl."
            ):
                raise RuntimeError(f"{frame.f_code.co_qualname} failed") from error
        raise


def _load_strategy(name: str) -> Any:
    home, colon, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"--strategy is {name}; name the class too, as in {name}:MyStrategy")
    if not colon:
        return name
    sys.path.append(str(Path(home).parent if home.endswith(".py") else Path.cwd()))
    try:
        found = runpy.run_path(home).get(attribute) if home.endswith(".py") else pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load the strategy {name}: {error}") from error
    if not hasattr(found, "upload"):
        raise ValueError(f"{home} has no class {attribute} with an upload method")
    return found


def _record_trace(path: Path | None) -> list[Any]:
    """Circle a scene through a pool of a quarter of its size, and return the slots of each flush."""
    import treeletcl as tcl
    from treeletcl.builder.landscape import landscape

    if path is None:
        with tempfile.TemporaryDirectory() as folder:
            tcl.build(landscape(512), path := Path(folder, "landscape.tlt"), treelet_bytes=1024)
            return _record_trace(path)
    with tcl.open(path) as scene:
        info = scene.info
    slot_count = min(max(info.treelet_count // 4, 64), 4096)
    with tcl.open(path, device_memory=slot_count * info.treelet_bytes) as scene:
        trace: list[Any] = []
        scene.pool.trace = trace
        renderer, camera = tcl.Renderer(scene, size=(480, 270)), tcl.Camera.framing(scene)
        for view in range(_VIEW_COUNT):
            renderer.render(camera.orbit(360 * view / _VIEW_COUNT, up=info.up))
    return trace
