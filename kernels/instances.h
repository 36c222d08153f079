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
TCL_INLINE tcl_task tcl_inner_task(const tcl_task *task, global const tcl_instance *instance)
{
    global const tcl_model *model = tcl_model_of(task, instance);
    tcl_task inner = *task;
    inner.instance = instance;
    inner.value_bytes = model->value_bytes;
    inner.scene.depth = model->depth;
    inner.scene.low[0] = model->low[0], inner.scene.low[1] = model->low[1], inner.scene.low[2] = model->low[2];
    inner.scene.last[0] = model->last[0], inner.scene.last[1] = model->last[1], inner.scene.last[2] = model->last[2];
    return inner;
}

/* Follow the directory's link to the root, as if from a node with one cell. Returns false if the root is missing. */
TCL_INLINE bool tcl_find_root(tcl_task *inner)
{
    uint link = tcl_model_of(inner, inner->instance)->link;
    tcl_node directory = {1, (link & inner->scene.quad_mask) << 16, 0};
    tcl_entry root;
    if (!tcl_child(inner, link, directory, 0, 0, &root)) return false;
    inner->scene.root = root.first;
    return true;
}

/* Request a missing root. A frame goes on without the instance, and other work waits. */
TCL_INLINE tcl_status tcl_request_root(tcl_task *inner, bool is_new)
{
    uint link = tcl_model_of(inner, inner->instance)->link, level = min(inner->scene.depth, TCL_MAX_DEPTH - 1);
    tcl_request_link(inner, link, level);
    if (inner->scene.approximate) return TCL_MISS;
    inner->progress.has_cursor = inner->resumed;
    tcl_wait(inner, inner->cursor, link, level, is_new);
    return TCL_WAIT;
}

#define TCL_FLOAT_EXTENT 128.0f /* Within so many voxels of a scene's middle, floats place a ray to 2**-15 of one. */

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
    int3 twice_middle = (int3)(inner->scene.low[0], inner->scene.low[1], inner->scene.low[2]) + 1
                        + (int3)(inner->scene.last[0], inner->scene.last[1], inner->scene.last[2]);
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
    out->ray.level = ((as_int(clamp(width * voxels, 1.0f, 0x1p30f)) >> 23) - 127) >> 1;
    out->ray.spread = ray->spread * voxels * tcl_power_of_two(-exponent);
    /* A world's filter starts with the position of a scene's filter for each kind. */
    global const uint2 *words = (global const uint2 *)ray->where;
    out->ray.where = words ? (global const tcl_filter *)(words + words[tcl_model_of(inner, instance)->kind].x) : 0;
    return true;
}

/* Give a hit the world's times, and its instance. */
TCL_INLINE void tcl_take_outside(const tcl_task *inner, const tcl_inner_ray *ray, const tcl_march *march, tcl_hit *hit)
{
    hit->entered = tcl_entered_voxel(march, hit);
    hit->t = tcl_outer_time(ray, hit->t);
    hit->t_out = tcl_outer_time(ray, hit->t_out);
    hit->instance = inner->instance;
    hit->model = tcl_model_of(inner, inner->instance);
}

typedef enum { TCL_ANY, TCL_NEAREST, TCL_NEXT } tcl_goal; /* The last is a march's next hit. */

/* Of two hits at one time, that of the instance with the lower index comes first. */
TCL_INLINE bool tcl_comes_before(const tcl_task *task, float t, int ordinal, float other_t, int other_ordinal)
{
    if (t != other_t) return t < other_t;
    return other_ordinal == TCL_NO_INSTANCE || task->instances[ordinal].index < task->instances[other_ordinal].index;
}

/* Find the first hit in the instance at `ordinal`, up to `t_max`. For TCL_NEXT that is the first after the march's last
 * one, and `cursor` is set to its cell. `is_new` is false if the last run waited in this instance. */
