/* The renderer's rays. The host defines PAINT(hit), the colour of a hit, and NEED, whether that takes a value. */

#include "treeletcl.h"
#include "render.h"

/* Requests count by the pixels that make them, and by how wrong those pixels look meanwhile. */
enum { PREFETCH_WEIGHT = 1, LIGHT_WEIGHT = 2, CAMERA_WEIGHT = 8 };

#define CLAY (uchar3)(204, 194, 180)
#define MANY_STEPS 32.0f
#define LEVEL_BLEND 0.15f /* Later samples change level this much sooner, which hides the seam. */
#define SUN_SPREAD (1 / 128.0f) /* Less than the sun's own width, which hides it. */
#define SKY_SPREAD (1 / 10.0f)
#define SKY_REACH 0.2f /* Of the frame's shorter side. Beyond that nothing darkens a surface, so rooms stay lit. */

INLINE int tile_count(int pixels) { return (pixels + TILE - 1) / TILE; }

/* Items go tile by tile over some rows. Returns false for those that overhang. */
INLINE bool find_place(uint item, int width, int2 rows, int2 *place)
{
    uint tile = item / (TILE * TILE), columns = tile_count(width);
    *place = (int2)(tile % columns, tile / columns) * TILE + (int2)(item % TILE, item / TILE % TILE + rows.x);
    return place->x < width && place->y < rows.y;
}

INLINE tcl_ray camera_ray(const view_t *view, float3 across, float blend)
{
    tcl_ray ray = tcl_make_ray(tcl_point_at(view->eye_voxel, origin_at(view, across)), direction_at(view, across));
    ray.level = (31 - clz((int)clamp(view->lod * footprint(view, 0), 1.0f, 0x1p30f))) / 2;
    if (!view->orthographic) ray.spread = view->lod * view->pixel * (1 + LEVEL_BLEND * blend);
    return ray;
}

/* Where the camera rays of each tile may start, whatever the sample. */
kernel void find_starts(TCL_PARAMS, view_t view, global float *starts)
{
    TCL_BEGIN(task);
    int2 rows = camera_rows(&view), tile;
    int columns = tile_count(view.size.x);
    if (!find_place(task.item, columns, (int2)(0, tile_count(rows.y - rows.x)), &tile)) return;
    float2 from_middle = convert_float2(2 * (TILE * tile + (int2)(0, rows.x)) + TILE - view.size) / 2;
    tcl_ray middle = camera_ray(&view, across(&view, from_middle), 1.0f);
    float3 extent = (TILE / 2 + 0.01f) * view.pixel * (fabs(view.right) + fabs(view.down)), none = 0.0f;
    starts[tile.y * columns + tile.x] =
        tcl_beam(&task, &middle, view.orthographic ? extent : extent * view.skipped, view.orthographic ? none : extent);
}

INLINE uchar3 ramp(global const uchar4 *table, float place)
{
    return !isfinite(place) ? (uchar3)128 : table[(int)(clamp(place, 0.0f, 1.0f) * 255 + 0.5f)].xyz;
}

INLINE uchar3 mapped(const view_t *view, global const uchar4 *table, float value)
{
    return ramp(table, (value - view->limits.x) / (view->limits.y - view->limits.x));
}

/* A value less the base that follows the table's 256 colours, rounded only after the subtraction. */
#define BASE(type, table) (*(global const type *)((table) + 256))
#define INTEGER_FROM_BASE(type, value, table) \
    (abs_diff((type)(value), BASE(type, table)) * ((value) < BASE(type, table) ? -1.0f : 1.0f))

/* a - b for the bits of two float64 numbers, or NaN if `a` isn't finite. */
INLINE float double_difference(ulong a_bits, ulong b_bits)
{
    tcl_real a = tcl_from_double(a_bits), b = tcl_from_double(b_bits);
    if (tcl_log2(a) > TCL_NO_LOG2) return NAN;
    int exponent = max(a.exponent, b.exponent);
    a.significand = (a.significand >> min(exponent - a.exponent, 63)) - (b.significand >> min(exponent - b.exponent, 63));
    a.exponent = exponent;
    return tcl_to_float(a, 0);
}

/* The middle of the cell that was hit, along the up axis of tree space. */
INLINE float height_of(const view_t *view, const tcl_hit *hit)
{
    return dot(view->up, convert_float3(hit->voxel) + 0.5f * (1 << 2 * hit->level));
}

