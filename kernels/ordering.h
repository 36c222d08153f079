/* Taking a query's items in the order of their positions. On a CPU, an item then finds in the cache the treelets that
 * the last one read; on a GPU, the items of a warp take the same branches. Only the order of the work changes, and
 * results stay in the caller's rows. scene/ordering.py is the host.
 *
 * It is a counting sort into the 8**bits cubes of a grid, in four kernels. Each part of `part_size` items is sorted
 * by itself, with bins of its own.
 */

/* As QUERY_BEGIN, but work-item i takes item order[i], unless `order` is 0. An item that waits keeps its number.
 * The items' rows are now read at random, so each work-item prefetches that of a later one. */
#define QUERY_BEGIN_IN(order)                                                          \
    TCL_BEGIN(own);                                                                    \
    if (order && !own.resumed) {                                                       \
        prefetch(first + 3UL * order[min(own.item + 8, own.scene.item_count - 1)], 3); \
        own.item = order[own.item];                                                    \
    }                                                                                  \
    QUERY_TAKE_ITEM

#define ORDER_SAMPLES 128
#define ORDER_BLOCK_BINS 512 /* As in ordering.py. */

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

typedef struct {
    float low[3], scale; /* A position's cube is (position - low) * scale. */
    uint is_in_order;    /* Whether the items came in a good order, which is then kept. */
} order_grid;

/* `keys` has each item's bin. `bins` and `taken`, which counts the places given out in each part, start as zeros. */
#define ORDER_PARAMS                                                                                     \
    global const first_number *first, uint count, uint part_size, uint bits, global order_grid *grid,    \
        global uint *keys, global uint *bins, global uint *taken, global uint *order

/* One work-item fits the grid to a sample of the items. */
kernel void fit_grid(ORDER_PARAMS)
{
    float3 low = FLT_MAX, high = -FLT_MAX;
    for (ulong sample = 0; sample < ORDER_SAMPLES; sample++) {
        float3 position = rough_position(first, sample * count / ORDER_SAMPLES);
        low = select(low, fmin(low, position), isfinite(position));
        high = select(high, fmax(high, position), isfinite(position));
    }
    float3 sides = high - low;
    grid->scale = (1 << bits) / fmax(fmax(sides.x, sides.y), sides.z);
    vstore3(low, 0, grid->low);

    uint close_count = 0;
    for (ulong sample = 0; sample < ORDER_SAMPLES; sample++) {
        ulong item = sample * (count - 1) / ORDER_SAMPLES;
        close_count += all(fabs(rough_position(first, item + 1) - rough_position(first, item)) * grid->scale < 1);
    }
    grid->is_in_order = close_count > ORDER_SAMPLES * 7 / 8;
}

/* Count each bin's items. Those outside the grid, or not finite, go to the nearest cube. */
kernel void count_items(ORDER_PARAMS)
{
    uint item = get_global_id(0), bin_count = 1 << 3 * bits;
    if (item >= count || grid->is_in_order) return;
    float3 cube = (rough_position(first, item) - vload3(0, grid->low)) * grid->scale;
    cube = fmin(fmax(cube, (float3)0), (float3)((1 << bits) - 1));
    keys[item] = item / part_size * bin_count + (interleave(convert_int3(cube)) & (bin_count - 1));
    atomic_inc(bins + keys[item]);
}

/* Turn the counts of a block of bins into their first places. Blocks may come in any order, which saves a scan. */
kernel void place_bins(ORDER_PARAMS)
{
    uint first_bin = get_global_id(0) * ORDER_BLOCK_BINS, part = first_bin >> 3 * bits, total = 0;
    if (part > (count - 1) / part_size || grid->is_in_order) return;
    for (uint bin = 0; bin < ORDER_BLOCK_BINS; bin++) total += bins[first_bin + bin];
    if (!total) return;
    uint next = part * part_size + atomic_add(taken + part, total);
    for (uint bin = first_bin; bin < first_bin + ORDER_BLOCK_BINS; bin++) {
        uint own = bins[bin];
        bins[bin] = next;
        next += own;
    }
}

kernel void place_items(ORDER_PARAMS)
{
    uint item = get_global_id(0);
    if (item < count) order[grid->is_in_order ? item : atomic_inc(bins + keys[item])] = item;
}