TCL_INLINE tcl_status tcl_search_instance(const tcl_task *task, const tcl_ray *ray, tcl_goal goal, bool merges, int ordinal,
                                          bool is_new, float t_min, float t_max, tcl_need need, tcl_hit *hit, int3 *cursor)
{
    const tcl_waiter *progress = &task->progress;
    tcl_task inner = tcl_inner_task(task, task->instances + ordinal);
    bool goes_on = goal == TCL_NEXT && ordinal == progress->last_ordinal;
    int3 last = (int3)(progress->last_cell[0], progress->last_cell[1], progress->last_cell[2]);
    inner.resumed = goes_on || (!is_new && progress->has_cursor);
    inner.cursor = is_new ? last : task->cursor;
    inner.progress.ordinal = ordinal;
    inner.progress.has_cursor = true;
    hit->steps = 0;
    hit->exact = true;
    tcl_inner_ray own;
    if (!tcl_take_inside(&inner, ray, &own)) return TCL_MISS;
    if (!tcl_find_root(&inner)) {
        hit->exact = false;
        return tcl_request_root(&inner, is_new);
    }
    own.ray.t_min = tcl_inner_time(&own, goes_on ? ray->t_min : t_min);
    own.ray.t_max = tcl_inner_time(&own, t_max * (1 + TCL_SLACK));

    uint4 unfinished[TCL_MAX_DEPTH];
    tcl_march march;
    tcl_begin_march(&inner, &own.ray, goal != TCL_NEXT && !ray->where, unfinished, &march);
    march.search.merges = merges;
    march.search.is_resumed &= !is_new;          /* Coming to another instance is progress. */
    if (goal == TCL_NEXT) march.t_max = FLT_MAX; /* Another instance's hit ends the search, but not the cell. */
    while (true) {
        tcl_status status = tcl_next(&inner, &march, need, hit);
        if (status != TCL_HIT) return status;
        tcl_take_outside(&inner, &own, &march, hit);
        if (goal != TCL_NEXT) return hit->t <= t_max ? TCL_HIT : TCL_MISS;
        *cursor = tcl_lowest_voxel(&march.search.walk);
        hit->t = max(hit->t, goes_on ? progress->last_t : ray->t_min);
        hit->t_out = max(hit->t, fmin(hit->t_out, ray->t_max));
        if (hit->t > t_max) return TCL_MISS;
        if (goes_on ? any(*cursor != last) : progress->last_ordinal == TCL_NO_INSTANCE
                                                 || tcl_comes_before(task, progress->last_t, progress->last_ordinal, hit->t, ordinal))
            return TCL_HIT;
    }
}

/* Search all instances. For TCL_NEXT, `task->progress` has the march's last hit, and gets the new one. */
TCL_INLINE tcl_status tcl_search_world(tcl_task *task, const tcl_ray *ray, tcl_goal goal, bool merges, tcl_need need,
                                       tcl_hit *hit)
{
    tcl_waiter *progress = &task->progress;
    int waited_in = task->resumed ? progress->ordinal : TCL_NO_INSTANCE;
    if (!task->resumed) progress->nearest = TCL_NO_INSTANCE, progress->nearest_t = ray->t_max;
    task->resumed = false;
    hit->value = 0;
    hit->steps = 0;
    hit->exact = true;
    if (ray->t_min == INFINITY) return TCL_MISS;
    int3 cursor = 0;
    if (TCL_ONE_INSTANCE)
        return tcl_search_instance(task, ray, goal, merges, 0, waited_in == TCL_NO_INSTANCE, ray->t_min, ray->t_max, need, hit, &cursor);

    /* A cell that starts before this time is cut there, and so is known to come before the march's last hit. */
    float t_min = ray->t_min;
    if (goal == TCL_NEXT && progress->last_ordinal != TCL_NO_INSTANCE) t_min = max(t_min, progress->last_t * (1 - TCL_SLACK));
    int2 pending[TCL_TOP_DEPTH];
    tcl_top top;
    tcl_begin_top(task, ray, (float3)0.0f, (float3)0.0f, pending, &top);
    bool has_hit = false, is_exact = true;
    bool is_last = waited_in != TCL_NO_INSTANCE && waited_in == progress->nearest;
    uint steps = 0;
    while (true) {
        float entry;
        int ordinal = is_last ? TCL_NO_INSTANCE : tcl_next_instance(task, &top, ray, false, t_min, progress->nearest_t, &entry);
        if (ordinal == TCL_NO_INSTANCE) {
            if (has_hit || progress->nearest == TCL_NO_INSTANCE) break;
            ordinal = progress->nearest;
            is_last = true;
        } else if (waited_in != TCL_NO_INSTANCE && ordinal != waited_in) {
            continue;
        }
        tcl_hit own;
        int3 cell = 0;
        tcl_status status = tcl_search_instance(task, ray, goal, merges, ordinal, ordinal != waited_in, t_min,
                                                is_last ? ray->t_max : progress->nearest_t, need, &own, &cell);
        waited_in = TCL_NO_INSTANCE;
        steps += own.steps;
        is_exact &= own.exact;
        if (status == TCL_WAIT) return TCL_WAIT;
        if (status == TCL_HIT && (is_last || tcl_comes_before(task, own.t, ordinal, progress->nearest_t, progress->nearest))) {
            *hit = own;
            cursor = cell;
            has_hit = true;
            progress->nearest = ordinal;
            progress->nearest_t = own.t;
        }
        if (is_last || (goal == TCL_ANY && has_hit)) break;
    }
    hit->steps = steps;
    hit->exact = is_exact;
    if (!has_hit) return TCL_MISS;
    task->instance = hit->instance;
    if (goal == TCL_NEXT) {
        progress->last_ordinal = progress->nearest;
        progress->last_t = hit->t;
        progress->last_cell[0] = cursor.x, progress->last_cell[1] = cursor.y, progress->last_cell[2] = cursor.z;
    }
    return TCL_HIT;
}

#if TCL_ONE_INSTANCE

/* With no other instance to take turns with, a march is that of the scene. */
typedef struct {
    tcl_march inner;
    tcl_inner_ray ray;
    float t_min, t_max;
    uint root;
    struct { bool merges; } search;
    tcl_status start;
    bool is_exact;
} tcl_world_march;

