// Copies listed slots into a pool's buffer, one word a work-item.
// The host defines Word as the widest type that divides a slot.

// The source has the target's layout if packed_at is negative. Otherwise it holds the listed slots
// one after another, from word packed_at on. A launch covers word_count words from list entry `first`.
kernel void copy_slots(global Word *restrict target, global const Word *restrict source,
                       global const uint *restrict slots, uint first, uint word_count, uint slot_words,
                       long packed_at)
{
    uint item = get_global_id(0);
    if (item >= word_count)
        return;
    uint entry = first + item / slot_words, word = item % slot_words;
    // Offsets take 64 bits: a pool may be larger than 4 GiB.
    ulong to = (ulong)slots[entry] * slot_words + word;
    target[to] = source[packed_at < 0 ? to : packed_at + (ulong)entry * slot_words + word];
}
