/* A ray's line through the grid: which cells it crosses, in exact integers, and when, in floats.
 *
 * The ray is mirrored so that it moves up all three axes. A line then crosses a cube if and only if its projections
 * ("shadows") on the planes xy, xz and yz each cross the cube's square in that plane.
 *
 * In one plane, with axes u and v, the direction is (du, dv), and its slope is s = du / (du + dv), in [0, 1].
 * The function f(u, v) = (1 - s) u - s v is constant along the line. Call its value there c (`at_zero`).
 *
 *     v+1  A-------/--+      Over the square at (u, v), f is least at A = (u, v + 1) and greatest at B = (u + 1, v),
 *          |      /   |      and f(B) - f(A) = (1 - s) + s = 1. The square's "intercept" is
 *          |     /    |
 *     v    +----/-----B          c - f(A) = c + (u + v + 1) s - u,
 *          u   /     u+1
 *                            and the line crosses the square if and only if 0 <= intercept < 1.
 *
 * For squares of 2**shift voxels, u and v count those squares, and c is shifted down likewise. c, s and intercepts are
 * fixed-point numbers with 30 fraction bits, and u and v are whole, so every square is tested against the same line:
 * no ray slips between two cells, and no error grows with the scene. As unsigned numbers, negative intercepts are large,
 * so one comparison tests both bounds. 32 bits hold an intercept modulo 4. That is enough for the cells of a node that the
 * line crosses, whose intercepts lie between -3 and 4.
 *
 * A table (treeletcl/streaming/lines.py), indexed by the top bits of s and of a node's intercept, gives the cells of the node
 * that the line may cross in that plane. It has a few too many, so each cell is then tested by its own intercepts.
 */

/* A point, exact anywhere in the scene: a voxel, and an offset in [0, 1) from its lowest corner. */
typedef struct {
    int3 voxel;
    float3 offset;
} tcl_point;

#define TCL_TINY 1e-25f    /* Stands for a zero in a direction, so that all times are finite. */
#define TCL_SLACK 0x1p-20f /* 16 units of rounding: a time and a position from it are off by at most 12. */
#define TCL_ONE (1 << TCL_FRACTION_BITS)

TCL_INLINE tcl_point tcl_point_at(int3 voxel, float3 offset)
{
    float3 whole = floor(offset);
    tcl_point point = {voxel + convert_int3(whole), min(offset - whole, 0x1.fffffep-1f)};
    return point;
}

TCL_INLINE int tcl_sum(int3 v) { return v.x + v.y + v.z; }
TCL_INLINE float tcl_least(float3 v) { return min(min(v.x, v.y), v.z); }
TCL_INLINE float tcl_greatest(float3 v) { return max(max(v.x, v.y), v.z); }

/* A ray in mirrored space. */
typedef struct {
    int3 flip;      /* XOR takes a coordinate to mirrored space and back. */
    uint cell_flip; /* Likewise the number of a cell in a node. */
    int3 origin;
    float3 behind;  /* From the near faces of the origin's voxel to the origin. */
    float3 ahead;   /* From there to its far faces. */
    float3 speed;   /* The mirrored direction, so above 0. Time is in units of the direction's length. */
    float3 inverse; /* 1 / speed. */
    float3 residue; /* See tcl_ray. */
} tcl_path;

TCL_INLINE tcl_path tcl_mirror(const tcl_task *task, tcl_point origin, float3 direction)
{
    tcl_path path;
    int3 is_negative = direction < -TCL_TINY;
    path.flip = is_negative & ((1 << 2 * task->scene.depth) - 1);
    path.cell_flip = (is_negative.x & 3) | (is_negative.y & 12) | (is_negative.z & 48);
    /* A select, because Oclgrind 21.10 gets the subtraction of a comparison's vector wrong. */
    path.origin = select(origin.voxel, path.flip - origin.voxel, is_negative);
    path.behind = select(origin.offset, 1.0f - origin.offset, is_negative);
    path.ahead = select(1.0f - origin.offset, origin.offset, is_negative);
    path.speed = max(fabs(direction), TCL_TINY);
    path.inverse = tcl_reciprocals(path.speed);
    path.residue = 0.0f;
    return path;
}

/* When the ray leaves a voxel's slab on each axis. */
TCL_INLINE float3 tcl_exit_times(const tcl_path *path, int3 voxel)
{
    return (convert_float3(voxel - path->origin) + path->ahead) * path->inverse;
}

/* The ray's voxel at time `t`. Near a face, a negative `slack` gives the voxel before and a positive one that after. The
 * margin is slack * (1 + the distance travelled), since rounding and the gap between ray and line both grow with that. */
TCL_INLINE int3 tcl_voxel_at(const tcl_path *path, float t, float slack)
{
    float margin = slack * (1 + t * tcl_greatest(path->speed));
    return path->origin + convert_int3(clamp(path->behind + margin + t * path->speed, 0.0f, 0x1p29f));
}

/* The table has three parts. Rays use the first: the cells that a line may cross. The other two, for beams, add all the
 * cells on one side of the line. */
