/* The first hit of a ray in a world. Each instance on the way is searched by trace.h, in its own tree space, and the
 * nearest hit wins.
 *
 * Waiting (see task.h). A ray that waits saves the instance that it is in, and the instance and time of its nearest hit
 * so far. Its next pass goes through the top-level tree in the same order, skips the instances before that one, and
 * resumes at its cursor. The nearest hit's treelets may have been evicted meanwhile, so if it is from an earlier pass
 * its instance is searched once more at the end. A ray thus needs no more treelets at once than it does in a scene.
 */

typedef enum { TCL_ANY, TCL_NEAREST, TCL_NEXT } tcl_goal; /* Any hit, the nearest, or a march's next one. */

/* The state of a search within one instance. */
typedef struct {
    tcl_march march;
    tcl_inner_ray ray;
    uint root;
    float t_out; /* Of the last hit, in the instance's time. */
} tcl_inside;

/* Whether a march reported its last hit in this instance, and so goes on from that cell. */
TCL_INLINE bool tcl_goes_on(const tcl_task *task, tcl_goal goal, int ordinal)
{
    return !TCL_ONE_INSTANCE && goal == TCL_NEXT && ordinal == task->progress.last_ordinal;
}

TCL_INLINE int3 tcl_last_cell(const tcl_waiter *progress)
{
    return (int3)(progress->last_cell[0], progress->last_cell[1], progress->last_cell[2]);
}

/* Begin to search the instance at `ordinal`, and return TCL_HIT if it may have a hit. `is_new` is false if the last pass
 * waited in this instance. `is_exact` is cleared if the root is missing. */
TCL_INLINE tcl_status tcl_enter_instance(const tcl_task *task, const tcl_ray *ray, tcl_goal goal, int ordinal, bool is_new,
                                         float t_min, float t_max, uint4 *unfinished, tcl_inside *inside, bool *is_exact)
{
    tcl_task inner = tcl_inner_task(task, ordinal);
    bool goes_on = tcl_goes_on(task, goal, ordinal);
    inner.resumed = goes_on;
    inner.cursor = goes_on ? tcl_last_cell(&task->progress) : 0;
    if (!is_new) {
        /* Reading these again saves holding them in registers through every instance. */
        global const tcl_waiter *woken = task->woken + get_global_id(0);
        inner.resumed |= woken->has_cursor;
        inner.cursor = vload3(0, woken->cursor);
    }
    if (!tcl_take_inside(&inner, ray, &inside->ray)) return TCL_MISS;
    if (!tcl_find_root(&inner)) {
        *is_exact = false;
        return tcl_request_root(&inner, is_new);
    }
    tcl_ray *own = &inside->ray.ray;
    own->t_min = tcl_inner_time(&inside->ray, goes_on ? ray->t_min : t_min);
    own->t_max = tcl_inner_time(&inside->ray, t_max * (1 + TCL_SLACK));
    inside->root = inner.scene.root;
    tcl_begin_march(&inner, own, goal != TCL_NEXT && !ray->where, unfinished, &inside->march);
    inside->march.search.is_resumed &= !is_new;          /* Coming to another instance is progress. */
    if (goal == TCL_NEXT) inside->march.t_max = FLT_MAX; /* Another instance's hit ends the search, but not the cell. */
    return TCL_HIT;
}

/* Give a hit the world's times. A march's hits start no sooner than `t_min`. Returns false if it is past the ray's end. */
TCL_INLINE bool tcl_take_outside(const tcl_ray *ray, tcl_goal goal, float t_min, tcl_inside *inside, tcl_hit *hit)
{
    hit->entered = tcl_entered_voxel(&inside->march, hit);
    inside->t_out = hit->t_out;
    hit->t = tcl_outer_time(&inside->ray, hit->t);
    hit->t_out = tcl_outer_time(&inside->ray, hit->t_out);
    if (goal == TCL_NEXT) {
        hit->t = max(hit->t, t_min);
        hit->t_out = max(hit->t, fmin(hit->t_out, ray->t_max));
    }
    return hit->t <= ray->t_max;
}

