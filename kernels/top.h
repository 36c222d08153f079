/* Going through a world's top-level tree, which top_tree.cl builds: the instances whose boxes a ray meets, the nearer
 * child of each node first. That order depends on the ray alone.
 */

#define TCL_TOP_DEPTH 64 /* Each level takes at least one bit of the 64-bit keys. */
#define TCL_NO_INSTANCE (-1) /* As an instance's ordinal. */

/* A ray, or a box that moves and grows as in beam.h, with a high and a low face on each axis. A ray uses only the high. */
typedef struct {
    float3 high_inverse, low_inverse; /* Of the faces' speeds. */
    float3 high_time, low_time;       /* Minus the times at which they pass 0. */
    int2 *pending;                    /* Children to visit, and the bits of the times that they are entered. */
    int pending_count;
} tcl_top;

TCL_INLINE float3 tcl_inverse_speeds(float3 speed)
{
    return tcl_reciprocals(copysign(max(fabs(speed), max(0x1p-40f * tcl_greatest(fabs(speed)), TCL_TINY)), speed));
}

TCL_INLINE void tcl_begin_top(const tcl_task *task, const tcl_ray *ray, float3 width, float3 opening, int2 *pending,
                              tcl_top *top)
{
    float3 origin = convert_float3(ray->origin.voxel) + ray->origin.offset;
    top->high_inverse = tcl_inverse_speeds(ray->direction + opening);
    top->low_inverse = tcl_inverse_speeds(ray->direction - opening);
    top->high_time = (origin + width) * top->high_inverse;
    top->low_time = (origin - width) * top->low_inverse;
    top->pending = pending;
    pending[0] = (int2)(task->scene.root, 0);
    top->pending_count = task->scene.root != TCL_EMPTY_WORLD;
}

/* When it first touches a box, or INFINITY if it doesn't between `t_min` and `t_max`.
 *
 * Rounding moves a face by a share of its own coordinate, which the box's extent allows for, and by a share of its
 * distance from the origin, which is the same share of its time. */
TCL_INLINE float tcl_entry_time(const tcl_top *top, bool is_beam, float3 middle, float3 extent, float t_min, float t_max)
{
    float3 centre = middle * top->high_inverse - top->high_time;
    float3 first = centre - extent * fabs(top->high_inverse), last = centre + extent * fabs(top->high_inverse);
    if (is_beam) {
        float3 a = centre - extent * top->high_inverse, b = (middle + extent) * top->low_inverse - top->low_time;
        int3 rises = top->high_inverse > 0, falls = top->low_inverse < 0;
        first = max(select((float3)0.0f, a, rises), select((float3)0.0f, b, falls));
        last = min(select(a, (float3)FLT_MAX, rises), select(b, (float3)FLT_MAX, falls));
    }
    float entry = max(tcl_greatest(first) * (1 - TCL_SLACK), 0.0f);
    return max(entry, t_min) <= fmin(tcl_least(last) * (1 + TCL_SLACK), t_max) ? entry : INFINITY;
}

/* Whether a ray may meet the box of an instance's voxels. Turned, that box is much smaller than the one in the tree. */
TCL_INLINE bool tcl_may_meet(global const tcl_instance *instance, const tcl_ray *ray, float t_min, float t_max)
{
    float3 outer = tcl_from_middle(instance, ray->origin);
    float3 inverse = tcl_inverse_speeds(tcl_inward(instance, ray->direction)), centre = -tcl_inward(instance, outer) * inverse;
    float3 extent = tcl_extent(instance) + TCL_SLACK * instance->middle_offset.w * tcl_greatest(fabs(outer));
    return fmax(tcl_greatest(centre - extent * fabs(inverse)), t_min) <= fmin(tcl_least(centre + extent * fabs(inverse)), t_max);
}

/* Return the ordinal of the next instance, or TCL_NO_INSTANCE, and give the time at which its box is entered. */
TCL_INLINE int tcl_next_instance(const tcl_task *task, tcl_top *top, const tcl_ray *ray, bool is_beam, float t_min,
                              float t_max, float *entry)
{
    int child = 0;
    t_min = max(t_min, 0.0f);
    *entry = INFINITY;
    while (true) {
        while (*entry == INFINITY || *entry > t_max) {
            if (!top->pending_count) return TCL_NO_INSTANCE;
            int2 pending = top->pending[--top->pending_count];
            child = pending.x;
            *entry = as_float(pending.y);
        }
        if (child < 0) {
            if (is_beam || tcl_may_meet(task->instances + ~child, ray, t_min, t_max)) return ~child;
            *entry = INFINITY;
            continue;
        }
        global const float4 *node = task->top_nodes + 4 * child;
        int4 first = ((global const int4 *)node)[0], second = ((global const int4 *)node)[2];
        float a = tcl_entry_time(top, is_beam, as_float4(first).xyz, node[1].xyz, t_min, t_max);
        float b = tcl_entry_time(top, is_beam, as_float4(second).xyz, node[3].xyz, t_min, t_max);
        float later = a <= b ? b : a;
        if (later != INFINITY) top->pending[top->pending_count++] = (int2)(a <= b ? second.w : first.w, as_int(later));
        child = a <= b ? first.w : second.w;
        *entry = a <= b ? a : b;
    }
}
