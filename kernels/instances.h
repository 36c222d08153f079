/* Rays in a world. Each instance on the way is searched by trace.h, in its own tree space, and the nearest hit wins.
 * At the end of this file the searches take the names that a scene's have.
 *
 * A ray that waits notes the instance that it is in and the nearest hit so far. Its next run goes through the top-level
 * tree in the same order, skips the instances before that one, and goes on from the cell in hand. A hit's value may be
 * evicted meanwhile, so a nearest hit from an earlier run is found once more at the end. So no ray needs more treelets
 * at once than it does in a scene.
 */

/* A ray in an instance's tree space. Its time there is (t - skipped) * rate, and the rate is a power of two. */
typedef struct {
    tcl_ray ray;
    float skipped, rate;
} tcl_inner_ray;

TCL_INLINE float tcl_inner_time(const tcl_inner_ray *inner, float t) { return (t - inner->skipped) * inner->rate; }

TCL_INLINE float tcl_outer_time(const tcl_inner_ray *inner, float t)
{
    return inner->skipped + t * as_float(0x7f000000 - as_int(inner->rate));
}

TCL_INLINE global const tcl_model *tcl_model_of(const tcl_task *task, global const tcl_instance *instance)
{
    return task->models + instance->model;
}

/* The task as it is within an instance. */
TCL_INLINE tcl_task tcl_inner_task(const tcl_task *task, int ordinal)
{
    tcl_task inner = *task;
    inner.instance = task->instances + (uint)ordinal;
    inner.value_bytes = tcl_model_of(task, inner.instance)->value_bytes;
    int4 low = inner.instance->low, last = inner.instance->last;
    inner.scene.low[0] = low.x, inner.scene.low[1] = low.y, inner.scene.low[2] = low.z;
    inner.scene.last[0] = last.x, inner.scene.last[1] = last.y, inner.scene.last[2] = last.z;
    inner.scene.depth = low.w;
    inner.progress.ordinal = ordinal;
    inner.progress.has_cursor = true;
    return inner;
}

/* Follow the directory's link to the root, as if from a node with one cell. Returns false if the root is missing. */
TCL_INLINE bool tcl_find_root(tcl_task *inner)
{
    uint link = inner->instance->last.w;
    tcl_node directory = {1, (link & inner->scene.quad_mask) << 16, 0};
    tcl_entry root;
    if (!tcl_child(inner, link, directory, 0, 0, &root)) return false;
    inner->scene.root = root.first;
    return true;
}

/* Request a missing root. A frame goes on without the instance, and other work waits. */
TCL_INLINE tcl_status tcl_request_root(tcl_task *inner, bool is_new)
{
    uint link = inner->instance->last.w, level = min(inner->scene.depth, TCL_MAX_DEPTH - 1);
    tcl_request_link(inner, link, level);
    if (inner->scene.approximate) return TCL_MISS;
    inner->progress.has_cursor = inner->resumed;
    tcl_wait(inner, inner->cursor, link, level, is_new);
    return TCL_WAIT;
}

#define TCL_FLOAT_EXTENT 128.0f /* Within so many voxels of a scene's middle, floats position a ray to 2**-15 of one. */

/* Take a ray's origin into a large or a distant instance, in fixed point. From beyond TCL_NEAR it is first moved along
 * the ray, up to the voxels. Returns false if the ray passes far from them. */
TCL_INLINE bool tcl_enter_exactly(global const tcl_instance *instance, const tcl_ray *ray, float3 rough, int3 twice_middle,
                                  tcl_inner_ray *out)
{
    long3 outer = (convert_long3(ray->origin.voxel) << TCL_FRACTION_BITS) - tcl_long3(instance->middle)
                  + convert_long3(convert_int3(ray->origin.offset * TCL_ONE));
    float3 extent = tcl_extent(instance), direction = out->ray.direction;
    if (tcl_greatest(fabs(rough) - extent) > TCL_NEAR) {
        float3 gaps = select(-rough, rough, direction < 0) - extent - 2 - TCL_SLACK * tcl_greatest(fabs(rough));
        float t = tcl_greatest(max(gaps, 0.0f) / max(fabs(direction), TCL_TINY)) / out->rate;
        float3 way = t * ray->direction;
        if (!(tcl_greatest(fabs(way)) < 0x1p30f)) return false;
        outer += tcl_fixed(way) + tcl_fixed(fma((float3)t, ray->direction, -way)); /* The product, exactly. */
        if (tcl_greatest(fabs(tcl_inward(instance, tcl_unfixed(outer))) - extent) > TCL_MAX_DISTANCE) return false;
        out->skipped = t;
    }
    /* Rounding to 24 bits of fraction keeps a point that lies on a face there, as after a quarter turn. */
    long3 from = tcl_fixed_inward(instance, outer) << max(instance->exponent, 0) >> max(-instance->exponent, 0);
    from += (convert_long3(twice_middle) << (TCL_FRACTION_BITS - 1)) + 32;
    out->ray.origin.voxel = convert_int3(from >> TCL_FRACTION_BITS);
    out->ray.origin.offset = convert_float3(convert_int3(from >> 6 & 0xffffff)) * 0x1p-24f;
    return true;
}

