/* The renderer's rays. The host defines NEED, whether a hit's colour takes its value. */

#include "treeletcl.h"
#include "render.h"
#include "render_tables.h"

/* Requests count by the pixels that make them, and by how wrong those pixels look meanwhile. */
enum { PREFETCH_WEIGHT = 1, LIGHT_WEIGHT = 2, CAMERA_WEIGHT = 8 };

#define MANY_STEPS 32.0f
#define LEVEL_BLEND 0.15f /* Later samples change level this much sooner, which hides the seam. */
#define SUN_SPREAD (1 / 128.0f) /* Less than the sun's own width, which hides it. */
#define SKY_SPREAD (1 / 10.0f)
#define SKY_REACH 0.2f /* Of the frame's shorter side. Beyond that nothing darkens a surface, so rooms stay lit. */

/* A kernel takes a filter and materials only if its style has them. */
#if HAS_FILTER
#define FILTER_PARAMS , global const tcl_filter *where
#define WHERE where
#else
#define FILTER_PARAMS
#define WHERE 0
#endif
#if HAS_VEIL || HAS_VOLUME
#define MATERIAL_PARAMS , global const table_t *colors, global const table_t *densities, global const table_t *glows, \
    global void *veils
#else
#define MATERIAL_PARAMS
#endif

INLINE int tile_count(int pixels) { return (pixels + TILE - 1) / TILE; }

/* Items go tile by tile over some rows. Returns false for those that overhang. */
INLINE bool find_position(uint item, int width, int2 rows, int2 *position)
{
    uint tile = item / (TILE * TILE), columns = tile_count(width);
    *position = (int2)(tile % columns, tile / columns) * TILE + (int2)(item % TILE, item / TILE % TILE + rows.x);
    return position->x < width && position->y < rows.y;
}

/* The level of the cells that are no wider than a pixel at `t`, for voxels of some width. */
INLINE int level_at(const view_t *view, float t, float width)
{
    return (31 - clz((int)clamp(view->lod * footprint(view, t) / width, 1.0f, 0x1p30f))) / 2;
}

INLINE tcl_ray camera_ray(const view_t *view, float3 across, float blend)
{
    tcl_ray ray = tcl_make_ray(tcl_point_at(view->eye_voxel, origin_at(view, across)), direction_at(view, across));
#if HAS_INSTANCES
    ray.width = view->lod * footprint(view, 0);
#else
    ray.level = level_at(view, 0, 1.0f);
#endif
    if (!view->orthographic) ray.spread = view->lod * view->pixel * (1 + LEVEL_BLEND * blend);
    return ray;
}

/* Where the camera rays of each tile may start, whatever the sample. */
kernel void find_starts(TCL_PARAMS, view_t view, global tcl_start *starts)
{
    TCL_BEGIN(task);
    int2 rows = camera_rows(&view), tile;
    int columns = tile_count(view.size.x);
    if (!find_position(task.item, columns, (int2)(0, tile_count(rows.y - rows.x)), &tile)) return;
    float2 from_middle = convert_float2(2 * (TILE * tile + (int2)(0, rows.x)) + TILE - view.size) / 2;
    tcl_ray middle = camera_ray(&view, across(&view, from_middle), 1.0f);
    float3 extent = (TILE / 2 + 0.01f) * view.pixel * (fabs(view.right) + fabs(view.down)), none = 0.0f;
    tcl_store_start(&task, &middle, view.orthographic ? extent : extent * view.skipped, view.orthographic ? none : extent,
                    starts + tile.y * columns + tile.x);
}

/* How far a ray starts above the plane through `voxel` that has this normal. */
INLINE float height_above(const tcl_ray *ray, int3 voxel, float3 normal)
{
    return dot(normal, convert_float3(ray->origin.voxel - voxel) + ray->origin.offset);
}

/* Keep to the part of a ray behind the section plane, which cuts through voxels and so leaves a flat face. */
INLINE void cut_ray(const view_t *view, tcl_ray *ray)
{
    if (!HAS_SECTION) return;
    float height = height_above(ray, view->section_voxel, view->section.xyz) - view->section.w;
    float rise = dot(view->section.xyz, ray->direction);
    if (height > 0) ray->t_min = rise < 0 ? fmax(ray->t_min, height / -rise) : INFINITY;
    else if (rise > 0) ray->t_max = fmin(ray->t_max, -height / rise);
    if (ray->t_min > fmin(ray->t_max, 0x1p30f)) ray->t_min = INFINITY;
}

/* As tcl_trace, for a ray that `cut_ray` may have started inside the scene. */
INLINE tcl_status first_hit(tcl_task *task, const tcl_ray *ray, tcl_need need, tcl_hit *hit)
{
#if HAS_SECTION
    TCL_MARCH(march, task, ray);
    march.search.merges = false;
    return tcl_next(task, &march, need, hit);
#else
    return tcl_trace(task, ray, need, hit);
#endif
}

