/* cast and occluded. */

#include "ray_queries.h"

#define VALUE_PENDING 2 /* In `hit`, until fetch_values has run. */
#define IS_PLAIN !(WITH_START | WITH_FILTER)

/* `clear` is the start of the ray's beam. A bad ray is rejected, and gives TCL_WAIT so that the kernel ends. */
TCL_INLINE tcl_status first_hit(tcl_task *task, global const first_number *origin, global const second_number *direction,
                                number t_min, number t_max, float clear, global const tcl_filter *where, tcl_need need,
                                tcl_hit *hit, number *t)
{
    /* A beam that meets nothing has checked its rays' origins and directions. */
    if (clear == INFINITY && !is_nan(t_max)) return TCL_MISS;
    tcl_ray ray;
    ray_clock clock;
    if (!load_ray(task, origin, direction, t_min, t_max, TCL_SLACK, &ray, &clock)) {
        tcl_reject(task);
        return TCL_WAIT;
    }
    ray.where = where;
    if (clear > 0) ray.t_min = clear * tcl_exp2(task->scene.voxel_exponent - clock.scale);
    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_march march;
    number t_out;
    tcl_begin_march(task, &ray, IS_PLAIN, unfinished, &march);
    march.search.merges = false;
    return next_hit(task, &march, clock, need, hit, t, &t_out);
}

#define FIRST_HIT_PARAMS QUERY_PARAMS, global const float *beam_starts, uint width

/* Declares `task`, `status`, `hit` and its world time `t`. */
#define FIND_FIRST_HIT(need)                                                                  \
    QUERY_BEGIN;                                                                              \
    float clear = IS_PLAIN && beam_starts ? beam_starts[tile_of(task->item, width)] : 0.0f;   \
    tcl_hit hit;                                                                              \
    number t;                                                                                 \
    tcl_status status = first_hit(task, first, second, start, limit, clear, where, need, &hit, &t)

#ifdef WITH_CAST
kernel void cast(FIRST_HIT_PARAMS, uint defer_values)
{
    FIND_FIRST_HIT(defer_values ? TCL_VALUE_IF_RESIDENT : TCL_VALUE);
    if (status == TCL_WAIT) return;
    bool is_hit = status == TCL_HIT;
    *FIELD(uchar, AT_HIT, 1) = is_hit && !hit.value ? VALUE_PENDING : is_hit;
    *FIELD(number, AT_T, 1) = is_hit ? t : NEVER;
    vstore3(is_hit ? tcl_voxel_index(task, hit.voxel) : (long3)0, 0, FIELD(long, AT_VOXEL, 3));
#ifdef TCL_WORLD
    vstore3(is_hit ? tcl_hit_normal(&hit) : (float3)0.0f, 0, FIELD(float, AT_NORMAL, 3));
    *FIELD(int, AT_INSTANCE, 1) = is_hit ? tcl_hit_instance(&hit) : -1;
#else
    vstore3(is_hit ? convert_char3(hit.normal) : (char3)0, 0, FIELD(char, AT_NORMAL, 3));
#endif
    store_value(results, stride, row, &hit, is_hit);
}
#endif

#if defined(WITH_CAST) && !defined(TCL_WORLD)
/* Values outweigh geometry. Fetched after all rays have landed, each of their treelets loads only once. */
kernel void fetch_values(TCL_PARAMS, global uchar *results, uint stride)
{
    TCL_BEGIN(task);
    ulong row = task.item;
    tcl_hit hit;
    if (*FIELD(uchar, AT_HIT, 1) != VALUE_PENDING) return;
    if (look_up(&task, vload3(0, FIELD(long, AT_VOXEL, 3)), 0, &hit) != TCL_HIT) return;
    *FIELD(uchar, AT_HIT, 1) = true;
    store_value(results, stride, row, &hit, true);
}
#endif

#ifdef WITH_OCCLUDED
kernel void occluded(FIRST_HIT_PARAMS)
{
    FIND_FIRST_HIT(TCL_NO_VALUE);
    if (status != TCL_WAIT) *FIELD(uchar, AT_HIT, 1) = status == TCL_HIT;
}
#endif
