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

TCL_INLINE int tcl_distance_sum(const tcl_walk *walk) { return (walk->at.x + walk->at.y + walk->at.z) << walk->shift; }

/* Whether the cell in hand is fine enough, or else the cube `above` so many bits of shift around it. */
TCL_INLINE bool tcl_is_fine(const tcl_limits *limits, const tcl_walk *walk, uint above)
{
    uint shift = walk->shift + above;
    int distance_sum = tcl_sum(tcl_to_vector(tcl_shift_each_down(walk->at, above))) << shift;
    return shift <= 2 * limits->level || (limits->spreads && (distance_sum - limits->origin_sum) >> shift >= limits->reach);
}

/* A ray on its way. */
typedef struct {
    tcl_search search;
    tcl_path path;
    tcl_line line;
    tcl_limits limits;
    int3 end;
    float t_min, t_max;
} tcl_march;

/* Find a voxel of the search's box that is not past the ray's first one there. Returns false if it has none. */
TCL_INLINE bool tcl_find_start(tcl_march *march)
{
    const tcl_path *path = &march->path;
    int3 low = march->search.low, high = march->search.last, *start = &march->search.start;
    float t = march->t_min;
    *start = tcl_voxel_at(path, t, -TCL_SLACK);
    if (march->search.where && any(low > high)) return false;
    uint3 within = as_uint3((*start ^ path->flip) - low), extent = as_uint3(high - low);
    if (within.x <= extent.x && within.y <= extent.y && within.z <= extent.z) return t <= march->t_max;

    int3 first = min(low ^ path->flip, high ^ path->flip), last = max(low ^ path->flip, high ^ path->flip);
    t = max(t, tcl_greatest(tcl_exit_times(path, first - 1)));
    *start = max(first, tcl_voxel_at(path, t, -TCL_SLACK));
    return t <= fmin(tcl_least(tcl_exit_times(path, last)), march->t_max) && all(path->origin <= last);
}

/* Go into the cube in hand, which has these intercepts, to visit the cells on the line. */
TCL_INLINE void tcl_open_on_line(const tcl_task *task, tcl_march *march, tcl_entry entry, uint3 intercepts)
{
    ulong wanted = tcl_crossings(task, &march->line, intercepts);
    tcl_open(task, &march->search, entry, march->search.is_plain ? wanted : wanted & tcl_cells_from_start(&march->search));
}

/* For a plain search: go straight down towards the start, and drop the cells before it. Whatever stops that is left
 * to tcl_find. With a single way out, the rays of a GPU's warp begin that loop together. */
TCL_INLINE void tcl_go_to_start(tcl_task *task, tcl_march *march)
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
        if (!tcl_look_below(task, walk, &child)) break;
        walk->cells = (from_start & ~1UL) << walk->cell;
        tcl_open_on_line(task, march, child, intercepts);
    }
    walk->cells = from_start << walk->cell;
}