/* Return when a ray meets the floor from above, or infinity. */
INLINE float find_floor(const view_t *view, const tcl_ray *ray, surface_t *surface)
{
    if (!HAS_FLOOR) return INFINITY;
    float height = height_above(ray, view->floor_voxel, view->up), t = height / -dot(view->up, ray->direction);
    float3 from_middle = convert_float3(ray->origin.voxel - view->floor_voxel) + ray->origin.offset + t * ray->direction;
    if (!(height > 0 && t > 0 && length(from_middle) < view->floor_radius)) return INFINITY;
    *surface = make_surface(as_uchar4(view->floor_color).xyz, convert_int3(view->up), level_at(view, t, 1.0f));
    (*surface).s3 |= FLOOR_BIT;
    return t;
}

INLINE surface_t surface_of(const view_t *view, const tcl_hit *hit, uchar3 color)
{
    /* A march reports a solid cube whole, but its surface is as fine as any other. */
    int level = HAS_VEIL && hit->solid ? min(hit->level, level_at(view, hit->t, tcl_hit_width(hit))) : hit->level;
    surface_t surface = make_surface(color, hit->normal, level);
    if (HAS_SECTION && hit->t > 0 && all(hit->normal == 0)) surface.s3 |= CUT_FACE;
    return WITH_GRID(surface.s0123, tcl_hit_normal(hit), tcl_hit_width(hit));
}

/* A missing treelet nearby is more likely the surface itself than something in the way. */
INLINE bool is_stand_in(const tcl_hit *hit) { return !hit->exact && hit->t < tcl_hit_width(hit) * (4 << 2 * hit->level); }

#include "render_through.h"

INLINE uchar3 ramp(global const table_t *table, float fraction) { return as_uchar4(entry_at(table, fraction)).xyz; }

INLINE uchar3 surface_color(const view_t *view, global const table_t *table, const tcl_hit *hit)
{
    switch (view->shading) {
    case SHADING_DEPTH: return ramp(table, (hit->t - view->limits.x) / (view->limits.y - view->limits.x));
    case SHADING_TREELET: return as_uchar4(entry(table, hit->slot & 255)).xyz;
    case SHADING_LEVEL: return as_uchar4(entry(table, hit->level + 2)).xyz;
    case SHADING_RESIDENCY: return hit->exact ? (uchar3)(120, 190, 130) : (uchar3)(235, 70, 50);
    case SHADING_STEPS: return ramp(table, hit->steps / MANY_STEPS);
    default: return paint(view, table, hit);
    }
}

/* With no `times`, the rays only ask for what a coming frame will need. */
kernel void trace_camera(TCL_PARAMS, view_t view, global const tcl_start *starts, global const table_t *table,
                         global float *times, global surface_t *surfaces FILTER_PARAMS MATERIAL_PARAMS)
{
    TCL_BEGIN(task);
    int2 pixel;
    if (!find_position(task.item, view.size.x, camera_rows(&view), &pixel)) return;
    task.weight = times ? CAMERA_WEIGHT : PREFETCH_WEIGHT;
    tcl_ray ray = camera_ray(&view, pixel_across(&view, pixel), view.share);
    if (starts) tcl_use_start(&ray, starts + task.item / (TILE * TILE));
    ray.where = WHERE;
    cut_ray(&view, &ray);
    int index = pixel_index(&view, pixel);
#if HAS_VEIL || HAS_VOLUME
    materials_t materials = {colors, densities, glows};
    see_through(&task, &view, &ray, materials, index, times, surfaces, veils);
#else
    tcl_hit hit;
    tcl_status status = first_hit(&task, &ray, NEED, &hit);
    if (status == TCL_WAIT || !times) return;
    surface_t surface;
    if (status == TCL_HIT) surface = surface_of(&view, &hit, surface_color(&view, table, &hit));
    else surface = make_surface(view.shading == SHADING_STEPS ? ramp(table, hit.steps / MANY_STEPS) : (uchar3)0, (int3)0, 0);
    times[index] = status == TCL_HIT ? hit.t : find_floor(&view, &ray, &surface);
    surfaces[index] = surface;
#endif
}

/* A direction about `normal`, by the cosine law. Each 4 x 4 blocks cover the hemisphere evenly between them. */
INLINE float3 sky_direction(const view_t *view, int2 block, float3 normal)
{
    int number = (block.x & 3) + 4 * (block.y & 3);
    float height = 1 - ((number * 7 & 15) + view->scatter.x) / 8, angle = 2.39996f * (number * 7 & 15);
    angle += 2 * M_PI_F * view->scatter.y;
    float radius = sqrt(max(1 - height * height, 0.0f));
    return unit(1.001f * normal + (float3)(radius * native_cos(angle), radius * native_sin(angle), height));
}

