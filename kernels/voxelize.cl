// Conservative voxelization: the voxels that triangles touch, and where columns of voxels cross them.
//
// Every answer is decided in integers, so it is the same on every device. Positions count in 1 / UNITS of
// a voxel, and voxel i is the closed range from i * UNITS to (i + 1) * UNITS - 1. No edge spans more than
// 2**23 units along an axis, so a product of two differences stays within 2**46.
//
// A triangle is scanned in rows of voxels. The rows of all triangles are numbered consecutively, and each
// work-item takes an equal share. Records come out in any order.

#include "voxelize_constants.h"

#define UNITS (1L << UNIT_BITS)
#define WEIGHT_BITS 15
#define HELD_RECORDS 32
#define RECENT_RECORDS 4

// Records are buffered, so that few atomics are needed. `total` also counts those beyond `capacity`.
typedef struct {
    global int *total, *voxels, *values;
    int capacity, count;
    int4 held[HELD_RECORDS];
} Output;

void start_output(Output *out, global int *total, int capacity, global int *voxels, global int *values)
{
    out->total = total;
    out->capacity = capacity;
    out->voxels = voxels;
    out->values = values;
    out->count = 0;
    for (int back = 1; back <= RECENT_RECORDS; back++)
        out->held[HELD_RECORDS - back] = (int4)1; // No record of put_once equals this.
}

void flush(Output *out)
{
    int start = atomic_add(out->total, out->count);
    for (int i = 0; i < min(out->count, out->capacity - start); i++) {
        vstore3(out->held[i].xyz, start + i, out->voxels);
        out->values[start + i] = out->held[i].w;
    }
    out->count = 0;
}

void put(Output *out, long3 voxel, int value)
{
    out->held[out->count++] = (int4)(convert_int3(voxel), value);
    if (out->count == HELD_RECORDS)
        flush(out);
}

// Put a voxel that has no value, unless one of the last few is the same. Neighbouring small triangles touch
// the same voxels, and each repeat would have to be sorted.
void put_once(Output *out, long3 voxel)
{
    int4 record = (int4)(convert_int3(voxel), 0);
    bool is_repeat = false;
    for (int back = 1; back <= RECENT_RECORDS; back++)
        is_repeat |= all(out->held[(out->count - back) & (HELD_RECORDS - 1)] == record);
    out->held[out->count] = record;
    out->count += !is_repeat;
    if (out->count == HELD_RECORDS)
        flush(out);
}

// A corner of a triangle: x, y, z; its column and row in the texture; and red, green, blue.
// The last five count in 1 / 2**FRACTION_BITS.
typedef long8 Corner;

// `triangles` holds `count` values in a row for each corner of each component.
Corner load_corner(global const long *triangles, int count, int triangle, int corner, bool has_color)
{
    global const long *at = triangles + corner * count + triangle;
    int step = 3 * count;
    Corner loaded = 0;
    loaded.s012 = (long3)(at[0], at[step], at[2 * step]);
    if (has_color) {
        loaded.s345 = (long3)(at[3 * step], at[4 * step], at[5 * step]);
        loaded.s67 = (long2)(at[6 * step], at[7 * step]);
    }
    return loaded;
}

// The three edge functions of a triangle in a plane, one in each lane. The point (a, b) is inside if
// `along * a + across * b + offset >= 0` in all three.
typedef struct {
    long3 along, across, offset;
} Edges;

// `a` and `b` hold one coordinate of each corner, and `area` has the sign of their winding.
Edges edges_of(long3 a, long3 b, long area)
{
    long side = area < 0 ? -1 : 1;
    Edges edges;
    edges.along = (b.yzx - b.zxy) * side;
    edges.across = (a.zxy - a.yzx) * side;
    edges.offset = -edges.along * a.yzx - edges.across * b.yzx;
    return edges;
}

// Lane i is twice the area that the point spans with the edge opposite corner i.
long3 edge_values(Edges edges, long a, long b)
{
    return edges.along * a + edges.across * b + edges.offset;
}

// Move the edges outwards, so that a voxel's lowest corner passes an edge if any point of the voxel did.
// Oclgrind miscomputes max and min of a vector and a scalar, so both are vectors here and below.
Edges widened(Edges edges)
{
    edges.offset += (max(edges.along, (long3)0) + max(edges.across, (long3)0)) * (UNITS - 1);
    return edges;
}

bool is_inside(long3 values) { return (values.x | values.y | values.z) >= 0; }
long least(long3 v) { return min(v.x, min(v.y, v.z)); }
long greatest(long3 v) { return max(v.x, max(v.y, v.z)); }
long3 cross_product(long3 p, long3 q) { return p.yzx * q.zxy - p.zxy * q.yzx; }

