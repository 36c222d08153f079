/* Rays that go on past their first voxel: through glass and water (a "veil"), and through volumes.
 *
 * A ray that waits stores its sums as the floats that they are, and so adds the same numbers in the same order for any
 * pool. Colours are averaged as squares of sRGB, which is close to linear light and gives a single colour back exactly.
 */

#define TINT 3.0f           /* A pure colour stops its opposite 1 + TINT times as fast as itself. */
#define LEAST_LIGHT 0x1p-8f /* A ray ends once it would pass less than this, */
#define MOST_THICKNESS 8.0f /* which is 2**-thickness. */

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

/* What multiplies a voxel's density for each colour of light: from 1 for its strongest, to 1 + TINT for one it lacks. */
INLINE float3 tint(float3 color) { return 1 + TINT - (color + 1e-4f) * (TINT * native_recip(greatest(color) + 1e-4f)); }

/* Consecutive cells of one colour and glow form a run, which is blended as one, to save an exp2 for each cell. While a
 * ray is on its way, the veil's spare components hold that run: `through.w` its colour as a 24-bit number, `glow.w`
 * its glow, and `color.w` its thickness, the sum of density times length. */
INLINE uchar3 run_color(const veil_t *veil) { return as_uchar4((int)veil->through.w).xyz; }

/* Blend the current run into the veil. */
INLINE void end_run(veil_t *veil)
{
    if (veil->color.w == 0) return;
    float3 color = squared(run_color(veil)), cover = veil->through.xyz * (1 - native_exp2(-veil->color.w * tint(color)));
    veil->color = (float4)(veil->color.xyz + cover * color, 0);
    veil->glow.xyz += cover * color * veil->glow.w;
    veil->through.xyz -= cover;
}

/* The time that the ray spends in a hit. In a solid leaf, the voxels that follow look the same, and are added. */
INLINE float duration(tcl_task *task, tcl_march *march, tcl_hit *hit)
{
    float sum = hit->t_out - hit->t;
    while (MERGES && hit->solid && tcl_next_in_leaf(task, march, TCL_NO_VALUE, hit)) sum += hit->t_out - hit->t;
    return sum;
}

/* Fill in a pixel's two layers and the veil between them (see veil_t). With no `times`, only request their treelets. */
INLINE void see_through(tcl_task *task, const view_t *view, const tcl_ray *ray, materials_t materials, int index,
                        global float *times, global surface_t *surfaces, global veil_t *veils)
{
    veil_t veil = {(float4)(1, 1, 1, 0), (float4)0.0f, (float4)0.0f};
    float t = INFINITY, t_behind = INFINITY, speed = length(ray->direction);
    surface_t surface = make_surface((uchar3)0, (int3)0, 0), behind = surface;
    if (task->resumed && times) veil = veils[index], t = times[index], surface = surfaces[index];
    tcl_hit hit;
    tcl_status status;
    TCL_MARCH(march, task, ray);
    march.search.merges = MERGES;
    while ((status = tcl_next(task, &march, NEED, &hit)) == TCL_HIT) {
        float stopping = density(view, materials.densities, &hit);
        if (stopping == 0) continue;
        uchar3 own = paint(view, materials.colors, &hit);
        float code = own.x | own.y << 8 | own.z << 16, given = glow(view, materials.glows, &hit);
        if (isinf(stopping) || code != veil.through.w || given != veil.glow.w) {
            end_run(&veil);
            veil.through.w = code, veil.glow.w = given;
            if (greatest(veil.through.xyz) < LEAST_LIGHT) break;
        }
        if (isinf(stopping)) { /* An opaque voxel is the second layer. */
            veil.glow.xyz += veil.through.xyz * squared(own) * given;
            t_behind = hit.t, behind = surface_of(view, &hit, own);
            break;
        }
        if (isinf(t)) t = hit.t, surface = surface_of(view, &hit, own);
        veil.color.w += stopping * speed * duration(task, &march, &hit);
        if (veil.color.w > MOST_THICKNESS) break;
    }
    if (!times) return;
    if (status != TCL_WAIT) {
        end_run(&veil);
        veil.through.w = isinf(t) ? 0.0f : 1.0f;
        if (status == TCL_MISS) t_behind = find_floor(view, ray, &behind);
        /* If no voxel was translucent, the opaque one is the first layer, and there is no second. */
        if (isinf(t)) t = t_behind, surface = behind, t_behind = INFINITY, veil.through.xyz = 0.0f;
        else surface.s012 = mean_color(veil.color.xyz, 1 - veil.through.xyz);
        if (greatest(veil.through.xyz) < LEAST_LIGHT) veil.through.xyz = 0.0f;
        times[layer_start(view, 1) + index] = t_behind;
        surfaces[layer_start(view, 1) + index] = behind;
    }
    veils[index] = veil, times[index] = t, surfaces[index] = surface;
}

