/* The renderer's screen-space kernels: normals from depths, blurring the skylight, and shading a sample.
 * treeletcl/render/passes.py shows their order and their buffers. */

#include "render.h"

#define SUN_COLOR (float3)(1.12f, 1.01f, 0.86f)
#define SKY_COLOR (float3)(0.40f, 0.47f, 0.60f)
#define GROUND_COLOR (float3)(0.20f, 0.18f, 0.16f)
#define ZENITH (float3)(0.13f, 0.30f, 0.68f)
#define HORIZON (float3)(0.66f, 0.76f, 0.87f)
#define NADIR (float3)(0.030f, 0.040f, 0.062f)
#define NORMAL_TAPS 8
#define NORMAL_RADIUS 4.0f /* In units of `grain`. Samples vary it up to 1.6 times, so that it can't alias with steps. */
#define TERRACE_RADIUS 28.0f

#if HAS_VEIL
#define VEIL_PARAMS , global const veil_t *veils
#elif HAS_VOLUME
#define VEIL_PARAMS , global const float4 *gathered
#else
#define VEIL_PARAMS
#endif

/* Half of a spiral over the unit disc; each tap has its opposite too. */
constant float2 TAPS[NORMAL_TAPS] = {
    (float2)(0.30f, 0.00f),  (float2)(-0.15f, 0.37f), (float2)(-0.35f, -0.35f), (float2)(0.55f, -0.23f),
    (float2)(0.00f, 0.70f),  (float2)(-0.74f, -0.31f), (float2)(0.64f, -0.64f), (float2)(0.38f, 0.92f),
};

INLINE float square(float x) { return x * x; }

/* How much deeper another pixel lies than this one at `t`, in pixels: (other - t) / footprint(other). In perspective
 * that is linear in 1 / distance, and so linear across the picture of a plane. `t` may be a vector. */
#define DEEPER(view, t, other)                                                                              \
    min((fmin(other, 1e30f) - (t))                                                                           \
            * ((view)->orthographic ? 1.0f : 1 / clamp((other) + (view)->skipped, 1e-6f, 1e30f)) * (1 / (view)->pixel), \
        1e6f)

INLINE float time_at(const view_t *view, global const float *times, int x, int y)
{
    bool is_inside = (uint)x < (uint)view->size.x && (uint)y < (uint)view->size.y;
    return is_inside ? times[y * view->size.x + x] : INFINITY;
}

/* Weighted sums for a least-squares fit of h = a x + b y, where (x, y) is a tap's offset and h is its DEEPER.
 * They give the equations xx a + xy b = xh and xy a + yy b = yh. */
typedef struct {
    float xx, xy, yy, xh, yh;
} fit_t;

INLINE void add_tap(fit_t *fit, float x, float y, float weight, float weighted_rise)
{
    fit->xx += weight * x * x, fit->xy += weight * x * y, fit->yy += weight * y * y;
    fit->xh += weighted_rise * x, fit->yh += weighted_rise * y;
}

/* Solve for a and b. The plane's tangents are then right + a * direction and down + b * direction. */
INLINE float3 normal_of(const view_t *view, fit_t fit, int2 pixel)
{
    float inverse = 1 / max(fit.xx * fit.yy - fit.xy * fit.xy, 1e-6f);
    float3 direction = direction_at(view, pixel_across(view, pixel));
    return unit(cross(view->down + direction * ((fit.xx * fit.yh - fit.xy * fit.xh) * inverse),
                      view->right + direction * ((fit.yy * fit.xh - fit.xy * fit.yh) * inverse)));
}

/* A tap's offset in whole pixels. Each sample turns the spiral further. */
INLINE float2 tap_at(const view_t *view, int tap, float radius)
{
    return (float2)(rint(radius * (TAPS[tap].x * view->turn.x - TAPS[tap].y * view->turn.y)),
                    rint(radius * (TAPS[tap].x * view->turn.y + TAPS[tap].y * view->turn.x)));
}

/* Fit a plane to the depths around a pixel, whose stair steps are `step` pixels high. On a plane, two opposite taps
 * give the same slope, so the weight of `both` falls as they disagree. At a silhouette they do, and the fit falls back
 * on the `one` with the gentler slope. That has little weight, unless the other tap lies outside the frame. */
