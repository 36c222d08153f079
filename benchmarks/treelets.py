"""What the size of a treelet changes: the measurements behind the default."""

import time

import treeletcl as tcl
from benchmarks.report import SCRATCH, Table, median_seconds, publish
from benchmarks.scenes import VIEWS, camera_rays, colors, scattered_rays, terrain
from treeletcl.opencl.device import resolve_queue


def main() -> None:
    table = Table(
        "Treelet sizes",
        "The coloured terrain at each `treelet_bytes`. The cold cast is of 1280 x 720 camera rays, and "
        "the streamed one of as many scattered rays through a pool of a tenth of the file.",
        [
            "KiB",
            "Fill, %",
            "Build, s",
            "Cold cast, ms",
            "It loads, MB",
            "Streamed cast, ms",
            "One-voxel edit, ms",
        ],
        summary={},
    )
    coords, path, queue = terrain(), SCRATCH / "sized.tlt", resolve_queue()
    voxels = tcl.Voxels(coords, color=colors(coords))
    SCRATCH.mkdir(parents=True, exist_ok=True)
    for size in (1, 2, 4, 8, 16, 32, 64):
        start = time.perf_counter()
        tcl.build(voxels, path, treelet_bytes=size << 10)
        building = time.perf_counter() - start
        with tcl.open(path, queue=queue) as scene:
            seen = camera_rays(scene, VIEWS["terrain"], (1280, 720))
            scattered, info = scattered_rays(scene, *seen), scene.info

        def cast(rays: tuple, memory: int | None) -> tuple[float, float]:
            with tcl.open(path, memory, queue) as scene:
                start = time.perf_counter()
                scene.cast(*rays)
                return 1e3 * (time.perf_counter() - start), scene.stats.bytes_uploaded / 1e6

        cold = min(cast(seen, None) for _ in range(3))
        streamed = min(cast(scattered, info.file_bytes // 10) for _ in range(2))
        with tcl.open(path, "64 MiB", queue, writable=True) as scene:
            scene.cast(*seen)
            spots = iter(coords[:: len(coords) // 99])
            editing = median_seconds(lambda spots=spots: (scene.erase(next(spots)), queue.finish()), 50)
        table.rows.append([size, 100 * info.fill, building, *cold, streamed[0], editing * 1e3])
    path.unlink()
    publish("treelets", [table], queue.device)


if __name__ == "__main__":
    main()
