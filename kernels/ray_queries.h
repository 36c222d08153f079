/* What the queries of rays share: loading a ray, and its times in world units. An item is an origin, a direction,
 * t_max and t_min.
 */

#include "queries.h"

/* World time = (skipped + tree time) * voxel_significand * 2**scale. Hits count from `start` to `limit` of it. */
typedef struct {
    int skipped;
    int scale;
    number start, limit;
} ray_clock;

/* Read one ray, and widen its range of times by `slack`. Returns false if it is bad, or beyond TCL_MAX_DISTANCE. */
TCL_INLINE bool load_ray(const tcl_task *task, global const first_number *origin, global const second_number *direction,
                         number t_min, number t_max, float slack, tcl_ray *ray, ray_clock *clock)
{
    /* Initialisers, because Mesa's rusticl 25.0 drops a loop's stores of structs into an array. */
    tcl_real from[3] = {first_real(origin[0]), first_real(origin[1]), first_real(origin[2])};
    tcl_real along[3] = {second_real(direction[0]), second_real(direction[1]), second_real(direction[2])};
    int exponent = max(max(tcl_log2(along[0]), tcl_log2(along[1])), tcl_log2(along[2]));
    /* Scaling by a power of two brings any direction into a float's range, and costs no accuracy. */
    float3 scaled = (float3)(tcl_to_float(along[0], -exponent), tcl_to_float(along[1], -exponent),
                             tcl_to_float(along[2], -exponent));
    tcl_point point;
    bool is_valid = tcl_to_tree(task, from, &point) && abs(exponent) < TCL_NO_LOG2 && !is_nan(t_max) && !is_nan(t_min)
                    && to_real(t_min).significand >= 0;
    clock->skipped = is_valid ? tcl_approach(task, &point, scaled, along, -exponent) : 0;
    clock->scale = task->scene.voxel_exponent - exponent;
    clock->start = UNSIGNED(t_min);
    clock->limit = UNSIGNED(t_max);
    *ray = tcl_make_ray(point, scaled);
#ifdef TCL_FINE_DIRECTIONS
    ray->residue = (float3)(tcl_residue(along[0]), tcl_residue(along[1]), tcl_residue(along[2]));
#endif
    if (WITH_START) ray->t_min = in_voxels(task, t_min, clock->scale) * (1 - slack) - clock->skipped;
    ray->t_max = in_voxels(task, t_max, clock->scale) * (1 + slack) - clock->skipped;
    if (to_real(t_max).significand < 0) ray->t_max = -1; /* However small it is. */
    return is_valid;
}

/* Declares `task`, `ray`, `clock` and `hit`. */
#define RAY_BEGIN(slack)                                                       \
    QUERY_BEGIN;                                                               \
    tcl_ray ray;                                                               \
    ray_clock clock;                                                           \
    tcl_hit hit;                                                               \
    if (!load_ray(task, first, second, start, limit, slack, &ray, &clock)) {   \
        tcl_reject(task);                                                      \
        return;                                                                \
    }                                                                          \
    ray.where = where

TCL_INLINE number world_time(const tcl_task *task, float t, ray_clock clock)
{
#if NUMBER_BITS == 64
    if (!clock.skipped) return tcl_to_double(t * task->scene.voxel_significand, clock.scale);
    /* A float would round the sum to several voxels. In fixed point it has 32 bits of fraction, and the voxel's
     * significand 63, so the high word of their product has 31. */
    ulong sum = ((ulong)clock.skipped << 32) + (ulong)(t * 0x1p32f);
    return tcl_integer_to_double(mul_hi(sum, task->scene.voxel_size << 11 | 1UL << 63), clock.scale - 31);
#else
    return ldexp((t + clock.skipped) * task->scene.voxel_significand, clock.scale);
#endif
}

/* Find the next hit, and its world times. The march's range is a little too wide, and this narrows it by the very
 * times that the caller is given. So a `t` or `t_out` that comes back as a limit means just that point. */
TCL_INLINE tcl_status next_hit(tcl_task *task, tcl_march *march, ray_clock clock, tcl_need need, tcl_hit *hit,
                               number *t_in, number *t_out)
{
    tcl_status status;
    do {
        status = tcl_next(task, march, need, hit);
        if (status != TCL_HIT) return status;
        *t_out = world_time(task, hit->t_out, clock);
    } while (clock.start != 0 && *t_out <= clock.start);
    *t_in = world_time(task, hit->t, clock);
    if (WITH_START && *t_in < clock.start) {
        *t_in = clock.start;
        hit->normal = 0;
    }
    if (*t_out > clock.limit) *t_out = clock.limit;
    return *t_in <= clock.limit ? TCL_HIT : TCL_MISS;
}
