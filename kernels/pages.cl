/* The kernels by which the host reads and changes a flat page table. pagecache.h describes its words. */

#include "streams.h"

/* Move each listed page's votes from its word into the list. A page that was loaded meanwhile gets none. */
kernel void collect_votes(global uint *words, global uint2 *requests, uint count)
{
    if (get_global_id(0) >= count) return;
    global uint2 *request = requests + 1 + get_global_id(0);
    global uint *word = words + request->x;
    request->y = *word < TCL_RESIDENT ? atomic_xchg(word, 0u) : 0;
}

/* Store (page, word) pairs. */
kernel void set_words(global uint *words, global const uint2 *changes, uint count)
{
    if (get_global_id(0) < count) words[changes[get_global_id(0)].x] = changes[get_global_id(0)].y;
}
