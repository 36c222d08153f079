/* The host's side of a scene's page table, which lies in the links of the resident treelets. */

#include "scene.h"

/* Complete each request from its link, and leave the link free to ask again. With a `stamp`, also count the
 * slots that have it. Any number of work-items share the work, so the host need not know the count. */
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

/* Point a link at the first entry of a slot or, for TCL_UNLINK, at nothing. Link 0 is no link. For TCL_CHECK the
 * treelet must have its checksum (docs/format.md), or it is reported as damaged and not linked. */
kernel void change_links(uint stamp, global uint4 *quads, global tcl_feedback *feedback,
                         global const tcl_change *changes, uint quad_shift, global const ulong *keys)
{
    local ulong sums[MAX_GROUP_SIZE];
    tcl_change change = changes[get_group_id(0)];
    uint header = change.slot << quad_shift, eights = change.action == TCL_CHECK ? 1u << quad_shift >> 1 : 0;
    ulong8 eight = 0;
    for (uint i = get_local_id(0); i < eights; i += get_local_size(0))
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
    /* A target is stored XOR its own slot's address, which makes links within a treelet the same in any slot. */
    link[0] = change.action == TCL_UNLINK ? TCL_MISSING : (change.link >> quad_shift << quad_shift) ^ (header | 1);
    link[1] &= 0xffff;
    if (change.action != TCL_UNLINK) ((global uint *)(quads + header))[3] = stamp;
}

/* List the links out of some treelets as requests. The treelets need not have been checked. */
kernel void list_children(uint linked_only, global const uint4 *quads, global tcl_feedback *feedback,
                          global const uint *slots, uint quad_shift, uint capacity)
{
    uint base = slots[get_group_id(0)] << quad_shift;
    uint4 header = quads[base];
    uint first = 1 + (header.z & 0xffff), end = min(first + (header.z >> 16), 1u << quad_shift);
    /* Links out of an inline run lead deeper than this, but here the level only guides eviction. */
    uint level = clamp((int)(header.y & 0xffff) - 1, 0, TCL_MAX_DEPTH - 1);
    for (uint quad = first + get_local_id(0); quad < end; quad += get_local_size(0)) {
        uint4 link = quads[base | quad];
        if (!link.z || (linked_only && link.x & TCL_MISSING)) continue;
        uint index = atomic_inc(&feedback->request_count);
        tcl_request request = {base | quad, level, 0, link.z, link.w};
        if (index < capacity) TCL_REQUESTS(feedback)[index] = request;
    }
}
