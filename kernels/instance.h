/* One instance of a world: taking a ray into its scene's tree space, and a filter's shapes to its cells. */

/* For exponents from -126 to 127. */
TCL_INLINE float tcl_power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

/* The product of a matrix, stored by rows, and a vector; and that of its transpose. */
TCL_INLINE float3 tcl_times(global const float *rows, float3 v)
{
    return (float3)(rows[0] * v.x + rows[1] * v.y + rows[2] * v.z, rows[3] * v.x + rows[4] * v.y + rows[5] * v.z,
                    rows[6] * v.x + rows[7] * v.y + rows[8] * v.z);
}

TCL_INLINE float3 tcl_row_of(global const float *rows, int row) { return vload3(row, rows); }

TCL_INLINE float3 tcl_transpose_times(global const float *rows, float3 v)
{
    return v.x * tcl_row_of(rows, 0) + v.y * tcl_row_of(rows, 1) + v.z * tcl_row_of(rows, 2);
}

/* The most that the product can be, on each axis, for a vector within `v` of zero. */
TCL_INLINE float3 tcl_bound_times(global const float *rows, float3 v)
{
    return (float3)(dot(fabs(tcl_row_of(rows, 0)), v), dot(fabs(tcl_row_of(rows, 1)), v), dot(fabs(tcl_row_of(rows, 2)), v));
}

/* Fixed-point numbers have TCL_FRACTION_BITS of fraction. */
TCL_INLINE long3 tcl_fixed(float3 v) { return convert_long3(v * (1 << TCL_FRACTION_BITS)); }
TCL_INLINE float3 tcl_unfixed(long3 v) { return convert_float3(v) * (1.0f / (1 << TCL_FRACTION_BITS)); }

/* tcl_times for the instance's matrix in fixed point. A float would misplace a ray by a voxel in 2**24 of the scene. */
TCL_INLINE long3 tcl_fixed_times(global const tcl_instance *instance, long3 v)
{
    global const long *rows = instance->fixed;
    v <<= 64 - TCL_MATRIX_BITS;
    return (long3)(mul_hi(rows[0], v.x) + mul_hi(rows[1], v.y) + mul_hi(rows[2], v.z),
                   mul_hi(rows[3], v.x) + mul_hi(rows[4], v.y) + mul_hi(rows[5], v.z),
                   mul_hi(rows[6], v.x) + mul_hi(rows[7], v.y) + mul_hi(rows[8], v.z));
}

/* A filter's shape in a world. A ball has the points within `radius` of `point`. A half-space has a negative radius,
 * and the points p with dot(normal, p - point) <= 0, or < 0 if the radius is below -1. */
typedef struct {
    long point[3];
    float normal[3], radius;
} tcl_world_shape;

/* As tcl_shapes_cover, for the voxels of an instance. `twice_middle` is twice the middle of its scene's voxels. */
TCL_INLINE tcl_cover tcl_world_shapes_cover(global const tcl_filter *where, global const tcl_instance *instance,
                                            int3 twice_middle, int3 low, int3 last)
{
    /* The centres of the voxels lie within `extent` steps along each edge from this one. */
    float3 centre = tcl_transpose_times(instance->edges, 0.5f * convert_float3(low + last + 1 - twice_middle));
    float3 extent = 0.5f * convert_float3(last - low);
    tcl_cover cover = TCL_INSIDE;
    for (int index = 0; index < where->shape_count; index++) {
        global const tcl_world_shape *shape = (global const tcl_world_shape *)tcl_shapes(where) + index;
        float3 from = tcl_unfixed(tcl_long3(instance->middle) - tcl_long3(shape->point)) + centre;
        float3 normal = vload3(0, shape->normal);
        bool is_ball = shape->radius >= 0;
        float beyond = is_ball ? sqrt(dot(from, from)) - shape->radius : dot(normal, from);
        float reach = dot(extent, is_ball ? (float3)instance->width : fabs(tcl_times(instance->edges, normal)));
        if (shape->radius < -1 && beyond == reach) return TCL_OUTSIDE;
        if (beyond > reach) return TCL_OUTSIDE;
        if (reach > 0 && beyond >= -reach) cover = TCL_PARTLY;
    }
    return cover;
}
