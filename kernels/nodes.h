/* Reading resident treelets. docs/format.md has their layout; an address counts 16-byte quads in the pool.
 *
 * Nodes hold no pointer for each child. Children lie side by side in a "run", in the order of their parents' mask bits,
 * and one link leads to a run. So a child is found by counting bits:
 *
 *     node   mask ...0101100, pointer: link 9, after rank 40
 *                     ^ cell 5 is the 3rd that is set, so its rank is 43
 *     link   quad 9 of the node's treelet (links.cl): 50 entries. Rank 53 would be the 3rd behind link 10
 *     run    in this treelet or in another. The child is its 43rd entry
 *
 * Ranks count from 1 in kernels, since that is what a popcount gives, and from 0 in the file and on the host.
 * Every address taken from a treelet is clamped, so a malformed tree can't lead out of the buffers.
 */

/* The first and the last voxel of the scene's bounds. */
TCL_INLINE int3 tcl_low(const tcl_task *task) { return (int3)(task->scene.low[0], task->scene.low[1], task->scene.low[2]); }
TCL_INLINE int3 tcl_last(const tcl_task *task) { return (int3)(task->scene.last[0], task->scene.last[1], task->scene.last[2]); }

typedef struct {
    ulong mask;     /* Its occupied cells. */
    uint pointer;   /* link << 16 | the rank before its first child. The link of a solid node is TCL_SOLID. */
    uint is_packed; /* Not 0 for a leaf of a packed run, whose `pointer` holds its own rank in that run. */
} tcl_node;

TCL_INLINE tcl_node tcl_node_at(const tcl_task *task, uint address)
{
    ulong2 quad = ((global const ulong2 *)task->quads)[address];
    tcl_node node = {quad.x, quad.y, quad.y >> 32};
    return node;
}

TCL_INLINE bool tcl_is_solid(tcl_node node) { return node.pointer >> 16 == TCL_SOLID; }

/* Where a node or a voxel lies in the pool. */
typedef struct {
    uint first;  /* The address of the run. */
    uint rank;   /* The entry's number in it, from 1. */
    uint link;   /* The address of the link. links.cl shows its words. */
    uint filled; /* All ones for a cell of a solid node. Such a cell has no entry, so this is the node's own. */
} tcl_entry;

/* Find the entry of an occupied cell of the node at `address`, and stamp its treelet. Returns false where that
 * treelet is missing; `entry->link` is then the link to request. `skipped` is tcl_point_leaf's result, or else 0. */
TCL_INLINE bool tcl_child(tcl_task *task, uint address, tcl_node node, uint skipped, uint cell, tcl_entry *entry)
{
    uint quad_mask = task->scene.quad_mask, base = address & ~quad_mask;
    ulong up_to_cell = node.mask << (cell ^ 63);
    entry->rank = (node.pointer & 0xffff) + skipped + popcount((uint)up_to_cell) + popcount((uint)(up_to_cell >> 32));
    entry->link = tcl_blend(address, node.pointer >> 16, quad_mask);
    entry->filled = 0;
    uint2 words = task->quads[entry->link].xy;
    /* words.y is stamp << 16 | count, so one subtraction checks that the stamp is current and that rank <= count.
     * A missing link has no stamp, and so fails. So does a solid node: its link 0 is the header, whose entry count
     * is too small to pass for a stamp. That holds only above the leaves, so never call this on a solid leaf. */
    uint stamp = task->scene.link_stamp << 16;
    if (words.y - stamp - entry->rank >= 0x8000) {
        if (tcl_is_solid(node)) {
            /* The entry is the node itself, counted from the treelet's first. */
            entry->filled = UINT_MAX;
            entry->rank = address - base;
            words.x = 1;
        } else {
            /* A node's children may be cut between this link and the following ones. */
            while (entry->rank > (words.y & 0xffff) && (entry->link & quad_mask) != quad_mask) {
                entry->rank -= words.y & 0xffff;
                words = task->quads[++entry->link].xy;
            }
            if ((words.y ^ stamp) > 0xffff) { /* No ray has come this way in this pass. */
                if (words.x & TCL_MISSING) return false;
                ((global ushort *)(task->quads + entry->link))[3] = task->scene.link_stamp;
                tcl_stamp(task, min(base ^ words.x, task->scene.last_quad) >> task->scene.quad_shift);
            }
        }
    }
    entry->first = base ^ words.x;
    return true;
}

