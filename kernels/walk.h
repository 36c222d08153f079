/* Going through the tree depth first, in mirrored space, where a node's lowest cell is the nearest. Whoever walks
 * says which cells of each node are worth a visit.
 */

typedef struct {
    /* The cell in hand: its number in its node, and its position, `at` so many cubes of 2**shift voxels. */
    uint cell;
    tcl_triple at;
    uint shift;
    /* Its node, and that node's cells that are left to visit. */
    uint address;
    tcl_node node;
    ulong cells;
    /* The nodes above that have cells left: those cells, the address, the shift. */
    uint4 *unfinished;
    uint unfinished_count;
    uint cell_flip;
    uint steps; /* How many nodes the walk went into. */
} tcl_walk;

/* Take the root's cube in hand. `unfinished` has room for TCL_MAX_DEPTH. */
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

/* Find the entry of the cell in hand, which is no voxel, as tcl_child does. */
TCL_INLINE bool tcl_look_below(tcl_task *task, const tcl_walk *walk, tcl_entry *entry)
{
    return tcl_child(task, walk->address, walk->node, 0, walk->cell ^ walk->cell_flip, entry);
}

/* Go into the cube in hand, which is `entry`, to visit those of its occupied cells that are `wanted`. */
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

/* Take the next cell in hand, from a node above if this one has none left. */
TCL_INLINE void tcl_take_next(const tcl_task *task, tcl_walk *walk)
{
    if (!tcl_has_bits(walk->cells)) tcl_go_up(task, walk);
    tcl_take_cell(walk, tcl_take_lowest(&walk->cells));
}

TCL_INLINE uint tcl_cell_number(tcl_triple at) { return tcl_blend(tcl_blend(at.z << 4, at.y << 2, 15), at.x, 3) & 63; }

/* Take in hand the cell of this node that holds `voxel`, whether or not it is one to visit. */
TCL_INLINE void tcl_take_cell_at(tcl_walk *walk, int3 voxel)
{
    walk->at = tcl_shift_each_down(tcl_to_triple(voxel), walk->shift);
    walk->cell = tcl_cell_number(walk->at);
}