INLINE float3 fitted_normal(const view_t *view, global const float *times, int2 pixel, float t, float step, fit_t *fit)
{
    float radius = clamp(NORMAL_RADIUS * step * (1 + 0.6f * view->share), 3.0f, (float)view->normal_reach);
    float2 margin = convert_float2(min(pixel, view->size - 1 - pixel));
#pragma unroll
    for (int tap = 0; tap < NORMAL_TAPS; tap++) {
        float x = tap_at(view, tap, radius).x, y = tap_at(view, tap, radius).y;
        float ahead = DEEPER(view, t, time_at(view, times, pixel.x + (int)x, pixel.y + (int)y));
        float behind = -DEEPER(view, t, time_at(view, times, pixel.x - (int)x, pixel.y - (int)y));
        float gentler = fabs(ahead) < fabs(behind) ? ahead : behind;
        float tolerance = 3 * step + 0.3f * radius + min(fabs(gentler), 8 * radius);
        float both = native_recip(square(1 + square((ahead - behind) * native_recip(tolerance))));
        bool is_cut_off = fabs(x) > margin.x || fabs(y) > margin.y;
        float one = (is_cut_off ? 0.5f : 0.03f) * native_recip(square(1 + square(gentler * (0.25f / radius))));
        add_tap(fit, x, y, both + one, both * 0.5f * (ahead + behind) + one * gentler);
    }
    return normal_of(view, *fit, pixel);
}

/* A surface that nearly faces along an axis has steps too wide for that fit, which show as terraces. So add taps from
 * much farther away, if their two sides agree to within about three steps. Use the result only if it is near the first
 * normal, since otherwise it has crossed a real edge. */
INLINE float3 without_terraces(const view_t *view, global const float *times, int2 pixel, float t, float step,
                               fit_t fit, float3 normal)
{
    float gentleness = smoothstep(0.93f, 0.97f, greatest(fabs(normal)));
    if (gentleness == 0) return normal;
    float radius = min(TERRACE_RADIUS * step, (float)view->normal_reach) * (1 - 0.4f * view->share);
    float per_step = fabs(dot(normal, direction_at(view, pixel_across(view, pixel)))) / step;
#pragma unroll
    for (int tap = 2; tap < NORMAL_TAPS; tap++) {
        float x = tap_at(view, tap, radius).x, y = tap_at(view, tap, radius).y;
        float ahead = DEEPER(view, t, time_at(view, times, pixel.x + (int)x, pixel.y + (int)y));
        float behind = -DEEPER(view, t, time_at(view, times, pixel.x - (int)x, pixel.y - (int)y));
        float weight = clamp(3.2f - fabs(ahead - behind) * per_step, 0.0f, 1.0f);
        if (fabs(ahead) * per_step < radius * 4 / step) add_tap(&fit, x, y, weight, weight * 0.5f * (ahead + behind));
    }
    float3 wide = normal_of(view, fit, pixel);
    return mix(normal, wide, gentleness * smoothstep(0.95f, 0.975f, dot(normal, wide)));
}

/* The first sample also gives the frame's depths. The third dimension counts layers. */
kernel void find_normals(view_t view, global const float *times, global const surface_t *surfaces, global uint *normals,
                         global float *depths)
{
    int2 rows = rows_with(&view, SKY_APRON), pixel = (int2)(get_global_id(0), get_global_id(1) + rows.x);
    if (pixel.x >= view.size.x || pixel.y >= rows.y) return;
    int first = layer_start(&view, HAS_VEIL ? get_global_id(2) : 0), index = first + pixel_index(&view, pixel);
    float t = times[index];
    float3 direction = direction_at(&view, pixel_across(&view, pixel)), normal = 0.0f;
    if (view.sample == 0 && !first) depths[index] = (view.skipped + t) * sqrt(dot(direction, direction)) * view.voxel_size;
    if (t > 0 && t < INFINITY) {
        surface_t surface = surfaces[index];
        float share = HAS_VOLUME ? 0.0f : smoothness(&view, surface, t);
        normal = surface_face(&view, surface);
        if (share > 0) {
            float step = grain(&view, surface, t) / footprint(&view, t);
            fit_t fit = {1e-3f, 0, 1e-3f, 0, 0};
            float3 fitted = fitted_normal(&view, times + first, pixel, t, step, &fit);
            /* A moving view has only the first sample, and no time for more. */
            if (view.sample > 0) fitted = without_terraces(&view, times + first, pixel, t, step, fit, fitted);
            normal = unit(mix(normal, fitted, share));
        }
    }
    normals[index] = pack_normal(normal);
}

