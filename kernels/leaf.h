/* A march through the voxels of one leaf.
 *
 * The walk stops at the leaf's own cell. Opening the leaf settles what its voxels share: the level of detail, the
 * region, residency and the run that holds their values. A voxel then takes only a step, its times and its own value,
 * and can't wait. On a GPU, the rays of a warp open their leaves together, and then cross voxels together.
 */

typedef struct {
    ulong mask;       /* Its occupied cells, as stored. */
    ulong cells;      /* Those that the line may cross, mirrored. The ones up to `cell` are done. */
    uint last_cell;   /* The highest of them. */
    uint cell;        /* The current voxel's number, mirrored. */
    tcl_triple at;    /* Its position. */
    uint slot;
    bool solid;
    /* Values follow the order of the mask's bits. The one for bit i has the index
     * `stored.index - popcount(mask >> i) * stride`. A solid leaf's voxels share its own value, with a stride of 0. */
    global const uchar *value;
    tcl_stored stored;
    uint stride;
} tcl_leaf;

/* Leave no voxels. Every member is set, so that none holds a register while the walk goes on. */
TCL_INLINE void tcl_close_leaf(tcl_leaf *leaf)
{
    tcl_leaf none = {0};
    *leaf = none;
}

/* Open the leaf that is the walk's current cell, and is `entry`. Returns false if it is to be reported as one cube.
 *
 * Some leaves are opened by the walk instead, which treats each voxel in full: those at the edge of the filter's
 * region, and those whose values are missing or are cut between two treelets.
 */
TCL_INLINE bool tcl_open_leaf(tcl_task *task, tcl_search *search, const tcl_line *line, tcl_entry entry, tcl_need need,
                              tcl_leaf *leaf)
{
    tcl_walk *walk = &search->walk;
    walk->shift = 2; /* As it is already. Saying so folds the shifts away. */
    ulong wanted = tcl_crossings(task, line, tcl_intercepts(line, walk->at, 2)) & tcl_cells_from_start(search);
    uint address;
    tcl_node node = tcl_read_node(task, entry, true, &address, &wanted);
    node.mask |= upsample(entry.filled, entry.filled);
    wanted &= tcl_mirror_mask(node.mask, walk->cell_flip);
    walk->steps++;
    if (!tcl_has_bits(wanted)) return true;

    tcl_entry last_value = tcl_entry_of(address, node);
    uint skipped = node.is_packed ? tcl_point_leaf(task, address, &node) : 0;
    if (tcl_may_merge(search) && tcl_is_cube(node)) return false;
    bool reads_values = tcl_reads_values(search, need), is_uniform = search->inside_shift;
    if (reads_values && TCL_VALUE_BYTES && !tcl_is_solid(node)) /* The last child's run must hold them all. */
        is_uniform &= tcl_child(task, address, node, skipped, 63, &last_value) && last_value.rank >= (uint)popcount(node.mask);
    if (!is_uniform) {
        walk->steps--;
        tcl_open(task, search, entry, wanted);
        return true;
    }

    search->is_past_start = true;
    leaf->mask = node.mask;
    leaf->cells = wanted;
    leaf->last_cell = 63 - clz(wanted);
    leaf->slot = address >> task->scene.quad_shift;
    leaf->solid = tcl_is_solid(node);
    if (reads_values) {
        leaf->value = tcl_find_value(task, last_value, &leaf->stored);
        leaf->stride = leaf->solid ? 0 : tcl_index_stride(task, leaf->stored);
        leaf->stored.index += leaf->stride;
    }
    return true;
}

/* Go to the first of `cells` that the line does cross. Returns false if there is none. */
TCL_INLINE bool tcl_take_voxel(const tcl_walk *walk, const tcl_line *line, tcl_leaf *leaf)
{
    tcl_triple corner = tcl_shift_each_up(walk->at, 2);
    while (tcl_has_bits(leaf->cells)) {
        uint cell = leaf->cell = tcl_take_lowest(&leaf->cells);
        leaf->at = tcl_make_triple(tcl_blend(corner.x, cell, 3), tcl_blend(corner.y, cell >> 2, 3), corner.z + (cell >> 4));
        if (tcl_crosses(tcl_intercepts(line, leaf->at, 0))) return true;
    }
    return false;
}

/* Go to the next voxel on the line, occupied or not. `back` gets -1 on the axis of that step, and 0 on the others.
 *
 * In the terms of line.h, a step along u adds s - 1 to a square's intercept, and a step along v adds s. Just one of
 * the two stays in [0, 1), so the sign of intercept + s - 1 tells which comes first:
 *
 *     +---------/-+            +-----------+ /
 *     |       /   |            |           |/
 *     |     /     |   < 0:     |          /|    >= 0:
 *     +---/-------+   along v  +---------/-+    along u
 *
 * The step is along the axis that comes first in both of its planes. It finds the very voxels that tcl_crosses accepts.
 * At a corner the planes may disagree, as in x before y before z before x. It then returns false, and leaves the
 * rest to tcl_take_voxel. It also returns false for a step out of the leaf.
 */
TCL_INLINE bool tcl_step_in_leaf(const tcl_line *line, tcl_leaf *leaf, int3 *back)
{
    uint3 intercepts = tcl_intercepts(line, leaf->at, 0);
    int y_before_x = (int)(intercepts.x + line->xy.slope - TCL_ONE) >> 31;
    int z_before_x = (int)(intercepts.y + line->xz.slope - TCL_ONE) >> 31;
    int z_before_y = (int)(intercepts.z + line->yz.slope - TCL_ONE) >> 31;
    int x = ~y_before_x & ~z_before_x, y = y_before_x & ~z_before_y, z = z_before_x & z_before_y;
    uint step = -tcl_multiply_add(z, 16, tcl_multiply_add(y, 4, x));
    leaf->cell += step;
    if (!(leaf->cell & 3 * step)) { /* The axis's two bits have wrapped around, or there is no step. */
        if (step) leaf->cell = 63;
        return false;
    }
    leaf->at = tcl_make_triple(leaf->at.x - x, leaf->at.y - y, leaf->at.z - z);
    *back = (int3)(x, y, z);
    return true;
}

/* The mask from the current voxel's bit up. Its lowest bit tells whether that voxel is occupied. */
TCL_INLINE ulong tcl_mask_from_voxel(const tcl_search *search, const tcl_leaf *leaf)
{
    return leaf->mask >> (leaf->cell ^ search->walk.cell_flip);
}

/* As tcl_report, for the current voxel. Returns false if its value fails the filter. */
TCL_INLINE bool tcl_report_voxel(const tcl_search *search, const tcl_leaf *leaf, tcl_need need, tcl_hit *hit)
{
    hit->voxel = tcl_to_vector(leaf->at) ^ search->flip;
    hit->level = 0;
    hit->slot = leaf->slot;
    hit->solid = leaf->solid;
    hit->value = leaf->value;
    if (!tcl_reads_values(search, need)) return true;
    hit->stored = leaf->stored;
    tcl_seek_value(hit->value, leaf->stored.index - (uint)popcount(tcl_mask_from_voxel(search, leaf)) * leaf->stride, &hit->stored);
    return !tcl_has_tests(search->where) || tcl_passes(search->where, hit->value, hit->stored);
}
