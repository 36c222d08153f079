/* Builds a world's top-level tree, a bounding volume hierarchy over its instances, anew for each state of the world.
 *
 * The host sorts the instances along a Morton curve (treeletcl/world/transforms.py). Each node then finds its own range
 * of them, and where it splits, from the keys alone: T. Karras, "Maximizing Parallelism in the Construction of BVHs,
 * Octrees, and k-d Trees", 2012. It takes its boxes from that range, so no node waits for another. Last, the
 * binary nodes are collapsed into the wider ones that top.h traverses.
 */

#include "scene.h"

#define SLACK 0x1p-20f /* As TCL_SLACK. */

static inline float3 unfixed(long3 fixed, int bits) { return convert_float3(fixed) * as_float((127 - bits) << 23); }

static inline long3 three_words(global const long *words, int at)
{
    return (long3)(words[at * LANES], words[(at + 1) * LANES], words[(at + 2) * LANES]);
}

/* Fill in the instance and the box for each of the sorted keys. A box is two float4, its low and high corner. */
kernel void fill_instances(int count, int index_count, global const long *keys,
                           global const tcl_model *models, global tcl_instance *instances, global float4 *boxes)
{
    int ordinal = get_global_id(0);
    if (ordinal >= count) return;
    /* The instances' words follow the keys, in blocks of LANES instances. A key ends in its instance's index. */
    uint index = keys[ordinal] & (UINT_MAX >> clz(index_count));
    global const long *words = keys + index_count + index / LANES * LANES * AT_COUNT + index % LANES;
    global tcl_instance *instance = instances + ordinal;
    int exponent = instance->exponent = words[AT_MODEL * LANES] >> 32;
    global const tcl_model *model = models + (instance->model = words[AT_MODEL * LANES]);
    instance->index = index;
    instance->low = (int4)(vload3(0, model->low), model->depth);
    instance->last = (int4)(vload3(0, model->last), model->link);

    long3 middle = three_words(words, AT_MIDDLE);
    float3 center = unfixed(middle, TCL_FRACTION_BITS), extent = unfixed(three_words(words, AT_HALF), TCL_FRACTION_BITS);
    float gain = ldexp(3.0f, exponent), size = extent.x + extent.y + extent.z;
    vstore3(middle, 0, instance->middle);
    instance->middle_voxel = (int4)(convert_int3(middle >> TCL_FRACTION_BITS), 0);
    instance->middle_offset = (float4)(unfixed(middle & ((1 << TCL_FRACTION_BITS) - 1), TCL_FRACTION_BITS), gain);
    extent += SLACK * (1 + center + extent);
    boxes[2 * ordinal] = (float4)(center - extent, 0.0f);
    boxes[2 * ordinal + 1] = (float4)(center + extent, 0.0f);

    float3 rows[3];
    for (int axis = 0; axis < 3; axis++) {
        long3 fixed = three_words(words, AT_MATRIX + 3 * axis);
        vstore3(fixed, axis, instance->fixed);
        rows[axis] = unfixed(fixed, TCL_MATRIX_BITS);
        float reach = 0.5f * (model->last[axis] + 1 - model->low[axis]) + SLACK * gain * (size + 4);
        instance->rows[axis] = (float4)(rows[axis] * ldexp(1.0f, exponent), reach);
    }
    /* The voxel's edges are the columns of the matrix's inverse. */
    float3 x = cross(rows[1], rows[2]), y = cross(rows[2], rows[0]), z = cross(rows[0], rows[1]);
    float determinant = dot(rows[0], x);
    float scale = ldexp(1 / copysign(max(fabs(determinant), 0x1p-46f), determinant), -exponent);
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
kernel void link_nodes(int count, global const long *keys, global const float4 *boxes, global float4 *nodes)
{
    int node = get_global_id(0);
    if (node >= count - 1) return;
    int after = shared_bits(keys, count, node, node + 1), before = shared_bits(keys, count, node, node - 1);
    int way = after > before ? 1 : -1, other = node + way * reach(keys, count, node, way, min(after, before));
    int split = node + way * reach(keys, count, node, way, shared_bits(keys, count, node, other)) + max(way, 0);
    store_child(nodes + 4 * node, boxes, count, min(node, other), split, split - 1);
    store_child(nodes + 4 * node + 2, boxes, count, split, max(node, other) + 1, split);
}

static inline int number_of(global const float4 *child) { return ((global const int *)child)[3]; }
static inline float area(global const float4 *child) { return dot(child[1].xyz, child[1].yzx); }

/* Turn each binary node into one of up to four children, by twice opening its child with the largest surface. Rays reach
 * only about a third of these nodes. Each is eight float4: the x, y and z of the children's middles, the same of their
 * half extents, and the children. A missing child has a negative extent, which no ray meets. */
kernel void widen_nodes(int count, global const float4 *pairs, global float *nodes)
{
    int node = get_global_id(0), child_count = 2;
    if (node >= count - 1) return;
    global const float4 *children[4] = {pairs + 4 * node, pairs + 4 * node + 2};
    for (; child_count < 4; child_count++) {
        int largest = -1;
        for (int index = 0; index < child_count; index++)
            if (number_of(children[index]) >= 0 && (largest < 0 || area(children[index]) > area(children[largest])))
                largest = index;
        if (largest < 0) break;
        children[largest] = pairs + 4 * number_of(children[largest]);
        children[child_count] = children[largest] + 2;
    }
    for (int index = 0; index < 4; index++) {
        global const float4 *child = children[min(index, child_count - 1)];
        global float *out = nodes + 32 * (size_t)node + index;
        float4 middle = child[0], extent = index < child_count ? child[1] : (float4)-0x1p40f;
        out[0] = middle.x, out[4] = middle.y, out[8] = middle.z;
        out[12] = extent.x, out[16] = extent.y, out[20] = extent.z;
        ((global int *)out)[24] = index < child_count ? number_of(child) : TCL_EMPTY_WORLD;
    }
}
