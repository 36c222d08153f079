/* What the renderer's kernels share. The host defines view_t, in treeletcl/render/view.py, and each HAS_ macro as 0 or 1,
 * so that what a style doesn't use is compiled out.
 *
 * A camera ray moves one voxel forward in unit time, so a pixel's `t` is its distance from the plane where the
 * rays start. That is the eye's, or for a distant camera `skipped` voxels ahead of it. Lengths are in voxels.
 *
 *   eye_voxel, eye_offset     Where the middle ray starts: a whole voxel, and the fraction within it
 *   right, down, forward      The camera's axes. `up` is the scene's
 *   pixel                     A pixel's side: at distance 1, or anywhere if `orthographic`
 *   size, rows                The frame's pixels, and the half-open range of rows that this launch draws
 *   lod, smooth               The options of those names, in pixels. `lod` includes the factor `coarseness`
 *   sample, share             This sample's number, and that over the number of samples
 *   center                    The frame's middle in pixels, less this sample's jitter
 *   scatter, turn             That jitter, and the cosine and sine of an angle, to vary this sample's patterns
 *   sun, sun_ray              Towards the sun's centre, and towards this sample's point on its disc
 *   normal_reach              The most pixels away that fitting a normal looks
 *   section, section_voxel    Points p with dot(section.xyz, p - section_voxel) > section.w are cut away
 *   floor_voxel, floor_radius The floor's middle and size
 *   limits                    The times at the two ends of the depth shading's colours
 *   haze, voxel_size          1 / the distance that hides half the light, or 0; a voxel in world units
 */

#define INLINE static inline __attribute__((always_inline))

/* A surface is what a pixel's ray hit: three bytes of sRGB, and then FLOOR_BIT | level << 3 | face. The face is
 * 3 + dot(normal, (1, 2, 3)), or CUT_FACE on the section plane. */
#if HAS_INSTANCES
/* In a world four more bytes follow: the face's normal, and the voxel's width as 100 + 4 log2(width). */
typedef uchar8 surface_t;
#define WITH_GRID(four, normal, width) \
    (uchar8)(four, convert_uchar3(127 * (normal) + 127.5f), (uchar)clamp(4 * native_log2(width) + 100.5f, 0.0f, 255.0f))
#else
typedef uchar4 surface_t;
#define WITH_GRID(four, normal, width) four
#endif

enum { CUT_FACE = 7, FLOOR_BIT = 128 };

INLINE surface_t make_surface(uchar3 color, int3 face, int level)
{
    int number = face.x + 2 * face.y + 3 * face.z;
    uchar4 four = (uchar4)(color, (uchar)(number + 3 | level << 3));
    return WITH_GRID(four, convert_float3(face), 1.0f);
}

INLINE int surface_level(surface_t surface) { return surface.s3 >> 3 & 15; }
INLINE bool is_cut(surface_t surface) { return HAS_SECTION && (surface.s3 & 7) == CUT_FACE; }
INLINE bool is_floor(surface_t surface) { return HAS_FLOOR && surface.s3 & FLOOR_BIT; }

INLINE float3 surface_face(const view_t *view, surface_t surface)
{
    if (is_cut(surface)) return view->section.xyz;
#if HAS_INSTANCES
    return convert_float3(convert_int3(surface.s456) - 127) * (1 / 127.0f);
#else
    int number = (surface.s3 & 7) - 3;
    return (float3)((number == 1) - (number == -1), (number == 2) - (number == -2), (number == 3) - (number == -3));
#endif
}

/* The width of a surface's voxels, and that of its cell. */
INLINE float voxel_width(surface_t surface)
{
#if HAS_INSTANCES
    return native_exp2(0.25f * (surface.s7 - 100));
#else
    return 1.0f;
#endif
}

INLINE float cell_width(surface_t surface) { return voxel_width(surface) * (1 << 2 * surface_level(surface)); }

/* A translucent frame has two layers of surfaces: the first voxel that shows, and the opaque one behind it, if the
 * first is translucent. The veil is what lies from the first up to the second. */
typedef struct {
    float4 through; /* The share of each colour that it passes. `w` is 1 if there is a veil at all. */
    float4 glow;    /* The light that it and the surface behind it give off. */
    float4 color;   /* Its squared sRGB colours, each times the share of the pixel that it covers. */
} veil_t;

#if HAS_VEIL
typedef float4 sunlight_t;
#else
typedef uchar sunlight_t;
#endif

INLINE int layer_start(const view_t *view, int layer) { return layer * view->size.x * view->size.y; }

INLINE int pixel_index(const view_t *view, int2 pixel) { return pixel.y * view->size.x + pixel.x; }

/* The view's `rows`, widened by an apron above and below, for kernels whose results a later one reads there. */
INLINE int2 rows_with(const view_t *view, int apron)
{
    return (int2)(max(view->rows.x - apron, 0), min(view->rows.y + apron, view->size.y));
}

INLINE int2 camera_rows(const view_t *view) { return rows_with(view, SKY_APRON + view->normal_reach); }

/* From the middle of the frame to a point in it, at t = 1. */
INLINE float3 across(const view_t *view, float2 from_middle)
{
    return view->pixel * (from_middle.x * view->right + from_middle.y * view->down);
}

INLINE float3 pixel_across(const view_t *view, int2 pixel)
{
    return across(view, convert_float2(pixel) - view->center);
}

/* A ray's origin, from the eye's voxel, and its direction. */
INLINE float3 origin_at(const view_t *view, float3 across)
{
    return view->eye_offset + across * (view->orthographic ? 1.0f : view->skipped);
}

INLINE float3 direction_at(const view_t *view, float3 across)
{
    return view->orthographic ? view->forward : view->forward + across;
}

/* How many voxels a pixel spans. */
INLINE float footprint(const view_t *view, float t)
{
    return view->orthographic ? view->pixel : view->pixel * (view->skipped + t);
}

/* The size of the stair steps on a surface, in voxels. Unlike the cell's width, it doesn't jump between levels. */
INLINE float grain(const view_t *view, surface_t surface, float t)
{
    return max(cell_width(surface), view->lod * footprint(view, t));
}

/* The weight of the fitted normal against the face's: 1 for voxels up to `smooth` pixels wide, 0 from twice that. */
INLINE float smoothness(const view_t *view, surface_t surface, float t)
{
    if (is_cut(surface) || is_floor(surface)) return 0.0f;
    return smoothstep(0.5f, 1.0f, view->smooth * footprint(view, t) / voxel_width(surface));
}

INLINE float greatest(float3 v) { return max(max(v.x, v.y), v.z); }

INLINE float3 unit(float3 v) { return v * rsqrt(max(dot(v, v), 1e-30f)); }

/* A normal in ten bits a component. The axes are exact. */
INLINE uint pack_normal(float3 normal)
{
    uint3 parts = convert_uint3(normal * 511 + 511.5f);
    return parts.x | parts.y << 10 | parts.z << 20;
}

INLINE float4 normal_parts(uint4 bits) { return convert_float4(as_int4(bits & 1023) - 511) * (1 / 511.0f); }
INLINE float3 unpack_normal(uint bits) { return normal_parts((uint4)bits >> (uint4)(0, 10, 20, 0)).xyz; }

/* The pixel of a 2 x 2 block that traces this sample's sky ray. The four take turns. */
INLINE int2 sky_pixel(const view_t *view, int2 block)
{
    return min(2 * block + ((int2)(view->sample, view->sample + (view->sample >> 1)) & 1), view->size - 1);
}

INLINE int2 sky_size(const view_t *view) { return (view->size + 1) >> 1; }
