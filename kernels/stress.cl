// Fills slots with words that follow from one seed a slot, and checks that they still hold those words.
// Dimension 0 is the word of a slot, and dimension 1 the entry in `slots` and `seeds`.

// The host supplies SEED_STEP, and makes the same words for the rows that it uploads.
uint expected_word(global const uint *seeds)
{
    return seeds[get_global_id(1)] + (uint)get_global_id(0) * SEED_STEP;
}

ulong word_index(global const uint *slots)
{
    return (ulong)slots[get_global_id(1)] * get_global_size(0) + get_global_id(0);
}

kernel void store_slots(global uint *pool, global const uint *slots, global const uint *seeds)
{
    pool[word_index(slots)] = expected_word(seeds);
}

kernel void count_wrong_bytes(global const uint *pool, global const uint *slots, global const uint *seeds,
                              global uint *wrong_bytes)
{
    uint differences = pool[word_index(slots)] ^ expected_word(seeds);
    if (differences) {
        uchar4 wrong = min(as_uchar4(differences), (uchar4)(1));
        atomic_add(wrong_bytes + get_global_id(1), wrong.x + wrong.y + wrong.z + wrong.w);
    }
}
