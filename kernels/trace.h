/* The traversal. It is the only one: every query and every picture comes through tcl_trace.
 *
 * It never steps through empty space. In each node it takes the cells that are both occupied and on the ray's
 * line, nearest first, and goes down into them. The hit is the first filled cell on the line, so where the search
 * started and how often it waited can't change it.
 */

typedef struct {
    tcl_point origin;
    float3 direction; /* Finite and not zero; keep its length within 2**-20 to 2**20. */
    float t_min;      /* A promise that nothing lies nearer, such as tcl_beam gives. */
    float t_max;
    /* Level of detail: cells count as filled once they are of `level` or below, or no wider than
     * `spread` * t. With both 0 the ray goes down to voxels. */
    int level;
    float spread;
#ifdef TCL_FINE_DIRECTIONS
    /* The line follows direction * (1 + residue). A float alone strays several voxels across the largest scenes. */
    float3 residue;
#endif
} tcl_ray;

typedef struct {
    float t;
    int3 voxel;                /* The lowest voxel of the cell that was hit. */
    int level;                 /* That cell spans 4**level voxels an axis. */
    int3 normal;               /* Of the face entered; 0 where the ray starts inside. */
    global const uchar *value; /* For the tcl_get_ functions, until this work-item ends. May be null. */
    tcl_stored stored;         /* How they read it. */
    bool exact;                /* False where a treelet was missing, and a coarser cell or value stands in. */
    uint slot;                 /* The slot of the node that holds the cell. */
    uint steps;                /* How many nodes the ray went into. */
} tcl_hit;

typedef enum { TCL_MISS, TCL_HIT, TCL_WAIT } tcl_status;

/* Whether a hit needs its value. Values lie in treelets of their own, so rays that need none load less. */
typedef enum { TCL_NO_VALUE, TCL_VALUE_IF_RESIDENT, TCL_VALUE } tcl_need;

#ifndef TCL_STEP_LIMIT
#define TCL_STEP_LIMIT 4096u /* A longer ray waits for the next launch, so that no launch runs for long. */
#endif

TCL_INLINE tcl_ray tcl_make_ray(tcl_point origin, float3 direction)
{
    tcl_ray ray = {origin, direction, 0.0f, INFINITY, 0, 0.0f};
    return ray;
}

/* Where a ray goes no further. Distances here add up the axes. */
typedef struct {
    int level;
    bool spreads;
    int reach; /* A cell is fine enough at this many times its width. */
    int origin_sum, end_sum;
} tcl_limits;

TCL_INLINE tcl_limits tcl_limits_of(const tcl_path *path, const tcl_ray *ray, int3 end)
{
    int reach = fmin((path->speed.x + path->speed.y + path->speed.z) / ray->spread, 0x1p30f);
    int end_sum = ray->t_max == INFINITY ? INT_MAX : tcl_sum(min(end, (int3)(1 << 2 * TCL_MAX_DEPTH)));
    tcl_limits limits = {ray->level, ray->spread > 0, reach, tcl_sum(path->origin), end_sum};
    return limits;
}

TCL_INLINE int tcl_distance_sum(const tcl_walk *walk) { return tcl_sum(as_int3(walk->at)) << walk->shift; }

TCL_INLINE bool tcl_is_fine(const tcl_limits *limits, const tcl_walk *walk)
{
    return walk->shift <= 2 * limits->level
           || (limits->spreads && (tcl_distance_sum(walk) - limits->origin_sum) >> walk->shift >= limits->reach);
}

/* Find a voxel of the scene's bounds that is not past the ray's first one there. Returns false if it has none. */
TCL_INLINE bool tcl_find_start(const tcl_task *task, const tcl_path *path, const tcl_ray *ray, int3 *start)
{
    int3 low = (int3)(task->scene.low[0], task->scene.low[1], task->scene.low[2]);
    int3 high = (int3)(task->scene.last[0], task->scene.last[1], task->scene.last[2]);
    float t = max(ray->t_min, 0.0f);
    *start = tcl_voxel_at(path, t, -TCL_SLACK);
    uint3 within = as_uint3((*start ^ path->flip) - low), extent = as_uint3(high - low);
    if (within.x <= extent.x && within.y <= extent.y && within.z <= extent.z) return t <= ray->t_max;

    int3 first = min(low ^ path->flip, high ^ path->flip), last = max(low ^ path->flip, high ^ path->flip);
    t = max(t, tcl_greatest(tcl_exit_times(path, first - 1)));
    *start = max(first, tcl_voxel_at(path, t, -TCL_SLACK));
    return t <= fmin(tcl_least(tcl_exit_times(path, last)), ray->t_max) && all(path->origin <= last);
}

