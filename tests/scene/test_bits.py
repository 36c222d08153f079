"""Some devices have forms of their own for the traversal's small operations."""

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import treeletcl as tcl

SOURCE = """
#include "treeletcl.h"

kernel void operations(TCL_PARAMS, global const ulong4 *inputs, global ulong8 *outputs)
{
    TCL_BEGIN(task);
    ulong4 in = inputs[task.item];
    ulong rest = in.x | 1UL << 63;
    ulong lowest = tcl_take_lowest(&rest);
    outputs[task.item] = (ulong8)(
        tcl_mirror_mask(in.x, in.w), (ulong)tcl_blend(in.x, in.y, in.z),
        (ulong)tcl_shift_down(in.x, in.y & 31), (ulong)tcl_multiply_add(in.x, in.y, in.z),
        (ulong)tcl_has_bits(in.x), lowest, rest,
        (ulong)as_uint(tcl_reciprocal(ldexp(1.5f, (int)(in.y & 127) - 90))));
}
"""


@pytest.mark.parametrize("prefix", ["", "#define TCL_PORTABLE"])
def test_small_operations_agree_with_python(scene_of, prefix):
    scene, random = scene_of(tcl.Voxels([(0, 0, 0)])), np.random.default_rng(0)
    inputs = random.integers(0, 2**64, (512, 4), np.uint64)
    inputs[:65, 0] = [0, *(1 << bit for bit in range(64))]
    inputs[:, 3] = random.integers(0, 2, (len(inputs), 3)) @ (3, 12, 48)
    outputs = pyopencl.array.empty(scene.queue, (len(inputs), 8), np.uint64)
    scene.kernel(prefix + SOURCE, "operations")(
        len(inputs), pyopencl.array.to_device(scene.queue, inputs), outputs
    )
    for (x, y, z, flip), (*found, reciprocal) in zip(inputs.tolist(), outputs.get().tolist(), strict=True):
        places = [place for place in range(64) if x >> place & 1]
        lowest = min(places, default=63)
        assert found == [
            sum(1 << (place ^ flip) for place in places),
            (x & ~z | y & z) % 2**32,
            (x >> y % 32) % 2**32,
            (x * y + z) % 2**32,
            x != 0,
            lowest,
            (x | 1 << 63) - (1 << lowest),
        ]
        product = np.uint32(reciprocal).view(np.float32).item() * 1.5 * 2.0 ** (y % 128 - 90)
        assert product == pytest.approx(1, abs=2**-22)


def test_nvidia_s_compiler_keeps_a_search_in_registers(world):
    """Copying a whole struct can make it keep the search in memory, which is five times slower."""
    with tcl.open(world[0]) as scene:
        device = scene.queue.device
        if "cl_nv_compiler_options" not in device.extensions:
            pytest.skip("needs an NVIDIA GPU")
        ray = (0, 0, 0), (1, 1, 1)
        scene.cast(*ray), scene.occluded(*ray), scene.cast_all(*ray), scene.integrate(*ray, None)
        for kernel in scene._device.streamer()._kernels.values():
            private_bytes = kernel.get_work_group_info(cl.kernel_work_group_info.PRIVATE_MEM_SIZE, device)
            assert private_bytes < 700, kernel.function_name
