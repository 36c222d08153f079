/* From world coordinates to tree space and back. Many devices have no doubles, so a float64 travels as the ulong
 * of its bits, and integers do the work.
 *
 * Only a point's voxel is found with doubles where there are any. Rounded as the builder rounds it, a point that
 * lies on a face, such as 0.3 at a voxel size of 0.1, is then in the very voxel that it built.
 */

#if defined(cl_khr_fp64) && !defined(TCL_NO_DOUBLES)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define TCL_WITH_DOUBLES(code) code
#else
#undef TCL_NO_DOUBLES
#define TCL_NO_DOUBLES
#define TCL_WITH_DOUBLES(code)
#endif

#define TCL_MAX_DISTANCE (1 << 28) /* From the root's cube, in voxels; farther, a ray's integers overflow. */
#define TCL_NEAR (1 << 16)         /* From the scene's bounds, in voxels. A float direction strays 0.008 that far. */
#define TCL_NO_LOG2 4096
#define TCL_DOUBLE_INFINITY (2047UL << 52)

/* The number significand * 2**exponent. */
typedef struct {
    long significand;
    int exponent;
    float rounded; /* The float nearest to the significand. */
    TCL_WITH_DOUBLES(double value;)
} tcl_real;

TCL_INLINE tcl_real tcl_real_from_bits(ulong bits, int fraction_bits, int exponent_bits)
{
    int biased = (bits >> fraction_bits) & ((1 << exponent_bits) - 1);
    long size = (bits & ((1L << fraction_bits) - 1)) | (long)(biased != 0) << fraction_bits;
    bool is_finite = biased != (1 << exponent_bits) - 1;
    tcl_real real;
    real.significand = bits >> (fraction_bits + exponent_bits) ? -size : size;
    real.exponent = is_finite ? max(biased, 1) - ((1 << (exponent_bits - 1)) - 1) - fraction_bits : 1 << 20;
    return real;
}

TCL_INLINE tcl_real tcl_from_double(ulong bits)
{
    tcl_real real = tcl_real_from_bits(bits, 52, 11);
    real.rounded = convert_float(real.significand);
    TCL_WITH_DOUBLES(real.value = as_double(bits);)
    return real;
}

TCL_INLINE tcl_real tcl_from_float(float value)
{
    tcl_real real = tcl_real_from_bits(as_uint(value), 23, 8);
    real.rounded = (int)real.significand;
    TCL_WITH_DOUBLES(real.value = value;)
    return real;
}

TCL_INLINE bool tcl_is_nan(ulong bits) { return bits << 1 > 2047UL << 53; }

/* floor(log2(|real|)); -TCL_NO_LOG2 for zero, and more than TCL_NO_LOG2 for what isn't finite. */
TCL_INLINE int tcl_log2(tcl_real real)
{
    return real.significand ? real.exponent + 63 - (int)clz(abs(real.significand)) : -TCL_NO_LOG2;
}

/* As ldexp, which is a slow library call on CPUs. Exponents past +-252 count as +-252. */
TCL_INLINE float tcl_scale(float value, int exponent)
{
    exponent = clamp(exponent, -252, 252);
    return value * tcl_exp2(exponent >> 1) * tcl_exp2(exponent - (exponent >> 1));
}

/* The nearest float to real * 2**scale; what is too large becomes infinite, and what is too small 0. */
TCL_INLINE float tcl_to_float(tcl_real real, int scale) { return tcl_scale(real.rounded, real.exponent + scale); }

/* What tcl_to_float rounds off, as a share of the number. */
TCL_INLINE float tcl_residue(tcl_real real)
{
    return real.significand ? (int)(real.significand - convert_long(real.rounded)) / real.rounded : 0.0f;
}

/* The bits of the float64 value * 2**scale, for a value that is 0, positive or infinite. */
TCL_INLINE ulong tcl_to_double(float value, int scale)
{
    int exponent = (int)(as_uint(value) >> 23) + (1023 - 127) + scale;
    if (isinf(value) || exponent >= 2047) return TCL_DOUBLE_INFINITY;
    if (value < FLT_MIN || exponent <= 0) return 0;
    return (ulong)exponent << 52 | (ulong)(as_uint(value) & 0x7fffff) << 29;
}

/* The bits of the float64 value * 2**scale, for a value above 0. */
TCL_INLINE ulong tcl_integer_to_double(ulong value, int scale)
{
    int zeros = clz(value), exponent = 1023 + 63 - zeros + scale;
    if (exponent >= 2047) return TCL_DOUBLE_INFINITY;
    return exponent <= 0 ? 0 : (ulong)exponent << 52 | value << zeros << 1 >> 12;
}

#ifdef TCL_NO_DOUBLES

/* One world coordinate in tree space, with TCL_FRACTION_BITS bits of fraction. LONG_MIN if it is far off. */
TCL_INLINE long tcl_to_fixed(const tcl_task *task, tcl_real world, int axis)
{
    /* The unit here is just under 2**-30 voxels. The number may wrap, and so may the corner; their difference is
     * still right if a rough one says that it is small. */
    int scale = TCL_FRACTION_BITS - task->scene.voxel_exponent, shift = world.exponent + scale;
    if (!(fabs(tcl_to_float(world, scale) - task->scene.rough_corner[axis]) < 0x1p60f)) return LONG_MIN;
    ulong fixed = shift >= 64 ? 0 : shift >= 0 ? (ulong)world.significand << shift : world.significand >> min(-shift, 63);
    return mul_hi((long)((fixed - task->scene.corner[axis]) << 2), task->scene.voxel_inverse);
}

