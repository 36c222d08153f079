/* The voxel nearest to a point, by the distance to its box.
 *
 * The search is depth-first branch and bound. No voxel is nearer than the cell that holds it, so a cell matters only
 * if it meets the ball around the point whose radius is the best distance so far. One node, in 2D:
 *
 *     +-------+-------+-------+-------+
 *     |       |    . .|. . .  |       |      p    the point, here in an empty cell
 *     +-------+--.----+------.+-------+      .    the ball
 *     |   x   | . 2   |  p    |.      |      b    the best voxel so far, which lies on the ball
 *     +-------+--.----+------.+-------+      1    the nearest occupied cell, in which b was found
 *     |   x   |    . .|. b 1  |       |      2    an occupied cell that meets the ball, so it is searched next
 *     +-------+-------+-------+-------+      x    occupied cells that miss the ball, and are never opened
 *     |       |   x   |   x   |       |
 *     +-------+-------+-------+-------+
 *
 * A node's next cell is chosen in one of three ways:
 *
 *  1. The cell that holds the point, if it is occupied. That needs no distances, and leads quickly to a small ball.
 *  2. The nearest cell left. Once that misses the ball, the node is done.
 *  3. On a CPU, among leaves, once a voxel is known: the next in Morton order that has a nearer voxel. Few have, and
 *     unsorted, no leaf's test waits for the last one's, so the CPU overlaps them. On a GPU this inner loop would
 *     halve the speed, since a warp's other points wait for it.
 *
 * The search ends when it leaves a cell that holds the whole ball. The order depends only on the tree and the point,
 * and only a strictly nearer voxel replaces the best, so ties fall the same way whatever is resident.
 *
 * Distances are squared throughout. Floats that aren't negative are in the order of their bits, so they compare as ints.
 */

#ifndef TCL_SCANS_LEAVES
#if defined(__x86_64__) || defined(__aarch64__) || defined(cl_intel_vec_len_hint)
#define TCL_SCANS_LEAVES 1
#else
#define TCL_SCANS_LEAVES 0
#endif
#endif

/* The nearest voxel so far. It is all that a search must keep while it waits. */
typedef struct {
    int voxel[3];
    float squared; /* The square of its distance, or at first of the distance to look within. */
    uint is_found;
    uint shift; /* That of the cell that the search waits at. */
} tcl_closest;

/* The squared gaps to a point from intervals of 2**shift voxels. `low` counts from the point's voxel to their first.
 * A point on a cell's high face belongs to the next cell, so its gap is tiny instead of 0. */
TCL_INLINE float4 tcl_squared_gaps(int4 low, float4 offset, uint shift)
{
    float4 gaps = max(max(convert_float4(low) - offset, offset - convert_float4(low + (1 << shift)) + 1e-15f), 0.0f);
    return gaps * gaps;
}

/* The squared distance from a point to the current cell. */
TCL_INLINE float tcl_squared_distance(const tcl_walk *walk, tcl_point point)
{
    float4 gaps = tcl_squared_gaps((int4)(tcl_lowest_voxel(walk) - point.voxel, 0), (float4)(point.offset, 0), walk->shift);
    return gaps.x + gaps.y + gaps.z;
}

/* The squared distances to a node's 64 cells: cell 16 * layer + lane is at xy[lane] + z[layer]. Measuring them all
 * takes no branch, and a CPU does a layer in one instruction. */
typedef struct {
    float16 xy;
    float4 z;
} tcl_distances;

#define TCL_LANES ((int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))

TCL_INLINE tcl_distances tcl_measure_cells(const tcl_walk *walk, tcl_point point)
{
    int3 first = (tcl_to_vector(walk->at) >> 2 << 2 << walk->shift) - point.voxel;
    int4 steps = (int4)(0, 1, 2, 3) << walk->shift;
    float4 x = tcl_squared_gaps(first.x + steps, point.offset.xxxx, walk->shift);
    float4 y = tcl_squared_gaps(first.y + steps, point.offset.yyyy, walk->shift);
    tcl_distances distances = {(float16)(x, x, x, x) + (float16)(y.xxxx, y.yyyy, y.zzzz, y.wwww),
                               tcl_squared_gaps(first.z + steps, point.offset.zzzz, walk->shift)};
    return distances;
}

/* A key is a squared distance whose bits outside `kept` are replaced by the cell's number, or INT_MAX for a cell that
 * is not left to visit. */
