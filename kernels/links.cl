/* The host's side of the page table, which lies in the links of the resident treelets. */

#include "scene.h"

/* Complete each request from its link, and leave the link free to ask again. */
kernel void collect_requests(global uint4 *cells, global tcl_request *requests, uint count)
{
    if (get_global_id(0) >= count) return;
    global tcl_request *request = requests + get_global_id(0);
    if (!request->link) return;
    request->votes = atomic_and((global uint *)(cells + request->link), ~TCL_VOTES) & TCL_VOTES;
    request->distance = cells[request->link].z;
    request->checksum = cells[request->link].w;
}

/* Point each link at the first entry of a slot, or at nothing. `changes` holds (link, target) pairs. */
kernel void set_links(global uint4 *cells, global const uint2 *changes, uint count, uint cell_mask, uint stamp)
{
    if (get_global_id(0) >= count) return;
    uint2 change = changes[get_global_id(0)];
    global uint *link = (global uint *)(cells + change.x);
    link[0] = change.y == TCL_MISSING ? TCL_MISSING : (change.x & ~cell_mask) ^ change.y;
    link[1] &= 0xffff;
    if (change.y != TCL_MISSING) ((global uint *)(cells + (change.y & ~cell_mask)))[3] = stamp;
}

/* The kernels below give a work-group to each treelet. */

/* Compare checksums with those in `expected`, (slot, checksum) pairs, and reject the slots that differ. */
kernel void check_treelets(global const uint *words, global const uint2 *expected, uint cell_shift,
                           global const ulong *keys, global tcl_feedback *feedback)
{
    local ulong sums[MAX_GROUP_SIZE];
    uint2 treelet = expected[get_group_id(0)];
    words += (ulong)treelet.x << cell_shift << 2;
    ulong8 eight = 0;
    for (uint i = get_local_id(0); i < 1u << cell_shift >> 1; i += get_local_size(0))
        eight += convert_ulong8(vload8(i, words)) * vload8(i, keys + 1);
    ulong4 four = eight.lo + eight.hi;
    sums[get_local_id(0)] = four.x + four.y + four.z + four.w;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0)) return;
    ulong sum = keys[0];
    for (uint i = 0; i < get_local_size(0); i++) sum += sums[i];
    if (sum >> 32 != treelet.y) atomic_max(&feedback->rejected, ~treelet.x);
}

/* Request all that some treelets link to. They need not have been checked. */
kernel void request_children(global const uint4 *cells, global const uint *slots, uint cell_shift,
                             global tcl_request *requests, uint capacity, global tcl_feedback *feedback)
{
    uint base = slots[get_group_id(0)] << cell_shift;
    uint4 header = cells[base];
    uint first = 1 + (header.z & 0xffff), end = min(first + (header.z >> 16), 1u << cell_shift);
    /* Links out of an inline run lead deeper than this, but here the level only guides eviction. */
    uint level = clamp((int)(header.y & 0xffff) - 1, 0, TCL_MAX_DEPTH - 1);
    for (uint cell = first + get_local_id(0); cell < end; cell += get_local_size(0)) {
        uint4 link = cells[base | cell];
        if (!link.z) continue;
        uint index = atomic_inc(&feedback->request_count);
        tcl_request request = {base | cell, level, 0, link.z, link.w};
        if (index < capacity) requests[index] = request;
    }
}
