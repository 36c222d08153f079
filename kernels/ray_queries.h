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

/* Initialisers, because Mesa's rusticl 25.0 drops a loop's stores of structs into an array. */
#define REALS(to_real, row) {to_real(row[0]), to_real(row[1]), to_real(row[2])}

/* A direction as the nearest floats. Only one of a usual length is of use: others may overflow or vanish. */
TCL_INLINE float3 rounded_direction(global const second_number *direction)
{
#if SECOND_BITS == 32
    return vload3(0, direction);
#elif !defined(TCL_NO_DOUBLES)
    return convert_float3(as_double3(vload3(0, direction)));
#else
    tcl_real along[3] = REALS(second_real, direction);
    return (float3)(tcl_to_float(along[0], 0), tcl_to_float(along[1], 0), tcl_to_float(along[2], 0));
#endif
}

#define USUAL_EXPONENT 32 /* A direction's longest component is usually within 2**-32 to 2**32. */

/* Return a direction over 2**exponent, so that its longest component is about 1 to 2. That brings any direction into
 * a float's range, and costs no accuracy. The exponent is TCL_NO_LOG2 or more in size if it is zero or not finite. */
TCL_INLINE float3 load_direction(global const second_number *direction, int *exponent)
{
    float3 rounded = rounded_direction(direction);
    int3 biased = as_int3(fabs(rounded)) >> 23;
    *exponent = max(max(biased.x, biased.y), biased.z) - 127;
    if (abs(*exponent) < USUAL_EXPONENT) return rounded * tcl_exp2(-*exponent);
    tcl_real along[3] = REALS(second_real, direction);
    *exponent = max(max(tcl_log2(along[0]), tcl_log2(along[1])), tcl_log2(along[2]));
    return (float3)(tcl_to_float(along[0], -*exponent), tcl_to_float(along[1], -*exponent), tcl_to_float(along[2], -*exponent));
}

/* Read one ray, and widen its range of times by `slack`. Returns false if it is bad, or beyond TCL_MAX_DISTANCE. */
TCL_INLINE bool load_ray(const tcl_task *task, global const first_number *origin, global const second_number *direction,
                         number t_min, number t_max, float slack, tcl_ray *ray, ray_clock *clock)
{
    tcl_real from[3] = REALS(first_real, origin);
    tcl_point point;
    int exponent;
    float3 scaled = load_direction(direction, &exponent);
    if (!tcl_to_tree(task, from, &point) || abs(exponent) >= TCL_NO_LOG2) return false;
    clock->skipped = 0;
    if (!tcl_is_near(task, point.voxel)) {
        tcl_real along[3] = REALS(second_real, direction);
        clock->skipped = tcl_approach(task, &point, scaled, along, -exponent);
    }
    clock->scale = task->scene.voxel_exponent - exponent;
    clock->start = UNSIGNED(t_min);
    clock->limit = UNSIGNED(t_max);
    *ray = tcl_make_ray(point, scaled);
#ifdef TCL_FINE_DIRECTIONS
    tcl_real along[3] = REALS(second_real, direction);
    ray->residue = (float3)(tcl_residue(along[0]), tcl_residue(along[1]), tcl_residue(along[2]));
#endif
    if (WITH_START) ray->t_min = in_voxels(task, t_min, clock->scale) * (1 - slack) - clock->skipped;
    if (t_max != NEVER) {
        if (is_nan(t_max)) return false;
        ray->t_max = in_voxels(task, t_max, clock->scale) * (1 + slack) - clock->skipped;
        if (to_real(t_max).significand < 0) ray->t_max = -1; /* However small it is. */
    }
    return !is_nan(t_min) && to_real(t_min).significand >= 0;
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
    return tcl_scale((t + clock.skipped) * task->scene.voxel_significand, clock.scale);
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

/* ray_beams.cl takes the rays as an image, `width` a row, in square tiles. */
#define TILE 8u
TCL_INLINE uint tiles_across(uint width) { return (width + TILE - 1) / TILE; }
TCL_INLINE uint tile_of(uint ray, uint width) { return ray / width / TILE * tiles_across(width) + ray % width / TILE; }
