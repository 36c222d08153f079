/* The traversal. It is the only one: every query and every picture comes through tcl_trace.
 *
 * A ray is mirrored so that it moves up all three axes, and its place is a whole voxel, the cursor. The time
 * at which it leaves a voxel's slab is always taken from the ray's own origin, by tcl_exit_times, so errors
 * don't add up and don't depend on where the scene lies. Sorting those times, with ties going to x, then y,
 * gives one fixed sequence of voxels, and a hit is its first filled one. Where the search started, what it
 * skipped and how often it waited can't change that.
 */

/* A point, exact anywhere in the scene: a voxel, and an offset in [0, 1) from its lowest corner. */
typedef struct {
    int3 voxel;
    float3 offset;
} tcl_point;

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
    int3 voxel;  /* The lowest voxel of the cell that was hit. */
    int level;   /* That cell spans 4**level voxels an axis. */
    int3 normal; /* Of the face entered; 0 where the ray starts inside. */
    global const uchar *value; /* For the tcl_get_ functions, until this work-item ends. May be null. */
    bool exact;  /* False where a treelet was missing, and a coarser cell or value stands in. */
    uint slot;   /* The slot of the node that holds the cell. */
    uint steps;
} tcl_hit;

typedef enum { TCL_MISS, TCL_HIT, TCL_WAIT } tcl_status;

/* Whether a hit needs its value. Geometry comes first in the tree, so rays that need none load less. */
typedef enum { TCL_NO_VALUE, TCL_VALUE_IF_RESIDENT, TCL_VALUE } tcl_need;

#define TCL_STEP_LIMIT 8192u /* A longer ray waits for the next launch, so that no launch runs for long. */
#define TCL_TINY 1e-30f      /* Stands for a zero in a direction, and spares every later test for NaN. */
/* 16 units of rounding. Exit times and the estimate of a place are together off by at most 12. */
#define TCL_SLACK 0x1p-20f

TCL_INLINE tcl_point tcl_point_at(int3 voxel, float3 offset)
{
    float3 whole = floor(offset);
    tcl_point point = {voxel + convert_int3(whole), min(offset - whole, 0x1.fffffep-1f)};
    return point;
}

TCL_INLINE tcl_ray tcl_make_ray(tcl_point origin, float3 direction)
{
    tcl_ray ray = {origin, direction, 0.0f, INFINITY, 0, 0.0f};
    return ray;
}

/* A ray in mirrored space. */
typedef struct {
    int3 flip;       /* XOR takes a coordinate to mirrored space and back. */
    uint cell_flip;  /* Likewise the number of a cell in a node. */
    int3 origin;
    float3 ahead;    /* From the origin to the far faces of its voxel. */
    float3 inverse;
    float3 speed;    /* These two fall short by TCL_SLACK, so that no estimate overtakes the ray. */
    float3 behind;
} tcl_path;

TCL_INLINE tcl_path tcl_mirror(const tcl_task *task, tcl_point origin, float3 direction)
{
    tcl_path path;
    int3 is_negative = direction < -TCL_TINY;
    float3 speed = max(fabs(direction), TCL_TINY);
    path.flip = is_negative & ((1 << 2 * task->scene.depth) - 1);
    path.cell_flip = (is_negative.x & 3) | (is_negative.y & 12) | (is_negative.z & 48);
    path.origin = (origin.voxel ^ is_negative) - is_negative + path.flip;
    path.ahead = select(1.0f - origin.offset, origin.offset, is_negative);
    path.inverse = 1.0f / speed;
    path.speed = speed * (1.0f - TCL_SLACK);
    path.behind = (1.0f - TCL_SLACK) - path.ahead;
    return path;
}

TCL_INLINE float3 tcl_exit_times(const tcl_path *path, int3 voxel)
{
    return (convert_float3(voxel - path->origin) + path->ahead) * path->inverse;
}

TCL_INLINE float tcl_least(float3 v) { return min(min(v.x, v.y), v.z); }
TCL_INLINE float tcl_greatest(float3 v) { return max(max(v.x, v.y), v.z); }

/* The ray's voxel at time `t` or, next to a face, the one before. */
TCL_INLINE int3 tcl_voxel_at(const tcl_path *path, float t)
{
    return path->origin + convert_int3(path->behind + t * path->speed);
}

