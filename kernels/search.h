/* A search is a walk that reports cells one by one. This file has what all searches share: filters, values, solid
 * nodes and waiting. Those along a ray are in trace.h, and those of a box or around a point in nearby.h.
 *
 * A search reports cells in a fixed order, and a wait notes the cell in hand. The next run drops all cells before
 * that one, so none is reported twice, and what is reported doesn't depend on what is resident.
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
    int3 flip;  /* XOR takes a coordinate from the walk's mirrored space to tree space. */
    int3 start; /* Cells before the one with this voxel are dropped. */
    bool is_resumed, is_exact;
    /* A plain search has no filter and ends at its first hit. It uses nothing below, which then folds away. */
    bool is_plain;
    bool merges; /* Whether a solid cube is reported whole, and not voxel by voxel. */
    global const tcl_filter *where;
    int3 low, last;    /* The voxels that may count, in tree space. */
    uint inside_shift; /* That of the cell in hand, or of a cube around it, that is all in the region. Else 0. */
    uint2 leaf;        /* tcl_pointer for a packed leaf, which takes several loads. */
#ifdef TCL_WORLD
    global const tcl_instance *instance;
#endif
} tcl_search;

#define TCL_ALL_INSIDE 32u

TCL_INLINE void tcl_begin_search(tcl_task *task, global const tcl_filter *where, uint cell_flip, uint4 *unfinished,
                                 tcl_search *search)
{
    tcl_begin_walk(task, cell_flip, unfinished, &search->walk);
    search->flip = 0;
    search->start = task->cursor;
    search->is_resumed = task->resumed;
    task->resumed = false;
    search->is_exact = search->merges = true;
    search->is_plain = false;
    search->where = where;
    search->low = tcl_low(task);
    search->last = tcl_last(task);
    search->inside_shift = where ? 0 : TCL_ALL_INSIDE;
    search->leaf = 0;
#ifdef TCL_WORLD
    search->instance = task->instance;
#endif
    if (!where) return;
    search->low = max(search->low, convert_int3(tcl_long3(where->low)));
    search->last = min(search->last, convert_int3(tcl_long3(where->last)));
}

/* Whether any of the cell in hand may lie in the search's region. Within a cube that is all inside, it tests nothing. */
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

/* Where the children of the node in hand are: its `first` and `link`, and how many ranks on from there. */
TCL_INLINE uint2 tcl_read_pointer(const tcl_task *task, const tcl_walk *walk)
{
    tcl_node node = walk->node;
    uint skipped = node.is_packed ? tcl_point_leaf(task, walk->address, &node) : 0;
    return (uint2)(node.pointer, skipped);
}

TCL_INLINE uint2 tcl_pointer(const tcl_task *task, const tcl_search *search)
{
    return search->walk.node.is_packed && !search->is_plain ? search->leaf : tcl_read_pointer(task, &search->walk);
}

TCL_INLINE bool tcl_in_solid(const tcl_task *task, const tcl_search *search)
{
    return tcl_pointer(task, search).x >> 16 == TCL_SOLID;
}

/* The entry of the node in hand itself. */
TCL_INLINE tcl_entry tcl_own_entry(const tcl_walk *walk)
{
    tcl_entry entry = {walk->address, walk->node.is_packed ? walk->node.pointer : 1, 0, 0};
    return entry;
}

TCL_INLINE bool tcl_entry_passes(const tcl_task *task, const tcl_search *search, tcl_entry entry)
{
    tcl_stored stored;
    global const uchar *value = tcl_find_value(task, entry, &stored);
    return tcl_passes(search->where, value, stored);
}

/* Those cells of the cube in hand that don't come before the start. */
TCL_INLINE ulong tcl_cells_from_start(const tcl_search *search)
{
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
    if (walk->node.is_packed) search->leaf = tcl_read_pointer(task, walk);
    if (tcl_has_tests(search->where) && tcl_in_solid(task, search) && !tcl_entry_passes(task, search, tcl_own_entry(walk)))
        walk->cells = 0;
}

/* Whether the cell in hand, which is no voxel, is to be reported as one solid cube. */
TCL_INLINE bool tcl_is_solid_cell(const tcl_search *search)
{
    return !search->is_plain && search->merges && search->inside_shift && tcl_is_solid(search->walk.node);
}

/* If the node just opened is one solid cube, take that in hand instead of its cells. */
TCL_INLINE bool tcl_take_solid_node(const tcl_task *task, tcl_search *search)
{
    tcl_walk *walk = &search->walk;
    if (search->is_plain || !search->merges || !search->inside_shift || walk->node.mask != ULONG_MAX) return false;
    if (!tcl_has_bits(walk->cells) || !tcl_in_solid(task, search)) return false;
    walk->cells = 0;
    walk->at = tcl_shift_each_down(walk->at, 2);
    walk->shift += 2;
    return true;
}

/* Point the hit at its cell's value, or at its node's where that is missing. */
TCL_INLINE void tcl_fetch_value(tcl_task *task, const tcl_search *search, tcl_need need, tcl_hit *hit, uint *missing_link)
{
    const tcl_walk *walk = &search->walk;
    tcl_entry entry = tcl_own_entry(walk), child;
    if (TCL_VALUE_BYTES && !*missing_link) {
        uint2 pointer = tcl_pointer(task, search);
        tcl_node node = {walk->node.mask, pointer.x, 0};
        if (!tcl_is_solid(node)) {
            if (tcl_child(task, walk->address, node, pointer.y, walk->cell ^ walk->cell_flip, &child)) entry = child;
            else if (need == TCL_VALUE) *missing_link = child.link;
            else return;
        }
    }
    hit->value = tcl_find_value(task, entry, &hit->stored);
}

/* Describe the cell in hand, and request what it lacks. Returns TCL_MISS if its value fails the filter. */
TCL_INLINE tcl_status tcl_report(tcl_task *task, tcl_search *search, tcl_need need, tcl_hit *hit, uint *missing_link)
{
    const tcl_walk *walk = &search->walk;
    hit->voxel = (tcl_lowest_voxel(walk) ^ search->flip) & -(1 << walk->shift);
    hit->level = walk->shift >> 1;
    hit->slot = walk->address >> task->scene.quad_shift;
    hit->solid = tcl_in_solid(task, search);
    hit->value = 0;
    bool is_tested = tcl_has_tests(search->where) && !hit->solid;
    if (is_tested || need != TCL_NO_VALUE) tcl_fetch_value(task, search, is_tested ? TCL_VALUE : need, hit, missing_link);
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

/* The last step of every call that reports. On TCL_WAIT, it has the next run go on from the cell in hand. */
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