/* A world point's voxel in tree space, and the TCL_FRACTION_BITS bits below it. Far-off axes give +-2**30. */
TCL_INLINE int3 tcl_split(const tcl_task *task, const tcl_real world[3], int3 *fraction)
{
    long3 fixed = (long3)(tcl_to_fixed(task, world[0], 0), tcl_to_fixed(task, world[1], 1), tcl_to_fixed(task, world[2], 2));
    *fraction = convert_int3(fixed & (TCL_ONE - 1));
    return convert_int3(clamp(fixed >> TCL_FRACTION_BITS, (long3)-TCL_ONE, (long3)TCL_ONE));
}

#else

TCL_INLINE int3 tcl_split(const tcl_task *task, const tcl_real world[3], int3 *fraction)
{
    const tcl_scene *scene = &task->scene;
    double3 origin = as_double3((ulong3)(scene->origin[0], scene->origin[1], scene->origin[2]));
    double3 index = ((double3)(world[0].value, world[1].value, world[2].value) - origin) / as_double(scene->voxel_size);
    double3 whole = floor(index), voxel = whole - (double3)(scene->index[0], scene->index[1], scene->index[2]);
    *fraction = min(convert_int3((index - whole) * TCL_ONE), (int3)(TCL_ONE - 1));
    return convert_int3(select((double3)TCL_ONE, voxel, fabs(voxel) < TCL_ONE));
}

TCL_INLINE long tcl_to_fixed(const tcl_task *task, tcl_real world, int axis)
{
    tcl_real point[3] = {world, world, world};
    int3 fraction, voxel = tcl_split(task, point, &fraction);
    int2 own = axis == 0 ? (int2)(voxel.x, fraction.x) : axis == 1 ? (int2)(voxel.y, fraction.y) : (int2)(voxel.z, fraction.z);
    return own.x == TCL_ONE ? LONG_MIN : (long)own.x * TCL_ONE + own.y;
}

#endif

/* Take a world point to tree space. Returns false if it isn't finite, or is beyond TCL_MAX_DISTANCE. */
TCL_INLINE bool tcl_to_tree(const tcl_task *task, const tcl_real world[3], tcl_point *point)
{
    int3 fraction;
    point->voxel = tcl_split(task, world, &fraction);
    point->offset = min(convert_float3(fraction) * 0x1p-30f, 0x1.fffffep-1f);
    return all(as_uint3(point->voxel + TCL_MAX_DISTANCE) < (1u << 2 * task->scene.depth) + 2 * TCL_MAX_DISTANCE);
}

/* How far a ray moves along one axis in whole `time`, with 32 bits of fraction, at a speed of along * 2**scale < 2. */
TCL_INLINE long tcl_travel(tcl_real along, int scale, int time)
{
    int shift = along.exponent + scale + 62;
    if (!along.significand || shift < -62) return 0;
    return mul_hi(shift >= 0 ? (long)((ulong)along.significand << shift) : along.significand >> -shift, (long)time << 34);
}

TCL_INLINE bool tcl_is_near(const tcl_task *task, int3 voxel)
{
    return all(max(tcl_low(task) - voxel, voxel - tcl_last(task)) <= TCL_NEAR);
}

/* Move a distant origin along its ray to just before the scene's bounds, and return the time that this skips.
 *
 * The traversal takes `direction`, which is along * 2**scale rounded to floats, and so strays by up to 2**-23 of the
 * way that it travels: 12 voxels in 1e8. This move takes all the bits of `along`.
 */
TCL_INLINE int tcl_approach(const tcl_task *task, tcl_point *origin, float3 direction, const tcl_real along[3],
                            int scale)
{
    /* The time at which the ray is within 2 voxels of the bounds on all axes, less the rounding of that time. */
    int3 gap = select(tcl_low(task) - origin->voxel, origin->voxel - tcl_last(task), direction < 0) - 2;
    float entry = tcl_greatest(convert_float3(max(gap, (int3)0)) / max(fabs(direction), TCL_TINY)) * (1 - TCL_SLACK);
    int time = min(entry, 0x1.fffffep28f);
    long3 way = (long3)(tcl_travel(along[0], scale, time), tcl_travel(along[1], scale, time),
                        tcl_travel(along[2], scale, time));
    float3 fraction = convert_float3(convert_int3(way >> 8 & 0xffffff)) * 0x1p-24f;
    tcl_point moved = tcl_point_at(origin->voxel + convert_int3(way >> 32), origin->offset + fraction);
    if (!tcl_is_near(task, moved.voxel)) return 0; /* It passes far from the scene. */
    *origin = moved;
    return time;
}

/* Take row `index` of an (n, 3) float64 array of world points to tree space. Returns as tcl_to_tree does. */
TCL_INLINE bool tcl_load_point(const tcl_task *task, global const ulong *points, size_t index, tcl_point *point)
{
    points += 3 * index;
    tcl_real world[3] = {tcl_from_double(points[0]), tcl_from_double(points[1]), tcl_from_double(points[2])};
    return tcl_to_tree(task, world, point);
}

/* The side of a voxel in world units. */
TCL_INLINE float tcl_voxel_size(const tcl_task *task)
{
    return tcl_scale(task->scene.voxel_significand, task->scene.voxel_exponent);
}

/* The index that `scene.voxels` gives for a voxel of tree space. */
TCL_INLINE long3 tcl_voxel_index(const tcl_task *task, int3 voxel)
{
    return convert_long3(voxel) + (long3)(task->scene.index[0], task->scene.index[1], task->scene.index[2]);
}