enum { TCL_CROSSED, TCL_CROSSED_OR_ABOVE, TCL_CROSSED_OR_BELOW };

/* The table is [part][plane][slope][intercept]. This is the index of [0][plane][slope][0]. */
TCL_INLINE uint tcl_row(uint plane, uint slope)
{
    return (plane << TCL_SLOPE_BITS | min(slope, TCL_ONE - 1u) >> (30 - TCL_SLOPE_BITS)) << TCL_INTERCEPT_BITS;
}

/* The cells that a part of the table has in all three planes. */
TCL_INLINE ulong tcl_table_cells(const tcl_task *task, uint part, uint3 index)
{
    global const ulong *table = task->crossings + tcl_row(3 * part, 0);
    return table[index.x] & table[index.y] & table[index.z];
}

/* The line as seen in the plane of two axes, u and v. */
typedef struct {
    ulong at_zero; /* c, in two's complement. */
    uint slope;    /* s. */
    uint row;      /* Its tcl_row. */
} tcl_shadow;

typedef struct {
    tcl_shadow xy, xz, yz;
} tcl_line;

/* The slopes u / (u + v) in the three planes. Each quotient's remainder gives the bits that a float lacks. */
TCL_INLINE int3 tcl_slopes(const tcl_path *path)
{
    float3 u = path->speed.xxy, v = path->speed.yzz, sum = u + v, inverse = tcl_reciprocals(sum), rough = u * inverse;
    int3 whole = convert_int3(rough * TCL_ONE);
#ifdef TCL_FINE_DIRECTIONS
    /* Add what the sum rounds off, the residue, and what the conversion cuts off a small slope: the slope is then the
     * nearest one, and the line strays by at most 2**-31 of the way. */
    float3 lost = min(u, v) - (sum - max(u, v));
    float3 remainder = fma(-rough, sum, u) + rough * (v * (path->residue.xxy - path->residue.yzz) - lost)
                       + (rough * TCL_ONE - convert_float3(whole)) * sum * 0x1p-30f;
#else
    float3 remainder = fma(-rough, v, fma(-rough, u, u));
#endif
    /* Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the low bits. */
    int3 rest = as_int3(remainder * inverse * TCL_ONE + 0x1.8p23f) - as_int(0x1.8p23f);
    return clamp(whole + rest, (int3)0, (int3)TCL_ONE); /* Oclgrind 21.10 gets scalar bounds wrong. */
}

TCL_INLINE void tcl_project(uint plane, int2 origin, int2 offset, int slope, tcl_shadow *shadow)
{
    int rest = TCL_ONE - slope;
    shadow->slope = slope;
    shadow->at_zero = (((long)offset.x * rest - (long)offset.y * slope) >> 30) + (long)origin.x * rest - (long)origin.y * slope;
    shadow->row = tcl_row(plane, slope);
}

/* It fills `line` in place, because NVIDIA's compiler would copy a returned one byte by byte. */
TCL_INLINE void tcl_find_line(const tcl_path *path, tcl_line *line)
{
    /* Strictly inside its voxel, so that a ray along a face belongs to one side only. */
    int3 offset = convert_int3(clamp(path->behind * TCL_ONE, 1.0f, TCL_ONE - 64.0f)), slopes = tcl_slopes(path);
    tcl_project(0, path->origin.xy, offset.xy, slopes.x, &line->xy);
    tcl_project(1, path->origin.xz, offset.xz, slopes.y, &line->xz);
    tcl_project(2, path->origin.yz, offset.yz, slopes.z, &line->yz);
}

TCL_INLINE uint tcl_intercept(tcl_shadow shadow, uint u, uint v, uint shift)
{
    uint at_zero = tcl_shift_down(shadow.at_zero, shift);
    return tcl_multiply_add(u + v + 1, shadow.slope, tcl_multiply_add(u, -TCL_ONE, at_zero));
}

/* The intercepts in xy, xz and yz of the cube that spans 2**shift voxels from at << shift. */
TCL_INLINE uint3 tcl_intercepts(const tcl_line *line, tcl_triple at, uint shift)
{
    return (uint3)(tcl_intercept(line->xy, at.x, at.y, shift), tcl_intercept(line->xz, at.x, at.z, shift),
                   tcl_intercept(line->yz, at.y, at.z, shift));
}

TCL_INLINE bool tcl_crosses(uint3 intercepts) { return (intercepts.x | intercepts.y | intercepts.z) < TCL_ONE; }

/* For a node that the line crosses: all its cells that the line crosses, and a few that it narrowly misses. */
TCL_INLINE ulong tcl_crossings(const tcl_task *task, const tcl_line *line, uint3 intercepts)
{
    const uint shift = 30 - TCL_INTERCEPT_BITS;
    uint3 index = (uint3)(line->xy.row + (intercepts.x >> shift), line->xz.row + (intercepts.y >> shift),
                          line->yz.row + (intercepts.z >> shift));
    return tcl_table_cells(task, TCL_CROSSED, index);
}
