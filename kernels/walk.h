/* A depth-first walk of the tree. Every search uses it, and says which cells of each node are worth a visit.
 *
 * A node has 4 x 4 x 4 cells, and cell (x, y, z) is bit x + 4 y + 16 z of its mask. The walk takes them lowest bit
 * first. A ray that moves up all three axes meets cells in just that order, so the walk works in "mirrored space",
 * where each axis that the ray moves down is reversed.
 *
 *     +----+----+----+----+
 *     | 12 | 13 | 14 |/15 |      One layer of a node. The ray crosses cells 0, 1, 5, 6, 10, 11 and 15: each step
 *     +----+----+----/----+      adds 1 or 4 (or 16, to the next layer).
 *     |  8 |  9 | 10/| 11 |
 *     +----+----+-/--+----+      If cells 5, 11 and 12 are occupied, the cells to visit are
 *     |  4 |  5 /  6 |  7 |
 *     +----+--/-+----+----+          occupied & crossed = {5, 11}.
 *     |  0 /  1 |  2 |  3 |
 *     +--/-+----+----+----+      The walk takes 5, and pushes {11} on its stack if it goes down into 5.
 */

typedef struct {
    /* The current cell: its number in its node, and its cube, which spans 2**shift voxels from at << shift.
     * So shift is twice the cell's level: 0 for a voxel, and 2 for a leaf. */
    uint cell;
    tcl_triple at;
    uint shift;
    /* Its node, and that node's cells that are left to visit. */
    uint address;
    tcl_node node;
    ulong cells;
    /* The stack: for each node above with cells left, those cells (two words), its address and its cells' shift. */
    uint4 *unfinished;
    uint unfinished_count;
    uint cell_flip; /* XOR takes a cell's number from mirrored space to the stored node. */
    uint steps; /* How many nodes the walk went into. */
} tcl_walk;

/* Start with the root's whole cube as the current cell. `unfinished` needs room for TCL_MAX_DEPTH entries. */
TCL_INLINE void tcl_begin_walk(const tcl_task *task, uint cell_flip, uint4 *unfinished, tcl_walk *walk)
{
    walk->at = tcl_make_triple(0, 0, 0);
    walk->shift = 2 * task->scene.depth;
    walk->cells = 0;
    walk->unfinished = unfinished;
    walk->unfinished_count = walk->steps = 0;
    walk->cell_flip = cell_flip;
}

TCL_INLINE tcl_entry tcl_root(const tcl_task *task)
{
    tcl_entry root = {task->scene.root, 1, 0, 0};
    return root;
}

TCL_INLINE int3 tcl_lowest_voxel(const tcl_walk *walk) { return tcl_to_vector(tcl_shift_each_up(walk->at, walk->shift)); }

/* Find the current cell's child node. Returns false if its treelet is missing. */
TCL_INLINE bool tcl_look_below(tcl_task *task, const tcl_walk *walk, tcl_entry *entry)
{
    return tcl_child(task, walk->address, walk->node, 0, walk->cell ^ walk->cell_flip, entry);
}

/* Go down into the current cell, whose node is `entry`, to visit those of its occupied cells that are `wanted`. */
TCL_INLINE void tcl_go_down(const tcl_task *task, tcl_walk *walk, tcl_entry entry, ulong wanted)
{
    if (tcl_has_bits(walk->cells))
        walk->unfinished[walk->unfinished_count++] = (uint4)(as_uint2(walk->cells), walk->address, walk->shift);
    walk->node = tcl_read_node(task, entry, walk->shift == 2, &walk->address, &wanted);
    ulong occupied = tcl_mirror_mask(walk->node.mask, walk->cell_flip) | upsample(entry.filled, entry.filled);
    walk->cells = occupied & wanted;
    walk->at = tcl_shift_each_up(walk->at, 2);
    walk->shift -= 2;
    walk->steps++;
}

TCL_INLINE bool tcl_is_over(const tcl_walk *walk) { return !tcl_has_bits(walk->cells) && !walk->unfinished_count; }

/* Go back to the nearest node above that has cells left. */
TCL_INLINE void tcl_go_up(const tcl_task *task, tcl_walk *walk)
{
    uint4 above = walk->unfinished[--walk->unfinished_count];
    walk->cells = upsample(above.y, above.x);
    walk->address = above.z;
    walk->node = tcl_node_at(task, above.z);
    walk->at = tcl_shift_each_down(walk->at, above.w - walk->shift);
    walk->shift = above.w;
}

TCL_INLINE void tcl_take_cell(tcl_walk *walk, uint cell)
{
    walk->cell = cell;
    walk->at.x = tcl_blend(walk->at.x, cell, 3);
    walk->at.y = tcl_blend(walk->at.y, cell >> 2, 3);
    walk->at.z = tcl_blend(walk->at.z, cell >> 4, 3);
}

/* Move to the next cell, going up first if this node has none left. */
TCL_INLINE void tcl_take_next(const tcl_task *task, tcl_walk *walk)
{
    if (!tcl_has_bits(walk->cells)) tcl_go_up(task, walk);
    tcl_take_cell(walk, tcl_take_lowest(&walk->cells));
}

TCL_INLINE uint tcl_cell_number(tcl_triple at) { return tcl_blend(tcl_blend(at.z << 4, at.y << 2, 15), at.x, 3) & 63; }

/* Move to the cell of this node that holds `voxel`, whether or not it is one to visit. */
TCL_INLINE void tcl_take_cell_at(tcl_walk *walk, int3 voxel)
{
    walk->at = tcl_shift_each_down(tcl_to_triple(voxel), walk->shift);
    walk->cell = tcl_cell_number(walk->at);
}
