"""A stream of structs, declared once: one kernel moves an array of lights and another shades with it."""

import numpy as np
import pyopencl as cl

import treeletcl as tcl

LIGHT = np.dtype([("position", "f4", 3), ("velocity", "f4", 3), ("power", "f4"), ("on", "?")], align=True)

KERNELS = """
kernel void move(global Light *lights, float seconds)
{
    global Light *light = lights + get_global_id(0);
    vstore3(vload3(0, light->position) + seconds * vload3(0, light->velocity), 0, light->position);
}

// The brightness of the point (x, 0, 0), for each x.
kernel void shade(global const Light *lights, uint light_count, global float *brightness)
{
    float3 point = (float3)(get_global_id(0), 0, 0);
    float sum = 0;
    for (uint i = 0; i < light_count; i++) {
        float3 ray = vload3(0, lights[i].position) - point;
        sum += lights[i].on ? lights[i].power / dot(ray, ray) : 0;
    }
    brightness[get_global_id(0)] = sum;
}
"""

with tcl.SlotPool(64, {"lights": LIGHT}) as pool:
    declaration = pool.declaration("lights", "Light")
    print(declaration)
    program = cl.Program(pool.queue.context, declaration + KERNELS).build()

    slots = pool.allocate(3)
    lights = np.array([((x, 0, 4), (1, 0, -1), 10, True) for x in (0, 3, 6)], LIGHT)
    pool.write(slots, lights=lights)
    pool.flush()
    program.move(pool.queue, (len(slots),), None, pool.buffers["lights"], np.float32(2))

    # An edit starts from what the kernel stored, and the flush leaves the other lights as they are.
    with pool.edit(slots[1], "lights") as rows:
        rows["on"] = False
    pool.flush()

    brightness = np.empty(10, np.float32)
    output = cl.Buffer(pool.queue.context, cl.mem_flags.WRITE_ONLY, brightness.nbytes)
    program.shade(pool.queue, brightness.shape, None, pool.buffers["lights"], np.uint32(len(slots)), output)
    cl.enqueue_copy(pool.queue, brightness, output)
    print("positions", pool.read(slots, "lights")["position"].tolist())

x = np.arange(10)
np.testing.assert_allclose(brightness, 10 / ((x - 2) ** 2 + 4) + 10 / ((x - 8) ** 2 + 4), rtol=1e-5)
print("brightness", np.array2string(brightness, precision=2), "matches NumPy")
