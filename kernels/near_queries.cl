/* lookup, nearest and overlaps. */

#include "queries.h"
#include "ordering.h"

#ifdef WITH_LOOKUP
/* An item is a voxel's index. */
kernel void lookup(QUERY_PARAMS, global const uint *order)
{
    QUERY_BEGIN_IN(order);
    tcl_hit hit;
    tcl_status status = look_up(task, as_long3(vload3(0, first)), where, &hit);
    if (status == TCL_WAIT) return;
    *FIELD(uchar, AT_HIT, 1) = status == TCL_HIT;
    store_value(results, stride, row, &hit, status == TCL_HIT);
}
#endif

#ifdef WITH_NEAREST
/* An item is a point and its max_distance. Stage 0 finds the voxel, and mostly its value too. If that was not
 * resident, or the voxel was found before a wait, stage 1 looks it up. */
kernel void nearest(QUERY_PARAMS, global const uint *order)
{
    QUERY_BEGIN_IN(order);
    tcl_real world[3] = {first_real(first[0]), first_real(first[1]), first_real(first[2])};
    tcl_point point;
    bool is_near = tcl_to_tree(task, world, &point);
    bool is_finite = max(max(tcl_log2(world[0]), tcl_log2(world[1])), tcl_log2(world[2])) < TCL_NO_LOG2;
    /* Search a little beyond the limit. The rounded distance that the caller gets is compared with it below. */
    float reach = in_voxels(task, limit, task->scene.voxel_exponent) * (1 + TCL_SLACK) + 1e-12f;
    if (!is_finite || is_nan(limit) || (!is_near && reach >= TCL_MAX_DISTANCE)) {
        tcl_reject(task);
        return;
    }
    global tcl_closest *kept = FIELD(tcl_closest, AT_SCRATCH, 1);
    tcl_closest best = {{0, 0, 0}, reach * reach, false, 0};
    if (task->resumed) best = *kept;
    tcl_hit hit;
    hit.value = 0;
    tcl_status status = TCL_MISS;
    if (task->stage) status = TCL_HIT;
    else if (is_near && to_real(limit).significand >= 0)
        status = tcl_nearest_hit(task, point, where, TCL_VALUE_IF_RESIDENT, &best, &hit);

    float gap = best.squared < 1e-28f ? 0.0f : sqrt(best.squared);
    number distance = to_number(gap * task->scene.voxel_significand, task->scene.voxel_exponent);
    int3 voxel = (int3)(best.voxel[0], best.voxel[1], best.voxel[2]);
    if (status == TCL_HIT && distance > UNSIGNED(limit)) status = TCL_MISS;
    if (TCL_VALUE_BYTES && status == TCL_HIT && !hit.value) {
        task->stage = 1;
        status = tcl_lookup(task, voxel, 0, TCL_VALUE, &hit);
    }
    if (status == TCL_WAIT) {
        *kept = best;
        return;
    }
    bool is_hit = status == TCL_HIT;
    *FIELD(uchar, AT_HIT, 1) = is_hit;
    *FIELD(number, AT_DISTANCE, 1) = is_hit ? distance : NEVER;
    vstore3(is_hit ? tcl_voxel_index(task, voxel) : (long3)0, 0, FIELD(long, AT_VOXEL, 3));
    store_value(results, stride, row, &hit, is_hit);
}
#endif

#ifdef WITH_OVERLAPS
#define FAR (1L << 59)

/* As tcl_to_fixed, but what is far off or infinite stays on its side of the scene. */
TCL_INLINE long to_fixed(const tcl_task *task, tcl_real world, int axis)
{
    long fixed = tcl_to_fixed(task, world, axis);
    if (fixed != LONG_MIN) return clamp(fixed, -FAR, FAR);
    return tcl_to_float(world, TCL_FRACTION_BITS - task->scene.voxel_exponent) > task->scene.rough_corner[axis] ? FAR : -FAR;
}

/* An infinity has a single bit in its significand. */
TCL_INLINE bool is_no_number(tcl_real real) { return tcl_log2(real) > TCL_NO_LOG2 && popcount(abs(real.significand)) > 1; }

/* An item is a box's low and high corner. */
kernel void overlaps(QUERY_PARAMS, global const uint *order)
{
    QUERY_BEGIN_IN(order);
    int low[3], last[3];
    for (int axis = 0; axis < 3; axis++) {
        tcl_real from = first_real(first[axis]), to = second_real(second[axis]);
        long fixed_low = to_fixed(task, from, axis), fixed_high = to_fixed(task, to, axis);
        if (is_no_number(from) || is_no_number(to) || fixed_low > fixed_high) {
            tcl_reject(task);
            return;
        }
        low[axis] = fixed_low >> TCL_FRACTION_BITS;
        last[axis] = max(fixed_low, fixed_high - 1) >> TCL_FRACTION_BITS;
    }
    tcl_hit hit;
    TCL_VISIT(visit, task, vload3(0, low), vload3(0, last), where);
    tcl_status status = tcl_next_in_box(task, &visit, TCL_NO_VALUE, &hit);
    if (status != TCL_WAIT) *FIELD(uchar, AT_HIT, 1) = status == TCL_HIT;
}
#endif
