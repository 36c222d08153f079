"""Every call and command that traces no rays, at three sizes: ``python -m benchmarks.calls [WORD]``.

With a word, only the rows whose names contain it are run, and nothing is kept.
"""

import ctypes
import sys
import tempfile
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import treeletcl as tcl
from benchmarks import format_files, scenes
from benchmarks.building import globe, land
from benchmarks.report import SCRATCH, Table, best_seconds, publish, resident_mib, run_command
from treeletcl.writers import WRITERS

RED = (200, 30, 30)


class Case(NamedTuple):
    """One row at one size. `after` puts things back for the next run."""

    name: str
    work: Callable[[], Any]
    after: Callable[[], object] = lambda: None


def ground(count: int) -> tcl.Points:
    """Points that make about `count` voxels of size 1, with gaps and steps as in a survey."""
    return land(count * 5 // 4, (2.4 * count) ** 0.5)


def calls(folder: Path, count: int) -> Iterator[Case]:
    path, random = folder / "scene.tlt", np.random.default_rng(0)
    tcl.build(ground(count), path, voxel_size=1)
    yield Case("`verify`", partial(tcl.verify, path))
    with tcl.open(path, writable=True) as scene:
        (low, high), coords = scene.info.bounds, scene.voxels().coords
        middle, side = coords[len(coords) // 2], high[0] - low[0]
        half, small = tcl.Box(low, (low[0] + side / 2, *high[1:])), tcl.Box(middle - 16, middle + 16)
        scattered, patch = random.choice(coords, len(coords) // 100), coords[: len(coords) // 10].copy()
        colors, ball = scenes.colors(patch), tcl.Sphere(middle, side / 8)
        del coords

        yield Case("`voxels`", scene.voxels)
        yield Case("`voxels` in half of it", partial(scene.voxels, half))
        yield Case("`voxels` in a box of 32", partial(scene.voxels, small))
        yield Case("`iter_voxels`", lambda: deque(scene.iter_voxels(), 0))
        for suffix in WRITERS:
            yield Case(f"`export` to {suffix}", partial(tcl.export, scene, folder / f"export{suffix}"))
        for name, edit in {
            "`set` 1%, scattered": partial(scene.set, np.add(scattered, (0, 0, 1)), color=RED),
            "`erase` 1%, scattered": partial(scene.erase, scattered),
            "`paint` 1%, scattered": partial(scene.paint, scattered, color=RED),
            "`set` a patch of 10%": partial(scene.set, np.add(patch, (0, 0, 1)), color=colors),
            "`erase` a patch of 10%": partial(scene.erase, patch),
            "`fill` a sphere a quarter as wide": partial(scene.fill, ball, color=RED),
            "`carve` that sphere": partial(scene.carve, ball),
            "`carve` half of it": partial(scene.carve, half),
            "`paint` all of it": partial(scene.paint, tcl.Box(low, high), color=RED),
        }.items():
            yield Case(name, edit, scene.undo)
        change = partial(scene.paint, patch, color=colors)
        change()
        yield Case("`undo` and `redo`", lambda: (scene.undo(), scene.redo()))
        yield Case("`revert`", scene.revert, scene.undo)
        yield Case("`save_copy`", partial(scene.save_copy, folder / "copy.tlt"))
        yield Case("`save` after painting 10%", scene.save, change)
        yield Case("`compact`", scene.compact)
        yield Case("`lookup` 1%, scattered", partial(scene.lookup, scattered))


def commands(folder: Path, count: int) -> Iterator[Case]:
    cloud, path = folder / "cloud.las", folder / "scene.tlt"
    format_files.save_las(cloud, count)
    tcl.build(cloud, path, voxel_size=1)

    def wear() -> None:
        with tcl.open(path, writable=True) as scene:
            scene.fill(tcl.Sphere(scene.info.bounds.mean(axis=0), 8), color=RED)

    yield Case("`build` from LAS", partial(run_command, "build", cloud, "-o", folder / "built.tlt"))
    for name in ("info", "verify"):
        yield Case(f"`{name}`", partial(run_command, name, path))
    for suffix in WRITERS:
        yield Case(f"`export` to {suffix}", partial(run_command, "export", path, "-o", folder / f"a{suffix}"))
    picture = ["-o", folder / "a.png", "--size", "640x360", "--samples", 1]
    yield Case("`render`, 640 x 360, one sample", partial(run_command, "render", path, *picture))
    wear()
    yield Case("`compact`", partial(run_command, "compact", path), wear)


def awkward_sources(folder: Path, count: int) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield sources of about `count` items, each with its name and its options."""
    random, unit = np.random.default_rng(1), {"voxel_size": 1}
    spread, color = random.random((count, 3)), random.integers(0, 256, (count, 3), np.uint8)
    yield "a long thin line", tcl.Points(spread * (count / 4, 3, 3), color=color), unit
    centers = random.choice(random.random((50, 3)) * 1e8, count)
    yield "50 clusters far apart", tcl.Points(centers + spread * (count / 10) ** (1 / 3), color=color), unit
    yield "lone points", tcl.Points(spread * 1e5, color=color), unit
    yield "60 points to a voxel", tcl.Points(spread * (count / 60) ** (1 / 3), color=color), unit
    block = np.argwhere(np.ones((round(count ** (1 / 3)),) * 3, bool))
    yield "a block of labels", tcl.Voxels(block, label=(block.sum(axis=1) // 20).astype(np.uint8)), {}
    points = ground(count // 10).positions
    features = random.random((len(points), 24), np.float32)
    yield "an eighth as many points, of 24 floats", tcl.Points(points, features=features), unit
    chunks = [tcl.Points(part, color=RED) for part in np.array_split(ground(count).positions, count // 100)]
    yield "chunks of 125 points", chunks, unit
    (tiles := folder / f"{count} in tiles").mkdir()
    for number in range(count // 5000):
        format_files.save_las(tiles / f"{number}.las", 5000)
    yield "files of 5,000 points", tiles, unit
    rings = round((count / 8) ** 0.5)
    yield "half as many triangles, under a voxel", globe(rings), {"resolution": rings // 2}
    yield "a solid sphere of such a surface", globe(40), {"resolution": rings, "solid": True}


def awkward(folder: Path, count: int) -> Iterator[Case]:
    path = folder / "scene.tlt"
    for name, source, options in awkward_sources(folder, count):
        (build := partial(tcl.build, source, path, **options))()
        yield Case(f"`build` {name}", build)
        if "solid" not in options and not isinstance(source, list | Path | tcl.Mesh):
            with tcl.open(path) as scene:
                yield Case(f"`voxels` of {name}", scene.voxels)
            yield Case(f"`verify` {name}", partial(tcl.verify, path))


def measure(case: Case) -> tuple[float, float]:
    """Return a case's seconds, and the most memory in MiB that it added, or that its own process took."""
    if getattr(case.work, "func", None) is run_command:
        peaks: list[float] = []
        return best_seconds(lambda: peaks.append(case.work()), case.after), max(peaks)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is resident now.
    before = resident_mib()
    return best_seconds(case.work, case.after), resident_mib() - before


def table(
    title: str, method: str, cases: Callable[[Path, int], Iterator[Case]], usual: int, word: str
) -> Table:
    counts, results = (usual // 100, usual, 10 * usual), defaultdict(list)
    for count in counts:
        with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
            for case in cases(Path(folder), count):
                if word in f"{title} {case.name}":
                    results[case.name].append(measure(case))
    sizes = [f"{count / 1e6:g} M" for count in counts]
    return Table(
        title,
        f"{method} Best of up to 3. Growth is the last time over the one before; 10 keeps step.",
        ["", *(f"{size}, ms" for size in sizes), "Growth", *(f"{size}, MiB" for size in sizes[1:])],
        [
            [name, *(1e3 * seconds for seconds in times), times[2] / times[1], *map(round, peaks[1:])]
            for name, found in results.items()
            for times, peaks in [zip(*found, strict=True)]
        ],
        summary={"Growth": f"{title}: time for 10 times the voxels, as a multiple"},
    )


def main(word: str = "") -> None:
    warnings.filterwarnings("ignore", "the points lie far apart")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    added = "Memory is the most that the call adds, its result included."
    tables = [
        table("Calls", f"On a coloured survey of so many voxels. {added}", calls, 2_000_000, word),
        table(
            "Commands",
            "The whole process, on a coloured terrain of so many voxels.",
            commands,
            2_000_000,
            word,
        ),
        table("Awkward inputs", f"From so many points or voxels. {added}", awkward, 500_000, word),
    ]
    if word:
        print(*(each.markdown() for each in tables if each.rows), sep="\n\n")
    else:
        publish("calls", tables)


if __name__ == "__main__":
    main(*sys.argv[1:2])
