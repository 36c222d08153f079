/* A search is a walk that reports cells one by one. This file has what all searches share: filters, values, solid
 * nodes and waiting. Searches along a ray are in trace.h, those of a box in nearby.h, and those around a point in
 * nearest.h.
 *
 * A search reports cells in a fixed order, that of the walk. When it needs a treelet that isn't resident, it requests
 * the treelet and ends the pass. All that it keeps is a cursor: the first voxel of the cell that it stopped at. The
 * next pass starts from the root again, and drops every cell before the cursor as it opens each node.
 *
 *     cells in walk order     A      B      C      D      E
 *
 *     first pass             hit    hit    missing: request C's treelet, cursor = C, return TCL_WAIT
 *                                           |                            (the kernel stores its sum of A and B)
 *     host                                  | loads that treelet, and may evict A's and B's
 *                                           v
 *     second pass            drop   drop   hit    hit    hit    TCL_MISS (the kernel goes on from its sum)
 *
 * So no cell is reported twice, and the hits don't depend on what is resident. A pass needs only the treelets on the
 * path from the root to its cursor, so it makes progress in any pool. In a frame (`scene.approximate`) a search
 * doesn't wait for a treelet: C is reported as filled, with its parent's value, and `hit.exact` turns false.
 */

typedef struct {
    float t, t_out;            /* When a ray enters and leaves the cell. */
    int3 voxel;                /* The lowest voxel of the cell that was hit. */
    int level;                 /* That cell spans 4**level voxels an axis. */
    int3 normal;               /* Of the face entered; 0 where the ray starts inside. */
    global const uchar *value; /* For the tcl_get_ functions, until this work-item ends. May be null. */
    tcl_stored stored;         /* How they read it. */
    bool solid;                /* True where the cell is part of a solid node, and so is filled with this value. */
    bool exact;                /* False once a treelet was missing, and a coarser cell or value stood in. */
    uint slot;                 /* The slot of the node that holds the cell. */
    uint steps;                /* How many nodes the search went into. */
#ifdef TCL_WORLD
    global const tcl_instance *instance; /* `voxel`, `level` and `normal` are in its scene's tree space. */
    global const tcl_model *model;       /* That scene. */
    int3 entered;                        /* See tcl_entered_voxel. */
#endif
} tcl_hit;

typedef enum { TCL_MISS, TCL_HIT, TCL_WAIT } tcl_status;

/* Whether a hit needs its value. Values lie in treelets of their own, so rays that need none load less. */
typedef enum { TCL_NO_VALUE, TCL_VALUE_IF_RESIDENT, TCL_VALUE } tcl_need;

#ifndef TCL_STEP_LIMIT
#define TCL_STEP_LIMIT 4096u /* A longer search waits for the next launch, so that no launch runs for long. */
#endif

typedef struct {
    tcl_walk walk;
    int3 flip;          /* XOR takes a coordinate from the walk's mirrored space to tree space. */
    int3 start;         /* Cells before the one with this voxel are dropped. After a wait, it is the cursor. */
    bool is_past_start; /* Once it is true, no cell needs comparing with `start`. */
    bool is_resumed, is_exact;
    /* A plain search has no filter and ends at its first hit. It uses no member below, so their code folds away. */
    bool is_plain;
    bool merges; /* Whether a cube of equal voxels is one hit, and not one for each voxel. */
    global const tcl_filter *where;
    int3 low, last; /* The voxels that may count, in tree space. */
    /* The shift of a cube around the current cell that lies wholly in the filter's region, or 0 if none is known. */
    uint inside_shift;
#ifdef TCL_WORLD
    global const tcl_instance *instance;
#endif
} tcl_search;

#define TCL_ALL_INSIDE 32u /* The `inside_shift` of a search that has no region. */

