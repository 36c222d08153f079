/* Reading the value of a voxel or a node from a resident treelet. docs/format.md has the encodings. */

/* Where a value lies. With `lists` of 0 it is raw bytes. Else it is entry `index` of a packed run, which has a list
 * for each column from that position on, in a treelet whose last word is `last`. */
typedef struct {
    uint lists;
    uint index;
    uint last;
    uint color; /* Read at once: compilers fail to share the work among its three components. */
} tcl_stored;

/* Read one column of a value: its `size` bytes from `offset` on, at most four, in lanes of `lane_bits`. */
TCL_INLINE uint tcl_read_column(global const uchar *value, tcl_stored stored, uint column, uint offset, uint size,
                                uint lane_bits, bool is_color)
{
    uint word = 0;
    if (!stored.lists) {
        for (uint byte = 0; byte < size; byte++) word |= (uint)value[offset + byte] << 8 * byte;
        return word;
    }
    tcl_treelet treelet = {(global const uint *)value, stored.last};
    uint list = tcl_word(treelet, stored.lists + column);
    if (list >> TCL_POSITION_BITS) {
        word = tcl_table(treelet, list, tcl_item(treelet, list, stored.index));
    } else {
        uint block = list + stored.index / TCL_BLOCK * 2, base = tcl_word(treelet, block);
        uint header = tcl_word(treelet, block + 1), width = 0;
#define TCL_EACH_LANE for (uint shift = 0; shift < 8 * size; shift += lane_bits)
#define TCL_LANE_WIDTH tcl_low_bits(header >> (16 + shift / 2), lane_bits / 2)
        TCL_EACH_LANE width += TCL_LANE_WIDTH;
        uint bits = tcl_bits(treelet, header, stored.index % TCL_BLOCK * width);
        TCL_EACH_LANE {
            uint own = lane_bits == 32 && width == 32 ? bits : tcl_low_bits(bits, TCL_LANE_WIDTH);
            word |= (((base >> shift) + own) & UINT_MAX >> (32 - lane_bits)) << shift;
            bits >>= TCL_LANE_WIDTH;
        }
    }
    /* Red and blue are stored less green. */
    if (is_color) word = tcl_blend(word, (word & 0xff00ff) + (word >> 8 & 0xff) * 0x10001, 0xff00ff);
    return word;
}

/* Return the raw value of an entry, or else its treelet. */
TCL_INLINE global const uchar *tcl_find_value(const tcl_task *task, tcl_entry entry, tcl_stored *stored)
{
    uint address = min(entry.first, task->scene.last_quad), quad = address & task->scene.quad_mask;
    tcl_treelet treelet = tcl_treelet_at(task, address);
    /* Plain voxels have no quad, so their run starts past the quads that the header counts. */
    uint values = quad <= (treelet.words[2] & 0xffff) ? task->quads[address].w : 0;
    stored->lists = values & TCL_RAW ? 0 : values;
    stored->index = entry.rank - 1;
    stored->last = treelet.last;
    uint start = values ? 4 * (values - TCL_RAW) : treelet.words[0] + (quad - 1) * TCL_VALUE_BYTES;
    uint offset = min(start + stored->index * TCL_VALUE_BYTES, 4 * treelet.last + 4 - TCL_VALUE_BYTES);
    global const uchar *value = (global const uchar *)treelet.words + (stored->lists ? 0 : offset);
#ifdef TCL_COLOR_COLUMN
    stored->color = tcl_read_column(value, *stored, TCL_COLOR_COLUMN, TCL_COLOR_OFFSET, 3, 8, true);
#endif
    return value;
}
