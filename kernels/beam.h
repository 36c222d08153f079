/* How far a bundle of rays surely travels through empty space. It finds no hits and requests nothing: a missing
 * treelet counts as filled. Rays that start there, by their t_min, give exactly the same answers, sooner.
 */

#define TCL_BEAM_TESTS 64 /* After these a beam goes no deeper: the longest beam holds up the whole launch. */

/* The cells of a node from `low` to `high`, inclusive. */
TCL_INLINE ulong tcl_cells_between(int3 low, int3 high)
{
    uint x = (2u << high.x) - (1u << low.x), y = (16u << 4 * high.y) - (1u << 4 * low.y);
    return (x * 0x1111 & y) * 0x0001000100010001UL & (~0UL << 16 * low.z) & (~0UL >> (48 - 16 * high.z));
}

/* Return a t_min for every ray whose origin is within `width` of the middle ray's on each axis, whose direction
 * is within `opening` of its direction, and whose level and spread are no greater than its. */
TCL_INLINE float tcl_beam(tcl_task *task, const tcl_ray *middle, float3 width, float3 opening)
{
    tcl_path path = tcl_mirror(task, middle->origin, middle->direction);
    float3 speed = fabs(middle->direction);
    float fastest = tcl_greatest(speed);
    if (32 * middle->spread > fastest - tcl_greatest(opening)) return 0.0f;
    /* The beam is a box that moves and grows. These margins dwarf all rounding, its own and its rays'. */
    width += 0x1p-8f;
    opening += 0x1p-16f * fastest;
    float3 front = path.behind + width, front_speed = speed + opening, front_inverse = 1.0f / front_speed;
    float3 back = path.behind - width, back_speed = speed - opening;
    int3 retreats = back_speed < TCL_TINY;
    float3 back_inverse = 1.0f / select(back_speed, min(back_speed, -TCL_TINY), retreats);
    float girth = 2 * tcl_greatest(width), growth = 2 * tcl_greatest(opening);

    uint ancestors[TCL_MAX_DEPTH];
    ulong untested[TCL_MAX_DEPTH];
    int root_shift = 2 * task->scene.depth - 2, shift = root_shift;
    int3 first = 0;
    uint address = task->scene.root;
    uint4 node = task->cells[address];
    ulong cells = tcl_mirror_mask(tcl_mask(node), path.cell_flip);
    float nearest = INFINITY;
    for (int tests = 0;; tests++) {
        while (!cells) {
            if (shift == root_shift) return nearest;
            shift += 2;
            cells = untested[shift >> 1];
            address = ancestors[shift >> 1];
            node = task->cells[address];
        }
        uint cell = tcl_take_nearest(&cells);
        first = (first & -(4 << shift)) | as_int3(tcl_cell_offset(cell)) << shift;
        float size = 1 << shift;
        float3 low = convert_float3(first - path.origin);
        float3 back_times = (low + size - back) * back_inverse;
        float3 entries = max((low - front) * front_inverse, select((float3)0.0f, back_times, retreats));
        float t_in = tcl_greatest(entries), t_out = tcl_least(select(back_times, (float3)FLT_MAX, retreats));
        if (t_in > t_out || t_in >= nearest) continue;

        tcl_entry child;
        if (shift <= 2 * middle->level || size <= fmax(girth + growth * t_in, 2 * middle->spread * t_out)
            || tests > TCL_BEAM_TESTS || tcl_is_solid(node)
            || !tcl_child(task, address, node, cell ^ path.cell_flip, &child)) {
            nearest = t_in;
            continue;
        }
        untested[shift >> 1] = cells;
        ancestors[shift >> 1] = address;
        address = tcl_node_address(task, child);
        node = task->cells[address];
        shift -= 2;
        /* Only the cells that the beam sweeps while it is in this node need a test. */
        t_out = fmin(t_out, nearest);
        float3 from = (back - low + fmin(t_in * back_speed, t_out * back_speed)) * (4 / size);
        float3 to = (front - low + t_out * front_speed) * (4 / size);
        cells = tcl_mirror_mask(tcl_mask(node), path.cell_flip)
                & tcl_cells_between(convert_int3(clamp(from, 0.0f, 3.0f)), convert_int3(clamp(to, 0.0f, 3.0f)));
    }
}
