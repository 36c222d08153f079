/* The search along a ray. There is only one: every ray of every query and picture comes through tcl_next.
 *
 * It never steps through empty space. In each node it takes the cells that are both occupied and on the ray's line,
 * nearest first, and goes down into them. The hits are the filled cells on the line, so where the search started and
 * how often it waited can't change them. search.h shows how it waits and resumes.
 *
 *     tcl_next --> tcl_find --+--> a voxel --> tcl_open_leaf --> a hit --> tcl_next_in_leaf --> a hit ...
 *                             |
 *                             +--> a solid, coarse or missing cell --> tcl_report --> a hit, or a wait
 *
 * A plain search ends at its first hit, so it opens no leaf, and its voxel goes to tcl_report too.
 */

/* Return `ahead` and `inverse` for a slow axis, one that the ray hardly moves along, computed from the integer line.
 * The float ray may cross such an axis's faces far from where the line does, and cells between would get no length.
 *
 * Work in the plane of this axis and the fastest. `own` and `other` are their shares of the slope, and `intercept` is that
 * of the origin's voxel. Along the fastest axis, the line leaves that voxel's row after intercept / own voxels from its
 * corner, and each further row after other / own more.
 */
TCL_INLINE float2 tcl_time_by_line(const tcl_path *path, tcl_shadow shadow, uint intercept, bool is_u, float behind)
{
    float own = is_u ? shadow.slope : TCL_ONE - shadow.slope, other = TCL_ONE - own;
    float ahead = clamp(((is_u ? TCL_ONE - intercept : intercept) - behind * own) / other, 0.0f, 1.0f);
    return (float2)(ahead, own > 0 ? other / own * tcl_least(path->inverse) : 1 / TCL_TINY);
}

/* Do that for each axis on which the ray moves at less than 1/64 of its greatest speed. */
TCL_INLINE void tcl_time_slow_axes(tcl_march *march)
{
    tcl_path *path = &march->path;
    const tcl_line *line = &march->line;
    float fastest = tcl_greatest(path->speed);
    int3 is_slow = path->speed < fastest / 64;
    if (!any(is_slow)) return;
    uint3 intercepts = tcl_intercepts(line, tcl_to_triple(path->origin), 0);
    float2 x = 0.0f, y = 0.0f, z = 0.0f;
    if (path->speed.x == fastest) {
        y = tcl_time_by_line(path, line->xy, intercepts.x, false, path->behind.x);
        z = tcl_time_by_line(path, line->xz, intercepts.y, false, path->behind.x);
    } else if (path->speed.y == fastest) {
        x = tcl_time_by_line(path, line->xy, intercepts.x, true, path->behind.y);
        z = tcl_time_by_line(path, line->yz, intercepts.z, false, path->behind.y);
    } else {
        x = tcl_time_by_line(path, line->xz, intercepts.y, true, path->behind.z);
        y = tcl_time_by_line(path, line->yz, intercepts.z, true, path->behind.z);
    }
    path->ahead = select(path->ahead, (float3)(x.x, y.x, z.x), is_slow);
    path->inverse = select(path->inverse, (float3)(x.y, y.y, z.y), is_slow);
}

/* Mirror the ray, find its start, and open the root. `is_plain` is for a first hit with no filter. */
TCL_INLINE void tcl_begin_march(tcl_task *task, const tcl_ray *ray, bool is_plain, uint4 *unfinished, tcl_march *march)
{
    tcl_search *search = &march->search;
    march->path = tcl_mirror(task, ray->origin, ray->direction);
#ifdef TCL_FINE_DIRECTIONS
    march->path.residue = ray->residue;
#endif
    march->t_min = max(ray->t_min, 0.0f);
    march->t_max = ray->t_max;
    march->end = tcl_voxel_at(&march->path, ray->t_max, TCL_SLACK);
    march->limits = tcl_limits_of(&march->path, ray, march->end);
    tcl_begin_search(task, ray->where, march->path.cell_flip, unfinished, search);
    search->flip = march->path.flip;
    search->is_plain = is_plain;
    tcl_close_leaf(&march->leaf);
    if (ray->t_min == INFINITY || !(search->is_resumed || tcl_find_start(march))) return;
    tcl_find_line(&march->path, &march->line);
    uint3 intercepts = tcl_intercepts(&march->line, search->walk.at, search->walk.shift);
    if (!tcl_crosses(intercepts)) return;
    search->is_past_start = !ray->where; /* Without a filter, tcl_go_to_start drops the cells before the start. */
    tcl_open_on_line(task, march, tcl_root(task), intercepts);
    if (!ray->where) search->is_past_start = tcl_go_to_start(task, march);
    if (!is_plain) tcl_time_slow_axes(march);
}

