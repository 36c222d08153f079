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
} tcl_ray;

typedef struct {
    float t;
    int3 voxel;                /* The lowest voxel of the cell that was hit. */
    int level;                 /* That cell spans 4**level voxels an axis. */
    int3 normal;               /* Of the face entered; 0 where the ray starts inside. */
    global const uchar *value; /* For the tcl_get_ functions, until this work-item ends. May be null. */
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

/* What a search found: the cell of 2**shift voxels an axis from voxel `first`, in the node at `address`. */
typedef struct {
    int3 first;
    uint shift;
    uint cell;
    uint address;
    uint4 node;
    uint missing_link;
    uint steps;
} tcl_search;

/* Find the first cell on the line, from voxel `start` on, that is filled or whose treelet is missing. It ends
 * at voxel `end`. */
TCL_INLINE tcl_status tcl_find(tcl_task *task, const tcl_path *path, const tcl_ray *ray, int3 start, int3 end,
                               tcl_search *s)
{
    tcl_line line = tcl_line_of(path);
    /* Distances here add up the axes. A cell is fine enough at `reach` times its width. */
    int reach = fmin((path->speed.x + path->speed.y + path->speed.z) / ray->spread, 0x1p30f);
    int origin_sum = path->origin.x + path->origin.y + path->origin.z;
    int end_sum = ray->t_max == INFINITY ? INT_MAX : end.x + end.y + end.z;
    uint4 unfinished[TCL_MAX_DEPTH]; /* Nodes with cells left to visit: those cells, the address, the shift. */
    uint unfinished_count = 0;

    /* The cube in hand lies `at` so many cubes of 2**shift voxels from the corner. */
    uint3 at = 0;
    uint shift = 2 * task->scene.depth, cell = 0, address = task->scene.root, steps = 0;
    uint4 node = task->cells[address];
    uint3 places = tcl_places(&line, at, shift);
    ulong cells = 0;
    bool is_crossed = tcl_crosses(places);
    uint start_cell = 0; /* Equals `cell` for as long as the search goes straight down towards the start. */
    tcl_status status = TCL_MISS;
    while (true) {
        if (is_crossed) {
            /* Enter the node: list its occupied cells along the line, less those before the start. */
            cells = tcl_mirror_mask(tcl_mask(node), path->cell_flip) & tcl_crossings(task, &line, places);
            if (cell == start_cell) {
                uint3 within = as_uint3(start) >> (shift - 2) & 3;
                start_cell = within.x | within.y << 2 | within.z << 4;
                cells &= ~0UL << start_cell;
            } else {
                start_cell = 64;
            }
            at <<= 2;
            shift -= 2;
            steps++;
        }
        if (!cells) {
            if (!unfinished_count) break;
            uint4 above = unfinished[--unfinished_count];
            cells = tcl_mask(above);
            start_cell = 64;
            address = above.z;
            at >>= above.w - shift;
            shift = above.w;
            node = task->cells[address];
        }

        /* Take the nearest cell, and go down into it if the line really crosses it. */
        cell = tcl_take_nearest(&cells);
        at = (at & ~3u) | tcl_cell_offset(cell);
        places = tcl_places(&line, at, shift);
        is_crossed = tcl_crosses(places);
        if (!is_crossed) continue;
        int sum = (at.x + at.y + at.z) << shift;
        bool is_fine = shift <= 2 * ray->level || (ray->spread > 0 && (sum - origin_sum) >> shift >= reach);
        if (is_fine || sum > end_sum || steps > TCL_STEP_LIMIT) {
            status = is_fine ? TCL_HIT : TCL_WAIT;
            break;
        }
        if (cells) unfinished[unfinished_count++] = (uint4)(as_uint2(cells), address, shift);
        if (tcl_is_solid(node)) {
            node.xy = (uint2)UINT_MAX; /* All cells inside it are occupied. */
            continue;
        }
        tcl_entry child;
        if (!tcl_child(task, address, node, cell ^ path->cell_flip, &child)) {
            s->missing_link = child.link;
            status = TCL_HIT;
            break;
        }
        address = tcl_node_address(task, child);
        node = task->cells[address];
    }
    s->first = as_int3(at << shift);
    s->shift = shift;
    s->cell = cell;
    s->address = address;
    s->node = node;
    s->steps = steps;
    return ray->t_max != INFINITY && any(s->first > end) ? TCL_MISS : status;
}

/* Fill in when and where the ray enters the cell that a search found. */
TCL_INLINE void tcl_enter(const tcl_path *path, const tcl_search *s, tcl_hit *hit)
{
    int inside = (1 << s->shift) - 1;
    float3 entries = select((float3)-1.0f, tcl_exit_times(path, s->first - 1), s->first > path->origin);
    float t = tcl_greatest(entries);
    int axis = t < 0 ? -1 : entries.z == t ? 2 : entries.y == t ? 1 : 0;
    /* A face that the ray all but runs along has a vague time, which the others bound. Each is moved out by the
     * gap between the ray and its line, so that a vague one bounds nothing. */
    float gap = TCL_SLACK / 4 + TCL_SLACK / 64 * tcl_greatest(convert_float3(s->first - path->origin));
    hit->t = max(min(t, tcl_least(tcl_exit_times(path, s->first | inside) + gap * path->inverse)), 0.0f);
    hit->voxel = (s->first ^ path->flip) & ~inside;
    hit->level = s->shift >> 1;
    hit->normal = ((int3)(0, 1, 2) == axis) & select((int3)-1, (int3)1, path->flip != 0);
}

/* Point the hit at its cell's value, or at its node's where that is missing. */
TCL_INLINE void tcl_fetch_value(tcl_task *task, const tcl_path *path, tcl_need need, tcl_search *s, tcl_hit *hit)
{
    tcl_entry entry = {s->address, 0, 0}, child;
    if (TCL_VALUE_BYTES && !s->missing_link && !tcl_is_solid(s->node)) {
        if (tcl_child(task, s->address, s->node, s->cell ^ path->cell_flip, &child)) entry = child;
        else if (need == TCL_VALUE) s->missing_link = child.link;
        else return;
    }
    hit->value = tcl_entry_value(task, entry);
}

/* Find the nearest hit. On TCL_WAIT the kernel must return; it is run again for this item when the treelet is
 * there, and its first trace must then be of the same ray. */
TCL_INLINE tcl_status tcl_trace(tcl_task *task, const tcl_ray *ray, tcl_need need, tcl_hit *hit)
{
    hit->steps = 0;
    hit->value = 0;
    hit->exact = true;
    if (ray->t_min == INFINITY) {
        task->resumed = false;
        return TCL_MISS;
    }
    tcl_path path = tcl_mirror(task, ray->origin, ray->direction);
    int3 low = (int3)(task->scene.low[0], task->scene.low[1], task->scene.low[2]) ^ path.flip;
    int3 high = (int3)(task->scene.last[0], task->scene.last[1], task->scene.last[2]) ^ path.flip;
    int3 first = min(low, high), last = max(low, high);
    float t_start = max(tcl_greatest(tcl_exit_times(&path, first - 1)), max(ray->t_min, 0.0f));
    float t_end = fmin(tcl_least(tcl_exit_times(&path, last)), ray->t_max);

    tcl_search s;
    s.missing_link = s.steps = 0;
    tcl_status status = TCL_MISS;
    int3 start = task->cursor;
    if (t_start <= t_end && all(path.origin <= last)) {
        if (!task->resumed) start = max(first, tcl_voxel_at(&path, t_start, -TCL_SLACK));
        status = tcl_find(task, &path, ray, start, tcl_voxel_at(&path, t_end, TCL_SLACK), &s);
    }
    hit->steps = s.steps;
    if (status == TCL_HIT) {
        tcl_enter(&path, &s, hit);
        if (hit->t > ray->t_max && !s.missing_link) status = TCL_MISS;
    }
    if (status == TCL_HIT) {
        hit->slot = s.address >> task->scene.cell_shift;
        if (need != TCL_NO_VALUE) tcl_fetch_value(task, &path, need, &s, hit);
        if (s.missing_link) {
            tcl_request_link(task, s.missing_link, hit->level);
            if (!task->scene.approximate) status = TCL_WAIT;
        }
    }
    hit->exact = status == TCL_MISS || !s.missing_link;
    if (status == TCL_WAIT) {
        bool has_moved = any((s.first ^ start) >> s.shift != 0);
        tcl_wait(task, has_moved ? s.first : start, s.missing_link, s.shift >> 1, has_moved || !task->resumed);
    }
    task->resumed = false;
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