/* Walk to the first cell on the line, from voxel `start` on, that is filled or lies behind a missing link. */
TCL_INLINE tcl_status tcl_find(tcl_task *task, const tcl_path *path, const tcl_limits *limits, int3 start,
                               tcl_walk *walk, uint *missing_link)
{
    tcl_line line = tcl_line_of(path);
    uint3 places = tcl_places(&line, walk->at, walk->shift);
    if (!tcl_crosses(places)) return TCL_MISS;
    tcl_go_down(task, walk, tcl_root(task), tcl_crossings(task, &line, places));

    /* Go straight down towards the start, and drop the cells before it. Whatever stops that is left to the next
     * loop: with a single way out, the rays of a GPU's warp begin that one together. */
    tcl_entry child;
    ulong from_start;
    while (true) {
        tcl_take_cell_at(walk, start);
        from_start = walk->cells >> walk->cell;
        places = tcl_places(&line, walk->at, walk->shift);
        /* The blend is `from_start & 1`, in a form that NVIDIA's compiler keeps to 32 bits. */
        if (!tcl_blend(0, from_start, 1) || !tcl_crosses(places) || tcl_is_fine(limits, walk)) break;
        if (!tcl_look_below(task, walk, &child)) break;
        walk->cells = (from_start & ~1UL) << walk->cell;
        tcl_go_down(task, walk, child, tcl_crossings(task, &line, places));
    }
    walk->cells = from_start << walk->cell;

    /* Take the nearest cell, and go down into it if the line really crosses it. */
    while (true) {
        if (tcl_is_over(walk)) return TCL_MISS;
        tcl_take_next(task, walk);
        places = tcl_places(&line, walk->at, walk->shift);
        if (!tcl_crosses(places)) continue;
        if (tcl_is_fine(limits, walk) || tcl_distance_sum(walk) > limits->end_sum || walk->steps > TCL_STEP_LIMIT)
            break;
        if (!tcl_look_below(task, walk, &child)) {
            *missing_link = child.link;
            break;
        }
        tcl_go_down(task, walk, child, tcl_crossings(task, &line, places));
    }
    return *missing_link || tcl_is_fine(limits, walk) ? TCL_HIT : TCL_WAIT;
}

/* Fill in when and where the ray enters the cell in hand. */
TCL_INLINE void tcl_enter(const tcl_path *path, const tcl_walk *walk, tcl_hit *hit)
{
    int size = 1 << walk->shift;
    int3 first = tcl_lowest_voxel(walk), between = first - 1 - path->origin;
    float3 distances = convert_float3(between) + path->ahead;
    float3 entries = select(distances * path->inverse, (float3)-1.0f, between);
    float t = tcl_greatest(entries);
    int axis = t < 0 ? -1 : entries.z == t ? 2 : entries.y == t ? 1 : 0;
    /* A face that the ray all but runs along has a vague time, which the others bound. Each is moved out by the
     * gap between the ray and its line, so that a vague one bounds nothing. */
    float gap = TCL_SLACK / 4 + TCL_SLACK / 64 * max(tcl_greatest(distances), 0.0f);
    hit->t = max(min(t, tcl_least((convert_float3(between + size) + path->ahead + gap) * path->inverse)), 0.0f);
    hit->voxel = (first ^ path->flip) & -size;
    hit->level = walk->shift >> 1;
    hit->normal = ((int3)(0, 1, 2) == axis) & select((int3)-1, (int3)1, path->flip != 0);
}

