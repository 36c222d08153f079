/* Reading resident treelets. docs/format.md has their layout; an address counts 16-byte cells in the pool.
 *
 * Every address taken from a treelet is clamped, so a malformed tree can't lead out of the buffers.
 */

TCL_INLINE ulong tcl_mask(uint4 node) { return upsample(node.y, node.x); }
TCL_INLINE bool tcl_is_solid(uint4 node) { return node.z >> 16 == TCL_SOLID; }

/* Remove the lowest cell from a mask, and return its number. */
TCL_INLINE uint tcl_take_nearest(ulong *cells)
{
    ulong below = *cells - 1;
    uint cell = popcount(below & ~*cells);
    *cells &= below;
    return cell;
}

/* Where a cell lies in its node. */
TCL_INLINE uint3 tcl_cell_offset(uint cell) { return (uint3)(cell & 3, cell >> 2 & 3, cell >> 4); }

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
    entry->place = (node.z & 0xffff) + popcount(tcl_mask(node) << (cell ^ 63)) - 1;
    entry->link = base | (node.z >> 16 & cell_mask);
    uint2 words = task->cells[entry->link].xy;
    /* A link remembers its last stamp, and a missing one has none. With this pass's, only its count is left. */
    uint stamp = task->scene.link_stamp << 16;
    if ((words.y ^ stamp) > 0xffff || entry->place >= (words.y ^ stamp)) {
        /* A node's children may run on into the following links. */
        while (entry->place >= (words.y & 0xffff) && (entry->link & cell_mask) != cell_mask) {
            entry->place -= words.y & 0xffff;
            words = task->cells[++entry->link].xy;
        }
        if (words.x & TCL_MISSING) return false;
        if ((words.y ^ stamp) > 0xffff) {
            ((global ushort *)(task->cells + entry->link))[3] = task->scene.link_stamp;
            task->stamps[min(base ^ words.x, task->scene.last_cell) >> task->scene.cell_shift] = task->scene.stamp;
        }
    }
    entry->first = base ^ words.x;
    return true;
}

TCL_INLINE uint tcl_node_address(const tcl_task *task, tcl_entry entry)
{
    return min(entry.first + entry.place, task->scene.last_cell);
}

TCL_INLINE global const uchar *tcl_entry_value(const tcl_task *task, tcl_entry entry)
{
    uint cell_mask = task->scene.cell_mask;
    global const uint4 *header = task->cells + (min(entry.first, task->scene.last_cell) & ~cell_mask);
    uint offset = header->x + ((entry.first & cell_mask) + entry.place - 1) * TCL_VALUE_BYTES;
    return (global const uchar *)header + min(offset, (cell_mask + 1) * 16 - TCL_VALUE_BYTES);
}