/* Find the instance's next hit, in the world's times. In a march, skip the cell that was reported last. */
TCL_INLINE tcl_status tcl_next_inside(const tcl_task *task, const tcl_ray *ray, tcl_goal goal, bool merges, int ordinal,
                                      tcl_inside *inside, tcl_need need, tcl_hit *hit)
{
    tcl_task inner = tcl_inner_task(task, ordinal);
    inner.scene.root = inside->root;
    inside->march.search.merges = merges;
    bool goes_on = tcl_goes_on(task, goal, ordinal);
    tcl_status status;
    do status = tcl_next(&inner, &inside->march, need, hit);
    while (goes_on && status == TCL_HIT && all(tcl_cursor_of(&inside->march.search, hit) == tcl_last_cell(&task->progress)));
    if (status != TCL_HIT) return status;
    hit->instance = inner.instance;
    hit->model = tcl_model_of(task, inner.instance);
    return tcl_take_outside(ray, goal, goes_on ? task->progress.last_t : ray->t_min, inside, hit) ? TCL_HIT : TCL_MISS;
}

/* Of two hits at one time, that of the instance with the lower index comes first. */
TCL_INLINE bool tcl_comes_before(const tcl_task *task, float t, int ordinal, float other_t, int other_ordinal)
{
    if (t != other_t) return t < other_t;
    return other_ordinal == TCL_NO_INSTANCE || task->instances[ordinal].index < task->instances[other_ordinal].index;
}

/* A march has reported all hits up to `last_t`. It searches from just before, so a cell that is cut short by that start
 * is known to be an old one. */
TCL_INLINE float tcl_search_start(const tcl_task *task, const tcl_ray *ray, tcl_goal goal)
{
    bool has_begun = goal == TCL_NEXT && task->progress.last_ordinal != TCL_NO_INSTANCE;
    return fmax(ray->t_min, has_begun ? task->progress.last_t * (1 - TCL_SLACK) : 0.0f);
}

/* Find the first hit, or a march's next one, in an instance that has none before `entry`. `cell` gets its cell. */
TCL_INLINE tcl_status tcl_search_instance(const tcl_task *task, const tcl_ray *ray, tcl_goal goal, bool merges, int ordinal,
                                          bool is_new, float entry, float t_max, tcl_need need, tcl_hit *hit, int3 *cell)
{
    const tcl_waiter *progress = &task->progress;
    bool has_old_hits = goal == TCL_NEXT && progress->last_ordinal != TCL_NO_INSTANCE && entry <= progress->last_t;
    float t_min = has_old_hits ? tcl_search_start(task, ray, goal) : ray->t_min;
    if (goal != TCL_NEXT && !ray->where) t_min = fmax(t_min, entry);
    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_inside inside;
    hit->steps = 0;
    hit->exact = true;
    tcl_status status = tcl_enter_instance(task, ray, goal, ordinal, is_new, t_min, t_max, unfinished, &inside, &hit->exact);
    if (status != TCL_HIT) return status;
    do status = tcl_next_inside(task, ray, goal, merges, ordinal, &inside, need, hit);
    while (status == TCL_HIT && has_old_hits && ordinal != progress->last_ordinal
           && !tcl_comes_before(task, progress->last_t, progress->last_ordinal, hit->t, ordinal));
    *cell = tcl_cursor_of(&inside.march.search, hit);
    return status == TCL_HIT && hit->t > t_max ? TCL_MISS : status;
}

TCL_INLINE void tcl_note_last_hit(tcl_waiter *progress, int ordinal, float t, int3 cell)
{
    progress->last_ordinal = ordinal;
    progress->last_t = t;
    progress->last_cell[0] = cell.x, progress->last_cell[1] = cell.y, progress->last_cell[2] = cell.z;
}

