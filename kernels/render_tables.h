/* From a voxel's value to a colour, an opacity or a glow. treeletcl/render/tables.py makes the tables. */

/* `count` entries follow, each a colour or a float. In a table by label, their sorted labels come first. */
typedef struct {
    ulong base;       /* Taken from a value before it is rounded to a float. */
    float low, scale; /* The entries span the values from base + low to base + low + 1 / scale. */
    uint count;
    uint other; /* The entry for NaN, and for labels that aren't listed. */
} table_t;

INLINE uint entry(global const table_t *table, uint index) { return ((global const uint *)(table + 1))[index]; }

INLINE uint entry_at(global const table_t *table, float fraction)
{
    return isfinite(fraction) ? entry(table, (int)(clamp(fraction, 0.0f, 1.0f) * (table->count - 1) + 0.5f)) : table->other;
}

INLINE float fraction_of(global const table_t *table, float value) { return (value - table->low) * table->scale; }

INLINE uint entry_in_turn(global const table_t *table, long label) { return entry(table, (uint)label % table->count); }

INLINE uint entry_of_label(global const table_t *table, long label)
{
    global const long *labels = (global const long *)(table + 1);
    uint first = 0;
    for (uint left = table->count; left > 1; left -= left / 2)
        if (labels[first + left / 2] <= label) first += left / 2;
    return labels[first] == label ? entry(table, 2 * table->count + first) : table->other;
}

#define INTEGER_FROM_BASE(type, value, table) \
    (abs_diff((type)(value), (type)(table)->base) * ((value) < (type)(table)->base ? -1.0f : 1.0f))

/* a - b for the bits of two float64 numbers, or NaN if `a` isn't finite. */
INLINE float double_difference(ulong a_bits, ulong b_bits)
{
    tcl_real a = tcl_from_double(a_bits), b = tcl_from_double(b_bits);
    if (tcl_log2(a) > TCL_NO_LOG2) return NAN;
    int exponent = max(a.exponent, b.exponent);
    a.significand = (a.significand >> min(exponent - a.exponent, 63)) - (b.significand >> min(exponent - b.exponent, 63));
    a.exponent = exponent;
    a.rounded = convert_float(a.significand);
    return tcl_to_float(a, 0);
}

/* The middle of the cell that was hit, along the up axis of tree space. */
INLINE float height_of(const view_t *view, const tcl_hit *hit)
{
    return dot(view->up, tcl_hit_center(hit));
}

/* The host defines each macro in terms of `view`, `table` and `hit`. */
INLINE uchar3 paint(const view_t *view, global const table_t *table, const tcl_hit *hit) { return as_uchar4(PAINT).xyz; }

#if HAS_VEIL || HAS_VOLUME
/* A voxel passes 2**(-density * length) of the light. An opaque one's density is infinite. */
INLINE float density(const view_t *view, global const table_t *table, const tcl_hit *hit)
{
#if HAS_INSTANCES
    return as_float(DENSITY) / hit->instance->thickness;
#else
    return as_float(DENSITY);
#endif
}

INLINE float glow(const view_t *view, global const table_t *table, const tcl_hit *hit) { return as_float(GLOW); }
#endif

#if HAS_MAXIMUM
INLINE float ramp_fraction(const view_t *view, global const table_t *table, const tcl_hit *hit) { return FRACTION; }
#endif
