/* Searches without a ray: one voxel, and the voxels of a box. They wait as rays do. */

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

/* The cells of the current cube that meet the search's box, which the cube does. */
TCL_INLINE ulong tcl_cells_in_box(const tcl_search *search)
{
    int shift = search->walk.shift - 2;
    int3 corner = tcl_to_vector(search->walk.at) << 2;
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
        bool is_cube = false;
        if (walk->shift && !tcl_is_solid_cell(search)) {
            tcl_entry child;
            if (walk->steps > TCL_STEP_LIMIT) {
                status = TCL_WAIT;
                break;
            }
            if (tcl_look_below(task, walk, &child)) {
                is_cube = tcl_holds_cube(task, search, child, walk->shift == 2);
                if (!is_cube) {
                    tcl_open(task, search, child, tcl_cells_in_box(search) & tcl_cells_from_start(search));
                    continue;
                }
            } else {
                missing_link = child.link;
            }
        }
        status = tcl_report(task, search, need, hit, &missing_link);
        hit->solid |= is_cube;
    }
    return tcl_conclude(task, search, status, missing_link, hit);
}
