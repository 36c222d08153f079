/* cast, occluded, cast_all and integrate. An item is an origin, a direction, t_max and t_min. */

#include "queries.h"

#define VALUE_PENDING 2 /* In `hit`, until fetch_values has run. */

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
 * times that the caller is given. So a `t` or `t_out` that comes back as a limit means just that place. */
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

/* cast_all counts each ray's rows, and then lists them. The stage counts those so far, since a wait keeps it. */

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
    /* Kahan's sums: what each addition rounds off goes into the next. */
    float sums[COMPONENTS], errors[COMPONENTS];
    global float *kept = FIELD(float, AT_SCRATCH, 2 * COMPONENTS);
    for (int component = 0; component < COMPONENTS; component++) {
        sums[component] = task->resumed ? kept[2 * component] : 0.0f;
        errors[component] = task->resumed ? kept[2 * component + 1] : 0.0f;
    }
    tcl_status status;
    TCL_MARCH(march, task, &ray);
    while ((status = tcl_next(task, &march, NEED, &hit)) == TCL_HIT) {
        for (int component = 0; component < COMPONENTS; component++) {
            float term = hit.t_out > hit.t ? INTEGRAND(&hit, component) * (hit.t_out - hit.t) : 0.0f;
            float corrected = term - errors[component], sum = sums[component] + corrected;
            errors[component] = isfinite(sum) ? sum - sums[component] - corrected : 0.0f;
            sums[component] = sum;
        }
        if (COMPONENTS == 1 && sums[0] == INFINITY) break; /* An opaque voxel. */
    }
    float unit = length(ray.direction) * task->scene.voxel_significand;
    for (int component = 0; component < COMPONENTS; component++) {
        if (status == TCL_WAIT) vstore2((float2)(sums[component], errors[component]), component, kept);
        else FIELD(number, AT_SUM, COMPONENTS)[component] = to_number(sums[component] * unit, task->scene.voxel_exponent);
    }
}
#endif