/* Take a ray into an instance, all but its t_min and t_max. Returns false if it passes far from the voxels. */
TCL_INLINE bool tcl_take_inside(const tcl_task *inner, const tcl_ray *ray, tcl_inner_ray *out)
{
    global const tcl_instance *instance = inner->instance;
    int3 twice_middle = instance->low.xyz + instance->last.xyz + 1;
    float3 direction = tcl_inward(instance, ray->direction);
    float3 rough = tcl_inward(instance, tcl_from_middle(instance, ray->origin));
    int exponent = (as_int(tcl_greatest(fabs(direction))) >> 23) - 127;
    out->rate = tcl_power_of_two(exponent);
    out->skipped = 0.0f;
    out->ray = tcl_make_ray(ray->origin, direction * tcl_power_of_two(-exponent));
    if (tcl_greatest(tcl_extent(instance)) <= TCL_FLOAT_EXTENT && tcl_greatest(fabs(rough)) <= TCL_NEAR)
        out->ray.origin = tcl_point_at((twice_middle >> 1) - 1, rough + (1 + 0.5f * convert_float3(twice_middle & 1)));
    else if (!tcl_enter_exactly(instance, ray, rough, twice_middle, out)) return false;

    float voxels = tcl_reciprocal(instance->width);
    float width = max(max(ray->width, ray->spread * out->skipped), ray->level ? tcl_power_of_two(2 * ray->level) : 0.0f);
    /* The test lets a compiler drop level of detail from a kernel whose rays have none. */
    if (ray->width > 0 || ray->spread > 0 || ray->level) {
        out->ray.level = ((as_int(clamp(width * voxels, 1.0f, 0x1p30f)) >> 23) - 127) >> 1;
        out->ray.spread = ray->spread * voxels * tcl_power_of_two(-exponent);
    }
    /* A world's filter starts with the ordinal of a scene's filter for each kind. */
    global const uint2 *words = (global const uint2 *)ray->where;
    out->ray.where = words ? (global const tcl_filter *)(words + words[tcl_model_of(inner, instance)->kind].x) : 0;
    return true;
}

typedef enum { TCL_ANY, TCL_NEAREST, TCL_NEXT } tcl_goal; /* The last is a march's next hit. */

