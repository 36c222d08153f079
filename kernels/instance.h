/* One instance of a world: its transform, and a filter's shapes as seen from its cells.
 *
 * "Outer" and "outward" mean the world's tree space, and "inner" and "inward" that of the instance's scene.
 */

/* Transform a vector into the instance's tree space. */
TCL_INLINE float3 tcl_inward(global const tcl_instance *instance, float3 v)
{
    float4 x = instance->rows[0], y = instance->rows[1], z = instance->rows[2];
    return (float3)(x.x * v.x + x.y * v.y + x.z * v.z, y.x * v.x + y.y * v.y + y.z * v.z, z.x * v.x + z.y * v.y + z.z * v.z);
}

/* The half extent, in the instance's tree space, of a box of half extent `v` in the world's. */
TCL_INLINE float3 tcl_inward_bound(global const tcl_instance *instance, float3 v)
{
    global const float4 *rows = instance->rows;
    return (float3)(dot(fabs(rows[0].xyz), v), dot(fabs(rows[1].xyz), v), dot(fabs(rows[2].xyz), v));
}

/* Transform a vector into the world's tree space. */
TCL_INLINE float3 tcl_outward(global const tcl_instance *instance, float3 v)
{
    return v.x * vload3(0, instance->edges) + v.y * vload3(1, instance->edges) + v.z * vload3(2, instance->edges);
}

/* Half the extent of the instance's voxels, in its own tree space, rounded up. */
TCL_INLINE float3 tcl_extent(global const tcl_instance *instance)
{
    return (float3)(instance->rows[0].w, instance->rows[1].w, instance->rows[2].w);
}

/* The vector from the middle of those voxels to a point, in the world's tree space. */
TCL_INLINE float3 tcl_from_middle(global const tcl_instance *instance, tcl_point point)
{
    return convert_float3(point.voxel - instance->middle_voxel.xyz) + (point.offset - instance->middle_offset.xyz);
}

/* Fixed-point numbers have TCL_FRACTION_BITS of fraction. */
TCL_INLINE long3 tcl_fixed(float3 v) { return convert_long3(v * (1 << TCL_FRACTION_BITS)); }
TCL_INLINE float3 tcl_unfixed(long3 v) { return convert_float3(v) * (1.0f / (1 << TCL_FRACTION_BITS)); }

/* tcl_inward in fixed point, without the factor 2**exponent. Floats would misplace a point by 2**-23 of a large scene. */
TCL_INLINE long3 tcl_fixed_inward(global const tcl_instance *instance, long3 v)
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
    float3 centre = tcl_outward(instance, 0.5f * convert_float3(low + last + 1 - twice_middle));
    float3 extent = 0.5f * convert_float3(last - low);
    tcl_cover cover = TCL_INSIDE;
    for (int index = 0; index < where->shape_count; index++) {
        global const tcl_world_shape *shape = (global const tcl_world_shape *)tcl_shapes(where) + index;
        float3 from = tcl_unfixed(tcl_long3(instance->middle) - tcl_long3(shape->point)) + centre;
        float3 normal = vload3(0, shape->normal);
        bool is_ball = shape->radius >= 0;
        float beyond = is_ball ? sqrt(dot(from, from)) - shape->radius : dot(normal, from);
        float3 rates = (float3)(dot(vload3(0, instance->edges), normal), dot(vload3(1, instance->edges), normal),
                                dot(vload3(2, instance->edges), normal));
        float reach = dot(extent, is_ball ? (float3)instance->width : fabs(rates));
        if (beyond > reach || (shape->radius < -1 && beyond == reach)) return TCL_OUTSIDE;
        if (reach > 0 && beyond >= -reach) cover = TCL_PARTLY;
    }
    return cover;
}