// Narrow the range of cells k to those where `value + k * step` is not negative.
long2 clip_to_edge(long2 range, long value, long step)
{
    if (value + range.x * step < 0) {
        if (value + range.y * step < 0)
            return (long2)(1, 0);
        range.x += (step - 1 - value - range.x * step) / step;
    } else if (value + range.y * step < 0) {
        range.y = range.x + (value + range.x * step) / -step;
    }
    return range;
}

// The first and last cell of the row at `a` whose point, `inset` into the cell, is inside the edges.
long2 row_range(Edges edges, long a, long inset, long last_cell)
{
    long3 values = edge_values(edges, a, inset), steps = edges.across * UNITS;
    long2 range = clip_to_edge((long2)(0, last_cell), values.x, steps.x);
    if (range.x <= range.y)
        range = clip_to_edge(range, values.y, steps.y);
    if (range.x <= range.y)
        range = clip_to_edge(range, values.z, steps.z);
    return range;
}

// The barycentric weights at a point inside the triangle, from its edge values. They sum to 2**WEIGHT_BITS.
long3 weights_inside(long3 values)
{
    long total = values.x + values.y + values.z;
    long first = (values.x << WEIGHT_BITS) / total, second = (values.y << WEIGHT_BITS) / total;
    return (long3)(first, second, (1L << WEIGHT_BITS) - first - second);
}

// The barycentric weights at the point of the triangle that is nearest to (pa, pb), in the plane.
long3 weights_nearest(Edges edges, long3 a, long3 b, long pa, long pb)
{
    long3 values = edge_values(edges, pa, pb);
    if (is_inside(values) && greatest(values) > 0)
        return weights_inside(values);
    // Lane i is the edge from corner i to the next.
    long3 da = a.yzx - a, db = b.yzx - b;
    long3 lengths = max(da * da + db * db, (long3)1);
    long3 ahead = (clamp((pa - a) * da + (pb - b) * db, (long3)0, lengths) << WEIGHT_BITS) / lengths;
    long3 off_a = a + (da * ahead >> WEIGHT_BITS) - pa, off_b = b + (db * ahead >> WEIGHT_BITS) - pb;
    long3 distances = off_a * off_a + off_b * off_b, behind = (1L << WEIGHT_BITS) - ahead;
    long nearest = least(distances);
    if (distances.x == nearest)
        return (long3)(behind.x, ahead.x, 0);
    return distances.y == nearest ? (long3)(0, behind.y, ahead.y) : (long3)(ahead.z, 0, behind.z);
}

Corner blend(const Corner *corners, long3 weights)
{
    return (corners[0] * weights.x + corners[1] * weights.y + corners[2] * weights.z) >> WEIGHT_BITS;
}

// A `width` of 0 means that the triangles have no colour. Rows count from the bottom of the image.
// A point is shown if its alpha times the texel's is at least `cutoff`.
typedef struct {
    global const uchar *texels;
    int width, height, wrap_u, wrap_v, channels, cutoff;
} Texture;

// Unless the texture is clamped, the host has moved `position` by whole repeats so that it is not negative.
long wrapped(long position, long size, int wrap)
{
    if (wrap == CLAMP)
        return clamp(position, 0L, size - 1);
    if (wrap == REPEAT)
        return position % size;
    position %= 2 * size;
    return min(position, 2 * size - 1 - position);
}

// Red, green, blue, and 1 if the point is shown. `alphas` has each corner's.
uchar4 color_at(const Corner *corners, long3 alphas, long3 weights, const Texture *texture)
{
    Corner point = blend(corners, weights);
    // A texel includes its lower edges. Rounded weights err by up to 2 / 2**WEIGHT_BITS of the triangle's
    // range, so adding that puts a point on an edge into the texel that starts there. At the upper end of
    // the range, as at u = 1, the point stays in the last texel that the triangle covers.
    long2 low = min(corners[0].s34, min(corners[1].s34, corners[2].s34));
    long2 high = max(corners[0].s34, max(corners[1].s34, corners[2].s34));
    long2 position = point.s34 + ((high - low) >> (WEIGHT_BITS - 1)) + 1;
    position = max(low, min(position, high - 1)) >> FRACTION_BITS;
    long row = texture->height - 1 - wrapped(position.y, texture->height, texture->wrap_v);
    long index = row * texture->width + wrapped(position.x, texture->width, texture->wrap_u);
    global const uchar *texel = texture->texels + index * texture->channels;

    long white = 255L << FRACTION_BITS;
    long3 color = (point.s567 * convert_long3(vload3(0, texel)) + white / 2) / white;
    long3 shares = alphas * weights;
    long alpha = (shares.x + shares.y + shares.z) >> WEIGHT_BITS;
    alpha *= texture->channels == 4 ? texel[3] : 255;
    return (uchar4)(convert_uchar3(color), (uchar)(alpha >= texture->cutoff));
}