/* A bilateral filter of the skylight, which has a value for each 2 x 2 block. A pixel averages the 4 x 4 blocks around
 * it, weighted by how near they lie to its tangent plane and how alike their normals are. The four pixels around a
 * corner of blocks read the same ones, so an item takes those four, one in each lane of a vector. */
kernel void find_openness(view_t view, global const float *times, global const uint *normals,
                          global const uchar *skylight, global uchar *openness)
{
    int2 corner = (int2)(get_global_id(0), get_global_id(1) + view.rows.x / 2), size = sky_size(&view);
    if (2 * corner.x > view.size.x || 2 * corner.y > view.rows.y) return;
    int4 x = clamp(2 * corner.x - (int4)(0, 1, 0, 1), (int4)0, (int4)(view.size.x - 1));
    int4 y = clamp(2 * corner.y - (int4)(0, 0, 1, 1), (int4)view.rows.x, (int4)(view.rows.y - 1));
    int4 index = y * view.size.x + x;
    float4 t = (float4)(times[index.s0], times[index.s1], times[index.s2], times[index.s3]);
    if (all(isinf(t))) return;
    uint4 packed = (uint4)(normals[index.s0], normals[index.s1], normals[index.s2], normals[index.s3]);
    float4 normal_x = normal_parts(packed), normal_y = normal_parts(packed >> 10);
    float4 normal_z = normal_parts(packed >> 20);
#define ALONG(v) (normal_x * (v).x + normal_y * (v).y + normal_z * (v).z)
    float4 slope_x = ALONG(view.right), slope_y = ALONG(view.down), facing = ALONG(view.forward);
    float4 aside = slope_x * (convert_float4(x) - view.center.x) + slope_y * (convert_float4(y) - view.center.y);
    facing = min(view.orthographic ? facing : facing + view.pixel * aside, -0.1f);

    float4 total = 255e-4f, weights = 1e-4f;
#pragma unroll
    for (int tap = 0; tap < 16; tap++) {
        int2 block = clamp(corner - 2 + (int2)(tap & 3, tap >> 2), (int2)0, size - 1), other = sky_pixel(&view, block);
        int other_index = pixel_index(&view, other);
        float3 other_normal = unpack_normal(normals[other_index]);
        /* The other pixel's distance from the tangent plane, in pixels. */
        float4 off_plane = DEEPER(&view, t, times[other_index]) * facing + slope_x * convert_float4(other.x - x)
                           + slope_y * convert_float4(other.y - y);
        float4 likeness = max(ALONG(other_normal), 0.0f);
        float4 weight = (0.02f + likeness * likeness) * native_recip(1 + 0.16f * off_plane * off_plane);
        total += weight * skylight[block.y * size.x + block.x];
        weights += weight;
    }
    uchar4 open = convert_uchar4(min(total / weights + 0.5f, 255.0f));
    openness[index.s0] = open.s0, openness[index.s1] = open.s1;
    openness[index.s2] = open.s2, openness[index.s3] = open.s3;
}

/* The sky's light in a direction. Below the horizon it darkens to NADIR, or with haze stays the horizon's. */
INLINE float3 sky(const view_t *view, float3 direction)
{
    float height = max(dot(direction, view->up), view->haze > 0 ? 0.0f : -1.0f);
    float away = square(square(1 - fabs(height))), glow = square(square(max(dot(direction, view->sun), 0.0f)));
    float3 color = mix(height > 0 ? ZENITH : NADIR, HORIZON, away * (height > 0 ? away : 1.0f));
    return mix(color, (float3)(1.0f, 0.93f, 0.8f), 0.5f * glow);
}

/* Tone mapping. Light up to 0.6 is unchanged. Brighter light approaches 1 and keeps its hue, instead of clipping. */
INLINE float3 shoulder(float3 light)
{
    float peak = max(max(light.x, light.y), max(light.z, 0.6f)), over = peak - 0.6f;
    return light * ((0.6f + 0.4f * over * rsqrt(0.16f + square(over))) / peak);
}

