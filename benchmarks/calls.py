"""Every call and command that traces no rays, at three sizes: ``python -m benchmarks.calls [WORD]``.

With a word, only the rows whose names contain it are run, and nothing is kept.
"""

import ctypes
import sys
import tempfile
import timeit
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import treeletcl as tcl
from benchmarks import format_files
from benchmarks.building import globe
from benchmarks.report import SCRATCH, Table, publish, resident_mib, run_command
from treeletcl.writers import WRITERS

COUNTS = (10_000, 1_000_000, 10_000_000)
SECONDS_A_CASE = 0.5
RED = (200, 30, 30)
GROUND, TREE, ROOF = 2, 5, 6


class Case(NamedTuple):
    """One row at one size. `after` puts things back for the next run."""

    name: str
    work: Callable[[], Any]
    after: Callable[[], object] = lambda: None


def survey(count: int) -> tcl.Points:
    """An aerial scan of ground, roofs and trees, in random order. It makes about `count` voxels of size 1."""
    random, count = np.random.default_rng(0), count * 6 // 5
    x, y = random.random((2, count), np.float32) * (2 * count) ** 0.5
    is_roof = (x % 37 < 14) & (y % 29 < 11)
    is_tree = ~is_roof & (np.sin(x / 5) * np.sin(y / 6) > 0.6)
    z = 25 * np.sin(x / 170) * np.cos(y / 110) + is_roof * 9 + is_tree * 14 * random.random(count, np.float32)
    label = np.select([is_roof, is_tree], [ROOF, TREE], GROUND).astype(np.uint8)
    color = label[:, None] * np.uint8([30, 20, 10]) + random.integers(0, 40, (count, 3), np.uint8)
    return tcl.Points(np.stack([x, y, z], axis=1), color=color, label=label)


def reads(scene: tcl.Scene, folder: Path) -> Iterator[Case]:
    (low, high), trees = scene.info.bounds, tcl.Filter(label=TREE)
    middle, side = (low + high) / 2, high[0] - low[0]
    corner = tcl.Box(low, (*low[:2] + side / 4, high[2]))
    in_ball = tcl.Filter(within=tcl.Sphere(middle, side / 3))
    yield Case("`open`", lambda: tcl.open(scene.path).close())
    yield Case("`verify`", partial(tcl.verify, scene.path))
    yield Case("`voxels`", scene.voxels)
    yield Case("`voxels` in a box of 32", partial(scene.voxels, tcl.Box(middle - 16, middle + 16)))
    yield Case("`iter_voxels` in a sphere", lambda: deque(scene.iter_voxels(where=in_ball), 0))
    yield Case("`count` of one label", partial(scene.count, where=trees))
    yield Case("`dense` of a sixteenth", partial(scene.dense, corner, "color"))
    for suffix in WRITERS:
        yield Case(f"`export` to {suffix}", partial(tcl.export, scene, folder / f"export{suffix}"))
    yield Case("`export` of one label to .npz", partial(tcl.export, scene, folder / "some.npz", where=trees))
    yield Case("`save_copy`", partial(scene.save_copy, folder / "copy.tlt"))
    yield Case("`build` from the scene", partial(tcl.build, scene, folder / "copy.tlt"))
    yield Case("`upgrade`", partial(tcl.upgrade, folder / "copy.tlt"))