TCL_INLINE int16 tcl_layer_keys(const tcl_walk *walk, float16 squared, int layer, int kept)
{
    int16 is_left = ((int16)(int)(walk->cells >> 16 * layer) & (int16)1 << TCL_LANES) != 0;
    return select((int16)INT_MAX, (as_int16(squared) & kept) | ((TCL_LANES + 16 * layer) & ~kept), is_left);
}

/* The least key of this node. With `kept` = ~0 it is the exact distance to the nearest cell left. With ~63, one
 * reduction gives both a cell and a lower bound on all, but that cell may be up to 64 float steps from the nearest. */
TCL_INLINE int tcl_least_key(const tcl_walk *walk, tcl_point point, int kept)
{
    tcl_distances to = tcl_measure_cells(walk, point);
    int16 lower = min(tcl_layer_keys(walk, to.xy + to.z.s0, 0, kept), tcl_layer_keys(walk, to.xy + to.z.s1, 1, kept));
    int16 upper = min(tcl_layer_keys(walk, to.xy + to.z.s2, 2, kept), tcl_layer_keys(walk, to.xy + to.z.s3, 3, kept));
    int16 sixteen = min(lower, upper);
    int8 eight = min(sixteen.lo, sixteen.hi);
    int4 four = min(eight.lo, eight.hi);
    int2 two = min(four.lo, four.hi);
    return min(two.x, two.y);
}

/* The mask of the cells of two layers that are nearer than `squared`. */
TCL_INLINE uint tcl_layers_within(float16 xy, float2 z, float squared)
{
    int16 bits = (int16)1 << TCL_LANES, sixteen = ((xy + z.s0 < squared) & bits) | ((xy + z.s1 < squared) & bits << 16);
    int8 eight = sixteen.lo | sixteen.hi;
    int4 four = eight.lo | eight.hi;
    int2 two = four.lo | four.hi;
    return two.x | two.y;
}

/* The mask of this node's cells, occupied or not, that are nearer than `squared`. */
TCL_INLINE ulong tcl_cells_within(const tcl_walk *walk, tcl_point point, float squared)
{
    tcl_distances to = tcl_measure_cells(walk, point);
    return upsample(tcl_layers_within(to.xy, to.z.hi, squared), tcl_layers_within(to.xy, to.z.lo, squared));
}

/* Way 1: go to the cell that holds the point, if it is left to visit. */
TCL_INLINE bool tcl_take_own_cell(tcl_walk *walk, tcl_point point)
{
    tcl_triple at = tcl_to_triple(point.voxel >> (int)walk->shift);
    uint3 apart = (uint3)(at.x ^ walk->at.x, at.y ^ walk->at.y, at.z ^ walk->at.z);
    uint cell = tcl_cell_number(at);
    if ((apart.x | apart.y | apart.z) > 3 || !(walk->cells >> cell & 1)) return false;
    walk->cell = cell;
    walk->at = at;
    walk->cells ^= 1UL << cell;
    return true;
}

/* Way 2: go to the nearest cell left, and return its squared distance. If all are too far, drop them. */
TCL_INLINE float tcl_take_nearest_cell(tcl_walk *walk, tcl_point point, float best)
{
    int key = tcl_least_key(walk, point, ~63);
    if ((key & ~63) >= as_int(best)) {
        walk->cells = 0;
        return best;
    }
    tcl_take_cell(walk, key & 63);
    float squared = tcl_squared_distance(walk, point);
    /* A leaf is left at its first hit, so among voxels the rounding in the key has to be made good. */
    ulong nearer = walk->shift ? 0 : walk->cells ^ 1UL << walk->cell;
    while (tcl_has_bits(nearer) && tcl_has_bits(nearer &= tcl_cells_within(walk, point, squared))) {
        tcl_take_cell(walk, tcl_take_lowest(&nearer));
        squared = tcl_squared_distance(walk, point);
    }
    walk->cells ^= 1UL << walk->cell;
    return squared;
}

/* Way 3: go to the next leaf that has a voxel nearer than `best`, or that is missing. */
TCL_INLINE bool tcl_take_promising_leaf(tcl_task *task, tcl_walk *walk, tcl_point point, float best)
{
    walk->cells &= tcl_cells_within(walk, point, best);
    while (tcl_has_bits(walk->cells)) {
        tcl_take_cell(walk, tcl_take_lowest(&walk->cells));
        tcl_entry entry;
        if (!tcl_look_below(task, walk, &entry)) return true;
        tcl_walk leaf = *walk;
        leaf.cells = 0; /* So the copy pushes nothing on the stack. */
        leaf.shift = 2; /* As it was, but now the compiler knows. */
        tcl_go_down(task, &leaf, entry, ULONG_MAX);
        walk->steps++;
        if (tcl_least_key(&leaf, point, ~0) < as_int(best)) return true;
    }
    return false;
}