INLINE uchar3 surface_color(const view_t *view, global const uchar4 *table, const tcl_hit *hit)
{
    switch (view->shading) {
    case SHADING_DEPTH: return mapped(view, table, hit->t);
    case SHADING_TREELET: return table[hit->slot & 255].xyz;
    case SHADING_LEVEL: return table[hit->level + 2].xyz;
    case SHADING_RESIDENCY: return hit->exact ? (uchar3)(120, 190, 130) : (uchar3)(235, 70, 50);
    case SHADING_STEPS: return ramp(table, hit->steps / MANY_STEPS);
    default: return PAINT(hit);
    }
}

/* With no `times`, the rays only ask for what a coming frame will need. */
kernel void trace_camera(TCL_PARAMS, view_t view, global const float *starts, global const uchar4 *table,
                         global float *times, global uchar4 *surfaces)
{
    TCL_BEGIN(task);
    int2 pixel;
    if (!find_place(task.item, view.size.x, camera_rows(&view), &pixel)) return;
    task.weight = times ? CAMERA_WEIGHT : PREFETCH_WEIGHT;
    tcl_ray ray = camera_ray(&view, pixel_across(&view, pixel), view.share);
    if (starts) ray.t_min = starts[task.item / (TILE * TILE)];
    tcl_hit hit;
    tcl_status status = tcl_trace(&task, &ray, NEED, &hit);
    if (status == TCL_WAIT || !times) return;
    int index = pixel_index(&view, pixel);
    times[index] = status == TCL_HIT ? hit.t : INFINITY;
    if (status == TCL_HIT) surfaces[index] = make_surface(surface_color(&view, table, &hit), hit.normal, hit.level);
    else surfaces[index] = (uchar4)(ramp(table, hit.steps / MANY_STEPS), 0);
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

/* The first `sun_count` items look from pixels to the sun, and the others from blocks of pixels to the sky. */
kernel void trace_light(TCL_PARAMS, view_t view, uint sun_count, global const float *times,
                        global const uchar4 *surfaces, global const uint *normals, global uchar *sunlight,
                        global uchar *skylight)
{
    TCL_BEGIN(task);
    bool is_sun = task.item < sun_count;
    int width = is_sun ? view.size.x : sky_size(&view).x;
    int2 rows = is_sun ? view.rows : (rows_with(&view, SKY_APRON) + 1) >> 1, place;
    if (!find_place(is_sun ? task.item : task.item - sun_count, width, rows, &place)) return;
    global uchar *light = (is_sun ? sunlight : skylight) + place.y * width + place.x;
    int2 pixel = is_sun ? place : sky_pixel(&view, place);
    int index = pixel_index(&view, pixel);
    float t = times[index];
    float3 normal = unpack_normal(normals[index]);
    *light = 255;
    if (isinf(t) || (is_sun && dot(normal, view.sun) <= 0)) return;

    /* A smooth surface is lit from above its steps, or each would shadow the next. */
    uchar4 surface = surfaces[index];
    float lift = grain(&view, surface, t) * smoothness(&view, t) * (is_sun ? 1.8f : 1.2f);
    float3 sideways = pixel_across(&view, pixel);
    float3 offset = origin_at(&view, sideways) + t * direction_at(&view, sideways);
    offset += surface_face(surface) * (0x1p-9f + 0x1p-20f * t) + normal * lift;
    tcl_ray ray =
        tcl_make_ray(tcl_point_at(view.eye_voxel, offset), is_sun ? view.sun_ray : sky_direction(&view, place, normal));
    ray.level = surface_level(surface);
    ray.spread = is_sun ? SUN_SPREAD * min(view.lod, min(view.coarseness, 16.0f)) : SKY_SPREAD;
    if (!is_sun) ray.t_max = max(SKY_REACH * min(view.size.x, view.size.y) * footprint(&view, t), 4.0f);

    task.weight = LIGHT_WEIGHT;
    tcl_hit hit;
    if (tcl_trace(&task, &ray, TCL_NO_VALUE, &hit) != TCL_HIT) return;
    /* A missing treelet nearby is more likely the surface itself than something in the way. */
    if (!hit.exact && hit.t < 4 << 2 * hit.level) return;
    float remoteness = is_sun ? 0.0f : hit.t / ray.t_max;
    *light = 255 * remoteness * remoteness;
}