INLINE float3 lit(const view_t *view, float3 albedo, float3 normal, float3 sunlight, float open)
{
    albedo = 0.01f + 0.99f * albedo; /* Pure black would show no shading. */
    float3 ambient = mix(GROUND_COLOR, SKY_COLOR, 0.5f + 0.5f * dot(normal, view->up));
    /* A fill light from beside the camera, or sides in shadow would look flat. */
    ambient *= 0.72f + 0.55f * max(dot(normal, 0.6f * view->right - 0.8f * view->forward), 0.0f);
    /* Fake one bounce: assume that whatever hides the sky has this surface's colour. */
    ambient *= square(open) + (1 - square(open)) * (0.1f + 0.3f * albedo);
    /* The sun is dimmed a little in hollows too, or it would flatten them. */
    sunlight *= max(dot(normal, view->sun), 0.0f) * (0.6f + 0.4f * open);
    return albedo * (ambient + SUN_COLOR * sunlight);
}

/* A polynomial stands in for the power, to within 0.03 in 255. On PoCL, native_powr takes as long as all the rays. */
INLINE float to_srgb(float light)
{
    float root = native_sqrt(native_sqrt(clamp(light, 0.0f, 1.0f)));
    float curve = (((0.077564f * root - 0.32485f) * root + 1.112072f) * root + 0.200495f) * root - 0.065227f;
    return light <= 0.0031308f ? 12.92f * light : curve;
}

INLINE float from_srgb(global const float *linear, float value) { return linear[(int)(value * 255 + 0.5f)]; }

INLINE float3 albedo_of(global const float *linear, surface_t surface)
{
    return (float3)(linear[surface.s0], linear[surface.s1], linear[surface.s2]);
}

INLINE float3 sunlight_at(const view_t *view, global const sunlight_t *sunlight, int index)
{
#if HAS_VEIL
    return view->has_shadows ? sunlight[index].xyz : (float3)1.0f;
#else
    return (float3)(view->has_shadows ? sunlight[index] * (1 / 255.0f) : 1.0f);
#endif
}

/* What lies behind the scene, with premultiplied alpha. */
INLINE float4 backdrop(const view_t *view, float3 outlook)
{
    return view->has_sky ? (float4)(sky(view, outlook), 1.0f) : view->background;
}

/* The floor fades into the backdrop towards its rim. Over a transparent one, only its shadows show. */
INLINE float4 on_floor(const view_t *view, float4 behind, float3 sideways, float t, float3 light, float3 albedo)
{
    float3 from_middle = convert_float3(view->eye_voxel - view->floor_voxel) + origin_at(view, sideways)
                         + t * direction_at(view, sideways);
    float cover = square(1 - smoothstep(0.25f, 1.0f, length(from_middle) / view->floor_radius));
    if (behind.w > 0) return mix(behind, (float4)(shoulder(light), 1.0f), cover);
    return (float4)(0, 0, 0, cover * max(1 - light.y / lit(view, albedo, view->up, (float3)1.0f, 1.0f).y, 0.0f));
}

/* Glass and water mirror the sky, most at a glancing angle (Schlick's formula), and glint in the sun. */
INLINE float4 with_sheen(const view_t *view, float4 sum, float3 outlook, float3 normal, float3 sunlight)
{
    float facing = min(fabs(dot(outlook, normal)), 1.0f);
    float3 mirrored = outlook + 2 * facing * normal;
    float share = 0.02f + 0.6f * (1 - facing) * square(square(1 - facing));
    float glint = 0.5f * square(square(max(1 - 12 * (1 - dot(mirrored, view->sun)), 0.0f)));
    return mix(sum, (float4)(sky(view, mirrored), 1.0f), share) + (float4)(SUN_COLOR * sunlight * (glint * sum.w), 0);
}

