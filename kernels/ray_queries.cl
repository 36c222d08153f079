/* cast and occluded. */

#include "ray_queries.h"

#define VALUE_PENDING 2 /* In `hit`, until fetch_values has run. */

TCL_INLINE tcl_status first_hit(tcl_task *task, const tcl_ray *ray, ray_clock clock, tcl_need need, tcl_hit *hit, number *t)
{
    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_march march;
    number t_out;
    tcl_begin_march(task, ray, !(WITH_START | WITH_FILTER), unfinished, &march);
    march.search.merges = false;
    return next_hit(task, &march, clock, need, hit, t, &t_out);
}

#ifdef WITH_CAST
kernel void cast(QUERY_PARAMS, uint defer_values)
{
    RAY_BEGIN(TCL_SLACK);
    number t;
    tcl_status status = first_hit(task, &ray, clock, defer_values ? TCL_VALUE_IF_RESIDENT : TCL_VALUE, &hit, &t);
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
kernel void occluded(QUERY_PARAMS)
{
    RAY_BEGIN(TCL_SLACK);
    number t;
    tcl_status status = first_hit(task, &ray, clock, TCL_NO_VALUE, &hit, &t);
    if (status != TCL_WAIT) *FIELD(uchar, AT_HIT, 1) = status == TCL_HIT;
}
#endif
