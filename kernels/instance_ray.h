/* Entering an instance: transforming a ray into its scene's tree space, and finding that scene's root. */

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

/* A copy of the task whose `scene` describes an instance's scene, so that a scene's code can search it. */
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

/* Request a missing root. A frame goes on without the instance, and an exact query waits. */
TCL_INLINE tcl_status tcl_request_root(tcl_task *inner, bool is_new)
{
    uint link = inner->instance->last.w, level = min(inner->scene.depth, TCL_MAX_DEPTH - 1);
    tcl_request_link(inner, link, level);
    if (inner->scene.approximate) return TCL_MISS;
    inner->progress.has_cursor = inner->resumed;
    tcl_wait(inner, inner->cursor, link, level, is_new);
    return TCL_WAIT;
}

#define TCL_FLOAT_EXTENT 128.0f /* Within this many voxels of a scene's middle, floats are exact to 2**-15 voxels. */

/* Transform a ray's origin into a large or distant instance, in fixed point. `rough` is the same in floats, from the
 * instance's middle. An origin beyond TCL_NEAR is first moved along the ray, up to the voxels. Returns false if the ray
 * passes far from them. */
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

/* Transform a ray into an instance, except t_min and t_max. Returns false if it passes far from the voxels. */
TCL_INLINE bool tcl_take_inside(const tcl_task *inner, const tcl_ray *ray, tcl_inner_ray *out)
{
    global const tcl_instance *instance = inner->instance;
    int3 twice_middle = instance->low.xyz + instance->last.xyz + 1;
    float3 direction = tcl_inward(instance, ray->direction);
    float3 rough = tcl_inward(instance, tcl_from_middle(instance, ray->origin));
    int exponent = (as_int(tcl_greatest(fabs(direction))) >> 23) - 127;
    out->rate = tcl_exp2(exponent);
    out->skipped = 0.0f;
    out->ray = tcl_make_ray(ray->origin, direction * tcl_exp2(-exponent));
    if (tcl_greatest(tcl_extent(instance)) <= TCL_FLOAT_EXTENT && tcl_greatest(fabs(rough)) <= TCL_NEAR)
        out->ray.origin = tcl_point_at((twice_middle >> 1) - 1, rough + (1 + 0.5f * convert_float3(twice_middle & 1)));
    else if (!tcl_enter_exactly(instance, ray, rough, twice_middle, out)) return false;

    float voxels = tcl_reciprocal(instance->width);
    float width = max(max(ray->width, ray->spread * out->skipped), ray->level ? tcl_exp2(2 * ray->level) : 0.0f);
    /* The test lets a compiler drop level of detail from a kernel whose rays have none. */
    if (ray->width > 0 || ray->spread > 0 || ray->level) {
        out->ray.level = ((as_int(clamp(width * voxels, 1.0f, 0x1p30f)) >> 23) - 127) >> 1;
        out->ray.spread = ray->spread * voxels * tcl_exp2(-exponent);
    }
    /* A world's filter starts with the offset of a tcl_filter for each kind of scene (world/selecting.py). */
    global const uint2 *words = (global const uint2 *)ray->where;
    out->ray.where = words ? (global const tcl_filter *)(words + words[tcl_model_of(inner, instance)->kind].x) : 0;
    return true;
}