// A normal of a plane that holds the triangle, also where that is only a line or a point.
long3 plane_normal(long3 p, long3 q, long3 normal)
{
    if (normal.x | normal.y | normal.z)
        return normal;
    long3 line = (p.x | p.y | p.z) ? p : q;
    return (line.x | line.y) ? (long3)(-line.y, line.x, 0) : (long3)(1, 0, 0);
}

// For sizes below 2**55. It goes by way of int, since Intel's runtime converts a long in a library call.
float to_float(long n) { return (int)(n >> 24) * 0x1p24f + (int)(n & 0xffffff); }

long3 rotated(long3 v, int turns) { return turns == 0 ? v : turns == 1 ? v.yzx : v.zxy; }

// Eight linear functions of a voxel (i, j, k). If none is negative, the voxel overlaps the triangle as seen
// along u (three lanes) and along v (three more), and is neither wholly below nor wholly above its plane.
// The plane's terms may overflow, but within five voxels of it their sum is below 2**63, and therefore right.
typedef struct {
    ulong8 per_i, per_j, per_k, offset;
} Tests;

Tests tests_of(long3 u, long3 v, long3 w, long3 areas, long3 normal)
{
    Edges along_u = widened(edges_of(v, w, areas.x)), along_v = widened(edges_of(w, u, areas.y));
    ulong3 at_corner = as_ulong3(normal) * as_ulong3((long3)(u.x, v.x, w.x));
    ulong3 above = as_ulong3(max(normal, (long3)0) * (UNITS - 1)) - at_corner;
    ulong3 below = at_corner - as_ulong3(min(normal, (long3)0) * (UNITS - 1));
    Tests tests;
    tests.per_i = as_ulong8((long8)((long3)0, along_v.across, normal.x, -normal.x) * UNITS);
    tests.per_j = as_ulong8((long8)(along_u.along, (long3)0, normal.y, -normal.y) * UNITS);
    tests.per_k = as_ulong8((long8)(along_u.across, along_v.along, normal.z, -normal.z) * UNITS);
    tests.offset = (ulong8)(as_ulong3(along_u.offset), as_ulong3(along_v.offset),
                            above.x + above.y + above.z, below.x + below.y + below.z);
    return tests;
}

// A voxel touches a triangle if it overlaps its box, its plane, and its projection along each axis. The axes
// are permuted to (u, v, w), with w nearest the normal, so that a column along w has at most three such voxels.
// For each row i along u, the projection along w gives the range of columns j, and `Tests` their voxels k.
void surface_rows(const Corner *corners, long3 alphas, int2 rows, const Texture *texture, Output *out)
{
    long3 p0 = corners[0].s012, p1 = corners[1].s012, p2 = corners[2].s012;
    long3 base = min(p0, min(p1, p2)) >> UNIT_BITS, last = (max(p0, max(p1, p2)) >> UNIT_BITS) - base;
    // If the box is a single file of voxels, as for most triangles under a voxel, the triangle touches them
    // all, and row i is voxel i.
    bool is_in_file = last.x + last.y + last.z == greatest(last);
    if (is_in_file && !texture->width) {
        for (long i = rows.x; i < rows.y; i++)
            put_once(out, base + min(last, (long3)i));
        return;
    }
    long3 areas = cross_product(p1 - p0, p2 - p0), normal = plane_normal(p1 - p0, p2 - p0, areas);
    long3 size = convert_long3(abs(normal));
    int turns = size.z == greatest(size) ? 0 : size.x == greatest(size) ? 1 : 2;
    p0 = rotated(p0 - base * UNITS, turns);
    p1 = rotated(p1 - base * UNITS, turns);
    p2 = rotated(p2 - base * UNITS, turns);
    areas = rotated(areas, turns);
    normal = rotated(normal, turns);
    long3 u = (long3)(p0.x, p1.x, p2.x), v = (long3)(p0.y, p1.y, p2.y), w = (long3)(p0.z, p1.z, p2.z);
    Edges outline = edges_of(u, v, areas.z);
    if (is_in_file) {
        for (long i = rows.x; i < rows.y; i++) {
            long3 voxel = min(last, (long3)i), center = rotated(voxel, turns) * UNITS + UNITS / 2;
            long3 weights = weights_nearest(outline, u, v, center.x, center.y);
            put(out, base + voxel, as_int(color_at(corners, alphas, weights, texture)));
        }
        return;
    }

    Tests tests = tests_of(u, v, w, areas, normal);
    Edges wide = widened(outline);
    long last_layer = greatest(w) >> UNIT_BITS;
    float2 slope = -(float2)(to_float(normal.x), to_float(normal.y)) / to_float(normal.z);
    float spread = (fabs(slope.x) + fabs(slope.y)) / 2 + 1.0f / 64;

    for (long i = rows.x; i < rows.y && i <= greatest(u) >> UNIT_BITS; i++) {
        long2 range = row_range(wide, i * UNITS, 0, greatest(v) >> UNIT_BITS);
        ulong8 in_row = tests.offset + tests.per_i * (ulong)i;
        for (long j = range.x; j <= range.y; j++) {
            // Floats only propose four layers to test; their error is far below the 1 / 64 in `spread`.
            long2 center = (long2)(i, j) * UNITS + UNITS / 2;
            float rise = slope.x * (int)(center.x - p0.x) + slope.y * (int)(center.y - p0.y);
            long first = max((int)(((int)p0.z + rise) / UNITS - spread), 0);
            ulong8 values = in_row + tests.per_j * (ulong)j + tests.per_k * (ulong)first;
            uint touched = 0;
            for (int layer = 0; layer < 4; layer++, values += tests.per_k)
                touched |= (!any(as_long8(values)) & (first + layer <= last_layer)) << layer;
            uchar4 color = 0;
            if (texture->width) {
                long3 weights = weights_nearest(outline, u, v, center.x, center.y);
                color = color_at(corners, alphas, weights, texture);
            }
            for (; touched; touched &= touched - 1) {
                long3 cell = (long3)(i, j, first + 31 - clz(touched & -touched));
                cell = base + rotated(cell, (3 - turns) % 3);
                if (texture->width)
                    put(out, cell, as_int(color));
                else
                    put_once(out, cell);
            }
        }
    }
}

