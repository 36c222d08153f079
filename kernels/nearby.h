/* Searches without a ray: one voxel, the voxels of a box, and the voxel nearest to a point. They wait as rays do. */

/* Find one voxel. In a frame, a coarser cell stands in for a missing treelet. */
TCL_INLINE tcl_status tcl_lookup(tcl_task *task, int3 voxel, global const tcl_filter *where, tcl_need need, tcl_hit *hit)
{
    tcl_search search;
    tcl_walk *walk = &search.walk;
    tcl_begin_search(task, where, 0, 0, &search);
    search.is_plain = true;
    search.start = voxel;
    tcl_entry entry = tcl_root(task);
    uint missing_link = 0;
    bool is_found = all((voxel >= search.low) & (voxel <= search.last));
    if (is_found && where) is_found = tcl_shapes_cover(where, voxel, voxel) == TCL_INSIDE;
    while (is_found) {
        walk->cells = 0;
        tcl_go_down(task, walk, entry, ULONG_MAX);
        tcl_take_cell_at(walk, voxel);
        is_found = walk->cells >> walk->cell & 1;
        if (!is_found || !walk->shift) break;
        if (tcl_look_below(task, walk, &entry)) continue;
        missing_link = entry.link;
        break;
    }
    if (is_found && tcl_has_tests(where) && tcl_in_solid(task, &search))
        is_found = tcl_entry_passes(task, &search, tcl_own_entry(walk));
    tcl_status status = is_found ? tcl_report(task, &search, need, hit, &missing_link) : TCL_MISS;
    return tcl_conclude(task, &search, status, missing_link, hit);
}

/* The cells of the cube in hand that meet the search's box, which the cube does. */
TCL_INLINE ulong tcl_cells_in_box(const tcl_search *search)
{
    int shift = search->walk.shift - 2;
    int3 corner = as_int3(search->walk.at << 2);
    /* Vectors on both sides, because Oclgrind 21.10 gets min and max of integers with a scalar wrong. */
    int3 low = max((search->low >> shift) - corner, (int3)0), last = min((search->last >> shift) - corner, (int3)3);
    uint row = 15u << low.x & 15u >> (3 - last.x), layer = row * 0x1111 & 0xffffu << 4 * low.y & 0xffffu >> 4 * (3 - last.y);
    return layer * 0x0001000100010001UL & ULONG_MAX << 16 * low.z & ULONG_MAX >> 16 * (3 - last.z);
}

TCL_INLINE void tcl_begin_visit(tcl_task *task, int3 low, int3 last, global const tcl_filter *where, uint4 *unfinished,
                                tcl_search *search)
{
    tcl_begin_search(task, where, 0, unfinished, search);
    search->low = max(search->low, low);
    search->last = min(search->last, last);
    search->inside_shift = 0;
    if (!search->is_resumed) search->start = 0;
    if (all(search->low <= search->last))
        tcl_open(task, search, tcl_root(task), tcl_cells_in_box(search) & tcl_cells_from_start(search));
}

/* Declares `visit`, for tcl_next_in_box to report the voxels from `low` to `last` that pass `where`, which may be 0.
 * The stack is a variable of its own, because indexing it would keep a whole struct out of a GPU's registers. */
