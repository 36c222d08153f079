"""Page a classic octree of your own through a tenth of its size, and draw it.

The tree, its bytes and its traversal all belong to this file. `draw` has the paging; the kernel calls
``tcl_page`` wherever it crosses into another treelet.

    python examples/own_octree.py octree.png
"""

import itertools
import sys

import numpy as np
import pyopencl.array
from PIL import Image

import treeletcl as tcl

LEVELS = 4
"""A treelet is a subtree of this many levels, so 16 x 16 x 16 voxels."""
GRID = 32
"""There is a treelet for each column of a 32 x 32 grid."""
STREAMS = {"nodes": np.dtype((np.uint32, 256)), "colors": np.dtype((np.uint8, (1024, 4)))}
"""A node has a mask of its eight children in its low byte, and the index of the first of them above that."""
SIZE = 960, 540

SOURCE = """
#include "pagecache.h"

/* Return the side of the empty cube around a voxel or, if it is filled, 0 and the index of its colour. */
int descend(global const uint *nodes, int3 voxel, uint *index)
{
    *index = 0;
    for (int side = 8; side; side /= 2) {
        uint node = nodes[*index];
        uint child = !!(voxel.x & side) | !!(voxel.y & side) << 1 | !!(voxel.z & side) << 2;
        if (!(node >> child & 1)) return side;
        *index = (node >> 8) + popcount(node & ((1u << child) - 1));
    }
    return 0;
}

/* A ray keeps its time in `times`, so it goes on from there once its treelet is resident. */
kernel void trace(TCL_CACHE_PARAMS, global const int *floors, global float *times, global uchar4 *pixels,
                  int width)
{
    TCL_CACHE_BEGIN(cache);
    int item = get_global_id(0);
    float2 screen = (float2)(item % width - 0.5f * width, item / width - 0.28f * width) / width;
    float3 eye = (float3)(256.3f, -170.2f, 250.1f), sky = (float3)(200, 218, 238) + 60 * screen.y;
    float3 way = (float3)(screen.x, 0.82f - 0.57f * screen.y, -0.57f - 0.82f * screen.y) + 1e-5f;

    for (float t = times[item]; t < 1000; times[item] = t) {
        int3 voxel = convert_int3_rtn(eye + t * way), within = voxel;
        int side = 16;
        if (all(voxel.xy >= 0 && voxel.xy < 512)) {
            uint page = voxel.y / 16 * 32 + voxel.x / 16, index;
            within.z -= floors[page];
            if (within.z >= 0 && within.z < 16) {
                int slot = tcl_page(&cache, page);
                if (slot < 0) return;
                side = descend(tcl_row_nodes(&cache, slot), within, &index);
                if (!side) {
                    pixels[item] = ((global const uchar4 *)tcl_row_colors(&cache, slot))[index];
                    times[item] = INFINITY;
                    return;
                }
            }
        }
        int3 exit = voxel - (within & (side - 1)) + (side & (way > 0));
        float3 exits = (convert_float3(exit) - eye) / way;
        t = fmax(t, fmin(exits.x, fmin(exits.y, exits.z))) + 1e-3f;
    }
    if (times[item] < INFINITY) pixels[item] = (uchar4)(convert_uchar3_sat(sky), 255);
}
"""


def landscape():
    """Return the heights and the colours, lit from one side, of 512 x 512 hills."""
    y, x = np.mgrid[:512, :512]
    height = (
        30
        + 17 * np.sin(x / 61) * np.cos(y / 53)
        + 5 * np.sin((x + 2 * y) / 47)
        + np.sin(x / 9) * np.sin(y / 7)
    )
    height = np.maximum(height, 20)
    stops = [20, 20.1, 23, 38, 46, 50]
    palette = np.array(
        [(60, 110, 170), (200, 190, 140), (95, 150, 70), (70, 110, 60), (130, 120, 105), (240,) * 3]
    )
    color = np.stack([np.interp(height, stops, channel) for channel in palette.T], axis=-1)
    light = 0.88 + 0.55 * np.gradient(height, axis=1)
    return height.astype(int), np.dstack([(color * light[..., None]).clip(0, 255), np.full(x.shape, 255)])


def build_treelets():
    """Return each stream with a row a treelet, and the height of each treelet's floor."""
    heights, colors = landscape()
    pages = {name: np.zeros(GRID * GRID, dtype) for name, dtype in STREAMS.items()}
    floors = np.zeros(GRID * GRID, np.int32)
    y, x, depth = np.mgrid[:16, :16, :2].reshape(3, -1)
    for page in range(GRID * GRID):
        columns = page // GRID * 16 + y, page % GRID * 16 + x
        z = heights[columns] - depth
        floors[page] = z.min()
        z -= floors[page]
        # In Morton order, the children of each node are consecutive on the level below.
        keys = sum(
            (axis >> bit & 1) << 3 * bit + shift
            for shift, axis in enumerate((x, y, z))
            for bit in range(LEVELS)
        )
        pages["colors"][page, : len(keys)] = colors[columns][keys.argsort()]
        levels = [np.unique(keys >> 3 * (LEVELS - level)) for level in range(LEVELS + 1)]
        start = 0
        for parents, children in itertools.pairwise(levels):
            firsts, end = children.searchsorted(parents << 3), start + len(parents)
            masks = np.bitwise_or.reduceat(1 << (children & 7), firsts)
            pages["nodes"][page, start:end] = (firsts + (0 if children is levels[-1] else end)) << 8 | masks
            start = end
    return pages, floors


def draw(pages, floors, device_memory):
    """Return the picture, and what the cache did for it."""

    def read(wanted, rows):
        for name, stream in pages.items():
            rows[name][:] = stream[wanted]

    with tcl.PageCache(read, len(floors), STREAMS, device_memory) as cache:
        trace = cache.kernel(SOURCE, "trace")
        pixels = pyopencl.array.zeros(cache.queue, (*SIZE[::-1], 4), np.uint8)
        times = pyopencl.array.zeros(cache.queue, SIZE[::-1], np.float32)
        arguments = times.size, pyopencl.array.to_device(cache.queue, floors), times, pixels, SIZE[0]
        trace(*arguments)
        # `serve` loads what the rays asked for. Between frames, `update` does that without waiting.
        while cache.serve():
            trace(*arguments)
        return pixels.get(), cache.stats


if __name__ == "__main__":
    pages, floors = build_treelets()
    picture, stats = draw(pages, floors, sum(stream.nbytes for stream in pages.values()) // 10)
    Image.fromarray(picture).save(sys.argv[1] if len(sys.argv) > 1 else "octree.png")
    print(f"{stats.loads} loads through {stats.slot_count} slots, in {stats.passes} passes")
