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
