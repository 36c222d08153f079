/* All hits of a ray in a world, in order. A march alternates between two ways of finding its next hit:
 *
 * - A search of all instances gives one hit, and a *horizon*: a time before which no other instance has one.
 * - Up to the horizon the march is *alone* in that hit's instance, and goes on as it would in a scene.
 *
 *     instance A   |a|a|a|a|a|a|a|a|
 *     instance B                |b|b|b|b|b|b|         S: found by a search    -: found alone
 *                   S S - - - - SSSSS - - -
 *                               ^ the horizon of A's second hit
 *
 * So only where the voxels of instances interleave does each take a search. With one instance a march is always alone.
 */

typedef struct {
    tcl_ray ray;
    tcl_waiter progress; /* A copy, so that the kernel can trace other rays between two hits. */
    tcl_inside inside;
    uint4 *unfinished;
    struct { bool merges; } search;
    tcl_status start; /* What entering the instance returned; TCL_MISS until then. */
    bool is_plain, is_exact;
} tcl_world_march;

/* These copy member by member. After a few assignments of whole structs NVIDIA's compiler leaves the march in memory
 * instead of registers, and it takes four times as long. */
TCL_INLINE void tcl_copy_ray(tcl_ray *to, const tcl_ray *from)
{
    to->origin.voxel = from->origin.voxel, to->origin.offset = from->origin.offset, to->direction = from->direction;
    to->t_min = from->t_min, to->t_max = from->t_max;
    to->level = from->level, to->spread = from->spread, to->width = from->width;
    to->where = from->where, to->shortlist = from->shortlist;
}

TCL_INLINE void tcl_copy_march_progress(tcl_waiter *to, const tcl_waiter *from)
{
    tcl_note_last_hit(to, from->last_ordinal, from->last_t, tcl_last_cell(from));
    to->horizon = from->horizon, to->is_alone = from->is_alone;
}

/* Enter the instance of the last hit, at that hit or, after a wait, at the cursor. */
TCL_INLINE void tcl_go_on_alone(tcl_task *task, tcl_world_march *march)
{
    const tcl_waiter *progress = &task->progress;
    const tcl_ray *ray = &march->ray;
    int ordinal = TCL_ONE_INSTANCE ? 0 : progress->last_ordinal;
    float t_max = TCL_ONE_INSTANCE ? ray->t_max : fmin(progress->horizon, ray->t_max);
    march->start = tcl_enter_instance(task, ray, TCL_NEXT, ordinal, !task->resumed, ray->t_min, t_max, march->unfinished,
                                      &march->inside, &march->is_exact);
    task->resumed = false;
}

TCL_INLINE void tcl_begin_world_march(tcl_task *task, const tcl_ray *ray, bool is_plain, uint4 *unfinished,
                                      tcl_world_march *march)
{
    tcl_copy_ray(&march->ray, ray);
    march->unfinished = unfinished;
    march->is_plain = is_plain;
    march->is_exact = march->search.merges = true;
    if (is_plain) return;
    tcl_copy_march_progress(&march->progress, &task->progress);
    if (!task->resumed) march->progress.last_ordinal = TCL_NO_INSTANCE, march->progress.is_alone = false;
    march->start = TCL_MISS;
    if (TCL_ONE_INSTANCE && ray->t_min != INFINITY) tcl_go_on_alone(task, march);
}

/* Note a hit that was found alone, and return true, if it lies before the horizon. Otherwise the march needs a search. */
TCL_INLINE bool tcl_stays_alone(tcl_waiter *progress, const tcl_inside *inside, bool is_hit, const tcl_hit *hit)
{
    if (is_hit && hit->t < progress->horizon) {
        tcl_note_last_hit(progress, progress->last_ordinal, hit->t, tcl_cursor_of(&inside->march.search, hit));
        return true;
    }
    if (progress->horizon != INFINITY) {
        /* All hits before the horizon are reported, so search on from the float just below it. */
        progress->is_alone = false;
        progress->last_t = as_float(as_int(progress->horizon) - 1);
    }
    return false;
}

TCL_INLINE tcl_status tcl_world_next(tcl_task *task, tcl_world_march *march, tcl_need need, tcl_hit *hit)
{
    const tcl_ray *ray = &march->ray;
    bool merges = march->search.merges;
    if (march->is_plain) return tcl_search_world(task, ray, TCL_NEAREST, merges, need, hit);
    tcl_waiter *progress = &task->progress;
    tcl_copy_march_progress(progress, &march->progress);
    tcl_status status = TCL_MISS;
    hit->value = 0;
    hit->steps = 0;
    hit->exact = true;
    if (TCL_ONE_INSTANCE) {
        status = march->start;
        if (status == TCL_HIT) status = tcl_next_inside(task, ray, TCL_NEXT, merges, 0, &march->inside, need, hit);
    } else {
        if (progress->is_alone) {
            if (march->start == TCL_MISS) tcl_go_on_alone(task, march);
            status = march->start;
            if (status == TCL_HIT)
                status = tcl_next_inside(task, ray, TCL_NEXT, merges, progress->last_ordinal, &march->inside, need, hit);
            march->is_exact &= hit->exact;
            if (status == TCL_HIT) task->instance = hit->instance;
            if (status != TCL_WAIT) tcl_stays_alone(progress, &march->inside, status == TCL_HIT, hit);
        }
        if (!progress->is_alone) {
            status = tcl_search_world(task, ray, TCL_NEXT, merges, need, hit);
            march->start = TCL_MISS;
        }
    }
    tcl_copy_march_progress(&march->progress, progress);
    hit->exact = march->is_exact &= hit->exact;
    return status;
}

/* As tcl_next_in_leaf, while the march is alone. */
TCL_INLINE bool tcl_world_next_in_leaf(tcl_task *task, tcl_world_march *march, tcl_need need, tcl_hit *hit)
{
    if (march->is_plain || march->start != TCL_HIT) return false;
    tcl_inside *inside = &march->inside;
    tcl_task inner = tcl_inner_task(task, TCL_ONE_INSTANCE ? 0 : march->progress.last_ordinal);
    hit->t_out = inside->t_out;
    if (!tcl_next_in_leaf(&inner, &inside->march, need, hit)) return false;
    float t_min = TCL_ONE_INSTANCE ? march->ray.t_min : march->progress.last_t;
    if (!tcl_take_outside(&march->ray, TCL_NEXT, t_min, inside, hit)) return false;
    return TCL_ONE_INSTANCE || tcl_stays_alone(&march->progress, inside, true, hit);
}
