/* Traversal of a world's top-level tree, which top_tree.cl builds. It yields the instances whose boxes a ray meets,
 * roughly front to back. The order doesn't depend on `t_max`, so a ray that has waited finds its way in it again.
 */

#define TCL_NO_INSTANCE (-1) /* As an instance's ordinal. */
#define TCL_TOP_STACK 192 /* A level pushes up to three children, and uses at least one bit of the 64-bit keys. */
#define TCL_TOP_QUEUE 8   /* The most instances that a ray collects before it searches them, */
#define TCL_TOP_ENOUGH 2  /* and how many it needs to stop collecting. */

/* A ray, or a box that moves and grows as in beam.h, with a high and a low face on each axis. A ray uses only the high. */
typedef struct {
    bool is_beam;
    float3 high_inverse, low_inverse; /* 1 / speed of each face. */
    float3 high_time, low_time;       /* position / speed. */
} tcl_sweep;

TCL_INLINE float3 tcl_inverse_speeds(float3 speed)
{
    return tcl_reciprocals(copysign(max(fabs(speed), max(0x1p-40f * tcl_greatest(fabs(speed)), TCL_TINY)), speed));
}

TCL_INLINE tcl_sweep tcl_ray_sweep(float3 origin, float3 direction)
{
    float3 inverse = tcl_inverse_speeds(direction);
    tcl_sweep sweep = {false, inverse, inverse, origin * inverse, origin * inverse};
    return sweep;
}

TCL_INLINE tcl_sweep tcl_beam_sweep(float3 origin, float3 direction, float3 width, float3 opening)
{
    tcl_sweep high = tcl_ray_sweep(origin + width, direction + opening);
    tcl_sweep low = tcl_ray_sweep(origin - width, direction - opening);
    tcl_sweep sweep = {true, high.high_inverse, low.high_inverse, high.high_time, low.high_time};
    return sweep;
}

/* The slab test: a lower bound on when a sweep touches a box, or INFINITY if it doesn't between `t_min` >= 0 and `t_max`.
 *
 * Rounding moves a face by a share of its own coordinate, which the box's extent allows for, and by a share of its
 * distance from the origin, which is the same share of its time. */
TCL_INLINE float tcl_entry_time(const tcl_sweep *sweep, float3 middle, float3 extent, float t_min, float t_max)
{
    float3 center = middle * sweep->high_inverse - sweep->high_time;
    float3 first = center - extent * fabs(sweep->high_inverse), last = center + extent * fabs(sweep->high_inverse);
    if (sweep->is_beam) {
        float3 high = center - extent * sweep->high_inverse, low = (middle + extent) * sweep->low_inverse - sweep->low_time;
        int3 rises = sweep->high_inverse > 0, falls = sweep->low_inverse < 0;
        first = max(select((float3)0.0f, high, rises), select((float3)0.0f, low, falls));
        last = min(select(high, (float3)FLT_MAX, rises), select(low, (float3)FLT_MAX, falls));
    }
    float entry = fmax(tcl_greatest(first), t_min) * (1 - 2 * TCL_SLACK);
    return entry <= fmin(tcl_least(last), t_max) ? entry : INFINITY;
}

/* The same for an instance's own box. If the instance is rotated, that is much smaller than its box in the tree. */
TCL_INLINE float tcl_instance_entry(global const tcl_instance *instance, const tcl_ray *ray, bool is_beam, float3 width,
                                    float3 opening, float t_min, float t_max)
{
    float3 outer = tcl_from_middle(instance, ray->origin);
    float3 origin = tcl_inward(instance, outer), direction = tcl_inward(instance, ray->direction);
    float3 extent = tcl_extent(instance) + TCL_SLACK * instance->middle_offset.w * tcl_greatest(fabs(outer));
    tcl_sweep sweep = tcl_ray_sweep(origin, direction);
    if (is_beam)
        sweep = tcl_beam_sweep(origin, direction, tcl_inward_bound(instance, width), tcl_inward_bound(instance, opening));
    return tcl_entry_time(&sweep, (float3)0.0f, extent, t_min, t_max);
}

