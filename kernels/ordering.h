/* Taking a query's items in the order of their positions, so that one finds in a CPU's cache the treelets that the
 * last one read. Only the order of the work changes: results stay in the caller's rows. scene/ordering.py is the host.
 */

/* As QUERY_BEGIN, but work-item i takes item order[i], unless `order` is 0. An item that waits keeps its number. */
#define QUERY_BEGIN_IN(order)                              \
    TCL_BEGIN(own);                                        \
    if (order && !own.resumed) own.item = order[own.item]; \
    QUERY_TAKE_ITEM

#define ORDER_SAMPLES 256

/* An item's first triple, rounded to floats. */
TCL_INLINE float3 rough_position(global const first_number *first, ulong item)
{
#if defined(WITH_LOOKUP)
    return convert_float3(convert_int3(as_long3(vload3(item, first))));
#elif FIRST_BITS == 64
    /* The sign, the exponent with a float's bias, and the top of the fraction. */
    ulong3 bits = vload3(item, first);
    long3 size = clamp(as_long3(bits << 1 >> 30) - ((1023L - 127) << 23), (long3)0, (long3)0x7f000000);
    return as_float3(convert_uint3(size) | convert_uint3(bits >> 63) << 31);
#else
    return vload3(item, first);
#endif
}

/* The Morton code of a cube of a grid that has at most 256 an axis. */
TCL_INLINE uint interleave(int3 cube)
{
    cube = (cube | cube << 8) & 0x00f00f;
    cube = (cube | cube << 4) & 0x0c30c3;
    cube = (cube | cube << 2) & 0x249249;
    return cube.x | cube.y << 1 | cube.z << 2;
}

/* Each work-item orders one part of the items by a counting sort, into the 8**bits cubes of a grid over that part.
 * `keys` has a word for each item, and `bins` has 8**bits for each part. */
kernel void order_items(global const first_number *first, uint count, uint part_size, uint bits, global uint *keys,
                        global uint *bins, global uint *order)
{
    uint start = get_global_id(0) * part_size, size = min(part_size, count - start), bin_count = 1 << 3 * bits;
    bins += get_global_id(0) * bin_count;

    /* A sample gives the grid's bounds. Items outside them, and those that aren't finite, go to the nearest cube. */
    float3 low = FLT_MAX, high = -FLT_MAX;
    for (ulong sample = 0; sample < ORDER_SAMPLES; sample++) {
        float3 position = rough_position(first, start + sample * size / ORDER_SAMPLES);
        low = select(low, fmin(low, position), isfinite(position));
        high = select(high, fmax(high, position), isfinite(position));
    }
    float3 sides = high - low;
    float scale = (1 << bits) / fmax(fmax(sides.x, sides.y), sides.z), last = (1 << bits) - 1;

    /* Items that mostly follow one in the same or the next cube are in a good order already. */
    uint close_count = 0;
    for (ulong sample = 0; sample < ORDER_SAMPLES; sample++) {
        ulong item = start + sample * (size - 1) / ORDER_SAMPLES, next = min(item + 1, start + size - 1UL);
        close_count += all(fabs(rough_position(first, next) - rough_position(first, item)) * scale < 1);
    }
    if (close_count > ORDER_SAMPLES * 7 / 8) {
        for (uint item = start; item < start + size; item++) order[item] = item;
        return;
    }

    for (uint bin = 0; bin < bin_count; bin++) bins[bin] = 0;
    for (uint item = start; item < start + size; item++) {
        float3 cube = fmin(fmax((rough_position(first, item) - low) * scale, (float3)0), (float3)last);
        bins[keys[item] = interleave(convert_int3(cube)) & (bin_count - 1)]++;
    }
    for (uint bin = 0, next = start; bin < bin_count; bin++) {
        uint own = bins[bin];
        bins[bin] = next;
        next += own;
    }
    for (uint item = start; item < start + size; item++) order[bins[keys[item]]++] = item;
}