/* Add a sample to the `sums` of those before it. Keep the new sums if asked to, and show them if there are `colors`. */
kernel void shade(view_t view, global const float *times, global const surface_t *surfaces, global const uint *normals,
                  global const sunlight_t *sunlight, global const uchar *openness, global const float *linear,
                  global float4 *sums, int keeps, global uchar4 *colors VEIL_PARAMS)
{
    int2 pixel = (int2)(get_global_id(0), get_global_id(1) + view.rows.x);
    if (pixel.x >= view.size.x || pixel.y >= view.rows.y) return;
    int index = pixel_index(&view, pixel);
    float t = times[index];
    surface_t surface = surfaces[index];
    float3 albedo = albedo_of(linear, surface);
    float3 normal = unpack_normal(normals[index]), sideways = pixel_across(&view, pixel);
    /* Parallel rays would all see one colour of sky, so they borrow a narrow perspective. */
    float3 outlook = unit(view.forward + sideways * (view.orthographic ? 0.5f / (view.pixel * view.size.y) : 1.0f));

    float4 sum = (float4)(albedo, 1.0f);
    if (isinf(t) && view.shading != SHADING_STEPS) {
        sum = backdrop(&view, outlook);
    } else if (view.shading == SHADING_LIT) {
        float open = view.has_occlusion ? openness[index] * (1 / 255.0f) : 1.0f;
        float3 light = lit(&view, albedo, HAS_VEIL && t == 0 ? view.up : normal, sunlight_at(&view, sunlight, index), open);
        if (is_floor(surface)) sum = on_floor(&view, backdrop(&view, outlook), sideways, t, light, albedo);
        else sum.xyz = shoulder(light);
    } else if (view.shading == SHADING_NORMAL) {
        float3 code = 0.5f + 0.5f * normal;
        sum.xyz = (float3)(from_srgb(linear, code.x), from_srgb(linear, code.y), from_srgb(linear, code.z));
    } else if (view.shading >= SHADING_TREELET && view.shading < SHADING_STEPS) {
        sum.xyz *= 0.35f + 0.65f * max(dot(normal, unit(view.sun - view.forward)), 0.0f);
    }

#if HAS_VOLUME
    if (!isinf(t)) sum = mix(sum, backdrop(&view, outlook), gathered[index].w);
#elif HAS_VEIL
    float3 through = veils[index].through.xyz, glow = veils[index].glow.xyz;
    if (greatest(through) > 0) {
        int back = layer_start(&view, 1) + index;
        float4 behind = backdrop(&view, outlook);
        if (!isinf(times[back])) {
            float3 own = albedo_of(linear, surfaces[back]);
            int block = layer_start(&view, 1) + (pixel.y >> 1) * sky_size(&view).x + (pixel.x >> 1);
            float3 light = lit(&view, own, unpack_normal(normals[back]), sunlight_at(&view, sunlight, block), 1.0f);
            if (is_floor(surfaces[back])) behind = on_floor(&view, behind, sideways, times[back], light, own);
            else behind = (float4)(view.shading == SHADING_LIT ? shoulder(light) : own, 1.0f);
        }
        sum = mix(sum, behind, (float4)(through, min(min(through.x, through.y), through.z)));
    }
    if (view.shading == SHADING_LIT) {
        if (veils[index].through.w && t > 0) sum = with_sheen(&view, sum, outlook, normal, sunlight_at(&view, sunlight, index));
        /* Add the glow. Above 1 it turns towards white. */
        sum.xyz += (glow + 0.15f * max(greatest(glow) - 1, 0.0f)) / max(greatest(glow), 1.0f) * max(1 - sum.xyz, 0.0f);
    }
#endif
    if (view.haze > 0 && view.shading == SHADING_LIT && !isinf(t))
        sum.xyz = mix(sky(&view, outlook) * sum.w, sum.xyz, native_exp2(-square(view.haze * (view.skipped + t))));

    if (view.sample > 0) sum += sums[index];
    if (keeps) sums[index] = sum;
    if (!colors) return;
    float3 light = sum.xyz / max(sum.w, 1e-6f);
    float4 color = (float4)(to_srgb(light.x), to_srgb(light.y), to_srgb(light.z), sum.w / (view.sample + 1));
    /* Dithering keeps the sky free of bands. */
    float dither = isinf(t) && view.has_sky ? (((pixel.x ^ pixel.y) & 1) * 2 + (pixel.y & 1) + 0.5f) / 4 : 0.5f;
    colors[index] = convert_uchar4(clamp(color, 0.0f, 1.0f) * 255 + dither);
}
