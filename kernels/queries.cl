/* cast, occluded and lookup.
 *
 * Results share one buffer, one field after another, each with room for `stride` items. The host names each
 * field's place as AT_<FIELD>, in bytes an item, gives the bits of the floats as ORIGIN_BITS, DIRECTION_BITS and
 * TIME_BITS, and says with WITH_<QUERY> which kernels to build. Item i takes row i * spacing of the input.
 */

#include "treeletcl.h"

#if ORIGIN_BITS == 64
typedef ulong origin_number;
#define origin_real tcl_from_double
#else
typedef float origin_number;
#define origin_real tcl_from_float
#endif

#if DIRECTION_BITS == 64
typedef ulong direction_number;
#define direction_real tcl_from_double
#else
typedef float direction_number;
#define direction_real tcl_from_float
#endif

#if TIME_BITS == 64
typedef ulong number;
#define to_real tcl_from_double
#define is_nan tcl_is_nan
#define NEVER TCL_DOUBLE_INFINITY
#else
typedef float number;
#define to_real tcl_from_float
#define is_nan isnan
#define NEVER INFINITY
#endif

#define FIELD(type, at, width) ((global type *)(results + (ulong)(at) * stride) + (ulong)task->item * (width))
/* A step is 3 numbers, or 0 where one origin or direction stands for all. */
#define RAY_PARAMS                                                                                                \
    global const origin_number *origins, global const direction_number *directions, global const number *limits, \
        number limit, uint origin_step, uint direction_step, uint spacing
#define RAYS origins, directions, limits, limit, origin_step, direction_step, spacing
#define VALUE_PENDING 2 /* In `hit`, until fetch_values has run. */

/* World time = (skipped + tree time) * voxel_significand * 2**scale. */
typedef struct {
    int skipped;
    int scale;
} ray_clock;

/* Read one ray. Returns false if it is bad, or beyond TCL_MAX_DISTANCE. */
TCL_INLINE bool load_ray(const tcl_task *task, global const origin_number *origin,
                         global const direction_number *direction, number t_max, tcl_ray *ray, ray_clock *clock)
{
    /* Initialisers, because Mesa's rusticl 25.0 drops a loop's stores of structs into an array. */
    tcl_real from[3] = {origin_real(origin[0]), origin_real(origin[1]), origin_real(origin[2])};
    tcl_real along[3] = {direction_real(direction[0]), direction_real(direction[1]), direction_real(direction[2])};
    int exponent = max(max(tcl_log2(along[0]), tcl_log2(along[1])), tcl_log2(along[2]));
    /* Scaling by a power of two brings any direction into a float's range, and costs no accuracy. */
    float3 scaled = (float3)(tcl_to_float(along[0], -exponent), tcl_to_float(along[1], -exponent),
                             tcl_to_float(along[2], -exponent));
    tcl_point point;
    bool is_valid = tcl_to_tree(task, from, &point) && abs(exponent) < TCL_NO_LOG2 && !is_nan(t_max);
    clock->skipped = is_valid ? tcl_approach(task, &point, scaled, along, -exponent) : 0;
    clock->scale = task->scene.voxel_exponent - exponent;
    *ray = tcl_make_ray(point, scaled);
#ifdef TCL_FINE_DIRECTIONS
    ray->residue = (float3)(tcl_residue(along[0]), tcl_residue(along[1]), tcl_residue(along[2]));
#endif
    /* A little too far: `trace` decides, from the very time that the caller is given. */
    float limit = tcl_to_float(to_real(t_max), -clock->scale) / task->scene.voxel_significand;
    ray->t_max = limit * (1 + TCL_SLACK) - clock->skipped;
    if (to_real(t_max).significand < 0) ray->t_max = -1; /* However small it is. */
    return is_valid;
}

TCL_INLINE number world_time(const tcl_task *task, float t, ray_clock clock)
{
#if TIME_BITS == 64
    if (!clock.skipped) return tcl_to_double(t * task->scene.voxel_significand, clock.scale);
    /* A float would round the sum to several voxels. In fixed point it has 32 bits of fraction, and the voxel's
     * significand 63, so the high word of their product has 31. */
    ulong sum = ((ulong)clock.skipped << 32) + (ulong)(t * 0x1p32f);
    return tcl_integer_to_double(mul_hi(sum, task->scene.voxel_size << 11 | 1UL << 63), clock.scale - 31);
#else
    return ldexp((t + clock.skipped) * task->scene.voxel_significand, clock.scale);
#endif
}

