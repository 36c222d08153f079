/* cast_all and integrate. */

#include "ray_queries.h"

/* cast_all takes two kernels: one counts each ray's rows, and the other fills them in. Both count in `task->stage`,
 * which survives a wait. */

#ifdef WITH_COUNT_CROSSINGS
kernel void count_crossings(QUERY_PARAMS)
{
    RAY_BEGIN(TCL_SLACK);
    number t_in, t_out;
    TCL_MARCH(march, task, &ray);
    while (next_hit(task, &march, clock, TCL_NO_VALUE, &hit, &t_in, &t_out) == TCL_HIT) task->stage++;
    *FIELD(uint, AT_COUNT, 1) = task->stage;
}
#endif

#ifdef WITH_LIST_CROSSINGS
kernel void list_crossings(QUERY_PARAMS, global const long *offsets)
{
    RAY_BEGIN(TCL_SLACK);
    ulong end = offsets[task->item + 1] - offsets[0];
    if (offsets[task->item] == offsets[task->item + 1]) return;
    number t_in, t_out;
    TCL_MARCH(march, task, &ray);
    for (row = offsets[task->item] - offsets[0] + task->stage; row < end; row++, task->stage++) {
        if (next_hit(task, &march, clock, TCL_VALUE, &hit, &t_in, &t_out) != TCL_HIT) return;
        *FIELD(number, AT_T_IN, 1) = t_in;
        *FIELD(number, AT_T_OUT, 1) = t_out;
        vstore3(tcl_voxel_index(task, tcl_entered_voxel(&march, &hit)), 0, FIELD(long, AT_VOXEL, 3));
#ifdef TCL_WORLD
        *FIELD(int, AT_INSTANCE, 1) = tcl_hit_instance(&hit);
#endif
        store_value(results, stride, row, &hit, true);
    }
}
#endif

#ifdef WITH_INTEGRATE
/* The host defines COMPONENTS, INTEGRAND(hit, component) and NEED. */
kernel void integrate(QUERY_PARAMS)
{
    RAY_BEGIN(0.0f);
    /* A leaf's few terms are added plainly, and the leaves by Kahan's method: what an addition rounds off goes into the
     * next. A ray waits only between such groups, so they are the same for any pool. */
    float sums[COMPONENTS], errors[COMPONENTS];
    global float *kept = FIELD(float, AT_SCRATCH, 2 * COMPONENTS);
    for (int component = 0; component < COMPONENTS; component++) {
        sums[component] = task->resumed ? kept[2 * component] : 0.0f;
        errors[component] = task->resumed ? kept[2 * component + 1] : 0.0f;
    }
    tcl_status status;
    TCL_MARCH(march, task, &ray);
    while ((status = tcl_next(task, &march, NEED, &hit)) == TCL_HIT) {
        float terms[COMPONENTS] = {0.0f};
        do {
            for (int component = 0; component < COMPONENTS; component++) {
                float term = INTEGRAND(&hit, component) * (hit.t_out - hit.t);
                terms[component] += hit.t_out > hit.t ? term : 0.0f; /* With no length, even inf adds 0. */
            }
        } while (!(COMPONENTS == 1 && terms[0] == INFINITY) && tcl_next_in_leaf(task, &march, NEED, &hit));
        for (int component = 0; component < COMPONENTS; component++) {
            float corrected = terms[component] - errors[component], sum = sums[component] + corrected;
            errors[component] = isfinite(sum) ? sum - sums[component] - corrected : 0.0f;
            sums[component] = sum;
        }
        if (COMPONENTS == 1 && (terms[0] == INFINITY || sums[0] == INFINITY)) break; /* An opaque voxel. */
    }
    float unit = length(ray.direction) * task->scene.voxel_significand;
    for (int component = 0; component < COMPONENTS; component++) {
        if (status == TCL_WAIT) vstore2((float2)(sums[component], errors[component]), component, kept);
        else FIELD(number, AT_SUM, COMPONENTS)[component] = to_number(sums[component] * unit, task->scene.voxel_exponent);
    }
}
#endif