def queries(scene: tcl.Scene, coords: np.ndarray) -> Iterator[Case]:
    random = np.random.default_rng(1)
    some = random.choice(coords, len(coords) // 10)
    points = np.float32(some + random.normal(0, 3, some.shape))

    def preload() -> None:
        with tcl.open(scene.path) as fresh:
            fresh.preload()

    def add_to_world() -> None:
        with tcl.World() as world:
            world.add(scene.path)
            world.cast(points[0], (0, 0, -1))

    yield Case("`open` and `preload`", preload)
    yield Case("`World.add` and a first ray", add_to_world)
    yield Case("`find_view`", partial(tcl.find_view, scene))
    scene.preload()
    yield Case("`lookup` of 10%, shuffled", partial(scene.lookup, some))
    yield Case("`overlaps` of as many boxes", partial(scene.overlaps, points, points + 2))
    yield Case("`nearest` to as many points", partial(scene.nearest, points))
    yield Case(
        "`nearest` roof to a tenth of those",
        partial(scene.nearest, points[::10], where=tcl.Filter(label=ROOF)),
    )


def edits(scene: tcl.Scene, coords: np.ndarray) -> Iterator[Case]:
    random, (low, high) = np.random.default_rng(2), scene.info.bounds
    middle, side = coords[len(coords) // 2], high[0] - low[0]
    scattered, patch = random.choice(coords, len(coords) // 100), coords[: len(coords) // 10].copy()
    colors, ball = random.integers(0, 256, patch.shape, np.uint8), tcl.Sphere(middle, side / 8)
    dome = globe(round(side / 40) + 3)

    def dabs() -> None:
        with scene.batch():
            for center in scattered[::50]:
                scene.fill(tcl.Sphere(center, 3), color=RED)

    for name, edit in {
        "`set` 1%, scattered": partial(scene.set, np.add(scattered, (0, 0, 1)), color=RED),
        "`erase` 1%, scattered": partial(scene.erase, scattered),
        "`paint` 1%, scattered": partial(scene.paint, scattered, color=RED),
        "`set` a patch of 10%": partial(scene.set, np.add(patch, (0, 0, 1)), color=colors),
        "`set` that patch as `Points`": partial(scene.set, tcl.Points(patch + 1.5, color=colors)),
        "`erase` that patch": partial(scene.erase, patch),
        "`fill` a sphere a quarter as wide": partial(scene.fill, ball, color=RED),
        "`set` that sphere as a `Mesh`": partial(
            scene.set, tcl.Mesh(dome.vertices * side / 4 + middle, dome.faces)
        ),
        "`carve` that sphere": partial(scene.carve, ball),
        "`batch` of a small `fill` per 5,000 voxels": dabs,
        "`paint` all of it": partial(scene.paint, tcl.Box(low, high), color=RED),
        "`add_attribute`": partial(scene.add_attribute, "hours", np.float32),
    }.items():
        yield Case(name, edit, scene.undo)
    change = partial(scene.paint, patch, color=colors)
    change()
    yield Case(
        "`undo`, `redo` and `revert`", lambda: (scene.undo(), scene.redo(), scene.revert()), scene.undo
    )
    yield Case("`save` after painting 10%", scene.save, change)
    yield Case("`compact`", scene.compact)


def commands(path: Path, count: int) -> Iterator[Case]:
    folder = path.parent
    format_files.save_las(folder / "cloud.las", count)
    for name, arguments in {
        "build": [folder / "cloud.las", "-o", folder / "built.tlt"],
        "info": [path],
        "verify": [path],
        "export": [path, "-o", folder / "command.ply"],
        "render": [path, "-o", folder / "command.png", "--size", "640x360", "--samples", 1],
        "compact": [path],
        "upgrade": [path],
    }.items():
        yield Case(f"`treeletcl {name}`, whole process", partial(run_command, name, *arguments))


def awkward_sources(folder: Path, count: int) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield sources of about `count` items, each with its name and its options."""
    random, unit = np.random.default_rng(1), {"voxel_size": 1}
    spread, color = random.random((count, 3)), random.integers(0, 256, (count, 3), np.uint8)
    yield "points on a thin line", tcl.Points(spread * (count / 4, 3, 3), color=color), unit
    centers = random.choice(random.random((50, 3)) * 1e8, count)
    yield (
        "points in 50 far clusters",
        tcl.Points(centers + spread * (count / 10) ** (1 / 3), color=color),
        unit,
    )
    yield "lone points", tcl.Points(spread * 1e5, color=color), unit
    yield "points, 60 to a voxel", tcl.Points(spread * (count / 60) ** (1 / 3), color=color), unit
    block = np.argwhere(np.ones((round(count ** (1 / 3)),) * 3, bool))
    yield "voxels in a block", tcl.Voxels(block, label=(block.sum(axis=1) // 20).astype(np.uint8)), {}
    points = spread * (count**0.5, count**0.5, 2)
    yield "points, 125 a chunk", [tcl.Points(part) for part in np.array_split(points, count // 125)], unit
    (tiles := folder / "tiles").mkdir()
    for number in range(max(count // 5000, 1)):
        format_files.save_las(tiles / f"{number}.las", min(count, 5000))
    yield "points, 5,000 a file", tiles, unit
    rings = round((count / 4) ** 0.5)
    yield "triangles under a voxel", globe(rings), {"resolution": rings // 2}
    yield "voxels around a solid", globe(40), {"resolution": rings, "solid": True}


def cases(folder: Path, count: int) -> Iterator[Case]:
    path = folder / "scene.tlt"
    (build := partial(tcl.build, survey(count), path, voxel_size=1))()
    yield Case("`build`", build)
    del build
    with tcl.open(path) as scene:
        yield from reads(scene, folder)
        coords = scene.voxels().coords
        yield from queries(scene, coords)
    with tcl.open(path, writable=True) as scene:
        yield from edits(scene, coords)
    del coords
    yield from commands(path, count)
    for name, source, options in awkward_sources(folder, count // 4):
        yield Case(f"`build` of a quarter as many {name}", partial(tcl.build, source, path, **options))


def measure(case: Case) -> tuple[float, float]:
    """Return a case's best seconds, and the most MiB that it added, or that its own process took."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is resident now.
    before, times, peaks = resident_mib(), [], []
    is_command = getattr(case.work, "func", None) is run_command
    while len(times) < 3 and sum(times) < SECONDS_A_CASE:
        times.append(
            timeit.timeit(lambda: peaks.append(case.work()) if is_command else case.work(), number=1)
        )
        case.after()
    return min(times), max(peaks) if is_command else resident_mib() - before


def main(word: str = "") -> None:
    warnings.filterwarnings("ignore", "the points lie far apart|the export is")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    results = defaultdict(list)
    for count in (COUNTS[0], *COUNTS):  # The first round compiles, and is not reported.
        with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
            for case in cases(Path(folder), count):
                if word in case.name:
                    results[case.name].append(measure(case))
    table = Table(
        "Calls and commands",
        "Milliseconds on an aerial scan of so many voxels, each with a colour and a label; best of up to 3. "
        "Growth is the last time over the one before, so 10 is linear. Memory is the most that the call adds "
        "at the largest size, its result included.",
        ["Call", *(f"{count / 1e6:g} M" for count in COUNTS), "Growth", "Memory, MiB"],
        summary={"Growth": "Every other call and command: time for 10 times the voxels, as a multiple"},
    )
    for name, (_, *found) in results.items():
        times, peaks = zip(*found, strict=True)
        table.rows.append([name, *(1e3 * seconds for seconds in times), times[2] / times[1], round(peaks[2])])
    if word:
        print(table.markdown())
    else:
        publish("calls", [table])


if __name__ == "__main__":
    main(*sys.argv[1:2])