/* Trace this item's ray, and give the world time of its hit. */
TCL_INLINE tcl_status trace(tcl_task *task, RAY_PARAMS, tcl_need need, tcl_hit *hit, number *t)
{
    tcl_ray ray;
    ray_clock clock;
    ulong row = task->item * spacing;
    if (limits) limit = limits[row];
    if (!load_ray(task, origins + row * origin_step, directions + row * direction_step, limit, &ray, &clock)) {
        tcl_reject(task);
        return TCL_WAIT;
    }
    tcl_status status = tcl_trace(task, &ray, need, hit);
    if (status == TCL_HIT) {
        *t = world_time(task, hit->t, clock);
        if (*t <= limit) return TCL_HIT;
        status = TCL_MISS;
    }
    *t = NEVER;
    return status;
}

TCL_INLINE tcl_status look_up(tcl_task *task, long3 index, tcl_hit *hit)
{
    ulong3 voxel = as_ulong3(index) - as_ulong3(tcl_voxel_index(task, (int3)0));
    if (any(voxel >> 2 * task->scene.depth != 0)) return TCL_MISS;
    return tcl_lookup(task, convert_int3(voxel), 0, TCL_VALUE, hit);
}

/* A miss gets zeros. */
TCL_INLINE void store_value(const tcl_task *task, global uchar *results, uint stride, const tcl_hit *hit, bool is_hit)
{
#define STORE(index, offset, size)                                                   \
    for (int byte = 0; byte < size; byte += 4) {                                     \
        uint word = is_hit && hit->value ? tcl_word_##index(hit, byte / 4) : 0;      \
        for (int part = 0; part < min(size - byte, 4); part++)                       \
            FIELD(uchar, AT_VALUE + offset, size)[byte + part] = word >> 8 * part;   \
    }
    TCL_EACH_ATTRIBUTE(STORE)
}

#ifdef WITH_CAST
kernel void cast(TCL_PARAMS, RAY_PARAMS, global uchar *results, uint stride, uint defer_values)
{
    TCL_BEGIN(own);
    tcl_task *task = &own;
    tcl_hit hit;
    number t;
    tcl_need need = defer_values ? TCL_VALUE_IF_RESIDENT : TCL_VALUE;
    tcl_status status = trace(task, RAYS, need, &hit, &t);
    if (status == TCL_WAIT) return;
    bool is_hit = status == TCL_HIT;
    *FIELD(uchar, AT_HIT, 1) = is_hit && !hit.value ? VALUE_PENDING : is_hit;
    *FIELD(number, AT_T, 1) = t;
    vstore3(is_hit ? tcl_voxel_index(task, hit.voxel) : (long3)0, 0, FIELD(long, AT_VOXEL, 3));
    vstore3(is_hit ? convert_char3(hit.normal) : (char3)0, 0, FIELD(char, AT_NORMAL, 3));
    store_value(task, results, stride, &hit, is_hit);
}

/* Values outweigh geometry. Fetched after all rays have landed, each of their treelets loads only once. */
kernel void fetch_values(TCL_PARAMS, global uchar *results, uint stride)
{
    TCL_BEGIN(own);
    tcl_task *task = &own;
    tcl_hit hit;
    if (*FIELD(uchar, AT_HIT, 1) != VALUE_PENDING) return;
    if (look_up(task, vload3(0, FIELD(long, AT_VOXEL, 3)), &hit) != TCL_HIT) return;
    *FIELD(uchar, AT_HIT, 1) = true;
    store_value(task, results, stride, &hit, true);
}
#endif

#ifdef WITH_OCCLUDED
kernel void occluded(TCL_PARAMS, RAY_PARAMS, global uchar *results, uint stride)
{
    TCL_BEGIN(task);
    tcl_hit hit;
    number t;
    tcl_status status = trace(&task, RAYS, TCL_NO_VALUE, &hit, &t);
    if (status != TCL_WAIT) results[task.item] = status == TCL_HIT;
}
#endif

#ifdef WITH_LOOKUP
kernel void lookup(TCL_PARAMS, global const long *indices, uint spacing, global uchar *results, uint stride)
{
    TCL_BEGIN(own);
    tcl_task *task = &own;
    tcl_hit hit;
    tcl_status status = look_up(task, vload3(task->item * spacing, indices), &hit);
    if (status == TCL_WAIT) return;
    *FIELD(uchar, AT_HIT, 1) = status == TCL_HIT;
    store_value(task, results, stride, &hit, status == TCL_HIT);
}
#endif
