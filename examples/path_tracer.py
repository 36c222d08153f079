"""A path tracer as a kernel of your own: several rays an item, with a pool a quarter of the scene."""

import tempfile
from pathlib import Path

import numpy as np
import pyopencl.array as cla
from PIL import Image

import treeletcl as tcl
from treeletcl.builder.landscape import landscape

SOURCE = """
#include "treeletcl.h"

#define BOUNCES 3
#define SUN (float3)(-0.74f, -0.37f, 0.56f)

/* What an item needs to go on after a wait. Even stages follow the path, and odd ones look for the sun. */
typedef struct { tcl_point origin; float3 direction, normal, weight; } path_t;

/* A direction that depends on the item, the stage and the sample alone, so a wait can't change it. */
float3 random_direction(uint seed)
{
    for (int round = 0; round < 3; round++) seed = (seed ^ seed >> 15) * 0x2c1b3c6du;
    float z = (seed >> 16) / 32768.0f - 1, angle = (seed & 0xffff) * (M_PI_F / 32768);
    return (float3)(sqrt(1 - z * z) * (float2)(cos(angle), sin(angle)), z);
}

kernel void trace_paths(TCL_PARAMS, global const ulong *origins, global const float *directions, uint sample,
                        global path_t *paths, global float3 *light)
{
    TCL_BEGIN(task);
    path_t path = paths[task.item];
    if (task.stage == 0) {
        tcl_load_point(&task, origins, task.item, &path.origin);
        path.direction = vload3(task.item, directions);
        path.weight = 1.0f;
    }
    /* One call of tcl_trace serves all stages, because each call is compiled in full. */
    for (; task.stage < 2 * BOUNCES; task.stage++) {
        bool to_sun = task.stage % 2;
        tcl_ray ray = tcl_make_ray(path.origin, to_sun ? SUN : path.direction);
        tcl_hit hit;
        tcl_status status = tcl_trace(&task, &ray, to_sun ? TCL_NO_VALUE : TCL_VALUE, &hit);
        if (status == TCL_WAIT) {
            paths[task.item] = path;
            return;
        }
        if (to_sun) {
            float sunlight = status == TCL_MISS ? max(dot(path.normal, SUN), 0.0f) : 0.0f;
            light[task.item] += path.weight * sunlight * (float3)(1.2f, 1.05f, 0.85f);
        } else if (status == TCL_MISS) {
            light[task.item] += path.weight * (float3)(0.36f, 0.48f, 0.68f);
            return;
        } else {
            float3 color = (float3)(tcl_get_color(&hit, 0), tcl_get_color(&hit, 1), tcl_get_color(&hit, 2));
            uint seed = (task.item * 1024 + sample) * 2 * BOUNCES + task.stage;
            path.weight *= powr(color / 255, (float3)2.2f);
            path.origin = tcl_hit_point(&ray, &hit);
            path.normal = tcl_hit_normal(&hit);
            path.direction = path.normal + 0.999f * random_direction(seed);
        }
    }
}
"""
PATH_BYTES, WIDTH, HEIGHT, SAMPLES = 80, 320, 200, 12


def trace_paths(scene):
    """Return the mean light that reaches each pixel."""
    queue, count, random = scene.queue, WIDTH * HEIGHT, np.random.default_rng(0)
    kernel, camera = scene.kernel(SOURCE, "trace_paths"), tcl.Camera((160, -10, 42), (130, 150, 12))
    paths, light = cla.zeros(queue, count * PATH_BYTES, np.uint8), cla.zeros(queue, (count, 4), np.float32)
    pixels = np.indices((HEIGHT, WIDTH))[::-1].reshape(2, -1).T
    for sample in range(SAMPLES):
        origins, directions = camera.rays((WIDTH, HEIGHT), pixels=pixels + random.random(2))
        rays = cla.to_device(queue, origins), cla.to_device(queue, directions.astype(np.float32))
        kernel(count, *rays, np.uint32(sample), paths, light)
    return light.get()[:, :3].reshape(HEIGHT, WIDTH, 3) / SAMPLES


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        built = tcl.build(landscape(256, seed=1), Path(folder, "land.tlt"), treelet_bytes="1 KiB")
        with tcl.open(built.path, device_memory=built.file_bytes // 4) as scene:
            picture = trace_paths(scene)
            print(f"{scene.stats.loads:,} loads and {scene.stats.evictions:,} evictions")
    Image.fromarray((picture.clip(0, 1) ** (1 / 2.2) * 255).astype(np.uint8)).save("path_tracer.png")
    print("wrote path_tracer.png")
