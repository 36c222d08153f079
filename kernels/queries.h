/* What the kernels of a scene's queries share: their parameters, and where results go. scene/running.py is their host.
 *
 * An item has one or two triples, such as an origin and a direction, and two numbers, a limit and a start. The host
 * gives the bits of their floats as FIRST_BITS, SECOND_BITS and NUMBER_BITS, and says with WITH_<QUERY> which kernel
 * to build. Item i takes row i * spacing of the input.
 *
 * Results share one buffer, one field after another, each with room for `stride` rows. The host names each field's
 * offset as AT_<FIELD>, in bytes a row. AT_SCRATCH is for what an item keeps while it waits.
 */

#include "treeletcl.h"

#if FIRST_BITS == 64
typedef ulong first_number;
#define first_real tcl_from_double
#else
typedef float first_number;
#define first_real tcl_from_float
#endif

#if SECOND_BITS == 64
typedef ulong second_number;
#define second_real tcl_from_double
#else
typedef float second_number;
#define second_real tcl_from_float
#endif

/* As bits, float64 numbers that aren't negative compare as they should. */
#if NUMBER_BITS == 64
typedef ulong number;
#define to_real tcl_from_double
#define is_nan tcl_is_nan
#define NEVER TCL_DOUBLE_INFINITY
#define UNSIGNED(bits) ((bits) << 1 >> 1)
#else
typedef float number;
#define to_real tcl_from_float
#define is_nan isnan
#define NEVER INFINITY
#define UNSIGNED fabs
#endif

/* The steps are row strides: 0 if broadcast, else 3. Where `limits` or `starts` is null, `limit` or `start` is broadcast. */
#define QUERY_PARAMS                                                                                         \
    TCL_PARAMS, global const first_number *first, global const second_number *second,                        \
        global const number *limits, global const number *starts, number limit, number start, uint first_step, \
        uint second_step, uint spacing, global const tcl_filter *where, global uchar *results, uint stride

/* Declares `task`, and narrows the parameters to this item's. */
#define QUERY_BEGIN \
    TCL_BEGIN(own); \
    QUERY_TAKE_ITEM
#define QUERY_TAKE_ITEM                               \
    tcl_task *task = &own;                            \
    ulong row = task->item * spacing;                 \
    first += row * first_step;                        \
    second += row * second_step;                      \
    if (limits) limit = limits[row];                  \
    if (WITH_START && starts) start = starts[row];    \
    if (!WITH_START) start = 0;                       \
    if (!WITH_FILTER) where = 0;                      \
    row = task->item

#define FIELD(type, at, width) ((global type *)(results + (ulong)(at) * stride) + row * (width))

/* The number value * 2**scale. */
TCL_INLINE number to_number(float value, int scale)
{
#if NUMBER_BITS == 64
    return isnan(value) ? TCL_DOUBLE_INFINITY | 1UL << 51 : tcl_to_double(fabs(value), scale) | (ulong)(value < 0) << 63;
#else
    return ldexp(value, scale);
#endif
}

/* A number in world units, times 2**-scale, over the significand of the voxel's size. */
TCL_INLINE float in_voxels(const tcl_task *task, number world, int scale)
{
    return tcl_to_float(to_real(world), -scale) / task->scene.voxel_significand;
}

#ifndef TCL_WORLD
TCL_INLINE tcl_status look_up(tcl_task *task, long3 index, global const tcl_filter *where, tcl_hit *hit)
{
    ulong3 voxel = as_ulong3(index) - as_ulong3(tcl_voxel_index(task, (int3)0));
    if (any(voxel >> 2 * task->scene.depth != 0)) return TCL_MISS;
    return tcl_lookup(task, convert_int3(voxel), where, TCL_VALUE, hit);
}
#endif

#ifdef AT_VALUE
/* A miss gets zeros. */
TCL_INLINE void store_value(global uchar *results, uint stride, ulong row, const tcl_hit *hit, bool is_hit)
{
#ifdef TCL_COLUMN_COUNT
    /* With many attributes, code for each would take a minute to compile. */
    for (int index = 0; index < TCL_COLUMN_COUNT; index++) {
        constant tcl_column *column = tcl_columns + index;
        uint word = 0, size = min(column->attribute_bytes - column->byte, 4);
        if (is_hit && hit->value)
            word = tcl_read_column(hit->value, hit->stored, index, column->attribute_offset + column->byte, size,
                                   column->lane_bits, column->is_color);
        global uchar *field = FIELD(uchar, AT_VALUE + column->attribute_offset, column->attribute_bytes);
        for (uint part = 0; part < size; part++) field[column->byte + part] = word >> 8 * part;
    }
#else
#define STORE(index, offset, size)                                                   \
    for (int byte = 0; byte < size; byte += 4) {                                     \
        uint word = is_hit && hit->value ? tcl_word_##index(hit, byte / 4) : 0;      \
        for (int part = 0; part < min(size - byte, 4); part++)                       \
            FIELD(uchar, AT_VALUE + offset, size)[byte + part] = word >> 8 * part;   \
    }
    TCL_EACH_ATTRIBUTE(STORE)
#endif
}
#endif