TCL_INLINE void tcl_begin_search(tcl_task *task, global const tcl_filter *where, uint cell_flip, uint4 *unfinished,
                                 tcl_search *search)
{
    tcl_begin_walk(task, cell_flip, unfinished, &search->walk);
    search->flip = 0;
    search->start = task->cursor;
    search->is_resumed = task->resumed;
    task->resumed = false;
    search->is_exact = search->merges = true;
    search->is_plain = search->is_past_start = false;
    search->where = where;
    search->low = tcl_low(task);
    search->last = tcl_last(task);
    search->inside_shift = where ? 0 : TCL_ALL_INSIDE;
#ifdef TCL_WORLD
    search->instance = task->instance;
#endif
    if (!where) return;
    search->low = max(search->low, convert_int3(tcl_long3(where->low)));
    search->last = min(search->last, convert_int3(tcl_long3(where->last)));
}

/* Whether any of the current cell may lie in the search's region. Within a cube that is wholly inside, it skips the test. */
TCL_INLINE bool tcl_is_in_region(tcl_search *search)
{
    uint shift = search->walk.shift;
    if (search->inside_shift == TCL_ALL_INSIDE || shift < search->inside_shift) return true;
    int3 low = (tcl_lowest_voxel(&search->walk) ^ search->flip) & -(1 << shift), last = low + ((1 << shift) - 1);
    if (any(((last - search->low) | (search->last - low)) < 0)) return false;
    tcl_cover cover = TCL_INSIDE;
#ifdef TCL_WORLD
    if (search->where) cover = tcl_world_shapes_cover(search->where, search->instance, search->low + search->last + 1, low, last);
#else
    if (search->where) cover = tcl_shapes_cover(search->where, low, last);
#endif
    search->inside_shift = cover == TCL_INSIDE && all(((low - search->low) | (search->last - last)) >= 0) ? shift : 0;
    return cover != TCL_OUTSIDE;
}

/* Whether the current cell's node is solid. */
TCL_INLINE bool tcl_in_solid(const tcl_task *task, const tcl_search *search)
{
    tcl_node node = search->walk.node;
    if (node.is_packed) tcl_point_leaf(task, search->walk.address, &node);
    return tcl_is_solid(node);
}

/* The entry of a node that tcl_read_node gave, by which to find the node's own value. */
TCL_INLINE tcl_entry tcl_entry_of(uint address, tcl_node node)
{
    tcl_entry entry = {address, node.is_packed ? node.pointer : 1, 0, 0};
    return entry;
}

TCL_INLINE tcl_entry tcl_own_entry(const tcl_walk *walk) { return tcl_entry_of(walk->address, walk->node); }

TCL_INLINE bool tcl_reads_values(const tcl_search *search, tcl_need need)
{
    return need != TCL_NO_VALUE || tcl_has_tests(search->where);
}

TCL_INLINE bool tcl_entry_passes(const tcl_task *task, const tcl_search *search, tcl_entry entry)
{
    tcl_stored stored;
    global const uchar *value = tcl_find_value(task, entry, &stored);
    return tcl_passes(search->where, value, stored);
}

/* Of the 64 cells within the current one, those that don't come before the start. */
TCL_INLINE ulong tcl_cells_from_start(const tcl_search *search)
{
    if (search->is_past_start) return ULONG_MAX;
    tcl_triple at = tcl_shift_each_down(tcl_to_triple(search->start), search->walk.shift - 2);
    int3 apart = tcl_to_vector(at) >> 2 ^ tcl_to_vector(search->walk.at);
    return apart.x | apart.y | apart.z ? ULONG_MAX : ULONG_MAX << tcl_cell_number(at);
}

/* As tcl_go_down, but it leaves no cells of a solid node whose value fails the filter. */
TCL_INLINE void tcl_open(const tcl_task *task, tcl_search *search, tcl_entry entry, ulong wanted)
{
    tcl_walk *walk = &search->walk;
    tcl_go_down(task, walk, entry, wanted);
    if (search->is_plain || !tcl_has_bits(walk->cells)) return;
    if (tcl_has_tests(search->where) && tcl_in_solid(task, search) && !tcl_entry_passes(task, search, tcl_own_entry(walk)))
        walk->cells = 0;
}

/* Equal voxels come as one hit in two ways: as a cell of a solid node, or as a solid node with all 64 cells, a "cube".
 * Either must lie wholly in the region. */