TCL_INLINE void tcl_begin_world_march(tcl_task *task, const tcl_ray *ray, bool is_plain, uint4 *unfinished,
                                      tcl_world_march *march)
{
    march->search.merges = true;
    bool is_new = !task->resumed;
    tcl_task inner = tcl_inner_task(task, task->instances);
    inner.resumed = !is_new && task->progress.has_cursor;
    task->resumed = false;
    march->start = tcl_take_inside(&inner, ray, &march->ray) ? TCL_HIT : TCL_MISS;
    march->is_exact = march->start == TCL_MISS || tcl_find_root(&inner);
    if (!march->is_exact) march->start = tcl_request_root(&inner, is_new);
    if (march->start != TCL_HIT) return;
    march->root = inner.scene.root;
    march->t_min = ray->t_min, march->t_max = ray->t_max;
    march->ray.ray.t_min = tcl_inner_time(&march->ray, ray->t_min);
    march->ray.ray.t_max = tcl_inner_time(&march->ray, ray->t_max);
    tcl_begin_march(&inner, &march->ray.ray, is_plain, unfinished, &march->inner);
}

TCL_INLINE tcl_status tcl_world_next(tcl_task *task, tcl_world_march *march, tcl_need need, tcl_hit *hit)
{
    hit->value = 0;
    hit->steps = 0;
    hit->exact = march->is_exact;
    if (march->start != TCL_HIT) return march->start;
    tcl_task inner = tcl_inner_task(task, task->instances);
    inner.scene.root = march->root;
    inner.progress.has_cursor = true;
    march->inner.search.merges = march->search.merges;
    tcl_status status = tcl_next(&inner, &march->inner, need, hit);
    if (status != TCL_HIT) return status;
    tcl_take_outside(&inner, &march->ray, &march->inner, hit);
    hit->t = fmin(max(hit->t, march->t_min), march->t_max);
    hit->t_out = max(hit->t, fmin(hit->t_out, march->t_max));
    return TCL_HIT;
}

#else

/* Instances may overlap, so each hit of a march takes a search of the world, from the hit before. */
typedef struct {
    tcl_ray ray;
    tcl_waiter progress;
    struct { bool merges; } search;
    bool is_plain, is_exact;
} tcl_world_march;

TCL_INLINE void tcl_begin_world_march(tcl_task *task, const tcl_ray *ray, bool is_plain, uint4 *unfinished,
                                      tcl_world_march *march)
{
    march->search.merges = true;
    march->ray = *ray;
    march->is_plain = is_plain;
    march->progress = task->progress;
    march->is_exact = true;
    if (!task->resumed) march->progress.last_ordinal = TCL_NO_INSTANCE;
}

TCL_INLINE tcl_status tcl_world_next(tcl_task *task, tcl_world_march *march, tcl_need need, tcl_hit *hit)
{
    task->progress = march->progress;
    tcl_status status = tcl_search_world(task, &march->ray, march->is_plain ? TCL_NEAREST : TCL_NEXT, march->search.merges, need, hit);
    march->progress = task->progress;
    hit->exact = march->is_exact &= hit->exact;
    return status;
}

#endif

#define TCL_BEAM_INSTANCES 3 /* A beam goes into so many instances, and stops at the boxes of any others. */

TCL_INLINE float tcl_world_beam(tcl_task *task, const tcl_ray *middle, float3 width, float3 opening)
{
    int2 pending[TCL_TOP_DEPTH];
    tcl_top top;
    tcl_begin_top(task, middle, width, opening + TCL_SLACK * tcl_greatest(fabs(middle->direction)), pending, &top);
    float nearest = INFINITY, entry;
    for (int entered = 0, ordinal; (ordinal = tcl_next_instance(task, &top, middle, true, 0.0f, nearest, &entry)) != TCL_NO_INSTANCE;) {
        tcl_task inner = tcl_inner_task(task, task->instances + ordinal);
        tcl_inner_ray own;
        bool is_worth_it = entered < TCL_BEAM_INSTANCES && (TCL_ONE_INSTANCE || inner.scene.depth > 3);
        if (is_worth_it && tcl_take_inside(&inner, middle, &own) && !own.skipped && tcl_find_root(&inner)) {
            float3 own_width = tcl_inward_bound(inner.instance, width) * (1 + TCL_SLACK);
            float3 own_opening = tcl_inward_bound(inner.instance, opening) * ((1 + TCL_SLACK) / own.rate);
            entry = fmax(entry, tcl_outer_time(&own, tcl_beam(&inner, &own.ray, own_width, own_opening)));
            entered++;
        }
        nearest = fmin(nearest, entry);
        if (TCL_ONE_INSTANCE) break;
    }
    return nearest;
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
#define tcl_beam tcl_world_beam
#define tcl_voxel_index(task, voxel) (convert_long3(voxel) + tcl_long3(tcl_model_of(task, (task)->instance)->index))
/* These go by the voxels of one grid. */
#define tcl_lookup tcl_lookup_takes_a_scene_and_not_a_world
#define tcl_begin_visit TCL_VISIT_takes_a_scene_and_not_a_world