/* Point the hit at its cell's value, or at its node's where that is missing. */
TCL_INLINE void tcl_fetch_value(tcl_task *task, const tcl_walk *walk, tcl_need need, tcl_hit *hit, uint *missing_link)
{
    uint4 node = walk->node;
    bool is_packed = node.w;
    tcl_entry entry = {walk->address, is_packed ? node.z : 1, 0, 0}, child;
    if (TCL_VALUE_BYTES && !*missing_link) {
        uint skipped = is_packed ? tcl_point_leaf(task, walk->address, &node) : 0;
        if (!tcl_is_solid(node)) {
            if (tcl_child(task, walk->address, node, skipped, walk->cell ^ walk->cell_flip, &child)) entry = child;
            else if (need == TCL_VALUE) *missing_link = child.link;
            else return;
        }
    }
    hit->value = tcl_find_value(task, entry, &hit->stored);
}

/* Find the nearest hit. On TCL_WAIT the kernel must return; it is run again for this item when the treelet is
 * there, and its first trace must then be of the same ray. */
TCL_INLINE tcl_status tcl_trace(tcl_task *task, const tcl_ray *ray, tcl_need need, tcl_hit *hit)
{
    bool is_resumed = task->resumed;
    task->resumed = false;
    hit->steps = 0;
    hit->value = 0;
    hit->exact = true;
    if (ray->t_min == INFINITY) return TCL_MISS;
    tcl_path path = tcl_mirror(task, ray->origin, ray->direction);
#ifdef TCL_FINE_DIRECTIONS
    path.residue = ray->residue;
#endif
    int3 start = task->cursor, end = tcl_voxel_at(&path, ray->t_max, TCL_SLACK);
    tcl_limits limits = tcl_limits_of(&path, ray, end);

    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_walk walk;
    tcl_begin_walk(task, path.cell_flip, unfinished, &walk);
    uint missing_link = 0;
    tcl_status status = TCL_MISS;
    if (is_resumed || tcl_find_start(task, &path, ray, &start))
        status = tcl_find(task, &path, &limits, start, &walk, &missing_link);
    hit->steps = walk.steps;
    int3 first = tcl_lowest_voxel(&walk);
    if (ray->t_max != INFINITY && any(first > end)) status = TCL_MISS;

    if (status == TCL_HIT) {
        tcl_enter(&path, &walk, hit);
        if (hit->t > ray->t_max && !missing_link) status = TCL_MISS;
    }
    if (status == TCL_HIT) {
        hit->slot = walk.address >> task->scene.cell_shift;
        if (need != TCL_NO_VALUE) tcl_fetch_value(task, &walk, need, hit, &missing_link);
        if (missing_link) {
            tcl_request_link(task, missing_link, hit->level);
            if (!task->scene.approximate) status = TCL_WAIT;
        }
    }
    hit->exact = status == TCL_MISS || !missing_link;
    if (status == TCL_WAIT) {
        bool has_moved = any((first ^ start) >> walk.shift != 0);
        tcl_wait(task, has_moved ? first : start, missing_link, walk.shift >> 1, has_moved || !is_resumed);
    }
    return status;
}

/* Whether anything lies along the ray. It needs no values, and returns as tcl_trace does. */
TCL_INLINE tcl_status tcl_occluded(tcl_task *task, const tcl_ray *ray)
{
    tcl_hit hit;
    return tcl_trace(task, ray, TCL_NO_VALUE, &hit);
}

/* The point where a ray hit, just outside the face, so that a ray from there doesn't hit the same cell. */
TCL_INLINE tcl_point tcl_hit_point(const tcl_ray *ray, const tcl_hit *hit)
{
    int size = 1 << 2 * hit->level;
    float3 within = convert_float3(ray->origin.voxel - hit->voxel) + ray->origin.offset + hit->t * ray->direction;
    tcl_point point = tcl_point_at(hit->voxel, clamp(within, 0.0f, size * 0x1.fffffep-1f));
    int3 is_face = hit->normal != 0, is_high = hit->normal > 0;
    point.voxel = select(point.voxel, hit->voxel + select((int3)-1, (int3)size, is_high), is_face);
    point.offset = select(point.offset, select((float3)(1 - 0x1p-9f), (float3)0x1p-9f, is_high), is_face);
    return point;
}