TCL_INLINE bool tcl_may_merge(const tcl_search *search) { return !search->is_plain && search->merges && search->inside_shift; }
TCL_INLINE bool tcl_is_solid_cell(const tcl_search *search) { return tcl_may_merge(search) && tcl_is_solid(search->walk.node); }
TCL_INLINE bool tcl_is_cube(tcl_node node) { return node.mask == ULONG_MAX && tcl_is_solid(node); }

/* Whether the current cell, which is `entry`, is to be reported as a cube instead of being opened. */
TCL_INLINE bool tcl_holds_cube(const tcl_task *task, const tcl_search *search, tcl_entry entry, bool is_leaf)
{
    if (!tcl_may_merge(search)) return false;
    uint address;
    ulong none = 0;
    tcl_node node = tcl_read_node(task, entry, is_leaf, &address, &none);
    if (is_leaf && node.is_packed && node.mask == ULONG_MAX) tcl_point_leaf(task, address, &node);
    return tcl_is_cube(node);
}

/* Describe the current cell, and request what it lacks. Returns TCL_MISS if its value fails the filter.
 *
 * `missing_link` is the link that kept the walk from opening the cell, or 0. It may be set here, for a missing value.
 */
TCL_INLINE tcl_status tcl_report(tcl_task *task, tcl_search *search, tcl_need need, tcl_hit *hit, uint *missing_link)
{
    const tcl_walk *walk = &search->walk;
    tcl_node node = walk->node;
    uint skipped = node.is_packed ? tcl_point_leaf(task, walk->address, &node) : 0;
    search->is_past_start = true;
    hit->voxel = (tcl_lowest_voxel(walk) ^ search->flip) & -(1 << walk->shift);
    hit->level = walk->shift >> 1;
    hit->slot = walk->address >> task->scene.quad_shift;
    hit->solid = tcl_is_solid(node);
    hit->value = 0;
    bool is_tested = tcl_has_tests(search->where) && !hit->solid; /* tcl_open has tested a solid node. */
    if (is_tested) need = TCL_VALUE;
    if (need != TCL_NO_VALUE) {
        /* The node's own value is that of a solid node's cells, and stands in for one that is missing. */
        tcl_entry entry = tcl_own_entry(walk), child;
        bool has_value = true;
        if (TCL_VALUE_BYTES && !*missing_link && !hit->solid) {
            if (tcl_child(task, walk->address, node, skipped, walk->cell ^ walk->cell_flip, &child)) entry = child;
            else if (need == TCL_VALUE) *missing_link = child.link;
            else has_value = false;
        }
        if (has_value) hit->value = tcl_find_value(task, entry, &hit->stored);
    }
    if (*missing_link) {
        tcl_request_link(task, *missing_link, hit->level);
        search->is_exact = false;
        if (!task->scene.approximate) return TCL_WAIT;
    }
    return is_tested && !tcl_passes(search->where, hit->value, hit->stored) ? TCL_MISS : TCL_HIT;
}

/* The cursor from which a search would report a hit again: the first voxel of its cell, in mirrored space. */
TCL_INLINE int3 tcl_cursor_of(const tcl_search *search, const tcl_hit *hit)
{
    return (hit->voxel ^ search->flip) & -(1 << 2 * hit->level);
}

/* The last step of every call that reports. On TCL_WAIT, it saves the cursor, and tells the host whether this pass
 * made progress. The cursor never moves back: if the current cell holds the start, the start stays. */
TCL_INLINE tcl_status tcl_conclude(tcl_task *task, const tcl_search *search, tcl_status status, uint missing_link,
                                   tcl_hit *hit)
{
    const tcl_walk *walk = &search->walk;
    hit->steps = walk->steps;
    hit->exact = search->is_exact;
    if (status == TCL_WAIT) {
        int3 first = tcl_lowest_voxel(walk);
        bool has_moved = any((first ^ search->start) >> walk->shift != 0);
        tcl_wait(task, has_moved ? first : search->start, missing_link, walk->shift >> 1, has_moved || !search->is_resumed);
    }
    return status;
}