/* Move the cursor out of the box that ends at voxel `last`, and return the time. */
TCL_INLINE float tcl_leave(const tcl_path *path, int3 last, int3 *cursor)
{
    float3 exits = tcl_exit_times(path, last);
    float t = tcl_least(exits);
    int3 next = max(*cursor, tcl_voxel_at(path, t));
    bool by_x = exits.x == t, by_y = !by_x && exits.y == t, by_z = !by_x && !by_y;
    *cursor = (int3)(by_x ? last.x + 1 : next.x, by_y ? last.y + 1 : next.y, by_z ? last.z + 1 : next.z);
    return t;
}

/* The scene's bounds in mirrored space, as its first and last voxel. */
TCL_INLINE void tcl_bounds(const tcl_task *task, const tcl_path *path, int3 *first, int3 *last)
{
    int3 low = (int3)(task->scene.low[0], task->scene.low[1], task->scene.low[2]) ^ path->flip;
    int3 high = (int3)(task->scene.last[0], task->scene.last[1], task->scene.last[2]) ^ path->flip;
    *first = min(low, high);
    *last = max(low, high);
}

/* Where a search stands: in a cell of 2**shift voxels an axis, of the node at `address`. */
typedef struct {
    int3 cursor;
    int shift;
    uint address;
    uint children;
    uint rank;
    uint missing_link;
    uint steps;
} tcl_search;

TCL_INLINE ulong tcl_mask(uint4 node) { return upsample(node.y, node.x); }
TCL_INLINE bool tcl_is_solid(uint children) { return children >> 16 == TCL_SOLID; }

/* Walk from the cursor to the first filled cell, or one whose treelet is missing. */
TCL_INLINE tcl_status tcl_find(tcl_task *task, const tcl_path *path, const tcl_ray *ray, float t_end, tcl_search *s)
{
    uint ancestors[TCL_MAX_DEPTH];
    int root_shift = 2 * task->scene.depth - 2;
    /* A cell is fine enough this many of its widths away, counted along the axes. */
    int reach = min((path->speed.x + path->speed.y + path->speed.z) / ray->spread, 0x1p30f);
    int origin_sum = path->origin.x + path->origin.y + path->origin.z;
    s->shift = root_shift;
    s->address = task->scene.root;
    uint4 node = task->cells[s->address];
    while (true) {
        /* Go down while the cursor's cell is occupied. */
        uint cell;
        while (true) {
            int3 at = s->cursor >> s->shift;
            cell = ((at.x & 3) | (at.y & 3) << 2 | (at.z & 3) << 4) ^ path->cell_flip;
            ulong up_to_cell = tcl_mask(node) << (63 - cell);
            if ((long)up_to_cell >= 0) break;
            s->children = node.z;
            s->rank = popcount(up_to_cell) - 1;
            if (s->shift <= 2 * ray->level) return TCL_HIT;
            if (ray->spread > 0 && at.x + at.y + at.z - (origin_sum >> s->shift) >= reach) return TCL_HIT;
            ancestors[s->shift >> 1] = s->address;
            if (tcl_is_solid(node.z)) {
                node.xy = (uint2)UINT_MAX;
            } else {
                tcl_entry child;
                uint link;
                if (!tcl_child(task, s->address, node.z, s->rank, &child, &link)) {
                    s->missing_link = link;
                    return TCL_HIT;
                }
                s->address = tcl_node_address(task, child);
                node = task->cells[s->address];
            }
            s->shift -= 2;
        }

        /* Step out of the empty cell, or out of its 2 x 2 x 2 group where all of that is empty. */
        bool is_group_empty = !((uint)(tcl_mask(node) >> (cell & 42)) & 0x00330033u);
        int3 before = s->cursor;
        float t = tcl_leave(path, before | ((1 << (s->shift + is_group_empty)) - 1), &s->cursor);
        if (t > t_end) return TCL_MISS;

        /* Go up to the node that holds both the old cursor and the new. */
        int3 changes = before ^ s->cursor;
        int changed = changes.x | changes.y | changes.z;
        if (changed >> s->shift >= 4) {
            s->shift = (31 - clz(changed)) & ~1;
            if (s->shift > root_shift) return TCL_MISS;
            s->address = ancestors[s->shift >> 1];
            node = task->cells[s->address];
        }
        if (++s->steps >= TCL_STEP_LIMIT) return TCL_WAIT;
    }
}

