// Copies listed slots into a pool's buffers. One launch serves two streams, since on a GPU a launch takes
// longer than sixteen slots do. The host defines Word as the widest type that divides all sizes and offsets.

// Dimension 0 has a work-group for each entry of the list, dimension 1 shares out a large slot, and
// dimension 2 picks the stream. A source has its target's layout or, if `packed`, one row for each entry.
// Offsets count words and take 64 bits, because a pool may be larger than 4 GiB.
kernel void copy_slots(global const uint *list, ulong list_offset, uint packed,
                       global Word *target0, global const Word *source0, ulong offset0, ulong slot_words0,
                       global Word *target1, global const Word *source1, ulong offset1, ulong slot_words1)
{
    bool first = get_global_id(2) == 0;
    ulong slot_words = first ? slot_words0 : slot_words1;
    ulong entry = get_global_offset(0) / get_local_size(0) + get_group_id(0);
    ulong slot = list[list_offset + entry];
    if (slot == UINT_MAX)  // A packed row that is left out.
        return;

    global Word *to = (first ? target0 : target1) + slot * slot_words;
    global const Word *from = (first ? source0 + offset0 : source1 + offset1) + (packed ? entry : slot) * slot_words;
    ulong stride = get_local_size(0) * get_global_size(1);
    for (ulong word = get_global_id(1) * get_local_size(0) + get_local_id(0); word < slot_words; word += stride)
        to[word] = from[word];
}