/* Search all instances. For TCL_NEXT, `task->progress` has the march's last hit, and gets the new one and its horizon. */
TCL_INLINE tcl_status tcl_search_world(tcl_task *task, const tcl_ray *ray, tcl_goal goal, bool merges, tcl_need need,
                                       tcl_hit *hit)
{
    tcl_waiter *progress = &task->progress;
    int waited_in = task->resumed ? progress->ordinal : TCL_NO_INSTANCE;
    if (!task->resumed) progress->nearest = TCL_NO_INSTANCE, progress->nearest_t = ray->t_max, progress->horizon = INFINITY;
    /* Only a march uses these. As constants they take no registers. */
    if (goal != TCL_NEXT) tcl_note_last_hit(progress, 0, 0.0f, 0), progress->horizon = 0.0f, progress->is_alone = false;
    task->resumed = false;
    hit->value = 0;
    hit->steps = 0;
    hit->exact = true;
    if (ray->t_min == INFINITY) return TCL_MISS;
    int3 cell = 0;
    if (TCL_ONE_INSTANCE) {
        bool is_new = waited_in == TCL_NO_INSTANCE;
        return tcl_search_instance(task, ray, goal, merges, 0, is_new, 0.0f, ray->t_max, need, hit, &cell);
    }

    /* Many marches end at their first hit, so only later searches look beyond the nearest one for the horizon. */
    bool looks_ahead = goal == TCL_NEXT && progress->last_ordinal != TCL_NO_INSTANCE;
    float t_min = tcl_search_start(task, ray, goal);
    global const tcl_shortlist *list = goal == TCL_NEXT ? 0 : ray->shortlist;
    TCL_TOP(top);
    tcl_begin_top(task, &top, list);
    bool has_hit = false, is_exact = true;
    /* Whether the instance to search is that of a nearest hit from an earlier pass. */
    bool is_repeat = waited_in != TCL_NO_INSTANCE && waited_in == progress->nearest;
    uint steps = 0;
    while (true) {
        float entry, t_max = looks_ahead ? fmin(progress->horizon, ray->t_max) : progress->nearest_t;
        int ordinal = is_repeat ? TCL_NO_INSTANCE : tcl_next_instance(task, &top, ray, list, t_min, t_max, &entry);
        if (ordinal == TCL_NO_INSTANCE) {
            if (has_hit || progress->nearest == TCL_NO_INSTANCE) break;
            ordinal = progress->nearest, t_max = ray->t_max, is_repeat = true;
            entry = 0.0f;
            if (goal == TCL_NEXT) entry = tcl_instance_entry(task->instances + ordinal, ray, false, 0.0f, 0.0f, t_min, t_max);
        } else if (waited_in != TCL_NO_INSTANCE && ordinal != waited_in) {
            continue; /* An earlier pass has searched it. */
        } else if (looks_ahead && entry > progress->nearest_t) {
            progress->horizon = fmin(progress->horizon, entry);
            continue;
        }
        tcl_hit own;
        int3 own_cell;
        bool is_new = ordinal != waited_in;
        tcl_status status = tcl_search_instance(task, ray, goal, merges, ordinal, is_new, entry, t_max, need, &own, &own_cell);
        waited_in = TCL_NO_INSTANCE;
        steps += own.steps;
        is_exact &= own.exact;
        if (status == TCL_WAIT) return TCL_WAIT;
        if (status == TCL_HIT) {
            /* A coarse cell may jut out of its instance's box. It ranks by the box, or the order of visits would matter. */
            float t = fmax(own.t, entry);
            if (looks_ahead && !is_repeat && progress->nearest != TCL_NO_INSTANCE)
                progress->horizon = fmin(progress->horizon, fmax(t, progress->nearest_t));
            if (is_repeat || tcl_comes_before(task, t, ordinal, progress->nearest_t, progress->nearest)) {
                *hit = own, cell = own_cell, has_hit = true;
                progress->nearest = ordinal, progress->nearest_t = t;
            }
        }
        if (is_repeat || (goal == TCL_ANY && has_hit)) break;
    }
    hit->steps = steps;
    hit->exact = is_exact;
    if (!has_hit) return TCL_MISS;
    task->instance = hit->instance = task->instances + (uint)progress->nearest;
    hit->model = tcl_model_of(task, hit->instance);
    if (goal == TCL_NEXT) {
        progress->is_alone = looks_ahead && hit->t_out < progress->horizon;
        tcl_note_last_hit(progress, progress->nearest, progress->nearest_t, cell);
    }
    return TCL_HIT;
}

TCL_INLINE tcl_status tcl_world_occluded(tcl_task *task, const tcl_ray *ray)
{
    tcl_hit hit;
    return tcl_search_world(task, ray, TCL_ANY, false, TCL_NO_VALUE, &hit);
}
