/* The kernels that benchmarks/rays.py times: the work of NanoVDB's firstActive, on the same arrays of rays. */

#include "treeletcl.h"

TCL_INLINE tcl_ray load(global const float *origins, global const float *directions, uint index)
{
    return tcl_make_ray(tcl_point_at((int3)0, vload3(index, origins)), vload3(index, directions));
}

/* One item an 8 x 8 tile of a pinhole camera. Its rays lie between those of its corners, but for the bulge
 * that making them unit vectors adds, which is of second order. */
kernel void beams(TCL_PARAMS, global const float *origins, global const float *directions, global tcl_start *starts)
{
    TCL_BEGIN(task);
    uint first = 64 * task.item;
    float3 a = vload3(first, directions), b = vload3(first + 7, directions);
    float3 c = vload3(first + 56, directions), d = vload3(first + 63, directions);
    float3 low = min(min(a, b), min(c, d)), high = max(max(a, b), max(c, d));
    tcl_ray middle = load(origins, directions, first);
    middle.direction = (low + high) / 2;
    tcl_store_start(&task, &middle, (float3)0, (high - low) / 2 + dot(high - low, high - low), starts + task.item);
}

kernel void nearest(TCL_PARAMS, global const float *origins, global const float *directions,
                    global const tcl_start *starts, global float *times)
{
    TCL_BEGIN(task);
    if (starts && starts[task.item / 64].t == INFINITY) {
        times[task.item] = INFINITY;
        return;
    }
    tcl_ray ray = load(origins, directions, task.item);
    if (starts) tcl_use_start(&ray, starts + task.item / 64);
    tcl_hit hit;
    tcl_status status = tcl_trace(&task, &ray, TCL_NO_VALUE, &hit);
    if (status != TCL_WAIT) times[task.item] = status == TCL_HIT ? hit.t : INFINITY;
}

/* What memory allows: `nearest` with no tracing. */
kernel void only_read(TCL_PARAMS, global const float *origins, global const float *directions,
                      global const tcl_start *starts, global float *times)
{
    TCL_BEGIN(task);
    times[task.item] = dot(vload3(task.item, origins), vload3(task.item, directions));
}
