/* Reading resident treelets. docs/format.md has their layout; an address counts 16-byte cells in the pool.
 *
 * Every address taken from a treelet is clamped, so a malformed tree can't lead out of the buffers.
 */

TCL_INLINE ulong tcl_mask(uint4 node) { return upsample(node.y, node.x); }
TCL_INLINE bool tcl_is_solid(uint4 node) { return node.z >> 16 == TCL_SOLID; }

/* Remove the lowest cell from a mask, and return its number. */
TCL_INLINE uint tcl_take_nearest(ulong *cells)
{
    ulong rest = *cells & (*cells - 1);
    uint cell = 63 - clz(*cells ^ rest);
    *cells = rest;
    return cell;
}

/* The lowest voxel of a cell of 2**shift voxels an axis, given any voxel of its node. */
TCL_INLINE int3 tcl_cell_corner(int3 in_node, uint cell, int shift)
{
    return (in_node & -(4 << shift)) | ((int3)(cell, cell >> 2, cell >> 4) & 3) << shift;
}

/* An entry of a treelet. It lies `place` entries after the one at `first`, to which `link` leads. */
typedef struct {
    uint first;
    uint place;
    uint link;
} tcl_entry;

/* Find the entry of an occupied cell of the node at `address`, and stamp its treelet. Returns false where that
 * treelet is missing. */
TCL_INLINE bool tcl_child(tcl_task *task, uint address, uint4 node, uint cell, tcl_entry *entry)
{
    uint cell_mask = task->scene.cell_mask, base = address & ~cell_mask;
    entry->place = (node.z & 0xffff) + popcount(tcl_mask(node) << (63 - cell)) - 1;
    entry->link = base | (node.z >> 16 & cell_mask);
    uint2 words = task->cells[entry->link].xy;
    /* A node's children may run on into the following links. */
    while (entry->place >= (words.y & 0xffff) && (entry->link & cell_mask) != cell_mask) {
        entry->place -= words.y & 0xffff;
        words = task->cells[++entry->link].xy;
    }
    entry->first = min(base ^ words.x, task->scene.last_cell);
    /* A link remembers its last stamp, and a missing one has none, so one test covers both rare cases. */
    if (words.y >> 16 != task->scene.link_stamp) {
        if (words.x & TCL_MISSING) return false;
        ((global ushort *)(task->cells + entry->link))[3] = task->scene.link_stamp;
        task->stamps[entry->first >> task->scene.cell_shift] = task->scene.stamp;
    }
    return true;
}

TCL_INLINE uint tcl_node_address(const tcl_task *task, tcl_entry entry)
{
    return min(entry.first + entry.place, task->scene.last_cell);
}

TCL_INLINE global const uchar *tcl_entry_value(const tcl_task *task, tcl_entry entry)
{
    uint cell_mask = task->scene.cell_mask;
    global const uint4 *header = task->cells + (entry.first & ~cell_mask);
    uint offset = header->x + ((entry.first & cell_mask) + entry.place - 1) * TCL_VALUE_BYTES;
    return (global const uchar *)header + min(offset, (cell_mask + 1) * 16 - TCL_VALUE_BYTES);
}
