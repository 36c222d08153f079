/* Rays that go on past their first voxel: through glass and water, and through volumes.
 *
 * Each keeps what it has gathered in floats while it waits, and so adds the same numbers in the same order for any
 * pool. Colours are averaged as squares of sRGB, which is close to linear light and gives a single colour back exactly.
 */

#define TINT 3.0f          /* A pure colour stops its opposite 1 + TINT times as fast as itself. */
#define LEAST_LIGHT 0x1p-8f /* A ray ends once it would pass less than this. */

typedef struct {
    global const table_t *colors, *densities, *glows;
} materials_t;

INLINE float3 squared(uchar3 color)
{
    float3 shares = convert_float3(color) * (1 / 255.0f);
    return shares * shares;
}

INLINE uchar3 mean_color(float3 squares, float3 cover)
{
    return convert_uchar3(min(sqrt(squares / max(cover, 1e-20f)), 1.0f) * 255 + 0.5f);
}

#if HAS_VEIL

/* The share of each colour that passes through a cell. */
INLINE float3 passed(float3 color, float thickness)
{
    float3 hue = (color + 1e-4f) * native_recip(greatest(color) + 1e-4f);
    return native_exp2(-thickness * (1 + TINT * (1 - hue)));
}

/* Fill in a pixel's two layers and its veil, or with no `times` only ask for what they need. */
INLINE void see_through(tcl_task *task, const view_t *view, const tcl_ray *ray, materials_t materials, int index,
                        global float *times, global surface_t *surfaces, global veil_t *veils)
{
    float3 through = 1.0f, light = 0.0f, colors = 0.0f;
    float t = INFINITY, t_behind = INFINITY, speed = length(ray->direction);
    surface_t surface = make_surface((uchar3)0, (int3)0, 0), behind = surface;
    if (task->resumed && times) {
        through = veils[index].through.xyz, light = veils[index].glow.xyz, colors = veils[index].color.xyz;
        t = times[index], surface = surfaces[index];
    }
    tcl_hit hit;
    tcl_status status;
    TCL_MARCH(march, task, ray);
    march.search.merges = MERGES;
    while ((status = tcl_next(task, &march, NEED, &hit)) == TCL_HIT) {
        float stopping = density(view, materials.densities, &hit);
        if (stopping == 0) continue;
        uchar3 own = paint(view, materials.colors, &hit);
        float3 color = squared(own), given = color * glow(view, materials.glows, &hit);
        if (isinf(stopping)) {
            light += through * given;
            t_behind = hit.t, behind = surface_of(view, &hit, own);
            break;
        }
        if (isinf(t)) t = hit.t, surface = surface_of(view, &hit, own);
        float3 cover = through * (1 - passed(color, stopping * speed * (hit.t_out - hit.t)));
        colors += cover * color, light += cover * given, through -= cover;
        if (greatest(through) < LEAST_LIGHT) break;
    }
    if (!times) return;
    bool is_veiled = !isinf(t);
    if (status == TCL_WAIT) {
        veils[index].color = (float4)(colors, 0);
    } else {
        if (status == TCL_MISS) t_behind = find_floor(view, ray, &behind);
        if (!is_veiled) t = t_behind, surface = behind, t_behind = INFINITY, through = 0.0f;
        else surface.s012 = mean_color(colors, 1 - through);
        if (greatest(through) < LEAST_LIGHT) through = 0.0f;
        times[layer_start(view, 1) + index] = t_behind;
        surfaces[layer_start(view, 1) + index] = behind;
    }
    veils[index].through = (float4)(through, (float)is_veiled), veils[index].glow = (float4)(light, 0);
    times[index] = t, surfaces[index] = surface;
}

/* Dim and tint `light` by what lies along a ray to the sun. */
INLINE void shine_through(tcl_task *task, const view_t *view, const tcl_ray *ray, materials_t materials,
                          global float4 *light)
{
    float3 through = task->resumed ? (*light).xyz : (float3)1.0f;
    tcl_hit hit;
    TCL_MARCH(march, task, ray);
    march.search.merges = MERGES;
    while (tcl_next(task, &march, NEED, &hit) == TCL_HIT) {
        float stopping = density(view, materials.densities, &hit);
        if (stopping == 0 || is_stand_in(&hit)) continue;
        if (isinf(stopping)) through = 0.0f;
        else through *= passed(squared(paint(view, materials.colors, &hit)), stopping * (hit.t_out - hit.t));
        if (greatest(through) < LEAST_LIGHT) break;
    }
    *light = (float4)(through, 0);
}

#elif HAS_VOLUME

/* Give a pixel the mean colour of the voxels on its ray, each by the share that it covers, and in `gathered.w` the
 * share that is left. For a maximum intensity projection, give it the colour of the greatest value. */
INLINE void see_through(tcl_task *task, const view_t *view, const tcl_ray *ray, materials_t materials, int index,
                        global float *times, global surface_t *surfaces, global float4 *gathered)
{
    float4 sum = (float4)(0, 0, 0, 1);
    float t = INFINITY, speed = length(ray->direction);
    if (task->resumed && times) sum = gathered[index], t = times[index];
    tcl_hit hit;
    TCL_MARCH(march, task, ray);
    march.search.merges = MERGES;
    while (tcl_next(task, &march, NEED, &hit) == TCL_HIT) {
#if HAS_MAXIMUM
        t = fmin(t, hit.t);
        sum.x = fmax(sum.x, place(view, materials.colors, &hit)), sum.w = 0;
        if (sum.x >= 1) break;
#else
        float stopping = density(view, materials.densities, &hit);
        if (stopping == 0) continue;
        t = fmin(t, hit.t);
        float cover = sum.w * (1 - native_exp2(-fmin(stopping, 1e9f) * speed * (hit.t_out - hit.t)));
        sum += cover * (float4)(squared(paint(view, materials.colors, &hit)), -1.0f);
        if (sum.w < LEAST_LIGHT) break;
#endif
    }
    if (!times) return;
    uchar3 color = HAS_MAXIMUM ? as_uchar4(entry_at(materials.colors, fmin(sum.x, 1.0f))).xyz
                               : mean_color(sum.xyz, (float3)(1 - sum.w));
    gathered[index] = sum, times[index] = t, surfaces[index] = make_surface(color, (int3)0, 0);
}

#endif
