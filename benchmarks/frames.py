"""What the memory manager costs a frame: resident frames, first views, and the page cache by itself.

A GPU gets landscapes of 270 M and 1,400 M voxels at 1920 x 1080; a CPU gets smaller ones.
"""

import time

import numpy as np
import pyopencl.array

import treeletcl as tcl
from benchmarks.flythrough import forget, landscape_file, over_the_land
from benchmarks.report import SCRATCH, Table, publish
from treeletcl.files.gather import read_rows
from treeletcl.opencl.device import default_context, is_cpu
from treeletcl.process.threads import in_parts
from treeletcl.tree.header import DATA_OFFSET

USE = """
#include "pagecache.h"
kernel void use(TCL_CACHE_PARAMS, global const uint *pages, uint first)
{
    TCL_CACHE_BEGIN(cache);
    tcl_page(&cache, pages[first + get_global_id(0)]);
}
"""


def milliseconds(work):
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def first_view(path, camera, size, is_cold=False):
    """Return the milliseconds and frames until `step` settles, and the pages that it loaded."""
    with tcl.open(path) as scene:
        renderer, frames = tcl.Renderer(scene, size, samples=1), 1
        if is_cold:
            forget(path)
        started = time.perf_counter()
        while (frame := renderer.step(camera)).color.size and not frame.settled:
            frames += 1
        elapsed, residents = time.perf_counter() - started, scene._device.streamer().cache.residents
        return 1000 * elapsed, frames, np.sort(residents.page[residents.occupied()])


def disk_milliseconds(path, pages, treelet_bytes):
    """The disk's own time: all the pages known in advance, and read on threads in the file's order."""
    out = np.ones((len(pages), treelet_bytes), np.uint8)
    forget(path)
    with path.open("rb", buffering=0) as file:
        return milliseconds(
            lambda: in_parts(
                lambda part: read_rows(file, DATA_OFFSET, treelet_bytes, pages[part], out[part]),
                len(pages),
                1,
            )
        )


def scene_row(path, size):
    with tcl.open(path, "32 GiB") as scene:
        scene.preload()
        cameras, info = over_the_land(scene, 1200)[:2], scene.info
        renderer = tcl.Renderer(scene, size)
        times = [milliseconds(lambda i=i: renderer.step(cameras[i % 2]).color) for i in range(100)]
    warm = sorted((first_view(path, cameras[0], size) for _ in range(5)), key=lambda run: run[0])[2]
    cold, _, pages = first_view(path, cameras[0], size, is_cold=True)
    return [
        info.voxel_count / 1e6,
        info.file_bytes / 1e9,
        np.median(times),
        len(pages) * info.treelet_bytes / 2**20,
        *warm[:2],
        cold,
        disk_milliseconds(path, pages, info.treelet_bytes),
    ]


def paging(read, page_count, page_bytes, slot_count, batch, seconds):
    """Return the GB/s and the median milliseconds of frames that each request a batch of missing pages."""
    with tcl.PageCache(read, page_count, {"pages": page_bytes}, slot_count=slot_count) as cache:
        order = np.random.default_rng(0).permutation(page_count).astype(np.uint32)
        cache.require(order[-slot_count:])
        use, pages = cache.kernel(USE, "use"), pyopencl.array.to_device(cache.queue, order)
        first = 0
        for duration in (seconds / 4, seconds):  # The first round warms up.
            times, before, started = [], cache.stats.bytes_uploaded, time.perf_counter()
            while time.perf_counter() - started < duration:
                use(batch, pages, first)
                first = (first + batch) % (page_count - batch)
                time.sleep(0.0005)  # The frame's other work.
                times.append(milliseconds(cache.update))
            cache.queue.finish()
        rate = (cache.stats.bytes_uploaded - before) / (time.perf_counter() - started) / 1e9
        return [rate, np.median(times)]


def paging_table():
    table = Table(
        "`PageCache` by itself",
        "Each frame's kernel requests scattered pages that are missing, in a full cache, and `update` "
        "follows half a millisecond later. The file is 1 GiB, in the system's page cache.",
        ["source", "page bytes", "slots", "pages a frame", "GB/s", "median ms in `update`"],
        summary={"median ms in `update`": "`PageCache.update` that loads 256 to 4,096 pages: ms"},
    )
    path, page_count = SCRATCH / "pages", 1 << 17
    with path.open("wb") as file:
        file.writelines([np.random.default_rng(0).bytes(1 << 23)] * 128)
    mapped = np.memmap(path, np.uint8, "r").reshape(page_count, -1)
    with tcl.PageFile(path) as file:
        sources = {
            "`PageFile`": file,
            "`take` from a memory map": lambda pages, rows: mapped.take(pages, 0, rows["pages"], "clip"),
        }
        for name, read in sources.items():
            table.rows.append([name, 8192, 32768, 4096, *paging(read, page_count, 8192, 32768, 4096, 1)])
        for slot_count in (20_000, 2_000_000):
            table.rows.append(
                ["`PageFile`", 64, slot_count, 256, *paging(file, 1 << 22, 64, slot_count, 256, 0.5)]
            )
    path.unlink()
    return table


def main():
    device = default_context().devices[0]
    sides, size = ((1024, 3072), (640, 360)) if is_cpu(device) else ((14336, 32768), (1920, 1080))
    frames = Table(
        "Resident frames and first views",
        "`step` on the fly-through's first view, with the colours on the host; 1920 x 1080 on the GPU and "
        "640 x 360 on the CPU. Resident: the whole file is in the pool, and the camera moves. First view: "
        "default settings and one sample, from an empty pool until settled, in a process that has drawn "
        "before. Cold: the same after the system dropped the file's pages. Disk: those pages alone, known "
        "in advance, on 8 threads in the file's order.",
        ["M voxels", "file GB", "resident ms", "first view MiB", "ms", "frames", "cold ms", "disk ms"],
        [scene_row(landscape_file(side), size) for side in sides],
        summary={
            "resident ms": "`step` with the whole file resident: ms",
            "ms": "From an empty pool to a settled view: ms",
        },
    )
    publish("frames", [frames, paging_table()], device)


if __name__ == "__main__":
    main()
