"""A block world with water and lamps, drawn by a kernel of your own whose rays go on through the water."""

import tempfile
from pathlib import Path

import numpy as np
import pyopencl.array as cla
from PIL import Image

import treeletcl as tcl

SAND, GRASS, STONE, WATER, LAMP = range(5)
SOURCE = f"enum {{ WATER = {WATER}, LAMP = {LAMP} }};"
SOURCE += """
#include "treeletcl.h"

#define MOON (float3)(-0.5f, 0.4f, 0.77f)
#define ABSORBED (float3)(0.30f, 0.10f, 0.07f) /* By water, for each voxel's length. */
#define NIGHT (float3)(0.012f, 0.018f, 0.05f)
constant float COLORS[] = {0.8f, 0.7f, 0.45f, 0.2f, 0.45f, 0.12f, 0.45f, 0.43f, 0.42f};

/* What a pixel keeps while it waits. Stage 0 is the camera's ray, 1 the moon's, and the rest lamps'. */
typedef struct { tcl_point point; float3 normal, surface, passed; } pixel_t;

kernel void draw(TCL_PARAMS, global const ulong *origins, global const float *directions,
                 global const float *lamps, uint lamp_count, global pixel_t *pixels, global float3 *light)
{
    TCL_BEGIN(task);
    pixel_t pixel = pixels[task.item];
    if (!task.resumed) {
        tcl_load_point(&task, origins, task.item, &pixel.point);
        pixel.passed = 1.0f;
    }
    for (; task.stage < 2 + lamp_count; task.stage++, pixel.passed = 1.0f) {
        float3 way = task.stage ? MOON : vload3(task.item, directions), shine = (float3)(0.2f, 0.24f, 0.36f);
        if (task.stage > 1) {
            way = vload3(task.stage - 2, lamps) - convert_float3(pixel.point.voxel) - pixel.point.offset;
            shine = (float3)(60, 36, 13) / (dot(way, way) + 9);
        }
        tcl_ray ray = tcl_make_ray(pixel.point, normalize(way));
        if (task.stage > 1) ray.t_max = length(way);
        if (task.stage && dot(pixel.normal, ray.direction) <= 0) continue;

        /* Water dims the ray and lets it go on. A solid cube of it is one step. */
        tcl_hit hit;
        tcl_status status;
        TCL_MARCH(march, &task, &ray);
        while ((status = tcl_next(&task, &march, TCL_VALUE, &hit)) == TCL_HIT) {
            if (tcl_get_block(&hit, 0) != WATER) break;
            pixel.passed *= exp(-ABSORBED * (hit.t_out - hit.t));
        }
        if (status == TCL_WAIT) {
            pixels[task.item] = pixel;
            return;
        }

        uint block = status == TCL_HIT ? tcl_get_block(&hit, 0) : WATER;
        if (task.stage) {
            shine *= pixel.passed * dot(pixel.normal, ray.direction);
            if (block >= WATER) light[task.item] += pixel.surface * shine;
            continue;
        }
        light[task.item] = (1 - pixel.passed) * (float3)(0.004f, 0.03f, 0.07f);
        if (block >= WATER) {
            light[task.item] += pixel.passed * (block == LAMP ? (float3)(3, 1.8f, 0.6f) : NIGHT);
            return;
        }
        pixel.point = tcl_hit_point(&ray, &hit);
        pixel.normal = convert_float3(hit.normal);
        pixel.surface = pixel.passed * vload3(block, COLORS);
        light[task.item] += pixel.surface * (float3)(0.04f, 0.05f, 0.08f);
    }
}
"""
PIXEL_BYTES, WIDTH, HEIGHT = 80, 640, 400


def build_world(path):
    """Build hills around a lake, and return the lamps: some on posts, and one on the lake's bed."""
    x, y, z = np.indices((128, 128, 48))
    ground = np.int32(9 + np.hypot(x - 64, y - 60).clip(0, 52) ** 2 / 150 + 3 * np.sin(x / 7) * np.cos(y / 9))
    blocks = np.select([z > ground, ground < 21, z == ground], [WATER, SAND, GRASS], STONE).astype(np.uint8)
    is_filled = z <= np.maximum(ground, 19)
    lamps = []
    for i, j, height in [(24, 84, 5), (66, 104, 5), (104, 78, 5), (98, 30, 5), (60, 56, 2)]:
        top = ground[i, j, 0] + height
        blocks[i, j, top - height : top + 1], is_filled[i, j, : top + 1] = [STONE] * height + [LAMP], True
        lamps.append((i + 0.5, j + 0.5, top + 0.5))
    tcl.build(tcl.Voxels(np.argwhere(is_filled), block=blocks[is_filled]), path, treelet_bytes="1 KiB")
    return lamps


def draw(scene, lamps):
    """Return the light that reaches each pixel."""
    queue, count = scene.queue, WIDTH * HEIGHT
    origins, directions = tcl.Camera((48, 2, 58), (64, 62, 15)).rays((WIDTH, HEIGHT))
    inputs = [
        cla.to_device(queue, a) for a in (origins, np.float32(directions), np.float32(scene.to_tree(lamps)))
    ]
    pixels, light = cla.zeros(queue, count * PIXEL_BYTES, np.uint8), cla.zeros(queue, (count, 4), np.float32)
    scene.kernel(SOURCE, "draw")(count, *inputs, len(lamps), pixels, light)
    return light.get()[:, :3].reshape(HEIGHT, WIDTH, 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lamps = build_world(Path(folder, "blocks.tlt"))
        with tcl.open(Path(folder, "blocks.tlt")) as scene:
            picture = draw(scene, lamps)
    Image.fromarray((picture.clip(0, 1) ** (1 / 2.2) * 255).astype(np.uint8)).save("block_world.png")
    print("wrote block_world.png")