/* Declares `march`, for tcl_next to report the ray's hits. The stack is a variable of its own, because indexing it
 * would keep a whole struct out of a GPU's registers. */
#define TCL_MARCH(march, task, ray)          \
    uint4 march##_unfinished[TCL_MAX_DEPTH]; \
    tcl_march march;                         \
    tcl_begin_march(task, ray, false, march##_unfinished, &march)

/* Where tcl_find stops. */
typedef enum {
    TCL_AT_END,   /* No cell is left. */
    TCL_AT_CELL,  /* At a cell to report: a voxel, or one that is solid, fine enough or behind a missing link. */
    TCL_AT_LIMIT, /* At a cell that it leaves unopened, being past the ray's end or TCL_STEP_LIMIT. */
    TCL_AT_CUBE   /* At a cube of equal voxels, larger than a leaf. */
} tcl_stop;

/* Walk on along the line. */
TCL_INLINE tcl_stop tcl_find(tcl_task *task, tcl_march *march, uint *missing_link)
{
    tcl_search *search = &march->search;
    tcl_walk *walk = &search->walk;
    const tcl_limits *limits = &march->limits;
    tcl_entry child;
    while (true) {
        if (tcl_is_over(walk)) return TCL_AT_END;
        tcl_take_next(task, walk);
        uint3 intercepts = tcl_intercepts(&march->line, walk->at, walk->shift);
        if (!tcl_crosses(intercepts) || !tcl_is_in_region(search)) continue;
        if (tcl_is_solid_cell(search)) break;
        /* A coarse cell whose merged value fails the filter may hold voxels that pass. It is opened one level. */
        bool is_fine = tcl_is_fine(limits, walk, 0);
        bool is_doubtful = is_fine && tcl_has_tests(search->where) && walk->shift && !tcl_is_solid(walk->node)
                           && !tcl_is_fine(limits, walk, 2);
        if (!is_doubtful && (is_fine || tcl_distance_sum(walk) > limits->end_sum || walk->steps > TCL_STEP_LIMIT)) break;
        if (!tcl_look_below(task, walk, &child)) {
            *missing_link = child.link;
            break;
        }
        if (is_doubtful && tcl_entry_passes(task, search, child)) break;
        if (walk->shift > 2 && tcl_holds_cube(task, search, child, false)) return TCL_AT_CUBE;
        tcl_open_on_line(task, march, child, intercepts);
    }
    return *missing_link || tcl_is_fine(limits, walk, 0) || tcl_is_solid_cell(search) ? TCL_AT_CELL : TCL_AT_LIMIT;
}

/* Fill in when and where the ray enters and leaves a cell, which spans `size` voxels from `lowest` on. Returns false
 * if the ray leaves it before t_min. */
TCL_INLINE bool tcl_enter(const tcl_march *march, int3 lowest, int size, tcl_hit *hit)
{
    const tcl_path *path = &march->path;
    /* On each axis: the whole voxels between the origin's and the cell, then the distances to its two faces. */
    int3 between = lowest - 1 - path->origin;
    float3 near = convert_float3(between) + path->ahead, far = convert_float3(between + size) + path->ahead;
    /* A face behind the origin's voxel is never the one entered, even if the origin lies on it. */
    float3 entries = select(near * path->inverse, (float3)-1.0f, between);
    float t_face = tcl_greatest(entries), t_out = tcl_least(far * path->inverse);
    float t_min = march->search.is_plain ? 0.0f : march->t_min;
    int axis = t_face < t_min ? -1 : entries.z == t_face ? 2 : entries.y == t_face ? 1 : 0;
    hit->normal = ((int3)(0, 1, 2) == axis) & select((int3)-1, (int3)1, path->flip != 0);
    if (march->search.is_plain) {
        /* The entry time on a slow axis is ill-conditioned, so cap it by the earliest exit. Each exit face is first moved
         * out by the gap between ray and line, so that an ill-conditioned exit can't lower the cap. */
        float gap = TCL_SLACK / 4 + TCL_SLACK / 64 * max(tcl_greatest(near), 0.0f);
        t_face = min(t_face, tcl_least((far + gap) * path->inverse));
    }
    /* A march's `t` needs no `select`: the times that it would replace are at most 0. */
    hit->t = max(march->search.is_plain ? t_face : tcl_greatest(near * path->inverse), t_min);
    hit->t_out = max(hit->t, fmin(t_out, march->t_max));
    return t_out > t_min || t_min == 0;
}

/* Find the ray's next hit if that is in the same leaf as its last. Otherwise return false, and leave it to tcl_next.
 * tcl_next tries this first, but a kernel that loops over it by itself keeps a GPU's rays in step. */
TCL_INLINE bool tcl_next_in_leaf(tcl_task *task, tcl_march *march, tcl_need need, tcl_hit *hit)
{
    tcl_search *search = &march->search;
    if (!march->leaf.is_open) return false;
    march->leaf.is_open = false; /* Unless there is a hit. A compiler then drops tcl_next's own try after a failed one. */
    do {
        if (!tcl_take_voxel(&search->walk, &march->line)) return false;
    } while (!tcl_report_in_leaf(task, search, &march->leaf, 0, need, hit));
    tcl_enter(march, tcl_to_vector(search->walk.at), 1, hit);
    return march->leaf.is_open = !(hit->t > march->t_max);
}

/* Find the ray's next hit. After TCL_MISS or TCL_WAIT, the march is over. On TCL_WAIT the kernel must return; it is
 * run again for this item when the treelet is there, and its first search must then be along the same ray. */
TCL_INLINE tcl_status tcl_next(tcl_task *task, tcl_march *march, tcl_need need, tcl_hit *hit)
{
    tcl_search *search = &march->search;
    tcl_walk *walk = &search->walk;
    tcl_leaf *leaf = &march->leaf;
    tcl_status status;
    uint missing_link;
    hit->value = 0;
    while (true) {
        missing_link = 0;
        status = TCL_HIT;
        if (tcl_next_in_leaf(task, march, need, hit)) break;
        tcl_close_leaf(leaf);

        tcl_stop stop = tcl_find(task, march, &missing_link);
        /* A cell past the end on any axis ends the ray. So a TCL_AT_LIMIT that remains is the step limit: wait, with no link. */
        if (march->t_max != INFINITY && any(tcl_lowest_voxel(walk) > march->end)) stop = TCL_AT_END;
        status = stop == TCL_AT_LIMIT ? TCL_WAIT : TCL_MISS;
        if (stop == TCL_AT_END || stop == TCL_AT_LIMIT) break;
        if (!search->is_plain && !walk->shift) tcl_open_leaf(task, search, need, leaf);

        if (!tcl_enter(march, tcl_lowest_voxel(walk), 1 << walk->shift, hit)) {
            leaf->is_open = false; /* Its next voxel may be before t_min too. */
            continue;
        }
        if (hit->t > march->t_max && !missing_link) break;
        if (leaf->is_open) status = tcl_report_in_leaf(task, search, leaf, walk->shift, need, hit) ? TCL_HIT : TCL_MISS;
        else status = tcl_report(task, search, need, hit, &missing_link);
        hit->solid |= stop == TCL_AT_CUBE;
        if (status != TCL_MISS) break;
    }
    return tcl_conclude(task, search, status, missing_link, hit);
}

/* Find the nearest hit. It is a single voxel, even of a solid node, unless the level of detail says otherwise. */
TCL_INLINE tcl_status tcl_trace(tcl_task *task, const tcl_ray *ray, tcl_need need, tcl_hit *hit)
{
    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_march march;
    tcl_begin_march(task, ray, !ray->where, unfinished, &march);
    march.search.merges = false;
    return tcl_next(task, &march, need, hit);
}

/* Whether anything lies along the ray. It needs no values, and returns as tcl_trace does. */
TCL_INLINE tcl_status tcl_occluded(tcl_task *task, const tcl_ray *ray)
{
    tcl_hit hit;
    return tcl_trace(task, ray, TCL_NO_VALUE, &hit);
}

/* The voxel of a hit's cell that the march entered first. */
TCL_INLINE int3 tcl_entered_voxel(const tcl_march *march, const tcl_hit *hit)
{
    if (!hit->level) return hit->voxel;
    int3 entered = tcl_voxel_at(&march->path, hit->t, 0.0f) ^ march->path.flip;
    return clamp(entered, hit->voxel, hit->voxel + ((1 << 2 * hit->level) - 1));
}
