// Fills slots with words that follow from one seed a slot, and checks that they still hold those words.
// Dimension 0 is the word of a slot, and dimension 1 the entry of `list`, which is (slot, seed).
// A slot whose size is no multiple of 4 is not aligned and ends in part of a word, so it goes byte by byte.

// The host supplies SEED_STEP, and makes the same words for the rows that it uploads.
uint expected_word(global const uint2 *list)
{
    return list[get_global_id(1)].y + (uint)get_global_id(0) * SEED_STEP;
}

ulong first_byte(global const uint2 *list, ulong slot_bytes)
{
    return list[get_global_id(1)].x * slot_bytes + 4 * get_global_id(0);
}

uint bytes_in_word(ulong slot_bytes)
{
    return min(slot_bytes - 4 * get_global_id(0), (ulong)4);
}

kernel void store_slots(global uchar *pool, ulong slot_bytes, global const uint2 *list)
{
    global uchar *at = pool + first_byte(list, slot_bytes);
    uint word = expected_word(list);
    if (slot_bytes % 4 == 0)
        *(global uint *)at = word;
    else
        for (uint i = 0; i < bytes_in_word(slot_bytes); i++) at[i] = word >> 8 * i;
}

kernel void count_wrong_bytes(global const uchar *pool, ulong slot_bytes, global const uint2 *list,
                              global uint *wrong_bytes)
{
    global const uchar *at = pool + first_byte(list, slot_bytes);
    uint word = expected_word(list), wrong = 0;
    if (slot_bytes % 4 == 0 && *(global const uint *)at == word) return;
    for (uint i = 0; i < bytes_in_word(slot_bytes); i++) wrong += at[i] != (uchar)(word >> 8 * i);
    if (wrong) atomic_add(wrong_bytes + get_global_id(1), wrong);
}

// Stands in for a frame: many short work-items that read device memory and compute a little.
kernel void busy(global uint4 *memory, uint mask)
{
    uint4 sum = 1;
    for (uint i = 0; i < 16; i++) sum = sum * sum + memory[(get_global_id(0) + i * (mask / 16 + 1)) & mask];
    if (sum.x + sum.y + sum.z + sum.w == 0) memory[0] = sum; // Never, but the compiler cannot know.
}
