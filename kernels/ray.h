/* A ray, the state of its search, and where that search starts. trace.h has the search itself. */

typedef struct {
    tcl_point origin;
    float3 direction; /* Finite and not zero; keep its length within 2**-20 to 2**20. */
    float t_min;      /* A march starts here. For tcl_trace it is a promise that nothing lies nearer. */
    float t_max;
    /* Level of detail: cells count as filled once they are of `level` or below, or no wider than
     * `spread` * t. With both 0 the ray goes down to voxels. */
    int level;
    float spread;
    global const tcl_filter *where; /* Voxels that it leaves out count as empty. May be null. */
#ifdef TCL_FINE_DIRECTIONS
    /* The line follows direction * (1 + residue). A float alone strays several voxels across the largest scenes. */
    float3 residue;
#endif
#ifdef TCL_WORLD
    float width; /* Cells no wider than this count as filled too, whichever level that is in their instance. */
    global const struct tcl_shortlist *shortlist; /* From tcl_listing_beam, for a beam that holds this ray. May be null. */
#endif
} tcl_ray;

TCL_INLINE tcl_ray tcl_make_ray(tcl_point origin, float3 direction)
{
    tcl_ray ray = {origin, direction, 0.0f, INFINITY, 0, 0.0f, 0};
    return ray;
}

/* How deep and how far a search goes. A "sum" is x + y + z of a voxel in mirrored space. It grows along the ray by
 * the sum of the speeds for each unit of time, so it measures distance in integers: `width <= spread * t` becomes
 * `sum - origin_sum >= reach * width`, with reach = the sum of the speeds / spread. */
typedef struct {
    int level;
    bool spreads;
    int reach;
    int origin_sum, end_sum; /* At time 0 and at t_max. */
} tcl_limits;

TCL_INLINE tcl_limits tcl_limits_of(const tcl_path *path, const tcl_ray *ray, int3 end)
{
    int reach = fmin((path->speed.x + path->speed.y + path->speed.z) / ray->spread, 0x1p30f);
    int end_sum = ray->t_max == INFINITY ? INT_MAX : tcl_sum(min(end, (int3)(1 << 2 * TCL_MAX_DEPTH)));
    tcl_limits limits = {ray->level, ray->spread > 0, reach, tcl_sum(path->origin), end_sum};
    return limits;
}

TCL_INLINE int tcl_distance_sum(const tcl_walk *walk) { return (walk->at.x + walk->at.y + walk->at.z) << walk->shift; }

/* Whether the level of detail stops at the current cell. With `above` = 2 it asks that of the cell's parent. */
TCL_INLINE bool tcl_is_fine(const tcl_limits *limits, const tcl_walk *walk, uint above)
{
    uint shift = walk->shift + above;
    int distance_sum = tcl_sum(tcl_to_vector(tcl_shift_each_down(walk->at, above))) << shift;
    return shift <= 2 * limits->level || (limits->spreads && (distance_sum - limits->origin_sum) >> shift >= limits->reach);
}

/* The state of any search along a ray. One for the first hit is a march too, with `search.is_plain`, and has no `leaf`. */
typedef struct {
    tcl_search search;
    tcl_leaf leaf;
    tcl_path path;
    tcl_line line;
    tcl_limits limits;
    int3 end; /* A voxel at or just past t_max, in mirrored space. */
    float t_min, t_max;
} tcl_march;

/* Set the search's start: the voxel where the ray first is in the search's box from t_min on, or one just before it.
 * Returns false if the ray misses the box. */
TCL_INLINE bool tcl_find_start(tcl_march *march)
{
    const tcl_path *path = &march->path;
    int3 low = march->search.low, high = march->search.last, *start = &march->search.start;
    float t = march->t_min;
    *start = tcl_voxel_at(path, t, -TCL_SLACK);
    if (march->search.where && any(low > high)) return false;
    uint3 within = as_uint3((*start ^ path->flip) - low), extent = as_uint3(high - low);
    if (within.x <= extent.x && within.y <= extent.y && within.z <= extent.z) return t <= march->t_max;

    /* It starts outside, so clip it to the box's three slabs. */
    int3 first = min(low ^ path->flip, high ^ path->flip), last = max(low ^ path->flip, high ^ path->flip);
    t = max(t, tcl_greatest(tcl_exit_times(path, first - 1)));
    *start = max(first, tcl_voxel_at(path, t, -TCL_SLACK));
    return t <= fmin(tcl_least(tcl_exit_times(path, last)), march->t_max) && all(path->origin <= last);
}

/* Go down into the current cell, which has these intercepts, to visit those of its cells that the line crosses. */
TCL_INLINE void tcl_open_on_line(const tcl_task *task, tcl_march *march, tcl_entry entry, uint3 intercepts)
{
    ulong wanted = tcl_crossings(task, &march->line, intercepts);
    tcl_open(task, &march->search, entry, march->search.is_plain ? wanted : wanted & tcl_cells_from_start(&march->search));
}

/* For a search with no filter: go straight down through the cells that hold the start, and at each level drop the cells
 * before it. This stops at a cell that is empty, off the line, fine enough, solid or missing, and tcl_find goes on from
 * there. Returns false if that cell is still to visit. It is a loop of its own so that a GPU's warp goes down in step. */
TCL_INLINE bool tcl_go_to_start(tcl_task *task, tcl_march *march)
{
    tcl_walk *walk = &march->search.walk;
    tcl_entry child;
    ulong from_start;
    while (true) {
        tcl_take_cell_at(walk, march->search.start);
        from_start = walk->cells >> walk->cell;
        uint3 intercepts = tcl_intercepts(&march->line, walk->at, walk->shift);
        /* The blend is `from_start & 1`, in a form that NVIDIA's compiler keeps to 32 bits. */
        if (!tcl_blend(0, from_start, 1) || !tcl_crosses(intercepts) || tcl_is_fine(&march->limits, walk, 0)) break;
        if (tcl_is_solid_cell(&march->search) || !tcl_look_below(task, walk, &child)) break;
        if (walk->shift > 2 && tcl_holds_cube(task, &march->search, child, false)) break;
        walk->cells = (from_start & ~1UL) << walk->cell;
        tcl_open_on_line(task, march, child, intercepts);
    }
    walk->cells = from_start << walk->cell;
    return !(from_start & 1);
}
