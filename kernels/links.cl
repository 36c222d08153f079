/* The kernels by which the host reads and changes a scene's page table: the links in the resident treelets.
 *
 * An address is slot << quad_shift | quad, and `base` is that of a slot's quad 0, the treelet's header. A link is
 * one quad. Treelets are uploaded as the file has them, so every link to another treelet starts out missing.
 *
 *                 x, the target                           y                              z          w
 *               31  30-24   23-0                        31-16        15-0
 *     missing  | 1 | fill | votes                     | 0          | entry_count |   | distance | checksum |
 *     linked   | 0 | own base ^ (child's base | 1)    | link stamp | entry_count |   | distance | checksum |
 *     inline   | 0 | a quad of the same treelet       | link stamp | entry_count |   | 0        | 0        |
 *
 * A ray follows a link as `own base ^ x`. That one formula serves both kinds, and an inline link is right in any
 * slot without being patched. With 512 quads a slot, a link in slot 2 to slot 5 holds 0x400 ^ 0xa01 = 0xe01.
 *
 * The link stamp is 0x8000 | the low 15 bits of the clock when a ray last passed. Only a ray that finds an older
 * one stamps the child's slot (tcl_child in nodes.h). The child's page is the parent's page minus `distance`.
 *
 * The header's w is 0 in the file. Here it is the time at which the treelet was linked, which tells a waiting item
 * that its slot has been reused (task.h).
 */

#include "scene.h"

/* Copy each requested link's votes, distance and checksum into its request, and clear the votes so that it can be
 * requested again. If `stamp` isn't 0, also count the slots that have it. The loops stride by the global size, so
 * the host can launch this without first reading the count. */
kernel void collect_requests(uint stamp, global uint4 *quads, global tcl_feedback *feedback, uint capacity,
                             global const uint *stamps, uint slot_count)
{
    global tcl_request *requests = TCL_REQUESTS(feedback);
    uint count = feedback->request_count > capacity ? capacity + TCL_MAX_DEPTH : feedback->request_count;
    for (uint i = get_global_id(0); i < count; i += get_global_size(0)) {
        uint link = requests[i].link;
        if (!link) continue;
        requests[i].votes = atomic_and((global uint *)(quads + link), ~TCL_VOTES) & TCL_VOTES;
        requests[i].distance = quads[link].z;
        requests[i].checksum = quads[link].w;
    }
    if (!stamp) return;

    global const uint *block_stamps = TCL_BLOCK_STAMPS(feedback, capacity);
    uint used = 0;
    for (uint block = get_global_id(0); block * TCL_BLOCK_SLOTS < slot_count; block += get_global_size(0)) {
        if (block_stamps[block] != stamp) continue;
        uint first = block * TCL_BLOCK_SLOTS, end = min(first + TCL_BLOCK_SLOTS, slot_count);
        for (uint slot = first; slot < end; slot++) used += stamps[slot] == stamp;
    }
    if (used) atomic_add(&feedback->used_count, used);
}

/* The kernels below give a work-group to each treelet. */

/* Point a link at a slot's first entry or, for TCL_UNLINK, mark it as missing. `change.link` is 0 for a root, which
 * has no link. TCL_CHECK first sums the treelet's checksum (docs/format.md), eight words a step. If that is wrong,
 * the slot is reported as damaged and not linked. */
kernel void change_links(uint stamp, global uint4 *quads, global tcl_feedback *feedback,
                         global const tcl_change *changes, uint quad_shift, global const ulong *keys)
{
    local ulong sums[MAX_GROUP_SIZE];
    tcl_change change = changes[get_group_id(0)];
    uint header = change.slot << quad_shift, step_count = change.action == TCL_CHECK ? 1u << quad_shift >> 1 : 0;
    ulong8 eight = 0;
    for (uint i = get_local_id(0); i < step_count; i += get_local_size(0))
        eight += convert_ulong8(vload8(i, (global const uint *)(quads + header))) * vload8(i, keys + 1);
    ulong4 four = eight.lo + eight.hi;
    sums[get_local_id(0)] = four.x + four.y + four.z + four.w;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0)) return;

    ulong sum = keys[0];
    for (uint i = 0; i < get_local_size(0); i++) sum += sums[i];
    if (change.action == TCL_CHECK && sum >> 32 != change.checksum) {
        atomic_max(&feedback->damaged, ~change.slot);
        return;
    }
    if (!change.link) return;
    global uint *link = (global uint *)(quads + change.link);
    link[0] = change.action == TCL_UNLINK ? TCL_MISSING : (change.link >> quad_shift << quad_shift) ^ (header | 1);
    link[1] &= 0xffff; /* Clear the link stamp. */
    if (change.action != TCL_UNLINK) ((global uint *)(quads + header))[3] = stamp;
}

/* List the links from some treelets to others, as requests. It is safe on treelets not yet checked. */
kernel void list_children(uint linked_only, global const uint4 *quads, global tcl_feedback *feedback,
                          global const uint *slots, uint quad_shift, uint capacity)
{
    uint base = slots[get_group_id(0)] << quad_shift;
    uint4 header = quads[base];
    uint first = 1 + (header.z & 0xffff), end = min(first + (header.z >> 16), 1u << quad_shift);
    /* Too high for the links of an inline run, which is harmless: this level only guides eviction. */
    uint level = clamp((int)(header.y & 0xffff) - 1, 0, TCL_MAX_DEPTH - 1);
    for (uint quad = first + get_local_id(0); quad < end; quad += get_local_size(0)) {
        uint4 link = quads[base | quad];
        if (!link.z || (linked_only && link.x & TCL_MISSING)) continue;
        uint index = atomic_inc(&feedback->request_count);
        tcl_request request = {base | quad, level, 0, link.z, link.w};
        if (index < capacity) TCL_REQUESTS(feedback)[index] = request;
    }
}