// For each column whose centre line crosses the triangle: the first voxel whose centre is above the
// crossing, and the triangle's tag with its lowest bit flipped if the triangle faces up.
void crossing_rows(const Corner *corners, int tag, int2 rows, Output *out)
{
    long3 p0 = corners[0].s012, p1 = corners[1].s012, p2 = corners[2].s012;
    long3 base = min(p0, min(p1, p2)) >> UNIT_BITS;
    long3 x = (long3)(p0.x, p1.x, p2.x) - base.x * UNITS, y = (long3)(p0.y, p1.y, p2.y) - base.y * UNITS;
    long area = cross_product(p1 - p0, p2 - p0).z;
    Edges outline = edges_of(x, y, area), owned = outline;
    // As in a rasterizer's top-left rule, a centre on a shared edge counts for one triangle only: the one that
    // a tiny step along x, or else along y, leads into. A true comparison of vectors is -1.
    owned.offset += (outline.along < 0) | ((outline.along == 0) & (outline.across < 0));

    for (long i = rows.x; area && i < rows.y; i++) {
        long center = i * UNITS + UNITS / 2;
        long2 range = row_range(owned, center, UNITS / 2, greatest(y) >> UNIT_BITS);
        for (long j = range.x; j <= range.y; j++) {
            long z = blend(corners, weights_inside(edge_values(outline, center, j * UNITS + UNITS / 2))).z;
            put(out, (long3)(base.x + i, base.y + j, (z + UNITS / 2) >> UNIT_BITS), tag ^ (area > 0));
        }
    }
}

// `first_rows` counts the rows before each triangle, and then all. Work-item i takes `step` rows from
// i * step on, which start in the triangle `first_triangles[i]`. `layout` is the texture's size and wraps.
kernel void voxelize(global const long *triangles, int component_count, int triangle_count,
                     global const int *first_rows, global const int *first_triangles, int step,
                     global const uchar *texels, int4 layout, int channels, int cutoff, int crossings,
                     global int *total, int capacity, global int *voxels, global int *values)
{
    Texture texture = {texels, layout.x, layout.y, layout.z, layout.w, channels, cutoff};
    bool has_color = texture.width && !crossings;
    Output out;
    start_output(&out, total, capacity, voxels, values);
    int start = get_global_id(0) * step, triangle = first_triangles[get_global_id(0)];
    for (; triangle < triangle_count && first_rows[triangle] < start + step; triangle++) {
        Corner corners[3];
        for (int corner = 0; corner < 3; corner++)
            corners[corner] = load_corner(triangles, triangle_count, triangle, corner, has_color);
        int2 rows = (int2)(max(start, first_rows[triangle]), min(start + step, first_rows[triangle + 1]));
        rows -= first_rows[triangle];
        // After a Corner's components comes alpha, and the last component is the tag.
        int component = crossings ? component_count - 1 : has_color ? 8 : 0;
        global const long *at = triangles + 3 * component * triangle_count + triangle;
        long3 extra = (long3)(at[0], at[triangle_count], at[2 * triangle_count]);
        if (crossings)
            crossing_rows(corners, extra.x, rows, &out);
        else
            surface_rows(corners, extra, rows, &texture, &out);
    }
    flush(&out);
}
