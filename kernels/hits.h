/* A hit in the kernel's own tree space. These mean the same for a scene and for a world. */

#ifndef TCL_WORLD

/* The index of the instance, and the width of its voxels. */
TCL_INLINE int tcl_hit_instance(const tcl_hit *hit) { return 0; }
TCL_INLINE float tcl_hit_width(const tcl_hit *hit) { return 1.0f; }

/* Of length 1, or 0 where the ray starts inside. */
TCL_INLINE float3 tcl_hit_normal(const tcl_hit *hit) { return convert_float3(hit->normal); }

/* The middle of the cell. */
TCL_INLINE float3 tcl_hit_center(const tcl_hit *hit)
{
    return convert_float3(hit->voxel) + 0.5f * (1 << 2 * hit->level);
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

#else

TCL_INLINE int tcl_hit_instance(const tcl_hit *hit) { return hit->instance->index; }
TCL_INLINE float tcl_hit_width(const tcl_hit *hit) { return hit->instance->width; }

TCL_INLINE float3 tcl_hit_normal(const tcl_hit *hit)
{
    global const float4 *rows = hit->instance->rows;
    float3 face = convert_float3(hit->normal), normal = face.x * rows[0].xyz + face.y * rows[1].xyz + face.z * rows[2].xyz;
    return normal / sqrt(max(dot(normal, normal), 1e-30f)) + 0.0f; /* Adding 0 turns -0 into 0. */
}

TCL_INLINE float3 tcl_hit_center(const tcl_hit *hit)
{
    int3 twice = 2 * hit->voxel + (1 << 2 * hit->level) - vload3(0, hit->model->low) - vload3(0, hit->model->last) - 1;
    return tcl_unfixed(tcl_long3(hit->instance->middle)) + tcl_outward(hit->instance, 0.5f * convert_float3(twice));
}

TCL_INLINE tcl_point tcl_hit_point(const tcl_ray *ray, const tcl_hit *hit)
{
    float3 way = hit->t * ray->direction;
    float gap = 0x1p-9f * tcl_hit_width(hit) + TCL_SLACK * (1 + tcl_greatest(fabs(way)));
    return tcl_point_at(ray->origin.voxel, ray->origin.offset + way + gap * tcl_hit_normal(hit));
}

#endif