/* Find the `light` that passes along a ray to the sun. While the ray waits, that holds the thickness so far. */
INLINE void shine_through(tcl_task *task, const view_t *view, const tcl_ray *ray, materials_t materials,
                          global float4 *light)
{
    float3 thickness = task->resumed ? (*light).xyz : (float3)0.0f;
    tcl_hit hit;
    tcl_status status;
    TCL_MARCH(march, task, ray);
    march.search.merges = MERGES;
    while ((status = tcl_next(task, &march, NEED, &hit)) == TCL_HIT) {
        float stopping = density(view, materials.densities, &hit);
        if (stopping == 0 || is_stand_in(&hit)) continue;
        if (isinf(stopping)) thickness = 100.0f;
        else thickness += stopping * duration(task, &march, &hit) * tint(squared(paint(view, materials.colors, &hit)));
        if (-greatest(-thickness) > MOST_THICKNESS) break;
    }
    *light = (float4)(status == TCL_WAIT ? thickness : native_exp2(-min(thickness, 100.0f)), 0);
}

#elif HAS_VOLUME

/* Blend the voxels on a pixel's ray, front to back. `gathered.w` is the share of the pixel that is still uncovered. A
 * voxel covers 1 - 2**(-density * length) of that, and adds as much of its squared colour, in 0 to 255**2, to `xyz`.
 *
 * For a maximum intensity projection, `gathered.x` is instead the greatest value so far, as a fraction of the ramp. */
INLINE void see_through(tcl_task *task, const view_t *view, const tcl_ray *ray, materials_t materials, int index,
                        global float *times, global surface_t *surfaces, global float4 *gathered)
{
    float4 sum = (float4)(0, 0, 0, 1);
    float t = INFINITY, speed = length(ray->direction);
    if (task->resumed && times) sum = gathered[index], t = times[index];
    tcl_hit hit;
    TCL_MARCH(march, task, ray);
    march.search.merges = MERGES;
#if HAS_MAXIMUM
    while (sum.x < 1 && tcl_next(task, &march, NEED, &hit) == TCL_HIT) {
        t = fmin(t, hit.t), sum.w = 0;
        do sum.x = fmax(sum.x, ramp_fraction(view, materials.colors, &hit));
        while (tcl_next_in_leaf(task, &march, NEED, &hit));
    }
#else
    while (sum.w >= LEAST_LIGHT && tcl_next(task, &march, NEED, &hit) == TCL_HIT) {
        do {
            float stopping = density(view, materials.densities, &hit);
            if (stopping == 0) continue;
            t = fmin(t, hit.t);
            float cover = sum.w * (1 - native_exp2(-fmin(stopping, 1e9f) * speed * (hit.t_out - hit.t)));
            float3 color = convert_float3(paint(view, materials.colors, &hit));
            sum += cover * (float4)(color * color, -1.0f);
        } while (sum.w >= LEAST_LIGHT && tcl_next_in_leaf(task, &march, NEED, &hit));
    }
#endif
    if (!times) return;
    uchar3 color = HAS_MAXIMUM ? as_uchar4(entry_at(materials.colors, fmin(sum.x, 1.0f))).xyz
                               : mean_color(sum.xyz, (float3)(255 * 255 * (1 - sum.w)));
    gathered[index] = sum, times[index] = t, surfaces[index] = make_surface(color, (int3)0, 0);
}

#endif