/* The search of one instance. */
typedef struct {
    tcl_march march;
    tcl_inner_ray ray;
    uint root;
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

/* Begin to search the instance at `ordinal`, and return TCL_HIT if there may be one. `is_new` is false if the last run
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
    hit->entered = tcl_entered_voxel(&inside->march, hit);
    hit->instance = inner.instance;
    hit->model = tcl_model_of(task, inner.instance);
    hit->t = tcl_outer_time(&inside->ray, hit->t);
    hit->t_out = tcl_outer_time(&inside->ray, hit->t_out);
    if (goal == TCL_NEXT) {
        hit->t = max(hit->t, goes_on ? task->progress.last_t : ray->t_min);
        hit->t_out = max(hit->t, fmin(hit->t_out, ray->t_max));
    }
    return hit->t <= ray->t_max ? TCL_HIT : TCL_MISS;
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
    if (goal != TCL_NEXT) tcl_note_last_hit(progress, 0, 0.0f, 0), progress->horizon = 0.0f, progress->is_alone = false;
    task->resumed = false;
    hit->value = 0;
    hit->steps = 0;
    hit->exact = true;
    if (ray->t_min == INFINITY) return TCL_MISS;
    int3 cell = 0;
    if (TCL_ONE_INSTANCE)
        return tcl_search_instance(task, ray, goal, merges, 0, waited_in == TCL_NO_INSTANCE, 0.0f, ray->t_max, need, hit, &cell);

    /* Many marches end at their first hit, so only later searches look beyond the nearest one for the horizon. */
    bool looks_ahead = goal == TCL_NEXT && progress->last_ordinal != TCL_NO_INSTANCE;
    float t_min = tcl_search_start(task, ray, goal);
    global const tcl_shortlist *list = goal == TCL_NEXT ? 0 : ray->shortlist;
    TCL_TOP(top);
    tcl_begin_top(task, &top, list);
    bool has_hit = false, is_exact = true;
    bool is_repeat = waited_in != TCL_NO_INSTANCE && waited_in == progress->nearest;
    uint steps = 0;
    while (true) {
        float entry, t_max = looks_ahead ? fmin(progress->horizon, ray->t_max) : progress->nearest_t;
        int ordinal = is_repeat ? TCL_NO_INSTANCE : tcl_next_instance(task, &top, ray, list, t_min, t_max, &entry);
        if (ordinal == TCL_NO_INSTANCE) {
            if (has_hit || progress->nearest == TCL_NO_INSTANCE) break;
            ordinal = progress->nearest, t_max = ray->t_max, is_repeat = true;
            entry = goal == TCL_NEXT ? tcl_instance_entry(task->instances + ordinal, ray, false, 0.0f, 0.0f, t_min, t_max) : 0.0f;
        } else if (waited_in != TCL_NO_INSTANCE && ordinal != waited_in) {
            continue;
        } else if (looks_ahead && entry > progress->nearest_t) {
            progress->horizon = fmin(progress->horizon, entry);
            continue;
        }
        tcl_hit own;
        int3 own_cell;
        tcl_status status = tcl_search_instance(task, ray, goal, merges, ordinal, ordinal != waited_in, entry, t_max, need, &own, &own_cell);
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

/* A march takes turns between two ways of finding its next hit. A search of all instances gives one hit, and a horizon:
 * a time before which no other instance has one. Up to there the march is alone, and goes on in that instance as it
 * would in a scene. Only where the voxels of instances overlap does each hit take a search. */
typedef struct {
    tcl_ray ray;
    tcl_waiter progress; /* A copy, so that the kernel can trace other rays between two hits. */
    tcl_inside inside;
    uint4 *unfinished;
    struct { bool merges; } search;
    tcl_status start; /* What entering the instance gave. */
    bool is_plain, is_exact;
} tcl_world_march;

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
    march->ray = *ray;
    march->unfinished = unfinished;
    march->is_plain = is_plain;
    march->is_exact = march->search.merges = true;
    if (is_plain) return;
    march->progress = task->progress;
    if (!task->resumed) march->progress.last_ordinal = TCL_NO_INSTANCE, march->progress.is_alone = false;
    march->start = TCL_MISS;
    if (TCL_ONE_INSTANCE && ray->t_min != INFINITY) tcl_go_on_alone(task, march);
}

TCL_INLINE tcl_status tcl_world_next(tcl_task *task, tcl_world_march *march, tcl_need need, tcl_hit *hit)
{
    const tcl_ray *ray = &march->ray;
    bool merges = march->search.merges;
    if (march->is_plain) return tcl_search_world(task, ray, TCL_NEAREST, merges, need, hit);
    tcl_waiter *progress = &task->progress;
    *progress = march->progress;
    tcl_status status = TCL_MISS;
    hit->value = 0;
    hit->steps = 0;
    hit->exact = true;
    if (TCL_ONE_INSTANCE) {
        status = march->start == TCL_HIT ? tcl_next_inside(task, ray, TCL_NEXT, merges, 0, &march->inside, need, hit) : march->start;
    } else {
        if (progress->is_alone) {
            if (march->start == TCL_MISS) tcl_go_on_alone(task, march);
            status = march->start;
            if (status == TCL_HIT) status = tcl_next_inside(task, ray, TCL_NEXT, merges, progress->last_ordinal, &march->inside, need, hit);
            march->is_exact &= hit->exact;
            if (status == TCL_HIT && hit->t < progress->horizon) {
                task->instance = hit->instance;
                tcl_note_last_hit(progress, progress->last_ordinal, hit->t, tcl_cursor_of(&march->inside.march.search, hit));
            } else if (status != TCL_WAIT && progress->horizon != INFINITY) {
                progress->is_alone = false;
                progress->last_t = as_float(as_int(progress->horizon) - 1);
            }
        }
        if (!progress->is_alone) {
            status = tcl_search_world(task, ray, TCL_NEXT, merges, need, hit);
            /* Overwriting the last instance's march frees its registers for that search. */
            tcl_inside none = {0};
            march->inside = none, march->start = TCL_MISS;
        }
    }
    march->progress = *progress;
    hit->exact = march->is_exact &= hit->exact;
    return status;
}

/* A beam goes into up to TCL_BEAM_INSTANCES instances of at least this depth. It stops at the boxes of all others. */
#define TCL_BEAM_INSTANCES 3
#define TCL_BEAM_DEPTH 4

/* tcl_beam within one instance. Returns 0 if it can't tell. */
TCL_INLINE float tcl_instance_beam(const tcl_task *task, int ordinal, const tcl_ray *middle, float3 width, float3 opening)
{
    tcl_task inner = tcl_inner_task(task, ordinal);
    tcl_inner_ray own;
    if (!tcl_take_inside(&inner, middle, &own) || own.skipped || !tcl_find_root(&inner)) return 0.0f;
    width = tcl_inward_bound(inner.instance, width) * (1 + TCL_SLACK);
    opening = tcl_inward_bound(inner.instance, opening) * ((1 + TCL_SLACK) / own.rate);
    return tcl_outer_time(&own, tcl_beam(&inner, &own.ray, width, opening));
}

/* As tcl_beam. Unless `list` is null, also fill it in for the beam's rays. */
TCL_INLINE float tcl_listing_beam(tcl_task *task, const tcl_ray *middle, float3 width, float3 opening,
                                  global tcl_shortlist *list)
{
    if (TCL_ONE_INSTANCE) return tcl_instance_beam(task, 0, middle, width, opening);
    float3 wider = opening + TCL_SLACK * tcl_greatest(fabs(middle->direction));
    tcl_sweep sweep = tcl_beam_sweep(tcl_rounded(middle->origin), middle->direction, width, wider);

    /* Insertion-sort the instances by their entry times. The one after the shortlist tells how far that list holds. */
    tcl_candidate nearest[TCL_SHORTLIST_LENGTH + 1];
    for (int index = 0; index <= TCL_SHORTLIST_LENGTH; index++) nearest[index] = (int2)(0, as_int(INFINITY));
    float beyond = INFINITY;
    TCL_TOP(top);
    tcl_push_root(task, &top);
    /* Times equal to `beyond` are cut off too, or a beam from inside many boxes would visit them all. */
    while (beyond > 0 && top.stack_count && tcl_refill(task, &top, &sweep, 0.0f, beyond)) {
        while (top.head < top.tail) {
            tcl_candidate found = (int2)(~top.queue[top.head++], 0);
            if (found.x == (int)TCL_EMPTY_WORLD) continue;
            found.y = as_int(tcl_instance_entry(task->instances + ~found.x, middle, true, width, wider, 0.0f, beyond));
            for (int index = 0; index <= TCL_SHORTLIST_LENGTH; index++) {
                tcl_candidate other = nearest[index];
                if (tcl_time_of(found) < tcl_time_of(other)) nearest[index] = found, found = other;
            }
            beyond = tcl_time_of(nearest[TCL_SHORTLIST_LENGTH]);
        }
    }
    for (int index = 0; index < TCL_SHORTLIST_LENGTH; index++) top.stack[index] = nearest[index];

    float start = beyond;
    int count = 0;
    for (int index = 0, entered = 0; index < TCL_SHORTLIST_LENGTH; index++) {
        tcl_candidate found = top.stack[index];
        float entry = tcl_time_of(found);
        if (entry == INFINITY) continue;
        if (task->instances[~found.x].low.w >= TCL_BEAM_DEPTH && entered++ < TCL_BEAM_INSTANCES)
            entry = fmax(entry, tcl_instance_beam(task, ~found.x, middle, width, opening));
        if (list && entry != INFINITY) list->rows[count++] = (int2)(found.x, as_int(entry));
        start = fmin(start, entry);
    }
    for (; list && count <= TCL_SHORTLIST_LENGTH; count++) list->rows[count] = (int2)(0, as_int(beyond));
    return start;
}

TCL_INLINE tcl_status tcl_world_occluded(tcl_task *task, const tcl_ray *ray)
{
    tcl_hit hit;
    return tcl_search_world(task, ray, TCL_ANY, false, TCL_NO_VALUE, &hit);
}

/* For an attribute that another scene has as float64: the bits of a number in that type. */
TCL_INLINE ulong tcl_whole_as_double(ulong size, bool is_negative)
{
    return size ? tcl_integer_to_double(size, 0) | (ulong)is_negative << 63 : 0;
}

TCL_INLINE ulong tcl_float_as_double(float value)
{
    return isnan(value) ? TCL_DOUBLE_INFINITY | 1UL << 51 : tcl_to_double(fabs(value), 0) | (ulong)(value < 0) << 63;
}

#define tcl_march tcl_world_march
#define tcl_begin_march tcl_begin_world_march
#define tcl_entered_voxel(march, hit) (hit)->entered
#define tcl_next tcl_world_next
#define tcl_next_in_leaf(task, march, need, hit) false
#define tcl_trace(task, ray, need, hit) tcl_search_world(task, ray, TCL_NEAREST, false, need, hit)
#define tcl_occluded tcl_world_occluded
#define tcl_beam(task, middle, width, opening) tcl_listing_beam(task, middle, width, opening, 0)
#define tcl_voxel_index(task, voxel) (convert_long3(voxel) + tcl_long3(tcl_model_of(task, (task)->instance)->index))
/* These go by the voxels of one grid. */
#define tcl_lookup tcl_lookup_takes_a_scene_and_not_a_world
#define tcl_begin_visit TCL_VISIT_takes_a_scene_and_not_a_world