/* The second layer gets one ray to the sun for each block of pixels. This is the first of them that can use it. */
INLINE int2 sunny_pixel(const view_t *view, int2 block, global const float *times, global const uint *normals)
{
    int2 first = sky_pixel(view, block);
    for (int other = 0; other < 4; other++) {
        int2 pixel = min(first ^ (int2)(other & 1, other >> 1), view->size - 1);
        int index = layer_start(view, 1) + pixel_index(view, pixel);
        if (!isinf(times[index]) && dot(unpack_normal(normals[index]), view->sun) > 0) return pixel;
    }
    return first;
}

/* The first `sun_count` items look from pixels to the sun. The others look from blocks of pixels: to the sun from the
 * second layer, if there is one, and then to the sky. */
kernel void trace_light(TCL_PARAMS, view_t view, uint sun_count, global const float *times,
                        global const surface_t *surfaces, global const uint *normals, global sunlight_t *sunlight,
                        global uchar *skylight FILTER_PARAMS MATERIAL_PARAMS)
{
    TCL_BEGIN(task);
    bool is_block = task.item >= sun_count;
    int width = is_block ? sky_size(&view).x : view.size.x;
    int2 rows = is_block ? (rows_with(&view, SKY_APRON) + 1) >> 1 : view.rows, position;
    uint item = is_block ? task.item - sun_count : task.item;
    uint behind_count = HAS_VEIL && is_block && sun_count ? tile_count(width) * tile_count(rows.y - rows.x) * TILE * TILE : 0;
    int layer = item < behind_count;
    bool is_sun = !is_block || layer;
    if (!find_position(layer ? item : item - behind_count, width, rows, &position)) return;
    int2 pixel = layer ? sunny_pixel(&view, position, times, normals) : is_block ? sky_pixel(&view, position) : position;
    int index = layer_start(&view, layer) + pixel_index(&view, pixel);
    float t = times[index];
    float3 normal = unpack_normal(normals[index]);
#if HAS_VEIL
    global uchar *light = skylight + position.y * width + position.x;
    sunlight += layer_start(&view, layer) + position.y * width + position.x;
    if (!is_sun) *light = 255;
    else if (!task.resumed) *sunlight = 1.0f;
#else
    global uchar *light = (is_sun ? sunlight : skylight) + position.y * width + position.x;
    *light = 255;
#endif
    if (isinf(t) || (is_sun && dot(normal, view.sun) <= 0)) return;

    /* A smooth surface is lit from above its steps, or each would shadow the next. */
    surface_t surface = surfaces[index];
    float lift = grain(&view, surface, t) * smoothness(&view, surface, t) * (is_sun ? 1.8f : 1.2f);
    float3 sideways = pixel_across(&view, pixel);
    float3 offset = origin_at(&view, sideways) + t * direction_at(&view, sideways);
    offset += surface_face(&view, surface) * (0x1p-9f * voxel_width(surface) + 0x1p-20f * t) + normal * lift;
    tcl_ray ray =
        tcl_make_ray(tcl_point_at(view.eye_voxel, offset), is_sun ? view.sun_ray : sky_direction(&view, position, normal));
#if HAS_INSTANCES
    ray.width = surface_level(surface) ? 1.15f * cell_width(surface) : 0.0f; /* Its width was rounded. */
#else
    ray.level = surface_level(surface);
#endif
    ray.spread = is_sun ? SUN_SPREAD * min(view.lod, min(view.coarseness, 16.0f)) : SKY_SPREAD;
    if (!is_sun) ray.t_max = max(SKY_REACH * min(view.size.x, view.size.y) * footprint(&view, t), 4 * voxel_width(surface));
    float reach = ray.t_max;
    ray.where = WHERE;
    cut_ray(&view, &ray);

    task.weight = LIGHT_WEIGHT;
    tcl_hit hit;
#if HAS_VEIL
    materials_t materials = {colors, densities, glows};
    if (is_sun) {
        shine_through(&task, &view, &ray, materials, sunlight);
        return;
    }
    if (first_hit(&task, &ray, NEED, &hit) != TCL_HIT || !isinf(density(&view, densities, &hit))) return;
#else
    if (first_hit(&task, &ray, TCL_NO_VALUE, &hit) != TCL_HIT) return;
#endif
    if (is_stand_in(&hit)) return;
    float remoteness = is_sun ? 0.0f : hit.t / reach;
    *light = 255 * remoteness * remoteness;
}
