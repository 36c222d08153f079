/* Reading resident treelets. docs/format.md has their layout; an address counts 16-byte cells in the pool.
 *
 * Every address taken from a treelet is clamped, so a malformed tree can't lead out of the buffers.
 */

TCL_INLINE ulong tcl_mask(uint4 node) { return upsample(node.y, node.x); }
TCL_INLINE bool tcl_is_solid(uint4 node) { return node.z >> 16 == TCL_SOLID; }

/* An entry of a treelet: the one numbered `place`, from 1, in the run at `first`, to which `link` leads. */
typedef struct {
    uint first;
    uint place;
    uint link;
    uint filled; /* All ones where the entry is a solid node that stands for one of its own cells. */
} tcl_entry;

/* Find the entry of an occupied cell of the node at `address`, and stamp its treelet. Returns false where that
 * treelet is missing. */
TCL_INLINE bool tcl_child(tcl_task *task, uint address, uint4 node, uint cell, tcl_entry *entry)
{
    uint cell_mask = task->scene.cell_mask, base = address & ~cell_mask;
    ulong up_to_cell = tcl_mask(node) << (cell ^ 63);
    entry->place = (node.z & 0xffff) + popcount((uint)up_to_cell) + popcount((uint)(up_to_cell >> 32));
    entry->link = tcl_blend(address, node.z >> 16, cell_mask);
    entry->filled = 0;
    uint2 words = task->cells[entry->link].xy;
    /* A link has its last stamp above its count, so one test tells that it has this pass's and holds the place.
     * Stamps have their top bit set. A missing link fails the test, as does the header, which a solid node names. */
    uint stamp = task->scene.link_stamp << 16;
    if (words.y - stamp - entry->place >= 0x8000) {
        if (tcl_is_solid(node)) {
            /* The entry is the node itself, counted from the treelet's first. */
            entry->filled = UINT_MAX;
            entry->place = address - base;
            words.x = 1;
        } else {
            /* A node's children may run on into the following links. */
            while (entry->place > (words.y & 0xffff) && (entry->link & cell_mask) != cell_mask) {
                entry->place -= words.y & 0xffff;
                words = task->cells[++entry->link].xy;
            }
            if ((words.y ^ stamp) > 0xffff) {
                if (words.x & TCL_MISSING) return false;
                ((global ushort *)(task->cells + entry->link))[3] = task->scene.link_stamp;
                tcl_stamp(task, min(base ^ words.x, task->scene.last_cell) >> task->scene.cell_shift);
            }
        }
    }
    entry->first = base ^ words.x;
    return true;
}

TCL_INLINE uint tcl_node_address(const tcl_task *task, tcl_entry entry)
{
    return min(entry.first + entry.place - 1, task->scene.last_cell);
}

TCL_INLINE global const uchar *tcl_entry_value(const tcl_task *task, tcl_entry entry)
{
    uint cell_mask = task->scene.cell_mask;
    global const uint4 *header = task->cells + (min(entry.first, task->scene.last_cell) & ~cell_mask);
    uint offset = header->x + ((entry.first & cell_mask) + entry.place - 2) * TCL_VALUE_BYTES;
    return (global const uchar *)header + min(offset, (cell_mask + 1) * 16 - TCL_VALUE_BYTES);
}
