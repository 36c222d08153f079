/* A march through the voxels of one leaf.
 *
 * The walk finds the first of them. Opening the leaf then settles what they all share: the level of detail, the region,
 * residency, and the run that holds their values. Each further voxel takes only the line test, its times and its own
 * value, and can't wait. On a GPU, the rays of a warp walk to their leaves together, and then cross voxels together.
 */

typedef struct {
    bool is_open, solid;
    /* Values follow the order of the mask's bits. The one for bit i has the index
     * `stored.index - popcount(mask >> i) * stride`. A solid leaf's voxels share its own value, with a stride of 0. */
    global const uchar *value;
    tcl_stored stored;
    uint stride;
} tcl_leaf;

/* Every member is set, so that none holds a register while the walk goes on. They are set one by one, here and below:
 * copies of whole structs make NVIDIA's compiler keep the march in memory. */
TCL_INLINE void tcl_close_leaf(tcl_leaf *leaf)
{
    leaf->is_open = leaf->solid = false;
    leaf->value = 0;
    leaf->stored.lists = leaf->stored.index = leaf->stored.last = leaf->stride = 0;
}

/* Open the leaf of the current voxel. If it is a cube of equal voxels, make that the current cell instead.
 *
 * A leaf stays closed if it is at the edge of the filter's region, or if its values are missing or are cut between two
 * treelets. The walk then finds and reports each of its voxels.
 */
TCL_INLINE void tcl_open_leaf(tcl_task *task, tcl_search *search, tcl_need need, tcl_leaf *leaf)
{
    tcl_walk *walk = &search->walk;
    if (!search->inside_shift) return;
    tcl_node node = walk->node;
    uint skipped = node.is_packed ? tcl_point_leaf(task, walk->address, &node) : 0;
    if (tcl_may_merge(search) && tcl_is_cube(node)) {
        walk->cells = 0;
        walk->at = tcl_shift_each_down(walk->at, 2);
        walk->shift = 2;
    }
    leaf->solid = tcl_is_solid(node);
    if (tcl_reads_values(search, need)) {
        /* The run that holds the last voxel's value must hold them all. A solid leaf has no children to look for. */
        tcl_entry last = tcl_own_entry(walk);
        if (TCL_VALUE_BYTES && !leaf->solid
            && !(tcl_child(task, walk->address, node, skipped, 63, &last) && last.rank >= (uint)popcount(node.mask)))
            return;
        leaf->value = tcl_find_value(task, last, &leaf->stored);
        leaf->stride = leaf->solid ? 0 : tcl_index_stride(task, leaf->stored);
        leaf->stored.index += leaf->stride;
    }
    leaf->is_open = search->is_past_start = true;
}

/* Take the next voxel that the line crosses. Returns false if the leaf has none left. */
TCL_INLINE bool tcl_take_voxel(tcl_walk *walk, const tcl_line *line)
{
    do {
        if (!tcl_has_bits(walk->cells)) return false;
        tcl_take_cell(walk, tcl_take_lowest(&walk->cells));
    } while (!tcl_crosses(tcl_intercepts(line, walk->at, 0)));
    return true;
}

/* As tcl_report, for a cell of an open leaf. Returns false if its value fails the filter. */
TCL_INLINE bool tcl_report_in_leaf(const tcl_task *task, const tcl_search *search, const tcl_leaf *leaf, uint shift,
                                   tcl_need need, tcl_hit *hit)
{
    const tcl_walk *walk = &search->walk;
    hit->voxel = (tcl_to_vector(tcl_shift_each_up(walk->at, shift)) ^ search->flip) & -(1 << shift);
    hit->level = shift >> 1;
    hit->slot = walk->address >> task->scene.quad_shift;
    hit->solid = leaf->solid;
    hit->value = leaf->value;
    if (!tcl_reads_values(search, need)) return true;
    uint from_here = popcount(walk->node.mask >> (walk->cell ^ walk->cell_flip));
    hit->stored.lists = leaf->stored.lists;
    hit->stored.last = leaf->stored.last;
    tcl_seek_value(hit->value, leaf->stored.index - from_here * leaf->stride, &hit->stored);
    return leaf->solid || !tcl_has_tests(search->where) || tcl_passes(search->where, hit->value, hit->stored);
}