TCL_INLINE float3 tcl_rounded(tcl_point point) { return convert_float3(point.voxel) + point.offset; }

/* `x` is a node's number, or the complement of an instance's ordinal. `y` has the bits of its entry time. */
typedef int2 tcl_candidate;

typedef struct {
    tcl_candidate *stack; /* The subtrees left to visit. */
    int stack_count;
    int *queue; /* The instances found and not yet yielded are those from `head` up to `tail`. */
    int head, tail;
} tcl_top;

/* Declares `top`. Its arrays are variables of their own for the reason that TCL_MARCH gives. */
#define TCL_TOP(top)                          \
    tcl_candidate top##_stack[TCL_TOP_STACK]; \
    int top##_queue[TCL_TOP_QUEUE];           \
    tcl_top top = {top##_stack, 0, top##_queue, 0, 0}

TCL_INLINE void tcl_push_root(const tcl_task *task, tcl_top *top)
{
    if (task->scene.root != TCL_EMPTY_WORLD) top->stack[top->stack_count++] = (int2)(task->scene.root, 0);
}

TCL_INLINE float tcl_time_of(tcl_candidate candidate) { return as_float(candidate.y); }

/* The child that a sort key stands for. */
TCL_INLINE tcl_candidate tcl_pick(int4 children, int key)
{
    int2 pair = key & 2 ? children.hi : children.lo;
    return (int2)(key & 1 ? pair.y : pair.x, key & ~3);
}

/* Return the nearest of a node's children that the sweep meets, and push the others, the farthest first. */
TCL_INLINE tcl_candidate tcl_open_top_node(const tcl_task *task, tcl_top *top, uint number, const tcl_sweep *sweep,
                                           float t_min, float t_max)
{
    global const float4 *node = task->top_nodes + 8 * number;
    float4 x = node[0], y = node[1], z = node[2], half_x = node[3], half_y = node[4], half_z = node[5];
    int4 children = ((global const int4 *)node)[6];
    /* Positive floats sort as their bits do. Each child's number goes in the lowest two, which also breaks ties. */
#define TCL_KEY(i)                                                                                        \
    (i | 0x7ffffffc & as_int(tcl_entry_time(sweep, (float3)(x.s##i, y.s##i, z.s##i),                      \
                                            (float3)(half_x.s##i, half_y.s##i, half_z.s##i), t_min, t_max)))
    int2 first = (int2)(TCL_KEY(0), TCL_KEY(1)), second = (int2)(TCL_KEY(2), TCL_KEY(3));
    /* A sorting network of five comparators. */
    int2 low = min(first, second), high = max(first, second);
    int b = max(low.x, low.y), c = min(high.x, high.y);
    int4 keys = (int4)(min(low.x, low.y), min(b, c), max(b, c), max(high.x, high.y));
    if (keys.w < as_int(INFINITY)) top->stack[top->stack_count++] = tcl_pick(children, keys.w);
    if (keys.z < as_int(INFINITY)) top->stack[top->stack_count++] = tcl_pick(children, keys.z);
    if (keys.y < as_int(INFINITY)) top->stack[top->stack_count++] = tcl_pick(children, keys.y);
    return tcl_pick(children, keys.x);
}

/* Whether a condition holds for any ray of the warp that is still in this loop. It only affects speed. */
TCL_INLINE bool tcl_any_in_warp(bool condition)
{
    uint result = condition;
#if defined(__NV_CL_C_VERSION) && !defined(TCL_PORTABLE)
    asm volatile("{.reg .pred p; .reg .b32 m; setp.ne.u32 p, %0, 0; activemask.b32 m; vote.sync.any.pred p, p, m;"
                 "selp.u32 %0, 1, 0, p;}" : "+r"(result));
#endif
    return result;
}

/* Fill the empty queue from a stack that isn't empty. Returns false if that finds no instance.
 *
 * The rays of a warp leave this loop together. So those that have enough instances go on collecting until all have:
 * T. Aila and S. Laine's speculative traversal ("Understanding the Efficiency of Ray Traversal on GPUs", 2009). */
TCL_INLINE bool tcl_refill(const tcl_task *task, tcl_top *top, const tcl_sweep *sweep, float t_min, float t_max)
{
    top->head = top->tail = 0;
    t_max = fmin(t_max, FLT_MAX);
    tcl_candidate next = top->stack[--top->stack_count];
    while (true) {
        if (tcl_time_of(next) <= t_max && next.x >= 0) next = tcl_open_top_node(task, top, next.x, sweep, t_min, t_max);
        bool is_met = tcl_time_of(next) <= t_max, is_leaf = next.x < 0;
        if (is_met && is_leaf) top->queue[top->tail++] = ~next.x;
        bool goes_on = tcl_any_in_warp(top->tail < TCL_TOP_ENOUGH) && top->tail < TCL_TOP_QUEUE;
        if (!is_met || is_leaf) {
            if (!top->stack_count || !goes_on) return top->tail;
            next = top->stack[--top->stack_count];
        }
    }
}

/* The instances that a beam meets first, for its rays to test without the tree. The first row that holds no instance
 * ends the list. Its time is that from which the rays need the tree after all. */
#define TCL_SHORTLIST_LENGTH 7
typedef struct tcl_shortlist {
    tcl_candidate rows[TCL_SHORTLIST_LENGTH + 1];
} tcl_shortlist;

TCL_INLINE bool tcl_is_listed(global const tcl_shortlist *list, int ordinal)
{
    bool is_listed = false;
    for (int index = 0; index < TCL_SHORTLIST_LENGTH; index++) is_listed |= list->rows[index].x == ~ordinal;
    return is_listed;
}

/* While a ray is in its shortlist, `head` counts up to 0 from minus the list's size. */
TCL_INLINE void tcl_begin_top(const tcl_task *task, tcl_top *top, global const tcl_shortlist *list)
{
    if (list) top->head = -TCL_SHORTLIST_LENGTH - 1;
    else tcl_push_root(task, top);
}

/* Return the ordinal of a ray's next instance, or TCL_NO_INSTANCE. `entry` gets a time before which it has no hit there. */
TCL_INLINE int tcl_next_instance(const tcl_task *task, tcl_top *top, const tcl_ray *ray, global const tcl_shortlist *list,
                                 float t_min, float t_max, float *entry)
{
    int found = TCL_NO_INSTANCE;
    do {
        if (top->head == top->tail) {
            if (!top->stack_count) break;
            tcl_sweep sweep = tcl_ray_sweep(tcl_rounded(ray->origin), ray->direction);
            float from = list ? fmax(t_min, tcl_time_of(list->rows[TCL_SHORTLIST_LENGTH])) : t_min;
            if (!tcl_refill(task, top, &sweep, from, t_max)) break;
        }
        do {
            int ordinal;
            float start = 0.0f;
            if (list && top->head < 0) {
                tcl_candidate row = list->rows[TCL_SHORTLIST_LENGTH + 1 + top->head++];
                ordinal = ~row.x, start = tcl_time_of(row);
                if (ordinal < 0) top->head = 0;
                if (start > fmin(t_max, FLT_MAX)) continue;
                if (ordinal < 0) {
                    tcl_push_root(task, top);
                    continue;
                }
            } else {
                ordinal = top->queue[top->head++];
                if (list && tcl_is_listed(list, ordinal)) continue;
            }
            *entry = fmax(tcl_instance_entry(task->instances + (uint)ordinal, ray, false, 0.0f, 0.0f, t_min, t_max), start);
            if (*entry != INFINITY) found = ordinal;
        } while (found == TCL_NO_INSTANCE && top->head < top->tail);
    } while (found == TCL_NO_INSTANCE);
    return found;
}
