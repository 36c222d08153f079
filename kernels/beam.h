/* How far a bundle of rays surely travels through empty space. It finds no hits and requests nothing: a missing
 * treelet counts as filled. Rays that start there, by their t_min, give exactly the same answers, sooner.
 *
 * At time t, every ray of the bundle lies in a box around the middle ray. On each axis that box spans
 *
 *     middle + t speed  +-  (width + t opening),
 *
 *                                 ___---+-------+        so its front face moves at speed + opening, and its back
 *               ___---+-----+---''      |     ##|###     face at speed - opening. The beam walks the cells that the box
 *       +---+ ''      |     |           |     ##|###     touches, and returns the earliest time at which it touches one
 *       +---+ ..___   |     |           |       |        that it doesn't go down into: one that is narrower than the
 *                  ---+-----+---..___   |       |        box, solid or missing.
 *       t = 0                        ---+-------+
 *
 * A beam has a kernel of its own before the rays': find_beam_starts (ray_beams.cl) or find_starts (render_rays.cl).
 */

/* After this many cells, any that the beam touches counts as filled, since the slowest beam holds up the whole launch. */
#define TCL_BEAM_TESTS 28

/* The moving box, in mirrored space. Positions count from the voxel of the middle ray's origin. */
typedef struct {
    float3 middle, width, opening;      /* Its centre and half its size at t = 0, and how fast that half grows. */
    float3 front_inverse, back_inverse; /* 1 over the speeds of its faces. */
    int3 retreats;                      /* The axes on which the back face moves backwards. */
    float3 slopes;                      /* Of the middle ray in the planes xy, xz and yz, as in line.h. */
    uint3 rows;                         /* Their rows in the table of crossings. */
} tcl_box;

TCL_INLINE tcl_box tcl_box_of(const tcl_path *path, float3 width, float3 opening)
{
    tcl_box box;
    box.middle = path->behind;
    /* These margins dwarf all rounding, the beam's own and its rays'. */
    box.width = width + 0x1p-8f;
    box.opening = opening + 0x1p-16f * tcl_greatest(path->speed);
    float3 back_speed = path->speed - box.opening;
    box.retreats = back_speed < TCL_TINY;
    box.front_inverse = tcl_reciprocals(path->speed + box.opening);
    box.back_inverse = tcl_reciprocals(select(back_speed, min(back_speed, -TCL_TINY), box.retreats));
    box.slopes = path->speed.xxy * tcl_reciprocals(path->speed.xxy + path->speed.yzz);
    uint3 slopes = convert_uint3(box.slopes * TCL_ONE);
    box.rows = (uint3)(tcl_row(0, slopes.x), tcl_row(1, slopes.y), tcl_row(2, slopes.z));
    return box;
}

/* The first and last time at which the box touches the cube at `low`. It misses the cube if first > last. */
TCL_INLINE float2 tcl_touch_times(const tcl_box *box, float3 low, float size)
{
    float3 front = (low - (box->middle + box->width)) * box->front_inverse;
    float3 back = (low + size - (box->middle - box->width)) * box->back_inverse;
    return (float2)(tcl_greatest(max(front, select((float3)0.0f, back, box->retreats))),
                    tcl_least(select(back, (float3)FLT_MAX, box->retreats)));
}

/* The cells of that cube which the box may touch up to time `t`. In each plane they lie between two lines beside the
 * middle ray's, whose intercepts differ from its own by `reach`. */
TCL_INLINE ulong tcl_swept_cells(const tcl_task *task, const tcl_box *box, float3 low, float size, float t)
{
    float3 from = box->middle - low, radius = box->width + t * box->opening;
    float3 intercepts = (from.xxy - (from.xxy + from.yzz) * box->slopes) * tcl_reciprocal(size) + box->slopes;
    float3 reach = (radius.xxy + (radius.yzz - radius.xxy) * box->slopes) * tcl_reciprocal(size);
    const float scale = (1 << TCL_INTERCEPT_BITS) - 0x1p-12f;
    uint3 least = box->rows + convert_uint3(clamp(intercepts - reach, 0.0f, 1.0f) * scale);
    uint3 most = box->rows + convert_uint3(clamp(intercepts + reach, 0.0f, 1.0f) * scale);
    return tcl_table_cells(task, TCL_CROSSED_OR_ABOVE, least) & tcl_table_cells(task, TCL_CROSSED_OR_BELOW, most);
}

/* The cells whose x and y are no lower than those of `cell`. Those that a walk has left have no lower z either. */
TCL_INLINE ulong tcl_cells_from(uint cell)
{
    return ((0xf << (cell & 3) & 0xf) * 0x1111 & 0xffff << (cell & 12)) * 0x0001000100010001UL;
}

/* Return a t_min for every ray whose origin is within `width` of the middle ray's on each axis, whose direction
 * is within `opening` of its direction, and whose level and spread are no greater than its. */
TCL_INLINE float tcl_beam(tcl_task *task, const tcl_ray *middle, float3 width, float3 opening)
{
    tcl_path path = tcl_mirror(task, middle->origin, middle->direction);
    /* The test for fine cells below holds only for a spread that is small beside the speed. */
    if (32 * middle->spread > tcl_greatest(path.speed) - tcl_greatest(opening)) return 0.0f;
    tcl_box box = tcl_box_of(&path, width, opening);
    float girth = 2 * tcl_greatest(box.width), growth = 2 * tcl_greatest(box.opening), nearest = INFINITY;

    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_walk walk;
    tcl_entry child;
    tcl_begin_walk(task, path.cell_flip, unfinished, &walk);
    float3 low = convert_float3(-path.origin);
    float size = 1 << walk.shift;
    float2 times = tcl_touch_times(&box, low, size);
    if (times.x > times.y) return INFINITY;
    tcl_go_down(task, &walk, tcl_root(task), tcl_swept_cells(task, &box, low, size, times.y));

    for (int tests = 0; !tcl_is_over(&walk); tests++) {
        tcl_take_next(task, &walk);
        low = convert_float3(tcl_lowest_voxel(&walk) - path.origin);
        size = 1 << walk.shift;
        times = tcl_touch_times(&box, low, size);
        if (times.x <= times.y && times.x < nearest) {
            bool is_fine = walk.shift <= 2 * middle->level
                           || size <= fmax(girth + growth * times.x, 2 * middle->spread * times.y);
            if (!is_fine && tests <= TCL_BEAM_TESTS && tcl_look_below(task, &walk, &child) && !child.filled) {
                tcl_go_down(task, &walk, child, tcl_swept_cells(task, &box, low, size, fmin(times.y, nearest)));
                continue;
            }
            nearest = times.x;
        }
        /* If the box moves up all axes, cells with no lower x, y and z than this one are touched no sooner: drop them. */
        if (times.x >= nearest && !any(box.retreats)) walk.cells &= ~tcl_cells_from(walk.cell);
    }
    return nearest;
}
