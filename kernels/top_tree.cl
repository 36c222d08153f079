/* Builds a world's top-level tree, a binary hierarchy of boxes, anew for each state of the world.
 *
 * The host sorts the instances along a Morton curve (treeletcl/world/transforms.py). Each node then finds its own range
 * of them, and where it splits, from the keys alone: T. Karras, "Maximizing Parallelism in the Construction of BVHs,
 * Octrees, and k-d Trees", 2012. It takes its boxes from that range, so no node waits for another.
 */

#include "scene.h"

#define SLACK 0x1p-20f /* As TCL_SLACK. */

static inline float3 unfixed(long3 fixed, int bits) { return convert_float3(fixed) * as_float((127 - bits) << 23); }

/* Fill in the instance and the box at each ordinal of the sorted order. A box is two float4, its low and high corner. */
kernel void fill_instances(int count, uint row_bits, global const long *words, global const tcl_model *models,
                            global tcl_instance *instances, global float4 *boxes)
{
    int ordinal = get_global_id(0);
    if (ordinal >= count) return;
    words += (words[(size_t)AT_COUNT * count + ordinal] & ((1 << row_bits) - 1)) * AT_COUNT;
    global tcl_instance *instance = instances + ordinal;
    int exponent = instance->exponent = words[AT_EXPONENT];
    global const tcl_model *model = models + (instance->model = words[AT_MODEL]);
    instance->index = words[AT_MODEL] >> 32;

    long3 middle = vload3(0, words + AT_MIDDLE);
    float3 center = unfixed(middle, TCL_FRACTION_BITS), extent = unfixed(vload3(0, words + AT_HALF), TCL_FRACTION_BITS);
    float gain = ldexp(3.0f, exponent), size = extent.x + extent.y + extent.z;
    vstore3(middle, 0, instance->middle);
    instance->middle_voxel = (int4)(convert_int3(middle >> TCL_FRACTION_BITS), 0);
    instance->middle_offset = (float4)(unfixed(middle & ((1 << TCL_FRACTION_BITS) - 1), TCL_FRACTION_BITS), gain);
    extent += SLACK * (1 + center + extent);
    boxes[2 * ordinal] = (float4)(center - extent, 0.0f);
    boxes[2 * ordinal + 1] = (float4)(center + extent, 0.0f);

    float3 rows[3];
    for (int axis = 0; axis < 3; axis++) {
        long3 fixed = vload3(axis, words + AT_MATRIX);
        vstore3(fixed, axis, instance->fixed);
        rows[axis] = unfixed(fixed, TCL_MATRIX_BITS);
        float reach = 0.5f * (model->last[axis] + 1 - model->low[axis]) + SLACK * gain * (size + 4);
        instance->rows[axis] = (float4)(rows[axis] * ldexp(1.0f, exponent), reach);
    }
    /* The voxel's edges are the columns of the matrix's inverse. */
    float3 x = cross(rows[1], rows[2]), y = cross(rows[2], rows[0]), z = cross(rows[0], rows[1]);
    float determinant = dot(rows[0], x), scale = ldexp(1 / copysign(max(fabs(determinant), 0x1p-46f), determinant), -exponent);
    vstore3(x * scale, 0, instance->edges);
    vstore3(y * scale, 1, instance->edges);
    vstore3(z * scale, 2, instance->edges);
    instance->width = sqrt(max(dot(x, x), max(dot(y, y), dot(z, z)))) * fabs(scale);
    instance->thickness = sqrt(min(dot(x, x), min(dot(y, y), dot(z, z)))) * fabs(scale);
}

/* Grow a box by the boxes from `first` up to `end`. */
static inline float8 enclose(float8 box, global const float4 *boxes, int first, int end)
{
    for (int ordinal = first; ordinal < end; ordinal++)
        box = (float8)(fmin(box.lo, boxes[2 * ordinal]), fmax(box.hi, boxes[2 * ordinal + 1]));
    return box;
}

#define NO_BOX (float8)((float4)INFINITY, (float4)-INFINITY)

/* After the instances' boxes come those of their whole blocks, so that a long range takes few steps. */
kernel void enclose_blocks(int count, global float4 *boxes)
{
    int block = get_global_id(0);
    if (block >= count / BLOCK) return;
    float8 box = enclose(NO_BOX, boxes, block * BLOCK, (block + 1) * BLOCK);
    boxes[2 * (count + block)] = box.lo;
    boxes[2 * (count + block) + 1] = box.hi;
}

/* Store a node's child, which has the ordinals from `first` up to `end`, and is node `number` if those are several. */
static inline void store_child(global float4 *child, global const float4 *boxes, int count, int first, int end, int number)
{
    int first_block = (first + BLOCK - 1) / BLOCK, end_block = max(end / BLOCK, first_block);
    float8 box = enclose(NO_BOX, boxes, first, min(first_block * BLOCK, end));
    box = enclose(box, boxes, count + first_block, count + end_block);
    box = enclose(box, boxes, end_block * BLOCK, end);
    child[0] = (box.lo + box.hi) / 2;
    child[1] = (box.hi - box.lo) / 2 + SLACK * box.hi;
    ((global int *)child)[3] = end - first > 1 ? number : ~first;
}

/* How many leading bits the keys at two ordinals share; -1 if the second ordinal doesn't exist. */
static inline int shared_bits(global const long *keys, int count, int ordinal, int other)
{
    return (uint)other < (uint)count ? (int)clz(keys[ordinal] ^ keys[other]) : -1;
}

/* How far from `ordinal`, in direction `way`, the keys share more than `bits` with its own. */
static inline int reach(global const long *keys, int count, int ordinal, int way, int bits)
{
    int step = 1, length = 0;
    while (shared_bits(keys, count, ordinal, ordinal + 2 * step * way) > bits) step *= 2;
    for (; step; step /= 2)
        if (shared_bits(keys, count, ordinal, ordinal + (length + step) * way) > bits) length += step;
    return length;
}

/* Node i has ordinal i at one end of its range. It is four float4: the middle and half the extent of each child's box.
 * `w` of the middle is the child. */
kernel void link_nodes(int count, global const long *words, global const float4 *boxes, global float4 *nodes)
{
    int node = get_global_id(0);
    if (node >= count - 1) return;
    global const long *keys = words + (size_t)AT_COUNT * count;
    int after = shared_bits(keys, count, node, node + 1), before = shared_bits(keys, count, node, node - 1);
    int way = after > before ? 1 : -1, other = node + way * reach(keys, count, node, way, min(after, before));
    int split = node + way * reach(keys, count, node, way, shared_bits(keys, count, node, other)) + max(way, 0);
    store_child(nodes + 4 * node, boxes, count, min(node, other), split, split - 1);
    store_child(nodes + 4 * node + 2, boxes, count, split, max(node, other) + 1, split);
}