/* Fill in the hit for the cell that a search found. Returns false where the cursor was lagging, and the ray
 * only passes by that cell's edge. */
TCL_INLINE bool tcl_enter(const tcl_path *path, const tcl_search *s, tcl_hit *hit)
{
    int inside = (1 << s->shift) - 1;
    int3 first = s->cursor & ~inside;
    float3 entries = select((float3)-1.0f, tcl_exit_times(path, first - 1), first > path->origin);
    float3 exits = tcl_exit_times(path, first | inside);
    float t_in = tcl_greatest(entries), t_out = tcl_least(exits);
    int axis_in = t_in < 0 ? -1 : entries.z == t_in ? 2 : entries.y == t_in ? 1 : 0;
    int axis_out = exits.x == t_out ? 0 : exits.y == t_out ? 1 : 2;
    hit->t = max(t_in, 0.0f);
    hit->voxel = (first ^ path->flip) & ~inside;
    hit->level = s->shift >> 1;
    hit->normal = ((int3)(0, 1, 2) == axis_in) & select((int3)-1, (int3)1, path->flip != 0);
    return t_in < t_out || (t_in == t_out && axis_in <= axis_out);
}

/* Find the nearest hit. On TCL_WAIT the kernel must return; it is run again for this item when the treelet is
 * there, and its first trace must then be of the same ray. */
TCL_INLINE tcl_status tcl_trace(tcl_task *task, const tcl_ray *ray, tcl_need need, tcl_hit *hit)
{
    tcl_path path = tcl_mirror(task, ray->origin, ray->direction);
    int3 first, last;
    tcl_bounds(task, &path, &first, &last);
    float t_start = max(tcl_greatest(tcl_exit_times(&path, first - 1)), max(ray->t_min, 0.0f));
    float t_end = min(tcl_least(tcl_exit_times(&path, last)), ray->t_max);
    tcl_status status = t_start <= t_end && all(path.origin <= last) ? TCL_HIT : TCL_MISS;

    tcl_search s;
    s.cursor = task->resumed ? task->cursor : max(first, tcl_voxel_at(&path, min(t_start, t_end)));
    s.steps = 0;
    s.missing_link = 0;
    while (status == TCL_HIT) {
        status = all(s.cursor <= last) ? tcl_find(task, &path, ray, t_end, &s) : TCL_MISS;
        if (status != TCL_HIT || tcl_enter(&path, &s, hit)) break;
        s.missing_link = 0;
        tcl_leave(&path, s.cursor | ((1 << s.shift) - 1), &s.cursor);
    }
    if (status == TCL_HIT && hit->t > ray->t_max) status = TCL_MISS;

    hit->steps = s.steps;
    hit->exact = true;
    hit->value = 0;
    uint missing_level = 0;
    if (status == TCL_HIT) {
        hit->slot = s.address >> task->scene.cell_shift;
        tcl_entry entry = {s.address, 0}; /* The node's own value serves where the cell has none at hand. */
        bool has_value = need != TCL_NO_VALUE;
        if (has_value && TCL_VALUE_BYTES && !s.missing_link && !tcl_is_solid(s.children)) {
            tcl_entry child;
            uint link;
            if (tcl_child(task, s.address, s.children, s.rank, &child, &link)) entry = child;
            else if (need == TCL_VALUE) s.missing_link = link;
            else has_value = false;
        }
        if (has_value) hit->value = tcl_entry_value(task, entry);
        if (s.missing_link) {
            missing_level = hit->level;
            hit->exact = false;
            tcl_request_link(task, s.missing_link, missing_level);
            if (!task->scene.approximate) status = TCL_WAIT;
        }
    }
    if (status == TCL_WAIT) tcl_wait(task, s.cursor, s.missing_link, missing_level);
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
    float3 within = convert_float3(ray->origin.voxel - hit->voxel) + (ray->origin.offset + hit->t * ray->direction);
    tcl_point point = tcl_point_at(hit->voxel, clamp(within, 0.0f, size * 0x1.fffffep-1f));
    point.voxel = select(point.voxel, hit->voxel + select((int3)-1, (int3)size, hit->normal > 0), hit->normal != 0);
    point.offset = select(point.offset, select((float3)0x1.ffp-1f, (float3)0x1p-9f, hit->normal > 0), hit->normal != 0);
    return point;
}