#define TCL_VISIT(visit, task, low, last, where) \
    uint4 visit##_unfinished[TCL_MAX_DEPTH];     \
    tcl_search visit;                            \
    tcl_begin_visit(task, low, last, where, visit##_unfinished, &visit)

/* Find the box's next voxel or solid cube, in Morton order. */
TCL_INLINE tcl_status tcl_next_in_box(tcl_task *task, tcl_search *search, tcl_need need, tcl_hit *hit)
{
    tcl_walk *walk = &search->walk;
    tcl_status status = TCL_MISS;
    uint missing_link = 0;
    while (status == TCL_MISS && !tcl_is_over(walk)) {
        tcl_take_next(task, walk);
        if (!tcl_is_in_region(search)) continue;
        missing_link = 0;
        if (walk->shift && !tcl_is_solid_cell(search)) {
            tcl_entry child;
            if (walk->steps > TCL_STEP_LIMIT) {
                status = TCL_WAIT;
                break;
            }
            if (tcl_look_below(task, walk, &child)) {
                tcl_open(task, search, child, tcl_cells_in_box(search) & tcl_cells_from_start(search));
                if (!tcl_take_solid_node(task, search)) continue;
            } else {
                missing_link = child.link;
            }
        }
        status = tcl_report(task, search, need, hit, &missing_link);
    }
    return tcl_conclude(task, search, status, missing_link, hit);
}

/* The nearest voxel so far. It is all that a search for one must keep while it waits. */
typedef struct {
    int voxel[3];
    float squared; /* The square of its distance, or at first of the distance to look within. */
    uint is_found;
    uint shift; /* That of the cell that the search waits at. */
} tcl_closest;

/* The squared gaps along one axis from a point to four cells. `first` counts from the point's voxel to theirs. A point
 * on a cell's high face belongs to the next cell, so its gap is tiny instead of 0. */
TCL_INLINE float4 tcl_squared_gaps(int first, float offset, uint shift)
{
    int4 low = first + ((int4)(0, 1, 2, 3) << shift);
    float4 gaps = max(max(convert_float4(low) - offset, offset - convert_float4(low + (1 << shift)) + 1e-15f), 0.0f);
    return gaps * gaps;
}

TCL_INLINE int tcl_least_of_16(int16 all)
{
    int8 eight = min(all.lo, all.hi);
    int4 four = min(eight.lo, eight.hi);
    return min(min(four.x, four.y), min(four.z, four.w));
}

/* Of the cells left in this node, find the nearest to a point, and return its squared distance. All 64 are measured,
 * a layer at a time: that takes no branch, and a CPU does a layer in one instruction. */
TCL_INLINE float tcl_nearest_cell(const tcl_walk *walk, tcl_point point, uint *cell)
{
    int3 first = as_int3(walk->at >> 2 << 2 << walk->shift) - point.voxel;
    float4 x = tcl_squared_gaps(first.x, point.offset.x, walk->shift), y = tcl_squared_gaps(first.y, point.offset.y, walk->shift);
    float4 z = tcl_squared_gaps(first.z, point.offset.z, walk->shift);
    float16 layer = (float16)(x, x, x, x) + (float16)(y.xxxx, y.yyyy, y.zzzz, y.wwww);
    const int16 lanes = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    /* Floats that aren't negative are in the order of their bits. */
    int16 least = INT_MAX, cells = lanes;
#define TCL_LAYER(index, gap)                                                                       \
    {                                                                                               \
        int16 is_left = ((int16)(int)(walk->cells >> 16 * index) & (int16)1 << lanes) != 0;         \
        int16 own = as_int16(layer + gap), is_nearer = is_left & (own < least);                     \
        least = select(least, own, is_nearer);                                                      \
        cells = select(cells, lanes + 16 * index, is_nearer);                                       \
    }
    TCL_LAYER(0, z.x) TCL_LAYER(1, z.y) TCL_LAYER(2, z.z) TCL_LAYER(3, z.w)
    int bits = tcl_least_of_16(least);
    *cell = tcl_least_of_16(select((int16)63, cells, least == bits));
    return as_float(bits);
}

/* Improve `best` to the voxel nearest to a point, by the distance to its box. It goes depth first, nearest cell first,
 * and leaves a node once its cells are no nearer than the best. After TCL_WAIT, call it with the same `best`. */
TCL_INLINE tcl_status tcl_nearest(tcl_task *task, tcl_point point, global const tcl_filter *where, tcl_closest *best)
{
    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_search search;
    tcl_walk *walk = &search.walk;
    tcl_begin_search(task, where, 0, unfinished, &search);
    search.is_plain = !where;
    if (all(search.low <= search.last)) tcl_open(task, &search, tcl_root(task), ULONG_MAX);
    bool is_catching_up = search.is_resumed;
    tcl_status status = TCL_MISS;
    tcl_hit hit;
    uint missing_link = 0, cell;
    while (status != TCL_WAIT && !tcl_is_over(walk)) {
        if (!tcl_has_bits(walk->cells)) tcl_go_up(task, walk);
        float squared = tcl_nearest_cell(walk, point, &cell);
        walk->cells = squared < best->squared ? walk->cells & ~(1UL << cell) : 0;
        if (squared >= best->squared) continue;
        tcl_take_cell(walk, cell);
        if (is_catching_up) { /* The cells before the one that it waited at are done. */
            if (any(tcl_shift_each_down(as_uint3(search.start), walk->shift) != walk->at)) continue;
            is_catching_up = walk->shift > best->shift;
        }
        if (!tcl_is_in_region(&search)) continue;
        if (walk->shift) {
            tcl_entry child;
            if (walk->steps > TCL_STEP_LIMIT && !is_catching_up) {
                status = TCL_WAIT;
                break;
            }
            if (tcl_look_below(task, walk, &child)) {
                tcl_open(task, &search, child, ULONG_MAX);
                continue;
            }
            missing_link = child.link;
        }
        status = tcl_report(task, &search, TCL_NO_VALUE, &hit, &missing_link);
        if (status != TCL_WAIT) missing_link = 0;
        if (status != TCL_HIT) continue;
        tcl_closest nearer = {{hit.voxel.x, hit.voxel.y, hit.voxel.z}, squared, true, 0};
        *best = nearer;
        walk->cells = 0;
    }
    if (!is_catching_up) best->shift = walk->shift;
    return tcl_conclude(task, &search, status == TCL_WAIT ? status : best->is_found ? TCL_HIT : TCL_MISS, missing_link, &hit);
}
