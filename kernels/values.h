/* Reading the value of a voxel or a node from a resident treelet. docs/format.md has the encodings. */

/* Where a value lies in its treelet. */
typedef struct {
    uint lists; /* In a packed run, the position of the first column's list. 0 if the values are raw bytes. */
    uint index; /* In a packed run, the entry's number from 0. If raw, the value's offset in bytes. */
    uint last;  /* The position of the treelet's last word. */
    /* A few small attributes, unpacked at once. Compilers drop those that a kernel never uses, but wouldn't share the
     * unpacking between two uses. */
    uint eager[TCL_MAX_EAGER];
} tcl_stored;

/* Read one column of a value: its `size` bytes from `offset` on, at most four, in lanes of `lane_bits`. `value` is the
 * treelet. A column has one of three forms:
 *
 *     raw       the bytes themselves
 *     table     an item of the list is an index into the list's table
 *     blocks    each lane is that of its block's base, plus an offset as wide as the block's header says
 */
TCL_INLINE uint tcl_read_column(global const uchar *value, tcl_stored stored, uint column, uint offset, uint size,
                                uint lane_bits, bool is_color)
{
    tcl_treelet treelet = {(global const uint *)value, stored.last};
    /* Loaded whether or not it is needed, so that compilers can move the load out of a loop over a leaf. */
    uint list = tcl_word(treelet, stored.lists + column), word = 0;
    if (!stored.lists) return tcl_bits(treelet, 0, 8 * (stored.index + offset)) & UINT_MAX >> (32 - 8 * size);
    if (list >> TCL_POSITION_BITS) {
        word = tcl_table(treelet, list, tcl_item(treelet, list, stored.index));
    } else {
        global const uint *block = treelet.words + min(list + stored.index / TCL_BLOCK * 2, treelet.last - 1);
        uint base = block[0], header = block[1], width = 0;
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

/* How far `index` moves from one entry of a run to the next. */
TCL_INLINE uint tcl_index_stride(const tcl_task *task, tcl_stored stored) { return stored.lists ? 1 : TCL_VALUE_BYTES; }

/* Point at another value of the same run. */
TCL_INLINE void tcl_seek_value(global const uchar *value, uint index, tcl_stored *stored)
{
    stored->index = index;
#define TCL_UNPACK(number, column, offset, size, lane_bits, is_color) \
    stored->eager[number] = tcl_read_column(value, *stored, column, offset, size, lane_bits, is_color);
    TCL_EACH_EAGER(TCL_UNPACK)
}

/* Return an entry's treelet, and note where its value lies in it. */
TCL_INLINE global const uchar *tcl_find_value(const tcl_task *task, tcl_entry entry, tcl_stored *stored)
{
    uint address = min(entry.first, task->scene.last_quad), quad = address & task->scene.quad_mask;
    tcl_treelet treelet = tcl_treelet_at(task, address);
    /* Plain voxels have no quad, so their run starts past the quads that the header counts. */
    uint values = quad <= (treelet.words[2] & 0xffff) ? task->quads[address].w : 0;
    uint raw_start = values ? 4 * (values - TCL_RAW) : treelet.words[0] + (quad - 1) * TCL_VALUE_BYTES;
    stored->lists = values & TCL_RAW ? 0 : values;
    stored->last = treelet.last;
    uint index = (stored->lists ? 0 : raw_start) + (entry.rank - 1) * tcl_index_stride(task, *stored);
    tcl_seek_value((global const uchar *)treelet.words, index, stored);
    return (global const uchar *)treelet.words;
}