/* Of a leaf's voxels that are left, drop those that are too far or fail the filter's tests. Once one has failed,
 * most of its neighbours will, and this loop is much quicker than finding each as the nearest. */
TCL_INLINE void tcl_drop_failing_voxels(tcl_task *task, tcl_search *search, tcl_point point, float best)
{
    tcl_walk *walk = &search->walk;
    walk->cells &= tcl_cells_within(walk, point, best);
    tcl_node leaf = walk->node;
    uint skipped = leaf.is_packed ? tcl_point_leaf(task, walk->address, &leaf) : 0;
    for (ulong untested = walk->cells; tcl_has_bits(untested);) {
        uint cell = tcl_take_lowest(&untested);
        tcl_entry voxel;
        if (!tcl_child(task, walk->address, leaf, skipped, cell, &voxel)) return; /* The search will wait for it. */
        walk->cells ^= (ulong)!tcl_entry_passes(task, search, voxel) << cell;
    }
}

/* Whether the current cell holds the whole ball around a point. */
TCL_INLINE bool tcl_holds_ball(const tcl_walk *walk, tcl_point point, float squared)
{
    int3 low = tcl_lowest_voxel(walk) - point.voxel;
    float3 to_walls = min(point.offset - convert_float3(low), convert_float3(low + (1 << walk->shift)) - point.offset);
    float to_wall = min(min(to_walls.x, to_walls.y), to_walls.z);
    return to_wall > 0 && to_wall * to_wall >= squared;
}

/* As tcl_nearest. If this run improves `best`, `found` is that voxel's hit, and else it stays as it is. */
TCL_INLINE tcl_status tcl_nearest_hit(tcl_task *task, tcl_point point, global const tcl_filter *where, tcl_need need,
                                      tcl_closest *best, tcl_hit *found)
{
    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_search search;
    tcl_walk *walk = &search.walk;
    tcl_begin_search(task, where, 0, unfinished, &search);
    search.is_plain = !where;
    if (all(search.low <= search.last)) tcl_open(task, &search, tcl_root(task), ULONG_MAX);
    /* A resumed search takes cells in the same order, and drops each until it is back at the one that it waited at. */
    bool is_catching_up = search.is_resumed;
    tcl_status status = TCL_MISS;
    tcl_hit hit;
    uint missing_link = 0;
    while (status != TCL_WAIT && !tcl_is_over(walk)) {
        if (!tcl_has_bits(walk->cells)) {
            tcl_go_up(task, walk);
            if (tcl_holds_ball(walk, point, best->squared)) break;
        }

        /* Go to the next cell, and measure it. */
        float squared = 0;
        if (TCL_SCANS_LEAVES && walk->shift == 2 && best->is_found) {
            if (is_catching_up) tcl_take_next(task, walk);
            else if (!tcl_take_promising_leaf(task, walk, point, best->squared)) continue;
            squared = tcl_squared_distance(walk, point);
        } else if (!tcl_take_own_cell(walk, point)) {
            squared = tcl_take_nearest_cell(walk, point, best->squared);
        }
        if (squared >= best->squared) continue;
        if (is_catching_up) {
            if (any(search.start >> walk->shift != tcl_to_vector(walk->at))) continue;
            is_catching_up = walk->shift > best->shift;
        }
        if (!tcl_is_in_region(&search)) continue;

        /* Go into a node. */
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

        /* Test a voxel against the filter, or request a node that is missing. */
        status = tcl_report(task, &search, need, &hit, &missing_link);
        if (status != TCL_WAIT) missing_link = 0;
        if (where && status == TCL_MISS && !walk->shift) tcl_drop_failing_voxels(task, &search, point, best->squared);
        if (status != TCL_HIT) continue;
        tcl_closest nearer = {{hit.voxel.x, hit.voxel.y, hit.voxel.z}, squared, true, 0};
        *best = nearer;
        *found = hit;
        walk->cells = 0;
    }
    if (!is_catching_up) best->shift = walk->shift;
    return tcl_conclude(task, &search, status == TCL_WAIT ? status : best->is_found ? TCL_HIT : TCL_MISS, missing_link, &hit);
}

/* Improve `best` to the voxel nearest to a point. After TCL_WAIT, call it with the same `best`. */
TCL_INLINE tcl_status tcl_nearest(tcl_task *task, tcl_point point, global const tcl_filter *where, tcl_closest *best)
{
    tcl_hit unused;
    return tcl_nearest_hit(task, point, where, TCL_NO_VALUE, best, &unused);
}