/* A treelet as 32-bit words. Positions are masked by `last`, so a word whose low bits are a position can be used as one. */
typedef struct {
    global const uint *words;
    uint last;
} tcl_treelet;

TCL_INLINE tcl_treelet tcl_treelet_at(const tcl_task *task, uint address)
{
    uint quad_mask = task->scene.quad_mask;
    tcl_treelet treelet = {(global const uint *)(task->quads + (address & ~quad_mask)), 4 * quad_mask + 3};
    return treelet;
}

TCL_INLINE uint tcl_word(tcl_treelet treelet, uint position) { return treelet.words[position & treelet.last]; }

/* The 32 bits that start `bit` bits after the word at `position`. */
TCL_INLINE uint tcl_bits(tcl_treelet treelet, uint position, uint bit)
{
    position += bit >> 5;
    return tcl_shift_down(upsample(tcl_word(treelet, position + 1), tcl_word(treelet, position)), bit & 31);
}

/* A "list" is one word that describes bit-packed items and their table: width << 28 | table << 14 | items. The last two
 * are positions. */
TCL_INLINE uint tcl_width(uint list) { return list >> TCL_WIDTH_SHIFT; }
TCL_INLINE uint tcl_low_bits(uint bits, uint width) { return bits & ((1u << width) - 1); }

TCL_INLINE uint tcl_item(tcl_treelet treelet, uint list, uint index)
{
    return tcl_low_bits(tcl_bits(treelet, list, index * tcl_width(list)), tcl_width(list));
}

TCL_INLINE uint tcl_table(tcl_treelet treelet, uint list, uint index)
{
    return tcl_word(treelet, (list >> TCL_POSITION_BITS) + index);
}

/* Read an entry that is a node, and give its address.
 *
 * A leaf of a packed run has no quad of its own, so its address is that of the run's one quad:
 *
 *     x: list of masks | y: list of children | z: word count | w: position of the values, never 0 (`is_packed`)
 *
 * The leaf has two items in the first list. They index the table, which gives the low and the high half of its mask.
 * Its pointer is decoded only when it is needed, by tcl_point_leaf.
 */
TCL_INLINE tcl_node tcl_read_node(const tcl_task *task, tcl_entry entry, bool is_leaf, uint *address, ulong *pending)
{
    /* This one load reads an inner node, or the head of a run of leaves. Forcing the caller's `pending` value here
     * makes its loads overlap with this one, before the branch below splits a GPU's warp. */
    *address = min(entry.first + (is_leaf ? 0 : entry.rank - 1), task->scene.last_quad);
    tcl_node node = tcl_node_at(task, *address);
    *pending = tcl_computed_here(*pending);
    if (is_leaf) {
        if (node.is_packed) {
            tcl_treelet treelet = tcl_treelet_at(task, *address);
            uint list = node.mask, width = tcl_width(list), bit = (2 * entry.rank - 2) * width;
            /* The table follows the indices, so they never reach a treelet's last word. */
            global const uint *at = treelet.words + min((list + (bit >> 5)) & treelet.last, treelet.last - 1);
            uint both = tcl_shift_down(upsample(at[1], at[0]), bit & 31);
            node.mask = upsample(tcl_table(treelet, list, tcl_low_bits(both >> width, width)),
                                 tcl_table(treelet, list, tcl_low_bits(both, width)));
            node.pointer = entry.rank;
        } else {
            *address = min(entry.first + entry.rank - 1, task->scene.last_quad);
            node = tcl_node_at(task, *address);
        }
    }
    return node;
}

/* Fill in a packed leaf's `pointer`, from the list of children. Its table has one pointer for each TCL_BLOCK leaves. A
 * leaf's item is 0 if it is solid, and else 1 + the voxels of the leaves before it in its block. Returns that count. */
TCL_INLINE uint tcl_point_leaf(const tcl_task *task, uint address, tcl_node *leaf)
{
    tcl_treelet treelet = tcl_treelet_at(task, address);
    uint list = task->quads[address].y, index = leaf->pointer - 1, offset = tcl_item(treelet, list, index);
    leaf->pointer = offset ? tcl_table(treelet, list, index / TCL_BLOCK) : TCL_SOLID;
    return offset - 1;
}
